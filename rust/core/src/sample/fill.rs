//! The one loop that adds a source's windows to a batch: pick, gather, drop what was overwritten, and draw again.

use std::cell::Cell;

use rand::{Rng as _, SeedableRng};

use super::batch::Batch;
use super::gather::{Cells, Gather, probes};
use super::goals::{Chooser, Goal, Plan};
use super::order::{Draw, Rng, mix, part};
use super::pick::{Picker, Picks};
use super::window::{Shape, Window};
use crate::Result;
use crate::error::fail;
use crate::os::{self, Warmth, threads};
use crate::ring::Candidates;
use crate::source::{Source, with_view};
use crate::view::View;

/// A round takes about this many cells, whose rows stay in the cache until they are gathered.
const ROUND_CELLS: usize = 128;
/// The disk wants many requests at once, so a round from there takes up to this many.
const COLD_ROUND_CELLS: usize = 1 << 16;
/// So many rounds in which everything was overwritten mean that the reader cannot keep up.
const FRUITLESS_ROUNDS: usize = 1000;
/// A large batch is drawn in parts of at least this many windows, which keep a disk busy, and in `MOST_PARTS` at most.
const PART_WINDOWS: usize = 256;
const MOST_PARTS: usize = 16;

/// A round's picks, its weights, and room for its windows at an edge.
type Scratch<'view> = (Picks<'view>, Vec<f64>, Vec<u8>);

thread_local! {
    static SCRATCH: Cell<Scratch<'static>> = Cell::default();
}

#[derive(Clone)]
pub struct Filler {
    pub source: Source,
    pub window: Window,
    pub gather: Gather,
    pub warmth: Warmth,
    probes: Vec<usize>,
    goals: Vec<Plan>,
    /// A ring's steps, if a goal may be any of them.
    candidates: Candidates,
}

impl Filler {
    /// Without `advise`, the order has the rows read from the disk.
    pub fn new(source: Source, window: Window, gather: Gather, goals: &[Goal], advise: bool) -> Filler {
        let (warmth, probes) =
            (Warmth::new(advise && source.on_disk(), true), probes(source.layout(), &window, &gather.columns, None));
        let plan = |(number, &goal)| Plan::new(goal, number, source.layout(), &gather.columns);
        let goals = goals.iter().enumerate().map(plan).collect();
        Filler { source, window, gather, warmth, probes, goals, candidates: Candidates::default() }
    }

    /// Adds `count` windows. There are fewer only if a pass runs out.
    pub fn fill(&mut self, draw: &mut dyn Draw, rng: &mut Rng, count: usize, batch: &mut Batch) -> Result<()> {
        let parts = if self.window.shape == Shape::Episode { 1 } else { (count / PART_WINDOWS).min(MOST_PARTS) as u64 };
        let parts = if parts < threads::FEWEST_TASKS as u64 { 0 } else { parts };
        let parts: Vec<_> = (0..parts).map(|number| part(count as u64, number, parts)).collect();
        if let Source::Ring(ring) = &self.source
            && self.goals.iter().any(|plan| plan.goal.shares[3] > 0.0)
        {
            self.candidates.refresh(ring);
        }
        let mut warmth = self.warmth;
        let outcome = match (!parts.is_empty()).then(|| draw.split(&parts)).flatten() {
            Some(draws) => {
                let sizes = parts.iter().map(|part| (part.end - part.start) as usize).collect();
                self.fill_parts(&mut warmth, draws, rng.next_u64(), sizes, batch)
            }
            None => self.fill_rounds(&mut warmth, draw, rng, count, batch),
        };
        self.warmth = warmth;
        outcome
    }

    /// Each part has a generator of its own, so the batch is the same however many threads take part.
    fn fill_parts(
        &self,
        warmth: &mut Warmth,
        draws: Vec<Box<dyn Draw>>,
        key: u64,
        sizes: Vec<usize>,
        batch: &mut Batch,
    ) -> Result<()> {
        let mut parts =
            draws.into_iter().zip((0..).map(|number| Rng::seed_from_u64(mix(key, number)))).zip(sizes.clone());
        // Threads already share the reads of a cold part, and the copies of large fields.
        if warmth.is_cold() || !self.gather.blobs.is_empty() {
            return parts.try_for_each(|((mut draw, mut rng), size)| {
                self.fill_rounds(warmth, &mut *draw, &mut rng, size, batch)
            });
        }
        // Only this thread's faults are seen, and it may take no more than its share of the parts.
        warmth.watch(sizes.iter().sum::<usize>() / threads::MOST_THREADS, |_| {
            batch.in_parts(sizes.into_iter(), |batches| {
                threads::try_each(parts.zip(batches), |(((mut draw, mut rng), size), batch)| {
                    self.fill_rounds(&mut Warmth::default(), &mut *draw, &mut rng, size, batch)
                })
            })
        })
    }

