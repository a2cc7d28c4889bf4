//! Places that hold datasets, as `shmstream._storage._location` describes them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use shmstream_core::catalog::stream_files::{self, StreamVersion};
use shmstream_core::format::Options;
use shmstream_core::source::remote::{Endpoint, Remote, Revision, Service};
use shmstream_core::source::{Directory, Source, SourceFile};

use crate::errors::{ConfigError, OrRaise, interruptibly};
use crate::projection::dtype_named;

type Pairs = Vec<(String, String)>;
/// An object's ETag and version.
type RevisionFields = (Option<String>, Option<String>);
pub type VersionFields = (u64, u64, i64, i64, u64);

#[derive(FromPyObject)]
struct Address {
    service: String,
    bucket: String,
    prefix: String,
    shown: String,
    server: String,
    defaults: Pairs,
    options: Pairs,
    headers: Pairs,
    credential_command: Vec<String>,
    may_use_machine: bool,
    takes_small_reads: bool,
    tries: u32,
    timeout: f64,
}

/// A prefix in an object store.
#[pyclass(frozen, from_py_object, module = "shmstream._native")]
#[derive(Clone)]
pub struct Bucket(pub Arc<Remote>);

#[pymethods]
impl Bucket {
    #[new]
    fn new(address: Address) -> PyResult<Self> {
        let service = match &*address.service {
            "s3" => Service::S3,
            "gs" => Service::Google,
            "azure" => Service::Azure,
            "http" => Service::Http,
            other => return Err(ConfigError::new_err(format!("unknown service {other:?}"))),
        };
        let endpoint = Endpoint {
            service,
            bucket: address.bucket,
            defaults: address.defaults,
            options: address.options,
            headers: address.headers,
            credential_command: address.credential_command,
            may_use_machine: address.may_use_machine,
            takes_small_reads: address.takes_small_reads,
            tries: address.tries,
            timeout: Duration::from_secs_f64(address.timeout),
        };
        Ok(Self(Arc::new(Remote::new(endpoint, address.prefix, address.shown, &address.server))))
    }

    fn list(&self, py: Python) -> PyResult<Vec<String>> {
        let found = interruptibly(py, |interrupt| self.0.list(&|_| true, interrupt))?;
        Ok(found.into_iter().map(|file| file.name).collect())
    }

    fn size(&self, py: Python, name: &str) -> PyResult<u64> {
        interruptibly(py, |interrupt| Ok(self.0.find(&[name], interrupt).remove(0)?.bytes))
    }

    fn read(&self, py: Python, name: &str) -> PyResult<Vec<u8>> {
        interruptibly(py, |interrupt| {
            SourceFile::find(&(self.0.clone() as _), name, interrupt)?.read_all(interrupt)
        })
    }

    fn write(&self, py: Python, name: &str, content: &[u8]) -> PyResult<()> {
        interruptibly(py, |interrupt| self.0.put(name, content.into(), interrupt))
    }

    fn write_if(
        &self,
        py: Python,
        name: &str,
        content: &[u8],
        expected: Option<RevisionFields>,
    ) -> PyResult<bool> {
        let expected = expected.map(|(e_tag, version)| Revision { e_tag, version });
        interruptibly(py, |interrupt| self.0.put_if(name, content.into(), expected, interrupt))
    }

    fn revision(&self, py: Python, name: &str) -> PyResult<(RevisionFields, i64)> {
        let (revision, age) = interruptibly(py, |interrupt| self.0.revision(name, interrupt))?;
        Ok(((revision.e_tag, revision.version), age))
    }

    fn delete(&self, py: Python, name: &str) -> PyResult<()> {
        interruptibly(py, |interrupt| self.0.delete(name, interrupt))
    }
}

#[derive(FromPyObject)]
enum Root {
    Bucket(Bucket),
    Directory(PathBuf),
}

impl From<Root> for Arc<dyn Source> {
    fn from(root: Root) -> Self {
        match root {
            Root::Bucket(Bucket(remote)) => remote,
            Root::Directory(path) => Arc::new(Directory(path)),
        }
    }
}

/// The fields of `shmstream._storage._files.Files`.
#[derive(FromPyObject)]
struct Files {
    patterns: Vec<String>,
    are_globs: bool,
    names: Option<Vec<String>>,
    format: Option<String>,
    block_size: Option<u64>,
    dtype: Option<String>,
    decodes: bool,
    validate_hash: Option<String>,
    is_tolerant: bool,
}

#[derive(FromPyObject)]
pub struct StreamSpec(
    Root,
    Option<(String, Root)>,
    Files,
    Option<(PathBuf, Option<PathBuf>)>,
    Option<VersionFields>,
);

impl TryFrom<StreamSpec> for stream_files::StreamSpec {
    type Error = PyErr;

    fn try_from(StreamSpec(root, split, files, local, built_on): StreamSpec) -> PyResult<Self> {
        let options = Options {
            patterns: files.patterns,
            are_globs: files.are_globs,
            names: files.names,
            split: split.map(|(name, parent)| (name, parent.into())),
            format: files.format,
            block_len: files.block_size,
            dtype: files.dtype.as_deref().map(dtype_named).transpose()?,
            decodes: files.decodes,
            hash: files.validate_hash.as_deref().map(str::parse).transpose().or_raise()?,
            is_tolerant: files.is_tolerant,
        };
        let built_on =
            built_on.map(|(index_hash, index_write_tag, index_modified, built, nonce)| {
                StreamVersion { index_hash, index_write_tag, index_modified, built, nonce }
            });
        Ok(Self { source: root.into(), local, built_on, options })
    }
}

pub fn version_fields(built_on: StreamVersion) -> VersionFields {
    (
        built_on.index_hash,
        built_on.index_write_tag,
        built_on.index_modified,
        built_on.built,
        built_on.nonce,
    )
}
