//! The entries of `index.json`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Mds, column, text};
use crate::error::{Error, Flaw};
use crate::format::json::{JsonReader, without_position};
use crate::format::listing::check_inside;
use crate::format::{Listing, Part, ShardInfo};
use crate::io::hash::Algorithm;
use crate::layout::checksums::{SEED_NAME, Seed};
use crate::layout::schema::{Kind, Schema};
use crate::layout::{Layout, table_bytes};
use crate::source::FileInfo;

const VERSION: u64 = 2;
const FORMATS: [&str; 5] = ["mds", "json", "csv", "tsv", "xsv"];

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
    // Of text shards.
    columns: Option<&'a RawValue>,
    newline: Option<&'a RawValue>,
    separator: Option<&'a RawValue>,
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

/// What shmstream's own writer adds.
#[derive(Default, Deserialize)]
struct Extra {
    structure: Option<serde_json::Value>,
    /// For columns of bytes that came from another format, how that one decodes them.
    #[serde(default)]
    encodings: BTreeMap<String, String>,
}

pub struct Parser {
    version: Option<u64>,
    has_shards: bool,
    extra: Extra,
    listing: Listing,
    required_hash: Option<Algorithm>,
    /// By the text of their columns.
    known_schemas: FxHashMap<String, u32>,
    columns_text: String,
    entries: usize,
    /// The first reason why this index, though sound, cannot be used.
    refusal: Option<String>,
}

impl Parser {
    pub fn new(required_hash: Option<Algorithm>) -> Self {
        let (version, has_shards, extra, known_schemas, columns_text, entries, refusal) =
            Default::default();
        let listing = Listing::new(&Mds);
        Self {
            version,
            has_shards,
            extra,
            listing,
            required_hash,
            known_schemas,
            columns_text,
            entries,
            refusal,
        }
    }

    pub fn has_shards(&self) -> bool {
        self.has_shards
    }

    pub fn read(&mut self, reader: &mut JsonReader, key: &str) -> Result<(), Flaw> {
        match key {
            "version" => reader.value().map(|number| self.version = Some(number)),
            "shmstream" => reader.value().map(|extra| self.extra = extra),
            _ if std::mem::replace(&mut self.has_shards, true) => Err("it has two lists".into()),
            _ => reader.array(|reader| {
                let number = self.entries;
                let added = reader.borrowed(|text| text.parse()?.map(|e| self.add(e)).transpose());
                added.map_err(|flaw| format!("shard {number}: {flaw}"))
            }),
        }
    }

    pub fn finish(mut self, path: &Path) -> crate::Result<Listing> {
        self.listing.structure = self.extra.structure.map(|node| node.to_string());
        for column in self.listing.schemas.iter_mut().flatten() {
            if let (Kind::Bytes | Kind::Encoded, Some(own)) =
                (&column.kind, self.extra.encodings.get(&column.name))
            {
                (column.kind, column.encoding) = (Kind::Encoded, own.clone());
            }
        }
        let flaw = match self.version.filter(|_| self.has_shards) {
            Some(VERSION) => {
                let refused = |reason| Err(crate::format::refusal(path, reason));
                return self.refusal.map_or(Ok(self.listing), refused);
            }
            Some(version) => format!("its version is {version}, and only {VERSION} is known"),
            None => "not an MDS index: it lacks `shards` or `version`".into(),
        };
        Err(Error::corrupt(path, flaw))
    }

    fn add(&mut self, entry: Entry) -> Result<(), Flaw> {
        let (number, format) = (self.entries, &entry.format);
        self.entries += 1;
        if !FORMATS.contains(&&**format) {
            let reason = || {
                format!(
                    "shard {number} has the format {format:?}, and only {FORMATS:?} can be read"
                )
            };
            self.refusal.get_or_insert_with(reason);
            return Ok(());
        } else if entry.samples == 0 {
            return Ok(());
        }
        let part = Part { stored_bytes: entry.raw_data.bytes, ..Part::default() };
        let mut shard = entry.shard(self.schema_of(&entry)?, self.required_hash)?;
        shard.part = (format != "mds").then_some(&part);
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
        let Entry { column_names, column_encodings, column_sizes, .. } = *entry;
        let texts = [
            column_names,
            column_encodings,
            column_sizes,
            entry.columns,
            entry.newline,
            entry.separator,
        ]
        .map(|list| list.map_or("null", RawValue::get));
        self.columns_text.clear();
        self.columns_text.extend(texts.into_iter().chain([&*entry.format]));
        if let Some(&known) = self.known_schemas.get(&self.columns_text) {
            return Ok(known);
        }
        let [names, encodings, sizes, columns, newline, separator] = texts;
        let (schema, layout, dialect) = match &*entry.format {
            "mds" => (parse_schema([names, encodings, sizes])?, Layout::Mds, Vec::new()),
            format => {
                let mark = |text| parse_json(text).ok().filter(|mark: &String| !mark.is_empty());
                let newline = mark(newline).ok_or("it has no newline")?;
                let (pairs, separator): (Vec<_>, _) = match format {
                    "json" => (
                        parse_json::<BTreeMap<String, String>>(columns)?.into_iter().collect(),
                        None,
                    ),
                    _ => {
                        let own =
                            [("csv", ","), ("tsv", "\t")].into_iter().find(|(f, _)| *f == format);
                        let separator =
                            own.map(|(_, mark)| mark.into()).or_else(|| mark(separator));
                        let (names, encodings): (Vec<_>, Vec<_>) =
                            (parse_json(names)?, parse_json(encodings)?);
                        (
                            names.into_iter().zip(encodings).collect(),
                            Some(separator.ok_or("it has no separator")?),
                        )
                    }
                };
                let columns = pairs.iter().map(|(name, encoding)| text::column(name, encoding));
                let dialect = [newline].into_iter().chain(separator).collect();
                (columns.collect::<Result<_, _>>()?, Layout::Records, dialect)
            }
        };
        for column in &schema {
            self.listing.describe(format!("{}\0{}\0", column.name, column.encoding).as_bytes());
        }
        let number = self.listing.add_schema(schema, layout, dialect);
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
        if self.format == "mds" && table_bytes(samples) as u64 > bytes {
            return Err(format!("{samples} samples cannot fit in {bytes} bytes"));
        }
        let compressed =
            match (self.compression.as_ref().filter(|name| !name.is_empty()), &self.zip_data) {
                (Some(name), Some(file)) => {
                    Some((name.parse().map_err(|e: Error| e.to_string())?, file.file(hash)?))
                }
                _ => None,
            };
        // A user who names a hash asks for that one to be checked.
        let uses_checksums = self.format == "mds" && compressed.is_none() && hash.is_none();
        let seed = self.raw_data.hashes.get(SEED_NAME).filter(|_| uses_checksums);
        let malformed = || format!("its {SEED_NAME} is not 16 hexadecimal digits");
        let checksum_seed =
            seed.map(|hex| Seed::from_hex(hex).ok_or_else(malformed)).transpose()?;
        let raw = self.raw_data.file(hash)?;
        Ok(ShardInfo { samples, schema, raw, compressed, part: None, checksum_seed })
    }
}

impl FileEntry<'_> {
    fn file(&self, required: Option<Algorithm>) -> Result<FileInfo<'_>, Flaw> {
        check_inside(&self.basename)?;
        let hashes = self.hashes.iter();
        let known = hashes.filter_map(|(name, hex)| Some((name.parse().ok()?, &**hex)));
        let hash = known.filter(|(algorithm, _)| required.is_none_or(|r| r == *algorithm)).min();
        Ok(FileInfo { name: &self.basename, bytes: self.bytes, hash })
    }
}
