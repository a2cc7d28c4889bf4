//! One pass over a plan, in chunks. It holds the shards that the plan still needs, and no others.

mod checks;
mod early;
mod extracts;
mod phases;
mod preload;

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use checks::Checks;
use early::Early;
use extracts::Extracts;
use phases::Phases;
use preload::Preloads;

use crate::batch::{Batch, Rows, Target};
use crate::catalog::Catalog;
use crate::column::projection::Projection;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::order::{Pick, Plan, ShardKey};
use crate::pass::meter::{Meter, timed};
use crate::shards::loader::Request;
use crate::shards::open::{Demand, OpenShards};
use crate::shards::shard::{Residence, Shard, Subset};
use crate::sys::locked;

/// A process may have about 65,000 mappings, and a global shuffle never finishes with a shard.
const MAX_HELD_SHARDS: usize = 8192;
/// Of the shards that are lost with no chunk handed over in between.
const MAX_LOSSES: u32 = 256;
/// Samples that are handed over one at a time are gathered in chunks of up to this size.
const CHUNK_BYTES: u64 = 256 << 10;
const MAX_CHUNK_LEN: u64 = 256;
/// Of a reader's room in the cache, for the samples that it gathers ahead.
const AHEAD_SHARE: u64 = 64;

/// What a pass hands over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    Batches {
        drop_last: bool,
        /// Whether the caller supplies the arrays' memory.
        are_supplied: bool,
    },
    /// Each batch's samples, uncollated.
    Lists,
    Samples,
    /// Only which samples come; their shards are made ready for indexing.
    Ids,
}

pub struct Feed {
    store: Arc<OpenShards>,
    projection: Arc<Projection>,
    plan: Plan,
    chunk_len: u64,
    samples: u64,
    output: Output,
    pub meter: Arc<Meter>,
    /// Of a sample or a group, on average.
    item_bytes: u64,
    readers_on_node: u64,
    /// The earliest sample that may still be read.
    cursor: AtomicU64,
    /// The end of the furthest chunk or probe whose shards have been asked for.
    reach: AtomicU64,
    losses: AtomicU32,
    held: Mutex<Held>,
    checks: Checks,
    errands: Preloads,
    early: Early,
    phases: Phases,
    extracts: Extracts,
}

#[derive(Default)]
struct Held {
    shards: FxHashMap<ShardKey, Arc<Shard>>,
    asks_since_release: usize,
}

/// A chunk's samples, and the shards that they are read from.
struct Needs {
    start: u64,
    picks: Vec<Pick>,
    /// For each pick, its place in the next two.
    places: Vec<u32>,
    units: Vec<ShardKey>,
    shards: Vec<Option<Arc<Shard>>>,
}

impl Needs {
    fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.shards.len()).filter(|&place| self.shards[place].is_none())
    }

    fn indices_in(&self, place: usize) -> impl Iterator<Item = u32> {
        let picks = self.picks.iter().zip(&self.places);
        picks.filter(move |(_, at)| **at as usize == place).map(|(pick, _)| pick.index)
    }
}

impl Feed {
    pub(crate) fn new(
        store: Arc<OpenShards>,
        projection: Arc<Projection>,
        plan: Plan,
        following: Option<Plan>,
        output: Output,
        readers_on_node: u64,
    ) -> Self {
        let item_bytes = plan.order().item_bytes(store.catalog.mean_sample_bytes());
        let most_ahead = store.cache_room_len(item_bytes, readers_on_node) / AHEAD_SHARE;
        let chunk_len = match output {
            Output::Batches { .. } | Output::Lists => plan.batch_size(),
            // Each chunk draws its whole step, so a large batch is cut into few.
            _ => (CHUNK_BYTES / (item_bytes + image_bytes(&projection)))
                .min(most_ahead)
                .clamp(1, MAX_CHUNK_LEN.max(plan.batch_size())),
        };
        let samples = match output {
            Output::Batches { drop_last: true, .. } => plan.samples() / chunk_len * chunk_len,
            _ => plan.samples(),
        };
        let projection = if output == Output::Ids { Arc::default() } else { projection };
        let extracts = Extracts::new(chunk_len, item_bytes, readers_on_node);
        let (cursor, reach, losses, held, early, phases) = Default::default();
        let checks = Checks::new(&plan, samples, chunk_len, store.catalog.samples);
        let feed = Self {
            store,
            projection,
            plan,
            chunk_len,
            samples,
            output,
            meter: Arc::default(),
            item_bytes,
            readers_on_node,
            cursor,
            reach,
            losses,
            held,
            checks,
            errands: Preloads::new(following),
            early,
            phases,
            extracts,
        };
        feed.inherit_checks();
        feed
    }

    pub fn catalog(&self) -> &Catalog {
        &self.store.catalog
    }

    pub fn chunks(&self) -> u64 {
        self.samples.div_ceil(self.chunk_len)
    }

