//! One pass over a dataset: the feed gathers its chunks, and the ring's threads do so ahead of use.

pub mod feed;
pub mod fitting;
pub mod meter;
pub mod ring;
#[cfg(test)]
mod tests;
