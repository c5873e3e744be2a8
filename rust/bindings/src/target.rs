//! The native base of `DatasetWriter`, `ReplayBuffer` and its handles, so that `add` runs no Python.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use numpy::{PyReadwriteArray1, PyReadwriteArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rollstore_core::block::Block;
use rollstore_core::dataset::{self, Claim};
use rollstore_core::intake::{Autoreset, Intake, Sink, Suspect};
use rollstore_core::{ring, source};

use crate::block::{Author, GivenBlock, Kind, parse_autoreset};
use crate::envs::Envs;
use crate::errors::{OrRaise, warn};
use crate::files::Folder;
use crate::input::{Arguments, Given, Template};
use crate::lock::Lock;
use crate::source::Source;

/// Storing less than this takes less time than handing the GIL to another thread and getting it back.
const BRIEF_BYTES: usize = 256 << 10;

enum Store {
    Closed,
    Files(Box<Intake<dataset::Writer>>),
    Encoding(Box<Intake<dataset::Background>>),
    Ring(Box<Intake<ring::Writer>>),
}

/// Runs `$body` on the intake of any kind.
macro_rules! with_intake {
    ($store:expr, |$intake:ident| $body:expr) => {
        match $store {
            Store::Closed => Err(rollstore_core::Error::Invalid("the writer is closed".into())),
            Store::Files($intake) => $body,
            Store::Encoding($intake) => $body,
            Store::Ring($intake) => {
                renew_if_forked($intake);
                $body
            }
        }
    };
}

/// In a forked child, a ring's lanes are claimed anew.
#[inline]
fn renew_if_forked(intake: &mut Intake<ring::Writer>) {
    if intake.sink.is_forked() {
        intake.replace_sink(intake.sink.renewed());
    }
}

struct Setup {
    arguments: Arguments,
    envs: Envs,
    row_bytes: usize,
}

#[pyclass(frozen, subclass, module = "rollstore._core")]
pub struct Target {
    setup: OnceLock<Setup>,
    store: Lock<Store>,
    has_warned_of_breaks: AtomicBool,
}

/// A suspect as the Python layer's `Suspect` takes it.
type Fields = (usize, bool, bool, bool, bool);

/// Has the Python layer weigh the suspects, which may raise. Returns whether it wants to see later ones.
type Weigh<'a> = &'a dyn Fn(Vec<Fields>) -> PyResult<bool>;

/// Transitions on their way in, in rounds that each have a lane at most once.
struct Rounds<'a> {
    /// Its rows are those of the next round.
    block: Block<'a>,
    autoreset: Option<Autoreset>,
    /// The Python layer has seen the suspects of the next round.
    is_weighed: bool,
    may_warn: bool,
}

/// Why a round needs the Python layer before it is stored.
enum Pause {
    Suspects(Vec<Suspect>),
    NeverFollows,
}

impl Rounds<'_> {
    #[inline]
    fn store<S: Sink>(&mut self, intake: &mut Intake<S>) -> rollstore_core::Result<Option<Pause>> {
        loop {
            if self.autoreset.is_none() && !std::mem::replace(&mut self.is_weighed, true) {
                let suspects = intake.suspects(&self.block);
                if !suspects.is_empty() {
                    return Ok(Some(Pause::Suspects(suspects)));
                }
            }
            if self.may_warn && intake.never_follows() {
                return Ok(Some(Pause::NeverFollows));
            }
            intake.add(&self.block, self.autoreset.unwrap_or(Autoreset::Disabled))?;
            let (end, width) = (self.block.rows.end, self.block.rows.len());
            if end == self.block.lanes.len() {
                return Ok(None);
            }
            (self.block.rows, self.is_weighed) = (end..end + width, false);
        }
    }
}

/// Runs `job`, without the GIL if it may take long.
#[inline]
fn run<S: Sink + Send, T: Send>(
    py: Python<'_>,
    intake: &mut Intake<S>,
    lanes: &[usize],
    bytes: usize,
    job: impl FnOnce(&mut Intake<S>) -> T + Send,
) -> T {
    if bytes < BRIEF_BYTES && !intake.sink.may_wait(lanes, bytes) { job(intake) } else { py.detach(|| job(intake)) }
}

impl Target {
    #[inline]
    fn setup(&self) -> PyResult<&Setup> {
        self.setup.get().ok_or_else(|| PyValueError::new_err("the writer is closed"))
    }

    #[cold]
    fn warn_of_breaks(&self, py: Python<'_>) -> PyResult<()> {
        let message = "obs is never the last next_obs, so each step is an episode of its own with an unknown start, \
            and no n-step return, stack or slice spans two. Pass the same values as both, in the order of the steps, \
            with num_envs= for several";
        warn(py, "STEPS_NOT_CONSECUTIVE", message)?;
        self.has_warned_of_breaks.store(true, Relaxed);
        Ok(())
    }

