//! Places arrays of varying length in one buffer: padded, back to back, or packed into rows.

use super::{Rows, Values};
use crate::catalog::Catalog;
use crate::column::projection::{Field, Projection, Ragged};
use crate::error::{Error, Kind, Result};
use crate::io::buffer::Lease;
use crate::layout::schema::ArrayType;
use crate::order::Piece;

/// Copying positions is quicker than counting them.
static COUNTING: [i64; 4096] = {
    let (mut numbers, mut at) = ([0; 4096], 0);
    while at < numbers.len() {
        numbers[at] = at as i64;
        at += 1;
    }
    numbers
};

/// A column as one array.
pub struct Stacked {
    pub array: ArrayType,
    /// Of each sample. Packed rows have theirs in [`Packing`].
    pub lengths: Vec<usize>,
}

/// What packed rows hold.
pub struct Packing {
    /// For each token apart from the overlap, its place in its segment, as an `i64`.
    pub positions: Option<Lease>,
    /// The lengths of the documents' parts in those rows, and of the padding.
    pub segments: Vec<usize>,
    /// Of each row, with the overlap and without padding.
    pub lengths: Vec<usize>,
}

impl Packing {
    pub(super) fn of(rows: &Rows, projection: &Projection) -> Result<Option<Self>> {
        let (Some(groups), Some((row_len, _))) = (&rows.groups, projection.row_lens()) else {
            return Ok(None);
        };
        let (mut segments, mut lengths) = (Vec::new(), Vec::new());
        for (item, &end) in groups.ends.iter().enumerate() {
            let parts = groups.pieces[rows.first_of(item)..end].iter().map(|p| p.taken.len());
            let mut left = row_len;
            for part in parts.clone().chain([row_len]) {
                segments.extend(Some(part.min(left)).filter(|&len| len > 0));
                left -= part.min(left);
            }
            lengths.push(parts.sum());
        }
        let bytes = lengths.len().saturating_mul(row_len * size_of::<i64>());
        let mut positions = projection.positions.get().lease(bytes)?;
        let mut rest: &mut [i64] = bytemuck::cast_slice_mut(&mut positions);
        for &len in &segments {
            let segment = rest.split_off_mut(..len).expect("the segments fill the rows");
            let (head, tail) = segment.split_at_mut(len.min(COUNTING.len()));
            head.copy_from_slice(&COUNTING[..head.len()]);
            tail.iter_mut().zip(COUNTING.len() as i64..).for_each(|(out, at)| *out = at);
        }
        Ok(Some(Self { positions: Some(positions), segments, lengths }))
    }
}

