//! A cache file that is being filled. Whoever creates its name is the one to fill it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::OFlags;

use super::entry::{CHECKSUM_BYTES, Name, set_modified_now, set_used_now, version_of};
use crate::storage::pin::{self, WithoutLocks};
use crate::storage::region::{Directory, Region};
use crate::sys::lock::LockFile;
use crate::sys::mapping::Bytes;

/// It is removed when dropped, unless it has been published.
pub struct PartialFile<'a> {
    directory: &'a Directory,
    name: Name,
    /// `None` once published.
    file: Option<LockFile>,
}

impl<'a> PartialFile<'a> {
    /// `None` if someone else is filling it.
    pub fn create(directory: &'a Directory, name: Name) -> io::Result<Option<Self>> {
        let flags = OFlags::CREATE | OFlags::EXCL;
        match pin::open(directory, &name.partial(), flags, WithoutLocks::Proceed) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
            file => Ok(file?.map(|file| Self { directory, name, file: Some(file) })),
        }
    }

    pub fn file(&self) -> &File {
        self.file.as_ref().expect("the file has not been published").file()
    }

    /// Tells those who wait that the work has not stalled, even if nothing is written for a while.
    pub fn show_progress(&self) {
        set_modified_now(self.file());
    }

    /// Ends the file with its checksum, gives it its finished name, and maps it.
    pub fn publish(
        &mut self,
        len: u64,
        checksum: u128,
        is_on_network: bool,
        job: Option<&Region>,
    ) -> io::Result<Bytes> {
        let Self { directory, name, .. } = *self;
        self.file().write_all_at(&checksum.to_le_bytes(), len)?;
        self.file().set_len(len + CHECKSUM_BYTES)?;
        if is_on_network {
            self.file().sync_data()?;
        }
        set_used_now(self.file());
        let version = version_of(self.file(), name)?;
        job.inspect(|job| job.note_checked(version));
        // After a take-over it has no name any more, and serves only this process.
        if self.is_named() {
            let _ = rustix::fs::renameat(directory, name.partial(), directory, name.finished());
        }
        let file = self.file.take().expect("the file has not been published");
        Bytes::map_locked(file, len as usize)
    }

    /// Whether another process has removed it, to fill the file itself.
    pub fn was_taken_over(&self) -> bool {
        self.file.is_some() && !self.is_named()
    }

    fn is_named(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.is_named(self.directory, &self.name.partial()))
    }
}

impl Drop for PartialFile<'_> {
    fn drop(&mut self) {
        if self.is_named() {
            let _ = self.directory.unlink(&self.name.partial());
        }
    }
}
