//! Turns transitions into rows, and finds where episodes start and end. Rings and datasets share it.

use std::sync::Arc;

use crate::Result;
use crate::episode::{End, Tag};
use crate::error::fail;
use crate::layout::{Field, HEADER_BYTES, Header, Layout, Place, Role};

/// One field of several steps, in its stored dtype.
#[derive(Clone, Copy, Default)]
pub struct Column<'a> {
    /// The values back to back. Empty stands for zeros, or for empty strings.
    pub data: &'a [u8],
    /// Where each value ends, for a variable field.
    pub ends: &'a [usize],
}

impl<'a> Column<'a> {
    #[inline]
    fn get(&self, field: &Field, step: usize) -> &'a [u8] {
        if self.data.is_empty() {
            &[]
        } else if field.variable {
            &self.data[if step == 0 { 0 } else { self.ends[step - 1] }..self.ends[step]]
        } else {
            &self.data[step * field.size()..][..field.size()]
        }
    }
}

/// Some transitions, field by field.
#[derive(Clone, Copy)]
pub struct Steps<'a> {
    pub count: usize,
    /// The fields of `obs`.
    pub before: &'a [Column<'a>],
    /// Every field of the layout, with `next_obs` as the observation.
    pub after: &'a [Column<'a>],
}

/// What a bulk write knows about a step beyond its values.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    pub first: bool,
    pub no_next_obs: bool,
}

/// Where rows go. A value that is empty though its field is not variable stands for zeros.
pub trait Sink {
    /// Makes sure that rows for these envs can be taken. It is called before anything is changed.
    fn admit(&mut self, envs: &[usize]) -> Result<()>;
    /// The next row is the first of an episode.
    fn begin(&mut self, env: usize, tag: &Tag);
    /// Takes a row, with `value` giving each field by its index.
    fn push<'a>(&mut self, env: usize, header: Header, value: impl Fn(usize) -> &'a [u8]);
    /// The last row completed a step, and perhaps its episode.
    fn stepped(&mut self, env: usize, end: Option<End>) -> Result<()>;
    /// The env's open episode gets no more rows.
    fn cut(&mut self, env: usize) -> Result<()>;
}

/// Fills `row` with the header and the fields that live in it. Other bytes are left as they are.
#[inline]
pub(crate) fn pack<'a>(layout: &Layout, row: &mut [u8], header: Header, value: &impl Fn(usize) -> &'a [u8]) {
    row[..HEADER_BYTES].copy_from_slice(&header.0.to_le_bytes());
    for (index, field) in layout.fields.iter().enumerate() {
        if let Place::Row { offset } = field.place {
            let slot = &mut row[offset..offset + field.size()];
            match value(index) {
                [] => slot.fill(0),
                &[byte] => slot[0] = byte,
                bytes if bytes.len() == 8 => slot[..8].copy_from_slice(&bytes[..8]),
                bytes => slot.copy_from_slice(bytes),
            }
        }
    }
}

#[derive(Default)]
struct EnvState {
    /// The steps of the open episode, or 0 if there is none.
    timestep: u64,
    unknown_start: bool,
    /// The last episode ended with a flag, on `last_obs`.
    just_ended: bool,
    last_obs: Vec<Vec<u8>>,
    next_tag: Option<Tag>,
    /// The last call that named this env.
    call: u64,
}

pub struct Intake<S> {
    pub sink: S,
    layout: Arc<Layout>,
    envs: Vec<EnvState>,
    calls: u64,
}

impl<S: Sink> Intake<S> {
    pub fn new(sink: S, layout: Arc<Layout>, envs: usize) -> Self {
        let state = || EnvState { last_obs: vec![Vec::new(); layout.obs_fields], ..EnvState::default() };
        Intake { sink, envs: std::iter::repeat_with(state).take(envs).collect(), layout, calls: 0 }
    }

