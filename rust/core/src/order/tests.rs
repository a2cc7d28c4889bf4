use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const WINDOWS: Shuffle = Shuffle::Windows { block_len: None };

/// One epoch of whole streams.
#[derive(Clone, Copy, Debug)]
struct Epoch {
    shuffle: Shuffle,
    seed: u64,
    epoch: u64,
    lanes: u64,
    version: Version,
    sizes: Sizes,
    is_chained: bool,
}

/// Of samples that can be read singly.
const fn sizes(sample_bytes: u64) -> Sizes {
    Sizes { sample_bytes, grain_bytes: 1 }
}

fn settings(shuffle: Shuffle, lanes: u64) -> Epoch {
    Epoch {
        shuffle,
        seed: 9176,
        epoch: 0,
        lanes,
        version: Version::Second,
        sizes: sizes(8),
        is_chained: false,
    }
}

fn whole(streams: &[Vec<u32>], settings: Epoch) -> Settings {
    let Epoch { shuffle, seed, epoch, lanes, version, sizes, is_chained } = settings;
    let total = streams.iter().flatten().map(|&size| u64::from(size)).sum();
    let mut shards = 0;
    let streams = streams.iter().zip(0..).map(|(lens, number)| {
        let selection = Arc::new(Selection::whole(shards, lens.iter().copied(), sizes));
        shards += lens.len() as u32;
        let weight = selection.samples();
        let shape = Shape::new(version, &selection, shuffle, lanes, Weight { own: weight, total });
        Stream {
            salt: 0,
            number,
            selection,
            weight,
            round_len: weight,
            round: epoch,
            offset: 0,
            shape,
            later_shape: shape,
        }
    });
    let (streams, is_shuffled) = (streams.collect(), shuffle != Shuffle::Off);
    Settings {
        version,
        streams,
        is_shuffled,
        seed,
        lanes,
        turn_len: 1,
        is_chained,
        positions: 0..total,
    }
}

fn order(streams: &[Vec<u32>], epoch: Epoch) -> Order {
    Order::new(whole(streams, epoch))
}

fn share(rank: u64, world_size: u64, batch_size: u64, tail: Tail) -> Share {
    Share {
        rank,
        world_size,
        batch_size,
        tail,
        worker: 0,
        workers: 1,
        turn_len: batch_size,
        skipped: 0,
    }
}

fn read(streams: &[Vec<u32>], settings: Epoch, share: Share) -> Vec<Pick> {
    Plan::new(order(streams, settings), share).picks(0..u64::MAX)
}

fn every_pick(streams: &[Vec<u32>]) -> Vec<Pick> {
    let shards = streams.iter().flatten().zip(0..);
    shards.flat_map(|(&size, shard)| (0..size).map(move |index| Pick { shard, index })).collect()
}

fn sorted(mut picks: Vec<Pick>) -> Vec<Pick> {
    picks.sort_unstable();
    picks
}

fn any_streams() -> impl Strategy<Value = Vec<Vec<u32>>> {
    let shard = prop_oneof![4 => 1..12u32, 1 => 1..150u32];
    prop::collection::vec(prop::collection::vec(shard, 1..40), 1..4)
}

fn any_settings() -> impl Strategy<Value = Epoch> {
    let windows = prop::option::of(1..60u64).prop_map(|block_len| Shuffle::Windows { block_len });
    let shuffle = prop_oneof![1 => Just(Shuffle::Off), 1 => Just(Shuffle::Global), 4 => windows];
    let version = prop_oneof![1 => Just(Version::First), 3 => Just(Version::Second)];
    // Large samples make even these few be read in strands, and shared among lanes.
    let sizes = prop_oneof![Just(8), Just(16 << 10), Just(16 << 20)].prop_map(sizes);
    let rest = (version, sizes, prop::bool::weighted(0.2));
    (shuffle, any::<u64>(), 0..5u64, 1..20u64, rest).prop_map(
        |(shuffle, seed, epoch, lanes, rest)| {
            let (version, sizes, is_chained) = rest;
            Epoch { shuffle, seed, epoch, lanes, version, sizes, is_chained }
        },
    )
}

fn whole_shard(shard: u32) -> ShardKey {
    ShardKey { shard, phase: None }
}

