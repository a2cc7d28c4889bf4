//! Spreads work over threads, while the calling one answers interrupts.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use crate::error::{Error, INTERRUPT_INTERVAL, Interrupt, Result};

/// The threads for work that waits for a server.
pub const REQUESTS: usize = 16;

/// For work that one process does alone, as `shmstream._cluster._cpus.for_one_process` counts them.
pub fn cpus() -> usize {
    // Python reports a bad value.
    let chosen = std::env::var("SHMSTREAM_THREADS").ok().and_then(|text| text.trim().parse().ok());
    chosen.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from)
}

/// The results in order. The first failure stops the rest.
pub fn map<I: Sync, T: Send>(
    items: &[I],
    threads: usize,
    interrupt: Interrupt,
    work: impl Fn(&I, Interrupt) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let threads = threads.min(items.len());
    if threads < 2 {
        return items.iter().map(|item| work(item, interrupt)).collect();
    }
    let (next, is_stopped) = (&AtomicUsize::new(0), &AtomicBool::new(false));
    let (sender, receiver) = mpsc::channel();
    std::thread::scope(|scope| {
        for sender in std::iter::repeat_n(sender, threads) {
            let work = &work;
            scope.spawn(move || {
                let places = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
                for at in places.take_while(|&at| at < items.len() && !is_stopped.load(Relaxed)) {
                    let _ = sender.send((at, work(&items[at], &|| is_stopped.load(Relaxed))));
                }
            });
        }
        let mut results: Vec<_> = items.iter().map(|_| None).collect();
        let mut checked = Instant::now();
        let mut receive = || loop {
            match receiver.recv_timeout(INTERRUPT_INTERVAL) {
                Ok((at, result)) => results[at] = Some(result?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            if checked.elapsed() >= INTERRUPT_INTERVAL {
                checked = Instant::now();
                Error::check(interrupt)?;
            }
        };
        receive().inspect_err(|_: &Error| is_stopped.store(true, Relaxed))?;
        Ok(results.into_iter().flatten().collect())
    })
}
