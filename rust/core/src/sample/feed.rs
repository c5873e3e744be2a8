//! Adds one source's windows to a batch, a round at a time.

use super::gather::Plan;
use super::paging::Warmth;
use super::probes::probes;
use super::round::{Draw, Filling, Round, Scratch};
use super::window::Window;
use crate::Result;
use crate::error::fail;
use crate::source::{Rng, Source, with_view};

/// Windows are taken in chunks of about this many cells, whose rows stay in the cache until they are gathered.
const CHUNK_CELLS: usize = 128;
/// So many rounds in which everything was overwritten mean that the reader cannot keep up.
const FRUITLESS_ROUNDS: usize = 1000;

pub struct Feed {
    pub source: Source,
    pub window: Window,
    pub plan: Plan,
    pub warmth: Warmth,
    probes: Vec<usize>,
    scratch: Scratch,
}

impl Feed {
    pub fn new(source: Source, window: Window, plan: Plan, advise: bool) -> Feed {
        let warmth = Warmth::new(advise && source.on_disk(), true);
        let probes = probes(source.layout(), &window, &plan.columns);
        Feed { source, window, plan, warmth, probes, scratch: Scratch::default() }
    }

    /// Adds `count` windows. There are fewer only if a pass runs out.
    pub fn fill(&mut self, mut draw: Draw, rng: &mut Rng, count: usize, filling: &mut Filling) -> Result<()> {
        let Feed { source, window, plan, warmth, probes, scratch } = self;
        let (end, mut fruitless) = (filling.batch.windows + count, 0);
        while filling.batch.windows < end {
            let before = filling.batch.windows;
            // The disk wants many requests at once, and the cache few.
            let chunk = match window.shape.length() {
                Some(length) if !warmth.is_cold() => (CHUNK_CELLS / length as usize).max(4),
                _ => usize::MAX,
            };
            let count = chunk.min(end - before);
            let more = warmth.watch(count, |cold| {
                let mut round = Round { window, plan, probes, scratch, cold };
                with_view!(&*source, |view| round.run(view, &mut draw, rng, count, filling))
            })?;
            if !more {
                break;
            }
            fruitless = if filling.batch.windows == before { fruitless + 1 } else { 0 };
            if fruitless == FRUITLESS_ROUNDS {
                fail!(Empty, "the buffer is overwritten faster than a window can be read: give it more capacity");
            }
        }
        Ok(())
    }
}
