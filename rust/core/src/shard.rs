//! A shard that is ready to read, whole or in part.

use std::ops::Range;

use crate::error::Error;
use crate::format::{Flaw, Format};
use crate::source::SourceFile;
use crate::sys::mapping::Bytes;

pub struct Shard {
    pub bytes: Bytes,
    pub source: SourceFile,
    pub format: &'static dyn Format,
    pub schema: u32,
    pub residence: Residence,
    samples: u32,
    /// For an extract, the index and the end of each sample that it keeps, in order of index.
    kept: Option<Vec<(u32, u32)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    /// The source file itself, in the page cache.
    Source,
    Pool,
    /// This process's own memory, because the pool had no room.
    Private,
}

impl Shard {
    pub fn new(
        bytes: Bytes,
        source: SourceFile,
        format: &'static dyn Format,
        schema: u32,
        samples: u32,
        residence: Residence,
    ) -> crate::Result<Self> {
        format.check(&bytes, samples).map_err(|flaw| Error::corrupt(&source.path, flaw))?;
        Ok(Self { bytes, source, format, schema, residence, samples, kept: None })
    }

    /// A copy of only the samples at `indices`, which ascend. `None` if one of them is damaged.
    pub fn extract(&self, indices: impl Iterator<Item = u32>) -> Option<Self> {
        let (mut bytes, mut kept) = (Vec::new(), Vec::new());
        for index in indices {
            let (record, at) = (self.record(index).ok()?, bytes.len());
            bytes.try_reserve(record.len()).ok()?;
            bytes.resize(at + record.len(), 0);
            self.bytes.copy(record.start, &mut bytes[at..])?;
            kept.push((index, u32::try_from(bytes.len()).ok()?));
        }
        bytes.shrink_to_fit();
        Some(Self { bytes: bytes.into(), source: self.source.clone(), kept: Some(kept), ..*self })
    }

    pub fn is_whole(&self) -> bool {
        self.kept.is_none()
    }

    pub fn holds(&self, index: u32) -> bool {
        self.kept.as_ref().is_none_or(|kept| place_of(kept, index).is_some())
    }

    #[inline]
    pub fn record(&self, index: u32) -> Result<Range<usize>, Flaw> {
        let Some(kept) = &self.kept else {
            return self.format.record(&self.bytes, self.samples, index);
        };
        let place = place_of(kept, index).expect("an extract is used only for what it holds");
        let start = place.checked_sub(1).map_or(0, |previous| kept[previous].1);
        Ok(start as usize..kept[place].1 as usize)
    }
}

fn place_of(kept: &[(u32, u32)], index: u32) -> Option<usize> {
    kept.binary_search_by_key(&index, |&(index, _)| index).ok()
}
