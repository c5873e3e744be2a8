//! Datasets and rings, to be read.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use rollstore_core::dataset::Dataset;
use rollstore_core::episode::Episode;
use rollstore_core::layout::{Layout, Medium};
use rollstore_core::os::check_memory;
use rollstore_core::ring::{Home, Ring, Saved};
use rollstore_core::sample::{self, Column};
use rollstore_core::source;
use rollstore_core::view::{Spot, View};

use crate::annotation::Annotation;
use crate::errors::OrRaise;
use crate::output::{self, Form};
use crate::spec;

#[pyclass(frozen, module = "rollstore._core")]
pub struct Source(pub source::Source);

impl Source {
    pub fn dataset(&self) -> PyResult<&Dataset> {
        let source::Source::Dataset(dataset) = &self.0 else { return Err(PyTypeError::new_err("expected a dataset")) };
        Ok(dataset)
    }

    pub fn ring(&self) -> PyResult<&Arc<Ring>> {
        let source::Source::Ring(ring) = &self.0 else { return Err(PyTypeError::new_err("expected a replay buffer")) };
        Ok(ring)
    }

    fn track(&self, position: usize) -> PyResult<&Dataset> {
        Some(self.dataset()?)
            .filter(|dataset| position < dataset.episode_count())
            .ok_or_else(|| PyIndexError::new_err(position))
    }
}

/// Runs a long job without the GIL. It asks now and then whether to go on, which is when Ctrl-C is noticed.
fn interruptible<T: Send>(
    py: Python<'_>,
    job: impl FnOnce(&mut dyn FnMut() -> bool) -> rollstore_core::Result<T> + Send,
) -> PyResult<T> {
    let (mut signal, mut asked) = (Ok(()), Instant::now());
    let mut go_on = || {
        // Beside a busy thread, getting the GIL takes milliseconds.
        if asked.elapsed() > Duration::from_millis(100) {
            (signal, asked) = (Python::attach(|py| py.check_signals()), Instant::now());
        }
        signal.is_ok()
    };
    let outcome = py.detach(|| job(&mut go_on));
    signal.and_then(|()| outcome.or_raise())
}

/// Runs Python code from within such a job. An exception ends the job, and is kept in `raised`.
fn call_back<T>(raised: &mut PyResult<()>, call: impl FnOnce(Python<'_>) -> PyResult<T>) -> io::Result<T> {
    Python::attach(call).map_err(|error| {
        *raised = Err(error);
        io::ErrorKind::Interrupted.into()
    })
}

/// What was passed to `Source.save`.
#[pyfunction]
pub fn saved_arguments(path: PathBuf) -> PyResult<String> {
    Saved::open(&path).map(|saved| saved.arguments).or_raise()
}

/// The episode table as a dict of arrays. `$name: $value` makes a column from each `$episode`.
macro_rules! table {
    ($py:expr, $visit:expr, |$episode:ident| { $($name:ident: $value:expr),* $(,)? }) => {{
        $(let mut $name = Vec::new();)*
        $py.detach(|| $visit(&mut |$episode: Episode| { $($name.push($value);)* }));
        let table = PyDict::new($py);
        $(table.set_item(stringify!($name), PyArray1::from_vec($py, $name))?;)*
        Ok(table)
    }};
}

fn table<'py>(py: Python<'py>, visit: impl Fn(&mut dyn FnMut(Episode)) + Sync) -> PyResult<Bound<'py, PyDict>> {
    table!(py, visit, |episode| {
        id: episode.id as i64,
        first_step: episode.first_step as i64,
        length: episode.length as i64,
        reward: episode.reward,
        cost: episode.cost,
        unknown_start: episode.unknown_start,
        end: episode.end as u8,
        has_final_obs: episode.has_final_obs,
        seed: episode.seed.unwrap_or(0),
        has_seed: episode.seed.is_some(),
        task: episode.task.map_or(-1, |task| task as i64),
        policy: i64::from(episode.policy),
        env: i64::from(episode.env),
    })
}

#[pymethods]
impl Source {
    /// A ring in memory or at `path`. With `attach` it must be there already, with this `uid`.
    #[staticmethod]
    #[allow(clippy::too_many_arguments)]
    fn open_ring(
        py: Python<'_>,
        path: Option<PathBuf>,
        uid: u64,
        attach: bool,
        fields: Vec<spec::Field>,
        about: &str,
        capacity: u64,
        lanes: usize,
        compress: bool,
        mutable: Vec<usize>,
    ) -> PyResult<Source> {
        let mut fields = spec::fields(fields)?;
        fields.iter_mut().enumerate().for_each(|(number, field)| field.mutable = mutable.contains(&number));
        let layout = Layout::arrange(fields, Medium::Ring { compress }).or_raise()?;
        let home = path
            .as_deref()
            .map_or(Home::Memory, |path| if attach { Home::Existing { path, uid } } else { Home::File(path) });
        let ring = py.detach(|| Ring::open(home, uid, layout, about, capacity, lanes)).or_raise()?;
        Ok(Source(source::Source::Ring(Arc::new(ring))))
    }

