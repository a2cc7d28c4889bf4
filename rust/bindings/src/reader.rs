//! Reads the samples of a catalog, and answers Python's questions about its shards.

use std::ffi::{CString, OsString};
use std::sync::Arc;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use shmstream_core::catalog::pick_among;
use shmstream_core::column::projection::Projection;
use shmstream_core::dataset::Dataset;
use shmstream_core::order::{Grouping, Pick};
use shmstream_core::pass::feed::Output;
use shmstream_core::pass::ring::Ring;
use shmstream_core::source::SourceFile;
use shmstream_core::{ErrorKind, Result};

use crate::catalog::Catalog;
use crate::convert::{Batch, Converter};
use crate::errors::{OrRaise, UsageError, interruptibly};
use crate::order::{Plan, Selection};
use crate::passes::Pass;
use crate::projection::Request;
use crate::python_buffer::PythonBuffer;
use crate::regions::job_settings;
use crate::sources::{VersionFields, version_fields};

/// A sample is read again if its shard's file was replaced or evicted meanwhile.
const MAX_READS: usize = 3;

#[pyclass(frozen, module = "shmstream._native")]
pub struct Reader {
    pub dataset: Dataset,
    converter: Arc<Converter>,
}

#[pymethods]
impl Reader {
    /// It takes the content of `catalog`, which is of no use afterwards.
    #[new]
    fn new(
        catalog: &mut Catalog,
        request: Request,
        sample_info: bool,
        decoder_for: &Bound<PyAny>,
        to_tensor: Py<PyAny>,
        collate: Py<PyAny>,
    ) -> PyResult<Self> {
        let catalog = catalog.take()?;
        let projection = Projection::new(&catalog.schemas, request.try_into()?).or_raise()?;
        let dataset = Dataset::new(catalog, projection);
        let converter =
            Arc::new(Converter::new(&dataset, sample_info, decoder_for, to_tensor, collate)?);
        Ok(Self { dataset, converter })
    }

    /// Whether a column has an operation that takes far longer than a copy.
    #[getter]
    fn is_slow(&self) -> bool {
        self.dataset.projection.is_slow()
    }

    /// For each stream, the selection of all its samples.
    #[getter]
    fn streams(&self) -> Vec<Selection> {
        self.dataset.catalog.streams.iter().map(|stream| Selection(stream.whole.clone())).collect()
    }

    /// The groups that a selection of the stream's documents makes.
    fn group(
        &self,
        py: Python,
        stream: usize,
        documents: Selection,
        lengths: PyReadonlyArray1<u32>,
    ) -> PyResult<Selection> {
        let (whole, lengths) = (&self.dataset.catalog.streams[stream].whole, lengths.as_slice()?);
        let grouping = self.dataset.projection.grouping.as_ref();
        let Some(&(rule, _)) = grouping.filter(|_| lengths.len() as u64 == whole.samples()) else {
            return Err(UsageError::new_err("these lengths do not group this stream"));
        };
        let lengths = lengths.into();
        Ok(Selection(
            py.detach(|| Grouping::select(documents.0, whole.clone(), lengths, rule)).into(),
        ))
    }

    /// The samples and the bytes in each of the stream's shards.
    fn shard_sizes(&self, stream: usize) -> Vec<(u32, u64)> {
        let listing = &self.dataset.catalog.streams[stream].listing;
        let shards = (0..listing.shard_count()).map(|number| listing.shard(number));
        shards.map(|shard| (shard.samples, shard.raw.bytes)).collect()
    }

    /// Each column's name and encoding, for each different schema.
    fn schemas(&self) -> Vec<Vec<(&str, &str)>> {
        let schemas = self.dataset.catalog.streams.iter().flat_map(|s| &s.listing.schemas);
        schemas.map(|schema| schema.iter().map(|c| (&*c.name, &*c.encoding)).collect()).collect()
    }

