//! What the core needs from Linux. All of the crate's `unsafe` is in here.

#[allow(unsafe_code)]
pub mod fork;
#[allow(unsafe_code)]
mod guard;
#[allow(unsafe_code)]
pub mod lock;
#[allow(unsafe_code)]
pub mod mapping;
pub mod memory;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex, poisoned or not: a panic reaches the caller as an error by another route.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that no other call gives, here or in another process.
pub fn nonce() -> u64 {
    // A forked child inherits the hasher's keys, so the process id goes in too.
    RandomState::new().hash_one(std::process::id())
}
