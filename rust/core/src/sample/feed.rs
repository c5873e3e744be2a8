//! Adds windows from one source to a batch: propose steps, keep those that qualify, gather, and check for overwrites.

use std::sync::Arc;

use rand::RngExt;

use super::batch::{Batch, Pool};
use super::cells::{Cells, Pick, Piece};
use super::gather::Plan;
use super::paging::{Regions, Warmth};
use super::priorities::Priorities;
use super::starts::Starts;
use super::tour::Tour;
use super::window::{Shape, Window};
use crate::error::fail;
use crate::source::{Rng, Source, Spot, View, with_view};
use crate::{Result, racy};

/// Windows are taken in chunks of about this many cells, whose rows stay in the cache until they are gathered.
const CHUNK_CELLS: usize = 256;
/// The processor is asked for this much of a window; its own prefetcher follows on from there.
const PREFETCH_BYTES: usize = 1024;
/// The disk is asked for at most this many rows of a window.
const ADVISED_ROWS: u64 = 1 << 14;
/// Drawing blindly ends after this many misses for each window; then the steps that qualify are listed.
const MISSES: usize = 16;
/// So many rounds in which everything was overwritten mean that the reader cannot keep up.
const FRUITLESS_ROUNDS: usize = 1000;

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

#[derive(Default)]
struct Scratch {
    spots: Vec<Spot>,
    picks: Vec<Pick>,
    cells: Cells,
    weights: Vec<f64>,
    regions: Regions,
    bytes: Vec<u8>,
}

pub struct Feed {
    pub source: Source,
    pub window: Window,
    pub plan: Plan,
    pub warmth: Warmth,
    scratch: Scratch,
}

/// A batch that is being filled.
pub struct Filling<'a> {
    pub batch: Batch,
    pub pool: &'a Pool,
    /// The length of each window, when they are whole episodes.
    pub lengths: Vec<usize>,
}

impl Feed {
    pub fn new(source: Source, window: Window, plan: Plan, advise: bool) -> Feed {
        let warmth = Warmth::new(advise && source.on_disk(), true);
        Feed { source, window, plan, warmth, scratch: Scratch::default() }
    }

    /// Adds `count` windows. There are fewer only if a pass runs out.
    pub fn fill(&mut self, mut draw: Draw, rng: &mut Rng, count: usize, filling: &mut Filling) -> Result<()> {
        let Feed { source, window, plan, warmth, scratch } = self;
        let (end, mut fruitless) = (filling.batch.windows + count, 0);
        while filling.batch.windows < end {
            let before = filling.batch.windows;
            // The disk wants many requests at once, and the cache few.
            let chunk = match window.shape.length() {
                Some(length) if !warmth.is_cold() => (CHUNK_CELLS / length as usize).max(16),
                _ => usize::MAX,
            };
            let count = chunk.min(end - before);
            let more = warmth.watch(count, |cold| {
                let mut round = Round { window, plan, scratch, cold };
                with_view!(&*source, |view| round.run(view, &mut draw, rng, count, filling))
            })?;
            if !more {
                break;
            }
            fruitless = if filling.batch.windows == before { fruitless + 1 } else { 0 };
            if fruitless == FRUITLESS_ROUNDS {
                fail!(Empty, "the buffer is overwritten faster than a window can be read: give it more capacity");
            }
        }
        Ok(())
    }
}

struct Round<'a> {
    window: &'a Window,
    plan: &'a Plan,
    scratch: &'a mut Scratch,
    cold: bool,
}

