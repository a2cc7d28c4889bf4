//! Finds and reads a stream's `index.json`.

use std::io::Read;
use std::sync::Arc;

use super::stream_files::StreamSpec;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::source::{FileInfo, Source, SourceFile};
use crate::storage::Outcome;
use crate::storage::cache::{self, Cache, Name};

pub const INDEX_NAME: &str = "index.json";
const MAX_INDEX_BYTES: u64 = 2 << 30;

/// The error for a source that has neither an index nor files of a known format.
pub fn nothing_in(spec: &StreamSpec, missing_index: Option<Error>) -> Error {
    let StreamSpec { source, options, .. } = spec;
    let path = options.patterns.first().map_or(source.root().into(), |p| source.root().join(p));
    let problem = match &options.format {
        Some(format) => format!("there are no {format} files in {}", path.display()),
        None => format!(
            "there are no Parquet, tar, JSON Lines, token or image files in {}: for files with \
             other names, pass format=",
            path.display()
        ),
    };
    let problem = missing_index.map_or(problem.clone(), |error| format!("{error}, and {problem}"));
    Error::new(Kind::NotFound, problem)
}

pub fn find_index(
    source: &Arc<dyn Source>,
    name: &str,
    interrupt: Interrupt,
) -> Result<SourceFile> {
    let index = SourceFile::find(source, name, interrupt)?;
    if index.version.bytes > MAX_INDEX_BYTES {
        let path = index.path.display();
        return Err(Error::config(format_args!("{path} is above the limit of 2 GiB for an index")));
    }
    Ok(index)
}

/// Also gives its hash. It reads through the cache if it has room, so that a node downloads it
/// once.
pub fn read_index<T>(
    index: &SourceFile,
    cache: Option<&Cache>,
    interrupt: Interrupt,
    parse: impl Fn(&mut dyn Read) -> Result<T>,
) -> Result<(T, u64)> {
    let name = Name { source: index.source.identity(), key: index.identity() };
    let bytes = index.version.bytes;
    let info = FileInfo { name: &index.name, bytes, hash: None };
    while let Some(cache) = cache.filter(|_| bytes > 0) {
        let copy = cache.open_or_fill(name, bytes, None, interrupt, |interrupt, sink| {
            index.decode(info, None, bytes, interrupt, sink)
        });
        match copy? {
            Outcome::Got(copy) => match index.read_hashing_from(&mut copy.reader(), &parse) {
                Ok(parsed) if copy.is_intact() => return Ok(parsed),
                // It may have been damaged on its way, and must not stay.
                _ => {
                    cache.discard(name);
                    break;
                }
            },
            Outcome::Later => std::thread::sleep(cache::POLL),
            Outcome::NoRoom => break,
        }
        Error::check(interrupt)?;
    }
    index.read_hashing(interrupt, parse)
}
