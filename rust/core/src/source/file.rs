//! One version of one of a source's files. It holds no descriptor.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use super::{Found, Source, Version, directory};
use crate::error::{Error, Interrupt, Result};
use crate::io::Sink;
use crate::io::compression::Compression;
use crate::io::hash::{Algorithm, Hasher};
use crate::sys::mapping::Bytes;

/// Small enough to stay in the CPU's cache between decoding and writing.
const PIECE_BYTES: usize = 1 << 17;
/// From here on, several requests are quicker than one.
pub(super) const LONG_RANGE_BYTES: u64 = 16 << 20;

type Observer<'a> = &'a mut dyn FnMut(&[u8]);

/// What an index says of a file.
#[derive(Clone, Copy)]
pub struct FileInfo<'a> {
    /// Relative to the dataset's directory, and never outside it.
    pub name: &'a str,
    pub bytes: u64,
    /// The hash to check when the file is read whole, in hex.
    pub hash: Option<(Algorithm, &'a str)>,
}

#[derive(Clone)]
pub struct SourceFile {
    pub source: Arc<dyn Source>,
    pub name: Arc<str>,
    /// What messages call it.
    pub path: Arc<Path>,
    pub version: Version,
}

impl SourceFile {
    pub fn find_all(
        source: &Arc<dyn Source>,
        names: &[&str],
        interrupt: Interrupt,
    ) -> Vec<Result<Self>> {
        let file = |(version, &name): (Result<Version>, &&str)| {
            Ok(Found { name: name.into(), version: version? }.file(source))
        };
        source.find(names, interrupt).into_iter().zip(names).map(file).collect()
    }

    pub fn find(source: &Arc<dyn Source>, name: &str, interrupt: Interrupt) -> Result<Self> {
        Self::find_all(source, &[name], interrupt).remove(0)
    }

    /// Checks its size against the index.
    pub fn listed_as(self, info: FileInfo) -> Result<Self> {
        let (found, listed) = (self.version.bytes, info.bytes);
        if found != listed {
            let problem = format_args!("it has {found} bytes, but the index says {listed}");
            return Err(Error::corrupt(&self.path, problem));
        }
        Ok(self)
    }

    /// Checks that it has not been written to since it had that tag.
    pub fn written_as(self, write_tag: u64) -> Result<Self> {
        if self.version.write_tag == write_tag { Ok(self) } else { Err(Error::changed(&self.path)) }
    }

    /// `false` also if finding out would take a request.
    pub fn is_current(&self) -> bool {
        self.source.is_mounted() && self.version_now().is_some_and(|v| v.tag == self.version.tag)
    }

    /// Names this version of the file at this place.
    pub fn identity(&self) -> u128 {
        xxh3_128_with_seed(self.name.as_bytes(), self.source.identity()) ^ self.version.tag
    }

    /// What its name leads to now. This and the next three are only for a mounted source.
    pub fn version_now(&self) -> Option<Version> {
        self.path.metadata().and_then(directory::version_of).ok()
    }

    /// Whether it may have been written to or replaced after that moment.
    pub fn is_newer_than(&self, moment: i64) -> bool {
        directory::is_newer_than(self, moment)
    }

    pub fn open_mounted(&self) -> Result<std::fs::File> {
        directory::open(self)
    }

    pub fn map(&self, range: Range<u64>) -> Result<Bytes> {
        self.check_holds(&range)?;
        Bytes::map(&self.open_mounted()?, range.start as usize..range.end as usize)
            .map_err(|cause| Error::io("map", &self.path, cause))
    }

    pub fn whole(&self) -> Range<u64> {
        0..self.version.bytes
    }

    pub fn undecodable(&self, cause: io::Error) -> Error {
        let flawed =
            |cause| Error::corrupt(&self.path, format_args!("it does not decompress ({cause})"));
        cause.downcast().unwrap_or_else(flawed)
    }

    pub fn read_range(&self, range: Range<u64>, interrupt: Interrupt) -> Result<Vec<u8>> {
        self.read_ranges(&[range], interrupt).map(|mut read| read.remove(0))
    }

    pub fn read_ranges(&self, ranges: &[Range<u64>], interrupt: Interrupt) -> Result<Vec<Vec<u8>>> {
        ranges.iter().try_for_each(|range| self.check_holds(range))?;
        let is_short = |range: &Range<u64>| range.end - range.start < LONG_RANGE_BYTES;
        if self.source.is_mounted() || self.version.has_ranges && ranges.iter().all(is_short) {
            let ranges: Vec<_> = ranges.iter().map(|range| (self, range.clone())).collect();
            return self.source.read_ranges(&ranges, interrupt);
        }
        let read = |range: &Range<u64>| {
            // A server may state a wrong size, so beyond this the memory grows with what arrives.
            let mut bytes =
                Vec::with_capacity((range.end - range.start).min(LONG_RANGE_BYTES) as usize);
            let read = self.source.open(self, range.clone(), interrupt)?.read_to_end(&mut bytes);
            read.map(|_| bytes).map_err(|cause| self.undecodable(cause))
        };
        ranges.iter().map(read).collect()
    }

    /// Gives `read` a range's decompressed content, of which it may take as much as it wants.
    pub fn stream<T>(
        &self,
        range: Range<u64>,
        compression: Option<Compression>,
        interrupt: Interrupt,
        read: impl FnOnce(&mut dyn BufRead) -> Result<T>,
    ) -> Result<T> {
        self.check_holds(&range)?;
        let mut input = self.source.open(self, range, interrupt)?;
        let mut input = ReadWith(|buffer: &mut [u8]| {
            Error::check(interrupt).map_err(io::Error::other).and_then(|()| input.read(buffer))
        });
        self.watch(&mut input, None, |input| {
            let mut input = BufReader::with_capacity(PIECE_BYTES, input);
            let Some(method) = compression else { return read(&mut input) };
            let content = method.decoder(input).map_err(|cause| self.undecodable(cause))?;
            read(&mut BufReader::with_capacity(PIECE_BYTES, content))
        })
    }

