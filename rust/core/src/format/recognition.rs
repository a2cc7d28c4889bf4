//! Tells the format of files that have no index, and lists them.

use std::collections::BTreeSet;

use super::json_lines::JsonLines;
use super::registry::{self, RECOGNISED};
use super::{Listing, Opening, Unindexed, files, refusal, splits};
use crate::error::{Interrupt, Kind, Result};
use crate::source::Found;

/// They describe a dataset, and hold none of it.
const DESCRIPTIONS: [&str; 5] = [
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "state.json",
    "generator.json",
];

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
    let mut directories = BTreeSet::new();
    if let Some((split, parent)) = options.split.as_ref().filter(|_| found.is_empty()) {
        opening.source = parent.clone();
        found = find(opening)?;
        found.retain(|file| options.format.is_some() || is_data(file));
        directories = splits::keep(&mut found, split);
    }
    let Some((format, found)) = choose(found, opening)? else { return Ok(None) };
    directories.retain(|directory| found.iter().any(|file| file.name.starts_with(directory)));
    opening.prefix_len = directories.first().map_or(0, String::len);
    let root = opening.source.root();
    if directories.len() > 1 && (options.patterns.is_empty() || format.has_file_per_sample()) {
        let some = Vec::from_iter(directories.iter().take(5));
        let problem = format_args!("the split is in several directories, such as {some:?}");
        return Err(refusal(root, problem).advising("Name one, or choose files with a glob"));
    }
    if options.patterns.is_empty() && options.split.is_none() {
        // The names of a class's files say nothing.
        let names = found.iter().filter_map(|file| match format.has_file_per_sample() {
            true => file.name.split_once('/').map(|(class, _)| class),
            false => Some(&*file.name),
        });
        if let Some(splits) = splits::rivals(names) {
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

/// Without its directory, in lower case.
fn base_name(file: &Found) -> String {
    file.name.rsplit('/').next().unwrap_or_default().to_lowercase()
}

fn is_plain_json(file: &Found) -> bool {
    base_name(file).ends_with(".json") && !DESCRIPTIONS.contains(&&*base_name(file))
}

fn is_data(file: &Found) -> bool {
    is_plain_json(file) || RECOGNISED.iter().any(|format| format.claims(&base_name(file)))
}

type Filter<'a> = &'a dyn Fn(&Found) -> bool;
type Choice = (&'static dyn Unindexed, Vec<Found>);

fn choose(mut found: Vec<Found>, opening: &Opening) -> Result<Option<Choice>> {
    let (options, root) = (opening.options, opening.source.root());
    let is_claimed = |format: &dyn Unindexed, file: &Found| format.claims(&base_name(file));
    if found.iter().any(|file| file.name.starts_with("_delta_log/")) {
        return Err(refusal(root, "it is a Delta table, whose files also hold deleted rows"));
    }
    if let Some(name) = &options.format {
        let Some(format) = registry::unindexed().find(|format| format.name() == name) else {
            return Ok(None);
        };
        // Files that a pattern names are all taken, and so are files of which none has a usual name.
        let is_named = !options.patterns.is_empty() && !format.has_file_per_sample();
        if !is_named && found.iter().any(|file| is_claimed(format, file)) {
            found.retain(|file| is_claimed(format, file));
        }
        return Ok(Some((format, found)).filter(|(_, found)| !found.is_empty()));
    }
    // Parts of an indexed dataset that has not been finished or merged.
    let is_shard = |name: String| {
        name == "index.json" || name.starts_with("index.json.") || name.contains(".mds")
    };
    if found.iter().map(base_name).any(is_shard) {
        return Ok(None);
    }
    let count = |format| found.iter().filter(|file| is_claimed(format, file)).count();
    let mut counts: Vec<_> = RECOGNISED.iter().map(|&format| (format, count(format))).collect();
    // A few pictures beside other data belong to its documentation.
    let most = counts.iter().filter(|(f, _)| !f.has_file_per_sample()).map(|(_, n)| *n).max();
    counts.retain(|&(format, n)| n > 0 && (!format.has_file_per_sample() || Some(n) > most));
    let bytes =
        |files: &mut dyn Iterator<Item = &Found>| files.map(|f| f.version.bytes).sum::<u64>();
    let (format, is_kept): (&dyn Unindexed, Filter) = match counts[..] {
        [(format, _)] => (format, &move |file| is_claimed(format, file)),
        // JSON files that are the smaller part of a directory only describe the rest.
        [] if 2 * bytes(&mut found.iter().filter(|f| is_plain_json(f)))
            <= bytes(&mut found.iter()) =>
        {
            return Ok(None);
        }
        [] => (&JsonLines, &is_plain_json),
        _ => {
            let names: Vec<_> = counts.iter().map(|(format, _)| format.name()).collect();
            let problem = format!("it holds several formats, {names:?}");
            return Err(refusal(root, problem).advising("Choose one with format= or a glob"));
        }
    };
    let are_named = !options.patterns.is_empty() && !options.are_globs;
    if let Some(other) = found.iter().find(|file| are_named && !is_kept(file)) {
        let problem = format_args!("its name is not that of a {} file", format.name());
        return Err(refusal(&root.join(&other.name), problem).advising("Pass format="));
    }
    found.retain(is_kept);
    Ok(Some((format, found)).filter(|(_, found)| !found.is_empty()))
}
