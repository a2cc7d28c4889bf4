//! Makes the core's column operations from the subclasses of `shmstream._columns._operations.Operation`.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmstream_core::column::code_points::CodePoints;
use shmstream_core::column::image::{Crop, DecodeImage, Geometry};
use shmstream_core::column::operation::Operation;
use shmstream_core::column::projection::Operations;
use shmstream_core::column::widening::Widen;

use crate::errors::ConfigError;
use crate::projection::dtype_named;

pub fn operations(by_column: &Bound<PyDict>) -> PyResult<Operations> {
    by_column.iter().map(|(column, stated)| Ok((column.extract()?, operation(&stated)?))).collect()
}

/// Each operation has one entry here.
fn operation(stated: &Bound<PyAny>) -> PyResult<Arc<dyn Operation>> {
    Ok(match &*stated.getattr("name")?.extract::<String>()? {
        "code_points" => Arc::new(CodePoints),
        "decode_image" => Arc::new(decode_image(stated.extract()?)),
        "widen" => Arc::new(Widen(dtype_named(&stated.getattr("dtype")?.extract::<String>()?)?)),
        other => return Err(ConfigError::new_err(format!("there is no operation {other:?}"))),
    })
}

/// The fields of `shmstream._columns._images.DecodeImage`.
#[derive(FromPyObject)]
struct ImageArguments {
    size: [u32; 2],
    flip: f64,
    shorter_side: Option<u32>,
    bounds: Option<[[f64; 2]; 2]>,
}

fn decode_image(
    ImageArguments { size, flip, shorter_side, bounds }: ImageArguments,
) -> DecodeImage {
    let crop = match (shorter_side, bounds) {
        (Some(shorter_side), _) => Crop::Centre { shorter_side },
        (_, Some([scale, ratio])) => Crop::Random { scale, ratio },
        _ => Crop::Whole,
    };
    DecodeImage { geometry: Geometry { size, crop, flip } }
}
