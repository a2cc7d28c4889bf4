//! The tensors of ragged columns and packed rows.

use numpy::PyArray1;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmstream_core::batch::{Data, Stacked};
use shmstream_core::column::projection::{Ragged, Selected};
use shmstream_core::io::buffer::Lease;
use shmstream_core::layout::schema::{ArrayType, Dtype};

use super::{Batch, Converter};
use crate::errors::CollateError;

impl Converter {
    pub(super) fn add_ragged(
        &self,
        out: &Bound<PyDict>,
        batch: &mut Batch,
        field: usize,
        Stacked { array, lengths }: Stacked,
    ) -> PyResult<()> {
        let data = std::mem::replace(&mut batch.columns[field].data, Data::Absent);
        out.set_item(&self.fields[field].0, self.whole(out.py(), &array, data)?)?;
        let field = &self.projection.fields[field];
        match field.treatment.ragged {
            _ if batch.packing.is_some() => Ok(()),
            Some(Ragged::Concat) => self.add_offsets(out, &field.column.name, &lengths),
            _ => self.add_lengths(out, &field.column.name, &lengths),
        }
    }

    pub(super) fn add_packing(&self, out: &Bound<PyDict>, batch: &mut Batch) -> PyResult<()> {
        let (Some(packing), Some((name, row_len))) = (&mut batch.packing, self.packed()) else {
            return Ok(());
        };
        let shape = [packing.lengths.len(), row_len][..].into();
        let positions = packing.positions.take().expect("a batch is converted once");
        let positions =
            self.whole(out.py(), &ArrayType { dtype: Dtype::I64, shape }, Data::Packed(positions))?;
        out.set_item(intern!(out.py(), "position_ids"), positions)?;
        self.add_lengths(out, name, &packing.lengths)?;
        self.add_offsets(out, name, &packing.segments)
    }

    pub fn packed_row<'py>(
        &self,
        py: Python<'py>,
        batch: &Batch,
        item: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let row_of = |array: &ArrayType, lease: &Lease| {
            let row = ArrayType { dtype: array.dtype, shape: array.shape[1..].into() };
            let bytes = lease.len() / array.shape[0];
            self.arrays.copy(py, &row, &lease[item * bytes..][..bytes])
        };
        let (sample, first) = (PyDict::new(py), batch.rows.first_of(item));
        for &Selected { field, .. } in self.layout(batch, first) {
            let values = &batch.columns[field];
            if let (Some(stacked), Data::Packed(lease)) = (&values.stacked, &values.data) {
                sample.set_item(&self.fields[field].0, row_of(&stacked.array, lease)?)?;
            }
        }
        if let (Some(packing), Some((name, row_len))) = (&batch.packing, self.packed())
            && let Some(positions) = &packing.positions
        {
            let array =
                ArrayType { dtype: Dtype::I64, shape: [batch.rows.items(), row_len][..].into() };
            sample.set_item(intern!(py, "position_ids"), row_of(&array, positions)?)?;
            sample.set_item(format!("{name}_lengths"), packing.lengths[item])?;
        }
        self.add_info(&sample, batch, first)?;
        Ok(sample.into_any())
    }

    /// The column that rows are packed by, and their length without the overlap.
    fn packed(&self) -> Option<(&str, usize)> {
        Some((&self.projection.grouping.as_ref()?.1, self.projection.row_lens()?.0))
    }

    fn add_lengths(&self, out: &Bound<PyDict>, name: &str, lengths: &[usize]) -> PyResult<()> {
        let lengths = PyArray1::from_iter(out.py(), lengths.iter().map(|&len| len as i64));
        out.set_item(format!("{name}_lengths"), self.to_tensor.call1(out.py(), (lengths,))?)
    }

    /// As variable-length attention takes them.
    fn add_offsets(&self, out: &Bound<PyDict>, name: &str, lengths: &[usize]) -> PyResult<()> {
        let ends = lengths.iter().scan(0, |end, len| {
            *end += len;
            Some(i32::try_from(*end))
        });
        let offsets =
            [Ok(0)].into_iter().chain(ends).collect::<Result<Vec<_>, _>>().map_err(|_| {
                CollateError::new_err(format!("a batch of {name:?} is too long for 32-bit offsets"))
            })?;
        let offsets =
            self.to_tensor.call1(out.py(), (PyArray1::from_slice(out.py(), &offsets),))?;
        out.set_item(format!("{name}_offsets"), offsets)?;
        out.set_item(format!("{name}_max_length"), lengths.iter().max())
    }
}
