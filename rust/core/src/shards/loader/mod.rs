//! Turns a shard's stored file into readable bytes: mapped in place, pooled, cached, or private.

mod cached;
mod decode;
mod extracts;
mod learned;
mod pooled;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};

use super::activity::{Activities, Activity};
use super::check::Checker;
use super::in_place::InPlace;
use super::request::{Effort, Request};
use super::shard::{Residence, Shard};
use crate::catalog::Catalog;
use crate::catalog::stream_files::{Caching, ShardFile};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::format::Part;
use crate::source::SourceFile;
use crate::storage::Outcome;
use crate::storage::pool::{JobSettings, Pool};
use crate::sys::mapping::Bytes;

pub struct ShardLoader {
    catalog: Arc<Catalog>,
    pub pool: Pool,
    pub checker: Checker,
    pub activities: Activities,
    /// How often each shard has failed to decode, by its identity, so that the retries end.
    damaged: Mutex<FxHashMap<u128, (u32, Error)>>,
    /// The identities of the user's own copies that are not what the index says.
    bad_copies: Mutex<FxHashSet<u128>>,
}

impl ShardLoader {
    pub fn new(catalog: Arc<Catalog>, job: &JobSettings) -> Self {
        // A stated limit covers all use of the disk, and downloads need it more than the pool does.
        let caches = catalog.streams.iter().any(|s| s.files.caching == Caching::Always);
        let may_use_disk = catalog.needs_pool() && !(caches && job.disk_limit_bytes.is_some());
        let pool = Pool::join(job, may_use_disk);
        let activities = Activities::default();
        let checker = Checker::new(catalog.clone(), pool.first_region(), activities.clone());
        let (damaged, bad_copies) = Default::default();
        Self { pool, checker, activities, catalog, damaged, bad_copies }
    }

    /// Makes one attempt. It never waits for another process, and gives `Later` instead.
    pub fn load(
        &self,
        request: &Request,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Shard>> {
        let _activity = self.activities.begin(request.number, Activity::Opening);
        let outcome = retry_damaged(interrupt, || self.load_once(request, effort, interrupt))?;
        match &outcome {
            Outcome::Later if effort != Effort::OnlyIfPooled => {
                request.note_waiting(&self.activities);
            }
            Outcome::Got(shard) if shard.residence == Residence::Private => {
                self.warn_of_private(request, shard);
            }
            _ => {}
        }
        Ok(outcome)
    }

    /// Reads a shard from its source, and keeps it nowhere.
    pub fn load_afresh(&self, number: u32, interrupt: Interrupt) -> Result<Shard> {
        let request = Request::new(number, None);
        retry_damaged(interrupt, || self.decode_privately(&request, interrupt))
    }

    fn warn_of_private(&self, request: &Request, shard: &Shard) {
        let (full, remedy) = match self.catalog.files_of(request.number).caching {
            Caching::Always => ("the cache", "raise cache_limit, or pass a local= with more room"),
            _ => ("shared memory or on local disk", "raise shm_limit or cache_limit"),
        };
        log::warn!(
            "there is no room for {} in {full}, so this process keeps some of its samples in its \
             own memory and reads the file again for the others, which is slow: {remedy}",
            shard.path.display()
        );
    }

    fn load_once(
        &self,
        request: &Request,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Shard>> {
        let caching = self.catalog.files_of(request.number).caching;
        let uses_cache = match caching {
            Caching::Never => false,
            Caching::Preferred => !request.is_for_indexing,
            Caching::Always => true,
        };
        let Some(cache) = self.catalog.cache.as_ref().filter(|_| uses_cache) else {
            return self.load_uncached(request, effort, interrupt);
        };
        if effort == Effort::OnlyIfPooled {
            return Ok(Outcome::Later);
        }
        match (self.load_cached(cache, request, interrupt), caching, effort) {
            (Ok(Outcome::NoRoom), Caching::Always, Effort::Anywhere) => {
                self.load_privately(request, interrupt).map(Outcome::Got)
            }
            (Ok(Outcome::NoRoom), _, Effort::Anywhere) => {
                self.load_uncached(request, effort, interrupt)
            }
            (Err(error), Caching::Preferred, _)
                if matches!(error.kind, Kind::Io | Kind::Denied) =>
            {
                log::warn!("a shard is read from the network, without a local copy: {error}");
                self.load_uncached(request, effort, interrupt)
            }
            (cached, ..) => cached,
        }
    }

    /// Maps a mounted file where it lies, or decodes it into the pool if it needs that.
    fn load_uncached(
        &self,
        request: &Request,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Shard>> {
        let ShardFile { file, is_compressed } = request.file(&self.catalog, interrupt)?;
        let number = request.number;
        let info = self.catalog.shard(number);
        let is_rewritten = info.part.is_some_and(Part::is_rewritten);
        if !is_compressed && !is_rewritten {
            let is_on_network = self.catalog.files_of(number).is_on_network;
            return self.map(number, file, is_on_network).map(Outcome::Got);
        }
        match self.load_pooled(request, file, effort, interrupt)? {
            Outcome::NoRoom if effort == Effort::Anywhere => {
                self.load_privately(request, interrupt).map(Outcome::Got)
            }
            pooled => Ok(pooled),
        }
    }

    /// Leaves the check of the hash to the reader, who knows when that is needed.
    fn map(&self, number: u32, file: &SourceFile, is_on_network: bool) -> Result<Shard> {
        let (files, info) = (self.catalog.files_of(number), self.catalog.shard(number));
        let span = info.part.map_or(file.whole(), |part| part.span.clone());
        let shard = self.shard(number, file, file.map(span)?, Residence::Source)?;
        let has_hash = info.raw.hash.is_some() && info.part.is_none();
        let is_checked_first = has_hash
            && (files.hashes_raw_files
                || files.source.is_mounted() && files.may_have_replaced(file));
        let in_place = InPlace::new(number, file.clone(), is_on_network, is_checked_first);
        if !has_hash {
            in_place.verdict.get_or_init(|| Ok(()));
        }
        Ok(shard.mapped_in_place(in_place))
    }

    fn shard(
        &self,
        number: u32,
        file: &SourceFile,
        bytes: Bytes,
        residence: Residence,
    ) -> Result<Shard> {
        Shard::new(&self.catalog, number, Some(file.clone()), bytes, residence, None)
    }
}

/// Loads again after a damaged download. [`ShardLoader::decode`] limits how often that can be.
fn retry_damaged<T>(interrupt: Interrupt, load: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        match load() {
            Err(error) if error.kind == Kind::Lost => Error::check(interrupt)?,
            loaded => return loaded,
        }
    }
}
