//! Decoded copies of shards on disk, which outlast jobs. All of a user's jobs share them.
//!
//! Nothing but the files themselves is kept, so no crash can leave the cache inconsistent, and it
//! works from several nodes and without locks. A file ends in a checksum, which each job checks
//! before it first uses the file: that catches damage, and whatever a race or a power cut left.

mod entry;
mod room;
mod root;
pub mod survey;

use std::cell::Cell;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::fs::FallocateFlags;

pub use entry::Name;
use entry::{CHECKSUM_BYTES, Draft, Entry};
use room::{Disk, evict};
pub use root::Root;

use crate::error::{Error, Interrupt, Kind, Result, size};
use crate::io::Sink;
use crate::storage::pool::{Outcome, STALL};
use crate::storage::region::{Directory, Region, roots};
use crate::sys::fork::PerProcess;
use crate::sys::locked;
use crate::sys::mapping::Bytes;

/// The place of the indexes that formats build. They are small, and dear to build again.
pub const INDEX_PLACE: u64 = 0;
/// How soon to ask again for a file that another process is filling.
pub const POLL: Duration = Duration::from_millis(5);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// How often to look at another's draft, and for how long, on a local disk and on a network.
const PATIENCE: [(Duration, Duration); 2] =
    [(POLL, STALL), (Duration::from_millis(100), Duration::from_secs(10))];
/// A count of the files lets a process add this share of the limit without another count. Files
/// that are so small leave a larger share free, which covers that for 64 processes.
const CREDIT_SHARE: u64 = 1024;
const SLACK_SHARE: u64 = 16;

/// The directory and the name for a source's marks of checked shards, if the node has a disk. They
/// are evicted like an index.
pub fn place_for_marks(source: u64) -> Option<(Directory, String)> {
    let create = |parent: &PathBuf| {
        std::fs::create_dir_all(parent).ok()?;
        Directory::create_for_user(parent, root::PREFIX).ok()
    };
    let name = Name { place: INDEX_PLACE, key: source.into() };
    Some((roots::disks().iter().find_map(create)?, name.finished()))
}

/// One dataset's use of the cache.
pub struct Cache {
    /// Each stream's place and directory.
    places: Vec<(u64, Root)>,
    /// Those directories once each, by their disk.
    disks: Vec<Vec<Root>>,
    /// For the files of those places together.
    limit_bytes: Option<u64>,
    credit_bytes: PerProcess<Mutex<u64>>,
    watched: PerProcess<Mutex<FxHashMap<Name, Watch>>>,
}

/// What we last saw of another process's draft.
struct Watch {
    modified: i64,
    since: Instant,
    looked: Instant,
}

impl Cache {
    pub fn new(places: Vec<(u64, Root)>, limit_bytes: Option<u64>) -> Self {
        let mut disks = Vec::<Vec<Root>>::new();
        for (_, root) in &places {
            match disks.iter_mut().find(|roots| roots[0].is_beside(root)) {
                Some(roots) if roots.contains(root) => {}
                Some(roots) => roots.push(root.clone()),
                None => disks.push(vec![root.clone()]),
            }
        }
        let (credit_bytes, watched) = Default::default();
        Self { places, disks, limit_bytes, credit_bytes, watched }
    }

    /// What the dataset's files may take now. Processes that ask at about the same time agree.
    pub fn room_bytes(&self) -> Result<u64> {
        let mut room = self.limit_bytes.unwrap_or(u64::MAX);
        for Disk { limit, .. } in self.count()? {
            let unsteady_bits = limit.checked_ilog2().unwrap_or(0).saturating_sub(3);
            room = room.min(limit >> unsteady_bits << unsteady_bits);
        }
        Ok(room)
    }

    /// Fails unless there is room for `files` that hold `bytes` together.
    pub fn check_room(&self, files: u64, bytes: u64) -> Result<()> {
        let least = bytes.saturating_add(files * CHECKSUM_BYTES);
        if let Some(limit) = self.limit_bytes.filter(|&limit| limit < least) {
            return Err(Error::config(format_args!(
                "cache_limit={limit} is too small for this dataset's shards: the minimum is \
                 {least} bytes ({})",
                size(least)
            )));
        }
        self.count()?.iter().try_for_each(|disk| disk.check_fits(least))
    }

    pub fn contains(&self, name: Name) -> bool {
        self.root_of(name).open().is_ok_and(|directory| directory.stat(&name.finished()).is_ok())
    }

    /// For a file whose content turned out to be unusable.
    pub fn discard(&self, name: Name) {
        let _ = self.root_of(name).open().map(|directory| directory.unlink(&name.finished()));
    }

