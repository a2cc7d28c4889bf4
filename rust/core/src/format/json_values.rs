//! JSON texts as values. Like Python's `json`, it takes `NaN`, `Infinity` and integers of any size.

use jiter::{Jiter, JiterError, NumberAny, NumberInt, Peek};
use rustc_hash::FxHashMap;

use crate::error::Flaw;
use crate::layout::Records;
use crate::layout::records::Form;
use crate::layout::schema::{Dtype, Kind, Schema};
use crate::layout::tagged::{MAX_DEPTH, Token, too_deep};

/// The integers that a float holds exactly.
const EXACT: u64 = 1 << 53;

pub enum Fault {
    Syntax(JiterError),
    Other(Flaw),
}

impl From<JiterError> for Fault {
    fn from(cause: JiterError) -> Self {
        Self::Syntax(cause)
    }
}

type Result<T> = std::result::Result<T, Fault>;

/// Runs `read` on the one value in `text`.
fn parse(
    text: &[u8],
    read: impl FnOnce(&mut Jiter) -> Result<()>,
) -> std::result::Result<(), Flaw> {
    let mut json = Jiter::new(text).with_allow_inf_nan();
    read(&mut json).and_then(|()| Ok(json.finish()?)).map_err(|fault| match fault {
        Fault::Syntax(cause) => format!("{} at byte {}", cause.error_type, cause.index + 1),
        Fault::Other(flaw) => flaw,
    })
}

/// Calls `field` for each key of the object in `text`, with what `place` makes of the key.
pub fn each_field<T>(
    text: &[u8],
    mut place: impl FnMut(&str) -> T,
    mut field: impl FnMut(T, Peek, &mut Jiter) -> Result<()>,
) -> std::result::Result<(), Flaw> {
    parse(text, |json| {
        if json.peek()? != Peek::Object {
            return Err(Fault::Other("it is not an object, as in {\"text\": ...}".into()));
        }
        let mut key = json.known_object()?.map(&mut place);
        while let Some(found) = key {
            field(found, json.peek()?, json)?;
            key = json.next_key()?.map(&mut place);
        }
        Ok(())
    })
}

pub fn tag_text(text: &[u8], out: &mut Vec<u8>) -> std::result::Result<(), Flaw> {
    parse(text, |json| tag(json.peek()?, json, 0, &mut |token| token.write(out)))
}

fn tag(peek: Peek, json: &mut Jiter, depth: usize, emit: &mut impl FnMut(Token)) -> Result<()> {
    match peek {
        Peek::Null => json.known_null().map(|()| emit(Token::Null))?,
        Peek::True | Peek::False => emit(Token::Bool(json.known_bool(peek)?)),
        Peek::String => emit(Token::Text(json.known_str()?.as_bytes())),
        Peek::Array | Peek::Object if depth >= MAX_DEPTH => return Err(Fault::Other(too_deep())),
        Peek::Array => {
            emit(Token::List);
            let mut item = json.known_array()?;
            while let Some(peek) = item {
                tag(peek, json, depth + 1, emit)?;
                item = json.array_step()?;
            }
            emit(Token::End);
        }
        Peek::Object => {
            emit(Token::Dict);
            let mut key = json.known_object()?;
            while let Some(name) = key {
                emit(Token::Text(name.as_bytes()));
                tag(json.peek()?, json, depth + 1, emit)?;
                key = json.next_key()?;
            }
            emit(Token::End);
        }
        _ => match json.known_number(peek)? {
            NumberAny::Int(NumberInt::Int(value)) => emit(Token::Int(value)),
            NumberAny::Int(NumberInt::BigInt(value)) => {
                emit(Token::Encoded(b"str_int"));
                emit(Token::Bytes(value.to_string().as_bytes()));
            }
            NumberAny::Float(value) => emit(Token::Float(value)),
        },
    }
    Ok(())
}

/// The sorts of values that a key has had, as bits.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Sorts(u8);

