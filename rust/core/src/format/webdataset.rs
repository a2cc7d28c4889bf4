//! WebDataset's tar files. Neighbouring members whose names agree up to the first dot are a sample.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tar::{Archive, Entries, Entry};

use super::json::BYTE_ORDER_MARK;
use super::layout::Framing;
use super::records::{Form, MAX_RECORD_BYTES, overhead, too_large};
use super::survey::Piece;
use super::tagged::Token;
use super::{
    Flaw, Format, Layout, Listing, MAX_COLUMNS, Opening, Part, Records, SHARD_BYTES, Task,
    Unindexed, files, json_values, npy, refusal,
};
use crate::compression::Compression;
use crate::error::{Error, Interrupt, Result};
use crate::schema::{Column, Kind};
use crate::source::{Found, SourceFile};

const BLOCK_BYTES: u64 = 512;
const IMAGE_ENDINGS: [&str; 11] =
    ["jpg", "jpeg", "png", "ppm", "pgm", "pbm", "pnm", "bmp", "tif", "tiff", "webp"];

pub struct WebDataset;

#[derive(Default, Serialize, Deserialize)]
struct Survey {
    fields: Vec<String>,
    cuts: Vec<Cut>,
}

#[derive(Default, Serialize, Deserialize)]
struct Cut {
    start: u64,
    samples: u32,
    bytes: u64,
}

impl Format for WebDataset {
    fn name(&self) -> &'static str {
        "webdataset"
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> Result<()> {
        let Task { file, part, schema, interrupt, .. } = *task;
        let places: FxHashMap<_, _> = schema.iter().map(|column| &*column.name).zip(0..).collect();
        let [key_at, url_at] = ["__key__", "__url__"].map(|name| task.column(name));
        // Which columns the open sample has, and what is wrong with it.
        let mut open: Option<(Vec<bool>, Option<Flaw>)> = None;
        let close = |open: Option<(Vec<bool>, _)>, out: &mut Records| {
            let Some((has, flaw)) = open else { return Ok(()) };
            for at in
                (0..schema.len()).filter(|&at| !has[at] && ![key_at, url_at].contains(&Some(at)))
            {
                out.put(at, |out| {
                    Token::Absent.write(out);
                    Ok::<_, Error>(Form::Tagged)
                })?;
            }
            out.end(flaw)
        };
        file.stream(part.span.clone(), None, interrupt, |input| {
            let input =
                if part.span.start == 0 { unpacked(file, input)?.0 } else { Box::new(input) };
            let entries = &mut archive(input);
            each_member(file, entries.entries(), |member, entry| {
                if member.is_new_sample {
                    close(open.replace((vec![false; schema.len()], None)), out)?;
                    out.begin();
                    key_at.inspect(|&at| out.put_bytes(at, member.key.as_bytes()));
                    url_at.inspect(|&at| out.put_bytes(at, file.path.to_string_lossy().as_bytes()));
                }
                let (Some(&at), Some((has, flaw))) = (places.get(member.field), &mut open) else {
                    return Ok(());
                };
                let mut failure = None;
                let written = match std::mem::replace(&mut has[at], true) {
                    true => Err("it comes twice".into()),
                    false if entry.size() > MAX_RECORD_BYTES as u64 => Err(too_large()),
                    false => out.put(at, |out| {
                        let (start, size) = (out.len(), entry.size() as usize);
                        // `size` is only the header's word.
                        out.reserve(size.min(SHARD_BYTES as usize));
                        match entry.read_to_end(out) {
                            Ok(len) if len == size => {}
                            read => {
                                failure =
                                    Some(read.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()))
                            }
                        }
                        decode(&schema[at], out, start)
                    }),
                };
                if let Err(problem) = written {
                    flaw.get_or_insert(format!(
                        "member {}.{}: {problem}",
                        member.key, member.field
                    ));
                }
                failure.map_or(Ok(()), |cause| Err(not_a_tar(file, cause)))
            })
        })?;
        close(open, out)
    }
}

impl Unindexed for WebDataset {
    fn claims(&self, name: &str) -> bool {
        Compression::stem(name).ends_with(".tar") || name.ends_with(".tgz")
    }

