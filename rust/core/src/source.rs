//! What the sampler sees of a dataset or a ring.
//!
//! Both are *tracks* of rows: a dataset has one for each episode, a ring one for each env. A step is named by the
//! place of its `obs` row, and the rest of it is in the next row.

use std::ops::Range;
use std::sync::Arc;

use rand_xoshiro::Xoshiro256PlusPlus;

use crate::dataset::Dataset;
use crate::episode::Episode;
use crate::layout::{Field, Header, Layout, Place};
use crate::ring::{Ring, RingView};
use crate::{Result, racy};

pub type Rng = Xoshiro256PlusPlus;

/// A step's id leaves the bits from here up to say which of a sampler's sources it is from.
pub const STEP_ID_BITS: u32 = 58;

#[derive(Clone)]
pub enum Source {
    Dataset(Arc<Dataset>),
    Ring(Arc<Ring>),
}

/// Runs `$body` with `$view` bound to the source as it is now. The body is compiled once for each kind.
macro_rules! with_view {
    ($source:expr, |$view:ident| $body:expr) => {
        match $source {
            $crate::source::Source::Dataset(dataset) => {
                let $view = &**dataset;
                $body
            }
            $crate::source::Source::Ring(ring) => {
                let $view = &ring.view();
                $body
            }
        }
    };
}
pub(crate) use with_view;

impl Source {
    pub fn layout(&self) -> &Layout {
        match self {
            Source::Dataset(dataset) => dataset.layout(),
            Source::Ring(ring) => ring.layout(),
        }
    }

    /// Whether reading it can mean waiting for a disk.
    pub fn on_disk(&self) -> bool {
        !matches!(self, Source::Ring(ring) if !ring.in_file())
    }

    /// Visits the episode table in the order of tracks.
    pub fn episodes(&self, visit: impl FnMut(Episode)) {
        match self {
            Source::Dataset(dataset) => dataset.episodes().for_each(visit),
            Source::Ring(ring) => ring.episodes().into_iter().for_each(visit),
        }
    }
}

/// The place of a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spot {
    pub track: usize,
    pub at: u64,
}

/// An episode's rows on its track, as far as they were looked at. Its steps are `first..last`.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub track: usize,
    /// The row with timestep 0, which may have been overwritten.
    pub origin: u64,
    /// The oldest row that is still there.
    pub first: u64,
    pub last: u64,
    /// No row of the episode follows `last`.
    pub ended: bool,
    pub unknown_start: bool,
    /// The observation in `last` is missing, and would be needed to bootstrap.
    pub open_ended: bool,
}

/// The address of a row, valid for as long as its source lives.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row(pub *const u8);

// SAFETY: a row is only read, and through `racy`.
unsafe impl Send for Row {}
// SAFETY: as above.
unsafe impl Sync for Row {}

impl Row {
    #[inline]
    pub fn plus(self, bytes: usize) -> Row {
        Row(self.0.wrapping_add(bytes))
    }

    /// # Safety
    /// The row's source is alive.
    #[inline]
    pub unsafe fn header(self) -> Header {
        // SAFETY: every row starts with an aligned header.
        Header(unsafe { racy::word(self.0) })
    }

    /// One element of a field that lives in the row.
    ///
    /// # Safety
    /// The row's source is alive, and `field` is of its layout.
    #[inline]
    pub unsafe fn element(self, field: &Field, element: usize) -> f64 {
        let (Place::Row { offset }, size) = (field.place, field.dtype.size()) else { return 0.0 };
        assert!(element * size < field.size());
        let mut bytes = [0; 8];
        // SAFETY: the layout keeps the field within the row, and each element aligned.
        unsafe {
            if field.dtype == crate::dtype::Dtype::Float64 {
                return f64::from_bits(racy::word(self.0.add(offset + element * 8)));
            }
            racy::read(self.0.add(offset + element * size), &mut bytes[..size]);
        }
        field.dtype.load(&bytes[..size]).float()
    }
}

