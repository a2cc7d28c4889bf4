//! The prefetch ring: threads gather a feed's chunks ahead of one consumer, who gets them in order.
//!
//! The consumer supplies the memory for large byte strings and pinned arrays, and when it would otherwise wait, it
//! gathers too. It never opens, decodes or hashes a shard, so only a page fault or a `stat` can keep it from a signal.
//! Threads that have nothing to gather work on the feed's checks.

mod pinned;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pinned::PinnedBlocks;

use crate::batch::{Allocate, Batch, Target};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::pass::feed::Feed;
use crate::pass::meter::Meter;

use crate::shards::check;
use crate::sys::locked;

/// Deep enough to wake threads rarely, and small enough to stay in the CPU's cache.
const RING_BYTES: u64 = 4 << 20;
const MAX_DEPTH: u64 = 64;
/// Extra threads get a slot each only while the ring stays below this.
const MAX_RING_BYTES: u64 = 512 << 20;
const LONGEST_WAIT: Duration = Duration::from_millis(50);
const STOP_PATIENCE: Duration = Duration::from_secs(2);

enum Slot<T> {
    Queued { needs_loading: bool },
    Busy,
    WantsTargets(Batch<T>),
    Fillable(Batch<T>),
    Ready(Result<Batch<T>>),
}

struct State<T> {
    slots: VecDeque<Slot<T>>,
    /// The chunk in the front slot.
    front: u64,
    busy_threads: usize,
    idle_threads: usize,
    is_consumer_asleep: bool,
    /// Whether the front chunk is ready, and waits for a check.
    is_held_back: bool,
}

struct Shared<T> {
    feed: Feed,
    cpus: usize,
    state: Mutex<State<T>>,
    work_arrived: Condvar,
    work_finished: Condvar,
    is_stopped: AtomicBool,
}

pub enum Poll<T> {
    Ready(Batch<T>),
    /// The ring stays at the failed chunk, so a pass never ends early as if it were complete.
    Failed(Error),
    Pending,
    Finished,
}

pub struct Ring<T> {
    shared: Arc<Shared<T>>,
    depth: u64,
    threads: Vec<JoinHandle<()>>,
    /// Each thread holds a sender, so this is disconnected once they have all ended.
    ended: Receiver<Infallible>,
    chunks_per_probe: u64,
    /// Unless the caller has chosen the depth, or supplies no arrays.
    pinned: Option<PinnedBlocks>,
    /// From this chunk on, none gets its targets before the next is handed over.
    over_budget: u64,
}

impl<T: Target> Ring<T> {
    /// Starts prefetching on `cpus` threads, `depth` chunks ahead or as far as suits their size.
    pub fn start(feed: Feed, cpus: usize, depth: Option<u64>) -> Result<Self> {
        let (chunks, chunk_bytes) = (feed.chunks(), feed.chunk_bytes());
        let for_threads = (cpus as u64 + 1).min(MAX_RING_BYTES / chunk_bytes).max(2);
        let suited = (RING_BYTES / chunk_bytes).min(MAX_DEPTH).min(feed.most_depth());
        let pinned = (feed.is_supplied() && depth.is_none()).then(PinnedBlocks::default);
        let depth = depth.unwrap_or(suited.max(for_threads)) + u64::from(feed.is_supplied());
        let slots = (0..depth.min(chunks)).map(|_| Slot::Queued { needs_loading: false }).collect();
        let state = State {
            slots,
            front: 0,
            busy_threads: 0,
            idle_threads: 0,
            is_consumer_asleep: false,
            is_held_back: false,
        };
        let (work_arrived, work_finished, is_stopped) = Default::default();
        let (state, chunks_per_probe) = (Mutex::new(state), feed.chunks_per_probe());
        let shared =
            Arc::new(Shared { feed, cpus, state, work_arrived, work_finished, is_stopped });
        let (running, ended) = mpsc::channel();
        let mut ring = Self {
            shared,
            depth,
            threads: Vec::new(),
            ended,
            chunks_per_probe,
            pinned,
            over_budget: u64::MAX,
        };
        let preloaders = (0..ring.shared.feed.preloaders(cpus))
            .map(|_| ring.spawn("shmstream-load", Shared::preload, running.clone()));
        let preloaders = preloaders.collect::<Result<_>>()?;
        ring.shared.feed.set_preloaders(preloaders);
        for _ in 0..chunks.min(depth).min(cpus as u64) {
            ring.spawn("shmstream-ring", Shared::work, running.clone())?;
        }
        Ok(ring)
    }

