//! Extracts of real files, against the whole shards.

mod files;

use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use files::{MALFORMED_SAMPLE, SAMPLES, Stored, Stored::*, random};
use tempfile::TempDir;

use super::ShardLoader;
use crate::catalog::Catalog;
use crate::catalog::stream_files::StreamSpec;
use crate::error::{Interrupt, Kind, Result};
use crate::format::Options;
use crate::shards::request::{Effort, Request};
use crate::shards::shard::{Residence, Shard};
use crate::shards::subset::Subset;
use crate::source::{Directory, Found, Source, SourceFile, Version};
use crate::storage::Outcome;
use crate::storage::pool::JobSettings;

const READ_BY_RANGE: [Stored; 8] =
    [MdsWithChecksums, MdsWithoutAHash, LitData, Blocks, Megatron, JsonLines, Tar, Parquet];
const READ_WHOLE: [Stored; 3] = [MdsWithOnlyAHash, CompressedMds, CompressedJsonLines];

/// A directory that counts the bytes that are asked of it.
struct Counted(Directory, AtomicU64);

impl Source for Counted {
    fn root(&self) -> &Path {
        self.0.root()
    }

    fn identity(&self) -> u64 {
        self.0.identity()
    }

    fn is_mounted(&self) -> bool {
        true
    }

    fn find(&self, names: &[&str], interrupt: Interrupt) -> Vec<Result<Version>> {
        self.0.find(names, interrupt)
    }

    fn list(&self, is_wanted: &dyn Fn(&str) -> bool, interrupt: Interrupt) -> Result<Vec<Found>> {
        self.0.list(is_wanted, interrupt)
    }

    fn open<'a>(
        &'a self,
        file: &'a SourceFile,
        range: Range<u64>,
        interrupt: Interrupt<'a>,
    ) -> Result<Box<dyn Read + 'a>> {
        self.1.fetch_add(range.end - range.start, Relaxed);
        self.0.open(file, range, interrupt)
    }

    fn read_ranges(
        &self,
        ranges: &[(&SourceFile, Range<u64>)],
        interrupt: Interrupt,
    ) -> Result<Vec<Vec<u8>>> {
        self.1.fetch_add(ranges.iter().map(|(_, range)| range.end - range.start).sum(), Relaxed);
        self.0.read_ranges(ranges, interrupt)
    }
}

#[derive(Clone, Copy)]
enum Through {
    Cache,
    Pool { bytes: u64 },
}

const ROOMY_POOL: Through = Through::Pool { bytes: 64 << 20 };

struct Files(TempDir, Stored);

struct Reader {
    loader: ShardLoader,
    source: Arc<Counted>,
}

impl Files {
    fn new(stored: Stored) -> Self {
        let files = Self(TempDir::new().unwrap(), stored);
        std::fs::create_dir(files.0.path().join("data")).unwrap();
        stored.write(&files.0.path().join("data"));
        files
    }

    fn overwrite(&self, name: &str, at: u64, bytes: &[u8]) {
        let file = std::fs::File::options().write(true).open(self.0.path().join("data").join(name));
        file.unwrap().write_all_at(bytes, at).unwrap();
    }

    fn open(&self, through: Through) -> Reader {
        self.open_with(through, self.1.options())
    }

    fn open_with(&self, through: Through, options: Options) -> Reader {
        let source = Arc::new(Counted(Directory(self.0.path().join("data")), 0.into()));
        let cache = self.0.path().join("cache");
        let (copies, pool_bytes) = match through {
            Through::Cache => (Some(cache.clone()), 0),
            Through::Pool { bytes } => (None, bytes),
        };
        let local = Some((cache, copies));
        let spec = StreamSpec { source: source.clone(), local, built_on: None, options };
        let catalog = Catalog::open(&[spec], None, &Default::default(), &|| false).unwrap();
        let job = JobSettings {
            label: "extracts".into(),
            token: self.0.path().as_os_str().as_encoded_bytes().into(),
            shm_limit_bytes: Some(pool_bytes),
            disk_limit_bytes: Some(0),
        };
        Reader { loader: ShardLoader::new(catalog.into(), &job), source }
    }
}

impl Reader {
    fn attempt(&self, indices: Option<&[u32]>, effort: Effort) -> Result<Option<Shard>> {
        let subset = indices.map(|indices| Arc::new(Subset::new(indices.iter().copied())));
        let outcome = self.loader.load(&Request::new(0, subset), effort, &|| false)?;
        Ok(if let Outcome::Got(shard) = outcome { Some(shard) } else { None })
    }

