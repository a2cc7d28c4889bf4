use std::fs::{self, File, FileTimes};
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cleaner::{Trim, scan_caches};
use super::*;
use crate::sys::tests::{Child, die, may_fork, no_forks};

const SOURCE: u64 = 7;
const SHARD_BYTES: usize = 1 << 14;
const FILE_BYTES: u64 = SHARD_BYTES as u64 + CHECKSUM_BYTES;

/// As one process sees it, with a limit of so many files.
fn cache(local: &TempDir, files: u64) -> Cache {
    Cache::new(vec![(SOURCE, Root::new(Some(local.path())).unwrap())], Some(files * FILE_BYTES))
}

fn name(shard: u8) -> Name {
    Name { source: SOURCE, key: u128::from(shard) << 8 }
}

fn path(cache: &Cache, shard: u8) -> PathBuf {
    cache.root_of(name(shard)).open().unwrap().path.join(name(shard).finished())
}

fn entries(cache: &Cache) -> Vec<Entry> {
    Entry::list(&cache.root_of(name(0)).open().unwrap()).unwrap()
}

/// `halfway` runs when half of the shard has been written.
fn ask(cache: &Cache, shard: u8, halfway: impl FnOnce(Interrupt)) -> Outcome<Bytes> {
    let fill = |interrupt: Interrupt, sink: Sink| {
        sink(&[shard; SHARD_BYTES / 2])?;
        halfway(interrupt);
        sink(&[shard; SHARD_BYTES / 2])
    };
    let outcome = cache.open_or_fill(name(shard), SHARD_BYTES as u64, None, &|| false, fill);
    if let Ok(Outcome::Got(bytes)) = &outcome {
        assert_eq!((bytes.size(), bytes.array(0)), (SHARD_BYTES, Some([shard; SHARD_BYTES])));
    }
    outcome.unwrap()
}

/// The shard, and whether this call has filled it.
fn pin(cache: &Cache, shard: u8) -> (Bytes, bool) {
    let mut has_filled = false;
    let outcome = ask(cache, shard, |_| has_filled = true);
    let Outcome::Got(bytes) = outcome else { panic!("shard {shard} was not placed") };
    (bytes, has_filled)
}

fn cached(cache: &Cache) -> Vec<u8> {
    (0..16).filter(|&shard| cache.contains(name(shard))).collect()
}

fn set_last_use(cache: &Cache, shard: u8, hours_ago: u64) {
    let moment = SystemTime::now() - Duration::from_secs(3600 * hours_ago);
    File::open(path(cache, shard))
        .unwrap()
        .set_times(FileTimes::new().set_accessed(moment))
        .unwrap();
}

#[test]
fn a_file_is_filled_once_for_all_jobs_and_again_if_it_is_damaged() {
    let (_no_forks, local) = (no_forks(), TempDir::new().unwrap());
    assert!(pin(&cache(&local, 2), 1).1);
    let later = cache(&local, 2);
    assert!(!pin(&later, 1).1);
    File::options().write(true).open(path(&later, 1)).unwrap().write_all_at(&[9], 100).unwrap();
    assert!(pin(&later, 1).1);
}

#[test]
fn the_file_that_has_been_unused_for_longest_is_evicted() {
    let (_no_forks, local) = (no_forks(), TempDir::new().unwrap());
    let cache = cache(&local, 3);
    for (shard, hours_ago) in [(1, 3), (2, 1), (3, 2)] {
        pin(&cache, shard);
        set_last_use(&cache, shard, hours_ago);
    }
    pin(&cache, 1);
    pin(&cache, 4);
    assert_eq!(cached(&cache), [1, 2, 4]);
}

#[test]
fn eviction_never_takes_a_pinned_file() {
    let (_no_forks, local) = (no_forks(), TempDir::new().unwrap());
    let (ours, theirs) = (cache(&local, 2), cache(&local, 2));
    let oldest = pin(&theirs, 1);
    set_last_use(&ours, 1, 1);
    pin(&ours, 2);
    let _newest = pin(&ours, 3);
    assert_eq!(cached(&ours), [1, 3]);
    assert!(matches!(ask(&ours, 4, |_| panic!("it has no room")), Outcome::NoRoom));
    assert_eq!(entries(&ours).len(), 2);
    drop(oldest);
    pin(&ours, 4);
    assert_eq!(cached(&ours), [3, 4]);
}

