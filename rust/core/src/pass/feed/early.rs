//! Reads single samples from their source, for the batches that come before their shards.
//!
//! The rate is limited to about that of a training loop, because a faster reader gains more from
//! waiting for the downloads. Each sample is compared with its shard once that has arrived, so the
//! shard's hash covers it too.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::Feed;
use super::chunk::Chunk;
use crate::catalog::stream_files::{Caching, ShardFile};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::order::ShardKey;
use crate::shards::extract::{Extract, Input};
use crate::shards::request::Request;
use crate::shards::shard::Shard;
use crate::shards::subset::Subset;
use crate::sys::locked;

/// The most that a rank reads this way.
const SAMPLES_PER_SECOND: f64 = 200.0;
/// Downloads start this much later, so that they do not slow the requests for the first batch.
const HEAD_START: Duration = Duration::from_millis(60);
/// A reader that has waited for this many chunks is too fast for single samples.
const MAX_WAITS: u64 = 4;
const MAX_SAMPLES_AT_ONCE: usize = 1024;
/// A request costs about as much as downloading this.
const REQUEST_BYTES: u64 = 256 << 10;
/// Shards that add less than this to the download arrive about as soon as single samples would.
const LEAST_SAVED_BYTES: u64 = 32 << 20;

pub struct Early {
    started: Instant,
    has_read: AtomicBool,
    waits: AtomicU64,
    /// The chunk after the last that was waited for.
    waited_to: AtomicU64,
    /// The files that have been looked up, by shard.
    files: Mutex<FxHashMap<u32, ShardFile>>,
    /// The index and hash of each sample that is yet to be compared.
    unconfirmed: Mutex<FxHashMap<ShardKey, Vec<(u32, u64)>>>,
    mismatch: OnceLock<Error>,
}

impl Default for Early {
    fn default() -> Self {
        let (has_read, waits, waited_to, files, unconfirmed, mismatch) = Default::default();
        Self { started: Instant::now(), has_read, waits, waited_to, files, unconfirmed, mismatch }
    }
}

impl Early {
    /// Saves a download the round trip for a lookup.
    pub fn share_lookup(&self, request: &Request) {
        locked(&self.files).get(&request.number).inspect(|file| request.set_file(file));
    }

    /// Checks the samples that were read early against their shard, which has now arrived.
    pub fn compare(&self, key: ShardKey, shard: &Shard) {
        let Some(samples) = locked(&self.unconfirmed).remove(&key) else { return };
        for (index, hash) in samples {
            if record_hash(shard, index) != hash && !shard.is_lost() {
                let path = shard.path.display();
                let problem = format_args!(
                    "sample {index} of {path} came with other bytes in a recent batch than in the \
                     whole file: the network or the store damages data"
                );
                self.mismatch.get_or_init(|| Error::new(Kind::Corrupt, problem));
            }
        }
    }
}

impl Feed {
    /// Says that the reader has to wait for the chunk.
    pub fn note_wait(&self, chunk: u64) {
        let is_new = self.early.waited_to.swap(chunk + 1, Relaxed) != chunk + 1;
        self.early.waits.fetch_add(is_new.into(), Relaxed);
    }

    /// Leaves the missing shards to the preloaders, and fills in what it can before they arrive.
    pub(super) fn read_early(&self, chunk: &mut Chunk, interrupt: Interrupt) -> Result<()> {
        let mut indices = self.worth_reading_early(chunk);
        let samples = (chunk.start * self.plan.workers()) as f64;
        let due = self.early.started + Duration::from_secs_f64(samples / SAMPLES_PER_SECOND);
        let keys = indices.iter().map(|&at| chunk.keys[at]).collect();
        self.ask_preloaders(keys, u64::MAX, interrupt);
        while !indices.is_empty() && Instant::now() < due {
            if self.early.has_read.load(Relaxed) || self.early.started.elapsed() > HEAD_START {
                self.wake_preloaders();
            }
            self.open.pause(interrupt)?;
            self.fill_from_held(chunk);
            let is_pending = |at: usize| self.preloads.is_pending(chunk.keys[at]);
            indices.retain(|&p| chunk.shards[p].is_none() && is_pending(p).unwrap_or(false));
        }
        let stream = |&at: &usize| self.catalog().stream_number(chunk.keys[at].shard);
        indices.sort_by_key(stream);
        let groups: Vec<_> = indices.chunk_by(|a, b| stream(a) == stream(b)).collect();
        // Whatever goes wrong here is reported by the download.
        groups.into_iter().for_each(|group| drop(self.read_samples(chunk, group, interrupt)));
        self.early.has_read.store(true, Relaxed);
        Ok(())
    }

