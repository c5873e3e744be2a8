//! Fills a batch's columns from the rows that were picked.

mod blobs;
mod cast;
mod cells;
mod derived;
#[allow(unsafe_code)]
mod interior;
mod pictures;
mod probes;
#[allow(unsafe_code)]
mod rows;
mod to_go;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cast::Cast;
pub use cells::Cells;
pub use interior::Interiors;
pub use probes::probes;
pub use rows::Piece;
use rows::Rows;

use super::batch::{Batch, Width};
use super::column::{Around, Column, Property, Value};
use super::ids::{Naming, PADDING};
use crate::Result;
use crate::dtype::{Dtype, Number};
use crate::layout::{Layout, Place};
use crate::os::Regions;
use crate::row::Row;
use crate::view::{Span, View};

/// The columns of a batch as one source gives them.
#[derive(Clone)]
pub struct Gather {
    pub columns: Vec<Column>,
    pub widths: Vec<Width>,
    /// The fields that are wanted from outside the row.
    pub blobs: Vec<usize>,
    gamma: f64,
    pub naming: Naming,
    checkpoints: to_go::Checkpoints,
    /// For each column, whether its dtype has changed a value.
    pub changed: Arc<[AtomicBool]>,
}

impl Gather {
    pub fn new(layout: &Layout, columns: Vec<Column>, gamma: f64, naming: Naming) -> Result<Gather> {
        columns.iter().try_for_each(|column| column.check(layout))?;
        let width = |column: &Column| Width {
            bytes: column.size(layout),
            per_cell: column.value != Value::Weight,
            padding: if column.value == Value::StepId { PADDING as u8 } else { 0 },
        };
        let mut blobs: Vec<usize> = columns.iter().filter_map(Column::field).collect();
        blobs.retain(|&field| !layout.fields[field].is_in_row());
        blobs.sort_unstable();
        blobs.dedup();
        let widths = columns.iter().map(width).collect();
        let changed = columns.iter().map(|_| AtomicBool::new(false)).collect();
        Ok(Gather { widths, columns, blobs, gamma, naming, checkpoints: Default::default(), changed })
    }

