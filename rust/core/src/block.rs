//! Rows on their way in, as `storage/block.py` describes them.

use std::ops::Range;

use crate::episode::Tag;
use crate::layout::Field;

/// It is an episode's first row, of which only the observation and the info are read.
pub const START: u8 = 1;
/// If an episode starts here, it does not start at a reset.
pub const UNKNOWN_START: u8 = 2;
/// It ends its episode, whose final observation is not known.
pub const NO_OBS: u8 = 4;
/// Its lane's episode ends after it.
pub const CUT: u8 = 8;
/// It is no row. Only its `CUT` counts.
pub const SKIP: u8 = 16;
/// An episode starts with the observation before this transition.
pub const FIRST: u8 = 32;
/// The observation before this transition is not its lane's last one.
pub const BREAK: u8 = 64;

/// One field of several rows, in its stored dtype.
#[derive(Clone, Copy, Default)]
pub struct Values<'a> {
    /// The values back to back. Empty stands for zeros, or for empty strings.
    pub data: &'a [u8],
    /// Where each value ends, for a variable field.
    pub ends: &'a [usize],
}

impl<'a> Values<'a> {
    #[inline]
    pub(crate) fn get(&self, field: &Field, row: usize) -> &'a [u8] {
        if self.data.is_empty() {
            &[]
        } else if field.variable {
            &self.data[if row == 0 { 0 } else { self.ends[row - 1] }..self.ends[row]]
        } else {
            &self.data[row * field.size()..][..field.size()]
        }
    }
}

/// Rows in the order in which they arrived. Each is an observation with what led to it.
#[derive(Clone, Default)]
pub struct Block<'a> {
    /// Which rows of the slices below are meant.
    pub rows: Range<usize>,
    pub lanes: &'a [usize],
    /// Every field of the layout.
    pub columns: &'a [Values<'a>],
    /// The bits above for each row, or nothing if no row has any.
    pub marks: &'a [u8],
    /// It is asked about each row that starts an episode.
    pub origins: Option<&'a (dyn Fn(usize) -> Tag + Sync)>,
    /// If the rows are transitions, the fields of the observation before each. Further fields may follow, of which
    /// only the info is read.
    pub before: &'a [Values<'a>],
    /// The caller has compared the observations, and has set `BREAK`.
    pub is_compared: bool,
}

impl<'a> Block<'a> {
    /// One transition for each of `lanes`.
    #[inline]
    pub fn of_transitions(lanes: &'a [usize], before: &'a [Values<'a>], columns: &'a [Values<'a>]) -> Block<'a> {
        Block { rows: 0..lanes.len(), lanes, columns, before, ..Block::default() }
    }

    #[inline]
    pub(crate) fn mark(&self, row: usize) -> u8 {
        self.marks.get(row).copied().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn own_lanes(&self) -> &'a [usize] {
        &self.lanes[self.rows.clone()]
    }

    #[inline]
    pub(crate) fn own_marks(&self) -> &'a [u8] {
        self.marks.get(self.rows.clone()).unwrap_or_default()
    }

    /// Every bit that one of its rows has.
    #[inline]
    pub(crate) fn all_marks(&self) -> u8 {
        self.own_marks().iter().fold(0, |all, mark| all | mark)
    }
}