    /// A ring's path and uid.
    fn address(&self) -> PyResult<(PathBuf, u64)> {
        self.ring().map(|ring| (ring.address().0.to_owned(), ring.address().1))
    }

    /// For each lane of a ring: the ids of its oldest row and of its head, and whether its last episode was cut.
    fn lanes(&self) -> PyResult<Vec<(u64, u64, bool)>> {
        let view = self.ring()?.view();
        let id = |track, at| view.step_id(Spot { track, at });
        let lanes = (0..view.ring.lanes()).map(|track| (track, view.lane(track).state));
        Ok(lanes.map(|(track, lane)| (id(track, lane.oldest), id(track, lane.head), lane.cut)).collect())
    }

    fn lineage(&self) -> PyResult<u64> {
        self.ring().map(|ring| ring.lineage())
    }

    fn keep_open(&self, lanes: usize) -> PyResult<()> {
        self.ring().map(|ring| ring.keep_open(lanes))
    }

    /// `outside()` gives the next piece of what is saved with the ring, or no bytes after the last.
    fn save(&self, py: Python<'_>, path: PathBuf, arguments: &str, outside: Py<PyAny>) -> PyResult<()> {
        let (ring, mut raised) = (self.ring()?, Ok(()));
        let next = || call_back(&mut raised, |py| Ok(outside.bind(py).call0()?.cast::<PyBytes>()?.as_bytes().to_vec()));
        let outcome = interruptible(py, |go_on| ring.save(&path, arguments, next, go_on));
        raised.and(outcome)
    }

    /// Fills a new ring from a save, and calls `outside` with each piece that was saved with it.
    fn load(&self, py: Python<'_>, path: PathBuf, outside: Py<PyAny>) -> PyResult<()> {
        let (ring, mut raised) = (self.ring()?, Ok(()));
        let take = |piece: &[u8]| call_back(&mut raised, |py| outside.call1(py, (PyBytes::new(py, piece),)).map(drop));
        let outcome = interruptible(py, |go_on| Saved::open(&path)?.load_into(ring, take, go_on));
        raised.and(outcome)
    }

