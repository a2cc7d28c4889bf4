//! Reads single samples from their source, for the batches that come before their shards.
//!
//! It goes at a training loop's pace at most: a faster reader gains more from the downloads. Each
//! sample is compared with its shard once that has arrived, and so is under the shard's hash.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::{Feed, Needs};
use crate::catalog::stream_files::{Caching, ShardFile};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::layout;
use crate::order::ShardKey;
use crate::shards::loader::Request;
use crate::shards::shard::{Residence, Shard, Subset};
use crate::source::SourceFile;
use crate::sys::locked;

/// For a rank.
const SAMPLES_PER_SECOND: f64 = 200.0;
/// For the first batch, whose samples the downloads would hold up.
const HEAD_START: Duration = Duration::from_millis(60);
/// A reader that has waited for this many chunks is too fast to be served so.
const MAX_WAITS: u64 = 4;
const MAX_SAMPLES_AT_ONCE: usize = 1024;
/// A request costs about as much as downloading this.
const REQUEST_BYTES: u64 = 256 << 10;
/// Less than this arrives about as soon as single samples would.
const LEAST_SAVED_BYTES: u64 = 32 << 20;
/// Ranges that are closer than this are read as one.
const GAP_BYTES: u64 = 32 << 10;

pub struct Early {
    started: Instant,
    has_read: AtomicBool,
    waits: AtomicU64,
    /// The chunk after the last that was waited for.
    waited_to: AtomicU64,
    found: Mutex<FxHashMap<u32, ShardFile>>,
    /// The index and hash of each sample that is yet to be compared.
    unconfirmed: Mutex<FxHashMap<ShardKey, Vec<(u32, u64)>>>,
    mismatch: OnceLock<Error>,
}

impl Default for Early {
    fn default() -> Self {
        let (has_read, waits, waited_to, found, unconfirmed, mismatch) = Default::default();
        Self { started: Instant::now(), has_read, waits, waited_to, found, unconfirmed, mismatch }
    }
}

impl Early {
    /// Saves a download the round trip for a lookup.
    pub fn share_lookup(&self, want: &Request) {
        locked(&self.found).get(&want.number).inspect(|stored| want.note_found(stored));
    }