    fn extract(&self, indices: impl IntoIterator<Item = u32>) -> Result<Shard> {
        self.attempt(Some(&Vec::from_iter(indices)), Effort::Anywhere).map(Option::unwrap)
    }

    fn whole(&self) -> Shard {
        self.loader.load_afresh(0, &|| false).unwrap()
    }

    /// Since the last call.
    fn bytes_read(&self) -> u64 {
        self.source.1.swap(0, Relaxed)
    }

    fn grain_bytes(&self) -> u64 {
        self.loader.catalog.streams[0].listing.grain_bytes()
    }
}

fn record(shard: &Shard, index: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    shard.append_record(index, &mut bytes).unwrap();
    bytes
}

fn assert_is_extract(extract: &Shard, indices: impl IntoIterator<Item = u32>, whole: &Shard) {
    let indices = Subset::new(indices).indices;
    assert_eq!(Vec::from_iter((0..SAMPLES).filter(|&index| extract.holds(index))), indices);
    assert!(indices.iter().all(|&index| record(extract, index) == record(whole, index)));
}

/// From one long run to many single samples.
fn random_runs(seed: u32) -> Vec<u32> {
    let (runs, longest) = [(1, 900), (3, 100), (9, 3), (300, 2)][seed as usize % 4];
    let run = |run: u32| {
        let start = random((seed, run)) as u32 % SAMPLES;
        start..SAMPLES.min(start + 1 + random((run, seed, "length")) as u32 % longest)
    };
    (0..runs).flat_map(run).collect()
}

#[test]
fn extracts_have_the_records_of_the_whole_shard() {
    for stored in READ_BY_RANGE.into_iter().chain(READ_WHOLE) {
        println!("{stored:?}");
        let files = Files::new(stored);
        let reader = files.open(Through::Cache);
        let whole = reader.whole();
        let edges = [vec![0], vec![SAMPLES - 1], vec![999, 1000], vec![0, MALFORMED_SAMPLE, 1999]];
        for indices in (0..12).map(random_runs).chain(edges) {
            let extract = reader.extract(indices.clone()).unwrap();
            assert!(extract.residence == Residence::Cache);
            assert_is_extract(&extract, indices, &whole);
        }
    }
}

#[test]
fn a_run_costs_its_own_bytes_and_a_grain_at_each_end() {
    for stored in READ_BY_RANGE {
        let files = Files::new(stored);
        let reader = files.open(Through::Cache);
        reader.bytes_read();
        reader.whole();
        let (whole, grain) = (reader.bytes_read(), reader.grain_bytes());
        assert!(grain < 300_000, "{stored:?} has grains of {grain} bytes");
        reader.extract(700..800).unwrap();
        let read = reader.bytes_read();
        assert!(read < whole / 17 + 2 * grain, "{stored:?}: {read} bytes of {whole}");
    }
}

#[test]
fn a_shard_is_read_whole_if_only_that_checks_it() {
    let named_hash = Options { hash: "xxh3_64".parse().ok(), ..Options::default() };
    let cases = READ_WHOLE.map(|stored| (stored, stored.options()));
    for (stored, options) in cases.into_iter().chain([(MdsWithChecksums, named_hash)]) {
        let files = Files::new(stored);
        let reader = files.open_with(Through::Cache, options);
        assert_eq!(reader.grain_bytes(), reader.loader.catalog.raw_bytes());
        reader.bytes_read();
        reader.extract(700..800).unwrap();
        let size = files.0.path().join("data").join(stored.name()).metadata().unwrap().len();
        assert_eq!(reader.bytes_read(), size, "{stored:?}");
    }
}

#[test]
fn a_parquet_footer_is_read_for_only_the_first_extract() {
    let files = Files::new(Parquet);
    let reader = files.open(ROOMY_POOL);
    reader.bytes_read();
    let [first, second] = [0, 1].map(|row| reader.extract([row]).map(|_| reader.bytes_read()));
    assert_eq!(first.unwrap() - second.unwrap(), 64 << 10);
}

#[test]
fn checksums_catch_damage_to_a_record_its_offset_or_its_checksum() {
    let record_at = Files::new(MdsWithChecksums).open(Through::Cache).whole().record(750).unwrap();
    for at in [record_at.end as u64 - 1, 4 * 751, 4 * (2002 + 750)] {
        let files = Files::new(MdsWithChecksums);
        files.overwrite("a.mds", at, &[1]);
        let reader = files.open(Through::Cache);
        assert!(reader.extract(0..700).is_ok());
        let error = reader.extract(700..800).err().unwrap();
        assert!(error.kind == Kind::Corrupt && error.to_string().contains("a.mds"), "{error}");
    }
}

