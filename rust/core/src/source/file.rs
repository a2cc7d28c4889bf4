//! One version of one of a source's files. It holds no descriptor.

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use super::{Source, Version, directory};
use crate::compression::Compression;
use crate::error::{Error, Interrupt, Result};
use crate::format::FileInfo;
use crate::hash::Hasher;
use crate::pool::Sink;
use crate::sys::mapping::Bytes;

/// Small enough to stay in the CPU's cache between decoding and writing.
const PIECE_BYTES: usize = 1 << 17;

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
            let path = source.root().join(name).into();
            Ok(Self { source: source.clone(), name: name.into(), path, version: version? })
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

    /// `false` also if finding out would take a request.
    pub fn is_current(&self) -> bool {
        self.source.is_mounted()
            && Self::find(&self.source, &self.name, &|| false)
                .is_ok_and(|found| found.version.tag == self.version.tag)
    }

    /// Names this version of the file at this place.
    pub fn identity(&self) -> u128 {
        xxh3_128_with_seed(self.name.as_bytes(), self.source.identity()) ^ self.version.tag
    }

    /// Only for a file of a mounted source.
    pub fn map(&self) -> Result<Bytes> {
        Bytes::map(&directory::open(self)?, self.version.bytes as usize)
            .map_err(|cause| Error::io("map", &self.path, cause))
    }

    pub fn read_all(&self, interrupt: Interrupt) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = |input: &mut dyn Read| {
            input.read_to_end(&mut bytes).map_err(|cause| Error::io("read", &self.path, cause))
        };
        self.watch(&mut self.source.open(self, interrupt)?, &mut |_| {}, read)?;
        Ok(bytes)
    }

    /// Lets `read` at the file, and also gives a hash of all of it.
    pub fn read_hashing<T>(
        &self,
        interrupt: Interrupt,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<(T, u64)> {
        self.read_hashing_from(&mut self.source.open(self, interrupt)?, read)
    }

    /// The same for a copy of its content.
    pub fn read_hashing_from<T>(
        &self,
        input: &mut dyn Read,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<(T, u64)> {
        let mut hasher = Xxh3::new();
        let value = self.watch(input, &mut |piece| hasher.update(piece), read)?;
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
        let failed = |cause| flawed(format_args!("it does not decompress ({cause})"));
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
        self.watch(&mut self.source.open(self, interrupt)?, &mut hash, read)?;
        match (info.hash, hasher.map(Hasher::finish_hex)) {
            (Some((algorithm, listed)), Some(found)) if !found.eq_ignore_ascii_case(listed) => {
                let name = algorithm.name();
                Err(flawed(format_args!("its {name} hash is {found}, but the index says {listed}")))
            }
            _ => Ok(()),
        }
    }

    /// Shows `see` all of the input. A failure of the input wins over what `read` makes of it.
    fn watch<T>(
        &self,
        input: &mut dyn Read,
        see: &mut dyn FnMut(&[u8]),
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let failure = Cell::new(None);
        let mut watched = ReadWith(|buffer: &mut [u8]| match input.read(buffer) {
            Ok(len) => {
                see(&buffer[..len]);
                Ok(len)
            }
            Err(cause) => {
                let error = cause.downcast().unwrap_or_else(|e| Error::io("read", &self.path, e));
                failure.set(failure.take().or(Some(error)));
                Err(io::ErrorKind::Other.into())
            }
        });
        let value = read(&mut watched).inspect(|_| drop(io::copy(&mut watched, &mut io::sink())));
        failure.take().map_or(value, Err)
    }
}

struct ReadWith<F>(F);

impl<F: FnMut(&mut [u8]) -> io::Result<usize>> Read for ReadWith<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0(buffer)
    }
}
