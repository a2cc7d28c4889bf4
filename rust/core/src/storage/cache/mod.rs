//! Decoded copies of shards on disk, which outlast jobs. All of a user's jobs share them.
//!
//! Nothing but the files themselves is kept, so no crash can leave the cache inconsistent, and it
//! works from several nodes and without locks. A file ends in a checksum, which each job checks
//! before it first uses the file: that catches damage, and whatever a race or a power cut left.

pub mod cleaner;
mod disk;
mod entry;
mod partial;
mod root;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::fs::FallocateFlags;

use disk::{Disk, evict};
pub use entry::Name;
use entry::{CHECKSUM_BYTES, Entry};
use partial::PartialFile;
pub use root::Root;

use super::Outcome;
use super::region::{Directory, Region, roots};
use super::stall::{STALL_TIMEOUT, StallWatch};
use crate::error::{Error, Interrupt, Kind, Result, size};
use crate::io::Sink;
use crate::sys::fork::PerProcess;
use crate::sys::locked;
use crate::sys::mapping::Bytes;

/// Takes the place of a source in the names of the indexes that formats build. Those are small and
/// slow to build again, so they are kept longer than shards.
pub const INDEX_SOURCE: u64 = 0;
/// How soon to ask again for a file that another process is filling.
pub const POLL: Duration = Duration::from_millis(5);
/// On a network each look at a file is a request, and changes show late.
const NETWORK_POLL: Duration = Duration::from_millis(100);
const NETWORK_STALL_TIMEOUT: Duration = Duration::from_secs(10);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// Counting the files is slow, so after each count a process has an *allowance*: what it may add
/// without counting again. Where files are small enough to use allowances, eviction frees the
/// budget divided by this, as a margin for those of all processes.
const MARGIN_DIVISOR: u64 = 16;
/// How many processes the margin is divided among.
const SHARERS: RangeInclusive<u64> = 4..=64;

/// The directory and the name of the file that says which of a source's shards have passed their
/// hash check, if the node has a disk. It is evicted like an index.
pub fn file_for_marks(source: u64) -> Option<(Directory, String)> {
    let create = |parent: &PathBuf| {
        std::fs::create_dir_all(parent).ok()?;
        Directory::create_for_user(parent, root::PREFIX).ok()
    };
    let name = Name { source: INDEX_SOURCE, key: source.into() };
    Some((roots::disks().iter().find_map(create)?, name.finished()))
}

/// One dataset's use of the cache.
pub struct Cache {
    /// The identity of each stream's source, and where its files go.
    sources: Vec<(u64, Root)>,
    /// Those roots once each, grouped by their disk.
    disks: Vec<Vec<Root>>,
    /// The user's `cache_limit`, for the files of those sources together.
    limit_bytes: Option<u64>,
    allowance_bytes: PerProcess<Mutex<u64>>,
    sharers: AtomicU64,
    others_files: PerProcess<StallWatch<Name>>,
    has_logged_budget: AtomicBool,
}

impl Cache {
    pub fn new(sources: Vec<(u64, Root)>, limit_bytes: Option<u64>) -> Self {
        let mut disks = Vec::<Vec<Root>>::new();
        for (_, root) in &sources {
            match disks.iter_mut().find(|roots| roots[0].shares_budget_with(root)) {
                Some(roots) if roots.contains(root) => {}
                Some(roots) => roots.push(root.clone()),
                None => disks.push(vec![root.clone()]),
            }
        }
        let (allowance_bytes, others_files, has_logged_budget) = Default::default();
        let sharers = AtomicU64::new(*SHARERS.end());
        Self {
            sources,
            disks,
            limit_bytes,
            allowance_bytes,
            sharers,
            others_files,
            has_logged_budget,
        }
    }

    /// Extracts are so many that counting would take longer than downloading. So the margin is then
    /// divided among only twice the job's `readers` on the node.
    pub fn expect_extracts(&self, readers: u64) {
        self.sharers.store((2 * readers).clamp(*SHARERS.start(), *SHARERS.end()), Relaxed);
    }

    /// What the dataset's files may take now.
    pub fn budget_bytes(&self) -> Result<u64> {
        let mut least = self.limit_bytes.unwrap_or(u64::MAX);
        for Disk { budget_bytes, .. } in self.count()? {
            least = least.min(super::rounded_down(budget_bytes));
        }
        Ok(least)
    }

    /// Fails unless the budget is enough for `files` that hold `bytes` together.
    pub fn check_budget(&self, files: u64, bytes: u64) -> Result<()> {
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
        let (root, others_files) = (self.root_of(name), self.others_files.get());
        let poll = if root.is_on_network { NETWORK_POLL } else { POLL };
        if others_files.has_looked_within(&name, poll) {
            return Ok(Outcome::Later);
        }
        let directory = root.open()?;
        let open = || {
            let bytes = entry::open(&directory, name, job, interrupt)?;
            others_files.forget(&name);
            Some(Outcome::Got(bytes))
        };
        if let Some(opened) = open() {
            return Ok(opened);
        }
        Error::check(interrupt)?;
        let created = PartialFile::create(&directory, name).map_err(|cause| root.failure(cause))?;
        let Some(mut partial) = created else {
            self.remove_if_abandoned(root, &directory, name);
            return Ok(Outcome::Later);
        };
        // Another may have finished the file since we looked.
        if let Some(opened) = open() {
            return Ok(opened);
        }
        others_files.forget(&name);

        let filled = self.write(&partial, name, expected_bytes, interrupt, fill);
        let published = filled.and_then(|(len, checksum)| {
            let published = partial.publish(len, checksum, root.is_on_network, job);
            published.map_err(|cause| root.failure(cause))
        });
        match published {
            Err(error) if error.kind == Kind::NoRoom => Ok(Outcome::NoRoom),
            // On a network, writes fail once another node has removed the file.
            Err(error) if error.kind == Kind::Io && partial.was_taken_over() => Ok(Outcome::Later),
            published => published.map(Outcome::Got),
        }
    }

