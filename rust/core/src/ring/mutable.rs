//! Values that are written again after their step was stored.
//!
//! The lane's writer alone writes a row's own value. Later ones go beside it, into the one of two copies that readers
//! are not directed to, and a word then names that copy and the row. So the lane's writer never waits, an update of a
//! row that was overwritten meanwhile is never read, and one that is killed halfway changes nothing.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::view::POSITION_BITS;
use super::writer::{GATE, UPDATES};
use super::{Ring, RingView};
use crate::error::{At, fail};
use crate::layout::Field;
use crate::os::ByteLocks;
use crate::view::{Spot, View};
use crate::{Result, racy};

/// The word has the row's position above this many bits that count the updates. No step's values are at position 0.
const COUNT_BITS: u32 = u64::BITS - POSITION_BITS;

pub struct Slot<'a> {
    word: &'a AtomicU64,
    copies: &'a [AtomicU64],
}

impl Slot<'_> {
    pub fn bytes(field: &Field) -> usize {
        8 + 2 * field.stride()
    }

    fn copy(&self, word: u64) -> &[AtomicU64] {
        &self.copies[word as usize % 2 * (self.copies.len() / 2)..][..self.copies.len() / 2]
    }

    /// Fills `value` and returns true, if the row at `position` has been updated.
    pub fn read(&self, position: u64, value: &mut [u8]) -> bool {
        loop {
            let word = self.word.load(Acquire);
            if word >> COUNT_BITS != position || position == 0 {
                return false;
            }
            racy::load(self.copy(word), value);
            fence(Acquire);
            if self.word.load(Relaxed) == word {
                return true;
            }
        }
    }

    /// Undoes the updates of rows from `position` on.
    pub fn forget_from(&self, position: u64) {
        if self.word.load(Relaxed) >> COUNT_BITS >= position {
            self.word.store(0, Relaxed);
        }
    }

    fn write(&self, position: u64, value: &[u8]) {
        let word = (position << COUNT_BITS) | (self.word.load(Relaxed).wrapping_add(1) % (1 << COUNT_BITS));
        // Whoever still reads this copy, and sees a byte of the new value, also sees that the word has moved on.
        fence(Release);
        racy::write(self.copy(word), value);
        self.word.store(word, Release);
    }
}

impl Ring {
    /// `index` counts the slots of all lanes.
    pub(super) fn updates_of(&self, plane: usize, index: usize) -> Option<Slot<'_>> {
        let bytes = Slot::bytes(&self.layout.fields[self.layout.planes[plane]]);
        let (word, copies) =
            self.backing.words(self.geometry.updates[plane]? + index * bytes, bytes / 8).split_first()?;
        Some(Slot { word, copies })
    }

    /// Updates take turns, with each other and with saving. The lock goes with its holder, also at a kill.
    pub(super) fn lock_updates(&self) -> Result<ByteLocks> {
        let locks = self.backing.locks()?;
        locks.lock(UPDATES).at(&self.backing.path).map(|()| locks)
    }

    /// Gives some steps new values of some fields. Steps that are gone are left out.
    pub fn update(&self, step_ids: &[u64], values: &[(usize, &[u8])]) -> Result<()> {
        let plane_of = |&(field, bytes): &(usize, &[u8])| {
            let plane = self.layout.planes.iter().position(|&own| own == field && self.layout.fields[own].mutable);
            match plane.filter(|_| bytes.len() == step_ids.len() * self.layout.fields[field].size()) {
                Some(plane) => Ok(plane),
                None => fail!(Invalid, "expected a value for each step, of a field that is mutable"),
            }
        };
        let planes = values.iter().map(plane_of).collect::<Result<Vec<_>>>()?;
        let locks = self.lock_updates()?;
        if self.in_file() {
            locks.lock(GATE).and_then(|()| self.backing.mark_dirty()).at(&self.backing.path)?;
        }
        let view: RingView = self.view();
        let spots = step_ids.iter().map(|&id| view.spot(id)).collect::<Result<Vec<_>>>()?;
        for (number, spot) in spots.into_iter().enumerate().filter(|&(_, spot)| view.span(spot, 1).is_some()) {
            let row = Spot { at: spot.at + 1, ..spot };
            for (&plane, &(field, bytes)) in planes.iter().zip(values) {
                let (slot, size) = (self.updates_of(plane, view.slot(row) as usize), self.layout.fields[field].size());
                slot.inspect(|slot| slot.write(row.at, &bytes[number * size..][..size]));
            }
        }
        Ok(())
    }
}
