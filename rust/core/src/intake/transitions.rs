//! Blocks whose rows come with the observation before them. Those are compared, and the rows are then stored as any.

use super::{Intake, Sink, Tip};
use crate::Result;
use crate::block::{BREAK, Block, FIRST, NO_OBS, SKIP, UNKNOWN_START, Values};
use crate::episode::End;
use crate::error::fail;
use crate::layout::Layout;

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
    pub row: usize,
    /// It has no reward and no flag, like a step that next-step autoreset invents.
    pub is_idle: bool,
    /// That episode was truncated, so a false final observation would be bootstrapped from.
    pub follows_truncation: bool,
    /// Its `obs` is the one that the env's first episode began with.
    pub leaves_start: bool,
    /// Its `next_obs` is.
    pub reaches_start: bool,
}

/// What the calls of `add` until now have shown about their caller.
#[derive(Default)]
pub(super) struct Doubts {
    /// The calls in a row that cut every open episode that they named.
    broken_calls: u32,
    /// An episode's end has shown that the steps are free of invented ones.
    trusts_steps: bool,
    /// A truncation has shown that final observations are true.
    trusts_finals: bool,
}

/// A checksum of one row's observation.
pub(super) fn fingerprint(layout: &Layout, values: &[Values], row: usize) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for (field, values) in layout.fields[..layout.obs_fields].iter().zip(values) {
        hasher.update(values.get(field, row));
    }
    hasher.finalize()
}

impl<S: Sink> Intake<S> {
    /// Stores one transition for each of the block's lanes.
    #[inline]
    pub fn add(&mut self, block: &Block, autoreset: Autoreset) -> Result<()> {
        let lanes = block.own_lanes();
        let is_range = self.check_distinct(lanes)?;
        self.admit_rows(block)?;
        if self.authored > 0 {
            self.take_lanes(block);
        }
        let mut marks = std::mem::take(&mut self.marks);
        marks.clear();
        marks.extend_from_slice(block.own_marks());
        if !block.is_compared {
            self.continuity.across(&self.layout, block, is_range, &mut marks);
        }
        if marks.is_empty() && !lanes.is_empty() {
            self.doubts.broken_calls = 0;
        } else {
            self.count_breaks(lanes, &mut marks);
        }
        if autoreset != Autoreset::Disabled {
            self.mark_autoreset(block, autoreset, &mut marks);
        }
        let outcome = self.store(block, &marks, None);
        self.marks = marks;
        outcome
    }

    /// Stores consecutive transitions, which are all of one lane.
    pub fn append(&mut self, block: &Block) -> Result<()> {
        let Some(&lane) = block.own_lanes().first() else { return Ok(()) };
        self.admit(&[lane])?;
        self.hand_over(lane);
        let mut marks = block.own_marks().to_vec();
        if !block.is_compared {
            self.continuity.along(&self.layout, lane, block, &mut marks);
        }
        self.store(block, &marks, None)
    }

    /// As `append`, for whole episodes. An episode that the lane has open is cut, and goes on with an unknown start.
    pub fn insert(&mut self, block: &Block) -> Result<()> {
        let Some(&lane) = block.own_lanes().first() else { return Ok(()) };
        if let Some(step) = self.first_break(block) {
            fail!(
                Invalid,
                "episode: expected each obs to be the next_obs of the step before, got another at step {step}. \
                 Give both the same values, or add the steps from there on as an episode of their own"
            );
        }
        self.admit(&[lane])?;
        self.hand_over(lane);
        let last_obs = self.continuity.get(&self.layout, lane);
        let mut own = std::mem::take(&mut self.lanes[lane]);
        own.was_interrupted |= self.tips[lane].is_open();
        let outcome = self.append(block).and_then(|()| self.cut(lane));
        self.forget_end(lane);
        (self.lanes[lane], self.tips[lane]) = (own, Tip::default());
        self.continuity.set(&self.layout, lane, &last_obs);
        outcome
    }

    /// The first of some consecutive steps whose `obs` is not the `next_obs` of a step before that has no flag.
    fn first_break(&self, block: &Block) -> Option<usize> {
        let fields = || self.layout.fields[..self.layout.obs_fields].iter().zip(block.before).zip(block.columns);
        let differs = |row: usize| match block.is_compared {
            true => block.mark(row) & BREAK != 0,
            false => fields().any(|((field, before), after)| before.get(field, row) != after.get(field, row - 1)),
        };
        block.rows.clone().skip(1).find(|&row| differs(row) && !self.has_flag(block, row - 1))
    }

