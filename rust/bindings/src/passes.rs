//! The iterator over one pass.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use shmstream_core::feed::Output;
use shmstream_core::ring::{Poll, Ring};
use shmstream_core::sys::fork::Owned;

use crate::byte_strings::{PendingBytes, keep_freed_memory};
use crate::convert::{Batch, Converter};
use crate::errors::{UsageError, to_python};

/// How far a pass has been handed over. It outlives the pass, and holds none of its threads.
#[pyclass(frozen, module = "shmstream._native")]
#[derive(Default)]
pub struct Tally {
    samples: AtomicU64,
    due: AtomicU64,
    is_over: AtomicBool,
}

#[pymethods]
impl Tally {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[getter]
    fn samples(&self) -> u64 {
        self.samples.load(Relaxed)
    }

    /// Whether the end has been asked for.
    #[getter]
    fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    /// Returns whether the count is now due.
    fn add(&self, samples: u64) -> bool {
        // One thread at a time takes from a pass.
        self.samples.store(self.samples() + samples, Relaxed);
        self.samples() >= self.due.load(Relaxed)
    }

    fn set_due(&self, samples: u64) {
        self.due.store(samples, Relaxed);
    }

    fn end(&self) {
        self.is_over.store(true, Relaxed);
    }
}

#[pyclass(frozen, weakref, module = "shmstream._native")]
pub struct Pass {
    converter: Arc<Converter>,
    output: Output,
    progress: Owned<Mutex<Progress>>,
    refusal: OnceLock<String>,
    follower: OnceLock<(Py<Tally>, Py<PyAny>)>,
}

struct Progress {
    /// Dropped with its last chunk: a loop that counts its steps never asks for the end.
    ring: Option<Ring<PendingBytes>>,
    /// The chunk that is being handed over row by row, and its next row.
    current: Option<(Batch, usize)>,
}

impl Pass {
    pub fn new(converter: Arc<Converter>, output: Output, ring: Ring<PendingBytes>) -> Self {
        keep_freed_memory();
        let ring = Some(ring).filter(|ring| !ring.is_finished());
        let progress = Owned::new(Mutex::new(Progress { ring, current: None }));
        Self { converter, output, progress, refusal: OnceLock::new(), follower: OnceLock::new() }
    }

    fn count(&self, py: Python, samples: usize) -> PyResult<()> {
        match self.follower.get() {
            Some((tally, on_due)) if tally.get().add(samples as u64) => on_due.call0(py).map(drop),
            _ => Ok(()),
        }
    }
}

#[pymethods]
impl Pass {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut progress = self.progress.get().and_then(|progress| progress.try_lock().ok());
        let Some(progress) = progress.as_deref_mut() else {
            return Err(UsageError::new_err(
                "an iterator serves one thread at a time, in the process that created it: \
                 call iter() again here",
            ));
        };
        progress.current.take_if(|(batch, row)| *row == batch.rows.items());
        if let Some(reason) = self.refusal.get()
            && (progress.current.is_some() || progress.ring.is_some())
        {
            return Err(UsageError::new_err(reason.clone()));
        }
        let (batch, next_row) = match &mut progress.current {
            Some(current) => current,
            None => {
                let Some(batch) = next_chunk(py, &mut progress.ring)? else {
                    self.follower.get().inspect(|(tally, _)| tally.get().end());
                    return Ok(None);
                };
                if matches!(self.output, Output::Batches { .. }) {
                    self.count(py, batch.rows.items())?;
                    return self.converter.collated(py, batch).map(Some);
                }
                progress.current.insert((batch, 0))
            }
        };
        let items = if self.output == Output::Lists { batch.rows.items() } else { 1 };
        let row = std::mem::replace(next_row, *next_row + items);
        self.count(py, items)?;
        let item = match self.output {
            Output::Ids => {
                let id = self.converter.catalog.id_of(batch.rows.picks[row]) as i64;
                (if batch.rows.is_padding(row) { !id } else { id }).into_bound_py_any(py)
            }
            Output::Lists => self.converter.samples(py, batch),
            _ if batch.packing.is_some() => self.converter.packed_row(py, batch, row),
            _ => self.converter.sample(py, batch, row),
        };
        item.map(Some)
    }

    /// The id of the sample that was handed over last, or of that row in the last list.
    fn last_id(&self, row: Option<usize>) -> Option<u64> {
        let progress = self.progress.get()?.try_lock().ok()?;
        let (batch, next_item) = progress.current.as_ref()?;
        let row = row.unwrap_or_else(|| batch.rows.first_of(next_item - 1));
        Some(self.converter.catalog.id_of(*batch.rows.picks.get(row)?))
    }

    /// Counts the samples that are handed over, and calls `on_due` when the tally says so.
    fn follow(&self, tally: Py<Tally>, on_due: Py<PyAny>) {
        let _ = self.follower.set((tally, on_due));
    }

    /// Makes the rest of the pass raise `UsageError` with this reason.
    fn refuse(&self, reason: String) {
        let _ = self.refusal.set(reason);
    }
}

fn next_chunk(py: Python, slot: &mut Option<Ring<PendingBytes>>) -> PyResult<Option<Batch>> {
    let Some(ring) = slot else { return Ok(None) };
    loop {
        // Also when nothing is pending: a consumer such as `list` never looks for signals.
        py.check_signals()?;
        match ring.poll(&mut |len| PendingBytes::new(py, len))? {
            Poll::Ready(batch) => {
                slot.take_if(|ring| ring.is_finished());
                return Ok(Some(batch));
            }
            Poll::Failed(error) => return Err(to_python(error)),
            Poll::Finished => return Ok(None),
            Poll::Pending => py.detach(|| ring.wait()),
        }
    }
}