#[test]
fn trimming_spares_pinned_and_foreign_files() {
    let (_no_forks, local) = (no_forks(), TempDir::new().unwrap());
    let cache = cache(&local, 2);
    let (_pinned, foreign) = (pin(&cache, 1), path(&cache, 1).with_file_name("notes.txt"));
    pin(&cache, 2);
    fs::write(&foreign, "the user's").unwrap();
    let trim = Trim { max_bytes: Some(0), ..Trim::default() };
    let report = scan_caches(Some(local.path()), Some(trim)).remove(0).1.unwrap();
    assert_eq!((report.files, report.removed_bytes), (1, FILE_BYTES));
    assert!(cached(&cache) == [1] && foreign.exists());
}

#[test]
fn a_fill_that_fails_or_outgrows_the_limit_leaves_nothing() {
    let (_no_forks, local) = (no_forks(), TempDir::new().unwrap());
    let cache = cache(&local, 2);
    let broken = |_: Interrupt, sink: Sink| sink(b"half").and(Err(Error::config("broken")));
    let failed = cache.open_or_fill(name(1), 100, None, &|| false, broken);
    assert!(failed.is_err_and(|error| error.kind == Kind::Config));
    let large = |_: Interrupt, sink: Sink| (0..3).try_for_each(|_| sink(&[1; SHARD_BYTES]));
    let outgrown = cache.open_or_fill(name(1), 100, None, &|| false, large);
    assert!(matches!(outgrown, Ok(Outcome::NoRoom)));
    assert!(entries(&cache).is_empty());
}

#[test]
fn readers_that_compete_for_a_small_budget_get_their_shards_and_keep_to_it() {
    let (_no_forks, local) = (no_forks(), TempDir::new().unwrap());
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let cache = cache(&local, 5);
            scope.spawn(move || {
                for step in 0..60 {
                    let shard = (xxh3_64_with_seed(&[step], seed) % 12) as u8;
                    while !matches!(ask(&cache, shard, |_| ()), Outcome::Got(_)) {
                        std::thread::sleep(POLL);
                    }
                }
            });
        }
    });
    let left = entries(&cache(&local, 5));
    assert!((1..=5).contains(&left.len()) && left.iter().all(|entry| !entry.is_partial));
}

#[test]
fn the_partial_file_of_a_dead_process_is_taken_over_at_once() {
    let (_may_fork, local) = (may_fork(), TempDir::new().unwrap());
    let cache = cache(&local, 1);
    assert!(Child::start(|| drop(ask(&cache, 1, |_| die()))).was_killed());
    assert!(entries(&cache)[0].is_partial);
    // The first attempt finds the file, and removes it.
    assert!(matches!(ask(&cache, 1, |_| ()), Outcome::Later));
    std::thread::sleep(POLL);
    assert!(pin(&cache, 1).1);
    assert_eq!(entries(&cache).len(), 1);
}

#[test]
fn a_partial_file_is_respected_until_it_stalls() {
    let (_no_forks, local) = (no_forks(), TempDir::new().unwrap());
    let (stalled, waiter) = (cache(&local, 2), cache(&local, 2));
    let late = ask(&stalled, 1, |_| {
        let started = Instant::now();
        while matches!(ask(&waiter, 1, |_| ()), Outcome::Later) {
            std::thread::sleep(STALL_TIMEOUT / 10);
        }
        assert!(started.elapsed() > STALL_TIMEOUT && waiter.contains(name(1)));
    });
    assert!(matches!(late, Outcome::Got(_)));
    assert_eq!(entries(&waiter).len(), 1);
    assert!(!pin(&stalled, 1).1);
}

#[test]
fn a_slow_fill_that_polls_its_interrupt_is_not_taken_over() {
    let (_no_forks, local) = (no_forks(), TempDir::new().unwrap());
    let (slow, waiter) = (cache(&local, 2), cache(&local, 2));
    ask(&slow, 1, |interrupt| {
        for _ in 0..12 {
            std::thread::sleep(STALL_TIMEOUT / 10);
            interrupt();
            assert!(matches!(ask(&waiter, 1, |_| ()), Outcome::Later));
        }
    });
    std::thread::sleep(POLL);
    assert!(!pin(&waiter, 1).1);
}
