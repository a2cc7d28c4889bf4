//! `bytes` objects and pinned tensors that a ring thread fills, without the GIL, before Python can see them.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use numpy::PyUntypedArray;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use shmstream_core::batch::{Allocation, CallerBuffer};
use shmstream_core::layout::schema::ArrayType;

use crate::arrays::Contiguous;

/// That of the widest element.
const ALIGNMENT: usize = 16;

/// A Python object, and its memory that the core writes a batch's values into.
pub struct PythonBuffer {
    object: Py<PyAny>,
    start: *mut MaybeUninit<u8>,
    len: usize,
}

// SAFETY: the pointer is into `object`, whose content only `&mut self` reaches.
unsafe impl Send for PythonBuffer {}
// SAFETY: `&self` does not touch the content.
unsafe impl Sync for PythonBuffer {}

/// glibc hands freed memory back to the kernel once it exceeds twice the largest block freed so far,
/// and faulting it in again for the next batch halves the speed. Freeing one untouched block of just
/// under its 32 MiB cap raises that mark, as freeing any large tensor does. Explicit settings win.
pub fn keep_freed_memory() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.swap(true, Relaxed) {
        let mut block = Vec::<u8>::new();
        let _ = block.try_reserve_exact(31 << 20);
        std::hint::black_box(block);
    }
}

impl PythonBuffer {
    /// `empty` takes a shape and the name of a type, and gives a new tensor.
    pub fn new(py: Python, allocation: Allocation, empty: Option<&Py<PyAny>>) -> PyResult<Self> {
        match allocation {
            Allocation::Bytes(len) => Self::bytes(py, len),
            Allocation::Array(array) => Self::tensor(
                empty.expect("the core asks for an array only if there is an allocator").bind(py),
                array,
            ),
        }
    }

    fn tensor(empty: &Bound<PyAny>, array_type: &ArrayType) -> PyResult<Self> {
        let tensor = empty.call1((&array_type.shape[..], array_type.dtype.name()))?;
        let array =
            tensor.call_method0(intern!(empty.py(), "numpy"))?.cast_into::<PyUntypedArray>()?;
        let array = Contiguous::new(&array).filter(|array| {
            array.bytes().map(<[u8]>::len) == array_type.bytes()
                && array.start().addr().is_multiple_of(ALIGNMENT)
        });
        let unsuitable = || PyValueError::new_err("the allocator gave an unsuitable tensor");
        let (array, len) = array.zip(array_type.bytes()).ok_or_else(unsuitable)?;
        Ok(Self { object: tensor.unbind(), start: array.start().cast(), len })
    }

    /// An object that needs no filling.
    pub fn finished(object: Bound<PyAny>) -> Self {
        Self { object: object.unbind(), start: std::ptr::dangling_mut(), len: 0 }
    }

    fn bytes(py: Python, len: usize) -> PyResult<Self> {
        keep_freed_memory();
        // SAFETY: a null source asks for a new object of `len` unset bytes, which the garbage
        // collector does not track. A value is below 4 GiB, so `len` fits.
        unsafe {
            let object = ffi::PyBytes_FromStringAndSize(std::ptr::null(), len as ffi::Py_ssize_t);
            let object = Bound::from_owned_ptr_or_err(py, object)?;
            let start = ffi::PyBytes_AsString(object.as_ptr()).cast();
            Ok(Self { object: object.unbind(), start, len })
        }
    }

    /// Only for a batch that has been filled. Nothing fills a batch twice.
    pub fn object<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        self.object.bind(py).clone()
    }
}

impl CallerBuffer for PythonBuffer {
    fn memory(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: `object` keeps these `len` bytes alive, and is not shared until they are filled.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    fn array_memory(&mut self) -> &mut [u8] {
        // SAFETY: as above. The memory is from PyTorch's allocator, so its bytes are only stale.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}
