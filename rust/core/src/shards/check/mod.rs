//! Checks a shard that is mapped in place against its hash, in short steps, and once per node.

mod marks;
mod pending;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use marks::Mark;
pub use pending::PendingCheck;

use crate::catalog::Catalog;
use crate::error::{Error, Interrupt, Result};
use crate::io::hash::Hasher;
use crate::shards::activity::{Activities, Activity};
use crate::shards::in_place::InPlace;
use crate::shards::shard::{Shard, TRUNCATED};
use crate::storage::region::Region;
use crate::storage::stall::STALL_TIMEOUT;
use crate::sys::direct::DirectReader;
use crate::sys::lock::{Access, LockFile};
use crate::sys::mapping::install_sigbus_handler;
use crate::sys::now;

/// How soon to ask again about a shard that another process is hashing.
pub const POLL: Duration = Duration::from_millis(2);
/// About a tenth of a millisecond, which is how long a batch may have to wait for the thread.
const STEP_BYTES: usize = 512 << 10;
/// Mapped bytes can change, so they are hashed from a copy. This much fits the CPU's L1 cache.
const PIECE_BYTES: usize = 16 << 10;
/// A process whose hashing stands still for this long is stopped, or busy with its batches.
const MAX_STANDSTILL: Duration = Duration::from_millis(250);

pub struct Checker {
    catalog: Arc<Catalog>,
    job: Option<Arc<Region>>,
    activities: Activities,
    pub hashed_bytes: AtomicU64,
}

/// How far one shard's check has come.
#[derive(Default)]
pub struct Check {
    hashing: Option<Hashing>,
    /// Tells the node's other processes to leave the shard to this one.
    claim: Option<LockFile>,
    other: Option<OtherProgress>,
}

struct Hashing {
    hasher: Hasher,
    done_bytes: usize,
    started: i64,
    /// For a shard that is short of memory, so that hashing evicts none of the coming samples.
    direct: Option<DirectReader>,
}

/// What we have seen of another process's work on the shard.
struct OtherProgress {
    progress: u64,
    changed: Instant,
    since: Instant,
}

#[derive(PartialEq, Eq)]
pub enum Step {
    Finished,
    Advanced,
    /// Another process is hashing the shard.
    Later,
}

impl Check {
    /// Leaves the shard to others, until the next step.
    pub fn pause(&mut self) {
        (self.claim, self.other) = (None, None);
    }

    /// Whether to hash the shard here: no other process is, or that one is too slow.
    fn claim_or_take_over(&mut self, job: &Region, number: u64) -> bool {
        match job.lock(number, Access::Exclusive) {
            Ok(None) => {
                let (progress, now) = (job.progress(number).load(Relaxed), Instant::now());
                let other =
                    self.other.get_or_insert(OtherProgress { progress, changed: now, since: now });
                if other.progress != progress {
                    (other.progress, other.changed) = (progress, now);
                }
                now - other.changed > MAX_STANDSTILL || now - other.since > STALL_TIMEOUT
            }
            claim => {
                self.claim = claim.unwrap_or_default();
                true
            }
        }
    }
}

impl Checker {
    pub fn new(catalog: Arc<Catalog>, job: Option<Arc<Region>>, activities: Activities) -> Self {
        Self { catalog, job, activities, hashed_bytes: AtomicU64::new(0) }
    }

    /// Checks the shard to the end. Fails if it is damaged.
    pub fn finish(&self, shard: &Shard, interrupt: Interrupt) -> Result<()> {
        self.finish_all([shard], |_, error| error, interrupt)
    }