    pub fn chunk_bytes(&self) -> u64 {
        let positions = self.projection.row_lens().map_or(0, |(len, _)| len * size_of::<i64>());
        self.chunk_len
            .saturating_mul(self.item_bytes + positions as u64 + image_bytes(&self.projection))
    }

    /// Whether a chunk takes so long that the consumer should not gather one itself.
    pub fn is_slow(&self) -> bool {
        self.projection.images().next().is_some()
    }

    /// Whether each chunk waits once for the consumer to supply its memory.
    pub fn is_supplied(&self) -> bool {
        matches!(self.output, Output::Batches { are_supplied: true, .. })
    }

    pub fn fill<T: Target>(
        &self,
        batch: &mut Batch<T>,
        interrupt: Option<Interrupt>,
    ) -> Result<()> {
        let interrupt = interrupt.unwrap_or(&|| false);
        timed(&self.meter.gathering, || batch.fill(self.catalog(), &self.projection, interrupt))
    }

    /// How many chunks ahead a reader can be without crowding the cache.
    pub fn most_depth(&self) -> u64 {
        self.room_len() / AHEAD_SHARE / self.chunk_len
    }

    /// Says that no chunk before `chunk` will be asked for again.
    pub fn advance_to(&self, chunk: u64) {
        self.cursor.store(chunk * self.chunk_len, Relaxed);
        self.losses.store(0, Relaxed);
    }

    /// Gathers a chunk. Without an `interrupt` it never waits, and gives `None` if it would have to.
    pub fn gather<T: Target>(
        &self,
        chunk: u64,
        interrupt: Option<Interrupt>,
    ) -> Result<Option<Batch<T>>> {
        let start = chunk * self.chunk_len;
        let range = start..start + self.chunk_len;
        let end = range.end.min(self.samples);
        let (picks, groups) = self.plan.documents(start..end);
        let (units, places) = distinct_units(&picks, &self.phases(range.clone()));
        let mut needs = Needs { start, picks, places, shards: vec![None; units.len()], units };
        self.fill_from_held(&mut needs);
        if needs.missing().next().is_some() {
            self.extracts.look_up(start, &needs.units, &mut needs.shards);
        }
        if needs.missing().next().is_some() {
            let Some(interrupt) = interrupt else { return Ok(None) };
            self.release_spent(range.end);
            timed(&self.meter.loading, || self.load(&mut needs, interrupt))?;
        }
        if self.catalog().cache.is_some() {
            self.confirm_early()?;
        }
        if !self.take_on_checks(&needs, chunk, interrupt)? {
            return Ok(None);
        }
        let Needs { picks, places, shards, .. } = needs;
        let ends_in_padding = self.plan.is_padding(end - 1);
        let has_keys = self.is_slow() || self.output == Output::Ids;
        let rows = Rows {
            picks,
            places,
            shards: shards.into_iter().flatten().collect(),
            groups,
            are_collated: matches!(self.output, Output::Batches { .. }),
            are_supplied: self.is_supplied(),
            may_skip_stats: self.may_skip_stats(chunk),
            ends_in_padding,
            keys: if has_keys { self.plan.keys(start..end) } else { Vec::new() },
        };
        let interrupt = interrupt.unwrap_or(&|| false);
        let gather = || Batch::gather(rows, self.catalog(), &self.projection, interrupt);
        timed(&self.meter.gathering, gather).map(Some)
    }

    /// Whether a chunk that failed so is worth gathering again.
    pub fn recovers_from(&self, error: &Error) -> bool {
        error.kind == Kind::Lost && {
            locked(&self.held).shards.retain(|_, shard| !shard.is_lost());
            self.losses.fetch_add(1, Relaxed) < MAX_LOSSES
        }
    }

    fn load(&self, needs: &mut Needs, interrupt: Interrupt) -> Result<()> {
        if self.catalog().cache.is_some() {
            self.read_early(needs, interrupt)?;
            let missing: Vec<_> = needs.missing().map(|place| needs.units[place]).collect();
            if missing.len() > 1 {
                self.ask_preloaders(missing, needs.start + self.chunk_len, interrupt);
                self.wake_preloaders();
            }
        }
        let is_single = |&place: &usize| self.is_read_singly(needs.units[place]);
        let (singles, places): (Vec<_>, Vec<_>) = needs.missing().partition(is_single);
        // Whoever reads the samples by id reads their files.
        for place in singles.into_iter().filter(|_| !self.projection.fields.is_empty()) {
            let (number, choice) = (needs.units[place].shard, Subset::new(needs.indices_in(place)));
            needs.shards[place] =
                Some(self.store.loader.read_singly(number, &choice, interrupt)?.into());
        }
        let wants = places.iter().map(|&place| self.want(needs.units[place])).collect();
        self.store.acquire(wants, &mut ChunkDemand { feed: self, needs, places }, interrupt)
    }

    fn is_read_singly(&self, unit: ShardKey) -> bool {
        self.catalog().stream_of(unit.shard).is_read_singly()
    }

