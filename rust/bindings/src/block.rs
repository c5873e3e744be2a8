//! Reads a `Block` or `Transitions` of `storage/block.py`.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rollstore_core::block::{Block, SKIP, START};
use rollstore_core::dtype::Dtype;
use rollstore_core::intake::{self, Autoreset};

use crate::array::Array;
use crate::envs::Envs;
use crate::input::{Arguments, Needs};
use crate::origins::Origins;

/// One source of rows for one target.
#[pyclass(frozen, module = "rollstore._core")]
pub struct Author(intake::Author);

#[pymethods]
impl Author {
    #[new]
    fn new() -> Author {
        Author(intake::Author::default())
    }
}

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Rows(&'a intake::Author),
    /// Transitions, of which each `width` are as one call of `add`.
    Rounds {
        width: usize,
        autoreset: Option<Autoreset>,
    },
    /// Consecutive transitions of one lane.
    Consecutive,
    /// The same, and they are whole episodes.
    Episodes,
}

pub fn parse_autoreset(given: &Bound<'_, PyAny>) -> PyResult<Autoreset> {
    match given.extract::<&str>() {
        Ok("next_step") => Ok(Autoreset::NextStep),
        Ok("same_step") => Ok(Autoreset::SameStep),
        Ok("disabled") => Ok(Autoreset::Disabled),
        _ => Err(PyValueError::new_err(format!(
            "autoreset: expected 'next_step', 'same_step', 'disabled' or None, got {:.80}",
            given.repr()?.to_string()
        ))),
    }
}

pub struct GivenBlock<'a, 'py> {
    pub object: &'a Bound<'py, PyAny>,
    pub kind: Kind<'a>,
}

#[inline]
fn unless_none(value: Bound<'_, PyAny>) -> Option<Bound<'_, PyAny>> {
    (!value.is_none()).then_some(value)
}

impl<'a, 'py> GivenBlock<'a, 'py> {
    #[inline]
    pub fn new(object: &'a Bound<'py, PyAny>, author: Option<&'a Author>) -> PyResult<Self> {
        let py = object.py();
        let kind = if let Some(author) = author {
            Kind::Rows(&author.0)
        } else if let Some(width) = object.getattr(intern!(py, "width"))?.extract()? {
            let autoreset = unless_none(object.getattr(intern!(py, "autoreset"))?);
            Kind::Rounds { width, autoreset: autoreset.as_ref().map(parse_autoreset).transpose()? }
        } else if object.getattr(intern!(py, "is_whole"))?.is_truthy()? {
            Kind::Episodes
        } else {
            Kind::Consecutive
        };
        Ok(GivenBlock { object, kind })
    }

    /// Checks and casts all of it, and then calls `store` with it and with whether it has a cost.
    #[inline]
    pub fn with_block(
        &self,
        arguments: &Arguments,
        envs: &Envs,
        store: impl FnOnce(Block, bool) -> PyResult<()>,
    ) -> PyResult<()> {
        let (py, object) = (self.object.py(), self.object);
        let lanes = Array::of(&object.getattr(intern!(py, "lanes"))?)?;
        let lanes = envs.lanes(&lanes)?;
        let marks = unless_none(object.getattr(intern!(py, "marks"))?).map(|marks| Array::of(&marks)).transpose()?;
        let marks = marks.as_ref().map_or(Ok(&[][..]), |marks| checked_marks(marks, lanes.len()))?;
        let origins = unless_none(object.getattr(intern!(py, "origins"))?);
        let origins = origins.map(|origins| Origins::new(origins.cast()?, lanes.len())).transpose()?;
        let origin = origins.as_ref().map(|origins| |row| origins.get(row));

        let columns = object.getattr(intern!(py, "columns"))?.cast_into::<PyDict>()?;
        let (mut before, mut needs) = (None, Needs::Steps);
        if let Kind::Rows(_) = self.kind {
            needs = needs_of(marks, lanes.len());
        } else {
            self.check_lanes(&lanes)?;
            before = Some(object.getattr(intern!(py, "before"))?.cast_into::<PyDict>()?);
        }
        arguments.with_columns(&columns, before.as_ref(), lanes.len(), needs, |converted| {
            let block = Block::of_transitions(&lanes, converted.before, converted.columns);
            store(Block { marks, origins: origin.as_ref().map(|origin| origin as _), ..block }, converted.has_cost)
        })
    }

    fn check_lanes(&self, lanes: &[usize]) -> PyResult<()> {
        let fits = match self.kind {
            Kind::Rounds { width, .. } => width <= lanes.len() && lanes.len().is_multiple_of(width),
            _ => lanes.iter().all(|&lane| lane == lanes[0]),
        };
        if fits { Ok(()) } else { Err(PyValueError::new_err("lanes: expected whole rounds, or else one lane")) }
    }
}

fn checked_marks<'a>(marks: &'a Array, count: usize) -> PyResult<&'a [u8]> {
    if marks.dtype() != Some(Dtype::Uint8) || marks.shape() != [count] {
        let got = marks.object().to_string();
        return Err(PyValueError::new_err(format!("marks: expected {count} values of uint8, got {got:.80}")));
    }
    Ok(marks.bytes())
}

#[inline]
fn needs_of(marks: &[u8], count: usize) -> Needs {
    if marks.len() < count || marks.iter().any(|mark| mark & (START | SKIP) == 0) {
        Needs::Steps
    } else if marks.iter().any(|mark| mark & SKIP == 0) {
        Needs::Observations
    } else {
        Needs::Nothing
    }
}
