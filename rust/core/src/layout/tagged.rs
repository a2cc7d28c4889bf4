//! Values that state their own type: nested ones, nulls, and whatever does not fit its column.
//!
//! A value is a series of tokens, each a byte and its payload. No bytes at all are a null.

/// Of lists, objects and structs in a record.
pub const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    Null,
    /// The sample does not have the column.
    Absent,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    /// The next value is for the caller to decode, by this encoding.
    Encoded(&'a [u8]),
    /// The items of these three, or a dict's keys and values in turn, run up to an `End`.
    List,
    Tuple,
    Dict,
    End,
}

impl<'a> Token<'a> {
    #[inline]
    pub fn write(self, out: &mut Vec<u8>) {
        let mut word = |tag, bytes: [u8; 8]| {
            out.push(tag);
            out.extend(bytes);
        };
        let (tag, bytes) = match self {
            Self::Null => return out.push(b'n'),
            Self::Absent => return out.push(b'a'),
            Self::Bool(value) => return out.push(if value { b'1' } else { b'0' }),
            Self::Int(value) => return word(b'i', value.to_le_bytes()),
            Self::Float(value) => return word(b'f', value.to_le_bytes()),
            Self::List => return out.push(b'['),
            Self::Tuple => return out.push(b'('),
            Self::Dict => return out.push(b'{'),
            Self::End => return out.push(b'.'),
            Self::Text(bytes) => (b't', bytes),
            Self::Bytes(bytes) => (b'b', bytes),
            Self::Encoded(bytes) => (b'e', bytes),
        };
        out.push(tag);
        out.extend((bytes.len() as u32).to_le_bytes());
        out.extend_from_slice(bytes);
    }

    /// Takes the next token off `rest`. `None` if that is damaged.
    #[inline]
    pub fn read(rest: &mut &'a [u8]) -> Option<Self> {
        fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
            rest.split_off(..N)?.try_into().ok()
        }
        let sized = |rest: &mut &'a [u8]| {
            let len = u32::from_le_bytes(take(rest)?);
            rest.split_off(..len as usize)
        };
        Some(match *rest.split_off_first()? {
            b'n' => Self::Null,
            b'a' => Self::Absent,
            tag @ (b'0' | b'1') => Self::Bool(tag == b'1'),
            b'i' => Self::Int(i64::from_le_bytes(take(rest)?)),
            b'f' => Self::Float(f64::from_le_bytes(take(rest)?)),
            b'[' => Self::List,
            b'(' => Self::Tuple,
            b'{' => Self::Dict,
            b'.' => Self::End,
            b't' => Self::Text(sized(rest)?),
            b'b' => Self::Bytes(sized(rest)?),
            b'e' => Self::Encoded(sized(rest)?),
            _ => return None,
        })
    }

    pub(crate) fn write_encoded(self, encoding: &str, out: &mut Vec<u8>) {
        Token::Encoded(encoding.as_bytes()).write(out);
        self.write(out);
    }
}

pub(crate) fn too_deep() -> crate::error::Flaw {
    format!("it is nested deeper than the limit of {MAX_DEPTH}")
}