    /// Stores transitions in rounds as long as `block.rows`.
    #[inline]
    fn add_rounds(
        &self,
        py: Python<'_>,
        block: Block,
        has_cost: bool,
        autoreset: Option<Autoreset>,
        weigh: Weigh,
    ) -> PyResult<()> {
        let (lanes, bytes) = (block.lanes, block.lanes.len() * self.setup()?.row_bytes);
        let mut rounds = Rounds { block, autoreset, is_weighed: false, may_warn: false };
        loop {
            rounds.may_warn = !self.has_warned_of_breaks.load(Relaxed);
            let mut store = self.store.take(py)?;
            store.note_cost(py, has_cost);
            let pause = with_intake!(&mut *store, |intake| run(py, intake, lanes, bytes, |it| rounds.store(it)));
            // Python code may do anything, so the store is not held while it runs.
            drop(store);
            match pause.or_raise()? {
                None => return Ok(()),
                Some(Pause::NeverFollows) => self.warn_of_breaks(py)?,
                Some(Pause::Suspects(suspects)) => self.weigh(py, suspects, weigh)?,
            }
        }
    }

    #[cold]
    fn weigh(&self, py: Python<'_>, suspects: Vec<Suspect>, weigh: Weigh) -> PyResult<()> {
        let fields = |it: Suspect| (it.row, it.is_idle, it.follows_truncation, it.leaves_start, it.reaches_start);
        if weigh(suspects.into_iter().map(fields).collect())? {
            return Ok(());
        }
        with_intake!(&mut *self.store.take(py)?, |intake| {
            intake.end_doubts();
            Ok(())
        })
        .or_raise()
    }

    #[inline]
    fn write(this: &Bound<'_, Self>, given: &GivenBlock, is_compared: bool) -> PyResult<()> {
        let (py, target) = (this.py(), this.get());
        let setup = target.setup()?;
        given.with_block(&setup.arguments, &setup.envs, |block, has_cost| {
            let block = Block { is_compared, ..block };
            let (lanes, bytes) = (block.lanes, block.lanes.len() * setup.row_bytes);
            if let Kind::Rounds { width, autoreset } = given.kind {
                let weigh = |suspects| this.call_method1("_weigh_block", (suspects, given.object))?.extract();
                return target.add_rounds(py, Block { rows: 0..width, ..block }, has_cost, autoreset, &weigh);
            }
            let store = &mut *target.store.take(py)?;
            store.note_cost(py, has_cost);
            // In a dataset, consecutive steps have a lane to themselves.
            let own_lane: Vec<usize>;
            let mut block = block;
            if !matches!(store, Store::Ring(_)) && !matches!(given.kind, Kind::Rows(_)) {
                own_lane = vec![setup.envs.count; lanes.len()];
                block.lanes = &own_lane;
            }
            let kind = given.kind;
            with_intake!(store, |intake| run(py, intake, lanes, bytes, |intake| match kind {
                Kind::Rows(author) => intake.write(&block, author),
                Kind::Episodes => intake.insert(&block),
                _ => intake.append(&block),
            }))
            .or_raise()
        })
    }

    /// Puts `slots` into a ring's writer, and returns those that it had.
    fn replace_slots(
        &self,
        py: Python<'_>,
        slots: impl FnOnce(u64) -> Option<ring::Slots>,
    ) -> PyResult<Option<ring::Slots>> {
        let Store::Ring(intake) = &mut *self.store.take(py)? else {
            return Err(PyValueError::new_err("expected a replay buffer"));
        };
        let slots = slots(intake.sink.ring().lane_capacity());
        Ok(std::mem::replace(&mut intake.sink.slots, slots))
    }

    fn open(&self, py: Python<'_>, store: Store, arguments: Arguments, envs: Envs) -> PyResult<()> {
        let row_bytes = arguments.layout.fields.iter().filter(|field| !field.variable).map(|field| field.size()).sum();
        self.setup
            .set(Setup { arguments, envs, row_bytes })
            .map_err(|_| PyValueError::new_err("it is open already"))?;
        *self.store.take(py)? = store;
        Ok(())
    }

    /// Runs something that may wait on a dataset's writer, without the GIL.
    fn on_files<T: Send + 'static>(
        &self,
        py: Python<'_>,
        job: impl FnOnce(&mut dataset::Writer) -> rollstore_core::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        match &mut *self.store.take(py)? {
            Store::Files(intake) => py.detach(|| job(&mut intake.sink)).or_raise(),
            Store::Encoding(intake) => py.detach(|| intake.sink.with(job)).or_raise(),
            _ => Err(PyValueError::new_err("the writer is closed")),
        }
    }
}

