//! The general way to find rows: a list of those of each window, into which its cells point.

use super::rows::{Piece, Rows};
use crate::layout::Layout;
use crate::row::Row;
use crate::sample::column::{Anchor, Pad};
use crate::sample::window::{Shape, Window};
use crate::view::{Span, View};

/// Indices into the list of rows. The default is padding, for which every row is the first: that of zeros.
#[derive(Clone, Copy, Default)]
pub struct Cell {
    /// The row of `obs`, and the row that ends the n steps, which a final observation lacks.
    step: u32,
    last: u32,
    /// The first and the last of the episode's rows that are listed.
    floor: u32,
    ceiling: u32,
}

#[derive(Default)]
pub struct Cells<'view> {
    /// The row of zeros, then the rows of each piece, led by its episode's first if that is needed.
    rows: Vec<Row<'view>>,
    cells: Vec<Cell>,
    pub pieces: Vec<Piece>,
    n_step: u32,
}

/// An empty vector with the same allocation.
pub fn recycle<A, B>(mut items: Vec<A>) -> Vec<B> {
    items.clear();
    items.into_iter().map(|_| unreachable!()).collect()
}

impl<'view> Cells<'view> {
    /// About what a cell takes, without the rows around its window.
    pub const BYTES: usize = size_of::<Cell>() + size_of::<Row>();

    /// Forgets the rows, and keeps the memory.
    pub fn recycle<'other>(mut self) -> Cells<'other> {
        self.cells.clear();
        self.pieces.clear();
        Cells { rows: recycle(self.rows), cells: self.cells, pieces: self.pieces, n_step: 0 }
    }

    /// Makes room for so many windows of one cell and so many rows.
    pub fn reserve(&mut self, windows: usize, rows: usize) {
        self.rows.reserve(1 + windows * rows);
        self.cells.reserve(windows);
        self.pieces.reserve(windows);
    }

    /// Adds cells of padding.
    pub fn pad(&mut self, count: usize) {
        self.rows.resize(self.rows.len().max(1), Row::zeros());
        self.cells.resize(self.cells.len() + count, Cell::default());
    }

    pub fn rows(&self) -> &[Row<'view>] {
        self.rows.get(1..).unwrap_or_default()
    }

    /// Adds `length` cells for the window that starts at `at`.
    pub fn lay(&mut self, view: &'view impl View, window: &Window, mut span: Span, mut at: u64, length: usize) {
        let end = self.cells.len() + length;
        loop {
            let count = (end - self.cells.len()).min((window.cells_end(&span) - at) as usize);
            self.push(view, window, &span, at, count);
            let crosses = matches!(window.shape, Shape::Cross(_)) && self.cells.len() < end;
            let Some(next) = crosses.then(|| window.continuation(view, &span)).flatten() else { break };
            (span, at) = (next, next.first);
        }
        self.pad(end - self.cells.len());
    }

    /// Adds `count` cells from `at`, which are among the window's of that episode.
    #[inline]
    pub fn push(&mut self, view: &'view impl View, window: &Window, span: &Span, at: u64, count: usize) {
        self.pieces.push(Piece { span: *span, at, cell: self.cells.len(), count });
        if self.rows.is_empty() {
            self.rows.push(Row::zeros());
        }
        if window.needs_first_row {
            view.rows(span.track, span.origin..span.origin + 1, |row| self.rows.push(row));
        }
        let (from, to) =
            (at - window.history.min(at - span.first), (at + count as u64 - 1 + window.ahead).min(span.last));
        let floor = self.rows.len() as u32;
        view.runs(span.track, from..to + 1, |run| self.rows.extend(run.rows()));
        let (first, ceiling) = (floor + (at - from) as u32, self.rows.len() as u32 - 1);
        self.n_step = window.n_step as u32;
        let last = |step: u32| if step < ceiling { (step + window.n_step as u32).min(ceiling) } else { 0 };
        let cell = |step: u32| Cell { step, last: last(step), floor, ceiling };
        self.cells.extend((first..first + count as u32).map(cell));
    }

    /// `view` is the one that the cells were laid in.
    pub fn of<'a>(&'a self, view: &'view impl View) -> Listed<'a, 'view> {
        Listed {
            layout: view.layout(),
            rows: &self.rows,
            cells: &self.cells,
            pieces: &self.pieces,
            n_step: self.n_step,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Listed<'a, 'view> {
    layout: &'view Layout,
    rows: &'a [Row<'view>],
    cells: &'a [Cell],
    pieces: &'a [Piece],
    n_step: u32,
}

#[allow(unsafe_code)]
// SAFETY: each row is the view's, or that of zeros.
unsafe impl<'view> Rows<'view> for Listed<'_, 'view> {
    type Cell = Cell;

    #[inline]
    fn layout(&self) -> &'view Layout {
        self.layout
    }

    #[inline]
    fn cells(&self) -> &[Cell] {
        self.cells
    }

    #[inline(always)]
    fn row(&self, cell: Cell, anchor: Anchor, offset: i32, pad: Pad) -> Row<'view> {
        if anchor == Anchor::First {
            return self.rows[cell.floor.saturating_sub(1) as usize];
        }
        let from = if anchor == Anchor::Step { cell.step } else { cell.last };
        let wanted = i64::from(from) + i64::from(offset);
        let nearest = wanted.max(cell.floor.into()).min(cell.ceiling.into());
        self.rows[if from != 0 && (nearest == wanted || pad == Pad::Edge) { nearest as usize } else { 0 }]
    }

    #[inline]
    fn moved(&self, cell: Cell, offset: i32, pad: Pad) -> Cell {
        let wanted = i64::from(cell.step) + i64::from(offset);
        let nearest = wanted.min(i64::from(cell.ceiling) - 1).max(cell.floor.into());
        if cell.last == 0 || (nearest != wanted && pad == Pad::Zeros) {
            return Cell::default();
        }
        Cell { step: nearest as u32, last: (nearest as u32 + self.n_step).min(cell.ceiling), ..cell }
    }

    #[inline]
    fn is_padding(&self, cell: Cell) -> bool {
        cell.step == 0
    }

    #[inline]
    fn steps(&self, cell: Cell) -> u32 {
        cell.last.saturating_sub(cell.step)
    }

    #[inline]
    fn has_next(&self, cell: Cell) -> bool {
        cell.last != 0 && cell.last < cell.ceiling
    }

    #[inline]
    fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.pieces.iter().copied()
    }
}
