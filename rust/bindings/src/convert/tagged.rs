//! Values that state their own type, as Python objects.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use shmstream_core::layout::tagged::{MAX_DEPTH, Token};

/// `decoder_for` takes the column's name, an encoding, and `True` for a value inside a column.
pub struct Untagger<'a, 'py> {
    pub rest: &'a [u8],
    pub column: &'a Bound<'py, PyString>,
    pub decoder_for: &'a Bound<'py, PyAny>,
}

impl<'py> Untagger<'_, 'py> {
    /// `None` if the sample does not have the column.
    pub fn whole(mut self) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = self.column.py();
        if self.rest.is_empty() { Ok(Some(py.None().into_bound(py))) } else { self.next(0) }
    }

    /// `None` also at the end of a list or dict.
    fn next(&mut self, depth: usize) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, damaged) = (self.column.py(), || PyValueError::new_err("its copy is damaged"));
        // A map takes two levels.
        let token = Token::read(&mut self.rest).filter(|_| depth <= 2 * MAX_DEPTH + 2);
        let mut items = || {
            std::iter::from_fn(|| self.next(depth + 1).transpose()).collect::<PyResult<Vec<_>>>()
        };
        Ok(Some(match token.ok_or_else(damaged)? {
            Token::Absent | Token::End => return Ok(None),
            Token::Null => py.None().into_bound(py),
            Token::Bool(value) => value.into_bound_py_any(py)?,
            Token::Int(value) => value.into_bound_py_any(py)?,
            Token::Float(value) => value.into_bound_py_any(py)?,
            Token::Text(text) => PyString::from_bytes(py, text)?.into_any(),
            Token::Bytes(bytes) => PyBytes::new(py, bytes).into_any(),
            Token::List => PyList::new(py, items()?)?.into_any(),
            Token::Tuple => PyTuple::new(py, items()?)?.into_any(),
            Token::Dict => {
                let dict = PyDict::new(py);
                while let Some(key) = self.next(depth + 1)? {
                    dict.set_item(key, self.next(depth + 1)?.ok_or_else(damaged)?)?;
                }
                dict.into_any()
            }
            Token::Encoded(encoding) => {
                let encoding = PyString::from_bytes(py, encoding)?;
                let decoder = self.decoder_for.call1((self.column, encoding, true))?;
                decoder.call1((self.next(depth + 1)?.ok_or_else(damaged)?,))?
            }
        }))
    }
}
