//! Keeps a forked child away from its parent's locks, threads and mappings.
//!
//! A child has copies of all of its parent's values, but not the threads that would unlock their
//! mutexes. So a value records the *generation* that made it, and a child, whose generation is
//! higher, neither uses nor drops it.

use std::cell::Cell;
use std::marker::PhantomData;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use super::locked;

static GENERATION: AtomicU64 = AtomicU64::new(1);
static FORKS: AtomicU64 = AtomicU64::new(0);
static CLOSE_IN_CHILD: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    let held = HELD_ACROSS_FORK.take().unwrap_or_else(|| locked(&CLOSE_IN_CHILD));
    HELD_ACROSS_FORK.set(Some(held));
}

extern "C" fn after_fork_in_parent() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    HELD_ACROSS_FORK.take();
}

extern "C" fn after_fork_in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    if let Some(mut descriptors) = HELD_ACROSS_FORK.take() {
        for descriptor in descriptors.drain(..) {
            // SAFETY: its owner is a `LockFile` of the parent's generation, which never uses or
            // closes it in this process.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// The handlers do no harm if they are installed, and so run, more than once.
pub(super) fn install_handlers() {
    // SAFETY: the handlers are plain functions of a library that is never unloaded.
    unsafe {
        libc::pthread_atfork(
            Some(before_fork),
            Some(after_fork_in_parent),
            Some(after_fork_in_child),
        )
    };
}

/// A number, never 0, that differs from the one in every ancestor of this process.
pub fn generation() -> u64 {
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    // No thread goes on before the handlers are in place. None waits for another either, because
    // in a child that other thread would be gone.
    if !HAS_HANDLERS.load(Ordering::Acquire) {
        install_handlers();
        HAS_HANDLERS.store(true, Ordering::Release);
    }
    GENERATION.load(Ordering::Relaxed)
}

/// A number that grows whenever this process forks. It stands still while forks are blocked.
pub(super) fn count() -> u64 {
    generation();
    FORKS.load(Ordering::Relaxed)
}

/// Makes every fork wait until the result is dropped, so the caller must not open or close a file on
/// a file system that can stall. The result is the list of descriptors that a child closes.
pub(super) fn block_forks() -> MutexGuard<'static, Vec<RawFd>> {
    generation();
    locked(&CLOSE_IN_CHILD)
}

/// A value that only its creating process can reach. A forked child leaks it without dropping it.
pub struct Owned<T> {
    value: Option<T>,
    generation: u64,
}

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), generation: generation() }
    }

    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.generation == generation())
    }

    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.value.as_mut().filter(|_| self.generation == generation())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.generation != generation() {
            std::mem::forget(self.value.take());
        }
    }
}

/// State that starts afresh in each process, whatever locks the parent held in it.
pub struct PerProcess<T> {
    current: AtomicPtr<Owned<T>>,
    owns: PhantomData<T>,
}

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }

    pub fn get(&self) -> &T {
        loop {
            // Acquires the Release of the exchange below.
            let current = self.current.load(Ordering::Acquire);
            // SAFETY: a published pointer comes from `Box::into_raw` and is freed only by `drop`.
            if let Some(value) = unsafe { current.as_ref() }.and_then(Owned::get) {
                return value;
            }
            let fresh = Box::into_raw(Box::new(Owned::new(T::default())));
            let exchanged =
                self.current.compare_exchange(current, fresh, Ordering::Release, Ordering::Relaxed);
            if exchanged.is_err() {
                // SAFETY: `fresh` was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T: Default + Send + Sync> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        if !current.is_null() {
            // SAFETY: it comes from `Box::into_raw`, and `&mut self` rules out borrows of it.
            drop(unsafe { Box::from_raw(current) });
        }
    }
}
