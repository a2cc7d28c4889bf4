//! Decodes as much of an image as its window needs. The content says what format it is.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use memchr::memmem::rfind;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::{DecoderOptions, JpegScale};
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::PIXEL_BYTES;
use super::geometry::{Operation, Window};
use crate::error::Flaw;
use crate::io::buffer::check_room;

const MAX_PIXELS: u64 = 1 << 27;
/// The resizer's weights take about 20 bytes for each pixel of a side.
const MAX_SIDE: usize = 1 << 22;
/// A progressive JPEG has two bytes for each of up to four colours, beside its pixels.
const JPEG_WORKING_BYTES: u64 = 8;
const RIFF_HEADER_BYTES: usize = 12;
const JPEG_START: &[u8] = b"\xff\xd8";
const JPEG_SCAN: &[u8] = b"\xff\xda";
const JPEG_END: &[u8] = b"\xff\xd9";
/// A JPEG is decoded at a fraction of its size only if that leaves this many pixels for each one
/// of the output, each way. With fewer, the result would differ visibly.
const LEAST_OVERSAMPLING: f64 = 2.0;
const REDUCTIONS: [(u32, JpegScale); 3] =
    [(8, JpegScale::Eighth), (4, JpegScale::Quarter), (2, JpegScale::Half)];

/// The height and width of the pixels, of which those outside the window may be stale.
type Decoded = Result<([u32; 2], Window), Flaw>;

pub fn decode(file: &[u8], operation: &Operation, key: u64, pixels: &mut Vec<u8>) -> Decoded {
    if file.starts_with(JPEG_START) {
        return jpeg(file, operation, key, pixels);
    }
    let reader = ImageReader::new(Cursor::new(file)).with_guessed_format().map_err(flaw)?;
    if !reader.format().is_some_and(|format| format.reading_enabled()) {
        return Err("it is not a JPEG, PNG, WebP, BMP or PNM file".into());
    }
    if reader.format() == Some(ImageFormat::WebP) && !has_whole_chunks(file) {
        return Err("the file is cut short".into());
    }
    let mut decoder = reader.into_decoder().map_err(flaw)?;
    let (width, height) = decoder.dimensions();
    checked([height as usize, width as usize], decoder.color_type().bytes_per_pixel().into())?;
    let orientation = operation.is_upright.then(|| decoder.orientation().ok()).flatten();
    turned(DynamicImage::from_decoder(decoder).map_err(flaw)?, orientation, operation, key, pixels)
}

fn flaw(cause: impl std::fmt::Display) -> Flaw {
    cause.to_string().trim().into()
}

/// The decoder needs `working_bytes` for each pixel, beside the result.
fn checked([height, width]: [usize; 2], working_bytes: u64) -> Result<[u32; 2], Flaw> {
    let pixels = height as u64 * width as u64;
    if !(1..=MAX_PIXELS).contains(&pixels) || height.max(width) > MAX_SIDE {
        return Err(format!(
            "it has {width} x {height} pixels, and the limit is {MAX_PIXELS}, or {MAX_SIDE} on a side"
        ));
    }
    let purpose = format_args!("its {width} x {height} pixels");
    check_room(pixels * (PIXEL_BYTES as u64 + working_bytes), purpose).map_err(flaw)?;
    Ok([height as u32, width as u32])
}

/// The WebP decoder allocates the size that a chunk states before it reads the chunk.
fn has_whole_chunks(file: &[u8]) -> bool {
    let word = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    // The file and each chunk begin with a name and a size of 4 bytes each.
    let (mut at, end) = (RIFF_HEADER_BYTES, word(4).map_or(0, |len| len + 8));
    while let Some(len) = word(at + 4).filter(|_| at < end) {
        if at + 8 + len > file.len() {
            return false;
        }
        at += 8 + len.next_multiple_of(2);
    }
    true
}

fn turned(
    mut image: DynamicImage,
    orientation: Option<Orientation>,
    operation: &Operation,
    key: u64,
    pixels: &mut Vec<u8>,
) -> Decoded {
    orientation.inspect(|&orientation| image.apply_orientation(orientation));
    let size = [image.height(), image.width()];
    *pixels = image.into_rgba8().into_raw();
    Ok((size, operation.window(size, key)))
}

fn jpeg(file: &[u8], operation: &Operation, key: u64, pixels: &mut Vec<u8>) -> Decoded {
    let options = DecoderOptions::default()
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(ColorSpace::RGBA);
    let whole = options.jpeg_set_out_colorspace(ColorSpace::RGB);
    let open = |options| {
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
        decoder.decode_headers().map(|()| decoder).map_err(flaw)
    };
    let mut decoder = open(options)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    let size = checked([height, width], JPEG_WORKING_BYTES)?;
    // The decoder would fill in what is missing of a file that is cut.
    // A thumbnail has an end of its own, before the image's scans.
    if rfind(file, JPEG_END).is_none_or(|end| rfind(&file[end..], JPEG_SCAN).is_some()) {
        open(whole.set_strict_mode(true))?.decode().map_err(|_| "the file is cut short")?;
    }
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    let orientation =
        orientation.filter(|&o| operation.is_upright && o != Orientation::NoTransforms);
    let is_usual = matches!(decoder.input_colorspace(), Some(ColorSpace::YCbCr | ColorSpace::Luma));
    if orientation.is_some() || !is_usual {
        let image = RgbImage::from_raw(size[1], size[0], open(whole)?.decode().map_err(flaw)?);
        return turned(image.ok_or("it is damaged")?.into(), orientation, operation, key, pixels);
    }

    let window = operation.window(size, key);
    let is_enough = |&(divisor, _): &(u32, _)| {
        let least = operation.size.map(|len| LEAST_OVERSAMPLING * f64::from(len * divisor));
        window.taken.iter().zip(least).all(|(range, least)| range.end - range.start >= least)
    };
    if let Some((divisor, scale)) = REDUCTIONS.into_iter().find(is_enough) {
        let size = size.map(|len| len.div_ceil(divisor));
        pixels.resize(PIXEL_BYTES * size[0] as usize * size[1] as usize, 0);
        open(options.jpeg_set_scale(scale))?.decode_into(pixels).map_err(flaw)?;
        return Ok((size, window.reduced(divisor)));
    }
    let (stride, rows) =
        (PIXEL_BYTES * width, window.visible[0].start as usize..window.visible[0].end as usize);
    if pixels.len() < stride * height {
        *pixels = vec![0; stride * height];
    }
    let (mut session, mut row) = (decoder.scanline_output(), 0);
    session.start().map_err(flaw)?;
    while row < rows.end {
        let status = match row < rows.start {
            true => session.skip_scanlines(rows.start - row),
            false => session.read_scanlines(&mut pixels[row * stride..rows.end * stride], stride),
        };
        match status.map_err(flaw)? {
            ScanlineReadStatus::RowsProcessed { rows: count @ 1.. } => row += count,
            _ => return Err("the file is cut short".into()),
        }
    }
    Ok((size, window))
}
