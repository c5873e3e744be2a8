//! One round of drawing: propose steps, keep those that qualify, gather them, and drop what was overwritten meanwhile.

use std::sync::Arc;

use rand::RngExt;

use super::batch::{Batch, Pool};
use super::cells::{Cells, Piece};
use super::gather::Plan;
use super::paging::Regions;
use super::priorities::Priorities;
use super::starts::Starts;
use super::tour::Tour;
use super::window::{Shape, Window};
use crate::error::fail;
use crate::source::{Rng, Row, Span, Spot, View};
use crate::{Result, racy};

/// This much of a window is brought into the cache ahead; the processor's own prefetcher follows on from there.
const TOUCHED_BYTES: usize = 16 << 10;
/// The disk is asked for at most this many rows of a window.
const ADVISED_ROWS: u64 = 1 << 14;
/// Drawing blindly ends after this many misses for each window; then the steps that qualify are listed.
const MISSES: usize = 16;

/// How the next steps are chosen.
pub enum Draw<'a> {
    /// Uniformly among all rows, of which some will not qualify.
    Blind,
    Among(Arc<Starts>),
    /// The next of a pass, whose positions `next..end` are left.
    Pass {
        starts: &'a Starts,
        tour: &'a mut Tour,
        next: &'a mut u64,
        end: u64,
    },
    Weighted {
        priorities: &'a mut Priorities,
        beta: f64,
    },
}

/// A batch that is being filled.
pub struct Filling<'a> {
    pub batch: Batch,
    pub pool: &'a Pool,
    /// The length of each window, when they are whole episodes.
    pub lengths: Vec<usize>,
}

#[derive(Default)]
pub struct Scratch {
    spots: Vec<Spot>,
    /// For each spot, the first row of its window if all its rows follow each other in memory.
    stretches: Vec<Option<Row>>,
    /// The windows that qualify: where each starts, and the oldest row that it reads.
    kept: Vec<(Spot, u64)>,
    /// Whole episodes wait here until the longest is known.
    episodes: Vec<Span>,
    cells: Cells,
    weights: Vec<f64>,
    regions: Regions,
    bytes: Vec<u8>,
}

pub struct Round<'a> {
    pub window: &'a Window,
    pub plan: &'a Plan,
    pub scratch: &'a mut Scratch,
    pub cold: bool,
}

