//! The entry point: a catalog, a choice of columns, and each process's open shards.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::batch::{Batch, CallerBuffer, Rows};
use crate::catalog::Catalog;
use crate::column::projection::Projection;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::layout;
use crate::layout::schema;
use crate::order::{Node, Order, Pick, Plan, Settings, Share};
use crate::pass::feed::{Feed, Output};
use crate::pass::fitting::{self, Shortfall};
use crate::shards::in_place::InPlace;
use crate::shards::open::OpenShards;
use crate::shards::shard::Shard;
use crate::shards::subset::Subset;
use crate::storage::pool::JobSettings;
use crate::storage::region::Region;
use crate::sys::fork::PerProcess;
use crate::sys::locked;

pub struct Dataset {
    pub catalog: Arc<Catalog>,
    pub projection: Arc<Projection>,
    open_shards: PerProcess<Mutex<Option<Arc<OpenShards>>>>,
}

impl Dataset {
    pub fn new(mut catalog: Catalog, mut projection: Projection) -> Self {
        projection.narrow(&mut catalog);
        Self {
            catalog: catalog.into(),
            projection: projection.into(),
            open_shards: PerProcess::new(),
        }
    }

    /// Makes this process a member of the job, until the dataset and its passes are dropped, and
    /// makes sure that later reads see today's files.
    pub fn join(&self, job: JobSettings) {
        if let Some(open_shards) =
            self.open_shards().ok().filter(|open_shards| open_shards.job == job)
        {
            return open_shards.refresh();
        }
        let open_shards = Arc::new(OpenShards::new(self.catalog.clone(), job));
        let _previous = locked(self.open_shards.get()).replace(open_shards);
    }

    fn open_shards(&self) -> Result<Arc<OpenShards>> {
        let open_shards = locked(self.open_shards.get()).clone();
        open_shards.ok_or_else(|| Error::new(Kind::Usage, "this process has not joined a job"))
    }

    pub fn has_joined(&self) -> bool {
        locked(self.open_shards.get()).is_some()
    }

    /// The job's directory, if this process has joined and there is room for one.
    pub fn region(&self) -> Option<Arc<Region>> {
        self.open_shards().ok()?.region()
    }

    /// How much of the shards that it reads in place this process has hashed.
    pub fn hashed_bytes(&self) -> u64 {
        self.open_shards()
            .map_or(0, |open_shards| open_shards.loader.checker.hashed_bytes.load(Relaxed))
    }

    /// `following` is the order of the next epoch, whose first shards are made ready near the end.
    pub fn feed(
        &self,
        settings: Settings,
        following: Option<Settings>,
        share: Share,
        output: Output,
        node: Node,
    ) -> Result<(Feed, Option<Shortfall>)> {
        let (open_shards, mut order) = (self.open_shards()?, Order::new(settings));
        let shortfall = fitting::fit(&mut order, &open_shards, node, share);
        let plan = Plan::new(order, share);
        let following =
            following.map(|next| Plan::new(Order::new(next), Share { skipped: 0, ..share }));
        let feed = Feed::new(open_shards, self.projection.clone(), plan, following, output, node);
        Ok((feed, shortfall))
    }

    /// Locates one sample if its shard is open and needs no check, which never blocks.
    pub fn peek(&self, pick: Pick) -> Result<Option<Rows>> {
        let shard = self.open_shards()?.peek(pick).filter(|shard| may_be_looked_up(shard));
        Ok(shard.map(|shard| one_row(pick, shard)))
    }

    /// Locates one sample, and loads and checks its shard if need be.
    pub fn load(&self, pick: Pick, interrupt: Interrupt) -> Result<Rows> {
        let open_shards = self.open_shards()?;
        let shard = match self.catalog.stream_of(pick.shard).is_read_singly() {
            true => open_shards
                .read_singly(pick.shard, &Subset::new([pick.index]), interrupt)
                .map(Arc::new),
            false => checked_shard_of(&open_shards, pick, interrupt),
        };
        shard
            .map(|shard| one_row(pick, shard))
            .map_err(|error| self.catalog.name_sample(pick, error))
    }

    /// Reads a whole shard from its source, and checks all that a pass would, and its hash.
    pub fn verify(&self, number: u32, interrupt: Interrupt) -> Result<()> {
        let shard = self.open_shards()?.loader.load_afresh(number, interrupt)?;
        let (schema, mut values) = (&self.catalog.schemas[shard.schema as usize], Vec::new());
        for index in 0..self.catalog.shard(number).samples {
            values.clear();
            let checked = shard.record(index).and_then(|record| {
                shard.check_sample(index)?;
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

    pub fn gather<T: CallerBuffer>(&self, rows: Rows) -> Result<Batch<T>> {
        Batch::gather(rows, &self.catalog, &self.projection, &|| false)
    }
}

fn may_be_looked_up(shard: &Shard) -> bool {
    shard.in_place.as_ref().is_none_or(InPlace::may_be_looked_up) || shard.checks_each_sample()
}

/// A lookup has no later moment at which to raise, so it waits for the check of its shard.
fn checked_shard_of(
    open_shards: &OpenShards,
    pick: Pick,
    interrupt: Interrupt,
) -> Result<Arc<Shard>> {
    // One that has failed its check may have been restored.
    open_shards.peek(pick).inspect(|shard| shard.in_place.iter().for_each(InPlace::stat));
    let shard = open_shards.shard_of(pick, interrupt)?;
    if !may_be_looked_up(&shard) {
        open_shards.loader.checker.finish(&shard, interrupt)?;
    }
    Ok(shard)
}

fn one_row(pick: Pick, shard: Arc<Shard>) -> Rows {
    if shard.bytes.is_paged() {
        crate::sys::mapping::install_sigbus_handler();
        shard.record(pick.index).into_iter().for_each(|record| shard.bytes.read_ahead(record));
    }
    Rows { picks: vec![pick], places: vec![0], shards: vec![shard], ..Rows::default() }
}
