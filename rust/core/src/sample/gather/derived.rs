//! The columns that are worked out, not copied.

use super::cast::fill;
use super::rows::Rows;
use crate::dtype::{Dtype, Number};
use crate::sample::column::{Anchor, Pad};
use crate::view::Spot;

pub fn flags<'view, R: Rows<'view>>(rows: R, dtype: Dtype, target: &mut [u8], holds: impl Fn(R::Cell) -> bool) {
    fill(dtype, target, rows.cells().iter().map(|&cell| Number::Int(holds(cell).into())));
}

/// Fills each piece from a number for each step, given its spot and its episode's origin. Padding gets zeros.
#[inline]
pub fn per_step<'view, N: Fn(u64) -> u64>(
    rows: impl Rows<'view>,
    dtype: Dtype,
    target: &mut [u8],
    numbers: impl Fn(Spot, u64) -> N,
) {
    target.fill(0);
    for piece in rows.pieces() {
        let number = numbers(Spot { track: piece.span.track, at: piece.at }, piece.span.origin);
        if (piece.count, dtype) == (1, Dtype::Int64) {
            target[piece.cell * 8..][..8].copy_from_slice(&number(0).to_le_bytes());
        } else {
            let numbers = (0..piece.count as u64).map(|step| Number::Int(number(step).into()));
            fill(dtype, &mut target[piece.cell * dtype.size()..], numbers);
        }
    }
}

pub fn discounted_sums<'view>(rows: impl Rows<'view>, field: usize, gamma: f64, dtype: Dtype, target: &mut [u8]) {
    let value = rows.elements(field);
    let sum = |cell, element| {
        let steps = (1..rows.steps(cell) + 1).rev();
        Number::Float(steps.fold(0.0, |later, step| value(cell, step, element) + gamma * later))
    };
    match rows.layout().fields[field].elements() {
        1 => fill(dtype, target, rows.cells().iter().map(|&cell| sum(cell, 0))),
        elements => {
            let sum = &sum;
            fill(dtype, target, rows.cells().iter().flat_map(|&cell| (0..elements).map(move |at| sum(cell, at))));
        }
    }
}

pub fn discounts<'view>(rows: impl Rows<'view>, gamma: f64, dtype: Dtype, target: &mut [u8]) {
    let mut power = (0, 0.0);
    let discount = |&cell| {
        let steps = rows.steps(cell);
        if steps != power.0 {
            power = (steps, if steps == 0 { 0.0 } else { gamma.powi(steps as i32) });
        }
        let terminated = rows.row(cell, Anchor::Last, 0, Pad::Edge).header().terminated();
        Number::Float([power.1, 0.0][usize::from(terminated)])
    };
    fill(dtype, target, rows.cells().iter().map(discount));
}
