//! Turns transitions into rows, and finds where episodes start and end. Rings and datasets share it.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::continuity::Continuity;
use crate::episode::{End, Tag};
use crate::error::fail;
use crate::layout::{Field, HEADER_BYTES, Header, Layout, Place, Role};
use crate::steps::{Steps, Values};

/// What a bulk write knows about a step beyond its values.
#[derive(Clone, Copy, Default)]
pub struct Flags {
    pub first: bool,
    pub no_next_obs: bool,
    /// It is not an episode's first, so if one has to start here, its start is unknown.
    pub mid_episode: bool,
    /// Next-step autoreset invented it.
    pub left_out: bool,
}

impl Flags {
    #[inline]
    fn with(self, other: Flags) -> Flags {
        let (no_next_obs, mid_episode) = (self.no_next_obs | other.no_next_obs, self.mid_episode | other.mid_episode);
        Flags { first: self.first | other.first, no_next_obs, mid_episode, left_out: self.left_out | other.left_out }
    }
}

/// The last row that an earlier writer, or a save, left in a lane.
pub struct Adopted {
    pub env: usize,
    pub header: Header,
    pub obs: Vec<Vec<u8>>,
    /// Its episode was open when the buffer was saved, and may go on.
    pub goes_on: bool,
}

/// When the env resets itself, if the steps are just what its `step` returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Autoreset {
    /// The step after an episode's last is invented.
    NextStep,
    /// The `next_obs` of an episode's last step is the next episode's first.
    SameStep,
    Disabled,
}

/// A step whose `obs` is the final observation of the episode before it, as if the env had reset itself.
pub struct Suspect {
    /// Its position in the call.
    pub step: usize,
    /// It has no reward and no flag, like a step that next-step autoreset invents.
    pub is_idle: bool,
    /// That episode was truncated, so a false final observation would be bootstrapped from.
    pub follows_truncation: bool,
    /// Its `obs` is the one that the env's first episode began with.
    pub leaves_start: bool,
    /// Its `next_obs` is.
    pub reaches_start: bool,
}

/// Where rows go. A value that is empty though its field is not variable stands for zeros.
pub trait Sink {
    /// Makes sure that rows for these envs can be taken. It is called before anything is changed.
    fn admit(&mut self, envs: &[usize]) -> Result<()>;
    /// One of the last rows that admitting has found.
    fn adopted(&mut self) -> Option<Adopted> {
        None
    }
    /// An episode of this env that could still be adopted is cut.
    fn disown(&mut self, _env: usize) {}
    /// The next row is the first of an episode.
    fn begin(&mut self, env: usize, tag: &Tag);
    /// Takes a packed row. `value` gives the fields that live elsewhere, by their index.
    fn push<'a>(&mut self, env: usize, row: &[u8], value: impl Fn(usize) -> &'a [u8]);
    /// The last row completed a step, and perhaps its episode.
    fn stepped(&mut self, env: usize, end: Option<End>) -> Result<()>;
    /// The env's open episode gets no more rows.
    fn cut(&mut self, env: usize) -> Result<()>;
    /// A call that stored or cut something is over.
    fn settle(&mut self) {}
    /// Whether taking `bytes` more for these envs can mean waiting for a disk or a lock.
    fn may_wait(&self, envs: &[usize], bytes: usize) -> bool;
}

/// Steps are packed into rows a column at a time, in chunks of about this size.
const PACKED_BYTES: usize = 16 << 10;

