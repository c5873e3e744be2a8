//! Makes one batch after another. What it draws depends only on the data, the stream and the position.

use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};

use super::batch::{Batch, Block, Pool};
use super::column::Column;
use super::draw::Draw;
use super::feed::Feed;
use super::gather::Plan;
use super::pass::Pass;
use super::priorities::Priorities;
use super::round::Filling;
use super::starts::Starts;
use super::tour::mix;
use super::window::{Shape, Window};
use crate::Result;
use crate::error::fail;
use crate::source::{Rng, STEP_ID_BITS, Source, with_view};

/// Rows of a batch are counted in 32 bits, and this leaves room for history and padding.
const MAX_ROWS: u128 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Uniform,
    Epoch,
    Blocks,
    Prioritized { alpha: f64 },
}

/// Which random numbers are used, and which part of a pass is taken.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Batches drawn, since the pass began if there are passes.
    pub batches: u64,
    /// Passes finished.
    pub passes: u64,
    /// Positions of this pass that are used up.
    pub taken: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Spec {
    pub batch_size: usize,
    pub order: Order,
    pub shape: Shape,
    pub n_step: u32,
    pub gamma: f64,
    pub frame_stack: u32,
    pub prefetch: usize,
}

/// One of a sampler's sources.
#[derive(Clone)]
pub struct Share {
    pub source: Source,
    /// Of each batch. The fractions of all sources add up to 1.
    pub fraction: f64,
    pub columns: Vec<Column>,
    /// Columns that are gathered elsewhere. Only steps that have them are drawn.
    pub required: Vec<Column>,
}

pub struct Part {
    pub feed: Feed,
    fraction: f64,
    /// A dataset's, which never change.
    starts: Option<Arc<Starts>>,
    pub priorities: Option<Priorities>,
}

pub struct Engine {
    pub spec: Spec,
    pub parts: Vec<Part>,
    pub stream: Stream,
    pub position: Position,
    pass: Option<Pass>,
    pool: Pool,
}

impl Stream {
    pub fn new(seed: u64) -> Stream {
        Stream { seed, salt: 0, rank: 0, ranks: 1, worker: 0, workers: 1 }
    }
}

impl Engine {
    pub fn new(spec: Spec, shares: Vec<Share>, stream: Stream) -> Result<Engine> {
        let Spec { batch_size, order, shape, n_step, frame_stack, gamma, .. } = spec;
        let length = u128::from(shape.length().unwrap_or(1));
        let rows = (batch_size as u128).saturating_mul(length * (u128::from(n_step) + u128::from(frame_stack) + 2));
        if batch_size == 0 || length == 0 || n_step == 0 || frame_stack == 0 || rows > MAX_ROWS {
            fail!(Invalid, "batch_size: expected a batch that reads 1 to {MAX_ROWS} rows with its windows, got {rows}");
        }
        let most = if matches!(order, Order::Epoch | Order::Blocks) { 1 } else { 1 << (63 - STEP_ID_BITS) };
        if !(1..=most).contains(&shares.len()) {
            fail!(Invalid, "source: expected 1 to {most} sources for this order, got {}", shares.len());
        }
        let mut parts: Vec<Part> = Vec::new();
        for (number, Share { source, fraction, columns, required }) in (0u64..).zip(shares) {
            let plan = Plan::new(source.layout(), columns, frame_stack, gamma, number << STEP_ID_BITS)?;
            if parts.first().is_some_and(|first| first.feed.plan.widths != plan.widths) {
                fail!(Invalid, "source: expected the same shapes from every source, got others from source {number}");
            }
            required.iter().try_for_each(|column| column.check(source.layout()))?;
            let window =
                Window::new(shape, n_step, frame_stack, &[&plan.columns[..], &required].concat(), source.layout());
            let (starts, priorities) = match (order, &source) {
                (Order::Prioritized { alpha }, _) => (None, Some(Priorities::new(&source, &window, alpha)?)),
                (_, Source::Dataset(dataset)) => (Some(Arc::new(Starts::of_dataset(&**dataset, &window))), None),
                (_, Source::Ring(_)) => (None, None),
            };
            parts.push(Part {
                feed: Feed::new(source, window, plan, order != Order::Blocks),
                fraction,
                starts,
                priorities,
            });
        }
        Ok(Engine { spec, parts, stream, position: Position::default(), pass: None, pool: Pool::default() })
    }

    /// An engine that draws what this one would, and takes over its pass. The order has no priorities.
    pub fn twin(&mut self) -> Engine {
        let twin = |Part { feed, fraction, starts, .. }: &Part| {
            let feed = Feed::new(feed.source.clone(), feed.window, feed.plan.clone(), self.spec.order != Order::Blocks);
            Part { feed, fraction: *fraction, starts: starts.clone(), priorities: None }
        };
        let parts = self.parts.iter().map(twin).collect();
        Engine { spec: self.spec.clone(), parts, pass: self.pass.take(), pool: self.pool.clone(), ..*self }
    }

