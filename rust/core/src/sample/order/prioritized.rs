//! Proportional replay. The tree belongs to one sampler and catches up with the writers, who never touch it.

use rand::RngExt;

use super::powers::raise;
use super::sum_tree::SumTree;
use super::{Draw, Order, Rng, nothing_to_draw};
use crate::error::fail;
use crate::ring::{LaneState, LaneView, RingView};
use crate::sample::ids::Naming;
use crate::sample::spec::{Position, Stream};
use crate::sample::window::{Shape, WHOLE_EPISODE, Window};
use crate::source::{AnyView, Source, with_view};
use crate::view::{Spot, View};
use crate::{Result, os};

/// A priority to the power of alpha stays below this, so that no sum overflows.
const MAX_WEIGHT: f64 = 1e280;

/// How far the tree has followed a lane. Only the steps in `retired..seen` can have a weight.
#[derive(Clone, Copy, Default)]
struct Progress {
    state: LaneState,
    retired: u64,
    seen: u64,
}

pub struct Prioritized {
    source: Source,
    window: Window,
    tree: SumTree,
    pub alpha: f64,
    pub beta: f64,
    /// The largest weight so far, which new steps get. A weight is a priority to the power of alpha.
    largest: f64,
    /// Empty for a dataset.
    lanes: Vec<Progress>,
    /// The ring's count of changes when it was last caught up with.
    changes: Option<u64>,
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

fn set_all(tree: &mut SumTree, view: &impl View, track: usize, steps: impl Iterator<Item = u64>, weight: f64) {
    steps.for_each(|at| tree.set(view.slot(Spot { track, at }) as usize, weight));
}

impl Progress {
    /// Takes the weight from the steps that can no longer be drawn, and gives `largest` to those that now can.
    fn catch_up(&mut self, tree: &mut SumTree, view: &RingView, track: usize, window: &Window, largest: f64) {
        let lane @ LaneView { state, .. } = view.lane(track);
        if self.state == state {
            return;
        }
        let reach = if window.needs_first_row { WHOLE_EPISODE } else { window.reach.max(window.history + 1) };
        let retire =
            lane.span(state.oldest, reach).map_or(state.oldest, |span| window.first_step(&span)).max(self.retired);
        set_all(tree, view, track, self.retired..retire.min(self.seen), 0.0);
        let from = self.seen.max(retire);
        let mut seen = from;
        window.each_episode(
            view,
            |visit| lane.spans_from(from, |span, _| visit(span)),
            |span, starts| {
                if starts.end > seen.max(starts.start) {
                    set_all(tree, view, track, window.strided(span, seen.max(starts.start)..starts.end), largest);
                    seen = starts.end;
                }
                // An episode that has ended gains no more starts, unless slices run on from it into later ones.
                if span.ended && !matches!(window.shape, Shape::Cross(_)) {
                    seen = seen.max(span.last);
                }
            },
        );
        *self = Progress { state, retired: retire, seen };
    }
}

impl Prioritized {
    pub fn new(source: &Source, window: Window, alpha: f64) -> Result<Prioritized> {
        let mut tree = SumTree::new(with_view!(&source.view(), |view| view.slots()) as usize)?;
        let lanes = match source {
            Source::Ring(ring) => vec![Progress::default(); ring.lanes()],
            Source::Dataset(dataset) => {
                let view = &**dataset;
                let set = |span: &crate::view::Span, starts| {
                    set_all(&mut tree, view, span.track, window.strided(span, starts), 1.0)
                };
                window.each_episode(view, |visit| view.spans(visit), set);
                tree.settle();
                Vec::new()
            }
        };
        let (source, (points, leaves)) = (source.clone(), Default::default());
        Ok(Prioritized { source, window, tree, alpha, beta: 0.0, largest: 1.0, lanes, changes: None, points, leaves })
    }

    pub fn catch_up(&mut self) {
        let Source::Ring(ring) = &self.source else { return };
        let changes = ring.changes();
        if changes.is_some() && std::mem::replace(&mut self.changes, changes) == changes {
            return;
        }
        let view = ring.view();
        for (track, lane) in self.lanes.iter_mut().enumerate() {
            lane.catch_up(&mut self.tree, &view, track, &self.window, self.largest);
        }
        self.tree.settle();
    }

    fn is_live(&self, spot: Spot) -> bool {
        self.lanes.get(spot.track).is_none_or(|lane| (lane.retired..lane.seen).contains(&spot.at))
    }

