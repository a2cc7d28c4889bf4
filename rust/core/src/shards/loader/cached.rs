//! Loads shards through the disk cache, or from the copies that the user has put in `local`.

use xxhash_rust::xxh3::xxh3_128;

use super::ShardLoader;
use super::extracts::Extraction;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::io::Sink;
use crate::shards::request::Request;
use crate::shards::shard::{Residence, Shard};
use crate::shards::subset::Subset;
use crate::source::SourceFile;
use crate::storage::Outcome;
use crate::storage::cache::{Cache, Name};
use crate::storage::region::roots;
use crate::sys::locked;

impl ShardLoader {
    /// Whether the shard needs no download.
    pub fn is_cached(&self, request: &Request, interrupt: Interrupt) -> Result<bool> {
        let contains = |subset| {
            let name = self.cache_name(request, subset, interrupt)?;
            Ok(self.catalog.cache.as_ref().is_some_and(|cache| cache.contains(name)))
        };
        Ok(contains(request.subset.as_deref())?
            || request.subset.is_some() && contains(None)?
            || self.find_own_copy(request.number).is_some())
    }

    pub(super) fn load_cached(
        &self,
        cache: &Cache,
        request: &Request,
        interrupt: Interrupt,
    ) -> Result<Outcome<Shard>> {
        let (number, subset) = (request.number, request.subset.as_deref());
        if let Some(shard) = self.map_own_copy(number, interrupt) {
            return Ok(Outcome::Got(shard));
        }
        let name = self.cache_name(request, subset, interrupt)?;
        let Some(subset) = subset else {
            let bytes = self.catalog.shard(number).raw.bytes;
            let decode = |interrupt: Interrupt, sink: Sink| self.decode(request, interrupt, sink);
            return self.open_or_fill(cache, request, None, (name, bytes), interrupt, decode);
        };
        let whole = match cache.contains(name) {
            true => None,
            false => self.open_whole(cache, request, interrupt)?,
        };
        let extraction = Extraction::new(self, request, subset, whole);
        let entry = (name, subset.expected_bytes(self.catalog.shard(number)));
        let fill = |interrupt: Interrupt, sink: Sink| extraction.fill(interrupt, sink);
        let stored = self.open_or_fill(cache, request, Some(subset), entry, interrupt, fill)?;
        Ok(extraction.or_whole(stored))
    }

    /// The whole shard, if the cache has it.
    fn open_whole(
        &self,
        cache: &Cache,
        request: &Request,
        interrupt: Interrupt,
    ) -> Result<Option<Shard>> {
        let name = self.cache_name(request, None, interrupt)?;
        if !cache.contains(name) {
            return Ok(None);
        }
        let decline = |_: Interrupt, _: Sink| Err(Error::new(Kind::NoRoom, "it has been evicted"));
        Ok(match self.open_or_fill(cache, request, None, (name, 0), interrupt, decline)? {
            Outcome::Got(whole) => Some(whole),
            Outcome::Later | Outcome::NoRoom => None,
        })
    }

    /// [`Cache::open_or_fill`] for the whole shard, or the extract of `subset`.
    fn open_or_fill(
        &self,
        cache: &Cache,
        request: &Request,
        subset: Option<&Subset>,
        (name, expected_bytes): (Name, u64),
        interrupt: Interrupt,
        fill: impl FnOnce(Interrupt, Sink) -> Result<()>,
    ) -> Result<Outcome<Shard>> {
        let (number, job) = (request.number, self.pool.first_region());
        let cached = cache.open_or_fill(name, expected_bytes, job.as_deref(), interrupt, fill)?;
        let has_hash = self.catalog.shard(number).stored().hash.is_some();
        let source = request.known_file().filter(|_| !has_hash);
        cached.and_then(|bytes| {
            let file = source.map(|found| found.file.clone());
            let shard = Shard::new(&self.catalog, number, file, bytes, Residence::Cache, subset);
            shard.inspect_err(|_| cache.discard(name))
        })
    }

    /// It depends on the hash in the index, or without one on the file's version.
    fn cache_name(
        &self,
        request: &Request,
        subset: Option<&Subset>,
        interrupt: Interrupt,
    ) -> Result<Name> {
        let number = request.number;
        let (files, info) = (self.catalog.files_of(number), self.catalog.shard(number));
        let content = match info.stored().hash {
            Some((algorithm, hex)) => format!("{} {hex}", algorithm.name()),
            // The part's tag, which is in `part_hash`, covers the versions of its files.
            None if info.part.is_some_and(|part| !part.files.is_empty()) => String::new(),
            None => {
                let version = &request.file(&self.catalog, interrupt)?.file.version;
                format!("{} {}", version.tag, u64::from(version.is_vague) * files.built_on.nonce)
            }
        };
        let subset = subset.map(|subset| subset.id);
        let text = format!("{content} {} {subset:?} {}", info.raw.bytes, info.stored().name);
        let key = xxh3_128(text.as_bytes()) ^ self.part_hash(number);
        Ok(Name { source: files.source.identity(), key })
    }

    /// The user's own copy of a shard, if the index has a hash to check it by.
    fn find_own_copy(&self, number: u32) -> Option<SourceFile> {
        let info = self.catalog.shard(number);
        let copies = self.catalog.files_of(number).own_copies.as_ref();
        let copies = copies.filter(|_| info.raw.hash.is_some() && info.part.is_none())?;
        SourceFile::find(copies, info.raw.name, &|| false).and_then(|f| f.listed_as(info.raw)).ok()
    }

    /// Maps the user's own copy, if there is one and it matches its hash.
    fn map_own_copy(&self, number: u32, interrupt: Interrupt) -> Option<Shard> {
        let is_untried = |file: &SourceFile| !locked(&self.bad_copies).contains(&file.identity());
        let file = self.find_own_copy(number).filter(is_untried)?;
        let shard = self.map(number, &file, roots::is_network(&file.path));
        let checked =
            shard.and_then(|shard| self.checker.finish(&shard, interrupt).map(|()| shard));
        if checked.as_ref().is_err_and(|error| matches!(error.kind, Kind::Corrupt | Kind::Usage)) {
            locked(&self.bad_copies).insert(file.identity());
        }
        checked.ok()
    }
}
