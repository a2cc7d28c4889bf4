//! NumPy arrays and scalars over gathered bytes.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shmstream_core::io::buffer::Lease;
use shmstream_core::layout::schema::{ArrayType, Dtype};

/// The `base` of an array, which returns the buffer to the ring when the last view of it is gone.
#[pyclass(frozen, module = "shmstream._native")]
struct BufferLease {
    _lease: Lease,
}

pub struct Arrays {
    descriptors: Vec<Py<PyArrayDescr>>,
}

impl Arrays {
    pub fn new(py: Python) -> PyResult<Self> {
        let describe = |dtype: Dtype| Ok(PyArrayDescr::new(py, dtype.name())?.unbind());
        Ok(Self { descriptors: Dtype::ALL.into_iter().map(describe).collect::<PyResult<_>>()? })
    }

    pub fn scalar<'py>(
        &self,
        py: Python<'py>,
        dtype: Dtype,
        bytes: &[u8],
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut word = [0; 8];
        word[..dtype.bytes()].copy_from_slice(bytes);
        let mut aligned = u64::from_ne_bytes(word);
        let descriptor = self.descriptors[dtype as usize].bind(py).as_dtype_ptr();
        // SAFETY: `aligned` holds one element, which NumPy copies. The descriptor is only borrowed.
        unsafe {
            let data = (&raw mut aligned).cast();
            let scalar = PY_ARRAY_API.PyArray_Scalar(py, data, descriptor, ptr::null_mut());
            Bound::from_owned_ptr_or_err(py, scalar)
        }
    }

    /// An array that owns a copy of `bytes`.
    pub fn copy<'py>(
        &self,
        py: Python<'py>,
        array: &ArrayType,
        bytes: &[u8],
    ) -> PyResult<Bound<'py, PyAny>> {
        check_size(array, bytes.len())?;
        // SAFETY: with no data NumPy allocates the array's size, which is that of `bytes`.
        unsafe {
            let object = self.create(py, array, ptr::null_mut())?;
            let data = (*npyffi::_PyArray_GET_ITEM_DATA(object.as_ptr().cast())).data;
            data.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            Ok(object)
        }
    }

    /// A writable array that is the lease's memory.
    pub fn view<'py>(
        &self,
        py: Python<'py>,
        array: &ArrayType,
        lease: Lease,
    ) -> PyResult<Bound<'py, PyAny>> {
        let whole = 0..lease.len();
        self.views(py, lease, [(array, whole)]).map(|mut views| views.remove(0))
    }

    /// Likewise for spans of it, which must be aligned for their elements.
    pub fn views<'py, 'a>(
        &self,
        py: Python<'py>,
        mut lease: Lease,
        arrays: impl IntoIterator<Item = (&'a ArrayType, Range<usize>)>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (start, len) = (lease.as_mut_ptr(), lease.len());
        let base = Bound::new(py, BufferLease { _lease: lease })?;
        let view = |(array, span): (&ArrayType, Range<usize>)| {
            check_size(array, span.len())?;
            assert!(
                span.start <= span.end
                    && span.end <= len
                    && span.start.is_multiple_of(array.dtype.bytes())
            );
            // SAFETY: the span has the array's size, and lies in memory that does not move with its
            // lease. The lease becomes the array's base, which takes a reference of its own, and no
            // Rust code reads it again.
            unsafe {
                let object = self.create(py, array, start.add(span.start))?;
                match PY_ARRAY_API.PyArray_SetBaseObject(
                    py,
                    object.as_ptr().cast(),
                    base.clone().into_ptr(),
                ) {
                    0 => Ok(object),
                    _ => Err(PyErr::fetch(py)),
                }
            }
        };
        arrays.into_iter().map(view).collect()
    }

    /// # Safety
    /// `data` must be null, or aligned memory of the array's size that outlives the array.
    unsafe fn create<'py>(
        &self,
        py: Python<'py>,
        array: &ArrayType,
        data: *mut u8,
    ) -> PyResult<Bound<'py, PyAny>> {
        let descriptor = self.descriptors[array.dtype as usize].bind(py).clone();
        // Without data, any flag would ask for Fortran order.
        let flags = if data.is_null() { 0 } else { NPY_ARRAY_WRITEABLE };
        // SAFETY: the shape is only read, and NumPy refuses a length that is negative as
        // `npy_intp`. It takes the descriptor's reference.
        unsafe {
            let object = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                npyffi::get_type_object(py, NpyTypes::PyArray_Type),
                descriptor.into_dtype_ptr(),
                array.shape.len() as c_int,
                array.shape.as_ptr().cast::<npy_intp>().cast_mut(),
                ptr::null_mut(),
                data.cast(),
                flags,
                ptr::null_mut(),
            );
            Bound::from_owned_ptr_or_err(py, object)
        }
    }
}

/// Someone's array of numbers in C order.
pub struct Contiguous<'py> {
    array: Bound<'py, PyUntypedArray>,
    len: usize,
}

impl<'py> Contiguous<'py> {
    pub fn new(array: &Bound<'py, PyUntypedArray>) -> Option<Self> {
        Some(Self { len: Self::len_of(array)?, array: array.clone() })
    }

    fn len_of(array: &Bound<PyUntypedArray>) -> Option<usize> {
        array.is_c_contiguous().then(|| array.len() * array.dtype().itemsize())
    }

    pub fn start(&self) -> *mut u8 {
        // SAFETY: it is a live NumPy array.
        unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(self.array.as_array_ptr())).data.cast() }
    }

    /// `None` if it has been resized since. Use them before any Python code runs.
    pub fn bytes(&self) -> Option<&[u8]> {
        if self.len == 0 {
            return Some(&[]);
        }
        let is_same = Self::len_of(&self.array) == Some(self.len);
        // SAFETY: the array has that many bytes in a row, and the GIL keeps it from being resized.
        is_same.then(|| unsafe { std::slice::from_raw_parts(self.start(), self.len) })
    }
}

/// An empty array's other lengths can be anything, and may overflow once it is stacked.
fn check_size(array: &ArrayType, bytes: usize) -> PyResult<()> {
    match array.bytes() == Some(bytes) {
        true => Ok(()),
        false => Err(PyValueError::new_err("the array's shape is impossible")),
    }
}
