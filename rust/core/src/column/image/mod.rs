//! Turns an image file into three planes of bytes: decoded, cropped, resized and perhaps flipped.

mod decode;
mod encodings;
mod geometry;

use std::cell::RefCell;

use fast_image_resize::images::{CroppedImage, Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};

pub use encodings::is_image_encoding;
pub use geometry::{Crop, Geometry};

use self::geometry::Window;
use super::operation::{Destination, Input, Operation, Size};
use crate::error::{self, Error, Flaw};
use crate::io::buffer::UNCHECKED_BYTES;
use crate::layout::schema::{ArrayType, Column, Dtype, Kind};

const CHANNELS: usize = 3;
/// Red, green, blue and one that is ignored, which makes every step quicker.
const PIXEL_BYTES: usize = 4;
/// Beyond this, a thread gives its buffers back after each image.
const KEPT_BYTES: usize = 64 << 20;

/// A thread's buffers, which it uses for one image after another.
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

pub struct DecodeImage {
    pub geometry: Geometry,
}

impl Operation for DecodeImage {
    fn result_kind(&self, Column { name, encoding, .. }: &Column) -> error::Result<Kind> {
        if encoding != "bytes" && !is_image_encoding(encoding) {
            let problem =
                format_args!("column {name:?} is {encoding}, and does not hold image files");
            return Err(Error::config(problem));
        }
        let [height, width] = self.geometry.size.map(|len| len as usize);
        let shape = [CHANNELS, height, width][..].into();
        Ok(Kind::FixedArray(ArrayType { dtype: Dtype::U8, shape }))
    }

    fn result_size(&self, _stored: &Column) -> Size {
        Size::Fixed(CHANNELS * self.pixel_count())
    }

    fn apply(&self, input: Input, destination: &mut Destination) -> Result<(), Flaw> {
        let planes = destination.next_bytes(CHANNELS * self.pixel_count());
        let done = SCRATCH.with_borrow_mut(|scratch| {
            // The decoders panic on some damaged files.
            let work = std::panic::AssertUnwindSafe(|| self.run_steps(&input, scratch, planes));
            let done =
                std::panic::catch_unwind(work).unwrap_or_else(|_| Err("it is damaged".into()));
            let held = scratch.file.capacity() + scratch.pixels.capacity();
            if held + scratch.resizer.size_of_internal_buffers() > KEPT_BYTES {
                *scratch = Scratch::default();
            }
            done
        });
        done.map_err(|flaw| format!("image {:?} does not decode: {flaw}", input.column.name))
    }

    fn is_slow(&self) -> bool {
        true
    }

    fn check_other_type(&self, stored: &Column) -> Result<(), Flaw> {
        Err(format!("it has no image in column {:?}", stored.name))
    }
}

impl DecodeImage {
    fn pixel_count(&self) -> usize {
        self.geometry.size.iter().map(|&len| len as usize).product()
    }

    /// The file is decoded once, and the steps pass its pixels on in `scratch`. Only the last ones
    /// write to `planes`, which is the batch's own memory.
    fn run_steps(
        &self,
        input: &Input,
        scratch: &mut Scratch,
        planes: &mut [u8],
    ) -> Result<(), Flaw> {
        input.copy_into(&mut scratch.file);
        let follows_exif = encodings::follows_exif(&input.column.encoding);
        let Scratch { file, pixels, .. } = scratch;
        let (size, window) = decode::decode(file, follows_exif, &self.geometry, input.key, pixels)?;
        self.resize(size, window, scratch)?;
        separate(&scratch.resized, planes);
        if self.geometry.flips(input.key) {
            planes.chunks_exact_mut(self.geometry.size[1] as usize).for_each(<[u8]>::reverse);
        }
        Ok(())
    }

    /// From the window of `scratch.pixels`, whose size this is, into `scratch.resized`.
    fn resize(
        &self,
        [height, width]: [u32; 2],
        window: Window,
        scratch: &mut Scratch,
    ) -> Result<(), Flaw> {
        let (Scratch { pixels, resized, resizer, .. }, size) = (scratch, self.geometry.size);
        let failed = |cause: &dyn std::fmt::Display| cause.to_string();
        let whole =
            ImageRef::new(width, height, pixels, PixelType::U8x4).map_err(|e| failed(&e))?;
        let [rows, columns] = window.visible;
        let (top, left) = (rows.start, columns.start);
        let visible = CroppedImage::new(&whole, left, top, columns.end - left, rows.end - top);
        resized.resize(self.pixel_count() * PIXEL_BYTES, 0);
        let target = Image::from_slice_u8(size[1], size[0], resized, PixelType::U8x4);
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
        let [new_height, new_width] = size.map(f64::from);
        let halfway_bytes = width * new_height * PIXEL_BYTES as f64;
        if height < new_height && width > new_width && halfway_bytes > UNCHECKED_BYTES as f64 {
            let mut narrow = Image::new(size[1], rows.end - top, PixelType::U8x4);
            let across = options.crop(x, 0.0, width, f64::from(narrow.height()));
            resizer.resize(&visible, &mut narrow, &across).map_err(|e| failed(&e))?;
            resizer.resize(&narrow, &mut target, &options.crop(0.0, y, new_width, height))
        } else {
            resizer.resize(&visible, &mut target, &options.crop(x, y, width, height))
        }
        .map_err(|e| failed(&e))
    }
}

/// Puts each colour in a plane of its own.
fn separate(pixels: &[u8], planes: &mut [u8]) {
    let (red, rest) = planes.split_at_mut(pixels.len() / PIXEL_BYTES);
    let (green, blue) = rest.split_at_mut(red.len());
    for (((pixel, red), green), blue) in pixels.as_chunks().0.iter().zip(red).zip(green).zip(blue) {
        let pixel = u32::from_le_bytes(*pixel);
        [*red, *green, *blue] = [0, 8, 16].map(|shift| (pixel >> shift) as u8);
    }
}
