//! The dicts and tuples around the leaves of a nested value.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString, PyTuple};

use crate::errors::instead;

pub enum Tree {
    /// The number of a field or a column.
    Leaf(usize),
    Dict(String, Vec<(Py<PyString>, Tree)>),
    Tuple(String, Vec<Tree>),
}

impl Tree {
    /// From dicts and tuples that have numbers below `leaves` at their leaves. `name` is for messages.
    pub fn new(name: &str, template: &Bound<'_, PyAny>, leaves: usize) -> PyResult<Tree> {
        if let Ok(dict) = template.cast::<PyDict>() {
            let entry = |(key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
                // Formatting a Python object would run signal handlers, and swallow what they raise.
                let key: String = key.extract()?;
                Ok((
                    PyString::intern(template.py(), &key).unbind(),
                    Tree::new(&format!("{name}/{key}"), &value, leaves)?,
                ))
            };
            Ok(Tree::Dict(name.into(), dict.iter().map(entry).collect::<PyResult<_>>()?))
        } else if let Ok(tuple) = template.cast::<PyTuple>() {
            let item = |(index, item)| Tree::new(&format!("{name}/{index}"), &item, leaves);
            Ok(Tree::Tuple(name.into(), tuple.iter().enumerate().map(item).collect::<PyResult<_>>()?))
        } else {
            match template.extract()? {
                leaf if leaf < leaves => Ok(Tree::Leaf(leaf)),
                leaf => Err(PyValueError::new_err(format!("{name}: there is no leaf {leaf}"))),
            }
        }
    }

    pub fn build<'py>(
        &self,
        py: Python<'py>,
        leaf: &mut impl FnMut(usize) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Tree::Leaf(index) => leaf(*index),
            Tree::Dict(_, entries) => {
                let dict = PyDict::new(py);
                entries.iter().try_for_each(|(key, tree)| dict.set_item(key, tree.build(py, leaf)?))?;
                Ok(dict.into_any())
            }
            Tree::Tuple(_, items) => {
                let items = items.iter().map(|tree| tree.build(py, leaf)).collect::<PyResult<Vec<_>>>()?;
                Ok(PyTuple::new(py, items)?.into_any())
            }
        }
    }

    /// Visits the leaves of a value that has exactly this structure.
    #[inline]
    pub fn walk<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        batched: bool,
        leaf: &mut impl FnMut(usize, &Bound<'py, PyAny>) -> PyResult<()>,
    ) -> PyResult<()> {
        match self {
            Tree::Leaf(index) => leaf(*index, value),
            _ => self.walk_nested(value, batched, leaf),
        }
    }

    fn walk_nested<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        batched: bool,
        leaf: &mut dyn FnMut(usize, &Bound<'py, PyAny>) -> PyResult<()>,
    ) -> PyResult<()> {
        match self {
            Tree::Leaf(index) => leaf(*index, value),
            Tree::Dict(name, entries) => {
                let refuse = || unexpected_keys(name, entries.iter().map(|(key, _)| key), value);
                if count_keys(value)? != Some(entries.len()) {
                    return Err(refuse());
                }
                entries.iter().try_for_each(|(key, tree)| {
                    tree.walk_nested(
                        &value.get_item(key).map_err(|cause| instead(value.py(), cause, |_| refuse()))?,
                        batched,
                        leaf,
                    )
                })
            }
            Tree::Tuple(name, items) => {
                // In a batch, a list or an array might just as well have an item for each env.
                let is_sequence = value.is_instance_of::<PyTuple>() || (!batched && value.cast::<PyMapping>().is_err());
                if !is_sequence || value.len().ok() != Some(items.len()) {
                    let length = value.len().map_or(String::new(), |length| format!(" of {length}"));
                    let got = value.get_type().name()?;
                    return Err(PyValueError::new_err(format!(
                        "{name}: expected a tuple of {}, got {got}{length}",
                        items.len()
                    )));
                }
                items
                    .iter()
                    .enumerate()
                    .try_for_each(|(index, tree)| tree.walk_nested(&value.get_item(index)?, batched, leaf))
            }
        }
    }
}

/// `None` unless it is a mapping. The `len` of a `TensorDict` is its batch size.
#[inline]
pub fn count_keys(value: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    if let Ok(dict) = value.cast::<PyDict>() {
        return Ok(Some(dict.len()));
    }
    value.cast::<PyMapping>().ok().map(|mapping| Ok(mapping.keys()?.len())).transpose()
}

#[cold]
pub fn unexpected_keys<'a>(
    name: &str,
    keys: impl Iterator<Item = &'a Py<PyString>>,
    value: &Bound<'_, PyAny>,
) -> PyErr {
    let keys: Vec<String> = keys.map(|key| format!("'{key}'")).collect();
    let got = match value.cast::<PyMapping>().ok().and_then(|mapping| mapping.keys().ok()) {
        Some(keys) => format!("the keys {keys}"),
        None if value.is_none() => "None".into(),
        None => value.get_type().name().map_or("something else".into(), |name| name.to_string()),
    };
    PyValueError::new_err(format!("{name}: expected a dict with the keys [{}], got {got}", keys.join(", ")))
}
