//! What an index says, in a few dozen bytes per shard.

use std::ops::Range;
use std::path::{Component, Path};

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed, xxh3_128};

use super::Format;
use super::marks::Mark;
use crate::error::Flaw;
use crate::io::compression::Compression;
use crate::io::hash::Algorithm;
use crate::layout::Layout;
use crate::layout::checksums::Seed;
use crate::layout::schema::Schema;
use crate::source::{FileInfo, SourceFile, Version, ranges};

/// Bounds the time to list files that each have another schema.
const RECENT_SCHEMAS: usize = 64;

#[derive(Clone, Copy)]
pub struct ShardInfo<'a> {
    pub samples: u32,
    /// An index into the schemas of its listing or catalog.
    pub schema: u32,
    pub raw: FileInfo<'a>,
    pub compressed: Option<(Compression, FileInfo<'a>)>,
    /// With one, `raw.bytes` is not the file's size, and is an estimate unless it is a slice.
    pub part: Option<&'a Part>,
    /// Present if its samples have checksums that may stand in for the file's hash.
    pub checksum_seed: Option<Seed>,
}

/// How a shard is made that is not simply a file's content.
#[derive(Clone, Default)]
pub struct Part {
    /// Whether the shard is the bytes of `span` as they are. Otherwise its format rewrites it.
    pub is_slice: bool,
    /// The bytes of its file, or what else the format counts.
    pub span: Range<u64>,
    /// The line, row or document that it begins with in its file.
    pub first: u64,
    pub stored_bytes: u64,
    /// Its files among those that the listing has noted. None if an index names the file.
    pub files: Range<u32>,
    /// Of those files' names and versions.
    pub tag: u128,
    pub(super) marks: Box<[Mark]>,
}

impl Part {
    pub fn is_rewritten(&self) -> bool {
        !self.is_slice
    }
}

impl<'a> ShardInfo<'a> {
    /// A whole file that is not compressed.
    pub(super) fn plain(raw: FileInfo<'a>, schema: u32, samples: u32) -> Self {
        Self { samples, schema, raw, compressed: None, part: None, checksum_seed: None }
    }

    /// The file that the writer stored.
    pub fn stored(&self) -> FileInfo<'a> {
        self.compressed.map_or(self.raw, |(_, file)| file)
    }

    /// How to decode the file that was found, and what the index says of it.
    pub fn as_found(&self, is_compressed: bool) -> (Option<Compression>, FileInfo<'a>) {
        let compressed = self.compressed.filter(|_| is_compressed);
        compressed.map_or((None, self.raw), |(compression, file)| (Some(compression), file))
    }

    pub fn needs_decoding(&self) -> bool {
        self.compressed.is_some() || self.part.is_some_and(Part::is_rewritten)
    }

    /// Whether reading these runs of samples by range costs less than reading the whole shard,
    /// going by the mean size of a sample.
    pub fn is_cheaper_by_range(&self, file: &SourceFile, runs: &[Range<u32>]) -> bool {
        let sample_bytes = self.raw.bytes.div_ceil(self.samples.into());
        let place = |index: u32| sample_bytes.saturating_mul(index.into());
        let spans = runs.iter().map(|run| place(run.start)..place(run.end));
        ranges::is_cheaper(file, spans, self.raw.bytes)
    }

    /// Whether only a hash that needs the whole file keeps it from being read by range.
    pub fn can_learn_checksums(&self) -> bool {
        self.has_open_table() && self.raw.hash.is_some() && self.checksum_seed.is_none()
    }

    /// Whether it is a whole file with a table, from which single samples can be read.
    pub fn has_open_table(&self) -> bool {
        self.compressed.is_none() && self.part.is_none()
    }
}

pub struct Listing {
    pub format: &'static dyn Format,
    pub schemas: Vec<Schema>,
    /// For each schema.
    pub layouts: Vec<Layout>,
    /// For each schema, what else its format needs to know.
    pub(super) dialects: Vec<Vec<String>>,
    /// How a sample's columns are nested, as `shmstream._columns._structure` takes it.
    pub structure: Option<String>,
    /// Of a folder, by label.
    pub classes: Vec<String>,
    /// The bytes of a name that come before its class.
    pub(super) class_start: usize,
    /// Either none or one for each shard.
    parts: Vec<Option<Part>>,
    /// The files that were found without an index: where each name ends, and its write tag.
    files: Vec<(usize, u64)>,
    file_names: String,
    /// Only those that hold a sample.
    shards: Vec<Packed>,
    /// Each shard's names and hashes, back to back.
    text: String,
    pub raw_bytes: u64,
    pub largest_raw_bytes: u64,
    /// Whether any shard is compressed or rewritten.
    pub needs_decoding: bool,
    pub lacks_hashes: bool,
    digest: Xxh3,
    survey_digest: Option<u64>,
}

