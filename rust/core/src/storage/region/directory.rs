//! The directories of a user and of a job, handled by descriptor so that no link is followed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::sys::lock::{Access, LockFile};

pub const USER_PREFIX: &str = "shmstream-";
/// The file in a job's directory that its processes, the *members*, lock. It also holds their
/// shared counters.
pub const MEMBERS: &str = "members";
/// The byte of [`MEMBERS`] that members lock shared and a cleaner locks exclusively.
pub const LIVENESS_BYTE: u64 = 0;
/// Changes with the names and layout of a job's files, so that releases never share them.
const LAYOUT_VERSION: u64 = 2;
const MAX_LABEL_LEN: usize = 32;

pub struct Directory {
    descriptor: OwnedFd,
    pub path: PathBuf,
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Directory {
    fn open(parent: impl AsFd, name: &Path, path: PathBuf) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(Self { descriptor: rustix::fs::openat(parent, name, flags, Mode::empty())?, path })
    }

    /// Opens a directory that belongs to this user and that no other can write to.
    pub fn open_own(path: &Path) -> io::Result<Self> {
        let directory = Self::open(CWD, path, path.into())?;
        let stat = rustix::fs::fstat(&directory)?;
        if stat.st_uid != rustix::process::geteuid().as_raw() || stat.st_mode & 0o022 != 0 {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(directory)
    }

    /// This user's directory under `root`. If something else has its name, a numbered one.
    pub fn create_for_user(root: &Path, prefix: &str) -> io::Result<Self> {
        let name = user_name(prefix);
        let mut path = root.join(&name);
        for attempt in 1.. {
            let is_new = make_directory(CWD, &path)?;
            match Self::open_own(&path) {
                Err(error) if !is_new && error.kind() != io::ErrorKind::NotFound => {
                    // Out of descriptors, say: no other name would do better.
                    Self::open(CWD, &root.join("."), root.into())?;
                    path = root.join(format!("{name}.{attempt}"));
                }
                opened => return opened,
            }
        }
        unreachable!("a directory has finitely many entries")
    }

    /// This user's directory under a `root` that the user has chosen. Its owner is not checked.
    pub fn create_trusted(root: &Path, prefix: &str) -> io::Result<Self> {
        let path = root.join(user_name(prefix));
        make_directory(CWD, &path)?;
        Self::open(CWD, &path, path.clone())
    }

    /// The directories that [`Self::create_for_user`] or [`Self::create_trusted`] has made.
    pub fn of_user(root: &Path, prefix: &str, is_trusted: bool) -> impl Iterator<Item = Self> {
        let name = user_name(prefix);
        let paths = std::fs::read_dir(root).into_iter().flatten().flatten().map(|e| e.path());
        paths.filter(move |path| path.file_stem().is_some_and(|stem| *stem == *name)).flat_map(
            move |path| match is_trusted {
                true => Self::open(CWD, &path, path.clone()),
                false => Self::open_own(&path),
            },
        )
    }

    pub fn child(&self, name: &str) -> io::Result<Self> {
        Self::open(self, name.as_ref(), self.path.join(name))
    }

    pub fn create_child(&self, name: &str) -> io::Result<Self> {
        make_directory(self, name.as_ref())?;
        self.child(name)
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in rustix::fs::Dir::read_from(self)? {
            let entry = entry?;
            let name = entry.file_name().to_str().ok().filter(|name| !matches!(*name, "." | ".."));
            names.extend(name.map(String::from));
        }
        Ok(names)
    }

    pub fn stat(&self, name: &str) -> io::Result<Stat> {
        Ok(rustix::fs::statat(self, name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// What its files take, and those of its subdirectories.
    pub fn bytes(&self) -> io::Result<u64> {
        let own = |directory: &Self| {
            let stats =
                directory.names()?.into_iter().filter_map(|name| directory.stat(&name).ok());
            io::Result::Ok(stats.map(|stat| stat.st_blocks as u64 * 512).sum::<u64>())
        };
        let children =
            self.names()?.into_iter().filter_map(|name| own(&self.child(&name).ok()?).ok());
        Ok(own(self)? + children.sum::<u64>())
    }

    pub fn unlink(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(self, name, AtFlags::empty())?)
    }

    /// Locks the job whose directory this is, or returns `None` if another holder is in the way.
    pub fn lock_job(&self, access: Access) -> io::Result<Option<LockFile>> {
        let members = LockFile::open(self, MEMBERS, OFlags::CREATE)?;
        let is_held = members.try_lock(LIVENESS_BYTE, access)? && members.is_named(self, MEMBERS);
        Ok(is_held.then_some(members))
    }

    /// Removes the job `name` from this user's directory, unless it has a member.
    pub fn remove_job_if_dead(&self, name: &str) -> io::Result<bool> {
        // An empty one has no member, and a full file system may have no inode to lock it with.
        if rustix::fs::unlinkat(self, name, AtFlags::REMOVEDIR).is_ok() {
            return Ok(true);
        }
        let job = self.child(name)?;
        let Some(_exclusive) = job.lock_job(Access::Exclusive)? else { return Ok(false) };
        for file in job.names()?.iter().filter(|&file| file != MEMBERS) {
            match job.unlink(file) {
                Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
                    std::fs::remove_dir_all(job.path.join(file))?;
                }
                unlinked => unlinked?,
            }
        }
        // Last, because a job may start here again as soon as this name is free.
        job.unlink(MEMBERS)?;
        match rustix::fs::unlinkat(self, name, AtFlags::REMOVEDIR) {
            Ok(()) | Err(Errno::NOTEMPTY | Errno::NOENT) => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    /// Removes this user's directory if it holds no job. A job that is starting tries again.
    pub fn remove_if_empty(&self) {
        let _ = std::fs::remove_dir(&self.path);
    }
}

fn user_name(prefix: &str) -> String {
    format!("{prefix}{}", rustix::process::geteuid().as_raw())
}

/// Returns whether the directory is new.
fn make_directory(parent: impl AsFd, name: &Path) -> io::Result<bool> {
    match rustix::fs::mkdirat(parent, name, Mode::RWXU) {
        Ok(()) => Ok(true),
        Err(Errno::EXIST) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// A directory name for a job: the harmless characters of `label`, and a hash of `token`.
pub fn job_name(label: &str, token: &[u8]) -> String {
    let harmless = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
    let label: String = label.chars().take(MAX_LABEL_LEN).map(harmless).collect();
    format!("{label}-{:016x}", xxhash_rust::xxh3::xxh3_64_with_seed(token, LAYOUT_VERSION))
}

pub fn is_job_name(name: &str) -> bool {
    name.split_once('-')
        .is_some_and(|(_, hash)| hash.len() == 16 && hash.bytes().all(|c| c.is_ascii_hexdigit()))
}
