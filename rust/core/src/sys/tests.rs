//! Tests of fork handling, and the means to fork in other modules' tests.

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use rustix::fs::{CWD, OFlags};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};

use super::fork::{self, Owned, PerProcess};
use super::lock::{Access, LockFile};
use super::locked;
use super::mapping::Bytes;

/// A child that hangs is ended after this long, which fails its test.
const CHILD_SECONDS: u32 = 60;

/// All tests share one process, and a new child has copies of every test's locks until it has closed
/// them. So a test that forks must not run beside one that expects a lock to end when it is dropped.
static FORKS: RwLock<()> = RwLock::new(());

pub fn may_fork() -> RwLockWriteGuard<'static, ()> {
    FORKS.write().unwrap_or_else(PoisonError::into_inner)
}

pub fn no_forks() -> RwLockReadGuard<'static, ()> {
    FORKS.read().unwrap_or_else(PoisonError::into_inner)
}

#[must_use]
pub struct Child(Pid);

impl Child {
    /// Runs `test` in a forked child. The caller holds [`may_fork`].
    pub fn start(test: impl FnOnce()) -> Self {
        // SAFETY: glibc's allocator works after a fork, and the child never returns to the harness.
        unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::alarm(CHILD_SECONDS);
                libc::_exit(catch_unwind(AssertUnwindSafe(test)).is_err().into());
            }
            assert!(pid > 0, "cannot fork");
            Self(Pid::from_raw_unchecked(pid))
        }
    }

    pub fn has_passed(self) -> bool {
        self.wait().exit_status() == Some(0)
    }

    /// Whether it has ended in [`die`].
    pub fn was_killed(self) -> bool {
        self.wait().terminating_signal() == Some(libc::SIGKILL)
    }

    fn wait(self) -> WaitStatus {
        rustix::process::waitpid(Some(self.0), WaitOptions::empty()).unwrap().unwrap().1
    }
}

/// Ends a child as `kill -9` would, with no destructor run.
pub fn die() {
    rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
}

fn open(file: &tempfile::NamedTempFile) -> LockFile {
    LockFile::open(CWD, file.path().to_str().unwrap(), OFlags::empty()).unwrap()
}

fn lock(file: &tempfile::NamedTempFile, byte: u64) -> LockFile {
    let opened = open(file);
    assert!(opened.try_lock(byte, Access::Exclusive).unwrap());
    opened
}

#[test]
fn a_child_starts_afresh_while_a_thread_of_its_parent_holds_the_mutex() {
    let _may_fork = may_fork();
    let (state, barrier) = (PerProcess::<Mutex<u32>>::new(), Barrier::new(2));
    let has_passed = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut held = locked(state.get());
            *held = 7;
            barrier.wait();
            barrier.wait();
        });
        barrier.wait();
        let child = Child::start(|| {
            let mut own = locked(state.get());
            assert_eq!(std::mem::replace(&mut *own, 8), 0);
            assert!(Child::start(|| assert_eq!(*locked(state.get()), 0)).has_passed());
        });
        barrier.wait();
        child.has_passed()
    });
    assert!(has_passed);
    assert_eq!(*locked(state.get()), 7);
}

#[test]
fn a_child_neither_reaches_nor_drops_what_its_parent_owns() {
    let _may_fork = may_fork();
    let counted = Arc::new(());
    let mut owned = Some(Owned::new(counted.clone()));
    let child = Child::start(|| {
        assert!(owned.take().unwrap().get().is_none());
        assert_eq!(Arc::strong_count(&counted), 2);
    });
    assert!(child.has_passed());
    assert!(owned.unwrap().get().is_some());
    assert_eq!(Arc::strong_count(&counted), 1);
}

#[test]
fn a_living_child_keeps_neither_a_lock_nor_the_lock_of_a_mapping() {
    let _may_fork = may_fork();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(b"shard").unwrap();
    let held = (lock(&file, 0), Bytes::map_locked(lock(&file, 1), 5).unwrap());
    let (mut ours, mut childs) = std::os::unix::net::UnixStream::pair().unwrap();
    let child = Child::start(move || {
        childs.write_all(b"started").unwrap();
        childs.read_exact(&mut [0]).unwrap();
    });
    ours.read_exact(&mut [0; 7]).unwrap();
    let are_locked = || [0, 1].map(|byte| open(&file).is_locked_by_another(byte).unwrap());
    assert_eq!(are_locked(), [true, true]);
    drop(held);
    assert_eq!(are_locked(), [false, false]);
    ours.write_all(b".").unwrap();
    assert!(child.has_passed());
}

#[test]
fn a_child_can_lock_files_whatever_its_parents_threads_were_doing() {
    let _may_fork = may_fork();
    let (file, is_over) = (tempfile::NamedTempFile::new().unwrap(), AtomicBool::new(false));
    let have_passed = std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    drop(open(&file));
                }
            });
        }
        let have_passed = (0..20).all(|_| Child::start(|| drop(lock(&file, 0))).has_passed());
        is_over.store(true, Relaxed);
        have_passed
    });
    assert!(have_passed);
}

#[test]
fn forks_work_when_two_threads_have_both_installed_the_handlers() {
    let _may_fork = may_fork();
    // In a child, so that a deadlock ends.
    let child = Child::start(|| {
        let (file, generation) = (tempfile::NamedTempFile::new().unwrap(), fork::generation());
        fork::install_handlers();
        let grandchild = Child::start(|| {
            assert_ne!(fork::generation(), generation);
            lock(&file, 0);
        });
        assert!(grandchild.has_passed());
        lock(&file, 0);
    });
    assert!(child.has_passed());
}
