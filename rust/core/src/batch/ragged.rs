//! Stacks arrays that differ in their first axis: padded to one length, or back to back.
//!
//! It serves both the columns that the core gathers and the arrays that Python hands to [`stack`].

use std::mem::replace;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::column::projection::Ragged;
use crate::error::{Error, Kind, Result};
use crate::io::buffer::{BufferPool, Lease};
use crate::layout::schema::ArrayType;

/// More than a process can address.
const MAX_BYTES: usize = 1 << 48;

/// The bytes of one element, which are repeated between the arrays.
pub(super) type Padding = SmallVec<[u8; 16]>;

/// Several arrays as one.
pub struct Stacked {
    pub array: ArrayType,
    /// The first axis of each. Packed rows have theirs in [`super::Packing`].
    pub lengths: Vec<usize>,
}

/// Where each array goes in their buffer.
pub(super) struct Arrangement {
    pub stacked: Stacked,
    pub bytes: usize,
    /// Of one step along an array's first axis.
    pub step_bytes: usize,
    /// Of a padded row. `None` if the arrays are back to back.
    pub row_bytes: Option<usize>,
    pub padding: Padding,
}

/// Copies arrays, each of which is its type and its bytes, into a new buffer.
pub fn stack(
    column: &str,
    arrays: &[(ArrayType, &[u8])],
    ragged: &Ragged,
) -> Result<(Stacked, Lease)> {
    let array_of = |row: usize| arrays.get(row).map(|(array, _)| array);
    let (array, lengths) =
        common_type(column, arrays.len(), array_of, |row| format!("row {row} of the batch"))?;
    let arrangement = Arrangement::new(column, array, lengths, ragged, None)?;
    let mut buffer = Arc::<BufferPool>::default().lease(arrangement.bytes)?;
    write_padded(&mut buffer, arrangement.spans(), &arrangement.padding, |row, out| {
        out.copy_from_slice(arrays[row].1);
        Ok(())
    })?;
    Ok((arrangement.stacked, buffer))
}

/// The first array's type and each one's length, if they differ in nothing else.
pub(super) fn common_type<'a>(
    column: &str,
    count: usize,
    array_of: impl Fn(usize) -> Option<&'a ArrayType>,
    name_of: impl Fn(usize) -> String,
) -> Result<(ArrayType, Vec<usize>)> {
    let describe = |row| match array_of(row) {
        Some(array) => format!("{} has {} {:?}", name_of(row), array.dtype.name(), array.shape),
        None => format!("{} has a null or another type", name_of(row)),
    };
    let differs = |row| {
        let (one, other) = (describe(0), describe(row));
        let problem = format_args!(
            "cannot make a batch of column {column:?}, whose arrays may differ only in their \
             first axis: {one}, and {other}"
        );
        Error::new(Kind::Collate, problem)
    };
    let first = array_of(0).filter(|array| !array.shape.is_empty()).ok_or_else(|| differs(0))?;
    let length = |row| {
        let array = array_of(row)?;
        let (&length, rest) = array.shape.split_first()?;
        (array.dtype == first.dtype && *rest == first.shape[1..]).then_some(length)
    };
    let lengths = (0..count).map(|row| length(row).ok_or_else(|| differs(row)));
    Ok((first.clone(), lengths.collect::<Result<_>>()?))
}

impl Arrangement {
    /// Of what [`common_type`] gave. `packed_rows` is their number and length, if arrays share rows.
    pub fn new(
        column: &str,
        mut array: ArrayType,
        lengths: Vec<usize>,
        ragged: &Ragged,
        packed_rows: Option<[usize; 2]>,
    ) -> Result<Self> {
        let too_large = || Error::out_of_memory(u64::MAX, format_args!("column {column:?}"));
        array.shape[0] = 1;
        let step_bytes = array.bytes().ok_or_else(too_large)?;
        let (rows, padding) = match ragged {
            Ragged::Concat => (packed_rows, Padding::new()),
            Ragged::Pad { multiple, fills } => {
                let fill = fills.iter().find(|(dtype, _)| *dtype == array.dtype);
                let (_, fill) = fill.ok_or_else(|| cannot_pad(column, &array))?;
                let longest = lengths.iter().copied().max().unwrap_or(0);
                let width = longest.checked_next_multiple_of(*multiple).ok_or_else(too_large)?;
                (packed_rows.or(Some([lengths.len(), width])), fill[..].into())
            }
        };
        if let Some([count, width]) = rows {
            array.shape[0] = width;
            array.shape.insert(0, count);
        } else {
            let total = lengths.iter().try_fold(0, |sum: usize, &len| sum.checked_add(len));
            array.shape[0] = total.ok_or_else(too_large)?;
        }
        let bytes = array.bytes().filter(|&bytes| bytes < MAX_BYTES).ok_or_else(too_large)?;
        let row_bytes = rows.map(|[_, width]| width * step_bytes);
        Ok(Self { stacked: Stacked { array, lengths }, bytes, step_bytes, row_bytes, padding })
    }

    /// Of each array in the buffer, unless they are packed.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.stacked.lengths.iter().scan(0, |next, length| {
            let bytes = length * self.step_bytes;
            let start = replace(next, *next + self.row_bytes.unwrap_or(bytes));
            Some(start..start + bytes)
        })
    }
}

fn cannot_pad(column: &str, array: &ArrayType) -> Error {
    let dtype = array.dtype.name();
    let problem = format_args!("column {column:?} is {dtype}, which cannot hold its padding");
    Error::config(problem).advising("Choose another value, or widen it with dtypes=")
}

/// Has `write` fill each of the spans, which are in order, and pads the rest of the buffer.
pub(super) fn write_padded(
    buffer: &mut [u8],
    spans: impl Iterator<Item = Range<usize>>,
    padding: &[u8],
    mut write: impl FnMut(usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let mut end = 0;
    for (row, span) in spans.enumerate() {
        if end < span.start {
            pad(&mut buffer[end..span.start], padding);
        }
        // A row that lacks the column has an empty span at the start.
        end = end.max(span.end);
        write(row, &mut buffer[span])?;
    }
    pad(&mut buffer[end..], padding);
    Ok(())
}

fn pad(gap: &mut [u8], padding: &[u8]) {
    if padding.iter().all(|&byte| byte == 0) || gap.is_empty() {
        return gap.fill(0);
    }
    gap[..padding.len()].copy_from_slice(padding);
    let mut done = padding.len();
    while done < gap.len() {
        gap.copy_within(..done.min(gap.len() - done), done);
        done *= 2;
    }
}
