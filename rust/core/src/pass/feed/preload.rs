//! Loads shards before the batches that need them, so that a new window causes no pause.
//!
//! Threads called *preloaders* do this. They find the shards with *probes*, short runs of the
//! plan's coming samples, and not by listing each window's shards, because a rank reads only some
//! lanes. A shard that they miss is loaded when its chunk is gathered.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;

use rustc_hash::FxHashMap;

use super::Feed;
use super::chunk::distinct_keys;
use crate::catalog::stream_files::Caching;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::order::{Plan, ShardKey};
use crate::shards::request::{Effort, Request};
use crate::shards::shard::Shard;
use crate::storage::Outcome;
use crate::sys::locked;

/// Enough that the probes of a period meet nearly every strand.
const PROBE_LEN: u64 = 1024;
/// A *period* is the samples in which every lane gets through an eighth of a window.
const PROBES_PER_PERIOD: u64 = 16;
/// The lanes' last windows are about this many periods long, and need no new shard.
const CLOSING_PERIODS: u64 = 8;
/// This many of the next epoch's samples touch nearly every shard of its first windows.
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
    probed: u64,
    /// In order of need.
    queue: VecDeque<Preload>,
    /// What is queued or under way, and what has failed.
    asked: FxHashMap<ShardKey, Option<Error>>,
    /// The next epoch's plan, until its first shards are queued.
    following: Option<Plan>,
    /// Those first shards, held so that they are not evicted before the next epoch.
    next_epoch_shards: Vec<Arc<Shard>>,
}

struct Preload {
    /// `None` for a shard of the next epoch.
    key: Option<ShardKey>,
    request: Request,
    /// The sample by which it is needed. After that, its chunk has loaded it.
    due: u64,
}

impl Preloads {
    pub fn new(following: Option<Plan>) -> Self {
        Self { state: Mutex::new(State { following, ..State::default() }), ..Self::default() }
    }

    /// Whether a preloader is to load the shard, or why it could not.
    pub fn is_pending(&self, key: ShardKey) -> Result<bool> {
        let state = locked(&self.state);
        state.asked.get(&key).map_or(Ok(false), |failure| failure.clone().map_or(Ok(true), Err))
    }
}

impl Feed {
    /// How many threads should run [`Feed::preload`].
    pub fn preloaders(&self, cpus: usize) -> usize {
        match self.catalog().cache {
            Some(_) => {
                let sizes = self.catalog().streams.iter().map(|s| s.listing.largest_raw_bytes);
                // An extract is small, and takes several round trips.
                let sizes = sizes.filter(|_| !self.plan.order().has_phases());
                let each = sizes.fold(1, u64::max).min(SHARD_BYTES_IN_FLIGHT);
                let most = MAX_DOWNLOADS.div_ceil(self.readers_on_node);
                ((cpus as u64 * BYTES_IN_FLIGHT / each).min(most) as usize).max(cpus).max(2)
            }
            None if self.catalog().needs_pool() => cpus,
            None => 0,
        }
    }

    pub fn set_preloaders(&self, threads: Vec<Thread>) {
        let _ = self.preloads.preloaders.set(threads);
    }

    pub fn wake_preloaders(&self) {
        self.preloads.preloaders.get().into_iter().flatten().for_each(Thread::unpark);
    }

    /// How many chunks the reader may consume before preloaders have more to do.
    pub fn chunks_per_probe(&self) -> u64 {
        self.stride().div_ceil(self.chunk_len)
    }

    /// Works until it is far enough ahead, or there is no room.
    pub fn preload(&self, interrupt: Interrupt) -> Result<()> {
        // The preloads that another process is working on, which are tried again between the
        // others.
        let mut elsewhere = VecDeque::new();
        let mut has_room = true;
        loop {
            Error::check(interrupt)?;
            let preload = has_room.then(|| self.next_preload(interrupt)).flatten();
            match preload {
                None if elsewhere.is_empty() => return Ok(()),
                None => self.open.pause(interrupt)?,
                Some(_) => {}
            }
            let again = if preload.is_none() { elsewhere.len() } else { 1.min(elsewhere.len()) };
            for preload in Vec::from_iter(preload.into_iter().chain(elsewhere.drain(..again))) {
                match self.run(&preload, Effort::IfThereIsRoom, interrupt) {
                    Outcome::Got(()) => {}
                    Outcome::Later => elsewhere.push_back(preload),
                    Outcome::NoRoom => has_room = false,
                }
            }
        }
    }

    /// Has the preloaders load the shards that the sample at `due` needs.
    pub(super) fn ask_preloaders(&self, mut keys: Vec<ShardKey>, due: u64, interrupt: Interrupt) {
        keys.retain(|&key| !self.is_read_singly(key));
        {
            let (mut state, held) = (locked(&self.preloads.state), locked(&self.held));
            keys.retain(|key| !held.shards.contains_key(key) && !state.asked.contains_key(key));
            state.asked.extend(keys.iter().map(|&key| (key, None)));
        }
        let preload = |key| Preload { key: Some(key), request: self.request(key), due };
        self.enqueue(keys.into_iter().map(preload).collect(), interrupt);
    }

