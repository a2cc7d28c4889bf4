//! Gets a dataset's shards for the threads of one process, loading each once.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::catalog::Catalog;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::loader::{Effort, Loader, Outcome, Stored};
use crate::order::Pick;
use crate::pool::JobSettings;
use crate::shard::{Residence, Shard};
use crate::sys::locked;

/// Source files stay mapped between passes up to these limits, which bound the page tables.
const WARM_SHARDS: usize = 2048;
const WARM_BYTES: usize = 8 << 30;
/// Decoded shards that indexing keeps pinned.
const RECENT_SHARDS: usize = 4;
/// How often to look at a shard that another process is decoding.
const POLL: Duration = Duration::from_millis(2);

pub struct Store {
    pub catalog: Arc<Catalog>,
    pub job: JobSettings,
    loader: Loader,
    state: Mutex<State>,
    loaded: Condvar,
}

#[derive(Default)]
struct State {
    /// Every shard and extract that something in this process holds.
    open: FxHashMap<u32, SmallVec<[Weak<Shard>; 1]>>,
    loading: FxHashSet<u32>,
    warm: VecDeque<Arc<Shard>>,
    warm_bytes: usize,
    recent: VecDeque<Arc<Shard>>,
}

/// What a caller needs of the shards that it asks for.
pub trait Demand {
    fn is_met_by(&self, number: u32, shard: &Shard) -> bool;

    /// Whether to wait for others' work, and to use private memory when the pool has no room,
    /// instead of going without.
    fn is_urgent(&self) -> bool {
        true
    }

    /// What to keep of a shard in private memory.
    fn reduce(&self, _number: u32, shard: Shard) -> Arc<Shard> {
        Arc::new(shard)
    }

    fn receive(&mut self, number: u32, shard: Result<Arc<Shard>>) -> Result<()>;
}

impl Store {
    pub fn new(catalog: Arc<Catalog>, job: JobSettings) -> Self {
        let loader = Loader::new(catalog.clone(), &job);
        Self { catalog, job, loader, state: Mutex::default(), loaded: Condvar::new() }
    }

    /// Gives the shards to `demand`. While others load some of them, this thread loads the rest.
    pub fn acquire(
        &self,
        numbers: Vec<u32>,
        demand: &mut impl Demand,
        interrupt: Interrupt,
    ) -> Result<()> {
        let full = if demand.is_urgent() { Effort::DecodeAnywhere } else { Effort::DecodeIntoPool };
        // What is already decoded is pinned first, so that making room cannot evict it.
        let mut effort = if numbers.len() == 1 { full } else { Effort::OnlyIfDecoded };
        // Each file is looked up once, so that waiting puts no load on a file server.
        let mut pending: Vec<_> = numbers.into_iter().map(|number| (number, None)).collect();
        while !pending.is_empty() {
            let count = pending.len();
            for (number, mut stored) in std::mem::take(&mut pending) {
                match self.attempt(number, &mut stored, demand, effort, interrupt) {
                    Ok(Outcome::Got(shard)) => demand.receive(number, Ok(shard))?,
                    Ok(Outcome::Later) if effort != Effort::DecodeIntoPool => {
                        pending.push((number, stored))
                    }
                    Ok(Outcome::Later | Outcome::NoRoom) => {}
                    Err(error) if error.kind == Kind::Interrupted => return Err(error),
                    Err(error) => demand.receive(number, Err(error))?,
                }
            }
            if effort == full && pending.len() == count {
                Error::check(interrupt)?;
                drop(self.loaded.wait_timeout(locked(&self.state), POLL));
            }
            effort = full;
        }
        Ok(())
    }

    /// Forgets open shards whose files have been replaced, which an index need not show.
    pub fn forget_replaced(&self) {
        let mut replaced: Vec<_> = {
            let state = locked(&self.state);
            let open = state.open.iter().flat_map(|(&n, held)| held.iter().map(move |s| (n, s)));
            open.filter_map(|(number, shard)| Some((number, shard.upgrade()?))).collect()
        };
        replaced.retain(|(_, shard)| !shard.source.is_current());
        let mut state = locked(&self.state);
        for (number, _) in &replaced {
            state.open.remove(number);
        }
        if !replaced.is_empty() {
            (state.warm, state.warm_bytes, state.recent) = Default::default();
        }
    }

