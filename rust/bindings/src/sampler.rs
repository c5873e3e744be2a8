//! The sampler: one call for a batch.

use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1, PyUntypedArrayMethods};
use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use rollstore_core::dtype::{self, Dtype, Loss};
use rollstore_core::os::check_memory;
use rollstore_core::sample::{self, Batch, Block, Input, Position, SavedPriorities, Shape, Stream};

use crate::array::Array;
use crate::errors::OrRaise;
use crate::lock::Lock;
use crate::output::Form;
use crate::source::Source;
use crate::spec;

#[pyclass(frozen, module = "rollstore._core")]
pub struct Sampler {
    inner: Lock<sample::Sampler>,
    form: Form,
    wrap: Option<Py<PyAny>>,
    sequences: bool,
}

/// The fields of `Stream` and of `Position`, in their order.
type State = ((u64, u64, u64, u64, u64), (u64, u64, u64));
/// A source, its fraction, its columns and its required columns.
type Given<'py> = (PyRef<'py, Source>, f64, Vec<spec::Column>, Vec<spec::Column>);
type Saved = (Py<PyArray1<u64>>, Py<PyArray1<f64>>, f64);

impl Sampler {
    /// `None` if a pass ended without another window.
    fn draw(&self, py: Python<'_>, lent: Option<Block>) -> PyResult<Option<Batch>> {
        let sampler = &mut *self.inner.take(py)?;
        let batch = if sampler.is_brief() { sampler.sample(lent) } else { py.detach(|| sampler.sample(lent)) };
        Ok(Some(batch.or_raise()?).filter(|batch| batch.windows > 0))
    }

    /// A slice is known by its first step.
    fn first_steps(&self, sampler: &sample::Sampler, (ids, shape): (Vec<u64>, Vec<usize>)) -> PyResult<Vec<u64>> {
        match (self.sequences, shape.as_slice()) {
            (true, &[_, length]) => sampler.first_steps(ids, length).or_raise(),
            _ => Ok(ids),
        }
    }
}

/// The ids that a user gives, and their shape. Floats and small integers cannot have kept an id's value.
pub fn step_ids(value: &Bound<'_, PyAny>) -> PyResult<(Vec<u64>, Vec<usize>)> {
    let array = Array::of(value)?;
    if let Some(dtype) = array.dtype()
        && !matches!(dtype, Dtype::Int64 | Dtype::Uint64 | Dtype::Int32 | Dtype::Uint32)
        && !array.bytes().is_empty()
    {
        return Err(PyTypeError::new_err(format!("step_id: expected int64, as batches have, got {}", dtype.name())));
    }
    numbers("step_id", value, &array, Dtype::Int64)
}

/// The elements of `array`, which was made of `value`, as `T`, which `dtype` names; and its shape.
fn numbers<T: bytemuck::Pod>(
    name: &str,
    value: &Bound<'_, PyAny>,
    array: &Array<'_>,
    dtype: Dtype,
) -> PyResult<(Vec<T>, Vec<usize>)> {
    let refuse = || {
        PyTypeError::new_err(format!(
            "{name}: expected numbers that fit {}, got {:.80}",
            dtype.name(),
            value.to_string()
        ))
    };
    let from = array.dtype().ok_or_else(refuse)?;
    let count = array.bytes().len() / from.size();
    let mut numbers = bytemuck::try_zeroed_vec(count)
        .map_err(|()| PyMemoryError::new_err(format!("{name}: there is no memory for a copy of {count} numbers")))?;
    let target = bytemuck::cast_slice_mut(&mut numbers);
    if from == dtype {
        target.copy_from_slice(array.bytes());
    } else if dtype::cast_checked(from, array.bytes(), dtype, target).0 == Loss::Changed {
        return Err(refuse());
    }
    Ok((numbers, array.shape().into()))
}

#[pymethods]
impl Sampler {
    /// `wrap` is called on each array.
    #[new]
    fn new(
        py: Python<'_>,
        spec: spec::Spec,
        inputs: Vec<Given<'_>>,
        template: &Bound<'_, PyAny>,
        seed: u64,
        wrap: Option<Py<PyAny>>,
    ) -> PyResult<Sampler> {
        let input = |(source, fraction, columns, required): (PyRef<Source>, _, _, _)| {
            let (columns, required) = (spec::columns(columns)?, spec::columns(required)?);
            Ok(Input { source: source.0.clone(), fraction, columns, required })
        };
        let (spec, inputs) = (spec.checked()?, inputs.into_iter().map(input).collect::<PyResult<Vec<_>>>()?);
        let sequences = spec.shape != Shape::Step;
        let inner = py.detach(|| sample::Sampler::new(spec, inputs.clone(), Stream::new(seed))).or_raise()?;
        let form = Form::new(inputs[0].source.layout(), &inputs[0].columns, sequences, template)?;
        Ok(Sampler { inner: Lock::new("sampler", inner), form, wrap, sequences })
    }

