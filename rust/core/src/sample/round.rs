//! One round of drawing: propose steps, keep those that qualify, gather them, and drop what was overwritten meanwhile.

use std::sync::Arc;

use super::batch::{Batch, Pool};
use super::cells::{Cells, Piece};
use super::draw::Draw;
use super::gather::Plan;
use super::interior::Interiors;
use super::paging::Regions;
use super::starts::Starts;
use super::window::{Shape, Window};
use crate::error::fail;
use crate::layout::Header;
use crate::source::{Rng, Row, Span, Spot, View};
use crate::{Result, racy};

/// The disk is asked for at most this many rows of a window.
const ADVISED_ROWS: u64 = 1 << 14;
/// Drawing blindly ends after this many misses for each window; then the steps that qualify are listed.
const MISSES: usize = 16;

/// A batch that is being filled.
pub struct Filling<'a> {
    pub batch: Batch,
    pub pool: &'a Pool,
    /// The length of each window, when they are whole episodes.
    pub lengths: Vec<usize>,
}

#[derive(Default)]
pub struct Scratch {
    numbers: Vec<u64>,
    spots: Vec<Spot>,
    /// For each spot, the first row of its window if all its rows follow each other in memory.
    stretches: Vec<Option<Row>>,
    /// Where each window that qualifies starts.
    kept: Vec<Spot>,
    /// The places among those of the windows that meet an edge, and the oldest row that each of them reads.
    edges: Vec<usize>,
    oldest: Vec<u64>,
    /// For a direct plan, the first row of each window that is kept, or null for one at an edge: only those have cells.
    firsts: Vec<Row>,
    /// Whole episodes wait here until the longest is known.
    episodes: Vec<Span>,
    cells: Cells,
    weights: Vec<f64>,
    regions: Regions,
    bytes: [Vec<u8>; 2],
}

