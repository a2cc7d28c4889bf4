//! What is known of a shard that is mapped where its file lies.
//!
//! Such a mapping shows whatever is written to the file later. So after copying from it, a reader
//! *looks* at the file's version, which the kernel changes before it changes any byte.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};

use crate::error::Result;
use crate::source::SourceFile;
use crate::sys::{SECOND, now};

/// A look takes about a microsecond, so these take under 2% of a CPU.
const LOOKS_PER_SECOND: i64 = 16_000;
/// A process can save up the looks of this long.
const SAVING_TIME: i64 = SECOND / 2;
/// How often a file that is being read is looked at when the looks have run out.
const LOCAL_INTERVAL: i64 = SECOND / 10;
/// On a network a look may be a request, so there are no others.
const NETWORK_INTERVAL: i64 = 10 * SECOND;

/// The moment up to which this process has used its looks.
static USED_UNTIL: AtomicI64 = AtomicI64::new(0);

pub struct InPlace {
    /// The shard's, in its catalog.
    pub number: u32,
    pub file: SourceFile,
    /// Of the hash check. A shard without a hash has passed it.
    pub verdict: OnceLock<Result<()>>,
    /// Whether no sample may be read before the verdict.
    pub is_checked_first: bool,
    /// The pass that last took on the check.
    pub noted_by: AtomicU64,
    /// How many passes that hand over only ids have taken on the check, and so cover lookups.
    pub covering_passes: AtomicU32,
    is_on_network: bool,
    looked: AtomicI64,
    is_read_since_look: AtomicBool,
    has_shrunk: AtomicBool,
    is_outdated: AtomicBool,
}

impl InPlace {
    pub fn new(number: u32, file: SourceFile, is_on_network: bool, is_checked_first: bool) -> Self {
        let (verdict, noted_by, covering_passes, is_read_since_look, has_shrunk, is_outdated) =
            Default::default();
        Self {
            number,
            file,
            verdict,
            is_checked_first,
            noted_by,
            covering_passes,
            is_on_network,
            looked: now().into(),
            is_read_since_look,
            has_shrunk,
            is_outdated,
        }
    }

    #[inline]
    pub fn is_sound(&self) -> bool {
        matches!(self.verdict.get(), Some(Ok(())))
    }

    /// Whether a pass may read it now, and check it later.
    pub fn may_be_checked_later(&self) -> bool {
        !self.is_checked_first && self.verdict.get().is_none()
    }

    pub fn may_be_looked_up(&self) -> bool {
        self.is_sound() || self.may_be_checked_later() && self.covering_passes.load(Relaxed) > 0
    }

    /// Whether the file was shorter at the last look.
    pub fn has_shrunk(&self) -> bool {
        self.has_shrunk.load(Relaxed)
    }

    /// Whether its name had another version at a look. Opening it again decides if that matters.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    pub fn has_changed(&self) -> bool {
        self.has_shrunk() || self.is_outdated()
    }

    /// Whether a look has found the file unchanged since the last read.
    pub fn is_confirmed(&self) -> bool {
        !self.is_read_since_look.load(Relaxed) && !self.has_changed()
    }

    pub fn stat(&self) {
        self.is_read_since_look.store(false, Relaxed);
        self.looked.store(now(), Relaxed);
        // The mapping of a file that was deleted keeps its bytes.
        let Some(found) = self.file.version_now() else { return };
        let known = &self.file.version;
        if found.tag != known.tag {
            let has_shrunk = found.inode() == known.inode() && found.bytes < known.bytes;
            self.has_shrunk.store(has_shrunk, Relaxed);
            self.is_outdated.fetch_or(!has_shrunk, Relaxed);
        }
    }

    /// Looks at files that were just read. With `may_skip`, only as far as the looks last.
    pub fn stat_after_reading<'a>(shards: impl Iterator<Item = &'a Self>, may_skip: bool) {
        let (now, used_until) = (now(), USED_UNTIL.load(Relaxed));
        // The upper end is for a clock that was set back.
        let is_skipping = may_skip && (now..now + SECOND).contains(&used_until);
        let mut looks = 0;
        for shard in shards {
            let interval = match (shard.is_on_network, is_skipping) {
                (true, _) => NETWORK_INTERVAL,
                (false, true) => LOCAL_INTERVAL,
                (false, false) => 0,
            };
            if (now - shard.looked.load(Relaxed)).abs() >= interval {
                shard.stat();
                looks += 1;
            } else if !shard.is_read_since_look.load(Relaxed) {
                shard.is_read_since_look.store(true, Relaxed);
            }
        }
        if may_skip && !is_skipping {
            let cost = (looks * SECOND / LOOKS_PER_SECOND).min(SECOND);
            USED_UNTIL.store(used_until.clamp(now - SAVING_TIME, now) + cost, Relaxed);
        }
    }
}
