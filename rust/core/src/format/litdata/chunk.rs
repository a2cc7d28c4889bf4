//! The forms of a chunk that cannot be read where they lie.

use std::io::{self, Cursor, Read};
use std::ops::Range;

use arrow_ipc::reader::StreamReader;
use arrow_schema::ArrowError;

use crate::error::{Error, Interrupt, Result};
use crate::format::survey::Piece;
use crate::format::{Task, arrow, placeholder};
use crate::io::compression::{Compression, ZSTD_MAX_RATIO};
use crate::layout::schema::Schema;
use crate::layout::{Layout, Records, WORD, table_bytes};
use crate::source::SourceFile;

const FRAMED_MAGIC: &[u8] = b"LDFZ01\0\0\x01\0";
const FRAMED_HEADER_BYTES: usize = 24;
const FRAME_ENTRY_BYTES: usize = 24;
const FOOTER_MAGIC: &[u8] = b"LDARW01\0";
const TRAILER_BYTES: u64 = 12;
const IPC_FILE_MAGIC: &[u8] = b"ARROW1";
/// Where the stream starts in an IPC file.
const IPC_FILE_PREFIX_BYTES: usize = 8;
/// Offsets have 32 bits.
const MAX_CHUNK_BYTES: u64 = 1 << 32;

pub fn rewrite(task: &Task, out: &mut Records) -> Result<()> {
    let Task { file, part, interrupt, .. } = *task;
    let layout = task.listing.layouts[task.info.schema as usize];
    let failed = |cause| file.undecodable(cause);
    if layout == Layout::Records {
        let span = footer_span(file, interrupt)?.ok_or_else(|| Error::changed(&file.path))?;
        let footer = file.read_range(span, interrupt)?;
        let failed = |cause| bad_footer(file, cause);
        return batches(&footer, task).map_err(failed)?.try_for_each(|batch| {
            arrow::write(&batch.map_err(failed)?, &serde_json::Value::Null, task, out)
        });
    }
    file.stream(file.whole(), None, interrupt, |input| {
        let head = input.fill_buf().map_err(failed)?;
        placeholder::check_head(&file.path, head)?;
        let (is_framed, compression) =
            (head.starts_with(FRAMED_MAGIC), Compression::of_content(head));
        let mut content: Box<dyn Read> = match compression.filter(|method| method.is_zstd()) {
            Some(method) => method.decoder(input).map_err(failed)?,
            None => Box::new(input),
        };
        let is_by_item = task.listing.dialects[task.info.schema as usize] == ["sample"];
        if layout == Layout::Rows {
            // A compressed chunk whose start is damaged would otherwise pass for a plain one.
            let mut count = [0; WORD];
            content.read_exact(&mut count).map_err(failed)?;
            if table_bytes(u32::from_le_bytes(count)) as u64 != part.span.start {
                return Err(task.corrupt("its table does not agree with the index"));
            }
            let table = &mut (&mut content).take(part.span.start - WORD as u64);
            io::copy(table, &mut io::sink()).map_err(failed)?;
            let wanted = part.span.end - part.span.start;
            let is_whole = out.pour(file, &mut (&mut content).take(wanted))? == wanted;
            // A frame's checksum comes at its end.
            io::copy(&mut content, &mut io::sink()).map_err(failed)?;
            return if is_whole { Ok(()) } else { Err(task.corrupt("it has too few tokens")) };
        } else if !is_framed && !is_by_item {
            return out.pour(file, &mut content.take(MAX_CHUNK_BYTES)).map(drop);
        }
        let (mut chunk, size) = (Vec::new(), file.version.bytes.min(MAX_CHUNK_BYTES));
        chunk.try_reserve(size as usize).map_err(|_| Error::out_of_memory(size, "a chunk"))?;
        content.take(MAX_CHUNK_BYTES).read_to_end(&mut chunk).map_err(failed)?;
        let unpack = if is_framed { unpack_frames } else { unpack_items };
        unpack(&chunk, task, out)?.ok_or_else(|| task.corrupt("its table is impossible"))
    })
}

fn words(bytes: &[u8]) -> impl Iterator<Item = usize> + Clone {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize)
}

/// `None` if the items would end beyond what a table can say.
fn table(samples: u32, ends: impl Iterator<Item = usize>) -> Option<Vec<u8>> {
    let offsets = ends.map(|end| u32::try_from(table_bytes(samples) + end).ok());
    let words: Option<Vec<_>> = [Some(samples)].into_iter().chain(offsets).collect();
    Some(words?.into_iter().flat_map(u32::to_le_bytes).collect())
}

