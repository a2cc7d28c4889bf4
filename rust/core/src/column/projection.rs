//! Which columns are read and in what form, across shards whose schemas may differ.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::operation::{Operation, Size};
use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::io::buffer::BufferPool;
use crate::layout::Layout;
use crate::layout::schema::{Column, Dtype, Kind, Schema};
use crate::order::Rule;
use crate::sys::fork::PerProcess;

/// By the name of the column.
pub type Operations = FxHashMap<String, Arc<dyn Operation>>;

/// What the user has asked to read.
pub struct Request {
    /// `None` stands for all.
    pub columns: Option<Vec<String>>,
    pub operations: Operations,
    pub ragged: FxHashMap<String, Ragged>,
    pub grouping: Option<(Rule, String)>,
}

/// How arrays that differ in their first axis make a batch.
#[derive(Clone)]
pub enum Ragged {
    Pad {
        multiple: usize,
        /// The padding value's bytes in each type that can hold it.
        fills: Vec<(Dtype, Vec<u8>)>,
    },
    Concat,
}

/// A [`Request`], matched with the stored columns.
#[derive(Default)]
pub struct Projection {
    pub fields: Vec<Field>,
    /// For each schema, what is read of it, in the order of the output.
    pub layouts: Vec<Vec<Selected>>,
    /// How documents are grouped, and by which column's lengths.
    pub grouping: Option<(Rule, String)>,
    /// For the `position_ids` of packed rows.
    pub positions: PerProcess<Arc<BufferPool>>,
    slow_sizes: Vec<Size>,
}

/// A column as it comes out. Stored columns share a field if they come out with one name and type.
pub struct Field {
    pub column: Column,
    pub operation: Option<Arc<dyn Operation>>,
    pub ragged: Option<Ragged>,
    /// Each field has its own, so that keeping one column of a batch keeps no other alive.
    pub buffers: PerProcess<Arc<BufferPool>>,
}

/// A stored column that is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Selected {
    /// Its place in its schema.
    pub column: usize,
    pub field: usize,
    /// `None` if its field has no operation.
    pub result_size: Option<Size>,
}

impl Projection {
    pub fn new(schemas: &[Schema], request: Request) -> Result<Self> {
        let Request { columns: names, operations, ragged, grouping } = request;
        let mut projection = Self { grouping, ..Self::default() };
        let mut field_numbers = FxHashMap::default();
        for schema in schemas {
            let places: Vec<usize> = match &names {
                None => (0..schema.len()).collect(),
                Some(names) => {
                    names.iter().map(|name| find(schema, name)).collect::<Result<_>>()?
                }
            };
            let select = |place: usize| {
                let stored = &schema[place];
                let (operation, ragged) = (operations.get(&stored.name), ragged.get(&stored.name));
                let mut column = result_column(stored, &operations)?;
                let result_size = operation.map(|operation| operation.result_size(stored));
                if ragged.is_some() {
                    column = ragged_column(column, result_size)?;
                }
                let key = (column.name.clone(), column.encoding.clone());
                let field = *field_numbers.entry(key).or_insert_with(|| {
                    let (operation, ragged) = (operation.cloned(), ragged.cloned());
                    let field = Field { column, operation, ragged, buffers: PerProcess::new() };
                    projection.slow_sizes.extend(result_size.filter(|_| field.is_slow()));
                    projection.fields.push(field);
                    projection.fields.len() - 1
                });
                Ok(Selected { column: place, field, result_size })
            };
            let layout = places.into_iter().map(select).collect::<Result<_>>()?;
            projection.layouts.push(layout);
        }
        Ok(projection)
    }

    /// Leaves the columns that are not read out of the shards that are rewritten as records.
    pub fn narrow(&mut self, catalog: &mut Catalog) {
        let schemas = catalog.schemas.iter_mut().zip(&mut self.layouts).zip(&catalog.layouts);
        for ((schema, selected), _) in schemas.filter(|(_, layout)| **layout == Layout::Records) {
            *schema = selected.iter().map(|each| schema[each.column].clone()).collect();
            selected.iter_mut().enumerate().for_each(|(at, each)| each.column = at);
        }
    }

    /// Whether samples of the two schemas come out alike.
    pub fn is_alike(&self, a: u32, b: u32) -> bool {
        let fields = |schema: u32| self.layouts[schema as usize].iter().map(|s| s.field);
        a == b || fields(a).eq(fields(b))
    }

    /// The size of the results of each field whose operation is slow.
    pub fn slow_result_sizes(&self) -> impl Iterator<Item = Size> {
        self.slow_sizes.iter().copied()
    }

    /// Whether any field's operation is slow.
    pub fn is_slow(&self) -> bool {
        !self.slow_sizes.is_empty()
    }

    /// The length of a packed row, without and with its overlap.
    pub fn row_lens(&self) -> Option<(usize, usize)> {
        let (Rule::Pack { row_len, overlap, .. }, _) = self.grouping.as_ref()? else { return None };
        Some((*row_len as usize, (row_len + overlap) as usize))
    }
}

impl Field {
    pub fn is_slow(&self) -> bool {
        self.operation.as_ref().is_some_and(|operation| operation.is_slow())
    }
}

/// What its operation, if it has one, makes of a column. Results of one type get one encoding.
pub fn result_column(stored: &Column, operations: &Operations) -> Result<Column> {
    match operations.get(&stored.name) {
        Some(operation) => Ok(Column::of(&stored.name, operation.result_kind(stored)?)),
        None => Ok(stored.clone()),
    }
}

/// It has no shape in its type, so that shards with arrays of different shapes share a field.
fn ragged_column(column: Column, result_size: Option<Size>) -> Result<Column> {
    let Column { name, encoding, kind, .. } = &column;
    let problem = match (kind, result_size) {
        (_, Some(Size::Fixed(_))) => "results of one size cannot be ragged",
        (Kind::Array(_) | Kind::FixedArray(_), _) => {
            return Ok(Column::of(name, Kind::Array(kind.dtype())));
        }
        _ => "only arrays can be ragged",
    };
    Err(Error::config(format_args!("column {name:?} is {encoding}: {problem}")))
}

fn find(schema: &Schema, name: &str) -> Result<usize> {
    schema.iter().position(|column| column.name == name).ok_or_else(|| {
        let names: Vec<_> = schema.iter().map(|column| &column.name).collect();
        Error::config(format_args!("there is no column {name:?}: choose from {names:?}"))
    })
}
