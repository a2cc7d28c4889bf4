//! The order within one window: wide, but with few places in use at a time.
//!
//! A window is cut into *strands* of equal length. Each is read forwards from a random sample, and
//! wraps round. A *band* takes the next *strip* of every strand, and shuffles their samples.
//!
//! So every band has an even share of all parts of the window, while memory needs only a strip or
//! two of each strand, and what a strand needs next is one range of a file.

use super::permutation::{derive, permute};

/// One lane's part in a window that `spread` lanes share. They take every `spread`th strand.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub key: u64,
    /// For all of those lanes together.
    pub len: u64,
    pub spread: u64,
    /// Which of them this is.
    pub member: u64,
    /// For one lane.
    pub strands: u64,
    pub strip_len: u64,
}

impl Window {
    /// The sample of the window that the lane gets as its draw number `draw` there.
    #[inline]
    pub fn place(self, draw: u64) -> u64 {
        let Self { key, len, spread, member, strands, strip_len } = self;
        let band_len = if strands == 1 { u64::MAX } else { strands * strip_len };
        if spread == 1 && len / 2 < band_len {
            return permute(key, len, draw);
        }
        let own_len = if spread == 1 { len } else { (len - member).div_ceil(spread) };
        // The last band takes the remainder, so that none is short.
        let is_full = |band: u64| own_len - band * band_len >= band_len;
        let band = draw / band_len;
        let band = if is_full(band) { band } else { band.saturating_sub(1) };
        let start = band * band_len;
        let band_len = if (own_len - start) / 2 < band_len { own_len - start } else { band_len };
        let draw = start + permute(derive(key, band * spread + member), band_len, draw - start);

        let (strand, step) = (draw % strands * spread + member, draw / strands);
        let (least_len, longer) = (len / (strands * spread), len % (strands * spread));
        let strand_len = least_len + u64::from(strand < longer);
        let first = ((u128::from(derive(!key, strand)) * u128::from(strand_len)) >> 64) as u64;
        let wrapped = (first + step).checked_sub(strand_len).unwrap_or(first + step);
        strand * least_len + strand.min(longer) + wrapped
    }
}
