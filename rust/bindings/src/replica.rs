//! Streaming a share of a dataset between machines. Pieces are arrays, which pass through an object store uncopied.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use rollstore_core::dataset::replica::{self, History};

use crate::errors::OrRaise;
use crate::files::Folder;
use crate::lock::Lock;

/// The steps of a share that a reader would find now.
#[pyfunction]
pub fn committed_steps(py: Python<'_>, folder: Folder, share: u32) -> PyResult<i64> {
    py.detach(|| replica::committed_steps(&folder, share)).or_raise()
}

/// A new attempt at a share, which inherits from the earlier ones, fences them off, and is written in pieces.
#[pyclass(frozen, module = "rollstore._core")]
pub struct Receiver(Lock<replica::Receiver>);

#[pymethods]
impl Receiver {
    #[new]
    fn new(py: Python<'_>, folder: Folder, share: u32) -> PyResult<Receiver> {
        Ok(Receiver(Lock::new("receiver", py.detach(|| replica::Receiver::open(&folder, share)).or_raise()?)))
    }

    /// What a `Replica` is made from.
    fn history(&self, py: Python<'_>) -> PyResult<(Vec<u8>, Vec<Vec<u8>>)> {
        let receiver = &*self.0.take(py)?;
        py.detach(|| receiver.history()).or_raise().map(|History { description, indexes }| (description, indexes))
    }

    fn append(&self, py: Python<'_>, piece: PyReadonlyArray1<u8>) -> PyResult<()> {
        let (receiver, piece) = (&mut *self.0.take(py)?, piece.as_slice()?);
        py.detach(|| receiver.append(piece)).or_raise()
    }
}

/// Fills an empty folder, in which a writer can then join the share.
#[pyclass(frozen, module = "rollstore._core")]
pub struct Replica(Lock<replica::Replica>);

#[pymethods]
impl Replica {
    #[new]
    fn new(py: Python<'_>, folder: Folder, share: u32, history: (Vec<u8>, Vec<Vec<u8>>)) -> PyResult<Replica> {
        let history = History { description: history.0, indexes: history.1 };
        Ok(Replica(Lock::new("replica", py.detach(|| replica::Replica::create(&folder, share, &history)).or_raise()?)))
    }

    fn backlog(&self, py: Python<'_>) -> PyResult<u64> {
        self.0.take(py)?.backlog().or_raise()
    }

    fn next_piece<'py>(&self, py: Python<'py>, max_bytes: u64) -> PyResult<Option<Bound<'py, PyArray1<u8>>>> {
        let replica = &mut *self.0.take(py)?;
        Ok(py.detach(|| replica.next_piece(max_bytes)).or_raise()?.map(|piece| PyArray1::from_vec(py, piece)))
    }
}
