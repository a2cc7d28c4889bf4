//! What to read and in what form, as `shmstream._arrangement` states it.

use pyo3::prelude::*;
use shmstream_core::catalog::Catalog;
use shmstream_core::column::image::{Crop, Operation};
use shmstream_core::column::projection::{self, Projection, Ragged};
use shmstream_core::layout::Layout;
use shmstream_core::layout::schema::{Dtype, Kind};
use shmstream_core::order::Rule;

use crate::errors::{ConfigError, OrRaise};

#[derive(FromPyObject)]
struct Treatment {
    column: String,
    dtype: Option<String>,
    is_concatenated: bool,
    /// 0 if it is not padded.
    multiple: usize,
    fills: Vec<(String, Vec<u8>)>,
    image: Option<Image>,
}

/// `shmstream._columns._images.Operation`.
#[derive(FromPyObject)]
struct Image {
    size: [u32; 2],
    flip: f64,
    shorter_side: Option<u32>,
    /// The scale and the ratio.
    bounds: Option<[[f64; 2]; 2]>,
}

impl From<Image> for Operation {
    fn from(Image { size, flip, shorter_side, bounds }: Image) -> Self {
        let crop = match (shorter_side, bounds) {
            (Some(shorter_side), _) => Crop::Centre { shorter_side },
            (_, Some([scale, ratio])) => Crop::Random { scale, ratio },
            _ => Crop::Whole,
        };
        Self { size, crop, flip, is_upright: false }
    }
}

#[derive(FromPyObject)]
struct Grouping {
    column: String,
    is_packed: bool,
    tokens: u64,
    /// The overlap of rows, or the multiple that a batch is padded to.
    extra: u64,
    drops_rest: bool,
}

#[derive(FromPyObject)]
struct Request {
    columns: Option<Vec<String>>,
    treatments: Vec<Treatment>,
    grouping: Option<Grouping>,
}

pub fn dtype_named(name: &str) -> PyResult<Dtype> {
    Dtype::named(name).ok_or_else(|| ConfigError::new_err(format!("no column can be {name}")))
}

/// `resolve` gets each column's name, whether it is an array, and whether its size varies. It also
/// gets each stream's structure, and whether its samples are blocks of a run of tokens.
pub fn project(catalog: &Catalog, resolve: &Bound<PyAny>) -> PyResult<Projection> {
    let (schemas, listings) =
        (&catalog.schemas, catalog.streams.iter().map(|stream| &stream.listing));
    let streams = listings.map(|l| (&l.structure, l.layouts.iter().all(|&l| l == Layout::Rows)));
    let columns = schemas.iter().flatten().map(|column| {
        let is_array = matches!(column.kind, Kind::Array(_) | Kind::FixedArray(_));
        (&column.name, is_array, column.fixed_bytes.is_none())
    });
    let Request { columns, treatments, grouping } =
        resolve.call1((Vec::from_iter(columns), Vec::from_iter(streams)))?.extract()?;
    let treatment = |stated: Treatment| {
        let fills =
            stated.fills.into_iter().filter_map(|(n, fill)| Some((Dtype::named(&n)?, fill)));
        let ragged = match stated.multiple {
            0 => stated.is_concatenated.then_some(Ragged::Concat),
            multiple => Some(Ragged::Pad { multiple }),
        };
        let (dtype, fills) =
            (stated.dtype.as_deref().map(dtype_named).transpose()?, fills.collect());
        Ok((
            stated.column,
            projection::Treatment { dtype, ragged, fills, image: stated.image.map(Into::into) },
        ))
    };
    let treatments = treatments.into_iter().map(treatment).collect::<PyResult<_>>()?;
    let grouping =
        grouping.map(|Grouping { column, is_packed, tokens, extra, drops_rest }| match is_packed {
            true => (Rule::Pack { row_len: tokens, overlap: extra, drops_rest }, column),
            false => (Rule::Budget { max_tokens: tokens, multiple: extra }, column),
        });
    Projection::new(schemas, columns.as_deref(), &treatments, grouping).or_raise()
}
