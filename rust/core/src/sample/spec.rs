//! What a sampler is asked for, and where it is.

use super::column::Column;
use super::goals::Goal;
use super::window::Shape;
use crate::source::Source;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OrderKind {
    Uniform,
    Epoch,
    Blocks,
    Sequential,
    Prioritized { alpha: f64 },
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub batch_size: usize,
    pub order: OrderKind,
    pub shape: Shape,
    pub n_step: u32,
    pub gamma: f64,
    pub prefetch: usize,
    /// Windows start only at timesteps that are multiples of this.
    pub stride: u32,
    /// In a slice, an episode's final observation is one more cell.
    pub include_final: bool,
    pub drop_last: bool,
    pub goals: Vec<Goal>,
}

impl Spec {
    pub fn new(batch_size: usize, order: OrderKind, shape: Shape) -> Spec {
        let (n_step, gamma, prefetch, stride, include_final, drop_last) = (1, 1.0, 0, 1, false, false);
        Spec { batch_size, order, shape, n_step, gamma, prefetch, stride, include_final, drop_last, goals: Vec::new() }
    }

    pub fn has_passes(&self) -> bool {
        matches!(self.order, OrderKind::Epoch | OrderKind::Blocks | OrderKind::Sequential)
    }
}

/// One of a sampler's sources.
#[derive(Clone)]
pub struct Input {
    pub source: Source,
    /// Of each batch. The fractions of all sources add up to 1.
    pub fraction: f64,
    pub columns: Vec<Column>,
    /// Columns that are gathered elsewhere, such as on a device. Only steps that have them are drawn.
    pub required: Vec<Column>,
}

/// Which random numbers are used, and which part of a pass is taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stream {
    /// Ranks that share a seed split each pass without overlap, whatever their salts.
    pub seed: u64,
    /// Shuffles a rank's part.
    pub salt: u64,
    pub rank: u64,
    pub ranks: u64,
    /// So many copies take turns: after a batch, each skips the others'.
    pub workers: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    /// Batches drawn, since the pass began if there are passes.
    pub batches: u64,
    /// Passes finished.
    pub passes: u64,
    /// Positions of this pass that are used up.
    pub taken: u64,
}

impl Stream {
    pub fn new(seed: u64) -> Stream {
        Stream { seed, salt: 0, rank: 0, ranks: 1, workers: 1 }
    }
}

impl Position {
    /// The start of a batch of a pass in which all batches before it were full.
    pub fn at(passes: u64, batches: u64, batch_size: u64) -> Position {
        Position { batches, passes, taken: batches.saturating_mul(batch_size) }
    }

    /// This worker's first batch of the next pass.
    pub fn next_pass(self, stream: &Stream, batch_size: u64) -> Position {
        Position::at(self.passes.wrapping_add(1), self.batches % stream.workers, batch_size)
    }
}