/// A value as it is stored outside its row.
pub struct Blob<'a> {
    pub start: *const u8,
    pub size: usize,
    /// If it is stored as a difference, the bytes to combine it with by exclusive or.
    pub base: &'a [u8],
}

/// A source at one moment.
///
/// # Safety
/// Every [`Row`] and blob that it gives is readable for as long as the view lives, whatever a file holds and
/// whatever writers do.
pub unsafe trait View: Sync {
    fn layout(&self) -> &Layout;
    /// Itself, if it is of a source that changes.
    fn as_ring(&self) -> Option<&RingView<'_>> {
        None
    }

    /// How many rows may start a step. Each step is among them once.
    fn candidates(&self) -> u64;
    fn candidate(&self, index: u64) -> Spot;
    /// Adds the candidate of each index.
    fn find_candidates(&self, indices: &[u64], spots: &mut Vec<Spot>);
    /// Adds the oldest rows of `count` episodes, each equally likely, if that is quicker than listing them all.
    fn random_beginnings(&self, _rng: &mut Rng, _count: usize, _spots: &mut Vec<Spot>) {}

    /// The episode of the step at `spot`, up to at least `reach` rows after it. `None` if no step starts there.
    fn span(&self, spot: Spot, reach: u64) -> Option<Span>;
    /// Visits every episode, whole.
    fn spans(&self, visit: impl FnMut(Span));
    /// The episode that the same env ran after `span`, which has ended.
    fn successor(&self, span: &Span, reach: u64) -> Option<Span>;
    /// The rows that a track has.
    fn extent(&self, track: usize) -> Range<u64>;

    /// Visits `rows` of a track, which lie in its extent, as runs: a row, and how many follow on from it in memory.
    fn runs(&self, track: usize, rows: Range<u64>, visit: impl FnMut(Row, usize));
    /// A row's value of a field that does not live in the row. `None` if the reference is damaged.
    fn blob(&self, row: Row, field: &Field) -> Option<Blob<'_>>;
    /// Whether all that was read so far from `spot` on was still in place.
    fn intact(&self, spot: Spot) -> bool;
    /// Whether that holds for every spot.
    fn all_intact(&self) -> bool;

    fn step_id(&self, spot: Spot) -> u64;
    /// The inverse of `step_id`, and an error for an id that no step ever had.
    fn spot(&self, step_id: u64) -> Result<Spot>;
    fn episode_id(&self, spot: Spot) -> u64;

    /// Each step has a slot below this number, which a later step may take over.
    fn slots(&self) -> u64;
    fn slot(&self, spot: Spot) -> u64;
    fn spot_in(&self, slot: u64) -> Spot;

    #[inline]
    fn row(&self, spot: Spot) -> Row {
        let mut found = Row(std::ptr::null());
        self.runs(spot.track, spot.at..spot.at + 1, |row, _| found = row);
        found
    }

    /// What gives the first of `count` rows from a spot on, if the track has them all and they follow each other in
    /// memory. It holds its own copy of what it needs, which a loop can then keep in registers.
    fn stretches(&self, count: u64) -> impl Fn(Spot) -> Option<Row>;

    /// Visits `rows` of a track one by one.
    #[inline]
    fn rows(&self, track: usize, rows: Range<u64>, mut visit: impl FnMut(Row)) {
        let size = self.layout().row_size;
        self.runs(track, rows, |first, count| (0..count).for_each(|index| visit(first.plus(index * size))));
    }

    /// The sum of all elements of a row field over `rows`, or 0 without a field.
    fn total(&self, track: usize, rows: Range<u64>, field: Option<usize>) -> f64 {
        let Some(field) = field.map(|index| &self.layout().fields[index]) else { return 0.0 };
        let (elements, mut total) = (field.size() / field.dtype.size(), 0.0);
        // SAFETY: the rows and the field are this view's.
        self.rows(track, rows, |row| total += (0..elements).map(|at| unsafe { row.element(field, at) }).sum::<f64>());
        total
    }
}
