//! The shards of a dataset that are open in this process. Its threads load each only once.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::catalog::Catalog;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::order::Pick;
use crate::shards::check::PendingCheck;
use crate::shards::extract::{Extract, Input};
use crate::shards::loader::ShardLoader;
use crate::shards::recent::Recent;
use crate::shards::request::{Effort, Request};
use crate::shards::shard::{Residence, Shard};
use crate::shards::subset::Subset;
use crate::source::SourceFile;
use crate::storage::Outcome;
use crate::storage::pool::JobSettings;
use crate::storage::region::Region;
use crate::sys::locked;

/// Shards stay mapped between passes up to this size, which bounds the page tables.
const MAPPED_BYTES: usize = 8 << 30;
/// How often to look at a shard that another process is decoding.
const POLL: Duration = Duration::from_millis(2);

pub struct OpenShards {
    pub catalog: Arc<Catalog>,
    pub job: JobSettings,
    pub loader: ShardLoader,
    /// The checks that passes have left undone.
    pub pending_checks: Mutex<Vec<PendingCheck>>,
    /// Whether a pass has been short of memory. Its mappings stay paged, so later passes page too.
    pub is_paged: AtomicBool,
    state: Mutex<State>,
    loaded: Condvar,
    cache_budget_bytes: Mutex<Option<u64>>,
    raw_bytes: u64,
}

#[derive(Default)]
struct State {
    /// Every shard and extract that something in this process holds.
    open: FxHashMap<u32, SmallVec<[Weak<Shard>; 1]>>,
    loading: FxHashSet<u32>,
    /// The last failure of each shard. Threads that waited for it take it, and do not each retry.
    failed: FxHashMap<u32, (Instant, Error)>,
    /// Shards that stay mapped, so that the next pass need not open them again.
    between_passes: Recent,
    /// Decoded shards that indexing has used, so that it need not map one for every sample.
    indexed: Recent,
}

/// Takes the shards that a caller has asked for. `at` is an index into its requests.
pub trait Receiver {
    /// Whether an open extract in private memory has all the samples that the caller needs.
    fn accepts(&self, _place: usize, _extract: &Shard) -> bool {
        false
    }

    /// What to keep of a shard that had to be decoded into private memory.
    fn reduce(&self, _place: usize, shard: Shard) -> Arc<Shard> {
        Arc::new(shard)
    }

    fn receive(&mut self, at: usize, shard: Result<Arc<Shard>>) -> Result<()>;
}

/// Takes the one shard that it is given.
#[derive(Default)]
struct Single(Option<Arc<Shard>>);

impl Receiver for Single {
    fn receive(&mut self, _: usize, shard: Result<Arc<Shard>>) -> Result<()> {
        shard.map(|shard| self.0 = Some(shard))
    }
}

impl OpenShards {
    pub fn new(catalog: Arc<Catalog>, job: JobSettings) -> Self {
        let loader = ShardLoader::new(catalog.clone(), &job);
        let (pending_checks, is_paged, state, loaded, cache_budget_bytes) = Default::default();
        Self {
            raw_bytes: catalog.raw_bytes(),
            catalog,
            job,
            loader,
            pending_checks,
            is_paged,
            state,
            loaded,
            cache_budget_bytes,
        }
    }

    pub fn region(&self) -> Option<Arc<Region>> {
        self.loader.pool.first_region()
    }

