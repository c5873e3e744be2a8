//! The ring's protocol under every interleaving and every reordering that loom models.
//!
//! Loom has no streaming stores. x86 may make one visible before an earlier store or after a later one, which would undo
//! the announcement's fence and the publication's release: the faults `NO_WRITER_FENCE` and `RELAXED_PUBLISH` below. An
//! `sfence` orders all stores before it, of either kind, before all stores after it. The writer puts one after its
//! announcements and one before its publications (`racy::Stream`), so that streaming stores are ordered at least as the
//! relaxed stores of this model are. Among themselves they need no order, and here they have none. The writer announces
//! several lanes before it publishes any, but lanes share no word, so each still sees just what is modelled here.

// Under MinGW, a panic cannot unwind the stacks that loom makes.
#![cfg(not(all(windows, target_env = "gnu")))]

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed};

use loom::sync::atomic::{AtomicU64, fence};
use rollstore_core::ring::protocol::{Lane, Word};

const SOUND: u8 = 0;
const RELAXED_PUBLISH: u8 = 1;
const RELAXED_HEAD: u8 = 2;
const NO_WRITER_FENCE: u8 = 3;
const NO_READER_FENCE: u8 = 4;

/// Loom's atomic, with one of the protocol's orderings taken away.
struct Model<const FAULT: u8>(AtomicU64);

impl<const FAULT: u8> Word for Model<FAULT> {
    fn get(&self, order: Ordering) -> u64 {
        self.0.load(if FAULT == RELAXED_HEAD { Relaxed } else { order })
    }

    fn set(&self, value: u64, order: Ordering) {
        self.0.store(value, if FAULT == RELAXED_PUBLISH { Relaxed } else { order });
    }

    fn fence(order: Ordering) {
        if !matches!((FAULT, order), (NO_WRITER_FENCE, Ordering::Release) | (NO_READER_FENCE, Ordering::Acquire)) {
            fence(order);
        }
    }
}

const CAPACITY: u64 = 2;

/// A lane of two rows of two words. Both words of row `p` hold `p + 1`.
struct Ring<const FAULT: u8> {
    announced: Model<FAULT>,
    head: Model<FAULT>,
    rows: [[AtomicU64; 2]; CAPACITY as usize],
}

impl<const FAULT: u8> Ring<FAULT> {
    fn new() -> Arc<Self> {
        let word = || AtomicU64::new(0);
        Arc::new(Ring { announced: Model(word()), head: Model(word()), rows: [[word(), word()], [word(), word()]] })
    }

    fn lane(&self) -> Lane<'_, Model<FAULT>> {
        Lane { announced: &self.announced, head: &self.head, capacity: CAPACITY }
    }

    fn row(&self, position: u64) -> &[AtomicU64; 2] {
        &self.rows[(position % CAPACITY) as usize]
    }

    fn write(&self, position: u64) {
        self.lane().announce(position + 1);
        self.row(position).iter().for_each(|word| word.store(position + 1, Relaxed));
        self.lane().publish(position + 1);
    }

    /// Reads the oldest row, which is the one at risk. Returns whether it was accepted.
    fn read(&self) -> bool {
        let Some(position) = self.lane().readable().next() else { return false };
        let copy = self.row(position).each_ref().map(|word| word.load(Relaxed));
        let accepted = self.lane().intact_from() <= position;
        assert!(!accepted || copy == [position + 1; 2], "a torn row was accepted: {copy:?} at {position}");
        accepted
    }
}

/// A reader races with a writer that publishes, fills the lane, and wraps.
fn race<const FAULT: u8>() {
    let outcomes = Arc::new(std::sync::Mutex::new([false; 2]));
    let seen = outcomes.clone();
    loom::model(move || {
        let ring = Ring::<FAULT>::new();
        let reader = loom::thread::spawn({
            let ring = ring.clone();
            move || ring.read()
        });
        (0..CAPACITY + 1).for_each(|position| ring.write(position));
        let accepted = reader.join().unwrap();
        seen.lock().unwrap()[usize::from(accepted)] = true;
    });
    assert_eq!(*outcomes.lock().unwrap(), [true; 2], "the model must reach both outcomes");
}

#[test]
fn no_torn_row_is_accepted() {
    race::<SOUND>();
}

#[test]
fn a_successor_keeps_what_a_killed_writer_spoiled_out_of_reach() {
    loom::model(|| {
        let ring = Ring::<SOUND>::new();
        (0..CAPACITY).for_each(|position| ring.write(position));
        // It announced an episode's first two rows, and died in the second.
        ring.lane().announce(CAPACITY + 2);
        ring.row(CAPACITY + 1)[0].store(99, Relaxed);
        let reader = loom::thread::spawn({
            let ring = ring.clone();
            move || ring.read()
        });
        ring.write(CAPACITY);
        reader.join().unwrap();
        assert_eq!(ring.lane().readable(), CAPACITY..CAPACITY + 1);
    });
}

#[test]
#[should_panic(expected = "a torn row was accepted")]
fn publishing_needs_its_release() {
    race::<RELAXED_PUBLISH>();
}

#[test]
#[should_panic(expected = "a torn row was accepted")]
fn reading_the_head_needs_its_acquire() {
    race::<RELAXED_HEAD>();
}

#[test]
#[should_panic(expected = "a torn row was accepted")]
fn announcing_needs_its_fence() {
    race::<NO_WRITER_FENCE>();
}

#[test]
#[should_panic(expected = "a torn row was accepted")]
fn looking_again_needs_its_fence() {
    race::<NO_READER_FENCE>();
}
