//! Picks a goal for each cell: its own observation, a later one of its episode, the last, or that of any step.

use rand::RngExt;

use super::column::Column;
use super::gather::{Cells, add_rows, add_values};
use super::order::Rng;
use super::window::{WHOLE_EPISODE, Window};
use crate::os::Regions;
use crate::ring::Candidates;
use crate::source::AnyView;
use crate::view::{Span, Spot, View};

/// The steps that are tried for a random goal. Then the drawn step serves, which is known to have what a goal needs.
const TRIES: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub struct Goal {
    /// The odds of a current, a future, a final and a random one.
    pub shares: [f64; 4],
    /// Makes future ones geometric.
    pub gamma: Option<f64>,
    /// A step is drawn only once its episode has ended with a final observation.
    pub must_be_final: bool,
}

/// The goals of one round.
#[derive(Default)]
pub struct Chosen<'view> {
    pub cells: Cells<'view>,
    /// For each cell, how many steps ahead its goal is, or -1.
    pub distances: Vec<f64>,
    /// Each random goal's cell, and the oldest row that it reads.
    pub elsewhere: Vec<(usize, Spot)>,
}

pub struct Chooser<'a, 'view, V> {
    pub any: &'view AnyView<'view>,
    pub view: &'view V,
    pub candidates: &'a Candidates,
    pub goal: Goal,
    pub window: Window,
}

/// What the columns of one goal read around it.
pub fn window_of<'a>(columns: impl Iterator<Item = &'a Column>) -> Window {
    let history = columns.map(|column| column.extent(1).0).max().unwrap_or(0);
    Window { history, stack: history, ..Window::PLAIN }
}

impl<'view, V: View> Chooser<'_, 'view, V> {
    /// `steps` gives each cell's step, or `None` for padding. Calls `lose` with the cells whose steps are gone.
    pub fn choose(&self, steps: &[Option<Spot>], rng: &mut Rng, mut lose: impl FnMut(usize)) -> Chosen<'view> {
        let (&Chooser { view, goal: Goal { shares, gamma, .. }, .. }, mut chosen) = (self, Chosen::default());
        let (total, mut known) = (shares.iter().sum::<f64>(), None::<Span>);
        let bounds = [shares[0], shares[0] + shares[1], shares[0] + shares[1] + shares[2]].map(|sum| sum / total);
        let (rate, alone) = (gamma.map(f64::ln), Window { ahead: 0, ..self.window });
        chosen.cells.reserve(steps.len(), alone.history as usize + 1);
        chosen.distances.reserve(steps.len());
        for (cell, &step) in steps.iter().enumerate() {
            let holds =
                |span: &Span| step.is_some_and(|it| it.track == span.track && (span.first..span.last).contains(&it.at));
            known = known.filter(holds).or_else(|| view.span(step?, WHOLE_EPISODE));
            let (Some(Spot { at, .. }), Some(span)) = (step, known) else {
                step.inspect(|_| lose(cell));
                chosen.cells.pad(1);
                chosen.distances.push(0.0);
                continue;
            };
            let (left, chance) = (span.last - u64::from(span.no_final_obs) - at, rng.random::<f64>());
            let ahead = match bounds.iter().filter(|&&bound| bound <= chance).count() {
                0 => 0,
                1 => match rate {
                    Some(rate) => (((1.0 - rng.random::<f64>()).ln() / rate) as u64).saturating_add(1).min(left),
                    None => rng.random_range(left.min(1)..=left),
                },
                2 => left,
                _ => {
                    let (span, at) = (0..TRIES).find_map(|_| self.any_step(rng)).unwrap_or((span, at));
                    chosen.elsewhere.push((cell, alone.oldest(&span, at)));
                    chosen.cells.push(view, &alone, &span, at, 1);
                    chosen.distances.push(-1.0);
                    continue;
                }
            };
            chosen.cells.push(view, &alone, &span, at + ahead, 1);
            chosen.distances.push(ahead as f64);
        }
        chosen
    }

    fn any_step(&self, rng: &mut Rng) -> Option<(Span, u64)> {
        let spot = match self.any {
            AnyView::Dataset(dataset) => dataset.step(rng.random_range(0..dataset.steps())),
            AnyView::Ring(view) => {
                let count = Some(self.candidates.count()).filter(|&count| count > 0)?;
                self.candidates.get(view, rng.random_range(0..count))
            }
        };
        Some((self.window.admit(self.view, spot)?, spot.at))
    }

    /// Asks the disk for the goals' rows.
    pub fn request(&self, chosen: &Chosen<'view>, blobs: &[usize]) {
        let mut regions = Regions::default();
        for piece in &chosen.cells.pieces {
            let oldest = self.window.oldest(&piece.span, piece.at).at.max(piece.span.first);
            add_rows(&mut regions, self.view, piece.span.track, oldest..piece.at + 1, blobs);
        }
        regions.request_scattered();
        chosen.cells.rows().iter().for_each(|&row| add_values(&mut regions, self.view, row, blobs));
        regions.request_scattered();
    }
}
