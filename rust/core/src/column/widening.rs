//! Copies integers into a wider type.

use bytemuck::Pod;

use super::operation::{Destination, Input, Operation, Size};
use crate::error::{self, Error, Flaw};
use crate::layout::schema::{ArrayType, Column, Dtype, Kind};

/// Stored values need not be aligned, so they go through a buffer on the stack.
const PIECE_LEN: usize = 512;

type Convert = fn(Input, &mut Destination) -> Option<()>;

pub struct Widen(pub Dtype);

impl Widen {
    /// `None` unless the wider type holds every value of the column.
    fn converter(&self, stored: &Column) -> Option<Convert> {
        use Dtype::*;
        Some(match (stored.kind.dtype()?, self.0) {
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
            (from, to) if from == to => copy,
            _ => return None,
        })
    }
}

impl Operation for Widen {
    fn result_kind(&self, stored: &Column) -> error::Result<Kind> {
        let (Column { name, encoding, kind, .. }, dtype) = (stored, self.0);
        if self.converter(stored).is_none() {
            return Err(Error::config(format_args!(
                "column {name:?} is {encoding}, which cannot be widened to {}",
                dtype.name()
            )));
        }
        Ok(match kind.clone() {
            Kind::Scalar(_) => Kind::Scalar(dtype),
            Kind::Array(_) => Kind::Array(Some(dtype)),
            Kind::FixedArray(array) => Kind::FixedArray(ArrayType { dtype, ..array }),
            widest => widest,
        })
    }

    fn result_size(&self, stored: &Column) -> Size {
        let stored_bytes = stored.kind.dtype().expect("it holds numbers").bytes();
        Size::PerElement { stored_bytes, result_bytes: self.0.bytes() }
    }

    fn apply(&self, input: Input, destination: &mut Destination) -> Result<(), Flaw> {
        let convert = self.converter(input.column).expect("the column was accepted");
        convert(input, destination).expect("a format locates values inside the shard");
        Ok(())
    }
}

fn copy(Input { shard, span, .. }: Input, destination: &mut Destination) -> Option<()> {
    shard.copy(span.start, destination.next_bytes(span.len()))
}

fn convert<A: Pod, B: Pod + From<A>>(input: Input, destination: &mut Destination) -> Option<()> {
    let out = destination.next_bytes(input.span.len() / size_of::<A>() * size_of::<B>());
    let mut buffer = [A::zeroed(); PIECE_LEN];
    let starts = (input.span.start..).step_by(size_of_val(&buffer));
    for (piece, at) in bytemuck::cast_slice_mut::<_, B>(out).chunks_mut(PIECE_LEN).zip(starts) {
        let stored = &mut buffer[..piece.len()];
        input.shard.copy(at, bytemuck::cast_slice_mut(stored))?;
        piece.iter_mut().zip(stored).for_each(|(out, value)| *out = B::from(*value));
    }
    Some(())
}