/// After its header come the offsets in the unpacked items, a list of frames, and the frames.
fn unpack_frames(chunk: &[u8], task: &Task, out: &mut Records) -> Result<Option<()>> {
    let samples = task.info.samples;
    let parts = || {
        let (header, rest) = chunk.split_at_checked(FRAMED_HEADER_BYTES)?;
        let (offsets, rest) = rest.split_at_checked(table_bytes(samples) - WORD)?;
        let header: Vec<_> = words(header).collect();
        let frames =
            rest.get(..header[5] * FRAME_ENTRY_BYTES).filter(|_| header[3] == samples as usize)?;
        Some((table(samples, words(offsets))?, frames))
    };
    let Some((table, frames)) = parts() else { return Ok(None) };
    out.raw(&table)?;
    let (mut unpacker, mut items, mut total) = (Unpacker::new(task)?, Vec::new(), 0);
    for entry in frames.chunks(FRAME_ENTRY_BYTES) {
        let entry: Vec<_> = words(entry).collect();
        let frame = chunk.get(entry[2] | entry[3] << 32..).and_then(|rest| rest.get(..entry[4]));
        total += entry[5] as u64;
        let Some(frame) = frame.filter(|_| total < MAX_CHUNK_BYTES) else { return Ok(None) };
        items.clear();
        unpacker.append(frame, entry[5], &mut items)?;
        out.raw(&items)?;
    }
    Ok(Some(()))
}

/// It has a plain table, and each item is a frame.
fn unpack_items(chunk: &[u8], task: &Task, out: &mut Records) -> Result<Option<()>> {
    let Some(offsets) = chunk.get(WORD..table_bytes(task.info.samples)) else { return Ok(None) };
    let (mut unpacker, mut items, mut ends) = (Unpacker::new(task)?, Vec::new(), vec![0]);
    for (start, end) in words(offsets).zip(words(offsets).skip(1)) {
        let Some(frame) = chunk.get(start..end) else { return Ok(None) };
        // The index can say that of chunks that were stored plain.
        if !Compression::of_content(frame).is_some_and(Compression::is_zstd) && items.is_empty() {
            return out.raw(chunk).map(Some);
        }
        let size = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten();
        let Some(size) = size.filter(|&size| size < MAX_CHUNK_BYTES - items.len() as u64) else {
            return Ok(None);
        };
        unpacker.append(frame, size as usize, &mut items)?;
        ends.push(items.len());
    }
    let Some(table) = table(task.info.samples, ends.into_iter()) else { return Ok(None) };
    out.raw(&table).and_then(|()| out.raw(&items)).map(Some)
}

struct Unpacker<'a>(zstd::bulk::Decompressor<'static>, &'a Task<'a>);

impl<'a> Unpacker<'a> {
    fn new(task: &'a Task) -> Result<Self> {
        Ok(Self(zstd::bulk::Decompressor::new().map_err(|e| task.file.undecodable(e))?, task))
    }

    fn append(&mut self, frame: &[u8], size: usize, items: &mut Vec<u8>) -> Result<()> {
        let (Self(decompressor, task), start) = (self, items.len() as u64);
        Error::check(task.interrupt)?;
        if size as u64 > frame.len() as u64 * ZSTD_MAX_RATIO {
            return Err(task.corrupt(format_args!("a frame states an impossible {size} bytes")));
        }
        items.try_reserve(size).map_err(|_| Error::out_of_memory(size as u64, "a chunk"))?;
        let mut end = Cursor::new(items);
        end.set_position(start);
        let unpacked = decompressor.decompress_to_buffer(frame, &mut end);
        unpacked.map(drop).map_err(|cause| task.file.undecodable(cause))
    }
}

fn footer_span(file: &SourceFile, interrupt: Interrupt) -> Result<Option<Range<u64>>> {
    let Some(end) = file.version.bytes.checked_sub(TRAILER_BYTES) else { return Ok(None) };
    let trailer = file.read_range(end..file.version.bytes, interrupt)?;
    let len = words(&trailer).next().filter(|_| trailer.ends_with(FOOTER_MAGIC));
    Ok(len.and_then(|len| end.checked_sub(len as u64)).map(|start| start..end))
}

fn bad_footer(file: &SourceFile, cause: ArrowError) -> Error {
    Error::corrupt(&file.path, format_args!("its Arrow footer does not decode ({cause})"))
}

/// The columns of the chunk's Arrow footer, if it has one.
pub fn footer_schema(Piece { file, .. }: &Piece, interrupt: Interrupt) -> Result<Option<Schema>> {
    let Some(span) = footer_span(file, interrupt)? else { return Ok(None) };
    let input = file.rest_from(span.start, interrupt);
    stream_of(input, None)
        .map(|stream| Some(arrow::describe(&stream.schema(), false)))
        .map_err(|e| bad_footer(file, e))
}

/// An IPC file is a stream between two other things. The library's reader of streams allocates only
/// for bytes that are there, and its reader of files does not.
fn stream_of<R: io::BufRead>(
    mut input: R,
    columns: Option<Vec<usize>>,
) -> std::result::Result<StreamReader<R>, ArrowError> {
    if input.fill_buf()?.starts_with(IPC_FILE_MAGIC) {
        input.read_exact(&mut [0; IPC_FILE_PREFIX_BYTES])?;
    }
    StreamReader::try_new(input, columns)
}

fn batches<'a>(
    footer: &'a [u8],
    task: &Task,
) -> std::result::Result<StreamReader<&'a [u8]>, ArrowError> {
    let schema = stream_of(footer, None)?.schema();
    let chosen = task.schema.iter().map(|column| schema.index_of(&column.name));
    stream_of(footer, Some(chosen.collect::<std::result::Result<_, _>>()?))
}
