//! Mappings of files that others may change or shrink. Bytes leave them only by copying.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::fork::{self, Owned};
use super::guard::Guard;
pub use super::guard::install_sigbus_handler;
use super::lock::LockFile;

/// The kernel cuts a longer request down to a limit of the device's, which may be as low as this.
const READ_AHEAD_BYTES: usize = 128 << 10;

/// A mapping that survives SIGBUS, and that a forked child neither inherits nor unmaps.
struct Mapped {
    start: *mut u8,
    len: usize,
    /// In this order, so that the guard goes before the address range is given up.
    parts: Owned<(Guard, MmapRaw)>,
}

// SAFETY: the pointer is to a mapping that `parts` owns, and access is by copies and atomics.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Mapped {
    fn new(map: impl FnOnce() -> io::Result<MmapRaw>) -> io::Result<Self> {
        let raw = {
            // A child that inherited the mapping would keep the file's locks alive.
            let _no_fork = fork::block_forks();
            let raw = map()?;
            raw.advise(Advice::DontFork)?;
            raw
        };
        let (start, len) = (raw.as_mut_ptr(), raw.len());
        // SAFETY: `parts` drops the guard first, and this module lends only atomics from the range.
        let guard = unsafe { Guard::new(start, len) }?;
        Ok(Self { start, len, parts: Owned::new((guard, raw)) })
    }
}

/// The bytes of a shard. A forked child has no mapping behind them, so keep them in `Owned` or
/// `PerProcess` state.
pub struct Bytes {
    start: *const u8,
    len: usize,
    backing: Backing,
}

enum Backing {
    Private {
        _bytes: Vec<u8>,
    },
    /// A file that is truncated inside its last page raises no signal: the rest of that page reads
    /// as zeros. To notice that, `sentinel` has the position and value of the page's last byte that
    /// is not zero.
    File {
        mapped: Mapped,
        sentinel: (usize, u8),
        is_paged: AtomicBool,
        _descriptor: Option<LockFile>,
    },
}

// SAFETY: the pointer is into `backing`, which is only read.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            start: bytes.as_ptr(),
            len: bytes.len(),
            backing: Backing::Private { _bytes: bytes },
        }
    }
}

impl Bytes {
    /// Maps a file, and keeps its locks until dropped.
    pub fn map_locked(file: LockFile, len: usize) -> io::Result<Self> {
        let mut bytes = Self::map(file.file(), 0..len)?;
        if let Backing::File { _descriptor, .. } = &mut bytes.backing {
            *_descriptor = file.kept_if_mapping_is_not_enough();
        }
        Ok(bytes)
    }

