//! Parquet. A shard is one or more row groups, of which only the chosen columns are fetched.

mod footer;

use std::ops::Range;

use parquet::DecodeResult;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::push_decoder::ParquetPushDecoderBuilder;
use parquet::basic::Type;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader};
use serde::{Deserialize, Serialize};

use super::survey::Piece;
use super::tagged::{MAX_DEPTH, too_deep};
use super::{
    Format, Layout, Listing, Opening, Part, Records, SHARD_BYTES, Task, Unindexed, arrow, records,
    refusal,
};
use crate::error::{Error, Interrupt, Result};
use crate::schema::Schema;
use crate::source::{Found, SourceFile};

/// Most footers fit, and so come with one request.
const TAIL_BYTES: u64 = 64 << 10;
/// What is decoded at once stays in the CPU's cache.
const BATCH_BYTES: u64 = 256 << 10;
const MAX_BATCH_ROWS: u64 = 4096;

pub struct Parquet;

#[derive(Serialize, Deserialize)]
struct Survey {
    schema: Schema,
    cuts: Vec<Cut>,
}

#[derive(Default, Serialize, Deserialize)]
struct Cut {
    row_groups: Range<u64>,
    rows: u32,
    stored_bytes: u64,
    bytes: u64,
}

impl Format for Parquet {
    fn name(&self) -> &'static str {
        "parquet"
    }

    fn has_rows(&self) -> bool {
        true
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> Result<()> {
        let Task { file, part, info, interrupt, .. } = *task;
        let metadata = metadata(file, interrupt)?;
        let features = arrow::features(metadata.schema());
        let fields = metadata.schema().fields().iter().enumerate();
        let chosen = fields.filter(|(_, field)| task.column(field.name()).is_some());
        let mask = ProjectionMask::roots(metadata.parquet_schema(), chosen.map(|(at, _)| at));
        let rows = BATCH_BYTES * u64::from(info.samples) / info.raw.bytes.max(1);
        let failed = |cause| {
            let rows =
                format!("rows {} to {}", part.first, part.first + u64::from(info.samples) - 1);
            task.corrupt(format_args!("{rows} do not decode ({cause})"))
        };
        let mut decoder = ParquetPushDecoderBuilder::new_with_metadata(metadata)
            .with_projection(mask)
            .with_row_groups(part.span.clone().map(|group| group as usize).collect())
            .with_batch_size(rows.clamp(1, MAX_BATCH_ROWS) as usize)
            .build()
            .map_err(failed)?;
        loop {
            match decoder.try_decode().map_err(failed)? {
                DecodeResult::NeedsData(ranges) => {
                    let content = fetch(file, &ranges, interrupt)?;
                    decoder.push_ranges(ranges, content).map_err(failed)?;
                }
                DecodeResult::Data(batch) => arrow::write(&batch, &features, task, out)?,
                DecodeResult::Finished => return Ok(()),
            }
        }
    }
}

impl Unindexed for Parquet {
    fn claims(&self, name: &str) -> bool {
        [".parquet", ".parq", ".pq"].iter().any(|end| name.ends_with(end))
    }

    fn list(&self, files: Vec<Found>, opening: &Opening, interrupt: Interrupt) -> Result<Listing> {
        let pieces: Vec<Piece> =
            files.into_iter().map(|f| f.file(&opening.source).into()).collect();
        let surveys = opening.survey(self.name(), &pieces, interrupt, survey)?;
        let mut listing = Listing::new(&Self);
        for (Piece { file, .. }, Survey { schema, cuts }) in pieces.iter().zip(surveys) {
            let mut whole = listing.note([(&*file.name, &file.version)], opening.nonce);
            for Cut { row_groups, rows, stored_bytes, bytes } in
                cuts.into_iter().filter(|c| c.rows > 0)
            {
                let number = listing.schema_number(&schema, Layout::Records);
                let part = Part { span: row_groups, stored_bytes, ..whole.clone() };
                listing.push_part(&file.name, number, rows, bytes, part);
                whole.first += u64::from(rows);
            }
        }
        Ok(listing)
    }
}

