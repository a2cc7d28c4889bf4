//! `bytes` objects that a ring thread fills, without the GIL, before Python can see them.

use std::mem::MaybeUninit;

use pyo3::ffi;
use pyo3::prelude::*;
use shmstream_core::batch::Target;

pub struct PendingBytes {
    object: Py<PyAny>,
    start: *mut MaybeUninit<u8>,
    len: usize,
}

// SAFETY: the pointer is into `object`, whose content only `&mut self` reaches.
unsafe impl Send for PendingBytes {}
// SAFETY: `&self` does not touch the content.
unsafe impl Sync for PendingBytes {}

impl PendingBytes {
    pub fn new(py: Python, len: usize) -> PyResult<Self> {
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

impl Target for PendingBytes {
    fn memory(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: `object` keeps these `len` bytes alive, and is not shared until they are filled.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}
