//! Proportional replay. The tree belongs to one sampler and catches up with the writers, who never touch it.

use std::ops::Range;

use rand::RngExt;

use super::powers::raise;
use super::tree::Tree;
use super::window::{Shape, WHOLE_EPISODE, Window};
use crate::Result;
use crate::error::fail;
use crate::ring::LaneState;
use crate::source::{Rng, Source, Spot, View, with_view};

/// A priority to the power of alpha stays below this, so that no sum overflows.
const MAX_WEIGHT: f64 = 1e280;

/// How far the tree has followed a lane. Only the steps in `retired..seen` can have a weight.
#[derive(Clone, Copy, Default)]
struct Progress {
    state: LaneState,
    retired: u64,
    seen: u64,
}

pub struct Priorities {
    tree: Tree,
    alpha: f64,
    /// The largest weight so far, which new steps get. A weight is a priority to the power of alpha.
    largest: f64,
    /// Empty for a dataset.
    lanes: Vec<Progress>,
    points: Vec<f64>,
    leaves: Vec<usize>,
}

#[derive(Default)]
pub struct SavedPriorities {
    pub step_ids: Vec<u64>,
    pub weights: Vec<f64>,
    pub largest: f64,
}

fn first_outside(values: &[f64], most: f64) -> Option<usize> {
    let is_outside = |value: &f64| !((0.0 <= *value) & (*value <= most));
    // A loop that cannot end early is vectorized.
    values.iter().fold(false, |any, value| any | is_outside(value)).then(|| values.iter().position(is_outside))?
}

/// Turns raw priorities into weights, or says which is not allowed.
pub fn weigh(priorities: &mut [f64], alpha: f64) -> Result<()> {
    if let Some(index) = first_outside(priorities, f64::MAX) {
        fail!(
            Invalid,
            "priorities: expected finite numbers that are not negative, got {} at index {index}",
            priorities[index]
        );
    }
    if alpha != 1.0 {
        raise(priorities, alpha);
    }
    if let Some(index) = first_outside(priorities, MAX_WEIGHT) {
        fail!(Invalid, "priorities: expected at most {MAX_WEIGHT:e} after raising to alpha, got more at index {index}");
    }
    Ok(())
}

impl Priorities {
    pub fn new(source: &Source, window: &Window, alpha: f64) -> Result<Priorities> {
        let (slots, lanes) = match source {
            Source::Dataset(dataset) => (dataset.slots(), 0),
            Source::Ring(ring) => (ring.view().slots(), ring.lanes()),
        };
        let (tree, lanes) = (Tree::new(slots as usize)?, vec![Progress::default(); lanes]);
        let mut priorities = Priorities { tree, alpha, largest: 1.0, lanes, points: Vec::new(), leaves: Vec::new() };
        if let Source::Dataset(dataset) = source {
            dataset.spans(|span| priorities.set_all(&**dataset, span.track, window.starts(&**dataset, &span), 1.0));
            priorities.tree.settle();
        }
        Ok(priorities)
    }

    pub fn alpha(&self) -> f64 {
        self.alpha
    }

    fn set_all(&mut self, view: &impl View, track: usize, steps: Range<u64>, weight: f64) {
        steps.for_each(|at| self.tree.set(view.slot(Spot { track, at }) as usize, weight));
    }

    /// Takes the weight from the steps that can no longer be drawn, and gives the largest to those that now can.
    pub fn catch_up(&mut self, view: &impl View, window: &Window) {
        let Some(view) = view.as_ring() else { return };
        for (track, &state) in view.lanes.iter().enumerate() {
            let Progress { state: before, retired, mut seen } = self.lanes[track];
            if before == state {
                continue;
            }
            let reach = if window.needs_first_row { WHOLE_EPISODE } else { window.reach.max(window.history + 1) };
            let oldest = view.span(Spot { track, at: state.oldest }, reach);
            let retire = oldest.map_or(state.oldest, |span| window.first_step(&span)).max(retired);
            self.set_all(view, track, retired..retire.min(seen), 0.0);
            seen = seen.max(retire);
            view.spans_from(track, seen, |span, _| {
                let starts = window.starts(view, &span);
                if starts.end > seen.max(starts.start) {
                    self.set_all(view, track, seen.max(starts.start)..starts.end, self.largest);
                    seen = starts.end;
                }
                // An episode that has ended gains no more starts, unless slices run on from it into later ones.
                if span.ended && !matches!(window.shape, Shape::Cross(_)) {
                    seen = seen.max(span.last);
                }
            });
            self.lanes[track] = Progress { state, retired: retire, seen };
        }
        self.tree.settle();
    }

