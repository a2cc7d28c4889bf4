//! Gets a dataset's shards for the threads of one process, loading each once.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::catalog::Catalog;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::order::Pick;
use crate::shards::check::PendingCheck;
use crate::shards::loader::{Effort, Request, ShardLoader};
use crate::shards::shard::{Residence, Shard};
use crate::source::SourceFile;
use crate::storage::pool::{JobSettings, Outcome};
use crate::storage::region::Region;
use crate::sys::locked;

/// Shards stay mapped between passes up to this size, which bounds the page tables.
const WARM_BYTES: usize = 8 << 30;
/// However large they are, this many shards stay warm; however small, at most this many.
const KEPT_SHARDS: RangeInclusive<usize> = 4..=2048;
/// How often to look at a shard that another process is decoding.
const POLL: Duration = Duration::from_millis(2);

pub struct OpenShards {
    pub catalog: Arc<Catalog>,
    pub job: JobSettings,
    pub loader: ShardLoader,
    /// The checks that passes have left undone.
    pub pending_checks: Mutex<Vec<PendingCheck>>,
    state: Mutex<State>,
    loaded: Condvar,
    cache_room_bytes: Mutex<Option<u64>>,
    raw_bytes: u64,
}

#[derive(Default)]
struct State {
    /// Every shard and extract that something in this process holds.
    open: FxHashMap<u32, SmallVec<[Weak<Shard>; 1]>>,
    loading: FxHashSet<u32>,
    /// So that all who waited for a download do not each go through its retries.
    failed: FxHashMap<u32, (Instant, Error)>,
    warm: Kept,
    /// Decoded shards that indexing has used, so that it need not map one for every sample.
    indexed: Kept,
}

/// The latest shards, up to a size.
#[derive(Default)]
struct Kept {
    shards: VecDeque<Arc<Shard>>,
    bytes: usize,
}

impl Kept {
    /// Returns what the shard displaces. Unmapping is slow, so drop that after any lock.
    #[must_use]
    fn push(&mut self, shard: Arc<Shard>, most_bytes: usize) -> Vec<Arc<Shard>> {
        self.bytes += shard.bytes.size();
        self.shards.push_back(shard);
        let oldest = || {
            let most =
                if self.bytes > most_bytes { KEPT_SHARDS.start() } else { KEPT_SHARDS.end() };
            let is_over = self.shards.len() > *most;
            let shard = self.shards.pop_front_if(|_| is_over)?;
            self.bytes -= shard.bytes.size();
            Some(shard)
        };
        std::iter::from_fn(oldest).collect()
    }
}

/// What a caller needs of the shards that it asks for. It knows each by its place in the request.
pub trait Demand {
    /// Whether a private extract will do.
    fn is_met_by(&self, _place: usize, _extract: &Shard) -> bool {
        false
    }

    /// What to keep of a shard in private memory.
    fn reduce(&self, _place: usize, shard: Shard) -> Arc<Shard> {
        Arc::new(shard)
    }

    fn receive(&mut self, place: usize, shard: Result<Arc<Shard>>) -> Result<()>;
}

/// Takes the one shard that it is given.
#[derive(Default)]
struct Single(Option<Arc<Shard>>);

impl Demand for Single {
    fn receive(&mut self, _: usize, shard: Result<Arc<Shard>>) -> Result<()> {
        shard.map(|shard| self.0 = Some(shard))
    }
}

impl OpenShards {
    pub fn new(catalog: Arc<Catalog>, job: JobSettings) -> Self {
        let loader = ShardLoader::new(catalog.clone(), &job);
        let (pending_checks, state, loaded, cache_room_bytes) = Default::default();
        Self {
            raw_bytes: catalog.raw_bytes(),
            catalog,
            job,
            loader,
            pending_checks,
            state,
            loaded,
            cache_room_bytes,
        }
    }

    pub fn region(&self) -> Option<Arc<Region>> {
        self.loader.pool.first_region()
    }

    /// Gives the shards to `demand`. While others load some of them, this thread loads the rest.
    pub fn acquire(
        &self,
        wants: Vec<Request>,
        demand: &mut impl Demand,
        interrupt: Interrupt,
    ) -> Result<()> {
        // What is already decoded is pinned first, so that making room cannot evict it.
        let mut effort = if wants.len() == 1 { Effort::Anywhere } else { Effort::OnlyIfPooled };
        let mut pending: Vec<_> = wants.into_iter().enumerate().collect();
        while !pending.is_empty() {
            let count = pending.len();
            for (place, want) in std::mem::take(&mut pending) {
                match self.attempt(&want, (demand, place), effort, interrupt) {
                    Ok(Outcome::Got(shard)) => demand.receive(place, Ok(shard))?,
                    Ok(Outcome::Later | Outcome::NoRoom) => pending.push((place, want)),
                    Err(error) if error.kind == Kind::Interrupted => return Err(error),
                    Err(error) => demand.receive(place, Err(error))?,
                }
            }
            if effort == Effort::Anywhere && pending.len() == count {
                self.pause(interrupt)?;
            }
            effort = Effort::Anywhere;
        }
        Ok(())
    }

