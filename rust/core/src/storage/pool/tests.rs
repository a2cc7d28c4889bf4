use std::cell::Cell;

use super::*;
use crate::sys::tests::{Child, die, may_fork, no_forks};

const SHARD_BYTES: u64 = 1 << 16;

fn pool(roots: &[(&Path, u64)]) -> Pool {
    let directory = |&(root, shards): &(&Path, u64)| {
        let region = Region::join(root, &job_name("test", b"")).unwrap();
        PoolDirectory::new(region, Budget::Bytes(shards * SHARD_BYTES))
    };
    Pool { directories: roots.iter().map(directory).collect(), ..Pool::default() }
}

fn key(shard: u8) -> Key {
    Key { hash: u128::from(shard) << 8, bytes: SHARD_BYTES, is_estimate: false }
}

fn fill(pool: &Pool, shard: u8) -> Outcome<Bytes> {
    pool.open_or_fill(key(shard), |sink| sink(&[shard; SHARD_BYTES as usize])).unwrap()
}

fn pin(pool: &Pool, shard: u8) -> Bytes {
    let Outcome::Got(bytes) = fill(pool, shard) else { panic!("shard {shard} was not placed") };
    assert_eq!(bytes.array(100), Some([shard]));
    bytes
}

fn decodes(pool: &Pool) -> Vec<u64> {
    pool.directories.iter().map(|directory| directory.region.decodes().load(Relaxed)).collect()
}

#[test]
fn pinned_shards_stay_and_unpinned_ones_make_room() {
    let _no_forks = no_forks();
    let root = tempfile::tempdir().unwrap();
    let pool = pool(&[(root.path(), 2)]);
    let _first = pin(&pool, 1);
    drop(pin(&pool, 2));
    let _third = pin(&pool, 3);
    assert!(pool.open(key(1)).is_some() && pool.open(key(2)).is_none());
    assert!(matches!(fill(&pool, 4), Outcome::NoRoom));
    assert_eq!(pool.directories[0].region.used_bytes().load(Relaxed), 2 * SHARD_BYTES);
}

#[test]
fn shards_go_to_disk_when_shared_memory_is_full() {
    let _no_forks = no_forks();
    let (memory, disk) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let pool = pool(&[(memory.path(), 1), (disk.path(), 8)]);
    let _pins = [1, 2, 3, 1, 2, 3].map(|shard| pin(&pool, shard));
    assert_eq!(decodes(&pool), [1, 2]);
}

#[test]
fn a_failed_decode_publishes_nothing_and_gives_its_room_back() {
    let _no_forks = no_forks();
    let root = tempfile::tempdir().unwrap();
    let pool = pool(&[(root.path(), 1)]);
    let failed = pool.open_or_fill(key(1), |sink| sink(b"half").and(Err(Error::config("broken"))));
    assert!(failed.is_err() && pool.open(key(1)).is_none());
    assert_eq!(pool.directories[0].region.used_bytes().load(Relaxed), 0);
}

#[test]
fn a_claim_is_respected_until_it_stalls() {
    let _no_forks = no_forks();
    let root = tempfile::tempdir().unwrap();
    let (stalled, waiter) = (pool(&[(root.path(), 4)]), pool(&[(root.path(), 4)]));
    let waits = Cell::new(0);
    let late = stalled.open_or_fill(key(1), |sink| {
        while matches!(fill(&waiter, 1), Outcome::Later) {
            waits.set(waits.get() + 1);
            std::thread::sleep(STALL_TIMEOUT / 10);
        }
        sink(&[1; SHARD_BYTES as usize])
    });
    assert!(waits.get() > 1 && matches!(late, Ok(Outcome::Got(_))));
    assert_eq!(decodes(&waiter), [2]);
}

#[test]
fn the_last_member_leaves_nothing() {
    let _no_forks = no_forks();
    let root = tempfile::tempdir().unwrap();
    let pool = pool(&[(root.path(), 1)]);
    let bytes = pin(&pool, 1);
    cleaner::remove_dead_jobs(root.path());
    assert!(pool.open(key(1)).is_some());
    drop(pool);
    assert_eq!(root.path().read_dir().unwrap().count(), 0);
    assert!(bytes.array(0) == Some([1]) && bytes.is_intact());
}

#[test]
fn the_claim_and_the_partial_file_of_a_dead_process_are_taken_over() {
    let _may_fork = may_fork();
    let root = tempfile::tempdir().unwrap();
    let survivor = pool(&[(root.path(), 1)]);
    let child = Child::start(|| {
        let _ =
            pool(&[(root.path(), 1)]).open_or_fill(key(1), |sink| sink(b"half").map(|()| die()));
    });
    assert!(child.was_killed());
    assert_eq!(survivor.directories[0].region.used_bytes().load(Relaxed), SHARD_BYTES);
    pin(&survivor, 1);
    assert_eq!(survivor.directories[0].region.used_bytes().load(Relaxed), SHARD_BYTES);
}

#[test]
fn a_child_that_drops_its_parents_shard_leaves_it_pinned() {
    let _may_fork = may_fork();
    let root = tempfile::tempdir().unwrap();
    let pool = pool(&[(root.path(), 1)]);
    let mut bytes = Some(pin(&pool, 1));
    assert!(Child::start(|| drop(bytes.take())).has_passed());
    assert!(matches!(fill(&pool, 2), Outcome::NoRoom));
}
