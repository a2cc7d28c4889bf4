//! Notices when another process's work on a file stands still.
//!
//! The kernel releases the locks of a process that dies, but not those of one that is stopped. So a
//! process that waits also watches a number that changes as the work goes on.

use std::hash::Hash;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::sys::locked;

/// Work that makes no progress for this long is taken over.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(3);

/// The files that this process is waiting for.
pub(super) struct StallWatch<K>(Mutex<FxHashMap<K, Seen>>);

struct Seen {
    progress: u64,
    /// When `progress` last changed, or the last stall was noticed.
    since: Instant,
    looked: Instant,
    stalls: u64,
}

impl<K> Default for StallWatch<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash> StallWatch<K> {
    /// Whether `progress` has been the same for `timeout`. The wait then starts again, for whoever
    /// takes the work over.
    pub fn has_stalled(&self, key: K, progress: u64, timeout: Duration) -> bool {
        let (mut all, now) = (locked(&self.0), Instant::now());
        let seen = all.entry(key).or_insert(Seen { progress, since: now, looked: now, stalls: 0 });
        let has_stalled = seen.progress == progress && now - seen.since > timeout;
        if has_stalled || seen.progress != progress {
            seen.since = now;
        }
        (seen.progress, seen.looked) = (progress, now);
        seen.stalls += u64::from(has_stalled);
        has_stalled
    }

    /// How often [`Self::has_stalled`] has said so.
    pub fn stalls(&self, key: &K) -> u64 {
        locked(&self.0).get(key).map_or(0, |seen| seen.stalls)
    }

    pub fn has_looked_within(&self, key: &K, interval: Duration) -> bool {
        locked(&self.0).get(key).is_some_and(|seen| seen.looked.elapsed() < interval)
    }

    /// For a file that this process no longer waits for.
    pub fn forget(&self, key: &K) {
        locked(&self.0).remove(key);
    }
}
