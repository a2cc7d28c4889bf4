//! A sample's values as bytes. Those that are already in their column's type need no Python code.

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFloat, PyInt, PyString};
use shmstream_core::layout::header::mds::array_header;
use shmstream_core::layout::schema::{ArrayType, Column, Dtype, Kind};
use smallvec::SmallVec;

use crate::arrays::Contiguous;

pub struct Encoded<'py> {
    head: SmallVec<[u8; 16]>,
    body: Body<'py>,
}

enum Body<'py> {
    None,
    Bytes(Bound<'py, PyBytes>),
    Array(Contiguous<'py>),
}

impl<'py> Encoded<'py> {
    /// `encode` takes any other value, and gives its bytes.
    pub fn of(
        value: Bound<'py, PyAny>,
        column: &Column,
        encode: &Bound<'py, PyAny>,
    ) -> PyResult<Self> {
        let number = |bytes: [u8; 8]| Self { head: bytes[..].into(), body: Body::None };
        let bytes = |bytes| Self { head: SmallVec::new(), body: Body::Bytes(bytes) };
        match &column.kind {
            _ if value.is_exact_instance_of::<PyBytes>() => return Ok(bytes(value.cast_into()?)),
            Kind::Int | Kind::Scalar(Dtype::I64) if value.is_exact_instance_of::<PyInt>() => {
                if let Ok(value) = value.extract::<i64>() {
                    return Ok(number(value.to_le_bytes()));
                }
            }
            Kind::Scalar(Dtype::F64) if value.is_exact_instance_of::<PyFloat>() => {
                return Ok(number(value.extract::<f64>()?.to_le_bytes()));
            }
            Kind::Text if value.is_exact_instance_of::<PyString>() => {
                return value.cast::<PyString>()?.encode_utf8().map(bytes);
            }
            Kind::Array(_) | Kind::FixedArray(_) => {
                if let Some(array) =
                    value.cast_exact().ok().and_then(|a| Self::array(a, &column.kind))
                {
                    return Ok(array);
                }
            }
            _ => {}
        }
        Ok(bytes(encode.call1((value,))?.cast_into()?))
    }

    fn array(array: &Bound<'py, PyUntypedArray>, kind: &Kind) -> Option<Self> {
        let descriptor = array.dtype();
        let is_it = |dtype: &Dtype| {
            dtype.name().as_bytes()[0] == descriptor.kind()
                && dtype.bytes() == descriptor.itemsize()
        };
        let dtype = Dtype::ALL.into_iter().find(is_it)?;
        let found = ArrayType { dtype, shape: array.shape().into() };
        let head = match kind {
            _ if descriptor.is_native_byteorder() == Some(false) => return None,
            Kind::FixedArray(fixed) => (*fixed == found).then(SmallVec::new)?,
            _ if kind.dtype().is_some_and(|stated| stated != dtype) => return None,
            _ => array_header(&found, kind.dtype().is_none()).ok()?.into(),
        };
        Some(Self { head, body: Body::Array(Contiguous::new(array)?) })
    }

    /// No Python code may run while they are in use.
    pub fn pieces(&self) -> PyResult<[&[u8]; 2]> {
        let changed = || PyValueError::new_err("an array changed while it was being written");
        let body = match &self.body {
            Body::None => &[],
            Body::Bytes(bytes) => bytes.as_bytes(),
            Body::Array(array) => array.bytes().ok_or_else(changed)?,
        };
        Ok([&self.head, body])
    }
}