    /// The file from byte `at` on. It is fetched in small pieces, as they are read.
    pub fn rest_from(&self, mut at: u64, interrupt: Interrupt) -> impl BufRead {
        let read = move |buffer: &mut [u8]| {
            let end = self.version.bytes.min(at + buffer.len() as u64);
            let range = std::mem::replace(&mut at, end)..end;
            let bytes =
                if range.is_empty() { Ok(Vec::new()) } else { self.read_range(range, interrupt) };
            bytes.map_err(io::Error::other)?.as_slice().read(buffer)
        };
        BufReader::with_capacity(PIECE_BYTES, ReadWith(read))
    }

    pub fn check_holds(&self, range: &Range<u64>) -> Result<()> {
        let (size, end) = (self.version.bytes, range.end);
        match range.start <= end && end <= size {
            true => Ok(()),
            false => Err(Error::corrupt(
                &self.path,
                format_args!("it has {size} bytes, and should have {end} or more"),
            )),
        }
    }

    pub fn read_all(&self, interrupt: Interrupt) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = |input: &mut dyn Read| {
            input.read_to_end(&mut bytes).map_err(|cause| Error::io("read", &self.path, cause))
        };
        self.watch(&mut self.source.open(self, self.whole(), interrupt)?, None, read)?;
        Ok(bytes)
    }

    /// Gives `read` the file, and also returns a hash of all of it.
    pub fn read_hashing<T>(
        &self,
        interrupt: Interrupt,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<(T, u64)> {
        self.read_hashing_from(&mut self.source.open(self, self.whole(), interrupt)?, read)
    }

    /// Like [`Self::read_hashing`], but reads a copy of its content.
    pub fn read_hashing_from<T>(
        &self,
        input: &mut dyn Read,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<(T, u64)> {
        let mut hasher = Xxh3::new();
        let value = self.watch(input, Some(&mut |piece| hasher.update(piece)), read)?;
        Ok((value, hasher.digest()))
    }

    /// Reads the whole file and passes exactly `raw_bytes` of content to `sink`. Checks the hash in
    /// `info`, so the content may be used only if this succeeds.
    pub fn decode(
        &self,
        info: FileInfo,
        compression: Option<Compression>,
        raw_bytes: u64,
        interrupt: Interrupt,
        sink: Sink,
    ) -> Result<()> {
        let flawed = |problem: std::fmt::Arguments| Error::corrupt(&self.path, problem);
        let failed = |cause| self.undecodable(cause);
        let read = |input: &mut dyn Read| {
            let mut content: Box<dyn Read> = match compression {
                Some(method) => {
                    method.decoder(BufReader::with_capacity(PIECE_BYTES, input)).map_err(failed)?
                }
                None => Box::new(input),
            };
            let mut piece = vec![0; PIECE_BYTES.min(raw_bytes as usize + 1)];
            let mut total = 0;
            loop {
                Error::check(interrupt)?;
                let len = content.read(&mut piece).map_err(failed)?;
                total += len as u64;
                if total > raw_bytes || (len == 0 && total < raw_bytes) {
                    let relation = if len == 0 { "less" } else { "more" };
                    return Err(flawed(format_args!(
                        "it holds {relation} than the {raw_bytes} bytes that the index says"
                    )));
                } else if len == 0 {
                    return Ok(());
                }
                sink(&piece[..len])?;
            }
        };
        let mut hasher = info.hash.map(|(algorithm, _)| algorithm.hasher());
        let mut hash = |piece: &[u8]| hasher.iter_mut().for_each(|hasher| hasher.update(piece));
        self.watch(&mut self.source.open(self, self.whole(), interrupt)?, Some(&mut hash), read)?;
        hasher.zip(info.hash).map_or(Ok(()), |(hasher, listed)| self.compare_hash(hasher, listed))
    }

    /// Fails unless a hasher that has seen all of the file gives the listed hash.
    pub fn compare_hash(
        &self,
        hasher: Hasher,
        (algorithm, listed): (Algorithm, &str),
    ) -> Result<()> {
        let (name, found) = (algorithm.name(), hasher.finish_hex());
        if found.eq_ignore_ascii_case(listed) {
            return Ok(());
        }
        let problem = format_args!("its {name} hash is {found}, but the index says {listed}");
        Err(Error::corrupt(&self.path, problem))
    }

    /// Gives `read` the input, and shows `see` all of it, also what `read` leaves. If the input
    /// fails, that error is returned in place of the one that `read` makes of it.
    fn watch<T>(
        &self,
        input: &mut dyn Read,
        mut see: Option<Observer>,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let (failure, is_seen) = (Cell::new(None), see.is_some());
        let mut watched = ReadWith(|buffer: &mut [u8]| match input.read(buffer) {
            Ok(len) => {
                see.iter_mut().for_each(|see| see(&buffer[..len]));
                Ok(len)
            }
            Err(cause) => {
                let error = cause.downcast().unwrap_or_else(|e| Error::io("read", &self.path, e));
                failure.set(failure.take().or(Some(error)));
                Err(io::ErrorKind::Other.into())
            }
        });
        let value = read(&mut watched);
        if value.is_ok() && is_seen {
            let _ = io::copy(&mut watched, &mut io::sink());
        }
        failure.take().map_or(value, Err)
    }
}

struct ReadWith<F>(F);

impl<F: FnMut(&mut [u8]) -> io::Result<usize>> Read for ReadWith<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0(buffer)
    }
}