struct Packed {
    samples: u32,
    schema: u32,
    compression: Option<Compression>,
    checksum_seed: Option<Seed>,
    /// The rest is for the raw file and then the compressed one.
    bytes: [u64; 2],
    algorithms: [Option<Algorithm>; 2],
    /// Where each name and hash ends in the text, which is smaller than its index.
    text_ends: [[u32; 2]; 2],
}

impl Listing {
    pub(super) fn new(format: &'static dyn Format) -> Self {
        Self {
            format,
            schemas: Vec::new(),
            layouts: Vec::new(),
            dialects: Vec::new(),
            structure: None,
            classes: Vec::new(),
            class_start: 0,
            parts: Vec::new(),
            files: Vec::new(),
            file_names: String::new(),
            shards: Vec::new(),
            text: String::new(),
            raw_bytes: 0,
            largest_raw_bytes: 0,
            needs_decoding: false,
            lacks_hashes: false,
            digest: Xxh3::new(),
            survey_digest: None,
        }
    }

    pub(super) fn add_schema(
        &mut self,
        schema: Schema,
        layout: Layout,
        dialect: Vec<String>,
    ) -> u32 {
        self.schemas.push(schema);
        self.layouts.push(layout);
        self.dialects.push(dialect);
        self.schemas.len() as u32 - 1
    }

    /// The number of that schema, which is added if it is not among the latest.
    pub(super) fn schema_number(&mut self, schema: &Schema, layout: Layout) -> u32 {
        let mut known = (0..self.schemas.len()).rev().take(RECENT_SCHEMAS);
        let found = known.find(|&n| self.schemas[n] == *schema && self.layouts[n] == layout);
        found.map_or_else(|| self.add_schema(schema.clone(), layout, Vec::new()), |n| n as u32)
    }

