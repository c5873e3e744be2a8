//! Opening a buffer's file after a power loss.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::errors::OrRaise;

/// Makes a buffer's file that was open in another boot fit to be opened. Any other buffer's file stays as it is.
#[pyfunction]
pub fn recover_ring(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    py.detach(|| rollstore_core::ring::recover(&path)).or_raise()
}
