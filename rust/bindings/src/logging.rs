//! Passes the core's log records to Python's `shmstream` logger.
//!
//! The core's threads never take the GIL, so their records wait in a queue for a thread that has it.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::prelude::*;
use shmstream_core::sys::fork::PerProcess;
use shmstream_core::sys::locked;

/// A line of code gives at most one warning in this time.
const QUIET_TIME: Duration = Duration::from_secs(30);
const MAX_QUEUED: usize = 1000;

static QUEUE: PerProcess<Mutex<Queue>> = PerProcess::new();
/// Spares each batch the lock.
static HAS_RECORDS: AtomicBool = AtomicBool::new(false);

/// A file and a line.
type Caller = (Option<&'static str>, Option<u32>);

#[derive(Default)]
struct Queue {
    /// Whether each is a warning, and its text.
    records: Vec<(bool, String)>,
    /// When each line last gave a warning, and how many it has held back since.
    warned: HashMap<Caller, (Instant, u64)>,
}

struct Queueing;

impl Log for Queueing {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // The libraries' own records may hold signed URLs.
        metadata.target().starts_with("shmstream")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (mut queue, is_warning) = (locked(QUEUE.get()), record.level() <= Level::Warn);
        let (caller, mut repeats) = ((record.file_static(), record.line()), String::new());
        if is_warning {
            match queue.warned.get_mut(&caller) {
                Some((last, held_back)) if last.elapsed() < QUIET_TIME => return *held_back += 1,
                Some((_, held_back @ 1..)) => repeats = format!(" (and {held_back} more like it)"),
                _ => {}
            }
            queue.warned.insert(caller, (Instant::now(), 0));
        }
        if queue.records.len() < MAX_QUEUED {
            queue.records.push((is_warning, format!("{}{repeats}", record.args())));
            HAS_RECORDS.store(true, Relaxed);
        }
    }

    fn flush(&self) {}
}

pub fn install() {
    if log::set_logger(&Queueing).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// What a thread does now and then while it waits for the core: it logs, and looks for Ctrl-C.
pub fn attend(py: Python) -> PyResult<()> {
    if HAS_RECORDS.load(Relaxed) && HAS_RECORDS.swap(false, Relaxed) {
        let records = std::mem::take(&mut locked(QUEUE.get()).records);
        let logging = py.import("shmstream._util._logging")?;
        for (is_warning, text) in records {
            logging.call_method1(if is_warning { "warn" } else { "inform" }, (text,))?;
        }
    }
    py.check_signals()
}
