//! The iterator over one pass.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use shmstream_core::pass::feed::Output;
use shmstream_core::pass::meter;
use shmstream_core::pass::ring::{Poll, Ring};
use shmstream_core::sys::fork::Owned;

use crate::convert::{Batch, Converter};
use crate::errors::{UsageError, WorkerError, to_python};
use crate::logging::attend;
use crate::python_buffer::{PythonBuffer, keep_freed_memory};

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

    /// Sets what `samples` and `is_over` gave at another time.
    fn restore(&self, samples: u64, is_over: bool) {
        self.samples.store(samples, Relaxed);
        self.is_over.store(is_over, Relaxed);
    }

    fn end(&self) {
        self.is_over.store(true, Relaxed);
    }
}

/// Where a pass's time has gone. It outlives the pass.
#[pyclass(frozen, module = "shmstream._native")]
pub struct Meter(Arc<meter::Meter>);

#[pymethods]
impl Meter {
    #[getter]
    fn is_loading(&self) -> bool {
        self.0.loads_under_way.load(Relaxed) > 0
    }

    /// The bytes, and the nanoseconds of loading, of gathering and of waiting.
    fn read(&self) -> [u64; 4] {
        let meter::Meter { bytes, loading, gathering, waiting, .. } = &*self.0;
        [bytes, loading, gathering, waiting].map(|counter| counter.load(Relaxed))
    }
}

#[pyclass(frozen, weakref, module = "shmstream._native")]
pub struct Pass {
    converter: Arc<Converter>,
    output: Output,
    /// Makes the tensors of a batch.
    empty: Option<Py<PyAny>>,
    meter: Arc<meter::Meter>,
    progress: Owned<Mutex<Progress>>,
    /// Why the rest of the pass must raise, if it must.
    refusal: OnceLock<String>,
    timeout: OnceLock<Duration>,
    /// Counts the samples that are handed over, with what to call when its count is due.
    follower: OnceLock<(Py<Tally>, Py<PyAny>)>,
}

struct Progress {
    /// Dropped with its last chunk: a loop that counts its steps never asks for the end.
    ring: RingSlot,
    /// The chunk that is being handed over row by row, and its next row.
    current: Option<(Batch, usize)>,
    /// The next batch, if it has been converted already.
    peeked: Option<Converted>,
}

/// Stopping a ring waits for its threads, which may be stuck in a read, so it lets go of the GIL.
struct RingSlot(Option<Ring<PythonBuffer>>);

impl RingSlot {
    fn stop_if_finished(&mut self) {
        if self.0.as_ref().is_some_and(Ring::is_finished) {
            *self = Self(None);
        }
    }
}

impl Drop for RingSlot {
    fn drop(&mut self) {
        if let Some(ring) = self.0.take() {
            Python::try_attach(|py| py.detach(|| drop(ring)));
        }
    }
}

struct Converted {
    batch: PyResult<Py<PyAny>>,
    items: usize,
    bytes: usize,
}

impl Pass {
    pub fn new(converter: Arc<Converter>, output: Output, ring: Ring<PythonBuffer>) -> Self {
        keep_freed_memory();
        let meter = ring.meter().clone();
        let mut ring = RingSlot(Some(ring));
        ring.stop_if_finished();
        let progress = Owned::new(Mutex::new(Progress { ring, current: None, peeked: None }));
        let (empty, refusal, timeout, follower) = Default::default();
        Self { converter, output, empty, meter, progress, refusal, timeout, follower }
    }

    pub fn with_allocator(self, empty: Option<Py<PyAny>>) -> Self {
        Self { empty, ..self }
    }

