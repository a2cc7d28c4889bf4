//! Samples to read, and the shards that hold them.
//!
//! A *row* is one stored sample. An *item* is what the order counts: a row, or with `pack` or
//! `max_tokens` a group of rows.

use std::sync::Arc;

use crate::catalog::Catalog;
use crate::column::projection::Projection;
use crate::error::{Error, Flaw, Kind, Result};
use crate::order::{Groups, Pick, derive};
use crate::shards::in_place::InPlace;
use crate::shards::shard::{Shard, TRUNCATED};

#[derive(Default)]
pub struct Rows {
    pub picks: Vec<Pick>,
    /// For each pick, its place in `shards`.
    pub(crate) places: Vec<u32>,
    pub(crate) shards: Vec<Arc<Shard>>,
    /// `None` if each row is an item.
    pub(crate) groups: Option<Groups>,
    /// Whether they are to be one batch, and not single samples.
    pub(crate) are_collated: bool,
    /// Whether the caller allocates the memory of a batch's arrays.
    pub(crate) caller_allocates: bool,
    /// See [`InPlace::stat_after_reading`].
    pub(crate) may_skip_stats: bool,
    /// Whether the last item is a repeat that gives every rank as many.
    pub ends_in_padding: bool,
    /// For each item, the seed of its random choices. Empty if there will be none.
    pub keys: Vec<u64>,
}

impl Rows {
    #[inline]
    pub(super) fn shard(&self, row: usize) -> &Shard {
        &self.shards[self.places[row] as usize]
    }

    /// The seed of a row's random choices.
    pub(super) fn key(&self, row: usize) -> u64 {
        match &self.groups {
            _ if self.keys.is_empty() => 0,
            None => self.keys[row],
            Some(groups) => {
                let item = groups.ends.partition_point(|&end| end <= row);
                derive(self.keys[item], (row - self.first_of(item)) as u64)
            }
        }
    }

    /// Whether the row is a repeat that makes the ranks equal.
    pub fn is_padding(&self, row: usize) -> bool {
        self.ends_in_padding && row >= self.first_of(self.items() - 1)
    }

    pub fn items(&self) -> usize {
        self.groups.as_ref().map_or(self.picks.len(), |groups| groups.ends.len())
    }

    /// The row that an item begins with.
    pub fn first_of(&self, item: usize) -> usize {
        let Some(groups) = &self.groups else { return item };
        item.checked_sub(1).map_or(0, |before| groups.ends[before])
    }

    pub fn schema(&self, row: usize) -> u32 {
        self.shard(row).schema
    }

    /// Whether every row has the same fields.
    pub fn is_uniform(&self, projection: &Projection) -> bool {
        self.shards.iter().all(|shard| projection.is_alike(shard.schema, self.schema(0)))
    }

    /// The error for something wrong with a row's stored bytes.
    pub fn flawed(&self, catalog: &Catalog, row: usize, flaw: Flaw) -> Error {
        let shard = self.shard(row);
        shard.in_place.iter().for_each(InPlace::stat);
        let flaw = if shard.is_intact() { flaw } else { TRUNCATED.into() };
        let error = match shard.is_lost() {
            true => {
                let path = shard.path.display();
                let problem = match shard.in_place {
                    Some(_) => format!("{path} keeps changing"),
                    None => format!("the cached copy of {path} keeps vanishing"),
                };
                Error::new(Kind::Lost, problem)
            }
            false => catalog.flawed(self.picks[row], &shard.path, &flaw),
        };
        catalog.name_sample(self.picks[row], error)
    }

    /// Raises if a shard changed while it was read. Call it after the last copy.
    pub(super) fn check_intact(&self, catalog: &Catalog) -> Result<()> {
        let in_place = self.shards.iter().filter_map(|shard| shard.in_place.as_ref());
        InPlace::stat_after_reading(in_place, self.may_skip_stats);
        let damaged = self.shards.iter().position(|shard| !shard.is_intact());
        let row = damaged.and_then(|place| self.places.iter().position(|&p| p as usize == place));
        row.map_or(Ok(()), |row| Err(self.flawed(catalog, row, Flaw::new())))
    }
}
