//! Where one stream is stored, and the guard against reading two versions of it.

use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Interrupt, Kind, Result};
use crate::format::{self, Listing, Opening, Options, Progress, ShardInfo};
use crate::parallel;
use crate::source::{Directory, FileInfo, Source, SourceFile, Version};
use crate::storage::cache::{self, Cache, Name, Root};
use crate::storage::pool::Outcome;
use crate::storage::region::roots;
use crate::sys::fork::PerProcess;
use crate::sys::{SECOND, locked, nonce, now};

const MAX_INDEX_BYTES: u64 = 2 << 30;
/// A file server stamps files by its own clock, which it does not tell.
const CLOCK_MARGIN: i64 = 60 * SECOND;
const INDEX_NAME: &str = "index.json";
const SHARDS_AT_ONCE: usize = 1024;

/// What the user says of a stream.
pub struct StreamSpec {
    pub source: Arc<dyn Source>,
    /// The directory to keep the cache in, and the split's directory there. Without the second, a
    /// mounted source is copied only if it would be copied to the usual cache.
    pub local: Option<(PathBuf, Option<PathBuf>)>,
    /// From the process that built the dataset.
    pub built_on: Option<StreamVersion>,
    pub options: Options,
}

/// Which version of a stream a dataset was built on.
#[derive(Clone, Copy)]
pub struct StreamVersion {
    /// It also covers the write tags of the files that were noted.
    pub index_hash: u64,
    pub index_write_tag: u64,
    pub index_modified: i64,
    /// By the source's clock.
    pub built: i64,
    pub nonce: u64,
}

/// Whether shards are read through the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caching {
    Never,
    /// As far as there is room.
    Preferred,
    Always,
}

impl StreamSpec {
    pub fn caching(&self) -> Result<(Caching, Option<Root>)> {
        let chosen = self.local.as_ref().map(|(root, _)| &**root);
        if !self.source.is_mounted() || matches!(self.local, Some((_, Some(_)))) {
            return Ok((Caching::Always, Some(Root::new(chosen)?)));
        }
        let root = roots::is_network(self.source.root()).then(|| Root::new(chosen).ok()).flatten();
        let root = root.filter(|root| root.is_on_own_disk());
        Ok((if root.is_some() { Caching::Preferred } else { Caching::Never }, root))
    }
}

/// The file that holds a shard.
#[derive(Clone)]
pub struct ShardFile {
    pub file: SourceFile,
    pub is_compressed: bool,
}

pub struct StreamFiles {
    pub source: Arc<dyn Source>,
    pub caching: Caching,
    /// Where the user may have put a copy of the shards.
    pub mirror: Option<Arc<dyn Source>>,
    pub built_on: StreamVersion,
    /// Whether an uncompressed shard is hashed before its first use. A compressed one always is.
    pub hashes_raw_files: bool,
    /// Whether it is on a network file system.
    pub is_on_network: bool,
    opened: i64,
    index: Option<SourceFile>,
    /// Without an index, of the files' names and versions.
    index_hash: u64,
    /// On a local disk, the file of each shard that has no hash, when the stream was opened.
    noted: Vec<Option<LastWrite>>,
    /// Of the other guarded shards, when this process first saw each.
    write_tags: PerProcess<Mutex<FxHashMap<usize, u64>>>,
}

/// What differs once a file has been written to or replaced, and not when only its mode changes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct LastWrite {
    write_tag: u64,
    inode: Option<u64>,
}

impl LastWrite {
    fn of(version: &Version) -> Self {
        Self { write_tag: version.write_tag, inode: version.inode() }
    }
}

impl StreamFiles {
    pub fn open(
        place: &StreamSpec,
        caching: Caching,
        cache: Option<&Cache>,
        progress: &Progress,
        interrupt: Interrupt,
    ) -> Result<(Self, Listing)> {
        let StreamSpec { source, local, built_on, options } = place;
        let nonce = built_on.map_or_else(nonce, |built_on| built_on.nonce);
        let (root, opened) = (local.as_ref().map(|(root, _)| &**root), now());
        let mut opening = Opening {
            source: source.clone(),
            options,
            local: root,
            progress,
            nonce,
            prefix_len: 0,
        };
        let may_have_index = options.patterns.is_empty()
            && options.format.as_deref().is_none_or(|name| matches!(name, "mds" | "litdata"));
        let found = may_have_index.then(|| find_index(source, INDEX_NAME, interrupt));
        let (listing, index, index_hash) = match found {
            Some(Ok(index)) => {
                let cache = cache.filter(|_| !source.is_mounted() && !index.version.is_vague);
                let parse = |text: &mut dyn Read| format::read_index(&index.path, text, options);
                let (parsed, hash) = read_index(&index, cache, interrupt, parse)?;
                (parsed.list(&opening, interrupt)?, Some(index), hash)
            }
            Some(Err(error)) if error.kind != Kind::NotFound => return Err(error),
            missing => {
                let listing = format::recognise(&mut opening, interrupt)?;
                let listing =
                    listing.ok_or_else(|| nothing_in(place, missing.and_then(Result::err)))?;
                let hash = listing.files_hash();
                (listing, None, hash)
            }
        };
        let version = index.as_ref().map(|index| &index.version);
        let (source, hashes_raw_files) = (opening.source, options.hash.is_some());
        let is_on_network = source.is_mounted() && roots::is_network(source.root());
        let noted = match source.is_mounted() && !is_on_network && listing.lacks_hashes {
            true => note_files(&source, &listing, interrupt)?,
            false => Vec::new(),
        };
        let built_on = built_on.unwrap_or_else(|| StreamVersion {
            index_hash: hash_with(index_hash, &noted),
            index_write_tag: version.map_or(0, |version| version.write_tag),
            index_modified: version.map_or(0, |version| version.modified),
            built: version.map_or(0, |version| version.seen.max(version.modified)),
            nonce,
        });
        let mirror = local.as_ref().and_then(|(_, path)| path.clone());
        let mirror = mirror.map(|path| Arc::new(Directory(path)) as _);
        let write_tags = PerProcess::new();
        let files = Self {
            source,
            caching,
            mirror,
            built_on,
            hashes_raw_files,
            is_on_network,
            opened,
            index,
            index_hash,
            noted,
            write_tags,
        };
        Ok((files, listing))
    }

