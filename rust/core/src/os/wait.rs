//! Waiting for another thread or process, in a way that Ctrl-C ends.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::ByteLocks;

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// Beside a busy thread, asking the interpreter takes milliseconds.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// What a signal's handler raised.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Interrupt(pub Box<dyn std::error::Error + Send + Sync>);

/// Runs the program's pending signal handlers. The bindings set it.
pub static CHECK_SIGNALS: OnceLock<fn() -> Result<(), Interrupt>> = OnceLock::new();

/// The pauses of one wait, which grow longer.
pub struct Pauses {
    length: Duration,
    checked: Instant,
}

impl Default for Pauses {
    fn default() -> Pauses {
        Pauses { length: SHORTEST_PAUSE, checked: Instant::now() }
    }
}

impl Pauses {
    /// For a caller that checks for signals itself.
    pub fn sleep(&mut self) {
        std::thread::sleep(self.length);
        self.length = LONGEST_PAUSE.min(2 * self.length);
    }

    /// Sleeps, and fails with an [`Interrupt`] if the wait is to end.
    pub fn pause(&mut self) -> io::Result<()> {
        self.sleep();
        if self.checked.elapsed() < CHECK_INTERVAL {
            return Ok(());
        }
        self.checked = Instant::now();
        match CHECK_SIGNALS.get() {
            Some(check) => check().map_err(io::Error::other),
            None => Ok(()),
        }
    }
}

impl ByteLocks {
    /// Waits until no one else has any of the bytes.
    pub fn lock(&self, bytes: Range<u64>) -> io::Result<()> {
        let mut pauses = Pauses::default();
        while !self.try_lock(bytes.clone())? {
            pauses.pause()?;
        }
        Ok(())
    }
}