    fn list(&self, files: Vec<Found>, opening: &Opening, interrupt: Interrupt) -> Result<Listing> {
        let pieces: Vec<Piece> =
            files.into_iter().map(|f| f.file(&opening.source).into()).collect();
        let surveys = opening.survey(self.name(), &pieces, interrupt, survey)?;
        let mut schema = ["__key__", "__url__"].map(|name| Column::of(name, Kind::Text)).to_vec();
        for field in surveys.iter().flat_map(|survey| &survey.fields) {
            if schema.len() > MAX_COLUMNS {
                return Err(refusal(opening.source.root(), too_many_fields()));
            } else if schema.iter().all(|column| column.name != *field) {
                let raw = Column::of(field, Kind::Bytes);
                schema.push(if opening.options.decodes { column(field) } else { raw });
            }
        }
        let mut listing = Listing::new(&Self);
        let number = listing.schema_number(&schema, Layout::Records);
        for (Piece { file, .. }, Survey { cuts, .. }) in pieces.iter().zip(surveys) {
            let mut whole = listing.note([(&*file.name, &file.version)], opening.nonce);
            let ends = cuts.iter().skip(1).map(|cut| cut.start).chain([file.version.bytes]);
            for (&Cut { start, samples, bytes }, end) in cuts.iter().zip(ends) {
                let part = Part { span: start..end, stored_bytes: end - start, ..whole.clone() };
                let bytes = bytes + overhead(samples.into(), schema.len());
                listing.push_part(&file.name, number, samples, bytes, part);
                whole.first += u64::from(samples);
            }
        }
        Ok(listing)
    }
}

fn too_many_fields() -> Flaw {
    format!(
        "its members have more than {MAX_COLUMNS} different endings, counted from the first dot"
    )
}

/// By the last ending, as `webdataset` decodes it.
fn column(field: &str) -> Column {
    let inner = field.strip_suffix(".gz").unwrap_or(field);
    let kind = match inner.rsplit('.').next().unwrap_or(inner) {
        "txt" | "text" | "transcript" => Kind::Text,
        "cls" | "cls2" | "index" | "inx" | "id" => Kind::Int,
        "json" | "jsn" => Kind::Any,
        "npy" => return Column { framing: Framing::Npy, ..Column::of(field, Kind::Array(None)) },
        "pkl" | "pickle" | "pyd" => return Column::encoded(field, "pkl"),
        "mp" | "msg" | "msgpack" => return Column::encoded(field, "msgpack"),
        ending @ ("npz" | "pth") => return Column::encoded(field, ending),
        ending if IMAGE_ENDINGS.contains(&ending) => return Column::encoded(field, "rgb"),
        _ => Kind::Bytes,
    };
    Column::of(field, kind)
}

/// Turns the member's content, which runs from `start`, into the column's form.
fn decode(column: &Column, out: &mut Vec<u8>, start: usize) -> std::result::Result<Form, Flaw> {
    if column.name.ends_with(".gz") && column.kind != Kind::Bytes {
        let packed = out.split_off(start);
        let content = flate2::bufread::MultiGzDecoder::new(&*packed);
        content.take(MAX_RECORD_BYTES as u64 + 1).read_to_end(out).map_err(|e| e.to_string())?;
    }
    match column.kind {
        Kind::Array(_)
            if npy::parse(&out[start..]).is_some_and(|(_, n)| n <= npy::MAX_HEADER_BYTES) => {}
        Kind::Array(_) => {
            let file = out.split_off(start);
            Token::Bytes(&file).write_encoded("npy", out);
            return Ok(Form::Tagged);
        }
        Kind::Text if out[start..].starts_with(BYTE_ORDER_MARK) => {
            out.drain(start..start + BYTE_ORDER_MARK.len());
        }
        Kind::Int | Kind::Any => {
            let text = out.split_off(start);
            let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text);
            if column.kind == Kind::Any {
                return json_values::tag_text(text, out).map(|()| Form::Tagged);
            }
            let number = std::str::from_utf8(text).ok().and_then(|n| n.trim().parse::<i64>().ok());
            let flaw = "it is not an integer: pass decode=False to get its bytes";
            out.extend(number.ok_or(flaw)?.to_le_bytes());
        }
        _ => {}
    }
    Ok(Form::Typed)
}

struct Member<'a> {
    key: &'a str,
    field: &'a str,
    is_new_sample: bool,
    /// Of its first header.
    start: u64,
}

fn archive<R: Read>(input: R) -> Archive<R> {
    let mut archive = Archive::new(input);
    // Files that were joined with `cat` have them in the middle.
    archive.set_ignore_zeros(true);
    archive
}

fn not_a_tar(file: &SourceFile, cause: io::Error) -> Error {
    Error::corrupt(&file.path, format_args!("it is not a whole tar file ({cause})"))
}