    fn spawn(
        &mut self,
        name: &str,
        run: fn(&Shared<T>),
        running: Sender<Infallible>,
    ) -> Result<thread::Thread> {
        let shared = self.shared.clone();
        let handle = thread::Builder::new().name(name.into()).spawn(move || {
            run(&shared);
            drop(running);
        });
        let handle = handle.map_err(|cause| {
            Error::new(Kind::Io, format_args!("cannot start a thread: {cause}"))
        })?;
        let thread = handle.thread().clone();
        self.threads.push(handle);
        Ok(thread)
    }

    pub fn meter(&self) -> &Arc<Meter> {
        &self.shared.feed.meter
    }

    /// Whether every chunk has been handed over.
    pub fn is_finished(&self) -> bool {
        locked(&self.shared.state).slots.is_empty()
    }

    /// Supplies targets to the chunks that want them, and takes the next chunk if it is ready.
    pub fn poll<E>(&mut self, allocate: Allocate<T, E>) -> std::result::Result<Poll<T>, E> {
        let shared = &*self.shared;
        let mut state = locked(&shared.state);
        let mut is_urgent = false;
        while let Some((chunk, Slot::WantsTargets(mut batch))) =
            state.first_without_targets(self.over_budget).map(|place| state.take_at(place))
        {
            let budget = shared.pinned_budget(chunk - state.front);
            if self
                .pinned
                .as_mut()
                .is_some_and(|pinned| !pinned.take(batch.supplied_bytes(), budget))
            {
                self.over_budget = chunk;
                state.put(chunk, Slot::WantsTargets(batch));
                break;
            }
            drop(state);
            let supplied = batch.supply(allocate);
            if let (Err(_), Some(pinned)) = (&supplied, &mut self.pinned) {
                pinned.give_back(batch.supplied_bytes());
            }
            state = locked(&shared.state);
            let next = if supplied.is_ok() { Slot::Fillable } else { Slot::WantsTargets };
            state.put(chunk, next(batch));
            supplied?;
            is_urgent = true;
        }
        state.is_held_back = false;
        if let Some(Slot::Ready(Ok(_))) = state.slots.front() {
            match shared.feed.may_hand_over(state.front) {
                Ok(may) => state.is_held_back = !may,
                Err(error) => state.slots[0] = Slot::Ready(Err(error)),
            }
        }
        let polled = match state.slots.pop_front() {
            None => Poll::Finished,
            Some(Slot::Ready(Ok(batch))) if !state.is_held_back => {
                self.pinned.iter_mut().for_each(|pinned| pinned.give_back(batch.supplied_bytes()));
                self.over_budget = u64::MAX;
                let chunk = state.front;
                state.front += 1;
                shared.feed.advance_to(chunk);
                if chunk + self.depth < shared.feed.chunks() {
                    state.slots.push_back(Slot::Queued { needs_loading: false });
                } else {
                    is_urgent = true;
                }
                if chunk.is_multiple_of(self.chunks_per_probe) {
                    shared.feed.wake_preloaders();
                }
                Poll::Ready(batch)
            }
            Some(slot) => {
                let polled = match &slot {
                    Slot::Ready(Err(error)) => {
                        shared.feed.note_raised();
                        Poll::Failed(error.clone())
                    }
                    _ => Poll::Pending,
                };
                state.slots.push_front(slot);
                polled
            }
        };
        // Waking a thread costs as much as gathering a small chunk, so work is left to pile up.
        shared.wake_thread(state, if is_urgent { 1 } else { (self.depth as usize / 4).max(1) });
        Ok(polled)
    }

