//! Arrow's columns as records, for Parquet and for LitData's footers.

use std::convert::Infallible;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrowPrimitiveType, RecordBatch};
use arrow_schema::{DataType, Schema as ArrowSchema, TimeUnit};
use serde_json::Value as Json;

use super::{Task, refusal};
use crate::error::{Error, Result};
use crate::layout::Records;
use crate::layout::records::Form;
use crate::layout::schema::{ArrayType, Column, Dtype, Kind, Schema};
use crate::layout::tagged::{MAX_DEPTH, Token};

/// Appends a row's value.
type Writer<'a, T = ()> = Box<dyn Fn(usize, &mut Vec<u8>) -> T + 'a>;

/// With `has_arrays`, a list of numbers is an array.
pub fn describe(schema: &ArrowSchema, has_arrays: bool) -> Schema {
    use DataType::*;
    let features = features(schema);
    let column = |field: &arrow_schema::FieldRef| {
        let (name, mut data_type) = (field.name(), field.data_type());
        if let Some(encoding) = image_encoding(data_type, &features[name]) {
            return Column::encoded(name, &encoding);
        } else if let Dictionary(_, values) = data_type {
            data_type = values;
        }
        let kind = match data_type {
            Boolean => Kind::Bool,
            Utf8 | LargeUtf8 | Utf8View => Kind::Text,
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Kind::Bytes,
            number if number.is_integer() => Kind::Int,
            number if number.is_floating() => Kind::Float,
            other => array_kind(other).filter(|_| has_arrays).unwrap_or(Kind::Any),
        };
        Column::of(name, kind)
    };
    schema.fields().iter().map(column).collect()
}

/// The bytes that a value takes in memory even if it is null. For a list, those of one item.
pub fn fixed_bytes(data_type: &DataType) -> u64 {
    use DataType::*;
    let of = |field: &arrow_schema::FieldRef| fixed_bytes(field.data_type());
    match data_type {
        FixedSizeBinary(len) => len.unsigned_abs().into(),
        FixedSizeList(item, len) => of(item).saturating_mul(len.unsigned_abs().into()),
        List(item) | LargeList(item) | Map(item, _) => of(item),
        Struct(fields) => fields.iter().map(of).fold(0, u64::saturating_add),
        Dictionary(_, values) => fixed_bytes(values),
        other => other.primitive_width().unwrap_or(1) as u64,
    }
}

/// What Hugging Face's `datasets` says of each column.
pub fn features(schema: &ArrowSchema) -> Json {
    let text = schema.metadata().get("huggingface");
    let mut all: Json = text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    all.pointer_mut("/info/features").map(Json::take).unwrap_or_default()
}

fn image_encoding(data_type: &DataType, feature: &Json) -> Option<String> {
    let is_image = feature["_type"] == "Image" && feature["decode"] != false;
    let has_bytes = matches!(data_type, DataType::Struct(fields) if fields.find("bytes").is_some());
    let mode = feature["mode"].as_str().map(|mode| format!(":{mode}")).unwrap_or_default();
    (is_image && has_bytes).then(|| format!("image{mode}"))
}

fn array_kind(data_type: &DataType) -> Option<Kind> {
    use DataType::*;
    let dtype = |item: &DataType| {
        let types =
            [UInt8, UInt16, UInt32, UInt64, Int8, Int16, Int32, Int64, Float16, Float32, Float64];
        types.iter().position(|known| known == item).map(|at| Dtype::ALL[at])
    };
    let (mut shape, mut item) = (smallvec::SmallVec::new(), data_type);
    while let FixedSizeList(inner, len @ 1..) = item {
        shape.push(*len as usize);
        item = inner.data_type();
    }
    match item {
        List(inner) | LargeList(inner) if shape.is_empty() => {
            dtype(inner.data_type()).map(|dtype| Kind::Array(Some(dtype)))
        }
        _ if shape.len() > crate::layout::schema::MAX_DIMENSIONS => None,
        _ => dtype(item).map(|dtype| Kind::FixedArray(ArrayType { dtype, shape })),
    }
}

