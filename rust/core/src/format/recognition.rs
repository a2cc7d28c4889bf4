//! Tells the format of files that have no index, and lists them.

use super::files::{self, is_of_split, rival_splits};
use super::folder::Folder;
use super::json_lines::JsonLines;
use super::parquet::Parquet;
use super::tokens::Tokens;
use super::webdataset::WebDataset;
use super::{Listing, Opening, Unindexed, refusal};
use crate::error::{Interrupt, Kind, Result};
use crate::source::Found;

const RECOGNISED: [&dyn Unindexed; 5] =
    [&Parquet, &WebDataset, &JsonLines, &Tokens, &Folder::<true>];
/// They describe a dataset, and hold none of it.
const DESCRIPTIONS: [&str; 4] =
    ["dataset_info.json", "dataset_infos.json", "state.json", "generator.json"];

/// `None` if there is nothing to read. The split may turn out to be in another source.
pub fn recognise(opening: &mut Opening, interrupt: Interrupt) -> Result<Option<Listing>> {
    let options = opening.options;
    let find = |opening: &Opening| match files::find(&opening.source, options, interrupt) {
        Err(error) if error.kind == Kind::NotFound && options.patterns.is_empty() => Ok(Vec::new()),
        found => found,
    };
    let has_directory = options.patterns.is_empty() && options.names.is_none();
    let mut found =
        if options.split.is_none() || has_directory { find(opening)? } else { Vec::new() };
    if let Some((split, parent)) = options.split.as_ref().filter(|_| found.is_empty()) {
        opening.source = parent.clone();
        found = find(opening)?;
        found.retain(|file| is_of_split(&file.name, split));
    }
    let Some((format, found)) = choose(found, opening)? else { return Ok(None) };
    let root = opening.source.root();
    if options.patterns.is_empty() && options.split.is_none() {
        // The names of a class's files say nothing.
        let names = found.iter().filter_map(|file| match format.has_file_per_sample() {
            true => file.name.split_once('/').map(|(class, _)| class),
            false => Some(&*file.name),
        });
        if let Some(splits) = rival_splits(names) {
            return Err(refusal(
                root,
                format_args!(
                    "it holds the splits {splits:?}: choose one with split=, or add /** to read them all"
                ),
            ));
        }
    }
    if options.hash.is_some() {
        return Err(refusal(root, "its files have no hashes: omit validate_hash"));
    }
    format.list(found, opening, interrupt).map(Some)
}

type Choice = (&'static dyn Unindexed, Vec<Found>);

fn choose(mut found: Vec<Found>, opening: &Opening) -> Result<Option<Choice>> {
    let (options, root) = (opening.options, opening.source.root());
    let base = |file: &Found| file.name.rsplit('/').next().unwrap_or_default().to_lowercase();
    let is_claimed = |format: &dyn Unindexed, file: &Found| format.claims(&base(file));
    if found.iter().any(|file| file.name.starts_with("_delta_log/")) {
        return Err(refusal(root, "it is a Delta table, whose files also hold deleted rows"));
    }
    if let Some(name) = &options.format {
        let mut formats = RECOGNISED.into_iter().chain([&Folder::<false> as _]);
        let Some(format) = formats.find(|format| format.name() == name) else { return Ok(None) };
        // The user vouches for files that a pattern names, and for those with unusual names.
        let is_named = !options.patterns.is_empty() && !format.has_file_per_sample();
        if !is_named && found.iter().any(|file| is_claimed(format, file)) {
            found.retain(|file| is_claimed(format, file));
        }
        return Ok(Some((format, found)).filter(|(_, found)| !found.is_empty()));
    }
    // Parts of an indexed dataset that has not been finished or merged.
    let is_shard = |name: String| name.starts_with("index.json") || name.contains(".mds");
    if found.iter().map(base).any(is_shard) {
        return Ok(None);
    }
    let count = |format| found.iter().filter(|file| is_claimed(format, file)).count();
    let mut counts: Vec<_> = RECOGNISED.into_iter().map(|format| (format, count(format))).collect();
    // A few pictures beside other data belong to its documentation.
    let most = counts.iter().filter(|(f, _)| !f.has_file_per_sample()).map(|(_, n)| *n).max();
    counts.retain(|&(format, n)| n > 0 && (!format.has_file_per_sample() || Some(n) > most));
    let format: &dyn Unindexed = match counts[..] {
        [(format, _)] => {
            found.retain(|file| is_claimed(format, file));
            format
        }
        [] => {
            found.retain(|f| base(f).ends_with(".json") && !DESCRIPTIONS.contains(&&*base(f)));
            &JsonLines
        }
        _ => {
            let names: Vec<_> = counts.iter().map(|(format, _)| format.name()).collect();
            let problem = format!("it holds several formats, {names:?}");
            return Err(refusal(root, problem).advising("Choose one with format= or a glob"));
        }
    };
    Ok(Some((format, found)).filter(|(_, found)| !found.is_empty()))
}
