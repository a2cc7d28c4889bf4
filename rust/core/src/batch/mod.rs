//! Gathers samples into one buffer per column.

mod ragged;
mod rows;
mod widening;

use std::mem::MaybeUninit;

pub use ragged::{Packing, Stacked};
pub use rows::Rows;

use crate::buffer::Lease;
use crate::catalog::Catalog;
use crate::error::Result;
use crate::format::Flaw;
use crate::format::layout::{self, Value};
use crate::projection::Projection;
use crate::schema::{ArrayType, Dtype, Kind};

/// Byte strings of this average size go straight into the caller's objects, to be copied once.
const SEPARATE_FROM_BYTES: usize = 4096;

/// Memory that the caller supplies for one value.
pub trait Target: Send + 'static {
    fn memory(&mut self) -> &mut [MaybeUninit<u8>];
}

/// Makes a target of the given length.
pub type Allocate<'a, T, E> = &'a mut dyn FnMut(usize) -> std::result::Result<T, E>;

pub struct Batch<T> {
    pub rows: Rows,
    /// One for each field of the projection.
    pub columns: Vec<Values<T>>,
    pub packing: Option<Box<Packing>>,
}

pub struct Values<T> {
    /// One per row, or none if no row has this field.
    cells: Vec<Cell>,
    /// Per row, for arrays that state their own type.
    arrays: Vec<Option<ArrayType>>,
    bytes: usize,
    pub data: Data<T>,
    /// For a ragged column of a batch, and for packed rows.
    pub stacked: Option<Stacked>,
}

pub enum Data<T> {
    Absent,
    /// Every row's value, back to back.
    Packed(Lease),
    /// Waiting for [`Batch::supply`].
    Wanted,
    /// One target per row, filled by [`Batch::fill`].
    Separate(Vec<T>),
}

#[derive(Clone, Copy, Default)]
struct Cell {
    in_shard: usize,
    in_buffer: usize,
    /// In the buffer.
    len: usize,
    widening: Option<(Dtype, Dtype)>,
    is_tagged: bool,
}

impl<T> Values<T> {
    /// Where a row's value is in packed data.
    pub fn span(&self, row: usize) -> std::ops::Range<usize> {
        let Cell { in_buffer, len, .. } = self.cells[row];
        in_buffer..in_buffer + len
    }

    /// Whether a row's value is in the form of [`crate::format::tagged`].
    pub fn is_tagged(&self, row: usize) -> bool {
        self.cells[row].is_tagged
    }

    pub fn array_type(&self, row: usize) -> Option<&ArrayType> {
        self.arrays.get(row)?.as_ref()
    }
}

impl<T: Target> Batch<T> {
    /// Copies every column, except those that are left [`Data::Wanted`].
    pub fn gather(rows: Rows, catalog: &Catalog, projection: &Projection) -> Result<Self> {
        let empty = || Values {
            cells: Vec::new(),
            arrays: Vec::new(),
            bytes: 0,
            data: Data::Absent,
            stacked: None,
        };
        let columns = projection.fields.iter().map(|_| empty()).collect();
        let mut batch = Self { rows, columns, packing: None };
        if batch.columns.is_empty() {
            return Ok(batch);
        }
        crate::sys::mapping::arm_guard();
        batch
            .locate(catalog, projection)
            .map_err(|(row, flaw)| batch.rows.flawed(catalog, row, flaw))?;
        batch.packing = Packing::of(&batch.rows, projection)?.map(Box::new);
        let Self { rows, columns, .. } = &mut batch;
        for (values, field) in columns.iter_mut().zip(&projection.fields) {
            let is_byte_string = matches!(field.column.kind, Kind::Bytes | Kind::Encoded);
            if values.cells.is_empty() {
                continue;
            } else if is_byte_string && values.bytes >= SEPARATE_FROM_BYTES * values.cells.len() {
                values.data = Data::Wanted;
                continue;
            }
            let fill = values.arrange(rows, catalog, projection, field)?;
            let mut lease = field.buffers.get().lease(values.bytes)?;
            let (buffer, mut end) = (&mut *lease, 0);
            for (row, cell) in values.cells.iter().enumerate() {
                if end < cell.in_buffer {
                    ragged::pad(&mut buffer[end..cell.in_buffer], fill);
                }
                let (shard, out) = (&rows.shard(row).bytes, &mut buffer[values.span(row)]);
                let copied = match cell.widening {
                    None => shard.copy(cell.in_shard, out),
                    Some(dtypes) => widening::copy(shard, cell.in_shard, dtypes, out),
                };
                copied.expect("a format locates values inside the shard");
                // A row that lacks the field has an empty cell at the start.
                end = end.max(cell.in_buffer + cell.len);
            }
            ragged::pad(&mut buffer[end..], fill);
            values.data = Data::Packed(lease);
        }
        rows.check_intact(catalog)?;
        Ok(batch)
    }

