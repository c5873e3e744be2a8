//! Each step once in a pass, shuffled or as it is stored. Ranks divide its steps among them, and workers its batches.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::Blocks;
use super::eligible::Eligible;
use super::permutation::{Shuffle, mix, part};
use super::{Draw, Order, Rng, nothing_to_draw};
use crate::Result;
use crate::error::fail;
use crate::sample::spec::{OrderKind, Position, Spec, Stream};
use crate::sample::window::{WHOLE_EPISODE, Window};
use crate::source::{AnyView, Source};
use crate::view::Spot;

pub struct Epoch {
    source: Source,
    window: Window,
    /// A dataset's steps. Those of a ring are listed for each pass.
    fixed: Option<Arc<Eligible>>,
    /// The number of the pass over a ring that was last begun, and its steps. They stay while that pass lasts.
    listed: Option<(u64, Arc<Eligible>)>,
    blocks: Option<Blocks>,
    pass: Option<Pass>,
    batch_size: u64,
    is_shuffled: bool,
    drop_last: bool,
}

#[derive(Clone)]
struct Pass {
    eligible: Arc<Eligible>,
    shuffle: Option<Shuffle>,
    /// This rank's stretch of all positions.
    stretch: Range<u64>,
    /// The positions in that stretch which this batch may take.
    left: Range<u64>,
    /// Every rank cuts its positions into this many batches, so that none is left waiting for another's step.
    batches: u64,
    /// No step of it can be overwritten, so it is known beforehand which go into each part of a batch.
    is_fixed: bool,
}

impl Epoch {
    pub fn new(spec: &Spec, source: &Source, window: Window, blocks: Option<Blocks>) -> Epoch {
        let (fixed, is_shuffled) = (Eligible::fixed(source, &window), spec.order != OrderKind::Sequential);
        let (batch_size, drop_last) = (spec.batch_size as u64, spec.drop_last);
        Epoch {
            source: source.clone(),
            window,
            fixed,
            listed: None,
            blocks,
            pass: None,
            batch_size,
            is_shuffled,
            drop_last,
        }
    }

    /// The steps of the pass with this number.
    fn eligible(&self, number: u64) -> Arc<Eligible> {
        match (&self.fixed, &self.listed) {
            (Some(steps), _) => steps.clone(),
            (None, Some((listed, steps))) if *listed == number && steps.count() > 0 => steps.clone(),
            (None, _) => Arc::new(Eligible::list(&self.source.view(), &self.window)),
        }
    }

    /// The batches that each of `ranks` has in the pass of `position`.
    pub fn length(&self, position: &Position, ranks: u64) -> u64 {
        self.batches(self.eligible(position.passes).count(), ranks)
    }

    /// The steps of the pass of `position`, as [`Eligible::runs`].
    pub fn steps(&self, position: &Position) -> Vec<[u64; 3]> {
        self.eligible(position.passes).runs()
    }

    /// Gives the pass of `position` over a ring these steps. Those that the ring does not have are skipped.
    pub fn set_steps(&mut self, position: &Position, runs: &[[u64; 3]]) -> Result<()> {
        let Source::Ring(ring) = &self.source else { return Ok(()) };
        let fits = |&[track, at, count]: &[u64; 3]| {
            track < ring.lanes() as u64 && at < WHOLE_EPISODE && (1..=ring.lane_capacity()).contains(&count)
        };
        if !runs.iter().all(fits) {
            fail!(Invalid, "state: expected a pass over a buffer of this capacity and number of envs");
        }
        self.forget_pass();
        self.listed = Some((position.passes, Arc::new(Eligible::of_runs(runs, self.window.stride))));
        Ok(())
    }

    fn forget_pass(&mut self) {
        self.pass = None;
        self.blocks.iter_mut().for_each(Blocks::forget);
    }

    fn batches(&self, total: u64, ranks: u64) -> u64 {
        if self.drop_last { total / ranks / self.batch_size } else { total.div_ceil(ranks).div_ceil(self.batch_size) }
    }

