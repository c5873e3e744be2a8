//! Hands a batch to Python: an array over its block for each column, nested as the spaces are.

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyString;
use rollstore_core::layout::Layout;
use rollstore_core::sample::{Batch, Column, Value};
use smallvec::SmallVec;

use crate::array;
use crate::errors::FormatError;
use crate::tree::Tree;

/// The base of a batch's arrays. Its memory is freed, or used again, when the last of them goes.
#[pyclass(frozen, module = "rollstore._core")]
struct Memory(Batch);

pub struct Form {
    pub tree: Tree,
    columns: Vec<(Column, Vec<usize>, bool)>,
    /// Whether cells have an axis of their own.
    sequences: bool,
}

impl Form {
    pub fn new(
        layout: &Layout,
        columns: &[Column],
        stack: usize,
        sequences: bool,
        template: &Bound<'_, PyAny>,
    ) -> PyResult<Form> {
        let describe = |column: &Column| (*column, column.shape(layout, stack), column.is_variable(layout));
        Ok(Form {
            tree: Tree::new("batch", template, columns.len())?,
            columns: columns.iter().map(describe).collect(),
            sequences,
        })
    }

    /// The nested batch. Each array of numbers goes through `wrap`, with its offset in the block if `placed`.
    pub fn deliver<'py>(
        &self,
        py: Python<'py>,
        batch: Batch,
        wrap: Option<&Bound<'py, PyAny>>,
        placed: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let memory = Bound::new(py, Memory(batch))?;
        let batch = &memory.get().0;
        self.tree.build(py, &mut |index| {
            let (column, cell, variable) = &self.columns[index];
            let mut shape: SmallVec<[usize; 8]> = SmallVec::from_slice(&[batch.windows]);
            shape.extend((self.sequences && column.value != Value::Weight).then_some(batch.length));
            shape.extend_from_slice(cell);
            if *variable {
                return strings(py, batch, index, &shape);
            }
            if let Some(wrap) = wrap.filter(|_| placed) {
                return wrap.call1((batch.offset(index), column.dtype.name(), shape.as_slice()));
            }
            let start = batch.block.start().wrapping_add(batch.offset(index));
            // SAFETY: the column has this shape in the block, which `memory` owns and never touches again.
            let array = unsafe { array::over(memory.as_any(), start, column.dtype, &shape, None)? };
            match wrap {
                Some(wrap) => wrap.call1((array,)),
                None => Ok(array),
            }
        })
    }
}

/// An array of `str` objects. Infos are JSON, so they are text too.
fn strings<'py>(py: Python<'py>, batch: &Batch, column: usize, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
    let string = |reference: &[u8]| {
        let [start, size]: [usize; 2] = bytemuck::pod_read_unaligned(reference);
        let text = std::str::from_utf8(&batch.heap[start..start + size])
            .map_err(|_| FormatError::new_err("a stored string is damaged; verify() names the episode"))?;
        Ok(PyString::new(py, text).into_any().unbind())
    };
    let strings = batch.column(column).chunks_exact(16).map(string).collect::<PyResult<Vec<_>>>()?;
    Ok(PyArray1::from_vec(py, strings).reshape(shape)?.into_any())
}
