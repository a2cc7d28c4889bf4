//! Decodes shards before the batches that need them, so that a new window causes no pause.
//!
//! It samples the plan ahead instead of listing the windows' shards, because a rank reads only some
//! lanes. A shard that it misses is decoded on demand.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Feed, distinct_shards};
use crate::error::{Error, Interrupt, Result};
use crate::shard::{Residence, Shard};
use crate::store::Demand;
use crate::sys::locked;

const PROBE_LEN: u64 = 256;
const PROBES_PER_PERIOD: u64 = 16;

/// Any number of these may work on one feed. They share out its probes.
pub struct Scout<'a> {
    feed: &'a Feed,
    lead: u64,
}

impl<'a> Scout<'a> {
    /// It looks ahead by about one shard per lane, or per scout if those are more.
    pub fn new(feed: &'a Feed, scouts: u64) -> Self {
        Self { feed, lead: feed.plan.shard_period() * scouts.div_ceil(feed.plan.order().lanes()) }
    }

    /// How many chunks the reader may consume before scouts have more to do.
    pub fn chunks_per_probe(feed: &Feed) -> u64 {
        stride(feed).div_ceil(feed.chunk_len)
    }

    pub fn catch_up(&mut self, interrupt: Interrupt) -> Result<()> {
        let feed = self.feed;
        while let Some(probe) = self.next_probe() {
            Error::check(interrupt)?;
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
        Ok(())
    }

    fn next_probe(&self) -> Option<Range<u64>> {
        let cursor = self.feed.cursor.load(Relaxed);
        let horizon = (cursor + self.lead).min(self.feed.samples);
        let mut scouted = locked(&self.feed.scouted);
        let start = cursor.max(*scouted);
        *scouted = (start + stride(self.feed)).min(horizon).max(start);
        (start < horizon).then(|| start..(start + PROBE_LEN).min(*scouted))
    }
}

fn stride(feed: &Feed) -> u64 {
    (feed.plan.shard_period() / PROBES_PER_PERIOD).max(1)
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
