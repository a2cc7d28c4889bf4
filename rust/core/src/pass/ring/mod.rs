//! The prefetch ring: threads gather a feed's chunks ahead of one consumer, who gets them in order.
//!
//! This file is the consumer's side. The consumer supplies the memory for large byte strings and
//! pinned arrays, and gathers a chunk itself when it would otherwise wait. It never opens, decodes
//! or hashes a shard, so only a page fault or a `stat` can keep it from answering a signal.

mod pinned;
mod slots;
mod stall;
mod threads;

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pinned::PinnedBlocks;
use slots::{Slot, State};
use stall::StallTimer;
use threads::Shared;

use crate::batch::{Allocate, Batch, CallerBuffer};
use crate::error::{Error, Kind, Result};
use crate::pass::feed::Feed;
use crate::pass::meter::Meter;
use crate::sys::locked;

/// Deep enough to wake threads rarely, and small enough to stay in the CPU's cache.
const RING_BYTES: u64 = 4 << 20;
const MAX_DEPTH: u64 = 64;
/// Extra threads get a slot each only while the ring stays below this.
const MAX_RING_BYTES: u64 = 512 << 20;
/// The consumer wakes this often to look for signals.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// How long dropping a ring waits for its threads.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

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
    /// Limits the pinned memory. `None` if the caller has chosen the depth, or supplies no arrays.
    pinned: Option<PinnedBlocks>,
    /// From this chunk on, none is allocated before the next is handed over.
    over_budget: u64,
    stall: StallTimer,
}

impl<T: CallerBuffer> Ring<T> {
    /// Starts prefetching on `cpus` threads, `depth` chunks ahead or as far as suits their size.
    pub fn start(feed: Feed, cpus: usize, depth: Option<u64>) -> Result<Self> {
        let (chunks, chunk_bytes) = (feed.chunks(), feed.chunk_bytes());
        let for_threads = (cpus as u64 + 1).min(MAX_RING_BYTES / chunk_bytes).max(2);
        let suited = (RING_BYTES / chunk_bytes).min(MAX_DEPTH).min(feed.most_depth());
        let pinned = (feed.caller_allocates() && depth.is_none()).then(PinnedBlocks::default);
        let depth = depth.unwrap_or(suited.max(for_threads)) + u64::from(feed.caller_allocates());
        let (work_arrived, work_finished, is_stopped) = Default::default();
        let (state, chunks_per_probe) =
            (Mutex::new(State::new(depth.min(chunks))), feed.chunks_per_probe());
        let shared =
            Arc::new(Shared { feed, cpus, state, work_arrived, work_finished, is_stopped });
        let (sender, ended) = mpsc::channel();
        let mut ring = Self {
            shared,
            depth,
            threads: Vec::new(),
            ended,
            chunks_per_probe,
            pinned,
            over_budget: u64::MAX,
            stall: StallTimer::default(),
        };
        // Declared after the ring, so that on an error it goes first: the ring waits for its end.
        let running: Sender<_> = sender;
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

    /// Says that the loop has been given the error of a [`Poll::Failed`]. Until then, a failed
    /// check is left to the next pass.
    pub fn note_raised(&self) {
        self.shared.feed.note_raised();
    }

    /// Whether every chunk has been handed over.
    pub fn is_finished(&self) -> bool {
        locked(&self.shared.state).slots.is_empty()
    }

    /// Allocates the memory of the chunks that wait for it, and takes the next chunk if it is ready.
    pub fn poll<E>(&mut self, allocate: Allocate<T, E>) -> std::result::Result<Poll<T>, E> {
        let shared = &*self.shared;
        let mut state = locked(&shared.state);
        let mut is_urgent = false;
        while let Some((chunk, Slot::Unallocated(mut batch))) =
            state.first_unallocated(self.over_budget).map(|index| state.take_at(index))
        {
            let budget = pinned_budget(chunk - state.front, shared.cpus);
            if self
                .pinned
                .as_mut()
                .is_some_and(|pinned| !pinned.take(batch.caller_array_bytes(), budget))
            {
                self.over_budget = chunk;
                state.put(chunk, Slot::Unallocated(batch));
                break;
            }
            drop(state);
            let allocated = batch.allocate(allocate);
            if let (Err(_), Some(pinned)) = (&allocated, &mut self.pinned) {
                pinned.give_back(batch.caller_array_bytes());
            }
            state = locked(&shared.state);
            let next = if allocated.is_ok() { Slot::Fillable } else { Slot::Unallocated };
            state.put(chunk, next(batch));
            allocated?;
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
                self.pinned
                    .iter_mut()
                    .for_each(|pinned| pinned.give_back(batch.caller_array_bytes()));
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
                    Slot::Ready(Err(error)) => Poll::Failed(error.clone()),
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
        if can_go_on || state.first_unallocated(self.over_budget).is_some() {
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
            let (chunk, is_held_back, started) = (state.front, state.is_held_back, Instant::now());
            let woken = shared.work_finished.wait_timeout(state, LONGEST_WAIT);
            woken.unwrap_or_else(PoisonError::into_inner).0.is_consumer_asleep = false;
            if let Some(waited) = self.stall.add(chunk, started.elapsed()) {
                let cause = shared.feed.describe_wait(chunk, is_held_back);
                log::warn!("the next batch has not come for {} s: {cause}", waited.as_secs());
            }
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
        if self.ended.recv_timeout(STOP_TIMEOUT) == Err(RecvTimeoutError::Disconnected) {
            self.threads.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}

/// What the pinned allocator may grow to for a chunk that is this far `ahead` of the front.
fn pinned_budget(ahead: u64, cpus: usize) -> u64 {
    match ahead {
        0..2 => u64::MAX,
        _ if ahead <= cpus as u64 + 1 => MAX_RING_BYTES,
        _ => RING_BYTES,
    }
}
