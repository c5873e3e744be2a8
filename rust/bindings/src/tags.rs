//! What the Python layer says about episodes that are about to start.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rollstore_core::dataset::index::MAX_ID;
use rollstore_core::dtype::Number;
use rollstore_core::episode::Tag;

use crate::array::Array;

/// Each of the first seven is `None`, a number for all, or an array with a number for each.
#[derive(FromPyObject)]
pub struct Tags<'py>(
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    Vec<String>,
);

pub struct Checked {
    /// Id, seed, has seed, task, policy, env and unknown start. A negative number stands for none.
    numbers: [Vec<i128>; 7],
    infos: Vec<String>,
}

fn numbers(name: &str, value: &Bound<'_, PyAny>, count: usize, least: i128, limit: i128) -> PyResult<Vec<i128>> {
    if value.is_none() {
        return Ok(Vec::new());
    }
    let refuse = || {
        let got = value.to_string();
        PyValueError::new_err(format!(
            "{name}: expected one or {count} integers from {least} to {}, got {got:.80}",
            limit - 1
        ))
    };
    let array = Array::of(value)?;
    let dtype = array.dtype().filter(|_| array.shape().is_empty() || array.shape() == [count]).ok_or_else(refuse)?;
    let number = |bytes| match dtype.load(bytes) {
        Number::Int(number) if (least..limit).contains(&number) => Ok(number),
        _ => Err(refuse()),
    };
    array.bytes().chunks_exact(dtype.size()).map(number).collect()
}

impl Tags<'_> {
    pub fn checked(self, count: usize) -> PyResult<Checked> {
        let Tags(id, seed, has_seed, task, policy, env, unknown_start, infos) = self;
        let numbers = [
            numbers("id", &id, count, 0, i128::from(MAX_ID) / 2)?,
            numbers("seed", &seed, count, -1, 1 << 64)?,
            numbers("has_seed", &has_seed, count, 0, 2)?,
            numbers("task", &task, count, -1, 1 << 63)?,
            numbers("policy", &policy, count, 0, 1 << 32)?,
            numbers("env", &env, count, 0, 1 << 32)?,
            numbers("unknown_start", &unknown_start, count, 0, 2)?,
        ];
        Ok(Checked { numbers, infos })
    }
}

impl Checked {
    /// The tag at `index`, with the reset's info at `info` if there is one.
    pub fn get(&self, index: usize, info: usize) -> Tag {
        let pick = |numbers: &Vec<i128>| u64::try_from(*numbers.get(index).or(numbers.first())?).ok();
        let [id, seed, has_seed, task, policy, env, unknown_start] = self.numbers.each_ref().map(pick);
        Tag {
            id,
            seed: seed.filter(|_| has_seed != Some(0)),
            task,
            policy: policy.unwrap_or(0) as u32,
            env: env.map(|env| env as u32),
            unknown_start: unknown_start == Some(1),
            info: self.infos.get(info).map_or(Vec::new(), |info| info.as_bytes().into()),
        }
    }
}