/// Copies the values of some steps, or else zeros, to `offset` in each of `rows`.
#[inline]
fn scatter(values: &[u8], size: usize, rows: &mut [u8], row_size: usize, offset: usize) {
    /// Copies each value as its first and its last `N` bytes, which takes less time than a call of `memcpy`.
    #[inline(always)]
    fn by_ends<const N: usize>(values: &[u8], size: usize, rows: &mut [u8], row_size: usize, offset: usize) {
        let (mut values, mut start) = (values, offset);
        while let Some(slot) = rows.get_mut(start..start + size) {
            let value;
            (value, values) = values.split_at(size);
            slot[..N].copy_from_slice(&value[..N]);
            slot[size - N..].copy_from_slice(&value[size - N..]);
            start += row_size;
        }
    }
    match if values.is_empty() { 0 } else { size } {
        1 => by_ends::<1>(values, 1, rows, row_size, offset),
        4..8 => by_ends::<4>(values, size, rows, row_size, offset),
        8 => by_ends::<8>(values, 8, rows, row_size, offset),
        9..16 => by_ends::<8>(values, size, rows, row_size, offset),
        16..=32 => by_ends::<16>(values, size, rows, row_size, offset),
        33..=64 => by_ends::<32>(values, size, rows, row_size, offset),
        65..=96 => by_ends::<48>(values, size, rows, row_size, offset),
        0 => rows.chunks_exact_mut(row_size).for_each(|row| row[offset..offset + size].fill(0)),
        _ => {
            let pairs = rows.chunks_exact_mut(row_size).zip(values.chunks_exact(size));
            pairs.for_each(|(row, value)| row[offset..offset + size].copy_from_slice(value));
        }
    }
}

/// The fields that live in the row, with their indices and offsets.
fn in_row(layout: &Layout) -> impl Iterator<Item = (usize, &Field, usize)> {
    let placed = |(index, field): (usize, _)| match field {
        &Field { place: Place::Row { offset }, .. } => Some((index, field, offset)),
        _ => None,
    };
    layout.fields.iter().enumerate().filter_map(placed)
}

/// A checksum of one step's observation, given its fields or all fields.
fn fingerprint(layout: &Layout, values: &[Values], step: usize) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for (field, values) in layout.fields[..layout.obs_fields].iter().zip(values) {
        hasher.update(values.get(field, step));
    }
    hasher.finalize()
}

#[derive(Default)]
struct EnvState {
    /// The steps of the open episode, or 0 if there is none.
    timestep: u64,
    unknown_start: bool,
    /// The flag with which the last step ended its episode.
    just_ended: Option<End>,
    /// An earlier writer stored the last step.
    is_inherited: bool,
    /// That writer's episode was cut before its end.
    was_abandoned: bool,
    /// The open episode was cut to make way for a whole one.
    was_interrupted: bool,
    /// The [`fingerprint`] of the first observation.
    start: Option<u32>,
    /// The policy and the task of the open episode.
    policy: u32,
    task: Option<u64>,
    next_tag: Option<Box<Tag>>,
    /// What was said of the next step.
    next: Flags,
    /// The last call that named this env.
    call: u64,
}

pub struct Intake<S> {
    pub sink: S,
    layout: Arc<Layout>,
    envs: Vec<EnvState>,
    continuity: Continuity,
    calls: u64,
    /// The envs whose last step ended an episode with a flag.
    just_ended: usize,
    /// The calls of `add` in a row that cut every open episode that they named.
    broken_calls: u32,
    /// No episode's end has shown yet that the steps are free of invented ones.
    doubts_steps: bool,
    /// No truncation has shown yet that final observations are true.
    doubts_finals: bool,
    /// An episode's first row, then a chunk of the rows that steps end in.
    rows: Vec<u8>,
}

impl<S: Sink> Intake<S> {
    pub fn new(sink: S, layout: Arc<Layout>, envs: usize) -> Self {
        let continuity = Continuity::new(&layout, envs);
        let envs = std::iter::repeat_with(EnvState::default).take(envs).collect();
        Intake {
            sink,
            envs,
            continuity,
            layout,
            calls: 0,
            just_ended: 0,
            broken_calls: 0,
            doubts_steps: true,
            doubts_finals: true,
            rows: Vec::new(),
        }
    }

    /// Stores one step for each of `envs`.
    pub fn add(&mut self, envs: &[usize], steps: Steps) -> Result<()> {
        let run = self.admit(envs)?;
        self.continuity.across(&self.layout, envs, run, steps);
        if self.continuity.breaks().len() < envs.len() {
            self.broken_calls = 0;
        } else if envs.iter().any(|&env| self.envs[env].timestep > 0) {
            self.broken_calls = self.broken_calls.saturating_add(1);
        }
        if self.never_follows() {
            // So many breaks are not resets, but steps out of their order.
            for &step in self.continuity.breaks() {
                let state = &mut self.envs[envs[step]];
                state.next.mid_episode |= state.timestep > 0;
            }
        }
        self.store_all(steps, |step| (envs[step], Flags::default()), |_| None)
    }

