//! Gathers windows that meet neither end of an episode, straight from the address of each one's first row.
//!
//! Most windows are such, and all their values lie at fixed distances from that address. Resolving them into cells
//! first would take as long as the copy.

use super::column::{Column, Tap, Value};
use super::fill::{cast_in_pieces, fill};
use super::gather::Plan;
use crate::dtype::{Dtype, Number};
use crate::layout::{Layout, Place};
use crate::racy;
use crate::source::{Row, Spot, View};

/// Some windows. Each has all the rows that the plan's columns read, one after the other in the memory of a live view.
pub struct Interiors<'a> {
    pub firsts: &'a [Row],
    /// Where each starts.
    pub spots: &'a [Spot],
    pub row_size: usize,
    pub length: usize,
    pub n_step: usize,
}

/// Whether a column can be gathered here.
pub fn takes(column: &Column, layout: &Layout, stack: u32) -> bool {
    match column.value {
        Value::Field { field, tap } => {
            matches!(layout.fields[field].place, Place::Row { .. })
                && tap != Tap::First
                && (stack == 1 || !column.is_stacked(layout))
        }
        Value::Sum { field } => (layout.fields[field].dtype, layout.fields[field].size()) == (Dtype::Float64, 8),
        Value::Discount | Value::StepId | Value::Mask | Value::HasNext | Value::Weight => true,
        Value::ToGo { .. } | Value::EpisodeId | Value::Timestep | Value::IsFirst => false,
    }
}

impl Interiors<'_> {
    /// Fills a column that `takes` accepts and that has a value for each cell.
    pub fn gather(&self, view: &impl View, plan: &Plan, column: &Column, target: &mut [u8], scratch: &mut Vec<u8>) {
        let (fields, dtype, gamma) = (&view.layout().fields, column.dtype, plan.gamma);
        let (row_size, n_step) = (self.row_size, self.n_step);
        let offset_of = |field: usize| if let Place::Row { offset } = fields[field].place { offset } else { 0 };
        match column.value {
            Value::Field { field, tap } => {
                let ahead = match tap {
                    Tap::Before | Tap::First => 0,
                    Tap::After => 1,
                    Tap::Last => n_step,
                    Tap::Next => n_step + 1,
                };
                let (offset, size) = (ahead * row_size + offset_of(field), fields[field].size());
                let copy = |firsts: &[Row], target: &mut [u8]| self.copy(firsts, offset, size, target);
                cast_in_pieces(self.firsts, size * self.length, fields[field].dtype, dtype, target, scratch, copy);
            }
            Value::Sum { field } => {
                let offset = offset_of(field);
                // SAFETY: the window has the n rows after each cell's, and the field is an aligned word in them.
                let value =
                    |row: Row, step| f64::from_bits(unsafe { racy::word(row.plus(step * row_size + offset).0) });
                let sum = |row| (1..n_step + 1).rev().fold(0.0, |later, step| value(row, step) + gamma * later);
                self.fill(dtype, target, self.firsts, |first, step| Number::Float(sum(first.plus(step * row_size))));
            }
            Value::Discount => {
                let discounts = [gamma.powi(n_step as i32), 0.0];
                // SAFETY: as above.
                let terminated = |row: Row| unsafe { row.plus(n_step * row_size).header() }.terminated();
                let discount = |row| Number::Float(discounts[usize::from(terminated(row))]);
                self.fill(dtype, target, self.firsts, |first, step| discount(first.plus(step * row_size)));
            }
            Value::StepId => {
                let id = |spot, step| Number::Int((view.step_id(spot) + plan.id_tag + step as u64).into());
                self.fill(dtype, target, self.spots, id);
            }
            Value::Mask | Value::HasNext => fill(dtype, target, std::iter::repeat(Number::Int(1))),
            other => unreachable!("{other:?} is gathered from cells"),
        }
    }

    /// Copies the `size` bytes that lie `offset` after each cell's row.
    #[inline(never)]
    fn copy(&self, firsts: &[Row], offset: usize, size: usize, target: &mut [u8]) {
        let Interiors { row_size, length, .. } = *self;
        // SAFETY: the window has each row that a tap reaches, and the layout keeps the field within it.
        unsafe {
            if length == 1 {
                return racy::gather(firsts.iter().map(|first| first.plus(offset).0), size, target);
            }
            for (first, target) in firsts.iter().zip(target.chunks_exact_mut(size * length)) {
                racy::gather((0..length).map(|step| first.plus(offset + step * row_size).0), size, target);
            }
        }
    }

    /// Stores a number for each step of each window.
    #[inline(always)]
    fn fill<T: Copy>(&self, dtype: Dtype, target: &mut [u8], windows: &[T], number: impl Fn(T, usize) -> Number) {
        if self.length == 1 {
            return fill(dtype, target, windows.iter().map(|&window| number(window, 0)));
        }
        for (&window, target) in windows.iter().zip(target.chunks_exact_mut(dtype.size() * self.length)) {
            fill(dtype, target, (0..self.length).map(|step| number(window, step)));
        }
    }
}