pub fn write(batch: &RecordBatch, features: &Json, task: &Task, out: &mut Records) -> Result<()> {
    Error::check(task.interrupt)?;
    let listed = task.info.samples as usize;
    if batch.num_rows() > listed.saturating_sub(out.count()) {
        return Err(
            task.corrupt(format_args!("it holds more than the {listed} rows that it states"))
        );
    }
    let writer = |column: &Column| {
        let Column { name, kind, .. } = column;
        let array = &**batch.column_by_name(name).ok_or_else(|| Error::changed(&task.file.path))?;
        let tagged = tagger(array, &features[name], 1).map_err(|what| {
            let problem = format_args!("column {name:?} {what}: leave it out with columns=[...]");
            refusal(&task.file.path, problem)
        })?;
        Ok((typed(array, kind), tagged))
    };
    let writers = task.schema.iter().map(writer).collect::<Result<Vec<_>>>()?;
    for row in 0..batch.num_rows() {
        out.begin();
        for (column, (typed, tagged)) in writers.iter().enumerate() {
            let Ok(()) = out.put::<Infallible>(column, |out| {
                if typed.as_ref().is_some_and(|typed| typed(row, out)) {
                    return Ok(Form::Typed);
                }
                tagged(row, out);
                Ok(Form::Tagged)
            });
        }
        out.end(None)?;
    }
    Ok(())
}

/// The token of a row of numbers, text or bytes. `None` for a null, and for an integer too large.
type Scalars<'a> = Box<dyn Fn(usize) -> Option<Token<'a>> + 'a>;

fn scalars(array: &dyn Array) -> Option<Scalars<'_>> {
    use DataType::*;
    fn ints<T: ArrowPrimitiveType<Native: TryInto<i64>>>(array: &dyn Array) -> Scalars<'_> {
        let values = array.as_primitive::<T>().values();
        Box::new(|row| values[row].try_into().ok().map(Token::Int))
    }
    fn floats<T: ArrowPrimitiveType<Native: Into<f64>>>(array: &dyn Array) -> Scalars<'_> {
        let values = array.as_primitive::<T>().values();
        Box::new(|row| Some(Token::Float(values[row].into())))
    }
    macro_rules! each {
        ($array:expr, $token:expr) => {{
            let array = $array;
            Box::new(move |row| Some($token(array.value(row))))
        }};
    }
    fn text(text: &str) -> Token<'_> {
        Token::Text(text.as_bytes())
    }
    let values: Scalars = match array.data_type() {
        Boolean => each!(array.as_boolean(), Token::Bool),
        Int8 => ints::<Int8Type>(array),
        Int16 => ints::<Int16Type>(array),
        Int32 => ints::<Int32Type>(array),
        Int64 => ints::<Int64Type>(array),
        UInt8 => ints::<UInt8Type>(array),
        UInt16 => ints::<UInt16Type>(array),
        UInt32 => ints::<UInt32Type>(array),
        UInt64 => ints::<UInt64Type>(array),
        Float16 => floats::<Float16Type>(array),
        Float32 => floats::<Float32Type>(array),
        Float64 => floats::<Float64Type>(array),
        Utf8 => each!(array.as_string::<i32>(), text),
        LargeUtf8 => each!(array.as_string::<i64>(), text),
        Utf8View => each!(array.as_string_view(), text),
        Binary => each!(array.as_binary::<i32>(), Token::Bytes),
        LargeBinary => each!(array.as_binary::<i64>(), Token::Bytes),
        BinaryView => each!(array.as_binary_view(), Token::Bytes),
        FixedSizeBinary(_) => each!(array.as_fixed_size_binary(), Token::Bytes),
        Dictionary(..) => {
            let (values, keys) = (scalars(array.as_any_dictionary().values())?, keys(array));
            Box::new(move |row| values(keys[row]))
        }
        _ => return None,
    };
    Some(match array.nulls() {
        Some(nulls) => Box::new(move |row| nulls.is_valid(row).then(|| values(row))?),
        None => values,
    })
}

