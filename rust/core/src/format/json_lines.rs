//! JSON Lines, plain or compressed: an object on each line. The columns are the keys of all files.

use std::io::{BufRead, Read};
use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::json::BYTE_ORDER_MARK;
use super::json_values::{Fault, ObjectWriter, Sorts, each_field};
use super::marks::{self, Mark};
use super::survey::Piece;
use super::{
    Format, Listing, MAX_COLUMNS, Opening, Part, SHARD_BYTES, Task, Unindexed, placeholder, refusal,
};
use crate::error::{Error, Flaw, Interrupt, Result};
use crate::io::compression::Compression;
use crate::layout::schema::Column;
use crate::layout::{Layout, Records, records};
use crate::source::{Found, SourceFile};

const MAX_LINE_BYTES: u64 = 256 << 20;

pub struct JsonLines;

/// Of the lines that start in a piece.
#[derive(Default, Serialize, Deserialize)]
struct Survey {
    span: Range<u64>,
    samples: u32,
    lines: u64,
    keys: Vec<(String, Sorts)>,
    /// The first, with its line from 0.
    flaw: Option<(u64, Flaw)>,
    digest: u64,
    marks: Vec<Mark>,
}

impl Format for JsonLines {
    fn name(&self) -> &'static str {
        "jsonl"
    }

    fn title(&self) -> &'static str {
        "JSON Lines"
    }

    fn grains(&self, part: &Part, _: u32) -> Option<u32> {
        Some(part.marks.len() as u32 + 1)
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> Result<()> {
        let (file, mut objects) = (task.file, ObjectWriter::new(task.schema));
        marks::read_sections(task, Compression::of_name(&file.name)?, |input, start| {
            let (mut number, mut index) = (task.part.first + u64::from(start.line), start.sample);
            each_line(file, input, u64::MAX, |line, _| {
                number += 1;
                if line.is_empty() {
                    return Ok(());
                }
                let is_chosen = task.is_chosen(index);
                index = index.saturating_add(1);
                if !is_chosen {
                    return Ok(());
                }
                out.begin();
                let flaw = objects.write(line, out).err();
                out.end(flaw.map(|flaw| format!("line {number}: {flaw}")))
            })?;
            Ok(index - start.sample)
        })
    }
}

impl Unindexed for JsonLines {
    fn endings(&self) -> &'static [&'static str] {
        &[".jsonl", ".ndjson", ".json"]
    }

    fn claims(&self, name: &str) -> bool {
        // A `.json` file that is not compressed often describes other data.
        self.has_ending(Compression::stem(name)) && !name.ends_with(".json")
    }

    fn list(&self, files: Vec<Found>, opening: &Opening, interrupt: Interrupt) -> Result<Listing> {
        let mut pieces = Vec::new();
        for file in files.into_iter().map(|found| found.file(&opening.source)) {
            let size = file.version.bytes;
            // A compressed file can be read only from its start. With no bytes it is damaged.
            if Compression::of_name(&file.name)?.is_some() {
                pieces.push(file.into());
                continue;
            }
            let piece =
                |start| Piece { file: file.clone(), start, bytes: SHARD_BYTES.min(size - start) };
            pieces.extend((0..size).step_by(SHARD_BYTES as usize).map(piece));
        }
        let surveys = opening.survey(self.name(), &pieces, interrupt, survey)?;

        let mut keys = Keys::default();
        for (name, sorts) in surveys.iter().flat_map(|survey| &survey.keys) {
            let root = opening.source.root();
            keys.sorts_of(name).ok_or_else(|| refusal(root, too_many_keys()))?.add(*sorts);
        }
        let schema: Vec<_> =
            keys.list.iter().map(|(n, sorts)| Column::of(n, sorts.kind())).collect();
        let mut listing = Listing::new(&Self);
        let number = listing.schema_number(&schema, Layout::Records);
        let mut whole = Part::default();
        for (Piece { file, start, bytes }, survey) in pieces.iter().zip(surveys) {
            if *start == 0 {
                whole = listing.note([(&*file.name, &file.version)], opening.nonce);
            }
            if let Some((line, flaw)) = survey.flaw.filter(|_| !opening.options.is_tolerant) {
                let problem = format_args!("line {}: {flaw}", whole.first + line + 1);
                return Err(Error::corrupt(&file.path, problem));
            }
            listing.note_surveyed(survey.digest);
            let size = survey.span.end - survey.span.start;
            let span = Compression::of_name(&file.name)?.map_or(survey.span, |_| 0..*bytes);
            let (stored_bytes, marks) = (span.end - span.start, survey.marks.into());
            let part = Part { stored_bytes, span, marks, ..whole.clone() };
            let size = size + records::overhead(survey.samples.into(), schema.len());
            listing.push_part(&file.name, number, survey.samples, size, part);
            whole.first += survey.lines;
        }
        Ok(listing)
    }
}

