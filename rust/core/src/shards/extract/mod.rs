//! The one way to get some samples of a shard without keeping the rest.
//!
//! A caller says which samples it needs and what it has: the whole shard, or only its file. The
//! method follows from that and from the format. A pass makes extracts in four cases:
//!
//! | Case | Samples | Input | Kept in |
//! |---|---|---|---|
//! | The shard is still downloading | One chunk's | File | Private memory |
//! | Each sample is a file of its own | One chunk's | File | Private memory |
//! | The cache or the pool is too small for whole windows | One phase's | Either | There |
//! | Neither the pool nor the cache has room | One stretch's | Whole | Private memory |

mod ranges;

use super::shard::{Residence, Shard, TRUNCATED};
use super::subset::{ROW_BYTES, Subset};
use crate::catalog::Catalog;
use crate::catalog::stream_files::ShardFile;
use crate::error::{Error, Interrupt, Result};
use crate::format::{Part, runs};
use crate::source::SourceFile;
use crate::sys::mapping::install_sigbus_handler;

/// An extract's table counts bytes in a `u32`, and its size is known only roughly beforehand.
const MAX_EXPECTED_BYTES: u64 = 2 << 30;

/// Says which samples to take from what.
pub struct Extract<'a> {
    pub number: u32,
    pub subset: &'a Subset,
    pub input: Input<'a>,
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Whole(&'a Shard),
    /// Only the samples are taken from the source, and checked by their checksums if they have
    /// any. So the shard must have an open table, be a slice, or be of a format that has grains.
    File(&'a ShardFile),
}

/// Records back to back, and where each ends.
struct Gathered {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Gathered {
    /// With room for the extract's table too.
    fn with_room(record_bytes: usize, samples: usize) -> Result<Self> {
        let (mut bytes, size) = (Vec::new(), record_bytes + samples * ROW_BYTES);
        bytes.try_reserve_exact(size).map_err(|_| no_memory(size))?;
        Ok(Self { bytes, ends: Vec::new() })
    }
}

/// Whether [`Input::File`] can give these samples, checked as well as the whole shard would be, and
/// at less cost.
pub fn is_best_from_file(
    catalog: &Catalog,
    number: u32,
    subset: &Subset,
    file: &SourceFile,
) -> bool {
    let (info, listing) = (catalog.shard(number), &catalog.stream_of(number).listing);
    match info.part.filter(|part| part.is_rewritten()) {
        // Even a format that has to read all of the shard then decodes only these samples.
        Some(part) => {
            subset.expected_bytes(info) <= MAX_EXPECTED_BYTES
                && listing.format.grains(part, info.samples).is_some()
        }
        None => listing.grains(&info) > 1 && is_cheaper_by_range(catalog, number, subset, file),
    }
}

/// For a shard that is not rewritten.
pub fn is_cheaper_by_range(
    catalog: &Catalog,
    number: u32,
    subset: &Subset,
    file: &SourceFile,
) -> bool {
    let info = catalog.shard(number);
    subset.expected_bytes(info) <= MAX_EXPECTED_BYTES
        && info.is_cheaper_by_range(file, &runs(&subset.indices))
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
        let is_rewritten = |number| catalog.shard(number).part.is_some_and(Part::is_rewritten);
        let mut by_range = Vec::new();
        for &Self { number, subset, input } in all {
            if let Input::File(ShardFile { file, .. }) = input
                && !is_rewritten(number)
            {
                let (info, runs) = (catalog.shard(number), runs(&subset.indices));
                by_range.push(ranges::Wanted { info, file, runs });
            }
        }
        let mut fetched = ranges::read_records(&by_range, interrupt)?.into_iter();
        let read = |extract: &Self| {
            let Gathered { bytes, ends } = match extract.input {
                Input::Whole(shard) => extract.copy_from(shard)?,
                Input::File(file) if is_rewritten(extract.number) => {
                    extract.rewrite(file, catalog, interrupt)?
                }
                Input::File(_) => fetched.next().expect("each such extract was fetched"),
            };
            let size = bytes.len();
            extract.subset.append_table(bytes, &ends).ok_or_else(|| no_memory(size))
        };
        all.iter().map(read).collect()
    }

    fn copy_from(&self, shard: &Shard) -> Result<Gathered> {
        let (mut bytes, mut ends) = (Vec::new(), Vec::with_capacity(self.subset.indices.len()));
        install_sigbus_handler();
        for &index in &self.subset.indices {
            let failed = || Error::corrupt(&shard.path, format_args!("cannot copy sample {index}"));
            shard.append_record(index, &mut bytes).ok_or_else(failed)?;
            ends.push(bytes.len());
        }
        if !shard.is_intact() {
            return Err(Error::corrupt(&shard.path, TRUNCATED));
        }
        Ok(Gathered { bytes, ends })
    }

    fn rewrite(
        &self,
        file: &ShardFile,
        catalog: &Catalog,
        interrupt: Interrupt,
    ) -> Result<Gathered> {
        let task = catalog.task(self.number, file, interrupt).expect("such a shard is a part");
        let mut bytes = Vec::new();
        let ends = task.run_for(&self.subset.indices, &mut |piece| {
            bytes.try_reserve(piece.len()).map_err(|_| no_memory(bytes.len() + piece.len()))?;
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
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

fn no_memory(bytes: usize) -> Error {
    Error::out_of_memory(bytes as u64, "some samples of a shard")
}
