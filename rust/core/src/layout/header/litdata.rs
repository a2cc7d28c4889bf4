//! The header of LitData's arrays and tensors.

use std::ops::Range;

use crate::layout::WORD;
use crate::layout::schema::{ArrayType, Dtype, Framing, MAX_DIMENSIONS};
use crate::sys::mapping::Bytes;

/// By their codes.
pub const NUMPY_DTYPES: [Dtype; 14] = {
    use Dtype::*;
    [I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, C64, C128, Bool]
};
/// Code 10 is bfloat16, which LitData cannot write.
pub const TORCH_DTYPES: [Dtype; 21] = {
    use Dtype::*;
    [
        F32, F32, F64, F64, C64, C64, C128, C128, F16, F16, F16, U8, I8, I16, I16, I32, I32, I64,
        I64, Bool, U16,
    ]
};

/// Reads the header at the start of `value`, and moves that start past it.
pub fn read_header(shard: &Bytes, value: &mut Range<usize>, framing: Framing) -> Option<ArrayType> {
    let read = |dtypes: &[Dtype], order: fn([u8; WORD]) -> u32| {
        let word = |n: usize| Some(order(shard.array(value.start + n * WORD)?) as usize);
        let rank = word(1).filter(|&rank| rank <= MAX_DIMENSIONS)?;
        let shape = (0..rank).map(|axis| word(2 + axis)).collect::<Option<_>>()?;
        let (array, start) =
            (ArrayType { dtype: *dtypes.get(word(0)?)?, shape }, (2 + rank) * WORD);
        (array.bytes() == Some(value.len().checked_sub(start)?)).then_some((array, start))
    };
    let (array, start) = match framing {
        Framing::LitDataNumpy => read(&NUMPY_DTYPES, u32::from_le_bytes),
        // Releases up to 0.2.56 wrote it little-endian, and nothing says which one did.
        _ => read(&TORCH_DTYPES, u32::from_be_bytes)
            .or_else(|| read(&TORCH_DTYPES, u32::from_le_bytes)),
    }?;
    value.start += start;
    Some(array)
}