impl Sorts {
    const BOOL: u8 = 1;
    const INT: u8 = 2;
    const FLOAT: u8 = 4;
    const TEXT: u8 = 8;
    const LISTED_INT: u8 = 16;
    const LISTED_FLOAT: u8 = 32;
    const LIST: u8 = 64;
    const OTHER: u8 = 128;

    /// Reads a value, and checks all of it.
    pub fn note(&mut self, peek: Peek, json: &mut Jiter) -> Result<()> {
        let mut is_inside = false;
        tag(peek, json, 1, &mut |token| {
            self.0 |= match (token, std::mem::replace(&mut is_inside, true)) {
                (Token::Null, false) | (Token::End, _) => 0,
                (Token::Bool(_), false) => Self::BOOL,
                (Token::Int(_), false) => Self::INT,
                (Token::Float(_), false) => Self::FLOAT,
                (Token::Text(_), false) => Self::TEXT,
                (Token::List, false) => Self::LIST,
                (Token::Int(_), true) => Self::LISTED_INT,
                (Token::Float(_), true) => Self::LISTED_FLOAT,
                _ => Self::OTHER,
            }
        })
    }

    pub fn add(&mut self, other: Self) {
        self.0 |= other.0;
    }

    /// What holds all of them, apart from nulls.
    pub fn kind(self) -> Kind {
        let is = |needed: u8, allowed: u8| self.0 & !allowed == needed;
        match self.0 {
            Self::BOOL => Kind::Bool,
            Self::INT => Kind::Int,
            Self::TEXT => Kind::Text,
            _ if is(Self::FLOAT, Self::INT) => Kind::Float,
            _ if is(Self::LIST | Self::LISTED_INT, 0) => Kind::Array(Some(Dtype::I64)),
            _ if is(Self::LIST | Self::LISTED_FLOAT, Self::LISTED_INT) => {
                Kind::Array(Some(Dtype::F64))
            }
            _ => Kind::Any,
        }
    }
}

/// Writes objects as records.
pub struct ObjectWriter<'a> {
    schema: &'a Schema,
    places: FxHashMap<&'a str, usize>,
}

impl<'a> ObjectWriter<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self { schema, places: schema.iter().map(|column| &*column.name).zip(0..).collect() }
    }

    pub fn write(&mut self, text: &[u8], out: &mut Records) -> std::result::Result<(), Flaw> {
        let place = |key: &str| self.places.get(key).copied();
        each_field(text, place, |place, peek, json| match place {
            Some(at) => out.put(at, |out| write_value(&self.schema[at].kind, peek, json, out)),
            None => tag(peek, json, 1, &mut |_| {}),
        })
    }
}

/// In the column's form if that holds it exactly, and otherwise tagged.
fn write_value(kind: &Kind, peek: Peek, json: &mut Jiter, out: &mut Vec<u8>) -> Result<Form> {
    let (start, at) = (json.current_index(), out.len());
    let (mut depth, mut fits) = (0, *kind != Kind::Any);
    if !fits {
        return tag(peek, json, 1, &mut |token| token.write(out)).map(|()| Form::Tagged);
    }
    let (is_array, dtype) = (matches!(kind, Kind::Array(_)), kind.dtype());
    tag(peek, json, 1, &mut |token| match (token, dtype) {
        (Token::List, _) if is_array && depth == 0 => depth += 1,
        (Token::End, _) => {}
        _ if is_array && depth == 0 => fits = false,
        (Token::Text(text), None) => out.extend_from_slice(text),
        (Token::Bool(value), Some(Dtype::Bool)) => out.push(value.into()),
        (Token::Int(value), Some(Dtype::I64)) => out.extend(value.to_le_bytes()),
        (Token::Float(value), Some(Dtype::F64)) => out.extend(value.to_le_bytes()),
        (Token::Int(value), Some(Dtype::F64)) if value.unsigned_abs() <= EXACT => {
            out.extend((value as f64).to_le_bytes())
        }
        _ => fits = false,
    })?;
    if fits {
        return Ok(Form::Typed);
    }
    out.truncate(at);
    tag_text(json.slice_to_current(start), out).map(|()| Form::Tagged).map_err(Fault::Other)
}
