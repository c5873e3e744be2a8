//! Append-only episodes in a folder of files. `docs/format.md` gives the bytes and the order of commits.

pub mod annotation;
mod background;
mod catalog;
mod claim;
pub mod committer;
pub mod description;
mod ids;
pub mod index;
pub mod name;
mod packing;
#[allow(unsafe_code)]
mod reader;
mod replace;
pub mod replica;
mod roster;
mod segment;
mod snapshot;
mod verify;
mod writer;

pub use background::Background;
pub use claim::Claim;
pub use description::Description;
pub use name::is_own_file;
pub use reader::Dataset;
pub use replace::{follow, replace};
pub use snapshot::{Pin, Snapshot, cost_given};
pub use writer::Writer;
