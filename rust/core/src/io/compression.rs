//! Whole-file compression, named `family` or `family:level`.

use std::io::{self, BufRead, Read, Write};
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::error::{Error, Result};

const BROTLI_BUFFER_BYTES: usize = 1 << 16;
const BROTLI_WINDOW_BITS: u32 = 22;
/// Snappy's best case is a 3-byte instruction that gives 64 bytes.
pub const SNAPPY_MAX_RATIO: u64 = 22;
/// Each further byte of a match's length gives 255 bytes.
pub const LZ4_MAX_RATIO: u64 = 255;
/// Two bits give a match of 258 bytes.
pub const DEFLATE_MAX_RATIO: u64 = 1032;
/// A block of 4 bytes repeats one byte for 128 KiB.
pub const ZSTD_MAX_RATIO: u64 = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    Brotli,
    Bzip2,
    Gzip,
    Snappy,
    Zstd,
}

/// Each family's name, levels and default level.
const FAMILIES: [(&str, Family, RangeInclusive<u32>, u32); 5] = [
    ("br", Family::Brotli, 0..=11, 11),
    ("bz2", Family::Bzip2, 1..=9, 9),
    ("gz", Family::Gzip, 0..=9, 9),
    ("snappy", Family::Snappy, 0..=0, 0),
    ("zstd", Family::Zstd, 1..=22, 3),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compression {
    family: Family,
    level: u32,
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, level) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let known = FAMILIES.into_iter().find(|entry| entry.0 == name);
        let parsed = known.and_then(|(_, family, levels, default)| {
            let chosen = |level: &str| {
                level.parse().ok().filter(|n| family != Family::Snappy && levels.contains(n))
            };
            Some(Self { family, level: level.map_or(Some(default), chosen)? })
        });
        parsed.ok_or_else(|| {
            Error::config(format_args!(
                "unknown compression {text:?}: use br[:0-11], bz2[:1-9], gz[:0-9], snappy or \
                 zstd[:1-22]"
            ))
        })
    }
}

/// The endings of compressed files that other programs write. xz is known only to be refused.
const ENDINGS: [(&str, Option<Family>); 7] = [
    (".gz", Some(Family::Gzip)),
    (".gzip", Some(Family::Gzip)),
    (".zst", Some(Family::Zstd)),
    (".zstd", Some(Family::Zstd)),
    (".bz2", Some(Family::Bzip2)),
    (".br", Some(Family::Brotli)),
    (".xz", None),
];

impl Compression {
    /// A name in lower case, without such an ending.
    pub fn stem(name: &str) -> &str {
        ENDINGS.iter().find_map(|(ending, _)| name.strip_suffix(ending)).unwrap_or(name)
    }

    pub fn of_name(name: &str) -> Result<Option<Self>> {
        let lower = name.to_lowercase();
        match ENDINGS.iter().find(|(ending, _)| lower.ends_with(ending)) {
            Some((_, None)) => Err(Error::config(format_args!(
                "{name} is compressed with xz, which cannot be read: use zstd, gzip or bzip2"
            ))),
            found => {
                Ok(found.and_then(|(_, family)| *family).map(|family| Self { family, level: 0 }))
            }
        }
    }

    /// Going by a file's first bytes.
    pub fn of_content(head: &[u8]) -> Option<Self> {
        let family = match head {
            [0x1f, 0x8b, 8, ..] => Family::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Family::Zstd,
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Family::Bzip2,
            _ => return None,
        };
        Some(Self { family, level: 0 })
    }

    pub fn is_zstd(self) -> bool {
        self.family == Family::Zstd
    }

    pub fn decoder<'a>(self, mut input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        // Even no content takes a few bytes, but some decoders would give it for none.
        if input.fill_buf()?.is_empty() {
            return Err(io::Error::other("the file is empty"));
        }
        Ok(match self.family {
            Family::Brotli => {
                Box::new(WholeBrotli(brotli::Decompressor::new(input, BROTLI_BUFFER_BYTES)))
            }
            Family::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
            Family::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Family::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?;
                // Large text dumps are written with `--long=31`.
                decoder.window_log_max(31)?;
                Box::new(decoder)
            }
            // One raw block, which cannot be decoded in pieces.
            Family::Snappy => {
                let mut block = Vec::new();
                input.read_to_end(&mut block)?;
                if snap::raw::decompress_len(&block)? as u64 > block.len() as u64 * SNAPPY_MAX_RATIO
                {
                    return Err(io::Error::other("the block declares an impossible size"));
                }
                Box::new(io::Cursor::new(snap::raw::Decoder::new().decompress_vec(&block)?))
            }
        })
    }

    pub fn compress(self, raw: &[u8]) -> io::Result<Vec<u8>> {
        let Self { family, level } = self;
        match family {
            Family::Brotli => {
                let (buffer, window) = (BROTLI_BUFFER_BYTES, BROTLI_WINDOW_BITS);
                let mut encoder = brotli::CompressorWriter::new(Vec::new(), buffer, level, window);
                encoder.write_all(raw).map(|()| encoder.into_inner())
            }
            Family::Bzip2 => {
                let level = bzip2::Compression::new(level);
                let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), level);
                encoder.write_all(raw).and_then(|()| encoder.finish())
            }
            Family::Gzip => {
                let level = flate2::Compression::new(level);
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), level);
                encoder.write_all(raw).and_then(|()| encoder.finish())
            }
            Family::Snappy => Ok(snap::raw::Encoder::new().compress_vec(raw)?),
            Family::Zstd => zstd::bulk::compress(raw, level as i32),
        }
    }
}

/// Brotli's decoder stops at the end of the first stream. This one fails if anything follows that.
struct WholeBrotli<R: BufRead>(brotli::Decompressor<R>);

impl<R: BufRead> Read for WholeBrotli<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        // A second read at the end fails if the decoder's own buffer has bytes left.
        let is_at_end = len == 0 && !buffer.is_empty();
        if is_at_end && (self.0.read(buffer).is_err() || !self.0.get_mut().fill_buf()?.is_empty()) {
            return Err(io::Error::other("there is more after its end"));
        }
        Ok(len)
    }
}
