//! Turns gathered columns into samples, or into what `default_collate` would make of those samples.

mod ragged;
mod tagged;

use std::cell::Cell;
use std::sync::Arc;

use numpy::PyArray1;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use shmstream_core::batch::{self, Data};
use shmstream_core::catalog::Catalog;
use shmstream_core::column::projection::{Projection, Selected};
use shmstream_core::dataset::Dataset;
use shmstream_core::layout::schema::{ArrayType, Kind};

use tagged::Untagger;

use crate::arrays::Arrays;
use crate::errors::{CollateError, ConfigError, to_python};
use crate::python_buffer::PythonBuffer;

pub type Batch = batch::Batch<PythonBuffer>;

/// Arrays of this average size become views of the batch's buffer. Smaller ones are copied as quickly.
const LEND_FROM_BYTES: usize = 2048;
const INFO_KEYS: [&str; 3] = ["_id", "_stream", "_is_padding"];

pub struct Converter {
    pub catalog: Arc<Catalog>,
    projection: Arc<Projection>,
    /// For each field, its name and, if the core does not know its encoding, its decoder.
    fields: Vec<(Py<PyString>, Option<Py<PyAny>>)>,
    decoder_for: Py<PyAny>,
    adds_info: bool,
    arrays: Arrays,
    to_tensor: Py<PyAny>,
    collate: Py<PyAny>,
}

impl Converter {
    pub fn new(
        dataset: &Dataset,
        adds_info: bool,
        decoder_for: &Bound<PyAny>,
        to_tensor: Py<PyAny>,
        collate: Py<PyAny>,
    ) -> PyResult<Self> {
        let py = decoder_for.py();
        let mut names = dataset.projection.fields.iter().map(|field| &*field.column.name);
        if let Some(name) = names.find(|name| adds_info && INFO_KEYS.contains(name)) {
            let problem = format!("sample_info=True would hide the column {name:?}");
            return Err(ConfigError::new_err(problem));
        }
        let fields = dataset.projection.fields.iter().map(|field| {
            let column = &field.column;
            let decoder = (column.kind == Kind::Encoded)
                .then(|| decoder_for.call1((&column.name, &column.encoding, false)));
            Ok((
                PyString::intern(py, &column.name).unbind(),
                decoder.transpose()?.filter(|d| !d.is_none()).map(Bound::unbind),
            ))
        });
        Ok(Self {
            fields: fields.collect::<PyResult<_>>()?,
            catalog: dataset.catalog.clone(),
            projection: dataset.projection.clone(),
            decoder_for: decoder_for.clone().unbind(),
            adds_info,
            arrays: Arrays::new(py)?,
            to_tensor,
            collate,
        })
    }

    /// Makes each row's large arrays views of the buffer, which saves a copy. One view keeps the
    /// whole buffer alive, so this is only for one row, or for rows that are handed over together.
    pub fn lend_arrays(&self, py: Python, batch: &mut Batch) -> PyResult<()> {
        let (rows, is_uniform) = (batch.rows.picks.len(), batch.rows.is_uniform(&self.projection));
        for (values, field) in batch.columns.iter_mut().zip(&self.projection.fields) {
            let Data::Leased(lease) = &values.data else { continue };
            let kind = &field.column.kind;
            let is_aligned = matches!(kind, Kind::FixedArray(_) | Kind::Array(Some(_)))
                || rows == 1 && *kind == Kind::Array(None);
            if is_uniform
                && is_aligned
                && values.stacked.is_none()
                && lease.len() >= LEND_FROM_BYTES * rows
                && !(0..rows).any(|row| values.is_tagged(row))
                && let Data::Leased(lease) = std::mem::replace(&mut values.data, Data::Absent)
            {
                let array = |row| match kind {
                    Kind::FixedArray(array) => (array, values.span(row)),
                    _ => (values.array_type(row).expect("it is an array"), values.span(row)),
                };
                let views = self.arrays.views(py, lease, (0..rows).map(array))?;
                values.data =
                    Data::CallerRows(views.into_iter().map(PythonBuffer::finished).collect());
            }
        }
        Ok(())
    }

