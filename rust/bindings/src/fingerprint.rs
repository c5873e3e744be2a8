//! Tells whether an array has changed, without a copy of what it was.

use pyo3::prelude::*;

use crate::array::Array;

/// A 128-bit hash of an array's bytes.
#[pyfunction]
pub fn fingerprint(array: &Bound<'_, PyAny>) -> PyResult<u128> {
    Ok(xxhash_rust::xxh3::xxh3_128(Array::of(array)?.bytes()))
}
