//! Places in a plain JSON Lines or tar file from which it can be read on, without what is before.

use std::io::BufRead;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Task;
use crate::error::Result;
use crate::io::compression::Compression;
use crate::source::ranges;

/// The order depends on this, through [`Listing::grain_bytes`](super::Listing::grain_bytes).
const MARK_BYTES: u64 = 256 << 10;

/// Where a sample begins. All three count from the start of its shard, which needs no mark.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(from = "[u32; 3]", into = "[u32; 3]")]
pub struct Mark {
    pub sample: u32,
    pub offset: u32,
    /// The lines before it, with the blank ones. It is 0 in a format without lines.
    pub line: u32,
}

impl From<[u32; 3]> for Mark {
    fn from([sample, offset, line]: [u32; 3]) -> Self {
        Self { sample, offset, line }
    }
}

impl From<Mark> for [u32; 3] {
    fn from(Mark { sample, offset, line }: Mark) -> Self {
        [sample, offset, line]
    }
}

/// For a survey to call at the start of each sample. It adds a mark if one is due.
pub(super) fn note(marks: &mut Vec<Mark>, sample: u32, offset: u64, line: u64) {
    let last = marks.last().map_or(0, |mark| mark.offset);
    if sample > 0
        && offset >= u64::from(last) + MARK_BYTES
        && let (Ok(offset), Ok(line)) = (offset.try_into(), line.try_into())
    {
        marks.push(Mark { sample, offset, line });
    }
}

/// What lies from one mark to a later one, or to the shard's end.
struct Section {
    start: Mark,
    span: Range<u64>,
    end_sample: u32,
}

/// Gives `read` the content of the shard, or of only those sections that hold the chosen samples.
/// It gets the mark that the content begins at, and returns how many samples it has passed.
pub(super) fn read_sections(
    task: &Task,
    compression: Option<Compression>,
    mut read: impl FnMut(&mut dyn BufRead, Mark) -> Result<u32>,
) -> Result<()> {
    let Task { file, part, info, interrupt, .. } = *task;
    let mut read = |input: &mut dyn BufRead, start: Mark, end_sample: u32| {
        task.check_count(read(input, start)? as usize, (end_sample - start.sample) as usize)
    };
    let is_cheaper = |sections: &Vec<Section>| {
        let spans = sections.iter().map(|section| section.span.clone());
        ranges::is_cheaper(file, spans, part.span.end - part.span.start)
    };
    let Some(sections) = task.chosen.map(|chosen| sections(task, chosen)).filter(is_cheaper) else {
        let read_all = |input: &mut dyn BufRead| read(input, Mark::default(), info.samples);
        return file.stream(part.span.clone(), compression, interrupt, read_all);
    };
    let spans = Vec::from_iter(sections.iter().map(|section| (file, section.span.clone())));
    let mut contents = ranges::read(&spans, interrupt)?.into_iter().zip(sections);
    contents.try_for_each(|(content, section)| {
        read(&mut &content[..], section.start, section.end_sample)
    })
}

fn sections(task: &Task, chosen: &[u32]) -> Vec<Section> {
    let (marks, whole) = (&task.part.marks, &task.part.span);
    let place = |mark: &Mark| whole.start + u64::from(mark.offset);
    let mut sections = Vec::<Section>::new();
    for &index in chosen {
        if sections.last().is_some_and(|last| index < last.end_sample) {
            continue;
        }
        let (before, after) = marks.split_at(marks.partition_point(|mark| mark.sample <= index));
        let start = before.last().copied().unwrap_or_default();
        let (end, end_sample) =
            after.first().map_or((whole.end, task.info.samples), |mark| (place(mark), mark.sample));
        sections.push(Section { start, span: place(&start)..end, end_sample });
    }
    sections
}
