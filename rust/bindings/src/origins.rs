//! A block's `origins`: where its episodes come from.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rollstore_core::dataset::index::MAX_ID;
use rollstore_core::dtype::Number;
use rollstore_core::episode::Tag;

use crate::array::Array;

/// Each key, with its least value and its limit. A negative number stands for none.
const KEYS: [(&str, i128, i128); 6] = [
    ("id", -1, MAX_ID as i128 / 2),
    ("seed", -1, 1 << 64),
    ("has_seed", 0, 2),
    ("task", -1, 1 << 63),
    ("policy", 0, 1 << 32),
    ("env", 0, 1 << 32),
];

/// For each of `KEYS` no number, one for all rows, or one for each.
pub struct Origins([Vec<i128>; 6]);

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

impl Origins {
    pub fn new(given: &Bound<'_, PyDict>, count: usize) -> PyResult<Origins> {
        let mut columns = <[Vec<i128>; 6]>::default();
        for (key, value) in given {
            let key: &str = key.extract()?;
            let Some(index) = KEYS.iter().position(|&(name, ..)| name == key) else {
                return Err(PyValueError::new_err(format!("origins: expected an episode's tags, got {key:?}")));
            };
            columns[index] = numbers(key, &value, count, KEYS[index].1, KEYS[index].2)?;
        }
        Ok(Origins(columns))
    }

    pub fn get(&self, row: usize) -> Tag {
        let pick = |numbers: &Vec<i128>| u64::try_from(*numbers.get(row).or(numbers.first())?).ok();
        let [id, seed, has_seed, task, policy, env] = self.0.each_ref().map(pick);
        Tag {
            id,
            seed: seed.filter(|_| has_seed != Some(0)),
            task,
            policy: policy.unwrap_or(0) as u32,
            env: env.map(|env| env as u32),
            unknown_start: false,
        }
    }
}
