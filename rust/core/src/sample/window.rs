//! What a sampler takes around each step, and so which steps can be drawn.

use std::collections::HashMap;
use std::iter::StepBy;
use std::ops::Range;

use super::column::{Anchor, Column, Property, Value};
use super::spec::Spec;
use crate::layout::{Header, Layout, Role};
use crate::view::{Span, Spot, View};

/// A reach beyond the end of any episode.
pub const WHOLE_EPISODE: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// The most rows that any column needs before a step's own, and after it.
    pub history: u64,
    pub ahead: u64,
    /// The part of `history` that an episode of unknown start cannot pad: what came before it is not known.
    pub stack: u64,
    /// The steps at an episode's end that need its final observation.
    pub final_steps: u64,
    pub needs_final_obs: bool,
    pub stride: u64,
    pub include_final: bool,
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
        ahead: 1,
        stack: 0,
        final_steps: 0,
        needs_final_obs: false,
        stride: 1,
        include_final: false,
        needs_first_row: false,
        needs_ending: false,
        reach: 1,
    };

    pub fn new(spec: &Spec, columns: &[Column], layout: &Layout) -> Window {
        let (shape, n_step) = (spec.shape, u64::from(spec.n_step));
        let most = |of: &dyn Fn(&Column) -> u64| columns.iter().map(of).max().unwrap_or(0);
        let from = |column: &Column, anchor| column.reads().is_some_and(|reads| reads.anchor == anchor);
        let is_obs = |column: &Column| column.field().is_some_and(|field| layout.fields[field].role == Role::Obs);
        let has = |test: fn(&Value) -> bool| columns.iter().any(|column| test(&column.value));
        let needs_final_obs = spec.goals.iter().any(|goal| goal.must_be_final);
        let needs_ending =
            needs_final_obs || has(|value| matches!(value, Value::ToGo { .. } | Value::StepsLeft | Value::Episode(_)));
        let ahead = most(&|column| column.extent(n_step).1).max(n_step);
        Window {
            shape,
            n_step,
            history: most(&|column| column.extent(n_step).0),
            ahead,
            stack: most(&|column| Some(column.extent(n_step).0).filter(|&rows| rows > column.moves().0).unwrap_or(0)),
            final_steps: most(&|c| if is_obs(c) && from(c, Anchor::Last) { n_step + c.moves().1 } else { 0 }),
            needs_final_obs,
            stride: spec.stride.into(),
            include_final: spec.include_final,
            needs_first_row: columns.iter().any(|column| from(column, Anchor::First))
                || has(|value| matches!(value, Value::Episode(Property::Total(_)))),
            needs_ending,
            reach: shape.length().filter(|_| !needs_ending).map_or(WHOLE_EPISODE, |length| length - 1 + ahead),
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
        let (first, last) = (at.saturating_sub(self.history), at + self.reach);
        let (origin, unknown_start) = (last.saturating_sub(header.timestep()), header.unknown_start());
        Span { track, origin, first, last, ended: false, unknown_start, open_ended: false, no_final_obs: false }
    }

    /// The first step of an episode that has the history it needs, or `span.last`.
    #[inline]
    pub fn first_step(&self, span: &Span) -> u64 {
        let is_whole = span.first == span.origin;
        if is_whole && !span.unknown_start {
            span.first
        } else if self.needs_first_row || (self.shape == Shape::Episode && (!is_whole || self.stack > 0)) {
            span.last
        } else {
            span.last.min(span.first + if is_whole { self.stack } else { self.history })
        }
    }

    /// The steps of an episode for which all that was asked for exists.
    #[inline]
    pub fn steps(&self, span: &Span) -> Range<u64> {
        let lost = match span.ended {
            true if span.no_final_obs && self.needs_final_obs => span.last,
            true if span.open_ended => self.final_steps,
            true => 0,
            false if self.needs_ending || self.shape == Shape::Episode => span.last,
            false => self.ahead - 1,
        };
        let first = self.first_step(span);
        first..span.last.saturating_sub(lost).max(first)
    }

    /// The row after the last of an episode that a slice can have a cell for.
    #[inline]
    pub fn cells_end(&self, span: &Span) -> u64 {
        let Range { start, end } = self.steps(span);
        end + u64::from(self.include_final && span.ended && !span.open_ended && start < end && end == span.last)
    }

    /// Those of some starts that the stride allows.
    #[inline]
    pub fn strided(&self, span: &Span, starts: Range<u64>) -> StepBy<Range<u64>> {
        let first = span.origin + starts.start.saturating_sub(span.origin).next_multiple_of(self.stride);
        (first..starts.end).step_by(self.stride as usize)
    }

    /// The steps of an episode at which a window can start, but for the stride.
    /// `after` is as [`Window::steps_after`], up to its argument.
    #[inline]
    fn starts(&self, span: &Span, after: impl FnOnce(u64) -> u64) -> Range<u64> {
        let Range { start, end } = self.steps(span);
        let end = match self.shape {
            Shape::Step | Shape::Pad(_) => end,
            Shape::Episode => end.min(start + 1),
            Shape::Inside(length) => end.min(self.cells_end(span).saturating_sub(u64::from(length) - 1)),
            Shape::Cross(length) => {
                end.min((self.cells_end(span) + after(u64::from(length) - 1)).saturating_sub(u64::from(length) - 1))
            }
        };
        start..end.max(start)
    }

    /// Visits each episode that `spans` gives, in order, with the steps at which a window can start.
    pub fn each_episode(
        &self,
        view: &impl View,
        spans: impl FnOnce(&mut dyn FnMut(Span)),
        mut visit: impl FnMut(&Span, Range<u64>),
    ) {
        if !matches!(self.shape, Shape::Cross(_)) {
            return spans(&mut |span| visit(&span, self.starts(&span, |_| 0)));
        }
        let (mut all, mut after) = (Vec::new(), HashMap::new());
        spans(&mut |span| all.push(span));
        // From the back, what can be taken after an episode follows from what can be taken after the next.
        for span in all.iter().rev() {
            if let Some(next) = self.continuation(view, span) {
                let later = after.get(&(next.track, next.origin)).copied().unwrap_or(0);
                after.insert((span.track, span.origin), self.cells_end(&next) - next.first + later);
            }
        }
        let after = |span: &Span| after.get(&(span.track, span.origin)).copied().unwrap_or(0);
        all.iter().for_each(|span| visit(span, self.starts(span, |wanted| after(span).min(wanted))));
    }

    /// The episode of a step, if a window can start there.
    #[inline]
    pub fn admit(&self, view: &impl View, spot: Spot) -> Option<Span> {
        let starts = |span: &Span| self.starts(span, |wanted| self.steps_after(view, *span, wanted));
        view.span(spot, self.reach).filter(|span| {
            starts(span).contains(&spot.at) && (self.stride == 1 || (spot.at - span.origin).is_multiple_of(self.stride))
        })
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
            found += self.cells_end(&next) - next.first;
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
