//! What the sampler sees of a dataset or a ring.
//!
//! Both are *tracks* of rows: a dataset has one for each episode, a ring one for each env. A step is named by the
//! place of its `obs` row, and the rest of it is in the next row.

#![allow(unsafe_code)]

use std::ops::Range;

use crate::Result;
use crate::episode::Episode;
use crate::layout::{Field, Layout};
use crate::os::Region;
use crate::row::{Row, Run};

/// A step's id leaves the bits from here up to say which of a sampler's sources it is from.
pub const STEP_ID_BITS: u32 = 58;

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
    /// It is missing, whether or not it is needed.
    pub no_final_obs: bool,
}

/// A source while it is being read.
///
/// # Safety
/// Every [`Row`] that it gives is of its layout, whatever a file holds and whatever writers do.
pub unsafe trait View: Sync {
    fn layout(&self) -> &Layout;

    /// The episode of the step at `spot`, up to at least `reach` rows after it. `None` if no step starts there.
    fn span(&self, spot: Spot, reach: u64) -> Option<Span>;
    /// The rows of the episode of a step, found without reading any, and so without its flags.
    fn outline(&self, spot: Spot) -> Option<Span>;
    /// Visits every episode, whole.
    fn spans(&self, visit: impl FnMut(Span));
    /// The episode that the same env ran after `span`, which has ended.
    fn successor(&self, span: &Span, reach: u64) -> Option<Span>;
    /// The rows that a track has.
    fn extent(&self, track: usize) -> Range<u64>;

    /// Visits `rows` of a track, which lie in its extent.
    fn runs<'view>(&'view self, track: usize, rows: Range<u64>, visit: impl FnMut(Run<'view>));
    /// What gives the first of `count` rows from a spot on, if the track has them all and they follow each other in
    /// memory. It holds its own copy of what it needs, which a loop can then keep in registers.
    fn stretches<'view>(&'view self, count: u64) -> impl Fn(Spot) -> Option<Row<'view>>;

    /// Fills `value` from a field of fixed size that does not live in the row.
    fn read_blob(&self, row: Row, field: &Field, value: &mut [u8]) -> Result<()>;
    /// The bytes of a row's picture, which are none for zeros, and for video the frame among them.
    fn encoded_picture(&self, _row: Row, field: &Field) -> Result<(&[u8], u32)> {
        crate::error::fail!(Invalid, "{} holds no encoded pictures", field.name)
    }
    /// Where a row is, for a message.
    fn whereabouts(&self, _row: Row) -> String {
        String::new()
    }
    /// Appends a row's value of a variable field to `heap`.
    fn read_variable(&self, row: Row, field: &Field, heap: &mut Vec<u8>) -> Result<()>;
    /// Visits where a field that does not live in the row has its values for `count` rows that follow on from `row`.
    fn regions<'view>(&'view self, row: Row, count: usize, field: &Field, visit: impl FnMut(Region<'view>));

    /// Whether all that was read so far from `spot` on was still in place.
    fn intact(&self, spot: Spot) -> bool;
    /// Whether that is known for every spot at once.
    fn all_intact(&self) -> bool;

    fn step_id(&self, spot: Spot) -> u64;
    /// The inverse of `step_id`, and an error for an id that no step ever had.
    fn spot(&self, step_id: u64) -> Result<Spot>;
    fn episode_id(&self, spot: Spot) -> u64;
    /// The line of an episode that has ended, without its sums.
    fn describe(&self, span: &Span) -> Episode;

    /// Each step has a slot below this number, which a later step may take over.
    fn slots(&self) -> u64;
    fn slot(&self, spot: Spot) -> u64;

    /// Visits `rows` of a track one by one.
    #[inline]
    fn rows<'view>(&'view self, track: usize, rows: Range<u64>, mut visit: impl FnMut(Row<'view>)) {
        self.runs(track, rows, |run| run.rows().for_each(&mut visit));
    }

    /// Visits one element of a field that lives in the row, in each of `rows`.
    #[inline]
    fn elements(&self, track: usize, rows: Range<u64>, field: usize, element: usize, mut visit: impl FnMut(f64)) {
        let field = &self.layout().fields[field];
        // SAFETY: the rows and the field are this view's.
        self.rows(track, rows, |row| visit(unsafe { row.element(field, element) }));
    }

    /// The sum of all elements of a row field over `rows`, or 0 without a field.
    fn total(&self, track: usize, rows: Range<u64>, field: Option<usize>) -> f64 {
        let Some(field) = field.map(|index| &self.layout().fields[index]) else { return 0.0 };
        let mut total = 0.0;
        // SAFETY: the rows and the field are this view's.
        let sum = |row: Row| (0..field.elements()).map(|at| unsafe { row.element(field, at) }).sum::<f64>();
        self.rows(track, rows, |row| total += sum(row));
        total
    }
}
