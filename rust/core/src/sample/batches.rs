//! Makes one batch after another. What it draws depends only on the data, the stream and the position.

use rand::{RngExt, SeedableRng};

use super::batch::{Batch, Block, Spares};
use super::fill::Filler;
use super::gather::Gather;
use super::order::{self, Order, Rng, mix};
use super::spec::{Input, OrderKind, Position, Spec, Stream};
use super::window::Window;
use crate::Result;
use crate::error::fail;
use crate::view::STEP_ID_BITS;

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
        let most = if matches!(order, OrderKind::Epoch | OrderKind::Blocks) { 1 } else { 1 << (63 - STEP_ID_BITS) };
        if !(1..=most).contains(&inputs.len()) {
            fail!(Invalid, "source: expected 1 to {most} sources for this order, got {}", inputs.len());
        }
        let length = u128::from(shape.length().unwrap_or(1));
        if batch_size == 0 || length == 0 || n_step == 0 {
            fail!(Invalid, "expected a batch_size, a sequence_length and an n_step above 0");
        }
        let mut suppliers: Vec<Supplier> = Vec::new();
        for (number, Input { source, fraction, columns, required }) in (0u64..).zip(inputs) {
            let gather = Gather::new(source.layout(), columns, gamma, number << STEP_ID_BITS)?;
            if suppliers.first().is_some_and(|first| first.filler.gather.widths != gather.widths) {
                fail!(Invalid, "source: expected the same shapes from every source, got others from source {number}");
            }
            required.iter().try_for_each(|column| column.check(source.layout()))?;
            let window = Window::new(shape, n_step, &[&gather.columns[..], &required].concat(), source.layout());
            let rows = (batch_size as u128).saturating_mul(length * u128::from(window.history + window.ahead + 2));
            if rows > MAX_ROWS {
                fail!(
                    Invalid,
                    "batch_size: expected a batch that reads 1 to {MAX_ROWS} rows with its windows, got {rows}"
                );
            }
            let own = order::new(&spec, &source, window, &gather.blobs)?;
            let filler = Filler::new(source, window, gather, order != OrderKind::Blocks);
            suppliers.push(Supplier { order: own, filler, fraction });
        }
        Ok(Batches { spec, suppliers, stream, position: Position::default(), spares: Spares::default() })
    }

    pub fn can_run_ahead(&self) -> bool {
        self.suppliers.iter().all(|supplier| supplier.order.can_run_ahead(&self.position))
    }

    /// What makes the same batches as this would, for another thread.
    pub fn hand_over(&mut self) -> Option<Batches> {
        let supplier = |Supplier { order, filler, fraction }: &mut Supplier| {
            Some(Supplier { order: order.hand_over()?, filler: filler.clone(), fraction: *fraction })
        };
        let suppliers = self.suppliers.iter_mut().map(supplier).collect::<Option<_>>()?;
        Some(Batches { suppliers, spares: self.spares.clone(), ..*self })
    }

    pub fn seek(&mut self, stream: Stream, position: Position) {
        (self.stream, self.position) = (stream, position);
        self.suppliers.iter_mut().for_each(|supplier| supplier.order.seek());
    }

    /// The next batch. It has no windows if a pass ended without any. After an error, nothing has moved.
    pub fn next(&mut self, lent: Option<Block>) -> Result<Batch> {
        let (Stream { seed, salt, rank, worker, .. }, Position { batches, passes, .. }) = (self.stream, self.position);
        let rng = &mut Rng::seed_from_u64([salt, rank, worker, passes, batches].into_iter().fold(seed, mix));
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
        self.position = self.suppliers[0].order.advance(self.position);
        Ok(batch)
    }
}