    /// Gives the shards to `receiver`. While others load some of them, this thread loads the rest.
    pub fn acquire(
        &self,
        requests: Vec<Request>,
        receiver: &mut impl Receiver,
        interrupt: Interrupt,
    ) -> Result<()> {
        // What is already decoded is pinned first, so that making room cannot evict it.
        let mut effort = if requests.len() == 1 { Effort::Anywhere } else { Effort::OnlyIfPooled };
        let mut pending: Vec<_> = requests.into_iter().enumerate().collect();
        while !pending.is_empty() {
            let count = pending.len();
            for (at, request) in std::mem::take(&mut pending) {
                match self.attempt(&request, (receiver, at), effort, interrupt) {
                    Ok(Outcome::Got(shard)) => receiver.receive(at, Ok(shard))?,
                    Ok(Outcome::Later | Outcome::NoRoom) => pending.push((at, request)),
                    Err(error) if error.kind == Kind::Interrupted => return Err(error),
                    Err(error) => receiver.receive(at, Err(error))?,
                }
            }
            if effort == Effort::Anywhere && pending.len() == count {
                self.pause(interrupt)?;
            }
            effort = Effort::Anywhere;
        }
        Ok(())
    }

    /// Loads a shard ahead of its use. It never waits for the work of other threads or processes.
    pub fn preload(
        &self,
        request: &Request,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Arc<Shard>>> {
        Ok(match self.attempt(request, (&Single::default(), 0), effort, interrupt)? {
            Outcome::Got(shard) if shard.residence == Residence::Private => Outcome::NoRoom,
            outcome => outcome,
        })
    }

    /// Waits briefly, or until this process has loaded a shard.
    pub fn pause(&self, interrupt: Interrupt) -> Result<()> {
        drop(self.loaded.wait_timeout(locked(&self.state), POLL));
        Error::check(interrupt)
    }

    /// Lets [`OpenShards::peek`] find an extract that was made elsewhere.
    pub fn add_extract(&self, number: u32, extract: &Arc<Shard>) {
        let _displaced = locked(&self.state).register(number, extract, false);
    }

    /// Releases the shards that indexing has kept, and forgets those whose files have a new
    /// version. Loading such a shard again checks whether it still belongs to the dataset.
    pub fn refresh(&self) {
        let indexed = std::mem::take(&mut locked(&self.state).indexed);
        drop(indexed);
        *locked(&self.cache_budget_bytes) = None;
        crate::sys::mapping::install_sigbus_handler();
        let mut replaced: Vec<_> = {
            let state = locked(&self.state);
            let open = state.open.iter().flat_map(|(&n, held)| held.iter().map(move |s| (n, s)));
            open.filter_map(|(number, shard)| Some((number, shard.upgrade()?))).collect()
        };
        replaced.retain(|(_, shard)| {
            !(shard.source.as_ref().is_none_or(SourceFile::is_current) && shard.bytes.is_intact())
        });
        let mut state = locked(&self.state);
        for (number, _) in &replaced {
            state.open.remove(number);
        }
        if !replaced.is_empty() {
            state.between_passes = Recent::default();
        }
    }

    /// A shard that holds `pick`, if one is open already.
    pub fn peek(&self, pick: Pick) -> Option<Arc<Shard>> {
        locked(&self.state).find(pick.shard, |shard| shard.holds(pick.index))
    }

    /// A shard that holds `pick`, for random access.
    pub fn shard_of(&self, pick: Pick, interrupt: Interrupt) -> Result<Arc<Shard>> {
        let mut single = Single::default();
        self.acquire(vec![Request::for_indexing(pick.shard)], &mut single, interrupt)?;
        let shard = single.0.expect("acquire gives a shard or fails");
        let most_bytes = match shard.residence {
            Residence::Source => return Ok(shard),
            Residence::Pool => self.loader.pool.first_budget_bytes() as usize / 2,
            // Opening one again costs a request, unless the index has its hash.
            Residence::Cache => self.cache_budget_bytes() as usize / 16,
            Residence::Private => 0,
        };
        let _displaced = locked(&self.state).indexed.push(shard.clone(), most_bytes);
        Ok(shard)
    }

    /// Reads samples that each have a file of their own. The extract is not kept.
    pub fn read_singly(&self, number: u32, subset: &Subset, interrupt: Interrupt) -> Result<Shard> {
        let input = Input::File(&self.catalog.find(number, interrupt)?);
        Extract { number, subset, input }.open(&self.catalog, interrupt)
    }

    /// What the dataset's files may take of the cache, as of this pass.
    pub fn cache_budget_bytes(&self) -> u64 {
        let measure =
            || self.catalog.cache.as_ref().and_then(|c| c.budget_bytes().ok()).unwrap_or(0);
        *locked(&self.cache_budget_bytes).get_or_insert_with(measure)
    }

    /// One reader's share of [`Self::cache_budget_bytes`], in samples.
    pub fn cache_budget_len(&self, sample_bytes: u64, readers: u64) -> u64 {
        match self.cache_budget_bytes() {
            0 => u64::MAX,
            bytes => bytes / sample_bytes / readers,
        }
    }

    fn attempt(
        &self,
        request: &Request,
        (receiver, at): (&impl Receiver, usize),
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Arc<Shard>>> {
        let number = request.number;
        let suits = |shard: &Shard| {
            shard.serves(request.subset.as_deref())
                || shard.residence == Residence::Private && receiver.accepts(at, shard)
        };
        let mut loading = {
            let mut state = locked(&self.state);
            if let Some(shard) = state.find(number, suits) {
                return Ok(Outcome::Got(shard));
            } else if let Some((_, error)) =
                state.failed.get(&number).filter(|f| f.0 > request.since)
            {
                return Err(error.clone());
            } else if !state.loading.insert(number) {
                return Ok(Outcome::Later);
            }
            Loading { shards: self, number, has_loaded: false }
        };
        let loaded = self.loader.load(request, effort, interrupt).inspect_err(|error| {
            if error.kind != Kind::Interrupted {
                locked(&self.state).failed.insert(number, (Instant::now(), error.clone()));
            }
        });
        let shard = match loaded? {
            Outcome::Got(shard) if shard.residence == Residence::Private => {
                receiver.reduce(at, shard)
            }
            Outcome::Got(shard) => Arc::new(shard),
            Outcome::Later => return Ok(Outcome::Later),
            Outcome::NoRoom => return Ok(Outcome::NoRoom),
        };

        let stays_mapped = match shard.residence {
            Residence::Source => true,
            // A mapped shard cannot be evicted, so all of the dataset must fit with room to spare.
            Residence::Pool => {
                shard.serves(None) && self.raw_bytes <= self.loader.pool.first_budget_bytes() / 2
            }
            Residence::Cache | Residence::Private => false,
        };
        let _displaced = locked(&self.state).register(number, &shard, stays_mapped);
        loading.has_loaded = true;
        Ok(Outcome::Got(shard))
    }
}

impl State {
    fn find(&self, number: u32, suits: impl Fn(&Shard) -> bool) -> Option<Arc<Shard>> {
        let mut open = self.open.get(&number)?.iter().filter_map(Weak::upgrade);
        open.find(|shard| suits(shard) && !shard.is_lost())
    }

    /// Returns the shards that no longer stay mapped.
    fn register(&mut self, number: u32, shard: &Arc<Shard>, stays_mapped: bool) -> Vec<Arc<Shard>> {
        if self.open.len() == self.open.capacity() {
            self.open.retain(|_, held| held.iter().any(|shard| shard.strong_count() > 0));
        }
        let held = self.open.entry(number).or_default();
        held.retain(|shard| shard.strong_count() > 0);
        held.push(Arc::downgrade(shard));
        if stays_mapped {
            self.between_passes.push(shard.clone(), MAPPED_BYTES)
        } else {
            Vec::new()
        }
    }
}

/// Marks a shard as being loaded by this thread, until dropped.
struct Loading<'a> {
    shards: &'a OpenShards,
    number: u32,
    /// Only then are the others woken: after every failed attempt, their polling would spin.
    has_loaded: bool,
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        locked(&self.shards.state).loading.remove(&self.number);
        if self.has_loaded {
            self.shards.loaded.notify_all();
        }
    }
}
