//! The sampler as its user sees it: batches, perhaps from a thread that runs ahead, and priorities.

use std::sync::mpsc::{Receiver, sync_channel};

use super::batch::{Batch, Block};
use super::engine::{Engine, Order, Part, Position, Share, Spec, Stream};
use super::priorities::{Priorities, SavedPriorities, weigh};
use crate::error::fail;
use crate::source::{STEP_ID_BITS, Source, View, with_view};
use crate::{Result, os};

/// A batch below this size, from memory, takes less time than handing a lock to another thread and getting it back.
const BRIEF_BYTES: usize = 1 << 20;

/// Batches from a thread, each with the position after it. The thread ends when this is dropped, or at any error.
struct Ahead {
    batches: Receiver<(Batch, Position)>,
    generation: u64,
}

pub struct Sampler {
    engine: Engine,
    ahead: Option<Ahead>,
    /// How often the sources had been cleared when that was last looked at.
    clears: u64,
    pub beta: f64,
}

/// Runs `$body` with a part's priorities and a view that they have caught up with.
macro_rules! with_priorities {
    ($part:expr, |$priorities:ident, $view:ident| $body:expr) => {{
        let Some($priorities) = &mut $part.priorities else { fail!(Invalid, "this sampler's order has no priorities") };
        with_view!(&$part.feed.source, |$view| {
            $priorities.catch_up($view, &$part.feed.window);
            $body
        })
    }};
}

impl Sampler {
    pub fn new(spec: Spec, shares: Vec<Share>, stream: Stream) -> Result<Sampler> {
        Ok(Sampler { engine: Engine::new(spec, shares, stream)?, ahead: None, clears: 0, beta: 0.0 })
    }

    /// The next batch, in `lent` if it is gathered now and fits. It has no windows if a pass ended without any.
    pub fn sample(&mut self, lent: Option<Block>) -> Result<Batch> {
        self.notice_changes();
        if let Some(ahead) = self.ahead.take()
            && let Ok((batch, position)) = ahead.batches.recv()
        {
            (self.engine.position, self.ahead) = (position, Some(ahead));
            return Ok(batch);
        }
        let batch = self.engine.draw(self.beta, lent)?;
        if self.engine.spec.prefetch > 0 && self.engine.can_run_ahead() {
            let (mut engine, (sender, batches)) = (self.engine.twin(), sync_channel(self.engine.spec.prefetch - 1));
            self.ahead = Some(Ahead { batches, generation: os::generation() });
            let run = move || {
                while engine.can_run_ahead()
                    && let Ok(batch) = engine.draw(0.0, None)
                    && sender.send((batch, engine.position)).is_ok()
                {}
            };
            // If there is no thread to be had, the channel is closed and the next batch is made here.
            let _ = std::thread::Builder::new().name("rollstore-prefetch".into()).spawn(run);
        }
        Ok(batch)
    }

    /// Whether the next `sample` is expected to be over in microseconds.
    pub fn is_brief(&self) -> bool {
        let Engine { spec, parts, .. } = &self.engine;
        let cells = spec.shape.length().unwrap_or(u64::MAX).saturating_mul(spec.batch_size as u64);
        let brief = |Part { feed, .. }: &Part| !feed.warmth.is_cold() && !feed.window.needs_ending;
        spec.prefetch == 0
            && spec.order != Order::Blocks
            && cells.saturating_mul(parts[0].feed.plan.cell_size() as u64) < BRIEF_BYTES as u64
            && parts.iter().all(brief)
    }

    pub fn state(&mut self) -> (Stream, Position) {
        self.notice_changes();
        (self.engine.stream, self.engine.position)
    }

    pub fn seek(&mut self, stream: Stream, position: Position) -> Result<()> {
        if stream.rank >= stream.ranks || stream.worker >= stream.workers || stream.ranks > 1 << 24 {
            fail!(Invalid, "state: expected a rank and a worker below their counts, got {stream:?}");
        }
        self.notice_changes();
        self.ahead = None;
        self.engine.seek(stream, position);
        Ok(())
    }

