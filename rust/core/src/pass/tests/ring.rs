//! The ring with its real threads.

use super::*;
use crate::error::{Error, Kind};
use crate::pass::ring::{Poll, Ring};
use crate::sys::tests::{Child, may_fork, no_forks};

fn start(dataset: &Dataset, shuffle: Shuffle, cpus: usize, depth: Option<u64>) -> Ring<Ids> {
    Ring::start(feed_of(dataset, epoch(dataset, shuffle), false), cpus, depth).unwrap()
}

fn new_target() -> Result<Ids, Error> {
    Ok(Ids(vec![0; BATCH_LEN as usize]))
}

/// The next batch, or `None` at the end.
fn next_with(
    ring: &mut Ring<Ids>,
    mut allocate: impl FnMut() -> Result<Ids, Error>,
) -> Result<Option<Vec<u64>>, Error> {
    loop {
        match ring.poll(&mut |_| allocate())? {
            Poll::Ready(batch) => return Ok(Some(ids_in(&batch))),
            Poll::Failed(error) => return Err(error),
            Poll::Finished => return Ok(None),
            Poll::Pending => ring.wait(),
        }
    }
}

fn next(ring: &mut Ring<Ids>) -> Result<Option<Vec<u64>>, Error> {
    next_with(ring, new_target)
}

/// The ids up to the end, or up to an error.
fn rest(ring: &mut Ring<Ids>) -> (Vec<u64>, Option<Error>) {
    let mut ids = Vec::new();
    loop {
        match next(ring) {
            Ok(Some(batch)) => ids.extend(batch),
            end => return (ids, end.err()),
        }
    }
}

fn assert_gives(ring: &mut Ring<Ids>, expected: &[u64]) {
    let (ids, error) = rest(ring);
    assert!(error.is_none() && ids == expected && ring.is_finished(), "{error:?}");
}

#[test]
fn chunks_come_in_order_whatever_the_threads_and_the_depth() {
    for files in [Stored::Plain, Stored::Compressed].map(Files::new) {
        for (cpus, depth) in [(1, None), (2, Some(1)), (4, Some(3)), (8, None)] {
            for caller_allocates in [false, true] {
                let dataset = files.open(6);
                let feed = feed_of(&dataset, epoch(&dataset, SHUFFLED), caller_allocates);
                let mut ring = Ring::start(feed, cpus, depth).unwrap();
                assert_gives(&mut ring, &expected_ids(&dataset, SHUFFLED));
            }
        }
    }
}

#[test]
fn an_error_comes_after_all_earlier_chunks_and_stays() {
    for files in [Stored::Plain, Stored::Compressed].map(Files::new) {
        let dataset = files.open(6);
        fs::remove_file(files.path(5)).unwrap();
        let mut ring = start(&dataset, Shuffle::Off, 4, None);
        let (ids, error) = rest(&mut ring);
        assert!(ids.into_iter().eq(0..5 * SHARD_LEN));
        assert_eq!(error.unwrap().kind, Kind::NotFound);
        assert!(next(&mut ring).is_err() && !ring.is_finished());
    }
}

#[test]
fn a_wrong_hash_in_the_last_shard_is_raised_before_the_last_batch() {
    let files = Files::new(Stored::Plain);
    files.damage(SHARDS - 1);
    for cpus in [1, 4] {
        let (ids, error) = rest(&mut start(&files.open(0), Shuffle::Off, cpus, None));
        assert!((SAMPLES - SHARD_LEN..SAMPLES).contains(&(ids.len() as u64)));
        assert_eq!(error.unwrap().kind, Kind::Corrupt);
    }
}

#[test]
fn memory_is_asked_for_only_as_far_ahead_as_the_depth() {
    const DEPTH: u64 = 3;
    let files = Files::new(Stored::Plain);
    let dataset = files.open(0);
    let feed = feed_of(&dataset, epoch(&dataset, SHUFFLED), true);
    let (mut ring, mut targets) = (Ring::start(feed, 4, Some(DEPTH)).unwrap(), 0);
    for taken in 1..=BATCHES {
        next_with(&mut ring, || new_target().inspect(|_| targets += 1)).unwrap().unwrap();
        assert!((taken..=taken + DEPTH).contains(&targets));
    }
    assert_eq!(targets, BATCHES);
}

#[test]
fn a_failed_allocation_loses_no_chunk() {
    let files = Files::new(Stored::Plain);
    let dataset = files.open(0);
    let mut ring =
        Ring::start(feed_of(&dataset, epoch(&dataset, SHUFFLED), true), 4, None).unwrap();
    let failed = next_with(&mut ring, || Err(Error::out_of_memory(1, "a test")));
    assert_eq!(failed.unwrap_err().kind, Kind::OutOfMemory);
    assert_gives(&mut ring, &expected_ids(&dataset, SHUFFLED));
}

#[test]
fn dropping_it_in_mid_pass_ends_its_threads_and_leaves_the_next_pass_whole() {
    let _no_forks = no_forks();
    for files in [Stored::Plain, Stored::Compressed].map(Files::new) {
        let dataset = files.open(6);
        for taken in [0, 1, 40] {
            let mut ring = start(&dataset, SHUFFLED, 4, None);
            (0..taken).for_each(|_| assert!(next(&mut ring).unwrap().is_some()));
            let meter = ring.meter().clone();
            drop(ring);
            // Any thread that still ran would hold the feed, which holds the meter.
            assert_eq!(Arc::strong_count(&meter), 1);
        }
        assert_gives(&mut start(&dataset, SHUFFLED, 4, None), &expected_ids(&dataset, SHUFFLED));
        let region = dataset.region().unwrap().path().to_owned();
        drop(dataset);
        assert!(!region.exists());
    }
}

#[test]
fn a_forked_child_reads_by_itself_while_its_parents_pass_goes_on() {
    let _may_fork = may_fork();
    for files in [Stored::Plain, Stored::Compressed].map(Files::new) {
        let (dataset, job) = (files.open(0), job(8));
        dataset.join(job.clone());
        let expected = expected_ids(&dataset, SHUFFLED);
        let (mut ring, mut dataset) = (start(&dataset, SHUFFLED, 4, None), Some(dataset));
        next(&mut ring).unwrap();
        let child = Child::start(|| {
            let dataset = dataset.take().unwrap();
            assert!(!dataset.has_joined());
            dataset.join(job);
            assert_gives(&mut start(&dataset, SHUFFLED, 2, None), &expected);
        });
        let has_passed = child.has_passed();
        assert!(dataset.as_ref().and_then(Dataset::region).unwrap().path().exists());
        assert_gives(&mut ring, &expected[BATCH_LEN as usize..]);
        assert!(has_passed);
    }
}
