//! Fills a batch's columns from resolved cells.

use super::batch::{Batch, Width};
use super::cells::{Cell, Cells};
use super::column::{Column, Tap, Value};
use super::fill::{cast_in_pieces, fill};
use super::interior::{self, Interiors};
use super::large;
use crate::dtype::{Dtype, Number};
use crate::layout::{Field, Layout, Place};
use crate::source::{Row, Spot, View};
use crate::{Result, racy};

/// The columns of a batch as one source gives them.
#[derive(Clone)]
pub struct Plan {
    pub columns: Vec<Column>,
    pub widths: Vec<Width>,
    pub stack: u32,
    pub gamma: f64,
    /// Added to step ids, to say which source they are from.
    pub id_tag: u64,
    /// The fields that are wanted from outside the row.
    pub outside: Vec<usize>,
    /// Whether a column is made from [`Cells::pieces`].
    pub needs_pieces: bool,
    /// Whether windows inside an episode need no cells: see [`Interiors`].
    pub direct: bool,
}

impl Plan {
    pub fn new(layout: &Layout, columns: Vec<Column>, stack: u32, gamma: f64, id_tag: u64) -> Result<Plan> {
        columns.iter().try_for_each(|column| column.check(layout))?;
        let width = |column: &Column| Width {
            bytes: column.size(layout, stack as usize),
            per_cell: column.value != Value::Weight,
        };
        let mut outside: Vec<usize> = columns.iter().filter_map(Column::field).collect();
        outside.retain(|&field| !matches!(layout.fields[field].place, Place::Row { .. }));
        outside.sort_unstable();
        outside.dedup();
        let from_pieces = |column: &Column| {
            matches!(
                column.value,
                Value::ToGo { .. } | Value::StepId | Value::EpisodeId | Value::Timestep | Value::IsFirst
            )
        };
        let (widths, needs_pieces) = (columns.iter().map(width).collect(), columns.iter().any(from_pieces));
        let direct = columns.iter().all(|column| interior::takes(column, layout, stack));
        Ok(Plan { widths, columns, stack, gamma, id_tag, outside, needs_pieces, direct })
    }

    /// The bytes of one cell in all columns.
    pub fn cell_size(&self) -> usize {
        self.widths.iter().map(|width| width.bytes).sum()
    }

    pub fn frames(&self, column: &Column, layout: &Layout) -> u32 {
        if column.is_stacked(layout) { self.stack } else { 1 }
    }

    /// Appends the windows of `cells` to `batch`. `weights` has one for each, if a column wants them.
    pub fn gather(
        &self,
        view: &impl View,
        cells: &Cells,
        weights: &[f64],
        batch: &mut Batch,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let windows = cells.cells.len() / batch.length;
        for (index, column) in self.columns.iter().enumerate() {
            self.gather_column(view, column, cells, weights, batch.vacancy(index, windows), scratch);
        }
        for &field in &self.outside {
            large::gather(view, self, field, cells, batch)?;
        }
        batch.windows += windows;
        Ok(())
    }

    /// Appends `interiors` to `batch`. Those at `places` only stand in for the windows of `edges`, which replace them.
    pub fn gather_direct(
        &self,
        view: &impl View,
        interiors: &Interiors,
        (edges, places): (&Cells, &[usize]),
        weights: &[f64],
        batch: &mut Batch,
        [scratch, patches]: &mut [Vec<u8>; 2],
    ) {
        for (index, column) in self.columns.iter().enumerate() {
            let target = batch.vacancy(index, interiors.firsts.len());
            if column.value == Value::Weight {
                self.gather_column(view, column, edges, weights, target, scratch);
                continue;
            }
            interiors.gather(view, self, column, target, scratch);
            if let (size @ 1.., false) = (self.widths[index].bytes * interiors.length, places.is_empty()) {
                patches.resize(size * places.len(), 0);
                self.gather_column(view, column, edges, weights, patches, scratch);
                for (place, patch) in places.iter().zip(patches.chunks_exact(size)) {
                    target[place * size..][..size].copy_from_slice(patch);
                }
            }
        }
        batch.windows += interiors.firsts.len();
    }

    /// Fills one column, unless its field lives outside the row.
    fn gather_column(
        &self,
        view: &impl View,
        column: &Column,
        cells: &Cells,
        weights: &[f64],
        target: &mut [u8],
        scratch: &mut Vec<u8>,
    ) {
        let (layout, dtype, flag) = (view.layout(), column.dtype, |holds: bool| Number::Int(holds.into()));
        match column.value {
            Value::Field { field, tap } => {
                let (field, frames) = (&layout.fields[field], self.frames(column, layout));
                let (Place::Row { offset }, size) = (field.place, field.size()) else { return };
                let copy =
                    |some: &[Cell], target: &mut [u8]| copy(&cells.rows, some, offset, size, tap, frames, target);
                cast_in_pieces(&cells.cells, size * frames as usize, field.dtype, dtype, target, scratch, copy);
            }
            Value::Sum { field } => discounted_sums(cells, &layout.fields[field], self.gamma, dtype, target),
            Value::ToGo { field } => sums_to_go(view, cells, &layout.fields[field], dtype, target),
            Value::Discount => discounts(cells, self.gamma, dtype, target),
            Value::Mask => fill(dtype, target, cells.cells.iter().map(|cell| flag(!cell.is_padding()))),
            Value::HasNext => fill(dtype, target, cells.cells.iter().map(|cell| flag(cell.next != 0))),
            Value::Weight => fill(dtype, target, weights.iter().map(|&weight| Number::Float(weight))),
            Value::StepId => count_up(cells, dtype, target, 1, |spot, _| view.step_id(spot) + self.id_tag),
            Value::EpisodeId => count_up(cells, dtype, target, 0, |spot, _| view.episode_id(spot)),
            Value::Timestep => count_up(cells, dtype, target, 1, |spot, origin| spot.at - origin),
            Value::IsFirst => {
                target.fill(0);
                for piece in cells.pieces.iter().filter(|piece| piece.at == piece.span.origin) {
                    dtype.store(flag(true), &mut target[piece.cell * dtype.size()..][..dtype.size()]);
                }
            }
        }
    }
}

