//! Gathers samples into one buffer per column.

mod ragged;
mod rows;
mod values;

use std::mem::MaybeUninit;

pub use ragged::{Packing, Stacked};
pub use rows::Rows;
use values::Cell;
pub use values::{Data, Values};

use crate::catalog::Catalog;
use crate::column::projection::Projection;
use crate::error::{Flaw, Interrupt, Result};
use crate::layout::schema::{ArrayType, Kind};
use crate::layout::{self, Value};

/// Byte strings of this average size go straight into the caller's objects, to be copied once.
const SEPARATE_FROM_BYTES: usize = 4096;

/// Memory that the caller supplies.
pub trait Target: Send + 'static {
    fn memory(&mut self) -> &mut [MaybeUninit<u8>];

    /// Of one that was made for an array. It is aligned for any element.
    fn array_memory(&mut self) -> &mut [u8];
}

/// What a target is to hold.
pub enum Wish<'a> {
    Bytes(usize),
    Array(&'a ArrayType),
}

pub type Allocate<'a, T, E> = &'a mut dyn FnMut(Wish) -> std::result::Result<T, E>;

pub struct Batch<T> {
    pub rows: Rows,
    /// One for each field of the projection.
    pub columns: Vec<Values<T>>,
    pub packing: Option<Box<Packing>>,
}

impl<T: Target> Batch<T> {
    /// Copies every column, except those that are left [`Data::Wanted`].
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
        crate::sys::mapping::arm_guard();
        batch
            .locate(catalog, projection)
            .map_err(|(row, flaw)| batch.rows.flawed(catalog, row, flaw))?;
        batch.packing = Packing::of(&batch.rows, projection)?.map(Box::new);
        let Self { rows, columns, .. } = &mut batch;
        let are_one_batch = rows.are_collated && rows.is_uniform(projection);
        for (values, field) in columns.iter_mut().zip(&projection.fields) {
            let is_byte_string = matches!(field.column.kind, Kind::Bytes | Kind::Encoded);
            if values.cells.is_empty() {
                continue;
            } else if is_byte_string && values.bytes >= SEPARATE_FROM_BYTES * values.cells.len() {
                values.data = Data::Wanted;
                continue;
            }
            values.arrange(rows, catalog, projection, field)?;
            values.whole = are_one_batch.then(|| values.as_one_array(&field.column.kind)).flatten();
            if rows.are_supplied && values.whole.is_some() && values.bytes > 0 {
                values.data = Data::Wanted;
                continue;
            }
            let mut lease = field.buffers.get().lease(values.bytes)?;
            values.copy(rows, (catalog, field), &mut lease, interrupt)?;
            values.data = Data::Packed(lease);
        }
        if !batch.wants_targets() {
            batch.rows.check_intact(catalog)?;
        }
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
                let field = &projection.fields[selected.field];
                if let Kind::Array(comes_as) = field.column.kind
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
                let len = match (widening, &field.treatment.image) {
                    (_, Some(_)) if is_tagged => {
                        return Err(flawed(format!("it has no image in column {:?}", column.name)));
                    }
                    (_, Some(operation)) => operation.bytes(),
                    (Some((from, to)), _) => span.len() / from.bytes() * to.bytes(),
                    (None, None) => span.len(),
                };
                values.cells[row] = Cell {
                    in_shard: span.start,
                    in_buffer: values.bytes,
                    len,
                    stored_len: span.len() as u32,
                    widening,
                    is_tagged,
                    is_upright: selected.is_upright,
                };
                // Keeps the numbers after it aligned.
                values.bytes +=
                    if is_tagged { len.next_multiple_of(size_of::<u64>()) } else { len };
            }
        }
        Ok(())
    }

    /// Of all values, as they come out.
    pub fn bytes(&self) -> usize {
        self.columns.iter().map(|values| values.bytes).sum()
    }

    pub fn wants_targets(&self) -> bool {
        self.columns.iter().any(|values| matches!(values.data, Data::Wanted))
    }

    /// The size of each array that the caller supplies, or is to.
    pub fn supplied_bytes(&self) -> impl Iterator<Item = usize> + Clone {
        let is_supplied = |values: &&Values<T>| {
            values.whole.is_some() && matches!(values.data, Data::Wanted | Data::Supplied(_))
        };
        self.columns.iter().filter(is_supplied).map(|values| values.bytes)
    }

    /// Gives each wanted value a target. Nothing may read one before [`Batch::fill`] succeeds.
    pub fn supply<E>(&mut self, allocate: Allocate<T, E>) -> std::result::Result<(), E> {
        for values in self.columns.iter_mut().filter(|values| matches!(values.data, Data::Wanted)) {
            values.data = match &values.whole {
                Some(array) => Data::Supplied(allocate(Wish::Array(array))?),
                None => {
                    let targets = values.cells.iter().map(|cell| allocate(Wish::Bytes(cell.len)));
                    Data::Separate(targets.collect::<std::result::Result<_, _>>()?)
                }
            };
        }
        Ok(())
    }

    pub fn fill(
        &mut self,
        catalog: &Catalog,
        projection: &Projection,
        interrupt: Interrupt,
    ) -> Result<()> {
        crate::sys::mapping::arm_guard();
        for (values, field) in self.columns.iter_mut().zip(&projection.fields) {
            values.data = match std::mem::replace(&mut values.data, Data::Absent) {
                Data::Supplied(mut target) => {
                    assert_eq!(target.array_memory().len(), values.bytes);
                    values.copy(&self.rows, (catalog, field), target.array_memory(), interrupt)?;
                    Data::Supplied(target)
                }
                other => other,
            };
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