    /// Each loop starts the cache misses of the next, so that they overlap.
    fn locate(
        &mut self,
        catalog: &Catalog,
        projection: &Projection,
    ) -> std::result::Result<(), (usize, Flaw)> {
        let Self { rows, columns, .. } = self;
        let count = rows.picks.len();
        for (row, pick) in rows.picks.iter().enumerate() {
            rows.shard(row).prefetch(pick.index);
        }
        let mut records = Vec::with_capacity(count);
        for (row, pick) in rows.picks.iter().enumerate() {
            let shard = rows.shard(row);
            let record = shard.record(pick.index).map_err(|flaw| (row, flaw))?;
            for at in
                [record.start, (record.start + 64).min(record.end), record.end.wrapping_sub(1)]
            {
                shard.bytes.prefetch(at);
            }
            records.push(record);
        }
        let mut spans = Vec::new();
        for (row, record) in records.into_iter().enumerate() {
            let (shard, flawed) = (rows.shard(row), |flaw| (row, flaw));
            let schema = &catalog.schemas[shard.schema as usize];
            spans.clear();
            shard.layout.split(&shard.bytes, record, schema, &mut spans).map_err(flawed)?;
            for selected in &projection.layouts[shard.schema as usize] {
                let Value { mut span, is_tagged } = spans[selected.column].clone();
                let (values, column) = (&mut columns[selected.field], &schema[selected.column]);
                if let Kind::Array(comes_as) = projection.fields[selected.field].column.kind
                    && !is_tagged
                {
                    let array = match &column.kind {
                        Kind::FixedArray(array) => array.clone(),
                        _ => layout::array(&shard.bytes, &mut span, column).map_err(flawed)?,
                    };
                    values.arrays.resize(count, None);
                    values.arrays[row] =
                        Some(ArrayType { dtype: comes_as.unwrap_or(array.dtype), ..array });
                }
                if values.cells.is_empty() {
                    values.cells.resize(count, Cell::default());
                }
                let widening = selected.widening.filter(|_| !is_tagged);
                let len = widening
                    .map_or(span.len(), |(from, to)| span.len() / from.bytes() * to.bytes());
                values.cells[row] = Cell {
                    in_shard: span.start,
                    in_buffer: values.bytes,
                    len,
                    widening,
                    is_tagged,
                };
                // Keeps the numbers after it aligned.
                values.bytes +=
                    if is_tagged { len.next_multiple_of(size_of::<u64>()) } else { len };
            }
        }
        Ok(())
    }

    pub fn wants_targets(&self) -> bool {
        self.columns.iter().any(|values| matches!(values.data, Data::Wanted))
    }

    /// Gives each wanted value a target. Nothing may read one before [`Batch::fill`] succeeds.
    pub fn supply<E>(&mut self, allocate: Allocate<T, E>) -> std::result::Result<(), E> {
        for values in self.columns.iter_mut().filter(|values| matches!(values.data, Data::Wanted)) {
            let targets = values.cells.iter().map(|cell| allocate(cell.len));
            values.data = Data::Separate(targets.collect::<std::result::Result<_, _>>()?);
        }
        Ok(())
    }

    pub fn fill(&mut self, catalog: &Catalog) -> Result<()> {
        crate::sys::mapping::arm_guard();
        for values in &mut self.columns {
            let Data::Separate(targets) = &mut values.data else { continue };
            for (row, (cell, target)) in values.cells.iter().zip(targets).enumerate() {
                assert_eq!(target.memory().len(), cell.len);
                let copied = self.rows.shard(row).bytes.copy_uninit(cell.in_shard, target.memory());
                copied.expect("a format locates values inside the shard");
            }
        }
        self.rows.check_intact(catalog)
    }
}
