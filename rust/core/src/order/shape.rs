//! The sizes of a stream's shuffle. They follow from its index, and a checkpoint records them.

use super::Selection;

pub(super) const WINDOW_SHARDS: u64 = 8;
/// A window reaches into one more shard than it fills, so shorter ones would waste space.
const LEAST_WINDOW_SHARDS: u64 = 2;
/// Eight shards hold too few large samples to mix sorted data, so a window grows to this many.
const WIDE_WINDOW_LEN: u64 = 1 << 16;
const WIDE_WINDOW_BYTES: u64 = 8 << 30;
/// The places that a lane reads side by side. A rank's batch can be as varied as they are.
const STRANDS: u64 = 256;
const LEAST_STRANDS: u64 = 16;
/// A packed row has documents from this many places in its block.
pub(super) const DOCUMENT_STRANDS: u64 = 16;
pub(super) const STRIP_BYTES: u64 = 32 << 10;
/// A lane with fewer shards than this shares those of its neighbours.
const LANE_SHARDS: u64 = 128;
/// So many nodes never share a shard that each of them would have to fetch whole.
const SEPARATE_NODES: u64 = 16;
/// A shorter range is not worth a request.
const LEAST_RANGE_BYTES: u64 = 64 << 10;
/// Nor is one after which less than this is skipped.
const LEAST_GAP_BYTES: u64 = 320 << 10;

/// Each release reads every earlier version, and gives it the order that it always had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    First,
    Second,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shuffle {
    Off,
    /// Windows of `block_len` samples in each lane, or of the default length.
    Windows {
        block_len: Option<u64>,
    },
    Global,
}

/// All are at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub lanes: u64,
    /// The draws of one lane in a window.
    pub window_len: u64,
    /// So many neighbouring lanes share their windows. It divides `lanes`.
    pub spread: u64,
    /// For each lane. With 1, a window is shuffled as a whole.
    pub strands: u64,
    pub strip_len: u64,
}

/// What a stream is to have of a mixture's draws, and so of its working set.
#[derive(Clone, Copy)]
pub struct Weight {
    pub own: u64,
    pub total: u64,
}

impl Weight {
    fn share_of(self, whole: u128) -> u128 {
        whole * u128::from(self.own) / u128::from(self.total.max(1))
    }
}

impl Shape {
    const GLOBAL: Self = Self::plain(1, 1 << 52);

    const fn plain(lanes: u64, window_len: u64) -> Self {
        Self { lanes, window_len, spread: 1, strands: 1, strip_len: 1 }
    }

    pub fn new(
        version: Version,
        stream: &Selection,
        shuffle: Shuffle,
        lanes: u64,
        weight: Weight,
    ) -> Self {
        let block_len = match shuffle {
            Shuffle::Off => return Self::plain(lanes, 1),
            Shuffle::Global => return Self::GLOBAL,
            Shuffle::Windows { block_len } => block_len.map(|len| len.min(Self::GLOBAL.window_len)),
        };
        match version {
            Version::First => Self::first(stream, block_len, lanes, weight),
            Version::Second => Self::second(stream, block_len, lanes, weight),
        }
    }

    /// A light stream gets shorter windows, and then fewer lanes.
    fn first(stream: &Selection, block_len: Option<u64>, lanes: u64, weight: Weight) -> Self {
        let block_len = block_len.unwrap_or(narrow_window_len(stream).min(Self::GLOBAL.window_len));
        let least_len = u128::from(block_len.min(LEAST_WINDOW_SHARDS * stream.shard_len()));
        let share = weight.share_of(u128::from(block_len) * u128::from(lanes));
        let lanes = (share / least_len).clamp(1, lanes.into());
        let (lanes, window_len) = (lanes as u64, (share / lanes).max(least_len) as u64);
        if is_small(stream, lanes, window_len) {
            Self::GLOBAL
        } else {
            Self::plain(lanes, window_len)
        }
    }

    /// Every stream has every lane, so that every rank reads it.
    fn second(stream: &Selection, block_len: Option<u64>, lanes: u64, weight: Weight) -> Self {
        let (shard_len, item_bytes) = (stream.shard_len(), stream.item_bytes());
        let (default_len, most_strands, strip_bytes) = match &stream.grouping {
            None => {
                let wide = WIDE_WINDOW_LEN.min(WIDE_WINDOW_BYTES / item_bytes);
                (narrow_window_len(stream).max(wide.min(STRANDS * shard_len)), STRANDS, STRIP_BYTES)
            }
            Some(grouping) => {
                let strands = if grouping.packs() { STRANDS / DOCUMENT_STRANDS } else { 1 };
                (narrow_window_len(stream), strands, DOCUMENT_STRANDS * STRIP_BYTES)
            }
        };
        let block_len = block_len.unwrap_or(default_len.min(Self::GLOBAL.window_len));
        let share = (weight.share_of(block_len.into()) as u64).max(1);
        let strands = weight.share_of(most_strands.into()) as u64;
        let strands = strands.max(LEAST_STRANDS).min(most_strands);
        let strip_len = (strip_bytes / item_bytes).max(1);
        if is_small(stream, lanes, share) {
            let strands = if strands > 1 { (strands * lanes).min(1 << 16) } else { 1 };
            return Self { strands, strip_len, ..Self::GLOBAL };
        }

        let lane_len = stream.samples().div_ceil(lanes);
        let least_len = block_len.min(LEAST_WINDOW_SHARDS * shard_len);
        let strand_bytes = share.min(lane_len).saturating_mul(item_bytes) / strands;
        let is_divisible =
            strand_bytes >= LEAST_RANGE_BYTES.max(stream.grain_bytes().saturating_mul(2));
        let for_space = if is_divisible { least_len.div_ceil(share) } else { 1 };
        let for_variety = match lane_len < 2 * share && strands > 1 {
            true => (LANE_SHARDS * lanes).div_ceil(stream.shards_in_use()),
            false => 1,
        };
        let suits = |spread: u64| {
            spread <= lanes.div_ceil(SEPARATE_NODES)
                || is_divisible && strand_bytes.saturating_mul(spread - 1) >= LEAST_GAP_BYTES
        };
        let divisors =
            || (1..=lanes).filter(|&spread| lanes.is_multiple_of(spread) && suits(spread));
        let enough = divisors().find(|&spread| spread >= for_space.max(for_variety));
        let spread = enough.or(divisors().next_back()).unwrap_or(1);
        let window_len = share.max(least_len.min(shard_len).div_ceil(spread));
        Self { lanes, window_len, spread, strands, strip_len }
    }

    pub(super) fn is_global(self) -> bool {
        (self.lanes, self.window_len) == (Self::GLOBAL.lanes, Self::GLOBAL.window_len)
    }
}

/// About eight shards' worth.
pub(super) fn narrow_window_len(stream: &Selection) -> u64 {
    let shards = stream.grouping.as_ref().map_or(WINDOW_SHARDS, |g| g.window_blocks());
    shards * stream.shard_len()
}

/// Lanes inside one shard would keep its order visible and save no reading.
fn is_small(stream: &Selection, lanes: u64, window_len: u64) -> bool {
    stream.shards_in_use() <= lanes && window_len >= stream.samples() / lanes
}
