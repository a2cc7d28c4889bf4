//! The layout that most formats are rewritten in. It exists only in the pool and the cache.
//!
//! The records come first, and then a `u64` for the end of each. A record begins with a `u32` start
//! and a `u32` length for each column. A record that could not be read is a mark and a message.

use std::io::Read;
use std::ops::Range;

use super::{Value, WORD};
use crate::error::{Flaw, Result};
use crate::io::Sink;
use crate::layout::schema::Schema;
use crate::source::SourceFile;
use crate::sys::mapping::Bytes;

pub const MAX_RECORD_BYTES: usize = 1 << 30;
const END_BYTES: usize = size_of::<u64>();
const SLOT_BYTES: usize = 2 * WORD;
/// In a length. With no bytes, such a value is null.
const TAGGED: u32 = 1 << 31;
const FLAWED: u32 = u32::MAX;
const MAX_MESSAGE_BYTES: usize = 1024;
/// Small enough to stay in the CPU's cache.
const FLUSH_BYTES: usize = 1 << 17;

/// How a value was written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Typed,
    Tagged,
}

pub struct Records<'a> {
    sink: Sink<'a>,
    columns: usize,
    buffer: Vec<u8>,
    /// Of the open record, in the buffer.
    start: usize,
    flushed: usize,
    ends: Vec<usize>,
}

impl<'a> Records<'a> {
    pub fn new(columns: usize, sink: Sink<'a>) -> Self {
        Self { sink, columns, buffer: Vec::new(), start: 0, flushed: 0, ends: Vec::new() }
    }

    /// For a shard in another layout.
    pub(crate) fn raw(&mut self, bytes: &[u8]) -> Result<()> {
        bytes.chunks(8 * FLUSH_BYTES).try_for_each(&mut self.sink)
    }

    /// Likewise, with all of a file's `content`. Returns the number of bytes.
    pub(crate) fn pour(&mut self, file: &SourceFile, content: &mut dyn Read) -> Result<u64> {
        let (mut piece, mut total) = (vec![0; FLUSH_BYTES], 0);
        loop {
            match content.read(&mut piece).map_err(|cause| file.undecodable(cause))? {
                0 => return Ok(total),
                len => self.raw(&piece[..len]).map(|()| total += len as u64)?,
            }
        }
    }

    /// Opens a record whose values are all null.
    pub(crate) fn begin(&mut self) {
        self.start = self.buffer.len();
        let null = (u64::from(TAGGED) << 32).to_le_bytes();
        (0..self.columns).for_each(|_| self.buffer.extend(null));
    }

    /// `write` appends the value.
    #[inline]
    pub(crate) fn put<E>(
        &mut self,
        column: usize,
        write: impl FnOnce(&mut Vec<u8>) -> std::result::Result<Form, E>,
    ) -> std::result::Result<(), E> {
        let at = self.buffer.len();
        let mark = if write(&mut self.buffer)? == Form::Tagged { TAGGED } else { 0 };
        let slot = [(at - self.start) as u32, (self.buffer.len() - at) as u32 | mark];
        self.buffer[self.start + column * SLOT_BYTES..][..SLOT_BYTES]
            .copy_from_slice(slot.map(u32::to_le_bytes).as_flattened());
        Ok(())
    }

    pub(crate) fn put_bytes(&mut self, column: usize, bytes: &[u8]) {
        let Ok(()) = self.put::<std::convert::Infallible>(column, |out| {
            out.extend_from_slice(bytes);
            Ok(Form::Typed)
        });
    }

    /// What may still be added to the open record.
    pub(crate) fn room_bytes(&self) -> usize {
        MAX_RECORD_BYTES.saturating_sub(self.buffer.len() - self.start)
    }

    /// Of the records that have been closed.
    pub(crate) fn count(&self) -> usize {
        self.ends.len()
    }

