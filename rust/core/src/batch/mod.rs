//! Gathers samples into one buffer per column.
//!
//! [`Batch::gather`] locates the values, arranges them, and writes them. Some columns go straight
//! into memory that the caller allocates, such as a pinned tensor. Those are written later, by
//! [`Batch::allocate`] and then [`Batch::fill`].

mod packing;
mod ragged;
mod rows;
mod values;

use std::mem::MaybeUninit;

pub use packing::Packing;
pub use ragged::{Stacked, stack};
pub use rows::Rows;
use values::{Cell, FieldReader, Method};
pub use values::{Data, Values};

use crate::catalog::Catalog;
use crate::column::operation::Size;
use crate::column::projection::Projection;
use crate::error::{Flaw, Interrupt, Result};
use crate::layout::schema::{ArrayType, Kind};
use crate::layout::{self, Value};

/// Byte strings of this average size go straight into the caller's objects, to be copied once.
const LARGE_BYTES: usize = 4096;

/// A buffer that the caller has allocated.
pub trait CallerBuffer: Send + 'static {
    fn memory(&mut self) -> &mut [MaybeUninit<u8>];

    /// Only for an [`Allocation::Array`]. It is aligned for any element.
    fn array_memory(&mut self) -> &mut [u8];
}

/// What a buffer of the caller's has to hold.
pub enum Allocation<'a> {
    Bytes(usize),
    Array(&'a ArrayType),
}

pub type Allocate<'a, T, E> = &'a mut dyn FnMut(Allocation) -> std::result::Result<T, E>;

pub struct Batch<T> {
    pub rows: Rows,
    /// One for each field of the projection.
    pub columns: Vec<Values<T>>,
    pub packing: Option<Box<Packing>>,
}

impl<T: CallerBuffer> Batch<T> {
    /// Writes every column, except those that are left [`Data::Unallocated`].
    pub fn gather(
        rows: Rows,
        catalog: &Catalog,
        projection: &Projection,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let columns = projection.fields.iter().map(|_| Values::default()).collect();
        let mut batch = Self { rows, columns, packing: None };
        if batch.columns.is_empty() {
            return Ok(batch);
        }
        crate::sys::mapping::install_sigbus_handler();
        batch
            .locate(catalog, projection)
            .map_err(|(row, flaw)| batch.rows.flawed(catalog, row, flaw))?;
        batch.packing = Packing::of(&batch.rows, projection)?.map(Box::new);
        let Self { rows, columns, .. } = &mut batch;
        let are_one_batch = rows.are_collated && rows.is_uniform(projection);
        for (values, field) in columns.iter_mut().zip(&projection.fields) {
            let is_stored_bytes = field.operation.is_none()
                && matches!(field.column.kind, Kind::Bytes | Kind::Encoded);
            if values.cells.is_empty() {
                continue;
            } else if is_stored_bytes && values.bytes >= LARGE_BYTES * values.cells.len() {
                values.data = Data::Unallocated;
                continue;
            }
            let reader = FieldReader { rows, catalog, field, interrupt };
            if values.has_varying_results {
                values.make_results(reader)?;
            }
            values.arrange(reader, projection)?;
            values.whole = are_one_batch.then(|| values.as_one_array(&field.column.kind)).flatten();
            if rows.caller_allocates && values.whole.is_some() && values.bytes > 0 {
                values.data = Data::Unallocated;
                continue;
            }
            let mut lease = field.buffers.get().lease(values.bytes)?;
            values.write(reader, &mut lease)?;
            values.data = Data::Leased(lease);
        }
        if !batch.is_unallocated() {
            batch.rows.check_intact(catalog)?;
        }
        Ok(batch)
    }

