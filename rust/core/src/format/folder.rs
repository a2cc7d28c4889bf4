//! Folders of files. Each directory at the top is a class, as in torchvision's `ImageFolder`.

use super::files::is_litter;
use super::{Format, Listing, Opening, Part, Task, Unindexed, placeholder, refusal};
use crate::error::{Interrupt, Result};
use crate::layout::records::{MAX_RECORD_BYTES, overhead};
use crate::layout::schema::{Column, Kind};
use crate::layout::{Layout, Records};
use crate::source::Found;

const IMAGE_ENDINGS: [&str; 9] =
    [".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"];
/// Folders are sorted by class, so shards are small and many are shuffled together. Checkpoints
/// depend on both.
const SHARD_FILES: usize = 32;
const SHARD_BYTES: u64 = 2 << 20;

pub struct Folder<const HOLDS_IMAGES: bool>;

impl<const HOLDS_IMAGES: bool> Folder<HOLDS_IMAGES> {
    const COLUMN: &str = if HOLDS_IMAGES { "image" } else { "data" };
}

impl<const HOLDS_IMAGES: bool> Format for Folder<HOLDS_IMAGES> {
    fn name(&self) -> &'static str {
        if HOLDS_IMAGES { "images" } else { "files" }
    }

    fn title(&self) -> &'static str {
        if HOLDS_IMAGES { "Image folder" } else { "Folder" }
    }

    fn has_file_per_sample(&self) -> bool {
        true
    }

    fn grains(&self, _: &Part, samples: u32) -> Option<u32> {
        Some(samples)
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> Result<()> {
        let all = Vec::from_iter(0..task.info.samples);
        let places = task.chosen.unwrap_or(&all);
        let [content, label, path] = [Self::COLUMN, "label", "path"].map(|name| task.column(name));
        let files = if content.is_some() { task.files(places)? } else { Vec::new() };
        let ranges: Vec<_> = files.iter().map(|file| (file, file.whole())).collect();
        let mut contents = match files.iter().all(|file| file.version.has_ranges) {
            true => task.file.source.read_ranges(&ranges, task.interrupt)?,
            false => {
                files.iter().map(|file| file.read_all(task.interrupt)).collect::<Result<_>>()?
            }
        }
        .into_iter();
        for place in places {
            let (name, _) = task.listing.file(task.part.files.start + place);
            out.begin();
            let bytes = contents.next().unwrap_or_default();
            content.inspect(|&at| out.put_bytes(at, &bytes));
            label.inspect(|&at| out.put_bytes(at, &label_of(task.listing, name).to_le_bytes()));
            path.inspect(|&at| out.put_bytes(at, name.as_bytes()));
            let flaw = if HOLDS_IMAGES { placeholder::flaw } else { placeholder::pointer_flaw };
            out.end(flaw(&bytes))?;
        }
        Ok(())
    }
}

impl<const HOLDS_IMAGES: bool> Unindexed for Folder<HOLDS_IMAGES> {
    fn endings(&self) -> &'static [&'static str] {
        if HOLDS_IMAGES { &IMAGE_ENDINGS } else { &[] }
    }

    fn claims(&self, name: &str) -> bool {
        !HOLDS_IMAGES || self.has_ending(name)
    }

    fn list(&self, mut files: Vec<Found>, opening: &Opening, _: Interrupt) -> Result<Listing> {
        let path = |file: &Found| opening.source.root().join(&file.name);
        if let Some(file) = files.iter().find(|f| f.version.bytes > MAX_RECORD_BYTES as u64) {
            return Err(refusal(&path(file), crate::layout::records::too_large()));
        }
        let (mut listing, start) = (Listing::new(&Self), opening.prefix_len);
        listing.class_start = start;
        let content = match HOLDS_IMAGES {
            true => Column::encoded(Self::COLUMN, "rgb"),
            false => Column::of(Self::COLUMN, Kind::Bytes),
        };
        let mut schema = vec![content, Column::of("path", Kind::Text)];
        if files.iter().any(|file| class_of(&file.name[start..]).is_some()) {
            // As in torchvision, what lies beside the classes is not data.
            let count = files.len();
            files.retain(|file| class_of(&file.name[start..]).is_some());
            if files.len() < count - files.len() {
                let problem = "most of its files are in no class's directory, and some are";
                return Err(refusal(opening.source.root(), problem).advising("Choose with a glob"));
            }
            files.sort_by(|a, b| order_of(&a.name[start..]).cmp(&order_of(&b.name[start..])));
            let mut classes: Vec<_> =
                files.iter().filter_map(|file| class_of(&file.name[start..])).collect();
            classes.dedup();
            listing.classes = classes.into_iter().map(String::from).collect();
            check_none_empty(opening, &files[0].name[..start], &listing.classes)?;
            schema.insert(1, Column::of("label", Kind::Int));
        }
        let number = listing.schema_number(&schema, Layout::Records);
        let mut rest = &files[..];
        while !rest.is_empty() {
            let (mut count, mut bytes) = (0, 0);
            while count < rest.len().min(SHARD_FILES) && bytes < SHARD_BYTES {
                (count, bytes) = (count + 1, bytes + rest[count].version.bytes);
            }
            let shard = rest.split_off(..count).expect("they were counted");
            let mut part =
                listing.note(shard.iter().map(|f| (&*f.name, &f.version)), opening.nonce);
            // A shard's labels change when a class is added before it.
            (part.first, part.stored_bytes) = (label_of(&listing, &shard[0].name), bytes);
            let bytes = bytes + overhead(count as u64, schema.len());
            listing.push_part(&shard[0].name, number, count as u32, bytes, part);
        }
        Ok(listing)
    }
}

/// An empty class would change the labels of those after it. Only a disk can have one.
fn check_none_empty(opening: &Opening, prefix: &str, classes: &[String]) -> Result<()> {
    let is_whole = opening.source.is_mounted() && opening.options.patterns.is_empty();
    let entries = is_whole.then(|| std::fs::read_dir(opening.source.root().join(prefix)).ok());
    for path in entries.flatten().into_iter().flatten().flatten().map(|entry| entry.path()) {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if path.is_dir() && !is_litter(&name) && classes.binary_search(&name).is_err() {
            let remedy = "Remove it, or add /** to the source to number the others without it";
            return Err(refusal(&path, "this class has no files of the format").advising(remedy));
        }
    }
    Ok(())
}

fn label_of(listing: &Listing, name: &str) -> u64 {
    let class = class_of(&name[listing.class_start..]);
    listing.classes.partition_point(|other| Some(&**other) < class) as u64
}

fn class_of(name: &str) -> Option<&str> {
    name.split_once('/').map(|(class, _)| class)
}

/// By class, then by directory, then by name.
fn order_of(name: &str) -> (Option<&str>, Option<(&str, &str)>) {
    (class_of(name), name.rsplit_once('/'))
}