    /// Closes the record. Reading one that has a flaw gives that as an error.
    pub(crate) fn end(&mut self, flaw: Option<Flaw>) -> Result<()> {
        let is_large = self.buffer.len() - self.start > MAX_RECORD_BYTES;
        if let Some(flaw) = flaw.or_else(|| is_large.then(too_large)) {
            self.buffer.truncate(self.start);
            self.buffer.extend(FLAWED.to_le_bytes());
            self.buffer.extend(flaw.bytes().take(MAX_MESSAGE_BYTES));
        }
        self.ends.push(self.flushed + self.buffer.len());
        if self.buffer.len() >= FLUSH_BYTES { self.flush() } else { Ok(()) }
    }

    /// Where each record ends. No table is written.
    pub fn into_ends(mut self) -> Result<Vec<usize>> {
        self.flush().map(|()| self.ends)
    }

    /// Writes the table, and gives the number of records.
    pub fn finish(mut self) -> Result<usize> {
        self.buffer.extend(self.ends.iter().flat_map(|&end| (end as u64).to_le_bytes()));
        self.flush().map(|()| self.ends.len())
    }

    fn flush(&mut self) -> Result<()> {
        self.buffer.chunks(8 * FLUSH_BYTES).try_for_each(&mut self.sink)?;
        self.flushed += self.buffer.len();
        self.buffer.clear();
        Ok(())
    }
}

pub(crate) fn too_large() -> Flaw {
    "it is above the limit of 1 GiB for a sample".into()
}

/// About what rewriting adds to the values.
pub(crate) fn overhead(samples: u64, columns: usize) -> u64 {
    samples.saturating_mul((END_BYTES + columns * SLOT_BYTES) as u64)
}

#[inline]
pub(super) fn end_at(shard: &Bytes, samples: u32, index: u32) -> usize {
    shard.size().wrapping_sub(samples.wrapping_sub(index) as usize * END_BYTES)
}

#[inline]
fn end_of(shard: &Bytes, samples: u32, index: u32) -> Option<usize> {
    shard.array(end_at(shard, samples, index)).map(|end| u64::from_le_bytes(end) as usize)
}

/// Of the table, going by its last entry.
pub(super) fn end(shard: &Bytes, samples: u32) -> usize {
    let last = end_of(shard, samples, samples - 1).unwrap_or(0);
    last.saturating_add(samples as usize * END_BYTES)
}

#[inline]
pub(super) fn record(
    shard: &Bytes,
    samples: u32,
    index: u32,
) -> std::result::Result<Range<usize>, Flaw> {
    let start = index.checked_sub(1).map_or(Some(0), |before| end_of(shard, samples, before));
    let range = start.zip(end_of(shard, samples, index)).map(|(start, end)| start..end);
    range.filter(|range| range.start <= range.end && range.end <= shard.size()).ok_or_else(damaged)
}

#[inline]
pub(super) fn split(
    shard: &Bytes,
    record: Range<usize>,
    schema: &Schema,
    values: &mut Vec<Value>,
) -> std::result::Result<(), Flaw> {
    if record.len() >= WORD && shard.u32_at(record.start) == Some(FLAWED as usize) {
        let mut message = vec![0; (record.len() - WORD).min(MAX_MESSAGE_BYTES)];
        shard.copy(record.start + WORD, &mut message);
        return Err(String::from_utf8_lossy(&message).into());
    }
    for (column, at) in schema.iter().zip((record.start..).step_by(SLOT_BYTES)) {
        let slot = u64::from_le_bytes(shard.array(at).ok_or_else(damaged)?);
        let (start, len) = (record.start + slot as u32 as usize, (slot >> 32) as u32);
        let (is_tagged, len) = (len & TAGGED != 0, (len & !TAGGED) as usize);
        if start + len > record.end || !is_tagged && column.fixed_bytes.is_some_and(|n| n != len) {
            return Err(damaged());
        }
        values.push(Value { span: start..start + len, is_tagged });
    }
    Ok(())
}

#[cold]
fn damaged() -> Flaw {
    "its decoded copy is damaged".into()
}