    /// Of a shard of the first stream: its file's name and size, and whether it has a hash.
    fn stored_file(&self, shard: usize) -> (&str, u64, bool) {
        let info = self.dataset.catalog.streams[0].listing.shard(shard);
        let (file, part) = (info.stored(), info.part.filter(|_| info.compressed.is_none()));
        (file.name, part.map_or(file.bytes, |part| part.stored_bytes), file.hash.is_some())
    }

    /// Whether the stream's index has hashes, going by its first shard.
    fn is_hashed(&self, stream: usize) -> bool {
        let listing = &self.dataset.catalog.streams[stream].listing;
        listing.shard_count() > 0 && listing.shard(0).stored().hash.is_some()
    }

    /// The files that a shard may be read from, the uncompressed one first.
    fn shard_files(&self, stream: usize, shard: usize) -> Vec<&str> {
        let listing = &self.dataset.catalog.streams[stream].listing;
        let info = listing.shard(shard);
        let noted = info.part.into_iter().flat_map(|part| part.files.clone());
        let noted = noted.map(|number| listing.file(number).0);
        [info.raw.name, info.stored().name].into_iter().chain(noted).collect()
    }

    fn shard_count(&self, stream: usize) -> usize {
        self.dataset.catalog.streams[stream].listing.shard_count()
    }

    /// Where the stream's files were found.
    fn root(&self, stream: usize) -> &std::ffi::OsStr {
        self.dataset.catalog.streams[stream].files.source.root().as_os_str()
    }

    fn format(&self, stream: usize) -> &str {
        self.dataset.catalog.streams[stream].listing.format.name()
    }

    fn classes(&self, stream: usize) -> &[String] {
        &self.dataset.catalog.streams[stream].listing.classes
    }

    fn stored_lengths<'py>(
        &self,
        py: Python<'py>,
        stream: usize,
    ) -> PyResult<Option<Bound<'py, PyArray1<u32>>>> {
        let lengths = interruptibly(py, |stop| self.dataset.catalog.lengths(stream, stop))?;
        Ok(lengths.map(|lengths| PyArray1::from_vec(py, lengths)))
    }

    fn verify(&self, py: Python, shard: u32) -> PyResult<()> {
        interruptibly(py, |interrupt| self.dataset.verify(shard, interrupt))
    }

    fn record_sizes<'py>(
        &self,
        py: Python<'py>,
        stream: usize,
    ) -> PyResult<Option<Bound<'py, PyArray1<u32>>>> {
        let sizes = interruptibly(py, |stop| self.dataset.catalog.record_sizes(stream, stop))?;
        Ok(sizes.map(|sizes| PyArray1::from_vec(py, sizes)))
    }

    /// A file beside the stream's index.
    fn read_file(&self, py: Python, stream: usize, name: &str) -> PyResult<Vec<u8>> {
        let source = &self.dataset.catalog.streams[stream].files.source;
        interruptibly(py, |interrupt| {
            SourceFile::find(source, name, interrupt)?.read_all(interrupt)
        })
    }

    fn index_digest(&self, stream: usize) -> u64 {
        self.dataset.catalog.streams[stream].listing.digest()
    }

    fn survey_digest(&self, stream: usize) -> Option<u64> {
        self.dataset.catalog.streams[stream].listing.survey_digest()
    }

    fn content_digest(&self, py: Python, stream: usize) -> PyResult<u64> {
        interruptibly(py, |interrupt| self.dataset.catalog.content_hash(stream, interrupt))
    }

    #[getter]
    fn stamps(&self) -> Vec<VersionFields> {
        self.dataset
            .catalog
            .streams
            .iter()
            .map(|stream| version_fields(stream.files.built_on))
            .collect()
    }

    #[getter]
    fn has_joined(&self) -> bool {
        self.dataset.has_joined()
    }

    fn check_before_use(&self) {
        self.dataset.catalog.check_before_use();
    }

    /// Of shards in place, by this process since it joined its job.
    #[getter]
    fn hashed_bytes(&self) -> u64 {
        self.dataset.hashed_bytes()
    }

    fn check_unchanged(&self, py: Python) -> PyResult<()> {
        interruptibly(py, |interrupt| self.dataset.catalog.check_unchanged(interrupt))
    }

    fn join(
        &self,
        py: Python,
        label: OsString,
        token: OsString,
        shm_limit_bytes: Option<u64>,
        disk_limit_bytes: Option<u64>,
    ) {
        let job = job_settings(label, token, shm_limit_bytes, disk_limit_bytes);
        py.detach(|| self.dataset.join(job));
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

    /// `key` is the seed of the operations' random choices.
    #[pyo3(signature = (id, is_padding=false, key=0))]
    fn get<'py>(
        &self,
        py: Python<'py>,
        id: i128,
        is_padding: bool,
        key: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let pick = self.dataset.catalog.pick(id).or_raise()?;
        let mut reads = 0;
        loop {
            reads += 1;
            match self.read_one(py, pick, is_padding, key)? {
                Err(error) if error.kind == ErrorKind::Lost && reads < MAX_READS => {}
                batch => {
                    let mut batch = batch.or_raise()?;
                    self.converter.lend_arrays(py, &mut batch)?;
                    return self.converter.sample(py, &batch, 0);
                }
            }
        }
    }

    /// With `empty`, the batches' arrays are gathered into the tensors that it makes.
    fn read_batches(
        &self,
        py: Python,
        plan: Plan,
        drop_last: bool,
        depth: Option<u64>,
        empty: Option<Py<PyAny>>,
    ) -> PyResult<Pass> {
        let output = Output::Batches { drop_last, caller_allocates: empty.is_some() };
        self.start(py, plan, output, depth).map(|pass| pass.with_allocator(empty))
    }

    fn read_samples(&self, py: Python, plan: Plan) -> PyResult<Pass> {
        self.start(py, plan, Output::Samples, None)
    }

    fn read_lists(&self, py: Python, plan: Plan) -> PyResult<Pass> {
        self.start(py, plan, Output::Lists, None)
    }

    fn read_ids(&self, py: Python, plan: Plan) -> PyResult<Pass> {
        self.start(py, plan, Output::Ids, None)
    }
}

