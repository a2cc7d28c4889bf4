//! One shard of about 4 MB in each format, with samples of random sizes.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, ListArray, RecordBatch, StringArray};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::format::{Options, mds};
use crate::layout::schema::Dtype;

pub const SAMPLES: u32 = 2000;
/// Its text is not JSON.
pub const MALFORMED_SAMPLE: u32 = 1500;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    MdsWithChecksums,
    MdsWithOnlyAHash,
    MdsWithoutAHash,
    CompressedMds,
    LitData,
    Blocks,
    Megatron,
    JsonLines,
    CompressedJsonLines,
    Tar,
    Parquet,
}

pub fn random(key: impl std::fmt::Debug) -> u64 {
    xxh3_64(format!("{key:?}").as_bytes())
}

/// Of an even length.
fn text(sample: u32) -> String {
    format!("{:016x}", random(sample)).repeat(1 + random((sample, "length")) as usize % 250)
}

fn words(numbers: impl IntoIterator<Item = usize>) -> Vec<u8> {
    numbers.into_iter().flat_map(|number| (number as u32).to_le_bytes()).collect()
}

/// Where each of these begins when they are joined from `start` on, and where the last ends.
fn bounds(start: usize, lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let ends = lengths.scan(start, |end, len| Some(std::mem::replace(end, *end + len) + len));
    [start].into_iter().chain(ends).collect()
}

impl Stored {
    /// The name of the file with the samples.
    pub fn name(self) -> &'static str {
        match self {
            Self::Blocks | Self::Megatron | Self::LitData => "a.bin",
            Self::JsonLines => "a.jsonl",
            Self::CompressedJsonLines => "a.jsonl.zst",
            Self::Tar => "a.tar",
            Self::Parquet => "a.parquet",
            _ => "a.mds",
        }
    }

    pub fn options(self) -> Options {
        let (block_len, dtype) = (self == Self::Blocks).then_some((900, Dtype::U16)).unzip();
        Options { block_len, dtype, is_tolerant: true, decodes: true, ..Options::default() }
    }

    pub fn write(self, root: &Path) {
        let (path, texts) = (&root.join(self.name()), Vec::from_iter((0..SAMPLES).map(text)));
        match self {
            Self::LitData => write_litdata(path, &texts),
            Self::Blocks => fs::write(path, &texts.concat()[..1800 * SAMPLES as usize]).unwrap(),
            Self::Megatron => write_megatron(path, &texts),
            Self::JsonLines => fs::write(path, lines(&texts)).unwrap(),
            Self::CompressedJsonLines => {
                fs::write(path, zstd::encode_all(lines(&texts).as_bytes(), 1).unwrap()).unwrap();
            }
            Self::Tar => write_tar(path, &texts),
            Self::Parquet => write_parquet(path, &texts),
            _ => self.write_mds(path, &texts),
        }
    }

    fn write_mds(self, path: &Path, texts: &[String]) {
        let schema = vec![mds::column("text", "str").unwrap()];
        let adds_checksums = self == Self::MdsWithChecksums;
        let mut builder = mds::ShardBuilder::new(schema, Vec::new(), None, adds_checksums, vec![]);
        for text in texts {
            assert!(builder.push(&[[text.as_bytes(), &[]]]).unwrap());
        }
        let compression = (self == Self::CompressedMds).then_some("zstd");
        let hash = (self != Self::MdsWithoutAHash).then(|| "xxh3_64".parse().unwrap());
        let shard =
            builder.finish(compression.map(|name| name.parse().unwrap()), hash.as_slice()).unwrap();
        fs::write(path, [shard.head, shard.samples].concat()).unwrap();
        let entry = |mds::FileRecord { bytes, hashes }| {
            let hashes = std::collections::BTreeMap::from_iter(hashes);
            json!({"basename": self.name(), "bytes": bytes, "hashes": hashes})
        };
        let shard = json!({
            "format": "mds",
            "samples": SAMPLES,
            "column_names": ["text"],
            "column_encodings": ["str"],
            "column_sizes": [null],
            "compression": compression,
            "raw_data": entry(shard.raw),
            "zip_data": shard.compressed.map(entry),
        });
        let index = json!({"version": 2, "shards": [shard]});
        fs::write(path.with_file_name("index.json"), index.to_string()).unwrap();
    }
}

/// Every seventh is followed by a blank one.
fn lines(texts: &[String]) -> String {
    let line = |(text, sample): (&String, u32)| match sample {
        MALFORMED_SAMPLE => "{\n".into(),
        _ => format!("{}\r\n{}", json!({"text": text}), if sample % 7 == 0 { "\n" } else { "" }),
    };
    texts.iter().zip(0..).map(line).collect()
}

fn write_litdata(path: &Path, texts: &[String]) {
    let offsets = bounds(4 * (texts.len() + 2), texts.iter().map(|text| 4 + text.len()));
    let mut chunk = words([texts.len()].into_iter().chain(offsets));
    texts.iter().for_each(|text| chunk.extend(words([text.len()]).into_iter().chain(text.bytes())));
    let spec = json!([1, {"type": null, "context": null, "children_spec": []}]).to_string();
    let index = json!({
        "chunks": [{"filename": "a.bin", "chunk_size": SAMPLES, "chunk_bytes": chunk.len()}],
        "config": {"data_format": ["str"], "data_spec": spec, "item_loader": "PyTreeLoader"},
    });
    fs::write(path, chunk).unwrap();
    fs::write(path.with_file_name("index.json"), index.to_string()).unwrap();
}

fn write_megatron(path: &Path, texts: &[String]) {
    let mut index = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0\x08".to_vec();
    index.extend([u64::from(SAMPLES), 0].map(u64::to_le_bytes).as_flattened());
    index.extend(words(texts.iter().map(|text| text.len() / 2)));
    let offsets = bounds(0, texts.iter().map(String::len));
    index.extend(offsets[..texts.len()].iter().flat_map(|&at| (at as u64).to_le_bytes()));
    fs::write(path, texts.concat()).unwrap();
    fs::write(path.with_extension("idx"), index).unwrap();
}

/// Two archives that were joined with `cat`. Only some samples have a label.
fn write_tar(path: &Path, texts: &[String]) {
    let mut joined = Vec::new();
    for (part, texts) in texts.chunks(texts.len() / 2).enumerate() {
        let mut archive = tar::Builder::new(&mut joined);
        for (number, text) in texts.iter().enumerate() {
            let members = [("txt", &**text), ("cls", "7")];
            for (field, content) in &members[..1 + number % 2] {
                let mut header = tar::Header::new_ustar();
                header.set_size(content.len() as u64);
                let name = format!("{part}/{number}.{field}");
                archive.append_data(&mut header, name, content.as_bytes()).unwrap();
            }
        }
        archive.into_inner().unwrap();
        joined.resize(joined.len().next_multiple_of(10240), 0);
    }
    fs::write(path, joined).unwrap();
}

/// With small pages, a dictionary, lists and nulls.
fn write_parquet(path: &Path, texts: &[String]) {
    let list = |n: i32| (n % 11 > 0).then(|| (n..n + n % 5).map(Some));
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>((0..SAMPLES as i32).map(list));
    let columns: [(_, ArrayRef); 2] =
        [("text", Arc::new(StringArray::from_iter_values(texts))), ("list", Arc::new(lists))];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let settings = WriterProperties::builder()
        .set_max_row_group_row_count(Some(125))
        .set_dictionary_page_size_limit(50_000)
        .set_write_batch_size(10)
        .set_data_page_row_count_limit(10);
    let file = File::create(path).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(settings.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}
