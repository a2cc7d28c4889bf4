//! Reads a large JSON document one value at a time, so that it is never in memory whole.

use crate::error::Flaw;
use std::io::Read;

use serde::Deserialize;
use serde::de::IgnoredAny;

const BLOCK_BYTES: usize = 1 << 18;
pub const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub struct JsonReader<'a> {
    input: &'a mut dyn Read,
    buffer: Vec<u8>,
    /// How much of the buffer has been parsed.
    at: usize,
    is_at_end: bool,
}

/// The start of a value, which may run past what has been read so far.
pub struct Pending<'a> {
    text: &'a [u8],
    is_all: bool,
    len: &'a mut Option<usize>,
}

impl<'a> Pending<'a> {
    /// `None` if more must be read first.
    pub fn parse<T: Deserialize<'a>>(self) -> Result<Option<T>, Flaw> {
        let mut values = serde_json::Deserializer::from_slice(self.text).into_iter();
        let value = values.next().unwrap_or_else(|| serde_json::from_slice(self.text));
        let is_cut = match &value {
            Ok(_) => values.byte_offset() == self.text.len(),
            Err(cause) => cause.is_eof(),
        };
        if is_cut && !self.is_all {
            return Ok(None);
        }
        *self.len = Some(values.byte_offset());
        value.map(Some).map_err(without_position)
    }
}

/// The position is within a fragment, and would mislead.
pub fn without_position(cause: serde_json::Error) -> Flaw {
    let message = cause.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem).into()
}

impl<'a> JsonReader<'a> {
    /// Calls `field` for each key of the one object in `input`. It must read the key's value.
    pub fn read_object(
        input: &'a mut dyn Read,
        mut field: impl FnMut(&mut Self, &str) -> Result<(), Flaw>,
    ) -> Result<(), Flaw> {
        let mut reader = Self { input, buffer: Vec::new(), at: 0, is_at_end: false };
        reader.fill()?;
        reader.at =
            if reader.buffer.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        reader.each(*b"{}", |reader| {
            let key: String = reader.value()?;
            reader.expect(b':')?;
            field(reader, &key)
        })?;
        reader.peek()?.map_or(Ok(()), |_| Err("there is more after its end".into()))
    }

    /// Calls `item` for each item of an array. It must read the item.
    pub fn array(&mut self, item: impl FnMut(&mut Self) -> Result<(), Flaw>) -> Result<(), Flaw> {
        self.each(*b"[]", item)
    }

    pub fn skip(&mut self) -> Result<(), Flaw> {
        self.value::<IgnoredAny>().map(drop)
    }

    pub fn value<T: for<'de> Deserialize<'de>>(&mut self) -> Result<T, Flaw> {
        self.borrowed(|pending| pending.parse())
    }

    /// For a value that borrows from the buffer. `take` is called again after it returns `None`.
    pub fn borrowed<T>(
        &mut self,
        mut take: impl FnMut(Pending) -> Result<Option<T>, Flaw>,
    ) -> Result<T, Flaw> {
        loop {
            let (text, mut len) = (&self.buffer[self.at..], None);
            match take(Pending { text, is_all: self.is_at_end, len: &mut len })?.zip(len) {
                Some((value, len)) => {
                    self.at += len;
                    return Ok(value);
                }
                None => self.fill()?,
            }
        }
    }

    fn each(
        &mut self,
        [open, close]: [u8; 2],
        mut item: impl FnMut(&mut Self) -> Result<(), Flaw>,
    ) -> Result<(), Flaw> {
        self.expect(open)?;
        if self.peek()? != Some(close) {
            item(self)?;
            while self.peek()? == Some(b',') {
                self.at += 1;
                item(self)?;
            }
        }
        self.expect(close)
    }

    fn expect(&mut self, mark: u8) -> Result<(), Flaw> {
        if self.peek()? != Some(mark) {
            return Err(format!("expected `{}`", char::from(mark)));
        }
        self.at += 1;
        Ok(())
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Result<Option<u8>, Flaw> {
        loop {
            let rest = self.buffer[self.at..].trim_ascii_start();
            self.at = self.buffer.len() - rest.len();
            if !rest.is_empty() || self.is_at_end {
                return Ok(rest.first().copied());
            }
            self.fill()?;
        }
    }

    /// At least doubles what is unparsed, so that a long value is parsed few times.
    fn fill(&mut self) -> Result<(), Flaw> {
        self.buffer.drain(..std::mem::take(&mut self.at));
        let wanted = self.buffer.len().max(BLOCK_BYTES);
        self.buffer.reserve(wanted);
        let read = self.input.take(wanted as u64).read_to_end(&mut self.buffer);
        self.is_at_end = read.map_err(|cause| cause.to_string())? < wanted;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_may_end_anywhere() {
        let tail = r#""a": [12345, {"é\u00e9": [true, null, -1.5e3]}, "x"], "b": 678}"#;
        for shift in 0..tail.len() + 2 {
            let text = format!("{{{}{tail}", " ".repeat(BLOCK_BYTES - shift));
            let mut values: Vec<serde_json::Value> = Vec::new();
            JsonReader::read_object(&mut text.as_bytes(), |reader, key| {
                let mut item = |reader: &mut JsonReader| reader.value().map(|v| values.push(v));
                if key == "a" { reader.array(item) } else { item(reader) }
            })
            .unwrap();
            let expected = serde_json::json!([12345, {"éé": [true, null, -1500.0]}, "x", 678]);
            assert_eq!(serde_json::Value::from(values), expected);
        }
    }
}
