//! Says what a chunk that takes long is waiting for.

use super::Feed;
use crate::shards::activity::Activity;
use crate::sys::locked;

impl Feed {
    /// With `is_held_back`, the chunk has been gathered and waits only for a check.
    pub fn describe_wait(&self, chunk: u64, is_held_back: bool) -> String {
        let path = |number| self.catalog().path_of(number, self.catalog().shard(number).stored());
        let start = chunk * self.chunk_len;
        let keys = self.keys(start..start + self.chunk_len);
        let activities = &self.open.loader.activities;
        let busy = match is_held_back {
            true => self.first_pending_check().map(|number| (Activity::Hashing, number)),
            false => keys.iter().filter_map(|k| Some((activities.of(k.shard)?, k.shard))).max(),
        };
        if let Some((activity, number)) = busy {
            return format!("{} {}", path(number).display(), activity.description());
        }
        // Nothing records the reads of single samples, nor the page faults in a mapped file.
        let unheld = keys.iter().find(|key| !locked(&self.held).shards.contains_key(key));
        let file = unheld.or(keys.first()).map(|key| path(key.shard)).unwrap_or_default();
        format!("its samples are being read and decoded, from files such as {}", file.display())
    }
}
