//! What a reader asks for when it needs a shard.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Instant;

use super::activity::{Activities, Activity, ActivityGuard};
use super::subset::Subset;
use crate::catalog::Catalog;
use crate::catalog::stream_files::ShardFile;
use crate::error::{Interrupt, Result};

/// How far to go for a shard that cannot just be mapped where it lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Take it if the pool has it decoded already.
    OnlyIfPooled,
    /// Download and decode it, if the pool or the cache has room.
    IfThereIsRoom,
    /// If neither has, decode it into this process's own memory.
    Anywhere,
}

/// A shard to load. One request lasts through all the attempts to load it.
pub struct Request {
    pub number: u32,
    /// The samples to keep in the cache or the pool, if that has no room for all.
    pub subset: Option<Arc<Subset>>,
    /// Whether only a sample or two of it will be read.
    pub is_for_indexing: bool,
    /// Another thread's failure to load the shard after this moment is this request's too.
    pub since: Instant,
    /// Looked up once, so that waiting puts no load on a server.
    file: OnceCell<ShardFile>,
    waiting: OnceCell<ActivityGuard>,
}

impl Request {
    pub fn new(number: u32, subset: Option<Arc<Subset>>) -> Self {
        let (file, waiting) = Default::default();
        Self { number, subset, is_for_indexing: false, since: Instant::now(), file, waiting }
    }

    pub fn for_indexing(number: u32) -> Self {
        Self { is_for_indexing: true, ..Self::new(number, None) }
    }

    /// Saves the lookup, for a caller that has made it already.
    pub fn set_file(&self, file: &ShardFile) {
        self.file.get_or_init(|| file.clone());
    }

    pub(super) fn file(&self, catalog: &Catalog, interrupt: Interrupt) -> Result<&ShardFile> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let file = catalog.find(self.number, interrupt)?;
        Ok(self.file.get_or_init(|| file))
    }

    /// The file, if it has been looked up.
    pub(super) fn known_file(&self) -> Option<&ShardFile> {
        self.file.get()
    }

    /// Records that another process is loading the shard, until the request is dropped.
    pub(super) fn note_waiting(&self, activities: &Activities) {
        self.waiting
            .get_or_init(|| activities.begin(self.number, Activity::WaitingForOtherProcess));
    }
}
