//! Token files: Megatron's `.bin` with its `.idx`, a flat `.bin`, and `.npy`.

use std::io::Read;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::survey::Piece;
use super::{
    Format, Listing, Opening, Options, Part, SHARD_BYTES, Task, Unindexed, placeholder, refusal,
    runs,
};
use crate::error::{Error, Interrupt, Kind as ErrorKind, Result};
use crate::layout::header::npy;
use crate::layout::records::Form;
use crate::layout::schema::{ArrayType, Column, Dtype, Kind};
use crate::layout::{Layout, Records, records};
use crate::source::{Found, SourceFile, ranges};

const COLUMN: &str = "tokens";
const MEGATRON_MAGIC: &[u8] = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0";
const MEGATRON_HEADER_BYTES: u64 = 34;
/// By their codes, from 1.
const MEGATRON_DTYPES: [Dtype; 8] = {
    use Dtype::*;
    [U8, I8, I16, I32, I64, F64, F32, U16]
};
/// The magic number and the version that llm.c's files begin with.
const LLMC_HEADERS: [([u32; 2], Dtype); 2] =
    [([20240520, 1], Dtype::U16), ([20240801, 7], Dtype::U32)];
const LLMC_HEADER_BYTES: u64 = 1024;

pub struct Tokens;

/// What a file, or its `.idx`, says of itself.
#[derive(Default, Serialize, Deserialize)]
struct Survey {
    /// Where the tokens start, and how many bytes they have.
    start: u64,
    bytes: Option<u64>,
    dtype: Option<Dtype>,
    /// Of each sample, for an array with several axes.
    row_shape: Vec<usize>,
    /// The documents and the bytes in each shard.
    cuts: Option<Vec<(u32, u64)>>,
}

impl Format for Tokens {
    fn name(&self) -> &'static str {
        "tokens"
    }

    fn title(&self) -> &'static str {
        "Token files"
    }

    fn grains(&self, _: &Part, samples: u32) -> Option<u32> {
        Some(samples)
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> Result<()> {
        let runs = task.chosen.map(runs);
        let Some(runs) = runs.filter(|runs| task.info.is_cheaper_by_range(task.file, runs)) else {
            let lengths = self.lengths(task)?.unwrap_or_default();
            return task.file.stream(task.part.span.clone(), None, task.interrupt, |input| {
                write_documents(task, input, 0, &lengths, out)
            });
        };
        let (spans, lengths): (Vec<_>, Vec<_>) = locate_documents(task, &runs)?.into_iter().unzip();
        let spans = Vec::from_iter(spans.into_iter().map(|span| (task.file, span)));
        let mut read = ranges::read(&spans, task.interrupt)?.into_iter().zip(runs).zip(lengths);
        read.try_for_each(|((tokens, run), lengths)| {
            write_documents(task, &mut &tokens[..], run.start, &lengths, out)
        })
    }

    fn lengths(&self, task: &Task) -> Result<Option<Vec<u32>>> {
        if task.part.is_slice {
            return Ok(None);
        }
        let (index, Part { first, span, .. }) = (task.files(&[1])?.remove(0), task.part);
        let ranges = [
            0..MEGATRON_HEADER_BYTES,
            length_at(*first)..length_at(first + u64::from(task.info.samples)),
        ];
        let read = index.read_ranges(&ranges, task.interrupt)?;
        let at = offset_at(&index, &read[0], *first)?;
        if u64_at(&index.read_range(at..at + 8, task.interrupt)?, 0) != span.start {
            return Err(not_back_to_back(&index));
        }
        Ok(Some(parse_lengths(&read[1])))
    }
}

