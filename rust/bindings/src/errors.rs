//! The one place where the core's errors become `shmstream.errors`.

use pyo3::prelude::*;
use shmstream_core::{Error, ErrorKind};

pyo3::import_exception!(shmstream.errors, AccessError);
pyo3::import_exception!(shmstream.errors, AllocationError);
pyo3::import_exception!(shmstream.errors, ConfigError);
pyo3::import_exception!(shmstream.errors, CorruptDataError);
pyo3::import_exception!(shmstream.errors, NotFoundError);
pyo3::import_exception!(shmstream.errors, SampleIndexError);
pyo3::import_exception!(shmstream.errors, StorageError);
pyo3::import_exception!(shmstream.errors, UsageError);

pub fn to_python(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind {
        ErrorKind::NotFound => NotFoundError::new_err(message),
        ErrorKind::Denied => AccessError::new_err(message),
        ErrorKind::Io => StorageError::new_err(message),
        ErrorKind::Corrupt => CorruptDataError::new_err(message),
        ErrorKind::Config => ConfigError::new_err(message),
        ErrorKind::OutOfRange => SampleIndexError::new_err(message),
        ErrorKind::OutOfMemory => AllocationError::new_err(message),
        ErrorKind::Usage | ErrorKind::Interrupted => UsageError::new_err(message),
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for shmstream_core::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(to_python)
    }
}
