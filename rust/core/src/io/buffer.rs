//! The ring's memory. A buffer is reused only after its lease, and so every view of it, is gone.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Weak};

use crate::error::{Error, Result};
use crate::sys::fork::Owned;
use crate::sys::locked;

/// What PyTorch's own allocator gives.
const ALIGNMENT: usize = 64;
/// Below this, the allocator reuses memory as well as a pool would.
const MIN_POOLED_BYTES: usize = 1 << 14;
/// Idle buffers are kept up to this many bytes, or this many buffers if they are large.
const IDLE_BYTES: usize = 32 << 20;
const IDLE_BUFFERS: usize = 4;
/// A size that a file states is allocated without a check up to this.
pub const UNCHECKED_BYTES: u64 = 16 << 20;

/// For memory that a library is about to allocate, because it would end the process if it failed.
pub fn check_room(bytes: u64, purpose: impl std::fmt::Display) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    let has_room = bytes <= UNCHECKED_BYTES || trial.try_reserve_exact(bytes as usize).is_ok();
    // The compiler may drop an allocation that nothing uses.
    std::hint::black_box(&trial);
    if has_room { Ok(()) } else { Err(Error::out_of_memory(bytes, purpose)) }
}

/// Reuse matters because fresh pages cost several times more than the copy into them.
#[derive(Default)]
pub struct BufferPool {
    idle: Mutex<Vec<Vec<u8>>>,
}

/// Private memory with stale content, held until dropped.
pub struct Lease {
    memory: Vec<u8>,
    start: usize,
    len: usize,
    pool: Option<Owned<Weak<BufferPool>>>,
}

impl BufferPool {
    pub fn lease(self: &Arc<Self>, len: usize) -> Result<Lease> {
        let needed = len + ALIGNMENT;
        let is_pooled = len >= MIN_POOLED_BYTES;
        let idle = if is_pooled { locked(&self.idle).pop() } else { None };
        let memory = match idle.filter(|memory| (needed..4 * needed).contains(&memory.len())) {
            Some(memory) => memory,
            // Spare pages are free until touched, and let batches of varying size share buffers.
            None => bytemuck::try_zeroed_vec(needed + if is_pooled { needed / 4 } else { 0 })
                .map_err(|()| Error::out_of_memory(len as u64, "a column of one batch"))?,
        };
        let start = memory.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let pool = is_pooled.then(|| Owned::new(Arc::downgrade(self)));
        Ok(Lease { memory, start, len, pool })
    }
}

impl Deref for Lease {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..self.len]
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.len]
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.as_ref().and_then(Owned::get).and_then(Weak::upgrade) {
            let mut idle = locked(&pool.idle);
            if idle.len() < IDLE_BUFFERS.max(IDLE_BYTES / self.memory.len()) {
                idle.push(std::mem::take(&mut self.memory));
            }
        }
    }
}
