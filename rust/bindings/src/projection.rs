//! Makes the core's request from a `shmstream._columns._column_options.Request`.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmstream_core::column::projection::{self, Ragged};
use shmstream_core::layout::schema::Dtype;
use shmstream_core::order::Rule;

use crate::errors::ConfigError;
use crate::operations::operations;

#[derive(FromPyObject)]
pub struct Request<'py> {
    columns: Option<Vec<String>>,
    operations: Bound<'py, PyDict>,
    stacked: HashMap<String, Option<Padding>>,
    grouping: Option<Grouping>,
}

/// The fields of `shmstream._columns._stacking.Padding`.
#[derive(FromPyObject)]
pub struct Padding {
    multiple: usize,
    fills: HashMap<String, Vec<u8>>,
}

#[derive(FromPyObject)]
struct Grouping {
    column: String,
    is_packed: bool,
    tokens: u64,
    /// The overlap of packed rows, or the multiple that a batch is padded to.
    extra: u64,
    drops_rest: bool,
}

impl TryFrom<Request<'_>> for projection::Request {
    type Error = PyErr;

    fn try_from(request: Request) -> PyResult<Self> {
        let stacked =
            request.stacked.into_iter().map(|(name, padding)| Ok((name, ragged(padding)?)));
        Ok(Self {
            columns: request.columns,
            operations: operations(&request.operations)?,
            ragged: stacked.collect::<PyResult<_>>()?,
            grouping: request.grouping.map(rule_and_column),
        })
    }
}

fn rule_and_column(grouping: Grouping) -> (Rule, String) {
    let Grouping { column, is_packed, tokens, extra, drops_rest } = grouping;
    match is_packed {
        true => (Rule::Pack { row_len: tokens, overlap: extra, drops_rest }, column),
        false => (Rule::Budget { max_tokens: tokens, multiple: extra }, column),
    }
}

/// Arrays that have no padding are concatenated.
pub fn ragged(padding: Option<Padding>) -> PyResult<Ragged> {
    let Some(Padding { multiple, fills }) = padding else { return Ok(Ragged::Concat) };
    let fills = fills.into_iter().map(|(dtype, fill)| Ok((dtype_named(&dtype)?, fill)));
    Ok(Ragged::Pad { multiple, fills: fills.collect::<PyResult<_>>()? })
}

pub fn dtype_named(name: &str) -> PyResult<Dtype> {
    Dtype::named(name).ok_or_else(|| ConfigError::new_err(format!("no column can be {name}")))
}
