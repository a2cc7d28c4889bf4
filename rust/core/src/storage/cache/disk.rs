//! Counts the files on one disk, and evicts to stay within a budget.

use std::io;
use std::path::Path;

use super::INDEX_SOURCE;
use super::entry::Entry;
use super::root::Root;
use crate::error::{Result, size};
use crate::storage::budget::Budget;
use crate::storage::region::Directory;
use crate::sys::{SECOND, now};

/// An index is evicted only once it has not been used for this long.
const INDEX_LIFETIME: i64 = 30 * 24 * 3600 * SECOND;

/// The cache directories of a dataset that share a disk, and their files at one moment.
pub struct Disk<'a> {
    directories: Vec<Listed<'a>>,
    /// What the files of all datasets in them may take.
    pub budget_bytes: u64,
    /// Beyond this the disk itself would be nearly full.
    pub most_bytes: u64,
}

struct Listed<'a> {
    root: &'a Root,
    directory: Directory,
    entries: Vec<Entry>,
}

impl<'a> Disk<'a> {
    /// Also removes abandoned partial files. `roots` is not empty. A `limit_bytes` above the usual
    /// budget raises it.
    pub fn count(roots: &'a [Root], limit_bytes: Option<u64>) -> Result<Self> {
        let list = |root: &'a Root| {
            let directory = root.open()?;
            let mut entries = Entry::list(&directory).map_err(|cause| root.failure(cause))?;
            entries
                .retain(|e| !(e.is_partial && e.remove_if_unused(&directory, root.is_on_network)));
            Ok(Listed { root, directory, entries })
        };
        let directories = roots.iter().map(list).collect::<Result<Vec<_>>>()?;
        let used = directories
            .iter()
            .flat_map(|each| &each.entries)
            .map(|entry| entry.allocated_bytes)
            .sum();
        let Listed { root, directory, .. } = &directories[0];
        let measure = |budget: Budget| budget.measure(directory, used).map_err(|e| root.failure(e));
        let asked = measure(Budget::Bytes(limit_bytes.unwrap_or(0)))?;
        let most_bytes = measure(Budget::Bytes(u64::MAX))?;
        Ok(Self { budget_bytes: measure(root.budget())?.max(asked), most_bytes, directories })
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.directories.iter().map(|listed| &*listed.directory.path)
    }

    /// Leaves out the partial files for which no room has been made yet.
    pub fn allocated_bytes(&self) -> u64 {
        let entries = self.directories.iter().flat_map(|listed| &listed.entries);
        entries.map(|entry| entry.bytes.min(entry.allocated_bytes)).sum()
    }

    pub fn check_fits(&self, bytes: u64) -> Result<()> {
        if bytes <= self.budget_bytes {
            return Ok(());
        }
        let (most, bytes) = (size(self.budget_bytes), size(bytes));
        let problem = format!("its disk is too full: the cache may take {most} and needs {bytes}");
        Err(self.directories[0].root.failure(io::Error::other(problem)))
    }
}

/// Removes the least recently used of the chosen files until the rest take `most_bytes`, and
/// returns whether they do.
pub fn evict(disks: &mut [Disk], is_chosen: impl Fn(&Entry) -> bool, most_bytes: u64) -> bool {
    let mut chosen = Vec::new();
    for Listed { root, directory, entries } in
        disks.iter_mut().flat_map(|disk| &mut disk.directories)
    {
        let entries = entries.iter_mut().filter(|entry| is_chosen(entry));
        chosen.extend(entries.map(|entry| (entry, &*directory, root.is_on_network)));
    }
    chosen.sort_by_key(|(entry, ..)| entry.used);
    let mut total: u64 = chosen.iter().map(|(entry, ..)| entry.bytes).sum();
    for (entry, directory, is_on_network) in chosen {
        let is_kept =
            entry.is_partial || entry.source == INDEX_SOURCE && now() - entry.used < INDEX_LIFETIME;
        if total > most_bytes && !is_kept && entry.remove_if_unused(directory, is_on_network) {
            total -= std::mem::take(&mut entry.bytes);
        }
    }
    total <= most_bytes
}