    /// As `add`, for steps that are just what an env with this kind of autoreset returned.
    pub fn add_raw(&mut self, envs: &[usize], steps: Steps, autoreset: Autoreset) -> Result<()> {
        self.admit(envs)?;
        for (step, &env) in envs.iter().enumerate() {
            match autoreset {
                Autoreset::NextStep => {
                    let is_invented =
                        self.has_just_ended(env) && self.continuity.follows(&self.layout, env, steps, step);
                    self.envs[env].next.left_out = is_invented;
                }
                Autoreset::SameStep => self.envs[env].next.no_next_obs |= self.has_flag(steps, step),
                Autoreset::Disabled => break,
            }
        }
        self.add(envs, steps)
    }

    /// For each of `envs`, whether its last step ended an episode with a flag.
    pub fn just_ended(&mut self, envs: &[usize]) -> Result<Vec<bool>> {
        self.admit(envs)?;
        Ok(envs.iter().map(|&env| self.has_just_ended(env)).collect())
    }

    fn has_just_ended(&self, env: usize) -> bool {
        self.envs[env].just_ended.is_some()
    }

    fn is_zero(&self, steps: Steps, step: usize, field: usize) -> bool {
        steps.after[field].get(&self.layout.fields[field], step).iter().all(|&byte| byte == 0)
    }

    fn has_flag(&self, steps: Steps, step: usize) -> bool {
        !self.is_zero(steps, step, self.layout.terminated) || !self.is_zero(steps, step, self.layout.truncated)
    }

    /// The steps that look as if the env had reset itself. A step that does not look so ends that doubt for good.
    #[inline]
    pub fn suspects(&mut self, envs: &[usize], steps: Steps) -> Vec<Suspect> {
        let mut suspects = Vec::new();
        if self.just_ended == 0 || !(self.doubts_steps || self.doubts_finals) {
            return suspects;
        }
        for (step, &env) in envs.iter().enumerate() {
            let EnvState { just_ended: Some(end), is_inherited: false, start, .. } = self.envs[env] else { continue };
            let follows_truncation = end == End::Truncated;
            if !self.doubts_steps && !follows_truncation {
                continue;
            }
            let follows = self.continuity.follows(&self.layout, env, steps, step);
            let is_idle = self.is_zero(steps, step, self.layout.reward) && !self.has_flag(steps, step);
            self.doubts_steps &= follows && is_idle;
            self.doubts_finals &= follows || !follows_truncation;
            if follows {
                let is_start = |values| start == Some(fingerprint(&self.layout, values, step));
                let (leaves_start, reaches_start) = (is_start(steps.before), is_start(steps.after));
                suspects.push(Suspect { step, is_idle, follows_truncation, leaves_start, reaches_start });
            }
        }
        suspects.retain_mut(|suspect| {
            suspect.is_idle &= self.doubts_steps;
            suspect.follows_truncation &= self.doubts_finals;
            suspect.is_idle || suspect.follows_truncation
        });
        suspects
    }

    /// There are no suspects from now on.
    pub fn end_doubts(&mut self) {
        (self.doubts_steps, self.doubts_finals) = (false, false);
    }

    /// Whether it looks as if no `obs` will ever be the last `next_obs`.
    #[inline]
    pub fn never_follows(&self) -> bool {
        self.broken_calls >= 3
    }

    /// Stores consecutive steps for one env. `tag` is asked about each step that starts an episode.
    pub fn extend(
        &mut self,
        env: usize,
        steps: Steps,
        flags: impl Fn(usize) -> Flags,
        tag: impl Fn(usize) -> Tag,
    ) -> Result<()> {
        self.admit(&[env])?;
        self.continuity.along(&self.layout, env, steps);
        self.store_all(steps, |step| (env, flags(step)), |step| Some(tag(step)))
    }

