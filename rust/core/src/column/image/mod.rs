//! Turns an image file into three planes of bytes: decoded, cropped, resized and perhaps flipped.

mod decode;
mod geometry;

use std::cell::RefCell;
use std::ops::Range;

use fast_image_resize::images::{CroppedImage, Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};

pub use geometry::{Crop, Operation};

use crate::error::Flaw;
use crate::io::buffer::UNCHECKED_BYTES;
use crate::sys::mapping::Bytes;

/// Red, green, blue and one that is ignored, which makes every step quicker.
const PIXEL_BYTES: usize = 4;
/// Beyond this, a thread gives its buffers back after each image.
const KEPT_BYTES: usize = 64 << 20;

#[derive(Default)]
struct Scratch {
    file: Vec<u8>,
    pixels: Vec<u8>,
    resized: Vec<u8>,
    resizer: Resizer,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

impl Operation {
    /// Fills `out` from the file at `span`. `key` makes the random choices.
    pub fn apply(
        &self,
        shard: &Bytes,
        span: Range<usize>,
        key: u64,
        out: &mut [u8],
    ) -> Result<(), Flaw> {
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.file.resize(span.len(), 0);
            shard.copy(span.start, &mut scratch.file);
            let work = std::panic::AssertUnwindSafe(|| self.transform(scratch, key, out));
            let done =
                std::panic::catch_unwind(work).unwrap_or_else(|_| Err("it is damaged".into()));
            let held = scratch.file.capacity() + scratch.pixels.capacity();
            if held + scratch.resizer.size_of_internal_buffers() > KEPT_BYTES {
                *scratch = Scratch::default();
            }
            done
        })
    }

    fn transform(&self, scratch: &mut Scratch, key: u64, out: &mut [u8]) -> Result<(), Flaw> {
        let Scratch { file, pixels, resized, resizer } = scratch;
        let ([height, width], window) = decode::decode(file, self, key, pixels)?;
        let failed = |cause: &dyn std::fmt::Display| cause.to_string();
        let whole =
            ImageRef::new(width, height, pixels, PixelType::U8x4).map_err(|e| failed(&e))?;
        let [rows, columns] = window.visible;
        let (top, left) = (rows.start, columns.start);
        let visible = CroppedImage::new(&whole, left, top, columns.end - left, rows.end - top);
        resized.resize(out.len() / 3 * PIXEL_BYTES, 0);
        let target = Image::from_slice_u8(self.size[1], self.size[0], resized, PixelType::U8x4);
        let [y, x] = window.taken;
        let (x, width) = (x.start - f64::from(left), x.end - x.start);
        let (y, height) = (y.start - f64::from(top), y.end - y.start);
        let options = ResizeOptions::new()
            .use_alpha(false)
            .resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
        let (visible, mut target) =
            (visible.map_err(|e| failed(&e))?, target.map_err(|e| failed(&e))?);
        // The resizer changes the height first, which for a long, low image would take far more
        // memory than the image does. Such a one is made narrow first.
        let [new_height, new_width] = self.size.map(f64::from);
        let halfway_bytes = width * new_height * PIXEL_BYTES as f64;
        if height < new_height && width > new_width && halfway_bytes > UNCHECKED_BYTES as f64 {
            let mut narrow = Image::new(self.size[1], rows.end - top, PixelType::U8x4);
            let across = options.crop(x, 0.0, width, f64::from(narrow.height()));
            resizer.resize(&visible, &mut narrow, &across).map_err(|e| failed(&e))?;
            resizer.resize(&narrow, &mut target, &options.crop(0.0, y, new_width, height))
        } else {
            resizer.resize(&visible, &mut target, &options.crop(x, y, width, height))
        }
        .map_err(|e| failed(&e))?;
        separate(resized, out);
        if self.flips(key) {
            out.chunks_exact_mut(self.size[1] as usize).for_each(<[u8]>::reverse);
        }
        Ok(())
    }
}

fn separate(pixels: &[u8], planes: &mut [u8]) {
    let (red, rest) = planes.split_at_mut(pixels.len() / PIXEL_BYTES);
    let (green, blue) = rest.split_at_mut(red.len());
    for (((pixel, red), green), blue) in pixels.as_chunks().0.iter().zip(red).zip(green).zip(blue) {
        let pixel = u32::from_le_bytes(*pixel);
        [*red, *green, *blue] = [0, 8, 16].map(|shift| (pixel >> shift) as u8);
    }
}
