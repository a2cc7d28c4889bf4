//! Keyed permutations that need no memory.

const ROUND_PAIRS: u64 = 3;
/// A Feistel network on fewer bits than this is visibly biased.
const MIN_BITS: u32 = 6;
pub const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Derives a key from a key and a number. Nearby inputs give unrelated keys.
#[inline]
pub fn derive(key: u64, number: u64) -> u64 {
    let mut x = key ^ number.wrapping_add(1).wrapping_mul(GOLDEN_RATIO);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Where the permutation of `0..len` with this key sends `index`.
///
/// It is a Feistel network over the next power of two, applied until the result is in range.
#[inline]
pub fn permute(key: u64, len: u64, index: u64) -> u64 {
    walk::<false>(key, len, index)
}

/// The index that [`permute`] sends to `image`.
#[inline]
pub fn unpermute(key: u64, len: u64, image: u64) -> u64 {
    walk::<true>(key, len, image)
}

#[inline]
fn walk<const BACKWARDS: bool>(key: u64, len: u64, index: u64) -> u64 {
    debug_assert!(index < len);
    let bits = (u64::BITS - (len - 1).leading_zeros()).max(MIN_BITS);
    let low_bits = bits / 2;
    let (low_mask, high_mask) = ((1 << low_bits) - 1, (1 << (bits - low_bits)) - 1);
    let (mut low, mut high) = (index & low_mask, index >> low_bits);
    loop {
        for pair in 0..ROUND_PAIRS {
            if BACKWARDS {
                let pair = ROUND_PAIRS - 1 - pair;
                low ^= scramble(key, 2 * pair + 1, high) & low_mask;
                high ^= scramble(key, 2 * pair, low) & high_mask;
            } else {
                high ^= scramble(key, 2 * pair, low) & high_mask;
                low ^= scramble(key, 2 * pair + 1, high) & low_mask;
            }
        }
        let image = high << low_bits | low;
        if image < len {
            return image;
        }
    }
}

#[inline]
fn scramble(key: u64, round: u64, half: u64) -> u64 {
    let x = (half ^ key.wrapping_add(round.wrapping_mul(GOLDEN_RATIO)))
        .wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (x ^ (x >> 32)).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_a_bijection_around_powers_of_two() {
        for len in (0..=16).flat_map(|bits| [(1u64 << bits).max(2) - 1, 1 << bits, (1 << bits) + 1])
        {
            let mut images: Vec<_> = (0..len).map(|i| permute(derive(7, len), len, i)).collect();
            assert!(images.iter().map(|&image| unpermute(derive(7, len), len, image)).eq(0..len));
            images.sort_unstable();
            assert!(images.into_iter().eq(0..len), "length {len}");
        }
    }

    #[test]
    fn neighbours_land_on_every_pair_of_places_equally_often() {
        for len in [3u64, 10, 64, 100] {
            let cells = len * (len - 1);
            let mut counts = vec![0.0; (len * len) as usize];
            for key in (0..cells * 100).map(|trial| derive(1, trial)) {
                counts[(permute(key, len, 0) * len + permute(key, len, 1)) as usize] += 1.0;
            }
            let seen = counts.iter().filter(|&&count| count > 0.0);
            let chi_squared: f64 = seen.map(|count: &f64| (count - 100.0).powi(2) / 100.0).sum();
            let bound = cells as f64 + 5.0 * (2.0 * cells as f64).sqrt();
            assert!(chi_squared < bound, "length {len}: {chi_squared} against {bound}");
        }
    }
}
