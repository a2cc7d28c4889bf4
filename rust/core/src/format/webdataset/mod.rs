//! WebDataset's tar files. Neighbouring members whose names agree up to the first dot are a sample.

mod members;

use std::io::{self, BufRead, BufReader, Read};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use self::members::{Member, check_end, each_member, not_a_tar};
use super::json::BYTE_ORDER_MARK;
use super::marks::{self, Mark};
use super::survey::Piece;
use super::{
    Format, Listing, MAX_COLUMNS, Opening, Part, SHARD_BYTES, Task, Unindexed, json_values, refusal,
};
use crate::error::{Error, Flaw, Interrupt, Result};
use crate::io::compression::Compression;
use crate::layout::header::npy;
use crate::layout::records::{Form, MAX_RECORD_BYTES, overhead, too_large};
use crate::layout::schema::{Column, Framing, Kind};
use crate::layout::tagged::Token;
use crate::layout::{Layout, Records};
use crate::source::{Found, SourceFile};

const BUFFER_BYTES: usize = 1 << 15;
const MAX_FIELD_BYTES: usize = 4096;
const IMAGE_ENDINGS: [&str; 11] =
    ["jpg", "jpeg", "png", "ppm", "pgm", "pbm", "pnm", "bmp", "tif", "tiff", "webp"];

pub struct WebDataset;

#[derive(Default, Serialize, Deserialize)]
struct Survey {
    fields: Vec<String>,
    cuts: Vec<Cut>,
    digest: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Cut {
    start: u64,
    samples: u32,
    bytes: u64,
    marks: Vec<Mark>,
}

impl Format for WebDataset {
    fn name(&self) -> &'static str {
        "webdataset"
    }

    fn title(&self) -> &'static str {
        "WebDataset"
    }

    fn grains(&self, part: &Part, _: u32) -> Option<u32> {
        Some(part.marks.len() as u32 + 1)
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> Result<()> {
        let Task { file, part, schema, .. } = *task;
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
        marks::read_sections(task, None, |input, start| {
            let (at, mut index) = (part.span.start + u64::from(start.offset), start.sample);
            let mut input = if at == 0 { unpacked(file, input)?.0 } else { Box::new(input) };
            each_member(file, &mut input, at, |member| {
                if member.is_new_sample {
                    close(open.take(), out)?;
                    let is_chosen = task.is_chosen(index);
                    index = index.saturating_add(1);
                    if !is_chosen {
                        return Ok(());
                    }
                    open = Some((vec![false; schema.len()], None));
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
                    false if member.bytes > out.room_bytes() as u64 => Err(too_large()),
                    false => out.put(at, |out| {
                        let (start, size) = (out.len(), member.bytes as usize);
                        // `size` is only the header's word.
                        out.reserve(size.min(SHARD_BYTES as usize));
                        match member.content.read_to_end(out) {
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
            })?;
            Ok(index - start.sample)
        })?;
        close(open, out)
    }
}

impl Unindexed for WebDataset {
    fn endings(&self) -> &'static [&'static str] {
        &[".tar", ".tgz"]
    }

    fn claims(&self, name: &str) -> bool {
        self.has_ending(name) || Compression::stem(name).ends_with(".tar")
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
        for (Piece { file, .. }, Survey { cuts, digest, .. }) in pieces.iter().zip(surveys) {
            listing.note_surveyed(digest);
            let mut whole = listing.note([(&*file.name, &file.version)], opening.nonce);
            let ends = cuts.iter().skip(1).map(|cut| cut.start).chain([file.version.bytes]);
            for (&Cut { start, samples, bytes, ref marks }, end) in cuts.iter().zip(ends) {
                let (stored_bytes, marks) = (end - start, marks[..].into());
                let part = Part { span: start..end, stored_bytes, marks, ..whole.clone() };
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

/// The content, and whether it had to be decompressed.
fn unpacked<'a>(
    file: &SourceFile,
    input: &'a mut dyn BufRead,
) -> Result<(Box<dyn BufRead + 'a>, bool)> {
    let head = input.fill_buf().map_err(|cause| not_a_tar(file, cause))?;
    Ok(
        match Compression::of_content(head)
            .map_or_else(|| Compression::of_name(&file.name), |c| Ok(Some(c)))?
        {
            Some(method) if head.get(257..262) != Some(b"ustar") => (
                Box::new(BufReader::with_capacity(
                    BUFFER_BYTES,
                    method.decoder(input).map_err(|e| not_a_tar(file, e))?,
                )),
                true,
            ),
            _ => (Box::new(input), false),
        },
    )
}

fn survey(Piece { file, .. }: &Piece, interrupt: Interrupt) -> Result<Survey> {
    let (mut found, mut hasher, mut buffer) = (Survey::default(), Xxh3::new(), [0; BUFFER_BYTES]);
    let mut note = |is_compressed: bool, member: Member| {
        Error::check(interrupt)?;
        let Survey { fields, cuts, .. } = &mut found;
        if member.field.len() > MAX_FIELD_BYTES {
            let problem =
                format_args!("a member's ending is above the limit of {MAX_FIELD_BYTES} bytes");
            return Err(refusal(&file.path, problem));
        } else if !fields.iter().any(|field| field == member.field) {
            fields.push(member.field.into());
        }
        for text in [member.key, ".", member.field, "\0"] {
            hasher.update(text.as_bytes());
        }
        hasher.update(&member.bytes.to_le_bytes());
        // The content of a plain file is passed over wherever the file can seek.
        if is_compressed {
            let failed = |cause| not_a_tar(file, cause);
            while let len @ 1.. = member.content.read(&mut buffer).map_err(failed)? {
                hasher.update(&buffer[..len]);
            }
        }
        // A compressed file can be read only from its start.
        let is_full = |cut: &Cut| !is_compressed && member.start - cut.start >= SHARD_BYTES;
        if member.is_new_sample && cuts.last().is_none_or(is_full) {
            let start = if cuts.is_empty() { 0 } else { member.start };
            cuts.push(Cut { start, ..Cut::default() });
        }
        let cut = cuts.last_mut().expect("a sample has begun");
        if member.is_new_sample && !is_compressed {
            marks::note(&mut cut.marks, cut.samples, member.start - cut.start, 0);
        }
        cut.bytes += member.bytes.min(MAX_RECORD_BYTES as u64);
        cut.samples = cut.samples.saturating_add(member.is_new_sample.into());
        if fields.len() > MAX_COLUMNS {
            Err(refusal(&file.path, too_many_fields()))
        } else {
            Ok(())
        }
    };
    let zeros =
        file.stream(file.whole(), None, interrupt, |input| match unpacked(file, input)? {
            (_, false) if file.source.is_mounted() => {
                let seekable = &mut BufReader::new(file.open_mounted()?);
                each_member(file, seekable, 0, |member| note(false, member))
            }
            (mut content, is_compressed) => {
                each_member(file, &mut content, 0, |member| note(is_compressed, member))
            }
        })?;
    check_end(file, zeros).map(|()| Survey { digest: hasher.digest(), ..found })
}
