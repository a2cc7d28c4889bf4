//! LitData's `index.json`.

use serde::Deserialize;

use super::{LitData, chunk, columns, packed_stem};
use crate::error::{Error, Flaw, Interrupt, Result};
use crate::format::json::JsonReader;
use crate::format::listing::check_inside;
use crate::format::parquet::Parquet;
use crate::format::survey::Piece;
use crate::format::{Format, Listing, Opening, Part, ShardInfo, Unindexed, refusal, tokens};
use crate::layout::schema::{ArrayType, Kind, Schema};
use crate::layout::{Layout, records, table_bytes};
use crate::source::{FileInfo, Found, SourceFile};

/// A guess, for the room that a compressed chunk will take.
const USUAL_RATIO: u64 = 2;

#[derive(Default)]
pub struct Index {
    chunks: Option<Vec<Chunk>>,
    config: Option<Config>,
}

#[derive(Deserialize)]
struct Chunk {
    filename: String,
    chunk_size: u32,
    chunk_bytes: u64,
    dim: Option<u64>,
}

#[derive(Default, Deserialize)]
struct Config {
    data_format: Option<Vec<String>>,
    data_spec: Option<String>,
    item_loader: Option<String>,
    compression: Option<String>,
    compression_level: Option<String>,
    encryption: Option<serde_json::Value>,
}

impl Index {
    pub fn has_chunks(&self) -> bool {
        self.chunks.is_some()
    }

    pub fn read(&mut self, reader: &mut JsonReader, key: &str) -> std::result::Result<(), Flaw> {
        if key == "config" {
            // An MDS index may have anything under that name.
            return reader.value().map(|json| self.config = serde_json::from_value(json).ok());
        }
        let chunks = self.chunks.insert(Vec::new());
        reader.array(|reader| {
            let number = chunks.len();
            let chunk: Chunk = reader.value().map_err(|flaw| format!("chunk {number}: {flaw}"))?;
            check_inside(&chunk.filename)?;
            chunks.extend((chunk.chunk_size > 0).then_some(chunk));
            Ok(())
        })
    }

