//! The checks that a pass owes for the shards that it has read in place.
//!
//! Threads that have nothing to gather work on them. Each is due at some chunk, which is not handed
//! over before it has passed. What a pass leaves undone goes to the dataset's next pass.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustc_hash::FxHashSet;

use super::{Feed, Needs, Output};
use crate::error::{Error, Interrupt, Result};
use crate::order::{Pick, Plan};
use crate::shards::check::{self, PendingCheck, Step};
use crate::shards::shard::{Shard, TRUNCATED};
use crate::sys::locked;

/// About a window of the shuffle, so that a check is due when the pass is done with its shard.
const DELAY_PERIODS: u64 = 8;
/// Each keeps its shard mapped.
const MAX_OWED: usize = 4096;

pub(super) struct Checks {
    /// Differs from that of every other pass.
    id: u64,
    /// From a shard's first chunk to the one at which its check is due.
    delay: u64,
    /// The first chunk that may be a loop's last.
    closing: u64,
    has_closed: AtomicBool,
    /// The chunks before this one can be handed over without the lock.
    next_due: AtomicU64,
    has_work: AtomicBool,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// By the chunk at which each is due, and then by age. `None` while a thread has it.
    owed: BTreeMap<(u64, u64), Option<PendingCheck>>,
    added: u64,
    /// The addresses of their shards.
    shards: FxHashSet<usize>,
    failed: Option<(PendingCheck, Error)>,
    /// Then the loop knows that the pass cannot be trusted.
    has_raised: bool,
}

impl Checks {
    pub fn new(plan: &Plan, samples: u64, chunk_len: u64, stored_samples: u64) -> Self {
        static PASSES: AtomicU64 = AtomicU64::new(1);
        let delay_len = plan.shard_period().saturating_mul(DELAY_PERIODS).min(stored_samples);
        let (has_closed, has_work, queue) = Default::default();
        Self {
            id: PASSES.fetch_add(1, Relaxed),
            delay: delay_len.div_ceil(chunk_len).max(1),
            // A loop may drop a last batch that is not full, or that other ranks lack.
            closing: samples.saturating_sub(plan.batch_size() + 1) / chunk_len,
            has_closed,
            next_due: u64::MAX.into(),
            has_work,
            queue,
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = locked(&self.queue);
        let value = change(&mut queue);
        let due = match queue.owed.keys().next() {
            Some(_) if queue.owed.len() > MAX_OWED => 0,
            first => first.map_or(u64::MAX, |&(due, _)| due),
        };
        let failed = queue.failed.as_ref().map_or(u64::MAX, |(owed, _)| owed.chunk);
        // The ring's lock orders these for its consumer.
        self.next_due.store(due.min(failed), Relaxed);
        let is_work = |owed: &PendingCheck| owed.retry_at.is_none();
        self.has_work.store(queue.owed.values().flatten().any(is_work), Relaxed);
        value
    }
}

impl Feed {
    /// Whether the chunk's shards may be read without a look at each file afterwards.
    pub(super) fn may_skip_stats(&self, chunk: u64) -> bool {
        chunk < self.checks.closing && !self.catalog().is_checked_before_use()
    }

    /// Takes on the checks of the chunk's shards. Gives `false` if one has to be made first, and
    /// there is no `interrupt` to wait with.
    pub(super) fn take_on_checks(
        &self,
        needs: &Needs,
        chunk: u64,
        interrupt: Option<Interrupt>,
    ) -> Result<bool> {
        let mut urgent = Vec::new();
        for (at, shard) in needs.shards.iter().enumerate() {
            let Some(shard) = shard else { continue };
            let Some(place) = shard.in_place.as_ref().filter(|place| !place.is_sound()) else {
                continue;
            };
            let pick = || {
                let index = needs.indices_in(at).next().expect("the shard was asked for");
                Pick { shard: place.number, index }
            };
            if !place.may_be_checked_later() || self.catalog().is_checked_before_use() {
                urgent.push((&**shard, pick()));
            } else if place.noted_by.load(Relaxed) != self.checks.id {
                self.owe(
                    PendingCheck::new(shard.clone(), pick(), chunk),
                    chunk + self.checks.delay,
                );
                // Only now, or another thread's chunk could be handed over before the check is owed.
                place.noted_by.store(self.checks.id, Relaxed);
            }
        }
        let Some(interrupt) = interrupt else { return Ok(urgent.is_empty()) };
        let name_sample = |at: usize, error| self.catalog().name_sample(urgent[at].1, error);
        let shards = urgent.iter().map(|&(shard, _)| shard);
        self.store.loader.checker.finish_all(shards, name_sample, interrupt).map(|()| true)
    }

    /// For a shard that the pass is done with: one more look, if its last reads went without.
    pub(super) fn owe_look(&self, shard: &Arc<Shard>) {
        if let Some(place) = shard.in_place.as_ref().filter(|place| !place.is_confirmed()) {
            let chunk = self.cursor.load(Relaxed) / self.chunk_len;
            let owed =
                PendingCheck::new(shard.clone(), Pick { shard: place.number, index: 0 }, chunk);
            self.owe(owed, chunk + self.checks.delay);
        }
    }