    /// Stores one step for each of `envs`.
    ///
    /// Returns whether one of them looks like the step that next-step autoreset invents: it starts an episode from
    /// the final observation of the last, with reward 0.
    pub fn add(&mut self, envs: &[usize], steps: Steps) -> Result<bool> {
        self.admit(envs)?;
        let mut invented = false;
        for (step, &env) in envs.iter().enumerate() {
            invented |= self.store(env, steps, step, Marks::default(), || None)?;
        }
        Ok(invented)
    }

    /// Stores consecutive steps for one env. `tag` is asked about each step that starts an episode.
    pub fn extend(
        &mut self,
        env: usize,
        steps: Steps,
        marks: impl Fn(usize) -> Marks,
        tag: impl Fn(usize) -> Tag,
    ) -> Result<()> {
        self.admit(&[env])?;
        (0..steps.count).try_for_each(|step| self.store(env, steps, step, marks(step), || Some(tag(step))).map(drop))
    }

    /// Cuts the open episodes of `envs`, and keeps a tag for the next of each.
    pub fn begin(&mut self, envs: &[usize], tag: impl Fn(usize) -> Tag) -> Result<()> {
        self.admit(envs)?;
        for (position, &env) in envs.iter().enumerate() {
            self.cut(env)?;
            self.envs[env].next_tag = Some(tag(position));
        }
        Ok(())
    }

    pub fn cut(&mut self, env: usize) -> Result<()> {
        let state = &mut self.envs[env];
        state.just_ended = false;
        if std::mem::take(&mut state.timestep) > 0 { self.sink.cut(env) } else { Ok(()) }
    }

    pub fn cut_all(&mut self) -> Result<()> {
        (0..self.envs.len()).try_for_each(|env| self.cut(env))
    }

    fn admit(&mut self, envs: &[usize]) -> Result<()> {
        self.calls += 1;
        for &env in envs {
            if std::mem::replace(&mut self.envs[env].call, self.calls) == self.calls {
                fail!(Invalid, "envs: expected each env once, got {env} twice");
            }
        }
        self.sink.admit(envs)
    }

    #[inline]
    fn store(
        &mut self,
        env: usize,
        steps: Steps,
        step: usize,
        marks: Marks,
        tag: impl FnOnce() -> Option<Tag>,
    ) -> Result<bool> {
        let (layout, state) = (&*self.layout, &mut self.envs[env]);
        let before = |index: usize| steps.before[index].get(&layout.fields[index], step);
        let after = |index: usize| match &layout.fields[index] {
            field if marks.no_next_obs && field.role == Role::Obs => &[],
            field => steps.after[index].get(field, step),
        };
        let follows = state.last_obs.iter().enumerate().all(|(index, last)| last == before(index));
        let mut invented = false;
        if state.timestep == 0 || marks.first || !follows {
            if std::mem::take(&mut state.timestep) > 0 {
                self.sink.cut(env)?;
            }
            let tag = tag().or(state.next_tag.take());
            invented =
                tag.is_none() && state.just_ended && follows && after(layout.reward).iter().all(|&byte| byte == 0);
            let tag = tag.unwrap_or_default();
            state.unknown_start = tag.unknown_start;
            self.sink.begin(env, &tag);
            self.sink.push(env, Header::new(0, false, tag.unknown_start), |index| match layout.fields[index].role {
                Role::Obs => before(index),
                Role::Step => &[],
                Role::Info => &tag.info,
            });
        }
        state.timestep += 1;
        self.sink.push(env, Header::new(state.timestep, marks.no_next_obs, state.unknown_start), after);
        for (index, last) in state.last_obs.iter_mut().enumerate() {
            last.clear();
            last.extend_from_slice(after(index));
        }
        let flag = |index| after(index).first().is_some_and(|&byte| byte != 0);
        let end = End::from_flags(flag(layout.terminated), flag(layout.truncated));
        state.just_ended = end != End::Cut;
        let end = (state.just_ended || marks.no_next_obs).then_some(end);
        if end.is_some() {
            state.timestep = 0;
        }
        self.sink.stepped(env, end)?;
        Ok(invented)
    }
}
