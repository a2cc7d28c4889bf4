//! Tells the files of one split from the others by their names.

use std::collections::BTreeSet;

use crate::source::Found;

/// Each spelling, and the split that it means.
const SPLITS: [(&str, &str); 9] = [
    ("train", "train"),
    ("training", "train"),
    ("test", "test"),
    ("testing", "test"),
    ("val", "validation"),
    ("valid", "validation"),
    ("validation", "validation"),
    ("dev", "validation"),
    ("eval", "validation"),
];

/// Keeps the split's files, and returns the directories in which it was found, each with its slash.
///
/// It is a directory of that name, or else a word in files' names, or else one in a directory's.
pub fn keep(files: &mut Vec<Found>, split: &str) -> BTreeSet<String> {
    // How well a file matches, the lower the better, and where its directory's name ends.
    let rank = |name: &str| {
        let ends = name.match_indices('/').map(|(at, _)| at + 1);
        let directories = name.split('/').zip(ends).enumerate();
        let ranked = directories.filter(|(_, (part, _))| has_word(part, split));
        let best = ranked.map(|(depth, (part, end))| ((2 * u8::from(part != split), depth), end));
        let start = name.rfind('/').map_or(0, |at| at + 1);
        best.chain(has_word(&name[start..], split).then_some(((1, 0), start))).min()
    };
    let best = files.iter().filter_map(|file| rank(&file.name)).min().map(|(rank, _)| rank);
    let mut directories = BTreeSet::new();
    files.retain(|file| {
        let found = rank(&file.name).filter(|(rank, _)| Some(*rank) == best);
        found.map(|(_, end)| directories.insert(file.name[..end].to_owned())).is_some()
    });
    directories
}

fn has_word(text: &str, word: &str) -> bool {
    // `train1` is of `train`, but `fold10` is not of `fold1`.
    let is_border = |outer: Option<char>, inner: Option<char>| {
        let is_number = inner.is_some_and(char::is_numeric);
        outer.is_none_or(|c| !(c.is_alphabetic() || is_number && c.is_numeric()))
    };
    text.match_indices(word).any(|(at, _)| {
        is_border(text[..at].chars().next_back(), word.chars().next())
            && is_border(text[at + word.len()..].chars().next(), word.chars().next_back())
    })
}

/// The splits that the names hold, as they spell them, if there is more than one.
pub fn rivals<'a>(names: impl Iterator<Item = &'a str>) -> Option<BTreeSet<&'a str>> {
    let meaning = |word: &str| SPLITS.iter().find(|(known, _)| known.eq_ignore_ascii_case(word));
    let last =
        |name: &'a str| name.rsplit(|c: char| !c.is_alphabetic()).find(|w| meaning(w).is_some());
    let found: BTreeSet<_> = names.filter_map(last).collect();
    let meanings: BTreeSet<_> = found.iter().filter_map(|word| Some(meaning(word)?.1)).collect();
    (meanings.len() > 1).then_some(found)
}
