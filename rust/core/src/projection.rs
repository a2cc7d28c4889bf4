//! Which columns are read, across shards whose schemas may differ.

use crate::buffer::BufferPool;
use crate::error::{Error, Result};
use crate::schema::{Column, Schema};
use crate::sys::fork::PerProcess;

use std::sync::Arc;

#[derive(Default)]
pub struct Projection {
    /// One for each pair of name and encoding that is read.
    pub fields: Vec<Field>,
    /// For each schema, what is read of it, in the order of the output.
    pub layouts: Vec<Vec<Selected>>,
}

pub struct Field {
    pub column: Column,
    /// Per field, so that keeping a batch's labels does not keep its images.
    pub buffers: PerProcess<Arc<BufferPool>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Selected {
    /// The column's place in its schema.
    pub column: usize,
    pub field: usize,
}

impl Projection {
    /// Selects the columns with these names, or all of them.
    pub fn new(schemas: &[Schema], names: Option<&[String]>) -> Result<Self> {
        let mut projection = Self::default();
        let mut numbers = rustc_hash::FxHashMap::default();
        for schema in schemas {
            let columns: Vec<usize> = match names {
                None => (0..schema.len()).collect(),
                Some(names) => {
                    names.iter().map(|name| find(schema, name)).collect::<Result<_>>()?
                }
            };
            let select = |place: usize| {
                let column = &schema[place];
                let field = *numbers.entry((&column.name, &column.encoding)).or_insert_with(|| {
                    let field = Field { column: column.clone(), buffers: PerProcess::new() };
                    projection.fields.push(field);
                    projection.fields.len() - 1
                });
                Selected { column: place, field }
            };
            let layout = columns.into_iter().map(select).collect();
            projection.layouts.push(layout);
        }
        Ok(projection)
    }

    /// Whether samples of the two schemas come out alike.
    pub fn is_alike(&self, a: u32, b: u32) -> bool {
        let fields = |schema: u32| self.layouts[schema as usize].iter().map(|s| s.field);
        a == b || fields(a).eq(fields(b))
    }
}

fn find(schema: &Schema, name: &str) -> Result<usize> {
    schema.iter().position(|column| column.name == name).ok_or_else(|| {
        let names: Vec<_> = schema.iter().map(|column| &column.name).collect();
        Error::config(format_args!("there is no column {name:?}: choose from {names:?}"))
    })
}
