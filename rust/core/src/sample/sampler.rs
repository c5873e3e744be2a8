//! The sampler as its user sees it: batches, perhaps from a thread that runs ahead, and priorities.

use std::sync::atomic::Ordering::Relaxed;

use super::batch::{Batch, Block};
use super::batches::{Batches, Supplier};
use super::ids::{self, PADDING, SOURCES};
use super::order::{Prioritized, SavedPriorities, weigh};
use super::prefetch::Prefetch;
use super::spec::{Input, OrderKind, Position, Spec, Stream};
use crate::error::fail;
use crate::source::{Source, with_view};
use crate::view::View;
use crate::{Result, os};

/// A batch below this size, from memory, takes less time than handing the GIL to another thread and getting it back.
const BRIEF_BYTES: usize = 1 << 20;

pub struct Sampler {
    batches: Batches,
    ahead: Option<Prefetch>,
    /// How often the sources had been cleared when that was last looked at.
    clears: u64,
}

impl Sampler {
    pub fn new(spec: Spec, inputs: Vec<Input>, stream: Stream) -> Result<Sampler> {
        Ok(Sampler { batches: Batches::new(spec, inputs, stream)?, ahead: None, clears: 0 })
    }

    /// The next batch, in `lent` if it is gathered now and fits. It has no windows if a pass ended without any.
    pub fn sample(&mut self, lent: Option<Block>) -> Result<Batch> {
        self.notice_clears();
        if let Some((batch, position)) = self.ahead.as_ref().and_then(Prefetch::next) {
            self.batches.position = position;
            return Ok(batch);
        }
        self.ahead = None;
        let batch = self.batches.next(lent)?;
        if self.batches.spec.prefetch > 0 && self.batches.can_run_ahead() {
            self.ahead = self.batches.hand_over().map(Prefetch::start);
        }
        Ok(batch)
    }

    /// See [`Batches::of`].
    pub fn gather(&mut self, step_ids: &[u64]) -> Result<Batch> {
        self.batches.of(step_ids)
    }

    /// See [`Batches::first_steps`].
    pub fn first_steps(&self, step_ids: Vec<u64>, length: usize) -> Result<Vec<u64>> {
        self.batches.first_steps(step_ids, length)
    }

    /// The batches that each of `ranks` has in a pass, if the order has passes.
    pub fn pass_length(&mut self, ranks: u64) -> Option<u64> {
        self.notice_clears();
        let Batches { suppliers, position, .. } = &mut self.batches;
        Some(suppliers[0].order.passes()?.length(position, ranks.max(1)))
    }

    /// The steps of the current pass, or of one that began now, as runs of a track, a first row and a count.
    pub fn pass_steps(&mut self) -> Vec<[u64; 3]> {
        self.notice_clears();
        let Batches { suppliers, position, .. } = &mut self.batches;
        suppliers[0].order.passes().map(|order| order.steps(position)).unwrap_or_default()
    }

    /// Makes what `pass_steps` gave the steps of the current pass over a ring.
    pub fn set_pass_steps(&mut self, runs: &[[u64; 3]]) -> Result<()> {
        self.ahead = None;
        let Batches { suppliers, position, .. } = &mut self.batches;
        suppliers[0].order.passes().map_or(Ok(()), |order| order.set_steps(position, runs))
    }

    /// Whether a column's dtype has changed any value by more than rounding.
    pub fn has_changed(&self, column: usize) -> bool {
        self.batches
            .suppliers
            .iter()
            .any(|supplier| supplier.filler.gather.changed.get(column).is_some_and(|it| it.load(Relaxed)))
    }

    /// Whether the next `sample` is expected to be over in microseconds.
    pub fn is_brief(&self) -> bool {
        let Batches { spec, suppliers, .. } = &self.batches;
        let cells = spec.shape.length().unwrap_or(u64::MAX).saturating_mul(spec.batch_size as u64);
        let brief = |Supplier { filler, .. }: &Supplier| {
            let decodes =
                filler.gather.blobs.iter().any(|&it| filler.source.layout().fields[it].picture_codec().is_some());
            !filler.warmth.is_cold() && !filler.window.needs_ending && !decodes
        };
        spec.prefetch == 0
            && spec.order != OrderKind::Blocks
            && cells.saturating_mul(suppliers[0].filler.gather.cell_size() as u64) < BRIEF_BYTES as u64
            && suppliers.iter().all(brief)
    }

