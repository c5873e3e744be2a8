//! Which bytes of a window to touch, so that just the cache lines that it needs come in.

use std::ops::Range;

use crate::layout::{HEADER_BYTES, HEAP_REF_BYTES, Layout, Place};
use crate::sample::column::{Anchor, Column};
use crate::sample::window::Window;

const LINE: usize = 64;
/// No more than this many for a window. The processor's own prefetcher follows on from there.
const MOST: usize = 256;

/// Offsets from the first row of a window inside an episode: one in each line that is read, wherever lines begin.
pub fn probes(layout: &Layout, window: &Window, columns: &[Column], goal: Option<usize>) -> Vec<usize> {
    let (rows @ 1.., length) = (window.interior_rows(), window.shape.length().unwrap_or(0) as usize) else {
        return Vec::new();
    };
    let history = window.history as usize;
    let in_row =
        |row: usize, bytes: &Range<usize>| row * layout.row_size + bytes.start..row * layout.row_size + bytes.end;
    let mut read = vec![in_row(rows - 1, &(0..HEADER_BYTES))];
    for column in columns.iter().filter(|column| column.goal == goal) {
        let bytes = match column.field().map(|field| &layout.fields[field]).map(|field| (field.place, field.size())) {
            Some((Place::Row { offset }, size @ 1..)) => offset..offset + size,
            Some((Place::Heap { offset, .. }, _)) => offset..offset + HEAP_REF_BYTES,
            _ => continue,
        };
        let (before, after) = column.extent(window.n_step);
        // A field that is read from one row skips those between it and the step's own.
        let first = match column.reads() {
            Some(reads) if reads.offsets.len() == 1 && before == 0 && column.around.is_none() => {
                history + after as usize
            }
            Some(_) => history - before as usize,
            None => history + 1 - before as usize,
        };
        // An observation is a row before the end of its step.
        let is_obs = column.reads().is_some_and(|reads| reads.anchor == Anchor::Step && reads.offsets == [0]);
        let after = if is_obs && column.around.is_some() { after - 1 } else { after };
        let own = (first..rows.min(history + after as usize + length)).take(MOST * LINE / HEADER_BYTES);
        read.extend(own.map(|row| in_row(row, &bytes)));
    }
    read.sort_unstable_by_key(|bytes| bytes.start);
    read.dedup_by(|next, merged| {
        let near = next.start < merged.end + LINE;
        merged.end = if near { merged.end.max(next.end) } else { merged.end };
        near
    });
    let cover = |bytes: Range<usize>| (bytes.start..bytes.end - 1).step_by(LINE).chain([bytes.end - 1]);
    read.into_iter().flat_map(cover).take(MOST).collect()
}
