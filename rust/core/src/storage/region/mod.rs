//! A *region*: a job's private directory on one file system, and the counters that its processes
//! share. It lives as long as one of those *members* holds its lock.

pub mod cleaner;
mod directory;
pub mod roots;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

pub use directory::{Directory, job_name};
use directory::{LIVENESS_BYTE, MEMBERS, USER_PREFIX};

use crate::sys::fork::PerProcess;
use crate::sys::lock::{Access, LockFile};
use crate::sys::locked;
use crate::sys::mapping::Counters;

/// The counters in the members file, by index.
const USED_BYTES: usize = 0;
const DECODES: usize = 1;
const FIRST_PROGRESS: usize = 2;
const FIRST_CHECKED: usize = 512;
const COUNTERS: usize = 4096;
const MAX_NOTE_BYTES: u64 = 1 << 16;

/// How long a cleaner that is removing a dead job of the same name may keep us out.
const CLEANER_TIMEOUT: Duration = Duration::from_secs(2);

static JOINED: PerProcess<Mutex<Vec<Weak<Region>>>> = PerProcess::new();

pub struct Region {
    root: PathBuf,
    name: String,
    user: Directory,
    job: Directory,
    counters: Counters,
    /// `None` after leaving. It is read-locked while the directory is used, so that no thread
    /// creates a file there after this process has left.
    membership: RwLock<Option<LockFile>>,
}

impl Region {
    /// Joins the job `name` under `root`, after removing this user's dead jobs there.
    pub fn join(root: &Path, name: &str) -> io::Result<Arc<Self>> {
        let mut joined = locked(JOINED.get());
        joined.retain(|region| region.strong_count() > 0);
        let mut regions = joined.iter().filter_map(Weak::upgrade);
        if let Some(region) = regions.find(|region| region.root == root && region.name == name) {
            return Ok(region);
        }
        std::fs::create_dir_all(root)?;
        cleaner::remove_dead_jobs(root);
        let started = Instant::now();
        let mut own_name = name.to_owned();
        let (user, job, members) = loop {
            match Self::try_to_join(root, &own_name) {
                Ok(Some(parts)) => break parts,
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ if started.elapsed() > 2 * CLEANER_TIMEOUT => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                // A stopped cleaner keeps its lock. A directory of our own costs only memory.
                _ if started.elapsed() > CLEANER_TIMEOUT => {
                    own_name = job_name("alone", &crate::sys::nonce().to_le_bytes());
                }
                _ => std::thread::sleep(Duration::from_micros(crate::sys::nonce() % 500)),
            }
        };
        let bytes = (COUNTERS * size_of::<u64>()) as u64;
        let sized = match rustix::fs::fallocate(members.file(), FallocateFlags::empty(), 0, bytes) {
            Err(Errno::OPNOTSUPP) => members.file().set_len(bytes),
            reserved => reserved.map_err(io::Error::from),
        };
        let counters = sized.and_then(|()| Counters::map(members.file(), COUNTERS));
        let counters = counters.inspect_err(|_| end_membership(&user, &own_name, &members))?;
        let membership = RwLock::new(Some(members));
        let region = Arc::new(Self {
            root: root.into(),
            name: name.into(),
            user,
            job,
            counters,
            membership,
        });
        joined.push(Arc::downgrade(&region));
        Ok(region)
    }

    fn try_to_join(
        root: &Path,
        name: &str,
    ) -> io::Result<Option<(Directory, Directory, LockFile)>> {
        let user = Directory::create_for_user(root, USER_PREFIX)?;
        let locked =
            user.create_child(name).and_then(|job| Ok((job.lock_job(Access::Shared)?, job)));
        let (members, job) = locked.inspect_err(|error| {
            // After a lost race the caller tries again, and a removal would make others lose too.
            if error.kind() != io::ErrorKind::NotFound {
                remove_if_unused(&user, name);
            }
        })?;
        Ok(members.map(|members| (user, job, members)))
    }

