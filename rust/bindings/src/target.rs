//! The native base of `DatasetWriter`, `ReplayBuffer` and its handles, so that `add` runs no Python.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use numpy::PyArray1;
use pyo3::exceptions::{PyUserWarning, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rollstore_core::dataset::{self, Claim};
use rollstore_core::episode::Tag;
use rollstore_core::intake::{Autoreset, Flags, Intake, Sink, Suspect};
use rollstore_core::{ring, source};

use crate::array::Array;
use crate::envs::Envs;
use crate::errors::OrRaise;
use crate::files::Folder;
use crate::input::{Arguments, Given, Template};
use crate::lock::Lock;
use crate::source::Source;
use crate::tags::Tags;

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

fn ring_intake(writer: ring::Writer) -> Box<Intake<ring::Writer>> {
    let (layout, lanes) = (writer.ring().layout().clone(), writer.ring().lanes());
    Box::new(Intake::new(writer, layout, lanes))
}

/// In a forked child, a ring's lanes are claimed anew.
#[inline]
fn renew_if_forked(intake: &mut Box<Intake<ring::Writer>>) {
    if intake.sink.is_forked() {
        *intake = ring_intake(intake.sink.renewed());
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

fn parse_autoreset(given: &Bound<'_, PyAny>) -> PyResult<Autoreset> {
    match given.extract::<&str>() {
        Ok("next_step") => Ok(Autoreset::NextStep),
        Ok("same_step") => Ok(Autoreset::SameStep),
        Ok("disabled") => Ok(Autoreset::Disabled),
        _ => Err(PyValueError::new_err(format!(
            "autoreset: expected 'next_step', 'same_step', 'disabled' or None, got {:.80}",
            given.repr()?.to_string()
        ))),
    }
}

/// Has the Python layer weigh the suspects, which may raise. Returns whether it wants to see later ones.
#[cold]
fn weigh(target: &Bound<'_, Target>, suspects: Vec<Suspect>, observations: [&Bound<'_, PyAny>; 2]) -> PyResult<bool> {
    let as_tuple = |it: Suspect| (it.step, it.is_idle, it.follows_truncation, it.leaves_start, it.reaches_start);
    let suspects: Vec<_> = suspects.into_iter().map(as_tuple).collect();
    target.call_method1("_weigh", (suspects, observations[0], observations[1]))?.extract()
}

impl Target {
    #[inline]
    fn setup(&self) -> PyResult<&Setup> {
        self.setup.get().ok_or_else(|| PyValueError::new_err("the writer is closed"))
    }

    #[cold]
    fn warn_of_breaks(&self, py: Python<'_>) -> PyResult<()> {
        let message = c"obs is never the last next_obs, so each step is an episode of its own with an unknown start, \
            and no n-step return, stack or slice spans two. Pass the same values as both, in the order of the steps, \
            with num_envs= for several";
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), message, 1)?;
        self.has_warned_of_breaks.store(true, Relaxed);
        Ok(())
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
        setup.arguments.with_steps(given, count, |steps, cost_given| {
            let envs = &*envs;
            let mut store = target.store.take(py)?;
            let (suspects, never_follows) = with_intake!(&mut *store, |intake| {
                let suspects = if autoreset.is_none() { intake.suspects(envs, steps) } else { Vec::new() };
                Ok((suspects, intake.never_follows()))
            })
            .or_raise()?;
            // Python code may do anything, so the store is not held while it runs.
            if !suspects.is_empty() {
                drop(store);
                let is_in_doubt = weigh(this, suspects, [obs, next_obs])?;
                store = target.store.take(py)?;
                if !is_in_doubt {
                    with_intake!(&mut *store, |intake| {
                        intake.end_doubts();
                        Ok(())
                    })
                    .or_raise()?;
                }
            }
            if never_follows && !target.has_warned_of_breaks.load(Relaxed) {
                drop(store);
                target.warn_of_breaks(py)?;
                store = target.store.take(py)?;
            }
            store.note_cost(py, cost_given);
            let bytes = steps.count * setup.row_bytes;
            with_intake!(&mut *store, |intake| {
                let brief = bytes < BRIEF_BYTES && !intake.sink.may_wait(envs, bytes);
                let mut add = || match autoreset {
                    Some(autoreset) => intake.add_raw(envs, steps, autoreset),
                    None => intake.add(envs, steps),
                };
                if brief { add() } else { py.detach(add) }
            })
            .or_raise()
        })
    }

    /// End the open episodes of `envs`, or of all, as cut. The next step of each starts a new episode.
    #[pyo3(signature = (envs=None))]
    fn cut(&self, py: Python<'_>, envs: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let (envs, store) = (self.setup()?.envs.choose(envs)?, &mut *self.store.take(py)?);
        with_intake!(store, |intake| {
            let may_wait = intake.sink.may_wait(&envs, 0);
            let mut cut = || envs.iter().try_for_each(|&env| intake.cut(env));
            if may_wait { py.detach(cut) } else { cut() }
        })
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
        self.open(py, Store::Ring(ring_intake(writer)), Arguments::new(ring.layout().clone(), template)?, envs)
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

    /// The lanes that `envs` stands for.
    fn _choose<'py>(&self, py: Python<'py>, envs: Option<&Bound<'_, PyAny>>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        Ok(PyArray1::from_iter(py, self.setup()?.envs.choose(envs)?.iter().map(|&env| env as i64)))
    }

    /// For each of `envs`, whether its last step ended an episode with a flag.
    fn _just_ended(&self, py: Python<'_>, envs: &Bound<'_, PyAny>) -> PyResult<Vec<bool>> {
        let envs = self.setup()?.envs.choose(Some(envs))?;
        with_intake!(&mut *self.store.take(py)?, |intake| py.detach(|| intake.just_ended(&envs))).or_raise()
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

    fn _tag(&self, py: Python<'_>, envs: &Bound<'_, PyAny>, tags: Tags) -> PyResult<()> {
        let envs = self.setup()?.envs.choose(Some(envs))?;
        let tags = tags.checked(envs.len())?;
        with_intake!(&mut *self.store.take(py)?, |intake| {
            let may_wait = intake.sink.may_wait(&envs, 0);
            let mut begin = || intake.begin(&envs, |index| tags.get(index, index));
            if may_wait { py.detach(begin) } else { begin() }
        })
        .or_raise()
    }

    /// Stores consecutive steps in one lane. Each byte of `flags` has `FIRST` = 1 and `NO_NEXT_OBS` = 2.
    ///
    /// With `is_one_episode` they must follow on from each other, and the last one ends its episode.
    fn _extend<'py>(
        &self,
        lane: Option<&Bound<'py, PyAny>>,
        fields: [Bound<'py, PyAny>; 7],
        info: Option<Bound<'py, PyAny>>,
        flags: &Bound<'py, PyAny>,
        tags: Tags<'py>,
        is_one_episode: bool,
    ) -> PyResult<()> {
        let (py, setup, flags) = (flags.py(), self.setup()?, Array::of(flags)?);
        let (flags, [obs, action, reward, next_obs, terminated, truncated, extras]) = (flags.bytes(), &fields);
        let lane = match lane {
            Some(lane) => setup.envs.choose(Some(lane))?.first().copied(),
            None => (!matches!(*self.store.take(py)?, Store::Ring(_))).then_some(setup.envs.count),
        };
        let (lane, tags) =
            (lane.ok_or_else(|| PyValueError::new_err("envs: expected one"))?, tags.checked(flags.len())?);
        let firsts: Vec<usize> = (0..flags.len()).filter(|&step| flags[step] & 1 != 0).collect();
        let mark =
            |step: usize| Flags { first: flags[step] & 1 != 0, no_next_obs: flags[step] & 2 != 0, ..Flags::default() };
        let tag = |step: usize| -> Tag { tags.get(step, firsts.binary_search(&step).unwrap_or(usize::MAX)) };
        let given = Given { obs, action, reward, next_obs, terminated, truncated, extras: Some(extras), info };
        setup.arguments.with_steps(given, Some(flags.len()), |steps, cost_given| {
            let store = &mut *self.store.take(py)?;
            store.note_cost(py, cost_given);
            py.detach(|| {
                with_intake!(store, |intake| {
                    if is_one_episode {
                        intake.insert(lane, steps, mark, tag)
                    } else {
                        intake.extend(lane, steps, mark, tag)
                    }
                })
            })
            .or_raise()
        })
    }

    /// Says something of the next step of each of `envs`.
    fn _mark(&self, py: Python<'_>, envs: &Bound<'_, PyAny>, no_next_obs: bool, mid_episode: bool) -> PyResult<()> {
        let envs = self.setup()?.envs.choose(Some(envs))?;
        with_intake!(&mut *self.store.take(py)?, |intake| {
            intake.mark(&envs, Flags { no_next_obs, mid_episode, ..Flags::default() });
            Ok(())
        })
        .or_raise()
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
                *store = Store::Ring(ring_intake(intake.sink.renewed()));
                intake.sink.release()
            }
            _ => Ok(()),
        };
        py.detach(close).or_raise()
    }
}
