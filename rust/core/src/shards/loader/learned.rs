//! Checksums for the samples of a shard whose index has only a hash of the whole file.
//!
//! Such a shard has to be downloaded whole to be checked. If only an extract of it can be kept, the
//! job *learns* each sample's hash from that download, and checks later ranges against those.

use xxhash_rust::xxh3::xxh3_64;

use super::ShardLoader;
use crate::error::{Error, Interrupt};
use crate::layout::WORD;
use crate::shards::extract::{Extract, Input, is_cheaper_by_range};
use crate::shards::request::Request;
use crate::shards::shard::Shard;
use crate::shards::subset::Subset;
use crate::storage::pool::Key;

/// Tells the pool's file of checksums from that of the shard.
const KEY_SALT: u128 = 0x6c65_6172_6e65_6400;

impl ShardLoader {
    /// Keeps the checksums of a shard that has passed its hash, if the pool has room.
    pub(super) fn learn_checksums(&self, request: &Request, whole: &Shard) {
        let Some(key) = self.learned_key(request) else { return };
        let _ = self.pool.open_or_fill(key, |sink| {
            let (mut table, mut record) = (Vec::new(), Vec::new());
            for index in 0..self.catalog.shard(request.number).samples {
                record.clear();
                let copied = whole.append_record(index, &mut record).filter(|()| whole.is_intact());
                copied.ok_or_else(|| Error::corrupt(&whole.path, "a sample cannot be copied"))?;
                table.extend(checksum(&record));
            }
            sink(&table)
        });
    }

    /// The extract's bytes, by range. `None` if the whole shard must be read, as it is when they do
    /// not match: its hash then says whether the file or the download was at fault.
    pub(super) fn read_by_learned_checksums(
        &self,
        request: &Request,
        subset: &Subset,
        interrupt: Interrupt,
    ) -> Option<Vec<u8>> {
        let (number, found) = (request.number, request.file(&self.catalog, interrupt).ok()?);
        let table = self.pool.open(self.learned_key(request)?)?;
        if !is_cheaper_by_range(&self.catalog, number, subset, &found.file) {
            return None;
        }
        let extract = Extract { number, subset, input: Input::File(found) };
        let bytes = extract.read(&self.catalog, interrupt).ok()?;
        crate::sys::mapping::install_sigbus_handler();
        let is_known = |(index, record): (u32, &[u8])| {
            table.array(index as usize * WORD) == Some(checksum(record))
        };
        let are_known = subset.records(&bytes).all(is_known);
        are_known.then_some(bytes)
    }

    fn learned_key(&self, request: &Request) -> Option<Key> {
        let info = self.catalog.shard(request.number);
        let file = &request.known_file().filter(|_| info.can_learn_checksums())?.file;
        let hash = self.identity(request.number, file) ^ KEY_SALT;
        Some(Key { hash, bytes: u64::from(info.samples) * WORD as u64, is_estimate: false })
    }
}

fn checksum(record: &[u8]) -> [u8; WORD] {
    (xxh3_64(record) as u32).to_le_bytes()
}