    /// A shard that holds `pick`, if one is open already.
    pub fn peek(&self, pick: Pick) -> Option<Arc<Shard>> {
        locked(&self.state).find(pick.shard, |shard| shard.holds(pick.index))
    }

    /// A shard that holds `pick`, for random access.
    pub fn shard_of(&self, pick: Pick, interrupt: Interrupt) -> Result<Arc<Shard>> {
        struct Whole(Option<Arc<Shard>>);
        impl Demand for Whole {
            fn is_met_by(&self, _: u32, shard: &Shard) -> bool {
                shard.is_whole()
            }
            fn receive(&mut self, _: u32, shard: Result<Arc<Shard>>) -> Result<()> {
                shard.map(|shard| self.0 = Some(shard))
            }
        }
        let mut whole = Whole(None);
        self.acquire(vec![pick.shard], &mut whole, interrupt)?;
        let shard = whole.0.expect("an urgent demand is met or fails");
        if shard.residence != Residence::Source {
            let mut state = locked(&self.state);
            state.recent.truncate(RECENT_SHARDS - 1);
            state.recent.push_front(shard.clone());
        }
        Ok(shard)
    }

    fn attempt(
        &self,
        number: u32,
        stored: &mut Option<Stored>,
        demand: &impl Demand,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Arc<Shard>>> {
        let mut loading = {
            let mut state = locked(&self.state);
            if let Some(shard) = state.find(number, |shard| demand.is_met_by(number, shard)) {
                return Ok(Outcome::Got(shard));
            } else if !state.loading.insert(number) {
                return Ok(Outcome::Later);
            }
            Loading { store: self, number, is_news: false }
        };
        let stored = match stored {
            Some(stored) => stored,
            None => stored.insert(self.loader.find(number)?),
        };
        let shard = match self.loader.load(number, stored, effort, interrupt)? {
            Outcome::Got(shard) if shard.residence == Residence::Private => {
                demand.reduce(number, shard)
            }
            Outcome::Got(shard) => Arc::new(shard),
            Outcome::Later => return Ok(Outcome::Later),
            Outcome::NoRoom => return Ok(Outcome::NoRoom),
        };
        // Unmapping is slow, so what this displaces is dropped after the lock.
        let _displaced = locked(&self.state).register(number, &shard);
        loading.is_news = true;
        Ok(Outcome::Got(shard))
    }
}

impl State {
    fn find(&self, number: u32, suits: impl Fn(&Shard) -> bool) -> Option<Arc<Shard>> {
        crate::sys::mapping::arm_guard();
        let mut open = self.open.get(&number)?.iter().filter_map(Weak::upgrade);
        open.find(|shard| suits(shard) && shard.bytes.is_intact())
    }

    /// Returns the shards that no longer stay warm.
    fn register(&mut self, number: u32, shard: &Arc<Shard>) -> Vec<Arc<Shard>> {
        if self.open.len() == self.open.capacity() {
            self.open.retain(|_, held| held.iter().any(|shard| shard.strong_count() > 0));
        }
        let held = self.open.entry(number).or_default();
        held.retain(|shard| shard.strong_count() > 0);
        held.push(Arc::downgrade(shard));
        if shard.residence == Residence::Source {
            self.warm.push_back(shard.clone());
            self.warm_bytes += shard.bytes.size();
        }
        let oldest = || {
            let is_over = self.warm.len() > WARM_SHARDS || self.warm_bytes > WARM_BYTES;
            let shard = self.warm.pop_front_if(|_| is_over)?;
            self.warm_bytes -= shard.bytes.size();
            Some(shard)
        };
        std::iter::from_fn(oldest).collect()
    }
}

/// Marks a shard as being loaded by this thread, until dropped.
struct Loading<'a> {
    store: &'a Store,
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
