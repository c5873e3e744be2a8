//! Checks the arguments of `add` or the columns of a block, and brings each leaf into its stored dtype, before anything is stored.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rollstore_core::block::Values;
use rollstore_core::dtype::{self, Dtype, Loss, Number};
use rollstore_core::layout::{Field, Layout, Role};
use smallvec::SmallVec;

use crate::array::Array;
use crate::errors::{instead, warn};
use crate::tree::{Tree, count_keys, unexpected_keys};

/// How the Python layer describes the arguments: `Schema.arguments` in `storage/schema.py`.
#[derive(FromPyObject)]
pub struct Template<'py> {
    obs: Bound<'py, PyAny>,
    action: Bound<'py, PyAny>,
    extras: Bound<'py, PyAny>,
    info: Vec<usize>,
    narrowed: Vec<usize>,
    optional_cost: bool,
}

pub struct Arguments {
    pub layout: Arc<Layout>,
    /// Each field's name.
    names: Vec<Py<PyString>>,
    obs: Tree,
    next_obs: Tree,
    action: Tree,
    extras: Vec<(Py<PyString>, Tree)>,
    info: Vec<usize>,
    optional_cost: bool,
    /// The fields for which `dtypes` asked for rounding.
    narrowed: Vec<bool>,
    /// For each field, whether it has been warned of rounded floats.
    warned: Vec<AtomicBool>,
}

/// The arguments of one call.
pub struct Given<'a, 'py> {
    pub obs: &'a Bound<'py, PyAny>,
    pub action: &'a Bound<'py, PyAny>,
    pub reward: &'a Bound<'py, PyAny>,
    pub next_obs: &'a Bound<'py, PyAny>,
    pub terminated: &'a Bound<'py, PyAny>,
    pub truncated: &'a Bound<'py, PyAny>,
    pub extras: Option<&'a Bound<'py, PyAny>>,
    /// For each info field, a sequence with each step's JSON.
    pub info: Option<Bound<'py, PyAny>>,
}

/// The fields of some rows, and of the observations before them, in their stored dtypes.
pub struct Converted<'a> {
    pub columns: &'a [Values<'a>],
    pub before: &'a [Values<'a>],
    pub has_cost: bool,
}

/// Which columns a block must have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    Observations,
    Steps,
}

type Leaves<'py> = SmallVec<[Leaf<'py>; 12]>;

/// One leaf in its stored dtype.
#[derive(Default)]
enum Leaf<'py> {
    #[default]
    Absent,
    Array(Array<'py>),
    Scalar([u8; 8], u8),
    Made(Box<(Vec<u8>, Vec<usize>)>),
}

impl Leaf<'_> {
    #[inline(always)]
    fn column(&self) -> Values<'_> {
        match self {
            Leaf::Absent => Values::default(),
            Leaf::Array(array) => Values { data: array.bytes(), ends: &[] },
            Leaf::Scalar(bytes, size) => Values { data: &bytes[..*size as usize], ends: &[] },
            Leaf::Made(made) => Values { data: &made.0, ends: &made.1 },
        }
    }
}

impl Arguments {
    pub fn new(layout: Arc<Layout>, template: Template) -> PyResult<Arguments> {
        let fields = layout.fields.len();
        let Tree::Dict(_, extras) = Tree::new("extras", &template.extras, fields)? else {
            return Err(PyTypeError::new_err("extras: expected a dict"));
        };
        let name = |field: &Field| PyString::intern(template.obs.py(), &field.name).unbind();
        Ok(Arguments {
            names: layout.fields.iter().map(name).collect(),
            obs: Tree::new("obs", &template.obs, layout.obs_fields)?,
            next_obs: Tree::new("next_obs", &template.obs, layout.obs_fields)?,
            action: Tree::new("action", &template.action, fields)?,
            extras,
            info: template.info.into_iter().filter(|&field| field < fields).collect(),
            optional_cost: template.optional_cost,
            narrowed: (0..fields).map(|field| template.narrowed.contains(&field)).collect(),
            warned: (0..fields).map(|_| AtomicBool::new(false)).collect(),
            layout,
        })
    }