    pub fn list(self, opening: &Opening, interrupt: Interrupt) -> Result<Listing> {
        let (chunks, mut listing) = (self.chunks.unwrap_or_default(), Listing::new(&LitData));
        let path = opening.source.root().join("index.json");
        let Some(first) = chunks.first() else { return Ok(listing) };
        let config = self.config.ok_or_else(|| Error::corrupt(&path, "it has no valid config"))?;
        let is_open = |chunk: &&Chunk| packed_stem(&chunk.filename).is_none();
        let find_all = || {
            let names: Vec<_> =
                chunks.iter().filter(is_open).map(|chunk| &*chunk.filename).collect();
            SourceFile::find_all(&opening.source, &names, interrupt).into_iter()
        };
        let has_tokens = match config.item_loader.as_deref() {
            _ if opening.options.hash.is_some() => {
                return Err(refusal(&path, "LitData records no hashes: omit validate_hash"));
            }
            _ if config.encryption.is_some() => {
                let remedy = "Read it with LitData, and write the samples with shmstream.optimize";
                return Err(refusal(&path, "its chunks are encrypted").advising(remedy));
            }
            Some("ParquetLoader") => {
                let found =
                    |file: SourceFile| Found { name: (*file.name).into(), version: file.version };
                let files = find_all().map(|file| file.map(found)).collect::<Result<_>>()?;
                return Parquet.list(files, opening, interrupt);
            }
            Some("PyTreeLoader") => false,
            Some("TokensLoader") => true,
            // Before 0.2.22, a lone run of tokens was all that had a `dim`.
            None => first.dim.is_some(),
            Some(other) => {
                return Err(refusal(&path, format_args!("its {other} chunks cannot be read")));
            }
        };
        let serializers = config.data_format.as_deref().unwrap_or_default();
        let (schema, structure) = columns::describe(serializers, config.data_spec.as_deref())
            .map_err(|flaw| refusal(&path, flaw))?;
        listing.structure = Some(structure.to_string());
        if has_tokens {
            return list_tokens(listing, &chunks, &schema, &config, opening);
        }

        let level = config.compression_level.clone().unwrap_or_default();
        let mut footers: Vec<Option<Schema>> = Vec::new();
        if structure.get("dict").is_some() && serializers.iter().all(|s| columns::suits_arrow(s)) {
            let pieces =
                find_all().map(|file| file.map(Piece::from)).collect::<Result<Vec<_>>>()?;
            let mut found = opening
                .survey(LitData.name(), &pieces, interrupt, chunk::footer_schema)?
                .into_iter();
            footers = chunks.iter().map(|chunk| is_open(&chunk).then(|| found.next()?)?).collect();
            listing.structure.take_if(|_| footers.iter().all(Option::is_some));
        }
        // Before 0.2.40, `chunk_bytes` left out the table.
        let size = SourceFile::find(&opening.source, &first.filename, interrupt);
        let lacks_table = size.is_ok_and(|file| {
            file.version.bytes
                == first.chunk_bytes.saturating_add(table_bytes(first.chunk_size) as u64)
        });
        let mut plain = None;
        for (at, Chunk { filename: name, chunk_size: samples, chunk_bytes, .. }) in
            chunks.iter().enumerate()
        {
            let (samples, bytes) = (*samples, *chunk_bytes.min(&(1 << 40)));
            let part = Part { stored_bytes: bytes, ..Part::default() };
            if let Some(Some(footer)) = footers.get(at) {
                let number = listing.schema_number(footer, Layout::Records);
                let bytes = bytes + records::overhead(samples.into(), footer.len());
                listing.push_part(name, number, samples, bytes, part);
                continue;
            }
            let schema = *plain.get_or_insert_with(|| {
                listing.add_schema(schema.clone(), Layout::Chunk, vec![level.clone()])
            });
            if config.compression.is_some() {
                let ratio = if level.is_empty() { 1 } else { USUAL_RATIO };
                listing.push_part(name, schema, samples, bytes * ratio, part);
            } else {
                let bytes = bytes + u64::from(lacks_table) * table_bytes(samples) as u64;
                let raw = FileInfo { name, bytes, hash: None };
                listing.push(ShardInfo::plain(raw, schema, samples));
            }
        }
        Ok(listing)
    }
}

/// Blocks cross documents, but not chunks.
fn list_tokens(
    mut listing: Listing,
    chunks: &[Chunk],
    schema: &Schema,
    config: &Config,
    opening: &Opening,
) -> Result<Listing> {
    let refused = |reason| refusal(opening.source.root(), reason);
    let len = opening.options.block_len.ok_or_else(|| {
        refused("it holds token chunks").advising("Pass item_loader=TokensLoader(block_size)")
    })?;
    let ([column], Kind::Array(Some(dtype))) = (&schema[..], &schema[0].kind) else {
        return Err(refused("its token chunks do not hold plain arrays"));
    };
    if config.compression.is_some() && config.compression_level.is_some() {
        return Err(refused(
            "its token chunks are compressed item by item, which cannot be undone",
        ));
    }
    for Chunk { filename, chunk_size, dim, .. } in chunks {
        let start = table_bytes(*chunk_size) as u64;
        let span = start..start + dim.unwrap_or(0).min(u32::MAX.into()) * dtype.bytes() as u64;
        let part = Part { span, is_slice: config.compression.is_none(), ..Part::default() };
        let row = ArrayType { dtype: *dtype, shape: [len as usize][..].into() };
        tokens::push_rows(&mut listing, filename, &column.name, row, part)
            .ok_or_else(|| refused("a block must have between 1 byte and 1 GiB"))?;
    }
    Ok(listing)
}