impl Round<'_> {
    /// Adds up to `count` windows. Returns false if a pass has run out.
    pub fn run(
        &mut self,
        view: &impl View,
        draw: &mut Draw,
        rng: &mut Rng,
        count: usize,
        filling: &mut Filling,
    ) -> Result<bool> {
        if let Draw::Weighted { priorities, .. } = draw {
            priorities.catch_up(view, self.window);
        }
        self.pick(view, draw, rng, count);
        if self.scratch.kept.is_empty() {
            match draw {
                Draw::Pass { .. } => return Ok(false),
                // What was listed has been overwritten since.
                Draw::Among(starts) if starts.count() > 0 => *draw = Draw::Blind,
                _ => fail!(Empty, "no step has all that the sampler needs"),
            }
            return Ok(true);
        }
        if self.window.shape == Shape::Episode {
            self.lay_episodes(view, filling)?;
        }
        if self.cold {
            self.request_the_rest(view);
        }
        let (Scratch { kept, cells, weights, bytes, .. }, first) = (&mut *self.scratch, filling.batch.windows);
        weights.clear();
        if let Draw::Weighted { priorities, beta } = draw {
            priorities.importance(view, kept.iter().map(|&(spot, _)| spot), *beta, weights);
        }
        self.plan.gather(view, cells, weights, &mut filling.batch, bytes)?;
        for (index, &(spot, oldest)) in kept.iter().enumerate().rev() {
            if !view.intact(Spot { at: oldest, ..spot }) {
                filling.batch.swap_remove(first + index);
                if self.window.shape == Shape::Episode {
                    filling.lengths.swap_remove(first + index);
                }
            }
        }
        Ok(true)
    }

    /// Finds `count` windows that qualify, or as many as the draw has.
    fn pick(&mut self, view: &impl View, draw: &mut Draw, rng: &mut Rng, count: usize) {
        self.scratch.kept.clear();
        self.scratch.episodes.clear();
        self.scratch.cells.clear();
        let mut misses = 0;
        while self.scratch.kept.len() < count {
            let wanted = count - self.scratch.kept.len();
            self.propose(view, draw, rng, wanted);
            self.request(view);
            // The commonest windows get loops of their own.
            match (self.window.interior_rows(), self.window.shape.length().unwrap_or(0) as usize) {
                (2, 1) => self.judge(view, draw, 2, 1),
                (4, 1) => self.judge(view, draw, 4, 1),
                (rows, length) => self.judge(view, draw, rows, length),
            }
            if !matches!(draw, Draw::Pass { .. } | Draw::Weighted { .. }) {
                misses += count - self.scratch.kept.len();
            }
            if self.scratch.spots.is_empty() || misses > MISSES * (count + 4) {
                let Draw::Blind = draw else { return };
                (*draw, misses) = (Draw::Among(Arc::new(Starts::list(view, self.window))), 0);
            }
        }
    }

    fn propose(&mut self, view: &impl View, draw: &mut Draw, rng: &mut Rng, count: usize) {
        let spots = &mut self.scratch.spots;
        spots.clear();
        match draw {
            Draw::Blind if self.window.shape == Shape::Episode => view.random_beginnings(rng, count, spots),
            Draw::Blind => {
                if let total @ 1.. = view.candidates() {
                    spots.extend((0..count).map(|_| view.candidate(rng.random_range(0..total))));
                }
            }
            Draw::Among(starts) => {
                if let total @ 1.. = starts.count() {
                    spots.extend((0..count).map(|_| starts.get(view, rng.random_range(0..total))));
                }
            }
            Draw::Pass { starts, tour, next, end } => {
                let positions = **next..(**next + count as u64).min(*end).max(**next);
                **next = positions.end;
                spots.extend(positions.map(|position| starts.get(view, tour.get(position))));
            }
            Draw::Weighted { priorities, .. } => priorities.propose(view, rng, count, spots),
        }
    }

    /// Asks for the rows of all proposed windows before any is used: from the disk, or from memory.
    fn request(&mut self, view: &impl View) {
        let (Scratch { spots, stretches, regions, .. }, window) = (&mut *self.scratch, self.window);
        let rows = window.interior_rows();
        let stretch =
            |spot: &Spot| view.stretch(Spot { at: spot.at.checked_sub(window.history)?, ..*spot }, rows as u64);
        stretches.clear();
        if rows > 0 {
            stretches.extend(spots.iter().map(stretch))
        } else {
            stretches.resize(spots.len(), None)
        }
        if self.cold {
            for &spot in spots.iter() {
                // A sum to go reads further than the window, but only in the rows.
                let gathered = window.shape.length().map_or(ADVISED_ROWS, |length| length + window.n_step);
                regions.add_rows(view, spot.track, window.nearby(view, spot, gathered), &self.plan.outside);
                regions.add_rows(view, spot.track, window.nearby(view, spot, ADVISED_ROWS), &[]);
            }
            return regions.request(false);
        }
        let (lead, end) = (self.plan.lead, (rows * view.layout().row_size).min(self.plan.lead + TOUCHED_BYTES));
        let lines = end.saturating_sub(lead).div_ceil(64);
        for first in stretches.iter().flatten() {
            // SAFETY: the stretch has `rows` rows, which is at least 2, and `lead` is at most one.
            unsafe {
                (0..lines).for_each(|line| racy::touch(first.0.add(lead + line * 64)));
                racy::touch(first.0.add(end - 1));
            }
        }
    }

    /// Keeps the proposed windows that qualify, and lays their cells. `rows` and `length` are the window's.
    #[inline(always)]
    fn judge(&mut self, view: &impl View, draw: &mut Draw, rows: usize, length: usize) {
        let (window, row_size) = (*self.window, view.layout().row_size);
        let with_pieces = self.plan.needs_pieces || self.cold;
        for index in 0..self.scratch.spots.len() {
            let Scratch { spots, stretches, kept, cells, .. } = &mut *self.scratch;
            // Most windows lie well inside an episode, which the timestep in their last row shows.
            let inside = stretches[index].and_then(|first| {
                // SAFETY: the stretch has `rows` rows of this view.
                let last = unsafe { first.plus((rows - 1) * row_size).header() };
                (last.timestep() >= rows as u64 - 1 && !last.no_obs()).then_some((first, last))
            });
            let (spot, Some((first, last))) = (spots[index], inside) else {
                self.judge_at_an_edge(view, draw, index, length);
                continue;
            };
            if with_pieces {
                let span = window.interior_span(spot, last);
                cells.pieces.push(Piece { span, at: spot.at, cell: cells.cells.len(), count: length });
            }
            cells.lay_interior(&window, first, row_size, rows, length);
            kept.push((spot, spot.at - window.history));
        }
    }

    #[inline(never)]
    fn judge_at_an_edge(&mut self, view: &impl View, draw: &mut Draw, index: usize, length: usize) {
        let (Scratch { spots, kept, episodes, cells, .. }, window) = (&mut *self.scratch, self.window);
        let spot = spots[index];
        match (window.admit(view, spot), draw) {
            (Some(span), _) => {
                kept.push((spot, window.oldest(&span, spot.at).at));
                if window.shape == Shape::Episode {
                    episodes.push(span)
                } else {
                    cells.lay(view, window, span, spot.at, length)
                }
            }
            (None, Draw::Weighted { priorities, .. }) => priorities.reject(view, spot),
            (None, _) => {}
        }
    }

    fn lay_episodes(&mut self, view: &impl View, Filling { batch, pool, lengths }: &mut Filling) -> Result<()> {
        let (Scratch { episodes, cells, .. }, window) = (&mut *self.scratch, self.window);
        lengths.extend(episodes.iter().map(|span| (window.steps(span).end - span.first) as usize));
        let (count, longest) = (episodes.len(), lengths.iter().copied().max().unwrap_or(1));
        if longest.saturating_mul(count) > i32::MAX as usize {
            fail!(Memory, "a batch of {count} episodes of up to {longest} steps is beyond the limit of 2^31 steps");
        }
        if longest > batch.length {
            batch.resize(&self.plan.widths, longest, pool)?;
        }
        episodes.iter().for_each(|&span| cells.lay(view, window, span, span.first, batch.length));
        Ok(())
    }

    /// Asks the disk for what was not known until the windows were: first rows, episodes crossed into, and heap values.
    fn request_the_rest(&mut self, view: &impl View) {
        let (Scratch { cells, regions, .. }, window, outside) = (&mut *self.scratch, self.window, &self.plan.outside);
        if window.needs_first_row || matches!(window.shape, Shape::Cross(_)) {
            for Piece { span, at, count, .. } in &cells.pieces {
                let oldest = window.oldest(span, *at).at;
                regions.add_rows(view, span.track, oldest..oldest + 1, outside);
                regions.add_rows(view, span.track, *at..at + *count as u64 + 1, outside);
            }
            regions.request(false);
        }
        cells.rows[Cells::PADDING..].iter().for_each(|&row| regions.add_values(view, row, outside));
        regions.request(false);
    }
}
