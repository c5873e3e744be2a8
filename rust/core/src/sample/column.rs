//! What one array of a batch holds, and which rows it reads.

use std::sync::Arc;

use crate::Result;
use crate::dtype::Dtype;
use crate::error::fail;
use crate::layout::{Field, Layout};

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
    /// Whether a flag is set in any of the n steps.
    Any {
        field: usize,
    },
    /// The sum to the episode's end.
    ToGo {
        field: usize,
        discounted: bool,
    },
    Discount,
    /// The discount for each agent, from its own flags.
    AgentDiscount {
        terminated: usize,
        truncated: usize,
        present: usize,
    },
    StepId,
    EpisodeId,
    Timestep,
    StepsLeft,
    Mask,
    IsPad,
    IsFirst,
    IsLast,
    HasNext,
    Constant(u64),
    /// A value for each of a dataset's episodes, in the column's dtype.
    Table {
        values: Arc<[u8]>,
        shape: Vec<usize>,
    },
    /// What is known of an episode once it has ended.
    Episode(Property),
    /// How far ahead the column's goal is.
    GoalSteps,
    /// The importance weight: the one value that belongs to a window, not to each of its steps.
    Weight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    Length,
    /// Of all steps and elements of a field.
    Total(usize),
    /// These two count their kinds from 1, so that padding is none of them.
    Start,
    End,
    Seed,
    HasSeed,
    Policy,
    Task,
    Env,
    HasFinalObs,
}

/// An axis along which a column has its values for other steps of the episode, so many from the drawn one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Around {
    pub offsets: Vec<i32>,
    pub pad: Pad,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub value: Value,
    pub dtype: Dtype,
    pub around: Option<Around>,
    /// It is not the drawn step's value, but that of the observation which this of the sampler's goals picks.
    pub goal: Option<usize>,
    /// Whether to look if its dtype changes a value by more than rounding.
    pub checked: bool,
}

fn furthest(offsets: &[i32]) -> (u64, u64) {
    let furthest = |sign: i64| offsets.iter().map(|&offset| sign * i64::from(offset)).fold(0, i64::max) as u64;
    (furthest(-1), furthest(1))
}

/// A variable value is gathered as its offset and its length in the batch's heap, each a `u64`.
pub const REFERENCE_BYTES: usize = 16;

impl Column {
    pub fn new(value: Value, dtype: Dtype) -> Column {
        Column { value, dtype, around: None, goal: None, checked: false }
    }

    pub fn field(&self) -> Option<usize> {
        match self.value {
            Value::Field { field, .. } | Value::Sum { field } | Value::Any { field } => Some(field),
            Value::ToGo { field, .. } | Value::AgentDiscount { terminated: field, .. } => Some(field),
            _ => None,
        }
    }

    pub fn reads(&self) -> Option<&Reads> {
        if let Value::Field { reads, .. } = &self.value { Some(reads) } else { None }
    }

    /// The most steps by which `around` goes back and on.
    pub fn moves(&self) -> (u64, u64) {
        self.around.as_ref().map_or((0, 0), |around| furthest(&around.offsets))
    }

    /// How many rows it needs before a step's own and after it, if the episode has them.
    pub fn extent(&self, n_step: u64) -> (u64, u64) {
        let (before, after) = match self.reads() {
            None => (0, n_step + u64::from(self.value == Value::HasNext)),
            Some(Reads { anchor: Anchor::Step, offsets, .. }) => furthest(offsets),
            // At an episode's end, the n steps are as few as one.
            Some(Reads { anchor: Anchor::Last, offsets, .. }) => (furthest(offsets).0, n_step + furthest(offsets).1),
            Some(Reads { anchor: Anchor::First, .. }) => (0, 0),
        };
        // The row of an observation is a step's only if another follows it.
        let after = if self.value == Value::IsPad { 1 } else { after.max(self.around.is_some().into()) };
        (before + self.moves().0, after + self.moves().1)
    }

    pub fn check(&self, layout: &Layout) -> Result<()> {
        let in_row = |index: usize| layout.fields.get(index).filter(|field| field.is_in_row()).map(Field::elements);
        let is_possible = match self.value {
            Value::Field { field, reads: Reads { anchor, ref offsets, axis, .. } } => {
                let has_offsets = offsets.len() == 1 || (axis && !offsets.is_empty());
                field < layout.fields.len() && if anchor == Anchor::First { offsets == &[0] } else { has_offsets }
            }
            Value::AgentDiscount { terminated, truncated, present } => {
                [truncated, present].iter().all(|&other| in_row(other).is_some() && in_row(other) == in_row(terminated))
            }
            Value::Episode(Property::Total(field)) => in_row(field).is_some(),
            _ => self.field().is_none_or(|field| in_row(field).is_some()),
        };
        let can_move = matches!(
            self.value,
            Value::Field { .. }
                | Value::Sum { .. }
                | Value::Any { .. }
                | Value::AgentDiscount { .. }
                | Value::Discount
                | Value::IsPad
        );
        let moves =
            self.around.as_ref().is_none_or(|around| can_move && self.goal.is_none() && !around.offsets.is_empty());
        let looks_back = |reads: &Reads| reads.anchor == Anchor::Step && furthest(&reads.offsets).1 == 0;
        let suits_goal =
            if self.goal.is_some() { self.reads().is_none_or(looks_back) } else { self.value != Value::GoalSteps };
        if !(is_possible && moves && suits_goal) {
            fail!(Invalid, "{self:?} cannot be gathered from this source");
        }
        Ok(())
    }

    pub fn is_variable(&self, layout: &Layout) -> bool {
        self.field().is_some_and(|field| layout.fields[field].variable)
    }

    /// The axes of one step's value.
    pub fn shape(&self, layout: &Layout) -> Vec<usize> {
        if let Value::Table { shape, .. } = &self.value {
            return shape.clone();
        }
        let offsets = self.reads().filter(|reads| reads.axis).map(|reads| reads.offsets.len());
        let offsets = self.around.iter().map(|around| around.offsets.len()).chain(offsets);
        let field = self.field().map(|field| &layout.fields[field]).filter(|field| !field.variable);
        offsets.chain(field.into_iter().flat_map(|field| field.shape.iter().copied())).collect()
    }

    /// The bytes of one step's value.
    pub fn size(&self, layout: &Layout) -> usize {
        let element = if self.is_variable(layout) { REFERENCE_BYTES } else { self.dtype.size() };
        self.shape(layout).iter().product::<usize>() * element
    }
}
