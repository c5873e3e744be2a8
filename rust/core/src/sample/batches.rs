//! Makes one batch after another. What it draws depends only on the data, the stream and the position.

use rand::{RngExt, SeedableRng};

use super::batch::{Batch, Block, Spares};
use super::fill::Filler;
use super::gather::Gather;
use super::ids::{self, Naming, SOURCES};
use super::order::{self, Given, Order, Rng, mix};
use super::spec::{Input, OrderKind, Position, Spec, Stream};
use super::window::{Shape, Window};
use crate::error::fail;
use crate::source::with_view;
use crate::view::{STEP_ID_BITS, Spot, View};
use crate::{Result, os};

/// Rows of a batch are counted in 32 bits, and this leaves room for history and padding.
const MAX_ROWS: u128 = 1 << 30;

/// How one source's windows get into the batches.
pub struct Supplier {
    pub order: Box<dyn Order>,
    pub filler: Filler,
    fraction: f64,
}

pub struct Batches {
    pub spec: Spec,
    pub suppliers: Vec<Supplier>,
    pub stream: Stream,
    pub position: Position,
    spares: Spares,
}

impl Batches {
    pub fn new(spec: Spec, inputs: Vec<Input>, stream: Stream) -> Result<Batches> {
        let Spec { batch_size, order, shape, n_step, gamma, .. } = spec;
        let most = if spec.has_passes() { 1 } else { 1 << (63 - STEP_ID_BITS) };
        if !(1..=most).contains(&inputs.len()) {
            fail!(Invalid, "source: expected 1 to {most} sources for this order, got {}", inputs.len());
        }
        let length = u128::from(shape.length().unwrap_or(1));
        if batch_size == 0 || length == 0 || n_step == 0 || spec.stride == 0 {
            fail!(Invalid, "expected a batch_size, a sequence_length, an n_step and a stride above 0");
        }
        if spec.include_final && !spec.goals.is_empty() {
            fail!(Invalid, "a final observation has no goal");
        }
        let mut suppliers: Vec<Supplier> = Vec::new();
        let namings = Naming::of_sources(&inputs.iter().map(|input| &input.source).collect::<Vec<_>>());
        for (number, Input { source, fraction, columns, required }) in inputs.into_iter().enumerate() {
            let gather = Gather::new(source.layout(), columns, gamma, namings[number])?;
            if suppliers.first().is_some_and(|first| first.filler.gather.widths != gather.widths) {
                fail!(Invalid, "source: expected the same shapes from every source, got others from source {number}");
            }
            if gather.columns.iter().any(|column| column.goal.is_some_and(|goal| goal >= spec.goals.len())) {
                fail!(Invalid, "a column names a goal that the sampler does not have");
            }
            required.iter().try_for_each(|column| column.check(source.layout()))?;
            let window = Window::new(&spec, &[&gather.columns[..], &required].concat(), source.layout());
            let rows = (batch_size as u128).saturating_mul(length * u128::from(window.history + window.ahead + 2));
            if rows > MAX_ROWS {
                fail!(
                    Invalid,
                    "batch_size: expected a batch that reads 1 to {MAX_ROWS} rows with its windows, got {rows}"
                );
            }
            let own = order::new(&spec, &source, window, &gather.blobs)?;
            let filler = Filler::new(source, window, gather, &spec.goals, order != OrderKind::Blocks);
            suppliers.push(Supplier { order: own, filler, fraction });
        }
        Ok(Batches { spec, suppliers, stream, position: Position::default(), spares: Spares::default() })
    }

    pub fn can_run_ahead(&self) -> bool {
        self.suppliers.iter().all(|supplier| supplier.order.can_run_ahead())
    }

    /// What makes the same batches as this would, for another thread.
    pub fn hand_over(&mut self) -> Option<Batches> {
        let supplier = |Supplier { order, filler, fraction }: &mut Supplier| {
            Some(Supplier { order: order.hand_over()?, filler: filler.clone(), fraction: *fraction })
        };
        let suppliers = self.suppliers.iter_mut().map(supplier).collect::<Option<_>>()?;
        Some(Batches { suppliers, spec: self.spec.clone(), spares: self.spares.clone(), ..*self })
    }

    pub fn seek(&mut self, stream: Stream, position: Position) {
        (self.stream, self.position) = (stream, position);
        self.suppliers.iter_mut().for_each(|supplier| supplier.order.seek(&position));
    }

