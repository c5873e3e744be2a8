//! Remembers each env's last `next_obs`, to tell whether the next step's `obs` follows on from it.

use std::ops::Range;

use crate::layout::{Field, Layout, Place};
use crate::steps::{Steps, Values};

const CHUNK_ENVS: usize = 64;

/// One field of the observation, for every env.
enum Last {
    /// Small values lie back to back, so that consecutive envs are compared and kept all at once.
    Packed(Vec<u8>),
    Apart(Vec<Vec<u8>>),
}

pub struct Continuity {
    fields: Vec<Last>,
    breaks: Vec<usize>,
}

impl Last {
    fn get(&self, field: &Field, env: usize) -> &[u8] {
        match self {
            Last::Packed(all) => &all[env * field.size()..][..field.size()],
            Last::Apart(each) => &each[env],
        }
    }

    fn set(&mut self, field: &Field, env: usize, value: &[u8]) {
        match self {
            Last::Packed(all) => all[env * field.size()..][..value.len()].copy_from_slice(value),
            Last::Apart(each) => value.clone_into(&mut each[env]),
        }
    }
}

impl Continuity {
    pub fn new(layout: &Layout, envs: usize) -> Continuity {
        let last = |field: &Field| match field.place {
            Place::Row { .. } => Last::Packed(vec![0; envs * field.size()]),
            _ => Last::Apart(vec![Vec::new(); envs]),
        };
        Continuity { fields: layout.fields[..layout.obs_fields].iter().map(last).collect(), breaks: Vec::new() }
    }

    /// Takes one step for each of `envs`. `run` is `envs`, if that is a range.
    #[inline]
    pub fn across(&mut self, layout: &Layout, envs: &[usize], run: Option<Range<usize>>, steps: Steps) {
        self.breaks.clear();
        for (index, (last, field)) in self.fields.iter_mut().zip(&layout.fields).enumerate() {
            let (before, after) = (steps.before[index], steps.after[index]);
            if let (Last::Packed(all), Some(run)) = (&mut *last, &run) {
                // A few envs at a time, which are still in the cache when they are replaced.
                for first in (0..run.len()).step_by(CHUNK_ENVS) {
                    let (size, chunk) = (field.size(), first..run.len().min(first + CHUNK_ENVS));
                    let own = &mut all[(run.start + first) * size..][..chunk.len() * size];
                    if *own != before.data[first * size..][..own.len()] {
                        let own = Values { data: own, ends: &[] };
                        let differs = |&step: &usize| own.get(field, step - first) != before.get(field, step);
                        self.breaks.extend(chunk.filter(differs));
                    }
                    own.copy_from_slice(&after.data[first * size..][..own.len()]);
                }
                continue;
            }
            for (step, &env) in envs.iter().enumerate() {
                self.breaks.extend((last.get(field, env) != before.get(field, step)).then_some(step));
                last.set(field, env, after.get(field, step));
            }
        }
        self.sort();
    }

    /// An env's last `next_obs`, field by field.
    pub fn get(&self, layout: &Layout, env: usize) -> Vec<Vec<u8>> {
        self.fields.iter().zip(&layout.fields).map(|(last, field)| last.get(field, env).to_vec()).collect()
    }

    pub fn set(&mut self, layout: &Layout, env: usize, obs: &[Vec<u8>]) {
        self.fields
            .iter_mut()
            .zip(&layout.fields)
            .zip(obs)
            .for_each(|((last, field), value)| last.set(field, env, value));
    }

    /// Whether a step's `obs` is this env's last `next_obs`. Changes nothing.
    pub fn follows(&self, layout: &Layout, env: usize, steps: Steps, step: usize) -> bool {
        let mut fields = self.fields.iter().zip(&layout.fields).zip(steps.before);
        fields.all(|((last, field), before)| last.get(field, env) == before.get(field, step))
    }

    /// Takes consecutive steps of one env.
    pub fn along(&mut self, layout: &Layout, env: usize, steps: Steps) {
        self.breaks.clear();
        let Some(newest) = steps.count.checked_sub(1) else { return };
        for (index, (last, field)) in self.fields.iter_mut().zip(&layout.fields).enumerate() {
            let (before, after) = (steps.before[index], steps.after[index]);
            let earlier = |step: usize| if step == 0 { last.get(field, env) } else { after.get(field, step - 1) };
            self.breaks.extend((0..steps.count).filter(|&step| earlier(step) != before.get(field, step)));
            last.set(field, env, after.get(field, newest));
        }
        self.sort();
    }

    /// The first of some consecutive steps whose `obs` is not the `next_obs` of a step before that has no flag.
    pub fn first_break(layout: &Layout, steps: Steps) -> Option<usize> {
        let after = |index: usize, step| steps.after[index].get(&layout.fields[index], step);
        (1..steps.count).find(|&step| {
            let differs = |index: usize| steps.before[index].get(&layout.fields[index], step) != after(index, step - 1);
            let is_flagged = |flag| after(flag, step - 1) != [0];
            (0..layout.obs_fields).any(differs) && ![layout.terminated, layout.truncated].into_iter().any(is_flagged)
        })
    }

    /// The steps of the last call whose `obs` did not follow on, in order.
    #[inline]
    pub fn breaks(&self) -> &[usize] {
        &self.breaks
    }

    #[inline]
    fn sort(&mut self) {
        if self.fields.len() > 1 {
            self.breaks.sort_unstable();
            self.breaks.dedup();
        }
    }
}
