//! The columns that are worked out, not copied.

use super::cast::fill;
use super::rows::Rows;
use crate::dtype::{Dtype, Number};
use crate::episode::Episode;
use crate::sample::column::{Anchor, Pad, Property};
use crate::sample::ids::{Naming, PADDING};
use crate::view::{Span, Spot, View};

pub fn flags<C: Copy>(cells: &[C], dtype: Dtype, target: &mut [u8], holds: impl Fn(C) -> bool) {
    fill(dtype, target, cells.iter().map(|&cell| Number::Int(holds(cell).into())));
}

/// Fills each piece from a number for each step, given its spot and its episode. Padding gets zeros.
#[inline]
pub fn per_step<'view, N: Fn(u64) -> Number>(
    rows: impl Rows<'view>,
    dtype: Dtype,
    target: &mut [u8],
    numbers: impl Fn(Spot, &Span) -> N,
) {
    target.fill(0);
    for piece in rows.pieces() {
        let number = numbers(Spot { track: piece.span.track, at: piece.at }, &piece.span);
        if (piece.count, dtype) == (1, Dtype::Int64) {
            Dtype::Int64.store(number(0), &mut target[piece.cell * 8..][..8]);
        } else {
            fill(dtype, &mut target[piece.cell * dtype.size()..], (0..piece.count as u64).map(number));
        }
    }
}

/// Gives each step its id, in 64 bits. A final observation is no step, so it has the id of padding.
#[inline]
pub fn step_ids<'view>(view: &impl View, rows: impl Rows<'view>, naming: Naming, target: &mut [u8]) {
    target.fill(PADDING as u8);
    for piece in rows.pieces() {
        let first = view.step_id(Spot { track: piece.span.track, at: piece.at });
        let steps = (piece.span.last - piece.at).min(piece.count as u64);
        for (slot, own) in target[piece.cell * 8..].chunks_exact_mut(8).zip(first..first + steps) {
            slot.copy_from_slice(&naming.id(own).to_ne_bytes());
        }
    }
}

/// Gives each cell its episode's part of `values`.
pub fn from_table<'view>(rows: impl Rows<'view>, values: &[u8], target: &mut [u8]) {
    let size @ 1.. = target.len() / rows.cells().len() else { return };
    target.fill(0);
    for piece in rows.pieces() {
        let Some(value) = values.get(piece.span.track * size..(piece.span.track + 1) * size) else { continue };
        target[piece.cell * size..]
            .chunks_exact_mut(size)
            .take(piece.count)
            .for_each(|slot| slot.copy_from_slice(value));
    }
}

/// All but a total, which the line does not have.
pub fn property(of: Property, span: &Span, line: &Episode) -> Number {
    Number::Int(match of {
        Property::Length | Property::Total(_) => (span.last - span.origin).into(),
        Property::Start => 1 + i128::from(span.unknown_start),
        Property::End => 1 + line.end as i128,
        Property::Seed => line.seed.unwrap_or(0).into(),
        Property::HasSeed => line.seed.is_some().into(),
        Property::Policy => line.policy.into(),
        Property::Task => line.task.map_or(-1, i128::from),
        Property::Env => line.env.into(),
        Property::HasFinalObs => line.has_final_obs.into(),
    })
}

/// Fills `target` with a number for each element of a field in each cell.
#[inline(always)]
fn per_element<C: Copy>(cells: &[C], elements: usize, dtype: Dtype, target: &mut [u8], of: impl Fn(C, usize) -> f64) {
    let of = &of;
    match elements {
        1 => fill(dtype, target, cells.iter().map(|&cell| Number::Float(of(cell, 0)))),
        _ => {
            fill(dtype, target, cells.iter().flat_map(|&cell| (0..elements).map(move |at| Number::Float(of(cell, at)))))
        }
    }
}

pub fn discounted_sums<'view, R: Rows<'view>>(
    rows: R,
    cells: &[R::Cell],
    field: usize,
    gamma: f64,
    dtype: Dtype,
    target: &mut [u8],
) {
    let value = rows.elements(field);
    per_element(cells, rows.layout().fields[field].elements(), dtype, target, |cell, element| {
        (1..rows.steps(cell) + 1).rev().fold(0.0, |later, step| value(cell, step, element) + gamma * later)
    });
}

pub fn any<'view, R: Rows<'view>>(rows: R, cells: &[R::Cell], field: usize, dtype: Dtype, target: &mut [u8]) {
    let value = rows.elements(field);
    per_element(cells, rows.layout().fields[field].elements(), dtype, target, |cell, element| {
        (1..=rows.steps(cell)).any(|step| value(cell, step, element) != 0.0).into()
    });
}

pub fn discounts<'view, R: Rows<'view>>(rows: R, cells: &[R::Cell], gamma: f64, dtype: Dtype, target: &mut [u8]) {
    let mut power = (0, 0.0);
    let discount = |&cell| {
        let steps = rows.steps(cell);
        if steps != power.0 {
            power = (steps, if steps == 0 { 0.0 } else { gamma.powi(steps as i32) });
        }
        let terminated = rows.row(cell, Anchor::Last, 0, Pad::Edge).header().terminated();
        Number::Float([power.1, 0.0][usize::from(terminated)])
    };
    fill(dtype, target, cells.iter().map(discount));
}

/// An agent bootstraps only if the last observation is its own: it took all the steps, and did not terminate.
pub fn agent_discounts<'view, R: Rows<'view>>(
    rows: R,
    cells: &[R::Cell],
    fields: [usize; 3],
    gamma: f64,
    dtype: Dtype,
    target: &mut [u8],
) {
    let [terminated, truncated, present] = fields.map(|field| rows.elements(field));
    per_element(cells, rows.layout().fields[fields[0]].elements(), dtype, target, |cell, agent| {
        let steps = rows.steps(cell);
        let stays = |step| step == steps || truncated(cell, step, agent) == 0.0;
        let goes_on = |step| present(cell, step, agent) != 0.0 && terminated(cell, step, agent) == 0.0 && stays(step);
        let is_over = steps == 0 || rows.row(cell, Anchor::Last, 0, Pad::Edge).header().terminated();
        if !is_over && (1..=steps).all(goes_on) { gamma.powi(steps as i32) } else { 0.0 }
    });
}