    /// Fails if a lane comes twice. Returns whether the lanes are a range.
    #[inline]
    fn check_distinct(&mut self, lanes: &[usize]) -> Result<bool> {
        let first = lanes.first().copied().unwrap_or(0);
        if (first..).zip(lanes).fold(0, |differences, (expected, &lane)| differences | (expected ^ lane)) == 0 {
            return Ok(true);
        }
        self.calls += 1;
        for &lane in lanes {
            if std::mem::replace(&mut self.lanes[lane].call, self.calls) == self.calls {
                fail!(Invalid, "envs: expected each env once, got {lane} twice");
            }
        }
        Ok(false)
    }

    #[cold]
    fn take_lanes(&mut self, block: &Block) {
        for row in block.rows.clone().filter(|&row| block.mark(row) & SKIP == 0) {
            self.hand_over(block.lanes[row]);
        }
    }

    #[inline(never)]
    fn count_breaks(&mut self, lanes: &[usize], marks: &mut [u8]) {
        let cuts = |lane: usize, mark: u8| mark & (BREAK | FIRST | SKIP) == BREAK && self.tips[lane].is_open();
        if marks.iter().any(|mark| mark & (BREAK | SKIP) == 0) {
            self.doubts.broken_calls = 0;
        } else if lanes.iter().zip(&*marks).any(|(&lane, &mark)| cuts(lane, mark)) {
            self.doubts.broken_calls = self.doubts.broken_calls.saturating_add(1);
        }
        if self.never_follows() {
            // So many breaks are not resets, but steps out of their order.
            for (&lane, mark) in lanes.iter().zip(marks) {
                if cuts(lane, *mark) {
                    *mark |= UNKNOWN_START;
                }
            }
        }
    }

    /// Whether it looks as if no `obs` will ever be the last `next_obs`.
    #[inline]
    pub fn never_follows(&self) -> bool {
        self.doubts.broken_calls >= 3
    }

    #[inline(never)]
    fn mark_autoreset(&mut self, block: &Block, autoreset: Autoreset, marks: &mut Vec<u8>) {
        marks.resize(block.rows.len(), 0);
        for (row, mark) in block.rows.clone().zip(marks) {
            let lane = block.lanes[row];
            if autoreset == Autoreset::SameStep {
                if self.has_flag(block, row) {
                    *mark |= NO_OBS;
                }
            } else if *mark & (BREAK | FIRST | SKIP) == 0 && self.lanes[lane].just_ended.is_some() {
                *mark |= SKIP;
                self.forget_end(lane);
            }
        }
    }

    fn is_zero(&self, block: &Block, row: usize, field: usize) -> bool {
        block.columns[field].get(&self.layout.fields[field], row).iter().all(|&byte| byte == 0)
    }

    fn has_flag(&self, block: &Block, row: usize) -> bool {
        !self.is_zero(block, row, self.layout.terminated) || !self.is_zero(block, row, self.layout.truncated)
    }

    /// The steps that look as if the env had reset itself. A step that does not look so ends that doubt for good.
    #[inline]
    pub fn suspects(&mut self, block: &Block) -> Vec<Suspect> {
        if self.just_ended == 0 || (self.doubts.trusts_steps && self.doubts.trusts_finals) {
            return Vec::new();
        }
        self.find_suspects(block)
    }

    #[inline(never)]
    fn find_suspects(&mut self, block: &Block) -> Vec<Suspect> {
        let mut suspects = Vec::new();
        for row in block.rows.clone().filter(|&row| block.mark(row) & (FIRST | SKIP) == 0) {
            let lane = block.lanes[row];
            if self.tips[lane].is_open() {
                continue;
            }
            let state = &self.lanes[lane];
            let (Some(end), false, None) = (state.just_ended, state.is_inherited, &state.author) else { continue };
            let follows_truncation = end == End::Truncated;
            if self.doubts.trusts_steps && !follows_truncation {
                continue;
            }
            let follows = match block.is_compared {
                true => block.mark(row) & BREAK == 0,
                false => self.continuity.follows(&self.layout, lane, block, row),
            };
            let is_idle = self.is_zero(block, row, self.layout.reward) && !self.has_flag(block, row);
            self.doubts.trusts_steps |= !follows || !is_idle;
            self.doubts.trusts_finals |= !follows && follows_truncation;
            if follows {
                let is_start = |values| state.start == Some(fingerprint(&self.layout, values, row));
                let (leaves_start, reaches_start) = (is_start(block.before), is_start(block.columns));
                suspects.push(Suspect { row, is_idle, follows_truncation, leaves_start, reaches_start });
            }
        }
        suspects.retain_mut(|suspect| {
            suspect.is_idle &= !self.doubts.trusts_steps;
            suspect.follows_truncation &= !self.doubts.trusts_finals;
            suspect.is_idle || suspect.follows_truncation
        });
        suspects
    }

    /// There are no suspects from now on.
    pub fn end_doubts(&mut self) {
        (self.doubts.trusts_steps, self.doubts.trusts_finals) = (true, true);
    }
}