    /// Checks that the index is still the one that the dataset was built on. Files without one are
    /// checked as they are read.
    pub fn check_unchanged(&self, lacks_hashes: bool, interrupt: Interrupt) -> Result<()> {
        if hash_with(self.index_hash, &self.noted) != self.built_on.index_hash {
            return Err(Error::changed(self.source.root()));
        }
        let Some(first) = &self.index else { return Ok(()) };
        let index = find_index(&self.source, &first.name, interrupt)?;
        if lacks_hashes && self.is_guarded() {
            self.check_not_rewritten(&index)?;
        }
        let is_same = index.version.tag == first.version.tag && !first.version.is_vague
            || index.read_hashing(interrupt, |_| Ok(()))?.1 == self.index_hash;
        if is_same { Ok(()) } else { Err(Error::changed(&index.path)) }
    }

    /// Whether the index of a mounted source has been written again or removed.
    pub fn has_another_index(&self) -> bool {
        let is_same = |version: Version| version.write_tag == self.built_on.index_write_tag;
        let index = self.index.as_ref().filter(|_| self.source.is_mounted());
        index.is_some_and(|index| !index.version_now().is_some_and(is_same))
    }

    /// Whether a mounted file may be of another version than the one that the dataset was built on.
    pub fn may_have_replaced(&self, file: &SourceFile) -> bool {
        let margin = i64::from(self.is_on_network) * CLOCK_MARGIN;
        file.is_newer_than(self.built_on.built.min(self.opened) - margin)
            || self.has_another_index()
    }

    /// Whether a shard without a hash is judged by its time and by the index's.
    fn is_guarded(&self) -> bool {
        self.index.is_some() && (self.caching != Caching::Never || self.is_on_network)
    }

    /// Looks up the shards at these places of the listing together. One whose content no hash will
    /// vouch for must be as it was when the dataset was built.
    pub fn find_all(
        &self,
        places: &[usize],
        listing: &Listing,
        will_hash: bool,
        interrupt: Interrupt,
    ) -> Vec<Result<ShardFile>> {
        let shards = Vec::from_iter(places.iter().map(|&place| (place, listing.shard(place))));
        let is_guarded =
            |info: &ShardInfo| self.is_guarded() && !(will_hash && info.stored().hash.is_some());
        let mut names: Vec<_> = shards.iter().map(|(_, info)| info.stored().name).collect();
        names.extend(shards.iter().any(|(_, info)| is_guarded(info)).then_some(INDEX_NAME));
        let mut files = SourceFile::find_all(&self.source, &names, interrupt);
        let index = files.drain(shards.len()..).next();
        let index = index.map_or(Ok(()), |index| self.check_not_rewritten(&index?));
        let check = |(file, (place, info)): (Result<SourceFile>, (usize, ShardInfo))| {
            if is_guarded(&info) {
                index.clone()?;
            }
            let (file, is_compressed) = match file {
                // The peers' readers keep only the decompressed file. Beside the original it may
                // be stale.
                Err(error) if error.kind == Kind::NotFound => {
                    let name = listing.format.unpacked_name(&info).ok_or(error.clone())?;
                    let raw = SourceFile::find(&self.source, &name, interrupt);
                    let listed = |raw: SourceFile| {
                        if info.part.is_some() { Ok(raw) } else { raw.listed_as(info.raw) }
                    };
                    (raw.and_then(listed).map_err(|_| error)?, false)
                }
                file => (file?, info.compressed.is_some()),
            };
            if let Some(&Some(noted)) = self.noted.get(place)
                && noted != LastWrite::of(&file.version)
            {
                return Err(Error::changed(&file.path));
            } else if is_guarded(&info) {
                self.check_as_built(place, &file)?;
            }
            format::placeholder::check_shard(&file, &info, interrupt)?;
            let file = match info.part {
                None => file.listed_as(info.as_found(is_compressed).1)?,
                Some(part) if part.files.is_empty() => file,
                Some(part) => file.written_as(listing.file(part.files.start).1)?,
            };
            Ok(ShardFile { file, is_compressed })
        };
        files.into_iter().zip(shards).map(check).collect()
    }

