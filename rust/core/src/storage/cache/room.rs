//! Counts the files on one disk, and evicts to stay within a limit.

use std::io;

use super::INDEX_PLACE;
use super::entry::Entry;
use super::root::Root;
use crate::error::{Result, size};
use crate::storage::pool::Budget;
use crate::storage::region::Directory;
use crate::sys::{SECOND, now};

/// An index is evicted only once it has not been used for this long.
const INDEX_LIFETIME: i64 = 30 * 24 * 3600 * SECOND;

/// The cache directories of a dataset that share a disk.
pub struct Disk<'a> {
    counts: Vec<Count<'a>>,
    /// What their files may take.
    pub limit: u64,
    /// Beyond this the disk itself would be short.
    pub hard_limit: u64,
}

struct Count<'a> {
    root: &'a Root,
    directory: Directory,
    entries: Vec<Entry>,
}

impl<'a> Disk<'a> {
    /// Removes dead drafts on the way. `roots` is not empty.
    pub fn count(roots: &'a [Root], asked_bytes: Option<u64>) -> Result<Self> {
        let count = |root: &'a Root| {
            let directory = root.open()?;
            let mut entries = Entry::list(&directory).map_err(|cause| root.failure(cause))?;
            entries.retain(|e| !(e.is_draft && e.remove_if_unused(&directory, root.is_shared)));
            Ok(Count { root, directory, entries })
        };
        let counts = roots.iter().map(count).collect::<Result<Vec<_>>>()?;
        let taken = counts.iter().flat_map(|c| &c.entries).map(|entry| entry.taken_bytes).sum();
        let Count { root, directory, .. } = &counts[0];
        let limit = |budget: Budget| budget.limit(directory, taken).map_err(|e| root.failure(e));
        let asked = limit(Budget::Bytes(asked_bytes.unwrap_or(0)))?;
        let hard_limit = limit(Budget::Bytes(u64::MAX))?;
        Ok(Self { limit: limit(root.budget())?.max(asked), hard_limit, counts })
    }

    /// Without the drafts that are still to be given room.
    pub fn admitted_bytes(&self) -> u64 {
        let entries = self.counts.iter().flat_map(|count| &count.entries);
        entries.map(|entry| entry.bytes.min(entry.taken_bytes)).sum()
    }

    pub fn check_fits(&self, bytes: u64) -> Result<()> {
        if bytes <= self.limit {
            return Ok(());
        }
        let (limit, bytes) = (size(self.limit), size(bytes));
        let problem = format!("its disk is too full: the cache may take {limit} and needs {bytes}");
        Err(self.counts[0].root.failure(io::Error::other(problem)))
    }
}

/// Removes the least recently used of the chosen files until the rest fit, if they can.
pub fn evict(disks: &mut [Disk], is_chosen: impl Fn(&Entry) -> bool, most_bytes: u64) -> bool {
    let mut chosen = Vec::new();
    for Count { root, directory, entries } in disks.iter_mut().flat_map(|disk| &mut disk.counts) {
        let entries = entries.iter_mut().filter(|entry| is_chosen(entry));
        chosen.extend(entries.map(|entry| (entry, &*directory, root.is_shared)));
    }
    chosen.sort_by_key(|(entry, ..)| entry.used);
    let mut total: u64 = chosen.iter().map(|(entry, ..)| entry.bytes).sum();
    for (entry, directory, is_shared) in chosen {
        let is_kept =
            entry.is_draft || entry.place == INDEX_PLACE && now() - entry.used < INDEX_LIFETIME;
        if total > most_bytes && !is_kept && entry.remove_if_unused(directory, is_shared) {
            total -= std::mem::take(&mut entry.bytes);
        }
    }
    total <= most_bytes
}
