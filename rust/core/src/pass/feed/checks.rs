//! The hash checks that a pass has yet to make, of the shards that it has read in place.
//!
//! Threads that have nothing to gather work on them. Each is due at some chunk, which is not handed
//! over before it has passed. What a pass leaves undone goes to the dataset's next pass.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustc_hash::FxHashSet;

use super::chunk::Chunk;
use super::{Feed, Output};
use crate::error::{Error, Interrupt, Result};
use crate::order::{Pick, Plan};
use crate::shards::check::{self, PendingCheck, Step};
use crate::shards::shard::{Shard, TRUNCATED};
use crate::sys::locked;

/// About a window of the shuffle, so that a check is due when the pass is done with its shard.
const DELAY_PERIODS: u64 = 8;

pub(super) struct Checks {
    /// Differs from that of every other pass.
    id: u64,
    /// From a shard's first chunk to the one at which its check is due.
    delay: u64,
    /// With more pending checks, chunks wait for them, because each keeps its shard mapped.
    most_pending: usize,
    /// The first chunk that may be a loop's last. Every check is due by then.
    last_chunks_start: u64,
    /// One more than the latest of those chunks that has had its shards looked at.
    end_reached: AtomicU64,
    /// The chunks before this one can be handed over without the lock.
    next_due: AtomicU64,
    has_work: AtomicBool,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// By the chunk at which each is due, then by age, and with the number of its shard. A value is
    /// `None` while a thread works on it.
    pending: BTreeMap<(u64, u64, u32), Option<PendingCheck>>,
    added: u64,
    /// The addresses of the shards that have a pending check.
    shards: FxHashSet<usize>,
    failed: Option<(PendingCheck, Error)>,
    /// Whether the loop has been given an error. If so, the next pass need not report one.
    has_raised: bool,
}

impl Checks {
    pub fn new(
        plan: &Plan,
        samples: u64,
        chunk_len: u64,
        stored_samples: u64,
        most_pending: usize,
    ) -> Self {
        static PASSES: AtomicU64 = AtomicU64::new(1);
        let delay_len = plan.period().saturating_mul(DELAY_PERIODS).min(stored_samples);
        let (end_reached, has_work, queue) = Default::default();
        Self {
            id: PASSES.fetch_add(1, Relaxed),
            delay: delay_len.div_ceil(chunk_len).max(1),
            // A loop may drop a last batch that is not full, or that other ranks lack.
            last_chunks_start: samples.saturating_sub(plan.batch_size() + 1) / chunk_len,
            most_pending,
            end_reached,
            next_due: u64::MAX.into(),
            has_work,
            queue,
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = locked(&self.queue);
        let value = change(&mut queue);
        let due = match queue.pending.keys().next() {
            Some(_) if queue.pending.len() > self.most_pending => 0,
            first => first.map_or(u64::MAX, |&(due, ..)| due),
        };
        let failed = queue.failed.as_ref().map_or(u64::MAX, |(pending, _)| pending.chunk);
        // Relaxed is enough: the consumer reads these under the ring's lock.
        self.next_due.store(due.min(failed), Relaxed);
        let is_work = |pending: &PendingCheck| pending.retry_at.is_none();
        self.has_work.store(queue.pending.values().flatten().any(is_work), Relaxed);
        value
    }
}

impl Feed {
    /// Whether the chunk's shards may be read without a `stat` of each file afterwards.
    pub(super) fn may_skip_stats(&self, chunk: u64) -> bool {
        chunk < self.checks.last_chunks_start && !self.catalog().is_checked_before_use()
    }

    /// Queues the checks of the chunk's shards. Gives `false` if one has to be made first, and
    /// there is no `interrupt` to wait with.
    pub(super) fn queue_checks(
        &self,
        chunk: &Chunk,
        number: u64,
        interrupt: Option<Interrupt>,
    ) -> Result<bool> {
        let mut urgent = Vec::new();
        for (at, shard) in chunk.shards.iter().enumerate() {
            let Some(shard) = shard else { continue };
            let Some(in_place) = shard.in_place.as_ref().filter(|in_place| !in_place.is_sound())
            else {
                continue;
            };

            if !in_place.may_be_checked_later() || self.catalog().is_checked_before_use() {
                urgent.push((&**shard, chunk.first_pick_in(at)));
            } else if in_place.checked_by_pass.load(Relaxed) != self.checks.id
                && !shard.checks_each_sample()
            {
                self.queue_check(
                    PendingCheck::new(shard.clone(), chunk.first_pick_in(at), number),
                    number + self.checks.delay,
                );
                // Only now, or another thread's chunk could be handed over before the check is
                // queued.
                in_place.checked_by_pass.store(self.checks.id, Relaxed);
            }
        }
        let Some(interrupt) = interrupt else { return Ok(urgent.is_empty()) };
        let name_sample = |at: usize, error| self.catalog().name_sample(urgent[at].1, error);
        let shards = urgent.iter().map(|&(shard, _)| shard);
        self.open.loader.checker.finish_all(shards, name_sample, interrupt).map(|()| true)
    }

    /// For a shard that the pass is done with: one more `stat`, if its last reads had none.
    pub(super) fn queue_stat(&self, shard: &Arc<Shard>) {
        if let Some(in_place) = shard.in_place.as_ref().filter(|in_place| !in_place.is_confirmed())
        {
            let chunk = self.cursor.load(Relaxed) / self.chunk_len;
            let pending =
                PendingCheck::new(shard.clone(), Pick { shard: in_place.number, index: 0 }, chunk);
            let needs_hash = !shard.checks_each_sample();
            self.queue_check(PendingCheck { needs_hash, ..pending }, chunk + self.checks.delay);
        }
    }

