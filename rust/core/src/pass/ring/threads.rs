//! The ring's threads. They gather chunks, and when there is none to gather they hash shards.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use super::slots::{Slot, State};
use crate::batch::CallerBuffer;
use crate::error::{Error, Interrupt, Kind};
use crate::pass::feed::Feed;
use crate::shards::check;
use crate::sys::locked;

/// What the consumer and the threads share.
pub struct Shared<T> {
    pub feed: Feed,
    pub cpus: usize,
    pub state: Mutex<State<T>>,
    pub work_arrived: Condvar,
    pub work_finished: Condvar,
    pub is_stopped: AtomicBool,
}

impl<T: CallerBuffer> Shared<T> {
    /// The consumer keeps one CPU while it is awake, unless the batches need them all.
    fn has_free_cpu(&self, state: &State<T>) -> bool {
        state.busy_threads
            < (self.cpus - usize::from(!state.is_consumer_asleep && !self.feed.is_slow())).max(1)
    }

    pub fn has_work_for_idle_thread(&self, state: &State<T>, least_work: usize) -> bool {
        state.idle_threads > 0
            && self.has_free_cpu(state)
            && (state.slots.iter().filter(|slot| slot.is_work()).count() >= least_work
                || state.allows_checks() && self.feed.has_check_to_work_on())
    }

    /// Unlocks the state, and wakes an idle thread if `least_work` slots or a check wait for one.
    pub fn wake_thread(&self, state: MutexGuard<State<T>>, least_work: usize) {
        if self.has_work_for_idle_thread(&state, least_work) {
            drop(state);
            self.work_arrived.notify_one();
        }
    }

    /// The loop of a thread that gathers.
    pub fn work(&self) {
        let is_stopped = || self.is_stopped.load(Relaxed);
        let mut state = locked(&self.state);
        while !is_stopped() {
            let taken = self.has_free_cpu(&state).then(|| state.take(Slot::is_work)).flatten();
            let Some((chunk, slot)) = taken else {
                state = self.check_or_sleep(state, &is_stopped);
                continue;
            };
            state.busy_threads += 1;
            self.wake_thread(state, 1);
            let slot = self.process(chunk, slot, Some(&is_stopped));
            state = locked(&self.state);
            state.busy_threads -= 1;
            let concerns_consumer = chunk == state.front || matches!(slot, Slot::Unallocated(_));
            state.put(chunk, slot);
            if state.is_consumer_asleep && concerns_consumer {
                state.is_consumer_asleep = false;
                self.work_finished.notify_one();
            }
        }
    }

    fn check_or_sleep<'a>(
        &'a self,
        mut state: MutexGuard<'a, State<T>>,
        is_stopped: Interrupt,
    ) -> MutexGuard<'a, State<T>> {
        let may_check =
            state.allows_checks() && self.has_free_cpu(&state) && self.feed.has_pending_checks();
        if may_check {
            state.busy_threads += 1;
            self.wake_thread(state, 1);
            let has_worked = self.feed.work_on_check(is_stopped);
            state = locked(&self.state);
            state.busy_threads -= 1;
            let is_let_through = || !matches!(self.feed.may_hand_over(state.front), Ok(false));
            if state.is_held_back && state.is_consumer_asleep && is_let_through() {
                state.is_consumer_asleep = false;
                self.work_finished.notify_one();
            }
            if has_worked
                || is_stopped()
                || self.has_free_cpu(&state) && state.slots.iter().any(Slot::is_work)
            {
                return state;
            }
        }
        state.idle_threads += 1;
        // Nothing tells when another process has finished a check.
        state = match may_check {
            true => {
                self.work_arrived
                    .wait_timeout(state, check::POLL)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0
            }
            false => self.work_arrived.wait(state).unwrap_or_else(PoisonError::into_inner),
        };
        state.idle_threads -= 1;
        state
    }

    /// The loop of a thread that loads shards ahead.
    pub fn preload(&self) {
        let is_stopped = || self.is_stopped.load(Relaxed);
        // It starts only when woken, so that it does not compete with the first chunk's shards.
        thread::park();
        while !is_stopped() && self.feed.preload(&is_stopped).is_ok() {
            thread::park();
        }
    }

    /// Takes a slot to its next state. Without an `interrupt` it never blocks.
    pub fn process(&self, chunk: u64, slot: Slot<T>, interrupt: Option<Interrupt>) -> Slot<T> {
        let process = || match slot {
            Slot::Fillable(mut batch) => {
                Slot::Ready(self.feed.fill(&mut batch, interrupt).map(|()| batch))
            }
            _ => match self.feed.gather(chunk, interrupt).transpose() {
                None => Slot::Queued { needs_loading: true },
                Some(Ok(batch)) if batch.is_unallocated() => Slot::Unallocated(batch),
                Some(gathered) => Slot::Ready(gathered),
            },
        };
        match catch_unwind(AssertUnwindSafe(process)) {
            Ok(Slot::Ready(Err(error))) if self.feed.recovers_from(&error) => {
                Slot::Queued { needs_loading: true }
            }
            Ok(slot) => slot,
            Err(_) => {
                let message =
                    "a bug in shmstream stopped a prefetch thread: see the panic on stderr";
                Slot::Ready(Err(Error::new(Kind::Usage, message)))
            }
        }
    }
}
