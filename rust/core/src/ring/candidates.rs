//! Numbers the rows of a ring at which a step may start, so that one can be drawn uniformly.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::view::FEW_LANES;
use super::{Ring, RingView};
use crate::view::Spot;

#[derive(Clone, Default)]
pub struct Candidates {
    /// The candidates in the lanes before each, then their total, when the lanes were last looked at.
    starts: Arc<Vec<u64>>,
    /// The ring's clears and its lowest floor then. Until the next clear, no lane has fewer candidates than it had.
    clears: u64,
    floor: u64,
    /// Lanes that are about equally full all count as the fullest. The rows that they lack are drawn and rejected.
    each: Option<u64>,
}

impl Candidates {
    /// Catches up with the writers. The outcome depends only on what the ring holds.
    pub fn refresh(&mut self, ring: &Ring) {
        let clears = ring.clears();
        self.each = self.even(ring).filter(|_| clears == self.clears);
        if self.each.is_some() {
            return;
        }
        let (starts, mut total) = (Arc::make_mut(&mut self.starts), 0);
        (self.clears, self.floor) = (clears, u64::MAX);
        starts.clear();
        for control in (0..ring.lanes()).map(|lane| ring.control(lane)) {
            let floor = control.floor.load(Relaxed);
            self.floor = self.floor.min(floor);
            starts.push(total);
            total += count(ring, control.lane.readable().end, floor);
        }
        starts.push(total);
        self.each = self.even(ring);
    }

    fn even(&self, ring: &Ring) -> Option<u64> {
        let known = *self.starts.last().filter(|_| ring.lanes() > FEW_LANES)?;
        let most = count(ring, ring.furthest(), self.floor);
        (most > 0 && known >= most * ring.lanes() as u64 / 8 * 7).then_some(most)
    }

    pub fn count(&self) -> u64 {
        self.each.map_or(self.starts[self.starts.len() - 1], |each| each * (self.starts.len() as u64 - 1))
    }

    #[inline(always)]
    pub fn get(&self, view: &RingView, index: u64) -> Spot {
        let (track, within) = match self.each {
            Some(each) => ((index / each) as usize, index % each),
            None => {
                let track = self.starts[1..self.starts.len() - 1].partition_point(|&start| start <= index);
                (track, index - self.starts[track])
            }
        };
        Spot { track, at: view.lane(track).state.oldest + within }
    }

    /// Adds the candidate of each index.
    #[inline]
    pub fn find(&self, view: &RingView, indices: &[u64], spots: &mut Vec<Spot>) {
        if self.starts.len() == 2 {
            let oldest = view.lane(0).state.oldest;
            spots.extend(indices.iter().map(|index| Spot { track: 0, at: oldest + index }));
        } else {
            spots.extend(indices.iter().map(|&index| self.get(view, index)));
        }
    }
}

fn count(ring: &Ring, head: u64, floor: u64) -> u64 {
    head.saturating_sub(floor).min(ring.lane_capacity()).saturating_sub(1)
}