    /// Queues the checks that earlier passes have left undone.
    pub(super) fn inherit_checks(&self) {
        let left = std::mem::take(&mut *locked(&self.open.pending_checks));
        for (at, pending) in left.into_iter().enumerate() {
            // Passes that are too short for any check to fall due finish one each. Only from the
            // third on, so that fetching one batch to look at it delays nothing.
            let due = if at == 0 && pending.passes > 1 { 0 } else { self.checks.delay };
            self.queue_check(PendingCheck { chunk: 0, ..pending }, due);
        }
    }

    fn queue_check(&self, pending: PendingCheck, due: u64) {
        self.checks.change(|queue| {
            if queue.shards.insert(Arc::as_ptr(&pending.shard).addr()) {
                pending.in_place().covering_passes.fetch_add(self.covers_lookups(), Relaxed);
                queue.added += 1;
                let due = due.min(self.checks.last_chunks_start);
                queue.pending.insert((due, queue.added, pending.in_place().number), Some(pending));
            }
        });
    }

    /// What this pass adds to `InPlace::covering_passes`.
    fn covers_lookups(&self) -> u32 {
        (self.output == Output::Ids).into()
    }

    /// Whether the checks that are due by this gathered chunk have passed. Fails if one has failed.
    #[inline]
    pub fn may_hand_over(&self, chunk: u64) -> Result<bool> {
        let Checks { last_chunks_start, end_reached, next_due, queue, .. } = &self.checks;
        if chunk >= *last_chunks_start && end_reached.swap(chunk + 1, Relaxed) != chunk + 1 {
            let held = Vec::from_iter(locked(&self.held).shards.values().cloned());
            held.iter().for_each(|shard| self.queue_stat(shard));
        }
        if chunk < next_due.load(Relaxed) {
            return Ok(true);
        }
        match &locked(queue).failed {
            Some((pending, error)) if pending.chunk <= chunk => Err(error.clone()),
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

    /// Whether any check is unfinished, also one that another thread or process works on.
    pub fn has_pending_checks(&self) -> bool {
        !locked(&self.checks.queue).pending.is_empty()
    }

    /// The number of the shard whose check is due first.
    pub(super) fn first_pending_check(&self) -> Option<u32> {
        locked(&self.checks.queue).pending.keys().next().map(|&(.., number)| number)
    }

    /// Takes one short step, or gives `false` if there is none to take.
    pub fn work_on_check(&self, interrupt: Interrupt) -> bool {
        let now = Instant::now();
        let is_ready =
            |pending: &mut PendingCheck| pending.retry_at.is_none_or(|moment| moment <= now);
        let take = |(&key, pending): (&_, &mut Option<PendingCheck>)| {
            Some((key, pending.take_if(is_ready)?))
        };
        let Some((key, mut pending)) = self.checks.change(|q| q.pending.iter_mut().find_map(take))
        else {
            return false;
        };
        // Otherwise the loop would wait for this check for ever.
        let step = catch_unwind(AssertUnwindSafe(|| self.step(&mut pending, interrupt)))
            .unwrap_or_else(|_| Err(Error::corrupt(&pending.shard.path, "checking it failed")));
        if let Ok(step @ (Step::Advanced | Step::Later)) = &step {
            pending.retry_at = (*step == Step::Later).then(|| now + check::POLL);
            self.checks.change(|queue| queue.pending.insert(key, Some(pending)));
            return true;
        }
        pending.check.pause();
        pending.in_place().covering_passes.fetch_sub(self.covers_lookups(), Relaxed);
        let _unmapped_after_unlocking = self.checks.change(|queue| {
            queue.pending.remove(&key);
            queue.shards.remove(&Arc::as_ptr(&pending.shard).addr());
            let is_first =
                queue.failed.as_ref().is_none_or(|(other, _)| pending.chunk < other.chunk);
            let Some(error) = step.err().filter(|_| is_first) else { return Some(pending) };
            let error = self.catalog().name_sample(pending.pick, error);
            queue.failed.replace((pending, error)).map(|(pending, _)| pending)
        });
        true
    }

    fn step(&self, pending: &mut PendingCheck, interrupt: Interrupt) -> Result<Step> {
        let checker = &self.open.loader.checker;
        let step = match pending.needs_hash {
            true => checker.step(&pending.shard, &mut pending.check)?,
            false => Step::Finished,
        };
        let in_place = pending.in_place();
        if step == Step::Finished && !in_place.is_confirmed() {
            in_place.stat();
            if in_place.is_outdated() {
                // The reads stand if today's file has the same content.
                checker.finish(&*self.open.shard_of(pending.pick, interrupt)?, interrupt)?;
            } else if in_place.has_shrunk() {
                return Err(Error::corrupt(&pending.shard.path, TRUNCATED));
            }
        }
        Ok(step)
    }
}

/// Leaves the unfinished checks to the next pass.
impl Drop for Feed {
    fn drop(&mut self) {
        let Queue { pending, failed, has_raised, .. } =
            std::mem::take(&mut *locked(&self.checks.queue));
        let mut left = Vec::from_iter(pending.into_values().flatten());
        for pending in &mut left {
            pending.in_place().covering_passes.fetch_sub(self.covers_lookups(), Relaxed);
            pending.check.pause();
            (pending.retry_at, pending.passes) = (None, pending.passes + 1);
        }
        if !has_raised {
            let failed =
                failed.map(|(pending, _)| PendingCheck { passes: pending.passes + 1, ..pending });
            locked(&self.open.pending_checks).extend(failed.into_iter().chain(left));
        }
    }
}
