//! A dataset's files. They are only ever opened for reading.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use crate::compression::Compression;
use crate::error::{Error, Interrupt, Result};
use crate::format::FileInfo;
use crate::hash::Hasher;
use crate::pool::Sink;
use crate::sys::mapping::Bytes;

/// Small enough to stay in the CPU's cache between decoding and writing.
const PIECE_BYTES: usize = 1 << 17;

/// Differs whenever a file has been replaced or written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub bytes: u64,
    inode: u64,
    /// Change times, which unlike modification times cannot be set back.
    changed: (i64, i64),
}

impl Version {
    fn of(metadata: Metadata) -> io::Result<Self> {
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        Ok(Self { bytes: metadata.len(), inode: metadata.ino(), changed })
    }
}

/// One version of a file. It holds no descriptor.
#[derive(Clone)]
pub struct SourceFile {
    pub path: Arc<Path>,
    pub version: Version,
}

impl SourceFile {
    pub fn find(path: &Path) -> Result<Self> {
        let version = path.metadata().and_then(Version::of);
        Ok(Self {
            path: path.into(),
            version: version.map_err(|cause| Error::io("open", path, cause))?,
        })
    }

    /// Finds a file that an index lists, and checks its size.
    pub fn find_listed(path: &Path, info: FileInfo) -> Result<Self> {
        let source = Self::find(path)?;
        let (found, listed) = (source.version.bytes, info.bytes);
        if found != listed {
            let problem = format_args!("it has {found} bytes, but the index says {listed}");
            return Err(Error::corrupt(path, problem));
        }
        Ok(source)
    }

    pub fn is_current(&self) -> bool {
        Self::find(&self.path).is_ok_and(|found| found.version == self.version)
    }

    /// Names this version of the file at this place.
    pub fn identity(&self) -> u128 {
        let Version { bytes, inode, changed } = self.version;
        let mut hasher = Xxh3::new();
        hasher.update(self.path.as_os_str().as_bytes());
        for number in [bytes, inode, changed.0 as u64, changed.1 as u64] {
            hasher.update(&number.to_le_bytes());
        }
        hasher.digest128()
    }

    /// Lets `read` at the file, and also gives a hash of all of it.
    pub fn read_hashing<T>(
        &self,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<(T, u64)> {
        let (mut hasher, mut failure) = (Xxh3::new(), None);
        let mut input = Watched(self.open()?, |piece: Piece| match piece {
            Ok(bytes) => hasher.update(bytes),
            Err(errno) => failure = Some(errno),
        });
        let value = read(&mut input).inspect(|_| drop(io::copy(&mut input, &mut io::sink())));
        match failure {
            Some(errno) => Err(Error::io("read", &self.path, errno)),
            None => Ok((value?, hasher.digest())),
        }
    }

    pub fn read_range(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let read = self.open()?.read_exact_at(&mut bytes, range.start);
        read.map(|()| bytes).map_err(|cause| Error::io("read", &self.path, cause))
    }

    pub fn map(&self) -> Result<Bytes> {
        Bytes::map(&self.open()?, self.version.bytes as usize)
            .map_err(|cause| Error::io("map", &self.path, cause))
    }

    fn open(&self) -> Result<File> {
        let open = || {
            let file = File::open(&self.path)?;
            // Not the change time: a new hard link or mode moves that too.
            let Version { bytes, inode, .. } = Version::of(file.metadata()?)?;
            if (bytes, inode) != (self.version.bytes, self.version.inode) {
                return Err(io::Error::other("it changed while it was being opened"));
            }
            Ok(file)
        };
        open().map_err(|cause| Error::io("open", &self.path, cause))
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
        let mut hasher = info.hash.map(|(algorithm, _)| algorithm.hasher());
        let mut input = Watched(self.open()?, |piece: Piece| {
            hasher.iter_mut().zip(piece).for_each(|(hasher, bytes)| hasher.update(bytes));
        });
        let flawed = |problem: std::fmt::Arguments| Error::corrupt(&self.path, problem);
        let failed = |cause: io::Error| match cause.raw_os_error() {
            Some(_) => Error::io("read", &self.path, cause),
            None => flawed(format_args!("it does not decompress ({cause})")),
        };
        {
            let buffered = BufReader::with_capacity(PIECE_BYTES, &mut input);
            let mut content = match compression {
                Some(compression) => compression.decoder(buffered).map_err(failed)?,
                None => Box::new(buffered),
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
                    break;
                }
                sink(&piece[..len])?;
            }
        }
        io::copy(&mut input, &mut io::sink()).map_err(failed)?;
        match (info.hash, hasher.map(Hasher::finish_hex)) {
            (Some((algorithm, listed)), Some(found)) if !found.eq_ignore_ascii_case(listed) => {
                let name = algorithm.name();
                Err(flawed(format_args!("its {name} hash is {found}, but the index says {listed}")))
            }
            _ => Ok(()),
        }
    }
}

type Piece<'a> = rustix::io::Result<&'a [u8]>;

/// Shows everything that is read from the file to the function.
struct Watched<F>(File, F);

impl<F: FnMut(Piece)> Read for Watched<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut *buffer));
        self.1(read.map(|len| &buffer[..len]));
        Ok(read?)
    }
}
