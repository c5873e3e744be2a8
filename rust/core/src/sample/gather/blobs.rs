//! Gathers the fields that live outside the row: images in a plane, compressed frames, and variable values.

use super::rows::Rows;
use crate::Result;
use crate::dtype::{self, Dtype};
use crate::layout::Field;
use crate::os::threads;
use crate::row::Row;
use crate::sample::batch::Batch;
use crate::sample::column::{Column, Reads};
use crate::view::View;

/// Threads share the cells in tasks of about this many bytes.
const TASK_BYTES: usize = 48 << 10;
/// How many decoded frames are remembered, so that overlapping stacks decode each once.
const REMEMBERED: usize = 32;

/// The room that one column has for some cells.
struct Target<'a> {
    reads: &'a Reads,
    dtype: Dtype,
    frame_size: usize,
    room: &'a mut [u8],
}

/// Fills every column of one field.
pub fn gather<'view, R: Rows<'view> + Sync>(
    view: &impl View,
    rows: R,
    columns: &[Column],
    index: usize,
    batch: &mut Batch,
) -> Result<()> {
    let (field, cells) = (&view.layout().fields[index], rows.cells());
    let (rooms, heap) = batch.vacancies(cells.len() / batch.length);
    let mut targets = Vec::new();
    for (column, room) in columns.iter().zip(rooms).filter(|(column, _)| column.field() == Some(index)) {
        let reads = column.reads().expect("only fields in the row are summed");
        let frame_size = room.len() / cells.len().max(1) / reads.offsets.len();
        targets.push(Target { reads, dtype: column.dtype, frame_size, room });
    }
    if field.variable {
        return frames(rows, cells, targets, |row, _, slot| {
            let start = heap.len();
            if row != Row::zeros() {
                view.read_variable(row, field, heap)?;
            }
            slot.copy_from_slice(bytemuck::bytes_of(&[start, heap.len() - start]));
            Ok(())
        });
    }
    let cell_size: usize = targets.iter().map(|target| target.frame_size * target.reads.offsets.len()).sum();
    let tasks = cells.chunks(TASK_BYTES.div_ceil(cell_size.max(1))).map(|cells| {
        (cells, targets.iter_mut().map(|target| target.split_off(cells.len() * target.reads.offsets.len())).collect())
    });
    threads::try_each(tasks, |(cells, targets)| copy_frames(view, field, rows, cells, targets))
}

impl<'a> Target<'a> {
    fn split_off(&mut self, frames: usize) -> Target<'a> {
        let room = self.room.split_off_mut(..frames * self.frame_size).expect("there is room for every frame");
        Target { room, ..*self }
    }
}

/// Visits each frame of each cell in each target: its row, the dtype that is wanted, and its place.
fn frames<'a, 'view, R: Rows<'view>>(
    rows: R,
    cells: &[R::Cell],
    mut targets: Vec<Target<'a>>,
    mut visit: impl FnMut(Row<'view>, Dtype, &'a mut [u8]) -> Result<()>,
) -> Result<()> {
    for &cell in cells {
        for target in &mut targets {
            let Reads { anchor, offsets, pad, .. } = target.reads;
            for &offset in offsets {
                visit(rows.row(cell, *anchor, offset, *pad), target.dtype, target.split_off(1).room)?;
            }
        }
    }
    Ok(())
}

fn copy_frames<'view, R: Rows<'view>>(
    view: &impl View,
    field: &Field,
    rows: R,
    cells: &[R::Cell],
    targets: Vec<Target>,
) -> Result<()> {
    let mut done: [Option<(Row, Dtype, &[u8])>; REMEMBERED] = [None; REMEMBERED];
    let mut stored = Vec::new();
    frames(rows, cells, targets, |row, dtype, slot| {
        let remembered = &mut done[row.address().0.addr() / view.layout().row_size % REMEMBERED];
        match *remembered {
            _ if row == Row::zeros() => slot.fill(0),
            Some((same, same_dtype, frame)) if (same, same_dtype) == (row, dtype) => slot.copy_from_slice(frame),
            _ if dtype == field.dtype => view.read_blob(row, field, slot)?,
            _ => {
                stored.resize(field.size(), 0);
                view.read_blob(row, field, &mut stored)?;
                dtype::cast(field.dtype, &stored, dtype, slot);
            }
        }
        *remembered = Some((row, dtype, slot));
        Ok(())
    })
}