fn survey(Piece { file, .. }: &Piece, interrupt: Interrupt) -> Result<Survey> {
    let metadata = metadata(file, interrupt)?;
    let (schema, mut cuts) = (arrow::describe(metadata.schema(), true), Vec::<Cut>::new());
    let names: std::collections::BTreeSet<_> = schema.iter().map(|column| &column.name).collect();
    if names.len() < schema.len() {
        return Err(refusal(&file.path, "it has two columns of one name"));
    }
    for (group, number) in metadata.metadata().row_groups().iter().zip(0..) {
        if cuts.last().is_none_or(|cut| cut.bytes >= SHARD_BYTES) {
            cuts.push(Cut { row_groups: number..number, ..Cut::default() });
        }
        let cut = cuts.last_mut().expect("there is a cut");
        let rows =
            u32::try_from(group.num_rows()).ok().filter(|n| n.checked_add(cut.rows).is_some());
        let rows = rows.ok_or_else(|| refusal(&file.path, "a row group has 2^32 rows or more"))?;
        let size = |bytes: i64| bytes.clamp(0, 1 << 48) as u64;
        (cut.row_groups.end, cut.rows) = (number + 1, cut.rows + rows);
        cut.stored_bytes += size(group.compressed_size());
        cut.bytes += group.columns().iter().map(|column| size(decoded_bytes(column))).sum::<u64>()
            + records::overhead(rows.into(), schema.len());
    }
    Ok(Survey { schema, cuts })
}

/// About. A dictionary can make the stored size far less.
fn decoded_bytes(column: &ColumnChunkMetaData) -> i64 {
    let width = match column.column_type() {
        Type::INT32 | Type::FLOAT => 4,
        Type::INT64 | Type::DOUBLE | Type::INT96 => 8,
        _ => 1,
    };
    let text = column.unencoded_byte_array_data_bytes().unwrap_or(0);
    column.uncompressed_size().max(text).max(column.num_values().saturating_mul(width))
}

fn metadata(file: &SourceFile, interrupt: Interrupt) -> Result<ArrowReaderMetadata> {
    let failed = |cause: &dyn std::fmt::Display| {
        Error::corrupt(&file.path, format_args!("it is not a whole Parquet file ({cause})"))
    };
    let size = file.version.bytes;
    let tail = file.read_range(size.saturating_sub(TAIL_BYTES)..size, interrupt)?;
    let (tail, len) = match tail.split_last_chunk() {
        Some((tail, &[a, b, c, d, b'P', b'A', b'R', b'1'])) => {
            (tail, u32::from_le_bytes([a, b, c, d]))
        }
        Some((_, [.., b'P', b'A', b'R', b'E'])) => {
            return Err(refusal(&file.path, "it is encrypted"));
        }
        _ => return Err(failed(&"it does not end as one")),
    };
    let start = (size - 8).checked_sub(len.into()).ok_or_else(|| failed(&"its footer is cut"))?;
    let footer = match tail.len().checked_sub(len as usize) {
        Some(start) => tail[start..].to_vec(),
        None => file.read_range(start..size - 8, interrupt)?,
    };
    // A list takes two levels.
    if footer::nesting(&footer).ok_or_else(|| failed(&"its footer is malformed"))?
        > 2 * MAX_DEPTH + 1
    {
        return Err(refusal(&file.path, too_deep()));
    }
    ParquetMetaDataReader::decode_metadata(&footer)
        .and_then(|found| ArrowReaderMetadata::try_new(found.into(), ArrowReaderOptions::new()))
        .map_err(|cause| failed(&cause))
}

fn fetch(file: &SourceFile, ranges: &[Range<u64>], stop: Interrupt) -> Result<Vec<bytes::Bytes>> {
    Ok(file.read_ranges(ranges, stop)?.into_iter().map(Into::into).collect())
}
