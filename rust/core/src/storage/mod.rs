//! What the processes of a node share: each job's directories and pool, and the user's cache.

pub mod cache;
pub mod pool;
pub mod region;
pub mod workshop;
