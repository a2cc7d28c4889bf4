//! What the core needs from Linux. All of the crate's `unsafe` is in here.

pub mod direct;
#[allow(unsafe_code)]
pub mod fork;
#[allow(unsafe_code)]
mod guard;
#[allow(unsafe_code)]
pub mod lock;
#[allow(unsafe_code)]
pub mod mapping;
pub mod memory;
#[cfg(test)]
#[allow(unsafe_code)]
pub(crate) mod tests;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

/// In nanoseconds. A moment is an `i64` of nanoseconds since 1970, which compares with files' times.
pub const SECOND: i64 = 1_000_000_000;

/// Locks a mutex, poisoned or not: a panic reaches the caller as an error by another route.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that no other call gives, here or in another process.
pub fn nonce() -> u64 {
    // A forked child inherits the hasher's keys, so the process id goes in too.
    RandomState::new().hash_one(std::process::id())
}

/// An empty file in memory that no directory holds. `label` only shows in `/proc`.
pub fn memory_file(label: &str) -> io::Result<OwnedFd> {
    Ok(rustix::fs::memfd_create(label, rustix::fs::MemfdFlags::CLOEXEC)?)
}

pub fn nanoseconds(seconds: i64, nanoseconds: i64) -> i64 {
    seconds.saturating_mul(SECOND).saturating_add(nanoseconds)
}

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as i64)
}
