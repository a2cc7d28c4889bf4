//! Lists and trims this user's caches. That is safe while jobs use them.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::entry::Entry;
use super::root::PREFIX;
use crate::storage::region::{Directory, roots};
use crate::sys::now;

/// Which unused files to remove. Abandoned partial files always are.
#[derive(Clone, Copy, Default)]
pub struct Trim {
    pub older_than: Option<Duration>,
    /// The size to bring each cache down to.
    pub max_bytes: Option<u64>,
    pub is_dry_run: bool,
}

#[derive(Debug, Default)]
pub struct CacheReport {
    /// With `bytes`, what is left after trimming.
    pub files: u64,
    pub bytes: u64,
    pub removed_files: u64,
    pub removed_bytes: u64,
}

/// Reports on the cache in `local`, or without that on those in the usual places.
pub fn scan_caches(
    local: Option<&Path>,
    trim: Option<Trim>,
) -> Vec<(PathBuf, io::Result<CacheReport>)> {
    let parents = local.map_or_else(roots::all, |local| vec![local.into()]);
    let directories = parents.iter().flat_map(|parent| {
        Directory::of_user(parent, PREFIX, local.is_some()).map(move |found| (parent, found))
    });
    let report = |(parent, directory): (&PathBuf, Directory)| {
        (directory.path.clone(), scan(&directory, roots::is_network(parent), trim))
    };
    directories.map(report).collect()
}

fn scan(directory: &Directory, is_on_network: bool, trim: Option<Trim>) -> io::Result<CacheReport> {
    let mut entries = Entry::list(directory)?;
    entries.sort_by_key(|entry| (!entry.is_partial, entry.used));
    let (files, bytes) = (entries.len() as u64, entries.iter().map(|entry| entry.bytes).sum());
    let mut report = CacheReport { files, bytes, ..Default::default() };
    let Some(Trim { older_than, max_bytes, is_dry_run }) = trim else { return Ok(report) };
    for entry in entries {
        let age = Duration::from_nanos(now().saturating_sub(entry.used).max(0) as u64);
        let is_unwanted = entry.is_partial
            || older_than.is_some_and(|limit| age >= limit)
            || max_bytes.is_some_and(|limit| report.bytes > limit);
        let Some(_lock) =
            is_unwanted.then(|| entry.lock_if_unused(directory, is_on_network)).flatten()
        else {
            continue;
        };
        if !is_dry_run {
            match directory.unlink(&entry.name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed?,
            }
        }
        (report.files, report.bytes) = (report.files - 1, report.bytes - entry.bytes);
        report.removed_files += 1;
        report.removed_bytes += entry.bytes;
    }
    Ok(report)
}