    /// While others check some of them, this thread checks the rest.
    /// `name_sample` adds to an error, and gets the index of the shard that failed.
    pub fn finish_all<'a>(
        &self,
        shards: impl IntoIterator<Item = &'a Shard>,
        name_sample: impl Fn(usize, Error) -> Error,
        interrupt: Interrupt,
    ) -> Result<()> {
        let begin = |(at, shard)| (at, shard, Check::default());
        let mut left = VecDeque::from_iter(shards.into_iter().enumerate().map(begin));
        let mut taken_by_others = 0;
        while let Some((at, shard, check)) = left.front_mut() {
            Error::check(interrupt)?;
            let number = shard.in_place.as_ref().map(|in_place| in_place.number);
            let _activity = number.map(|number| self.activities.begin(number, Activity::Hashing));
            match self.step(shard, check).map_err(|error| name_sample(*at, error))? {
                Step::Finished => drop(left.pop_front()),
                Step::Advanced => {}
                Step::Later => {
                    left.rotate_left(1);
                    taken_by_others = (taken_by_others + 1) % left.len();
                    if taken_by_others == 0 {
                        std::thread::sleep(POLL);
                    }
                }
            }
        }
        Ok(())
    }

    /// Hashes the next piece of the shard. Fails if the shard is damaged.
    pub fn step(&self, shard: &Shard, check: &mut Check) -> Result<Step> {
        let Some(in_place) = &shard.in_place else { return Ok(Step::Finished) };
        let conclude = |verdict| in_place.verdict.get_or_init(|| verdict).clone();
        let listed = self.catalog.shard(in_place.number).raw.hash;
        let Some((algorithm, listed)) = listed.filter(|_| in_place.verdict.get().is_none()) else {
            return conclude(Ok(())).map(|()| Step::Finished);
        };
        let job = self.job.as_deref();
        let mark = Mark::of(in_place, listed, &self.catalog, job);
        if check.claim.is_none() {
            let is_ours = job.is_none_or(|job| check.claim_or_take_over(job, mark.value));
            // After the claim, because its last holder may have just finished.
            if mark.is_set() {
                return conclude(Ok(())).map(|()| Step::Finished);
            } else if !is_ours && check.hashing.is_none() {
                return Ok(Step::Later);
            }
        }
        let start = || {
            let file = shard.bytes.is_paged().then(|| in_place.file.open_mounted().ok()).flatten();
            let direct = file.and_then(|file| DirectReader::new(file, STEP_BYTES).ok());
            Hashing { hasher: algorithm.hasher(), done_bytes: 0, started: now(), direct }
        };
        let mut hashing = check.hashing.take().unwrap_or_else(start);
        self.hashed_bytes.fetch_add(hashing.advance(shard) as u64, Relaxed);
        job.inspect(|job| _ = job.progress(mark.value).fetch_add(1, Relaxed));
        if hashing.done_bytes < shard.bytes.size() {
            check.hashing = Some(hashing);
            return Ok(Step::Advanced);
        }
        let compared = in_place.file.compare_hash(hashing.hasher, (algorithm, listed));
        in_place.stat();
        // A second write in the same tick of the clock could leave the version as it is.
        if compared.is_ok()
            && !in_place.has_changed()
            && !in_place.file.is_newer_than(hashing.started)
        {
            mark.set();
        }
        conclude(compared.map_err(|error| self.explain(shard, in_place, error)))?;
        Ok(Step::Finished)
    }

    fn explain(&self, shard: &Shard, in_place: &InPlace, mismatch: Error) -> Error {
        if self.catalog.files_of(in_place.number).has_another_index() {
            Error::changed(&shard.path)
        } else if in_place.has_shrunk() || !(shard.bytes.is_intact() || in_place.is_outdated()) {
            Error::corrupt(&shard.path, TRUNCATED)
        } else {
            mismatch
        }
    }
}

impl Hashing {
    /// Hashes one step further, and returns by how many bytes.
    fn advance(&mut self, shard: &Shard) -> usize {
        install_sigbus_handler();
        let mut buffer = [0; PIECE_BYTES];
        let (start, end) = (self.done_bytes, shard.bytes.size().min(self.done_bytes + STEP_BYTES));
        let read = self.direct.as_mut().and_then(|direct| direct.read(start as u64).ok());
        if let Some(piece) = read.filter(|piece| piece.len() == end - start) {
            self.hasher.update(piece);
            self.done_bytes = end;
        } else if shard.bytes.is_paged() {
            shard.bytes.read_ahead(start..end + STEP_BYTES);
        }
        while self.done_bytes < end {
            let piece = &mut buffer[..PIECE_BYTES.min(end - self.done_bytes)];
            shard.bytes.copy(self.done_bytes, piece).expect("the piece is inside the shard");
            self.hasher.update(piece);
            self.done_bytes += piece.len();
        }
        end - start
    }
}