    /// Gathers one chunk, or sleeps briefly, unless [`Ring::poll`] has something to do.
    pub fn wait(&mut self) {
        let shared = &*self.shared;
        let mut state = locked(&shared.state);
        let can_go_on = match state.slots.front() {
            Some(Slot::Ready(Ok(_))) => {
                !matches!(shared.feed.may_hand_over(state.front), Ok(false))
            }
            front => matches!(front, None | Some(Slot::Ready(_))),
        };
        if can_go_on || state.first_without_targets(self.over_budget).is_some() {
            return;
        }
        let is_quick = |slot: &Slot<T>| {
            matches!(slot, Slot::Queued { needs_loading: false } | Slot::Fillable(_))
                && !shared.feed.is_slow()
        };
        if let Some((chunk, slot)) = state.take(is_quick) {
            drop(state);
            let slot = shared.process(chunk, slot, None);
            let mut state = locked(&shared.state);
            state.put(chunk, slot);
            shared.wake_thread(state, 1);
        } else {
            state.is_consumer_asleep = true;
            state.is_held_back = matches!(state.slots.front(), Some(Slot::Ready(_)));
            shared.feed.note_wait(state.front);
            if shared.has_work_for_idle_thread(&state, 1) || state.is_held_back {
                shared.work_arrived.notify_one();
            }
            let woken = shared.work_finished.wait_timeout(state, LONGEST_WAIT);
            woken.unwrap_or_else(PoisonError::into_inner).0.is_consumer_asleep = false;
        }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Relaxed);
        // A thread is now either waiting, or yet to look at the flag under the lock.
        drop(locked(&self.shared.state));
        self.shared.work_arrived.notify_all();
        self.threads.iter().for_each(|handle| handle.thread().unpark());
        // A thread that is stuck on a stalled file system is left to end by itself.
        if self.ended.recv_timeout(STOP_PATIENCE) == Err(RecvTimeoutError::Disconnected) {
            self.threads.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}

impl<T> Slot<T> {
    fn is_work(&self) -> bool {
        matches!(self, Self::Queued { .. } | Self::Fillable(_))
    }
}

impl<T> State<T> {
    fn take(&mut self, suits: impl Fn(&Slot<T>) -> bool) -> Option<(u64, Slot<T>)> {
        self.slots.iter().position(suits).map(|place| self.take_at(place))
    }

    fn take_at(&mut self, place: usize) -> (u64, Slot<T>) {
        (self.front + place as u64, std::mem::replace(&mut self.slots[place], Slot::Busy))
    }

    /// The place of the first chunk before `end` that wants them.
    fn first_without_targets(&self, end: u64) -> Option<usize> {
        let place = self.slots.iter().position(|slot| matches!(slot, Slot::WantsTargets(_)));
        place.filter(|&place| self.front + (place as u64) < end)
    }

    /// The first chunk does not share its CPUs and its disk with checks, unless it waits for them.
    fn allows_checks(&self) -> bool {
        self.front > 0 || self.is_held_back
    }

    fn put(&mut self, chunk: u64, slot: Slot<T>) {
        self.slots[(chunk - self.front) as usize] = slot;
    }
}

impl<T: Target> Shared<T> {
    /// The consumer keeps one CPU while it is awake, unless the batches need them all.
    fn has_free_cpu(&self, state: &State<T>) -> bool {
        state.busy_threads
            < (self.cpus - usize::from(!state.is_consumer_asleep && !self.feed.is_slow())).max(1)
    }

    fn has_work_for_idle_thread(&self, state: &State<T>, least_work: usize) -> bool {
        state.idle_threads > 0
            && self.has_free_cpu(state)
            && (state.slots.iter().filter(|slot| slot.is_work()).count() >= least_work
                || state.allows_checks() && self.feed.has_check_to_work_on())
    }

    /// What the allocator may grow to for a chunk that is so far from the front.
    fn pinned_budget(&self, ahead: u64) -> u64 {
        match ahead {
            0..2 => u64::MAX,
            _ if ahead <= self.cpus as u64 + 1 => MAX_RING_BYTES,
            _ => RING_BYTES,
        }
    }

    fn wake_thread(&self, state: MutexGuard<State<T>>, least_work: usize) {
        if self.has_work_for_idle_thread(&state, least_work) {
            drop(state);
            self.work_arrived.notify_one();
        }
    }

    fn work(&self) {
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
            let concerns_consumer = chunk == state.front || matches!(slot, Slot::WantsTargets(_));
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

    fn preload(&self) {
        let is_stopped = || self.is_stopped.load(Relaxed);
        // The first chunk's shards come first.
        thread::park();
        while !is_stopped() && self.feed.preload(&is_stopped).is_ok() {
            thread::park();
        }
    }

    fn process(&self, chunk: u64, slot: Slot<T>, interrupt: Option<Interrupt>) -> Slot<T> {
        let process = || match slot {
            Slot::Fillable(mut batch) => {
                Slot::Ready(self.feed.fill(&mut batch, interrupt).map(|()| batch))
            }
            _ => match self.feed.gather(chunk, interrupt).transpose() {
                None => Slot::Queued { needs_loading: true },
                Some(Ok(batch)) if batch.wants_targets() => Slot::WantsTargets(batch),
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
