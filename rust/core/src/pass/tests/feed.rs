//! The feed on one thread, so that each step can be looked at.

use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::error::{Kind, Result};
use crate::order::Pick;
use crate::sys::tests::no_forks;

fn gather(feed: &Feed, chunk: u64) -> Result<Vec<u64>> {
    feed.advance_to(chunk);
    Ok(ids_in(&feed.gather(chunk, Some(&|| false))?.expect("it may wait for its shards")))
}

/// Like a ring whose threads never have time for a check until a chunk waits for one.
fn take(feed: &Feed, chunk: u64) -> Result<Vec<u64>> {
    let ids = gather(feed, chunk)?;
    while !feed.may_hand_over(chunk)? {
        assert!(feed.work_on_check(&|| false), "chunk {chunk} waits for nothing");
    }
    Ok(ids)
}

fn take_all(feed: &Feed) -> Result<Vec<u64>> {
    let chunks = (0..feed.chunks()).map(|chunk| take(feed, chunk));
    Ok(chunks.collect::<Result<Vec<_>>>()?.concat())
}

fn is_open(dataset: &Dataset, shard: u64) -> bool {
    dataset.peek(Pick { shard: shard as u32, index: 0 }).unwrap().is_some()
}

#[test]
fn a_caller_that_may_not_wait_gets_only_chunks_whose_shards_are_open() {
    let files = Files::new(Stored::Compressed);
    let dataset = files.open(4);
    let feed = feed_of(&dataset, epoch(&dataset, Shuffle::Off), false);
    let at_once = |chunk| feed.gather(chunk, None).unwrap().as_ref().map(ids_in);
    assert_eq!(at_once(0), None);
    gather(&feed, 0).unwrap();
    assert_eq!(at_once(1), Some(Vec::from_iter(BATCH_LEN..2 * BATCH_LEN)));
    assert_eq!(at_once(BATCHES_PER_SHARD), None);
}

#[test]
fn spent_shards_are_released_so_that_a_small_budget_decodes_each_once() {
    let _no_forks = no_forks();
    for (shuffle, shards_in_memory) in [(Shuffle::Off, 3), (SHUFFLED, 6)] {
        let files = Files::new(Stored::Compressed);
        let dataset = files.open(shards_in_memory);
        let (region, budget) = (dataset.region().unwrap(), job(shards_in_memory).shm_limit_bytes);
        let (feed, mut ids) = (feed_of(&dataset, epoch(&dataset, shuffle), false), Vec::new());
        for chunk in 0..BATCHES {
            ids.extend(take(&feed, chunk).unwrap());
            assert!(Some(region.used_bytes().load(Relaxed)) <= budget);
        }
        assert!(ids == expected_ids(&dataset, shuffle));
        // It counts only those that found room in shared memory.
        assert_eq!(region.decodes().load(Relaxed), SHARDS);
        assert!(is_open(&dataset, ids[ids.len() - 1] / SHARD_LEN));
        drop(feed);
        assert!(!(0..SHARDS).any(|shard| is_open(&dataset, shard)));
    }
}

#[test]
fn a_budget_below_the_working_set_changes_no_sample() {
    let files = Files::new(Stored::Compressed);
    for shards_in_memory in [0, 1] {
        let dataset = files.open(shards_in_memory);
        let ids = take_all(&feed_of(&dataset, epoch(&dataset, SHUFFLED), false));
        assert!(ids.unwrap() == expected_ids(&dataset, SHUFFLED));
    }
}

#[test]
fn each_plain_shard_is_hashed_once_however_many_passes_read_it() {
    let _no_forks = no_forks();
    let files = Files::new(Stored::Plain);
    let dataset = files.open(0);
    for _ in 0..2 {
        take_all(&feed_of(&dataset, epoch(&dataset, SHUFFLED), false)).unwrap();
        assert_eq!(dataset.hashed_bytes(), SHARDS * SHARD_BYTES);
    }
}

#[test]
fn a_check_that_a_short_pass_leaves_undone_fails_the_next_pass() {
    let _no_forks = no_forks();
    let files = Files::new(Stored::Plain);
    files.damage(0);
    let dataset = files.open(0);
    take(&feed_of(&dataset, epoch(&dataset, Shuffle::Off), false), 0).unwrap();
    assert_eq!(dataset.hashed_bytes(), 0);
    let other_shards = Settings { positions: SHARD_LEN..SAMPLES, ..epoch(&dataset, Shuffle::Off) };
    let error = take_all(&feed_of(&dataset, other_shards, false)).unwrap_err();
    assert!(error.kind == Kind::Corrupt && error.to_string().contains("/0.mds"), "{error}");
}