    /// Loads a shard ahead of its use. It never waits for others' work.
    pub fn prepare(
        &self,
        want: &Request,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Arc<Shard>>> {
        Ok(match self.attempt(want, (&Single::default(), 0), effort, interrupt)? {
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
    pub fn adopt(&self, number: u32, extract: &Arc<Shard>) {
        let _displaced = locked(&self.state).register(number, extract, false);
    }

    /// Gives up indexing's pins, and forgets shards whose files have a new version. Loading one
    /// again decides whether it is still the dataset's.
    pub fn refresh(&self) {
        let indexed = std::mem::take(&mut locked(&self.state).indexed);
        drop(indexed);
        *locked(&self.cache_room_bytes) = None;
        crate::sys::mapping::arm_guard();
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
            state.warm = Kept::default();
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
        let shard = single.0.expect("a demand is met or fails");
        let most_bytes = match shard.residence {
            Residence::Source => return Ok(shard),
            Residence::Pool => self.loader.pool.first_limit() as usize / 2,
            // Checking one again costs a request, unless the index has its hash.
            Residence::Cache => self.cache_room_bytes() as usize / 16,
            Residence::Private => 0,
        };
        let _displaced = locked(&self.state).indexed.push(shard.clone(), most_bytes);
        Ok(shard)
    }

    /// What the dataset's files may take of the cache, as of this pass.
    pub fn cache_room_bytes(&self) -> u64 {
        let measure = || self.catalog.cache.as_ref().and_then(|c| c.room_bytes().ok()).unwrap_or(0);
        *locked(&self.cache_room_bytes).get_or_insert_with(measure)
    }

    /// A reader's share of that, in samples.
    pub fn cache_room_len(&self, sample_bytes: u64, readers: u64) -> u64 {
        match self.cache_room_bytes() {
            0 => u64::MAX,
            bytes => bytes / sample_bytes / readers,
        }
    }

    fn attempt(
        &self,
        want: &Request,
        (demand, place): (&impl Demand, usize),
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Arc<Shard>>> {
        let number = want.number;
        let suits = |shard: &Shard| {
            shard.serves(want.choice.as_deref())
                || shard.residence == Residence::Private && demand.is_met_by(place, shard)
        };
        let mut loading = {
            let mut state = locked(&self.state);
            if let Some(shard) = state.find(number, suits) {
                return Ok(Outcome::Got(shard));
            } else if let Some((_, error)) = state.failed.get(&number).filter(|f| f.0 > want.since)
            {
                return Err(error.clone());
            } else if !state.loading.insert(number) {
                return Ok(Outcome::Later);
            }
            Loading { store: self, number, is_news: false }
        };
        let loaded = self.loader.load(want, effort, interrupt).inspect_err(|error| {
            if error.kind != Kind::Interrupted {
                locked(&self.state).failed.insert(number, (Instant::now(), error.clone()));
            }
        });
        let shard = match loaded? {
            Outcome::Got(shard) if shard.residence == Residence::Private => {
                demand.reduce(place, shard)
            }
            Outcome::Got(shard) => Arc::new(shard),
            Outcome::Later => return Ok(Outcome::Later),
            Outcome::NoRoom => return Ok(Outcome::NoRoom),
        };

        let stays_warm = match shard.residence {
            Residence::Source => true,
            // Its pin then keeps it from eviction, so all of the dataset must fit with room to spare.
            Residence::Pool => self.raw_bytes <= self.loader.pool.first_limit() / 2,
            Residence::Cache | Residence::Private => false,
        };
        let _displaced = locked(&self.state).register(number, &shard, stays_warm);
        loading.is_news = true;
        Ok(Outcome::Got(shard))
    }
}

impl State {
    fn find(&self, number: u32, suits: impl Fn(&Shard) -> bool) -> Option<Arc<Shard>> {
        let mut open = self.open.get(&number)?.iter().filter_map(Weak::upgrade);
        open.find(|shard| suits(shard) && !shard.is_lost())
    }

    /// Returns the shards that no longer stay warm.
    fn register(&mut self, number: u32, shard: &Arc<Shard>, stays_warm: bool) -> Vec<Arc<Shard>> {
        if self.open.len() == self.open.capacity() {
            self.open.retain(|_, held| held.iter().any(|shard| shard.strong_count() > 0));
        }
        let held = self.open.entry(number).or_default();
        held.retain(|shard| shard.strong_count() > 0);
        held.push(Arc::downgrade(shard));
        if stays_warm { self.warm.push(shard.clone(), WARM_BYTES) } else { Vec::new() }
    }
}

/// Marks a shard as being loaded by this thread, until dropped.
struct Loading<'a> {
    store: &'a OpenShards,
    number: u32,
    /// Waking the others after a fruitless attempt would turn their polling into spinning.
    is_news: bool,
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        locked(&self.store.state).loading.remove(&self.number);
        if self.is_news {
            self.store.loaded.notify_all();
        }
    }
}