fn stream_of(streams: &[Vec<u32>], pick: Pick) -> usize {
    let mut shards = streams.iter().enumerate().flat_map(|(n, sizes)| sizes.iter().map(move |_| n));
    shards.nth(pick.shard as usize).unwrap()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_tail_rules_hold(
        streams in any_streams(), settings in any_settings(), world in 1..40u64, batch in 1..9u64,
    ) {
        let all = every_pick(&streams);
        let ranks = |tail| -> Vec<_> {
            (0..world).map(|rank| read(&streams, settings, share(rank, world, batch, tail))).collect()
        };
        prop_assert_eq!(&sorted(ranks(Tail::Exact).concat()), &all);

        let padded = ranks(Tail::Pad);
        prop_assert!(padded.iter().all(|rank| rank.len() == all.len().div_ceil(world as usize)));
        prop_assert!(padded.concat().into_iter().collect::<BTreeSet<_>>().iter().eq(&all));

        let dropped = ranks(Tail::Drop);
        let steps = all.len() / (world * batch) as usize;
        prop_assert!(dropped.iter().all(|rank| rank.len() == steps * batch as usize));
        let distinct = dropped.concat().into_iter().collect::<BTreeSet<_>>().len();
        prop_assert_eq!(distinct, steps * (world * batch) as usize);
    }

    #[test]
    fn global_batches_do_not_depend_on_the_ranks(
        streams in any_streams(), settings in any_settings(), world in 2..9u64, batch in 1..9u64,
    ) {
        let alone = read(&streams, settings, share(0, 1, 1, Tail::Exact));
        let ranks: Vec<_> = (0..world)
            .map(|rank| read(&streams, settings, share(rank, world, batch, Tail::Exact)))
            .collect();
        for (step, expected) in alone.chunks((world * batch) as usize).enumerate() {
            let pieces = ranks.iter().filter_map(|rank| rank.chunks(batch as usize).nth(step));
            prop_assert_eq!(sorted(pieces.flatten().copied().collect()), sorted(expected.to_vec()));
        }
    }

    #[test]
    fn workers_take_turns_at_the_same_sequence(
        streams in any_streams(), settings in any_settings(), world in 1..5u64, batch in 1..9u64,
        workers in 1..6u64, by_sample: bool, cut in 0..50u64,
    ) {
        let turn_len = if by_sample { 1 } else { batch };
        let whole = share(world - 1, world, batch, Tail::Pad);
        let expected = read(&streams, settings, whole);
        for worker in 0..workers {
            let share = Share { worker, workers, turn_len, ..whole };
            let plan = Plan::new(order(&streams, settings), share);
            let turns = expected.chunks(turn_len as usize).skip(worker as usize);
            let turns: Vec<_> = turns.step_by(workers as usize).flatten().copied().collect();
            prop_assert_eq!([plan.picks(0..cut), plan.picks(cut..u64::MAX)].concat(), turns);
        }
    }

    #[test]
    fn a_shard_that_is_read_is_never_said_to_be_spent(
        streams in any_streams(), settings in any_settings(), at in 0..3000u64, len in 1..200u64,
    ) {
        let several_cycles = Settings { positions: 0..4000, ..whole(&streams, settings) };
        let plan = Plan::new(Order::new(several_cycles), share(1, 2, 3, Tail::Exact));
        let cursors = plan.cursors(at..at + len);
        for pick in plan.picks(at..at + len) {
            prop_assert!(plan.order().may_read(stream_of(&streams, pick), whole_shard(pick.shard), &cursors));
        }
    }

    #[test]
    fn a_sample_is_in_its_phase_and_the_phase_is_not_spent(
        streams in any_streams(), settings in any_settings(), at in 0..3000u64, bytes in 1..300u64,
    ) {
        let mut order = Order::new(Settings { positions: 0..4000, ..whole(&streams, settings) });
        let space = Space { bytes: bytes * settings.sizes.sample_bytes, grain_bytes: vec![Some(1); streams.len()] };
        order.fit(&space, Node { ranks: 1, distinct_ranks: 1, world_size: 2 });
        let plan = Plan::new(order, share(1, 2, 3, Tail::Exact));
        let cursors = plan.cursors(at..at + 20);
        for (pick, phase) in plan.picks(at..at + 20).into_iter().zip(plan.phases(at..at + 20)) {
            let stream = stream_of(&streams, pick);
            let unit = ShardKey { shard: pick.shard, phase };
            prop_assert!(plan.order().may_read(stream, unit, &cursors));
            prop_assert!(phase.is_none_or(|end| plan.order().phase_picks(stream, end).any(|p| p == pick)));
        }
    }

    #[test]
    fn cursors_follow_the_weights(
        weights in prop::collection::vec(1..1000u64, 1..12), position in 0..1u64 << 40, turn_len in 1..4u64,
    ) {
        let schedule = Schedule::new(&weights, turn_len, false);
        let mut cursors = schedule.cursors(position);
        let total: u64 = weights.iter().sum();
        for (&weight, &cursor) in weights.iter().zip(&cursors) {
            let fair = position as f64 * weight as f64 / total as f64;
            prop_assert!((cursor as f64 - fair).abs() <= 1.5 * turn_len as f64);
        }
        let mut draws = Vec::new();
        schedule.draws(position..position + 50, &mut draws);
        for draw in draws {
            prop_assert_eq!(draw.number, cursors[draw.stream]);
            cursors[draw.stream] += 1;
        }
        prop_assert_eq!(cursors, schedule.cursors(position + 50));
    }

    #[test]
    fn a_stream_repeats_nothing_until_it_is_used_up(streams in any_streams(), settings in any_settings()) {
        let all = every_pick(&streams[..1]);
        let three = Settings { positions: 0..3 * all.len() as u64, ..whole(&streams[..1], settings) };
        let picks = Plan::new(Order::new(three), share(0, 1, 1, Tail::Exact)).picks(0..u64::MAX);
        prop_assert!(picks.chunks(all.len()).all(|cycle| sorted(cycle.to_vec()) == all));
    }

    #[test]
    fn parts_are_disjoint_and_have_their_sizes(streams in any_streams(), key: u64, cut in 0.0..=1.0f64) {
        let whole = Arc::new(Selection::whole(0, streams[0].iter().copied(), sizes(8)));
        let first = (whole.samples() as f64 * cut) as u64;
        let sizes = [first / 2, first - first / 2, whole.samples() - first];
        let parts = [0, 1, 2].map(|part| whole.part(key, &sizes, part));
        prop_assert!(parts.iter().map(Selection::samples).eq(sizes));
        let picks = parts.iter().flat_map(|part| (0..part.samples()).map(|place| part.pick(place)));
        prop_assert_eq!(sorted(picks.collect()), every_pick(&streams[..1]));
        let outer = Arc::new(whole.part(key, &sizes, 2));
        let nested = [outer.part(!key, &[outer.samples() / 2], 0), outer.strided(0..outer.samples(), 3)];
        for (part, shard) in parts.iter().chain(&nested).flat_map(|part| (0..part.shards()).map(move |n| (part, n))) {
            let picks = |is_near| sorted((0..part.size_of(shard)).map(|i| part.pick_in(shard, i, is_near)).collect());
            prop_assert_eq!(picks(true), picks(false));
        }
    }

    /// A checkpoint may hold any shape.
    #[test]
    fn every_shape_reads_each_sample_once_and_phases_cover_it(
        streams in any_streams(), runs in 1..5u64, spread in 1..5u64, window_len in 1..200u64,
        strands in 1..7u64, strip_len in 1..5u64, bytes in 8..3000u64,
    ) {
        let mut settings = whole(&streams[..1], settings(WINDOWS, runs * spread));
        settings.streams[0].shape = Shape { lanes: runs * spread, window_len, spread, strands, strip_len };
        let mut order = Order::new(settings);
        order.fit(&Space { bytes, grain_bytes: vec![Some(1)] }, Node { ranks: 1, distinct_ranks: 1, world_size: 3 });
        let plan = Plan::new(order, share(0, 1, 1, Tail::Exact));
        let (picks, phases) = (plan.picks(0..u64::MAX), plan.phases(0..u64::MAX));
        prop_assert_eq!(sorted(picks.clone()), every_pick(&streams[..1]));
        for (at, &pick) in picks.iter().enumerate() {
            prop_assert!(plan.order().may_read(0, whole_shard(pick.shard), &plan.cursors(at as u64..at as u64)));
        }
        for end in BTreeSet::from_iter(phases.iter().flatten()) {
            let own = picks.iter().zip(&phases).filter(|(_, phase)| **phase == Some(*end));
            prop_assert!(plan.order().phase_picks(0, *end).eq(own.map(|(pick, _)| *pick)));
        }
    }

    #[test]
    fn chained_streams_come_one_after_another_on_any_ranks(
        streams in any_streams(), world in 1..5u64, batch in 1..9u64,
    ) {
        let settings = Epoch { is_chained: true, ..settings(Shuffle::Off, 1) };
        let ranks = Vec::from_iter((0..world).map(|rank| read(&streams, settings, share(rank, world, batch, Tail::Exact))));
        let steps = 0..ranks[0].len().div_ceil(batch as usize);
        let pieces = steps.flat_map(|step| ranks.iter().filter_map(move |rank| rank.chunks(batch as usize).nth(step)));
        prop_assert_eq!(Vec::from_iter(pieces.flatten().copied()), every_pick(&streams));
    }
}

