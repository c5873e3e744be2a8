//! How one writer and any number of readers share a lane without locks.
//!
//! Positions count rows from the lane's first and never wrap; row `p` lives in slot `p % capacity`. The writer
//! *announces* how far it will write, copies, and *publishes*. A reader takes the published range, copies, and
//! then asks whether an announcement has reached what it copied. `tests/loom.rs` checks this very code.

use std::ops::Range;
use std::sync::atomic::{self, Ordering};

/// The atomics that the protocol runs on: the machine's, or a model checker's.
pub trait Word {
    fn get(&self, order: Ordering) -> u64;
    fn set(&self, value: u64, order: Ordering);
    fn fence(order: Ordering);
}

impl Word for atomic::AtomicU64 {
    #[inline]
    fn get(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn set(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn fence(order: Ordering) {
        atomic::fence(order);
    }
}

pub struct Lane<'a, W> {
    /// Rows below this may have been written, in whole or in part.
    pub announced: &'a W,
    /// Rows below this have been written whole.
    pub head: &'a W,
    pub capacity: u64,
}

impl<W: Word> Lane<'_, W> {
    /// The writer is about to write the rows below `end`.
    #[inline]
    pub fn announce(&self, end: u64) {
        // A writer that was killed may have announced more, and spoiled those slots.
        self.announced.set(end.max(self.announced.get(Ordering::Relaxed)), Ordering::Relaxed);
        // Whoever sees a word that is stored after this fence sees the announcement, after a fence of their own.
        W::fence(Ordering::Release);
    }

    #[inline]
    pub fn publish(&self, end: u64) {
        self.head.set(end, Ordering::Release);
    }

    /// The rows that a reader may copy now.
    #[inline]
    pub fn readable(&self) -> Range<u64> {
        let head = self.head.get(Ordering::Acquire);
        self.announced.get(Ordering::Relaxed).saturating_sub(self.capacity).min(head)..head
    }

    /// Whatever this thread has copied of the rows from this position on was whole.
    #[inline]
    pub fn intact_from(&self) -> u64 {
        W::fence(Ordering::Acquire);
        self.announced.get(Ordering::Relaxed).saturating_sub(self.capacity)
    }
}