    /// Whether the next batch is the same if it is made before it is asked for, but for a ring's newest steps.
    pub fn can_run_ahead(&self) -> bool {
        match self.spec.order {
            Order::Uniform => true,
            // A pass over a ring is of the steps that it has when the pass is asked for.
            Order::Epoch | Order::Blocks => self.parts[0].starts.is_some() || self.position.taken > 0,
            // It depends on the update that follows the last batch.
            Order::Prioritized { .. } => false,
        }
    }

    pub fn end_pass(&mut self) {
        (self.position, self.pass) = (Position { passes: self.position.passes + 1, ..Position::default() }, None);
    }

    pub fn seek(&mut self, stream: Stream, position: Position) {
        (self.stream, self.position, self.pass) = (stream, position, None);
    }

    /// The next batch. It has no windows if a pass ended without any. After an error, nothing has moved.
    pub fn draw(&mut self, beta: f64, lent: Option<Block>) -> Result<Batch> {
        let (Stream { seed, salt, rank, worker, .. }, Position { batches, passes, .. }) = (self.stream, self.position);
        let mut rng = Rng::seed_from_u64([salt, rank, worker, passes, batches].into_iter().fold(seed, mix));
        let (widths, length) = (&self.parts[0].feed.plan.widths, self.spec.shape.length().unwrap_or(0) as usize);
        let pool = self.pool.clone();
        let batch = Batch::new(widths, self.spec.batch_size, length, &pool, lent)?;
        let mut filling = Filling { batch, pool: &pool, lengths: Vec::new() };
        match self.spec.order {
            Order::Epoch | Order::Blocks => self.continue_pass(&mut rng, &mut filling)?,
            _ => self.draw_shares(&mut rng, beta, &mut filling)?,
        }
        // The longest episode may have been overwritten while it was read.
        if let Some(&longest) = filling.lengths.iter().max().filter(|&&longest| longest < filling.batch.length) {
            filling.batch.resize(&self.parts[0].feed.plan.widths, longest, &pool)?;
        }
        Ok(filling.batch)
    }

    /// Each source gives its fraction of the batch, rounded up or down at random so that the mean is exact.
    fn draw_shares(&mut self, rng: &mut Rng, beta: f64, filling: &mut Filling) -> Result<()> {
        let (size, last) = (self.spec.batch_size, self.parts.len() - 1);
        let (offset, mut so_far) = (rng.random::<f64>().clamp(1e-6, 1.0 - 1e-6), 0.0);
        for (number, part) in self.parts.iter_mut().enumerate() {
            so_far += part.fraction;
            let end = if number == last { size } else { ((so_far * size as f64 + offset) as usize).min(size) };
            let draw = match (&mut part.priorities, &part.starts) {
                (Some(priorities), _) => Draw::Weighted { priorities, beta },
                (None, Some(starts)) => Draw::Among(starts.clone()),
                (None, None) => Draw::Blind,
            };
            part.feed.fill(draw, rng, end.saturating_sub(filling.batch.windows), filling)?;
        }
        self.position.batches += 1;
        Ok(())
    }

    fn continue_pass(&mut self, rng: &mut Rng, filling: &mut Filling) -> Result<()> {
        let (Part { feed, starts, .. }, size) = (&mut self.parts[0], self.spec.batch_size as u64);
        let (in_blocks, position) = (self.spec.order == Order::Blocks, &mut self.position);
        let pass = match &mut self.pass {
            Some(pass) => pass,
            none => {
                let list = || Arc::new(with_view!(&feed.source, |view| Starts::list(view, &feed.window)));
                let starts = starts.clone().unwrap_or_else(list);
                if starts.count() == 0 {
                    fail!(Empty, "no step has all that the sampler needs");
                }
                none.insert(Pass::new(feed, starts, &self.stream, position.passes, in_blocks, size))
            }
        };
        let end = pass.positions.end;
        let mut next = pass.positions.start.saturating_add(position.taken).min(end);
        let kept_back = pass.batches.saturating_sub(position.batches + 1);
        let count = (end - next).saturating_sub(kept_back).clamp(1, size);
        if in_blocks && next < end {
            pass.read_ahead(feed, next);
        }
        let draw = Draw::Pass { starts: &pass.starts, tour: &mut pass.tour, next: &mut next, end };
        feed.fill(draw, rng, count as usize, filling)?;
        if next < end {
            (position.batches, position.taken) = (position.batches + 1, next - pass.positions.start);
        } else {
            self.end_pass();
        }
        Ok(())
    }
}
