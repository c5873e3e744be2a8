//! Turns transitions into rows, and finds where episodes start and end. Rings and datasets share it.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::continuity::Continuity;
use crate::episode::{End, Tag};
use crate::error::fail;
use crate::layout::{Field, HEADER_BYTES, Header, Layout, Place, Role};
use crate::steps::Steps;

/// What a bulk write knows about a step beyond its values.
#[derive(Clone, Copy, Default)]
pub struct Flags {
    pub first: bool,
    pub no_next_obs: bool,
    /// It is not an episode's first, so if one has to start here, its start is unknown.
    pub mid_episode: bool,
}

impl Flags {
    #[inline]
    fn with(self, other: Flags) -> Flags {
        let (no_next_obs, mid_episode) = (self.no_next_obs | other.no_next_obs, self.mid_episode | other.mid_episode);
        Flags { first: self.first | other.first, no_next_obs, mid_episode }
    }
}

/// An episode that was open when its buffer was saved, and may go on: its last row's header and observation.
pub struct Adopted {
    pub env: usize,
    pub header: Header,
    pub obs: Vec<Vec<u8>>,
}

/// Where rows go. A value that is empty though its field is not variable stands for zeros.
pub trait Sink {
    /// Makes sure that rows for these envs can be taken. It is called before anything is changed.
    fn admit(&mut self, envs: &[usize]) -> Result<()>;
    /// One of the episodes that admitting has found open.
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

#[derive(Default)]
struct EnvState {
    /// The steps of the open episode, or 0 if there is none.
    timestep: u64,
    unknown_start: bool,
    /// The last step ended its episode with a flag.
    just_ended: bool,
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
    /// An episode's first row, then a chunk of the rows that steps end in.
    rows: Vec<u8>,
}

impl<S: Sink> Intake<S> {
    pub fn new(sink: S, layout: Arc<Layout>, envs: usize) -> Self {
        let continuity = Continuity::new(&layout, envs);
        let envs = std::iter::repeat_with(EnvState::default).take(envs).collect();
        Intake { sink, envs, continuity, layout, calls: 0, just_ended: 0, broken_calls: 0, rows: Vec::new() }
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
        self.store_all(steps, |step| (envs[step], Flags::default()), |_| None)
    }

    /// Whether one of these looks like the step that next-step autoreset invents: it would start an episode from the
    /// final observation of the last, with reward 0.
    #[inline]
    pub fn looks_invented(&self, envs: &[usize], steps: Steps) -> bool {
        let reward = |step| steps.after[self.layout.reward].get(&self.layout.fields[self.layout.reward], step);
        let is_invented = |(step, &env): (usize, &usize)| {
            let EnvState { just_ended, ref next_tag, .. } = self.envs[env];
            just_ended
                && next_tag.is_none()
                && reward(step).iter().all(|&byte| byte == 0)
                && self.continuity.follows(&self.layout, env, steps, step)
        };
        self.just_ended > 0 && envs.iter().enumerate().any(is_invented)
    }

    /// Whether it looks as if no `obs` will ever be the last `next_obs`.
    #[inline]
    pub fn never_follows(&self) -> bool {
        self.broken_calls >= 3
    }

    /// See [`Continuity::first_break`].
    pub fn first_break(&self, steps: Steps) -> Option<usize> {
        Continuity::first_break(&self.layout, steps)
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
        state.next = Flags::default();
        self.just_ended -= usize::from(std::mem::take(&mut state.just_ended));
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
        while let Some(Adopted { env, header, obs }) = self.sink.adopted() {
            (self.envs[env].timestep, self.envs[env].unknown_start) = (header.timestep(), header.unknown_start());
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
                    *just_ended -= usize::from(std::mem::take(&mut state.just_ended));
                    this().begin(sink, state, first, tag(step))?;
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
    fn begin(self, sink: &mut impl Sink, state: &mut EnvState, row: &mut [u8], tag: Option<Tag>) -> Result<()> {
        let Step { layout, env, .. } = self;
        if std::mem::take(&mut state.timestep) > 0 {
            sink.cut(env)?;
        }
        let mut tag = tag.or(state.next_tag.take().map(|tag| *tag)).unwrap_or_default();
        tag.unknown_start |= self.flags.mid_episode;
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
            (state.timestep, state.just_ended) = (0, terminated || truncated);
            *just_ended += usize::from(state.just_ended);
        }
        sink.stepped(env, header.ends_episode().then(|| End::from_flags(terminated, truncated)))
    }
}
