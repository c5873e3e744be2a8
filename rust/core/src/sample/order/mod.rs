//! Which steps are drawn. An order is one file that implements [`Order`], and one line in [`new`].

mod blocks;
#[allow(unsafe_code)]
mod descent;
mod eligible;
mod epoch;
mod given;
mod permutation;
mod powers;
mod prioritized;
pub mod sum_tree;
mod uniform;

use std::ops::Range;

pub(super) use given::Given;
pub(super) use permutation::{mix, part};
pub use prioritized::SavedPriorities;
pub(super) use prioritized::{Prioritized, weigh};

use super::spec::{OrderKind, Position, Spec, Stream};
use super::window::Window;
use crate::source::{AnyView, Source};
use crate::view::Spot;
use crate::{Error, Result};

pub(super) type Rng = rand_xoshiro::Xoshiro256PlusPlus;

/// One source's order, from batch to batch.
pub(super) trait Order: Send {
    /// Begins the batch at `position`, of which `wanted` windows are to come from here. It may be fewer.
    fn begin(&mut self, stream: &Stream, position: &Position, wanted: usize) -> Result<(&mut dyn Draw, usize)>;

    /// The position after the batch that began at `position`, now that it is complete.
    fn advance(&mut self, stream: &Stream, position: Position) -> Position {
        Position { batches: position.batches.wrapping_add(stream.workers), ..position }
    }

    /// The next batch is at `position`, which may be anywhere.
    fn seek(&mut self, _position: &Position) {}

    /// Whether the next batch is the same if it is made before it is asked for, but for a ring's newest steps.
    fn can_run_ahead(&self) -> bool;

    /// An order that goes on from here in its place, on another thread.
    fn hand_over(&mut self) -> Option<Box<dyn Order>>;

    fn passes(&mut self) -> Option<&mut epoch::Epoch> {
        None
    }

    fn priorities(&mut self) -> Option<&mut Prioritized> {
        None
    }
}

/// The steps of one batch.
pub(super) trait Draw: Send {
    /// Adds `count` steps to `spots`, which is empty, or as many as there are. `numbers` is empty room to work in.
    fn propose(&mut self, view: &AnyView, rng: &mut Rng, count: usize, numbers: &mut Vec<u64>, spots: &mut Vec<Spot>);

    /// No window can start at a step that was proposed.
    fn reject(&mut self, _view: &AnyView, _spot: Spot) {}

    /// Nothing was `proposed`, or most proposals are rejected. Returns whether to go on proposing.
    fn persist(&mut self, _view: &AnyView, proposed: bool) -> bool {
        proposed
    }

    /// A round has found no window. Returns whether to try another, or to leave the batch short.
    fn recover(&mut self) -> Result<bool>;

    /// Adds each step's importance weight, if this order has any.
    fn weigh(&self, _view: &AnyView, _spots: &[Spot], _weights: &mut Vec<f64>) {}

    /// Independent draws for these stretches of the batch, if it can be divided. This one is then used up.
    fn split(&mut self, _parts: &[Range<u64>]) -> Option<Vec<Box<dyn Draw>>> {
        None
    }
}

/// `blobs` are the fields outside the row that will be read.
pub(super) fn new(spec: &Spec, source: &Source, window: Window, blobs: &[usize]) -> Result<Box<dyn Order>> {
    Ok(match spec.order {
        OrderKind::Uniform => Box::new(uniform::Uniform::new(source, window)),
        OrderKind::Epoch | OrderKind::Sequential => Box::new(epoch::Epoch::new(spec, source, window, None)),
        OrderKind::Blocks => Box::new(epoch::Epoch::new(spec, source, window, Some(blocks::Blocks::new(blobs)))),
        OrderKind::Prioritized { alpha } => Box::new(Prioritized::new(source, window, alpha)?),
    })
}

fn nothing_to_draw() -> Error {
    Error::Empty("no step has all that the sampler needs".into())
}
