//! The entry point: a catalog, a choice of columns, and each process's store for them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::batch::{Batch, Rows, Target};
use crate::catalog::Catalog;
use crate::catalog::stream_files::Caching;
use crate::column::projection::Projection;
use crate::error::{Error, Interrupt, Kind, Result, size};
use crate::layout;
use crate::layout::schema;
use crate::order::{Order, Pick, Plan, Room, Settings, Share};
use crate::pass::feed::{Feed, Output};
use crate::shards::in_place::InPlace;
use crate::shards::open::OpenShards;
use crate::shards::shard::{Shard, Subset};
use crate::storage::pool::JobSettings;
use crate::storage::region::Region;
use crate::sys::fork::PerProcess;
use crate::sys::locked;

/// A cache so far below the working set that shards are downloaded several times an epoch.
pub struct Shortfall {
    needed_bytes: u64,
    room_bytes: u64,
}

impl std::fmt::Display for Shortfall {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (needed, room) = (size(self.needed_bytes), size(self.room_bytes));
        write!(
            formatter,
            "the cache may take {room}, and this node reads {needed} of shards side by side, so \
             each is downloaded several times in an epoch: raise cache_limit, pass a local= with \
             more room, or lower shuffle_block_size"
        )
    }
}

pub struct Dataset {
    pub catalog: Arc<Catalog>,
    pub projection: Arc<Projection>,
    store: PerProcess<Mutex<Option<Arc<OpenShards>>>>,
}

impl Dataset {
    pub fn new(mut catalog: Catalog, mut projection: Projection) -> Self {
        projection.narrow(&mut catalog);
        Self { catalog: catalog.into(), projection: projection.into(), store: PerProcess::new() }
    }

    /// Makes this process a member of the job, until the dataset and its passes are dropped, and
    /// makes sure that later reads see today's files.
    pub fn join(&self, job: JobSettings) {
        if let Some(store) = self.store().ok().filter(|store| store.job == job) {
            return store.refresh();
        }
        let store = Arc::new(OpenShards::new(self.catalog.clone(), job));
        let _previous = locked(self.store.get()).replace(store);
    }

    fn store(&self) -> Result<Arc<OpenShards>> {
        let store = locked(self.store.get()).clone();
        store.ok_or_else(|| Error::new(Kind::Usage, "this process has not joined a job"))
    }

    pub fn has_joined(&self) -> bool {
        locked(self.store.get()).is_some()
    }

    /// The job's directory, if this process has joined and there is room for one.
    pub fn region(&self) -> Option<Arc<Region>> {
        self.store().ok()?.region()
    }

    /// How much of the shards that it reads in place this process has hashed.
    pub fn hashed_bytes(&self) -> u64 {
        self.store().map_or(0, |store| store.loader.checker.hashed_bytes.load(Relaxed))
    }

    /// `following` is the order of the next epoch, whose first shards are made ready near the end.
    pub fn feed(
        &self,
        settings: Settings,
        following: Option<Settings>,
        share: Share,
        output: Output,
        ranks_on_node: u64,
    ) -> Result<(Feed, Option<Shortfall>)> {
        let (store, mut order) = (self.store()?, Order::new(settings));
        let streams = self.catalog.streams.iter();
        let sample_bytes =
            streams.map(|s| u64::from(s.files.caching == Caching::Always) * s.mean_sample_bytes());
        let room = Room {
            bytes: store.cache_room_bytes(),
            sample_bytes: sample_bytes.collect(),
            ranks_on_node,
            world_size: share.world_size,
        };
        let shortfall = Shortfall { needed_bytes: order.fit(&room), room_bytes: room.bytes };
        let plan = Plan::new(order, share);
        let following =
            following.map(|next| Plan::new(Order::new(next), Share { skipped: 0, ..share }));
        let (projection, readers) = (self.projection.clone(), ranks_on_node * share.workers);
        let feed = Feed::new(store, projection, plan, following, output, readers);
        Ok((feed, (shortfall.needed_bytes / 2 > room.bytes).then_some(shortfall)))
    }

    /// Locates one sample if its shard is open and needs no check, which never blocks.
    pub fn peek(&self, pick: Pick) -> Result<Option<Rows>> {
        let shard = self.store()?.peek(pick).filter(|shard| may_be_looked_up(shard));
        Ok(shard.map(|shard| one_row(pick, shard)))
    }

    /// Locates one sample, and loads and checks its shard if need be.
    pub fn load(&self, pick: Pick, interrupt: Interrupt) -> Result<Rows> {
        let store = self.store()?;
        let shard = match self.catalog.stream_of(pick.shard).is_read_singly() {
            true => store
                .loader
                .read_singly(pick.shard, &Subset::new([pick.index]), interrupt)
                .map(Arc::new),
            false => checked_shard_of(&store, pick, interrupt),
        };
        shard
            .map(|shard| one_row(pick, shard))
            .map_err(|error| self.catalog.name_sample(pick, error))
    }

    /// Reads a whole shard from its source, and checks all that a pass would, and its hash.
    pub fn verify(&self, number: u32, interrupt: Interrupt) -> Result<()> {
        let shard = self.store()?.loader.load_afresh(number, interrupt)?;
        let (schema, mut values) = (&self.catalog.schemas[shard.schema as usize], Vec::new());
        for index in 0..self.catalog.shard(number).samples {
            values.clear();
            let checked = shard.record(index).and_then(|record| {
                shard.layout.split(&shard.bytes, record, schema, &mut values)?;
                schema.iter().zip(&mut values).try_for_each(|(column, value)| match column.kind {
                    schema::Kind::Array(_) if !value.is_tagged => {
                        layout::array(&shard.bytes, &mut value.span, column).map(drop)
                    }
                    _ => Ok(()),
                })
            });
            let pick = Pick { shard: number, index };
            checked.map_err(|flaw| {
                self.catalog.name_sample(pick, self.catalog.flawed(pick, &shard.path, &flaw))
            })?;
        }
        Ok(())
    }

    pub fn gather<T: Target>(&self, rows: Rows) -> Result<Batch<T>> {
        Batch::gather(rows, &self.catalog, &self.projection, &|| false)
    }
}

fn may_be_looked_up(shard: &Shard) -> bool {
    shard.in_place.as_ref().is_none_or(InPlace::may_be_looked_up)
}

/// A lookup has no later moment at which to raise.
fn checked_shard_of(store: &OpenShards, pick: Pick, interrupt: Interrupt) -> Result<Arc<Shard>> {
    // One that has failed its check may have been restored.
    store.peek(pick).inspect(|shard| shard.in_place.iter().for_each(InPlace::stat));
    let shard = store.shard_of(pick, interrupt)?;
    if !may_be_looked_up(&shard) {
        store.loader.checker.finish(&shard, interrupt)?;
    }
    Ok(shard)
}

fn one_row(pick: Pick, shard: Arc<Shard>) -> Rows {
    Rows { picks: vec![pick], places: vec![0], shards: vec![shard], ..Rows::default() }
}