    /// A ring's own ids for a batch's, flat, as `holds` and `update` take them. Padding stays -1.
    fn own_ids<'py>(&self, step_ids: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let (ids, _) = crate::sampler::step_ids(step_ids)?;
        let own = sample::own_ids(self.ring()?, &ids).or_raise()?;
        Ok(PyArray1::from_vec(step_ids.py(), bytemuck::cast_vec(own)))
    }

    /// Whether each of these steps of a ring is still there.
    fn holds<'py>(&self, py: Python<'py>, step_ids: PyReadonlyArray1<i64>) -> PyResult<Bound<'py, PyArray1<bool>>> {
        let view = self.ring()?.view();
        let holds = |&id: &i64| view.spot(id as u64).map(|spot| view.span(spot, 1).is_some());
        Ok(PyArray1::from_vec(py, step_ids.as_slice()?.iter().map(holds).collect::<Result<_, _>>().or_raise()?))
    }

    /// `values` has, for some mutable fields, each one's number and the bytes of all steps.
    fn update(
        &self,
        py: Python<'_>,
        step_ids: PyReadonlyArray1<u64>,
        values: Vec<(usize, PyReadonlyArray1<u8>)>,
    ) -> PyResult<()> {
        let (ring, ids) = (self.ring()?, step_ids.as_slice()?);
        let values =
            values.iter().map(|(field, bytes)| Ok((*field, bytes.as_slice()?))).collect::<PyResult<Vec<_>>>()?;
        // The ring lists each step's spot, in a list that grows by doubling.
        check_memory(ids.len() * 3 * size_of::<Spot>(), "this many step ids").or_raise()?;
        py.detach(|| ring.update(ids, &values)).or_raise()
    }

    fn clear(&self) -> PyResult<()> {
        self.ring().map(|ring| ring.clear())
    }

    fn steps(&self) -> u64 {
        match &self.0 {
            source::Source::Dataset(dataset) => dataset.steps(),
            source::Source::Ring(ring) => ring.steps(),
        }
    }

    fn episode_count(&self) -> PyResult<usize> {
        self.dataset().map(Dataset::episode_count)
    }

    /// The whole table, or a dataset's one line at `position`.
    #[pyo3(signature = (position=None))]
    fn episodes<'py>(&self, py: Python<'py>, position: Option<usize>) -> PyResult<Bound<'py, PyDict>> {
        let Some(position) = position else {
            let count = self.dataset().map_or(0, Dataset::episode_count);
            check_memory(count * 256, "the table of episodes").or_raise()?;
            return table(py, |visit| self.0.episodes(visit));
        };
        let dataset = self.track(position)?;
        table(py, |visit| visit(dataset.episode(position)))
    }

    fn select(&self, positions: PyReadonlyArray1<u32>) -> PyResult<Source> {
        Ok(Source(source::Source::Dataset(Arc::new(self.dataset()?.select(positions.as_slice()?).or_raise()?))))
    }

    /// The same episodes, with these fields after the stored ones.
    fn annotated(&self, fields: Vec<spec::Field>, files: Vec<PyRef<Annotation>>) -> PyResult<Source> {
        let dataset = self.dataset()?;
        let copy = dataset.select(&(0..dataset.episode_count() as u32).collect::<Vec<_>>()).or_raise()?;
        let added = spec::fields(fields)?.into_iter().zip(files.iter().map(|file| file.0.clone())).collect();
        Ok(Source(source::Source::Dataset(Arc::new(copy.annotated(added).or_raise()?))))
    }

    /// The same episodes, with these pictures as their encoded bytes.
    fn encoded(&self, pictures: Vec<usize>) -> PyResult<Source> {
        Ok(Source(source::Source::Dataset(Arc::new(self.dataset()?.encoded(&pictures).or_raise()?))))
    }

    fn field_sizes(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.dataset().map(|dataset| py.detach(|| dataset.field_sizes()))
    }

    /// One field in all rows of a dataset's episode, as a copy-on-write map, if that is better than a copy.
    fn map<'py>(&self, py: Python<'py>, position: usize, field: usize) -> PyResult<Option<Bound<'py, PyAny>>> {
        let dataset = self.track(position)?;
        let field = dataset.layout().fields.get(field).ok_or_else(|| PyIndexError::new_err(field))?;
        let rows = dataset.extent(position).end as usize;
        dataset.map_field(position, field).map(|(map, stride)| output::mapped(py, map, field, rows, stride)).transpose()
    }

    /// For each column of a dataset: the mean, the sum of squared deviations, the minimum and the maximum.
    fn statistics(&self, py: Python<'_>, columns: Vec<spec::Column>) -> PyResult<Vec<[Py<PyArray1<f64>>; 4]>> {
        let (columns, steps) = (spec::columns(columns)?, self.dataset()?.steps());
        let all = interruptible(py, |go_on| sample::statistics(&self.0, &columns, steps, go_on))?;
        let arrays = |of: sample::Moments| {
            [of.mean, of.squares, of.min, of.max].map(|values| PyArray1::from_vec(py, values).unbind())
        };
        Ok(all.into_iter().map(arrays).collect())
    }
}

/// Reads the same columns of whichever steps it is asked for.
#[pyclass(frozen, module = "rollstore._core")]
pub struct Reader {
    source: source::Source,
    columns: Vec<Column>,
    form: Form,
}

#[pymethods]
impl Reader {
    #[new]
    fn new(source: &Source, columns: Vec<spec::Column>, template: &Bound<'_, PyAny>) -> PyResult<Reader> {
        let (columns, layout): (Vec<Column>, _) = (spec::columns(columns)?, source.0.layout());
        columns.iter().try_for_each(|column| column.check(layout)).or_raise()?;
        Ok(Reader { source: source.0.clone(), form: Form::new(layout, &columns, false, template)?, columns })
    }

    fn run<'py>(&self, py: Python<'py>, first: u64, count: usize) -> PyResult<Bound<'py, PyAny>> {
        let batch = py.detach(|| sample::read(&self.source, &self.columns, count, |index| first + index as u64));
        self.form.deliver(py, batch.or_raise()?, None, false)
    }

    fn take<'py>(&self, py: Python<'py>, step_ids: PyReadonlyArray1<i64>) -> PyResult<Bound<'py, PyAny>> {
        let ids = step_ids.as_slice()?;
        let batch = py.detach(|| sample::read(&self.source, &self.columns, ids.len(), |index| ids[index] as u64));
        self.form.deliver(py, batch.or_raise()?, None, false)
    }
}