/// Writes those that are chosen of the documents in `input`, the `first` of which has that index.
fn write_documents(
    task: &Task,
    input: &mut dyn Read,
    first: u32,
    lengths: &[u32],
    out: &mut Records,
) -> Result<()> {
    let token_bytes = token_bytes(task);
    lengths.iter().zip(first..).try_for_each(|(&length, index)| {
        let (bytes, is_chosen) = (u64::from(length) * token_bytes, task.is_chosen(index));
        let mut tokens = (&mut *input).take(bytes);
        if bytes > records::MAX_RECORD_BYTES as u64 || task.schema.is_empty() || !is_chosen {
            let skipped = std::io::copy(&mut tokens, &mut std::io::sink());
            skipped.map_err(|cause| task.corrupt(cause))?;
            if !is_chosen {
                return Ok(());
            }
            out.begin();
            return out.end((!task.schema.is_empty()).then(records::too_large));
        }
        out.begin();
        let read = out.put(0, |out| tokens.read_to_end(out).map(|_| Form::Typed));
        read.map_err(|cause| task.corrupt(cause))?;
        out.end(None)
    })
}

/// For each run of documents, its bytes in the `.bin` file and its documents' lengths.
fn locate_documents(task: &Task, runs: &[Range<u32>]) -> Result<Vec<(Range<u64>, Vec<u32>)>> {
    let (index, Part { first, span, .. }) = (task.files(&[1])?.remove(0), task.part);
    let header = index.read_range(0..MEGATRON_HEADER_BYTES, task.interrupt)?;
    let offsets_start = offset_at(&index, &header, *first)?;
    let length_at = |at: u32| length_at(first + u64::from(at));
    let offset_at = |at: u32| offsets_start + 8 * u64::from(at.min(task.info.samples));
    let lengths = runs.iter().map(|run| (&index, length_at(run.start)..length_at(run.end)));
    // With the offset of the document after the run, which confirms the run's own.
    let offsets = runs.iter().map(|run| (&index, offset_at(run.start)..offset_at(run.end + 1)));
    let read = ranges::read(&Vec::from_iter(lengths.chain(offsets)), task.interrupt)?;
    let (mut located, mut end) = (Vec::new(), span.start);
    for (lengths, offsets) in read.iter().zip(&read[runs.len()..]) {
        let lengths = parse_lengths(lengths);
        let offsets = offsets.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let bounds = Vec::from_iter(offsets.chain([span.end]).take(lengths.len() + 1));
        let fits = |(pair, &length): (&[u64], &u32)| {
            pair[1].checked_sub(pair[0]) == Some(u64::from(length) * token_bytes(task))
        };
        let run = bounds[0]..bounds[lengths.len()];
        if !bounds.windows(2).zip(&lengths).all(fits) || run.start < end || run.end > span.end {
            return Err(not_back_to_back(&index));
        }
        end = run.end;
        located.push((run, lengths));
    }
    Ok(located)
}

fn token_bytes(task: &Task) -> u64 {
    task.listing.schemas[0][0].kind.dtype().map_or(1, Dtype::bytes) as u64
}

/// Where an `.idx` file has a document's length.
fn length_at(document: u64) -> u64 {
    MEGATRON_HEADER_BYTES + 4 * document
}

/// Where it has a document's offset. The offsets follow the lengths.
fn offset_at(index: &SourceFile, header: &[u8], document: u64) -> Result<u64> {
    Ok(length_at(count_documents(index, header)?) + 8 * document)
}

fn count_documents(index: &SourceFile, header: &[u8]) -> Result<u64> {
    let documents = u64_at(header, 18);
    if documents > (index.version.bytes - MEGATRON_HEADER_BYTES) / 12 {
        let problem = format_args!("it is too short for {documents} documents");
        return Err(Error::corrupt(&index.path, problem));
    }
    Ok(documents)
}

fn parse_lengths(stored: &[u8]) -> Vec<u32> {
    stored.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}

fn not_back_to_back(index: &SourceFile) -> Error {
    Error::corrupt(&index.path, "its documents are not back to back")
}

