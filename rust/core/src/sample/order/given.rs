//! The steps that the caller names, in their order.

use super::{Draw, Prioritized, Rng};
use crate::Result;
use crate::source::AnyView;
use crate::view::Spot;

pub struct Given<'a> {
    pub spots: &'a [Spot],
    pub priorities: Option<&'a mut Prioritized>,
    /// The first at which no window can start.
    pub rejected: Option<Spot>,
}

impl Draw for Given<'_> {
    fn propose(&mut self, _: &AnyView, _: &mut Rng, count: usize, _numbers: &mut Vec<u64>, spots: &mut Vec<Spot>) {
        spots.extend(self.spots.split_off(..count.min(self.spots.len())).unwrap_or_default());
    }

    fn reject(&mut self, _view: &AnyView, spot: Spot) {
        self.rejected.get_or_insert(spot);
    }

    fn recover(&mut self) -> Result<bool> {
        Ok(false)
    }

    fn weigh(&self, view: &AnyView, spots: &[Spot], weights: &mut Vec<f64>) {
        self.priorities.iter().for_each(|order| order.weigh(view, spots, weights));
    }
}
