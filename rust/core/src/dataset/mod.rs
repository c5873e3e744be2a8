//! Append-only episodes in a folder of files. `docs/format.md` gives the bytes and the order of commits.

mod catalog;
pub mod committer;
pub mod description;
pub mod index;
pub mod name;
mod packing;
mod reader;
mod roster;
mod segment;
mod snapshot;
mod verify;
mod writer;

pub use description::Description;
pub use reader::Dataset;
pub use snapshot::{Pin, Snapshot};
pub use writer::{Seat, Writer};

/// The newest format that this library reads, and the one that it writes.
pub const VERSION: u32 = 1;
