//! Sums to an episode's end. They are added from the end backwards, so a step has the same sum in every window.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::rows::{Piece, Rows};
use crate::dtype::{Dtype, Number};
use crate::view::{Span, View};

/// The sum is remembered for every so many steps of a long episode, counted from its end.
const INTERVAL: u64 = 64;

/// A track, the last row of an episode on it, a field and an element.
type Key = (usize, u64, usize, usize);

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
    fn of(&self, view: &impl View, span: &Span, field: usize, element: usize) -> Arc<[f64]> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let count = (span.last - span.first) / INTERVAL + 1;
        if let Some(sums) = all.get(&(span.track, span.last, field, element)).filter(|sums| sums.len() as u64 >= count)
        {
            return sums.clone();
        }
        if all.len() == all.capacity() {
            all.retain(|&(track, last, ..), _| view.extent(track).start < last);
        }
        let (mut sums, mut values) = (vec![0.0], Vec::new());
        for end in (0..count - 1).map(|index| span.last + 1 - index * INTERVAL) {
            values.clear();
            view.elements(span.track, end - INTERVAL..end, field, element, |value| values.push(value));
            sums.push(values.iter().rev().fold(sums[sums.len() - 1], |sum, value| sum + value));
        }
        all.entry((span.track, span.last, field, element)).insert_entry(sums.into()).get().clone()
    }

    pub fn gather<'view>(
        &self,
        view: &impl View,
        rows: impl Rows<'view>,
        field: usize,
        dtype: Dtype,
        target: &mut [u8],
    ) {
        let (elements, mut values) = (view.layout().fields[field].elements(), Vec::new());
        target.fill(0);
        for (Piece { span, at, cell, count }, element) in
            rows.pieces().flat_map(|piece| (0..elements).map(move |at| (piece, at)))
        {
            let skipped = Some((span.last - at - count as u64) / INTERVAL).filter(|&skipped| skipped > 1).unwrap_or(0);
            let mut sum = if skipped > 0 { self.of(view, &span, field, element)[skipped as usize] } else { 0.0 };
            values.clear();
            view.elements(span.track, at + 1..span.last + 1 - skipped * INTERVAL, field, element, |value| {
                values.push(value)
            });
            for (step, value) in values.iter().enumerate().rev() {
                sum += value;
                if step < count {
                    let slot = ((cell + step) * elements + element) * dtype.size();
                    dtype.store(Number::Float(sum), &mut target[slot..slot + dtype.size()]);
                }
            }
        }
    }
}
