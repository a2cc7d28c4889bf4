//! What a format is given to rewrite one shard.

use std::fmt::Display;
use std::io::BufRead;
use std::ops::Range;

use super::{Listing, Part, ShardInfo, contained, placeholder};
use crate::error::{Error, Interrupt, Result};
use crate::io::Sink;
use crate::layout::schema::Schema;
use crate::layout::{Layout, Records};
use crate::source::SourceFile;

pub struct Task<'a> {
    pub listing: &'a Listing,
    pub info: ShardInfo<'a>,
    pub part: &'a Part,
    /// The shard's first file.
    pub file: &'a SourceFile,
    pub is_compressed: bool,
    /// Only the columns that are read.
    pub schema: &'a Schema,
    /// The samples to write if not all, in ascending order.
    pub chosen: Option<&'a [u32]>,
    pub interrupt: Interrupt<'a>,
}

/// The runs of neighbours among ascending indices.
pub fn runs(indices: &[u32]) -> Vec<Range<u32>> {
    let runs = indices.chunk_by(|&index, &next| index + 1 == next);
    runs.map(|run| run[0]..run[0] + run.len() as u32).collect()
}

impl Task<'_> {
    /// Passes the shard's readable bytes to `sink`.
    pub fn run(&self, sink: Sink) -> Result<()> {
        self.write(sink).map_err(|error| placeholder::explain(self.file, error, self.interrupt))
    }

    fn write(&self, sink: Sink) -> Result<()> {
        let mut out = Records::new(self.schema.len(), sink);
        if self.part.is_slice {
            let pour = |input: &mut dyn BufRead| out.pour(self.file, input).map(drop);
            return self.file.stream(self.part.span.clone(), None, self.interrupt, pour);
        }
        contained(&self.file.path, || self.listing.format.rewrite(self, &mut out))?;
        let found = out.finish()?;
        match self.listing.layouts[self.info.schema as usize] {
            Layout::Records => self.check_count(found, self.info.samples as usize),
            _ => Ok(()),
        }
    }

    /// Passes only the records of the `chosen` samples to `sink`, and gives where each ends. The
    /// format must have [`grains`](super::Format::grains).
    pub fn run_for(self, chosen: &[u32], sink: Sink) -> Result<Vec<usize>> {
        let task = Task { chosen: Some(chosen), ..self };
        let mut out = Records::new(task.schema.len(), sink);
        contained(&task.file.path, || task.listing.format.rewrite(&task, &mut out))
            .map_err(|error| placeholder::explain(task.file, error, task.interrupt))?;
        let ends = out.into_ends()?;
        task.check_count(ends.len(), chosen.len()).map(|()| ends)
    }

    pub(super) fn is_chosen(&self, index: u32) -> bool {
        self.chosen.is_none_or(|chosen| chosen.binary_search(&index).is_ok())
    }

    /// Fails if reading the shard, or a part of it, has `found` more or fewer samples than it should.
    pub(super) fn check_count(&self, found: usize, expected: usize) -> Result<()> {
        if found == expected {
            return Ok(());
        }
        let listed = self.info.samples as usize;
        let found = listed.saturating_add(found).saturating_sub(expected);
        Err(self.corrupt(format_args!("it holds {found} samples, but the index says {listed}")))
    }

    pub(super) fn corrupt(&self, problem: impl Display) -> Error {
        Error::corrupt(&self.file.path, problem)
    }

    pub(super) fn column(&self, name: &str) -> Option<usize> {
        self.schema.iter().position(|column| column.name == name)
    }

    /// Some of the part's files, by their places in it.
    pub(super) fn files(&self, places: &[u32]) -> Result<Vec<SourceFile>> {
        let listed = places.iter().map(|place| self.listing.file(self.part.files.start + place));
        let names: Vec<_> = listed.clone().map(|(name, _)| name).collect();
        let found = SourceFile::find_all(&self.file.source, &names, self.interrupt);
        found.into_iter().zip(listed).map(|(file, (_, tag))| file?.written_as(tag)).collect()
    }
}
