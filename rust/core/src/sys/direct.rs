//! Reads a file past the page cache, so that what is in memory stays there.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::OFlags;

/// Positions, lengths and addresses must be multiples of the device's block size.
const ALIGNMENT: usize = 4096;

pub struct DirectReader {
    file: File,
    buffer: Vec<u8>,
}

impl DirectReader {
    /// It reads `piece_bytes` at a time, which is a multiple of 4,096. Some file systems refuse.
    pub fn new(file: File, piece_bytes: usize) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&file, OFlags::DIRECT)?;
        Ok(Self { file, buffer: vec![0; piece_bytes + ALIGNMENT] })
    }

    /// The piece at a multiple of the piece's size, as far as the file goes.
    pub fn read(&mut self, at: u64) -> io::Result<&[u8]> {
        let (start, len) =
            (self.buffer.as_ptr().align_offset(ALIGNMENT), self.buffer.len() - ALIGNMENT);
        let piece = &mut self.buffer[start..][..len];
        self.file.read_at(piece, at).map(|len| &piece[..len])
    }
}