    /// Calls `store` with `count` steps, or with one that has no leading axis.
    #[inline]
    pub fn with_steps<'py, T>(
        &self,
        given: Given<'_, 'py>,
        count: Option<usize>,
        store: impl FnOnce(Converted) -> PyResult<T>,
    ) -> PyResult<T> {
        let (layout, batched) = (&*self.layout, count.is_some());
        let mut leaves = Leaves::new();
        leaves.resize_with(layout.fields.len() + layout.obs_fields, Leaf::default);
        let (after, before) = leaves.split_at_mut(layout.fields.len());
        self.obs
            .walk(given.obs, batched, &mut |field, value| self.convert(field, "", value, count, &mut before[field]))?;
        self.next_obs.walk(given.next_obs, batched, &mut |field, value| {
            self.convert(field, "next_", value, count, &mut after[field])
        })?;
        let mut take =
            |field: usize, value: &Bound<'py, PyAny>| self.convert(field, "", value, count, &mut after[field]);
        self.action.walk(given.action, batched, &mut take)?;
        take(layout.reward, given.reward)?;
        take(layout.terminated, given.terminated)?;
        take(layout.truncated, given.truncated)?;
        if given.extras.is_some() || self.extras.len() > usize::from(self.optional_cost) {
            let none = given.obs.py().None().into_bound(given.obs.py());
            self.walk_extras(given.extras.unwrap_or(&none), batched, &mut take)?;
        }
        if let Some(info) = &given.info {
            for (position, &field) in self.info.iter().enumerate() {
                after[field] = strings(&layout.fields[field], "", &info.get_item(position)?, count.or(Some(1)))?;
            }
        }
        self.with_leaves(&leaves, store)
    }

    /// Calls `store` with a block's `count` rows, and with the observations `before` them if it has those.
    #[inline]
    pub fn with_columns<'py, T>(
        &self,
        columns: &Bound<'py, PyDict>,
        before: Option<&Bound<'py, PyDict>>,
        count: usize,
        needs: Needs,
        store: impl FnOnce(Converted) -> PyResult<T>,
    ) -> PyResult<T> {
        let (fields, mut leaves) = (self.layout.fields.len(), Leaves::new());
        leaves.resize_with(fields, Leaf::default);
        if let Some(before) = before {
            leaves.resize_with(2 * fields, Leaf::default);
            self.convert_columns(before, "", count, Needs::Observations, &mut leaves[fields..])?;
        }
        if needs != Needs::Nothing {
            let obs_prefix = if before.is_some() { "next_" } else { "" };
            self.convert_columns(columns, obs_prefix, count, needs, &mut leaves[..fields])?;
        }
        self.with_leaves(&leaves, store)
    }

    #[inline(always)]
    fn with_leaves<T>(&self, leaves: &[Leaf], store: impl FnOnce(Converted) -> PyResult<T>) -> PyResult<T> {
        let has_cost = self.layout.cost.is_some_and(|cost| !matches!(leaves[cost], Leaf::Absent));
        let mut values: SmallVec<[Values; 12]> = SmallVec::from_elem(Values::default(), leaves.len());
        values.iter_mut().zip(leaves).for_each(|(column, leaf)| *column = leaf.column());
        let (columns, before) = values.split_at(self.layout.fields.len());
        store(Converted { columns, before, has_cost })
    }

    fn convert_columns<'py>(
        &self,
        columns: &Bound<'py, PyDict>,
        obs_prefix: &str,
        count: usize,
        needs: Needs,
        leaves: &mut [Leaf<'py>],
    ) -> PyResult<()> {
        let mut found = 0;
        for (index, (field, name)) in self.layout.fields.iter().zip(&self.names).enumerate() {
            if field.role == Role::Step && needs != Needs::Steps {
                continue;
            }
            let prefix = if field.role == Role::Obs { obs_prefix } else { "" };
            if let Some(column) = columns.get_item(name)? {
                self.convert(index, prefix, &column, Some(count), &mut leaves[index])?;
                found += 1;
            } else if !self.is_optional(index) {
                let message = format!("{prefix}{}: expected a value for each step, got none", field.name);
                return Err(PyValueError::new_err(message));
            }
        }
        if needs == Needs::Steps && found < columns.len() {
            return Err(unexpected_keys("columns", self.names.iter(), columns));
        }
        Ok(())
    }

    fn is_optional(&self, field: usize) -> bool {
        self.info.contains(&field) || (self.optional_cost && self.layout.cost == Some(field))
    }

    fn walk_extras<'py>(
        &self,
        extras: &Bound<'py, PyAny>,
        batched: bool,
        take: &mut impl FnMut(usize, &Bound<'py, PyAny>) -> PyResult<()>,
    ) -> PyResult<()> {
        let refuse = || unexpected_keys("extras", self.extras.iter().map(|(key, _)| key), extras);
        let mut left = count_keys(extras)?.ok_or_else(refuse)?;
        for (key, tree) in &self.extras {
            if extras.contains(key)? {
                tree.walk(&extras.get_item(key)?, batched, take)?;
                left -= 1;
            } else if !(self.optional_cost && matches!(tree, Tree::Leaf(field) if Some(*field) == self.layout.cost)) {
                return Err(refuse());
            }
        }
        if left > 0 { Err(refuse()) } else { Ok(()) }
    }

    #[inline]
    fn convert<'py>(
        &self,
        index: usize,
        prefix: &str,
        value: &Bound<'py, PyAny>,
        count: Option<usize>,
        leaf: &mut Leaf<'py>,
    ) -> PyResult<()> {
        let field = &self.layout.fields[index];
        if field.variable {
            *leaf = strings(field, prefix, value, count)?;
        } else if let Some(number) = (count.is_none() && field.shape.is_empty()).then(|| python_number(value)).flatten()
        {
            *leaf = match (number, field.dtype) {
                (Number::Float(float), Dtype::Float64) => Leaf::Scalar(float.to_le_bytes(), 8),
                (Number::Int(flag @ (0 | 1)), Dtype::Bool) => Leaf::Scalar((flag as u64).to_le_bytes(), 1),
                _ => self.cast_number(value.py(), index, prefix, number)?,
            };
        } else {
            let array = Array::of_any_kind(value)
                .map_err(|cause| instead(value.py(), cause, |cause| no_array(field, prefix, value, Some(cause))))?;
            let Some(dtype) = array.dtype() else { return Err(no_array(field, prefix, array.object(), None)) };
            if !array.shape().iter().eq(count.iter().chain(&field.shape)) {
                return Err(wrong_shape(field, prefix, count, &array));
            }
            *leaf = if dtype == field.dtype {
                Leaf::Array(array)
            } else {
                refuse_rounded_list(field, prefix, value, &array)?;
                self.cast_array(index, prefix, &array, dtype)?
            };
        }
        Ok(())
    }

    #[inline(never)]
    fn cast_number<'py>(&self, py: Python<'py>, index: usize, prefix: &str, number: Number) -> PyResult<Leaf<'py>> {
        let dtype = self.layout.fields[index].dtype;
        let (mut bytes, size) = ([0; 8], dtype.size());
        dtype.store(number, &mut bytes[..size]);
        self.judge(py, index, prefix, (number.loss(dtype.load(&bytes[..size])), number))?;
        Ok(Leaf::Scalar(bytes, size as u8))
    }

    #[inline(never)]
    fn cast_array<'py>(&self, index: usize, prefix: &str, array: &Array<'py>, from: Dtype) -> PyResult<Leaf<'py>> {
        let to = self.layout.fields[index].dtype;
        let mut bytes = vec![0; array.bytes().len() / from.size() * to.size()];
        self.judge(array.object().py(), index, prefix, dtype::cast_checked(from, array.bytes(), to, &mut bytes))?;
        Ok(Leaf::Made(Box::new((bytes, Vec::new()))))
    }

    #[inline]
    fn judge(&self, py: Python<'_>, index: usize, prefix: &str, (loss, value): (Loss, Number)) -> PyResult<()> {
        if loss == Loss::None || (loss == Loss::Rounded && self.narrowed[index]) {
            return Ok(());
        }
        // The nearest float to an integer is another integer: another id, count or time.
        let is_harmless = loss == Loss::Rounded && matches!(value, Number::Float(_));
        if is_harmless && self.warned[index].load(Relaxed) {
            return Ok(());
        }
        let Field { name, dtype, .. } = &self.layout.fields[index];
        let value = match value {
            Number::Int(value) => value.to_string(),
            Number::Float(value) => format!("{value:?}"),
        };
        let message = format!("{prefix}{name}: expected values that {} holds exactly, got {value}", dtype.name());
        if !is_harmless {
            return Err(PyValueError::new_err(message));
        }
        warn(py, "ROUNDED", &format!("{message}; such values are rounded"))?;
        self.warned[index].store(true, Relaxed);
        Ok(())
    }
}