    /// Fails if a sample that was read early is not what its shard holds.
    pub(super) fn confirm_early(&self) -> Result<()> {
        let keys = Vec::from_iter(locked(&self.early.unconfirmed).keys().copied());
        for key in keys {
            let held = locked(&self.held).shards.get(&key).cloned();
            match (held, self.preloads.is_pending(key)) {
                (Some(shard), _) => self.early.compare(key, &shard),
                (None, Err(error)) if error.kind == Kind::Corrupt => return Err(error),
                _ => {}
            }
        }
        self.early.mismatch.get().cloned().map_or(Ok(()), Err)
    }

    /// The indices of the missing shards that single samples should be read from.
    fn worth_reading_early(&self, chunk: &Chunk) -> Vec<usize> {
        let catalog = self.catalog();
        let info = |at: usize| catalog.shard(chunk.keys[at].shard);
        let suits = |&at: &usize| {
            let files = catalog.files_of(chunk.keys[at].shard);
            files.caching != Caching::Never
                && files.source.takes_small_reads()
                && !(files.hashes_raw_files || catalog.is_checked_before_use())
                && info(at).has_open_table()
        };
        let indices: Vec<_> = chunk.missing().filter(suits).collect();
        let samples =
            chunk.shard_of_pick.iter().filter(|&&p| indices.contains(&(p as usize))).count();
        let awaited_bytes = |&at: &usize| match self.request(chunk.keys[at]).subset {
            Some(subset) if !info(at).can_learn_checksums() => subset.expected_bytes(info(at)),
            _ => info(at).raw.bytes,
        };
        let awaited_bytes: u64 = indices.iter().map(awaited_bytes).sum();
        let cost = samples as u64 * (catalog.mean_sample_bytes() + 2 * REQUEST_BYTES);
        let is_worth = self.early.waits.load(Relaxed) <= MAX_WAITS
            && samples <= MAX_SAMPLES_AT_ONCE
            && awaited_bytes > cost + LEAST_SAVED_BYTES;
        if is_worth { indices } else { Vec::new() }
    }

    /// Gives the chunk extracts for the keys at `indices`, which are of one stream.
    fn read_samples(
        &self,
        chunk: &mut Chunk,
        indices: &[usize],
        interrupt: Interrupt,
    ) -> Result<()> {
        let catalog = self.catalog();
        let mut unknown: Vec<_> = indices.iter().map(|&at| chunk.keys[at].shard).collect();
        unknown.retain(|number| !locked(&self.early.files).contains_key(number));
        for (file, number) in catalog.find_all(&unknown, false, interrupt).into_iter().zip(unknown)
        {
            locked(&self.early.files).insert(number, file?);
        }
        let mut uncached = Vec::new();
        for &at in indices {
            let request = self.request(chunk.keys[at]);
            let file = locked(&self.early.files)[&request.number].clone();
            request.set_file(&file);
            if !self.open.loader.is_cached(&request, interrupt)? {
                uncached.push((at, file, Subset::new(chunk.indices_in(at))));
            }
        }
        let extracts = Vec::from_iter(uncached.iter().map(|(at, file, subset)| Extract {
            number: chunk.keys[*at].shard,
            subset,
            input: Input::File(file),
        }));
        let shards = Extract::open_all(&extracts, catalog, interrupt)?;
        for ((at, _, subset), shard) in uncached.into_iter().zip(shards) {
            let hashes =
                Vec::from_iter(subset.indices.iter().map(|&i| (i, record_hash(&shard, i))));
            let key = chunk.keys[at];
            self.open.add_extract(key.shard, chunk.shards[at].insert(Arc::new(shard)));
            locked(&self.early.unconfirmed).entry(key).or_default().extend(hashes);
        }
        Ok(())
    }
}

fn record_hash(shard: &Shard, index: u32) -> u64 {
    let mut record = Vec::new();
    shard.append_record(index, &mut record);
    xxh3_64(&record)
}
