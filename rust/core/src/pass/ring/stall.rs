//! Notices that the consumer has waited long for one chunk.

use std::time::Duration;

const FIRST_WARNING: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct StallTimer {
    chunk: u64,
    waited: Duration,
    warnings: u32,
}

impl StallTimer {
    /// Adds a wait for the chunk. Gives their total when a warning is due, which is after 30 s and
    /// then whenever the total has doubled.
    pub fn add(&mut self, chunk: u64, wait: Duration) -> Option<Duration> {
        if chunk != self.chunk {
            *self = Self { chunk, ..Self::default() };
        }
        self.waited += wait;
        let is_due = self.waited > FIRST_WARNING * 2u32.saturating_pow(self.warnings);
        self.warnings += u32::from(is_due);
        is_due.then_some(self.waited)
    }
}
