//! Episode ids that are unique, and that do not depend on which of several handles is faster.
//!
//! A writer counts in a shared word if it has every lane, or if no handle has written yet. Otherwise it takes a number
//! that only the episode's lane can get, and that grows with the lane's steps, so that the ids of different writers
//! are still about in the order of time.

use std::sync::atomic::Ordering::SeqCst;

use super::Ring;

/// One writer's ids, which increase.
#[derive(Default)]
pub struct Ids {
    pub is_handle: bool,
    /// The next one is this or more.
    least: u64,
}

impl Ids {
    /// The writer has claimed `lanes`, which are its first ones if `is_first`.
    pub fn claim(&mut self, ring: &Ring, lanes: &[usize], is_first: bool) {
        let (counter, has_handles) = (ring.backing.next_episode(), ring.backing.has_handles());
        let after_newest = |lane: usize| ring.newest_id(lane).map_or(0, |id| id.saturating_add(1));
        if self.is_handle {
            has_handles.store(1, SeqCst);
        } else if is_first && has_handles.load(SeqCst) == 0 {
            // Handles may have written the save that this ring was loaded from.
            counter.fetch_max((0..ring.lanes()).map(after_newest).max().unwrap_or(0), SeqCst);
        }
        self.least = lanes.iter().copied().map(after_newest).fold(self.least.max(counter.load(SeqCst)), u64::max);
    }

    /// The id of an episode that starts after `steps` steps of `lane`.
    pub fn next(&mut self, ring: &Ring, lane: usize, steps: u64, has_every_lane: bool) -> u64 {
        let id = self.counted(ring, has_every_lane).unwrap_or_else(|| {
            let (lane, lanes) = (lane as u64, ring.lanes() as u64);
            let round = self.least.saturating_sub(lane).div_ceil(lanes).max(steps);
            round * lanes + lane
        });
        self.least = id + 1;
        id
    }

    fn counted(&mut self, ring: &Ring, has_every_lane: bool) -> Option<u64> {
        let (counter, has_handles) = (ring.backing.next_episode(), ring.backing.has_handles());
        if has_every_lane {
            counter.store(self.least + 1, SeqCst);
            return Some(self.least);
        }
        if has_handles.load(SeqCst) == 0 {
            let id = counter.fetch_add(1, SeqCst);
            // A handle that came meanwhile may have read the counter before this, and take the same id.
            if has_handles.load(SeqCst) == 0 {
                return Some(id);
            }
        }
        if !self.is_handle {
            self.least = self.least.max(counter.load(SeqCst));
        }
        None
    }
}
