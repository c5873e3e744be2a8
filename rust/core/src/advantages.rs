//! Generalised advantage estimation over a rollout, whose arrays have a row of `width` values for each time.

use std::ops::{Add, Mul, Sub};

pub struct Rollout<'a, T> {
    pub reward: &'a [T],
    pub value: &'a [T],
    pub next_value: &'a [T],
    /// Whether `next_value` counts, whether the sum goes on into the next row, and whether there is a step at all.
    pub bootstraps: &'a [bool],
    pub continues: &'a [bool],
    pub present: &'a [bool],
    pub width: usize,
}

/// Fills `advantage`. Values that do not count may be anything, NaN too.
pub fn gae<T>(rollout: &Rollout<T>, gamma: T, lambda: T, advantage: &mut [T])
where
    T: Copy + Default + Add<Output = T> + Sub<Output = T> + Mul<Output = T>,
{
    let (width, zero) = (rollout.width, T::default());
    let mut later = &vec![zero; width][..];
    for (time, row) in advantage.chunks_exact_mut(width.max(1)).enumerate().rev() {
        let [reward, value, next] =
            [rollout.reward, rollout.value, rollout.next_value].map(|all| &all[time * width..][..width]);
        let [bootstraps, continues, present] =
            [rollout.bootstraps, rollout.continues, rollout.present].map(|all| &all[time * width..][..width]);
        let (row, later_row) = (&mut row[..width], &later[..width]);
        for at in 0..width {
            let only_if = |holds: bool, number: T| if holds { number } else { zero };
            let error = reward[at] + gamma * only_if(bootstraps[at], next[at]) - value[at];
            row[at] = only_if(present[at], error + gamma * lambda * only_if(continues[at], later_row[at]));
        }
        later = row;
    }
}