/// Fills each piece from a number for its first step, which rises by `rise` with each step. Padding gets zeros.
fn count_up(cells: &Cells, dtype: Dtype, target: &mut [u8], rise: u64, first: impl Fn(Spot, u64) -> u64) {
    target.fill(0);
    for piece in &cells.pieces {
        let first = first(Spot { track: piece.span.track, at: piece.at }, piece.span.origin);
        let numbers = (0..piece.count as u64).map(|step| Number::Int((first + step * rise).into()));
        fill(dtype, &mut target[piece.cell * dtype.size()..], numbers);
    }
}

/// Copies `size` bytes at `offset` of a row, for each frame of each cell.
fn copy(rows: &[Row], cells: &[Cell], offset: usize, size: usize, tap: Tap, frames: u32, target: &mut [u8]) {
    let (cells, source) = (cells.iter(), |index: usize| rows[index].plus(offset).0);
    // SAFETY: each row is a live view's or the row of zeros, and the layout keeps the field within either.
    unsafe {
        match (tap, frames) {
            (Tap::Before | Tap::After, 1) => {
                let after = usize::from(tap == Tap::After);
                racy::gather(cells.map(|cell| source(cell.row as usize + after)), size, target);
            }
            (Tap::Last, 1) => racy::gather(cells.map(|cell| source(cell.last as usize)), size, target),
            _ => {
                let indices = cells.flat_map(|cell| (0..frames).rev().map(move |age| cell.index(tap, age)));
                racy::gather(indices.map(source), size, target);
            }
        }
    }
}

fn discounted_sums(all: &Cells, field: &Field, gamma: f64, dtype: Dtype, target: &mut [u8]) {
    let sum = |cell: &Cell, element| {
        let rows = all.rows[cell.row as usize + 1..cell.last as usize + 1].iter().rev();
        // SAFETY: the rows are a live view's, and the field is of its layout.
        Number::Float(rows.fold(0.0, |later, row| unsafe { row.element(field, element) } + gamma * later))
    };
    match field.size() / field.dtype.size() {
        1 if field.dtype == Dtype::Float64 => {
            let Place::Row { offset } = field.place else { return };
            // SAFETY: as above.
            let value = |row: &Row| f64::from_bits(unsafe { racy::word(row.plus(offset).0) });
            let rows = |cell: &Cell| all.rows[cell.row as usize + 1..cell.last as usize + 1].iter().rev();
            fill(
                dtype,
                target,
                all.cells
                    .iter()
                    .map(|cell| Number::Float(rows(cell).fold(0.0, |later, row| value(row) + gamma * later))),
            );
        }
        elements => fill(dtype, target, all.cells.iter().flat_map(|cell| (0..elements).map(move |at| sum(cell, at)))),
    }
}

fn discounts(all: &Cells, gamma: f64, dtype: Dtype, target: &mut [u8]) {
    let mut power = (0, 0.0);
    let discount = |cell: &Cell| {
        let steps = cell.last - cell.row;
        if steps != power.0 {
            power = (steps, if cell.is_padding() { 0.0 } else { gamma.powi(steps as i32) });
        }
        // SAFETY: the row is a live view's, or the row of zeros.
        let terminated = unsafe { all.rows[cell.last as usize].header() }.terminated();
        Number::Float(if terminated { 0.0 } else { power.1 })
    };
    fill(dtype, target, all.cells.iter().map(discount));
}

/// Sums from the episode's end backwards, so that a step's value is the same whichever window it is in.
fn sums_to_go(view: &impl View, all: &Cells, field: &Field, dtype: Dtype, target: &mut [u8]) {
    let (elements, mut rows) = (field.size() / field.dtype.size(), Vec::new());
    target.fill(0);
    for piece in &all.pieces {
        rows.clear();
        view.rows(piece.span.track, piece.at + 1..piece.span.last + 1, |row| rows.push(row));
        for element in 0..elements {
            let mut sum = 0.0;
            for (step, row) in rows.iter().enumerate().rev() {
                // SAFETY: the row and the field are the view's.
                sum += unsafe { row.element(field, element) };
                if step < piece.count {
                    let slot = ((piece.cell + step) * elements + element) * dtype.size();
                    dtype.store(Number::Float(sum), &mut target[slot..slot + dtype.size()]);
                }
            }
        }
    }
}
