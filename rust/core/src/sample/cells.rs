//! Windows, resolved into the addresses of their rows. A cell is one step of a batch.

use std::sync::atomic::AtomicU64;

use super::column::Tap;
use super::window::{Shape, Window};
use crate::layout::MAX_ROW_BYTES;
use crate::source::{Row, Span, View};

/// What padding is read from. Atomics keep it out of the binary and make it fit for `racy`.
static ZEROS: [AtomicU64; MAX_ROW_BYTES / 8] = [const { AtomicU64::new(0) }; MAX_ROW_BYTES / 8];

/// Indices into [`Cells::rows`]. The default is padding.
#[derive(Clone, Copy, Default)]
pub struct Cell {
    /// The row of `obs`.
    pub row: u32,
    /// The row that ends the n steps.
    pub last: u32,
    /// The oldest row that a stack may take; it is repeated where the episode gives out.
    pub floor: u32,
    /// The row of the step after the n steps, or 0.
    pub next: u32,
}

/// Consecutive cells from one episode.
#[derive(Clone, Copy)]
pub struct Piece {
    pub span: Span,
    pub at: u64,
    pub cell: usize,
    pub count: usize,
}

impl Cell {
    /// The row that is `age` frames older than the one at `tap`.
    #[inline(always)]
    pub fn index(&self, tap: Tap, age: u32) -> usize {
        (match tap {
            Tap::Before => self.row.saturating_sub(age).max(self.floor),
            Tap::Last => self.last.saturating_sub(age).max(self.floor),
            Tap::After => self.row + 1,
            Tap::Next => self.next,
            Tap::First => self.floor.saturating_sub(1),
        }) as usize
    }

    #[inline]
    pub fn is_padding(&self) -> bool {
        self.row == 0
    }
}

#[derive(Default)]
pub struct Cells {
    /// `PADDING` rows of zeros, then the rows of each piece, led by its episode's first if that is needed.
    pub rows: Vec<Row>,
    pub cells: Vec<Cell>,
    pub pieces: Vec<Piece>,
}

impl Cells {
    pub const PADDING: usize = 2;

    pub fn clear(&mut self) {
        self.rows.clear();
        self.rows.extend([Row(ZEROS.as_ptr().cast()); Cells::PADDING]);
        self.cells.clear();
        self.pieces.clear();
    }

    /// Adds `length` cells for the window that starts at `at`.
    pub fn lay(&mut self, view: &impl View, window: &Window, mut span: Span, mut at: u64, length: usize) {
        let end = self.cells.len() + length;
        loop {
            let count = (end - self.cells.len()).min((window.steps(&span).end - at) as usize);
            self.push(view, window, &span, at, count);
            let crosses = matches!(window.shape, Shape::Cross(_)) && self.cells.len() < end;
            let Some(next) = crosses.then(|| window.continuation(view, &span)).flatten() else { break };
            (span, at) = (next, next.first);
        }
        self.cells.resize(end, Cell::default());
    }

    /// Adds the cells of a window whose `rows` rows follow on from `first` in memory, all in one episode.
    #[inline(always)]
    pub fn lay_interior(&mut self, window: &Window, first: Row, row_size: usize, rows: usize, length: usize) {
        let floor = self.rows.len() as u32;
        self.rows.extend((0..rows).map(|index| first.plus(index * row_size)));
        self.add_cells(window, floor, floor + window.history as u32, length);
    }

    /// Adds cells from row `first` on, for a piece whose rows start at `floor` and are the last that were added.
    #[inline(always)]
    fn add_cells(&mut self, window: &Window, floor: u32, first: u32, count: usize) {
        let end = self.rows.len() as u32 - 1;
        self.cells.extend((0..count).map(|step| {
            let row = first + step as u32;
            let last = (row + window.n_step as u32).min(end);
            Cell { row, last, floor, next: if last < end { last + 1 } else { 0 } }
        }));
    }

    /// Adds the cells of `count` steps from `at`, which are among the window's steps of that episode.
    pub fn push(&mut self, view: &impl View, window: &Window, span: &Span, at: u64, count: usize) {
        self.pieces.push(Piece { span: *span, at, cell: self.cells.len(), count });
        if window.needs_first_row {
            self.rows.push(view.row(window.oldest(span, at)));
        }
        let from = at - window.history.min(at - span.first);
        let to = (at + count as u64 - 1 + window.n_step + u64::from(window.needs_next_step)).min(span.last);
        let floor = self.rows.len() as u32;
        let size = view.layout().row_size;
        view.runs(span.track, from..to + 1, |first, count| {
            self.rows.extend((0..count).map(|index| first.plus(index * size)))
        });
        self.add_cells(window, floor, floor + (at - from) as u32, count);
    }
}
