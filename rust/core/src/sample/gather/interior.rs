//! The fast way to find rows, for windows that meet neither end of an episode.
//!
//! Most windows are such, and all their rows lie at fixed distances from the first. Listing those rows would take as
//! long as the copy.

use super::cells::recycle;
use super::rows::{Piece, Rows};
use crate::layout::Layout;
use crate::racy;
use crate::row::Row;
use crate::sample::column::{Anchor, Pad};
use crate::sample::window::Window;
use crate::view::{Spot, View};

#[derive(Default)]
pub struct Interiors<'view> {
    /// For each proposed window, its first row if all its rows follow each other in memory.
    proposed: Vec<Option<Row<'view>>>,
    /// For each window that was kept, that row, or `None` if the window meets an edge.
    firsts: Vec<Option<Row<'view>>>,
    /// The row of each cell's `obs`.
    cells: Vec<Row<'view>>,
}

impl<'view> Interiors<'view> {
    /// Forgets the rows, and keeps the memory.
    pub fn recycle<'other>(self) -> Interiors<'other> {
        Interiors { proposed: recycle(self.proposed), firsts: recycle(self.firsts), cells: recycle(self.cells) }
    }

    /// Finds the windows at `spots`, and brings the bytes at `probes` from each one's first row into the cache.
    #[inline]
    pub fn propose(&mut self, view: &'view impl View, window: &Window, spots: &[Spot], probes: &[usize]) {
        let (rows, history) = (window.interior_rows(), window.history);
        self.proposed.clear();
        if rows == 0 {
            return self.proposed.resize(spots.len(), None);
        }
        let stretch = view.stretches(rows as u64);
        self.proposed
            .extend(spots.iter().map(move |&spot| stretch(Spot { at: spot.at.wrapping_sub(history), ..spot })));
        assert!(probes.last().is_none_or(|&probe| probe < rows * view.layout().row_size));
        // SAFETY: the probes are sorted, and a stretch has all the rows that they lie in.
        unsafe { racy::touch_all(self.proposed.iter().flatten().map(|first| first.address().0), probes) };
    }

    /// Keeps the proposed windows from `start` on that lie inside an episode, up to the first that does not.
    #[inline]
    pub fn keep(&mut self, view: &'view impl View, window: &Window, start: usize) -> usize {
        let later = window.interior_rows().saturating_sub(1);
        // The timestep in a window's last row shows whether its episode began before its first.
        let is_inside = |first: Row| {
            // SAFETY: the stretch has that row.
            let last = unsafe { first.offset((later * view.layout().row_size) as isize) }.header();
            let is_in_stride = || window.stride == 1 || (last.timestep() - window.reach).is_multiple_of(window.stride);
            last.timestep() >= later as u64 && !last.no_obs() && is_in_stride()
        };
        let count = self.proposed[start..].iter().take_while(|first| first.is_some_and(is_inside)).count();
        self.firsts.extend_from_slice(&self.proposed[start..][..count]);
        count
    }

    /// Keeps the place of a window that meets an edge.
    pub fn keep_place(&mut self) {
        self.firsts.push(None);
    }

    /// The rows of the windows that were kept, which start at `spots`, unless they all meet an edge. Another window
    /// stands in for each one that does.
    #[inline]
    pub fn of<'a>(
        &'a mut self,
        view: &'view impl View,
        window: &'a Window,
        spots: &'a [Spot],
    ) -> Option<Interior<'a, 'view>> {
        let (stand_in, layout) = (*self.firsts.iter().flatten().next()?, view.layout());
        let (length, row_size, history) = (window.shape.length()? as usize, layout.row_size, window.history as usize);
        // SAFETY: a stretch has the rows of the history, and of each step.
        let cell = |first: Row<'view>, step: usize| unsafe { first.offset(((history + step) * row_size) as isize) };
        let firsts = self.firsts.iter().map(|first| first.unwrap_or(stand_in));
        self.cells.clear();
        if length == 1 {
            self.cells.extend(firsts.map(|first| cell(first, 0)));
        } else {
            firsts.for_each(|first| self.cells.extend((0..length).map(|step| cell(first, step))));
        }
        Some(Interior {
            layout,
            window,
            spots,
            cells: &self.cells,
            row_size: row_size as isize,
            n_step: window.n_step as isize,
        })
    }
}

#[derive(Clone, Copy)]
pub struct Interior<'a, 'view> {
    layout: &'view Layout,
    window: &'a Window,
    spots: &'a [Spot],
    cells: &'a [Row<'view>],
    row_size: isize,
    n_step: isize,
}

// SAFETY: the window covers what any column reads, so each row is in a stretch that the view gave.
unsafe impl<'view> Rows<'view> for Interior<'_, 'view> {
    type Cell = Row<'view>;

    #[inline]
    fn layout(&self) -> &'view Layout {
        self.layout
    }

    #[inline]
    fn cells(&self) -> &[Row<'view>] {
        self.cells
    }

    /// A window that needs its episode's first row is never an interior one.
    #[inline(always)]
    fn row(&self, cell: Row<'view>, anchor: Anchor, offset: i32, _pad: Pad) -> Row<'view> {
        let rows = if anchor == Anchor::Last { self.n_step } else { 0 } + offset as isize;
        debug_assert!((-(self.window.history as isize)..=self.window.ahead as isize).contains(&rows));
        // SAFETY: see above.
        unsafe { cell.offset(rows * self.row_size) }
    }

    #[inline(always)]
    fn moved(&self, cell: Row<'view>, offset: i32, pad: Pad) -> Row<'view> {
        self.row(cell, Anchor::Step, offset, pad)
    }

    #[inline]
    fn is_padding(&self, _cell: Row) -> bool {
        false
    }

    #[inline]
    fn may_have_padding(&self) -> bool {
        false
    }

    #[inline]
    fn steps(&self, _cell: Row) -> u32 {
        self.n_step as u32
    }

    #[inline]
    fn has_next(&self, _cell: Row) -> bool {
        true
    }

    #[inline]
    fn pieces(&self) -> impl Iterator<Item = Piece> {
        let count = self.cells.len() / self.spots.len();
        self.spots.iter().enumerate().map(move |(number, &spot)| {
            let last =
                self.row(self.cells[(number + 1) * count - 1], Anchor::Step, self.window.ahead as i32, Pad::Edge);
            Piece { span: self.window.interior_span(spot, last.header()), at: spot.at, cell: number * count, count }
        })
    }
}
