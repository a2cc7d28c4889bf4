//! The names of MDS column types, and the header of an array that states its own type.

use std::ops::Range;

use crate::format::Flaw;
use crate::layout::Framing;
use crate::layout::schema::{ArrayType, Column, Dtype, Kind, MAX_DIMENSIONS};
use crate::sys::mapping::Bytes;

/// Describes a column. An encoding that is not known here is left to the caller to decode.
pub fn column(name: &str, encoding: &str) -> Result<Column, Flaw> {
    let kind = match encoding.split(':').collect::<Vec<_>>()[..] {
        ["int"] => Some(Kind::Int),
        ["str"] => Some(Kind::Text),
        ["bytes"] => Some(Kind::Bytes),
        ["ndarray"] | ["ndarray", ""] => Some(Kind::Array(None)),
        ["ndarray", dtype] => named(dtype).map(|dtype| Kind::Array(Some(dtype))),
        ["ndarray", dtype, shape] => fixed_array(dtype, shape).map(Kind::FixedArray),
        _ => Some(named(encoding).map_or(Kind::Encoded, Kind::Scalar)),
    };
    let kind = kind.ok_or_else(|| {
        format!(
            "column {name:?} has the impossible encoding {encoding:?}: an array is \
             ndarray[:DTYPE[:D0,D1,...]] of a NumPy integer or float type, below 4 GiB"
        )
    })?;
    Ok(Column { encoding: encoding.into(), framing: Framing::Mds, ..Column::of(name, kind) })
}

fn named(name: &str) -> Option<Dtype> {
    Dtype::named(name).filter(|&dtype| dtype_code(dtype).is_some())
}

fn fixed_array(dtype: &str, shape: &str) -> Option<ArrayType> {
    let shape = shape.split(',').map(|len| len.trim().parse().ok()).collect::<Option<_>>()?;
    let array = ArrayType { dtype: named(dtype)?, shape };
    let has_size = (1..=u32::MAX as usize).contains(&array.bytes()?);
    (has_size && array.shape.len() <= MAX_DIMENSIONS).then_some(array)
}

/// The bit width, plus 1 if signed or 2 if floating.
fn dtype_code(dtype: Dtype) -> Option<u8> {
    let class = match dtype {
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => 0,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => 1,
        Dtype::F16 | Dtype::F32 | Dtype::F64 => 2,
        Dtype::Bool | Dtype::C64 | Dtype::C128 => return None,
    };
    Some(8 * dtype.bytes() as u8 + class)
}

/// The dtype's code if wanted, a byte `4 * dimensions + w`, and the shape in `2^w`-byte integers.
pub fn array_header(array: &ArrayType, states_dtype: bool) -> Result<Vec<u8>, Flaw> {
    if !(1..=MAX_DIMENSIONS).contains(&array.shape.len()) {
        return Err(format!("an array needs 1 to {MAX_DIMENSIONS} dimensions"));
    }
    let longest = array.shape.iter().max().map_or(0, |&len| len as u64);
    let w = [8, 16, 32].into_iter().filter(|bits| longest >> bits > 0).count();
    let unknown = || format!("MDS cannot store an array of {}", array.dtype.name());
    let code = dtype_code(array.dtype).ok_or_else(unknown)?;
    let mut header = Vec::from_iter(states_dtype.then_some(code));
    header.push((4 * array.shape.len() + w) as u8);
    for &len in &array.shape {
        header.extend(&(len as u64).to_le_bytes()[..1 << w]);
    }
    Ok(header)
}

/// Reads the header at the start of `value`, and moves that start past it.
pub fn read_array_header(
    shard: &Bytes,
    value: &mut Range<usize>,
    dtype: Option<Dtype>,
) -> Option<ArrayType> {
    let mut take = |bytes: usize| {
        let mut number = [0; 8];
        (bytes <= value.len()).then(|| shard.copy(value.start, &mut number[..bytes]))??;
        value.start += bytes;
        Some(u64::from_le_bytes(number) as usize)
    };
    let dtype = dtype.or_else(|| {
        let code = take(1)?;
        Dtype::ALL.into_iter().find(|&dtype| dtype_code(dtype).map(usize::from) == Some(code))
    })?;
    let layout = take(1).filter(|layout| layout / 4 <= MAX_DIMENSIONS)?;
    let shape = (0..layout / 4).map(|_| take(1 << (layout % 4))).collect::<Option<_>>()?;
    Some(ArrayType { dtype, shape })
}
