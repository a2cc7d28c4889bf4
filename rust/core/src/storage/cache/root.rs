//! Where a cache directory is, and how much it may take.

use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::storage::budget::Budget;
use crate::storage::region::{Directory, roots};

pub const PREFIX: &str = "shmstream-cache-";

#[derive(Clone, PartialEq, Eq)]
pub struct Root {
    /// The cache directory is in this one.
    parent: PathBuf,
    /// Whether the user has named it, with `local=`.
    is_chosen: bool,
    device: u64,
    /// Then other nodes may use it too.
    pub is_on_network: bool,
}

impl Root {
    /// In `local`, or else on the node's own disk, or else in its memory.
    pub fn new(local: Option<&Path>) -> Result<Self> {
        let usual = roots::disks().into_iter().chain([roots::memory()]);
        let parents: Vec<_> = local.map_or_else(|| usual.collect(), |local| vec![local.into()]);
        let mut usable = parents.into_iter().map(|parent| {
            let root = Self { parent, is_chosen: local.is_some(), device: 0, is_on_network: false };
            let stat =
                rustix::fs::fstat(root.open()?).map_err(|cause| root.failure(cause.into()))?;
            Ok(Self { device: stat.st_dev, is_on_network: roots::is_network(&root.parent), ..root })
        });
        let first = usable.next().expect("there is a root in memory");
        first.or_else(|error| usable.find(Result::is_ok).unwrap_or(Err(error)))
    }

    /// Opens or creates the directory. Each use does, so that the directory may be deleted at any time.
    pub(super) fn open(&self) -> Result<Directory> {
        let create = || match self.is_chosen {
            // The user vouches for it, and network file systems often report other owners.
            true => Directory::create_trusted(&self.parent, PREFIX),
            false => Directory::create_for_user(&self.parent, PREFIX),
        };
        let created =
            create().or_else(|_| std::fs::create_dir_all(&self.parent).and_then(|()| create()));
        created.map_err(|cause| self.failure(cause))
    }

    pub fn is_on_own_disk(&self) -> bool {
        !self.is_on_network && !roots::is_memory(&self.parent)
    }

    /// For the files of all datasets together.
    pub(super) fn budget(&self) -> Budget {
        match self.is_chosen {
            true => Budget::Bytes(u64::MAX),
            false if roots::is_memory(&self.parent) => Budget::ShareOfMemory,
            false => Budget::ShareOfDisk,
        }
    }

    pub(super) fn shares_budget_with(&self, other: &Self) -> bool {
        (self.device, self.is_chosen) == (other.device, other.is_chosen)
    }

    pub(super) fn failure(&self, cause: io::Error) -> Error {
        Error::io("keep a cache in", &self.parent, cause).advising(
            "Make room there, or choose another directory with local= or SHMSTREAM_CACHE_DIR",
        )
    }
}
