//! The core of shmstream. Each module imports only those above it:
//!
//! - `error`, `sys`, `parallel`, `io`: errors, calls to Linux, threads, and work on plain bytes.
//! - `source`: where a dataset's files come from.
//! - `layout`: what a column holds, and where its values are in a shard.
//! - `storage`: the decoded shards that a node's processes share, in memory and on disk.
//! - `format`: how each kind of dataset is listed, and rewritten in a layout.
//! - `order`: which sample comes where.
//! - `catalog`: a dataset's streams and shards, numbered as one list.
//! - `shards`: making shards ready to read, and checking them.
//! - `column`: which columns are read, and what is done to their values.
//! - `batch`: gathering samples into one buffer per column.
//! - `pass`: one pass over a dataset, and the threads that work ahead of its consumer.
//! - `dataset`: the entry point.

pub mod batch;
pub mod catalog;
pub mod column;
pub mod dataset;
mod error;
pub mod format;
pub mod io;
pub mod layout;
pub mod order;
pub mod parallel;
pub mod pass;
mod shards;
pub mod source;
pub mod storage;
pub mod sys;

pub use error::{Error, INTERRUPT_INTERVAL, Interrupt, Kind as ErrorKind, Result};
