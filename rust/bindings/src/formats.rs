//! The core's lists of formats, image encodings and element types, for Python to read.

use pyo3::prelude::*;
use shmstream_core::column::image;
use shmstream_core::format::registry;
use shmstream_core::layout::schema::Dtype;

#[pyclass(frozen, get_all, module = "shmstream._native")]
pub struct Format {
    name: &'static str,
    title: &'static str,
    has_index: bool,
    has_file_per_sample: bool,
}

#[pyfunction]
pub fn formats() -> Vec<Format> {
    let formats = registry::all().map(|format| Format {
        name: format.name(),
        title: format.title(),
        has_index: registry::has_index(format.name()),
        has_file_per_sample: format.has_file_per_sample(),
    });
    formats.collect()
}

#[pyfunction]
pub fn may_be_data_file(name: std::ffi::OsString) -> bool {
    registry::may_be_data_file(&name.to_string_lossy())
}

#[pyfunction]
pub fn is_image_encoding(encoding: &str) -> bool {
    image::is_image_encoding(encoding)
}

#[pyfunction]
pub fn dtype_names() -> Vec<&'static str> {
    Dtype::ALL.map(Dtype::name).into()
}