    /// Makes a cell for every value. Each loop prefetches what the next reads, so that the cache
    /// misses of all rows overlap.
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
            shard.check_when_read(rows.picks[row].index, record.len()).map_err(flawed)?;
            spans.clear();
            shard.layout.split(&shard.bytes, record, schema, &mut spans).map_err(flawed)?;
            for selected in &projection.layouts[shard.schema as usize] {
                let Value { mut span, is_tagged } = spans[selected.column].clone();
                let (values, column) = (&mut columns[selected.field], &schema[selected.column]);
                let field = &projection.fields[selected.field];
                if let Kind::Array(result_dtype) = field.column.kind
                    && !is_tagged
                    && selected.result_size != Some(Size::Varying)
                {
                    let array = match &column.kind {
                        Kind::FixedArray(array) => array.clone(),
                        _ => layout::array(&shard.bytes, &mut span, column).map_err(flawed)?,
                    };
                    values.arrays.resize(count, None);
                    values.arrays[row] =
                        Some(ArrayType { dtype: result_dtype.unwrap_or(array.dtype), ..array });
                }
                if values.cells.is_empty() {
                    values.cells.resize(count, Cell::default());
                }
                let (method, len) = match selected.result_size {
                    None => (Method::CopyStored, span.len()),
                    Some(_) if is_tagged => {
                        let checked = field.operation.as_ref().map(|o| o.check_other_type(column));
                        checked.transpose().map_err(flawed)?;
                        (Method::CopyStored, span.len())
                    }
                    Some(Size::Fixed(bytes)) => (Method::Apply, bytes),
                    Some(Size::PerElement { stored_bytes, result_bytes }) => {
                        (Method::Apply, span.len() / stored_bytes * result_bytes)
                    }
                    Some(Size::Varying) => {
                        values.has_varying_results = true;
                        (Method::CopyResult, 0)
                    }
                };
                values.cells[row] = Cell {
                    source_start: span.start,
                    source_len: span.len(),
                    start: 0,
                    len,
                    column: selected.column as u32,
                    method,
                    is_tagged,
                };
                values.cells[row].append_to(&mut values.bytes);
            }
        }
        Ok(())
    }

    /// Of all values, as they come out.
    pub fn bytes(&self) -> usize {
        self.columns.iter().map(|values| values.bytes).sum()
    }

    /// Whether any column is [`Data::Unallocated`].
    pub fn is_unallocated(&self) -> bool {
        self.columns.iter().any(|values| matches!(values.data, Data::Unallocated))
    }

    /// The size of each array that the caller has allocated, or has yet to.
    pub fn caller_array_bytes(&self) -> impl Iterator<Item = usize> + Clone {
        let is_callers = |values: &&Values<T>| {
            values.whole.is_some()
                && matches!(values.data, Data::Unallocated | Data::CallerArray(_))
        };
        self.columns.iter().filter(is_callers).map(|values| values.bytes)
    }

    /// Has the caller allocate its buffers. Nothing may read one before [`Batch::fill`] succeeds.
    pub fn allocate<E>(&mut self, allocate: Allocate<T, E>) -> std::result::Result<(), E> {
        for values in
            self.columns.iter_mut().filter(|values| matches!(values.data, Data::Unallocated))
        {
            values.data = match &values.whole {
                Some(array) => Data::CallerArray(allocate(Allocation::Array(array))?),
                None => {
                    let buffers =
                        values.cells.iter().map(|cell| allocate(Allocation::Bytes(cell.len)));
                    Data::CallerRows(buffers.collect::<std::result::Result<_, _>>()?)
                }
            };
        }
        Ok(())
    }

    /// Writes the values that go into the caller's buffers.
    pub fn fill(
        &mut self,
        catalog: &Catalog,
        projection: &Projection,
        interrupt: Interrupt,
    ) -> Result<()> {
        crate::sys::mapping::install_sigbus_handler();
        for (values, field) in self.columns.iter_mut().zip(&projection.fields) {
            values.data = match std::mem::replace(&mut values.data, Data::Absent) {
                Data::CallerArray(mut buffer) => {
                    assert_eq!(buffer.array_memory().len(), values.bytes);
                    let reader = FieldReader { rows: &self.rows, catalog, field, interrupt };
                    values.write(reader, buffer.array_memory())?;
                    Data::CallerArray(buffer)
                }
                other => other,
            };
            let Data::CallerRows(buffers) = &mut values.data else { continue };
            for (row, (cell, buffer)) in values.cells.iter().zip(buffers).enumerate() {
                assert_eq!(buffer.memory().len(), cell.len);
                let copied =
                    self.rows.shard(row).bytes.copy_uninit(cell.source_start, buffer.memory());
                copied.expect("a format locates values inside the shard");
            }
        }
        self.rows.check_intact(catalog)
    }
}
