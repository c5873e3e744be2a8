//! What a sampler takes round each step, and so which steps can be drawn.

use std::ops::Range;

use serde::Deserialize;

use super::column::{Column, Tap, Value};
use crate::layout::{Header, Layout, Role};
use crate::source::{Span, Spot, View};

/// A reach beyond the end of any episode.
pub const WHOLE_EPISODE: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    Step,
    /// A slice within one episode.
    Inside(u32),
    /// A slice that is padded where its episode gives out.
    Pad(u32),
    /// A slice that runs on into the env's next episode.
    Cross(u32),
    Episode,
}

impl Shape {
    /// The steps in one window, if that is fixed.
    #[inline]
    pub fn length(self) -> Option<u64> {
        match self {
            Shape::Step => Some(1),
            Shape::Inside(length) | Shape::Pad(length) | Shape::Cross(length) => Some(length.into()),
            Shape::Episode => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub shape: Shape,
    pub n_step: u64,
    /// The rows before `obs` that a stack takes.
    pub history: u64,
    pub needs_next_obs: bool,
    pub needs_next_step: bool,
    pub needs_first_row: bool,
    pub needs_ending: bool,
    /// How many rows after a window's first are enough to judge it and gather it.
    pub reach: u64,
}

impl Window {
    /// Takes any stored step as it is, with zeros for a `next_obs` that is missing.
    pub const PLAIN: Window = Window {
        shape: Shape::Step,
        n_step: 1,
        history: 0,
        needs_next_obs: false,
        needs_next_step: false,
        needs_first_row: false,
        needs_ending: false,
        reach: 1,
    };

    pub fn new(shape: Shape, n_step: u32, stack: u32, columns: &[Column], layout: &Layout) -> Window {
        let any = |wanted: &dyn Fn(Value) -> bool| columns.iter().any(|column| wanted(column.value));
        let is_obs = |field: usize| layout.fields[field].role == Role::Obs;
        let needs_next_step = any(&|value| matches!(value, Value::Field { tap: Tap::Next, .. } | Value::HasNext));
        let needs_ending = any(&|value| matches!(value, Value::ToGo { .. }));
        let length = shape.length().filter(|_| !needs_ending);
        Window {
            shape,
            n_step: n_step.into(),
            history: if columns.iter().any(|column| column.is_stacked(layout)) { u64::from(stack) - 1 } else { 0 },
            needs_next_obs: any(&|value| matches!(value, Value::Field { field, tap: Tap::Last } if is_obs(field))),
            needs_next_step,
            needs_first_row: any(&|value| matches!(value, Value::Field { tap: Tap::First, .. })),
            needs_ending,
            reach: length.map_or(WHOLE_EPISODE, |length| length - 1 + u64::from(n_step) + u64::from(needs_next_step)),
        }
    }

    /// How many rows a window reads when it meets neither end of its episode, or 0 if it always reads up to one.
    #[inline]
    pub fn interior_rows(&self) -> usize {
        if self.needs_first_row || self.reach == WHOLE_EPISODE { 0 } else { (self.history + self.reach + 1) as usize }
    }

    /// The rows of such a window at `spot`, from the header of its last.
    #[inline]
    pub fn interior_span(&self, Spot { track, at }: Spot, header: Header) -> Span {
        let (first, last) = (at - self.history, at + self.reach);
        let (origin, unknown_start) = (last.saturating_sub(header.timestep()), header.unknown_start());
        Span { track, origin, first, last, ended: false, unknown_start, open_ended: false }
    }

    /// The first step of an episode that has the history it needs, or `span.last`.
    #[inline]
    pub fn first_step(&self, span: &Span) -> u64 {
        if span.first == span.origin && !span.unknown_start {
            span.first
        } else if self.needs_first_row || (self.shape == Shape::Episode && span.first + self.history > span.origin) {
            span.last
        } else {
            span.last.min(span.first + self.history)
        }
    }

    /// The steps of an episode for which all that was asked for exists.
    #[inline]
    pub fn steps(&self, span: &Span) -> Range<u64> {
        let lost = match span.ended {
            true if span.open_ended && self.needs_next_obs => self.n_step,
            true => 0,
            false if self.needs_ending || self.shape == Shape::Episode => span.last,
            false => self.n_step - 1 + u64::from(self.needs_next_step),
        };
        let first = self.first_step(span);
        first..span.last.saturating_sub(lost).max(first)
    }

    /// The steps of an episode at which a window can start.
    #[inline]
    pub fn starts(&self, view: &impl View, span: &Span) -> Range<u64> {
        let Range { start, end } = self.steps(span);
        let end = match self.shape {
            Shape::Step | Shape::Pad(_) => end,
            Shape::Episode => end.min(start + 1),
            Shape::Inside(length) => end.saturating_sub(u64::from(length) - 1),
            Shape::Cross(length) => {
                let wanted = u64::from(length) - 1;
                (end + self.steps_after(view, *span, wanted)).saturating_sub(wanted)
            }
        };
        start..end.max(start)
    }

    /// The episode of a step, if a window can start there.
    #[inline]
    pub fn admit(&self, view: &impl View, spot: Spot) -> Option<Span> {
        view.span(spot, self.reach).filter(|span| self.starts(view, span).contains(&spot.at))
    }

    /// The episode that a slice can run on into without skipping a step.
    pub fn continuation(&self, view: &impl View, span: &Span) -> Option<Span> {
        let next = view.successor(span, self.reach).filter(|_| span.ended && self.steps(span).end == span.last)?;
        let steps = self.steps(&next);
        (steps.start == next.first && !steps.is_empty()).then_some(next)
    }

    /// How many steps, up to `wanted`, a slice can take from the episodes after this one.
    fn steps_after(&self, view: &impl View, mut span: Span, wanted: u64) -> u64 {
        let mut found = 0;
        while found < wanted
            && span.ended
            && let Some(next) = self.continuation(view, &span)
        {
            found += self.steps(&next).end - next.first;
            span = next;
        }
        found.min(wanted)
    }

    /// The oldest row that the window at `at` reads.
    #[inline]
    pub fn oldest(&self, span: &Span, at: u64) -> Spot {
        let at = if self.needs_first_row { span.origin } else { at.saturating_sub(self.history).max(span.origin) };
        Spot { track: span.track, at }
    }

    /// The rows that a window at `spot` may read, judged without reading any.
    #[inline]
    pub fn nearby(&self, view: &impl View, spot: Spot, most: u64) -> Range<u64> {
        let extent = view.extent(spot.track);
        let end = (spot.at + self.reach.min(most) + 1).min(extent.end);
        spot.at.saturating_sub(self.history).max(extent.start).min(end)..end
    }
}
