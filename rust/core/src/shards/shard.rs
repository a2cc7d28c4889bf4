//! A shard that is ready to read, whole or in part.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::subset::{self, Subset, find_record};
use crate::catalog::Catalog;
use crate::error::{Error, Flaw, Result};
use crate::layout::Layout;
use crate::layout::checksums::{self, Seed};
use crate::shards::in_place::InPlace;
use crate::source::SourceFile;
use crate::sys::mapping::{Bytes, install_sigbus_handler};

pub const TRUNCATED: &str = "it was truncated, or its disk failed, while it was being read";

pub struct Shard {
    pub bytes: Bytes,
    /// The path of the stored file, for messages.
    pub path: Arc<Path>,
    /// The version of the file that it was made from. `None` if a hash identifies its content.
    pub source: Option<SourceFile>,
    pub layout: Layout,
    pub schema: u32,
    pub residence: Residence,
    /// Present if the residence is [`Residence::Source`].
    pub in_place: Option<InPlace>,
    samples: u32,
    /// `None` for an extract, which was checked when it was made.
    checksum_seed: Option<Seed>,
    /// For an extract, how many samples it keeps and their [`Subset::id`].
    extract: Option<(usize, u128)>,
}

/// Where a shard's bytes are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    /// The source file itself, in the page cache.
    Source,
    Pool,
    Cache,
    /// This process's own memory, because neither the pool nor the cache had room.
    Private,
}

impl Shard {
    /// `bytes` are the whole shard, or the extract of `subset`.
    pub fn new(
        catalog: &Catalog,
        number: u32,
        source: Option<SourceFile>,
        bytes: Bytes,
        residence: Residence,
        subset: Option<&Subset>,
    ) -> Result<Self> {
        let info = catalog.shard(number);
        let layout = catalog.layouts[info.schema as usize];
        let listed = || catalog.path_of(number, info.stored()).into();
        let path = source.as_ref().map_or_else(listed, |file| file.path.clone());
        let extract = subset.map(|subset| (subset.indices.len(), subset.id));
        if extract.is_none() {
            layout.check(&bytes, info.samples).map_err(|flaw| Error::corrupt(&path, flaw))?;
        }
        let (schema, samples) = (info.schema, info.samples);
        Ok(Self {
            bytes,
            path,
            source,
            layout,
            schema,
            residence,
            in_place: None,
            samples,
            checksum_seed: info.checksum_seed.filter(|_| extract.is_none()),
            extract,
        })
    }

    pub fn mapped_in_place(self, in_place: InPlace) -> Self {
        Self { in_place: Some(in_place), ..self }
    }

    /// Copies a sample's record. `None` if it is damaged, or there is no memory for it.
    pub fn append_record(&self, index: u32, bytes: &mut Vec<u8>) -> Option<()> {
        let (record, at) = (self.record(index).ok()?, bytes.len());
        bytes.try_reserve(record.len()).ok()?;
        bytes.resize(at + record.len(), 0);
        self.bytes.copy(record.start, &mut bytes[at..])
    }

    /// Whether it is whole, or the extract of just this subset.
    pub fn serves(&self, subset: Option<&Subset>) -> bool {
        self.extract.is_none_or(|(_, id)| subset.is_some_and(|subset| subset.id == id))
    }

    pub fn holds(&self, index: u32) -> bool {
        self.extract.is_none_or(|(count, _)| find_record(&self.bytes, count, index).is_some())
    }

    /// Whether everything copied so far was its real content, as far as is known.
    pub fn is_intact(&self) -> bool {
        self.bytes.is_intact() && !self.in_place.as_ref().is_some_and(InPlace::has_changed)
    }

    /// Whether it has to be loaded again: a source file with a new version, or a cached file that
    /// has shrunk or vanished.
    pub fn is_lost(&self) -> bool {
        if let Some(in_place) = &self.in_place {
            return in_place.is_outdated();
        }
        self.residence == Residence::Cache && {
            install_sigbus_handler();
            !self.bytes.is_intact()
        }
    }

    /// Whether each sample is checked when it is read, in place of the file's hash. That is for a
    /// shard that is short of memory, which hashing would read from disk once more.
    #[inline]
    pub fn checks_each_sample(&self) -> bool {
        self.bytes.is_paged()
            && self.checksum_seed.is_some()
            && self.in_place.as_ref().is_some_and(InPlace::may_be_checked_later)
    }

    /// Checks a sample that is about to be read, if [`Shard::checks_each_sample`].
    #[inline]
    pub fn check_when_read(
        &self,
        index: u32,
        record_bytes: usize,
    ) -> std::result::Result<(), Flaw> {
        match self.in_place.as_ref().filter(|_| self.checks_each_sample()) {
            Some(in_place) => in_place.check_once(index, record_bytes, || self.check_sample(index)),
            None => Ok(()),
        }
    }

    /// Checks a sample and its offsets against its checksum. Without one, it passes.
    pub fn check_sample(&self, index: u32) -> std::result::Result<(), Flaw> {
        let Some(seed) = self.checksum_seed else { return Ok(()) };
        seed.check_in(&self.bytes, self.samples, index, self.record(index)?)
    }

    /// The bytes that are read to find and check samples, apart from the samples themselves.
    pub fn tables(&self) -> Range<usize> {
        let Range { start, end } = match (self.extract, self.checksum_seed) {
            (Some((count, _)), _) => subset::table(&self.bytes, count),
            (None, Some(_)) => 0..checksums::place(self.samples, self.samples).start as usize,
            (None, None) => self.layout.table(&self.bytes, self.samples),
        };
        start..end.min(self.bytes.size())
    }

    /// The parts of [`Shard::tables`] for so many samples from `first` on. None for an extract.
    pub fn table_entries(&self, first: u32, count: u32) -> impl Iterator<Item = Range<usize>> {
        let ends = [first, first.saturating_add(count).min(self.samples)];
        let [start, end] = ends.map(|at| self.layout.entry_at(&self.bytes, self.samples, at));
        let offsets =
            start.zip(end).filter(|_| self.extract.is_none()).map(|(start, end)| start..end);
        let [start, end] = ends.map(|at| checksums::place(self.samples, at).start as usize);
        offsets.into_iter().chain(self.checksum_seed.map(|_| start..end))
    }

    /// Asks the CPU to fetch what [`Shard::record`] will read.
    #[inline]
    pub fn prefetch(&self, index: u32) {
        self.layout.prefetch(&self.bytes, self.samples, index);
    }

    #[inline]
    pub fn record(&self, index: u32) -> std::result::Result<Range<usize>, Flaw> {
        match self.extract {
            None => self.layout.record(&self.bytes, self.samples, index),
            Some((count, _)) => find_record(&self.bytes, count, index)
                .ok_or_else(|| "its cached copy is damaged".into()),
        }
    }
}