    /// Takes at once what the pool has, and queues the rest in order of need.
    fn enqueue(&self, mut preloads: Vec<Preload>, interrupt: Interrupt) {
        // What is already decoded is pinned first, so that making room cannot evict it.
        preloads.retain(|e| matches!(self.run(e, Effort::OnlyIfPooled, interrupt), Outcome::Later));
        let queue = &mut locked(&self.preloads.state).queue;
        for preload in preloads {
            queue.insert(queue.partition_point(|other| other.due <= preload.due), preload);
        }
    }

    fn run(&self, preload: &Preload, effort: Effort, interrupt: Interrupt) -> Outcome<()> {
        self.early.share_lookup(&preload.request);
        let is_due = self.cursor.load(Relaxed) < preload.due;
        let prepared = is_due.then(|| self.open.preload(&preload.request, effort, interrupt));
        let (mut outcome, mut failure) = (Outcome::Got(()), None);
        match (prepared, preload.key) {
            (Some(Ok(Outcome::Later)), _) => return Outcome::Later,
            (Some(Ok(Outcome::NoRoom)), _) => outcome = Outcome::NoRoom,
            (Some(Ok(Outcome::Got(shard))), Some(key)) => self.hold(key, shard),
            (Some(Ok(Outcome::Got(shard))), None) => {
                locked(&self.preloads.state).next_epoch_shards.push(shard)
            }
            // The batch that needs the shard reports it.
            (Some(Err(error)), _) => failure = Some(error).filter(|e| e.kind != Kind::Interrupted),
            (None, _) => {}
        }
        if let Some(key) = preload.key {
            let asked = &mut locked(&self.preloads.state).asked;
            match failure {
                Some(_) => asked.insert(key, failure),
                None => asked.remove(&key),
            };
        }
        outcome
    }

    fn next_preload(&self, interrupt: Interrupt) -> Option<Preload> {
        loop {
            let mut state = locked(&self.preloads.state);
            let cursor = self.cursor.load(Relaxed);
            if let Some(preload) = state.queue.pop_front() {
                if !state.queue.is_empty() {
                    self.wake_preloaders();
                }
                return Some(preload);
            } else if let Some(probe) = self.next_probe(&mut state.probed, cursor) {
                drop(state);
                let keys = self.keys(probe.clone());
                let is_held = |key| locked(&self.held).shards.contains_key(key);
                // Other readers may be short of the cache's room, even if this one needs nothing.
                if self.catalog().cache.is_some() || !keys.iter().all(is_held) {
                    self.release_finished(probe.end);
                    self.ask_preloaders(keys, probe.end, interrupt);
                }
            } else {
                let is_closing = self.samples - cursor <= CLOSING_PERIODS * self.plan.period();
                let following = state.following.take_if(|_| is_closing)?;
                drop(state);
                self.release_finished(self.samples);
                self.enqueue(self.next_epoch_preloads(&following), interrupt);
            }
            Error::check(interrupt).ok()?;
        }
    }

    fn next_epoch_preloads(&self, following: &Plan) -> Vec<Preload> {
        let (mut keys, _) = distinct_keys(&following.documents(0..OPENING_LEN).0, &[]);
        // Many jobs read their data once, and then a download for the next epoch is a waste.
        let may_download = self.plan.order().is_repeat() && !self.plan.order().has_phases();
        let held = locked(&self.held);
        keys.retain(|key| {
            let uses_cache = self.catalog().files_of(key.shard).caching != Caching::Never;
            !held.shards.contains_key(key)
                && !self.is_read_singly(*key)
                && (may_download || !uses_cache)
        });
        let preload = |key: ShardKey| Preload {
            key: None,
            request: Request::new(key.shard, None),
            due: u64::MAX,
        };
        keys.into_iter().map(preload).collect()
    }

    fn next_probe(&self, probed: &mut u64, cursor: u64) -> Option<Range<u64>> {
        let horizon = cursor.saturating_add(self.lead()).min(self.samples);
        let start = cursor.max(*probed);
        *probed = (start + self.stride()).min(horizon).max(start);
        (start < horizon).then(|| start..(start + PROBE_LEN).min(*probed))
    }

    /// How many samples to look ahead: a period, or more if that gives every preloader a shard and
    /// there is room. Phases leave room for only one.
    fn lead(&self) -> u64 {
        let preloaders = self.preloads.preloaders.get().map_or(1, Vec::len) as u64;
        let order = self.plan.order();
        let periods = if order.has_phases() { 1 } else { preloaders.div_ceil(order.lanes()) };
        (self.plan.period() * periods).min(self.cache_budget_len() / 2)
    }

    /// The samples from one probe to the next.
    fn stride(&self) -> u64 {
        (self.plan.period() / PROBES_PER_PERIOD).max(1)
    }
}
