//! Which part of an image is taken, as torchvision chooses it. Pairs are a height and a width.

use std::ops::Range;

use crate::order::derive;

const CROP_TRIES: u64 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub size: [u32; 2],
    pub crop: Crop,
    /// The chance of a mirror image.
    pub flip: f64,
    /// Whether an image is first turned as its EXIF data says. Its column decides.
    pub is_upright: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Crop {
    Whole,
    /// Of the image once its shorter side has this length, which is no less than the size.
    Centre {
        shorter_side: u32,
    },
    /// The least and the most of the area's share, and of the width over the height.
    Random {
        scale: [f64; 2],
        ratio: [f64; 2],
    },
}

pub struct Window {
    /// The pixels that the filter may see.
    pub visible: [Range<u32>; 2],
    /// What becomes the output.
    pub taken: [Range<f64>; 2],
}

/// From 0 up to 1.
fn chance(key: u64, number: u64) -> f64 {
    (derive(key, number) >> 11) as f64 / (1u64 << 53) as f64
}

impl Operation {
    pub fn bytes(&self) -> usize {
        3 * self.size[0] as usize * self.size[1] as usize
    }

    pub(super) fn flips(&self, key: u64) -> bool {
        chance(key, 0) < self.flip
    }

    pub(super) fn window(&self, image: [u32; 2], key: u64) -> Window {
        let visible = match self.crop {
            Crop::Random { scale, ratio } => random_area(image, scale, ratio, key),
            _ => image.map(|len| 0..len),
        };
        let mut taken = visible.clone().map(|range| f64::from(range.start)..f64::from(range.end));
        if let Crop::Centre { shorter_side } = self.crop {
            let shorter = u64::from(image[0].min(image[1]));
            taken = [0, 1].map(|axis| {
                let resized = (u64::from(shorter_side) * u64::from(image[axis]) / shorter) as f64;
                let (len, size) = (f64::from(image[axis]), f64::from(self.size[axis]));
                let start = ((resized - size) / 2.0).round_ties_even();
                start * len / resized..((start + size) * len / resized).min(len)
            });
        }
        Window { visible, taken }
    }
}

impl Window {
    /// In the image that is decoded with `divisor` times fewer pixels each way.
    pub(super) fn reduced(self, divisor: u32) -> Self {
        let by = f64::from(divisor);
        Self {
            visible: self.visible.map(|range| range.start / divisor..range.end.div_ceil(divisor)),
            taken: self.taken.map(|range| range.start / by..range.end / by),
        }
    }
}

fn random_area(image: [u32; 2], scale: [f64; 2], ratio: [f64; 2], key: u64) -> [Range<u32>; 2] {
    let [height, width] = image.map(f64::from);
    let between = |[least, most]: [f64; 2], number| least + (most - least) * chance(key, number);
    let attempt = |number: u64| {
        let area = height * width * between(scale, 3 + 2 * number);
        let ratio = between(ratio.map(f64::ln), 4 + 2 * number).exp();
        let lens = [area / ratio, area * ratio].map(|square| square.sqrt().round() as u32);
        (0..2).all(|axis| (1..=image[axis]).contains(&lens[axis])).then_some(lens)
    };
    let Some(lens) = (0..CROP_TRIES).find_map(attempt) else {
        let ratio = (width / height).clamp(ratio[0], ratio[1]);
        let lens = [width / ratio, height * ratio].map(|len| len.round() as u32);
        return [0, 1].map(|axis| {
            let len = lens[axis].clamp(1, image[axis]);
            (image[axis] - len) / 2..(image[axis] - len) / 2 + len
        });
    };
    [0, 1].map(|axis| {
        let start = (f64::from(image[axis] - lens[axis] + 1) * chance(key, 1 + axis as u64)) as u32;
        start..start + lens[axis]
    })
}