impl Round<'_> {
    /// Adds up to `count` windows. Returns false if a pass has run out.
    fn run(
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
        let (Scratch { picks, cells, weights, regions, bytes, .. }, window) = (&mut *self.scratch, self.window);
        if picks.is_empty() {
            match draw {
                Draw::Pass { .. } => return Ok(false),
                // What was listed has been overwritten since.
                Draw::Among(starts) if starts.count() > 0 => *draw = Draw::Blind,
                _ => fail!(Empty, "no step has all that the sampler needs"),
            }
            return Ok(true);
        }
        weights.clear();
        if let Draw::Weighted { priorities, beta } = draw {
            priorities.importance(
                view,
                picks.iter().map(|pick| Spot { track: pick.span.track, at: pick.at }),
                *beta,
                weights,
            );
        }
        let Filling { batch, pool, lengths } = filling;
        if window.shape == Shape::Episode {
            lengths.extend(picks.iter().map(|pick| (window.steps(&pick.span).end - pick.at) as usize));
            let longest = lengths.iter().copied().max().unwrap_or(1);
            if longest.saturating_mul(picks.len()) > i32::MAX as usize {
                fail!(
                    Memory,
                    "a batch of {} episodes of up to {longest} steps is beyond the limit of 2^31 steps",
                    picks.len()
                );
            }
            if longest > batch.length {
                batch.resize(&self.plan.widths, longest, pool)?;
            }
        }
        cells.clear();
        cells.lay(view, window, picks, batch.length);
        if self.cold {
            // What could not be asked for until the windows were known: first rows, and the episodes crossed into.
            let crossed = matches!(window.shape, Shape::Cross(_));
            for Piece { span, at, count, .. } in cells.pieces.iter().filter(|_| crossed || window.needs_first_row) {
                let oldest = window.oldest(span, *at).at;
                regions.add_rows(view, span.track, oldest..oldest + 1, &self.plan.outside);
                regions.add_rows(view, span.track, *at..at + *count as u64 + 1, &self.plan.outside);
            }
            regions.request(false);
            cells.rows[Cells::PADDING..].iter().for_each(|&row| regions.add_values(view, row, &self.plan.outside));
            regions.request(false);
        }
        let first = batch.windows;
        self.plan.gather(view, cells, weights, batch, bytes)?;
        for (index, pick) in picks.iter().enumerate().rev() {
            if !view.intact(window.oldest(&pick.span, pick.at)) {
                batch.swap_remove(first + index);
                if window.shape == Shape::Episode {
                    lengths.swap_remove(first + index);
                }
            }
        }
        Ok(true)
    }

    /// Finds `count` windows that qualify, or as many as the draw has.
    fn pick(&mut self, view: &impl View, draw: &mut Draw, rng: &mut Rng, count: usize) {
        self.scratch.picks.clear();
        let mut misses = 0;
        while self.scratch.picks.len() < count {
            self.propose(view, draw, rng, count - self.scratch.picks.len());
            self.request(view);
            let Scratch { spots, picks, .. } = &mut *self.scratch;
            for &spot in spots.iter() {
                match (self.window.admit(view, spot), &mut *draw) {
                    (Some(span), _) => picks.push(Pick { span, at: spot.at }),
                    (None, Draw::Weighted { priorities, .. }) => priorities.reject(view, spot),
                    (None, Draw::Pass { .. }) => {}
                    (None, _) => misses += 1,
                }
            }
            if spots.is_empty() || misses > MISSES * (count + 4) {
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

    /// Asks for the rows of all proposed windows before any is touched: from the disk, or from memory.
    fn request(&mut self, view: &impl View) {
        let (Scratch { spots, regions, .. }, window) = (&mut *self.scratch, self.window);
        if self.cold {
            for &spot in spots.iter() {
                // A sum to go reads further than the window, but only in the rows.
                let gathered = window.shape.length().map_or(ADVISED_ROWS, |length| length + window.n_step);
                regions.add_rows(view, spot.track, window.nearby(view, spot, gathered), &self.plan.outside);
                regions.add_rows(view, spot.track, window.nearby(view, spot, ADVISED_ROWS), &[]);
            }
            return regions.request(false);
        }
        let row_size = view.layout().row_size;
        let most = PREFETCH_BYTES.div_ceil(row_size) as u64;
        for &spot in spots.iter() {
            view.runs(spot.track, window.nearby(view, spot, most), |first, count| {
                let skip = first.0.addr() % 64;
                (0..skip + count * row_size)
                    .step_by(64)
                    .for_each(|offset| racy::prefetch(first.0.wrapping_sub(skip).wrapping_add(offset)));
            });
        }
    }
}
