//! Lets Python collate ragged arrays with the code that the core's own batches go through, and makes
//! the lengths and offsets that stand beside such arrays.

use numpy::{PyArray1, PyReadonlyArray1, PyUntypedArray};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict};
use shmstream_core::batch::{self, Packing};
use shmstream_core::column::projection::Ragged;

use crate::arrays::{Arrays, Contiguous, type_of};
use crate::errors::{CollateError, OrRaise};
use crate::projection::{Padding, ragged};

/// What tells where each sample is in a ragged column, each with the suffix of its key in a batch.
pub type Boundaries<'py> = Vec<(&'static str, Bound<'py, PyAny>)>;

/// Gives one tensor, and its boundaries.
#[pyfunction]
pub fn stack_ragged<'py>(
    column: &str,
    arrays: Vec<Bound<'py, PyUntypedArray>>,
    padding: Option<Padding>,
    to_tensor: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyDict>)> {
    static ARRAYS: PyOnceLock<Arrays> = PyOnceLock::new();
    let (py, ragged) = (to_tensor.py(), ragged(padding)?);
    let contiguous = Vec::from_iter(arrays.iter().map(Contiguous::new));
    let pairs = arrays.iter().zip(&contiguous);
    let parts = pairs.map(|(array, contiguous)| type_of(array).zip(contiguous.as_ref()?.bytes()));
    let parts = parts.collect::<Option<Vec<_>>>();
    let parts = parts.ok_or_else(|| PyValueError::new_err("expected numbers in C order"))?;
    let (stacked, buffer) = batch::stack(column, &parts, &ragged).or_raise()?;
    let array = ARRAYS.get_or_try_init(py, || Arrays::new(py))?.view(py, &stacked.array, buffer)?;
    let boundaries = boundaries(column, &stacked.lengths, &ragged, to_tensor)?;
    Ok((to_tensor.call1((array,))?, boundaries.into_py_dict(py)?))
}

/// The offsets of the segments in packed rows.
#[pyfunction]
pub fn packed_boundaries<'py>(
    column: &str,
    position_ids: PyReadonlyArray1<i64>,
    to_tensor: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyDict>> {
    let segments = Packing::segments_of(position_ids.as_slice()?);
    offsets(column, &segments, to_tensor)?.into_py_dict(to_tensor.py())
}

pub fn boundaries<'py>(
    column: &str,
    lens: &[usize],
    ragged: &Ragged,
    to_tensor: &Bound<'py, PyAny>,
) -> PyResult<Boundaries<'py>> {
    match ragged {
        Ragged::Pad { .. } => lengths(lens, to_tensor),
        Ragged::Concat => offsets(column, lens, to_tensor),
    }
}

pub fn lengths<'py>(lens: &[usize], to_tensor: &Bound<'py, PyAny>) -> PyResult<Boundaries<'py>> {
    let lengths = PyArray1::from_iter(to_tensor.py(), lens.iter().map(|&len| len as i64));
    Ok(vec![("lengths", to_tensor.call1((lengths,))?)])
}

/// As variable-length attention takes them.
pub fn offsets<'py>(
    column: &str,
    lens: &[usize],
    to_tensor: &Bound<'py, PyAny>,
) -> PyResult<Boundaries<'py>> {
    let ends = lens.iter().scan(0, |end, len| {
        *end += len;
        Some(i32::try_from(*end))
    });
    let offsets = [Ok(0)].into_iter().chain(ends).collect::<Result<Vec<_>, _>>().map_err(|_| {
        CollateError::new_err(format!("a batch of {column:?} is too long for 32-bit offsets"))
    })?;
    let py = to_tensor.py();
    Ok(vec![
        ("offsets", to_tensor.call1((PyArray1::from_slice(py, &offsets),))?),
        ("max_length", lens.iter().max().into_bound_py_any(py)?),
    ])
}