    /// Runs `fill`, and makes room for what it writes. Gives the length and the checksum of that.
    fn write(
        &self,
        partial: &PartialFile,
        name: Name,
        expected_bytes: u64,
        interrupt: Interrupt,
        fill: impl FnOnce(Interrupt, Sink) -> Result<()>,
    ) -> Result<(u64, u128)> {
        let (root, mut file, mut hasher) = (self.root_of(name), partial.file(), name.hasher());
        let (mut reserved, mut written) = (0, 0);
        let mut reserve = move |mut bytes: u64| {
            if bytes > reserved {
                // Each time may count the files, so a file that keeps growing grows in steps.
                if reserved > expected_bytes {
                    bytes = bytes.max(reserved + reserved / 4);
                }
                // One thread at a time, or each would evict for the others' files too.
                let mut allowance = locked(self.allowance_bytes.get());
                // First, so that every count from now on includes it.
                file.set_len(bytes + CHECKSUM_BYTES).map_err(|cause| root.failure(cause))?;
                self.make_room(root, bytes + CHECKSUM_BYTES, &mut allowance)?;
                // Writes then allocate nothing, and others see that room has been made for it.
                let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes);
                reserved = bytes;
            }
            Ok(())
        };
        let shown = Cell::new(Instant::now());
        let showing_progress = || {
            if shown.get().elapsed() > PROGRESS_INTERVAL {
                shown.set(Instant::now());
                partial.show_progress();
            }
            interrupt()
        };
        reserve(expected_bytes)?;
        fill(&showing_progress, &mut |piece| {
            written += piece.len() as u64;
            reserve(written)?;
            hasher.update(piece);
            file.write_all(piece).map_err(|cause| root.failure(cause))
        })?;
        Ok((written, hasher.digest128()))
    }

    /// Removes another process's partial file once that process is dead or has stalled.
    fn remove_if_abandoned(&self, root: &Root, directory: &Directory, name: Name) {
        let Some(partial) = Entry::find(directory, &name.partial()) else { return };
        let timeout = if root.is_on_network { NETWORK_STALL_TIMEOUT } else { STALL_TIMEOUT };
        let has_stalled =
            self.others_files.get().has_stalled(name, partial.modified as u64, timeout);
        if !partial.remove_if_unused(directory, root.is_on_network)
            && has_stalled
            && directory.unlink(&partial.name).is_ok()
        {
            log::warn!(
                "a process has made no progress on {} for {timeout:?}, so another takes it over",
                directory.path.join(&partial.name).display()
            );
        }
    }

    /// Evicts files until a partial file of `bytes` fits, or fails. The file has that length already.
    fn make_room(&self, root: &Root, bytes: u64, allowance: &mut u64) -> Result<()> {
        if let Some(left) = allowance.checked_sub(bytes) {
            *allowance = left;
            return Ok(());
        }
        let mut disks = self.count()?;
        let at = self.disks.iter().position(|roots| roots.contains(root)).unwrap_or_default();
        disks[at].check_fits(bytes)?;
        let next_allowance =
            self.own_budget_on(&disks[at]) / MARGIN_DIVISOR / self.sharers.load(Relaxed);
        let if_small = |margin: u64| if bytes < next_allowance { margin } else { 0 };
        let target = |budget: u64| budget - if_small(budget / MARGIN_DIVISOR);
        let is_own = |entry: &Entry| self.sources.iter().any(|&(own, _)| own == entry.source);
        let fits = self.limit_bytes.is_none_or(|own| evict(&mut disks, is_own, target(own))) && {
            // Another dataset may have a larger limit. Its files go only as fast as ours come.
            let kept = disks[at].allocated_bytes().saturating_sub(if_small(2 * next_allowance));
            let most = target(disks[at].budget_bytes).max(kept).min(target(disks[at].most_bytes));
            evict(&mut disks[at..=at], |_| true, most)
        };
        if !fits {
            return Err(Error::new(Kind::NoRoom, "the cache is full of files that are in use"));
        }
        *allowance = next_allowance.saturating_sub(bytes);
        Ok(())
    }

    fn own_budget_on(&self, disk: &Disk) -> u64 {
        disk.budget_bytes.min(self.limit_bytes.unwrap_or(u64::MAX))
    }

    fn count(&self) -> Result<Vec<Disk<'_>>> {
        let disks = self.disks.iter().map(|roots| Disk::count(roots, self.limit_bytes));
        let disks = disks.collect::<Result<Vec<_>>>()?;
        if !self.has_logged_budget.swap(true, Relaxed) {
            for disk in &disks {
                let budget = size(self.own_budget_on(disk));
                for path in disk.paths() {
                    log::info!("the cache is in {}, with a budget of {budget}", path.display());
                }
            }
        }
        Ok(disks)
    }

    fn root_of(&self, name: Name) -> &Root {
        let found = self.sources.iter().find(|&&(source, _)| source == name.source);
        &found.expect("a name is of one of the dataset's sources").1
    }
}