    /// Adds `count` spots, each drawn in proportion to its weight, or none if nothing has any.
    pub fn propose(&mut self, view: &impl View, rng: &mut Rng, count: usize, spots: &mut Vec<Spot>) {
        let (total, end) = (self.tree.total(), spots.len() + count);
        while total > 0.0 && spots.len() < end {
            self.points.clear();
            self.points.extend((spots.len()..end).map(|_| rng.random::<f64>() * total));
            self.tree.find(&mut self.points, &mut self.leaves);
            self.leaves.retain(|&leaf| self.tree.weight(leaf) > 0.0);
            spots.extend(self.leaves.iter().map(|&slot| view.spot_in(slot as u64)));
        }
    }

    /// A spot that was proposed cannot be drawn after all.
    pub fn reject(&mut self, view: &impl View, spot: Spot) {
        self.tree.set(view.slot(spot) as usize, 0.0);
        self.tree.settle();
    }

    /// The importance weight of each spot, divided by the largest that any step has.
    pub fn importance(&self, view: &impl View, spots: &[Spot], beta: f64, weights: &mut Vec<f64>) {
        weights.extend(spots.iter().map(|&spot| self.tree.weight(view.slot(spot) as usize)));
        weights.iter_mut().for_each(|weight| *weight = self.tree.least() / *weight);
        raise(weights, beta);
    }

    fn is_live(&self, spot: Spot) -> bool {
        self.lanes.get(spot.track).is_none_or(|lane| (lane.retired..lane.seen).contains(&spot.at))
    }

    /// The leaves of the steps at which a window can still start, with their new weights. It changes nothing.
    pub fn locate(
        &self,
        view: &impl View,
        window: &Window,
        steps: impl Iterator<Item = (u64, f64)>,
    ) -> Result<Vec<(usize, f64)>> {
        let mut leaves = Vec::with_capacity(steps.size_hint().1.unwrap_or(0));
        for (step_id, weight) in steps {
            let spot = view.spot(step_id)?;
            let leaf = view.slot(spot) as usize;
            if self.is_live(spot) && (self.tree.weight(leaf) > 0.0 || window.admit(view, spot).is_some()) {
                leaves.push((leaf, weight));
            }
        }
        Ok(leaves)
    }

    /// Sets leaves that `locate` gave. Where one comes twice, the later weight holds.
    pub fn update(&mut self, leaves: &[(usize, f64)]) {
        for &(leaf, weight) in leaves {
            self.largest = self.largest.max(weight);
            self.tree.set(leaf, weight);
        }
        self.tree.settle();
    }

    pub fn save(&self, view: &impl View, window: &Window) -> SavedPriorities {
        let mut saved = SavedPriorities { largest: self.largest, ..SavedPriorities::default() };
        view.spans(|span| {
            for spot in
                window.starts(view, &span).map(|at| Spot { track: span.track, at }).filter(|&spot| self.is_live(spot))
            {
                saved.step_ids.push(view.step_id(spot));
                saved.weights.push(self.tree.weight(view.slot(spot) as usize));
            }
        });
        saved
    }

    pub fn load(source: &Source, window: &Window, alpha: f64, saved: &SavedPriorities) -> Result<Priorities> {
        if !saved.weights.iter().chain([&saved.largest]).all(|weight| (0.0..=MAX_WEIGHT).contains(weight)) {
            fail!(Invalid, "state: expected priorities that are finite and not negative");
        }
        let mut priorities = Priorities::new(source, window, alpha)?;
        priorities.largest = saved.largest;
        let leaves = with_view!(source, |view| {
            priorities.catch_up(view, window);
            priorities.locate(view, window, saved.step_ids.iter().copied().zip(saved.weights.iter().copied()))?
        });
        priorities.update(&leaves);
        Ok(priorities)
    }
}
