//! A dataset's native half.

use std::cell::Cell;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use shmstream_core::catalog::pick_among;
use shmstream_core::dataset::{Dataset, Output};
use shmstream_core::pool::JobSettings;
use shmstream_core::ring::Ring;
use shmstream_core::{Interrupt, Result};

use crate::byte_strings::PendingBytes;
use crate::convert::{Batch, Converter};
use crate::errors::OrRaise;
use crate::order::{Plan, Selection};
use crate::passes::Pass;

const MAX_THREADS: usize = 16;
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "shmstream._native")]
pub struct Reader {
    dataset: Dataset,
    converter: Arc<Converter>,
}

#[pymethods]
impl Reader {
    #[new]
    fn new(
        directories: Vec<PathBuf>,
        columns: Option<Vec<String>>,
        validate_hash: Option<&str>,
        adds_info: bool,
        decoder_for: &Bound<PyAny>,
        to_tensor: Py<PyAny>,
        collate: Py<PyAny>,
    ) -> PyResult<Self> {
        let hash = validate_hash.map(str::parse).transpose().or_raise()?;
        let open = || Dataset::open(&directories, columns.as_deref(), hash);
        let dataset = decoder_for.py().detach(open).or_raise()?;
        let converter =
            Arc::new(Converter::new(&dataset, adds_info, decoder_for, to_tensor, collate)?);
        Ok(Self { dataset, converter })
    }

    /// All of each stream.
    #[getter]
    fn streams(&self) -> Vec<Selection> {
        self.dataset.catalog.streams.iter().map(|stream| Selection(stream.whole.clone())).collect()
    }

    fn index_digest(&self, stream: usize) -> u64 {
        self.dataset.catalog.streams[stream].listing.digest()
    }

    fn content_digest(&self, py: Python, stream: usize) -> PyResult<u64> {
        py.detach(|| self.dataset.catalog.content_hash(stream)).or_raise()
    }

    #[getter]
    fn index_hashes(&self) -> Vec<u64> {
        self.dataset.catalog.index_hashes()
    }

    #[getter]
    fn has_joined(&self) -> bool {
        self.dataset.has_joined()
    }

    fn check_unchanged(&self, py: Python, index_hashes: Vec<u64>) -> PyResult<()> {
        py.detach(|| self.dataset.catalog.check_unchanged(&index_hashes)).or_raise()
    }

    fn join(
        &self,
        py: Python,
        label: OsString,
        token: OsString,
        shm_limit_bytes: Option<u64>,
        disk_limit_bytes: Option<u64>,
    ) {
        let (label, token) = (label.to_string_lossy().into(), token.into_vec());
        py.detach(|| {
            self.dataset.join(JobSettings { label, token, shm_limit_bytes, disk_limit_bytes })
        });
    }

    /// Does nothing if the job has no directory, or no room in it.
    fn post_note(&self, py: Python, number: u64, text: &str) {
        py.detach(|| self.dataset.region().map(|region| region.post_note(number, text)));
    }

    fn read_note(&self, py: Python, number: u64) -> Option<String> {
        py.detach(|| self.dataset.region()?.read_note(number).ok())
    }

    /// The id of the sample at `place` in a selection of each stream.
    fn id_at(&self, selections: Vec<Selection>, place: i128) -> PyResult<u64> {
        let pick = pick_among(selections.iter().map(|selection| &*selection.0), place);
        Ok(self.dataset.catalog.id_of(pick.or_raise()?))
    }

    fn get<'py>(&self, py: Python<'py>, id: i128, is_padding: bool) -> PyResult<Bound<'py, PyAny>> {
        let pick = self.dataset.catalog.pick(id).or_raise()?;
        let mut rows = match self.dataset.peek(pick).or_raise()? {
            Some(rows) => rows,
            None => interruptibly(py, |interrupt| self.dataset.load(pick, interrupt))?,
        };
        rows.ends_in_padding = is_padding;
        let mut batch: Batch = self.dataset.gather(rows).or_raise()?;
        if batch.wants_targets() {
            batch.supply(&mut |len| PendingBytes::new(py, len))?;
            batch.fill(&self.dataset.catalog).or_raise()?;
        }
        self.converter.sample(py, &batch, 0)
    }

    fn read_batches(
        &self,
        py: Python,
        plan: Plan,
        drop_last: bool,
        depth: Option<u64>,
    ) -> PyResult<Pass> {
        self.start(py, plan, Output::Batches { drop_last }, depth)
    }

    fn read_samples(&self, py: Python, plan: Plan) -> PyResult<Pass> {
        self.start(py, plan, Output::Samples, None)
    }

    fn read_ids(&self, py: Python, plan: Plan) -> PyResult<Pass> {
        self.start(py, plan, Output::Ids, None)
    }
}

impl Reader {
    fn start(&self, py: Python, plan: Plan, output: Output, depth: Option<u64>) -> PyResult<Pass> {
        let (share, readers) = (plan.share()?, plan.readers_on_node());
        let (settings, following) = plan.into_settings();
        let ring = py.detach(|| {
            let cpus = std::thread::available_parallelism().map_or(1, usize::from);
            let cpus = (cpus / readers as usize).clamp(1, MAX_THREADS);
            Ring::start(
                self.dataset.feed(settings, following, share, output, readers)?,
                cpus,
                depth,
            )
        });
        Ok(Pass::new(self.converter.clone(), output, ring.or_raise()?))
    }
}

/// Works without the GIL, and stops for an exception from a signal handler.
fn interruptibly<T: Send>(
    py: Python,
    work: impl FnOnce(Interrupt) -> Result<T> + Send,
) -> PyResult<T> {
    py.detach(|| {
        let (checked, raised) = (Cell::new(Instant::now()), Cell::new(None));
        let result = work(&|| {
            checked.get().elapsed() > SIGNAL_CHECK_INTERVAL && {
                checked.set(Instant::now());
                Python::attach(|py| py.check_signals()).map_err(|e| raised.set(Some(e))).is_err()
            }
        });
        raised.take().map_or_else(|| result.or_raise(), Err)
    })
}