    /// Notes the versions of files that no index vouches for, and gives a part that is made of them.
    pub(super) fn note<'a>(
        &mut self,
        files: impl IntoIterator<Item = (&'a str, &'a Version)>,
        nonce: u64,
    ) -> Part {
        let (first, mut tag) = (self.files.len() as u32, 0);
        for (name, version) in files {
            self.file_names.push_str(name);
            self.files.push((self.file_names.len(), version.write_tag));
            let doubt = u128::from(version.is_vague) * u128::from(nonce);
            tag =
                xxh3_128(bytemuck::bytes_of(&[tag, xxh3_128(name.as_bytes()), version.tag, doubt]));
        }
        Part { files: first..self.files.len() as u32, tag, ..Part::default() }
    }

    /// The name and the write tag of a file that was noted.
    pub fn file(&self, number: u32) -> (&str, u64) {
        let start = number.checked_sub(1).map_or(0, |before| self.files[before as usize].0);
        let (end, tag) = self.files[number as usize];
        (&self.file_names[start..end], tag)
    }

    /// Differs if a noted file does.
    pub fn files_hash(&self) -> u64 {
        let mut hasher = Xxh3::new();
        hasher.update(self.file_names.as_bytes());
        self.files.iter().for_each(|(_, tag)| hasher.update(&tag.to_le_bytes()));
        hasher.digest()
    }

    /// Adds a shard that is a part of a file, unless it is empty.
    pub(super) fn push_part(
        &mut self,
        name: &str,
        schema: u32,
        samples: u32,
        bytes: u64,
        part: Part,
    ) {
        if samples > 0 {
            let raw = FileInfo { name, bytes, hash: None };
            self.push(ShardInfo { part: Some(&part), ..ShardInfo::plain(raw, schema, samples) });
        }
    }

    pub(super) fn push(&mut self, shard: ShardInfo) {
        if shard.part.is_some() || !self.parts.is_empty() {
            self.parts.resize(self.shards.len(), None);
            self.parts.push(shard.part.cloned());
        }
        let absent = FileInfo { name: "", bytes: 0, hash: None };
        let files = [shard.raw, shard.compressed.map_or(absent, |(_, file)| file)];
        let mut append = |text| {
            self.text.push_str(text);
            self.text.len() as u32
        };
        self.shards.push(Packed {
            samples: shard.samples,
            schema: shard.schema,
            compression: shard.compressed.map(|(compression, _)| compression),
            checksum_seed: shard.checksum_seed,
            bytes: files.map(|file| file.bytes),
            algorithms: files.map(|file| file.hash.map(|(algorithm, _)| algorithm)),
            text_ends: files.map(|f| [f.name, f.hash.map_or("", |(_, hex)| hex)].map(&mut append)),
        });
        self.raw_bytes = self.raw_bytes.saturating_add(shard.raw.bytes);
        self.largest_raw_bytes = self.largest_raw_bytes.max(shard.raw.bytes);
        self.lacks_hashes |= shard.stored().hash.is_none();
        self.needs_decoding |= shard.needs_decoding();
        self.describe(&shard.samples.to_le_bytes());
        self.describe(&shard.part.map_or(shard.raw.bytes, |part| part.stored_bytes).to_le_bytes());
    }

    /// Adds to the digest something that the index says of the data's content.
    pub(super) fn describe(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
    }

    /// The same for the same data, whatever its files are called. Checkpoints store it.
    pub fn digest(&self) -> u64 {
        self.digest.digest()
    }

    /// Adds the hash of what the survey of the next piece has read.
    pub(super) fn note_surveyed(&mut self, digest: u64) {
        let before = self.survey_digest.unwrap_or(0);
        self.survey_digest = Some(xxh3_64_with_seed(&digest.to_le_bytes(), before));
    }

    /// A hash of what the surveys have read, wherever the files lie and whatever they are called:
    /// JSON Lines and compressed tar files whole, the names and sizes in plain tar files, and
    /// Parquet's footers. `None` for the other formats.
    pub fn survey_digest(&self) -> Option<u64> {
        self.survey_digest
    }

    /// About the smallest piece of a shard, in decoded bytes, that can be read alone and still be
    /// checked as well as the whole. The order depends on it, so where the data lies plays no part.
    pub fn grain_bytes(&self) -> u64 {
        let grain_bytes = |number| {
            let info = self.shard(number);
            info.raw.bytes.div_ceil(self.grains(&info).into())
        };
        let total = (0..self.shard_count()).map(grain_bytes).fold(0, u64::saturating_add);
        total.div_ceil(self.shard_count().max(1) as u64).max(1)
    }

    /// Into how many such pieces a shard falls.
    pub fn grains(&self, info: &ShardInfo) -> u32 {
        let needs_whole_hash = info.raw.hash.is_some() && info.checksum_seed.is_none();
        match info.part {
            Some(part) if part.is_rewritten() => {
                self.format.grains(part, info.samples).unwrap_or(1)
            }
            _ if info.compressed.is_some() || needs_whole_hash => 1,
            _ => info.samples,
        }
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    pub fn sizes(&self) -> impl Iterator<Item = u32> {
        self.shards.iter().map(|shard| shard.samples)
    }

    pub fn shard(&self, number: usize) -> ShardInfo<'_> {
        let Packed { samples, schema, compression, checksum_seed, bytes, algorithms, text_ends } =
            self.shards[number];
        let mut start =
            number.checked_sub(1).map_or(0, |before| self.shards[before].text_ends[1][1]);
        let [raw, compressed] = [0, 1].map(|file| {
            let [name, hex] = text_ends[file]
                .map(|end| &self.text[std::mem::replace(&mut start, end) as usize..end as usize]);
            FileInfo { name, bytes: bytes[file], hash: algorithms[file].map(|found| (found, hex)) }
        });
        let compressed = compression.map(|kind| (kind, compressed));
        let part = self.parts.get(number).and_then(Option::as_ref);
        ShardInfo { samples, schema, raw, compressed, part, checksum_seed }
    }
}

/// For a name that an index gives.
pub(super) fn check_inside(name: &str) -> Result<(), Flaw> {
    let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    match Path::new(name).components().all(is_inside) && Path::new(name).file_name().is_some() {
        true => Ok(()),
        false => Err(format!("the file name {name:?} leads outside the dataset")),
    }
}
