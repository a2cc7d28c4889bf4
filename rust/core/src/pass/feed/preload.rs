//! Loads shards before the batches that need them, so that a new window causes no pause.
//!
//! It samples the plan ahead instead of listing the windows' shards, because a rank reads only some
//! lanes. A shard that it misses is loaded on demand.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;

use rustc_hash::FxHashMap;

use super::{Feed, distinct_units};
use crate::catalog::stream_files::Caching;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::order::{Plan, ShardKey};
use crate::shards::loader::{Effort, Request};
use crate::shards::shard::Shard;
use crate::storage::pool::Outcome;
use crate::sys::locked;

const PROBE_LEN: u64 = 256;
const PROBES_PER_PERIOD: u64 = 16;
/// The lanes' last windows are about this many periods long, and need no new shard.
const CLOSING_PERIODS: u64 = 8;
/// Enough to meet nearly every shard of the first windows.
const OPENING_LEN: u64 = 1024;
/// What is downloaded at once for each CPU, and the most of one shard.
const BYTES_IN_FLIGHT: u64 = 48 << 20;
const SHARD_BYTES_IN_FLIGHT: u64 = 32 << 20;
const MAX_DOWNLOADS: u64 = 16;

/// The work that a feed's preloaders share.
#[derive(Default)]
pub(super) struct Preloads {
    state: Mutex<State>,
    preloaders: OnceLock<Vec<Thread>>,
}

#[derive(Default)]
struct State {
    /// Where the next probe starts.
    scouted: u64,
    /// In order of need.
    queue: VecDeque<Preload>,
    /// What is queued or under way, and what has failed.
    asked: FxHashMap<ShardKey, Option<Error>>,
    /// The next epoch's plan, until its first shards are queued.
    following: Option<Plan>,
    /// Pins on those.
    opening: Vec<Arc<Shard>>,
}

struct Preload {
    /// `None` for a shard of the next epoch.
    unit: Option<ShardKey>,
    want: Request,
    /// The sample by which it is needed. After that, the reader has seen to it.
    due: u64,
}

impl Preloads {
    pub fn new(following: Option<Plan>) -> Self {
        Self { state: Mutex::new(State { following, ..State::default() }), ..Self::default() }
    }

    /// Whether a scout is to get the unit, or why it could not.
    pub fn is_pending(&self, unit: ShardKey) -> Result<bool> {
        let state = locked(&self.state);
        state.asked.get(&unit).map_or(Ok(false), |failure| failure.clone().map_or(Ok(true), Err))
    }
}

impl Feed {
    /// How many threads should run [`Feed::preload`].
    pub fn preloaders(&self, cpus: usize) -> usize {
        match self.catalog().cache {
            Some(_) => {
                let sizes = self.catalog().streams.iter().map(|s| s.listing.largest_raw_bytes);
                let each = sizes.fold(1, u64::max).min(SHARD_BYTES_IN_FLIGHT);
                let most = MAX_DOWNLOADS.div_ceil(self.readers_on_node);
                ((cpus as u64 * BYTES_IN_FLIGHT / each).min(most) as usize).max(cpus).max(2)
            }
            None if self.catalog().needs_pool() => cpus,
            None => 0,
        }
    }

    pub fn set_preloaders(&self, threads: Vec<Thread>) {
        let _ = self.errands.preloaders.set(threads);
    }

    pub fn wake_preloaders(&self) {
        self.errands.preloaders.get().into_iter().flatten().for_each(Thread::unpark);
    }

    /// How many chunks the reader may consume before preloaders have more to do.
    pub fn chunks_per_probe(&self) -> u64 {
        self.stride().div_ceil(self.chunk_len)
    }

    /// Works until it is far enough ahead, or there is no room.
    pub fn preload(&self, interrupt: Interrupt) -> Result<()> {
        // The errands that another process is at, which are tried again between the others.
        let mut watched = VecDeque::new();
        let mut has_room = true;
        loop {
            Error::check(interrupt)?;
            let errand = has_room.then(|| self.next_errand(interrupt)).flatten();
            match errand {
                None if watched.is_empty() => return Ok(()),
                None => self.store.pause(interrupt)?,
                Some(_) => {}
            }
            let again = if errand.is_none() { watched.len() } else { 1.min(watched.len()) };
            for errand in Vec::from_iter(errand.into_iter().chain(watched.drain(..again))) {
                match self.run(&errand, Effort::IfThereIsRoom, interrupt) {
                    Outcome::Got(()) => {}
                    Outcome::Later => watched.push_back(errand),
                    Outcome::NoRoom => has_room = false,
                }
            }
        }
    }

    /// Has the preloaders get units that the sample at `due` needs.
    pub(super) fn ask_preloaders(&self, mut units: Vec<ShardKey>, due: u64, interrupt: Interrupt) {
        units.retain(|&unit| !self.is_read_singly(unit));
        {
            let (mut state, held) = (locked(&self.errands.state), locked(&self.held));
            units.retain(|unit| !held.shards.contains_key(unit) && !state.asked.contains_key(unit));
            state.asked.extend(units.iter().map(|&unit| (unit, None)));
        }
        let errand = |unit| Preload { unit: Some(unit), want: self.want(unit), due };
        self.enqueue(units.into_iter().map(errand).collect(), interrupt);
    }