    fn picks(&self, range: Range<u64>) -> Vec<Pick> {
        self.plan.documents(range.start..range.end.min(self.samples)).0
    }

    fn phases(&self, range: Range<u64>) -> Vec<Option<NonZeroU64>> {
        self.plan.phases(range.start..range.end.min(self.samples))
    }

    fn want(&self, unit: ShardKey) -> Request {
        let stream = self.catalog().stream_number(unit.shard);
        let choice = self.phases.choice(self.plan.order(), stream, unit);
        let samples = self.catalog().shard(unit.shard).samples as usize;
        Request::new(unit.shard, choice.filter(|choice| choice.indices.len() < samples))
    }

    fn room_len(&self) -> u64 {
        self.store.cache_room_len(self.item_bytes, self.readers_on_node)
    }

    fn fill_from_held(&self, needs: &mut Needs) {
        let held = locked(&self.held);
        for (unit, shard) in needs.units.iter().zip(&mut needs.shards) {
            if shard.is_none() {
                *shard = held.shards.get(unit).cloned();
            }
        }
    }

    fn hold(&self, unit: ShardKey, shard: Arc<Shard>) {
        self.early.compare(unit, &shard);
        let mut held = locked(&self.held);
        held.shards.insert(unit, shard);
        held.asks_since_release += 1;
    }

    /// Lets go of the shards that the order is done with for now, so that they can be evicted.
    /// The caller is about to take those of the samples before `reach`.
    fn release_spent(&self, reach: u64) {
        let reach = self.reach.fetch_max(reach, Relaxed).max(reach);
        let cursor = self.cursor.load(Relaxed);
        self.extracts.release_before(cursor);
        let cursors = self.plan.cursors(cursor..reach);
        self.phases.release_before(&cursors.start);
        self.plan.order().release_layouts(&cursors);
        let released: Vec<_> = {
            let mut held = locked(&self.held);
            // Keeps the cost per shard constant when very many are held.
            held.asks_since_release += 1;
            if held.asks_since_release <= held.shards.len() / 256 {
                return;
            }
            held.asks_since_release = 0;
            let mut excess = held.shards.len().saturating_sub(MAX_HELD_SHARDS);
            let is_unwanted = |&unit: &ShardKey, _: &mut _| {
                excess = excess.saturating_sub(1);
                let stream = self.catalog().stream_number(unit.shard);
                excess > 0 || !self.plan.order().may_read(stream, unit, &cursors)
            };
            held.shards.extract_if(is_unwanted).collect()
        };
        released.iter().for_each(|(_, shard)| self.owe_look(shard));
    }
}

/// Of a sample's images, as they come out.
fn image_bytes(projection: &Projection) -> u64 {
    projection.images().map(|operation| operation.bytes() as u64).sum()
}

/// The units of `picks` in order of first use, and each pick's place among them.
fn distinct_units(picks: &[Pick], phases: &[Option<NonZeroU64>]) -> (Vec<ShardKey>, Vec<u32>) {
    let capacity = picks.len().min(256);
    let mut units = Vec::with_capacity(capacity);
    let mut known = FxHashMap::with_capacity_and_hasher(capacity, Default::default());
    let place = |(at, pick): (usize, &Pick)| {
        let unit = ShardKey { shard: pick.shard, phase: phases.get(at).copied().flatten() };
        *known.entry(unit).or_insert_with(|| {
            units.push(unit);
            units.len() as u32 - 1
        })
    };
    let places = picks.iter().enumerate().map(place).collect();
    (units, places)
}

struct ChunkDemand<'a> {
    feed: &'a Feed,
    needs: &'a mut Needs,
    /// Of the units that were asked for.
    places: Vec<usize>,
}

impl Demand for ChunkDemand<'_> {
    fn is_met_by(&self, asked: usize, extract: &Shard) -> bool {
        self.needs.indices_in(self.places[asked]).all(|index| extract.holds(index))
    }

    fn reduce(&self, asked: usize, shard: Shard) -> Arc<Shard> {
        let number = self.needs.units[self.places[asked]].shard;
        self.feed.extracts.keep(self.needs.start, number, shard, |range| self.feed.picks(range))
    }

    fn receive(&mut self, asked: usize, shard: Result<Arc<Shard>>) -> Result<()> {
        let place = self.places[asked];
        let unit = self.needs.units[place];
        match shard {
            Ok(shard) => {
                if shard.residence != Residence::Private {
                    self.feed.hold(unit, shard.clone());
                }
                self.needs.shards[place] = Some(shard);
                Ok(())
            }
            // Whoever reads the samples by id meets the error, and may choose to skip them.
            Err(_) if self.feed.projection.fields.is_empty() => Ok(()),
            Err(error) => {
                let index = self.needs.indices_in(place).next().expect("the shard was asked for");
                Err(self.feed.catalog().name_sample(Pick { shard: unit.shard, index }, error))
            }
        }
    }
}
