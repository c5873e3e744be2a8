//! The sums of `rs.gae`.

use std::ops::{Add, Mul, Sub};

use numpy::{Element, PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rollstore_core::advantages::{self, Rollout};

type Flags<'py> = [PyReadonlyArray1<'py, bool>; 3];

fn estimate<'py, T>(
    numbers: [PyReadonlyArray1<'py, T>; 3],
    flags: &Flags<'py>,
    width: usize,
    [gamma, lambda]: [T; 2],
) -> PyResult<Bound<'py, PyAny>>
where
    T: Element + Copy + Default + Add<Output = T> + Sub<Output = T> + Mul<Output = T>,
{
    let [reward, value, next_value] = [numbers[0].as_slice()?, numbers[1].as_slice()?, numbers[2].as_slice()?];
    let [bootstraps, continues, present] = [flags[0].as_slice()?, flags[1].as_slice()?, flags[2].as_slice()?];
    let lengths = [value.len(), next_value.len(), bootstraps.len(), continues.len(), present.len()];
    if lengths != [reward.len(); 5] || !reward.len().is_multiple_of(width) {
        return Err(PyValueError::new_err("expected arrays of one size, in whole rows"));
    }
    let mut advantage = vec![T::default(); reward.len()];
    let rollout = Rollout { reward, value, next_value, bootstraps, continues, present, width };
    advantages::gae(&rollout, gamma, lambda, &mut advantage);
    Ok(PyArray1::from_vec(numbers[0].py(), advantage).into_any())
}

/// `numbers` are the rewards, the values and the next values, all float32 or all float64. See `Rollout` for the flags.
#[pyfunction]
pub fn gae<'py>(
    numbers: &Bound<'py, PyAny>,
    flags: Flags<'py>,
    width: usize,
    gamma: f64,
    lam: f64,
) -> PyResult<Bound<'py, PyAny>> {
    match numbers.extract() {
        Ok(narrow) => estimate(narrow, &flags, width, [gamma as f32, lam as f32]),
        Err(_) => estimate(numbers.extract()?, &flags, width, [gamma, lam]),
    }
}
