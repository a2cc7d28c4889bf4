//! Finds the files that a directory, a name or a glob stands for.

use std::collections::BTreeSet;
use std::sync::Arc;

use globset::{GlobBuilder, GlobMatcher};

use super::Options;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::source::{Found, Source};

/// What other programs leave beside data, apart from hidden files.
const LITTER: [&str; 8] = [
    "_SUCCESS",
    "_temporary",
    "_metadata",
    "_common_metadata",
    "__MACOSX",
    "lost+found",
    "Thumbs.db",
    "desktop.ini",
];

pub(super) fn is_litter(name: &str) -> bool {
    let is_hidden = |part: &str| part.starts_with('.') && !matches!(part, "." | "..");
    name.split('/').any(|part| is_hidden(part) || LITTER.contains(&part))
}

/// In the order of the patterns, and then of their names. A file comes once.
pub(super) fn find(
    source: &Arc<dyn Source>,
    options: &Options,
    interrupt: Interrupt,
) -> Result<Vec<Found>> {
    let patterns = &options.patterns;
    let look_up = |names: Vec<String>| {
        let versions = source.find(&Vec::from_iter(names.iter().map(String::as_str)), interrupt);
        let found = names.into_iter().zip(versions);
        found.map(|(name, version)| Ok(Found { name, version: version? })).collect()
    };
    let mut seen = BTreeSet::new();
    if !patterns.is_empty() && !options.are_globs {
        return look_up(patterns.iter().filter(|name| seen.insert(*name)).cloned().collect());
    }
    let globs = patterns.iter().map(|text| Glob::new(text)).collect::<Result<Vec<_>>>()?;
    let is_wanted = |name: &str| {
        !is_litter(name) && (globs.is_empty() || globs.iter().any(|glob| glob.may_lead_on(name)))
    };
    let mut found: Vec<Found> = match &options.names {
        Some(names) => look_up(names.iter().filter(|name| is_wanted(name)).cloned().collect())?,
        None => source.list(&is_wanted, interrupt)?,
    };
    found.sort_by(|a, b| a.name.cmp(&b.name));
    if let Some(at) = globs.iter().position(|glob| !found.iter().any(|f| glob.takes(&f.name))) {
        let path = source.root().join(&patterns[at]);
        return Err(Error::new(Kind::NotFound, format_args!("nothing matches {}", path.display())));
    } else if !globs.is_empty() {
        let place = |file: &Found| globs.iter().position(|glob| glob.takes(&file.name));
        found.retain(|file| place(file).is_some());
        found.sort_by_cached_key(place);
    }
    Ok(found)
}

struct Glob {
    whole: GlobMatcher,
    /// For each directory level, up to a `**`.
    levels: Vec<GlobMatcher>,
}

impl Glob {
    fn new(pattern: &str) -> Result<Self> {
        let compile = |text: &str| {
            let glob = GlobBuilder::new(text).literal_separator(true).build();
            glob.map(|glob| glob.compile_matcher()).map_err(Error::config)
        };
        let levels = pattern.split('/').take_while(|&level| level != "**").map(compile);
        Ok(Self { whole: compile(pattern)?, levels: levels.collect::<Result<_>>()? })
    }

    /// A directory that matches stands for all that is in it.
    fn takes(&self, name: &str) -> bool {
        let directories = name.match_indices('/').map(|(at, _)| &name[..at]);
        [name].into_iter().chain(directories).any(|path| self.whole.is_match(path))
    }

    fn may_lead_on(&self, name: &str) -> bool {
        name.split('/').zip(&self.levels).all(|(part, level)| level.is_match(part))
    }
}
