//! Batches from any source. An *order* chooses steps, a *window* lies around each, and each *column* reads some of its
//! rows into one array.
//!
//! `fill` is the one loop: it has `pick` turn an order's proposals into rows, and `gather` copy from them.

#[allow(unsafe_code)]
mod batch;
mod batches;
mod column;
mod fill;
mod gather;
mod goals;
mod ids;
pub mod order;
mod pick;
mod prefetch;
mod read;
mod sampler;
mod spec;
mod statistics;
mod window;

pub use batch::{Batch, Block};
pub use column::{Anchor, Around, Column, Pad, Property, Reads, Value};
pub use goals::Goal;
pub use ids::own_ids;
pub use order::SavedPriorities;
pub use read::read;
pub use sampler::Sampler;
pub use spec::{Input, OrderKind, Position, Spec, Stream};
pub use statistics::{Moments, statistics};
pub use window::Shape;
