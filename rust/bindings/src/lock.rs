//! A lock that a forked child never waits for in vain.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use rollstore_core::os;

pub struct Lock<T> {
    value: Mutex<T>,
    /// What it guards, for the message.
    name: &'static str,
    /// The fork generation in which it was last taken. The interpreter's lock keeps this in step with `value`.
    generation: AtomicU64,
}

impl<T> Lock<T> {
    pub fn new(name: &'static str, value: T) -> Lock<T> {
        Lock { value: Mutex::new(value), name, generation: AtomicU64::new(os::generation()) }
    }

    #[inline]
    pub fn take(&self, py: Python<'_>) -> PyResult<MutexGuard<'_, T>> {
        let guard = match self.value.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.wait(py)?,
        };
        self.generation.store(os::generation(), Relaxed);
        Ok(guard)
    }

    #[cold]
    fn wait(&self, py: Python<'_>) -> PyResult<MutexGuard<'_, T>> {
        if self.generation.load(Relaxed) != os::generation() {
            return Err(PyRuntimeError::new_err(format!(
                "another thread was using this {} when the process forked: make a new one in the child",
                self.name
            )));
        }
        Ok(self.value.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner))
    }
}
