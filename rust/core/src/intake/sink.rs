//! What a ring or a dataset is given.

use crate::Result;
use crate::block::Values;
use crate::episode::Tag;
use crate::layout::{Header, Layout};

/// The fields of one observation.
pub type Observation = Vec<Vec<u8>>;

/// The last row that an earlier writer, or a save, left in a lane.
pub struct Adopted {
    pub lane: usize,
    pub header: Header,
    pub obs: Observation,
    /// Its episode was open when the buffer was saved, and may go on.
    pub goes_on: bool,
}

/// Where rows go.
pub trait Sink {
    /// Whether it has `recall`. If not, the intake keeps a copy of each lane's last observation.
    const RECALLS: bool = false;

    /// Makes sure that rows for these lanes can be taken. It is called before anything is changed.
    fn admit(&mut self, lanes: &[usize]) -> Result<()>;
    /// One of the last rows that admitting has found.
    fn adopted(&mut self) -> Option<Adopted> {
        None
    }
    /// An episode of this lane that could still be adopted is cut.
    fn disown(&mut self, _lane: usize) {}
    /// The observation in the last row that it has stored in a lane, unless that is gone.
    fn recall(&self, _lane: usize) -> Option<Observation> {
        None
    }
    /// The lane's next row is the first of an episode. That row is a run by itself, and its step starts the next run.
    fn begin(&mut self, lane: usize, tag: &Tag);
    fn store(&mut self, run: Run) -> Result<()>;
    /// The lane's open episode gets no more rows.
    fn cut(&mut self, lane: usize) -> Result<()>;
    /// A call that stored or cut something is over.
    fn settle(&mut self) {}
    /// Whether taking `bytes` more for these lanes can mean waiting for a disk or a lock.
    fn may_wait(&self, lanes: &[usize], bytes: usize) -> bool;
}

/// Consecutive rows of some columns, each ready to be appended to its lane.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub lanes: &'a [usize],
    pub headers: &'a [Header],
    /// Every field of the layout.
    pub columns: &'a [Values<'a>],
    /// Where the run starts in the columns.
    pub first: usize,
}

impl<'a> Run<'a> {
    #[inline]
    pub(crate) fn split_at(self, count: usize) -> (Run<'a>, Run<'a>) {
        let (lanes, headers) = (self.lanes.split_at(count), self.headers.split_at(count));
        let rest = Run { lanes: lanes.1, headers: headers.1, first: self.first + count, ..self };
        (Run { lanes: lanes.0, headers: headers.0, ..self }, rest)
    }

    /// A field of the run's row `index`. If it is empty though the field is not variable, it stands for zeros.
    #[inline]
    pub(crate) fn value(&self, layout: &Layout, field: usize, index: usize) -> &'a [u8] {
        self.columns[field].get(&layout.fields[field], self.first + index)
    }
}
