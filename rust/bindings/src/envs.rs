//! The `envs` argument.

use std::borrow::Cow;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rollstore_core::dtype::{Dtype, Number};

use crate::array::Array;
use crate::errors::instead;

/// The envs that a target writes.
#[derive(Clone)]
pub struct Envs {
    /// Envs are numbered below this.
    pub count: usize,
    /// Whether steps come with a leading axis.
    pub batched: bool,
    own: Vec<usize>,
    is_own: Vec<bool>,
}

impl Envs {
    pub fn all(count: usize, batched: bool) -> Envs {
        Envs { count, batched, own: (0..count).collect(), is_own: vec![true; count] }
    }

    pub fn only(&self, envs: &Bound<'_, PyAny>) -> PyResult<Envs> {
        let (own, mut is_own) = (self.choose(Some(envs))?.into_owned(), vec![false; self.count]);
        for &env in &own {
            if std::mem::replace(&mut is_own[env], true) {
                return Err(PyValueError::new_err(format!("envs: expected each env once, got {env} twice")));
            }
        }
        Ok(Envs { own, is_own, ..*self })
    }

    /// The envs that a call names, or all of its own.
    #[inline]
    pub fn choose(&self, envs: Option<&Bound<'_, PyAny>>) -> PyResult<Cow<'_, [usize]>> {
        envs.map_or(Ok(Cow::Borrowed(&self.own)), |envs| self.parse(envs).map(Cow::Owned))
    }

    /// A block's lanes, each of which must be one of its own envs.
    #[inline]
    pub fn lanes<'a>(&self, array: &'a Array) -> PyResult<Cow<'a, [usize]>> {
        // A mask would pass for the numbers 0 and 1.
        let dtype = array.dtype().filter(|&dtype| dtype != Dtype::Bool && array.shape().len() <= 1);
        let dtype = dtype.ok_or_else(|| self.refusal(array.object()))?;
        let lanes = match bytemuck::try_cast_slice(array.bytes()) {
            Ok(lanes) if dtype == Dtype::Int64 => Cow::Borrowed(lanes),
            _ => array.bytes().chunks_exact(dtype.size()).map(|bytes| lane_of(dtype.load(bytes))).collect(),
        };
        if lanes.iter().all(|&lane| self.is_own.get(lane) == Some(&true)) {
            return Ok(lanes);
        }
        Err(self.refusal(array.object()))
    }

    fn parse(&self, envs: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
        let array = Array::of(envs).map_err(|cause| instead(envs.py(), cause, |_| self.refusal(envs)))?;
        let chosen = self.lanes(&array).map_err(|_| self.refusal(envs))?;
        if !self.batched && chosen.len() > 1 { Err(self.refusal(envs)) } else { Ok(chosen.into_owned()) }
    }

    #[cold]
    fn refusal(&self, envs: &Bound<'_, PyAny>) -> PyErr {
        let own = if self.own.len() == self.count {
            format!("below {}", self.count)
        } else {
            format!("among {:?}", self.own)
        };
        PyValueError::new_err(format!("envs: expected a sequence of env numbers {own}, got {:.80}", envs.to_string()))
    }
}

/// What is no env's number becomes one that no target has.
fn lane_of(number: Number) -> usize {
    match number {
        Number::Int(lane) => usize::try_from(lane).unwrap_or(usize::MAX),
        Number::Float(_) => usize::MAX,
    }
}