    pub fn compare(&self, unit: ShardKey, shard: &Shard) {
        let Some(samples) = locked(&self.unconfirmed).remove(&unit) else { return };
        for (index, hash) in samples {
            let mut record = Vec::new();
            shard.append_record(index, &mut record);
            if xxh3_64(&record) != hash && !shard.is_lost() {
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
    pub(super) fn read_early(&self, needs: &mut Needs, interrupt: Interrupt) -> Result<()> {
        let mut places = self.worth_reading_early(needs);
        let samples = (needs.start * self.plan.workers()) as f64;
        let due = self.early.started + Duration::from_secs_f64(samples / SAMPLES_PER_SECOND);
        let units = places.iter().map(|&place| needs.units[place]).collect();
        self.ask_preloaders(units, u64::MAX, interrupt);
        while !places.is_empty() && Instant::now() < due {
            if self.early.has_read.load(Relaxed) || self.early.started.elapsed() > HEAD_START {
                self.wake_preloaders();
            }
            self.store.pause(interrupt)?;
            self.fill_from_held(needs);
            let is_pending = |place: usize| self.errands.is_pending(needs.units[place]);
            places.retain(|&p| needs.shards[p].is_none() && is_pending(p).unwrap_or(false));
        }
        let stream = |&place: &usize| self.catalog().stream_number(needs.units[place].shard);
        places.sort_by_key(stream);
        let groups: Vec<_> = places.chunk_by(|a, b| stream(a) == stream(b)).collect();
        // Whatever goes wrong here is reported by the download.
        groups.into_iter().for_each(|group| drop(self.read_samples(needs, group, interrupt)));
        self.early.has_read.store(true, Relaxed);
        Ok(())
    }

    /// Fails if a sample that was read early is not what its shard holds.
    pub(super) fn confirm_early(&self) -> Result<()> {
        let units = Vec::from_iter(locked(&self.early.unconfirmed).keys().copied());
        for unit in units {
            let held = locked(&self.held).shards.get(&unit).cloned();
            match (held, self.errands.is_pending(unit)) {
                (Some(shard), _) => self.early.compare(unit, &shard),
                (None, Err(error)) if error.kind == Kind::Corrupt => return Err(error),
                _ => {}
            }
        }
        self.early.mismatch.get().cloned().map_or(Ok(()), Err)
    }

    fn worth_reading_early(&self, needs: &Needs) -> Vec<usize> {
        let catalog = self.catalog();
        let info = |place: usize| catalog.shard(needs.units[place].shard);
        let suits = |&place: &usize| {
            let files = catalog.files_of(needs.units[place].shard);
            files.caching != Caching::Never
                && files.source.takes_small_reads()
                && !(files.hashes_raw_files || catalog.is_checked_before_use())
                && info(place).has_open_table()
        };
        let places: Vec<_> = needs.missing().filter(suits).collect();
        let samples = needs.places.iter().filter(|&&p| places.contains(&(p as usize))).count();
        let whole_bytes: u64 = places.iter().map(|&place| info(place).raw.bytes).sum();
        let cost = samples as u64 * (catalog.mean_sample_bytes() + 2 * REQUEST_BYTES);
        let is_worth = self.early.waits.load(Relaxed) <= MAX_WAITS
            && samples <= MAX_SAMPLES_AT_ONCE
            && whole_bytes > cost + LEAST_SAVED_BYTES;
        if is_worth { places } else { Vec::new() }
    }

    /// For units of one stream.
    fn read_samples(
        &self,
        needs: &mut Needs,
        places: &[usize],
        interrupt: Interrupt,
    ) -> Result<()> {
        let catalog = self.catalog();
        let mut unknown: Vec<_> = places.iter().map(|&place| needs.units[place].shard).collect();
        unknown.retain(|number| !locked(&self.early.found).contains_key(number));
        for (stored, number) in
            catalog.find_all(&unknown, false, interrupt).into_iter().zip(unknown)
        {
            locked(&self.early.found).insert(number, stored?);
        }
        let mut parts = Vec::new();
        for &place in places {
            let unit = needs.units[place];
            let stored = locked(&self.early.found)[&unit.shard].clone();
            let want = self.want(unit);
            want.note_found(&stored);
            if !self.store.loader.is_cached(&want, interrupt)? {
                parts.push((place, unit, stored.file, Subset::new(needs.indices_in(place))));
            }
        }

        let samples = parts.iter().flat_map(|(_, unit, file, choice)| {
            choice.indices.iter().map(move |&index| (unit.shard, file, index))
        });
        let pointer = |(_, file, index)| (file, layout::pointer(index));
        let pointers = read_merged(samples.clone().map(pointer).collect(), interrupt)?;
        let follow = |((shard, file, _), pointer): ((u32, _, _), &Vec<u8>)| {
            let info = catalog.shard(shard);
            let record = layout::follow(pointer, info.samples, info.raw.bytes as usize);
            let record = record.map_err(|flaw| Error::new(Kind::Corrupt, flaw))?;
            Ok((file, record.start as u64..record.end as u64))
        };
        let ranges = samples.zip(&pointers).map(follow).collect::<Result<_>>()?;
        let mut records = read_merged(ranges, interrupt)?.into_iter();

        for (place, unit, file, choice) in parts {
            let (mut bytes, mut ends, mut hashes) = (Vec::new(), Vec::new(), Vec::new());
            for (&index, record) in choice.indices.iter().zip(&mut records) {
                hashes.push((index, xxh3_64(&record)));
                bytes.extend(record);
                ends.push(bytes.len());
            }
            let Some(bytes) = choice.pack(bytes, &ends) else { continue };
            let (bytes, private) = (bytes.into(), Residence::Private);
            let extract =
                Shard::new(catalog, unit.shard, Some(file), bytes, private, Some(&choice));
            self.store.adopt(unit.shard, needs.shards[place].insert(Arc::new(extract?)));
            locked(&self.early.unconfirmed).entry(unit).or_default().extend(hashes);
        }
        Ok(())
    }
}

/// Reads ranges of one source's files, with one request for those that follow closely.
fn read_merged(
    ranges: Vec<(&SourceFile, Range<u64>)>,
    interrupt: Interrupt,
) -> Result<Vec<Vec<u8>>> {
    let (mut merged, mut places) = (Vec::<(&SourceFile, Range<u64>)>::new(), Vec::new());
    for (file, range) in &ranges {
        match merged.last_mut() {
            Some((last, span))
                if last.name == file.name
                    && (span.start..span.end + GAP_BYTES).contains(&range.start) =>
            {
                span.end = span.end.max(range.end);
            }
            _ => merged.push((file, range.clone())),
        }
        places.push(merged.len() - 1);
    }
    let Some((first, _)) = ranges.first() else { return Ok(Vec::new()) };
    let read = first.source.read_ranges(&merged, interrupt)?;
    let cut = |((_, range), place): (&(_, Range<u64>), usize)| {
        let start = (range.start - merged[place].1.start) as usize;
        read[place][start..][..(range.end - range.start) as usize].to_vec()
    };
    Ok(ranges.iter().zip(places).map(cut).collect())
}
