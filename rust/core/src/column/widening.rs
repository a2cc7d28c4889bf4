//! Copies integers into a wider type.

use bytemuck::Pod;

use crate::layout::schema::Dtype;
use crate::sys::mapping::Bytes;

/// Stored values need not be aligned, so they go through a buffer on the stack.
const PIECE_LEN: usize = 512;

/// Fills `out`, which is aligned. The types are ones that [`Dtype::widens_to`] allows.
pub fn copy(shard: &Bytes, at: usize, dtypes: (Dtype, Dtype), out: &mut [u8]) -> Option<()> {
    use Dtype::*;
    let convert = match dtypes {
        (U8, I32) => convert::<u8, i32>,
        (I8, I32) => convert::<i8, i32>,
        (U16, I32) => convert::<u16, i32>,
        (I16, I32) => convert::<i16, i32>,
        (U8, I64) => convert::<u8, i64>,
        (I8, I64) => convert::<i8, i64>,
        (U16, I64) => convert::<u16, i64>,
        (I16, I64) => convert::<i16, i64>,
        (U32, I64) => convert::<u32, i64>,
        (I32, I64) => convert::<i32, i64>,
        _ => return None,
    };
    convert(shard, at, out)
}

fn convert<A: Pod, B: Pod + From<A>>(shard: &Bytes, at: usize, out: &mut [u8]) -> Option<()> {
    let mut buffer = [A::zeroed(); PIECE_LEN];
    let places = (at..).step_by(size_of_val(&buffer));
    for (piece, at) in bytemuck::cast_slice_mut::<_, B>(out).chunks_mut(PIECE_LEN).zip(places) {
        let stored = &mut buffer[..piece.len()];
        shard.copy(at, bytemuck::cast_slice_mut(stored))?;
        piece.iter_mut().zip(stored).for_each(|(out, value)| *out = B::from(*value));
    }
    Some(())
}
