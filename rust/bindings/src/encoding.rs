//! Keeps forks and video encoders apart. A child would inherit the locks that an encoder holds inside FFmpeg.
//!
//! There is no mutex here, since a child would inherit that too.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;

static ENCODINGS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);
const PAUSE: Duration = Duration::from_millis(1);

thread_local! {
    /// Those of `ENCODINGS` that are this thread's.
    static OWN: Cell<usize> = const { Cell::new(0) };
}

/// While it lives, other threads do not fork.
pub struct Encoding(());

impl Encoding {
    /// Waits for the forks that have begun, so the caller must not hold the GIL.
    pub fn begin() -> Encoding {
        ENCODINGS.fetch_add(1, SeqCst);
        while OWN.get() == 0 && FORKS.load(SeqCst) > 0 {
            ENCODINGS.fetch_sub(1, SeqCst);
            std::thread::sleep(PAUSE);
            ENCODINGS.fetch_add(1, SeqCst);
        }
        OWN.set(OWN.get() + 1);
        Encoding(())
    }
}

impl Drop for Encoding {
    fn drop(&mut self) {
        OWN.set(OWN.get() - 1);
        ENCODINGS.fetch_sub(1, SeqCst);
    }
}

/// Calls a function that uses an encoder.
#[pyfunction]
pub fn as_encoding<'py>(call: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let _encoding = call.py().detach(Encoding::begin);
    call.call0()
}

/// Whether this thread is in the middle of encoding.
#[pyfunction]
pub fn is_encoding() -> bool {
    OWN.get() > 0
}

/// The keywords for `os.register_at_fork`. The hooks are native, so that Ctrl-C cannot end one half way.
#[pyfunction]
pub fn fork_hooks(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let hooks = PyDict::new(py);
    hooks.set_item("before", wrap_pyfunction!(before, py)?)?;
    hooks.set_item("after_in_parent", wrap_pyfunction!(after_in_parent, py)?)?;
    hooks.set_item("after_in_child", wrap_pyfunction!(after_in_child, py)?)?;
    Ok(hooks)
}

#[pyfunction]
fn before(py: Python<'_>) {
    FORKS.fetch_add(1, SeqCst);
    while ENCODINGS.load(SeqCst) > OWN.get() {
        py.detach(|| std::thread::sleep(PAUSE));
    }
}

#[pyfunction]
fn after_in_parent() {
    // The hooks may have been registered in the middle of this fork.
    let _ = FORKS.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
}

#[pyfunction]
fn after_in_child() {
    FORKS.store(0, SeqCst);
    ENCODINGS.store(OWN.get(), SeqCst);
}
