//! The native half of `MDSWriter`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shmstream_core::compression::Compression;
use shmstream_core::format::mds;
use shmstream_core::hash::Algorithm;
use shmstream_core::schema::{ArrayType, Dtype, Kind};
use shmstream_core::{Error, Result};

use crate::errors::{ConfigError, OrRaise, UsageError, interruptibly};
use crate::sources::Bucket;

#[pyclass(module = "shmstream._native")]
pub struct ShardBuilder {
    /// `None` once stored.
    builder: Option<mds::ShardBuilder>,
    compression: Option<Compression>,
    hashes: Vec<Algorithm>,
}

#[derive(IntoPyObject)]
struct FileRecord {
    bytes: usize,
    hashes: BTreeMap<&'static str, String>,
}

#[pymethods]
impl ShardBuilder {
    #[new]
    fn new(
        columns: Vec<(String, String)>,
        config: &[u8],
        size_limit: Option<usize>,
        compression: Option<&str>,
        hashes: Vec<String>,
    ) -> PyResult<Self> {
        let schema = columns.iter().map(|(name, encoding)| mds::column(name, encoding));
        let schema = schema.collect::<std::result::Result<_, _>>().map_err(ConfigError::new_err)?;
        Ok(Self {
            builder: Some(mds::ShardBuilder::new(schema, config.into(), size_limit)),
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

    fn push(&mut self, values: Vec<Bound<PyBytes>>) -> PyResult<bool> {
        let values: Vec<_> = values.iter().map(|value| value.as_bytes()).collect();
        self.builder
            .as_mut()
            .ok_or_else(already_stored)?
            .push(&values)
            .map_err(PyValueError::new_err)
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
        let (raw, compressed) = interruptibly(py, |interrupt| {
            let finished = builder.finish(self.compression, &self.hashes);
            let (bytes, raw, compressed) =
                finished.map_err(|cause| Error::io("compress", name.as_ref(), cause))?;
            if let Some(path) = directory.map(|directory| directory.join(name)) {
                let write = |mut file: File| file.write_all(&bytes).and_then(|()| file.sync_all());
                let written = File::create_new(&path).and_then(write);
                written.map_err(|cause| Error::io("write", &path, cause))?;
            }
            bucket.map(|bucket| bucket.0.put(name, bytes, interrupt)).transpose()?;
            Ok((raw, compressed))
        })?;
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
    mds::array_header(&array, states_dtype).map_err(PyValueError::new_err)
}
