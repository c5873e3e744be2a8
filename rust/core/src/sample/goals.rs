//! Picks a goal for each cell: its own observation, a later one of its episode, the last, or that of any step.

use rand::RngExt;

use super::column::Column;
use super::gather::{Cells, Interiors, add_rows, add_values, probes};
use super::order::Rng;
use super::window::Window;
use crate::layout::Layout;
use crate::os::Regions;
use crate::ring::Candidates;
use crate::source::AnyView;
use crate::view::{Span, Spot, View};

/// The steps that are tried for a random goal. Then the drawn step serves, which is known to have what a goal needs.
const TRIES: usize = 1000;

/// The place of the random goals among the shares.
const RANDOM: usize = 3;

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
    pub plan: &'a Plan,
    /// Whether the rows are to be asked of the disk.
    pub cold: bool,
}

/// How the goals of one name are picked and read.
#[derive(Clone)]
pub struct Plan {
    pub goal: Goal,
    /// What its columns read around it, and the bytes that those are in.
    window: Window,
    probes: Vec<usize>,
}

impl Plan {
    pub fn new(goal: Goal, number: usize, layout: &Layout, columns: &[Column]) -> Plan {
        let own = columns.iter().filter(|column| column.goal == Some(number));
        let history = own.map(|column| column.extent(1).0).max().unwrap_or(0);
        let window = Window { history, stack: history, ahead: 0, reach: 0, ..Window::PLAIN };
        Plan { goal, window, probes: probes(layout, &window, columns, Some(number)) }
    }
}

impl<'view, V: View> Chooser<'_, 'view, V> {
    /// `steps` gives each cell's step, or `None` for padding. Calls `lose` with the cells whose steps are gone.
    ///
    /// All goals are picked before the row of any is read, so that their cache misses overlap.
    pub fn choose(&self, steps: &[Option<Spot>], rng: &mut Rng, mut lose: impl FnMut(usize)) -> Chosen<'view> {
        let (&Chooser { view, plan: Plan { goal, window, probes }, .. }, mut chosen) = (self, Chosen::default());
        let ([current, future, last, _], total) = (goal.shares, goal.shares.iter().sum::<f64>());
        let bounds = [current, current + future, current + future + last].map(|sum| sum / total);
        let (rate, mut known) = (goal.gamma.map(f64::ln), None::<Span>);
        let ahead = |kind: usize, left: u64, rng: &mut Rng| match (kind, rate) {
            (0, _) => 0,
            (1, Some(rate)) => (((1.0 - rng.random::<f64>()).ln() / rate) as u64).saturating_add(1).min(left),
            (1, None) => rng.random_range(left.min(1)..=left),
            _ => left,
        };
        let mut pick = |step: Spot| {
            let holds = |span: &Span| step.track == span.track && (span.first..span.last).contains(&step.at);
            known = known.filter(holds).or_else(|| view.outline(step));
            let (span, chance) = (known?, rng.random::<f64>());
            let kind = bounds.iter().filter(|&&bound| bound <= chance).count();
            let (span, at) = match kind {
                RANDOM => (0..TRIES).find_map(|_| self.any_step(rng)).unwrap_or((span, step.at)),
                _ => (span, step.at + ahead(kind, span.last - step.at, rng)),
            };
            Some((kind, span, at))
        };
        let picks: Vec<_> = steps.iter().map(|&step| pick(step?)).collect();
        let spots: Vec<_> = picks.iter().flatten().map(|&(_, span, at)| Spot { track: span.track, at }).collect();
        Interiors::default().propose(view, window, &spots, if self.cold { &[] } else { probes });
        chosen.cells.reserve(steps.len(), window.history as usize + 1);
        chosen.distances.reserve(steps.len());
        for (cell, (step, pick)) in steps.iter().zip(picks).enumerate() {
            let (Some(step), Some((kind, span, mut at))) = (step, pick) else {
                step.inspect(|_| lose(cell));
                chosen.cells.pad(1);
                chosen.distances.push(0.0);
                continue;
            };
            if kind == RANDOM {
                chosen.elsewhere.push((cell, window.oldest(&span, at)));
            } else if at == span.last && view.span(Spot { at: at - 1, ..*step }, 1).is_some_and(|it| it.no_final_obs) {
                // The episode is one observation shorter than it seemed.
                at = if rate.is_some() { at - 1 } else { step.at + ahead(kind, at - 1 - step.at, rng) };
            }
            chosen.cells.push(view, window, &span, at, 1);
            chosen.distances.push(if kind == RANDOM { -1.0 } else { (at - step.at) as f64 });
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
        Some((Window { ahead: 1, reach: 1, ..self.plan.window }.admit(self.view, spot)?, spot.at))
    }

    /// Asks the disk for the goals' rows.
    pub fn request(&self, chosen: &Chosen<'view>, blobs: &[usize]) {
        let mut regions = Regions::default();
        for piece in &chosen.cells.pieces {
            let oldest = self.plan.window.oldest(&piece.span, piece.at).at.max(piece.span.first);
            add_rows(&mut regions, self.view, piece.span.track, oldest..piece.at + 1, blobs);
        }
        regions.request_scattered();
        chosen.cells.rows().iter().for_each(|&row| add_values(&mut regions, self.view, row, blobs));
        regions.request_scattered();
    }
}
