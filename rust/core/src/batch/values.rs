//! One column of a batch: where its values are, and where they go.

use std::ops::Range;

use super::Rows;
use super::ragged::{self, Arrangement, Padding, Stacked};
use crate::catalog::Catalog;
use crate::column::operation::{Destination, Input, Results};
use crate::column::projection::{Field, Projection};
use crate::error::{Error, Interrupt, Result};
use crate::io::buffer::Lease;
use crate::layout::schema::{ArrayType, Kind};
use crate::order::Groups;

pub struct Values<T> {
    /// One per row, or none if no row has this field.
    pub(super) cells: Vec<Cell>,
    /// Per row, if the field's type does not give the shape.
    pub(super) arrays: Vec<Option<ArrayType>>,
    /// The size of the buffer.
    pub(super) bytes: usize,
    pub(super) has_varying_results: bool,
    results: Results,
    padding: Padding,
    pub data: Data<T>,
    /// For a ragged column of a batch, and for packed rows.
    pub stacked: Option<Stacked>,
    /// The type of the whole buffer, if the rows are a batch and make one array.
    pub whole: Option<ArrayType>,
}

/// The memory that holds a column's values.
pub enum Data<T> {
    Absent,
    /// One buffer of the core's.
    Leased(Lease),
    /// The caller has yet to allocate it, in [`super::Batch::allocate`].
    Unallocated,
    /// A buffer of the caller's for each row. [`super::Batch::fill`] writes the values.
    CallerRows(Vec<T>),
    /// One buffer of the caller's for the whole array, likewise.
    CallerArray(T),
}

/// One row's value.
#[derive(Clone, Copy, Default)]
pub(super) struct Cell {
    /// Where it is read: in its shard, or among the results.
    pub source_start: usize,
    pub source_len: usize,
    /// Where it goes in the buffer.
    pub start: usize,
    pub len: usize,
    /// The stored column's place in its schema.
    pub column: u32,
    pub method: Method,
    pub is_tagged: bool,
}

/// How a value gets into the buffer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Method {
    #[default]
    CopyStored,
    /// The field's operation writes its result there.
    Apply,
    /// The operation is applied beforehand, because only that gives the result's size.
    CopyResult,
}

/// Reads one field of some rows.
#[derive(Clone, Copy)]
pub(super) struct FieldReader<'a> {
    pub rows: &'a Rows,
    pub catalog: &'a Catalog,
    pub field: &'a Field,
    pub interrupt: Interrupt<'a>,
}

impl Cell {
    fn source(&self) -> Range<usize> {
        self.source_start..self.source_start + self.source_len
    }

    fn span(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// Puts it at the end of a buffer of that size, which it increases.
    #[inline]
    pub fn append_to(&mut self, bytes: &mut usize) {
        self.start = *bytes;
        // A tagged value may have any size, and the numbers after it must be aligned.
        *bytes +=
            if self.is_tagged { self.len.next_multiple_of(size_of::<u64>()) } else { self.len };
    }
}

impl FieldReader<'_> {
    fn apply(&self, row: usize, cell: &Cell, destination: &mut Destination) -> Result<()> {
        let Self { rows, catalog, field, interrupt } = *self;
        let operation = field.operation.as_ref().expect("the cell's method says so");
        if operation.is_slow() {
            Error::check(interrupt)?;
        }
        let shard = rows.shard(row);
        let column = &catalog.schemas[shard.schema as usize][cell.column as usize];
        let input = Input { column, shard: &shard.bytes, span: cell.source(), key: rows.key(row) };
        operation.apply(input, destination).map_err(|flaw| rows.flawed(catalog, row, flaw))
    }

    /// Documents were grouped by their recorded lengths, so those must be the true ones.
    fn check_lengths(&self, lengths: &[usize], groups: &Groups) -> Result<()> {
        let mut pairs = lengths.iter().zip(&groups.pieces);
        let Some(row) = pairs.position(|(&len, piece)| len != piece.length as usize) else {
            return Ok(());
        };
        let (name, found, expected) =
            (&self.field.column.name, lengths[row], groups.pieces[row].length);
        let flaw = format!(
            "its {name:?} has the length {found}, not {expected}: columns that are packed together \
             need equal lengths, and lengths.npz must be of this data"
        );
        Err(self.rows.flawed(self.catalog, row, flaw))
    }
}

impl<T> Default for Values<T> {
    fn default() -> Self {
        let (cells, arrays, bytes, has_varying_results, results, padding, stacked, whole) =
            Default::default();
        let data = Data::Absent;
        Self { cells, arrays, bytes, has_varying_results, results, padding, data, stacked, whole }
    }
}