#[test]
fn unshuffled_is_the_stored_order() {
    let streams = [vec![3, 1, 7]];
    let picks = read(&streams, settings(Shuffle::Off, 1), share(0, 1, 4, Tail::Pad));
    assert_eq!(picks, every_pick(&streams));
}

#[test]
fn no_two_seeds_or_epochs_share_an_order() {
    let mut orders = BTreeSet::new();
    for (seed, epoch) in (0..6).flat_map(|seed| (0..6).map(move |epoch| (seed, epoch))) {
        let settings = Epoch { seed, epoch, ..settings(WINDOWS, 16) };
        assert!(orders.insert(read(&[vec![14]], settings, share(0, 1, 1, Tail::Pad))));
    }
}

#[test]
fn ten_billion_samples_need_only_the_shard_list() {
    let order = order(&[vec![100_000; 100_000]], settings(WINDOWS, 16));
    let plan = Plan::new(order, share(3, 8, 32, Tail::Pad));
    assert_eq!(plan.samples(), 1_250_000_000);
    let last = plan.picks(plan.samples() - 64..u64::MAX);
    assert_eq!(last.into_iter().collect::<BTreeSet<_>>().len(), 64);
}

#[test]
fn nodes_read_mostly_separate_shards() {
    let streams = [vec![64; 512]];
    for (nodes, most) in [(2, 1.02), (4, 1.02), (16, 1.05), (3, 1.2)] {
        let shards_of = |node: u64| {
            let ranks = (2 * node..2 * node + 2).map(|rank| share(rank, 2 * nodes, 8, Tail::Exact));
            let picks = ranks.flat_map(|share| read(&streams, settings(WINDOWS, 16), share));
            picks.map(|pick| pick.shard).collect::<BTreeSet<_>>().len()
        };
        let read = (0..nodes).map(shards_of).sum::<usize>() as f64 / 512.0;
        assert!(read <= most, "{nodes} nodes read {read} times the dataset");
    }
}

