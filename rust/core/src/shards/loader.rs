//! Turns a shard's stored file into readable bytes: mapped in place, pooled, cached, or private.

use std::cell::OnceCell;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::xxh3_128;

use crate::catalog::Catalog;
use crate::catalog::stream_files::{Caching, ShardFile};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::format::{Part, Task};
use crate::io::Sink;
use crate::layout::Records;
use crate::shards::check::Checker;
use crate::shards::in_place::InPlace;
use crate::shards::shard::{Residence, Shard, Subset};
use crate::source::SourceFile;
use crate::storage::cache::{Cache, Name};
use crate::storage::pool::{JobSettings, Key, Outcome, Pool};
use crate::storage::region::roots;
use crate::sys::mapping::Bytes;
use crate::sys::{locked, memory};

/// A file that arrives damaged this often is damaged at its source.
const MAX_DOWNLOADS: u32 = 3;

/// How far to go for a shard that cannot just be mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    OnlyIfPooled,
    IfThereIsRoom,
    Anywhere,
}

/// A shard to load.
pub struct Request {
    pub number: u32,
    /// What to cache of it, if not all.
    pub choice: Option<Arc<Subset>>,
    /// Whether only a sample or two of it will be read.
    pub is_for_indexing: bool,
    pub since: Instant,
    /// Looked up once, so that waiting puts no load on a server.
    stored: OnceCell<ShardFile>,
}

impl Request {
    pub fn new(number: u32, choice: Option<Arc<Subset>>) -> Self {
        Self {
            number,
            choice,
            is_for_indexing: false,
            since: Instant::now(),
            stored: OnceCell::new(),
        }
    }

    pub fn for_indexing(number: u32) -> Self {
        Self { is_for_indexing: true, ..Self::new(number, None) }
    }

    pub fn note_found(&self, stored: &ShardFile) {
        self.stored.get_or_init(|| stored.clone());
    }
}

pub struct ShardLoader {
    catalog: Arc<Catalog>,
    pub pool: Pool,
    pub checker: Checker,
    /// How often each file has failed to decode, by its identity, so that none is read on and on.
    damaged: Mutex<FxHashMap<u128, (u32, Error)>>,
    /// The identities of the user's own copies that are not what the index says.
    bad_copies: Mutex<FxHashSet<u128>>,
}

impl ShardLoader {
    pub fn new(catalog: Arc<Catalog>, job: &JobSettings) -> Self {
        // A stated limit is for the whole disk use, and downloads have more need of it.
        let caches = catalog.streams.iter().any(|s| s.files.caching == Caching::Always);
        let may_spill = catalog.needs_pool() && !(caches && job.disk_limit_bytes.is_some());
        let pool = Pool::join(job, may_spill);
        let checker = Checker::new(catalog.clone(), pool.first_region());
        let (damaged, bad_copies) = Default::default();
        Self { pool, checker, catalog, damaged, bad_copies }
    }