fn keys(array: &dyn Array) -> Vec<usize> {
    let dictionary = array.as_any_dictionary();
    if dictionary.values().is_empty() { Vec::new() } else { dictionary.normalized_keys() }
}

type Spans<'a> = Box<dyn Fn(usize) -> std::ops::Range<usize> + 'a>;

/// The items of all rows, and which are each row's.
fn items(array: &dyn Array) -> Option<(&dyn Array, Spans<'_>)> {
    fn between<T: Copy + Into<i64>>(offsets: &[T]) -> Spans<'_> {
        Box::new(|row| offsets[row].into() as usize..offsets[row + 1].into() as usize)
    }
    Some(match array.data_type() {
        DataType::List(_) => {
            (array.as_list::<i32>().values(), between(array.as_list::<i32>().offsets()))
        }
        DataType::LargeList(_) => {
            (array.as_list::<i64>().values(), between(array.as_list::<i64>().offsets()))
        }
        DataType::Map(..) => (array.as_map().entries(), between(array.as_map().offsets())),
        &DataType::FixedSizeList(_, len) => {
            let len = len as usize;
            (array.as_fixed_size_list().values(), Box::new(move |row| row * len..(row + 1) * len))
        }
        _ => return None,
    })
}

/// Says whether it wrote the value. It writes nothing for one that the kind cannot hold.
fn typed<'a>(array: &'a dyn Array, kind: &Kind) -> Option<Writer<'a, bool>> {
    match kind {
        Kind::Any => return None,
        Kind::Encoded => {
            let bytes = typed(array.as_struct_opt()?.column_by_name("bytes")?, &Kind::Bytes)?;
            return Some(Box::new(move |row, out| array.is_valid(row) && bytes(row, out)));
        }
        Kind::Array(_) | Kind::FixedArray(_) => {
            let (mut levels, mut inner) = (Vec::new(), array);
            while let Some((values, spans)) = items(inner) {
                levels.push((std::mem::replace(&mut inner, values), spans));
            }
            let (data, size) = (inner.to_data(), kind.dtype()?.bytes());
            return Some(Box::new(move |row, out| {
                let has_nulls = |array: &dyn Array, span: &std::ops::Range<usize>| {
                    array.null_count() > 0 && span.clone().any(|at| array.is_null(at))
                };
                let mut span = row..row + 1;
                for (level, spans) in &levels {
                    if has_nulls(*level, &span) {
                        return false;
                    }
                    span = spans(span.start).start..spans(span.end - 1).end;
                }
                let bytes = &data.buffers()[0][(data.offset() + span.start) * size..];
                !has_nulls(inner, &span) && {
                    out.extend_from_slice(&bytes[..span.len() * size]);
                    true
                }
            }));
        }
        _ => {}
    }
    let values = scalars(array)?;
    Some(Box::new(move |row, out| {
        match values(row) {
            Some(Token::Bool(value)) => out.push(value.into()),
            Some(Token::Int(value)) => out.extend(value.to_le_bytes()),
            Some(Token::Float(value)) => out.extend(value.to_le_bytes()),
            Some(Token::Text(bytes) | Token::Bytes(bytes)) => out.extend_from_slice(bytes),
            _ => return false,
        }
        true
    }))
}