#[inline]
fn python_number(value: &Bound<'_, PyAny>) -> Option<Number> {
    if let Ok(flag) = value.cast_exact::<PyBool>() {
        Some(Number::Int(flag.is_true().into()))
    } else if value.is_exact_instance_of::<PyInt>() {
        value.extract::<i64>().ok().map(|value| Number::Int(value.into()))
    } else {
        value.cast::<PyFloat>().ok().map(|float| Number::Float(float.value()))
    }
}

/// Text, or the JSON that the Python layer made of infos, as UTF-8; or encoded pictures.
fn strings<'py>(field: &Field, prefix: &str, value: &Bound<'py, PyAny>, count: Option<usize>) -> PyResult<Leaf<'py>> {
    let (name, mut data, mut ends) = (&field.name, Vec::new(), Vec::new());
    let mut push = |item: &Bound<'py, PyAny>| {
        if field.picture_codec().is_some() {
            data.extend_from_slice(item.cast::<PyBytes>()?.as_bytes());
            ends.push(data.len());
            return Ok(());
        }
        let Ok(text) = item.cast::<PyString>() else {
            return Err(PyTypeError::new_err(format!(
                "{prefix}{name}: expected a str, got {}",
                item.get_type().name()?
            )));
        };
        let bytes =
            text.to_str().map_err(|error| PyValueError::new_err(format!("{prefix}{name}: {error}")))?.as_bytes();
        if bytes.len() > field.size() {
            let message =
                format!("{prefix}{name}: expected at most {} bytes of UTF-8, got {}", field.size(), bytes.len());
            return Err(PyValueError::new_err(message));
        }
        data.extend_from_slice(bytes);
        ends.push(data.len());
        Ok(())
    };
    match count {
        None => push(value)?,
        Some(count) if !value.is_instance_of::<PyString>() && value.len().ok() == Some(count) => {
            (0..count).try_for_each(|index| push(&value.get_item(index)?))?;
        }
        Some(count) => {
            let message = format!(
                "{prefix}{name}: expected a sequence of {count} strings, got {:.80}",
                value.repr()?.to_string()
            );
            return Err(PyValueError::new_err(message));
        }
    }
    Ok(Leaf::Made(Box::new((data, ends))))
}