    fn enqueue(&self, mut errands: Vec<Preload>, interrupt: Interrupt) {
        // What is already decoded is pinned first, so that making room cannot evict it.
        errands.retain(|e| matches!(self.run(e, Effort::OnlyIfPooled, interrupt), Outcome::Later));
        let queue = &mut locked(&self.errands.state).queue;
        for errand in errands {
            queue.insert(queue.partition_point(|other| other.due <= errand.due), errand);
        }
    }

    fn run(&self, errand: &Preload, effort: Effort, interrupt: Interrupt) -> Outcome<()> {
        self.early.share_lookup(&errand.want);
        let is_due = self.cursor.load(Relaxed) < errand.due;
        let prepared = is_due.then(|| self.store.prepare(&errand.want, effort, interrupt));
        let (mut outcome, mut failure) = (Outcome::Got(()), None);
        match (prepared, errand.unit) {
            (Some(Ok(Outcome::Later)), _) => return Outcome::Later,
            (Some(Ok(Outcome::NoRoom)), _) => outcome = Outcome::NoRoom,
            (Some(Ok(Outcome::Got(shard))), Some(unit)) => self.hold(unit, shard),
            (Some(Ok(Outcome::Got(shard))), None) => {
                locked(&self.errands.state).opening.push(shard)
            }
            // The batch that needs the shard reports it.
            (Some(Err(error)), _) => failure = Some(error).filter(|e| e.kind != Kind::Interrupted),
            (None, _) => {}
        }
        if let Some(unit) = errand.unit {
            let asked = &mut locked(&self.errands.state).asked;
            match failure {
                Some(_) => asked.insert(unit, failure),
                None => asked.remove(&unit),
            };
        }
        outcome
    }

    fn next_errand(&self, interrupt: Interrupt) -> Option<Preload> {
        loop {
            let mut state = locked(&self.errands.state);
            let cursor = self.cursor.load(Relaxed);
            if let Some(errand) = state.queue.pop_front() {
                if !state.queue.is_empty() {
                    self.wake_preloaders();
                }
                return Some(errand);
            } else if let Some(probe) = self.next_probe(&mut state.scouted, cursor) {
                drop(state);
                let (units, _) =
                    distinct_units(&self.picks(probe.clone()), &self.phases(probe.clone()));
                let is_held = |unit| locked(&self.held).shards.contains_key(unit);
                // Other readers may be short of the cache's room, even if this one needs nothing.
                if self.catalog().cache.is_some() || !units.iter().all(is_held) {
                    self.release_spent(probe.end);
                    self.ask_preloaders(units, probe.end, interrupt);
                }
            } else {
                let is_closing =
                    self.samples - cursor <= CLOSING_PERIODS * self.plan.shard_period();
                let following = state.following.take_if(|_| is_closing)?;
                drop(state);
                self.release_spent(self.samples);
                self.enqueue(self.opening_errands(&following), interrupt);
            }
            Error::check(interrupt).ok()?;
        }
    }

    fn opening_errands(&self, following: &Plan) -> Vec<Preload> {
        let (mut units, _) = distinct_units(&following.documents(0..OPENING_LEN).0, &[]);
        // Many jobs read their data once, and then a download for the next epoch is a waste.
        let may_download = self.plan.order().is_repeat() && !self.plan.order().has_phases();
        let held = locked(&self.held);
        units.retain(|unit| {
            let is_staged = self.catalog().files_of(unit.shard).caching != Caching::Never;
            !held.shards.contains_key(unit)
                && !self.is_read_singly(*unit)
                && (may_download || !is_staged)
        });
        let errand = |unit: ShardKey| Preload {
            unit: None,
            want: Request::new(unit.shard, None),
            due: u64::MAX,
        };
        units.into_iter().map(errand).collect()
    }

    fn next_probe(&self, scouted: &mut u64, cursor: u64) -> Option<Range<u64>> {
        let horizon = cursor.saturating_add(self.lead()).min(self.samples);
        let start = cursor.max(*scouted);
        *scouted = (start + self.stride()).min(horizon).max(start);
        (start < horizon).then(|| start..(start + PROBE_LEN).min(*scouted))
    }

    /// About one shard per lane, or per scout if those are more and there is room.
    fn lead(&self) -> u64 {
        let preloaders = self.errands.preloaders.get().map_or(1, Vec::len) as u64;
        let periods = preloaders.div_ceil(self.plan.order().lanes());
        (self.plan.shard_period() * periods).min(self.room_len() / 2)
    }

    fn stride(&self) -> u64 {
        (self.plan.shard_period() / PROBES_PER_PERIOD).max(1)
    }
}
