//! Tells a pass's order how much space the node's cache and pool have.

use std::fmt;

use super::feed::stretch_bytes;
use crate::catalog::Stream;
use crate::catalog::stream_files::Caching;
use crate::error::size;
use crate::order::{Node, Order, Share, Space};
use crate::shards::open::OpenShards;
use crate::storage::rounded_down;

/// Shards on a network file system can also be read in place, so they are cached in phases only if
/// ranges this short can be read of them.
const MAX_COPIED_GRAIN_BYTES: u64 = 1 << 20;

/// The words for a place that shards are kept in.
struct Store {
    name: &'static str,
    work: &'static str,
    remedy: &'static str,
}

const CACHE: Store = Store {
    name: "the cache",
    work: "downloaded",
    remedy: "raise cache_limit, pass a local= with more room",
};
const POOL: Store = Store {
    name: "the pool in shared memory and on disk",
    work: "decoded",
    remedy: "raise shm_limit or cache_limit",
};

/// A store so far below the working set that shards are fetched several times an epoch.
pub struct Shortfall {
    store: &'static Store,
    needed_bytes: u64,
    room_bytes: u64,
}

impl Shortfall {
    fn sizes(&self) -> String {
        let (name, needed, room) =
            (self.store.name, size(self.needed_bytes), size(self.room_bytes));
        format!("{name} may take {room}, and this node reads {needed} of shards side by side")
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (sizes, Store { work, remedy, .. }) = (self.sizes(), self.store);
        write!(
            formatter,
            "{sizes}, so each is {work} several times in an epoch: {remedy}, or lower \
             shuffle_block_size"
        )
    }
}

pub fn fit(order: &mut Order, open: &OpenShards, node: Node, share: Share) -> Option<Shortfall> {
    let readers = node.ranks * share.workers;
    let space = |bytes, uses: fn(&Stream) -> bool| Space {
        bytes,
        grain_bytes: open.catalog.streams.iter().map(|s| uses(s).then(|| grain_bytes(s))).collect(),
    };
    let cache = space(open.cache_budget_bytes(), |stream| match stream.files.caching {
        Caching::Preferred => grain_bytes(stream) <= MAX_COPIED_GRAIN_BYTES,
        caching => caching == Caching::Always,
    });
    let pool = space(pool_bytes(open, readers), |stream| {
        stream.needs_pool() && stream.files.caching == Caching::Never
    });
    let mut costly = None;
    for (store, space) in [(&CACHE, cache), (&POOL, pool)] {
        let fit = order.fit(&space, node);
        let shortfall =
            Shortfall { store, needed_bytes: fit.needed_bytes, room_bytes: space.bytes };
        if fit.needed_bytes > space.bytes && share.worker == 0 {
            log::info!("{}, so it keeps only the samples that come soon", shortfall.sizes());
        }
        costly = costly.or(fit.is_costly.then_some(shortfall));
    }
    if let Some(cache) = open.catalog.cache.as_ref().filter(|_| order.has_phases()) {
        cache.expect_extracts(readers);
    }
    costly
}

fn grain_bytes(stream: &Stream) -> u64 {
    let listing = &stream.listing;
    match listing.shard_count() > 0 && listing.shard(0).can_learn_checksums() {
        true => stream.whole.item_bytes(),
        false => stream.whole.grain_bytes(),
    }
}

/// 0 if the readers' own memory holds more, which they then use instead.
fn pool_bytes(open: &OpenShards, readers: u64) -> u64 {
    if !open.catalog.needs_pool() {
        return 0;
    }
    let bytes = open.loader.pool.budgets().map(|(_, bytes)| bytes).fold(0, u64::saturating_add);
    if bytes < stretch_bytes(readers) { 0 } else { rounded_down(bytes) }
}
