//! The Python exception for each of the core's errors.

use std::io;

use pyo3::exceptions::{PyException, PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use rollstore_core::Error;

pyo3::import_exception!(rollstore.errors, Fenced);
pyo3::import_exception!(rollstore.errors, FormatError);
pyo3::import_exception!(rollstore.errors, NothingToSample);

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for rollstore_core::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

#[cold]
fn exception(error: Error) -> PyErr {
    match error {
        Error::Invalid(message) => PyValueError::new_err(message),
        Error::Format(message) => FormatError::new_err(message),
        Error::Busy(message) => PyRuntimeError::new_err(message),
        Error::Fenced(message) => Fenced::new_err(message),
        Error::Memory(message) => PyMemoryError::new_err(message),
        Error::Empty(message) => NothingToSample::new_err(message),
        Error::Foreign(error) => {
            error.downcast::<PyErr>().map_or_else(|other| PyRuntimeError::new_err(other.to_string()), |raised| *raised)
        }
        Error::Io { path, source } => match source.raw_os_error() {
            Some(code) => {
                let text = source.to_string();
                let (text, path) = (text.split(" (os error").next().map(String::from), path.into_os_string());
                // On Windows the fourth argument is the system's code, from which Python finds the errno and the class.
                PyOSError::new_err((code, text, path, code))
            }
            None => io::Error::new(source.kind(), format!("{}: {source}", path.display())).into(),
        },
    }
}

/// The error that `explain` gives in place of `cause`, unless that is Ctrl-C or the like.
#[cold]
pub fn instead(py: Python<'_>, cause: PyErr, explain: impl FnOnce(PyErr) -> PyErr) -> PyErr {
    if cause.is_instance_of::<PyException>(py) { explain(cause) } else { cause }
}

/// Gives the warning that is this member of `rollstore.notices.Notice`.
#[cold]
pub fn warn(py: Python<'_>, member: &str, message: &str) -> PyResult<()> {
    py.import("rollstore.notices")?.getattr("Notice")?.getattr(member)?.call_method1("warn", (message,))?;
    Ok(())
}
