//! Each step is equally likely, with replacement.

use std::ops::Range;
use std::sync::Arc;

use rand::RngExt;

use super::eligible::Eligible;
use super::{Draw, Order, Rng, nothing_to_draw};
use crate::Result;
use crate::ring::{Candidates, RingView};
use crate::sample::spec::{Position, Stream};
use crate::sample::window::{Shape, Window};
use crate::source::{AnyView, Source};
use crate::view::Spot;

/// A ring is drawn from blindly, among all its rows. Its eligible steps are listed only if that keeps failing.
#[derive(Clone)]
pub struct Uniform {
    source: Source,
    window: Window,
    listed: Option<Arc<Eligible>>,
    candidates: Candidates,
}

impl Uniform {
    pub fn new(source: &Source, window: Window) -> Uniform {
        let listed = Eligible::fixed(source, &window);
        Uniform { source: source.clone(), window, listed, candidates: Candidates::default() }
    }

    /// Returns false for a dataset, which stays listed.
    fn draw_blindly(&mut self) -> bool {
        let Source::Ring(ring) = &self.source else { return false };
        self.listed = None;
        self.candidates.refresh(ring);
        true
    }
}

/// Adds the oldest rows of `count` episodes, each equally likely.
fn propose_episodes(view: &RingView, rng: &mut Rng, count: usize, spots: &mut Vec<Spot>) {
    let mut total = 0;
    let in_lane = |track| {
        let lane = view.lane(track);
        let ordinals = lane.ordinals(lane.state.oldest);
        total += ordinals.end - ordinals.start;
        (total, ordinals.end)
    };
    let ends: Vec<(u64, u64)> = (0..view.ring.lanes()).map(in_lane).collect();
    for _ in (0..count).take_while(|_| total > 0) {
        let index = rng.random_range(0..total);
        let track = ends.partition_point(|&(end, _)| end <= index);
        spots.push(view.lane(track).beginning(ends[track].1 - (ends[track].0 - index)));
    }
}

impl Order for Uniform {
    fn begin(&mut self, _stream: &Stream, _position: &Position, wanted: usize) -> Result<(&mut dyn Draw, usize)> {
        self.draw_blindly();
        Ok((self, wanted))
    }

    fn can_run_ahead(&self) -> bool {
        true
    }

    fn hand_over(&mut self) -> Option<Box<dyn Order>> {
        Some(Box::new(self.clone()))
    }
}

impl Draw for Uniform {
    fn propose(&mut self, view: &AnyView, rng: &mut Rng, count: usize, numbers: &mut Vec<u64>, spots: &mut Vec<Spot>) {
        let mut random = |total: u64| {
            // A copy stays in registers.
            let mut own = rng.clone();
            numbers.extend((0..if total > 0 { count } else { 0 }).map(|_| own.random_range(0..total)));
            *rng = own;
        };
        match (&self.listed, view) {
            (Some(listed), _) => {
                random(listed.count());
                listed.find(numbers, spots);
            }
            (None, AnyView::Ring(view)) if self.window.shape == Shape::Episode => {
                propose_episodes(view, rng, count, spots);
            }
            (None, AnyView::Ring(view)) => {
                random(self.candidates.count());
                self.candidates.find(view, numbers, spots);
            }
            (None, AnyView::Dataset(_)) => unreachable!("a dataset is always listed"),
        }
    }

    fn persist(&mut self, view: &AnyView, _proposed: bool) -> bool {
        let was_blind = self.listed.is_none();
        self.listed.get_or_insert_with(|| Arc::new(Eligible::list(view, &self.window)));
        was_blind
    }

    fn recover(&mut self) -> Result<bool> {
        // What was listed has been overwritten since.
        let had_any = self.listed.as_ref().is_some_and(|listed| listed.count() > 0);
        if had_any && self.draw_blindly() { Ok(true) } else { Err(nothing_to_draw()) }
    }

    fn split(&mut self, parts: &[Range<u64>]) -> Option<Vec<Box<dyn Draw>>> {
        Some(parts.iter().map(|_| Box::new(self.clone()) as _).collect())
    }
}
