//! Batches from any source: pick steps (the order), lay a window round each, and gather the columns.

mod batch;
mod cells;
mod column;
mod descent;
mod draw;
mod engine;
mod feed;
mod fill;
mod gather;
mod interior;
mod large;
mod paging;
mod pass;
mod powers;
mod priorities;
mod probes;
mod read;
mod round;
mod sampler;
mod starts;
mod statistics;
mod threads;
mod tour;
pub mod tree;
mod window;

pub use batch::{Batch, Block};
pub use column::{Column, Tap, Value};
pub use engine::{Order, Position, Share, Spec, Stream};
pub use priorities::SavedPriorities;
pub use read::read;
pub use sampler::Sampler;
pub use statistics::{Moments, statistics};
pub use threads::dismiss_helpers;
pub use window::Shape;
