//! Reads the few facts of a footer or a page header that must be checked before the Parquet library
//! sees them. Both are in Thrift's compact form.

/// Of Thrift's own structs and lists.
const MAX_THRIFT_DEPTH: usize = 32;
const SCHEMA_FIELD: i64 = 2;
const CHILDREN_FIELD: i64 = 5;
const PAGE_BYTES_FIELD: i64 = 2;
const STORED_PAGE_BYTES_FIELD: i64 = 3;
const LIST: u8 = 9;

/// How deeply a footer nests its columns, which the library finds by recursion. `None` if it is
/// malformed.
pub fn nesting(footer: &[u8]) -> Option<usize> {
    let mut deepest = 0;
    Thrift(footer).fields(|thrift, field, kind| {
        if field != SCHEMA_FIELD {
            return thrift.skip(kind, 0);
        }
        // The columns come depth first. These are the children still to come at each level.
        let mut open = Vec::<u64>::new();
        (kind == LIST).then_some(())?;
        (0..thrift.list()?.0).try_for_each(|_| {
            while open.pop_if(|left| *left == 0).is_some() {}
            open.last_mut().into_iter().for_each(|left| *left -= 1);
            deepest = deepest.max(open.len());
            thrift.fields(|thrift, field, kind| match field {
                CHILDREN_FIELD => thrift.number().map(|zigzag| open.push(zigzag / 2)),
                _ => thrift.skip(kind, 0),
            })
        })
    })?;
    Some(deepest)
}

/// Takes a page off `rest`, and gives its size once decompressed and as stored.
pub fn take_page(rest: &mut &[u8]) -> Option<(u64, u64)> {
    let (mut header, mut bytes, mut stored_bytes) = (Thrift(rest), None, None);
    header.fields(|thrift, field, kind| match field {
        PAGE_BYTES_FIELD => thrift.number().map(|zigzag| bytes = Some(zigzag / 2)),
        STORED_PAGE_BYTES_FIELD => thrift.number().map(|zigzag| stored_bytes = Some(zigzag / 2)),
        _ => thrift.skip(kind, 0),
    })?;
    *rest = header.0.get(stored_bytes? as usize..)?;
    bytes.zip(stored_bytes)
}

pub struct Thrift<'a>(pub &'a [u8]);

impl Thrift<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn number(&mut self) -> Option<u64> {
        let len = self.0.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
        Some(
            self.0.split_off(..len)?.iter().rfold(0, |high, low| high << 7 | u64::from(low & 0x7f)),
        )
    }

    /// The number of items, and their type.
    fn list(&mut self) -> Option<(u64, u8)> {
        let head = self.byte()?;
        Some((if head >> 4 == 15 { self.number()? } else { u64::from(head >> 4) }, head & 15))
    }

    /// `read` gets each field's number and type, and must read its value.
    fn fields(&mut self, mut read: impl FnMut(&mut Self, i64, u8) -> Option<()>) -> Option<()> {
        let mut field = 0;
        while let head @ 1.. = self.byte()? {
            field = match head >> 4 {
                0 => i64::from(self.number()? as u16 / 2),
                step => field + i64::from(step),
            };
            read(self, field, head & 15)?;
        }
        Some(())
    }

    fn skip(&mut self, kind: u8, depth: usize) -> Option<()> {
        let bytes = match kind {
            _ if depth > MAX_THRIFT_DEPTH => return None,
            1 | 2 => 0,
            3 => 1,
            4..=6 => return self.number().map(drop),
            7 => 8,
            8 => self.number()?,
            LIST | 10 => {
                // In a list, a boolean takes a byte.
                let (count, kind) = self.list()?;
                return (0..count).try_for_each(|_| self.skip(kind.max(3), depth + 1));
            }
            12 => return self.fields(|thrift, _, kind| thrift.skip(kind, depth + 1)),
            _ => return None,
        };
        self.0.split_off(..bytes as usize).map(drop)
    }
}
