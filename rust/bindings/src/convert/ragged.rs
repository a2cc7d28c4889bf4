//! The tensors of ragged columns and packed rows.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmstream_core::batch::{Data, Stacked};
use shmstream_core::column::projection::Selected;
use shmstream_core::io::buffer::Lease;
use shmstream_core::layout::schema::{ArrayType, Dtype};

use super::{Batch, Converter};
use crate::stacking::{self, Boundaries};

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
        let Some(ragged) = field.ragged.as_ref().filter(|_| batch.packing.is_none()) else {
            return Ok(());
        };
        let (name, to_tensor) = (&field.column.name, self.to_tensor.bind(out.py()));
        add_boundaries(out, name, stacking::boundaries(name, &lengths, ragged, to_tensor)?)
    }

    pub(super) fn add_packing(&self, out: &Bound<PyDict>, batch: &mut Batch) -> PyResult<()> {
        let (Some(packing), Some((name, row_len))) = (&mut batch.packing, self.packed()) else {
            return Ok(());
        };
        let shape = [packing.lengths.len(), row_len][..].into();
        let positions = packing.positions.take().expect("a batch is converted once");
        let positions =
            self.whole(out.py(), &ArrayType { dtype: Dtype::I64, shape }, Data::Leased(positions))?;
        out.set_item(intern!(out.py(), "position_ids"), positions)?;
        let to_tensor = self.to_tensor.bind(out.py());
        add_boundaries(out, name, stacking::lengths(&packing.lengths, to_tensor)?)?;
        add_boundaries(out, name, stacking::offsets(name, &packing.segments, to_tensor)?)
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
            if let (Some(stacked), Data::Leased(lease)) = (&values.stacked, &values.data) {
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
}

fn add_boundaries(out: &Bound<PyDict>, column: &str, boundaries: Boundaries) -> PyResult<()> {
    let add = |(suffix, value)| out.set_item(format!("{column}_{suffix}"), value);
    boundaries.into_iter().try_for_each(add)
}
