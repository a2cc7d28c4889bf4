//! Parquet. A shard is one or more row groups, of which only the chosen columns are fetched.

mod pages;
mod thrift;

use std::ops::Range;

use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
};
use parquet::arrow::{
    ARROW_SCHEMA_META_KEY, FieldLevels, ProjectionMask, parquet_to_arrow_field_levels,
};
use parquet::basic::Type;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader, RowGroupMetaData};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::survey::Piece;
use super::{Format, Listing, Opening, Part, SHARD_BYTES, Task, Unindexed, arrow, refusal};
use crate::error::{Error, Interrupt, Result};
use crate::io::buffer::{UNCHECKED_BYTES, check_room};
use crate::layout::schema::Schema;
use crate::layout::tagged::{MAX_DEPTH, too_deep};
use crate::layout::{Layout, Records, records};
use crate::source::{Found, SourceFile};

/// Most footers fit, and so come with one request.
const TAIL_BYTES: u64 = 64 << 10;
/// What is decoded at once stays in the CPU's cache.
const BATCH_BYTES: u64 = 256 << 10;
const MAX_BATCH_ROWS: u64 = 4096;
const MAX_FOOTER_BYTES: u32 = 512 << 20;

pub struct Parquet;

#[derive(Serialize, Deserialize)]
struct Survey {
    schema: Schema,
    cuts: Vec<Cut>,
    digest: u64,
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

    fn title(&self) -> &'static str {
        "Parquet"
    }

    fn has_rows(&self) -> bool {
        true
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> Result<()> {
        let Task { file, part, info, interrupt, .. } = *task;
        let metadata = parse_footer(file, &read_footer(file, interrupt)?)?;
        let features = arrow::features(metadata.schema());
        let fields = metadata.schema().fields().iter().enumerate();
        let chosen = fields.filter(|(_, field)| task.column(field.name()).is_some());
        let row_bytes = chosen.clone().map(|(_, field)| arrow::fixed_bytes(field.data_type()));
        let row_bytes = row_bytes.fold(1, u64::saturating_add);
        if row_bytes > records::MAX_RECORD_BYTES as u64 {
            return Err(undecodable(task, records::too_large()));
        }
        check_room(row_bytes, file.path.display())?;
        let rows = BATCH_BYTES * u64::from(info.samples) / info.raw.bytes.max(1);
        let rows = rows.min(UNCHECKED_BYTES / row_bytes).clamp(1, MAX_BATCH_ROWS) as usize;
        let mask = ProjectionMask::roots(metadata.parquet_schema(), chosen.map(|(at, _)| at));
        let levels = levels(&metadata, mask.clone()).map_err(|cause| undecodable(task, cause))?;
        let (file, span) =
            (&**metadata.metadata(), part.span.start as usize..part.span.end as usize);
        let groups = file.row_groups().get(span).ok_or_else(|| Error::changed(&task.file.path))?;
        for group in groups.iter().filter(|group| group.num_rows() > 0) {
            let group = pages::RowGroup { file, group, columns: fetch(task, group, &mask)? };
            let batches =
                ParquetRecordBatchReader::try_new_with_row_groups(&levels, &group, rows, None);
            for batch in batches.map_err(|cause| undecodable(task, cause))? {
                let batch = batch.map_err(|cause| undecodable(task, cause))?;
                arrow::write(&batch, &features, task, out)?;
            }
        }
        Ok(())
    }
}

