//! `index.json`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Component, Path};

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{column, header_bytes};
use crate::error::Error;
use crate::format::{FileInfo, Flaw, Listing, ShardInfo};
use crate::hash::Algorithm;
use crate::schema::{Kind, Schema};

const VERSION: u64 = 2;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Deserialize)]
struct Index<'a> {
    version: u64,
    #[serde(borrow)]
    shards: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    format: Cow<'a, str>,
    samples: u32,
    compression: Option<String>,
    // Kept as text: most shards repeat one schema, which is then parsed once.
    column_names: Option<&'a RawValue>,
    column_encodings: Option<&'a RawValue>,
    column_sizes: Option<&'a RawValue>,
    raw_data: FileEntry,
    zip_data: Option<FileEntry>,
}

#[derive(Deserialize)]
struct FileEntry {
    basename: String,
    bytes: u64,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

pub fn parse(path: &Path, text: &[u8], hash: Option<Algorithm>) -> crate::Result<Listing> {
    let index: Index =
        serde_json::from_slice(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text))
            .map_err(|cause| Error::corrupt(path, format_args!("not an MDS index: {cause}")))?;
    if index.version != VERSION {
        let problem = format_args!("its version is {}, and only {VERSION} is known", index.version);
        return Err(Error::corrupt(path, problem));
    }
    let mut listing =
        Listing { schemas: Vec::new(), shards: Vec::with_capacity(index.shards.len()) };
    let mut known_schemas = FxHashMap::default();
    for (number, entry) in index.shards.iter().enumerate() {
        let flawed = |flaw: Flaw| Error::corrupt(path, format_args!("shard {number}: {flaw}"));
        let entry: Entry = parse_json(entry.get()).map_err(flawed)?;
        if entry.format != "mds" {
            let (path, format) = (path.display(), entry.format);
            return Err(Error::config(format_args!(
                "{path}: shard {number} has the format {format:?}, and only \"mds\" can be read"
            )));
        }
        if entry.samples == 0 {
            continue;
        }
        let columns = [entry.column_names, entry.column_encodings, entry.column_sizes]
            .map(|list| list.map_or("null", RawValue::get));
        let schema = *known_schemas.entry(columns).or_insert(listing.schemas.len());
        if schema == listing.schemas.len() {
            listing.schemas.push(parse_schema(columns).map_err(flawed)?);
        }
        let shard = entry.into_shard(schema as u32, hash).map_err(flawed)?;
        let stored = shard.compressed.as_ref().map_or(&shard.raw, |(_, file)| file);
        if let (Some(hash), None) = (hash, &stored.hash) {
            return Err(Error::config(format_args!(
                "{} lists no {} hash for {}: choose one that it lists, or omit validate_hash",
                path.display(),
                hash.name(),
                stored.name
            )));
        }
        listing.shards.push(shard);
    }
    Ok(listing)
}

fn parse_json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Flaw> {
    // The position is within this fragment, and would mislead.
    serde_json::from_str(text).map_err(|cause| {
        let message = cause.to_string();
        message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem).into()
    })
}

fn parse_schema([names, encodings, sizes]: [&str; 3]) -> Result<Schema, Flaw> {
    let names: Vec<String> = parse_json(names).map_err(|flaw| format!("column_names: {flaw}"))?;
    let encodings: Vec<String> =
        parse_json(encodings).map_err(|flaw| format!("column_encodings: {flaw}"))?;
    let sizes: Vec<Option<u32>> =
        parse_json(sizes).map_err(|flaw| format!("column_sizes: {flaw}"))?;
    if names.len() != encodings.len() || names.len() != sizes.len() {
        return Err("its column names, encodings and sizes differ in number".into());
    }
    if names.is_empty() {
        return Err("it has no columns".into());
    }
    let mut seen = std::collections::BTreeSet::new();
    let columns = names.iter().zip(encodings).zip(sizes).map(|((name, encoding), size)| {
        let (mut column, size) = (column(name, &encoding)?, size.map(|size| size as usize));
        if !seen.insert(name) {
            return Err(format!("it has two columns named {name:?}"));
        } else if column.kind == Kind::Encoded {
            column.fixed_bytes = size;
        } else if column.fixed_bytes != size {
            return Err(format!(
                "the size of column {name:?} does not fit its encoding, {encoding}"
            ));
        }
        Ok(column)
    });
    columns.collect()
}

impl Entry<'_> {
    fn into_shard(self, schema: u32, hash: Option<Algorithm>) -> Result<ShardInfo, Flaw> {
        let (samples, bytes) = (self.samples, self.raw_data.bytes);
        if bytes > u64::from(u32::MAX) {
            return Err(format!("it claims {bytes} bytes, and an MDS shard is below 4 GiB"));
        }
        if header_bytes(samples) as u64 > bytes {
            return Err(format!("{samples} samples cannot fit in {bytes} bytes"));
        }
        let compressed = match (self.compression.filter(|name| !name.is_empty()), self.zip_data) {
            (Some(name), Some(file)) => {
                Some((name.parse().map_err(|e: Error| e.to_string())?, file.into_file(hash)?))
            }
            _ => None,
        };
        Ok(ShardInfo { samples, schema, raw: self.raw_data.into_file(hash)?, compressed })
    }
}

impl FileEntry {
    fn into_file(self, required: Option<Algorithm>) -> Result<FileInfo, Flaw> {
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(&self.basename).components().all(is_inside) {
            return Err(format!("the file name {:?} leads outside the dataset", self.basename));
        }
        let hashes = self.hashes.into_iter();
        let known = hashes.filter_map(|(name, hex)| Some((name.parse().ok()?, hex.into())));
        let hash = known.filter(|(algorithm, _)| required.is_none_or(|r| r == *algorithm)).min();
        Ok(FileInfo { name: self.basename.into(), bytes: self.bytes, hash })
    }
}