    /// The next batch. It has no windows if a pass ended without any. After an error, nothing has moved.
    pub fn next(&mut self, lent: Option<Block>) -> Result<Batch> {
        let (Stream { seed, salt, rank, .. }, Position { batches, passes, .. }) = (self.stream, self.position);
        let rng = &mut Rng::seed_from_u64([salt, rank, 0, passes, batches].into_iter().fold(seed, mix));
        let (size, length) = (self.spec.batch_size, self.spec.shape.length().unwrap_or(0) as usize);
        let mut batch = Batch::new(&self.suppliers[0].filler.gather.widths, size, length, &self.spares, lent)?;
        // Each source gives its fraction of the batch, rounded up or down at random so that the mean is exact.
        let (offset, last, mut so_far) = (rng.random::<f64>().clamp(1e-6, 1.0 - 1e-6), self.suppliers.len() - 1, 0.0);
        for (number, Supplier { order, filler, fraction }) in self.suppliers.iter_mut().enumerate() {
            so_far += *fraction;
            let end = if number == last { size } else { ((so_far * size as f64 + offset) as usize).min(size) };
            let (draw, count) = order.begin(&self.stream, &self.position, end.saturating_sub(batch.windows))?;
            filler.fill(draw, rng, count, &mut batch)?;
        }
        // The longest episode may have been overwritten while it was read.
        if let Some(&longest) = batch.lengths.iter().max().filter(|&&longest| longest < batch.length) {
            batch.resize(&self.suppliers[0].filler.gather.widths, longest)?;
        }
        if self.suppliers.len() > 1 {
            batch.shuffle(rng);
        }
        if self.spec.drop_last && batch.windows < size {
            batch.windows = 0;
        }
        self.position = self.suppliers[0].order.advance(&self.stream, self.position);
        Ok(batch)
    }

    /// The id of the first step of each slice, from the ids of all their cells.
    pub fn first_steps(&self, mut step_ids: Vec<u64>, length: usize) -> Result<Vec<u64>> {
        let slices = step_ids.len() / length.max(1);
        for slice in 0..slices {
            let first = step_ids[slice * length];
            if length > 1 && !self.can_follow(first, step_ids[slice * length + 1]) {
                fail!(
                    Invalid,
                    "step_id: expected a slice in each row, as batches have them, got other ids in row {slice}"
                );
            }
            step_ids[slice] = first;
        }
        step_ids.truncate(slices);
        Ok(step_ids)
    }

    /// Whether a slice can begin with these two ids. One that crosses into the next episode does so from a last step.
    fn can_follow(&self, first: u64, second: u64) -> bool {
        let Some(Supplier { filler, .. }) = self.suppliers.get(ids::source_of(first)) else { return true };
        let naming = filler.gather.naming;
        if second == ids::PADDING || second == naming.id(naming.own(first) + 1) {
            return true;
        }
        matches!(self.spec.shape, Shape::Cross(_))
            && with_view!(&filler.source.view(), |view| {
                let Ok(spot) = naming.spot(view, first) else { return true };
                // A step that was overwritten meanwhile may have shown any span.
                view.span(spot, 2).is_none_or(|span| span.last == spot.at + 1) || !view.intact(spot)
            })
    }

    /// The batch whose windows start at these steps. Nothing moves, and the same steps get the same goals.
    pub fn of(&mut self, step_ids: &[u64]) -> Result<Batch> {
        let rng = &mut Rng::seed_from_u64(step_ids.iter().copied().fold(self.stream.seed, mix));
        let length = self.spec.shape.length().unwrap_or(0) as usize;
        let mut batch =
            Batch::new(&self.suppliers[0].filler.gather.widths, step_ids.len(), length, &self.spares, None)?;
        // The spots, and the lengths of whole episodes.
        os::check_memory(step_ids.len().saturating_mul(2 * size_of::<Spot>()), "this many step ids")?;
        for ids in step_ids.chunk_by(|&a, &b| ids::source_of(a) == ids::source_of(b)) {
            let Some(Supplier { order, filler, .. }) = self.suppliers.get_mut(ids::source_of(ids[0])) else {
                return Err(ids::unknown(ids[0], SOURCES));
            };
            let (source, naming) = (filler.source.clone(), filler.gather.naming);
            let mut spots = Vec::with_capacity(ids.len());
            with_view!(&source.view(), |view| for &id in ids {
                spots.push(naming.spot(view, id)?);
            });
            let mut priorities = order.priorities();
            priorities.iter_mut().for_each(|order| order.catch_up());
            let (mut given, end) = (Given { spots: &spots, priorities, rejected: None }, batch.windows + ids.len());
            filler.fill(&mut given, rng, ids.len(), &mut batch)?;
            if let Some(spot) = given.rejected {
                let id = naming.id(with_view!(&source.view(), |view| view.step_id(spot)));
                fail!(Empty, "step_id: step {id} was overwritten, or does not have all that the sampler needs");
            } else if batch.windows < end {
                fail!(Empty, "step_id: some of the steps were overwritten while they were read");
            }
        }
        Ok(batch)
    }
}
