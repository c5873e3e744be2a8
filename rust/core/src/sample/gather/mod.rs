//! Fills a batch's columns from the rows that were picked.

mod blobs;
mod cast;
mod cells;
mod derived;
#[allow(unsafe_code)]
mod interior;
mod probes;
#[allow(unsafe_code)]
mod rows;
mod to_go;

use std::ops::Range;

pub use cells::Cells;
pub use interior::Interiors;
pub use probes::probes;
pub use rows::Piece;
use rows::Rows;

use super::batch::{Batch, Width};
use super::column::{Column, Value};
use crate::Result;
use crate::dtype::Number;
use crate::layout::{Layout, Place};
use crate::os::Regions;
use crate::row::Row;
use crate::view::View;

/// The columns of a batch as one source gives them.
#[derive(Clone)]
pub struct Gather {
    pub columns: Vec<Column>,
    pub widths: Vec<Width>,
    /// The fields that are wanted from outside the row.
    pub blobs: Vec<usize>,
    gamma: f64,
    /// Added to step ids, to say which source they are from.
    id_tag: u64,
    checkpoints: to_go::Checkpoints,
}

impl Gather {
    pub fn new(layout: &Layout, columns: Vec<Column>, gamma: f64, id_tag: u64) -> Result<Gather> {
        columns.iter().try_for_each(|column| column.check(layout))?;
        let width = |column: &Column| Width { bytes: column.size(layout), per_cell: column.value != Value::Weight };
        let mut blobs: Vec<usize> = columns.iter().filter_map(Column::field).collect();
        blobs.retain(|&field| !layout.fields[field].is_in_row());
        blobs.sort_unstable();
        blobs.dedup();
        let widths = columns.iter().map(width).collect();
        Ok(Gather { widths, columns, blobs, gamma, id_tag, checkpoints: Default::default() })
    }

    /// The bytes of one cell in all columns.
    pub fn cell_size(&self) -> usize {
        self.widths.iter().map(|width| width.bytes).sum()
    }

    /// Appends the windows of `rows` to `batch`. `weights` has one for each, if a column wants them.
    pub fn append<'view>(
        &self,
        view: &impl View,
        rows: impl Rows<'view> + Sync,
        weights: &[f64],
        batch: &mut Batch,
    ) -> Result<()> {
        let windows = rows.cells().len() / batch.length;
        for (index, column) in self.columns.iter().enumerate() {
            self.column(view, rows, column, weights, batch.vacancy(index, windows));
        }
        for &field in &self.blobs {
            blobs::gather(view, rows, &self.columns, field, batch)?;
        }
        batch.windows += windows;
        Ok(())
    }

    /// Writes the windows of `rows` over those at `places` among the last `count` of `batch`. There are no blobs.
    pub fn replace<'view>(
        &self,
        view: &impl View,
        rows: impl Rows<'view>,
        places: &[usize],
        count: usize,
        batch: &mut Batch,
        room: &mut Vec<u8>,
    ) {
        batch.windows -= count;
        for (index, (column, width)) in self.columns.iter().zip(&self.widths).enumerate() {
            let (size @ 1.., true) = (width.bytes * batch.length, width.per_cell) else { continue };
            room.resize(room.len().max(size * places.len()), 0);
            self.column(view, rows, column, &[], &mut room[..size * places.len()]);
            let target = batch.vacancy(index, count);
            for (place, window) in places.iter().zip(room.chunks_exact(size)) {
                target[place * size..][..size].copy_from_slice(window);
            }
        }
        batch.windows += count;
    }

    /// Fills one column, unless its field lives outside the row.
    fn column<'view>(
        &self,
        view: &impl View,
        rows: impl Rows<'view>,
        column: &Column,
        weights: &[f64],
        target: &mut [u8],
    ) {
        let dtype = column.dtype;
        match &column.value {
            Value::Field { field: index, reads } => {
                let field = &view.layout().fields[*index];
                let size = if field.is_in_row() { field.size() * reads.offsets.len() } else { 0 };
                let copy = |cells: &[_], target: &mut [u8]| rows.copy(cells, *index, reads, target);
                cast::cast_in_pieces(rows.cells(), size, field.dtype, dtype, target, copy);
            }
            Value::Sum { field } => derived::discounted_sums(rows, *field, self.gamma, dtype, target),
            Value::ToGo { field } => self.checkpoints.gather(view, rows, *field, dtype, target),
            Value::Discount => derived::discounts(rows, self.gamma, dtype, target),
            Value::Mask => derived::flags(rows, dtype, target, |cell| rows.steps(cell) > 0),
            Value::HasNext => derived::flags(rows, dtype, target, |cell| rows.has_next(cell)),
            Value::Weight => cast::fill(dtype, target, weights.iter().map(|&weight| Number::Float(weight))),
            Value::StepId => derived::per_step(rows, dtype, target, |spot, _| {
                let first = view.step_id(spot) + self.id_tag;
                move |step| first + step
            }),
            Value::EpisodeId => derived::per_step(rows, dtype, target, |spot, _| {
                let id = view.episode_id(spot);
                move |_| id
            }),
            Value::Timestep => {
                derived::per_step(rows, dtype, target, |spot, origin| {
                    move |step| (spot.at + step).wrapping_sub(origin)
                });
            }
            Value::IsFirst => {
                derived::per_step(rows, dtype, target, |spot, origin| move |step| (spot.at + step == origin).into());
            }
        }
    }
}

/// Adds some rows to what is read ahead, with their slots in the planes among `blobs`. Nothing is read.
pub fn add_rows<'view>(
    regions: &mut Regions<'view>,
    view: &'view impl View,
    track: usize,
    rows: Range<u64>,
    blobs: &[usize],
) {
    view.runs(track, rows, |run| {
        regions.add(run.region());
        let Some(first) = run.rows().next() else { return };
        for field in blobs.iter().map(|&field| &view.layout().fields[field]) {
            if let Place::Plane { .. } = field.place {
                view.regions(first, run.rows().len(), field, |region| regions.add(region));
            }
        }
    });
}

/// Adds a row's values for those of `blobs` that cannot be found without reading the row.
pub fn add_values<'view>(regions: &mut Regions<'view>, view: &'view impl View, row: Row, blobs: &[usize]) {
    for field in blobs.iter().map(|&field| &view.layout().fields[field]) {
        if let Place::Heap { .. } = field.place {
            view.regions(row, 1, field, |region| regions.add(region));
        }
    }
}
