//! One pass over a plan, in chunks. It holds the shards that the plan still needs, and no others.

mod extracts;
pub mod scout;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use extracts::Extracts;

use crate::batch::{Batch, Rows, Target};
use crate::catalog::Catalog;
use crate::error::{Interrupt, Result};
use crate::order::{Pick, Plan};
use crate::projection::Projection;
use crate::shard::{Residence, Shard};
use crate::store::{Demand, Store};
use crate::sys::locked;

/// A process may have about 65,000 mappings, and a global shuffle never finishes with a shard.
const MAX_HELD_SHARDS: usize = 8192;

pub struct Feed {
    store: Arc<Store>,
    projection: Arc<Projection>,
    plan: Plan,
    /// The next epoch's plan, until a scout takes it.
    following: Mutex<Option<Plan>>,
    chunk_len: u64,
    samples: u64,
    /// The earliest sample that may still be read.
    cursor: AtomicU64,
    /// The end of the furthest chunk or probe whose shards have been asked for.
    reach: AtomicU64,
    /// Where the next probe of a scout starts.
    scouted: Mutex<u64>,
    held: Mutex<Held>,
    extracts: Extracts,
}

#[derive(Default)]
struct Held {
    shards: FxHashMap<u32, Arc<Shard>>,
    taken_since_release: usize,
}

impl Feed {
    /// Reads the first `samples` of the plan. With an empty projection it only holds their shards.
    pub(crate) fn new(
        store: Arc<Store>,
        projection: Arc<Projection>,
        plan: Plan,
        following: Option<Plan>,
        chunk_len: u64,
        samples: u64,
        readers_on_node: u64,
    ) -> Self {
        let extracts = Extracts::new(chunk_len, store.catalog.mean_sample_bytes(), readers_on_node);
        let (cursor, reach, scouted, held) = Default::default();
        let following = Mutex::new(following);
        Self {
            store,
            projection,
            plan,
            following,
            chunk_len,
            samples,
            cursor,
            reach,
            scouted,
            held,
            extracts,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.store.catalog
    }

    pub fn chunks(&self) -> u64 {
        self.samples.div_ceil(self.chunk_len)
    }

    pub fn chunk_bytes(&self) -> u64 {
        self.chunk_len.saturating_mul(self.catalog().mean_sample_bytes())
    }

    /// Says that no chunk before `chunk` will be asked for again.
    pub fn advance_to(&self, chunk: u64) {
        self.cursor.store(chunk * self.chunk_len, Relaxed);
    }

    /// Gathers a chunk. Without an `interrupt` it never waits, and gives `None` if it would have to.
    pub fn gather<T: Target>(
        &self,
        chunk: u64,
        interrupt: Option<Interrupt>,
    ) -> Result<Option<Batch<T>>> {
        let start = chunk * self.chunk_len;
        let picks = self.picks(start..start + self.chunk_len);
        let (numbers, places) = distinct_shards(&picks);
        let mut shards: Vec<_> = {
            let held = locked(&self.held);
            numbers.iter().map(|number| held.shards.get(number).cloned()).collect()
        };
        if shards.iter().any(Option::is_none) {
            self.extracts.look_up(start, &numbers, &mut shards);
            let missing = numbers.iter().zip(0..).filter(|&(_, place)| shards[place].is_none());
            let places: FxHashMap<u32, usize> = missing.map(|(&n, place)| (n, place)).collect();
            if !places.is_empty() {
                let Some(interrupt) = interrupt else { return Ok(None) };
                self.release_spent(start + self.chunk_len);
                let missing = numbers.iter().copied().filter(|n| places.contains_key(n)).collect();
                let mut demand =
                    ChunkDemand { feed: self, start, picks: &picks, places, shards: &mut shards };
                self.store.acquire(missing, &mut demand, interrupt)?;
            }
        }
        let ends_in_padding = self.plan.is_padding(start + picks.len() as u64 - 1);
        let rows =
            Rows { picks, places, shards: shards.into_iter().flatten().collect(), ends_in_padding };
        Batch::gather(rows, self.catalog(), &self.projection).map(Some)
    }

    fn picks(&self, range: Range<u64>) -> Vec<Pick> {
        self.plan.picks(range.start..range.end.min(self.samples))
    }

    fn hold(&self, number: u32, shard: Arc<Shard>) {
        let mut held = locked(&self.held);
        held.shards.insert(number, shard);
        held.taken_since_release += 1;
    }

    /// Lets go of the shards that the order is done with for now, so that the pool can evict them.
    /// The caller is about to take those of the samples before `reach`.
    fn release_spent(&self, reach: u64) {
        let reach = self.reach.fetch_max(reach, Relaxed).max(reach);
        let cursor = self.cursor.load(Relaxed);
        self.extracts.release_before(cursor);
        let cursors = self.plan.cursors(cursor..reach);
        let _unmapped_after_unlocking: Vec<_> = {
            let mut held = locked(&self.held);
            // Keeps the cost per shard constant when very many are held.
            if held.taken_since_release < held.shards.len() / 256 {
                return;
            }
            held.taken_since_release = 0;
            let mut excess = held.shards.len().saturating_sub(MAX_HELD_SHARDS);
            let is_unwanted = |&number: &u32, _: &mut _| {
                excess = excess.saturating_sub(1);
                excess > 0 || !self.plan.order().may_read(number, &cursors)
            };
            held.shards.extract_if(is_unwanted).collect()
        };
    }
}

/// The shards of `picks` in order of first use, and each pick's place among them.
fn distinct_shards(picks: &[Pick]) -> (Vec<u32>, Vec<u32>) {
    let capacity = picks.len().min(256);
    let mut numbers = Vec::with_capacity(capacity);
    let mut known = FxHashMap::with_capacity_and_hasher(capacity, Default::default());
    let place = |pick: &Pick| {
        *known.entry(pick.shard).or_insert_with(|| {
            numbers.push(pick.shard);
            numbers.len() as u32 - 1
        })
    };
    let places = picks.iter().map(place).collect();
    (numbers, places)
}

struct ChunkDemand<'a> {
    feed: &'a Feed,
    start: u64,
    picks: &'a [Pick],
    places: FxHashMap<u32, usize>,
    shards: &'a mut [Option<Arc<Shard>>],
}

impl ChunkDemand<'_> {
    fn picks_in(&self, number: u32) -> impl Iterator<Item = &Pick> {
        self.picks.iter().filter(move |pick| pick.shard == number)
    }
}

impl Demand for ChunkDemand<'_> {
    fn is_met_by(&self, number: u32, shard: &Shard) -> bool {
        shard.is_whole() || self.picks_in(number).all(|pick| shard.holds(pick.index))
    }

    fn reduce(&self, number: u32, shard: Shard) -> Arc<Shard> {
        self.feed.extracts.keep(self.start, number, shard, |range| self.feed.picks(range))
    }

    fn receive(&mut self, number: u32, shard: Result<Arc<Shard>>) -> Result<()> {
        match shard {
            Ok(shard) => {
                if shard.residence != Residence::Private {
                    self.feed.hold(number, shard.clone());
                }
                self.shards[self.places[&number]] = Some(shard);
                Ok(())
            }
            // Whoever reads the samples by id meets the error, and may choose to skip them.
            Err(_) if self.feed.projection.fields.is_empty() => Ok(()),
            Err(error) => {
                let pick = self.picks_in(number).next().expect("the shard was asked for");
                Err(self.feed.catalog().blame(*pick, error))
            }
        }
    }
}
