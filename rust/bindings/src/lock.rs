//! A lock that a forked child never waits for in vain, and whose wait Ctrl-C ends.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rollstore_core::os::{self, Interrupt, Pauses};

/// A thread that has waited this long asks the others to let it go first.
const PATIENCE: Duration = Duration::from_millis(5);
/// Longer than a waiting thread's pause.
const GIVE_WAY: Duration = Duration::from_millis(2);

/// For [`os::CHECK_SIGNALS`].
pub fn check_signals() -> Result<(), Interrupt> {
    let outcome = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
    outcome.map_err(|raised| Interrupt(Box::new(raised)))
}

pub struct Lock<T> {
    value: Mutex<T>,
    /// What it guards, for the message.
    name: &'static str,
    /// The fork generation in which it was last taken. The interpreter's lock keeps this in step with `value`.
    generation: AtomicU64,
    /// A waiting thread has run out of patience.
    is_wanted: AtomicBool,
}

impl<T> Lock<T> {
    pub fn new(name: &'static str, value: T) -> Lock<T> {
        Lock {
            value: Mutex::new(value),
            name,
            generation: AtomicU64::new(os::generation()),
            is_wanted: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn take(&self, py: Python<'_>) -> PyResult<MutexGuard<'_, T>> {
        if self.is_wanted.load(Relaxed) {
            self.give_way(py);
        }
        match self.try_take() {
            Some(guard) => Ok(guard),
            None => self.wait(py),
        }
    }

    #[inline]
    fn try_take(&self) -> Option<MutexGuard<'_, T>> {
        let guard = match self.value.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        self.generation.store(os::generation(), Relaxed);
        Some(guard)
    }

    #[cold]
    fn give_way(&self, py: Python<'_>) {
        self.is_wanted.store(false, Relaxed);
        py.detach(|| std::thread::sleep(GIVE_WAY));
    }

    #[cold]
    fn wait(&self, py: Python<'_>) -> PyResult<MutexGuard<'_, T>> {
        if self.generation.load(Relaxed) != os::generation() {
            return Err(PyRuntimeError::new_err(format!(
                "another thread was using this {} when the process forked: make a new one in the child",
                self.name
            )));
        }
        // The holder may be waiting for this very thread.
        if crate::encoding::is_encoding() {
            return Err(PyRuntimeError::new_err(format!(
                "a finalizer cannot wait for this {} on the thread that encodes video",
                self.name
            )));
        }
        let (began, mut pauses) = (Instant::now(), Pauses::default());
        loop {
            py.detach(|| pauses.sleep());
            py.check_signals()?;
            if let Some(guard) = self.try_take() {
                self.is_wanted.store(false, Relaxed);
                return Ok(guard);
            }
            if began.elapsed() > PATIENCE {
                self.is_wanted.store(true, Relaxed);
            }
        }
    }
}
