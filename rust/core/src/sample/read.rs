//! Reads steps by their ids, as they are stored.

use std::cell::Cell;

use super::batch::{Batch, Spares};
use super::column::Column;
use super::gather::{Cells, Gather, add_rows, add_values};
use super::ids::Naming;
use super::window::Window;
use crate::Result;
use crate::error::fail;
use crate::os::{Regions, Warmth};
use crate::source::{Source, with_view};
use crate::view::{Spot, View};

/// Steps are read in chunks of about this many stored bytes, and no more than `CHUNK_STEPS`.
const CHUNK_BYTES: usize = 4 << 20;
const CHUNK_STEPS: usize = 1 << 14;

thread_local! {
    static WARMTH: Cell<Warmth> = Cell::new(Warmth::new(true, false));
}

/// A batch of the `count` steps that `step_id` names. A step that a ring no longer has is [`crate::Error::Empty`].
pub fn read(source: &Source, columns: &[Column], count: usize, step_id: impl Fn(usize) -> u64) -> Result<Batch> {
    if !columns.iter().all(|column| {
        column.reads().is_some()
            && column.around.is_none()
            && column.goal.is_none()
            && matches!(column.extent(1), (0, 0 | 1))
    }) {
        fail!(Invalid, "only a sampler derives values from the stored ones");
    }
    let gather = Gather::new(source.layout(), columns.into(), 1.0, Naming::default())?;
    let mut batch = Batch::new(&gather.widths, count, 1, &Spares::default(), None)?;
    let step_bytes = gather.cell_size().max(source.layout().row_size);
    let (chunk, mut warmth) = ((CHUNK_BYTES / step_bytes).clamp(256, CHUNK_STEPS), WARMTH.get());
    while batch.windows < count {
        let (start, end) = (batch.windows, count.min(batch.windows + chunk));
        with_view!(&source.view(), |view| {
            let mut cells = Cells::default();
            let runs = lay(view, &mut cells, start..end, &step_id)?;
            // Advice on a long run costs next to nothing, whereas finding out by faults that it was needed costs a lot.
            let long = (end - start) * step_bytes >= runs << 16;
            warmth.watch(runs, |cold| {
                if source.on_disk() && (cold || long) {
                    request(view, &cells, &gather.blobs);
                }
                gather.append(view, cells.of(view), &[], &mut batch)
            })?;
            if !cells.pieces.iter().all(|piece| view.intact(Spot { track: piece.span.track, at: piece.at })) {
                fail!(Empty, "the steps were overwritten while they were read");
            }
        });
    }
    WARMTH.set(warmth);
    Ok(batch)
}

fn request<'view>(view: &'view impl View, cells: &Cells<'view>, blobs: &[usize]) {
    let mut regions = Regions::default();
    for piece in &cells.pieces {
        add_rows(&mut regions, view, piece.span.track, piece.at..piece.at + piece.count as u64 + 1, blobs);
    }
    regions.request(false);
    cells.rows().iter().for_each(|&row| add_values(&mut regions, view, row, blobs));
    regions.request(false);
}

/// Resolves steps into cells, and returns how many runs of consecutive ids they make.
fn lay<'view>(
    view: &'view impl View,
    cells: &mut Cells<'view>,
    range: std::ops::Range<usize>,
    step_id: impl Fn(usize) -> u64,
) -> Result<usize> {
    let (mut index, mut runs) = (range.start, 0);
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