    #[inline]
    fn cast(&self, index: usize) -> Cast<'_> {
        Cast { dtype: self.columns[index].dtype, changed: self.columns[index].checked.then(|| &self.changed[index]) }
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
        self.fill(view, rows, None, weights, batch)?;
        batch.windows += rows.cells().len() / batch.length;
        Ok(())
    }

    /// Fills the next windows in the columns of a goal, or in those of none. `numbers` are its distances, or weights.
    pub fn fill<'view>(
        &self,
        view: &impl View,
        rows: impl Rows<'view> + Sync,
        goal: Option<usize>,
        numbers: &[f64],
        batch: &mut Batch,
    ) -> Result<()> {
        let windows = rows.cells().len() / batch.length;
        for index in (0..self.columns.len()).filter(|&index| self.columns[index].goal == goal) {
            self.column(view, rows, index, numbers, batch.vacancy(index, windows));
        }
        self.blobs.iter().try_for_each(|&field| blobs::gather(view, rows, self, goal, field, batch))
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
            let (size @ 1.., true, None) = (width.bytes * batch.length, width.per_cell, column.goal) else { continue };
            room.resize(room.len().max(size * places.len()), 0);
            self.column(view, rows, index, &[], &mut room[..size * places.len()]);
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
        index: usize,
        numbers: &[f64],
        target: &mut [u8],
    ) {
        let (column, cast, mut moved) = (&self.columns[index], self.cast(index), Vec::new());
        let field = column.field().map(|field| &view.layout().fields[field]);
        if field.is_some_and(|field| !field.is_in_row()) {
            return;
        }
        if column.value == Value::IsPad && !rows.may_have_padding() {
            return target.fill(0);
        }
        if let Some(Around { offsets, pad }) = &column.around {
            moved.reserve(rows.cells().len() * offsets.len());
            rows.cells().iter().for_each(|&cell| moved.extend(offsets.iter().map(|&by| rows.moved(cell, by, *pad))));
        }
        let cells = if column.around.is_some() { &moved } else { rows.cells() };
        match (&column.value, field) {
            (Value::Field { field: number, reads }, Some(field)) => {
                let copy = |cells: &[_], target: &mut [u8]| rows.copy(cells, *number, reads, target);
                cast::cast_in_pieces(cells, field.size() * reads.offsets.len(), field.dtype, cast, target, copy);
            }
            (Value::Table { values, .. }, _) => derived::from_table(rows, values, target),
            (value, _) if column.checked => {
                let mut exact = vec![0; target.len() / cast.dtype.size() * 8];
                self.derive(view, rows, cells, value, numbers, (Dtype::Float64, &mut exact));
                cast.apply(Dtype::Float64, &exact, target);
            }
            (value, _) => self.derive(view, rows, cells, value, numbers, (cast.dtype, target)),
        }
    }

    #[inline(always)]
    fn derive<'view, R: Rows<'view>>(
        &self,
        view: &impl View,
        rows: R,
        cells: &[R::Cell],
        value: &Value,
        numbers: &[f64],
        (dtype, target): (Dtype, &mut [u8]),
    ) {
        let (gamma, int) = (self.gamma, |number: u64| Number::Int(number.into()));
        let always = |number: Number| move |_| number;
        match *value {
            Value::Field { .. } | Value::Table { .. } => unreachable!("those are copied"),
            Value::Sum { field } => derived::discounted_sums(rows, cells, field, gamma, dtype, target),
            Value::Any { field } => derived::any(rows, cells, field, dtype, target),
            Value::ToGo { field, discounted } => {
                self.checkpoints.gather(view, rows, field, if discounted { gamma } else { 1.0 }, dtype, target);
            }
            Value::Discount => derived::discounts(rows, cells, gamma, dtype, target),
            Value::AgentDiscount { terminated, truncated, present } => {
                derived::agent_discounts(rows, cells, [terminated, truncated, present], gamma, dtype, target);
            }
            Value::Mask => derived::flags(cells, dtype, target, |cell| !rows.is_padding(cell)),
            Value::IsPad => derived::flags(cells, dtype, target, |cell| rows.is_padding(cell)),
            Value::IsLast => {
                derived::flags(cells, dtype, target, |cell| rows.steps(cell) == 0 && !rows.is_padding(cell))
            }
            Value::HasNext => derived::flags(cells, dtype, target, |cell| rows.has_next(cell)),
            Value::Weight | Value::GoalSteps => cast::fill(dtype, target, numbers.iter().map(|&it| Number::Float(it))),
            Value::Constant(number) => derived::per_step(rows, dtype, target, |_, _| always(int(number))),
            Value::StepId => derived::step_ids(view, rows, self.naming, target),
            Value::EpisodeId => derived::per_step(rows, dtype, target, |spot, _| always(int(view.episode_id(spot)))),
            Value::Timestep => derived::per_step(rows, dtype, target, |spot, &Span { origin, .. }| {
                move |step| int((spot.at + step).wrapping_sub(origin))
            }),
            Value::StepsLeft => {
                derived::per_step(rows, dtype, target, |spot, &Span { last, .. }| {
                    move |step| int(last - spot.at - step)
                });
            }
            Value::IsFirst => derived::per_step(rows, dtype, target, |spot, &Span { origin, .. }| {
                move |step| int((spot.at + step == origin).into())
            }),
            Value::Episode(property) => derived::per_step(rows, dtype, target, |_, span| {
                always(match property {
                    Property::Total(field) => Number::Float(self.checkpoints.total(view, span, field)),
                    _ => derived::property(property, span, &view.describe(span)),
                })
            }),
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
            if let Place::Plane { .. } | Place::Annotation { .. } = field.place {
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