    /// The leaves of the steps at which a window can still start, with their new weights. It changes no priority.
    /// Without a `naming`, the ids are the source's own.
    pub fn locate(
        &mut self,
        steps: impl Iterator<Item = (u64, f64)>,
        naming: Option<Naming>,
    ) -> Result<Vec<(usize, f64)>> {
        self.catch_up();
        let mut leaves = Vec::with_capacity(steps.size_hint().1.unwrap_or(0));
        with_view!(&self.source.view(), |view| for (step_id, weight) in steps {
            let spot = naming.map_or_else(|| view.spot(step_id), |naming| naming.spot(view, step_id))?;
            let leaf = view.slot(spot) as usize;
            if self.is_live(spot) && (self.tree.weight(leaf) > 0.0 || self.window.admit(view, spot).is_some()) {
                leaves.push((leaf, weight));
            }
        });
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

    pub fn save(&mut self) -> Result<SavedPriorities> {
        self.catch_up();
        // Both lists grow by doubling.
        let slots = with_view!(&self.source.view(), |view| view.slots()) as usize;
        os::check_memory(slots.saturating_mul(32), "saving the priorities")?;
        let mut saved = SavedPriorities { largest: self.largest, ..SavedPriorities::default() };
        with_view!(&self.source.view(), |view| self.window.each_episode(
            view,
            |visit| view.spans(visit),
            |span, starts| {
                for spot in self
                    .window
                    .strided(span, starts)
                    .map(|at| Spot { track: span.track, at })
                    .filter(|&spot| self.is_live(spot))
                {
                    saved.step_ids.push(view.step_id(spot));
                    saved.weights.push(self.tree.weight(view.slot(spot) as usize));
                }
            }
        ));
        Ok(saved)
    }

    /// This order with other priorities. Steps that were not saved count as new.
    pub fn with(&self, saved: &SavedPriorities) -> Result<Prioritized> {
        if !saved.weights.iter().chain([&saved.largest]).all(|weight| (0.0..=MAX_WEIGHT).contains(weight)) {
            fail!(Invalid, "state: expected priorities that are finite and not negative");
        }
        os::check_memory(saved.step_ids.len().saturating_mul(16), "loading the priorities")?;
        let mut order = Prioritized::new(&self.source, self.window, self.alpha)?;
        (order.largest, order.beta) = (saved.largest, self.beta);
        let leaves = order.locate(saved.step_ids.iter().copied().zip(saved.weights.iter().copied()), None)?;
        order.update(&leaves);
        Ok(order)
    }
}

impl Order for Prioritized {
    fn begin(&mut self, _stream: &Stream, _position: &Position, wanted: usize) -> Result<(&mut dyn Draw, usize)> {
        self.catch_up();
        Ok((self, wanted))
    }

    /// A batch depends on the update that follows the last.
    fn can_run_ahead(&self) -> bool {
        false
    }

    fn hand_over(&mut self) -> Option<Box<dyn Order>> {
        None
    }

    fn priorities(&mut self) -> Option<&mut Prioritized> {
        Some(self)
    }
}

impl Draw for Prioritized {
    fn propose(&mut self, view: &AnyView, rng: &mut Rng, count: usize, _numbers: &mut Vec<u64>, spots: &mut Vec<Spot>) {
        let total = self.tree.total();
        while total > 0.0 && spots.len() < count {
            self.points.clear();
            self.points.extend((spots.len()..count).map(|_| rng.random::<f64>() * total));
            self.tree.find(&mut self.points, &mut self.leaves);
            self.leaves.retain(|&leaf| self.tree.weight(leaf) > 0.0);
            let slots = self.leaves.iter().map(|&slot| slot as u64);
            match view {
                AnyView::Dataset(dataset) => spots.extend(slots.map(|slot| dataset.step(slot))),
                AnyView::Ring(view) => {
                    let capacity = view.ring.lane_capacity();
                    spots.extend(slots.map(|slot| {
                        let track = (slot / capacity) as usize;
                        Spot { track, at: self.lanes[track].state.position_in(slot % capacity, capacity) }
                    }));
                }
            }
        }
    }

    fn reject(&mut self, view: &AnyView, spot: Spot) {
        self.tree.set(with_view!(view, |view| view.slot(spot)) as usize, 0.0);
        self.tree.settle();
    }

    fn recover(&mut self) -> Result<bool> {
        self.catch_up();
        if self.tree.total() > 0.0 { Ok(true) } else { Err(nothing_to_draw()) }
    }

    /// Each is divided by the largest that any step has.
    fn weigh(&self, view: &AnyView, spots: &[Spot], weights: &mut Vec<f64>) {
        with_view!(view, |view| weights.extend(spots.iter().map(|&spot| self.tree.weight(view.slot(spot) as usize))));
        weights.iter_mut().for_each(|weight| *weight = self.tree.least() / *weight);
        raise(weights, self.beta);
    }
}
