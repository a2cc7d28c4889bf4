//! MosaicML's JSON, CSV, TSV and XSV shards: one sample to a line, without quoting.

use memchr::memmem;

use crate::error::{Error, Flaw, Result};
use crate::format::Task;
use crate::format::json_values::ObjectWriter;
use crate::layout::Records;
use crate::layout::records::Form;
use crate::layout::schema::{Column, Kind};
use crate::layout::tagged::Token;

pub fn column(name: &str, encoding: &str) -> std::result::Result<Column, Flaw> {
    let kind = match encoding {
        "str" => Kind::Text,
        "int" => Kind::Int,
        "float" => Kind::Float,
        _ => return Err(format!("column {name:?} is {encoding:?}, not str, int or float")),
    };
    Ok(Column::of(name, kind))
}

/// The dialect is the line ending and, unless it is JSON, the separator.
pub fn rewrite(task: &Task, out: &mut Records) -> Result<()> {
    let (compression, listed) = task.info.as_found(task.is_compressed);
    let mut text = Vec::new();
    task.file.decode(listed, compression, task.info.raw.bytes, task.interrupt, &mut |piece| {
        let no_memory = |_| Error::out_of_memory(task.info.raw.bytes, task.file.path.display());
        text.try_reserve(piece.len()).map_err(no_memory)?;
        text.extend_from_slice(piece);
        Ok(())
    })?;
    let dialect = &task.listing.dialects[task.info.schema as usize];
    let stored = &task.listing.schemas[task.info.schema as usize];
    let places: Vec<_> = stored.iter().map(|column| task.column(&column.name)).collect();
    let (separator, mut objects) = (dialect.get(1), ObjectWriter::new(task.schema));
    let text = text.strip_suffix(dialect[0].as_bytes()).unwrap_or(&text);
    for (line, number) in split(text, &dialect[0]).zip(1..).skip(separator.is_some().into()) {
        out.begin();
        let written = match separator {
            None => objects.write(line, out),
            Some(separator) if split(line, separator).count() != places.len() => {
                Err(format!("it does not have {} values", places.len()))
            }
            Some(separator) => split(line, separator).zip(&places).try_for_each(|(text, place)| {
                place.map_or(Ok(()), |at| out.put(at, |out| value(text, &task.schema[at], out)))
            }),
        };
        out.end(written.err().map(|flaw| format!("line {number}: {flaw}")))?;
    }
    Ok(())
}

fn split<'a>(text: &'a [u8], mark: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest?;
        let end = memmem::find(text, mark.as_bytes());
        rest = end.map(|end| &text[end + mark.len()..]);
        Some(&text[..end.unwrap_or(text.len())])
    })
}

fn value(text: &[u8], column: &Column, out: &mut Vec<u8>) -> std::result::Result<Form, Flaw> {
    let number = || std::str::from_utf8(text).unwrap_or_default().trim();
    match column.kind {
        Kind::Int => match number().parse::<i64>() {
            Ok(value) => out.extend(value.to_le_bytes()),
            // Python decides what else is one.
            Err(_) => {
                Token::Bytes(text).write_encoded("str_int", out);
                return Ok(Form::Tagged);
            }
        },
        Kind::Float => {
            let flaw = |_| format!("column {:?} is not a number", column.name);
            out.extend(number().parse::<f64>().map_err(flaw)?.to_le_bytes());
        }
        _ => out.extend_from_slice(text),
    }
    Ok(Form::Typed)
}
