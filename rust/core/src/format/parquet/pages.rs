//! Gives the Parquet library a row group's pages. It allocates whatever sizes and counts they
//! state, so those are checked first.

use std::sync::Arc;

use bytes::Bytes;
use parquet::arrow::arrow_reader::RowGroups;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;

use super::thrift::{self, Thrift};
use crate::error::Flaw;
use crate::io::buffer::UNCHECKED_BYTES;
use crate::io::compression::{DEFLATE_MAX_RATIO, LZ4_MAX_RATIO, SNAPPY_MAX_RATIO, ZSTD_MAX_RATIO};

/// A null takes no stored bytes, so a value of this size may be wider than its whole column.
const UNCHECKED_VALUE_BYTES: i64 = 64 << 10;

/// Checks the sizes that a column's pages state, and gives the largest once decompressed.
pub fn largest_page(column: &ColumnChunkMetaData, mut stored: &[u8]) -> Result<u64, Flaw> {
    let ratio = match column.compression() {
        Compression::UNCOMPRESSED => 1,
        Compression::SNAPPY => SNAPPY_MAX_RATIO,
        Compression::LZ4 | Compression::LZ4_RAW => LZ4_MAX_RATIO,
        Compression::GZIP(_) => DEFLATE_MAX_RATIO,
        Compression::ZSTD(_) => ZSTD_MAX_RATIO,
        _ => u64::MAX,
    };
    let (name, total) = (column.column_path(), column.uncompressed_size());
    let width = column.column_descr().type_length();
    if column.column_type() == Type::FIXED_LEN_BYTE_ARRAY
        && i64::from(width) > total.max(UNCHECKED_VALUE_BYTES)
    {
        return Err(format!("column {name} is too short for values of {width} bytes"));
    }
    let mut largest = 0;
    while !stored.is_empty() {
        let (bytes, stored_bytes) = thrift::take_page(&mut stored)
            .ok_or_else(|| format!("a page's header in column {name} is malformed"))?;
        // Some writers' totals are a little off, which is harmless for small pages.
        let most = stored_bytes.saturating_mul(ratio).min(total.max(0) as u64);
        if bytes > most.max(UNCHECKED_BYTES) {
            return Err(format!("a page of column {name} states an impossible {bytes} bytes"));
        }
        largest = largest.max(bytes);
    }
    Ok(largest)
}

pub struct RowGroup<'a> {
    pub file: &'a ParquetMetaData,
    pub group: &'a RowGroupMetaData,
    /// The stored bytes of each column. Those that are not read are empty.
    pub columns: Vec<Bytes>,
}

impl RowGroups for RowGroup<'_> {
    fn num_rows(&self) -> usize {
        self.group.num_rows() as usize
    }

    fn column_chunks(&self, at: usize) -> Result<Box<dyn PageIterator>> {
        // The bytes begin with the column, and not with its file.
        let column = self.group.column(at);
        let dictionary_start = column.dictionary_page_offset().map(|_| 0);
        let column = column.clone().into_builder().set_data_page_offset(0);
        let column = column.set_dictionary_page_offset(dictionary_start).build()?;
        let stored = Arc::new(self.columns[at].clone());
        let pages = SerializedPageReader::new(stored, &column, self.num_rows(), None)?;
        Ok(Box::new(OneColumn(Some(Box::new(CheckedPages { pages, column })))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.group))
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.file
    }
}

struct OneColumn(Option<Box<dyn PageReader>>);

impl Iterator for OneColumn {
    type Item = Result<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for OneColumn {}

struct CheckedPages {
    pages: SerializedPageReader<Bytes>,
    column: ColumnChunkMetaData,
}

impl Iterator for CheckedPages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for CheckedPages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.pages.get_next_page()? {
            Some(page) if !has_possible_counts(&page, &self.column) => {
                let name = self.column.column_path();
                let problem = format!("a page of column {name} states an impossible count");
                Err(ParquetError::General(problem))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.pages.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.pages.at_record_boundary()
    }
}

fn has_possible_counts(page: &Page, column: &ColumnChunkMetaData) -> bool {
    let count = u64::from(page.num_values());
    if page.is_dictionary_page() {
        let least_bits = match column.column_type() {
            Type::BOOLEAN => 1,
            Type::INT32 | Type::FLOAT | Type::BYTE_ARRAY => 32,
            Type::INT64 | Type::DOUBLE => 64,
            Type::INT96 => 96,
            Type::FIXED_LEN_BYTE_ARRAY => 8 * column.column_descr().type_length().max(0) as u64,
        };
        return count <= (8 * page.buffer().len() as u64).checked_div(least_bits).unwrap_or(1);
    }
    // These encodings begin with lists of lengths, each of which states its own count.
    let lists = match page.encoding() {
        Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
        Encoding::DELTA_BYTE_ARRAY => 2,
        _ => 0,
    };
    let check_lists = || {
        let mut values = Thrift(values_of(page, column)?);
        // A page of nulls may hold no list at all.
        (0..lists).try_for_each(|_| match values.0 {
            [] => Some(()),
            _ => skip_deltas(&mut values, count),
        })
    };
    count as i64 <= column.num_values() && (lists == 0 || check_lists().is_some())
}

/// What follows a data page's levels.
fn values_of<'a>(page: &'a Page, column: &ColumnChunkMetaData) -> Option<&'a [u8]> {
    match *page {
        Page::DataPage { num_values, rep_level_encoding, def_level_encoding, .. } => {
            let (mut rest, column) = (&page.buffer()[..], column.column_descr());
            let levels = [
                (column.max_rep_level(), rep_level_encoding),
                (column.max_def_level(), def_level_encoding),
            ];
            for (most, encoding) in levels.into_iter().filter(|(most, _)| *most > 0) {
                let len = match encoding {
                    Encoding::RLE => 4 + u32::from_le_bytes(*rest.first_chunk()?) as usize,
                    _ => (num_values as usize * (most.ilog2() as usize + 1)).div_ceil(8),
                };
                rest = rest.get(len..)?;
            }
            Some(rest)
        }
        Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
            page.buffer().get(rep_levels_byte_len as usize + def_levels_byte_len as usize..)
        }
        Page::DictionaryPage { .. } => None,
    }
}

/// Passes over a list in the DELTA_BINARY_PACKED encoding. `None` if it is malformed, or has more
/// than `most` numbers.
fn skip_deltas(list: &mut Thrift, most: u64) -> Option<()> {
    let (block_len, miniblocks, count) = (list.number()?, list.number()?, list.number()?);
    let miniblock_len =
        block_len.checked_div(miniblocks).filter(|&len| len > 0 && count <= most)?;
    // The first number is in the header.
    list.number()?;
    let mut left = count.saturating_sub(1);
    while left > 0 {
        // A block has its least delta, the bit width of each miniblock, and those that are used.
        list.number()?;
        let widths = list.0.split_off(..miniblocks as usize)?;
        let used = widths.iter().take(left.div_ceil(miniblock_len) as usize);
        let bits = used.map(|&width| u64::from(width)).sum::<u64>().checked_mul(miniblock_len)?;
        list.0 = list.0.get((bits / 8) as usize..).unwrap_or_default();
        left = left.saturating_sub(block_len);
    }
    Some(())
}
