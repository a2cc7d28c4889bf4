//! Walks the members of a tar file, and refuses one that has a hole or is cut.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use tar::{Archive, Entry};

use crate::error::{Error, Result};
use crate::format::files::is_litter;
use crate::source::SourceFile;

const BLOCK_BYTES: u64 = 512;
/// A writer ends an archive with two blocks of zeros, and then fills its last record with zeros.
const END_BYTES: u64 = 2 * BLOCK_BYTES;
const USUAL_RECORD_BYTES: u64 = 20 * BLOCK_BYTES;
const LARGEST_RECORD_BYTES: u64 = 4 << 20;
/// Of one member, with its long name and pax records. The tar library keeps them in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

pub struct Member<'a> {
    pub key: &'a str,
    pub field: &'a str,
    pub is_new_sample: bool,
    /// Where the member before it ends.
    pub start: u64,
    pub bytes: u64,
    pub content: &'a mut dyn Read,
}

/// A tar file's content.
pub trait Input: BufRead {
    fn skip(&mut self, mut bytes: u64) -> io::Result<()> {
        while bytes > 0 {
            let len = bytes.min(self.fill_buf()?.len() as u64);
            if len == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.consume(len as usize);
            bytes -= len;
        }
        Ok(())
    }
}

impl Input for Box<dyn BufRead + '_> {}

impl Input for BufReader<std::fs::File> {
    fn skip(&mut self, bytes: u64) -> io::Result<()> {
        self.seek_relative(bytes.try_into().map_err(io::Error::other)?)
    }
}

pub fn not_a_tar(file: &SourceFile, cause: impl Display) -> Error {
    Error::corrupt(&file.path, format_args!("it is not a whole tar file ({cause})"))
}

/// Gives `take` the members that are data. The input begins at byte `at` of the content. Returns
/// where the zeros at the input's end are.
pub fn each_member(
    file: &SourceFile,
    input: &mut dyn Input,
    mut at: u64,
    mut take: impl FnMut(Member) -> Result<()>,
) -> Result<Range<u64>> {
    let failed = |cause: io::Error| not_a_tar(file, cause);
    let (mut key, mut name, mut zeros_start) = (None::<String>, String::new(), None);
    // Once for each archive, because several may have been joined with `cat`.
    loop {
        let stage = Cell::new(Stage::Content);
        let mut archive = Archive::new(Tracked { input, at: 0, stage: &stage });
        let mut entries = archive.entries_with_seek().map_err(failed)?;
        let end = loop {
            stage.set(Stage::BeforeHeaders);
            let entry = entries.next().transpose().map_err(failed)?;
            let Stage::Headers { start } = stage.replace(Stage::Content) else {
                unreachable!("the library reads before it gives a member or the end")
            };
            let Some(mut entry) = entry else { break at + start };
            let start = zeros_start.take().unwrap_or(at + start);
            String::from_utf8_lossy(&entry.path_bytes()).as_ref().clone_into(&mut name);
            if !entry.header().entry_type().is_file() {
                continue;
            } else if name.starts_with('\0') || has_lost_records(&mut entry) {
                let problem = format_args!("the headers at byte {start} are damaged");
                return Err(not_a_tar(file, problem));
            }
            let Some(dot) = field_dot(&name) else { continue };
            name[dot..].make_ascii_lowercase();
            let is_new_sample = key.as_deref() != Some(&name[..dot]);
            name[..dot].clone_into(key.get_or_insert_default());
            let (key, field, bytes) = (&name[..dot], &name[dot + 1..], entry.size());
            take(Member { key, field, is_new_sample, start, bytes, content: &mut entry })?;
        };
        at += archive.into_inner().at;
        let is_at_end = skip_zeros(input, &mut at).map_err(failed)?;
        if is_at_end {
            return Ok(end..at);
        }
        // Only the padding of GNU tar and Python passes for the border between two archives.
        if end == 0 || at != (end + END_BYTES).next_multiple_of(USUAL_RECORD_BYTES) {
            return Err(hole(file, end..at, ", as when a download fails or `cat` joins archives"));
        }
        zeros_start = Some(end);
    }
}

/// Only the zeros at a file's end show that no member is missing: they must be there, and be no
/// more than a writer leaves.
pub fn check_end(file: &SourceFile, zeros: Range<u64>) -> Result<()> {
    let fills = |record: u64| zeros.end == (zeros.start + END_BYTES).next_multiple_of(record);
    // With no member, it is more likely a download that never began.
    let fills_large_record =
        zeros.start > 0 && (0..=LARGEST_RECORD_BYTES.ilog2()).any(|power| fills(1 << power));
    match zeros.end - zeros.start {
        0 => Err(not_a_tar(file, "it is cut short")),
        bytes if bytes < END_BYTES + USUAL_RECORD_BYTES || fills_large_record => Ok(()),
        _ => Err(hole(file, zeros, "")),
    }
}

fn hole(file: &SourceFile, Range { start, end }: Range<u64>, cause: &str) -> Error {
    not_a_tar(file, format_args!("it has a hole: bytes {start} to {end} are zeros{cause}"))
}

/// Adds their number to `at`, and says whether the input ends with them.
fn skip_zeros(input: &mut dyn Input, at: &mut u64) -> io::Result<bool> {
    loop {
        let buffered = input.fill_buf()?;
        let (len, zeros) = (buffered.len(), buffered.iter().take_while(|&&b| b == 0).count());
        input.consume(zeros);
        *at += zeros as u64;
        if len == 0 || zeros < len {
            return Ok(len == 0);
        }
    }
}

/// Pax records have no checksum. Without them, a member would get a shortened name.
fn has_lost_records(entry: &mut Entry<Tracked>) -> bool {
    let records = entry.pax_extensions().ok().flatten();
    let mut records = records.into_iter().flatten().peekable();
    records.peek().is_some() && records.all(|record| record.is_err())
}

/// Where a member's key ends. `None` if it is not data.
fn field_dot(name: &str) -> Option<usize> {
    let base = name.rfind('/').map_or(0, |slash| slash + 1);
    let top = name.split('/').next().unwrap_or_default();
    let is_data = !(is_litter(name) || top.starts_with("__") && top.ends_with("__"));
    name[base..].find('.').map(|dot| base + dot).filter(|_| is_data)
}

/// What the tar library is reading.
#[derive(Clone, Copy)]
enum Stage {
    BeforeHeaders,
    Headers { start: u64 },
    Content,
}

/// Counts the position in one archive, and limits what is read as a member's headers.
struct Tracked<'a> {
    input: &'a mut dyn Input,
    at: u64,
    stage: &'a Cell<Stage>,
}

impl Read for Tracked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.stage.get() {
            Stage::BeforeHeaders => self.stage.set(Stage::Headers { start: self.at }),
            Stage::Headers { start } if self.at - start > MAX_HEADER_BYTES => {
                return Err(io::Error::other("a member's headers are above the limit of 1 MiB"));
            }
            _ => {}
        }
        self.input.read(buffer).inspect(|&len| self.at += len as u64)
    }
}

impl Seek for Tracked<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(bytes @ 0..) = to else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        self.input.skip(bytes as u64)?;
        self.at += bytes as u64;
        Ok(self.at)
    }
}
