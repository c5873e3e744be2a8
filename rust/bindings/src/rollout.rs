//! The small array operations of every step of a rollout.
//!
//! A physics step leaves the caches cold, and each NumPy call after it then takes several times as long as it would.

use numpy::{PyArray1, PyUntypedArray};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyList, PyTuple};
use rollstore_core::dtype::{Dtype, Number};

use crate::array::{Array, Blank};

type Columns<'py> = (Bound<'py, PyDict>, Bound<'py, PyTuple>);

/// What several single envs' `step` returned: the columns of their observations, rewards and flags, and the infos.
///
/// Gives `None` unless each result is an observation with the dtype and shape of `like`, a float, two bools, and a
/// dict without a cost. The caller then deals with the conversions and the messages.
#[pyfunction]
pub fn plain_columns<'py>(results: &Bound<'py, PyList>, like: &Bound<'py, PyAny>) -> PyResult<Option<Columns<'py>>> {
    let (py, count, like) = (results.py(), results.len(), Array::of(like)?);
    let Some(dtype) = like.dtype() else { return Ok(None) };
    let shape: Vec<usize> = [count].iter().chain(like.shape()).copied().collect();
    let mut obs = Blank::new(py, dtype, &shape)?;
    let mut reward = Blank::new(py, Dtype::Float64, &[count])?;
    let mut terminated = Blank::new(py, Dtype::Bool, &[count])?;
    let mut truncated = Blank::new(py, Dtype::Bool, &[count])?;
    let mut take = |result: Bound<'py, PyAny>| {
        let result = result.cast_into_exact::<PyTuple>().ok().filter(|result| result.len() == 5)?;
        let item = |index| result.get_borrowed_item(index).ok();
        // Converting anything else could run Python code, whose errors would be lost here.
        let seen = item(0).filter(|seen| seen.is_instance_of::<PyUntypedArray>())?;
        let seen = Array::of(&seen).ok().filter(|seen| (seen.dtype(), seen.shape()) == (Some(dtype), like.shape()))?;
        obs.push(seen.bytes());
        reward.push(&item(1)?.cast::<PyFloat>().ok()?.value().to_le_bytes());
        terminated.push(&[item(2)?.extract::<bool>().ok()?.into()]);
        truncated.push(&[item(3)?.extract::<bool>().ok()?.into()]);
        let info = item(4)?.cast_exact::<PyDict>().ok()?.to_owned();
        (!info.contains(intern!(py, "cost")).ok()?).then_some(info)
    };
    let Some(infos) = results.iter().map(&mut take).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let columns = PyDict::new(py);
    columns.set_item(intern!(py, "obs"), obs.finish())?;
    columns.set_item(intern!(py, "reward"), reward.finish())?;
    columns.set_item(intern!(py, "terminated"), terminated.finish())?;
    columns.set_item(intern!(py, "truncated"), truncated.finish())?;
    Ok(Some((columns, PyTuple::new(py, infos)?)))
}

/// A copy of a batch, clipped if `clip`, with whether any value was outside its bounds and whether any is NaN.
///
/// `low` and `high` have the batch's dtype, and the shape of one of its rows.
#[pyfunction]
pub fn confine<'py>(
    batch: &Bound<'py, PyAny>,
    low: &Bound<'py, PyAny>,
    high: &Bound<'py, PyAny>,
    clip: bool,
) -> PyResult<(Bound<'py, PyAny>, bool, bool)> {
    let (py, batch, low, high) = (batch.py(), Array::of(batch)?, Array::of(low)?, Array::of(high)?);
    let fits = |bound: &Array| bound.dtype() == batch.dtype() && batch.shape().get(1..) == Some(bound.shape());
    let Some(dtype) = batch.dtype().filter(|_| fits(&low) && fits(&high)) else {
        return Err(PyValueError::new_err("expected bounds like a row of the batch"));
    };
    let (mut confined, mut outside, mut is_nan) = (Blank::new(py, dtype, batch.shape())?, false, false);
    if dtype == Dtype::Float32 && batch.shape()[0] > 1 && !batch.bytes().is_empty() {
        let (outside, is_nan) = confine_floats(&mut confined, batch.bytes(), low.bytes(), high.bytes(), clip);
        return Ok((confined.finish(), outside, is_nan));
    }
    let bounds = low.bytes().chunks_exact(dtype.size()).zip(high.bytes().chunks_exact(dtype.size())).cycle();
    let is_below = |first: &[u8], second: &[u8]| match (dtype.load(first), dtype.load(second)) {
        (Number::Int(first), Number::Int(second)) => first < second,
        (first, second) => first.float() < second.float(),
    };
    for (value, (low, high)) in batch.bytes().chunks_exact(dtype.size()).zip(bounds) {
        let nearest = if is_below(value, low) { Some(low) } else { is_below(high, value).then_some(high) };
        outside |= nearest.is_some();
        is_nan |= matches!(dtype.load(value), Number::Float(value) if value.is_nan());
        confined.push(nearest.filter(|_| clip).unwrap_or(value));
    }
    Ok((confined.finish(), outside, is_nan))
}

