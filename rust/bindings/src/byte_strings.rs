//! `bytes` objects that a ring thread fills, without the GIL, before Python can see them.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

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

impl PendingBytes {
    pub fn new(py: Python, len: usize) -> PyResult<Self> {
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

impl Target for PendingBytes {
    fn memory(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: `object` keeps these `len` bytes alive, and is not shared until they are filled.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}
