//! Each step once in a pass, which ranks and workers divide among them.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::Blocks;
use super::eligible::Eligible;
use super::permutation::{Shuffle, mix, part};
use super::{Draw, Order, Rng, nothing_to_draw};
use crate::Result;
use crate::sample::spec::{Position, Stream};
use crate::sample::window::Window;
use crate::source::{AnyView, Source};
use crate::view::Spot;

pub struct Epoch {
    source: Source,
    window: Window,
    /// A dataset's steps. Those of a ring are listed for each pass.
    fixed: Option<Arc<Eligible>>,
    blocks: Option<Blocks>,
    pass: Option<Pass>,
}

#[derive(Clone)]
struct Pass {
    eligible: Arc<Eligible>,
    shuffle: Shuffle,
    /// The positions of the shuffle that are this worker's, and the first that is left.
    positions: Range<u64>,
    next: u64,
    /// Every rank cuts its positions into this many batches, so that none is left waiting for another's step.
    batches: u64,
    /// No step of it can be overwritten, so it is known beforehand which go into each part of a batch.
    is_fixed: bool,
}

impl Epoch {
    pub fn new(source: &Source, window: Window, blocks: Option<Blocks>) -> Epoch {
        Epoch { source: source.clone(), window, fixed: Eligible::fixed(source, &window), blocks, pass: None }
    }

    fn start_pass(&self, stream: &Stream, number: u64, batch_size: u64) -> Result<Pass> {
        let list = || Arc::new(Eligible::list(&self.source.view(), &self.window));
        let eligible = self.fixed.clone().unwrap_or_else(list);
        let total @ 1.. = eligible.count() else { return Err(nothing_to_draw()) };
        let (block, group) = if self.blocks.is_some() { Blocks::sizes(&self.source, total) } else { (1, u64::MAX) };
        let stretch = part(total, stream.rank, stream.ranks);
        let shuffle = Shuffle::new(total, block, group, mix(stream.seed, number), stream.salt, stretch);
        let positions = part(shuffle.count(), stream.worker, stream.workers);
        let of_rank = |rank| {
            let stretch = part(total, rank, stream.ranks);
            let positions = part(stretch.end - stretch.start, stream.worker, stream.workers);
            positions.end - positions.start
        };
        let batches = (0..stream.ranks).map(of_rank).max().unwrap_or(0).div_ceil(batch_size);
        Ok(Pass { eligible, shuffle, next: positions.start, positions, batches, is_fixed: self.fixed.is_some() })
    }
}

impl Order for Epoch {
    fn begin(&mut self, stream: &Stream, position: &Position, wanted: usize) -> Result<(&mut dyn Draw, usize)> {
        let pass = self.pass.take().map_or_else(|| self.start_pass(stream, position.passes, wanted as u64), Ok)?;
        let pass = self.pass.insert(pass);
        let end = pass.positions.end;
        pass.next = pass.positions.start.saturating_add(position.taken).min(end);
        let kept_back = pass.batches.saturating_sub(position.batches + 1);
        let count = (end - pass.next).saturating_sub(kept_back).clamp(1, wanted as u64);
        if let Some(blocks) = self.blocks.as_mut().filter(|_| pass.next < end && self.source.on_disk()) {
            blocks.read_ahead(&self.source, self.window.reach, &pass.eligible, &pass.shuffle, pass.next..end);
        }
        Ok((pass, count as usize))
    }

    fn advance(&mut self, position: Position) -> Position {
        match &self.pass {
            Some(Pass { next, positions, .. }) if *next < positions.end => {
                Position { batches: position.batches + 1, taken: next - positions.start, ..position }
            }
            _ => {
                self.seek();
                position.next_pass()
            }
        }
    }

    fn seek(&mut self) {
        self.pass = None;
        self.blocks.iter_mut().for_each(Blocks::forget);
    }

    /// A pass over a ring is of the steps that it has when the pass is asked for.
    fn can_run_ahead(&self, position: &Position) -> bool {
        self.fixed.is_some() || position.taken > 0
    }

    fn hand_over(&mut self) -> Option<Box<dyn Order>> {
        let (source, fixed, blocks) =
            (self.source.clone(), self.fixed.clone(), self.blocks.as_mut().map(Blocks::hand_over));
        Some(Box::new(Epoch { source, window: self.window, fixed, blocks, pass: self.pass.take() }))
    }
}

impl Draw for Pass {
    fn propose(
        &mut self,
        _view: &AnyView,
        _rng: &mut Rng,
        count: usize,
        numbers: &mut Vec<u64>,
        spots: &mut Vec<Spot>,
    ) {
        let positions = self.next..(self.next + count as u64).min(self.positions.end);
        self.next = positions.end;
        numbers.extend(positions.map(|position| self.shuffle.get(position)));
        self.eligible.find(numbers, spots);
    }

    fn recover(&mut self) -> Result<bool> {
        Ok(false)
    }

    fn split(&mut self, parts: &[Range<u64>]) -> Option<Vec<Box<dyn Draw>>> {
        let end = Some(self.next + parts.last()?.end).filter(|&end| self.is_fixed && end <= self.positions.end)?;
        // Or else every part would have to enter the group for itself.
        self.shuffle.get(self.next);
        let draws =
            parts.iter().map(|part| Box::new(Pass { next: self.next + part.start, ..self.clone() }) as _).collect();
        self.next = end;
        Some(draws)
    }
}
