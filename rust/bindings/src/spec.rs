//! The arguments in which the Python layer says what it wants, from `rollstore/storage/columns.py` and others.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rollstore_core::dtype::Dtype;
use rollstore_core::layout::{self, Role};
use rollstore_core::sample::{self, Anchor, OrderKind, Pad, Shape, Value};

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
        let pad = match self.pad.as_str() {
            "edge" => Pad::Edge,
            "zeros" => Pad::Zeros,
            other => return unknown("padding", other),
        };
        Ok(sample::Reads { anchor, offsets: self.offsets, axis: self.axis, pad })
    }
}

#[derive(FromPyObject)]
pub struct Column {
    value: String,
    dtype: String,
    field: Option<usize>,
    reads: Option<Reads>,
}

pub fn columns(columns: Vec<Column>) -> PyResult<Vec<sample::Column>> {
    let column = |column: Column| {
        let value = match (column.value.as_str(), column.field, column.reads) {
            ("field", Some(field), Some(reads)) => Value::Field { field, reads: reads.checked()? },
            ("sum", Some(field), _) => Value::Sum { field },
            ("to_go", Some(field), _) => Value::ToGo { field },
            ("discount", ..) => Value::Discount,
            ("step_id", ..) => Value::StepId,
            ("episode_id", ..) => Value::EpisodeId,
            ("timestep", ..) => Value::Timestep,
            ("mask", ..) => Value::Mask,
            ("is_first", ..) => Value::IsFirst,
            ("has_next", ..) => Value::HasNext,
            ("weight", ..) => Value::Weight,
            (other, ..) => return unknown("column", other),
        };
        Ok(sample::Column { value, dtype: dtype(&column.dtype)? })
    };
    columns.into_iter().map(column).collect()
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
}

impl Spec {
    pub fn checked(self) -> PyResult<sample::Spec> {
        let Spec { batch_size, alpha, length, n_step, gamma, prefetch, .. } = self;
        let order = match self.order.as_str() {
            "uniform" => OrderKind::Uniform,
            "epoch" => OrderKind::Epoch,
            "blocks" => OrderKind::Blocks,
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
        Ok(sample::Spec { batch_size, order, shape, n_step, gamma, prefetch })
    }
}
