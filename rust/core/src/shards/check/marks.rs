//! Which versions of which shards have passed their check, for the node's other processes.
//!
//! A stream has a file in the job's directory, and a large one also in the cache for later jobs.
//! It holds a *mark* for each shard, by number: a hash of the version that passed. Whatever else is
//! found there, or a file that is missing, only means that the shard is hashed again.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{Mode, OFlags};
use xxhash_rust::xxh3::xxh3_64;

use crate::catalog::{Catalog, Stream};
use crate::shards::in_place::InPlace;
use crate::storage::cache;
use crate::storage::region::{Directory, Region, roots};

/// A smaller stream is hashed in so little time that it is not worth a file that outlasts the job.
const LEAST_KEPT_BYTES: u64 = 128 << 20;

pub struct Mark<'a> {
    stream: &'a Stream,
    job: Option<&'a Region>,
    offset: u64,
    pub value: u64,
}

impl<'a> Mark<'a> {
    pub fn of(shard: &InPlace, hash: &str, catalog: &'a Catalog, job: Option<&'a Region>) -> Self {
        let stream = catalog.stream_of(shard.number);
        let offset = stream.index_of(shard.number) as u64 * size_of::<u64>() as u64;
        let value = xxh3_64(&[&shard.file.identity().to_le_bytes(), hash.as_bytes()].concat());
        Self { stream, job, offset, value }
    }

    pub fn is_set(&self) -> bool {
        self.files(OFlags::RDONLY).any(|file| {
            let mut found = [0; size_of::<u64>()];
            file.read_exact_at(&mut found, self.offset).is_ok() && found == self.value.to_le_bytes()
        })
    }

    pub fn set(&self) {
        for file in self.files(OFlags::WRONLY | OFlags::CREATE) {
            let _ = file.write_all_at(&self.value.to_le_bytes(), self.offset);
        }
    }

    fn files(&self, access: OFlags) -> impl Iterator<Item = File> {
        let Stream { files, listing, .. } = self.stream;
        let key = files.source.identity();
        let open = move |directory: &Directory, name: &str| {
            let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            Ok(File::from(rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?))
        };
        let name = format!("checked{key:016x}");
        let of_job = self.job.and_then(|job| job.with_directory(|job| open(job, &name)).ok());
        let kept = std::iter::once_with(move || {
            // Data in memory is often built anew for each job, under another path.
            if listing.raw_bytes < LEAST_KEPT_BYTES || roots::is_memory(files.source.root()) {
                return None;
            }
            let (directory, name) = cache::file_for_marks(key)?;
            open(&directory, &name).ok()
        });
        of_job.into_iter().chain(kept.flatten())
    }
}
