//! Parquet. A shard is one or more row groups, of which only the chosen columns are fetched.

mod footer;
mod pages;
mod thrift;

use std::ops::Range;

use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReader, RowSelection};
use parquet::arrow::{
    ARROW_SCHEMA_META_KEY, FieldLevels, ProjectionMask, parquet_to_arrow_field_levels,
};
use parquet::basic::Type;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::survey::Piece;
use super::{Format, Listing, Opening, Part, SHARD_BYTES, Task, Unindexed, arrow, refusal, runs};
use crate::error::{Error, Interrupt, Result};
use crate::io::buffer::{UNCHECKED_BYTES, check_room};
use crate::layout::schema::Schema;
use crate::layout::{Layout, Records, records};
use crate::source::Found;

/// What is decoded at once stays in the CPU's cache.
const BATCH_BYTES: u64 = 256 << 10;
const MAX_BATCH_ROWS: u64 = 4096;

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

    fn grains(&self, part: &Part, samples: u32) -> Option<u32> {
        Some((part.span.end - part.span.start).clamp(1, samples.into()) as u32)
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> Result<()> {
        let Task { file, part, info, interrupt, .. } = *task;
        let read_footer = || footer::parse(file, &footer::read(file, interrupt)?);
        let metadata = footer::kept(file).map_or_else(read_footer, Ok)?;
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
        let wanted = select_rows(task, groups)?;
        // One at a time they stay in the CPU's cache, but a server is better asked for all at once.
        let is_joint = task.chosen.is_some() && !task.file.source.is_mounted();
        for wanted in wanted.chunks(if is_joint { wanted.len().max(1) } else { 1 }) {
            let groups = Vec::from_iter(wanted.iter().map(|&(group, _)| group));
            for (&(group, ref selection), columns) in
                wanted.iter().zip(fetch(task, &groups, &mask)?)
            {
                let (group, selection) =
                    (pages::RowGroup { file, group, columns }, selection.clone());
                let batches = ParquetRecordBatchReader::try_new_with_row_groups(
                    &levels, &group, rows, selection,
                );
                for batch in batches.map_err(|cause| undecodable(task, cause))? {
                    let batch = batch.map_err(|cause| undecodable(task, cause))?;
                    arrow::write(&batch, &features, task, out)?;
                }
            }
        }
        // Only now, so that a footer that was damaged on its way is fetched again.
        if task.chosen.is_some_and(|chosen| chosen.len() == out.count()) {
            footer::keep(task.file, metadata);
        }
        Ok(())
    }
}

/// The row groups to read, each with the rows to take of it unless those are all.
fn select_rows<'a>(
    task: &Task,
    groups: &'a [RowGroupMetaData],
) -> Result<Vec<(&'a RowGroupMetaData, Option<RowSelection>)>> {
    let groups = groups.iter().filter(|group| group.num_rows() > 0);
    let Some(mut rest) = task.chosen else {
        return Ok(groups.map(|group| (group, None)).collect());
    };
    let (mut wanted, mut start) = (Vec::new(), 0_usize);
    for group in groups {
        let rows = group.num_rows() as usize;
        let end = start.saturating_add(rows);
        let (own, later) = rest.split_at(rest.partition_point(|&index| (index as usize) < end));
        let in_group = |run: Range<u32>| run.start as usize - start..run.end as usize - start;
        let select =
            || RowSelection::from_consecutive_ranges(runs(own).into_iter().map(in_group), rows);
        if !own.is_empty() {
            wanted.push((group, (own.len() < rows).then(select)));
        }
        (start, rest) = (end, later);
    }
    task.check_count(start, task.info.samples as usize).map(|()| wanted)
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
    let footer = footer::read(file, interrupt)?;
    let metadata = footer::parse(file, &footer)?;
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

/// For each group, the stored bytes of each column, or none for one that is not chosen.
fn fetch(
    task: &Task,
    groups: &[&RowGroupMetaData],
    mask: &ProjectionMask,
) -> Result<Vec<Vec<bytes::Bytes>>> {
    let Task { file, interrupt, .. } = *task;
    let chosen = groups.iter().enumerate().flat_map(|(number, group)| {
        let columns = group.columns().iter().enumerate().filter(|(at, _)| mask.leaf_included(*at));
        columns.map(move |(at, column)| (number, at, column))
    });
    let ranges: Option<Vec<_>> = chosen.clone().map(|(.., column)| byte_range(column)).collect();
    let total =
        |ranges: &[Range<u64>]| ranges.iter().map(|r| r.end - r.start).fold(0, u64::saturating_add);
    let ranges = ranges.filter(|ranges| total(ranges) <= file.version.bytes);
    let ranges = ranges.ok_or_else(|| undecodable(task, "their columns do not fit in the file"))?;
    check_room(total(&ranges), file.path.display())?;
    let empty = |group: &&RowGroupMetaData| vec![bytes::Bytes::new(); group.num_columns()];
    let (mut columns, mut page_bytes) =
        (Vec::from_iter(groups.iter().map(empty)), vec![0; groups.len()]);
    for ((number, at, column), stored) in chosen.zip(file.read_ranges(&ranges, interrupt)?) {
        page_bytes[number] +=
            pages::largest_page(column, &stored).map_err(|flaw| undecodable(task, flaw))?;
        columns[number][at] = stored.into();
    }
    // Each column of one group has one page decompressed at a time.
    check_room(page_bytes.into_iter().max().unwrap_or(0), file.path.display()).map(|()| columns)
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
