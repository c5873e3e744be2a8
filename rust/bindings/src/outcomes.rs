//! Turns what several single envs returned from `step` into columns, in the usual case.
//!
//! A physics step leaves the caches cold, and each NumPy call after it then takes several times as long as it would.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyList, PyTuple};
use rollstore_core::dtype::Dtype;

use crate::array::{Array, Blank};

type Columns<'py> = ([Bound<'py, PyAny>; 4], Bound<'py, PyTuple>);

/// The observations, rewards and both flags as new arrays, and the infos.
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
        let seen =
            Array::of(&*item(0)?).ok().filter(|seen| (seen.dtype(), seen.shape()) == (Some(dtype), like.shape()))?;
        obs.push(seen.bytes());
        reward.push(&item(1)?.cast::<PyFloat>().ok()?.value().to_le_bytes());
        terminated.push(&[item(2)?.extract::<bool>().ok()?.into()]);
        truncated.push(&[item(3)?.extract::<bool>().ok()?.into()]);
        let info = item(4)?.cast_exact::<PyDict>().ok()?.to_owned();
        (!info.contains(intern!(py, "cost")).ok()?).then_some(info)
    };
    let Some(infos) = results.iter().map(&mut take).collect::<Option<Vec<_>>>() else { return Ok(None) };
    Ok(Some(([obs, reward, terminated, truncated].map(Blank::finish), PyTuple::new(py, infos)?)))
}