pub struct Round<'a> {
    pub window: &'a Window,
    pub plan: &'a Plan,
    /// See [`super::probes`].
    pub probes: &'a [usize],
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
        let first = filling.batch.windows;
        self.gather(view, draw, &mut filling.batch)?;
        if !view.all_intact() {
            self.drop_overwritten(view, first, filling);
        }
        Ok(true)
    }

    fn gather(&mut self, view: &impl View, draw: &Draw, batch: &mut Batch) -> Result<()> {
        let Scratch { kept, edges, firsts, cells, weights, bytes, .. } = &mut *self.scratch;
        weights.clear();
        if let Draw::Weighted { priorities, beta } = draw {
            priorities.importance(view, kept, *beta, weights);
        }
        let Some(&stand_in) = firsts.iter().find(|first| !first.0.is_null()) else {
            return self.plan.gather(view, cells, weights, batch, &mut bytes[0]);
        };
        edges.iter().for_each(|&place| firsts[place] = stand_in);
        let (row_size, n_step) = (view.layout().row_size, self.window.n_step as usize);
        let interiors = Interiors { firsts, spots: kept, row_size, length: batch.length, n_step };
        self.plan.gather_direct(view, &interiors, (cells, edges), weights, batch, bytes);
        Ok(())
    }

    /// Takes out of the batch each of this round's windows that a writer has reached. They start at `first` in it.
    fn drop_overwritten(&self, view: &impl View, first: usize, filling: &mut Filling) {
        let Scratch { kept, edges, oldest, .. } = &*self.scratch;
        for (index, &spot) in kept.iter().enumerate().rev() {
            let at = edges.binary_search(&index).map_or_else(|_| spot.at - self.window.history, |edge| oldest[edge]);
            if !view.intact(Spot { at, ..spot }) {
                filling.batch.swap_remove(first + index);
                if self.window.shape == Shape::Episode {
                    filling.lengths.swap_remove(first + index);
                }
            }
        }
    }

    /// Finds `count` windows that qualify, or as many as the draw has.
    fn pick(&mut self, view: &impl View, draw: &mut Draw, rng: &mut Rng, count: usize) {
        self.scratch.kept.clear();
        self.scratch.edges.clear();
        self.scratch.oldest.clear();
        self.scratch.firsts.clear();
        self.scratch.episodes.clear();
        self.scratch.cells.clear();
        let mut misses = 0;
        while self.scratch.kept.len() < count {
            let wanted = count - self.scratch.kept.len();
            let Scratch { numbers, spots, .. } = &mut *self.scratch;
            draw.propose(view, self.window.shape, rng, wanted, numbers, spots);
            self.request(view);
            self.judge(view, draw);
            if !matches!(draw, Draw::Pass { .. } | Draw::Weighted { .. }) {
                misses += count - self.scratch.kept.len();
            }
            if self.scratch.spots.is_empty() || misses > MISSES * (count + 4) {
                let Draw::Blind = draw else { return };
                (*draw, misses) = (Draw::Among(Arc::new(Starts::list(view, self.window))), 0);
            }
        }
    }

    /// Asks for the rows of all proposed windows before any is used: from the disk, or from memory.
    fn request(&mut self, view: &impl View) {
        let (Scratch { spots, stretches, regions, .. }, window) = (&mut *self.scratch, self.window);
        let rows = window.interior_rows();
        stretches.clear();
        if rows > 0 {
            let (stretch, history) = (view.stretches(rows as u64), window.history);
            stretches.extend(spots.iter().map(move |&spot| stretch(Spot { at: spot.at.wrapping_sub(history), ..spot })))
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
            return regions.request_scattered();
        }
        // SAFETY: a stretch has all the rows that the probes lie in.
        unsafe { racy::touch_all(stretches.iter().flatten().map(|first| first.0), self.probes) };
    }

    /// Keeps the proposed windows that qualify, and lays the cells of those that need any.
    fn judge(&mut self, view: &impl View, draw: &mut Draw) {
        let (window, row_size) = (*self.window, view.layout().row_size);
        let (rows, length) = (window.interior_rows(), window.shape.length().unwrap_or(0) as usize);
        // SAFETY: a stretch has `rows` rows of this view.
        let last = |first: Row| unsafe { first.plus((rows - 1) * row_size).header() };
        // Most windows lie well inside an episode, which the timestep in their last row shows.
        let is_inside = |last: Header| last.timestep() >= rows as u64 - 1 && !last.no_obs();
        let mut start = 0;
        while start < self.scratch.spots.len() {
            let Scratch { spots, stretches, kept, firsts, cells, .. } = &mut *self.scratch;
            let count = stretches[start..].iter().take_while(|first| first.map(last).is_some_and(is_inside)).count();
            let inside = &spots[start..][..count];
            let own = stretches[start..][..count].iter().map(|first| first.unwrap_or(Row(std::ptr::null())));
            kept.extend_from_slice(inside);
            if self.plan.direct {
                firsts.extend(own);
            } else {
                for (&spot, first) in inside.iter().zip(own) {
                    if self.plan.needs_pieces || self.cold {
                        let span = window.interior_span(spot, last(first));
                        cells.pieces.push(Piece { span, at: spot.at, cell: cells.cells.len(), count: length });
                    }
                    cells.lay_interior(&window, first, row_size, rows, length);
                }
            }
            start += count;
            if start < spots.len() {
                self.judge_at_an_edge(view, draw, start, length);
                start += 1;
            }
        }
    }

    fn judge_at_an_edge(&mut self, view: &impl View, draw: &mut Draw, index: usize, length: usize) {
        let (Scratch { spots, kept, edges, oldest, firsts, episodes, cells, .. }, window) =
            (&mut *self.scratch, self.window);
        let spot = spots[index];
        match (window.admit(view, spot), draw) {
            (Some(span), _) => {
                edges.push(kept.len());
                kept.push(spot);
                oldest.push(window.oldest(&span, spot.at).at);
                firsts.push(Row(std::ptr::null()));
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
        regions.request_scattered();
    }
}
