//! The order's settings, as Python states them. Python has checked their ranges.

use std::sync::Arc;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use shmstream_core::order::{
    self, Node, Schedule, Settings, Shape, Share, Shuffle, Tail, Version, Weight,
};

use crate::errors::ConfigError;

/// The samples of one stream that a dataset uses.
#[pyclass(frozen, from_py_object, module = "shmstream._native")]
#[derive(Clone)]
pub struct Selection(pub Arc<order::Selection>);

#[pymethods]
impl Selection {
    #[getter]
    fn samples(&self) -> u64 {
        self.0.samples()
    }

    fn strided(&self, start: u64, stop: u64, step: u64) -> Self {
        Self(self.0.strided(start..stop, step).into())
    }

    fn listed(&self, places: PyReadonlyArray1<u64>) -> Self {
        Self(self.0.listed(places.as_array().to_vec()).into())
    }

    fn part(&self, key: u64, sizes: Vec<u64>, part: usize) -> Self {
        Self(self.0.part(key, &sizes, part).into())
    }

    /// The sizes of the shuffle for a stream with `weight` of the `total`.
    fn shape(
        &self,
        version: OrderVersion,
        shuffle: &str,
        block_len: Option<u64>,
        lanes: u64,
        weight: u64,
        total: u64,
    ) -> [u64; 5] {
        let shuffle = match shuffle {
            "off" => Shuffle::Off,
            "global" => Shuffle::Global,
            _ => Shuffle::Windows { block_len },
        };
        let Shape { lanes, window_len, spread, strands, strip_len } =
            Shape::new(version.0, &self.0, shuffle, lanes, Weight { own: weight, total });
        [lanes, window_len, spread, strands, strip_len]
    }
}

#[derive(FromPyObject)]
struct OrderVersion(#[pyo3(from_py_with = parse_version)] Version);

fn parse_version(number: &Bound<PyAny>) -> PyResult<Version> {
    Ok(if number.extract::<u64>()? == 1 { Version::First } else { Version::Second })
}

#[pyfunction]
pub fn cursors(weights: Vec<u64>, turn_len: u64, position: u64, is_chained: bool) -> Vec<u64> {
    Schedule::new(&weights, turn_len, is_chained).cursors(position).into_vec()
}

#[pyfunction]
pub fn rank_len(
    tail: &str,
    samples: u64,
    rank: u64,
    world_size: u64,
    batch_size: u64,
) -> PyResult<u64> {
    Ok(parse_tail(tail)?.rank_len(samples, rank, world_size, batch_size))
}

/// `shmstream._order._plan.StreamPlan`.
#[derive(FromPyObject)]
struct StreamPlan {
    selection: Selection,
    number: u64,
    weight: u64,
    round_len: u64,
    round: u64,
    offset: u64,
    shape: [u64; 5],
    later_shape: [u64; 5],
    salt: u64,
}

/// `shmstream._order._plan.OrderPlan`.
#[derive(FromPyObject)]
struct OrderPlan {
    version: OrderVersion,
    streams: Vec<StreamPlan>,
    is_shuffled: bool,
    seed: u64,
    lanes: u64,
    turn_len: u64,
    is_chained: bool,
    start: u64,
    end: u64,
}

/// `shmstream._order._plan.Plan`.
#[derive(FromPyObject)]
pub struct Plan {
    order: OrderPlan,
    following: Option<OrderPlan>,
    tail: String,
    rank: u64,
    world_size: u64,
    local_ranks: u64,
    distinct_local_ranks: u64,
    pub threads: usize,
    batch_size: u64,
    worker: u64,
    workers: u64,
    turn_len: u64,
    skipped: u64,
}

impl Plan {
    pub fn share(&self) -> PyResult<Share> {
        let Self { rank, world_size, batch_size, worker, workers, turn_len, skipped, .. } = *self;
        let tail = parse_tail(&self.tail)?;
        Ok(Share { rank, world_size, batch_size, tail, worker, workers, turn_len, skipped })
    }

    pub fn node(&self) -> Node {
        Node {
            ranks: self.local_ranks,
            distinct_ranks: self.distinct_local_ranks,
            world_size: self.world_size,
        }
    }

    pub fn into_settings(self) -> (Settings, Option<Settings>) {
        (self.order.into(), self.following.map(Settings::from))
    }
}

impl From<OrderPlan> for Settings {
    fn from(plan: OrderPlan) -> Self {
        let OrderPlan {
            streams,
            is_shuffled,
            seed,
            lanes,
            turn_len,
            is_chained,
            start,
            end,
            version,
        } = plan;
        let streams = streams.into_iter().map(|stream| {
            let StreamPlan { selection, number, weight, round_len, round, offset, salt, .. } =
                stream;
            let [shape, later_shape] = [stream.shape, stream.later_shape].map(
                |[lanes, window_len, spread, strands, strip_len]| Shape {
                    lanes,
                    window_len,
                    spread,
                    strands,
                    strip_len,
                },
            );
            let selection = selection.0;
            order::Stream {
                selection,
                number,
                weight,
                round_len,
                round,
                offset,
                shape,
                later_shape,
                salt,
            }
        });
        Self {
            version: version.0,
            is_chained,
            streams: streams.collect(),
            is_shuffled,
            seed,
            lanes,
            turn_len,
            positions: start..end,
        }
    }
}

fn parse_tail(name: &str) -> PyResult<Tail> {
    match name {
        "pad" => Ok(Tail::Pad),
        "drop" => Ok(Tail::Drop),
        "exact" => Ok(Tail::Exact),
        _ => Err(ConfigError::new_err(format!("tail is 'pad', 'drop' or 'exact', not {name:?}"))),
    }
}