/// NumPy makes float64 of a list that mixes large integers with floats or with negative ones, and so rounds them.
fn refuse_rounded_list(field: &Field, prefix: &str, value: &Bound<'_, PyAny>, array: &Array) -> PyResult<()> {
    let is_list = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
    let large = |bytes| Dtype::Float64.load(bytes).float().abs() >= 2f64.powi(53);
    if is_list
        && matches!((array.dtype(), field.dtype), (Some(Dtype::Float64), Dtype::Int64 | Dtype::Uint64))
        && array.bytes().chunks_exact(8).any(large)
    {
        let (name, dtype) = (&field.name, field.dtype.name());
        let message =
            format!("{prefix}{name}: expected an array of {dtype}, got a list whose numbers NumPy would round");
        return Err(PyValueError::new_err(message));
    }
    Ok(())
}

#[cold]
fn no_array(field: &Field, prefix: &str, value: &Bound<'_, PyAny>, cause: Option<PyErr>) -> PyErr {
    let got = value.repr().map_or_else(|_| "something else".into(), |text| text.to_string());
    let why = cause.map_or(String::new(), |cause| format!(" ({cause})"));
    PyTypeError::new_err(format!(
        "{prefix}{}: expected an array of {}, got {got:.80}{why}",
        field.name,
        field.dtype.name()
    ))
}

#[cold]
fn wrong_shape(field: &Field, prefix: &str, count: Option<usize>, array: &Array) -> PyErr {
    let show =
        |shape: &[usize]| PyTuple::new(array.object().py(), shape).map_or(String::new(), |shape| shape.to_string());
    let expected: Vec<usize> = count.iter().chain(&field.shape).copied().collect();
    PyValueError::new_err(format!(
        "{prefix}{}: expected shape {}, got {}",
        field.name,
        show(&expected),
        show(array.shape())
    ))
}
