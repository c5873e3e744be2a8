//! What Python's standard library does not do alike on every system: syncing, swapping and locking files.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use rollstore_core::{Error, os};

use crate::errors::OrRaise;

fn raise_at<T>(outcome: io::Result<T>, path: &Path) -> PyResult<T> {
    outcome.map_err(|source| Error::Io { path: path.into(), source }).or_raise()
}

/// Makes a file's contents, or the names in a folder, durable.
#[pyfunction]
pub fn sync(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    raise_at(py.detach(|| os::sync_path(&path)), &path)
}

/// Durably swaps two paths, or moves the first to the second if there is nothing there.
#[pyfunction]
pub fn exchange(py: Python<'_>, first: PathBuf, second: PathBuf) -> PyResult<()> {
    let swap = || if second.exists() { os::exchange(&first, &second) } else { os::rename(&first, &second) };
    raise_at(py.detach(|| swap().and_then(|()| os::sync_name(&second))), &second)
}

#[pyclass(module = "rollstore._core")]
pub struct FileLock(Option<os::FileLock>);

#[pymethods]
impl FileLock {
    /// `None` if someone else has it.
    #[staticmethod]
    fn of_folder(py: Python<'_>, path: PathBuf) -> PyResult<Option<FileLock>> {
        Ok(raise_at(py.detach(|| os::try_lock_folder(&path)), &path)?.map(|lock| FileLock(Some(lock))))
    }

    /// Makes the file if need be. `None` if someone else's lock is in the way.
    #[staticmethod]
    fn of_file(path: PathBuf, shared: bool) -> PyResult<Option<FileLock>> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let lock = raise_at(file.and_then(|file| os::FileLock::try_new(file, shared)), &path)?;
        Ok(lock.map(|lock| FileLock(Some(lock))))
    }

    fn close(&mut self) {
        self.0 = None;
    }
}
