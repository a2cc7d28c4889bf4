//! The native half of `MDSWriter`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use shmstream_core::format::mds;
use shmstream_core::io::compression::Compression;
use shmstream_core::io::hash::Algorithm;
use shmstream_core::layout::header;
use shmstream_core::layout::schema::{ArrayType, Dtype, Kind};
use shmstream_core::{Error, Result};
use smallvec::SmallVec;

use crate::encoding::Encoded;
use crate::errors::{ConfigError, OrRaise, UsageError, interruptibly};
use crate::sources::Bucket;

#[pyclass(module = "shmstream._native")]
pub struct ShardBuilder {
    /// `None` once stored.
    builder: Option<mds::ShardBuilder>,
    compression: Option<Compression>,
    hashes: Vec<Algorithm>,
    /// Each column's name, and the function that encodes its values.
    columns: Vec<(Py<PyString>, Py<PyAny>)>,
    /// Once stored, its memory.
    spare: Vec<u8>,
}

#[derive(IntoPyObject)]
struct FileRecord {
    bytes: usize,
    hashes: BTreeMap<&'static str, String>,
}

#[pymethods]
impl ShardBuilder {
    /// It takes over the memory of a shard that has been `stored`.
    #[new]
    fn new(
        columns: Vec<(Bound<PyString>, String, Py<PyAny>)>,
        config: &[u8],
        size_limit: Option<usize>,
        compression: Option<&str>,
        hashes: Vec<String>,
        adds_checksums: bool,
        stored: Option<PyRefMut<Self>>,
    ) -> PyResult<Self> {
        let schema = columns
            .iter()
            .map(|(name, encoding, _)| mds::column(&name.to_string_lossy(), encoding));
        let schema = schema.collect::<std::result::Result<_, _>>().map_err(ConfigError::new_err)?;
        let spare = stored.map(|mut other| std::mem::take(&mut other.spare)).unwrap_or_default();
        Ok(Self {
            columns: columns.into_iter().map(|(name, _, encode)| (name.unbind(), encode)).collect(),
            spare: Vec::new(),
            builder: Some(mds::ShardBuilder::new(
                schema,
                config.into(),
                size_limit,
                adds_checksums,
                spare,
            )),
            compression: compression.map(str::parse).transpose().or_raise()?,
            hashes: hashes.iter().map(|name| name.parse()).collect::<Result<_>>().or_raise()?,
        })
    }

    #[getter]
    fn samples(&self) -> usize {
        self.builder.as_ref().map_or(0, mds::ShardBuilder::samples)
    }

    #[getter]
    fn size(&self) -> usize {
        self.builder.as_ref().map_or(0, mds::ShardBuilder::bytes)
    }

    /// Says whether there was room. What a value raises goes to `blame`, after its column's name.
    fn push(&mut self, sample: &Bound<PyAny>, blame: &Bound<PyAny>) -> PyResult<bool> {
        let (py, builder) = (sample.py(), self.builder.as_mut().ok_or_else(already_stored)?);
        let mut values = SmallVec::<[_; 8]>::new();
        for (column, (name, encode)) in builder.schema().iter().zip(&self.columns) {
            match sample
                .get_item(name)
                .and_then(|value| Encoded::of(value, column, encode.bind(py)))
            {
                Ok(value) => values.push(value),
                Err(error) if error.is_instance_of::<PyException>(py) => {
                    return Err(PyErr::from_value(blame.call1((name, error))?));
                }
                Err(error) => return Err(error),
            }
        }
        let pieces: SmallVec<[_; 8]> =
            values.iter().map(Encoded::pieces).collect::<PyResult<_>>()?;
        builder.push(&pieces).map_err(PyValueError::new_err)
    }

    /// Writes the shard to a new file and syncs it, or uploads it, or both.
    fn store(
        &mut self,
        py: Python,
        name: &str,
        directory: Option<PathBuf>,
        bucket: Option<Bucket>,
    ) -> PyResult<(FileRecord, Option<FileRecord>)> {
        let builder = self.builder.take().ok_or_else(already_stored)?;
        let mds::Finished { samples, raw, compressed, .. } = interruptibly(py, |interrupt| {
            let finished = builder.finish(self.compression, &self.hashes);
            let finished = finished.map_err(|cause| Error::io("compress", name.as_ref(), cause))?;
            let pieces = [&finished.head[..], &finished.samples];
            if let Some(path) = directory.map(|directory| directory.join(name)) {
                let write = |mut file: File| {
                    pieces
                        .iter()
                        .try_for_each(|piece| file.write_all(piece))
                        .and_then(|()| file.sync_all())
                };
                let written = File::create_new(&path).and_then(write);
                written.map_err(|cause| Error::io("write", &path, cause))?;
            }
            bucket.map(|bucket| bucket.0.put(name, pieces.concat(), interrupt)).transpose()?;
            Ok(finished)
        })?;
        self.spare = samples;
        let convert = |record: mds::FileRecord| FileRecord {
            bytes: record.bytes,
            hashes: record.hashes.into_iter().collect(),
        };
        Ok((convert(raw), compressed.map(convert)))
    }
}

fn already_stored() -> PyErr {
    UsageError::new_err("the shard has been stored")
}

#[derive(IntoPyObject)]
pub struct ColumnType {
    is_array: bool,
    size: Option<usize>,
    dtype: Option<&'static str>,
    shape: Option<Vec<usize>>,
}

#[pyfunction]
pub fn describe_column(name: &str, encoding: &str) -> PyResult<ColumnType> {
    let column = mds::column(name, encoding).map_err(ConfigError::new_err)?;
    let (is_array, dtype, shape) = match column.kind {
        Kind::Int => (false, Some(Dtype::I64), None),
        Kind::Scalar(dtype) => (false, Some(dtype), None),
        Kind::FixedArray(array) => (true, Some(array.dtype), Some(array.shape.to_vec())),
        Kind::Array(dtype) => (true, dtype, None),
        _ => (false, None, None),
    };
    Ok(ColumnType { is_array, size: column.fixed_bytes, dtype: dtype.map(Dtype::name), shape })
}

#[pyfunction]
pub fn array_header(dtype: &str, shape: Vec<usize>, states_dtype: bool) -> PyResult<Vec<u8>> {
    let unknown = || PyValueError::new_err(format!("MDS cannot store an array of {dtype}"));
    let array = ArrayType { dtype: Dtype::named(dtype).ok_or_else(unknown)?, shape: shape.into() };
    header::mds::array_header(&array, states_dtype).map_err(PyValueError::new_err)
}
