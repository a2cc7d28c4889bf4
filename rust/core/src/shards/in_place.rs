//! What is known of a shard that is mapped where its file lies.
//!
//! Such a mapping shows whatever is written to the file later. So after copying from it, a reader
//! calls `stat` for the file's version, which the kernel changes before it changes any byte.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};
use std::sync::{Mutex, OnceLock};

use rustc_hash::FxHashSet;

use crate::error::{Flaw, Result};
use crate::source::SourceFile;
use crate::sys::{SECOND, locked, now};

/// A `stat` takes about a microsecond, so these take under 2% of a CPU.
const STATS_PER_SECOND: i64 = 16_000;
/// A process can save up its unused calls for this long.
const SAVING_TIME: i64 = SECOND / 2;
/// How often a file that is being read gets a `stat` when those calls are used up.
const LOCAL_INTERVAL: i64 = SECOND / 10;
/// On a network a `stat` may be a request, so a file gets one only this often.
const NETWORK_INTERVAL: i64 = 10 * SECOND;
/// Packing reads a long document once for each of its rows, so its check is remembered.
const LEAST_REMEMBERED_BYTES: usize = 64 << 10;

/// The moment up to which this process has used up its calls.
static USED_UNTIL: AtomicI64 = AtomicI64::new(0);

pub struct InPlace {
    /// The shard's number in its catalog.
    pub number: u32,
    pub file: SourceFile,
    /// The result of the hash check, once it is known. A shard without a hash has passed.
    pub verdict: OnceLock<Result<()>>,
    /// Whether no sample may be read before the verdict.
    pub is_checked_first: bool,
    /// The id of the last pass that queued the check.
    pub checked_by_pass: AtomicU64,
    /// How many passes that hand over only ids have queued the check. They will raise if it fails,
    /// so `dataset[id]` need not wait for it.
    pub covering_passes: AtomicU32,
    checked_samples: Mutex<FxHashSet<u32>>,
    is_on_network: bool,
    last_stat: AtomicI64,
    is_read_since_stat: AtomicBool,
    has_shrunk: AtomicBool,
    is_outdated: AtomicBool,
}

impl InPlace {
    pub fn new(number: u32, file: SourceFile, is_on_network: bool, is_checked_first: bool) -> Self {
        let (
            verdict,
            checked_by_pass,
            covering_passes,
            is_read_since_stat,
            has_shrunk,
            is_outdated,
        ) = Default::default();
        Self {
            number,
            file,
            verdict,
            is_checked_first,
            checked_by_pass,
            covering_passes,
            checked_samples: Mutex::default(),
            is_on_network,
            last_stat: now().into(),
            is_read_since_stat,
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

    /// Whether `dataset[id]` may read it without waiting for its check.
    pub fn may_be_looked_up(&self) -> bool {
        self.is_sound() || self.may_be_checked_later() && self.covering_passes.load(Relaxed) > 0
    }

    /// Runs a sample's `check`, unless it is large and has passed before.
    pub fn check_once(
        &self,
        index: u32,
        record_bytes: usize,
        check: impl FnOnce() -> std::result::Result<(), Flaw>,
    ) -> std::result::Result<(), Flaw> {
        if record_bytes < LEAST_REMEMBERED_BYTES {
            return check();
        } else if !locked(&self.checked_samples).contains(&index) {
            check()?;
            locked(&self.checked_samples).insert(index);
        }
        Ok(())
    }

    /// Whether the file was shorter at the last `stat`.
    pub fn has_shrunk(&self) -> bool {
        self.has_shrunk.load(Relaxed)
    }

    /// Whether its name had another version at a `stat`. Opening it again decides if that matters.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    pub fn has_changed(&self) -> bool {
        self.has_shrunk() || self.is_outdated()
    }

    /// Whether a `stat` has found the file unchanged since the last read.
    pub fn is_confirmed(&self) -> bool {
        !self.is_read_since_stat.load(Relaxed) && !self.has_changed()
    }

    /// Compares the file's present version with the one that was mapped.
    pub fn stat(&self) {
        self.is_read_since_stat.store(false, Relaxed);
        self.last_stat.store(now(), Relaxed);
        // The mapping of a file that was deleted keeps its bytes.
        let Some(found) = self.file.version_now() else { return };
        let known = &self.file.version;
        if found.tag != known.tag {
            let has_shrunk = found.inode() == known.inode() && found.bytes < known.bytes;
            self.has_shrunk.store(has_shrunk, Relaxed);
            self.is_outdated.fetch_or(!has_shrunk, Relaxed);
        }
    }

    /// Calls `stat` on files that were just read. With `may_skip`, within [`STATS_PER_SECOND`].
    pub fn stat_after_reading<'a>(shards: impl Iterator<Item = &'a Self>, may_skip: bool) {
        let (now, used_until) = (now(), USED_UNTIL.load(Relaxed));
        // The upper end is for a clock that was set back.
        let is_skipping = may_skip && (now..now + SECOND).contains(&used_until);
        let mut stats = 0;
        for shard in shards {
            let interval = match (shard.is_on_network, is_skipping) {
                (true, _) => NETWORK_INTERVAL,
                (false, true) => LOCAL_INTERVAL,
                (false, false) => 0,
            };
            if (now - shard.last_stat.load(Relaxed)).abs() >= interval {
                shard.stat();
                stats += 1;
            } else if !shard.is_read_since_stat.load(Relaxed) {
                shard.is_read_since_stat.store(true, Relaxed);
            }
        }
        if may_skip && !is_skipping {
            let cost = (stats * SECOND / STATS_PER_SECOND).min(SECOND);
            USED_UNTIL.store(used_until.clamp(now - SAVING_TIME, now) + cost, Relaxed);
        }
    }
}
