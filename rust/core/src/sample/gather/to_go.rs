//! Sums to an episode's end. They are added from the end backwards, so a step has the same sum in every window.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::rows::{Piece, Rows};
use crate::dtype::{Dtype, Number};
use crate::view::{Span, View};

/// The sum is remembered for every so many steps of a long episode, counted from its end.
const INTERVAL: u64 = 64;

/// A track, the last row of an episode on it, a field, an element, and the bits of the discount.
type Key = (usize, u64, usize, usize, u64);

/// One element of a field, summed with a discount.
#[derive(Clone, Copy)]
pub struct Summand {
    pub field: usize,
    pub element: usize,
    pub gamma: f64,
}

#[derive(Default)]
pub struct Checkpoints(Mutex<HashMap<Key, Arc<[f64]>>>);

/// A copy starts empty, so that two threads never share the lock over a fork.
impl Clone for Checkpoints {
    fn clone(&self) -> Checkpoints {
        Checkpoints::default()
    }
}

impl Checkpoints {
    /// The sums of an episode's last 0, `INTERVAL`, 2 × `INTERVAL`, … steps.
    ///
    /// A ring overwrites an episode from its front, so torn rows spoil only sums that no intact window uses.
    fn of(&self, view: &impl View, span: &Span, Summand { field, element, gamma }: Summand) -> Arc<[f64]> {
        let key = (span.track, span.last, field, element, gamma.to_bits());
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let count = (span.last - span.first) / INTERVAL + 1;
        if let Some(sums) = all.get(&key).filter(|sums| sums.len() as u64 >= count) {
            return sums.clone();
        }
        if all.len() == all.capacity() {
            all.retain(|&(track, last, ..), _| view.extent(track).start < last);
        }
        let (mut sums, mut values) = (vec![0.0], Vec::new());
        for end in (0..count - 1).map(|index| span.last + 1 - index * INTERVAL) {
            values.clear();
            view.elements(span.track, end - INTERVAL..end, field, element, |value| values.push(value));
            sums.push(values.iter().rev().fold(sums[sums.len() - 1], |sum, value| gamma * sum + value));
        }
        all.entry(key).insert_entry(sums.into()).get().clone()
    }

    /// Visits each of `steps` with its sum, from the last. `values` is room to work in.
    pub fn sums(
        &self,
        view: &impl View,
        span: &Span,
        summand: Summand,
        steps: Range<u64>,
        values: &mut Vec<f64>,
        mut visit: impl FnMut(usize, f64),
    ) {
        let skipped = Some((span.last - steps.end) / INTERVAL).filter(|&skipped| skipped > 1).unwrap_or(0);
        let mut sum = if skipped > 0 { self.of(view, span, summand)[skipped as usize] } else { 0.0 };
        values.clear();
        let rows = steps.start + 1..span.last + 1 - skipped * INTERVAL;
        view.elements(span.track, rows, summand.field, summand.element, |value| values.push(value));
        for (step, value) in values.iter().enumerate().rev() {
            sum = summand.gamma * sum + value;
            if (step as u64) < steps.end - steps.start {
                visit(step, sum);
            }
        }
    }

    /// The sum of all elements of a field over all the steps of an episode that are there.
    pub fn total(&self, view: &impl View, span: &Span, field: usize) -> f64 {
        let mut total = 0.0;
        for element in 0..view.layout().fields[field].elements() {
            let (summand, first) = (Summand { field, element, gamma: 1.0 }, span.first..span.first + 1);
            self.sums(view, span, summand, first, &mut Vec::new(), |_, sum| total += sum);
        }
        total
    }

    pub fn gather<'view>(
        &self,
        view: &impl View,
        rows: impl Rows<'view>,
        field: usize,
        gamma: f64,
        dtype: Dtype,
        target: &mut [u8],
    ) {
        let (elements, mut values) = (view.layout().fields[field].elements(), Vec::new());
        target.fill(0);
        for (Piece { span, at, cell, count }, element) in
            rows.pieces().flat_map(|piece| (0..elements).map(move |at| (piece, at)))
        {
            let steps = at..span.last.min(at + count as u64);
            self.sums(view, &span, Summand { field, element, gamma }, steps, &mut values, |step, sum| {
                let slot = ((cell + step) * elements + element) * dtype.size();
                dtype.store(Number::Float(sum), &mut target[slot..slot + dtype.size()]);
            });
        }
    }
}