impl Unindexed for Parquet {
    fn endings(&self) -> &'static [&'static str] {
        &[".parquet", ".parq", ".pq"]
    }

    fn list(&self, files: Vec<Found>, opening: &Opening, interrupt: Interrupt) -> Result<Listing> {
        let pieces: Vec<Piece> =
            files.into_iter().map(|f| f.file(&opening.source).into()).collect();
        let surveys = opening.survey(self.name(), &pieces, interrupt, survey)?;
        let mut listing = Listing::new(&Self);
        for (Piece { file, .. }, Survey { schema, cuts, digest }) in pieces.iter().zip(surveys) {
            listing.note_surveyed(digest);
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
    let footer = read_footer(file, interrupt)?;
    let metadata = parse_footer(file, &footer)?;
    let (schema, mut cuts) = (arrow::describe(metadata.schema(), true), Vec::<Cut>::new());
    let names: std::collections::BTreeSet<_> = schema.iter().map(|column| &column.name).collect();
    if names.len() < schema.len() {
        return Err(refusal(&file.path, "it has two columns of one name"));
    }
    let groups = metadata.metadata().row_groups();
    let rows = groups.iter().map(RowGroupMetaData::num_rows).fold(0, i64::saturating_add);
    // Some writers state no total, or too low a one.
    if rows < metadata.metadata().file_metadata().num_rows() || !groups.iter().all(has_its_rows) {
        return Err(Error::corrupt(&file.path, "the counts of rows in its footer disagree"));
    }
    for (group, number) in groups.iter().zip(0..) {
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
    Ok(Survey { schema, cuts, digest: xxh3_64(&footer) })
}

/// Each column has a value or a null for every row, and nothing if there are no rows.
fn has_its_rows(group: &RowGroupMetaData) -> bool {
    group.columns().iter().all(|column| match group.num_rows() {
        0 => column.num_values() == 0,
        rows => (1..=column.num_values()).contains(&rows),
    })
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

fn not_parquet(file: &SourceFile, cause: impl std::fmt::Display) -> Error {
    Error::corrupt(&file.path, format_args!("it is not a whole Parquet file ({cause})"))
}

fn read_footer(file: &SourceFile, interrupt: Interrupt) -> Result<Vec<u8>> {
    let failed = |cause| not_parquet(file, cause);
    let size = file.version.bytes;
    let tail = file.read_range(size.saturating_sub(TAIL_BYTES)..size, interrupt)?;
    let (tail, len) = match tail.split_last_chunk() {
        Some((tail, &[a, b, c, d, b'P', b'A', b'R', b'1'])) => {
            (tail, u32::from_le_bytes([a, b, c, d]))
        }
        Some((_, [.., b'P', b'A', b'R', b'E'])) => {
            return Err(refusal(&file.path, "it is encrypted"));
        }
        _ => return Err(failed("it does not end as one")),
    };
    let start = (size - 8).checked_sub(len.into()).ok_or_else(|| failed("its footer is cut"))?;
    if len > MAX_FOOTER_BYTES {
        return Err(failed("its footer is above the limit of 512 MiB"));
    }
    check_room(len.into(), file.path.display())?;
    match tail.len().checked_sub(len as usize) {
        Some(start) => Ok(tail[start..].to_vec()),
        None => file.read_range(start..size - 8, interrupt),
    }
}

fn parse_footer(file: &SourceFile, footer: &[u8]) -> Result<ArrowReaderMetadata> {
    // A list takes two levels.
    if thrift::nesting(footer).ok_or_else(|| not_parquet(file, "its footer is malformed"))?
        > 2 * MAX_DEPTH + 1
    {
        return Err(refusal(&file.path, too_deep()));
    }
    ParquetMetaDataReader::decode_metadata(footer)
        .and_then(|found| ArrowReaderMetadata::try_new(found.into(), ArrowReaderOptions::new()))
        .map_err(|cause| not_parquet(file, cause))
}

/// The chosen columns, with the types that the survey found.
fn levels(
    metadata: &ArrowReaderMetadata,
    mask: ProjectionMask,
) -> parquet::errors::Result<FieldLevels> {
    let mut pairs = metadata.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let has_arrow_types = pairs.any(|pair| pair.key == ARROW_SCHEMA_META_KEY);
    let types = has_arrow_types.then(|| metadata.schema().fields());
    parquet_to_arrow_field_levels(metadata.parquet_schema(), mask, types)
}

/// The stored bytes of each column, or none for one that is not chosen.
fn fetch(
    task: &Task,
    group: &RowGroupMetaData,
    mask: &ProjectionMask,
) -> Result<Vec<bytes::Bytes>> {
    let Task { file, interrupt, .. } = *task;
    let chosen = group.columns().iter().enumerate().filter(|(at, _)| mask.leaf_included(*at));
    let ranges: Option<Vec<_>> = chosen.clone().map(|(_, column)| byte_range(column)).collect();
    let total =
        |ranges: &[Range<u64>]| ranges.iter().map(|r| r.end - r.start).fold(0, u64::saturating_add);
    let ranges = ranges.filter(|ranges| total(ranges) <= file.version.bytes);
    let ranges = ranges.ok_or_else(|| undecodable(task, "their columns do not fit in the file"))?;
    check_room(total(&ranges), file.path.display())?;
    let (mut columns, mut page_bytes) = (vec![bytes::Bytes::new(); group.num_columns()], 0);
    for ((at, column), stored) in chosen.zip(file.read_ranges(&ranges, interrupt)?) {
        page_bytes +=
            pages::largest_page(column, &stored).map_err(|flaw| undecodable(task, flaw))?;
        columns[at] = stored.into();
    }
    // Each column has one page decompressed at a time.
    check_room(page_bytes, file.path.display()).map(|()| columns)
}

/// `None` for a negative number, on which the library's method of this name panics.
fn byte_range(column: &ColumnChunkMetaData) -> Option<Range<u64>> {
    let start = u64::try_from(column.dictionary_page_offset().unwrap_or(column.data_page_offset()));
    let (start, len) = start.ok().zip(u64::try_from(column.compressed_size()).ok())?;
    Some(start..start + len)
}

fn undecodable(task: &Task, cause: impl std::fmt::Display) -> Error {
    let (first, last) = (task.part.first, task.part.first + u64::from(task.info.samples) - 1);
    task.corrupt(format_args!("rows {first} to {last} do not decode ({cause})"))
}
