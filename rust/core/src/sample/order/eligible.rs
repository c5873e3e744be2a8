//! The numbered list of every step at which a window can start.

use std::sync::Arc;

use crate::dataset::Dataset;
use crate::offsets::Offsets;
use crate::sample::window::Window;
use crate::source::{AnyView, Source, with_view};
use crate::view::{Spot, View};

pub enum Eligible {
    /// Each of a dataset's steps, so no list is needed.
    Every(Arc<Dataset>),
    Listed {
        firsts: Vec<Spot>,
        offsets: Offsets,
        stride: u64,
    },
}

impl Eligible {
    pub fn list(view: &AnyView, window: &Window) -> Eligible {
        let (mut firsts, mut starts, mut total) = (Vec::new(), vec![0], 0);
        with_view!(view, |view| window.each_episode(
            view,
            |visit| view.spans(visit),
            |span, range| {
                let mut steps = window.strided(span, range);
                if let Some(at) = steps.next() {
                    total += 1 + steps.size_hint().0 as u64;
                    firsts.push(Spot { track: span.track, at });
                    starts.push(total);
                }
            }
        ));
        Eligible::Listed { firsts, offsets: Offsets::new(starts), stride: window.stride }
    }

    /// The steps of runs, each of which is a track, a first row and a count.
    pub fn of_runs(runs: &[[u64; 3]], stride: u64) -> Eligible {
        let (mut firsts, mut starts, mut total) = (Vec::new(), vec![0], 0);
        for &[track, at, count] in runs {
            total += count;
            firsts.push(Spot { track: track as usize, at });
            starts.push(total);
        }
        Eligible::Listed { firsts, offsets: Offsets::new(starts), stride }
    }

    /// The inverse of [`Eligible::of_runs`].
    pub fn runs(&self) -> Vec<[u64; 3]> {
        let (mut runs, mut index) = (Vec::new(), 0);
        while index < self.count() {
            let (spot, count) = self.run(index);
            runs.push([spot.track as u64, spot.at, count]);
            index += count;
        }
        runs
    }

    /// Those of a source that never changes, or else `None`.
    pub fn fixed(source: &Source, window: &Window) -> Option<Arc<Eligible>> {
        let (Source::Dataset(dataset), mut every) = (source, window.stride == 1) else { return None };
        let spans = |visit: &mut dyn FnMut(_)| dataset.spans(visit);
        window.each_episode(&**dataset, spans, |span, starts| every &= starts == (span.first..span.last));
        Some(Arc::new(if every { Eligible::Every(dataset.clone()) } else { Eligible::list(&source.view(), window) }))
    }

    #[inline]
    pub fn count(&self) -> u64 {
        match self {
            Eligible::Every(dataset) => dataset.steps(),
            Eligible::Listed { offsets, .. } => offsets.total(),
        }
    }

    /// The distance between the steps of one episode.
    pub fn stride(&self) -> u64 {
        if let Eligible::Listed { stride, .. } = self { *stride } else { 1 }
    }

    /// Adds the step of each index.
    #[inline]
    pub fn find(&self, indices: &[u64], spots: &mut Vec<Spot>) {
        match self {
            Eligible::Every(dataset) => dataset.find_steps(indices, spots),
            Eligible::Listed { firsts, offsets, stride } => {
                let spot = |(run, within): (usize, u64)| Spot { at: firsts[run].at + within * stride, ..firsts[run] };
                spots.extend(offsets.find_all(indices).map(spot));
            }
        }
    }

    /// The step of an index, and how many from it on are of one episode.
    pub fn run(&self, index: u64) -> (Spot, u64) {
        match self {
            Eligible::Every(dataset) => {
                let spot = dataset.step(index);
                (spot, dataset.extent(spot.track).end - 1 - spot.at)
            }
            Eligible::Listed { firsts, offsets, stride } => {
                let (run, within) = offsets.find(index);
                (Spot { at: firsts[run].at + within * stride, ..firsts[run] }, offsets.length(run) - within)
            }
        }
    }
}
