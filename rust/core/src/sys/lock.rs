//! File locks that the kernel drops when their holder dies.
//!
//! They are open-file-description locks. Like `flock`, one lasts as long as any descriptor or
//! mapping of the open file; unlike it, it can be tested without being taken, and covers one byte.
//! No call here waits.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::Resource;

use super::fork;

const OVERLAYFS: u32 = 0x794c_7630;

#[derive(Clone, Copy)]
pub enum Access {
    Shared,
    Exclusive,
}

/// A private file whose descriptor, and so whose locks, a forked child does not inherit.
pub struct LockFile {
    file: ManuallyDrop<File>,
    generation: u64,
}

impl LockFile {
    pub fn open(directory: impl AsFd, name: &str, flags: OFlags) -> io::Result<Self> {
        let flags = flags | OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        Self::open_with(|| rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR))
    }

    /// Forks go on during `open`, so a child may get a copy of the descriptor, which would keep its
    /// locks. After a fork the same file is therefore opened again, and the first is never locked.
    fn open_with(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        let mut forks = fork::count();
        let mut descriptor = open()?;
        loop {
            let mut close_in_child = fork::block_forks();
            if forks == fork::count() {
                close_in_child.push(descriptor.as_raw_fd());
                let file = ManuallyDrop::new(descriptor.into());
                return Ok(Self { file, generation: fork::generation() });
            }
            forks = fork::count();
            drop(close_in_child);
            let path = format!("/proc/self/fd/{}", descriptor.as_raw_fd());
            let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
            descriptor = rustix::fs::open(path, flags, Mode::empty())?;
        }
    }

    pub fn file(&self) -> &File {
        assert_eq!(self.generation, fork::generation(), "a lock file was used after a fork");
        &self.file
    }

    /// Locks one byte, or returns `false` if another holder is in the way.
    pub fn try_lock(&self, byte: u64, access: Access) -> io::Result<bool> {
        let kind = match access {
            Access::Shared => libc::F_RDLCK,
            Access::Exclusive => libc::F_WRLCK,
        };
        match self.control(libc::F_OFD_SETLK, byte, kind) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            other => other.map(|_| true),
        }
    }

    pub fn unlock(&self, byte: u64) -> io::Result<()> {
        self.control(libc::F_OFD_SETLK, byte, libc::F_UNLCK).map(drop)
    }

    pub fn is_locked_by_another(&self, byte: u64) -> io::Result<bool> {
        Ok(self.control(libc::F_OFD_GETLK, byte, libc::F_WRLCK)? != libc::F_UNLCK)
    }

    /// Whether `name` still leads to this file: a lock on an unlinked file protects nothing.
    pub fn is_named(&self, directory: impl AsFd, name: &str) -> bool {
        let named = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW);
        matches!((named, rustix::fs::fstat(self.file())), (Ok(a), Ok(b)) if a.st_ino == b.st_ino)
    }

    /// A mapping keeps a file's locks without a descriptor, except on overlayfs, where it maps the
    /// file underneath. There the descriptor stays open, within a quarter of the process's limit.
    pub(super) fn kept_if_mapping_is_not_enough(self) -> Option<Self> {
        let stats = rustix::fs::fstatfs(self.file()).ok()?;
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let is_kept =
            stats.f_type as u32 == OVERLAYFS && (fork::block_forks().len() as u64) < limit / 4;
        is_kept.then_some(self)
    }

    fn control(&self, command: i32, byte: u64, kind: i32) -> io::Result<i32> {
        let mut lock = libc::flock {
            l_type: kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: byte as i64,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
        match unsafe { libc::fcntl(self.file().as_raw_fd(), command, &raw mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock.l_type.into()),
        }
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            // Closing a file can stall, so forks must not wait for it. `dup3` closes it now, and keeps
            // its number from being reused while that is on the list that a child closes.
            if let Ok(root) = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
                // SAFETY: both descriptors are open, and the one that is replaced is this value's.
                unsafe { libc::dup3(root.as_raw_fd(), self.file.as_raw_fd(), libc::O_CLOEXEC) };
            }
            let mut close_in_child = fork::block_forks();
            close_in_child.retain(|&descriptor| descriptor != self.file.as_raw_fd());
            // SAFETY: the file is not used again, and no fork has closed it in this process.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fork_during_an_open_does_not_wait_and_its_child_keeps_no_lock() {
        let _may_fork = crate::sys::tests::may_fork();
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("lock");
        let mut child = -1;
        let first = LockFile::open_with(|| {
            let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let descriptor = rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR);
            // SAFETY: the child only sleeps and ends, which is safe after a fork.
            unsafe {
                child = libc::fork();
                if child == 0 {
                    libc::sleep(60);
                    libc::_exit(0);
                }
            }
            descriptor
        });
        assert!(child > 0);
        let first = first.unwrap();
        let second = LockFile::open(rustix::fs::CWD, path.to_str().unwrap(), OFlags::empty());
        let second = second.unwrap();
        first.try_lock(0, Access::Exclusive).unwrap();
        let was_locked = second.is_locked_by_another(0).unwrap();
        drop(first);
        let is_locked = second.is_locked_by_another(0).unwrap();
        // SAFETY: `child` is this test's, and has not been waited for.
        unsafe {
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, std::ptr::null_mut(), 0);
        }
        assert_eq!((was_locked, is_locked), (true, false));
    }
}