/// The content, and whether it had to be decompressed.
fn unpacked<'a>(
    file: &SourceFile,
    input: &'a mut dyn BufRead,
) -> Result<(Box<dyn Read + 'a>, bool)> {
    let head = input.fill_buf().map_err(|cause| not_a_tar(file, cause))?;
    Ok(
        match Compression::of_content(head)
            .map_or_else(|| Compression::of_name(&file.name), |c| Ok(Some(c)))?
        {
            Some(method) if head.get(257..262) != Some(b"ustar") => (
                Box::new(BufReader::new(method.decoder(input).map_err(|e| not_a_tar(file, e))?)),
                true,
            ),
            _ => (Box::new(input), false),
        },
    )
}

/// Returns where the last member's content ends.
fn each_member<R: Read>(
    file: &SourceFile,
    entries: io::Result<Entries<R>>,
    mut take: impl FnMut(Member, &mut Entry<R>) -> Result<()>,
) -> Result<u64> {
    let (mut end, mut key, mut name) = (0u64, None::<String>, String::new());
    for entry in entries.map_err(|cause| not_a_tar(file, cause))? {
        let mut entry = entry.map_err(|cause| not_a_tar(file, cause))?;
        let start = end.next_multiple_of(BLOCK_BYTES);
        end = entry.raw_file_position().saturating_add(entry.size()).min(1 << 62);
        String::from_utf8_lossy(&entry.path_bytes()).as_ref().clone_into(&mut name);
        let base = name.rfind('/').map_or(0, |slash| slash + 1);
        let top = name.split('/').next().unwrap_or_default();
        let is_data = entry.header().entry_type().is_file()
            && !(files::is_litter(&name) || top.starts_with("__") && top.ends_with("__"));
        let Some(dot) = name[base..].find('.').map(|dot| base + dot).filter(|_| is_data) else {
            continue;
        };
        name[dot..].make_ascii_lowercase();
        let is_new_sample = key.as_deref() != Some(&name[..dot]);
        name[..dot].clone_into(key.get_or_insert_default());
        take(
            Member { key: &name[..dot], field: &name[dot + 1..], is_new_sample, start },
            &mut entry,
        )?;
    }
    Ok(end)
}

fn survey(Piece { file, .. }: &Piece, interrupt: Interrupt) -> Result<Survey> {
    let mut found = Survey::default();
    let mut note = |is_compressed: bool, member: Member, bytes: u64| {
        Error::check(interrupt)?;
        let Survey { fields, cuts } = &mut found;
        if !fields.iter().any(|field| field == member.field) {
            fields.push(member.field.into());
        }
        // A compressed file can be read only from its start.
        let is_full = |cut: &Cut| !is_compressed && member.start - cut.start >= SHARD_BYTES;
        if member.is_new_sample && cuts.last().is_none_or(is_full) {
            let start = if cuts.is_empty() { 0 } else { member.start };
            cuts.push(Cut { start, ..Cut::default() });
        }
        let cut = cuts.last_mut().expect("a sample has begun");
        cut.bytes += bytes.min(MAX_RECORD_BYTES as u64);
        cut.samples = cut.samples.saturating_add(member.is_new_sample.into());
        if fields.len() > MAX_COLUMNS {
            Err(refusal(&file.path, too_many_fields()))
        } else {
            Ok(())
        }
    };
    let size = file.version.bytes;
    let (end, size) =
        file.stream(0..size, None, interrupt, |input| match unpacked(file, input)? {
            (_, false) if file.source.is_mounted() => {
                let mut archive = archive(Hopping(BufReader::new(file.open_mounted()?), 0));
                let end =
                    each_member(file, archive.entries_with_seek(), |m, e| note(false, m, e.size()));
                Ok((end?, size))
            }
            (content, is_compressed) => {
                let mut archive = archive(content.take(u64::MAX));
                let end =
                    each_member(file, archive.entries(), |m, e| note(is_compressed, m, e.size()));
                Ok((end?, u64::MAX - archive.into_inner().limit()))
            }
        })?;
    // Only the block of zeros at its end shows that no member is missing.
    if end.next_multiple_of(BLOCK_BYTES) + BLOCK_BYTES > size {
        return Err(not_a_tar(file, io::ErrorKind::UnexpectedEof.into()));
    }
    Ok(found)
}

/// Skips forwards without giving up what is buffered. It counts its position.
struct Hopping(BufReader<std::fs::File>, u64);

impl Read for Hopping {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&len| self.1 += len as u64)
    }
}

impl Seek for Hopping {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(bytes) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.0.seek_relative(bytes)?;
        self.1 = self.1.saturating_add_signed(bytes);
        Ok(self.1)
    }
}
