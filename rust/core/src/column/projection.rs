//! Which columns are read and in what form, across shards whose schemas may differ.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::catalog::Catalog;
use crate::column::image::Operation;
use crate::error::{Error, Result};
use crate::io::buffer::BufferPool;
use crate::layout::Layout;
use crate::layout::schema::{ArrayType, Column, Dtype, Kind, Schema};
use crate::order::Rule;
use crate::sys::fork::PerProcess;

#[derive(Default)]
pub struct Projection {
    /// One for each pair of name and type that comes out.
    pub fields: Vec<Field>,
    /// For each schema, what is read of it, in the order of the output.
    pub layouts: Vec<Vec<Selected>>,
    /// How documents are grouped, and by which column's lengths.
    pub grouping: Option<(Rule, String)>,
    pub positions: PerProcess<Arc<BufferPool>>,
}

pub struct Field {
    /// With the kind that comes out.
    pub column: Column,
    pub treatment: Treatment,
    /// Per field, so that keeping a batch's labels does not keep its images.
    pub buffers: PerProcess<Arc<BufferPool>>,
}

/// What the user has chosen for a column.
#[derive(Clone, Default)]
pub struct Treatment {
    pub dtype: Option<Dtype>,
    pub ragged: Option<Ragged>,
    pub image: Option<Operation>,
    /// The padding, in each type that can hold it.
    pub fills: Vec<(Dtype, Vec<u8>)>,
}

/// How arrays that differ in their first axis make a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ragged {
    Pad { multiple: usize },
    Concat,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Selected {
    /// The column's place in its schema.
    pub column: usize,
    pub field: usize,
    /// The stored type and the wider one that comes out.
    pub widening: Option<(Dtype, Dtype)>,
    /// Whether its format turns an image as its EXIF data says.
    pub is_upright: bool,
}

impl Projection {
    /// Selects the columns with these names, or all of them.
    pub fn new(
        schemas: &[Schema],
        names: Option<&[String]>,
        treatments: &FxHashMap<String, Treatment>,
        grouping: Option<(Rule, String)>,
    ) -> Result<Self> {
        let mut projection = Self { grouping, ..Self::default() };
        let mut numbers = FxHashMap::default();
        for schema in schemas {
            let columns: Vec<usize> = match names {
                None => (0..schema.len()).collect(),
                Some(names) => {
                    names.iter().map(|name| find(schema, name)).collect::<Result<_>>()?
                }
            };
            let select = |place: usize| {
                let treatment = treatments.get(&schema[place].name).cloned().unwrap_or_default();
                let (column, widening) = treated(&schema[place], &treatment)?;
                let key = (column.name.clone(), column.encoding.clone());
                let field = *numbers.entry(key).or_insert_with(|| {
                    projection.fields.push(Field { column, treatment, buffers: PerProcess::new() });
                    projection.fields.len() - 1
                });
                let stored = &schema[place].encoding;
                let is_upright = stored.starts_with("image") || stored == "rgb_tensor";
                Ok(Selected { column: place, field, widening, is_upright })
            };
            let layout = columns.into_iter().map(select).collect::<Result<_>>()?;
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

    pub fn images(&self) -> impl Iterator<Item = &Operation> {
        self.fields.iter().filter_map(|field| field.treatment.image.as_ref())
    }

    /// The length of a packed row, without and with its overlap.
    pub fn row_lens(&self) -> Option<(usize, usize)> {
        let (Rule::Pack { row_len, overlap, .. }, _) = self.grouping.as_ref()? else { return None };
        Some((*row_len as usize, (row_len + overlap) as usize))
    }
}

/// Columns that come out alike get the same encoding, however they are stored.
fn treated(stored: &Column, treatment: &Treatment) -> Result<(Column, Option<(Dtype, Dtype)>)> {
    let Column { name, encoding, .. } = stored;
    if let Some(Operation { size: [height, width], .. }) = treatment.image {
        let family = encoding.split(':').next().unwrap_or_default();
        if !["bytes", "jpeg", "png", "image", "rgb", "rgb_tensor"].contains(&family) {
            let problem =
                format_args!("column {name:?} is {encoding}, and does not hold image files");
            return Err(Error::config(problem));
        }
        let array =
            ArrayType { dtype: Dtype::U8, shape: [3, height as usize, width as usize][..].into() };
        return Ok((Column::of(name, Kind::FixedArray(array)), None));
    }
    let (mut column, from) = (stored.clone(), stored.kind.dtype());
    let to = treatment.dtype.or(from);
    let widening = from.zip(to).filter(|(from, to)| from != to);
    if let Some(to) = treatment.dtype.filter(|&to| !from.is_some_and(|from| from.widens_to(to))) {
        return Err(Error::config(format_args!(
            "column {name:?} is {encoding}, which cannot be widened to {}",
            to.name()
        )));
    }
    column.kind = match (column.kind, to, treatment.ragged) {
        (Kind::Array(_) | Kind::FixedArray(_), _, Some(_)) | (Kind::Array(_), ..) => {
            Kind::Array(to)
        }
        (_, _, Some(_)) => {
            let problem = format_args!("column {name:?} is {encoding}: only arrays can be ragged");
            return Err(Error::config(problem));
        }
        (Kind::Scalar(_), Some(dtype), _) => Kind::Scalar(dtype),
        (Kind::FixedArray(mut array), Some(dtype), _) => {
            array.dtype = dtype;
            Kind::FixedArray(array)
        }
        (kind, ..) => kind,
    };
    if treatment.dtype.is_some() || treatment.ragged.is_some() {
        column.encoding = format!("{:?}", column.kind);
    }
    Ok((column, widening))
}

fn find(schema: &Schema, name: &str) -> Result<usize> {
    schema.iter().position(|column| column.name == name).ok_or_else(|| {
        let names: Vec<_> = schema.iter().map(|column| &column.name).collect();
        Error::config(format_args!("there is no column {name:?}: choose from {names:?}"))
    })
}