    pub fn map(file: &File, range: std::ops::Range<usize>) -> io::Result<Self> {
        let page_of = |at: usize| at / rustix::param::page_size() * rustix::param::page_size();
        let (offset, tail_start) = (page_of(range.start), page_of(range.end.saturating_sub(1)));
        let mut tail = vec![0; if range.is_empty() { 0 } else { range.end - tail_start }];
        std::os::unix::fs::FileExt::read_exact_at(file, &mut tail, tail_start as u64)?;
        let at = tail.iter().rposition(|&byte| byte != 0).unwrap_or(0);
        let value = *tail.get(at).ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut options = MmapOptions::new();
        options.offset(offset as u64).len(range.end - offset);
        let mapped = Mapped::new(|| options.map_raw_read_only(file))?;
        Ok(Self {
            start: mapped.start.wrapping_add(range.start - offset),
            len: range.len(),
            backing: Backing::File {
                mapped,
                sentinel: (tail_start - offset + at, value),
                is_paged: AtomicBool::new(false),
                _descriptor: None,
            },
        })
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// From now on, a page fault reads only its own page, and the rest is for [`Bytes::read_ahead`].
    pub fn begin_paging(&self) {
        if let Backing::File { mapped, is_paged, .. } = &self.backing
            && !is_paged.swap(true, Ordering::Relaxed)
        {
            mapped.parts.get().inspect(|(_, raw)| drop(raw.advise(Advice::Random)));
        }
    }

    #[inline]
    pub fn is_paged(&self) -> bool {
        matches!(&self.backing, Backing::File { is_paged, .. } if is_paged.load(Ordering::Relaxed))
    }

    /// Has the kernel start to read what it lacks of the range, as far as the bytes go.
    pub fn read_ahead(&self, range: std::ops::Range<usize>) {
        let Backing::File { mapped, .. } = &self.backing else { return };
        let Some((_, raw)) = mapped.parts.get() else { return };
        let skipped = self.start.addr() - mapped.start.addr();
        let start = skipped + range.start.min(self.len);
        let end = skipped + range.end.min(self.len);
        for at in (start - start % rustix::param::page_size()..end).step_by(READ_AHEAD_BYTES) {
            let _ = raw.advise_range(Advice::WillNeed, at, READ_AHEAD_BYTES.min(end - at));
        }
    }

    /// Whether everything copied so far was the file's real content. Ask after copying.
    pub fn is_intact(&self) -> bool {
        let Backing::File { mapped, sentinel: (at, value), .. } = &self.backing else {
            return true;
        };
        let Some((guard, _)) = mapped.parts.get() else { return false };
        // Keeps the caller's copies ahead of the checks.
        fence(Ordering::Acquire);
        // SAFETY: `at` is inside the mapping, and a fault is absorbed by the guard.
        let found = unsafe { mapped.start.add(*at).read_volatile() };
        fence(Ordering::Acquire);
        found == *value && !guard.is_damaged()
    }

    /// Fills `out` from position `at`, or returns `None` if that runs past the end.
    #[inline]
    pub fn copy_uninit(&self, at: usize, out: &mut [MaybeUninit<u8>]) -> Option<()> {
        // SAFETY: `out` is writable for its length.
        unsafe { self.copy_raw(at, out.as_mut_ptr().cast(), out.len()) }
    }

    #[inline]
    pub fn copy(&self, at: usize, out: &mut [u8]) -> Option<()> {
        // SAFETY: `out` is writable for its length.
        unsafe { self.copy_raw(at, out.as_mut_ptr(), out.len()) }
    }

    #[inline]
    pub fn array<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        let mut out = [0; N];
        self.copy(at, &mut out).map(|()| out)
    }

    #[inline]
    pub fn u32_at(&self, at: usize) -> Option<usize> {
        self.array(at).map(|bytes| u32::from_le_bytes(bytes) as usize)
    }

    /// Ask [`Bytes::is_intact`] after reading.
    pub fn reader(&self) -> impl io::Read {
        struct Reader<'a>(&'a Bytes, usize);
        impl io::Read for Reader<'_> {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                let len = buffer.len().min(self.0.len - self.1);
                self.0.copy(self.1, &mut buffer[..len]);
                self.1 += len;
                Ok(len)
            }
        }
        install_sigbus_handler();
        Reader(self, 0)
    }

    /// Starts loading the cache line at `at`, so that the misses of a batch overlap.
    #[inline]
    pub fn prefetch(&self, at: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.start.wrapping_add(at).cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = at;
    }

    /// # Safety
    /// `out` must be writable for `len` bytes.
    #[inline]
    unsafe fn copy_raw(&self, at: usize, out: *mut u8, len: usize) -> Option<()> {
        (at.checked_add(len)? <= self.len).then(|| {
            // SAFETY: the source range was just checked, and nothing writable aliases it. Whatever
            // another process does to the file changes only which bytes arrive.
            unsafe { out.copy_from_nonoverlapping(self.start.add(at), len) }
        })
    }
}

/// Hands the heap's free memory back to the kernel.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that the allocator holds as free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Counters that the processes of a job share through a file.
pub struct Counters(Mapped);

impl Counters {
    pub fn map(file: &File, count: usize) -> io::Result<Self> {
        Mapped::new(|| MmapOptions::new().len(count * size_of::<u64>()).map_raw(file)).map(Self)
    }

    pub fn get(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.0.len / size_of::<u64>() && self.0.parts.get().is_some());
        // SAFETY: the counter is in bounds of a page-aligned mapping of this process, which lives
        // as long as `self`, and every process writes it atomically.
        unsafe { AtomicU64::from_ptr(self.0.start.cast::<u64>().add(index)) }
    }
}