/// The usual actions, in a loop that is vectorised: thousands of envs have too many for one that asks for the dtype.
fn confine_floats(confined: &mut Blank, batch: &[u8], low: &[u8], high: &[u8], clip: bool) -> (bool, bool) {
    let rows = 4096usize.div_ceil(low.len()).min(batch.len() / low.len());
    let (low, high) = (low.repeat(rows), high.repeat(rows));
    let (mut chunk, mut outside, mut is_nan) = (Vec::new(), false, false);
    for given in batch.chunks(low.len()) {
        given.clone_into(&mut chunk);
        let bounds = low.as_chunks::<4>().0.iter().zip(high.as_chunks::<4>().0);
        for (slot, (&low, &high)) in chunk.as_chunks_mut::<4>().0.iter_mut().zip(bounds) {
            let (value, low, high) = (f32::from_le_bytes(*slot), f32::from_le_bytes(low), f32::from_le_bytes(high));
            (outside, is_nan) = (outside | (value < low) | (value > high), is_nan | value.is_nan());
            let raised = if clip & (value < low) { low } else { value };
            *slot = if clip & (raised > high) { high } else { raised }.to_le_bytes();
        }
        confined.push(&chunk);
    }
    (outside, is_nan)
}

/// Adds a step of `envs` to their `lengths` and `returns`. Gives the rows in which a flag is set, if there are any.
#[pyfunction]
pub fn count_step<'py>(
    envs: &Bound<'py, PyAny>,
    reward: &Bound<'py, PyAny>,
    terminated: &Bound<'py, PyAny>,
    truncated: &Bound<'py, PyAny>,
    lengths: &Bound<'py, PyAny>,
    returns: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyArray1<i64>>>> {
    let (py, mut envs, reward) = (envs.py(), Array::of(envs)?, Array::of(reward)?);
    if envs.dtype() != Some(Dtype::Int64) {
        // NumPy 1 counts in 32 bits on Windows.
        envs = Array::of(&envs.object().call_method1("astype", ("int64",))?)?;
    }
    let (mut lengths, mut returns) = (Array::of(lengths)?, Array::of(returns)?);
    if reward.shape().get(1..) != returns.shape().get(1..) || reward.dtype() != Some(Dtype::Float64) {
        let shape = |array: &Array| PyTuple::new(py, array.shape().get(1..).unwrap_or_default());
        let (expected, got) = (shape(&returns)?, shape(&reward)?);
        return Err(PyValueError::new_err(format!(
            "reward: expected shape {expected} as at the first step, got {got}"
        )));
    }
    let size = reward.shape()[1..].iter().product::<usize>() * 8;
    let (envs, rewards) = (envs.bytes().as_chunks::<8>().0, reward.bytes());
    let place = |env: &[u8; 8], size: usize| u64::from_le_bytes(*env) as usize * size;
    lengths.update(envs.iter().map(|env| (place(env, 8), 1)), |length, step| length + step);
    for at in (0..size).step_by(8) {
        let values = rewards.chunks_exact(size).map(|row| bytemuck::pod_read_unaligned(&row[at..at + 8]));
        let changes = envs.iter().map(|env| place(env, size) + at).zip(values);
        returns.update(changes, |sum, value| (f64::from_bits(sum) + f64::from_bits(value)).to_bits());
    }
    let (terminated, truncated) = (Array::of(terminated)?, Array::of(truncated)?);
    let flags = terminated.bytes().iter().zip(truncated.bytes());
    let rows: Vec<i64> =
        (0..).zip(flags).filter(|(_, (first, second))| *first | *second != 0).map(|(row, _)| row).collect();
    Ok((!rows.is_empty()).then(|| PyArray1::from_vec(py, rows)))
}