    /// Leaves every region of this process. Shards that are mapped stay readable.
    pub fn leave_all() {
        let regions = std::mem::take(&mut *locked(JOINED.get()));
        regions.iter().filter_map(Weak::upgrade).for_each(|region| region.leave());
    }

    fn leave(&self) {
        let members = self.membership.write().unwrap_or_else(PoisonError::into_inner).take();
        let name = self.job.path.file_name().and_then(|name| name.to_str());
        if let (Some(members), Some(name)) = (members, name) {
            end_membership(&self.user, name, &members);
        }
    }

    pub fn path(&self) -> &Path {
        &self.job.path
    }

    /// Works in the job's directory, unless this process has left it.
    pub fn with_directory<T>(
        &self,
        work: impl FnOnce(&Directory) -> io::Result<T>,
    ) -> io::Result<T> {
        match *self.membership.read().unwrap_or_else(PoisonError::into_inner) {
            Some(_) => work(&self.job),
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Leaves a short text for the job's other processes. It replaces note `number` in one step.
    pub fn post_note(&self, number: u64, text: &str) -> io::Result<()> {
        self.with_directory(|job| {
            let (name, partial) = (note_name(number), note_name(crate::sys::nonce()));
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::openat(job, &partial, flags, Mode::RUSR)?);
            let written = file.write_all(text.as_bytes());
            let posted = written.and_then(|()| Ok(rustix::fs::renameat(job, &partial, job, name)?));
            posted.inspect_err(|_| drop(job.unlink(&partial)))
        })
    }

    pub fn read_note(&self, number: u64) -> io::Result<String> {
        self.with_directory(|job| {
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let file =
                File::from(rustix::fs::openat(job, note_name(number), flags, Mode::empty())?);
            io::read_to_string(file.take(MAX_NOTE_BYTES))
        })
    }

    /// Takes the job-wide lock `number` until the file is dropped, or `None` if it is taken.
    pub fn lock(&self, number: u64, access: Access) -> io::Result<Option<LockFile>> {
        let file = self.with_directory(|job| LockFile::open(job, MEMBERS, OFlags::empty()))?;
        let byte = LIVENESS_BYTE + 1 + (number >> 2);
        Ok(file.try_lock(byte, access)?.then_some(file))
    }

    /// The bytes that the job's files hold or have reserved. A crash can only leave it too high.
    pub fn used_bytes(&self) -> &AtomicU64 {
        self.counters.get(USED_BYTES)
    }

    /// How many shards have been decoded into it.
    pub fn decodes(&self) -> &AtomicU64 {
        self.counters.get(DECODES)
    }

    /// A counter that the holder of lock `number` raises as it works. Several locks may share one.
    pub fn progress(&self, number: u64) -> &AtomicU64 {
        self.counters.get(FIRST_PROGRESS + number as usize % (FIRST_CHECKED - FIRST_PROGRESS))
    }

    /// Tells the job that this version of a cache file has the right checksum. Another version may
    /// displace it, and the file is then checked again.
    pub fn note_checked(&self, version: u64) {
        self.checked_slot(version).store(version, Relaxed);
    }

    pub fn is_checked(&self, version: u64) -> bool {
        self.checked_slot(version).load(Relaxed) == version
    }

    fn checked_slot(&self, version: u64) -> &AtomicU64 {
        self.counters.get(FIRST_CHECKED + version as usize % (COUNTERS - FIRST_CHECKED))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.leave();
    }
}

fn note_name(number: u64) -> String {
    format!("note{number:016x}")
}

/// The last member to leave removes the job. What it cannot remove, the next launch will.
fn end_membership(user: &Directory, name: &str, members: &LockFile) {
    // Closing is not enough: the counters' mapping keeps the lock.
    let _ = members.unlock(LIVENESS_BYTE);
    remove_if_unused(user, name);
}

fn remove_if_unused(user: &Directory, name: &str) {
    let _ = user.remove_job_if_dead(name);
    user.remove_if_empty();
}
