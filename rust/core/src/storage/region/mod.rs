//! A job's private directory on one file system. It lives as long as a member holds its lock.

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
const FIRST_MARK: usize = 512;
const COUNTERS: usize = 4096;
const MAX_NOTE_BYTES: u64 = 1 << 16;

/// How long a cleaner that is removing a dead job of the same name may keep us out.
const CLEANER_PATIENCE: Duration = Duration::from_secs(2);

static JOINED: PerProcess<Mutex<Vec<Weak<Region>>>> = PerProcess::new();

pub struct Region {
    root: PathBuf,
    name: String,
    user: Directory,
    job: Directory,
    counters: Counters,
    /// `None` after leaving. Read-locked while the directory is changed, so nothing outlives that.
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
        cleaner::sweep(root);
        let started = Instant::now();
        let mut own_name = name.to_owned();
        let (user, job, members) = loop {
            match Self::enter(root, &own_name) {
                Ok(Some(entered)) => break entered,
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ if started.elapsed() > 2 * CLEANER_PATIENCE => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                // A stopped cleaner keeps its lock. Going alone costs memory, never correctness.
                _ if started.elapsed() > CLEANER_PATIENCE => {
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
        let counters = counters.inspect_err(|_| depart(&user, &own_name, &members))?;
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

    fn enter(root: &Path, name: &str) -> io::Result<Option<(Directory, Directory, LockFile)>> {
        let user = Directory::create_for_user(root, USER_PREFIX)?;
        let locked =
            user.create_child(name).and_then(|job| Ok((job.lock_job(Access::Shared)?, job)));
        let (members, job) = locked.inspect_err(|error| {
            // After a lost race the caller tries again, and tidying would make others lose too.
            if error.kind() != io::ErrorKind::NotFound {
                tidy(&user, name);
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
            depart(&self.user, name, &members);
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

    /// Replaces the job's note `number` in one step.
    pub fn post_note(&self, number: u64, text: &str) -> io::Result<()> {
        self.with_directory(|job| {
            let (name, draft) = (note_name(number), note_name(crate::sys::nonce()));
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::openat(job, &draft, flags, Mode::RUSR)?);
            let written = file.write_all(text.as_bytes());
            let posted = written.and_then(|()| Ok(rustix::fs::renameat(job, &draft, job, name)?));
            posted.inspect_err(|_| drop(job.unlink(&draft)))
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

    pub fn decodes(&self) -> &AtomicU64 {
        self.counters.get(DECODES)
    }

    /// A counter that moves while the holder of claim `number` works. Claims may share one.
    pub fn progress(&self, number: u64) -> &AtomicU64 {
        self.counters.get(FIRST_PROGRESS + number as usize % (FIRST_MARK - FIRST_PROGRESS))
    }

    /// Makes the job remember a hash, until another takes its place.
    pub fn set_mark(&self, hash: u64) {
        self.mark(hash).store(hash, Relaxed);
    }

    pub fn has_mark(&self, hash: u64) -> bool {
        self.mark(hash).load(Relaxed) == hash
    }

    fn mark(&self, hash: u64) -> &AtomicU64 {
        self.counters.get(FIRST_MARK + hash as usize % (COUNTERS - FIRST_MARK))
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

/// Gives up membership. The last member out removes the job; what it cannot, the next launch will.
fn depart(user: &Directory, name: &str, members: &LockFile) {
    // Closing is not enough: the counters' mapping keeps the lock.
    let _ = members.unlock(LIVENESS_BYTE);
    tidy(user, name);
}

fn tidy(user: &Directory, name: &str) {
    let _ = user.remove_job_if_dead(name);
    user.remove_if_empty();
}