    /// Maps and pins the file, after running `fill` if no one else has or is. `job` remembers which
    /// files have been checked. It never waits for room.
    pub fn open_or_fill(
        &self,
        name: Name,
        expected_bytes: u64,
        job: Option<&Region>,
        interrupt: Interrupt,
        fill: impl FnOnce(Interrupt, Sink) -> Result<()>,
    ) -> Result<Outcome<Bytes>> {
        let root = self.root_of(name);
        let (pause, _) = PATIENCE[usize::from(root.is_shared)];
        if locked(self.watched.get()).get(&name).is_some_and(|w| w.looked.elapsed() < pause) {
            return Ok(Outcome::Later);
        }
        let directory = root.open()?;
        let open = || {
            let bytes = entry::open(&directory, name, job, interrupt)?;
            locked(self.watched.get()).remove(&name);
            Some(Outcome::Got(bytes))
        };
        if let Some(opened) = open() {
            return Ok(opened);
        }
        Error::check(interrupt)?;
        let Some(mut draft) = Draft::claim(&directory, name).map_err(|e| root.failure(e))? else {
            self.watch(root, &directory, name);
            return Ok(Outcome::Later);
        };
        // Its last holder may have finished since we looked.
        if let Some(opened) = open() {
            return Ok(opened);
        }
        locked(self.watched.get()).remove(&name);

        let (file, mut hasher) = (draft.file(), name.hasher());
        let (mut reserved, mut written) = (0, 0);
        let mut reserve = |mut bytes: u64| {
            if bytes > reserved {
                // Each time may count the files, so a file that keeps growing takes steps.
                if reserved > expected_bytes {
                    bytes = bytes.max(reserved + reserved / 4);
                }
                // One at a time, or each would make room for the others too.
                let mut credit = locked(self.credit_bytes.get());
                // First, so that every count from now on includes it.
                file.set_len(bytes + CHECKSUM_BYTES).map_err(|cause| root.failure(cause))?;
                self.admit(root, bytes + CHECKSUM_BYTES, &mut credit)?;
                // Writes then allocate nothing, and others see that it has its room.
                let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes);
                reserved = bytes;
            }
            Ok(())
        };
        let beaten = Cell::new(Instant::now());
        let beating = || {
            if beaten.get().elapsed() > HEARTBEAT {
                beaten.set(Instant::now());
                draft.show_life();
            }
            interrupt()
        };
        let filled = reserve(expected_bytes).and_then(|()| {
            fill(&beating, &mut |piece| {
                written += piece.len() as u64;
                reserve(written)?;
                hasher.update(piece);
                (&*file).write_all(piece).map_err(|cause| root.failure(cause))
            })
        });
        let published = filled.and_then(|()| {
            let published = draft.publish(written, hasher.digest128(), root.is_shared, job);
            published.map_err(|cause| root.failure(cause))
        });
        match published {
            Err(error) if error.kind == Kind::NoRoom => Ok(Outcome::NoRoom),
            // Another took it for stalled and removed it, which on a network fails our writes.
            Err(error) if error.kind == Kind::Io && draft.was_taken() => Ok(Outcome::Later),
            published => published.map(Outcome::Got),
        }
    }

    /// Removes another's draft once its owner is dead or has stalled.
    fn watch(&self, root: &Root, directory: &Directory, name: Name) {
        let Some(draft) = Entry::find(directory, &name.draft()) else { return };
        let now = Instant::now();
        let mut watched = locked(self.watched.get());
        let fresh = || Watch { modified: draft.modified, since: now, looked: now };
        let watch = watched.entry(name).or_insert_with(fresh);
        if watch.modified != draft.modified {
            *watch = fresh();
        }
        watch.looked = now;
        let has_stalled = now - watch.since > PATIENCE[usize::from(root.is_shared)].1;
        drop(watched);
        if !draft.remove_if_unused(directory, root.is_shared) && has_stalled {
            let _ = directory.unlink(&draft.name);
        }
    }

    /// Makes room for a draft that already has its size, or fails.
    fn admit(&self, root: &Root, bytes: u64, credit: &mut u64) -> Result<()> {
        if let Some(left) = credit.checked_sub(bytes) {
            *credit = left;
            return Ok(());
        }
        let mut disks = self.count()?;
        let at = self.disks.iter().position(|roots| roots.contains(root)).unwrap_or_default();
        disks[at].check_fits(bytes)?;
        let grant = disks[at].limit.min(self.limit_bytes.unwrap_or(u64::MAX)) / CREDIT_SHARE;
        let slack = |room: u64| if bytes < grant { room } else { 0 };
        let target = |limit: u64| limit - slack(limit / SLACK_SHARE);
        let is_own = |entry: &Entry| self.places.iter().any(|&(place, _)| place == entry.place);
        let fits = self.limit_bytes.is_none_or(|own| evict(&mut disks, is_own, target(own))) && {
            // Another dataset may have a larger limit. Its files go only as ours come.
            let kept = disks[at].admitted_bytes().saturating_sub(slack(2 * grant));
            let most = target(disks[at].limit).max(kept).min(target(disks[at].hard_limit));
            evict(&mut disks[at..=at], |_| true, most)
        };
        if !fits {
            return Err(Error::new(Kind::NoRoom, "the cache is full of files that are in use"));
        }
        *credit = grant.saturating_sub(bytes);
        Ok(())
    }

    fn count(&self) -> Result<Vec<Disk<'_>>> {
        self.disks.iter().map(|roots| Disk::count(roots, self.limit_bytes)).collect()
    }

    fn root_of(&self, name: Name) -> &Root {
        let found = self.places.iter().find(|&&(place, _)| place == name.place);
        &found.expect("a name is of one of the dataset's places").1
    }
}