    /// How many ended episodes give no window, and how many have ended.
    pub fn left_out(&self) -> (u64, u64) {
        let mut counts = (0, 0);
        for Part { feed, .. } in &self.engine.parts {
            with_view!(&feed.source, |view| view.spans(|span| if span.ended && span.first == span.origin {
                counts = (counts.0 + u64::from(feed.window.starts(view, &span).is_empty()), counts.1 + 1);
            }));
        }
        counts
    }

    /// Sets raw priorities, all or none. Ids of steps that are gone are ignored.
    pub fn update_priorities(&mut self, step_ids: &[u64], priorities: &mut [f64]) -> Result<()> {
        let Order::Prioritized { alpha } = self.engine.spec.order else {
            fail!(Invalid, "update_priorities needs order=rs.Prioritized(); this sampler's order has no priorities");
        };
        weigh(priorities, alpha)?;
        if let Some(&id) = step_ids.iter().find(|&&id| (id >> STEP_ID_BITS) as usize >= self.engine.parts.len()) {
            fail!(Invalid, "step_id: expected an id from one of this sampler's batches, got {}", id as i64);
        }
        let mut located = Vec::new();
        for (number, part) in (0u64..).zip(&mut self.engine.parts) {
            let steps = step_ids.iter().zip(&*priorities).filter(|&(id, _)| id >> STEP_ID_BITS == number);
            let steps = steps.map(|(id, &weight)| (id - (number << STEP_ID_BITS), weight));
            located.push(with_priorities!(part, |priorities, view| priorities.locate(view, &part.feed.window, steps))?);
        }
        for (part, leaves) in self.engine.parts.iter_mut().zip(located) {
            part.priorities.iter_mut().for_each(|priorities| priorities.update(&leaves));
        }
        Ok(())
    }

    /// Each source's priorities, or none if the order has none.
    pub fn save_priorities(&mut self) -> Result<Vec<SavedPriorities>> {
        let parts = self.engine.parts.iter_mut().filter(|part| part.priorities.is_some());
        parts
            .map(|part| Ok(with_priorities!(part, |priorities, view| priorities.save(view, &part.feed.window))))
            .collect()
    }

    /// Replaces all priorities, or none. Steps that were not saved count as new.
    pub fn load_priorities(&mut self, saved: &[SavedPriorities]) -> Result<()> {
        let mut loaded = Vec::new();
        for (Part { feed, priorities, .. }, saved) in self.engine.parts.iter().zip(saved) {
            let Some(alpha) = priorities.as_ref().map(Priorities::alpha) else { break };
            loaded.push(Priorities::load(&feed.source, &feed.window, alpha, saved)?);
        }
        let expected = self.engine.parts.iter().filter(|part| part.priorities.is_some()).count();
        if saved.len() != expected {
            fail!(Invalid, "state: expected priorities for {expected} sources, got {}", saved.len());
        }
        self.engine.parts.iter_mut().zip(loaded).for_each(|(part, priorities)| part.priorities = Some(priorities));
        Ok(())
    }

    /// Clearing a source ends the pass over it, and spoils what was made ahead.
    fn notice_changes(&mut self) {
        self.forget_if_forked();
        let of_part = |part: &Part| if let Source::Ring(ring) = &part.feed.source { ring.clears() } else { 0 };
        let clears = self.engine.parts.iter().map(of_part).sum();
        if std::mem::replace(&mut self.clears, clears) != clears {
            self.ahead = None;
            if self.engine.position.taken > 0 {
                self.engine.end_pass();
            }
        }
    }

    /// In a forked child the thread is gone, and may have held the channel's lock.
    fn forget_if_forked(&mut self) {
        std::mem::forget(self.ahead.take_if(|ahead| ahead.generation != os::generation()));
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.forget_if_forked();
    }
}
