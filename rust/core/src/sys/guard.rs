//! Turns SIGBUS on one of our mappings (a file that shrank, a failed disk read) into a flag.
//!
//! The handler swaps the whole mapping for zeros and marks it damaged, so the faulting copy runs to
//! its end and the reader then finds the mark. Any other SIGBUS goes to the previous handler.

use std::ffi::c_void;
use std::io;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use super::fork;

/// Linux's default limit on a process's mappings, rounded up.
const MAX_MAPPINGS: usize = 1 << 16;

struct Slot {
    /// The fork generation that uses the slot. Any other value means free.
    owner: AtomicU64,
    start: AtomicUsize,
    len: AtomicUsize,
    damaged: AtomicBool,
}

static SLOTS: [Slot; MAX_MAPPINGS] = [const {
    Slot {
        owner: AtomicU64::new(0),
        start: AtomicUsize::new(0),
        len: AtomicUsize::new(0),
        damaged: AtomicBool::new(false),
    }
}; MAX_MAPPINGS];
static NEXT_SLOT: AtomicUsize = AtomicUsize::new(0);
static PREVIOUS_HANDLER: AtomicPtr<libc::sigaction> = AtomicPtr::new(ptr::null_mut());

/// Makes the handler cover one address range, until dropped.
pub struct Guard(&'static Slot);

impl Guard {
    /// # Safety
    /// The range must be a whole mapping that outlives the guard and that no Rust reference covers,
    /// other than to atomics.
    pub unsafe fn new(start: *mut u8, len: usize) -> io::Result<Self> {
        install_sigbus_handler();
        let generation = fork::generation();
        let slot = (0..MAX_MAPPINGS)
            .map(|_| &SLOTS[NEXT_SLOT.fetch_add(1, Relaxed) % MAX_MAPPINGS])
            .find(|slot| slot.owner.swap(generation, SeqCst) != generation)
            .ok_or_else(|| io::Error::other("too many shards are mapped at once"))?;
        slot.len.store(0, SeqCst);
        slot.damaged.store(false, SeqCst);
        slot.start.store(start as usize, SeqCst);
        slot.len.store(len, SeqCst);
        Ok(Self(slot))
    }

    pub fn is_damaged(&self) -> bool {
        self.0.damaged.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.len.store(0, SeqCst);
        self.0.owner.store(0, SeqCst);
    }
}

/// Installs the handler unless it is in place. DataLoader workers and `faulthandler` replace it.
pub fn install_sigbus_handler() {
    let handler = on_bus_error as *const () as usize;
    // SAFETY: all zeros is a valid `sigaction`, and every pointer is to a live local. The previous
    // action is leaked, so the handler can read it at any time.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &raw mut current);
        if current.sa_sigaction != handler {
            PREVIOUS_HANDLER.store(Box::into_raw(Box::new(current)), SeqCst);
            let mut ours: libc::sigaction = std::mem::zeroed();
            ours.sa_sigaction = handler;
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &raw const ours, ptr::null_mut());
        }
    }
}

extern "C" fn on_bus_error(_: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: with SA_SIGINFO the kernel passes a valid `siginfo_t`.
    let (is_fault, address) = unsafe { ((*info).si_code > 0, (*info).si_addr() as usize) };
    if is_fault && zero_mapping_at(address) {
        return;
    }
    // Taking it ends the loop when the previous handler passes the signal back to us.
    let previous = PREVIOUS_HANDLER.swap(ptr::null_mut(), SeqCst);
    // SAFETY: these calls are async-signal-safe, and `previous` is null or a leaked action.
    unsafe {
        if previous.is_null() {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
        } else {
            libc::sigaction(libc::SIGBUS, previous, ptr::null_mut());
        }
        // A fault repeats by itself on return.
        if !is_fault {
            libc::raise(libc::SIGBUS);
        }
    }
}

fn zero_mapping_at(address: usize) -> bool {
    let generation = fork::generation();
    SLOTS.iter().any(|slot| {
        let (start, len) = (slot.start.load(SeqCst), slot.len.load(SeqCst));
        // Reading `start` again rejects a pair torn by a slot that is changing hands.
        let is_hit = address.wrapping_sub(start) < len
            && slot.owner.load(SeqCst) == generation
            && slot.start.load(SeqCst) == start;
        is_hit && {
            slot.damaged.store(true, SeqCst);
            let flags =
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the range is one of our mappings, kept alive by the faulting thread's borrow,
            // and `Guard::new` rules out references that the change of content would break.
            unsafe {
                libc::mmap(start as *mut c_void, len, access, flags, -1, 0) != libc::MAP_FAILED
            }
        }
    })
}
