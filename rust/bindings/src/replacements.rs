//! The samples that may stand in for the bad ones of a pass.

use std::sync::Arc;

use pyo3::prelude::*;
use shmstream_core::catalog::Catalog;
use shmstream_core::order::{self, Order, Share};

use crate::order::Plan;
use crate::reader::Reader;

/// It works on the sequence of the whole rank, so that the number of workers changes nothing.
#[pyclass(frozen, module = "shmstream._native")]
pub struct Replacements {
    catalog: Arc<Catalog>,
    own_share: Share,
    of_rank: order::Plan,
}

#[pymethods]
impl Replacements {
    #[new]
    fn new(reader: &Reader, plan: Plan) -> PyResult<Self> {
        let own_share = plan.share()?;
        let whole = Share { worker: 0, workers: 1, skipped: 0, ..own_share };
        let of_rank = order::Plan::new(Order::new(plan.into_settings().0), whole);
        Ok(Self { catalog: reader.dataset.catalog.clone(), own_share, of_rank })
    }

    /// The number and the ids of the batch that holds this process's sample `at`.
    fn batch(&self, at: u64) -> (u64, Vec<u64>) {
        let size = self.own_share.batch_size;
        let number = self.own_share.index_in_rank(at) / size;
        let picks = self.of_rank.picks(number * size..(number + 1) * size);
        (number, picks.into_iter().map(|pick| self.catalog.id_of(pick)).collect())
    }

    /// An id for the place of sample `at`, from the stream that comes `streams_on` after its own.
    fn candidate(&self, at: u64, streams_on: usize, attempt: u64) -> Option<u64> {
        let pick = self.of_rank.replacement(self.own_share.index_in_rank(at), streams_on, attempt);
        pick.map(|pick| self.catalog.id_of(pick))
    }
}