    pub fn load(
        &self,
        want: &Request,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Shard>> {
        until_sound(interrupt, || self.load_once(want, effort, interrupt))
    }

    /// Reads a shard from its source, and keeps it nowhere.
    pub fn load_afresh(&self, number: u32, interrupt: Interrupt) -> Result<Shard> {
        let want = Request::new(number, None);
        until_sound(interrupt, || self.decode_privately(&want, interrupt))
    }

    pub fn is_cached(&self, want: &Request, interrupt: Interrupt) -> Result<bool> {
        let name = self.cache_name(want, interrupt)?;
        Ok(self.catalog.cache.as_ref().is_some_and(|cache| cache.contains(name))
            || self.mirrored(want.number).is_some())
    }

    fn load_once(
        &self,
        want: &Request,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Shard>> {
        let caching = self.catalog.files_of(want.number).caching;
        let is_staged = match caching {
            Caching::Never => false,
            Caching::Preferred => !want.is_for_indexing,
            Caching::Always => true,
        };
        let Some(cache) = self.catalog.cache.as_ref().filter(|_| is_staged) else {
            return self.load_in_place(want, effort, interrupt);
        };
        if effort == Effort::OnlyIfPooled {
            return Ok(Outcome::Later);
        }
        match (self.stage(cache, want, interrupt), caching, effort) {
            (Ok(Outcome::NoRoom), Caching::Always, Effort::Anywhere) => {
                self.decode_privately(want, interrupt).map(Outcome::Got)
            }
            (Ok(Outcome::NoRoom), _, Effort::Anywhere) => {
                self.load_in_place(want, effort, interrupt)
            }
            (Err(error), Caching::Preferred, _)
                if matches!(error.kind, Kind::Io | Kind::Denied) =>
            {
                self.load_in_place(want, effort, interrupt)
            }
            (staged, ..) => staged,
        }
    }

    fn load_in_place(
        &self,
        want: &Request,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Shard>> {
        let ShardFile { file, is_compressed } = self.find(want, interrupt)?;
        let info = self.catalog.shard(want.number);
        let is_rewritten = info.part.is_some_and(Part::is_rewritten);
        if !is_compressed && !is_rewritten {
            let is_on_network = self.catalog.files_of(want.number).is_on_network;
            return self.map(want, file, is_on_network).map(Outcome::Got);
        }
        let hash = self.identity(want.number, file);
        let key = Key { hash, bytes: info.raw.bytes, is_estimate: is_rewritten };
        self.check_not_damaged(want.number, file)?;
        let pooled = match effort {
            Effort::OnlyIfPooled => self.pool.open(key).map_or(Outcome::Later, Outcome::Got),
            _ => self.pool.open_or_fill(key, |sink| self.decode(want, interrupt, sink))?,
        };
        match pooled {
            Outcome::NoRoom if effort == Effort::Anywhere => {
                self.decode_privately(want, interrupt).map(Outcome::Got)
            }
            pooled => pooled.and_then(|bytes| self.shard(want, file, bytes, Residence::Pool)),
        }
    }

    /// Leaves the check of its hash to the reader, who knows when that is needed.
    fn map(&self, want: &Request, file: &SourceFile, is_on_network: bool) -> Result<Shard> {
        let (files, info) = (self.catalog.files_of(want.number), self.catalog.shard(want.number));
        let span = info.part.map_or(file.whole(), |part| part.span.clone());
        let shard = self.shard(want, file, file.map(span)?, Residence::Source)?;
        let has_hash = info.raw.hash.is_some() && info.part.is_none();
        let is_checked_first = has_hash
            && (files.hashes_raw_files
                || files.source.is_mounted() && files.may_have_replaced(file));
        let place = InPlace::new(want.number, file.clone(), is_on_network, is_checked_first);
        if !has_hash {
            place.verdict.get_or_init(|| Ok(()));
        }
        Ok(shard.mapped_in(place))
    }

    fn stage(&self, cache: &Cache, want: &Request, interrupt: Interrupt) -> Result<Outcome<Shard>> {
        let Request { number, choice, .. } = want;
        if let Some(shard) = self.map_own_copy(want, interrupt) {
            return Ok(Outcome::Got(shard));
        }
        let (name, info) = (self.cache_name(want, interrupt)?, self.catalog.shard(*number));
        let sample_bytes = info.raw.bytes.div_ceil(info.samples.into());
        let bytes = choice.as_ref().map_or(info.raw.bytes, |c| c.expected_bytes(sample_bytes));
        let (job, mut unpacked) = (self.pool.first_region(), None);
        let cached =
            cache.open_or_fill(name, bytes, job.as_deref(), interrupt, |interrupt, sink| {
                let Some(choice) = choice else { return self.decode(want, interrupt, sink) };
                let whole = unpacked.insert(self.decode_privately(want, interrupt)?);
                // A damaged shard stays whole, so that the error comes with the sample that is damaged.
                sink(&whole.pack(choice).ok_or_else(|| Error::new(Kind::NoRoom, "damaged"))?)
            })?;
        if let (Outcome::NoRoom, Some(whole)) = (&cached, unpacked) {
            return Ok(Outcome::Got(whole));
        }
        let source = want.stored.get().filter(|_| info.stored().hash.is_none());
        cached.and_then(|bytes| {
            let file = source.map(|stored| stored.file.clone());
            let shard = Shard::new(
                &self.catalog,
                *number,
                file,
                bytes,
                Residence::Cache,
                choice.as_deref(),
            );
            shard.inspect_err(|_| cache.discard(name))
        })
    }

    /// By the index's hash, or else by the file's version.
    fn cache_name(&self, want: &Request, interrupt: Interrupt) -> Result<Name> {
        let (files, info) = (self.catalog.files_of(want.number), self.catalog.shard(want.number));
        let content = match info.stored().hash {
            Some((algorithm, hex)) => format!("{} {hex}", algorithm.name()),
            // The part's own tag does.
            None if info.part.is_some_and(|part| !part.files.is_empty()) => String::new(),
            None => {
                let version = &self.find(want, interrupt)?.file.version;
                format!("{} {}", version.tag, u64::from(version.is_vague) * files.built_on.nonce)
            }
        };
        let choice = want.choice.as_ref().map(|choice| choice.id);
        let text = format!("{content} {} {choice:?} {}", info.raw.bytes, info.stored().name);
        let key = xxh3_128(text.as_bytes()) ^ self.recipe(want.number);
        Ok(Name { place: files.source.identity(), key })
    }

    /// Names what the shard is made of, and how.
    fn identity(&self, number: u32, file: &SourceFile) -> u128 {
        file.identity() ^ self.recipe(number)
    }

    /// Tells apart the shards that can be made of one file.
    fn recipe(&self, number: u32) -> u128 {
        let info = self.catalog.shard(number);
        info.part.map_or(0, |Part { span, first, tag, .. }| {
            let (schema, version) =
                (&self.catalog.schemas[info.schema as usize], env!("CARGO_PKG_VERSION"));
            xxh3_128(format!("{version} {span:?} {first} {tag} {schema:?}").as_bytes())
        })
    }

    /// An extract of samples that are each a file.
    pub fn read_singly(&self, number: u32, choice: &Subset, interrupt: Interrupt) -> Result<Shard> {
        let mut bytes = Vec::new();
        let stored = self.catalog.find_all(&[number], true, interrupt).remove(0)?;
        let task = self.catalog.task(number, &stored, interrupt).expect("such a shard is a part");
        let mut append = |piece: &[u8]| {
            bytes.extend_from_slice(piece);
            Ok(())
        };
        let mut out = Records::new(task.schema.len(), &mut append);
        task.listing.format.rewrite(&Task { chosen: Some(&choice.indices), ..task }, &mut out)?;
        let ends = out.into_ends()?;
        let size = bytes.len() as u64;
        let bytes = choice
            .pack(bytes, &ends)
            .ok_or_else(|| Error::out_of_memory(size, "a batch's files"))?
            .into();
        Shard::new(&self.catalog, number, None, bytes, Residence::Private, Some(choice))
    }

    /// The user's own copy of a shard, if the index has a hash to check it by.
    fn mirrored(&self, number: u32) -> Option<SourceFile> {
        let (mirror, raw) = (&self.catalog.files_of(number).mirror, self.catalog.shard(number).raw);
        let is_file = self.catalog.shard(number).part.is_none();
        let mirror = mirror.as_ref().filter(|_| raw.hash.is_some() && is_file)?;
        SourceFile::find(mirror, raw.name, &|| false).and_then(|file| file.listed_as(raw)).ok()
    }

    /// That copy, if it passes the check. Otherwise the source's is used.
    fn map_own_copy(&self, want: &Request, interrupt: Interrupt) -> Option<Shard> {
        let is_untried = |file: &SourceFile| !locked(&self.bad_copies).contains(&file.identity());
        let file = self.mirrored(want.number).filter(is_untried)?;
        let shard = self.map(want, &file, roots::is_network(&file.path));
        let checked =
            shard.and_then(|shard| self.checker.finish(&shard, interrupt).map(|()| shard));
        if checked.as_ref().is_err_and(|error| matches!(error.kind, Kind::Corrupt | Kind::Usage)) {
            locked(&self.bad_copies).insert(file.identity());
        }
        checked.ok()
    }

    fn find<'a>(&self, want: &'a Request, interrupt: Interrupt) -> Result<&'a ShardFile> {
        if let Some(stored) = want.stored.get() {
            return Ok(stored);
        }
        let stored = self.catalog.find_all(&[want.number], true, interrupt).remove(0)?;
        Ok(want.stored.get_or_init(|| stored))
    }

    /// A download that may do better next time fails as [`Kind::Lost`].
    fn decode(&self, want: &Request, interrupt: Interrupt, sink: Sink) -> Result<()> {
        let stored @ ShardFile { file, is_compressed } = self.find(want, interrupt)?;
        self.check_not_damaged(want.number, file)?;
        let info = self.catalog.shard(want.number);
        let decoded = match self.catalog.task(want.number, stored, interrupt) {
            Some(task) => task.run(sink),
            None => {
                let (compression, listed) = info.as_found(*is_compressed);
                file.decode(listed, compression, info.raw.bytes, interrupt, sink)
            }
        };
        match decoded {
            Err(error) if error.kind == Kind::Corrupt => {
                let identity = self.identity(want.number, file);
                locked(&self.damaged).entry(identity).or_insert((0, error)).0 += 1;
                self.check_not_damaged(want.number, file)?;
                Err(Error::new(Kind::Lost, "the download was damaged"))
            }
            decoded => decoded,
        }
    }

    fn check_not_damaged(&self, number: u32, file: &SourceFile) -> Result<()> {
        let most = if file.source.is_mounted() { 1 } else { MAX_DOWNLOADS };
        match locked(&self.damaged).get(&self.identity(number, file)) {
            Some((times, error)) if *times >= most => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Grows with what is really decoded, because the size is only the index's word.
    fn decode_privately(&self, want: &Request, interrupt: Interrupt) -> Result<Shard> {
        let (file, info) = (&self.find(want, interrupt)?.file, self.catalog.shard(want.number));
        let no_memory = |_| Error::out_of_memory(info.raw.bytes, file.path.display());
        if info.part.is_some() && info.raw.bytes > memory::headroom_bytes() / 2 {
            let remedy = "Raise shm_limit or cache_limit, split the file, or read fewer columns";
            return Err(Error::out_of_memory(info.raw.bytes, file.path.display()).advising(remedy));
        }
        let mut bytes = Vec::new();
        self.decode(want, interrupt, &mut |piece| {
            bytes.try_reserve(piece.len()).map_err(no_memory)?;
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        self.shard(want, file, bytes.into(), Residence::Private)
    }

    fn shard(
        &self,
        want: &Request,
        file: &SourceFile,
        bytes: Bytes,
        residence: Residence,
    ) -> Result<Shard> {
        Shard::new(&self.catalog, want.number, Some(file.clone()), bytes, residence, None)
    }
}

/// It ends, because [`ShardLoader::decode`] counts the damaged downloads.
fn until_sound<T>(interrupt: Interrupt, load: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        match load() {
            Err(error) if error.kind == Kind::Lost => Error::check(interrupt)?,
            loaded => return loaded,
        }
    }
}
