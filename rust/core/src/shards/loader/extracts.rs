//! Makes the extract that a request asks for, with as little reading as the checks allow.

use std::cell::OnceCell;

use super::ShardLoader;
use crate::catalog::Catalog;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::io::Sink;
use crate::shards::extract::{self, Extract, Input};
use crate::shards::request::Request;
use crate::shards::shard::Shard;
use crate::shards::subset::Subset;
use crate::storage::Outcome;

/// Fills a file of the pool or the cache with an extract.
pub(super) struct Extraction<'a> {
    loader: &'a ShardLoader,
    request: &'a Request,
    subset: &'a Subset,
    /// The whole shard, if it was at hand or had to be read.
    whole: OnceCell<Shard>,
    /// Kept, because the pool may try to store it in a second place.
    bytes: OnceCell<Vec<u8>>,
}

impl<'a> Extraction<'a> {
    /// `whole` is the shard, if the pool or the cache has it. It is not used as it is, because
    /// whole shards that stay pinned would take the room that the other extracts need.
    pub fn new(
        loader: &'a ShardLoader,
        request: &'a Request,
        subset: &'a Subset,
        whole: Option<Shard>,
    ) -> Self {
        let whole = whole.map_or_else(OnceCell::new, OnceCell::from);
        Self { loader, request, subset, whole, bytes: OnceCell::new() }
    }

    /// Fails as [`Kind::NoRoom`] if the shard has to stay whole.
    pub fn fill(&self, interrupt: Interrupt, sink: Sink) -> Result<()> {
        if let Some(bytes) = self.bytes.get() {
            return sink(bytes);
        }
        let bytes = self.read(interrupt)?;
        sink(self.bytes.get_or_init(|| bytes))
    }

    /// Gives the whole shard, if it is at hand, in place of an extract that could not be stored.
    pub fn or_whole(self, stored: Outcome<Shard>) -> Outcome<Shard> {
        match (stored, self.whole.into_inner()) {
            (Outcome::NoRoom, Some(whole)) => Outcome::Got(whole),
            (stored, _) => stored,
        }
    }

    fn read(&self, interrupt: Interrupt) -> Result<Vec<u8>> {
        let Self { loader, request, subset, .. } = *self;
        let whole = match self.whole.get() {
            Some(whole) => whole,
            None => match loader.read_from_file(request, subset, interrupt, Extract::read)? {
                Some(bytes) => return Ok(bytes),
                None => {
                    if let Some(bytes) =
                        loader.read_by_learned_checksums(request, subset, interrupt)
                    {
                        return Ok(bytes);
                    }
                    let whole = loader.decode_privately(request, interrupt)?;
                    loader.learn_checksums(request, &whole);
                    self.whole.get_or_init(|| whole)
                }
            },
        };
        let extract = Extract { number: request.number, subset, input: Input::Whole(whole) };
        // A damaged shard stays whole, so that the error comes with the damaged sample.
        extract.read(&loader.catalog, interrupt).map_err(|error| Error::new(Kind::NoRoom, error))
    }
}

impl ShardLoader {
    /// Reads the request's subset if that saves reading, and otherwise the whole shard, which can
    /// serve later requests too.
    pub(super) fn load_privately(&self, request: &Request, interrupt: Interrupt) -> Result<Shard> {
        let (catalog, number) = (&self.catalog, request.number);
        let has_grains = catalog.stream_of(number).listing.grains(&catalog.shard(number)) > 1;
        let extract = match request.subset.as_deref().filter(|_| has_grains) {
            Some(subset) => self.read_from_file(request, subset, interrupt, Extract::open)?,
            None => None,
        };
        extract.map_or_else(|| self.decode_privately(request, interrupt), Ok)
    }

    /// Has `read` take the subset straight from the file. `None` if the whole shard must be read.
    fn read_from_file<'a, T>(
        &'a self,
        request: &'a Request,
        subset: &'a Subset,
        interrupt: Interrupt,
        read: impl FnOnce(&Extract<'a>, &Catalog, Interrupt) -> Result<T>,
    ) -> Result<Option<T>> {
        let (number, found) = (request.number, request.file(&self.catalog, interrupt)?);
        if !extract::is_best_from_file(&self.catalog, number, subset, &found.file) {
            return Ok(None);
        }
        let info = self.catalog.shard(number);
        let has_unchecked_offsets = info.has_open_table() && info.checksum_seed.is_none();
        let extract = Extract { number, subset, input: Input::File(found) };
        self.counting_damage(number, &found.file, || {
            match read(&extract, &self.catalog, interrupt) {
                // With the whole shard, only the samples whose offsets are wrong fail.
                Err(error) if error.kind == Kind::Corrupt && has_unchecked_offsets => Ok(None),
                read => read.map(Some),
            }
        })
    }
}
