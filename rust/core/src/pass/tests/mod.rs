//! Real datasets on disk for the tests of the feed and the ring. Each sample holds its own id.

mod feed;
mod ring;

use std::fs;
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use super::feed::{Feed, Output};
use crate::batch::{Batch, CallerBuffer, Data};
use crate::catalog::Catalog;
use crate::catalog::stream_files::StreamSpec;
use crate::column::projection::{Projection, Request};
use crate::dataset::Dataset;
use crate::order::{
    Node, Order, Plan, Settings, Shape, Share, Shuffle, Stream, Tail, Version, Weight,
};
use crate::source::Directory;
use crate::storage::pool::JobSettings;

const SHARDS: u64 = 16;
const SHARD_LEN: u64 = 4096;
const SAMPLES: u64 = SHARDS * SHARD_LEN;
const BATCH_LEN: u64 = 256;
const BATCHES: u64 = SAMPLES / BATCH_LEN;
const BATCHES_PER_SHARD: u64 = SHARD_LEN / BATCH_LEN;
const TABLE_BYTES: u64 = 4 * (SHARD_LEN + 2);
const SHARD_BYTES: u64 = TABLE_BYTES + 8 * SHARD_LEN;

const SHUFFLED: Shuffle = Shuffle::Windows { block_len: Some(2 * SHARD_LEN) };
const ONLY_READER: Share = Share {
    rank: 0,
    world_size: 1,
    batch_size: BATCH_LEN,
    tail: Tail::Exact,
    worker: 0,
    workers: 1,
    turn_len: BATCH_LEN,
    skipped: 0,
};

/// Compressed shards go through the job's pool. The others are mapped where they lie.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stored {
    Plain,
    Compressed,
}

/// A directory of MDS shards.
struct Files(TempDir, Stored);

impl Files {
    fn new(stored: Stored) -> Self {
        let files = Self(TempDir::new().unwrap(), stored);
        let shards = Vec::from_iter((0..SHARDS).map(|shard| files.write_shard(shard)));
        let index = json!({"version": 2, "shards": shards});
        fs::write(files.0.path().join("index.json"), index.to_string()).unwrap();
        files
    }

    fn write_shard(&self, shard: u64) -> Value {
        let offsets = (0..=SHARD_LEN).map(|at| TABLE_BYTES + 8 * at);
        let table = [SHARD_LEN].into_iter().chain(offsets).flat_map(|n| (n as u32).to_le_bytes());
        let ids = (shard * SHARD_LEN..(shard + 1) * SHARD_LEN).flat_map(u64::to_le_bytes);
        let raw = Vec::from_iter(table.chain(ids));
        let zip = (self.1 == Stored::Compressed).then(|| zstd::encode_all(&*raw, 1).unwrap());
        fs::write(self.path(shard), zip.as_ref().unwrap_or(&raw)).unwrap();
        let entry = |ending: &str, bytes: &[u8]| {
            let (name, hash) = (format!("{shard}.{ending}"), format!("{:016x}", xxh3_64(bytes)));
            json!({"basename": name, "bytes": bytes.len(), "hashes": {"xxh3_64": hash}})
        };
        json!({
            "format": "mds",
            "samples": SHARD_LEN,
            "column_names": ["id"],
            "column_encodings": ["int64"],
            "column_sizes": [8],
            "compression": zip.as_ref().map(|_| "zstd"),
            "raw_data": entry("mds", &raw),
            "zip_data": zip.map(|zip| entry("zstd", &zip)),
        })
    }

    fn path(&self, shard: u64) -> PathBuf {
        let ending = if self.1 == Stored::Compressed { "zstd" } else { "mds" };
        self.0.path().join(format!("{shard}.{ending}"))
    }

    /// Changes a value in a plain shard, which only its hash can tell.
    fn damage(&self, shard: u64) {
        let file = fs::File::options().write(true).open(self.path(shard)).unwrap();
        file.write_all_at(&[0xff], SHARD_BYTES - 1).unwrap();
        // A file that may be newer than its dataset would be checked before it is read at all.
        std::thread::sleep(Duration::from_millis(50));
    }

    /// In a job of its own, with shared memory for so many shards, and no disk.
    fn open(&self, shards_in_memory: u64) -> Dataset {
        let source = Arc::new(Directory(self.0.path().into()));
        let spec = StreamSpec { source, local: None, built_on: None, options: Default::default() };
        let catalog = Catalog::open(&[spec], None, &Default::default(), &|| false).unwrap();
        let (operations, ragged) = Default::default();
        let request = Request { columns: None, operations, ragged, grouping: None };
        let projection = Projection::new(&catalog.schemas, request);
        let dataset = Dataset::new(catalog, projection.unwrap());
        dataset.join(job(shards_in_memory));
        dataset
    }
}

fn job(shards_in_memory: u64) -> JobSettings {
    let each = SHARD_BYTES.next_multiple_of(rustix::param::page_size() as u64);
    JobSettings {
        label: "test".into(),
        token: crate::sys::nonce().to_le_bytes().into(),
        shm_limit_bytes: Some(shards_in_memory * each),
        disk_limit_bytes: Some(0),
    }
}

fn epoch(dataset: &Dataset, shuffle: Shuffle) -> Settings {
    let selection = dataset.catalog.streams[0].whole.clone();
    let shape = Shape::new(Version::Second, &selection, shuffle, 1, Weight { own: 1, total: 1 });
    let stream = Stream {
        selection,
        number: 0,
        weight: SAMPLES,
        round_len: SAMPLES,
        round: 0,
        offset: 0,
        shape,
        later_shape: shape,
        salt: 0,
    };
    let (streams, is_shuffled) = (vec![stream], shuffle != Shuffle::Off);
    Settings {
        version: Version::Second,
        is_chained: false,
        streams,
        is_shuffled,
        seed: 9176,
        lanes: 1,
        turn_len: 1,
        positions: 0..SAMPLES,
    }
}

/// What a pass is to give, worked out from the order alone.
fn expected_ids(dataset: &Dataset, shuffle: Shuffle) -> Vec<u64> {
    let picks = Plan::new(Order::new(epoch(dataset, shuffle)), ONLY_READER).picks(0..SAMPLES);
    picks.into_iter().map(|pick| dataset.catalog.id_of(pick)).collect()
}

fn feed_of(dataset: &Dataset, settings: Settings, caller_allocates: bool) -> Feed {
    let output = Output::Batches { drop_last: false, caller_allocates };
    dataset
        .feed(
            settings,
            None,
            ONLY_READER,
            output,
            Node { ranks: 1, distinct_ranks: 1, world_size: 1 },
        )
        .unwrap()
        .0
}

/// The memory that a consumer supplies for one batch's ids.
struct Ids(Vec<u64>);

impl CallerBuffer for Ids {
    fn memory(&mut self) -> &mut [MaybeUninit<u8>] {
        unreachable!("the data has no byte strings")
    }

    fn array_memory(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

fn ids_in(batch: &Batch<Ids>) -> Vec<u64> {
    match &batch.columns[0].data {
        Data::Leased(lease) => bytemuck::pod_collect_to_vec(&lease[..8 * BATCH_LEN as usize]),
        Data::CallerArray(Ids(ids)) => ids.clone(),
        _ => panic!("the batch has not been filled"),
    }
}
