//! The numbered list of every step at which a window can start.

use super::window::Window;
use crate::offsets::Offsets;
use crate::source::{Spot, View};

pub enum Starts {
    /// Each of a dataset's steps, so no list is needed.
    Every(u64),
    Listed {
        firsts: Vec<Spot>,
        offsets: Offsets,
    },
}

impl Starts {
    pub fn list(view: &impl View, window: &Window) -> Starts {
        let (mut firsts, mut starts, mut total) = (Vec::new(), vec![0], 0);
        view.spans(|span| {
            let range = window.starts(view, &span);
            if !range.is_empty() {
                total += range.end - range.start;
                firsts.push(Spot { track: span.track, at: range.start });
                starts.push(total);
            }
        });
        Starts::Listed { firsts, offsets: Offsets::new(starts) }
    }

    /// For a source that never changes.
    pub fn of_dataset(view: &impl View, window: &Window) -> Starts {
        let mut every = true;
        view.spans(|span| every &= window.starts(view, &span) == (span.first..span.last));
        if every { Starts::Every(view.candidates()) } else { Starts::list(view, window) }
    }

    #[inline]
    pub fn count(&self) -> u64 {
        match self {
            Starts::Every(count) => *count,
            Starts::Listed { offsets, .. } => offsets.total(),
        }
    }

    #[inline]
    pub fn get(&self, view: &impl View, index: u64) -> Spot {
        match self {
            Starts::Every(_) => view.candidate(index),
            Starts::Listed { firsts, offsets } => {
                let (stretch, within) = offsets.find(index);
                Spot { at: firsts[stretch].at + within, ..firsts[stretch] }
            }
        }
    }

    /// Adds the start of each index.
    #[inline]
    pub fn get_all(&self, view: &impl View, indices: &[u64], spots: &mut Vec<Spot>) {
        let Starts::Listed { firsts, offsets } = self else { return view.find_candidates(indices, spots) };
        let spot = |(stretch, within): (usize, u64)| Spot { at: firsts[stretch].at + within, ..firsts[stretch] };
        spots.extend(offsets.find_all(indices).map(spot));
    }

    /// How many starts from `index` on are consecutive steps of one episode.
    pub fn run(&self, view: &impl View, index: u64) -> u64 {
        match self {
            Starts::Every(_) => {
                let spot = view.candidate(index);
                view.extent(spot.track).end - 1 - spot.at
            }
            Starts::Listed { offsets, .. } => {
                let (stretch, within) = offsets.find(index);
                offsets.length(stretch) - within
            }
        }
    }
}
