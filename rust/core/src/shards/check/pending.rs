//! A check that a pass has put off. It may outlive the pass.

use std::sync::Arc;
use std::time::Instant;

use super::Check;
use crate::order::Pick;
use crate::shards::in_place::InPlace;
use crate::shards::shard::Shard;

pub struct PendingCheck {
    pub shard: Arc<Shard>,
    /// A sample that was read from it, and its chunk.
    pub pick: Pick,
    pub chunk: u64,
    pub check: Check,
    /// Set while another process is hashing the shard.
    pub retry_at: Option<Instant>,
    /// How many passes have left it undone.
    pub passes: u32,
    /// False if every sample that was read has had its own check, which leaves only the `stat`.
    pub needs_hash: bool,
}

impl PendingCheck {
    pub fn new(shard: Arc<Shard>, pick: Pick, chunk: u64) -> Self {
        Self {
            shard,
            pick,
            chunk,
            check: Check::default(),
            retry_at: None,
            passes: 0,
            needs_hash: true,
        }
    }

    pub fn in_place(&self) -> &InPlace {
        self.shard.in_place.as_ref().expect("only a shard in place is checked")
    }
}
