//! What a sampler is asked for, and where it is.

use super::column::Column;
use super::window::Shape;
use crate::source::Source;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OrderKind {
    Uniform,
    Epoch,
    Blocks,
    Prioritized { alpha: f64 },
}

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub batch_size: usize,
    pub order: OrderKind,
    pub shape: Shape,
    pub n_step: u32,
    pub gamma: f64,
    pub prefetch: usize,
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
    /// Workers of one rank that share a salt split its part without overlap.
    pub salt: u64,
    pub rank: u64,
    pub ranks: u64,
    pub worker: u64,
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
        Stream { seed, salt: 0, rank: 0, ranks: 1, worker: 0, workers: 1 }
    }
}

impl Position {
    pub fn next_pass(self) -> Position {
        Position { passes: self.passes + 1, ..Position::default() }
    }
}
