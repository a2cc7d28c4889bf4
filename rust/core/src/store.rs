//! Gets a dataset's shards for the threads of one process, loading each once.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::catalog::Catalog;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::order::Pick;
use crate::pool::{JobSettings, Key, Lookup, Pool, Sink};
use crate::shard::{Residence, Shard};
use crate::source::SourceFile;
use crate::sys::locked;
use crate::sys::mapping::Bytes;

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
    pool: Pool,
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

    /// Whether to decode into private memory when the pool has no room, instead of going without.
    fn is_urgent(&self) -> bool {
        true
    }

    /// What to keep of a shard in private memory.
    fn reduce(&self, _number: u32, shard: Shard) -> Arc<Shard> {
        Arc::new(shard)
    }

    fn receive(&mut self, number: u32, shard: Result<Arc<Shard>>) -> Result<()>;
}

enum Attempt {
    Got(Arc<Shard>),
    Busy,
    NoRoom,
}

impl Store {
    pub fn new(catalog: Arc<Catalog>, job: JobSettings) -> Self {
        let pool = Pool::join(&job, catalog.has_compression());
        Self { catalog, job, pool, state: Mutex::default(), loaded: Condvar::new() }
    }

    /// Gives the shards to `demand`. While others load some of them, this thread loads the rest.
    pub fn acquire(
        &self,
        mut numbers: Vec<u32>,
        demand: &mut impl Demand,
        interrupt: Interrupt,
    ) -> Result<()> {
        // What is already decoded is pinned first, so that making room cannot evict it.
        let mut may_decode = numbers.len() == 1;
        loop {
            let mut pending = Vec::new();
            for &number in &numbers {
                match self.attempt(number, demand, may_decode, interrupt) {
                    Ok(Attempt::Got(shard)) => demand.receive(number, Ok(shard))?,
                    Ok(Attempt::Busy) => pending.push(number),
                    Ok(Attempt::NoRoom) => {}
                    Err(error) if error.kind == Kind::Interrupted => return Err(error),
                    Err(error) => demand.receive(number, Err(error))?,
                }
            }
            if pending.is_empty() {
                return Ok(());
            } else if may_decode && pending.len() == numbers.len() {
                Error::check(interrupt)?;
                drop(self.loaded.wait_timeout(locked(&self.state), POLL));
            }
            (numbers, may_decode) = (pending, true);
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
        demand: &impl Demand,
        may_decode: bool,
        interrupt: Interrupt,
    ) -> Result<Attempt> {
        let mut loading = {
            let mut state = locked(&self.state);
            if let Some(shard) = state.find(number, |shard| demand.is_met_by(number, shard)) {
                return Ok(Attempt::Got(shard));
            } else if !state.loading.insert(number) {
                return Ok(Attempt::Busy);
            }
            Loading { store: self, number, is_news: false }
        };
        let (bytes, residence) =
            match self.load(number, may_decode, demand.is_urgent(), interrupt)? {
                (Lookup::Found(bytes), residence) => (bytes, residence),
                (Lookup::Claimed, _) => return Ok(Attempt::Busy),
                (Lookup::NoRoom, _) => return Ok(Attempt::NoRoom),
            };
        let (info, format) =
            (&self.catalog.shards[number as usize], self.catalog.format_of(number));
        let shard = Shard::new(bytes, format, info.schema, info.samples, residence)
            .map_err(|flaw| Error::corrupt(&self.catalog.stored_path(number), flaw))?;
        let shard = match residence {
            Residence::Private => demand.reduce(number, shard),
            _ => Arc::new(shard),
        };
        // Unmapping is slow, so what this displaces is dropped after the lock.
        let _displaced = locked(&self.state).register(number, &shard);
        loading.is_news = true;
        Ok(Attempt::Got(shard))
    }

    fn load(
        &self,
        number: u32,
        may_decode: bool,
        may_go_private: bool,
        interrupt: Interrupt,
    ) -> Result<(Lookup, Residence)> {
        let info = &self.catalog.shards[number as usize];
        let open = |file| SourceFile::open_listed(&self.catalog.path_of(number, file), file);
        // MosaicML's caches keep a compressed dataset's shards decompressed.
        let (source, compression, file) = match (open(&info.raw), &info.compressed) {
            (Ok(raw), _) => {
                if self.catalog.hashes_raw_files {
                    raw.decode(&info.raw, None, info.raw.bytes, interrupt, &mut |_| Ok(()))?;
                }
                return Ok((Lookup::Found(raw.map()?), Residence::Source));
            }
            (Err(_), Some((compression, file))) => (open(file)?, Some(*compression), file),
            (Err(error), None) => return Err(error),
        };
        let key = Key { hash: source.identity(), bytes: info.raw.bytes };
        let decode = |sink: Sink| source.decode(file, compression, key.bytes, interrupt, sink);
        let lookup = match may_decode {
            true => self.pool.open_or_fill(key, decode)?,
            false => self.pool.open(key).map_or(Lookup::Claimed, Lookup::Found),
        };
        if !(may_go_private && matches!(lookup, Lookup::NoRoom)) {
            return Ok((lookup, Residence::Pool));
        }
        let mut bytes = Vec::new();
        decode(&mut |piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok((Lookup::Found(Bytes::from(bytes)), Residence::Private))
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
