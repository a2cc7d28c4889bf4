//! One column of a batch: where its values are, and where they go.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Rows, Stacked, ragged};
use crate::catalog::Catalog;
use crate::column::image::Operation;
use crate::column::projection::Field;
use crate::column::widening;
use crate::error::{Error, Interrupt, Result};
use crate::io::buffer::Lease;
use crate::layout::schema::{ArrayType, Dtype, Kind};

pub struct Values<T> {
    /// One per row, or none if no row has this field.
    pub(super) cells: Vec<Cell>,
    /// Per row, for arrays that state their own type.
    pub(super) arrays: Vec<Option<ArrayType>>,
    pub(super) bytes: usize,
    /// What is repeated between the cells.
    pub(super) padding: SmallVec<[u8; 16]>,
    pub data: Data<T>,
    /// For a ragged column of a batch, and for packed rows.
    pub stacked: Option<Stacked>,
    /// The type of the whole buffer, if the rows are a batch and make one array.
    pub whole: Option<ArrayType>,
}

pub enum Data<T> {
    Absent,
    /// Every row's value, back to back.
    Packed(Lease),
    /// Waiting for [`super::Batch::supply`].
    Wanted,
    /// One target per row. Like the next, it is filled by [`super::Batch::fill`].
    Separate(Vec<T>),
    /// The whole array.
    Supplied(T),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cell {
    pub in_shard: usize,
    pub in_buffer: usize,
    /// In the buffer.
    pub len: usize,
    /// In the shard, where a value is below 4 GiB.
    pub stored_len: u32,
    pub widening: Option<(Dtype, Dtype)>,
    pub is_tagged: bool,
    pub is_upright: bool,
}

impl<T> Default for Values<T> {
    fn default() -> Self {
        let (cells, arrays, bytes, padding, stacked, whole) = Default::default();
        Self { cells, arrays, bytes, padding, data: Data::Absent, stacked, whole }
    }
}

impl<T> Values<T> {
    /// Where a row's value is in packed data.
    pub fn span(&self, row: usize) -> Range<usize> {
        let Cell { in_buffer, len, .. } = self.cells[row];
        in_buffer..in_buffer + len
    }

    /// Whether a row's value is in the form of [`crate::layout::tagged`].
    pub fn is_tagged(&self, row: usize) -> bool {
        self.cells[row].is_tagged
    }

    pub fn array_type(&self, row: usize) -> Option<&ArrayType> {
        self.arrays.get(row)?.as_ref()
    }

    /// For rows that all have the field.
    pub(super) fn as_one_array(&self, kind: &Kind) -> Option<ArrayType> {
        let mut array = match (kind, &self.stacked) {
            (_, Some(stacked)) => return Some(stacked.array.clone()),
            _ if self.cells.iter().any(|cell| cell.is_tagged) => return None,
            (Kind::FixedArray(array), _) => array.clone(),
            (Kind::Array(_), _) => {
                let (first, rest) = self.arrays.split_first()?;
                rest.iter().all(|other| other == first).then(|| first.clone())??
            }
            (kind, _) => ArrayType { dtype: kind.dtype()?, shape: Default::default() },
        };
        array.shape.insert(0, self.cells.len());
        Some(array)
    }

    /// Fills all of `buffer`.
    pub(super) fn copy(
        &self,
        rows: &Rows,
        (catalog, field): (&Catalog, &Field),
        buffer: &mut [u8],
        interrupt: Interrupt,
    ) -> Result<()> {
        let mut end = 0;
        for (row, cell) in self.cells.iter().enumerate() {
            if end < cell.in_buffer {
                ragged::pad(&mut buffer[end..cell.in_buffer], &self.padding);
            }
            let (shard, out) = (&rows.shard(row).bytes, &mut buffer[self.span(row)]);
            let copied = match (cell.widening, &field.treatment.image) {
                (None, None) => shard.copy(cell.in_shard, out),
                (Some(dtypes), _) => widening::copy(shard, cell.in_shard, dtypes, out),
                (_, Some(_)) if out.is_empty() => continue,
                (_, Some(operation)) => {
                    Error::check(interrupt)?;
                    let operation = Operation { is_upright: cell.is_upright, ..*operation };
                    let file = cell.in_shard..cell.in_shard + cell.stored_len as usize;
                    Some(operation.apply(shard, file, rows.keys[row], out).map_err(|flaw| {
                        let name = &field.column.name;
                        rows.flawed(catalog, row, format!("image {name:?} does not decode: {flaw}"))
                    })?)
                }
            };
            copied.expect("a format locates values inside the shard");
            // A row that lacks the field has an empty cell at the start.
            end = end.max(cell.in_buffer + cell.len);
        }
        ragged::pad(&mut buffer[end..], &self.padding);
        Ok(())
    }
}