    fn progress(&self) -> PyResult<MutexGuard<'_, Progress>> {
        self.progress.get().and_then(|progress| progress.try_lock().ok()).ok_or_else(|| {
            UsageError::new_err(
                "an iterator serves one thread at a time, in the process that created it: \
                 call iter() again here",
            )
        })
    }

    fn converted(&self, py: Python, batch: Batch) -> Converted {
        let (items, bytes) = (batch.rows.items(), batch.bytes());
        Converted { batch: self.converter.collated(py, batch).map(Bound::unbind), items, bytes }
    }

    fn hand_over<'py>(&self, py: Python<'py>, converted: Converted) -> PyResult<Bound<'py, PyAny>> {
        self.meter.bytes.fetch_add(converted.bytes as u64, Relaxed);
        self.count(py, converted.items)?;
        Ok(converted.batch?.into_bound(py))
    }

    /// Unless it `may_wait`, it gives only a chunk that is ready, and leaves a failure for later.
    fn next_chunk(
        &self,
        py: Python,
        slot: &mut RingSlot,
        may_wait: bool,
    ) -> PyResult<Option<Batch>> {
        // The last chunks may have left something to log.
        let Some(ring) = &mut slot.0 else { return attend(py).map(|()| None) };
        let mut waited = Duration::ZERO;
        loop {
            // Also when nothing is pending: a consumer such as `list` never looks for signals.
            attend(py)?;
            match ring
                .poll(&mut |allocation| PythonBuffer::new(py, allocation, self.empty.as_ref()))?
            {
                Poll::Ready(batch) => {
                    slot.stop_if_finished();
                    return Ok(Some(batch));
                }
                Poll::Failed(error) if may_wait => {
                    ring.note_raised();
                    return Err(to_python(error));
                }
                Poll::Pending if may_wait => {
                    if let Some(timeout) = self.timeout.get().filter(|&&most| waited > most) {
                        let problem = format!("the threads gave no batch in {timeout:?}");
                        return Err(WorkerError::new_err(problem));
                    }
                    let started = Instant::now();
                    py.detach(|| ring.wait());
                    let wait = started.elapsed();
                    self.meter.waiting.fetch_add(wait.as_nanos() as u64, Relaxed);
                    waited += wait;
                }
                _ => return Ok(None),
            }
        }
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
        let progress = &mut *self.progress()?;
        progress.current.take_if(|(batch, row)| *row == batch.rows.items());
        if let Some(reason) = self.refusal.get()
            && (progress.current.is_some()
                || progress.ring.0.is_some()
                || progress.peeked.is_some())
        {
            return Err(UsageError::new_err(reason.clone()));
        }
        if let Some(converted) = progress.peeked.take() {
            return self.hand_over(py, converted).map(Some);
        }
        let (batch, next_row) = match &mut progress.current {
            Some(current) => current,
            None => {
                let Some(mut batch) = self.next_chunk(py, &mut progress.ring, true)? else {
                    self.follower.get().inspect(|(tally, _)| tally.get().end());
                    return Ok(None);
                };
                if matches!(self.output, Output::Batches { .. }) {
                    return self.hand_over(py, self.converted(py, batch)).map(Some);
                }
                self.meter.bytes.fetch_add(batch.bytes() as u64, Relaxed);
                if self.output == Output::Lists || batch.rows.picks.len() == 1 {
                    self.converter.lend_arrays(py, &mut batch)?;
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

    /// The batch that comes next, if it is ready. It does not count as taken.
    fn peek(&self, py: Python) -> PyResult<Option<Py<PyAny>>> {
        let Progress { ring, peeked, .. } = &mut *self.progress()?;
        if peeked.is_none() && matches!(self.output, Output::Batches { .. }) {
            *peeked = self.next_chunk(py, ring, false)?.map(|batch| self.converted(py, batch));
        }
        Ok(peeked.as_ref().and_then(|next| Some(next.batch.as_ref().ok()?.clone_ref(py))))
    }

    #[getter]
    fn meter(&self) -> Meter {
        Meter(self.meter.clone())
    }

    /// What the random choices of the sample whose id was handed over last are made from.
    fn last_key(&self) -> Option<u64> {
        let progress = self.progress().ok()?;
        let (batch, next_item) = progress.current.as_ref()?;
        batch.rows.keys.get(next_item - 1).copied()
    }

    /// The id of the sample that was handed over last, or of that row in the last list.
    fn last_id(&self, row: Option<usize>) -> Option<u64> {
        let progress = self.progress().ok()?;
        let (batch, next_item) = progress.current.as_ref()?;
        let row = row.unwrap_or_else(|| batch.rows.first_of(next_item - 1));
        Some(self.converter.catalog.id_of(*batch.rows.picks.get(row)?))
    }

    /// Counts the samples that are handed over, and calls `on_due` when the tally says so.
    fn follow(&self, tally: Py<Tally>, on_due: Py<PyAny>) {
        let _ = self.follower.set((tally, on_due));
    }

    /// Makes a longer wait for one batch raise `WorkerError`.
    fn limit_wait(&self, seconds: f64) {
        if let Ok(timeout) = Duration::try_from_secs_f64(seconds) {
            let _ = self.timeout.set(timeout);
        }
    }

    /// Makes the rest of the pass raise `UsageError` with this reason.
    fn refuse(&self, reason: String) {
        let _ = self.refusal.set(reason);
    }
}