    /// As `extend`, for whole episodes. An episode that the env has open is cut, and goes on with an unknown start.
    pub fn insert(
        &mut self,
        env: usize,
        steps: Steps,
        flags: impl Fn(usize) -> Flags,
        tag: impl Fn(usize) -> Tag,
    ) -> Result<()> {
        if let Some(step) = Continuity::first_break(&self.layout, steps) {
            fail!(
                Invalid,
                "episode: expected each obs to be the next_obs of the step before, got another at step {step}. \
                 Give both the same values, or add the steps from there on as an episode of their own"
            );
        }
        self.admit(&[env])?;
        let last_obs = self.continuity.get(&self.layout, env);
        let mut own = std::mem::take(&mut self.envs[env]);
        self.envs[env].timestep = std::mem::take(&mut own.timestep);
        own.was_interrupted |= self.envs[env].timestep > 0;
        let outcome = self.extend(env, steps, flags, tag).and_then(|()| self.cut(env));
        self.envs[env] = own;
        self.continuity.set(&self.layout, env, &last_obs);
        outcome
    }

    /// Cuts the open episodes of `envs`, and keeps a tag for the next of each.
    pub fn begin(&mut self, envs: &[usize], tag: impl Fn(usize) -> Tag) -> Result<()> {
        self.admit(envs)?;
        for (position, &env) in envs.iter().enumerate() {
            self.cut(env)?;
            self.envs[env].next_tag = Some(Box::new(tag(position)));
        }
        Ok(())
    }

    /// Adds to what is known of the next step of each of `envs`.
    pub fn mark(&mut self, envs: &[usize], flags: Flags) {
        envs.iter().for_each(|&env| self.envs[env].next = self.envs[env].next.with(flags));
    }

    pub fn cut(&mut self, env: usize) -> Result<()> {
        let state = &mut self.envs[env];
        (state.next, state.was_abandoned, state.was_interrupted) = (Flags::default(), false, false);
        self.just_ended -= usize::from(state.just_ended.take().is_some());
        if std::mem::take(&mut state.timestep) > 0 {
            self.sink.cut(env)?;
            self.sink.settle();
        } else {
            self.sink.disown(env);
        }
        Ok(())
    }

    /// Gives the envs as a range, if they are one.
    #[inline]
    fn admit(&mut self, envs: &[usize]) -> Result<Option<Range<usize>>> {
        let run = envs.first().map(|&first| first..first + envs.len());
        let run = run.filter(|run| run.clone().zip(envs).fold(true, |all, (expected, &env)| all & (expected == env)));
        self.calls += 1;
        for &env in if run.is_none() { envs } else { &[] } {
            if std::mem::replace(&mut self.envs[env].call, self.calls) == self.calls {
                fail!(Invalid, "envs: expected each env once, got {env} twice");
            }
        }
        self.sink.admit(envs)?;
        while let Some(Adopted { env, header, obs, goes_on }) = self.sink.adopted() {
            let state = &mut self.envs[env];
            state.is_inherited = true;
            state.was_abandoned = !goes_on && !header.ends_episode();
            if goes_on {
                (state.timestep, state.unknown_start) = (header.timestep(), header.unknown_start());
            } else if header.terminated() || header.truncated() {
                state.just_ended = Some(End::from_flags(header.terminated(), header.truncated()));
                self.just_ended += 1;
            }
            self.continuity.set(&self.layout, env, &obs);
        }
        Ok(run)
    }

    #[inline]
    fn store_all(
        &mut self,
        steps: Steps,
        place: impl Fn(usize) -> (usize, Flags),
        tag: impl Fn(usize) -> Option<Tag>,
    ) -> Result<()> {
        let Intake { sink, layout, envs, continuity, rows, just_ended, .. } = self;
        let mut breaks = continuity.breaks();
        let (layout, row_size) = (&**layout, layout.row_size);
        let chunk = if steps.count == 1 { 1 } else { PACKED_BYTES.div_ceil(row_size) };
        let mut start = 0;
        while start < steps.count {
            let count = chunk.min(steps.count - start);
            rows.resize(rows.len().max((1 + count) * row_size), 0);
            let (first, packed) = rows[..(1 + count) * row_size].split_at_mut(row_size);
            for (index, field, offset) in in_row(layout) {
                let values = steps.after[index].data.get(start * field.size()..).unwrap_or_default();
                scatter(values, field.size(), packed, row_size, offset);
            }
            for (step, row) in (start..).zip(packed.chunks_exact_mut(row_size)) {
                let (env, flags) = place(step);
                let flags = flags.with(std::mem::take(&mut envs[env].next));
                let follows = breaks.first() != Some(&step);
                breaks = &breaks[usize::from(!follows)..];
                // Made anew for each use, it stays in registers on the usual way.
                let (state, this) = (&mut envs[env], || Step { layout, steps: &steps, step, env, flags });
                if state.timestep == 0 || flags.first || !follows {
                    *just_ended -= usize::from(state.just_ended.take().is_some());
                    if flags.left_out {
                        continue;
                    }
                    this().begin(sink, state, first, tag(step), follows)?;
                }
                this().finish(sink, state, row, just_ended)?;
            }
            start += count;
        }
        sink.settle();
        Ok(())
    }
}

