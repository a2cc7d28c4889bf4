//! Builds the index of files that have none, in parallel, and keeps each piece of it in the cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_128;

use super::{Options, contained, placeholder};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::parallel;
use crate::source::{Source, SourceFile};
use crate::storage::cache::{Cache, INDEX_SOURCE, Name, Root};

/// Changes with what a format finds out, or with how it says so.
const VERSION: u32 = 4;
/// A local file of this size is read again sooner than looked up.
const LEAST_KEPT_BYTES: u64 = 1 << 20;

/// The bytes of all streams' files that have been surveyed, and that are to be.
#[derive(Default)]
pub struct Progress {
    pub done: AtomicU64,
    pub total: AtomicU64,
}

/// A stream whose files are being listed.
#[derive(Clone)]
pub struct Opening<'a> {
    pub source: Arc<dyn Source>,
    pub options: &'a Options,
    /// The directory that the user chose for the cache.
    pub local: Option<&'a std::path::Path>,
    pub progress: &'a Progress,
    /// Differs between datasets, for files whose versions cannot be told apart.
    pub nonce: u64,
    /// The bytes at the start of every name that lead to its split.
    pub prefix_len: usize,
}

/// A file, or the stretch of one that starts at `start`.
pub(super) struct Piece {
    pub file: SourceFile,
    pub start: u64,
    pub bytes: u64,
}

impl From<SourceFile> for Piece {
    fn from(file: SourceFile) -> Self {
        Self { start: 0, bytes: file.version.bytes, file }
    }
}

impl Opening<'_> {
    /// What `look` finds in each piece. The processes of a node share the work and keep the results,
    /// which must depend on nothing but the piece and the `format`.
    pub(super) fn survey<T: Serialize + DeserializeOwned + Send>(
        &self,
        format: &str,
        pieces: &[Piece],
        interrupt: Interrupt,
        look: impl Fn(&Piece, Interrupt) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let cache = Root::new(self.local).ok().map(|r| Cache::new(vec![(INDEX_SOURCE, r)], None));
        let threads = if self.source.is_mounted() { parallel::cpus() } else { parallel::REQUESTS };
        self.progress.total.fetch_add(pieces.iter().map(|piece| piece.bytes).sum(), Relaxed);
        let mut results: Vec<_> = pieces.iter().map(|_| None).collect();
        loop {
            let pending: Vec<_> = (0..pieces.len()).filter(|&at| results[at].is_none()).collect();
            if pending.is_empty() {
                return Ok(results.into_iter().flatten().collect());
            }
            let found = parallel::map(&pending, threads, interrupt, |&at, interrupt| {
                let piece = &pieces[at];
                let look = |stop: Interrupt| {
                    contained(&piece.file.path, || look(piece, stop))
                        .map_err(|error| placeholder::explain(&piece.file, error, stop))
                };
                let found = remembered(cache.as_ref(), format, piece, interrupt, look)?;
                self.progress.done.fetch_add(found.as_ref().map_or(0, |_| piece.bytes), Relaxed);
                Ok(found)
            })?;
            if found.iter().all(Option::is_none) {
                std::thread::sleep(crate::storage::cache::POLL);
                Error::check(interrupt)?;
            }
            pending.into_iter().zip(found).for_each(|(at, found)| results[at] = found);
        }
    }
}

/// `None` while another process is at it.
fn remembered<T: Serialize + DeserializeOwned>(
    cache: Option<&Cache>,
    format: &str,
    Piece { file, start, .. }: &Piece,
    interrupt: Interrupt,
    look: impl Fn(Interrupt) -> Result<T>,
) -> Result<Option<T>> {
    let is_quick = file.source.is_mounted() && file.version.bytes < LEAST_KEPT_BYTES;
    let Some(cache) = cache.filter(|_| !is_quick && !file.version.is_vague) else {
        return look(interrupt).map(Some);
    };
    let key = xxh3_128(format!("{VERSION} {format} {} {start}", file.identity()).as_bytes());
    let (name, mut own) = (Name { source: INDEX_SOURCE, key }, None);
    let kept = cache.open_or_fill(name, 0, None, interrupt, |interrupt, sink| {
        let found = own.insert(look(interrupt)).as_ref().map_err(Error::clone)?;
        sink(&serde_json::to_vec(found).map_err(|cause| Error::new(Kind::Io, cause))?)
    });
    // A cache that fails costs only time.
    match (own, kept) {
        (Some(own), _) => own.map(Some),
        (None, Ok(crate::storage::Outcome::Later)) => Ok(None),
        (None, Ok(crate::storage::Outcome::Got(bytes))) => {
            let read = serde_json::from_reader(std::io::BufReader::new(bytes.reader()));
            read.ok().filter(|_| bytes.is_intact()).map_or_else(|| look(interrupt), Ok).map(Some)
        }
        (None, _) => Error::check(interrupt).and_then(|()| look(interrupt)).map(Some),
    }
}
