//! The first step of opening a dataset: listing what it holds. Python then chooses what to read,
//! and makes a `Reader` of the catalog.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmstream_core::catalog;
use shmstream_core::column::projection::result_column;
use shmstream_core::format::Progress;
use shmstream_core::layout::Layout;
use shmstream_core::layout::schema::Kind;

use crate::errors::{OrRaise, UsageError, interruptibly};
use crate::sources::StreamSpec;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// It is empty once a reader has taken it.
#[pyclass(module = "shmstream._native")]
pub struct Catalog(Option<catalog::Catalog>);

#[pymethods]
impl Catalog {
    /// `on_progress` gets the bytes that have been indexed, and their total.
    #[new]
    fn new(
        py: Python,
        specs: Vec<StreamSpec>,
        cache_limit_bytes: Option<u64>,
        on_progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let specs = specs.into_iter().map(TryInto::try_into).collect::<PyResult<Vec<_>>>()?;
        let raised = OnceLock::new();
        let opened = interruptibly(py, |interrupt| {
            let (progress, shown) = (Progress::default(), Cell::new(Instant::now()));
            let showing = || {
                if shown.get().elapsed() > PROGRESS_INTERVAL {
                    shown.set(Instant::now());
                    let counts = (progress.done.load(Relaxed), progress.total.load(Relaxed));
                    // Ctrl-C may raise inside this call.
                    let _ = Python::attach(|py| {
                        on_progress.call1(py, counts).map_err(|e| raised.set(e))
                    });
                }
                raised.get().is_some() || interrupt()
            };
            catalog::Catalog::open(&specs, cache_limit_bytes, &progress, &showing)
        });
        raised.into_inner().map_or(opened, Err).map(|opened| Self(Some(opened)))
    }

    /// For each stream, how a sample's columns are nested, if its index says.
    #[getter]
    fn structures(&self) -> PyResult<Vec<Option<&str>>> {
        Ok(self.get()?.streams.iter().map(|stream| stream.listing.structure.as_deref()).collect())
    }

    /// For each stream, whether its samples are blocks that are cut from one run of tokens.
    #[getter]
    fn are_blocks(&self) -> PyResult<Vec<bool>> {
        let listings = self.get()?.streams.iter().map(|stream| &stream.listing);
        Ok(listings.map(|listing| listing.layouts.iter().all(|&l| l == Layout::Rows)).collect())
    }

    /// For each column of each schema, once the operations have been applied: its name, whether it
    /// is an array, and whether its size varies.
    fn columns(&self, operations: &Bound<PyDict>) -> PyResult<Vec<(String, bool, bool)>> {
        let operations = crate::operations::operations(operations)?;
        let describe = |stored| {
            let column = result_column(stored, &operations).or_raise()?;
            let is_array = matches!(column.kind, Kind::Array(_) | Kind::FixedArray(_));
            Ok((column.name, is_array, column.fixed_bytes.is_none()))
        };
        self.get()?.schemas.iter().flatten().map(describe).collect()
    }
}

impl Catalog {
    pub fn take(&mut self) -> PyResult<catalog::Catalog> {
        self.0.take().ok_or_else(taken)
    }

    fn get(&self) -> PyResult<&catalog::Catalog> {
        self.0.as_ref().ok_or_else(taken)
    }
}

fn taken() -> PyErr {
    UsageError::new_err("a reader has taken this catalog")
}