    fn start_pass(&mut self, stream: &Stream, number: u64) -> Result<Pass> {
        let eligible = self.eligible(number);
        self.listed = None;
        let total @ 1.. = eligible.count() else { return Err(nothing_to_draw()) };
        let batches @ 1.. = self.batches(total, stream.ranks) else {
            fail!(Empty, "drop_last leaves out all {total} steps, since they do not fill a batch for each rank")
        };
        let (block, group) = if self.blocks.is_some() { Blocks::sizes(&self.source, total) } else { (1, u64::MAX) };
        let (mut stretch, key) = (part(total, stream.rank, stream.ranks), mix(stream.seed, number));
        let shuffle = self.is_shuffled.then(|| Shuffle::new(total, block, group, key, stream.salt, stretch.clone()));
        stretch.end = stretch.end.min(stretch.start + batches * self.batch_size);
        self.listed = Some((number, eligible.clone()));
        Ok(Pass { eligible, shuffle, stretch, left: 0..0, batches, is_fixed: self.fixed.is_some() })
    }
}

impl Order for Epoch {
    fn begin(&mut self, stream: &Stream, position: &Position, wanted: usize) -> Result<(&mut dyn Draw, usize)> {
        let pass = self.pass.take().map_or_else(|| self.start_pass(stream, position.passes), Ok)?;
        let pass = self.pass.insert(pass);
        let (end, to_come) = (pass.stretch.end - pass.stretch.start, pass.batches.saturating_sub(position.batches));
        // A rank that has a step less than the others makes its last batches smaller, to have as many.
        let latest = if stream.ranks > 1 { end.saturating_sub(to_come).max(position.batches) } else { end };
        let next = position.taken.min(latest).min(end);
        let count = (end - next).saturating_sub(to_come.saturating_sub(1)).clamp(1, wanted as u64);
        // Where steps were overwritten, a batch takes later ones in their place, unless those are another worker's.
        pass.left = next..if stream.workers > 1 { end.min(next + count) } else { end };
        if let (Some(blocks), Some(shuffle), true) =
            (&mut self.blocks, &pass.shuffle, next < end && self.source.on_disk())
        {
            blocks.read_ahead(&self.source, self.window.reach, &pass.eligible, shuffle, next..end);
        }
        Ok((pass, count as usize))
    }

    fn advance(&mut self, stream: &Stream, position: Position) -> Position {
        let batches = position.batches.saturating_add(stream.workers);
        match &self.pass {
            Some(Pass { left, .. }) if stream.workers == 1 && !left.is_empty() => {
                Position { batches, taken: left.start, ..position }
            }
            Some(pass) if stream.workers > 1 && batches < pass.batches => {
                Position::at(position.passes, batches, self.batch_size)
            }
            _ => {
                self.forget_pass();
                position.next_pass(stream, self.batch_size)
            }
        }
    }

    /// In the middle of a pass over a ring, its steps are those that it began with, or else those that are there now.
    fn seek(&mut self, position: &Position) {
        self.forget_pass();
        self.listed = (position.taken > 0).then(|| (position.passes, self.eligible(position.passes)));
    }

    /// A pass over a ring is of the steps that it has when the pass is asked for.
    fn can_run_ahead(&self) -> bool {
        self.fixed.is_some() || self.pass.is_some()
    }

    fn hand_over(&mut self) -> Option<Box<dyn Order>> {
        let (source, fixed, blocks) =
            (self.source.clone(), self.fixed.clone(), self.blocks.as_mut().map(Blocks::hand_over));
        Some(Box::new(Epoch { source, fixed, listed: None, blocks, pass: self.pass.take(), ..*self }))
    }

    fn passes(&mut self) -> Option<&mut Epoch> {
        Some(self)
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
        let positions = self.left.start..self.left.end.min(self.left.start + count as u64);
        self.left.start = positions.end;
        match &mut self.shuffle {
            Some(shuffle) => numbers.extend(positions.map(|position| shuffle.get(position))),
            None => numbers.extend(positions.map(|position| self.stretch.start + position)),
        }
        self.eligible.find(numbers, spots);
    }

    fn recover(&mut self) -> Result<bool> {
        Ok(false)
    }

    fn split(&mut self, parts: &[Range<u64>]) -> Option<Vec<Box<dyn Draw>>> {
        let next = self.left.start;
        let end = Some(next + parts.last()?.end).filter(|&end| self.is_fixed && end <= self.left.end)?;
        // Or else every part would have to enter the group for itself.
        self.shuffle.as_mut().map(|shuffle| shuffle.get(next));
        let draws =
            parts.iter().map(|part| Box::new(Pass { left: next + part.start..end, ..self.clone() }) as _).collect();
        self.left.start = end;
        Some(draws)
    }
}
