//! How many bytes the files of a pool or a cache may take.

use std::io;

use super::region::Directory;
use crate::sys::memory;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Budget {
    /// The user's limit, as long as that leaves an eighth of the available space free.
    Bytes(u64),
    /// Half of the available space, and at most a quarter of the memory that the process may use.
    ShareOfMemory,
    /// A quarter of the available space.
    ShareOfDisk,
}

impl Budget {
    /// For files in `directory` that now take `used_bytes`. Those count as available, so that the
    /// budget does not shrink as it is used.
    pub fn measure(self, directory: &Directory, used_bytes: u64) -> io::Result<u64> {
        let stats = rustix::fs::fstatvfs(directory)?;
        let available = stats.f_bavail.saturating_mul(stats.f_frsize).saturating_add(used_bytes);
        Ok(match self {
            Self::Bytes(limit) => limit.min(available - available / 8),
            Self::ShareOfDisk => available / 4,
            Self::ShareOfMemory => {
                (available / 2).min(memory::available_bytes().saturating_add(used_bytes) / 4)
            }
        })
    }
}

/// A budget's leading bits, so that processes that measure it at about the same time agree.
pub fn rounded_down(bytes: u64) -> u64 {
    let low_bits = bytes.checked_ilog2().unwrap_or(0).saturating_sub(3);
    bytes >> low_bits << low_bits
}
