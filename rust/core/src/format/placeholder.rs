//! Recognises what a failed download leaves under a data file's name.

use super::ShardInfo;
use super::json::BYTE_ORDER_MARK;
use crate::error::{Error, Flaw, Interrupt, Kind, Result};
use crate::source::SourceFile;

/// Enough of a file's start to tell.
pub(super) const HEAD_BYTES: u64 = 1024;
/// Where any bytes could be data, a larger file is taken to be data.
pub(super) const MAX_BYTES: u64 = 4 << 20;

const POINTER_STARTS: [&str; 2] =
    ["version https://git-lfs.github.com/spec/", "version https://hawser.github.com/spec/"];
const HTML_STARTS: [&str; 5] = ["<!doctype html", "<html", "<head>", "<body", "<!-- "];
const XML_STARTS: [&str; 2] = ["<?xml ", "<error>"];

fn starts_with_any(content: &[u8], starts: &[&str]) -> bool {
    let head = &content[..content.len().min(HEAD_BYTES as usize)];
    let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).trim_ascii_start();
    starts.iter().any(|start| {
        text.get(..start.len()).is_some_and(|text| text.eq_ignore_ascii_case(start.as_bytes()))
    })
}

/// For a file that may honestly be a web page.
pub(super) fn pointer_flaw(content: &[u8]) -> Option<Flaw> {
    starts_with_any(content, &POINTER_STARTS).then(|| {
        "it is a Git LFS pointer, not the data: install Git LFS and run `git lfs pull`".into()
    })
}

pub(super) fn flaw(content: &[u8]) -> Option<Flaw> {
    let page = if starts_with_any(content, &HTML_STARTS) {
        "an HTML page"
    } else if starts_with_any(content, &XML_STARTS) {
        "an XML page"
    } else {
        return pointer_flaw(content);
    };
    Some(format!(
        "it is {page}, not the data: a server may have sent an error or a login page in its \
         place, so check the address and your access to it"
    ))
}

/// For a caller that has read the file's start anyway.
pub(super) fn check_head(path: &std::path::Path, head: &[u8]) -> Result<()> {
    flaw(head).map_or(Ok(()), |flaw| Err(Error::corrupt(path, flaw)))
}

/// Gives the real cause if the error is about damage and the file is a placeholder. It reads the
/// file's start, so only a failure costs a request.
pub(super) fn explain(file: &SourceFile, error: Error, interrupt: Interrupt) -> Error {
    if error.kind != Kind::Corrupt {
        return error;
    }
    let head = read_head(file, interrupt).unwrap_or_default();
    check_head(&file.path, &head).err().unwrap_or(error)
}

/// For a file that an index names, and that is used as it is. It is read only if its size is not
/// what the index leads one to expect.
pub fn check_shard(file: &SourceFile, info: &ShardInfo, interrupt: Interrupt) -> Result<()> {
    let size = file.version.bytes;
    let is_expected = match info.part {
        None => size == info.stored().bytes || size == info.raw.bytes,
        // Less than one row is left after the last slice.
        Some(part) if part.is_slice && part.files.is_empty() => {
            let row_bytes = info.raw.bytes / u64::from(info.samples);
            (part.span.end..part.span.end + row_bytes).contains(&size)
        }
        Some(_) => true,
    };
    if is_expected || size > MAX_BYTES {
        return Ok(());
    }
    check_head(&file.path, &read_head(file, interrupt)?)
}

fn read_head(file: &SourceFile, interrupt: Interrupt) -> Result<Vec<u8>> {
    file.read_range(0..file.version.bytes.min(HEAD_BYTES), interrupt)
}