impl Unindexed for Tokens {
    fn endings(&self) -> &'static [&'static str] {
        &[".npy", ".bin", ".idx"]
    }

    fn claims(&self, name: &str) -> bool {
        let is_litdata_chunk = name.starts_with("chunk-") && name.ends_with(".bin");
        // An `.idx` file only describes the `.bin` file beside it.
        self.has_ending(name) && !name.ends_with(".idx") && !is_litdata_chunk
    }

    fn list(&self, files: Vec<Found>, opening: &Opening, interrupt: Interrupt) -> Result<Listing> {
        let files = files.into_iter().filter(|found| !found.name.ends_with(".idx"));
        let files: Vec<_> = files.map(|found| found.file(&opening.source)).collect();
        let stems = files.iter().map(|file| file.name.strip_suffix(".bin").unwrap_or(&file.name));
        let names: Vec<_> = stems.map(|stem| format!("{stem}.idx")).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let indexes = SourceFile::find_all(&opening.source, &names, interrupt);
        let describing = |(index, file): (Result<SourceFile>, &SourceFile)| match index {
            // S3 refuses to say that an object is missing unless one may list the bucket.
            Err(e) if matches!(e.kind, ErrorKind::NotFound | ErrorKind::Denied) => {
                Ok(file.clone().into())
            }
            index => index.map(Piece::from),
        };
        let pieces = indexes.into_iter().zip(&files).map(describing).collect::<Result<Vec<_>>>()?;
        let surveys = opening.survey(self.name(), &pieces, interrupt, survey)?;

        let mut listing = Listing::new(&Self);
        for ((file, piece), survey) in files.iter().zip(&pieces).zip(surveys) {
            let noted = [file, &piece.file].map(|file| (&*file.name, &file.version));
            let whole = listing.note(noted, opening.nonce);
            add(&mut listing, file, whole, survey, opening.options)
                .map_err(|error| placeholder::explain(file, error, interrupt))?;
            if listing.schemas.len() > 1 {
                let [first, other] = [0, 1].map(|at| &listing.schemas[at][0].encoding);
                let problem = format_args!("it holds {other}, and the files before it {first}");
                return Err(refusal(&file.path, problem).advising("Choose files with a glob"));
            }
        }
        Ok(listing)
    }
}

fn add(
    listing: &mut Listing,
    file: &SourceFile,
    mut whole: Part,
    survey: Survey,
    options: &Options,
) -> Result<()> {
    let (path, size) = (&*file.path, file.version.bytes.saturating_sub(survey.start));
    let dtype = match (survey.dtype, options.dtype) {
        (Some(own), Some(stated)) if own != stated => {
            return Err(refusal(
                path,
                format_args!("it holds {}, not {}", own.name(), stated.name()),
            ));
        }
        (own, stated) => own.or(stated).ok_or_else(|| {
            refusal(path, "it does not say what type its tokens have").advising(
                "Pass item_loader=TokensLoader(block_size, dtype=...): nanoGPT writes 'uint16'",
            )
        })?,
    };
    let expected = survey.bytes.unwrap_or(size.next_multiple_of(dtype.bytes() as u64));
    if size != expected {
        let problem =
            format_args!("it has {size} bytes of {}, and should have {expected}", dtype.name());
        return Err(Error::corrupt(path, problem));
    }
    let shape = match (options.block_len, survey.cuts) {
        (Some(len), _) => vec![len as usize],
        (None, None) if !survey.row_shape.is_empty() => survey.row_shape,
        (None, None) => {
            let remedy = "Pass item_loader=TokensLoader(block_size)";
            return Err(refusal(path, "it is one run of tokens").advising(remedy));
        }
        (None, Some(cuts)) => {
            let schema = vec![Column::of(COLUMN, Kind::Array(Some(dtype)))];
            let number = listing.schema_number(&schema, Layout::Records);
            for (samples, bytes) in cuts {
                (whole.span, whole.stored_bytes) = (whole.span.end..whole.span.end + bytes, bytes);
                let bytes = bytes + records::overhead(samples.into(), 1);
                listing.push_part(&file.name, number, samples, bytes, whole.clone());
                whole.first += u64::from(samples);
            }
            return Ok(());
        }
    };
    let row = ArrayType { dtype, shape: shape.into() };
    let span = survey.start..survey.start + size;
    push_rows(listing, &file.name, COLUMN, row, Part { span, is_slice: true, ..whole })
        .ok_or_else(|| refusal(path, "a sample must have between 1 byte and 1 GiB"))
}

