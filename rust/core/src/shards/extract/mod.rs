//! The one way to get some samples of a shard without keeping the rest.
//!
//! A caller says which samples it needs and what it has: the whole shard, or only its file. The
//! method follows from that and from the format. A pass makes extracts in four cases:
//!
//! | Case | Samples | Input | Kept in |
//! |---|---|---|---|
//! | The shard is still downloading | One chunk's | File | Private memory |
//! | Each sample is a file of its own | One chunk's | File | Private memory |
//! | The cache is too small for whole windows | One phase's | Whole | The cache |
//! | Neither the pool nor the cache has room | One stretch's | Whole | Private memory |

mod ranges;

use super::shard::{Residence, Shard};
use super::subset::Subset;
use crate::catalog::Catalog;
use crate::catalog::stream_files::ShardFile;
use crate::error::{Error, Interrupt, Result};
use crate::format::Task;
use crate::layout::Records;

/// Says which samples to take from what.
pub struct Extract<'a> {
    pub number: u32,
    pub subset: &'a Subset,
    pub input: Input<'a>,
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Whole(&'a Shard),
    /// Only the samples are read from the source. So the shard must have a file for each sample,
    /// or an open table (see `ShardInfo::has_open_table`).
    File(&'a ShardFile),
}

/// Records back to back, and where each ends.
#[derive(Default)]
struct Gathered {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Extract<'_> {
    /// The extract's bytes, for storing.
    pub fn read(&self, catalog: &Catalog, interrupt: Interrupt) -> Result<Vec<u8>> {
        Self::read_all(std::slice::from_ref(self), catalog, interrupt).map(|mut all| all.remove(0))
    }

    /// The extract as a shard in private memory.
    pub fn open(&self, catalog: &Catalog, interrupt: Interrupt) -> Result<Shard> {
        self.shard_of(self.read(catalog, interrupt)?, catalog)
    }

    /// The same for several shards of one stream, whose requests go out together.
    pub fn open_all(all: &[Self], catalog: &Catalog, interrupt: Interrupt) -> Result<Vec<Shard>> {
        let read = Self::read_all(all, catalog, interrupt)?;
        all.iter().zip(read).map(|(extract, bytes)| extract.shard_of(bytes, catalog)).collect()
    }

    fn read_all(all: &[Self], catalog: &Catalog, interrupt: Interrupt) -> Result<Vec<Vec<u8>>> {
        let mut by_range = Vec::new();
        for Self { number, subset, input } in all {
            if let Input::File(ShardFile { file, .. }) = input
                && !has_file_per_sample(*number, catalog)
            {
                by_range.extend(subset.indices.iter().map(|&index| (*number, file, index)));
            }
        }
        let mut fetched = ranges::read_records(&by_range, catalog, interrupt)?.into_iter();
        let read = |extract: &Self| {
            let Gathered { bytes, ends } = match extract.input {
                Input::Whole(shard) => extract.copy_from(shard)?,
                Input::File(file) if has_file_per_sample(extract.number, catalog) => {
                    extract.read_sample_files(file, catalog, interrupt)?
                }
                Input::File(_) => join(fetched.by_ref().take(extract.subset.indices.len())),
            };
            let size = bytes.len() as u64;
            let bytes = extract.subset.append_table(bytes, &ends);
            bytes.ok_or_else(|| Error::out_of_memory(size, "some samples of a shard"))
        };
        all.iter().map(read).collect()
    }

    fn copy_from(&self, shard: &Shard) -> Result<Gathered> {
        let (mut bytes, mut ends) = (Vec::new(), Vec::with_capacity(self.subset.indices.len()));
        for &index in &self.subset.indices {
            let failed = || Error::corrupt(&shard.path, format_args!("cannot copy sample {index}"));
            shard.append_record(index, &mut bytes).ok_or_else(failed)?;
            ends.push(bytes.len());
        }
        Ok(Gathered { bytes, ends })
    }

    fn read_sample_files(
        &self,
        first: &ShardFile,
        catalog: &Catalog,
        interrupt: Interrupt,
    ) -> Result<Gathered> {
        let task = catalog.task(self.number, first, interrupt).expect("such a shard is a part");
        let task = Task { chosen: Some(&self.subset.indices), ..task };
        let mut bytes = Vec::new();
        let mut append = |piece: &[u8]| {
            bytes.extend_from_slice(piece);
            Ok(())
        };
        let mut out = Records::new(task.schema.len(), &mut append);
        task.listing.format.rewrite(&task, &mut out)?;
        let ends = out.into_ends()?;
        Ok(Gathered { bytes, ends })
    }

    fn shard_of(&self, bytes: Vec<u8>, catalog: &Catalog) -> Result<Shard> {
        let source = match self.input {
            Input::Whole(shard) => shard.source.clone(),
            Input::File(_) if has_file_per_sample(self.number, catalog) => None,
            Input::File(found) => Some(found.file.clone()),
        };
        Shard::new(
            catalog,
            self.number,
            source,
            bytes.into(),
            Residence::Private,
            Some(self.subset),
        )
    }
}

fn has_file_per_sample(number: u32, catalog: &Catalog) -> bool {
    catalog.stream_of(number).listing.format.has_file_per_sample()
}

fn join(records: impl Iterator<Item = Vec<u8>>) -> Gathered {
    let mut joined = Gathered::default();
    for record in records {
        joined.bytes.extend(record);
        joined.ends.push(joined.bytes.len());
    }
    joined
}