/// What each node fetches of ImageNet in an epoch, as a share of all: its shards, or its phases.
fn fetched_by_nodes(nodes: u64, grain_bytes: u64, space_share: f64) -> (f64, usize) {
    const SAMPLES: u64 = 2048 * 300;
    let sizes = Sizes { sample_bytes: 200_000, grain_bytes };
    let (mut samples, mut ranges) = (0, 0);
    for node in 0..nodes {
        let mut order =
            order(&[vec![300; 2048]], Epoch { sizes, ..settings(WINDOWS, nodes.max(16)) });
        let bytes = (space_share * (SAMPLES * sizes.sample_bytes) as f64) as u64;
        order.fit(
            &Space { bytes, grain_bytes: vec![Some(grain_bytes)] },
            Node { ranks: 1, distinct_ranks: 1, world_size: nodes },
        );
        let plan = Plan::new(order, share(node, nodes, 32, Tail::Drop));
        let (picks, phases) = (plan.picks(0..u64::MAX), plan.phases(0..u64::MAX));
        let shards = BTreeSet::from_iter(picks.iter().map(|pick| pick.shard));
        samples += if phases.is_empty() { 300 * shards.len() } else { 0 };
        for end in BTreeSet::from_iter(phases.into_iter().flatten()) {
            let picks = sorted(plan.order().phase_picks(0, end).collect());
            samples += picks.len();
            ranges += picks.chunk_by(|a, b| (a.shard, a.index + 1) == (b.shard, b.index)).count();
        }
    }
    (samples as f64 / SAMPLES as f64, ranges)
}

#[test]
fn a_thousand_ranks_fetch_the_dataset_once_if_it_can_be_read_by_range() {
    assert_eq!(fetched_by_nodes(128, 1, 2.0).0, 1.0);
}

#[test]
fn up_to_sixteen_nodes_fetch_whole_shards_once() {
    assert_eq!(fetched_by_nodes(16, u64::MAX, 2.0), (1.0, 0));
    assert_eq!(fetched_by_nodes(64, u64::MAX, 2.0), (4.0, 0));
}

#[test]
fn a_tenth_of_the_space_fetches_the_dataset_once_in_long_ranges() {
    let (fetched, ranges) = fetched_by_nodes(1, 1, 0.1);
    assert!(fetched == 1.0 && ranges < 2048 * 300 / 10, "{fetched} times, in {ranges} ranges");
}

#[test]
fn thirty_streams_that_can_be_read_by_range_need_the_space_of_a_few() {
    let window_bytes = |streams| {
        let settings = Epoch { sizes: sizes(8192), ..settings(WINDOWS, 16) };
        let order = order(&vec![vec![8192; 1000]; streams], settings);
        order.footprint(Node { ranks: 1, distinct_ranks: 1, world_size: 1 }).window_bytes
    };
    assert!(window_bytes(30) < 2 * window_bytes(1));
}

#[test]
fn the_working_set_does_not_grow_with_the_dataset() {
    let order = order(&[vec![2; 40_000]], settings(WINDOWS, 4));
    let plan = Plan::new(order, share(0, 1, 1, Tail::Exact));
    let mut open = BTreeSet::new();
    for at in (0..plan.samples()).step_by(256) {
        open.extend(plan.picks(at..at + 256).iter().map(|pick| pick.shard));
        let cursors = plan.cursors(at..at + 256);
        open.retain(|&shard| plan.order().may_read(0, whole_shard(shard), &cursors));
        assert!(open.len() <= 4 * 256 * 2, "{} shards are open at {at}", open.len());
    }
}
