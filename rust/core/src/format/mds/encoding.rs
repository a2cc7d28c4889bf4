//! The names of MDS column types.

use crate::error::Flaw;
use crate::layout::header::mds::dtype_code;
use crate::layout::schema::{ArrayType, Column, Dtype, Framing, Kind, MAX_DIMENSIONS};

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
