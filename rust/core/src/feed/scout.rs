//! Decodes shards before the batches that need them, so that a new window causes no pause.
//!
//! It samples the plan ahead instead of listing the windows' shards, because a rank reads only some
//! lanes. A shard that it misses is decoded on demand.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Feed, distinct_shards};
use crate::error::{Error, Interrupt, Result};
use crate::shard::{Residence, Shard};
use crate::store::Demand;
use crate::sys::locked;

const PROBE_LEN: u64 = 256;
const PROBES_PER_PERIOD: u64 = 32;

pub struct Scout<'a> {
    feed: &'a Feed,
    /// Where the next probe starts.
    position: u64,
}

impl<'a> Scout<'a> {
    pub fn new(feed: &'a Feed) -> Self {
        Self { feed, position: 0 }
    }

    /// How many chunks the reader may consume before the scout has more to do.
    pub fn chunks_per_probe(feed: &Feed) -> u64 {
        Self::stride(feed).div_ceil(feed.chunk_len)
    }

    fn stride(feed: &Feed) -> u64 {
        (feed.plan.shard_period() / PROBES_PER_PERIOD).max(PROBE_LEN)
    }

    /// Looks ahead by about one shard per lane.
    pub fn catch_up(&mut self, interrupt: Interrupt) -> Result<()> {
        let feed = self.feed;
        loop {
            Error::check(interrupt)?;
            let cursor = feed.cursor.load(Relaxed);
            let horizon = (cursor + feed.plan.shard_period()).min(feed.samples);
            self.position = self.position.max(cursor);
            if self.position >= horizon {
                return Ok(());
            }
            let probe = self.position..(self.position + PROBE_LEN).min(horizon);
            self.position += Self::stride(feed).min(horizon - self.position);
            let (mut numbers, _) = distinct_shards(&feed.picks(probe));
            {
                let held = locked(&feed.held);
                numbers.retain(|number| !held.shards.contains_key(number));
            }
            if !numbers.is_empty() {
                feed.release_spent();
                feed.store.acquire(numbers, self, interrupt)?;
            }
        }
    }
}

impl Demand for Scout<'_> {
    fn is_met_by(&self, _: u32, shard: &Shard) -> bool {
        shard.residence != Residence::Private
    }

    fn is_urgent(&self) -> bool {
        false
    }

    fn receive(&mut self, number: u32, shard: Result<Arc<Shard>>) -> Result<()> {
        // The batch that needs the shard reports an error.
        if let Ok(shard) = shard {
            self.feed.hold(number, shard);
        }
        Ok(())
    }
}
