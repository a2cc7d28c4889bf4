//! A shard that is ready to read, whole or in part.
//!
//! An *extract* is some of a shard's samples back to back, and then the index and the end of each,
//! as two `u32`, in order of index.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use crate::catalog::Catalog;
use crate::error::{Error, Flaw, Result};
use crate::layout::Layout;
use crate::shards::in_place::InPlace;
use crate::source::SourceFile;
use crate::sys::mapping::{Bytes, arm_guard};

pub const TRUNCATED: &str = "it was truncated, or its disk failed, while it was being read";
const ROW_BYTES: usize = 2 * size_of::<u32>();

pub struct Shard {
    pub bytes: Bytes,
    /// The stored file's, for messages.
    pub path: Arc<Path>,
    /// `None` if the index's hash vouches for the content.
    pub source: Option<SourceFile>,
    pub layout: Layout,
    pub schema: u32,
    pub residence: Residence,
    /// If that is the source file.
    pub in_place: Option<InPlace>,
    samples: u32,
    /// For an extract, how many samples it keeps and their [`Subset::id`].
    kept: Option<(usize, u128)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    /// The source file itself, in the page cache.
    Source,
    Pool,
    Cache,
    /// This process's own memory, because neither of those had room.
    Private,
}

/// Some of a shard's samples.
pub struct Subset {
    /// Ascending, each once.
    pub indices: Vec<u32>,
    pub id: u128,
}

impl Subset {
    pub fn new(indices: impl IntoIterator<Item = u32>) -> Self {
        let mut indices = Vec::from_iter(indices);
        indices.sort_unstable();
        indices.dedup();
        Self { id: xxh3_128(bytemuck::cast_slice(&indices)), indices }
    }

    /// The extract of samples whose `records` lie back to back, and end at `ends`.
    pub fn pack(&self, mut records: Vec<u8>, ends: &[usize]) -> Option<Vec<u8>> {
        records.try_reserve_exact(ends.len() * ROW_BYTES).ok()?;
        for (&index, &end) in self.indices.iter().zip(ends) {
            records.extend([index, u32::try_from(end).ok()?].map(u32::to_le_bytes).as_flattened());
        }
        records.shrink_to_fit();
        Some(records)
    }

    pub fn expected_bytes(&self, sample_bytes: u64) -> u64 {
        self.indices.len() as u64 * (sample_bytes + ROW_BYTES as u64)
    }
}

impl Shard {
    /// `bytes` are the whole shard, or the extract of `choice`.
    pub fn new(
        catalog: &Catalog,
        number: u32,
        source: Option<SourceFile>,
        bytes: Bytes,
        residence: Residence,
        choice: Option<&Subset>,
    ) -> Result<Self> {
        let info = catalog.shard(number);
        let layout = catalog.layouts[info.schema as usize];
        let listed = || catalog.path_of(number, info.stored()).into();
        let path = source.as_ref().map_or_else(listed, |file| file.path.clone());
        let kept = choice.map(|choice| (choice.indices.len(), choice.id));
        if kept.is_none() {
            layout.check(&bytes, info.samples).map_err(|flaw| Error::corrupt(&path, flaw))?;
        }
        let (schema, samples) = (info.schema, info.samples);
        Ok(Self { bytes, path, source, layout, schema, residence, in_place: None, samples, kept })
    }

    pub fn mapped_in(self, place: InPlace) -> Self {
        Self { in_place: Some(place), ..self }
    }

    /// The bytes of an extract. `None` if one of its samples is damaged.
    pub fn pack(&self, choice: &Subset) -> Option<Vec<u8>> {
        let (mut bytes, mut ends) = (Vec::new(), Vec::with_capacity(choice.indices.len()));
        for &index in &choice.indices {
            self.append_record(index, &mut bytes)?;
            ends.push(bytes.len());
        }
        choice.pack(bytes, &ends)
    }

    pub fn append_record(&self, index: u32, bytes: &mut Vec<u8>) -> Option<()> {
        let (record, at) = (self.record(index).ok()?, bytes.len());
        bytes.try_reserve(record.len()).ok()?;
        bytes.resize(at + record.len(), 0);
        self.bytes.copy(record.start, &mut bytes[at..])
    }

    /// A private extract.
    pub fn extract(&self, choice: &Subset) -> Option<Self> {
        let (bytes, kept) = (self.pack(choice)?.into(), Some((choice.indices.len(), choice.id)));
        let (path, source) = (self.path.clone(), self.source.clone());
        Some(Self { bytes, path, source, in_place: None, kept, ..*self })
    }

    /// Whether it is whole, or the extract of just this choice.
    pub fn serves(&self, choice: Option<&Subset>) -> bool {
        self.kept.is_none_or(|(_, id)| choice.is_some_and(|choice| choice.id == id))
    }

    pub fn holds(&self, index: u32) -> bool {
        self.kept.is_none_or(|(count, _)| self.record_among(count, index).is_some())
    }

    /// Whether everything copied so far was its real content, as far as is known.
    pub fn is_intact(&self) -> bool {
        self.bytes.is_intact() && !self.in_place.as_ref().is_some_and(InPlace::has_changed)
    }

    /// Whether it has to be loaded again: a source file with a new version, or a cached file that
    /// has shrunk or vanished.
    pub fn is_lost(&self) -> bool {
        if let Some(place) = &self.in_place {
            return place.is_outdated();
        }
        self.residence == Residence::Cache && {
            arm_guard();
            !self.bytes.is_intact()
        }
    }

    /// Starts loading what [`Shard::record`] will read.
    #[inline]
    pub fn prefetch(&self, index: u32) {
        self.layout.prefetch(&self.bytes, self.samples, index);
    }

    #[inline]
    pub fn record(&self, index: u32) -> std::result::Result<Range<usize>, Flaw> {
        match self.kept {
            None => self.layout.record(&self.bytes, self.samples, index),
            Some((count, _)) => {
                self.record_among(count, index).ok_or_else(|| "its cached copy is damaged".into())
            }
        }
    }

    fn record_among(&self, count: usize, index: u32) -> Option<Range<usize>> {
        let table = self.bytes.size().checked_sub(count * ROW_BYTES)?;
        let cell =
            |row, column| self.bytes.u32_at(table + row * ROW_BYTES + column * ROW_BYTES / 2);
        let mut rows = 0..count;
        while rows.len() > 1 {
            let middle = rows.start.midpoint(rows.end);
            match cell(middle, 0)? <= index as usize {
                true => rows.start = middle,
                false => rows.end = middle,
            }
        }
        let start = rows.start.checked_sub(1).map_or(Some(0), |previous| cell(previous, 1))?;
        let end = cell(rows.start, 1)?;
        (cell(rows.start, 0)? == index as usize && start <= end && end <= table)
            .then_some(start..end)
    }
}