impl<T> Values<T> {
    /// Where a row's value is in [`Data::Leased`].
    pub fn span(&self, row: usize) -> Range<usize> {
        self.cells[row].span()
    }

    /// Whether a row's value is in the form of [`crate::layout::tagged`].
    pub fn is_tagged(&self, row: usize) -> bool {
        self.cells[row].is_tagged
    }

    pub fn array_type(&self, row: usize) -> Option<&ArrayType> {
        self.arrays.get(row)?.as_ref()
    }

    /// Applies an operation whose results vary in size. Its cells are then like any others.
    pub(super) fn make_results(&mut self, reader: FieldReader) -> Result<()> {
        self.arrays.resize(self.cells.len(), None);
        self.bytes = 0;
        for (row, cell) in self.cells.iter_mut().enumerate() {
            if cell.method == Method::CopyResult {
                let start = self.results.bytes().len();
                reader.apply(row, cell, &mut Destination::Appended(&mut self.results))?;
                let len = self.results.bytes().len() - start;
                (cell.source_start, cell.source_len, cell.len) = (start, len, len);
                if let Kind::Array(Some(dtype)) = reader.field.column.kind {
                    let shape = [len / dtype.bytes()][..].into();
                    self.arrays[row] = Some(ArrayType { dtype, shape });
                }
            }
            cell.append_to(&mut self.bytes);
        }
        Ok(())
    }

    /// Moves the cells of a ragged column to their places in its padded, joined or packed array.
    pub(super) fn arrange(&mut self, reader: FieldReader, projection: &Projection) -> Result<()> {
        let FieldReader { rows, catalog, field, .. } = reader;
        let packed = rows.groups.as_ref().zip(projection.row_lens());
        let Some(ragged) = field.ragged.as_ref().filter(|_| rows.are_collated || packed.is_some())
        else {
            return Ok(());
        };
        let name = &field.column.name;
        let name_of = |row: usize| format!("sample {}", catalog.id_of(rows.picks[row]));
        let (array, lengths) =
            ragged::common_type(name, rows.picks.len(), |row| self.array_type(row), name_of)?;
        if let Some(groups) = &rows.groups
            && (packed.is_some() || projection.grouping.as_ref().is_some_and(|(_, by)| by == name))
        {
            reader.check_lengths(&lengths, groups)?;
        }
        let packed_rows = packed.map(|(_, (_, width))| [rows.items(), width]);
        let mut arrangement = Arrangement::new(name, array, lengths, ragged, packed_rows)?;
        if let Some(((groups, _), row_bytes)) = packed.zip(arrangement.row_bytes) {
            self.pack(rows, groups, row_bytes, arrangement.step_bytes);
            arrangement.stacked.lengths.clear();
        } else {
            self.cells
                .iter_mut()
                .zip(arrangement.spans())
                .for_each(|(c, span)| c.start = span.start);
        }
        (self.bytes, self.padding) = (arrangement.bytes, arrangement.padding);
        self.stacked = Some(arrangement.stacked);
        Ok(())
    }

    /// Narrows each cell to the part of its document that its packed row takes.
    fn pack(&mut self, rows: &Rows, groups: &Groups, row_bytes: usize, step_bytes: usize) {
        for (item, &end) in groups.ends.iter().enumerate() {
            let (own, mut start) = (rows.first_of(item)..end, item * row_bytes);
            for (cell, piece) in self.cells[own.clone()].iter_mut().zip(&groups.pieces[own]) {
                let source_step = cell.source_len / (piece.length as usize).max(1);
                cell.source_start += piece.taken.start as usize * source_step;
                cell.source_len = piece.taken.len() * source_step;
                (cell.start, cell.len) = (start, piece.taken.len() * step_bytes);
                start += cell.len;
            }
        }
    }

    /// The type of the buffer, if it is one array. All rows must have the field.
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
    pub(super) fn write(&self, reader: FieldReader, buffer: &mut [u8]) -> Result<()> {
        let spans = self.cells.iter().map(Cell::span);
        ragged::write_padded(buffer, spans, &self.padding, |row, out| {
            let cell = &self.cells[row];
            match cell.method {
                Method::CopyStored => {
                    let copied = reader.rows.shard(row).bytes.copy(cell.source_start, out);
                    copied.expect("a format locates values inside the shard");
                }
                Method::CopyResult => out.copy_from_slice(&self.results.bytes()[cell.source()]),
                Method::Apply => {
                    let mut destination = Destination::InBatch(out);
                    reader.apply(row, cell, &mut destination)?;
                    // Anything unwritten would be stale bytes of an earlier batch.
                    assert!(
                        matches!(destination, Destination::InBatch([])),
                        "a result has its stated size"
                    );
                }
            }
            Ok(())
        })
    }
}