impl Drop for Target {
    /// A writer that was never closed waits for its encoder, which needs the GIL.
    fn drop(&mut self) {
        Python::try_attach(|py| {
            if let Ok(mut guard) = self.store.take(py)
                && matches!(*guard, Store::Encoding(_))
            {
                let store = &mut *guard;
                py.detach(|| *store = Store::Closed);
            }
        });
    }
}

impl Store {
    #[inline]
    fn note_cost(&mut self, py: Python<'_>, given: bool) {
        match self {
            Store::Files(intake) if given => intake.sink.note_cost(),
            Store::Encoding(intake) if given => py.detach(|| intake.sink.note_cost()),
            _ => {}
        }
    }
}

#[pymethods]
impl Target {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Target {
        Target {
            setup: OnceLock::new(),
            store: Lock::new("buffer or writer", Store::Closed),
            has_warned_of_breaks: AtomicBool::new(false),
        }
    }

    /// Store one step, or with `num_envs` one for each env, along a leading axis. Nothing is stored if it raises.
    ///
    /// `next_obs` is the true next observation, also at an episode's end. If `obs` is not the env's last `next_obs`,
    /// its open episode is cut and a new one starts. `envs` says which envs the steps are from, if not from all.
    /// `info` is the step's info, a sequence of them or Gymnasium's batched dict, for a writer made with `info=`.
    /// `autoreset` is "next_step" or "same_step" for values that come straight from a vector env's `step`.
    #[pyo3(signature = (
        obs, action, reward, next_obs, terminated, truncated, *, extras=None, envs=None, info=None, autoreset=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn add<'py>(
        this: &Bound<'py, Self>,
        obs: &Bound<'py, PyAny>,
        action: &Bound<'py, PyAny>,
        reward: &Bound<'py, PyAny>,
        next_obs: &Bound<'py, PyAny>,
        terminated: &Bound<'py, PyAny>,
        truncated: &Bound<'py, PyAny>,
        extras: Option<&Bound<'py, PyAny>>,
        envs: Option<&Bound<'py, PyAny>>,
        info: Option<&Bound<'py, PyAny>>,
        autoreset: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        let (py, target) = (this.py(), this.get());
        let setup = target.setup()?;
        let envs = setup.envs.choose(envs)?;
        let count = setup.envs.batched.then_some(envs.len());
        if count.is_none() && envs.is_empty() {
            return Err(PyValueError::new_err("envs: expected the env that the step is from, got none"));
        }
        let autoreset = autoreset.map(parse_autoreset).transpose()?;
        let info = info.map(|info| this.call_method1("_encode_info", (info, count))).transpose()?;
        let given = Given { obs, action, reward, next_obs, terminated, truncated, extras, info };
        setup.arguments.with_steps(given, count, |steps| {
            let block = Block::of_transitions(&envs, steps.before, steps.columns);
            let weigh = |suspects| this.call_method1("_weigh_step", (suspects, obs, next_obs))?.extract();
            target.add_rounds(py, block, steps.has_cost, autoreset, &weigh)
        })
    }

    /// Stores a `Block` of an author's, or without one some `Transitions`.
    fn _write(this: &Bound<'_, Self>, author: Option<&Author>, block: &Bound<'_, PyAny>) -> PyResult<()> {
        Target::write(this, &GivenBlock::new(block, author)?, false)
    }

    /// As `_write`, for a ring whose values live on a device, and whose transitions have been compared there.
    ///
    /// `lane_table` has each lane's count of slots, its last slot, and whether that is of a whole episode. It is brought
    /// up to date and `slots` is filled as `Slots::answer` says, also if this raises. The caller keeps other threads out.
    fn _write_slots(
        this: &Bound<'_, Self>,
        author: Option<&Author>,
        block: &Bound<'_, PyAny>,
        mut lane_table: PyReadwriteArray2<i64>,
        mut slots: PyReadwriteArray1<i64>,
    ) -> PyResult<()> {
        let (py, given, lanes) = (this.py(), GivenBlock::new(block, author)?, this.get().setup()?.envs.count);
        let (table, slots) = (lane_table.as_slice_mut()?, slots.as_slice_mut()?);
        let fresh = |capacity| Some(ring::Slots::new(table[..lanes].to_vec(), capacity, slots.len() / 2));
        this.get().replace_slots(py, fresh)?;
        let outcome = Target::write(this, &given, true);
        if let Some(taken) = this.get().replace_slots(py, |_| None)? {
            let is_whole = i64::from(matches!(given.kind, Kind::Episodes));
            taken.each_lane(|lane, count, slot| {
                (table[lane], table[lanes + lane], table[2 * lanes + lane]) = (count, slot, is_whole);
            });
            taken.answer(slots);
        }
        outcome
    }

    /// End the open episodes of `envs`, or of all, as cut. The next step of each starts a new episode.
    #[pyo3(signature = (envs=None))]
    fn cut(&self, py: Python<'_>, envs: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let (envs, store) = (self.setup()?.envs.choose(envs)?, &mut *self.store.take(py)?);
        with_intake!(store, |intake| run(py, intake, &envs, 0, |it| envs.iter().try_for_each(|&env| it.cut(env))))
            .or_raise()
    }

    fn _open_ring(
        &self,
        py: Python<'_>,
        source: &Source,
        template: Template,
        envs: Option<&Bound<'_, PyAny>>,
        batched: bool,
    ) -> PyResult<()> {
        let ring = source.ring()?;
        let writer = if envs.is_some() { ring::Writer::handle(ring.clone()) } else { ring::Writer::new(ring.clone()) };
        let all = Envs::all(ring.lanes(), batched);
        let envs = envs.map_or(Ok(all.clone()), |envs| all.only(envs))?;
        let intake = Intake::new(writer, ring.layout().clone(), ring.lanes());
        self.open(py, Store::Ring(Box::new(intake)), Arguments::new(ring.layout().clone(), template)?, envs)
    }

    /// Takes the next attempt at a (series, share), or else a new series. Returns the series.
    ///
    /// The pictures in the fields `encoded` come as their encoded bytes.
    #[allow(clippy::too_many_arguments)]
    fn _open_files(
        &self,
        py: Python<'_>,
        path: Folder,
        template: Template,
        num_envs: Option<usize>,
        first_env: u32,
        share_of: Option<(u32, u32)>,
        encoded: Vec<usize>,
    ) -> PyResult<u32> {
        let envs = Envs::all(num_envs.unwrap_or(1), num_envs.is_some());
        // One more than the envs: whole episodes have a lane to themselves.
        let (claim, lanes) =
            (share_of.map_or(Claim::NewSeries, |(series, share)| Claim::Share { series, share }), envs.count + 1);
        let mut writer = py.detach(|| dataset::Writer::open(&path, claim, lanes, first_env)).or_raise()?;
        let (layout, series) = (writer.expect_encoded(&encoded).or_raise()?, writer.name().series);
        let store = if layout.fields.iter().any(|field| field.picture_codec().is_some() && !field.variable) {
            let background = dataset::Background::start(writer, layout.clone()).or_raise()?;
            Store::Encoding(Box::new(Intake::new(background, layout.clone(), lanes)))
        } else {
            Store::Files(Box::new(Intake::new(writer, layout.clone(), lanes)))
        };
        self.open(py, store, Arguments::new(layout, template)?, envs).map(|()| series)
    }

    /// Chooses and claims a ring's lane for a whole episode of `steps` steps.
    fn _claim_for_episode(&self, py: Python<'_>, preferred: Option<usize>, steps: u64) -> PyResult<usize> {
        let lanes = self.setup()?.envs.choose(None)?;
        let preferred = preferred.filter(|lane| lanes.contains(lane));
        let Store::Ring(intake) = &mut *self.store.take(py)? else {
            return Err(PyValueError::new_err("expected a replay buffer"));
        };
        renew_if_forked(intake);
        py.detach(|| intake.sink.claim_for_episode(&lanes, preferred, steps + 1)).or_raise()
    }

    /// Shortens episodes that are no longer open from their `lengths` to `keep` steps, or drops them with 0.
    fn _trim(&self, py: Python<'_>, ids: Vec<u64>, lengths: Vec<u64>, keep: Vec<u64>) -> PyResult<()> {
        let mut trims = ids.into_iter().zip(lengths).zip(keep);
        self.on_files(py, move |writer| trims.try_for_each(|((id, length), keep)| writer.trim(id, length, keep)))
    }

    fn _inherited_source(&self, py: Python<'_>) -> PyResult<Source> {
        Ok(Source(source::Source::Dataset(Arc::new(self.on_files(py, |writer| writer.inherited())?))))
    }

    fn _flush(&self, py: Python<'_>) -> PyResult<()> {
        self.on_files(py, dataset::Writer::flush)
    }

    /// Ends a dataset's segment for good, or gives up a ring's lanes until the next step.
    fn _close(&self, py: Python<'_>) -> PyResult<()> {
        let store = &mut *self.store.take(py)?;
        let close = || match std::mem::replace(store, Store::Closed) {
            Store::Files(mut intake) if !intake.sink.is_forked() => intake.sink.flush(),
            Store::Encoding(mut intake) if !intake.sink.is_forked() => intake.sink.with(dataset::Writer::flush),
            Store::Ring(mut intake) => {
                let mut writer = intake.replace_sink(intake.sink.renewed());
                intake.sink.slots = writer.slots.take();
                *store = Store::Ring(intake);
                writer.release()
            }
            _ => Ok(()),
        };
        py.detach(close).or_raise()
    }
}