impl<T> Values<T> {
    /// Moves the cells to their places, and chooses what goes between them.
    pub(super) fn arrange(
        &mut self,
        rows: &Rows,
        catalog: &Catalog,
        projection: &Projection,
        field: &Field,
    ) -> Result<()> {
        let packed = rows.groups.as_ref().zip(projection.row_lens());
        let Some(ragged) = field.treatment.ragged.filter(|_| rows.are_collated || packed.is_some())
        else {
            return Ok(());
        };
        let name = &field.column.name;
        let (mut array, mut lengths) = self.common_type(rows, catalog, name)?;
        if let Some(groups) = &rows.groups
            && (packed.is_some() || projection.grouping.as_ref().is_some_and(|(_, by)| by == name))
        {
            check_lengths(&lengths, &groups.pieces, name, |row, flaw| {
                rows.flawed(catalog, row, flaw)
            })?;
        }
        let too_large = || Error::out_of_memory(u64::MAX, format_args!("column {name:?}"));
        array.shape[0] = 1;
        let step = array.bytes().ok_or_else(too_large)?;
        let (count, width) = match (packed, ragged) {
            (Some((_, (_, width))), _) => (rows.items(), width),
            (None, Ragged::Concat) => {
                array.shape[0] = lengths
                    .iter()
                    .try_fold(0, |sum: usize, &n| sum.checked_add(n))
                    .ok_or_else(too_large)?;
                self.stacked = Some(Stacked { array, lengths });
                return Ok(());
            }
            (None, Ragged::Pad { multiple }) => {
                let longest = lengths.iter().copied().max().unwrap_or(0);
                (lengths.len(), longest.checked_next_multiple_of(multiple).ok_or_else(too_large)?)
            }
        };
        array.shape[0] = width;
        array.shape.insert(0, count);
        self.bytes = array.bytes().filter(|&bytes| bytes < 1 << 48).ok_or_else(too_large)?;
        if let Some((groups, _)) = packed {
            for (item, &end) in groups.ends.iter().enumerate() {
                let (own, mut at) = (rows.first_of(item)..end, item * width * step);
                for (cell, piece) in self.cells[own.clone()].iter_mut().zip(&groups.pieces[own]) {
                    let stored_step =
                        cell.widening.map_or(step, |(a, b)| step / b.bytes() * a.bytes());
                    cell.in_shard += piece.taken.start as usize * stored_step;
                    (cell.in_buffer, cell.len) = (at, piece.taken.len() * step);
                    at += cell.len;
                }
            }
            lengths.clear();
        } else {
            self.cells.iter_mut().enumerate().for_each(|(row, c)| c.in_buffer = row * width * step);
        }
        let fill = field.treatment.fills.iter().find(|(dtype, _)| *dtype == array.dtype);
        let (_, fill) = fill.ok_or_else(|| {
            let dtype = array.dtype.name();
            let problem = format_args!("column {name:?} is {dtype}, which cannot hold its padding");
            Error::config(problem).advising("Choose another value, or widen it with dtypes=")
        })?;
        self.stacked = Some(Stacked { array, lengths });
        self.padding = fill[..].into();
        Ok(())
    }

    /// The first row's type, and each row's length.
    fn common_type(
        &self,
        rows: &Rows,
        catalog: &Catalog,
        name: &str,
    ) -> Result<(ArrayType, Vec<usize>)> {
        let first = self.array_type(0).filter(|array| !array.shape.is_empty());
        let length = |row| {
            let (array, first) = (self.array_type(row)?, first?);
            let (&length, rest) = array.shape.split_first()?;
            (array.dtype == first.dtype && *rest == first.shape[1..]).then_some(length)
        };
        let differs = |row| {
            let describe = |row: usize| {
                let id = catalog.id_of(rows.picks[row]);
                match self.array_type(row) {
                    Some(ArrayType { dtype, shape }) => {
                        format!("sample {id} has {} {shape:?}", dtype.name())
                    }
                    None => format!("sample {id} has a null or another type"),
                }
            };
            let (one, other) = (describe(0), describe(row));
            Error::new(
                Kind::Collate,
                format_args!(
                    "cannot make a batch of column {name:?}, whose arrays may differ only in their \
                 first axis: {one}, and {other}"
                ),
            )
        };
        let lengths = (0..rows.picks.len()).map(|row| length(row).ok_or_else(|| differs(row)));
        let lengths = lengths.collect::<Result<_>>()?;
        Ok((first.expect("the first row has a length").clone(), lengths))
    }
}

fn check_lengths(
    lengths: &[usize],
    pieces: &[Piece],
    name: &str,
    flawed: impl Fn(usize, String) -> Error,
) -> Result<()> {
    let wrong = lengths.iter().zip(pieces).position(|(&len, piece)| len != piece.length as usize);
    wrong.map_or(Ok(()), |row| {
        let (found, expected) = (lengths[row], pieces[row].length);
        Err(flawed(row, format!(
            "its {name:?} has the length {found}, not {expected}: columns that are packed together \
             need equal lengths, and lengths.npz must be of this data"
        )))
    })
}

/// Repeats `fill` through the gap.
pub(super) fn pad(gap: &mut [u8], fill: &[u8]) {
    if fill.iter().all(|&byte| byte == 0) || gap.is_empty() {
        return gap.fill(0);
    }
    gap[..fill.len()].copy_from_slice(fill);
    let mut done = fill.len();
    while done < gap.len() {
        gap.copy_within(..done.min(gap.len() - done), done);
        done *= 2;
    }
}