/// Adds the whole rows in the part's span. A slice is cut into several shards.
pub(super) fn push_rows(
    listing: &mut Listing,
    name: &str,
    column: &str,
    row: ArrayType,
    whole: Part,
) -> Option<()> {
    let row_bytes = row.bytes().filter(|n| (1..=records::MAX_RECORD_BYTES).contains(n))? as u64;
    let number =
        listing.schema_number(&vec![Column::of(column, Kind::FixedArray(row))], Layout::Rows);
    let Range { start, end } = whole.span;
    let rows = (end - start) / row_bytes;
    let step = if whole.is_slice { (2 * SHARD_BYTES / row_bytes).max(1) } else { u32::MAX.into() };
    for first in (0..rows).step_by(step as usize) {
        let (samples, at) = (step.min(rows - first), start + first * row_bytes);
        let bytes = samples * row_bytes;
        let part = Part { span: at..at + bytes, first, stored_bytes: bytes, ..whole.clone() };
        listing.push_part(name, number, samples as u32, bytes, part);
    }
    Some(())
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le(bytemuck::pod_read_unaligned(&bytes[at..at + 8]))
}

fn survey(Piece { file, .. }: &Piece, interrupt: Interrupt) -> Result<Survey> {
    let size = file.version.bytes;
    let head = file.read_range(0..size.min(npy::MAX_HEADER_BYTES as u64), interrupt)?;
    if size <= placeholder::MAX_BYTES {
        placeholder::check_head(&file.path, &head)?;
    }
    if file.name.ends_with(".idx") {
        return survey_megatron(file, &head, interrupt);
    } else if head.starts_with(npy::MAGIC) {
        let (array, start) = npy::parse(&head).ok_or_else(|| {
            refusal(&file.path, "it is not an array of little-endian numbers in C order")
        })?;
        let (bytes, row_shape) = (array.bytes().unwrap_or(usize::MAX), array.shape.iter().skip(1));
        let (start, dtype, row_shape) =
            (start as u64, Some(array.dtype), row_shape.copied().collect());
        return Ok(Survey { start, bytes: Some(bytes as u64), dtype, row_shape, cuts: None });
    }
    let words: Vec<_> =
        head.as_chunks().0.iter().take(3).copied().map(u32::from_le_bytes).collect();
    let llmc = LLMC_HEADERS.into_iter().find(|(magic, _)| words.len() == 3 && words[..2] == *magic);
    Ok(llmc.map_or_else(Survey::default, |(_, dtype)| {
        let bytes = Some(u64::from(words[2]) * dtype.bytes() as u64);
        Survey { start: LLMC_HEADER_BYTES, bytes, dtype: Some(dtype), ..Survey::default() }
    }))
}

fn survey_megatron(file: &SourceFile, head: &[u8], interrupt: Interrupt) -> Result<Survey> {
    let is_known = head.starts_with(MEGATRON_MAGIC) && head.len() as u64 >= MEGATRON_HEADER_BYTES;
    let dtype = is_known.then(|| MEGATRON_DTYPES.get(usize::from(head[17]).wrapping_sub(1)));
    let Some(&dtype) = dtype.flatten() else {
        return Err(Error::corrupt(&file.path, "it is not a Megatron index of version 1"));
    };
    let documents = count_documents(file, head)?;
    let mut cuts = Vec::<(u32, u64)>::new();
    let lengths = length_at(0)..length_at(documents);
    file.stream(lengths, None, interrupt, |input| {
        let mut input = std::io::BufReader::new(input);
        (0..documents).try_for_each(|_| {
            let mut length = [0; 4];
            input.read_exact(&mut length).map_err(|cause| file.undecodable(cause))?;
            let is_full =
                |&(n, bytes): &(u32, u64)| bytes + records::overhead(n.into(), 1) >= SHARD_BYTES;
            cuts.extend(cuts.last().is_none_or(is_full).then_some((0, 0)));
            let (samples, bytes) = cuts.last_mut().expect("there is a cut");
            *samples += 1;
            *bytes += u64::from(u32::from_le_bytes(length)) * dtype.bytes() as u64;
            Ok(())
        })
    })?;
    let bytes = Some(cuts.iter().map(|(_, bytes)| bytes).sum());
    Ok(Survey { bytes, dtype: Some(dtype), cuts: Some(cuts), ..Survey::default() })
}
