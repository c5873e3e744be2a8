//! Gathers the fields that live outside the row: images in a plane, compressed frames, and variable values.

use super::Gather;
use super::cast::Cast;
use super::rows::Rows;
use crate::Result;
use crate::dtype::Dtype;
use crate::layout::Field;
use crate::os::threads;
use crate::row::Row;
use crate::sample::batch::Batch;
use crate::sample::column::{Around, Reads};
use crate::view::View;

/// Threads share the cells in tasks of about this many bytes.
const TASK_BYTES: usize = 48 << 10;
/// How many decoded frames are remembered, so that overlapping stacks decode each once.
const REMEMBERED: usize = 32;

/// The room that one column has for some cells.
struct Target<'a> {
    reads: &'a Reads,
    around: Option<&'a Around>,
    cast: Cast<'a>,
    /// How many frames a cell has, and the bytes of each.
    frames: usize,
    frame_size: usize,
    room: &'a mut [u8],
}

/// Fills every column that a goal, or else the drawn steps, have of one field.
pub fn gather<'view, R: Rows<'view> + Sync>(
    view: &impl View,
    rows: R,
    owner: &Gather,
    goal: Option<usize>,
    index: usize,
    batch: &mut Batch,
) -> Result<()> {
    let (field, cells) = (&view.layout().fields[index], rows.cells());
    let (rooms, heap) = batch.vacancies(cells.len() / batch.length);
    let mut targets = Vec::new();
    for (number, (column, room)) in owner.columns.iter().zip(rooms).enumerate() {
        let Some(reads) = column.reads().filter(|_| (column.field(), column.goal) == (Some(index), goal)) else {
            continue;
        };
        let around = column.around.as_ref();
        let frames = reads.offsets.len() * around.map_or(1, |around| around.offsets.len());
        let frame_size = room.len() / cells.len().max(1) / frames;
        targets.push(Target { reads, around, cast: owner.cast(number), frames, frame_size, room });
    }
    if targets.is_empty() {
        return Ok(());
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
    if let Some(codec) = field.picture_codec() {
        let mut wanted = Vec::new();
        frames(rows, cells, targets, |row, cast, slot| {
            wanted.push((row, cast, slot));
            Ok(())
        })?;
        return super::pictures::decode(view, field, codec, wanted);
    }
    let cell_size: usize = targets.iter().map(|target| target.frame_size * target.frames).sum();
    let tasks = cells
        .chunks(TASK_BYTES.div_ceil(cell_size.max(1)))
        .map(|cells| (cells, targets.iter_mut().map(|target| target.split_off(cells.len() * target.frames)).collect()));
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
    mut visit: impl FnMut(Row<'view>, Cast<'a>, &'a mut [u8]) -> Result<()>,
) -> Result<()> {
    for &cell in cells {
        for target in &mut targets {
            let Reads { anchor, offsets, pad, .. } = target.reads;
            let around = target.around;
            for step in 0..around.map_or(1, |around| around.offsets.len()) {
                let cell = around.map_or(cell, |around| rows.moved(cell, around.offsets[step], around.pad));
                for &offset in offsets {
                    visit(rows.row(cell, *anchor, offset, *pad), target.cast, target.split_off(1).room)?;
                }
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
    frames(rows, cells, targets, |row, cast, slot| {
        let dtype = cast.dtype;
        let remembered = &mut done[row.address().0.addr() / view.layout().row_size % REMEMBERED];
        match *remembered {
            _ if row == Row::zeros() => slot.fill(0),
            Some((same, same_dtype, frame)) if (same, same_dtype) == (row, dtype) => slot.copy_from_slice(frame),
            _ if dtype == field.dtype => view.read_blob(row, field, slot)?,
            _ => {
                stored.resize(field.size(), 0);
                view.read_blob(row, field, &mut stored)?;
                cast.apply(field.dtype, &stored, slot);
            }
        }
        *remembered = Some((row, dtype, slot));
        Ok(())
    })
}