    fn check_not_rewritten(&self, index: &SourceFile) -> Result<()> {
        let (Version { write_tag, modified, .. }, built_on) = (&index.version, &self.built_on);
        // The new index of other shards can have the same bytes.
        let is_newer = *modified != built_on.index_modified && *modified >= built_on.built;
        match *write_tag != built_on.index_write_tag || is_newer {
            true => Err(Error::changed(&index.path)),
            false => Ok(()),
        }
    }

    fn check_as_built(&self, place: usize, file: &SourceFile) -> Result<()> {
        let Version { write_tag, modified, seen, .. } = file.version;
        let first = *locked(self.write_tags.get()).entry(place).or_insert(write_tag);
        // A time in the future comes from a wrong clock, and says nothing.
        let built =
            self.built_on.built.saturating_add(i64::from(self.source.is_mounted()) * CLOCK_MARGIN);
        match first != write_tag || (built < modified && modified <= seen + SECOND) {
            true => Err(Error::changed(&file.path)),
            false => Ok(()),
        }
    }
}

/// A file that is missing is left out, and fails when it is needed.
fn note_files(
    source: &Arc<dyn Source>,
    listing: &Listing,
    interrupt: Interrupt,
) -> Result<Vec<Option<LastWrite>>> {
    let find = |name: &str| source.find(&[name], &|| false).remove(0).ok();
    let note = |place| {
        let info = Some(listing.shard(place)).filter(|info| info.stored().hash.is_none())?;
        let unpacked = || find(&listing.format.unpacked_name(&info)?);
        find(info.stored().name).or_else(unpacked).as_ref().map(LastWrite::of)
    };
    let places = Vec::from_iter(0..listing.shard_count());
    let groups = Vec::from_iter(places.chunks(SHARDS_AT_ONCE));
    let noted = parallel::map(&groups, parallel::REQUESTS, interrupt, |group, _| {
        Ok(Vec::from_iter(group.iter().copied().map(note)))
    })?;
    Ok(noted.concat())
}

/// Without the inodes, so that a copy of the dataset can open a copy of the files that kept their times.
fn hash_with(index_hash: u64, noted: &[Option<LastWrite>]) -> u64 {
    let add = |hash, file: &LastWrite| xxh3_64(bytemuck::bytes_of(&[hash, file.write_tag]));
    noted.iter().flatten().fold(index_hash, add)
}

fn nothing_in(place: &StreamSpec, missing_index: Option<Error>) -> Error {
    let StreamSpec { source, options, .. } = place;
    let path = options.patterns.first().map_or(source.root().into(), |p| source.root().join(p));
    let problem = match &options.format {
        Some(format) => format!("there are no {format} files in {}", path.display()),
        None => format!(
            "there are no Parquet, tar, JSON Lines, token or image files in {}: for files with \
             other names, pass format=",
            path.display()
        ),
    };
    let problem = missing_index.map_or(problem.clone(), |error| format!("{error}, and {problem}"));
    Error::new(Kind::NotFound, problem)
}

fn find_index(source: &Arc<dyn Source>, name: &str, interrupt: Interrupt) -> Result<SourceFile> {
    let index = SourceFile::find(source, name, interrupt)?;
    if index.version.bytes > MAX_INDEX_BYTES {
        let path = index.path.display();
        return Err(Error::config(format_args!("{path} is above the limit of 2 GiB for an index")));
    }
    Ok(index)
}

/// Through the cache if it has room, so that a node downloads the index once.
fn read_index<T>(
    index: &SourceFile,
    cache: Option<&Cache>,
    interrupt: Interrupt,
    parse: impl Fn(&mut dyn Read) -> Result<T>,
) -> Result<(T, u64)> {
    let name = Name { place: index.source.identity(), key: index.identity() };
    let bytes = index.version.bytes;
    let info = FileInfo { name: &index.name, bytes, hash: None };
    while let Some(cache) = cache.filter(|_| bytes > 0) {
        let copy = cache.open_or_fill(name, bytes, None, interrupt, |interrupt, sink| {
            index.decode(info, None, bytes, interrupt, sink)
        });
        match copy? {
            Outcome::Got(copy) => match index.read_hashing_from(&mut copy.reader(), &parse) {
                Ok(parsed) if copy.is_intact() => return Ok(parsed),
                // It may have been damaged on its way, and must not stay.
                _ => {
                    cache.discard(name);
                    break;
                }
            },
            Outcome::Later => std::thread::sleep(cache::POLL),
            Outcome::NoRoom => break,
        }
        Error::check(interrupt)?;
    }
    index.read_hashing(interrupt, parse)
}
