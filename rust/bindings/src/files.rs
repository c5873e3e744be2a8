//! A dataset's folder: making it, describing it, and opening what is committed in it.

use std::path::PathBuf;
use std::sync::Arc;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use rollstore_core::dataset::{self, Dataset, Description};
use rollstore_core::layout::{Layout, Medium};
use rollstore_core::{Error, os, source};

use crate::errors::{OrRaise, parse};
use crate::source::Source;

/// Writes the description of an empty dataset into a folder that it makes if need be.
#[pyfunction]
pub fn create_dataset(
    py: Python<'_>,
    path: PathBuf,
    uid: u64,
    fields: &str,
    compress: bool,
    about: String,
) -> PyResult<()> {
    let layout = Layout::arrange(parse("fields", fields)?, Medium::Files { compress }).or_raise()?;
    let description = Description::new(uid, layout, about).or_raise()?;
    std::fs::create_dir_all(&path).map_err(|source| Error::Io { path: path.clone(), source }).or_raise()?;
    py.detach(|| description.write(&path, false)).or_raise()
}

/// What the Python layer put in the description, and the fields.
fn contents(description: &Description) -> (String, String) {
    (description.about.get().into(), serde_json::json!(description.layout.fields).to_string())
}

#[pyfunction]
pub fn describe(path: PathBuf) -> PyResult<(String, String)> {
    Ok(contents(&Description::read(&path).or_raise()?))
}

#[pyfunction]
pub fn set_about(py: Python<'_>, path: PathBuf, about: String) -> PyResult<()> {
    let replace = || {
        let Description { uid, layout, .. } = Description::read(&path)?;
        Description::new(uid, (*layout).clone(), about)?.write(&path, true)
    };
    py.detach(replace).or_raise()
}

/// Durably swaps two paths, or moves the first to the second if there is nothing there.
#[pyfunction]
pub fn exchange(py: Python<'_>, first: PathBuf, second: PathBuf) -> PyResult<()> {
    let swap = || {
        if second.exists() { os::exchange(&first, &second) } else { std::fs::rename(&first, &second) }?;
        os::sync_name(&second)
    };
    py.detach(swap).map_err(|source| Error::Io { path: second, source }).or_raise()
}

#[pyclass(frozen, module = "rollstore._core")]
pub struct Snapshot(Arc<dataset::Snapshot>);

#[pymethods]
impl Snapshot {
    /// What is committed now, or what was when `pin` was taken.
    #[new]
    #[pyo3(signature = (path, pin=None))]
    fn new(py: Python<'_>, path: PathBuf, pin: Option<&str>) -> PyResult<Snapshot> {
        let pin = pin.map(|pin| parse("pin", pin)).transpose()?;
        let open = || pin.map_or_else(|| dataset::Snapshot::open(&path), |pin| dataset::Snapshot::reopen(&path, pin));
        Ok(Snapshot(Arc::new(py.detach(open).or_raise()?)))
    }

    fn describe(&self) -> (String, String) {
        contents(&self.0.description)
    }

    fn pin(&self) -> String {
        serde_json::json!(self.0.pin()).to_string()
    }

    fn steps(&self) -> u64 {
        self.0.steps()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn cost_given(&self) -> bool {
        self.0.cost_given()
    }

    /// Reads the index.
    fn source(&self, py: Python<'_>) -> PyResult<Source> {
        Ok(Source(source::Source::Dataset(Arc::new(py.detach(|| Dataset::new(self.0.clone())).or_raise()?))))
    }

    /// Calls `progress` with the bytes checked so far, now and then. Sorted `ids` limit it to those episodes.
    #[pyo3(signature = (progress, ids=None))]
    fn verify(&self, py: Python<'_>, progress: Py<PyAny>, ids: Option<PyReadonlyArray1<i64>>) -> PyResult<()> {
        let ids = ids.as_ref().map(|ids| ids.as_slice().map(bytemuck::cast_slice)).transpose()?;
        let mut outcome = Ok(());
        let report = |bytes| {
            outcome = Python::attach(|py| py.check_signals().and_then(|()| progress.call1(py, (bytes,)).map(drop)));
            outcome.is_ok()
        };
        py.detach(|| self.0.verify(ids, report)).or_raise()?;
        outcome
    }
}