/// The error says what is the matter with the column.
fn tagger<'a>(
    array: &'a dyn Array,
    feature: &Json,
    depth: usize,
) -> std::result::Result<Writer<'a>, String> {
    use DataType::*;
    if depth > MAX_DEPTH + 1 {
        return Err(format!("is nested deeper than the limit of {MAX_DEPTH}"));
    }
    let between = |open: Token<'static>, inside: Writer<'a>| -> Writer<'a> {
        Box::new(move |row, out| {
            open.write(out);
            inside(row, out);
            Token::End.write(out);
        })
    };
    let fields = |array: &'a dyn Array, has_names: bool| {
        let array = array.as_struct();
        let field = |(name, values): (&'a str, &'a arrow_array::ArrayRef)| {
            Ok::<_, String>((name, tagger(values, &feature[name], depth + 1)?))
        };
        let fields = array.column_names().into_iter().zip(array.columns()).map(field);
        let fields = fields.collect::<std::result::Result<Vec<_>, _>>()?;
        let inside: Writer = Box::new(move |row, out| {
            for (name, value) in &fields {
                has_names.then(|| Token::Text(name.as_bytes()).write(out));
                value(row, out);
            }
        });
        Ok::<_, String>(between(if has_names { Token::Dict } else { Token::Tuple }, inside))
    };
    // Python makes the object from the stored bytes of the number.
    let encoded = |encoding: String| -> Writer<'a> {
        let (data, size) = (array.to_data(), array.data_type().primitive_width().unwrap_or(0));
        Box::new(move |row, out| {
            let bytes = &data.buffers()[0][(data.offset() + row) * size..][..size];
            Token::Bytes(bytes).write_encoded(&encoding, out)
        })
    };
    let per_second = |unit: &TimeUnit| 1000u64.pow(*unit as u32);
    let valid: Writer = match array.data_type() {
        Null => Box::new(|_, out| Token::Null.write(out)),
        UInt64 => {
            let (values, large) = (array.as_primitive::<UInt64Type>(), encoded("unsigned".into()));
            Box::new(move |row, out| match i64::try_from(values.value(row)) {
                Ok(value) => Token::Int(value).write(out),
                Err(_) => large(row, out),
            })
        }
        Date32 => encoded("date:1".into()),
        Date64 => encoded("date:86400000".into()),
        Time32(unit) | Time64(unit) => encoded(format!("time:{}", per_second(unit))),
        Duration(unit) => encoded(format!("duration:{}", per_second(unit))),
        Timestamp(unit, zone) => {
            encoded(format!("timestamp:{}:{}", per_second(unit), zone.as_deref().unwrap_or("")))
        }
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => {
            encoded(format!("decimal:{scale}"))
        }
        Dictionary(..) => {
            let values = tagger(array.as_any_dictionary().values(), feature, depth)?;
            let keys = keys(array);
            Box::new(move |row, out| values(keys[row], out))
        }
        data_type @ Struct(_) => {
            let plain = fields(array, true)?;
            let bytes = array.as_struct().column_by_name("bytes").and_then(|bytes| scalars(bytes));
            match image_encoding(data_type, feature).zip(bytes) {
                None => plain,
                Some((encoding, bytes)) => Box::new(move |row, out| match bytes(row) {
                    Some(file) => file.write_encoded(&encoding, out),
                    None => plain(row, out),
                }),
            }
        }
        data_type => match (items(array), scalars(array)) {
            (Some((values, spans)), _) => {
                let feature = feature.get("feature").unwrap_or(&feature[0]);
                let item = match data_type {
                    Map(..) => fields(values, false)?,
                    _ => tagger(values, feature, depth + 1)?,
                };
                between(
                    Token::List,
                    Box::new(move |row, out| spans(row).for_each(|at| item(at, out))),
                )
            }
            (_, Some(values)) => {
                Box::new(move |row, out| values(row).unwrap_or(Token::Null).write(out))
            }
            _ => return Err(format!("has the type {data_type}, which cannot be read")),
        },
    };
    Ok(match array.nulls() {
        None => valid,
        Some(nulls) => Box::new(move |row, out| match nulls.is_valid(row) {
            true => valid(row, out),
            false => Token::Null.write(out),
        }),
    })
}
