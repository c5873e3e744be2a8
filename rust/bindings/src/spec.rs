//! The arguments in which the Python layer says what it wants, from `rollstore/storage/columns.py` and others.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rollstore_core::dtype::Dtype;
use rollstore_core::layout::{self, Role};
use rollstore_core::sample::{self, Anchor, OrderKind, Pad, Property, Shape, Value};

fn unknown<T>(what: &str, name: &str) -> PyResult<T> {
    Err(PyValueError::new_err(format!("there is no {what} {name:?}")))
}

fn dtype(name: &str) -> PyResult<Dtype> {
    Dtype::from_name(name).map_or_else(|| unknown("dtype", name), Ok)
}

#[derive(FromPyObject)]
pub struct Field {
    name: String,
    role: String,
    dtype: String,
    shape: Vec<usize>,
    variable: bool,
}

pub fn fields(fields: Vec<Field>) -> PyResult<Vec<layout::Field>> {
    let field = |field: Field| {
        let role = match field.role.as_str() {
            "obs" => Role::Obs,
            "step" => Role::Step,
            "info" => Role::Info,
            other => return unknown("role", other),
        };
        let mut made = layout::Field::new(&field.name, role, dtype(&field.dtype)?, &field.shape);
        made.variable = field.variable;
        Ok(made)
    };
    fields.into_iter().map(field).collect()
}

#[derive(FromPyObject)]
struct Reads {
    anchor: String,
    offsets: Vec<i32>,
    axis: bool,
    pad: String,
}

impl Reads {
    fn checked(self) -> PyResult<sample::Reads> {
        let anchor = match self.anchor.as_str() {
            "step" => Anchor::Step,
            "last" => Anchor::Last,
            "first" => Anchor::First,
            other => return unknown("anchor", other),
        };
        Ok(sample::Reads { anchor, offsets: self.offsets, axis: self.axis, pad: pad(&self.pad)? })
    }
}

fn pad(name: &str) -> PyResult<Pad> {
    match name {
        "edge" => Ok(Pad::Edge),
        "zeros" => Ok(Pad::Zeros),
        other => unknown("padding", other),
    }
}

#[derive(FromPyObject)]
struct Around {
    offsets: Vec<i32>,
    pad: String,
}

#[derive(FromPyObject)]
pub struct Column {
    value: String,
    dtype: String,
    field: Option<usize>,
    reads: Option<Reads>,
    around: Option<Around>,
    goal: Option<usize>,
    checked: bool,
    numbers: Vec<usize>,
    table: PyBackedBytes,
}

fn property(name: &str, field: Option<usize>) -> PyResult<Property> {
    Ok(match (name, field) {
        ("length", _) => Property::Length,
        ("total", Some(field)) => Property::Total(field),
        ("start", _) => Property::Start,
        ("end", _) => Property::End,
        ("seed", _) => Property::Seed,
        ("has_seed", _) => Property::HasSeed,
        ("policy", _) => Property::Policy,
        ("task", _) => Property::Task,
        ("env", _) => Property::Env,
        ("has_final_obs", _) => Property::HasFinalObs,
        (other, _) => return unknown("column", other),
    })
}

pub fn columns(columns: Vec<Column>) -> PyResult<Vec<sample::Column>> {
    let column = |Column { value, field, reads, around, goal, checked, numbers, table, dtype: name }| {
        let value = match (value.as_str(), field, reads, &numbers[..]) {
            ("field", Some(field), Some(reads), _) => Value::Field { field, reads: reads.checked()? },
            ("sum", Some(field), ..) => Value::Sum { field },
            ("any", Some(field), ..) => Value::Any { field },
            ("to_go", Some(field), ..) => Value::ToGo { field, discounted: false },
            ("discounted_to_go", Some(field), ..) => Value::ToGo { field, discounted: true },
            ("discount", ..) => Value::Discount,
            ("agent_discount", Some(terminated), _, &[truncated, present]) => {
                Value::AgentDiscount { terminated, truncated, present }
            }
            ("step_id", ..) => Value::StepId,
            ("episode_id", ..) => Value::EpisodeId,
            ("timestep", ..) => Value::Timestep,
            ("steps_left", ..) => Value::StepsLeft,
            ("mask", ..) => Value::Mask,
            ("is_pad", ..) => Value::IsPad,
            ("is_first", ..) => Value::IsFirst,
            ("is_last", ..) => Value::IsLast,
            ("has_next", ..) => Value::HasNext,
            ("constant", _, _, &[number]) => Value::Constant(number as u64),
            ("table", ..) => Value::Table { values: table[..].into(), shape: numbers },
            ("goal_steps", ..) => Value::GoalSteps,
            ("weight", ..) => Value::Weight,
            (other, ..) => Value::Episode(property(other, field)?),
        };
        let around =
            around.map(|it| pad(&it.pad).map(|pad| sample::Around { offsets: it.offsets, pad })).transpose()?;
        Ok(sample::Column { value, dtype: dtype(&name)?, around, goal, checked })
    };
    columns.into_iter().map(column).collect()
}

#[derive(FromPyObject)]
struct Goal {
    shares: [f64; 4],
    gamma: Option<f64>,
    must_be_final: bool,
}

#[derive(FromPyObject)]
pub struct Spec {
    batch_size: usize,
    order: String,
    alpha: f64,
    shape: String,
    length: u32,
    n_step: u32,
    gamma: f64,
    prefetch: usize,
    stride: u32,
    include_final: bool,
    drop_last: bool,
    goals: Vec<Goal>,
}

impl Spec {
    pub fn checked(self) -> PyResult<sample::Spec> {
        let Spec { batch_size, alpha, length, n_step, gamma, prefetch, stride, include_final, drop_last, .. } = self;
        let order = match self.order.as_str() {
            "uniform" => OrderKind::Uniform,
            "epoch" => OrderKind::Epoch,
            "blocks" => OrderKind::Blocks,
            "sequential" => OrderKind::Sequential,
            "prioritized" => OrderKind::Prioritized { alpha },
            other => return unknown("order", other),
        };
        let shape = match self.shape.as_str() {
            "step" => Shape::Step,
            "inside" => Shape::Inside(length),
            "pad" => Shape::Pad(length),
            "cross" => Shape::Cross(length),
            "episode" => Shape::Episode,
            other => return unknown("window", other),
        };
        let goal = |Goal { shares, gamma, must_be_final }| sample::Goal { shares, gamma, must_be_final };
        let goals = self.goals.into_iter().map(goal).collect();
        Ok(sample::Spec { batch_size, order, shape, n_step, gamma, prefetch, stride, include_final, drop_last, goals })
    }
}
