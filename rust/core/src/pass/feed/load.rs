//! Gets the shards that a chunk needs and the pass does not hold yet.

use std::sync::Arc;

use super::Feed;
use super::chunk::Chunk;
use crate::error::{Interrupt, Result};
use crate::order::ShardKey;
use crate::shards::open::Receiver;
use crate::shards::request::Request;
use crate::shards::shard::{Residence, Shard};
use crate::shards::subset::Subset;

impl Feed {
    pub(super) fn load(&self, chunk: &mut Chunk, interrupt: Interrupt) -> Result<()> {
        if self.catalog().cache.is_some() {
            self.read_early(chunk, interrupt)?;
            let missing: Vec<_> = chunk.missing().map(|at| chunk.keys[at]).collect();
            if missing.len() > 1 {
                self.ask_preloaders(missing, chunk.start + self.chunk_len, interrupt);
                self.wake_preloaders();
            }
        }
        let is_single = |&at: &usize| self.is_read_singly(chunk.keys[at]);
        let (singles, asked): (Vec<_>, Vec<_>) = chunk.missing().partition(is_single);
        // A pass that hands over only ids has no fields. Whoever looks the ids up reads the files.
        for at in singles.into_iter().filter(|_| !self.projection.fields.is_empty()) {
            let (number, subset) = (chunk.keys[at].shard, Subset::new(chunk.indices_in(at)));
            chunk.shards[at] = Some(self.open.read_singly(number, &subset, interrupt)?.into());
        }
        let requests = asked.iter().map(|&at| self.request(chunk.keys[at])).collect();
        self.open.acquire(requests, &mut ChunkReceiver { feed: self, chunk, asked }, interrupt)
    }

    pub(super) fn request(&self, key: ShardKey) -> Request {
        let stream = self.catalog().stream_number(key.shard);
        let subset = self.phases.subset(self.plan.order(), stream, key);
        let samples = self.catalog().shard(key.shard).samples as usize;
        Request::new(key.shard, subset.filter(|subset| subset.indices.len() < samples))
    }
}

struct ChunkReceiver<'a> {
    feed: &'a Feed,
    chunk: &'a mut Chunk,
    /// For each request, the index of its key in the chunk.
    asked: Vec<usize>,
}

impl Receiver for ChunkReceiver<'_> {
    fn accepts(&self, request: usize, extract: &Shard) -> bool {
        self.chunk.indices_in(self.asked[request]).all(|index| extract.holds(index))
    }

    fn reduce(&self, request: usize, shard: Shard) -> Arc<Shard> {
        self.feed.keep_for_stretch(self.chunk.start, self.chunk.keys[self.asked[request]], shard)
    }

    fn receive(&mut self, request: usize, shard: Result<Arc<Shard>>) -> Result<()> {
        let at = self.asked[request];
        match shard {
            Ok(shard) => {
                if shard.residence != Residence::Private {
                    self.feed.hold(self.chunk.keys[at], shard.clone());
                }
                self.chunk.shards[at] = Some(shard);
                Ok(())
            }
            // Whoever reads the samples by id meets the error, and may choose to skip them.
            Err(_) if self.feed.projection.fields.is_empty() => Ok(()),
            Err(error) => Err(self.feed.catalog().name_sample(self.chunk.first_pick_in(at), error)),
        }
    }
}
