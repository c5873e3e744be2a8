//! What one array of a batch holds.

use serde::Deserialize;

use crate::Result;
use crate::dtype::Dtype;
use crate::error::fail;
use crate::layout::{Layout, Place, Role};

/// Which of the rows round a step a field is taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tap {
    /// The row of `obs`.
    Before,
    /// The row of the step's own action, reward and extras.
    After,
    /// The row that ends the n steps: `next_obs` and the flags.
    Last,
    /// The row of the step that follows the n steps, or zeros.
    Next,
    /// The episode's first row.
    First,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(tag = "value", rename_all = "snake_case")]
pub enum Value {
    Field {
        field: usize,
        tap: Tap,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Column {
    #[serde(flatten)]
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

    pub fn check(&self, layout: &Layout) -> Result<()> {
        let Some(index) = self.field() else { return Ok(()) };
        match (layout.fields.get(index), self.value) {
            (Some(_), Value::Field { .. }) => Ok(()),
            (Some(field), _) if matches!(field.place, Place::Row { .. }) => Ok(()),
            _ => fail!(Invalid, "{self:?} cannot be gathered from this source"),
        }
    }

    pub fn is_variable(&self, layout: &Layout) -> bool {
        self.field().is_some_and(|field| layout.fields[field].variable)
    }

    /// Whether it is `obs` or `next_obs`, which a frame stack applies to.
    pub fn is_stacked(&self, layout: &Layout) -> bool {
        matches!(self.value, Value::Field { field, tap: Tap::Before | Tap::Last } if layout.fields[field].role == Role::Obs)
    }

    /// The axes of one step's value.
    pub fn shape(&self, layout: &Layout, stack: usize) -> Vec<usize> {
        let frames = (stack > 1 && self.is_stacked(layout)).then_some(stack);
        let field = self.field().map(|field| &layout.fields[field]).filter(|field| !field.variable);
        frames.into_iter().chain(field.into_iter().flat_map(|field| field.shape.iter().copied())).collect()
    }

    /// The bytes of one step's value.
    pub fn size(&self, layout: &Layout, stack: usize) -> usize {
        let element = if self.is_variable(layout) { REFERENCE_BYTES } else { self.dtype.size() };
        self.shape(layout, stack).iter().product::<usize>() * element
    }
}
