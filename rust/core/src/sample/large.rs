//! Gathers the fields that live outside the row: images in a plane, compressed frames, and variable values.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::batch::Batch;
use super::cells::Cells;
use super::column::{REFERENCE_BYTES, Tap, Value};
use super::gather::Plan;
use super::threads;
use crate::dtype::{self, Dtype};
use crate::error::fail;
use crate::layout::Field;
use crate::source::{Blob, View};
use crate::{Result, racy};

/// Threads share the cells in tasks of about this many bytes.
const TASK_BYTES: usize = 48 << 10;
/// How many decoded frames are remembered, so that overlapping stacks decode each once.
const REMEMBERED: usize = 32;

/// The room that one column has for these cells.
struct Target {
    start: *mut u8,
    frame_size: usize,
    frames: u32,
    tap: Tap,
    dtype: Dtype,
}

// SAFETY: each task writes only the part of its own cells.
unsafe impl Sync for Target {}

/// Fills every column of one field.
pub fn gather(view: &impl View, plan: &Plan, index: usize, cells: &Cells, batch: &mut Batch) -> Result<()> {
    let (field, count) = (&view.layout().fields[index], cells.cells.len());
    let mut targets = Vec::new();
    for (number, column) in plan.columns.iter().enumerate() {
        if let Value::Field { field, tap } = column.value
            && field == index
        {
            let (frames, room) = (plan.frames(column, view.layout()), batch.vacancy(number, count / batch.length));
            let frame_size = room.len() / count.max(1) / frames as usize;
            targets.push(Target { start: room.as_mut_ptr(), frame_size, frames, tap, dtype: column.dtype });
        }
    }
    let damaged = AtomicBool::new(false);
    if field.variable {
        damaged.store(copy_variable(view, field, cells, &targets, &mut batch.heap).is_none(), Relaxed);
    } else {
        let cell_size: usize = targets.iter().map(|target| target.frame_size * target.frames as usize).sum();
        let step = TASK_BYTES.div_ceil(cell_size.max(1));
        threads::run(count.div_ceil(step), &|task| {
            if copy_frames(view, field, cells, task * step..count.min((task + 1) * step), &targets).is_none() {
                damaged.store(true, Relaxed);
            }
        });
    }
    if damaged.into_inner() {
        fail!(Format, "{}: a stored value is damaged; verify() names the episode", field.name);
    }
    Ok(())
}

/// Visits each frame of `range` in each target: its row's index, its target, and its place there.
///
/// No two calls that run at once may have overlapping ranges.
fn frames<'a>(
    cells: &Cells,
    range: Range<usize>,
    targets: &'a [Target],
    mut visit: impl FnMut(usize, &Target, &'a mut [u8]) -> Option<()>,
) -> Option<()> {
    for number in range {
        for target in targets {
            for frame in 0..target.frames {
                let offset = (number * target.frames as usize + frame as usize) * target.frame_size;
                // SAFETY: the target has room for every frame of every cell, and each is handed out once.
                let slot = unsafe { std::slice::from_raw_parts_mut(target.start.add(offset), target.frame_size) };
                visit(cells.cells[number].index(target.tap, target.frames - 1 - frame), target, slot)?;
            }
        }
    }
    Some(())
}

fn copy_frames(view: &impl View, field: &Field, cells: &Cells, range: Range<usize>, targets: &[Target]) -> Option<()> {
    let mut done: [Option<(usize, Dtype, &[u8])>; REMEMBERED] = [None; REMEMBERED];
    let mut stored = Vec::new();
    frames(cells, range, targets, |row, target, slot| {
        match done[row % REMEMBERED] {
            _ if row < Cells::PADDING => slot.fill(0),
            Some((same, dtype, frame)) if (same, dtype) == (row, target.dtype) => slot.copy_from_slice(frame),
            _ if target.dtype == field.dtype => decode(view.blob(cells.rows[row], field)?, slot)?,
            _ => {
                stored.resize(field.size(), 0);
                decode(view.blob(cells.rows[row], field)?, &mut stored)?;
                dtype::cast(field.dtype, &stored, target.dtype, slot);
            }
        }
        done[row % REMEMBERED] = Some((row, target.dtype, slot));
        Some(())
    })
}

/// A blob is zeros if it is empty, the value itself if it has the value's size, and else an LZ4 block.
fn decode(Blob { start, size, base }: Blob, value: &mut [u8]) -> Option<()> {
    if size == 0 {
        value.fill(0);
    } else if size == value.len() {
        // SAFETY: a view's blob is readable for its length.
        unsafe { racy::read(start, value) };
    } else {
        // SAFETY: as above, and only a dataset, whose bytes never change, has blobs of another size.
        let block = unsafe { std::slice::from_raw_parts(start, size) };
        lz4::block::decompress_to_buffer(block, Some(value.len() as i32), value)
            .ok()
            .filter(|&size| size == value.len())?;
    }
    value.iter_mut().zip(base).for_each(|(byte, base)| *byte ^= base);
    Some(())
}

fn copy_variable(view: &impl View, field: &Field, cells: &Cells, targets: &[Target], heap: &mut Vec<u8>) -> Option<()> {
    frames(cells, 0..cells.cells.len(), targets, |row, _, slot| {
        let empty = Blob { start: std::ptr::null(), size: 0, base: &[] };
        let Blob { start, size, .. } = if row < Cells::PADDING { empty } else { view.blob(cells.rows[row], field)? };
        let offset = heap.len();
        heap.resize(offset + size, 0);
        // SAFETY: a view's blob is readable for its length.
        unsafe { racy::read(start, &mut heap[offset..]) };
        slot[..REFERENCE_BYTES].copy_from_slice(bytemuck::bytes_of(&[offset, size]));
        Some(())
    })
}
