//! Turns an order's proposals into windows whose rows are known. Nothing is copied here.

use super::gather::{Cells, Interiors, Piece, add_rows, add_values};
use super::order::{Draw, Rng};
use super::window::{Shape, Window};
use crate::os::Regions;
use crate::source::AnyView;
use crate::view::{Span, Spot, View};

/// The disk is asked for at most this many rows of a window.
const ADVISED_ROWS: u64 = 1 << 14;
/// An order is asked whether to go on after this many rejections for each window.
const MISSES: usize = 16;

/// The windows of one round.
#[derive(Default)]
pub struct Picks<'view> {
    /// Where each starts.
    pub spots: Vec<Spot>,
    pub interiors: Interiors<'view>,
    /// The places among `spots` of the windows that are not interior, each with the oldest row that it reads.
    pub edges: Vec<usize>,
    oldest: Vec<u64>,
    /// The cells of those. Whole episodes wait in `episodes` until the longest is known.
    pub cells: Cells<'view>,
    pub episodes: Vec<Span>,
    numbers: Vec<u64>,
    proposed: Vec<Spot>,
}

pub struct Picker<'a, V> {
    pub any: &'a AnyView<'a>,
    pub view: &'a V,
    pub window: &'a Window,
    /// The fields outside the row that will be read. Beside their copies, finding rows the fast way gains nothing.
    pub blobs: &'a [usize],
    /// See [`super::gather::probes`].
    pub probes: &'a [usize],
    /// Whether the rows are to be asked of the disk.
    pub cold: bool,
}

impl<'view> Picks<'view> {
    /// About the most that a window takes here, without its cells and rows.
    pub const BYTES: usize = 4 * size_of::<Spot>() + 2 * size_of::<Piece>();

    /// Forgets the windows, and keeps the memory.
    pub fn recycle<'other>(mut self) -> Picks<'other> {
        self.spots.clear();
        self.edges.clear();
        self.oldest.clear();
        self.episodes.clear();
        let Picks { spots, interiors, edges, oldest, cells, episodes, numbers, proposed } = self;
        Picks {
            spots,
            interiors: interiors.recycle(),
            edges,
            oldest,
            cells: cells.recycle(),
            episodes,
            numbers,
            proposed,
        }
    }

    /// The step of each cell, or `None` for padding. A window has `length` cells.
    pub fn steps(&self, length: usize) -> Vec<Option<Spot>> {
        let along = |spot: Spot| (0..length as u64).map(move |step| Some(Spot { at: spot.at + step, ..spot }));
        let mut steps: Vec<_> = self.spots.iter().copied().flat_map(along).collect();
        self.edges.iter().for_each(|place| steps[place * length..][..length].fill(None));
        for &Piece { span, at, cell, count } in &self.cells.pieces {
            let own = &mut steps[self.edges[cell / length] * length + cell % length..][..count];
            own.iter_mut().zip(along(Spot { track: span.track, at })).for_each(|(slot, step)| *slot = step);
        }
        steps
    }

    /// Visits the places of the windows that a writer has reached since they were picked, from the last.
    pub fn overwritten(&self, view: &impl View, window: &Window, mut visit: impl FnMut(usize)) {
        let mut edges = self.edges.iter().zip(&self.oldest).rev().peekable();
        for (place, &spot) in self.spots.iter().enumerate().rev() {
            let at = edges.next_if(|&(&edge, _)| edge == place).map_or_else(|| spot.at - window.history, |(_, &at)| at);
            if !view.intact(Spot { at, ..spot }) {
                visit(place);
            }
        }
    }
}

impl<'view, V: View> Picker<'view, V> {
    /// Finds `count` windows, or as many as the draw has.
    pub fn pick(&self, draw: &mut dyn Draw, rng: &mut Rng, count: usize, picks: &mut Picks<'view>) {
        let mut misses = 0;
        while picks.spots.len() < count {
            picks.numbers.clear();
            picks.proposed.clear();
            draw.propose(self.any, rng, count - picks.spots.len(), &mut picks.numbers, &mut picks.proposed);
            // All rows are asked for before any is used: from the disk, or from memory.
            if self.cold {
                self.request(&picks.proposed);
            }
            picks.interiors.propose(self.view, self.window, &picks.proposed, if self.cold { &[] } else { self.probes });
            self.judge(draw, picks);
            misses += count - picks.spots.len();
            if picks.proposed.is_empty() || misses > MISSES * (count + 4) {
                misses = 0;
                if !draw.persist(self.any, !picks.proposed.is_empty()) {
                    return;
                }
            }
        }
    }

    /// Keeps the proposed windows that have all that is needed.
    fn judge(&self, draw: &mut dyn Draw, picks: &mut Picks<'view>) {
        let (&Picker { view, window, .. }, mut next) = (self, 0);
        loop {
            if self.blobs.is_empty() {
                let count = picks.interiors.keep(view, window, next);
                picks.spots.extend_from_slice(&picks.proposed[next..][..count]);
                next += count;
            }
            let Some(&spot) = picks.proposed.get(next) else { return };
            next += 1;
            let Some(span) = window.admit(view, spot) else {
                draw.reject(self.any, spot);
                continue;
            };
            picks.edges.push(picks.spots.len());
            picks.oldest.push(window.oldest(&span, spot.at).at);
            picks.spots.push(spot);
            picks.interiors.keep_place();
            match window.shape.length() {
                Some(length) => picks.cells.lay(view, window, span, spot.at, length as usize),
                None => picks.episodes.push(span),
            }
        }
    }

    fn request(&self, spots: &[Spot]) {
        let (&Picker { view, window, .. }, mut regions) = (self, Regions::default());
        // A sum to go reads further than the window, but only in the rows.
        let gathered = window.shape.length().map_or(ADVISED_ROWS, |length| length + window.ahead);
        for &spot in spots {
            add_rows(&mut regions, view, spot.track, window.nearby(view, spot, gathered), self.blobs);
            add_rows(&mut regions, view, spot.track, window.nearby(view, spot, ADVISED_ROWS), &[]);
        }
        regions.request_scattered();
    }

    /// Asks the disk for what was not known until the windows were: first rows, episodes crossed into, and heap values.
    pub fn request_the_rest(&self, cells: &Cells<'view>) {
        let (&Picker { view, window, blobs, .. }, mut regions) = (self, Regions::default());
        if window.needs_first_row || matches!(window.shape, Shape::Cross(_)) {
            for Piece { span, at, count, .. } in &cells.pieces {
                let oldest = window.oldest(span, *at).at;
                add_rows(&mut regions, view, span.track, oldest..oldest + 1, blobs);
                add_rows(&mut regions, view, span.track, *at..span.last.min(at + *count as u64) + 1, blobs);
            }
            regions.request(false);
        }
        cells.rows().iter().for_each(|&row| add_values(&mut regions, view, row, blobs));
        regions.request_scattered();
    }
}
