//! What one array of a batch holds, and which rows it reads.

use crate::Result;
use crate::dtype::Dtype;
use crate::error::fail;
use crate::layout::Layout;

/// The row that a column's offsets count from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anchor {
    /// The row of the step's `obs`. Its action and reward are in the next.
    Step,
    /// The row that ends the n steps: it has `next_obs` and the flags.
    Last,
    /// The episode's first row.
    First,
}

/// What stands for a row that lies outside the episode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pad {
    /// The nearest row.
    Edge,
    Zeros,
}

/// The rows that a column reads for each step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reads {
    pub anchor: Anchor,
    pub offsets: Vec<i32>,
    /// Whether the offsets are an axis of the value. If not, there is just one.
    pub axis: bool,
    pub pad: Pad,
}

impl Reads {
    pub fn one(anchor: Anchor, offset: i32) -> Reads {
        Reads { anchor, offsets: vec![offset], axis: false, pad: Pad::Zeros }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Field {
        field: usize,
        reads: Reads,
    },
    /// The discounted sum over the n steps.
    Sum {
        field: usize,
    },
    /// The plain sum to the episode's end.
    ToGo {
        field: usize,
    },
    Discount,
    StepId,
    EpisodeId,
    Timestep,
    Mask,
    IsFirst,
    HasNext,
    /// The importance weight: the one value that belongs to a window, not to each of its steps.
    Weight,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub value: Value,
    pub dtype: Dtype,
}

/// A variable value is gathered as its offset and its length in the batch's heap, each a `u64`.
pub const REFERENCE_BYTES: usize = 16;

impl Column {
    pub fn field(&self) -> Option<usize> {
        match self.value {
            Value::Field { field, .. } | Value::Sum { field } | Value::ToGo { field } => Some(field),
            _ => None,
        }
    }

    pub fn reads(&self) -> Option<&Reads> {
        if let Value::Field { reads, .. } = &self.value { Some(reads) } else { None }
    }

    /// How many rows it needs before a step's own and after it, if the episode has them.
    pub fn extent(&self, n_step: u64) -> (u64, u64) {
        let Some(Reads { anchor, offsets, .. }) = self.reads() else {
            return (0, n_step + u64::from(self.value == Value::HasNext));
        };
        let furthest = |sign: i64| offsets.iter().map(|&offset| sign * i64::from(offset)).fold(0, i64::max) as u64;
        match anchor {
            Anchor::Step => (furthest(-1), furthest(1)),
            // At an episode's end, the n steps are as few as one.
            Anchor::Last => (furthest(-1), n_step + furthest(1)),
            Anchor::First => (0, 0),
        }
    }

    pub fn check(&self, layout: &Layout) -> Result<()> {
        let Some(index) = self.field() else { return Ok(()) };
        let is_possible = layout.fields.get(index).is_some_and(|field| match self.reads() {
            Some(Reads { anchor: Anchor::First, offsets, .. }) => offsets == &[0],
            Some(Reads { offsets, axis, .. }) => offsets.len() == 1 || (*axis && !offsets.is_empty()),
            None => field.is_in_row(),
        });
        if !is_possible {
            fail!(Invalid, "{self:?} cannot be gathered from this source");
        }
        Ok(())
    }

    pub fn is_variable(&self, layout: &Layout) -> bool {
        self.field().is_some_and(|field| layout.fields[field].variable)
    }

    /// The axes of one step's value.
    pub fn shape(&self, layout: &Layout) -> Vec<usize> {
        let offsets = self.reads().filter(|reads| reads.axis).map(|reads| reads.offsets.len());
        let field = self.field().map(|field| &layout.fields[field]).filter(|field| !field.variable);
        offsets.into_iter().chain(field.into_iter().flat_map(|field| field.shape.iter().copied())).collect()
    }

    /// The bytes of one step's value.
    pub fn size(&self, layout: &Layout) -> usize {
        let element = if self.is_variable(layout) { REFERENCE_BYTES } else { self.dtype.size() };
        self.shape(layout).iter().product::<usize>() * element
    }
}
