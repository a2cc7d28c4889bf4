//! Where the documents begin and end in packed rows.

use super::Rows;
use crate::column::projection::Projection;
use crate::error::Result;
use crate::io::buffer::Lease;

/// Copying positions is quicker than counting them.
static COUNTING: [i64; 4096] = {
    let (mut numbers, mut at) = ([0; 4096], 0);
    while at < numbers.len() {
        numbers[at] = at as i64;
        at += 1;
    }
    numbers
};

/// A *segment* is the part of a document that is in one row, or the padding at the end of a row.
/// A row's overlap with the next is in none.
pub struct Packing {
    /// Each token's place in its segment, as an `i64`.
    pub positions: Option<Lease>,
    /// The length of each segment.
    pub segments: Vec<usize>,
    /// Of each row, with the overlap and without padding.
    pub lengths: Vec<usize>,
}

impl Packing {
    /// `None` unless the rows are packed.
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

    /// The lengths of the segments, for rows that were handed over singly with their positions.
    pub fn segments_of(positions: &[i64]) -> Vec<usize> {
        positions.chunk_by(|_, &next| next != 0).map(<[i64]>::len).collect()
    }
}
