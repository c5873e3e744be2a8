//! A thread that makes batches before they are asked for.

use std::sync::mpsc::{Receiver, sync_channel};

use super::batch::Batch;
use super::batches::Batches;
use super::spec::Position;
use crate::os::Owned;

/// The thread ends when this is dropped, or at any error.
pub struct Prefetch(Owned<Receiver<(Batch, Position)>>);

impl Prefetch {
    pub fn start(mut batches: Batches) -> Prefetch {
        let (sender, receiver) = sync_channel(batches.spec.prefetch - 1);
        let run = move || {
            while batches.can_run_ahead()
                && let Ok(batch) = batches.next(None)
                && sender.send((batch, batches.position)).is_ok()
            {}
        };
        // If there is no thread to be had, the channel is closed and the caller makes the next batch.
        let _ = std::thread::Builder::new().name("rollstore-prefetch".into()).spawn(run);
        Prefetch(Owned::new(receiver))
    }

    /// The next batch and the position after it, unless the thread has ended or stayed in the parent process.
    pub fn next(&self) -> Option<(Batch, Position)> {
        self.0.get()?.recv().ok()
    }
}