/// One of some steps, on its way into an env's episode.
#[derive(Clone, Copy)]
struct Step<'a> {
    layout: &'a Layout,
    steps: &'a Steps<'a>,
    step: usize,
    env: usize,
    flags: Flags,
}

impl<'a> Step<'a> {
    #[inline]
    fn before(&self, index: usize) -> &'a [u8] {
        self.steps.before[index].get(&self.layout.fields[index], self.step)
    }

    #[inline]
    fn after(&self, index: usize) -> &'a [u8] {
        match &self.layout.fields[index] {
            field if self.flags.no_next_obs && field.role == Role::Obs => &[],
            field => self.steps.after[index].get(field, self.step),
        }
    }

    /// Starts an episode with this step's `obs`.
    #[inline(never)]
    fn begin(
        self,
        sink: &mut impl Sink,
        state: &mut EnvState,
        row: &mut [u8],
        tag: Option<Tag>,
        follows: bool,
    ) -> Result<()> {
        let Step { layout, env, .. } = self;
        if std::mem::take(&mut state.timestep) > 0 {
            sink.cut(env)?;
        }
        let mut tag = tag.or(state.next_tag.take().map(|tag| *tag));
        if std::mem::take(&mut state.was_interrupted) && tag.is_none() {
            tag = Some(Tag { policy: state.policy, task: state.task, unknown_start: true, ..Tag::default() });
        }
        let resumes = std::mem::take(&mut state.was_abandoned) && follows && tag.is_none();
        let mut tag = tag.unwrap_or_default();
        tag.unknown_start |= self.flags.mid_episode || resumes;
        state.start.get_or_insert_with(|| fingerprint(layout, self.steps.before, self.step));
        (state.policy, state.task, state.is_inherited) = (tag.policy, tag.task, false);
        let value = |index: usize| match layout.fields[index].role {
            Role::Obs => self.before(index),
            Role::Step => &[],
            Role::Info => tag.info.as_slice(),
        };
        for (index, field, offset) in in_row(layout).filter(|(_, field, _)| field.role == Role::Obs) {
            scatter(value(index), field.size(), row, layout.row_size, offset);
        }
        row[..HEADER_BYTES].copy_from_slice(&Header::new(0, false, tag.unknown_start).0.to_le_bytes());
        state.unknown_start = tag.unknown_start;
        sink.begin(env, &tag);
        sink.push(env, row, value);
        Ok(())
    }

    /// Completes the row that was packed for this step, and stores it.
    #[inline(always)]
    fn finish(self, sink: &mut impl Sink, state: &mut EnvState, row: &mut [u8], just_ended: &mut usize) -> Result<()> {
        let (Step { layout, env, flags, .. }, terminated, truncated) = (self, row[0] != 0, row[1] != 0);
        state.timestep += 1;
        let header =
            Header::new(state.timestep, flags.no_next_obs, state.unknown_start).with_flags(terminated, truncated);
        row[..HEADER_BYTES].copy_from_slice(&header.0.to_le_bytes());
        if flags.no_next_obs {
            for (_, field, offset) in in_row(layout).filter(|(_, field, _)| field.role == Role::Obs) {
                row[offset..offset + field.size()].fill(0);
            }
        }
        sink.push(env, row, move |index| self.after(index));
        if header.ends_episode() {
            state.timestep = 0;
            state.just_ended = (terminated || truncated).then(|| End::from_flags(terminated, truncated));
            *just_ended += usize::from(state.just_ended.is_some());
        }
        sink.stepped(env, header.ends_episode().then(|| End::from_flags(terminated, truncated)))
    }
}
