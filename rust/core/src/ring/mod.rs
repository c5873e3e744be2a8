//! A replay buffer in shared memory or in a file, with one lane for each env and one writer for each lane.

mod candidates;
mod file;
mod geometry;
mod heap;
mod ids;
mod mutable;
pub mod protocol;
mod recovery;
mod saved;
mod slots;
#[allow(unsafe_code)]
mod view;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

pub use self::candidates::Candidates;
use self::file::Backing;
pub use self::file::Home;
pub use self::geometry::MAX_LANES;
use self::geometry::{CONTROL_WORDS, Geometry, RECORD_WORDS};
use self::protocol::Lane;
pub use self::recovery::recover;
pub use self::saved::Saved;
pub use self::slots::Slots;
pub use self::view::{LaneState, LaneView, RingView};
pub use self::writer::Writer;
use crate::Result;
use crate::layout::Layout;

pub struct Ring {
    layout: Arc<Layout>,
    geometry: Geometry,
    backing: Backing,
    /// The highest head when this was opened. A file that was written by release 0.1.0 does not say.
    furthest_at_open: u64,
    description_crc: u32,
}

/// The words that describe a lane. Only its writer changes them, except for `floor`.
struct Control<'a> {
    lane: Lane<'a, AtomicU64>,
    /// Rows below this were cleared.
    floor: &'a AtomicU64,
    /// How many episodes were begun, each with a record.
    episodes: &'a AtomicU64,
    /// The head when an episode was last cut.
    cut_at: &'a AtomicU64,
    /// The head when the lane was loaded from a save, until a writer has taken over its open episode.
    loaded_at: &'a AtomicU64,
}

impl Ring {
    /// `about` is kept with the layout; a file opens again only if both are the same.
    pub fn open(home: Home, uid: u64, layout: Layout, about: &str, capacity: u64, lanes: usize) -> Result<Ring> {
        let description = file::describe(&layout, about, capacity, lanes);
        let geometry = Geometry::new(&layout, capacity, lanes, description.len())?;
        let backing = Backing::open(home, uid, &description, &geometry)?;
        let description_crc = crc32fast::hash(&description);
        let mut ring = Ring { layout: Arc::new(layout), geometry, backing, furthest_at_open: 0, description_crc };
        if ring.in_file() {
            ring.furthest_at_open = (0..lanes).map(|lane| ring.control(lane).lane.readable().end).max().unwrap_or(0);
        }
        Ok(ring)
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn lanes(&self) -> usize {
        self.geometry.lanes
    }

    /// The rows of one lane.
    #[inline]
    pub fn lane_capacity(&self) -> u64 {
        self.geometry.capacity
    }

    pub fn in_file(&self) -> bool {
        self.backing.in_file()
    }

    /// What another process needs to open it.
    pub fn address(&self) -> (&Path, u64) {
        (&self.backing.path, self.backing.uid())
    }

    /// The uid of the ring that this one was first loaded from, or else its own.
    pub fn lineage(&self) -> u64 {
        self.backing.lineage()
    }

    /// Lets the next writer of each lane go on with its open episode, as after a load.
    pub fn keep_open(&self, lanes: usize) {
        for control in (0..lanes.min(self.lanes())).map(|lane| self.control(lane)) {
            control.loaded_at.store(control.lane.readable().end, Relaxed);
        }
    }

    /// Forgets every step. Each lane keeps its newest observation, from which its open episode goes on.
    pub fn clear(&self) {
        for lane in 0..self.lanes() {
            let control = self.control(lane);
            control.floor.fetch_max(control.lane.readable().end.saturating_sub(1), Relaxed);
        }
        self.backing.clears().fetch_add(1, Release);
        self.backing.changes().fetch_add(1, Release);
    }

    /// If there are too many lanes to look at each, a number that grows after every change.
    pub fn changes(&self) -> Option<u64> {
        (self.lanes() > view::FEW_LANES).then(|| self.backing.changes().load(Acquire))
    }

    /// The highest head of any lane.
    fn furthest(&self) -> u64 {
        self.backing.furthest().load(Acquire).max(self.furthest_at_open)
    }

    /// How often it has been cleared.
    pub fn clears(&self) -> u64 {
        self.backing.clears().load(Acquire)
    }

    #[inline]
    fn control(&self, lane: usize) -> Control<'_> {
        let words = self.backing.words(self.geometry.control + lane * CONTROL_WORDS * 8, 6);
        let lane = Lane { announced: &words[0], head: &words[1], capacity: self.geometry.capacity };
        Control { lane, floor: &words[2], episodes: &words[3], cut_at: &words[4], loaded_at: &words[5] }
    }

    /// The rows of all lanes.
    #[inline]
    fn rows(&self) -> &[AtomicU64] {
        let Geometry { rows, lanes, capacity, .. } = self.geometry;
        self.backing.words(rows, lanes * capacity as usize * (self.layout.row_size / 8))
    }

    /// What gives `control(lane).lane`, with less work for each lane.
    #[inline]
    fn protocols<'a>(&'a self) -> impl Fn(usize) -> Lane<'a, AtomicU64> {
        let Geometry { control, lanes, capacity, .. } = self.geometry;
        let (controls, _) = self.backing.words(control, lanes * CONTROL_WORDS).as_chunks::<CONTROL_WORDS>();
        move |lane| Lane { announced: &controls[lane][0], head: &controls[lane][1], capacity }
    }

    /// The id of the last episode that was begun in a lane.
    fn newest_id(&self, lane: usize) -> Option<u64> {
        let ordinal = self.control(lane).episodes.load(Relaxed).checked_sub(1)?;
        Some(self.record(lane, ordinal)[1].load(Relaxed))
    }

    /// A lane's record of its episode number `ordinal`: first row, id, seed, task + 1, and policy with has-seed.
    #[inline]
    fn record(&self, lane: usize, ordinal: u64) -> &[AtomicU64] {
        let slot = lane as u64 * self.geometry.records + ordinal % self.geometry.records;
        self.backing.words(self.geometry.table + slot as usize * RECORD_WORDS * 8, RECORD_WORDS)
    }
}