    /// The next batch, or `None` if a pass ended without one.
    fn sample<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let wrap = self.wrap.as_ref().map(|wrap| wrap.bind(py));
        self.draw(py, None)?.map(|batch| self.form.deliver(py, batch, wrap, false)).transpose()
    }

    /// As `sample`, through one transfer. The batch is gathered into `staging`, or into what `grow(size)` returns
    /// if that is too small; `send(size)` then gives a function that makes each array from (offset, dtype, shape).
    #[allow(unsafe_code)]
    fn sample_staged<'py>(
        &self,
        staging: Bound<'py, PyArray1<u8>>,
        grow: &Bound<'py, PyAny>,
        send: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, mut memory) = (staging.py(), staging.try_readwrite()?);
        let room = memory.as_slice_mut()?;
        // SAFETY: the staging array is borrowed until the batch is gone, and no array is made over the block.
        let lent =
            room.as_ptr().cast::<u64>().is_aligned().then(|| unsafe { Block::lent(room.as_mut_ptr(), room.len()) });
        let Some(batch) = self.draw(py, lent)? else { return Ok(None) };
        if !batch.block.is_lent() {
            if staging.len() >= batch.size {
                room[..batch.size].copy_from_slice(batch.all());
            } else {
                let larger = grow.call1((batch.size,))?.cast_into::<PyArray1<u8>>()?;
                larger.try_readwrite()?.as_slice_mut()?[..batch.size].copy_from_slice(batch.all());
            }
        }
        let place = send.call1((batch.size,))?;
        self.form.deliver(py, batch, Some(&place), true).map(Some)
    }

    /// The batch whose windows start at these steps.
    fn gather<'py>(&self, py: Python<'py>, step_ids: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let ids = self::step_ids(step_ids)?;
        let sampler = &mut *self.inner.take(py)?;
        let ids = self.first_steps(sampler, ids)?;
        let batch = py.detach(|| sampler.gather(&ids)).or_raise()?;
        self.form.deliver(py, batch, self.wrap.as_ref().map(|wrap| wrap.bind(py)), false)
    }

    fn pass_length(&self, py: Python<'_>, ranks: u64) -> PyResult<Option<u64>> {
        Ok(self.inner.take(py)?.pass_length(ranks))
    }

    /// The steps of the current pass, as three numbers for each run of them.
    fn pass_steps<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<u64>>> {
        Ok(PyArray1::from_vec(py, self.inner.take(py)?.pass_steps().into_flattened()))
    }

    fn set_pass_steps(&self, py: Python<'_>, steps: PyReadonlyArray1<u64>) -> PyResult<()> {
        let (runs, []) = steps.as_slice()?.as_chunks() else {
            return Err(PyValueError::new_err("state: expected three numbers for each run of a pass's steps"));
        };
        self.inner.take(py)?.set_pass_steps(runs).or_raise()
    }

    /// Those of these columns whose dtype has changed a value by more than rounding.
    fn changed(&self, py: Python<'_>, mut columns: Vec<usize>) -> PyResult<Vec<usize>> {
        let sampler = self.inner.take(py)?;
        columns.retain(|&column| sampler.has_changed(column));
        Ok(columns)
    }

    fn update_priorities(
        &self,
        py: Python<'_>,
        step_ids: &Bound<'_, PyAny>,
        priorities: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let ids = self::step_ids(step_ids)?;
        let (mut priorities, shape) =
            numbers::<f64>("priorities", priorities, &Array::of(priorities)?, Dtype::Float64)?;
        let sampler = &mut *self.inner.take(py)?;
        let ids = self.first_steps(sampler, ids)?;
        if ids.len() != priorities.len() || shape.iter().skip(1).any(|&axis| axis != 1) {
            let each = if self.sequences { "slice" } else { "step" };
            let message =
                format!("priorities: expected one for each {each}, shape [{}], got shape {shape:?}", ids.len());
            return Err(PyValueError::new_err(message));
        }
        sampler.update_priorities(&ids, &mut priorities).or_raise()
    }

    fn set_beta(&self, py: Python<'_>, beta: f64) -> PyResult<()> {
        self.inner.take(py)?.set_beta(beta);
        Ok(())
    }

    fn passes(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.inner.take(py)?.state().1.passes)
    }

    fn left_out(&self, py: Python<'_>) -> PyResult<(u64, u64)> {
        Ok(self.inner.take(py)?.left_out())
    }

    fn tell(&self, py: Python<'_>) -> PyResult<State> {
        let (Stream { seed, salt, rank, ranks, workers }, at) = self.inner.take(py)?.state();
        Ok(((seed, salt, rank, ranks, workers), (at.batches, at.passes, at.taken)))
    }

    fn seek(&self, py: Python<'_>, state: State) -> PyResult<()> {
        let ((seed, salt, rank, ranks, workers), (batches, passes, taken)) = state;
        let (stream, position) = (Stream { seed, salt, rank, ranks, workers }, Position { batches, passes, taken });
        self.inner.take(py)?.seek(stream, position).or_raise()
    }

    fn save_priorities(&self, py: Python<'_>) -> PyResult<Vec<Saved>> {
        let export = |SavedPriorities { step_ids, weights, largest }| {
            (PyArray1::from_vec(py, step_ids).unbind(), PyArray1::from_vec(py, weights).unbind(), largest)
        };
        Ok(self.inner.take(py)?.save_priorities().or_raise()?.into_iter().map(export).collect())
    }

    fn load_priorities(
        &self,
        py: Python<'_>,
        saved: Vec<(PyReadonlyArray1<u64>, PyReadonlyArray1<f64>, f64)>,
    ) -> PyResult<()> {
        let import = |(ids, weights, largest): (PyReadonlyArray1<u64>, PyReadonlyArray1<f64>, f64)| {
            check_memory(ids.len() * 16, "loading the priorities").or_raise()?;
            Ok(SavedPriorities { step_ids: ids.to_vec()?, weights: weights.to_vec()?, largest })
        };
        let saved = saved.into_iter().map(import).collect::<PyResult<Vec<_>>>()?;
        self.inner.take(py)?.load_priorities(&saved).or_raise()
    }
}
