//! Reads a shard's file, and decompresses or rewrites it. It counts the files that turn out
//! damaged.

use xxhash_rust::xxh3::xxh3_128;

use super::ShardLoader;
use crate::catalog::stream_files::ShardFile;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::format::Part;
use crate::io::Sink;
use crate::shards::activity::Activity;
use crate::shards::request::Request;
use crate::shards::shard::{Residence, Shard};
use crate::source::SourceFile;
use crate::sys::{locked, memory};

/// A file that arrives damaged this often is damaged at its source.
const MAX_DOWNLOADS: u32 = 3;

impl ShardLoader {
    /// Passes the readable bytes to `sink`. A download that may do better next time fails as
    /// [`Kind::Lost`].
    pub(super) fn decode(&self, request: &Request, interrupt: Interrupt, sink: Sink) -> Result<()> {
        let found @ ShardFile { file, is_compressed } = request.file(&self.catalog, interrupt)?;
        let (number, info) = (request.number, self.catalog.shard(request.number));
        self.counting_damage(number, file, || match self.catalog.task(number, found, interrupt) {
            Some(task) => task.run(sink),
            None => {
                let (compression, listed) = info.as_found(*is_compressed);
                file.decode(listed, compression, info.raw.bytes, interrupt, sink)
            }
        })
    }

    /// Runs `read`, unless the file has been found damaged too often.
    pub(super) fn counting_damage<T>(
        &self,
        number: u32,
        file: &SourceFile,
        read: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.check_not_damaged(number, file)?;
        let activity =
            if file.source.is_mounted() { Activity::Decoding } else { Activity::Downloading };
        let _activity = self.activities.begin(number, activity);
        match read() {
            Err(error) if error.kind == Kind::Corrupt => {
                let identity = self.identity(number, file);
                locked(&self.damaged).entry(identity).or_insert((0, error)).0 += 1;
                self.check_not_damaged(number, file)?;
                Err(Error::new(Kind::Lost, "the download was damaged"))
            }
            read => read,
        }
    }

    /// The memory grows with what is really decoded, because the index may state a wrong size.
    pub(super) fn decode_privately(
        &self,
        request: &Request,
        interrupt: Interrupt,
    ) -> Result<Shard> {
        let file = &request.file(&self.catalog, interrupt)?.file;
        let info = self.catalog.shard(request.number);
        let no_memory = || Error::out_of_memory(info.raw.bytes, file.path.display());
        if info.part.is_some() && info.raw.bytes > memory::available_bytes() / 2 {
            let remedy = "Raise shm_limit or cache_limit, split the file, or read fewer columns";
            return Err(no_memory().advising(remedy));
        }
        let mut bytes = Vec::new();
        self.decode(request, interrupt, &mut |piece| {
            bytes.try_reserve(piece.len()).map_err(|_| no_memory())?;
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        self.shard(request.number, file, bytes.into(), Residence::Private)
    }

    /// Fails if the file has been found damaged too often to try again.
    pub(super) fn check_not_damaged(&self, number: u32, file: &SourceFile) -> Result<()> {
        let most = if file.source.is_mounted() { 1 } else { MAX_DOWNLOADS };
        match locked(&self.damaged).get(&self.identity(number, file)) {
            Some((times, error)) if *times >= most => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// The same in all processes that would decode the same bytes from this version of the file.
    pub(super) fn identity(&self, number: u32, file: &SourceFile) -> u128 {
        file.identity() ^ self.part_hash(number)
    }

    /// Tells apart the shards that can be made of one file. It is 0 for a whole file.
    pub(super) fn part_hash(&self, number: u32) -> u128 {
        let info = self.catalog.shard(number);
        info.part.map_or(0, |Part { span, first, tag, .. }| {
            let (schema, version) =
                (&self.catalog.schemas[info.schema as usize], env!("CARGO_PKG_VERSION"));
            xxh3_128(format!("{version} {span:?} {first} {tag} {schema:?}").as_bytes())
        })
    }
}
