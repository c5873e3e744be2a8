//! Hands a batch to Python: an array over its block for each column, nested as the spaces are.

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use rollstore_core::layout::{Field, Layout};
use rollstore_core::os::{Map, check_memory};
use rollstore_core::sample::{Batch, Column, Value};
use smallvec::SmallVec;

use crate::array;
use crate::errors::{FormatError, OrRaise};
use crate::tree::Tree;

/// The base of a batch's arrays. Its memory is freed, or used again, when the last of them goes.
#[pyclass(frozen, module = "rollstore._core")]
struct Memory(Batch);

#[pyclass(frozen, module = "rollstore._core")]
struct Mapped(Map);

/// An array of a field's values in `rows` rows, which start `stride` bytes apart in a private map.
pub fn mapped<'py>(
    py: Python<'py>,
    map: Map,
    field: &Field,
    rows: usize,
    stride: usize,
) -> PyResult<Bound<'py, PyAny>> {
    assert!((rows - 1) * stride + field.size() <= map.len());
    let shape = [&[rows], field.shape.as_slice()].concat();
    let inner = (1..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() * field.dtype.size());
    let (strides, owner): (Vec<usize>, _) =
        (std::iter::once(stride).chain(inner).collect(), Bound::new(py, Mapped(map))?);
    // SAFETY: the values are in the map, which `owner` keeps and never touches again.
    unsafe { array::over(owner.as_any(), owner.get().0.start(), field.dtype, &shape, Some(&strides)) }
}

#[derive(Clone, Copy, PartialEq)]
enum Variable {
    Text,
    Bytes,
}

pub struct Form {
    pub tree: Tree,
    columns: Vec<(Column, Vec<usize>, Option<Variable>)>,
    /// Whether cells have an axis of their own.
    sequences: bool,
}

impl Form {
    pub fn new(layout: &Layout, columns: &[Column], sequences: bool, template: &Bound<'_, PyAny>) -> PyResult<Form> {
        let variable = |column: &Column| {
            let field = column.field().map(|field| &layout.fields[field]).filter(|field| field.variable)?;
            Some(field.picture_codec().map_or(Variable::Text, |_| Variable::Bytes))
        };
        let describe = |column: &Column| (column.clone(), column.shape(layout), variable(column));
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
            if let Some(variable) = *variable {
                return strings(py, batch, index, &shape, variable);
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

/// An array of `str` or `bytes` objects. Infos are JSON, so they are text too.
fn strings<'py>(
    py: Python<'py>,
    batch: &Batch,
    column: usize,
    shape: &[usize],
    kind: Variable,
) -> PyResult<Bound<'py, PyAny>> {
    let string = |reference: &[u8]| {
        let [start, size]: [usize; 2] = bytemuck::pod_read_unaligned(reference);
        if kind == Variable::Bytes {
            return Ok(PyBytes::new(py, &batch.heap[start..start + size]).into_any().unbind());
        }
        let text = std::str::from_utf8(&batch.heap[start..start + size])
            .map_err(|_| FormatError::new_err("a stored string is damaged; verify() names the episode"))?;
        Ok(PyString::new(py, text).into_any().unbind())
    };
    // A string of Python takes at least 40 bytes beside its text, and the list of them grows by doubling.
    check_memory(batch.column(column).len() * 4, "the texts of this batch").or_raise()?;
    let strings = batch.column(column).chunks_exact(16).map(string).collect::<PyResult<Vec<_>>>()?;
    Ok(PyArray1::from_vec(py, strings).reshape(shape)?.into_any())
}
