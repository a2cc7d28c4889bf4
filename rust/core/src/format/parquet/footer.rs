//! Reads a Parquet file's footer, and keeps the footers of files that are read a little at a time.

use std::sync::Mutex;

use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::file::metadata::ParquetMetaDataReader;
use rustc_hash::FxHashMap;

use super::thrift;
use crate::error::{Error, Interrupt, Result};
use crate::format::refusal;
use crate::io::buffer::check_room;
use crate::layout::tagged::{MAX_DEPTH, too_deep};
use crate::source::SourceFile;
use crate::sys::fork::PerProcess;
use crate::sys::{locked, nonce};

/// Most footers fit, and so come with one request.
const TAIL_BYTES: u64 = 64 << 10;
const MAX_FOOTER_BYTES: u32 = 512 << 20;
const MAX_KEPT_BYTES: usize = 32 << 20;

static KEPT: PerProcess<Mutex<Kept>> = PerProcess::new();

#[derive(Default)]
struct Kept {
    /// By the identity of their files, and with their sizes in memory.
    footers: FxHashMap<u128, (ArrowReaderMetadata, usize)>,
    bytes: usize,
}

pub fn kept(file: &SourceFile) -> Option<ArrowReaderMetadata> {
    locked(KEPT.get()).footers.get(&file.identity()).map(|(footer, _)| footer.clone())
}

pub fn keep(file: &SourceFile, footer: ArrowReaderMetadata) {
    if file.version.is_vague || kept(file).is_some() {
        return;
    }
    let size = footer.metadata().memory_size();
    if size > MAX_KEPT_BYTES {
        return;
    }
    let Kept { footers, bytes } = &mut *locked(KEPT.get());
    // Files are read in turn, so dropping the oldest would drop the one that is needed next.
    while *bytes + size > MAX_KEPT_BYTES {
        let random = footers.keys().nth(nonce() as usize % footers.len()).copied();
        *bytes -= random.and_then(|key| footers.remove(&key)).map_or(0, |(_, size)| size);
    }
    *bytes += size;
    *bytes -= footers.insert(file.identity(), (footer, size)).map_or(0, |(_, size)| size);
}

fn not_parquet(file: &SourceFile, cause: impl std::fmt::Display) -> Error {
    Error::corrupt(&file.path, format_args!("it is not a whole Parquet file ({cause})"))
}

pub fn read(file: &SourceFile, interrupt: Interrupt) -> Result<Vec<u8>> {
    let failed = |cause| not_parquet(file, cause);
    let size = file.version.bytes;
    let tail = file.read_range(size.saturating_sub(TAIL_BYTES)..size, interrupt)?;
    let (tail, len) = match tail.split_last_chunk() {
        Some((tail, &[a, b, c, d, b'P', b'A', b'R', b'1'])) => {
            (tail, u32::from_le_bytes([a, b, c, d]))
        }
        Some((_, [.., b'P', b'A', b'R', b'E'])) => {
            return Err(refusal(&file.path, "it is encrypted"));
        }
        _ => return Err(failed("it does not end as one")),
    };
    let start = (size - 8).checked_sub(len.into()).ok_or_else(|| failed("its footer is cut"))?;
    if len > MAX_FOOTER_BYTES {
        return Err(failed("its footer is above the limit of 512 MiB"));
    }
    check_room(len.into(), file.path.display())?;
    match tail.len().checked_sub(len as usize) {
        Some(start) => Ok(tail[start..].to_vec()),
        None => file.read_range(start..size - 8, interrupt),
    }
}

pub fn parse(file: &SourceFile, footer: &[u8]) -> Result<ArrowReaderMetadata> {
    // A list takes two levels.
    if thrift::nesting(footer).ok_or_else(|| not_parquet(file, "its footer is malformed"))?
        > 2 * MAX_DEPTH + 1
    {
        return Err(refusal(&file.path, too_deep()));
    }
    ParquetMetaDataReader::decode_metadata(footer)
        .and_then(|found| ArrowReaderMetadata::try_new(found.into(), ArrowReaderOptions::new()))
        .map_err(|cause| not_parquet(file, cause))
}
