//! The header of NumPy's `.npy` files.

use std::ops::Range;

use crate::layout::schema::{ArrayType, Dtype, MAX_DIMENSIONS};
use crate::sys::mapping::Bytes;

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// More than the header of any array of numbers.
pub const MAX_HEADER_BYTES: usize = 1024;
/// In the order of [`Dtype::ALL`].
const CODES: [&str; 14] =
    ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "b1", "c8", "c16"];

/// The array and where it starts. `None` unless it is of little-endian numbers in C order.
pub fn parse(head: &[u8]) -> Option<(ArrayType, usize)> {
    let (start, len) = match *head.strip_prefix(MAGIC)? {
        [1, _, a, b, ..] => (10, u16::from_le_bytes([a, b]).into()),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return None,
    };
    let text = std::str::from_utf8(head.get(start..start + len)?).ok()?;
    let field = |key: &str, open: char, close: char| {
        let (_, rest) = text.split_once(key)?;
        Some(rest.trim_start().strip_prefix(open)?.split_once(close)?.0)
    };
    let code = field("'descr':", '\'', '\'')?.strip_prefix(['<', '|'])?;
    let dtype = Dtype::ALL[CODES.iter().position(|known| *known == code)?];
    let lengths = field("'shape':", '(', ')')?.split(',').map(str::trim).filter(|n| !n.is_empty());
    let array = ArrayType { dtype, shape: lengths.map(|n| n.parse().ok()).collect::<Option<_>>()? };
    let is_in_order = field("'fortran_order':", 'F', 'e').is_some() || array.shape.len() < 2;
    (is_in_order && array.shape.len() <= MAX_DIMENSIONS).then_some((array, start + len))
}

/// Reads the header at the start of `value`, and moves that start past it.
pub fn read_header(shard: &Bytes, value: &mut Range<usize>) -> Option<ArrayType> {
    let head = &mut [0; MAX_HEADER_BYTES][..value.len().min(MAX_HEADER_BYTES)];
    shard.copy(value.start, head)?;
    parse(head).map(|(array, len)| {
        value.start += len;
        array
    })
}
