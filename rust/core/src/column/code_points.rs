//! Turns text into an array of its Unicode code points. No public option chooses it: it is the
//! smallest operation whose results vary in size, and the tests use it as one.

use super::operation::{Destination, Input, Operation, Size};
use crate::error::{self, Error, Flaw};
use crate::layout::schema::{Column, Dtype, Kind};

pub struct CodePoints;

impl Operation for CodePoints {
    fn result_kind(&self, Column { name, encoding, kind, .. }: &Column) -> error::Result<Kind> {
        match kind {
            Kind::Text => Ok(Kind::Array(Some(Dtype::I32))),
            _ => Err(Error::config(format_args!("column {name:?} is {encoding}, not text"))),
        }
    }

    fn result_size(&self, _stored: &Column) -> Size {
        Size::Varying
    }

    fn apply(&self, input: Input, destination: &mut Destination) -> Result<(), Flaw> {
        let mut bytes = Vec::new();
        input.copy_into(&mut bytes);
        let text = str::from_utf8(&bytes)
            .map_err(|cause| format!("column {:?} is not text: {cause}", input.column.name))?;
        for character in text.chars() {
            let code_point = u32::from(character).to_ne_bytes();
            destination.next_bytes(code_point.len()).copy_from_slice(&code_point);
        }
        Ok(())
    }
}
