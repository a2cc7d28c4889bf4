//! What this process is doing for each shard, so that a stalled pass can say what it waits for.

use std::sync::{Arc, Mutex};

use crate::sys::locked;

/// When several hold for one shard, the greatest says the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Opening,
    WaitingForOtherProcess,
    Hashing,
    Decoding,
    Downloading,
}

impl Activity {
    /// Completes a sentence that starts with the name of the shard's file.
    pub fn description(self) -> &'static str {
        match self {
            Self::Opening => "is being looked up and opened",
            Self::WaitingForOtherProcess => "is being downloaded or decoded by another process",
            Self::Hashing => "is being hashed",
            Self::Decoding => "is being read and decoded",
            Self::Downloading => "is being downloaded",
        }
    }
}

/// The activities that are under way, each with its shard's number.
#[derive(Clone, Default)]
pub struct Activities(Arc<Mutex<Vec<(u32, Activity)>>>);

/// Ends its activity when it is dropped.
pub struct ActivityGuard {
    activities: Activities,
    entry: (u32, Activity),
}

impl Activities {
    #[must_use]
    pub fn begin(&self, number: u32, activity: Activity) -> ActivityGuard {
        locked(&self.0).push((number, activity));
        ActivityGuard { activities: self.clone(), entry: (number, activity) }
    }

    pub fn of(&self, number: u32) -> Option<Activity> {
        locked(&self.0).iter().filter(|entry| entry.0 == number).map(|entry| entry.1).max()
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        let mut entries = locked(&self.activities.0);
        if let Some(at) = entries.iter().rposition(|entry| *entry == self.entry) {
            entries.swap_remove(at);
        }
    }
}