impl Reader {
    fn read_one(
        &self,
        py: Python,
        pick: Pick,
        is_padding: bool,
        key: u64,
    ) -> PyResult<Result<Batch>> {
        let mut rows = match self.dataset.peek(pick).or_raise()? {
            Some(rows) => rows,
            None => interruptibly(py, |interrupt| self.dataset.load(pick, interrupt))?,
        };
        rows.ends_in_padding = is_padding;
        let Dataset { catalog, projection, .. } = &self.dataset;
        let mut gathered: Result<Batch> = match projection.is_slow() {
            false => self.dataset.gather(rows),
            true => {
                rows.keys.push(key);
                py.detach(|| self.dataset.gather(rows))
            }
        };
        if let Ok(batch) = &mut gathered
            && batch.is_unallocated()
        {
            batch.allocate(&mut |allocation| PythonBuffer::new(py, allocation, None))?;
            return Ok(batch.fill(catalog, projection, &|| false).and(gathered));
        }
        Ok(gathered)
    }

    fn start(&self, py: Python, plan: Plan, output: Output, depth: Option<u64>) -> PyResult<Pass> {
        let (share, node, threads) = (plan.share()?, plan.node(), plan.threads);
        let (settings, following) = plan.into_settings();
        let feed = py.detach(|| self.dataset.feed(settings, following, share, output, node));
        let (feed, shortfall) = feed.or_raise()?;
        if let Some(shortfall) = shortfall.filter(|_| share.worker == 0) {
            let message = CString::new(shortfall.to_string())?;
            PyErr::warn(py, &py.get_type::<PyUserWarning>(), &message, 1)?;
        }
        let ring = py.detach(|| Ring::start(feed, threads, depth));
        Ok(Pass::new(self.converter.clone(), output, ring.or_raise()?))
    }
}
