//! The two ways to find the rows of a step have one interface, so that each column is written once.

use crate::dtype::Dtype;
use crate::layout::{Layout, Place};
use crate::racy;
use crate::row::Row;
use crate::sample::column::{Anchor, Pad, Reads};
use crate::view::Span;

/// Consecutive cells from one episode.
#[derive(Clone, Copy)]
pub struct Piece {
    pub span: Span,
    pub at: u64,
    pub cell: usize,
    pub count: usize,
}

/// The rows around some *cells*, which are the steps of some windows, one window after the other.
///
/// # Safety
/// Every row that it gives is of its layout.
pub unsafe trait Rows<'view>: Copy {
    type Cell: Copy + Sync;

    fn layout(&self) -> &'view Layout;
    fn cells(&self) -> &[Self::Cell];
    /// The offset is within what the window's columns read.
    fn row(&self, cell: Self::Cell, anchor: Anchor, offset: i32, pad: Pad) -> Row<'view>;
    /// The cell of the step so many from this one's in its episode. The offset is within what the columns read.
    fn moved(&self, cell: Self::Cell, offset: i32, pad: Pad) -> Self::Cell;
    fn is_padding(&self, cell: Self::Cell) -> bool;
    fn may_have_padding(&self) -> bool {
        true
    }
    /// How many of the n steps a cell has: 0 if it is padding, or a final observation.
    fn steps(&self, cell: Self::Cell) -> u32;
    /// Whether a step follows those.
    fn has_next(&self, cell: Self::Cell) -> bool;
    /// The cells that are not padding. A final observation's is at its span's `last`.
    fn pieces(&self) -> impl Iterator<Item = Piece>;

    /// Fills `target` with a field that lives in the row, from the rows that each of `cells` reads.
    #[inline(never)]
    fn copy(self, cells: &[Self::Cell], field: usize, reads: &Reads, target: &mut [u8]) {
        let (field, &Reads { anchor, pad, .. }) = (&self.layout().fields[field], reads);
        let (Place::Row { offset: start }, size @ 1..) = (field.place, field.size()) else { return };
        let source = move |cell, offset| self.row(cell, anchor, offset, pad).address().plus(start).0;
        // SAFETY: the layout keeps the field within each row.
        unsafe {
            match reads.offsets[..] {
                [offset] => racy::gather(cells.iter().map(|&cell| source(cell, offset)), size, target),
                ref offsets => {
                    for (&cell, target) in cells.iter().zip(target.chunks_exact_mut(size * offsets.len())) {
                        racy::gather(offsets.iter().map(|&offset| source(cell, offset)), size, target);
                    }
                }
            }
        }
    }

    /// What gives one element of a field that lives in the row, for a step that is 1 to n steps on from a cell.
    #[inline(always)]
    fn elements(self, field: usize) -> impl Fn(Self::Cell, u32, usize) -> f64 {
        let field = &self.layout().fields[field];
        let word = match (field.place, field.dtype, field.size()) {
            (Place::Row { offset }, Dtype::Float64, 8) => Some(offset),
            _ => None,
        };
        move |cell, step, element| {
            let row = self.row(cell, Anchor::Step, step as i32, Pad::Edge);
            // SAFETY: the row and the field are of one layout, which keeps a float64 aligned.
            unsafe {
                match word {
                    Some(offset) => f64::from_bits(racy::word(row.address().plus(offset).0)),
                    None => row.element(field, element),
                }
            }
        }
    }
}
