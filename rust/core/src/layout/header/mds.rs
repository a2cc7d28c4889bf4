//! The header of an MDS array.

use std::ops::Range;

use crate::error::Flaw;
use crate::layout::schema::{ArrayType, Dtype, MAX_DIMENSIONS};
use crate::sys::mapping::Bytes;

/// The bit width, plus 1 if signed or 2 if floating.
pub fn dtype_code(dtype: Dtype) -> Option<u8> {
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
pub fn read_header(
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
