//! Reads steps by their ids, as they are stored.

use std::cell::Cell;

use super::batch::{Batch, Pool};
use super::cells::Cells;
use super::column::{Column, Tap, Value};
use super::gather::Plan;
use super::paging::{Regions, Warmth};
use super::window::Window;
use crate::Result;
use crate::error::fail;
use crate::source::{Source, Spot, View, with_view};

/// Steps are read in chunks of about this many stored bytes, and no more than `CHUNK_STEPS`.
const CHUNK_BYTES: usize = 4 << 20;
const CHUNK_STEPS: usize = 1 << 14;

thread_local! {
    static WARMTH: Cell<Warmth> = Cell::new(Warmth::new(true, false));
}

/// A batch of the `count` steps that `step_id` names. A step that a ring no longer has is [`crate::Error::Empty`].
pub fn read(source: &Source, columns: &[Column], count: usize, step_id: impl Fn(usize) -> u64) -> Result<Batch> {
    let as_stored =
        |column: &Column| matches!(column.value, Value::Field { tap: Tap::Before | Tap::After | Tap::Last, .. });
    if !columns.iter().all(as_stored) {
        fail!(Invalid, "only a sampler derives values from the stored ones");
    }
    let plan = Plan::new(source.layout(), columns.into(), 1, 1.0, 0)?;
    let mut batch = Batch::new(&plan.widths, count, 1, &Pool::default(), None)?;
    let chunk = (CHUNK_BYTES / plan.cell_size().max(source.layout().row_size)).clamp(256, CHUNK_STEPS);
    let (mut cells, mut regions, mut scratch, mut warmth) =
        (Cells::default(), Regions::default(), Vec::new(), WARMTH.get());
    while batch.windows < count {
        let (start, end) = (batch.windows, count.min(batch.windows + chunk));
        with_view!(source, |view| {
            let runs = lay(view, &mut cells, start..end, &step_id)?;
            // Advice on a long run costs next to nothing, whereas finding out by faults that it was needed costs a lot.
            let long = (end - start) * plan.cell_size().max(view.layout().row_size) >= runs << 16;
            warmth.watch(runs, |cold| {
                if source.on_disk() && (cold || long) {
                    for piece in &cells.pieces {
                        regions.add_rows(
                            view,
                            piece.span.track,
                            piece.at..piece.at + piece.count as u64 + 1,
                            &plan.outside,
                        );
                    }
                    regions.request(false);
                    if !plan.outside.is_empty() {
                        cells.rows[Cells::PADDING..]
                            .iter()
                            .for_each(|&row| regions.add_values(view, row, &plan.outside));
                        regions.request(false);
                    }
                }
                plan.gather(view, &cells, &[], &mut batch, &mut scratch)
            })?;
            if !cells.pieces.iter().all(|piece| view.intact(Spot { track: piece.span.track, at: piece.at })) {
                fail!(Empty, "the steps were overwritten while they were read");
            }
        });
    }
    WARMTH.set(warmth);
    Ok(batch)
}

/// Resolves steps into cells, and returns how many runs of consecutive ids they make.
fn lay(
    view: &impl View,
    cells: &mut Cells,
    range: std::ops::Range<usize>,
    step_id: impl Fn(usize) -> u64,
) -> Result<usize> {
    let (mut index, mut runs) = (range.start, 0);
    cells.clear();
    while index < range.end {
        let mut id = step_id(index);
        let mut left =
            (index..range.end).zip(id..).take_while(|&(index, id)| step_id(index) == id).count().max(1) as u64;
        (index, runs) = (index + left as usize, runs + 1);
        while left > 0 {
            let spot = view.spot(id)?;
            let Some(span) = view.span(spot, left) else {
                fail!(Empty, "the steps were overwritten before they were read")
            };
            let count = left.min(span.last - spot.at);
            cells.push(view, &Window::PLAIN, &span, spot.at, count as usize);
            (id, left) = (id + count, left - count);
        }
    }
    Ok(runs)
}
