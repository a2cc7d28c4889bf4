//! Decodes shards before the batches that need them, so that a new window causes no pause.
//!
//! It samples the plan ahead instead of listing the windows' shards, because a rank reads only some
//! lanes. A shard that it misses is decoded on demand.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Feed, distinct_shards};
use crate::error::{Error, Interrupt, Result};
use crate::order::Pick;
use crate::shard::{Residence, Shard};
use crate::store::Demand;
use crate::sys::locked;

const PROBE_LEN: u64 = 256;
const PROBES_PER_PERIOD: u64 = 16;
/// The lanes' last windows are about this many periods long, and need no new shard.
const CLOSING_PERIODS: u64 = 8;
/// Enough to meet nearly every shard of the first windows.
const OPENING_LEN: u64 = 1024;

/// Any number of these may work on one feed. They share out its probes.
pub struct Scout<'a> {
    feed: &'a Feed,
    lead: u64,
    /// Pins on the next epoch's first shards.
    opening: Vec<Arc<Shard>>,
}

impl<'a> Scout<'a> {
    /// It looks ahead by about one shard per lane, or per scout if those are more.
    pub fn new(feed: &'a Feed, scouts: u64) -> Self {
        let lead = feed.plan.shard_period() * scouts.div_ceil(feed.plan.order().lanes());
        Self { feed, lead, opening: Vec::new() }
    }

    /// How many chunks the reader may consume before scouts have more to do.
    pub fn chunks_per_probe(feed: &Feed) -> u64 {
        stride(feed).div_ceil(feed.chunk_len)
    }

    pub fn catch_up(&mut self, interrupt: Interrupt) -> Result<()> {
        let feed = self.feed;
        while let Some(probe) = self.next_probe() {
            Error::check(interrupt)?;
            let numbers = not_held(feed, &feed.picks(probe.clone()));
            if !numbers.is_empty() {
                feed.release_spent(probe.end);
                let mut demand = Ahead(|number, shard| feed.hold(number, shard));
                feed.store.acquire(numbers, &mut demand, interrupt)?;
            }
        }
        let left = feed.samples - feed.cursor.load(Relaxed);
        let is_closing = left <= CLOSING_PERIODS * feed.plan.shard_period();
        let following = locked(&feed.following).take_if(|_| is_closing);
        if let Some(following) = following {
            feed.release_spent(feed.samples);
            let numbers = not_held(feed, &following.picks(0..OPENING_LEN));
            feed.store.acquire(
                numbers,
                &mut Ahead(|_, shard| self.opening.push(shard)),
                interrupt,
            )?;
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

fn not_held(feed: &Feed, picks: &[Pick]) -> Vec<u32> {
    let (mut numbers, _) = distinct_shards(picks);
    let held = locked(&feed.held);
    numbers.retain(|number| !held.shards.contains_key(number));
    numbers
}

/// Gives the function the shards that there is room for.
struct Ahead<F>(F);

impl<F: FnMut(u32, Arc<Shard>)> Demand for Ahead<F> {
    fn is_met_by(&self, _: u32, shard: &Shard) -> bool {
        shard.residence != Residence::Private
    }

    fn is_urgent(&self) -> bool {
        false
    }

    fn receive(&mut self, number: u32, shard: Result<Arc<Shard>>) -> Result<()> {
        // The batch that needs the shard reports an error.
        if let Ok(shard) = shard {
            self.0(number, shard);
        }
        Ok(())
    }
}
