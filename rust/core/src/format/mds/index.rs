//! `index.json`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Component, Path};

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{column, header_bytes};
use crate::error::Error;
use crate::format::json::{JsonReader, without_position};
use crate::format::{FileInfo, Flaw, Listing, ShardInfo};
use crate::hash::Algorithm;
use crate::schema::{Kind, Schema};

const VERSION: u64 = 2;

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
    raw_data: FileEntry<'a>,
    zip_data: Option<FileEntry<'a>>,
}

#[derive(Deserialize)]
struct FileEntry<'a> {
    #[serde(borrow)]
    basename: Cow<'a, str>,
    bytes: u64,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

#[derive(Default)]
struct Parser {
    listing: Listing,
    required_hash: Option<Algorithm>,
    /// By the text of their columns.
    known_schemas: FxHashMap<String, u32>,
    columns_text: String,
    entries: usize,
    /// The first reason why this index, though sound, cannot be used.
    refusal: Option<String>,
}

pub fn parse(path: &Path, text: &mut dyn Read, hash: Option<Algorithm>) -> crate::Result<Listing> {
    let mut parser = Parser { required_hash: hash, ..Parser::default() };
    let (mut version, mut has_shards) = (None, false);
    let read = JsonReader::read_object(text, |reader, key| match key {
        "version" => reader.value().map(|number: u64| version = Some(number)),
        "shards" if std::mem::replace(&mut has_shards, true) => Err("it has two lists".into()),
        "shards" => reader.array(|reader| {
            let number = parser.entries;
            let added = reader.borrowed(|text| text.parse()?.map(|e| parser.add(e)).transpose());
            added.map_err(|flaw| format!("shard {number}: {flaw}"))
        }),
        _ => reader.skip(),
    });
    let flaw = match (read, version) {
        (Err(flaw), _) => format!("not a valid MDS index: {flaw}"),
        (_, Some(VERSION)) if has_shards => {
            let refused = |reason| Err(Error::config(format_args!("{}: {reason}", path.display())));
            return parser.refusal.map_or(Ok(parser.listing), refused);
        }
        (_, Some(version)) if has_shards => {
            format!("its version is {version}, and only {VERSION} is known")
        }
        _ => "not an MDS index: it lacks `shards` or `version`".into(),
    };
    Err(Error::corrupt(path, flaw))
}

impl Parser {
    fn add(&mut self, entry: Entry) -> Result<(), Flaw> {
        let (number, format) = (self.entries, &entry.format);
        self.entries += 1;
        if format != "mds" {
            let reason = || {
                format!("shard {number} has the format {format:?}, and only \"mds\" can be read")
            };
            self.refusal.get_or_insert_with(reason);
            return Ok(());
        } else if entry.samples == 0 {
            return Ok(());
        }
        let shard = entry.shard(self.schema_of(&entry)?, self.required_hash)?;
        if let (Some(hash), FileInfo { name, hash: None, .. }) =
            (self.required_hash, shard.stored())
        {
            self.refusal.get_or_insert_with(|| {
                let hash = hash.name();
                format!("it lists no {hash} hash for {name}: choose one that it lists, or omit validate_hash")
            });
        }
        self.listing.push(shard);
        entry.raw_data.hashes.values().for_each(|hex| self.listing.describe(hex.as_bytes()));
        Ok(())
    }

    fn schema_of(&mut self, entry: &Entry) -> Result<u32, Flaw> {
        let columns = [entry.column_names, entry.column_encodings, entry.column_sizes]
            .map(|list| list.map_or("null", RawValue::get));
        self.columns_text.clear();
        self.columns_text.extend(columns);
        if let Some(&known) = self.known_schemas.get(&self.columns_text) {
            return Ok(known);
        }
        let (schema, number) = (parse_schema(columns)?, self.listing.schemas.len() as u32);
        for column in &schema {
            self.listing.describe(format!("{}\0{}\0", column.name, column.encoding).as_bytes());
        }
        self.listing.schemas.push(schema);
        self.known_schemas.insert(self.columns_text.clone(), number);
        Ok(number)
    }
}

fn parse_json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Flaw> {
    serde_json::from_str(text).map_err(without_position)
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
    fn shard(&self, schema: u32, hash: Option<Algorithm>) -> Result<ShardInfo<'_>, Flaw> {
        let (samples, bytes) = (self.samples, self.raw_data.bytes);
        if bytes > u64::from(u32::MAX) {
            return Err(format!("it claims {bytes} bytes, and an MDS shard is below 4 GiB"));
        }
        if header_bytes(samples) as u64 > bytes {
            return Err(format!("{samples} samples cannot fit in {bytes} bytes"));
        }
        let compressed =
            match (self.compression.as_ref().filter(|name| !name.is_empty()), &self.zip_data) {
                (Some(name), Some(file)) => {
                    Some((name.parse().map_err(|e: Error| e.to_string())?, file.file(hash)?))
                }
                _ => None,
            };
        Ok(ShardInfo { samples, schema, raw: self.raw_data.file(hash)?, compressed })
    }
}

impl FileEntry<'_> {
    fn file(&self, required: Option<Algorithm>) -> Result<FileInfo<'_>, Flaw> {
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let path = Path::new(&*self.basename);
        if !path.components().all(is_inside) || path.file_name().is_none() {
            return Err(format!("the file name {:?} leads outside the dataset", self.basename));
        }
        let hashes = self.hashes.iter();
        let known = hashes.filter_map(|(name, hex)| Some((name.parse().ok()?, &**hex)));
        let hash = known.filter(|(algorithm, _)| required.is_none_or(|r| r == *algorithm)).min();
        Ok(FileInfo { name: &self.basename, bytes: self.bytes, hash })
    }
}
