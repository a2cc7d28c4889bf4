//! The one place where the core's errors become `shmstream.errors`.

use std::cell::{Cell, OnceCell};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use shmstream_core::{Error, ErrorKind, Interrupt, Result};

use crate::logging::attend;

const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

pyo3::import_exception!(shmstream.errors, AccessError);
pyo3::import_exception!(shmstream.errors, AllocationError);
pyo3::import_exception!(shmstream.errors, CollateError);
pyo3::import_exception!(shmstream.errors, ConfigError);
pyo3::import_exception!(shmstream.errors, CorruptDataError);
pyo3::import_exception!(shmstream.errors, NotFoundError);
pyo3::import_exception!(shmstream.errors, SampleIndexError);
pyo3::import_exception!(shmstream.errors, StorageError);
pyo3::import_exception!(shmstream.errors, UnreachableError);
pyo3::import_exception!(shmstream.errors, UsageError);
pyo3::import_exception!(shmstream.errors, WorkerError);

pub fn to_python(error: Error) -> PyErr {
    // The core's messages have one line, so a newline is a name's. Python escapes the rest.
    let message = error.to_string().replace('\n', "\\n");
    match error.kind {
        ErrorKind::NotFound => NotFoundError::new_err(message),
        ErrorKind::Denied => AccessError::new_err(message),
        ErrorKind::Unreachable => UnreachableError::new_err(message),
        ErrorKind::Io | ErrorKind::NoRoom | ErrorKind::Lost => StorageError::new_err(message),
        ErrorKind::Corrupt => CorruptDataError::new_err(message),
        ErrorKind::Config => ConfigError::new_err(message),
        ErrorKind::Collate => CollateError::new_err(message),
        ErrorKind::OutOfRange => SampleIndexError::new_err(message),
        ErrorKind::OutOfMemory => AllocationError::new_err(message),
        ErrorKind::Usage | ErrorKind::Interrupted => UsageError::new_err(message),
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(to_python)
    }
}

/// Works without the GIL, and stops for an exception from a signal handler.
pub fn interruptibly<T: Send>(
    py: Python,
    work: impl FnOnce(Interrupt) -> Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(|| {
        let (checked, raised) = (Cell::new(Instant::now()), OnceCell::new());
        // Once it has said so, it keeps saying so.
        let result = work(&|| {
            if raised.get().is_none() && checked.get().elapsed() > SIGNAL_CHECK_INTERVAL {
                checked.set(Instant::now());
                let _ = Python::attach(attend).map_err(|error| raised.set(error));
            }
            raised.get().is_some()
        });
        raised.into_inner().map_or_else(|| result.or_raise(), Err)
    });
    attend(py).and(result)
}