    pub(super) fn inherit_checks(&self) {
        let left = std::mem::take(&mut *locked(&self.store.pending_checks));
        for (at, owed) in left.into_iter().enumerate() {
            // A run of short passes finishes one each. A single look at a batch delays nothing.
            let due = if at == 0 && owed.passes > 1 { 0 } else { self.checks.delay };
            self.owe(PendingCheck { chunk: 0, ..owed }, due);
        }
    }

    fn owe(&self, owed: PendingCheck, due: u64) {
        self.checks.change(|queue| {
            if queue.shards.insert(Arc::as_ptr(&owed.shard).addr()) {
                owed.place().covering_passes.fetch_add(self.covers_lookups(), Relaxed);
                queue.added += 1;
                queue.owed.insert((due.min(self.checks.closing), queue.added), Some(owed));
            }
        });
    }

    fn covers_lookups(&self) -> u32 {
        (self.output == Output::Ids).into()
    }

    /// For a chunk that has been gathered, like all before it. Fails if a check has.
    #[inline]
    pub fn may_hand_over(&self, chunk: u64) -> Result<bool> {
        let Checks { closing, has_closed, next_due, queue, .. } = &self.checks;
        if chunk >= *closing && !has_closed.swap(true, Relaxed) {
            let held = Vec::from_iter(locked(&self.held).shards.values().cloned());
            held.iter().for_each(|shard| self.owe_look(shard));
        }
        if chunk < next_due.load(Relaxed) {
            return Ok(true);
        }
        match &locked(queue).failed {
            Some((owed, error)) if owed.chunk <= chunk => Err(error.clone()),
            _ => Ok(false),
        }
    }

    /// Says that the loop has been given an error.
    pub fn note_raised(&self) {
        locked(&self.checks.queue).has_raised = true;
    }

    /// Whether [`Feed::work_on_check`] is sure to find something to do.
    pub fn has_check_to_work_on(&self) -> bool {
        self.checks.has_work.load(Relaxed)
    }

    /// Whether it may find something later.
    pub fn has_pending_checks(&self) -> bool {
        !locked(&self.checks.queue).owed.is_empty()
    }

    /// Takes one short step, or gives `false` if there is none to take.
    pub fn work_on_check(&self, interrupt: Interrupt) -> bool {
        let now = Instant::now();
        let is_ready = |owed: &mut PendingCheck| owed.retry_at.is_none_or(|moment| moment <= now);
        let take =
            |(&key, owed): (&_, &mut Option<PendingCheck>)| Some((key, owed.take_if(is_ready)?));
        let Some((key, mut owed)) = self.checks.change(|q| q.owed.iter_mut().find_map(take)) else {
            return false;
        };
        let step = self.step(&mut owed, interrupt);
        if let Ok(step @ (Step::Advanced | Step::Later)) = &step {
            owed.retry_at = (*step == Step::Later).then(|| now + check::POLL);
            self.checks.change(|queue| queue.owed.insert(key, Some(owed)));
            return true;
        }
        owed.check.pause();
        owed.place().covering_passes.fetch_sub(self.covers_lookups(), Relaxed);
        let _unmapped_after_unlocking = self.checks.change(|queue| {
            queue.owed.remove(&key);
            queue.shards.remove(&Arc::as_ptr(&owed.shard).addr());
            let is_first = queue.failed.as_ref().is_none_or(|(other, _)| owed.chunk < other.chunk);
            let Some(error) = step.err().filter(|_| is_first) else { return Some(owed) };
            let error = self.catalog().name_sample(owed.pick, error);
            queue.failed.replace((owed, error)).map(|(owed, _)| owed)
        });
        true
    }

    fn step(&self, owed: &mut PendingCheck, interrupt: Interrupt) -> Result<Step> {
        let checker = &self.store.loader.checker;
        let step = checker.step(&owed.shard, &mut owed.check)?;
        let place = owed.place();
        if step == Step::Finished && !place.is_confirmed() {
            place.stat();
            if place.is_outdated() {
                // The reads stand if today's file has the same content.
                checker.finish(&*self.store.shard_of(owed.pick, interrupt)?, interrupt)?;
            } else if place.has_shrunk() {
                return Err(Error::corrupt(&owed.shard.path, TRUNCATED));
            }
        }
        Ok(step)
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let Queue { owed, failed, has_raised, .. } =
            std::mem::take(&mut *locked(&self.checks.queue));
        let mut left = Vec::from_iter(owed.into_values().flatten());
        for owed in &mut left {
            owed.place().covering_passes.fetch_sub(self.covers_lookups(), Relaxed);
            owed.check.pause();
            (owed.retry_at, owed.passes) = (None, owed.passes + 1);
        }
        if !has_raised {
            let failed = failed.map(|(owed, _)| PendingCheck { passes: owed.passes + 1, ..owed });
            locked(&self.store.pending_checks).extend(failed.into_iter().chain(left));
        }
    }
}