    pub fn state(&mut self) -> (Stream, Position) {
        self.notice_clears();
        (self.batches.stream, self.batches.position)
    }

    pub fn seek(&mut self, stream: Stream, position: Position) -> Result<()> {
        if stream.rank >= stream.ranks || stream.workers == 0 || stream.ranks > 1 << 24 {
            fail!(Invalid, "state: expected a rank below the number of ranks, and a worker, got {stream:?}");
        }
        self.notice_clears();
        self.ahead = None;
        self.batches.seek(stream, position);
        Ok(())
    }

    /// How many ended episodes are too short for a slice, and how many have ended.
    pub fn left_out(&self) -> (u64, u64) {
        let mut counts = (0, 0);
        for Supplier { filler, .. } in &self.batches.suppliers {
            with_view!(&filler.source.view(), |view| filler.window.each_episode(
                view,
                |visit| view.spans(visit),
                |span, starts| {
                    if span.ended && span.first == span.origin {
                        let is_short = starts.is_empty() && !filler.window.steps(span).is_empty();
                        counts = (counts.0 + u64::from(is_short), counts.1 + 1);
                    }
                }
            ));
        }
        counts
    }

    /// Each source's priorities, or none if the order has none.
    fn priorities(&mut self) -> Vec<&mut Prioritized> {
        self.batches.suppliers.iter_mut().filter_map(|supplier| supplier.order.priorities()).collect()
    }

    pub fn set_beta(&mut self, beta: f64) {
        self.priorities().into_iter().for_each(|order| order.beta = beta);
    }

    /// Sets raw priorities, all or none. Padding, and the ids of steps that are gone, are ignored.
    pub fn update_priorities(&mut self, step_ids: &[u64], priorities: &mut [f64]) -> Result<()> {
        os::check_memory(step_ids.len().saturating_mul(16), "this many step ids")?;
        let namings: Vec<_> = self.batches.suppliers.iter().map(|it| it.filler.gather.naming).collect();
        let mut orders = self.priorities();
        let Some(first) = orders.first() else {
            fail!(Invalid, "update_priorities needs order=rs.Prioritized(); this sampler's order has no priorities");
        };
        weigh(priorities, first.alpha)?;
        if let Some(&id) = step_ids.iter().find(|&&id| id != PADDING && ids::source_of(id) >= orders.len()) {
            return Err(ids::unknown(id, SOURCES));
        }
        let mut located = Vec::new();
        for (number, order) in orders.iter_mut().enumerate() {
            let steps = step_ids.iter().copied().zip(priorities.iter().copied());
            let own = steps.filter(|&(id, _)| ids::source_of(id) == number);
            located.push(order.locate(own, Some(namings[number]))?);
        }
        orders.into_iter().zip(located).for_each(|(order, leaves)| order.update(&leaves));
        Ok(())
    }

    pub fn save_priorities(&mut self) -> Result<Vec<SavedPriorities>> {
        self.priorities().into_iter().map(Prioritized::save).collect()
    }

    /// Replaces all priorities, or none.
    pub fn load_priorities(&mut self, saved: &[SavedPriorities]) -> Result<()> {
        let orders = self.priorities();
        if saved.len() != orders.len() {
            fail!(Invalid, "state: expected priorities for {} sources, got {}", orders.len(), saved.len());
        }
        let loaded = orders.iter().zip(saved).map(|(order, saved)| order.with(saved)).collect::<Result<Vec<_>>>()?;
        orders.into_iter().zip(loaded).for_each(|(order, loaded)| *order = loaded);
        Ok(())
    }

    /// Clearing a source ends the pass over it, and spoils what was made ahead.
    fn notice_clears(&mut self) {
        let of = |supplier: &Supplier| if let Source::Ring(ring) = &supplier.filler.source { ring.clears() } else { 0 };
        let clears = self.batches.suppliers.iter().map(of).sum();
        if std::mem::replace(&mut self.clears, clears) != clears {
            self.ahead = None;
            let Batches { stream, position, spec: Spec { batch_size, .. }, .. } = self.batches;
            if position.taken > 0 && position.batches >= stream.workers {
                self.batches.seek(stream, position.next_pass(&stream, batch_size as u64));
            }
        }
    }
}
