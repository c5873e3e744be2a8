//! Adds one source's windows to a batch, a round at a time.

use std::sync::{Mutex, PoisonError};

use rand::{Rng as _, SeedableRng};

use super::draw::Draw;
use super::gather::Plan;
use super::paging::Warmth;
use super::probes::probes;
use super::round::{Filling, Round, Scratch};
use super::threads;
use super::tour::{mix, part};
use super::window::{Shape, Window};
use crate::Result;
use crate::error::fail;
use crate::source::{Rng, Source, with_view};

/// Windows are taken in chunks of about this many cells, whose rows stay in the cache until they are gathered.
const CHUNK_CELLS: usize = 128;
/// So many rounds in which everything was overwritten mean that the reader cannot keep up.
const FRUITLESS_ROUNDS: usize = 1000;
/// A large batch is drawn in parts of at least this many windows, which keep a disk busy, and in `MOST_PARTS` at most.
const PART_WINDOWS: usize = 256;
const MOST_PARTS: usize = 16;

pub struct Feed {
    pub source: Source,
    pub window: Window,
    pub plan: Plan,
    pub warmth: Warmth,
    probes: Vec<usize>,
    /// One for each part.
    scratches: Vec<Scratch>,
}

impl Feed {
    pub fn new(source: Source, window: Window, plan: Plan, advise: bool) -> Feed {
        let warmth = Warmth::new(advise && source.on_disk(), true);
        let probes = probes(source.layout(), &window, &plan.columns);
        Feed { source, window, plan, warmth, probes, scratches: vec![Scratch::default()] }
    }

    /// Adds `count` windows. There are fewer only if a pass runs out.
    pub fn fill(&mut self, draw: Draw, rng: &mut Rng, count: usize, filling: &mut Filling) -> Result<()> {
        let parts = if self.window.shape == Shape::Episode { 1 } else { (count / PART_WINDOWS).min(MOST_PARTS) };
        let (mut warmth, mut scratches) = (self.warmth, std::mem::take(&mut self.scratches));
        // What a pass over a ring has left is not known beforehand, and priorities change as steps are rejected.
        let divisible = match (&draw, &self.source) {
            (Draw::Pass { next, end, .. }, Source::Dataset(_)) => **next + count as u64 <= *end,
            (draw, _) => matches!(draw, Draw::Blind | Draw::Among(_)),
        };
        let outcome = if divisible && parts >= threads::FEWEST_TASKS {
            scratches.resize_with(parts, Scratch::default);
            self.fill_parts(&mut warmth, &mut scratches, draw, rng, count, filling)
        } else {
            self.fill_rounds(&mut warmth, &mut scratches[0], draw, rng, count, filling)
        };
        (self.warmth, self.scratches) = (warmth, scratches);
        outcome
    }

    /// Each part has a generator of its own, so the batch is the same however many threads take part.
    fn fill_parts(
        &self,
        warmth: &mut Warmth,
        scratches: &mut [Scratch],
        mut draw: Draw,
        rng: &mut Rng,
        count: usize,
        filling: &mut Filling,
    ) -> Result<()> {
        let (parts, key) = (scratches.len() as u64, rng.next_u64());
        if let Draw::Pass { tour, next, .. } = &mut draw {
            // Or else every part would have to enter the group for itself.
            tour.get(**next);
        }
        let windows_of = |number: usize| part(count as u64, number as u64, parts);
        let fill = |number: usize, warmth: &mut Warmth, scratch: &mut Scratch, filling: &mut Filling| {
            let (own, rng) = (windows_of(number), &mut Rng::seed_from_u64(mix(key, number as u64)));
            let draw = match &draw {
                Draw::Pass { starts, tour, next, end } => {
                    Draw::Pass { starts, tour: &mut (*tour).clone(), next: &mut (**next + own.start), end: *end }
                }
                Draw::Among(starts) => Draw::Among(starts.clone()),
                _ => Draw::Blind,
            };
            self.fill_rounds(warmth, scratch, draw, rng, (own.end - own.start) as usize, filling)
        };
        // Threads already share the reads of a cold part, and the copies of large fields.
        if warmth.is_cold() || !self.plan.outside.is_empty() {
            (0..scratches.len()).try_for_each(|number| fill(number, warmth, &mut scratches[0], filling))?;
        } else {
            let slots: Vec<_> = scratches.iter_mut().map(|scratch| Mutex::new((scratch, Ok(())))).collect();
            let (whole, pool) = (&filling.batch, filling.pool);
            let task = |number: usize| {
                let (scratch, outcome) = &mut *slots[number].lock().unwrap_or_else(PoisonError::into_inner);
                let own = windows_of(number);
                // SAFETY: the parts do not overlap, and each is dropped before `run` returns.
                let batch = unsafe { whole.part(whole.windows + own.start as usize, (own.end - own.start) as usize) };
                let mut filling = Filling { batch, pool, lengths: Vec::new() };
                *outcome = fill(number, &mut Warmth::default(), scratch, &mut filling);
                assert!(outcome.is_err() || filling.batch.windows as u64 == own.end - own.start);
            };
            // Only this thread's faults are seen, and it may take no more than its share of the parts.
            warmth.watch(count / threads::MOST_THREADS, |_| threads::run(slots.len(), &task));
            slots.into_iter().try_for_each(|slot| slot.into_inner().unwrap_or_else(PoisonError::into_inner).1)?;
            filling.batch.windows += count;
        }
        if let Draw::Pass { next, .. } = draw {
            *next += count as u64;
        }
        Ok(())
    }

    fn fill_rounds(
        &self,
        warmth: &mut Warmth,
        scratch: &mut Scratch,
        mut draw: Draw,
        rng: &mut Rng,
        count: usize,
        filling: &mut Filling,
    ) -> Result<()> {
        let Feed { source, window, plan, probes, .. } = self;
        let (end, mut fruitless) = (filling.batch.windows + count, 0);
        while filling.batch.windows < end {
            let before = filling.batch.windows;
            // The disk wants many requests at once, and the cache few.
            let chunk = match window.shape.length() {
                Some(length) if !warmth.is_cold() => (CHUNK_CELLS / length as usize).max(4),
                _ => usize::MAX,
            };
            let count = chunk.min(end - before);
            let more = warmth.watch(count, |cold| {
                let mut round = Round { window, plan, probes, scratch, cold };
                with_view!(source, |view| round.run(view, &mut draw, rng, count, filling))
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