    /// One row as a dict. Writing to its arrays changes no other row.
    pub fn sample<'py>(
        &self,
        py: Python<'py>,
        batch: &Batch,
        row: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let sample = PyDict::new(py);
        for &Selected { field, .. } in self.layout(batch, row) {
            if let Some(value) = self.value(py, batch, field, row)? {
                sample.set_item(&self.fields[field].0, value)?;
            }
        }
        self.add_info(&sample, batch, row)?;
        Ok(sample.into_any())
    }

    pub fn samples<'py>(&self, py: Python<'py>, batch: &Batch) -> PyResult<Bound<'py, PyAny>> {
        list(py, batch, |row| self.sample(py, batch, row)).map(Bound::into_any)
    }

    fn add_info(&self, sample: &Bound<PyDict>, batch: &Batch, row: usize) -> PyResult<()> {
        if self.adds_info {
            let (pick, [id, stream, is_padding]) = (batch.rows.picks[row], INFO_KEYS);
            sample.set_item(id, self.catalog.id_of(pick))?;
            sample.set_item(stream, self.catalog.stream_number(pick.shard))?;
            sample.set_item(is_padding, batch.rows.is_padding(row))?;
        }
        Ok(())
    }

    pub fn collated<'py>(&self, py: Python<'py>, mut batch: Batch) -> PyResult<Bound<'py, PyAny>> {
        if !batch.rows.is_uniform(&self.projection) {
            if batch.columns.iter().any(|values| values.stacked.is_some()) {
                let problem = "cannot make a ragged batch of samples whose columns differ: choose \
                               common ones with columns=[...]";
                return Err(CollateError::new_err(problem));
            }
            return self.collate.bind(py).call1((py.None(), self.samples(py, &batch)?));
        }
        let collated = PyDict::new(py);
        for &Selected { field, .. } in self.layout(&batch, 0) {
            match batch.columns[field].stacked.take() {
                Some(stacked) => self.add_ragged(&collated, &mut batch, field, stacked)?,
                None => {
                    if let Some(column) = self.column(py, &mut batch, field)? {
                        collated.set_item(&self.fields[field].0, column)?;
                    }
                }
            }
        }
        self.add_packing(&collated, &mut batch)?;
        if self.adds_info {
            // A packed row has the id of its first document.
            let rows: Vec<_> = match batch.packing {
                Some(_) => (0..batch.rows.items()).map(|item| batch.rows.first_of(item)).collect(),
                None => (0..batch.rows.picks.len()).collect(),
            };
            let picks = || rows.iter().map(|&row| batch.rows.picks[row]);
            let ids = picks().map(|pick| self.catalog.id_of(pick) as i64);
            let streams = picks().map(|pick| self.catalog.stream_number(pick.shard) as i64);
            let flags = rows.iter().map(|&row| batch.rows.is_padding(row));
            let arrays = [
                PyArray1::from_iter(py, ids).into_any(),
                PyArray1::from_iter(py, streams).into_any(),
                PyArray1::from_iter(py, flags).into_any(),
            ];
            for (key, array) in INFO_KEYS.into_iter().zip(arrays) {
                collated.set_item(key, self.to_tensor.bind(py).call1((array,))?)?;
            }
        }
        Ok(collated.into_any())
    }

    fn layout(&self, batch: &Batch, row: usize) -> &[Selected] {
        &self.projection.layouts[batch.rows.schema(row) as usize]
    }

    /// `None` if no sample has it.
    fn column<'py>(
        &self,
        py: Python<'py>,
        batch: &mut Batch,
        field: usize,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (rows, values) = (batch.rows.picks.len(), &mut batch.columns[field]);
        let kind = &self.projection.fields[field].column.kind;
        if let Some(whole) = values.whole.take() {
            let data = std::mem::replace(&mut values.data, Data::Absent);
            let tensor = self.whole(py, &whole, data);
            return tensor.map(Some).map_err(|cause| self.undecodable(py, batch, field, 0, cause));
        }
        let absent = Cell::new(0);
        let values = list(py, batch, |row| {
            let value = self.value(py, batch, field, row)?;
            absent.update(|count| count + usize::from(value.is_none()));
            Ok(value.unwrap_or_else(|| py.None().into_bound(py)))
        })?;
        match kind {
            _ if absent.get() == rows => Ok(None),
            Kind::Text | Kind::Bytes => Ok(Some(values.into_any())),
            _ => self.collate.bind(py).call1((&self.fields[field].0, values)).map(Some),
        }
    }

    /// The tensor that is all of a column's buffer.
    fn whole<'py>(
        &self,
        py: Python<'py>,
        array: &ArrayType,
        data: Data<PythonBuffer>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match data {
            Data::CallerArray(tensor) => Ok(tensor.object(py)),
            Data::Leased(lease) => {
                self.to_tensor.bind(py).call1((self.arrays.view(py, array, lease)?,))
            }
            _ => unreachable!("an array has one buffer"),
        }
    }

    /// `None` if the sample does not have the column.
    fn value<'py>(
        &self,
        py: Python<'py>,
        batch: &Batch,
        field: usize,
        row: usize,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let values = &batch.columns[field];
        let untagged = |rest: &[u8]| {
            let (column, decoder_for) = (self.fields[field].0.bind(py), self.decoder_for.bind(py));
            let value = Untagger { rest, column, decoder_for }.whole();
            value.map_err(|cause| self.undecodable(py, batch, field, row, cause))
        };
        let stored = match &values.data {
            Data::CallerRows(objects) if values.is_tagged(row) => {
                return untagged(objects[row].object(py).cast::<PyBytes>()?.as_bytes());
            }
            Data::Leased(lease) if values.is_tagged(row) => {
                return untagged(&lease[values.span(row)]);
            }
            Data::CallerRows(objects) => Ok(objects[row].object(py)),
            Data::Leased(lease) => {
                let bytes = &lease[values.span(row)];
                match (&self.projection.fields[field].column.kind, values.array_type(row)) {
                    (Kind::Int, _) => {
                        Ok(i64::from_le_bytes(bytes.try_into()?).into_pyobject(py)?.into_any())
                    }
                    (Kind::Float, _) => f64::from_le_bytes(bytes.try_into()?).into_bound_py_any(py),
                    (Kind::Bool, _) => (bytes != [0]).into_bound_py_any(py),
                    (Kind::Scalar(dtype), _) => self.arrays.scalar(py, *dtype, bytes),
                    (Kind::FixedArray(array), _) | (_, Some(array)) => {
                        self.arrays.copy(py, array, bytes)
                    }
                    (Kind::Text, _) => PyString::from_bytes(py, bytes).map(Bound::into_any),
                    _ => Ok(PyBytes::new(py, bytes).into_any()),
                }
            }
            Data::Absent | Data::Unallocated | Data::CallerArray(_) => {
                unreachable!("a batch is complete before it is converted")
            }
        };
        let decoded = match &self.fields[field].1 {
            Some(decoder) => stored.and_then(|bytes| decoder.bind(py).call1((bytes,))),
            None => stored,
        };
        decoded.map(Some).map_err(|cause| self.undecodable(py, batch, field, row, cause))
    }

    #[cold]
    fn undecodable(
        &self,
        py: Python,
        batch: &Batch,
        field: usize,
        row: usize,
        cause: PyErr,
    ) -> PyErr {
        if !cause.is_instance_of::<PyException>(py) || cause.is_instance_of::<PyMemoryError>(py) {
            return cause;
        }
        let column = &self.projection.fields[field].column;
        let flaw =
            format!("column {:?} does not decode as {} ({cause})", column.name, column.encoding);
        let error = to_python(batch.rows.flawed(&self.catalog, row, flaw));
        error.set_cause(py, Some(cause));
        error
    }
}

fn list<'py>(
    py: Python<'py>,
    batch: &Batch,
    item: impl Fn(usize) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyList>> {
    let mut items = Vec::with_capacity(batch.rows.picks.len());
    for row in 0..batch.rows.picks.len() {
        items.push(item(row)?);
    }
    PyList::new(py, items)
}
