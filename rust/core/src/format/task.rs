//! What a format is given to rewrite one shard.

use std::fmt::Display;
use std::io::BufRead;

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
    /// For a format with a file per sample, the samples to write if not all.
    pub chosen: Option<&'a [u32]>,
    pub interrupt: Interrupt<'a>,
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
        let (found, listed) = (out.finish()?, self.info.samples as usize);
        if found != listed && self.listing.layouts[self.info.schema as usize] == Layout::Records {
            return Err(
                self.corrupt(format_args!("it holds {found} samples, but the index says {listed}"))
            );
        }
        Ok(())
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
