//! The ring's queue: one slot for each chunk that is on its way to the consumer.

use std::collections::VecDeque;

use crate::batch::Batch;
use crate::error::Result;

pub enum Slot<T> {
    /// With `needs_loading`, the consumer has found that gathering the chunk would block it.
    Queued {
        needs_loading: bool,
    },
    /// A thread has taken the slot's content.
    Busy,
    /// The chunk waits for the consumer to allocate its memory.
    Unallocated(Batch<T>),
    /// It has that memory, and waits for its values to be copied there.
    Fillable(Batch<T>),
    Ready(Result<Batch<T>>),
}

pub struct State<T> {
    pub slots: VecDeque<Slot<T>>,
    /// The chunk in the front slot.
    pub front: u64,
    pub busy_threads: usize,
    pub idle_threads: usize,
    pub is_consumer_asleep: bool,
    /// Whether the front chunk is ready, and waits for a check.
    pub is_held_back: bool,
}

impl<T> Slot<T> {
    pub fn is_work(&self) -> bool {
        matches!(self, Self::Queued { .. } | Self::Fillable(_))
    }
}

impl<T> State<T> {
    /// With the first `chunks` queued.
    pub fn new(chunks: u64) -> Self {
        Self {
            slots: (0..chunks).map(|_| Slot::Queued { needs_loading: false }).collect(),
            front: 0,
            busy_threads: 0,
            idle_threads: 0,
            is_consumer_asleep: false,
            is_held_back: false,
        }
    }

    /// Takes the first slot that `suits`, with its chunk's number, and leaves it busy.
    pub fn take(&mut self, suits: impl Fn(&Slot<T>) -> bool) -> Option<(u64, Slot<T>)> {
        self.slots.iter().position(suits).map(|index| self.take_at(index))
    }

    pub fn take_at(&mut self, index: usize) -> (u64, Slot<T>) {
        (self.front + index as u64, std::mem::replace(&mut self.slots[index], Slot::Busy))
    }

    /// The index of the first slot that is not allocated, if its chunk is before `end`.
    pub fn first_unallocated(&self, end: u64) -> Option<usize> {
        let index = self.slots.iter().position(|slot| matches!(slot, Slot::Unallocated(_)));
        index.filter(|&index| self.front + (index as u64) < end)
    }

    /// The first chunk does not share its CPUs and its disk with checks, unless it waits for them.
    pub fn allows_checks(&self) -> bool {
        self.front > 0 || self.is_held_back
    }

    pub fn put(&mut self, chunk: u64, slot: Slot<T>) {
        self.slots[(chunk - self.front) as usize] = slot;
    }
}