    fn fill_rounds(
        &self,
        warmth: &mut Warmth,
        draw: &mut dyn Draw,
        rng: &mut Rng,
        count: usize,
        batch: &mut Batch,
    ) -> Result<()> {
        let (Filler { source, window, gather, probes, .. }, end) = (self, batch.windows + count);
        let (mut scratch, mut fruitless) = (SCRATCH.take(), 0);
        while batch.windows < end {
            let before = batch.windows;
            let cells = if warmth.is_cold() { COLD_ROUND_CELLS } else { ROUND_CELLS };
            let count =
                window.shape.length().map_or(usize::MAX, |length| (cells / length as usize).max(4)).min(end - before);
            self.check_memory(count, window.shape.length().unwrap_or(0) as usize)?;
            let any = &source.view();
            let mut own = (scratch.0.recycle(), scratch.1, scratch.2);
            let found = warmth.watch(count, |cold| {
                with_view!(any, |view| {
                    let picker = Picker { any, view, window, blobs: &gather.blobs, probes, cold };
                    self.round(&picker, draw, rng, count, &mut own, batch)
                })
            })?;
            scratch = (own.0.recycle(), own.1, own.2);
            if !found && !draw.recover()? {
                break;
            }
            fruitless = if batch.windows == before { fruitless + 1 } else { 0 };
            if fruitless == FRUITLESS_ROUNDS {
                fail!(Empty, "the buffer is overwritten faster than a window can be read: give it more capacity");
            }
        }
        if batch.size < 64 << 20 {
            SCRATCH.set(scratch);
        }
        Ok(())
    }

    /// Adds up to `count` windows. Returns false if the draw had none.
    fn round<'view, V: View>(
        &self,
        picker: &Picker<'view, V>,
        draw: &mut dyn Draw,
        rng: &mut Rng,
        count: usize,
        (picks, weights, room): &mut Scratch<'view>,
        batch: &mut Batch,
    ) -> Result<bool> {
        let (&Picker { view, window, .. }, first) = (picker, batch.windows);
        picker.pick(draw, rng, count, picks);
        if picks.spots.is_empty() {
            return Ok(false);
        }
        if window.shape == Shape::Episode {
            self.lay_episodes(view, picks, batch)?;
        }
        if picker.cold {
            picker.request_the_rest(&picks.cells);
        }
        weights.clear();
        draw.weigh(picker.any, &picks.spots, weights);
        let mut lost = self.gather_goals(picker, picks, rng, batch)?;
        match picks.interiors.of(view, window, &picks.spots) {
            None => self.gather.append(view, picks.cells.of(view), weights, batch)?,
            Some(interior) => {
                self.gather.append(view, interior, weights, batch)?;
                if !picks.edges.is_empty() {
                    self.gather.replace(view, picks.cells.of(view), &picks.edges, picks.spots.len(), batch, room);
                }
            }
        }
        if !view.all_intact() {
            picks.overwritten(view, window, |place| lost.push(place));
        }
        lost.sort_unstable();
        lost.dedup();
        lost.iter().rev().for_each(|place| batch.swap_remove(first + place));
        Ok(true)
    }

    /// Fills the goals' columns for the windows that are about to be added. Returns those whose goals were overwritten.
    fn gather_goals<'view, V: View>(
        &self,
        &Picker { any, view, cold, blobs, .. }: &Picker<'view, V>,
        picks: &Picks<'view>,
        rng: &mut Rng,
        batch: &mut Batch,
    ) -> Result<Vec<usize>> {
        let (mut lost, length) = (Vec::new(), batch.length);
        let steps = if self.goals.is_empty() { Vec::new() } else { picks.steps(length) };
        for (number, plan) in self.goals.iter().enumerate() {
            let chooser = Chooser { any, view, candidates: &self.candidates, plan, cold };
            let chosen = chooser.choose(&steps, rng, |cell| lost.push(cell / length));
            if cold {
                chooser.request(&chosen, blobs);
            }
            self.gather.fill(view, chosen.cells.of(view), Some(number), &chosen.distances, batch)?;
            lost.extend(
                chosen.elsewhere.iter().filter(|&&(_, oldest)| !view.intact(oldest)).map(|(cell, _)| cell / length),
            );
        }
        Ok(lost)
    }

    fn lay_episodes<'view>(&self, view: &'view impl View, picks: &mut Picks<'view>, batch: &mut Batch) -> Result<()> {
        batch.lengths.extend(picks.episodes.iter().map(|span| (self.window.cells_end(span) - span.first) as usize));
        let (count, longest) = (picks.episodes.len(), batch.lengths.iter().copied().max().unwrap_or(1));
        if longest.saturating_mul(count) > i32::MAX as usize {
            fail!(Memory, "a batch of {count} episodes of up to {longest} steps is beyond the limit of 2^31 steps");
        }
        if longest > batch.length {
            batch.resize(&self.gather.widths, longest)?;
        }
        self.check_memory(count, longest)?;
        picks.episodes.iter().for_each(|&span| picks.cells.lay(view, &self.window, span, span.first, batch.length));
        Ok(())
    }

    /// The lists of a round grow by doubling, and a failure to grow would abort.
    #[inline]
    fn check_memory(&self, windows: usize, length: usize) -> Result<()> {
        let around = (self.window.history + self.window.ahead) as usize;
        let patches = if self.gather.blobs.is_empty() && length + around > 2 { self.gather.cell_size() } else { 0 };
        let moved = self.gather.columns.iter().filter_map(|column| column.around.as_ref()).map(|it| it.offsets.len());
        let goals = if self.goals.is_empty() { 0 } else { Picks::BYTES / Cells::BYTES + around };
        let cells = length * (1 + moved.max().unwrap_or(0) + goals) + around;
        let each = Picks::BYTES + cells * Cells::BYTES + length * patches;
        os::check_memory(windows.saturating_mul(each).saturating_mul(2), "drawing this batch")
    }
}