#[derive(Default)]
struct Keys {
    /// In order of appearance.
    list: Vec<(String, Sorts)>,
    places: FxHashMap<String, usize>,
}

impl Keys {
    /// `None` beyond the limit.
    fn place_of(&mut self, name: &str) -> Option<usize> {
        self.places.get(name).copied().or_else(|| {
            (self.list.len() < MAX_COLUMNS).then(|| {
                self.places.insert(name.into(), self.list.len());
                self.list.push((name.into(), Sorts::default()));
                self.list.len() - 1
            })
        })
    }

    fn sorts_of(&mut self, name: &str) -> Option<&mut Sorts> {
        self.place_of(name).map(|at| &mut self.list[at].1)
    }
}

fn too_many_keys() -> Flaw {
    format!("its objects have more than the limit of {MAX_COLUMNS} different keys")
}

fn survey(Piece { file, start, bytes }: &Piece, interrupt: Interrupt) -> Result<Survey> {
    let (compression, end) = (Compression::of_name(&file.name)?, start + bytes);
    let (mut found, keys) = (Survey::default(), std::cell::RefCell::new(Keys::default()));
    // A line belongs to the piece that it starts in.
    let before = start.saturating_sub(1);
    file.stream(before..end, compression, interrupt, |input| {
        let mut at = before;
        if *start > 0 {
            at += input.skip_until(b'\n').map_err(|cause| file.undecodable(cause))? as u64;
        } else {
            let head = input.fill_buf().map_err(|cause| file.undecodable(cause))?;
            placeholder::check_head(&file.path, head)?;
            if matches!(head, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                return Err(refusal(&file.path, "it is UTF-16 or UTF-32: save it as UTF-8"));
            }
        }
        let (input, most) = (
            &mut input.chain(file.rest_from(end, interrupt)),
            compression.map_or(end - at, |_| u64::MAX),
        );
        let read = each_line(file, input, most, |line, offset| {
            found.lines += 1;
            if line.is_empty() {
                return Ok(());
            }
            if compression.is_none() {
                marks::note(&mut found.marks, found.samples, offset, found.lines - 1);
            }
            found.digest = xxh3_64_with_seed(line, found.digest);
            let too_long = || refusal(&file.path, "it has more than 2^32 lines: split it");
            found.samples = found.samples.checked_add(1).ok_or_else(too_long)?;
            let place = |key: &str| keys.borrow_mut().place_of(key);
            let noted = each_field(line, place, |place, peek, json| {
                let at = place.ok_or_else(|| Fault::Other(too_many_keys()))?;
                keys.borrow_mut().list[at].1.note(peek, json)
            });
            if let Err(flaw) = noted {
                found.flaw.get_or_insert((found.lines - 1, flaw));
            }
            Ok(())
        })?;
        found.span = at..at + read;
        Ok(())
    })?;
    Ok(Survey { keys: keys.into_inner().list, ..found })
}

/// Gives `take` the trimmed lines that start within `most` bytes, each with where it starts. Returns
/// their length.
fn each_line(
    file: &SourceFile,
    input: &mut dyn BufRead,
    most: u64,
    mut take: impl FnMut(&[u8], u64) -> Result<()>,
) -> Result<u64> {
    let (mut total, mut joined) = (0, Vec::new());
    let mut take = |line: &[u8], start| {
        take(line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii(), start)
    };
    while total < most {
        let buffered = input.fill_buf().map_err(|cause| file.undecodable(cause))?;
        if buffered.is_empty() {
            break;
        } else if let Some(len) = memchr::memchr(b'\n', buffered) {
            take(&buffered[..len], total)?;
            input.consume(len + 1);
            total += len as u64 + 1;
        } else {
            joined.clear();
            let read = (&mut *input).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut joined);
            read.map_err(|cause| file.undecodable(cause))?;
            if joined.len() as u64 > MAX_LINE_BYTES {
                return Err(refusal(&file.path, "a line is above the limit of 256 MiB"));
            }
            take(&joined, total)?;
            total += joined.len() as u64;
        }
    }
    Ok(total)
}