#[test]
fn a_mapped_shard_checks_its_samples_from_its_tables() {
    let files = Files::new(MdsWithChecksums);
    let whole = files.open(ROOMY_POOL).whole();
    assert_eq!(whole.tables(), 0..whole.record(0).unwrap().start);
    files.overwrite("a.mds", whole.record(5).unwrap().start as u64 + 9, b"!");
    let mapped = files.open(ROOMY_POOL).attempt(None, Effort::Anywhere).unwrap().unwrap();
    assert_eq!(Vec::from_iter((0..SAMPLES).filter(|&at| mapped.check_sample(at).is_err())), [5]);
}

#[test]
fn without_a_hash_wrong_offsets_fail_only_their_samples() {
    let files = Files::new(MdsWithoutAHash);
    files.overwrite("a.mds", 4 * 751, &[0xff; 4]);
    let shard = files.open(Through::Cache).extract(700..800).unwrap();
    assert_eq!(Vec::from_iter((700..800).filter(|&at| shard.record(at).is_err())), [749, 750]);
}

#[test]
fn wrong_headers_and_tables_are_refused() {
    let megatron_offset = 34 + 4 * 2000 + 8 * 700;
    for (stored, name, at) in [(LitData, "a.bin", 0), (Megatron, "a.idx", megatron_offset)] {
        let files = Files::new(stored);
        files.overwrite(name, at, &[1]);
        let error = files.open(Through::Cache).extract([700]).err().unwrap();
        assert!(error.kind == Kind::Corrupt && error.to_string().contains(name), "{error}");
    }
}

#[test]
fn a_file_that_has_changed_is_refused() {
    for stored in READ_BY_RANGE {
        let files = Files::new(stored);
        let reader = files.open(Through::Cache);
        reader.extract(0..10).unwrap();
        // A file's time is kept in ticks.
        std::thread::sleep(std::time::Duration::from_millis(20));
        files.overwrite(stored.name(), 100_000, &[b'x'; 10]);
        assert!(reader.extract(10..100).is_err(), "{stored:?}");
    }
}

#[test]
fn the_pool_keeps_several_extracts_of_a_shard() {
    for stored in [CompressedMds, CompressedJsonLines, JsonLines, Parquet] {
        let files = Files::new(stored);
        // Too small for the whole shard.
        let reader = files.open(Through::Pool { bytes: 1 << 20 });
        let (whole, runs) = (reader.whole(), [0..100, 50..150].map(Vec::from_iter));
        let pooled = |run: &[u32]| reader.attempt(Some(run), Effort::OnlyIfPooled).unwrap();
        assert!(pooled(&runs[0]).is_none());
        std::thread::scope(|scope| {
            for run in &runs {
                scope.spawn(|| reader.extract(run.clone()).unwrap());
            }
        });
        reader.bytes_read();
        for run in runs {
            assert_is_extract(&pooled(&run).unwrap(), run, &whole);
        }
        assert_eq!(reader.bytes_read(), 0);
    }
}

#[test]
fn a_whole_shard_at_hand_is_not_read_again() {
    for through in [Through::Cache, ROOMY_POOL] {
        let files = Files::new(JsonLines);
        let reader = files.open(through);
        let whole = reader.attempt(None, Effort::Anywhere).unwrap().unwrap();
        reader.bytes_read();
        assert_is_extract(&reader.extract(700..800).unwrap(), 700..800, &whole);
        assert_eq!(reader.bytes_read(), 0);
    }
}

#[test]
fn a_pooled_shard_is_served_whole_if_its_extract_has_no_room() {
    let files = Files::new(JsonLines);
    let reader = files.open(Through::Pool { bytes: 5 << 20 });
    reader.attempt(None, Effort::Anywhere).unwrap();
    let served = reader.extract(0..1500).unwrap();
    assert!(served.residence == Residence::Pool && served.serves(None));
}

#[test]
fn the_last_resort_reads_only_what_is_asked_for() {
    let files = Files::new(Tar);
    let reader = files.open(Through::Pool { bytes: 0 });
    let whole = reader.whole();
    reader.bytes_read();
    let extract = reader.extract(700..800).unwrap();
    assert!(extract.residence == Residence::Private && reader.bytes_read() < 1 << 20);
    assert_is_extract(&extract, 700..800, &whole);
}
