//! How the steps of a round are chosen.

use std::sync::Arc;

use rand::RngExt;

use super::priorities::Priorities;
use super::starts::Starts;
use super::tour::Tour;
use super::window::Shape;
use crate::source::{Rng, Spot, View};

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

impl Draw<'_> {
    /// Replaces `spots` with the next `count`, or as many as there are. `numbers` is empty room to work in.
    #[inline]
    pub fn propose(
        &mut self,
        view: &impl View,
        shape: Shape,
        rng: &mut Rng,
        count: usize,
        numbers: &mut Vec<u64>,
        spots: &mut Vec<Spot>,
    ) {
        let mut random = |total: u64| {
            // A copy stays in registers.
            let mut own = rng.clone();
            numbers.extend((0..if total > 0 { count } else { 0 }).map(|_| own.random_range(0..total)));
            *rng = own;
        };
        spots.clear();
        match self {
            Draw::Blind if shape == Shape::Episode => view.random_beginnings(rng, count, spots),
            Draw::Blind => {
                random(view.candidates());
                view.find_candidates(numbers, spots);
            }
            Draw::Among(starts) => {
                random(starts.count());
                starts.get_all(view, numbers, spots);
            }
            Draw::Pass { starts, tour, next, end } => {
                let positions = **next..(**next + count as u64).min(*end).max(**next);
                **next = positions.end;
                numbers.extend(positions.map(|position| tour.get(position)));
                starts.get_all(view, numbers, spots);
            }
            Draw::Weighted { priorities, .. } => priorities.propose(view, rng, count, spots),
        }
        numbers.clear();
    }
}
