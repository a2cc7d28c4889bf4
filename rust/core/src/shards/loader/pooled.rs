//! Loads shards, and extracts of them, through the job's pool.

use std::cell::RefCell;

use super::ShardLoader;
use super::extracts::Extraction;
use crate::error::{Interrupt, Kind, Result};
use crate::format::Part;
use crate::io::Sink;
use crate::shards::request::{Effort, Request};
use crate::shards::shard::{Residence, Shard};
use crate::source::SourceFile;
use crate::storage::Outcome;
use crate::storage::pool::Key;

impl ShardLoader {
    pub(super) fn load_pooled(
        &self,
        request: &Request,
        file: &SourceFile,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Shard>> {
        let (number, subset) = (request.number, request.subset.as_deref());
        self.check_not_damaged(number, file)?;
        let info = self.catalog.shard(number);
        let (hash, is_estimate) =
            (self.identity(number, file), info.part.is_some_and(Part::is_rewritten));
        let whole_key = Key { hash, bytes: info.raw.bytes, is_estimate };
        let key = subset.map_or(whole_key, |subset| Key {
            hash: hash ^ subset.id,
            bytes: subset.expected_bytes(info),
            is_estimate: true,
        });
        let shard = |bytes, subset| {
            Shard::new(&self.catalog, number, Some(file.clone()), bytes, Residence::Pool, subset)
        };
        if let Some(bytes) = self.pool.open(key) {
            return shard(bytes, subset).map(Outcome::Got);
        } else if effort == Effort::OnlyIfPooled {
            return Ok(Outcome::Later);
        }
        let Some(subset) = subset else {
            let pooled =
                self.pool.open_or_fill(key, |sink| self.decode(request, interrupt, sink))?;
            return pooled.and_then(|bytes| shard(bytes, None));
        };
        let whole = self.pool.open(whole_key).map(|bytes| shard(bytes, None)).transpose()?;
        let extraction = Extraction::new(self, request, subset, whole);
        let fill = |sink: Sink| {
            // An extract is written at the end. Until then, empty pieces show others that it is
            // being worked on.
            let sink = RefCell::new(sink);
            let showing_progress = || {
                let _ = sink.borrow_mut()(&[]);
                interrupt()
            };
            extraction.fill(&showing_progress, &mut |piece| sink.borrow_mut()(piece))
        };
        let pooled = match self.pool.open_or_fill(key, fill) {
            Err(error) if error.kind == Kind::NoRoom => Outcome::NoRoom,
            pooled => pooled?.and_then(|bytes| shard(bytes, Some(subset)))?,
        };
        Ok(extraction.or_whole(pooled))
    }
}
