//! Overlaps the round trips of many streams.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::error::{Error, Interrupt, Result};

const MAX_THREADS: usize = 16;
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// The results in order. The first failure stops the rest.
pub fn map<I: Sync, T: Send>(
    items: &[I],
    is_slow: impl Fn(&I) -> bool,
    interrupt: Interrupt,
    work: impl Fn(&I, Interrupt) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let threads = items.iter().filter(|item| is_slow(item)).count().min(MAX_THREADS);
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
        let mut receive = || loop {
            match receiver.recv_timeout(INTERRUPT_INTERVAL) {
                Ok((at, result)) => results[at] = Some(result?),
                Err(RecvTimeoutError::Timeout) => Error::check(interrupt)?,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        };
        receive().inspect_err(|_: &Error| is_stopped.store(true, Relaxed))?;
        Ok(results.into_iter().flatten().collect())
    })
}
