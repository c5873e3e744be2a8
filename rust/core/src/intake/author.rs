//! Who has written a lane last.
//!
//! A step row has no observation to compare with its lane's last one. So a lane notes its author, and before anybody
//! else writes there, the author is given the observation from which its next step goes on.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::episode::Tag;

/// The number of the author of transitions, which bring the observation before them along.
pub(super) const NOBODY: u64 = 0;

/// The first row of an episode that has no step yet.
pub(super) struct Start {
    pub tag: Tag,
    /// The fields from the first on. An empty or missing one is zeros.
    pub values: Vec<Vec<u8>>,
}

/// One source of rows for one intake, such as a collector.
#[derive(Clone)]
pub struct Author {
    pub(super) number: u64,
    starts: Arc<Mutex<HashMap<usize, Start>>>,
}

impl Default for Author {
    fn default() -> Author {
        static NEXT: AtomicU64 = AtomicU64::new(NOBODY + 1);
        Author { number: NEXT.fetch_add(1, Relaxed), starts: Arc::default() }
    }
}

impl Author {
    /// What its next step in each lane starts from. Only the intake takes this lock, so it never waits.
    pub(super) fn starts(&self) -> MutexGuard<'_, HashMap<usize, Start>> {
        self.starts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
