//! Compresses one env's values of one field, each on its own or as its difference from a *base*.
//!
//! Most of a game's frame is the same as a frame from a few seconds ago. Taking that out leaves long runs of zeros,
//! which LZ4 stores in fewer bytes and decodes sooner. A base lies in the heap as it is, so a value still takes one
//! decoding to read.

use std::cell::RefCell;

use super::{Encoder, FURTHEST_BASE, Reference, append};

/// A newer value becomes the base after this many.
const BASE_INTERVAL: usize = 128;
/// A value that the base does not help counts as this many, so that a new scene soon gets a base of its own.
const MISS: usize = 16;
/// Reading a base takes time, so a difference has to save this part of the value's size.
const LEAST_SAVING: usize = 32;

/// In a staged reference, this stands for the base in an earlier extent.
const EARLIER: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
enum Stored {
    /// A base goes into the heap only once it would have saved as much as it takes.
    #[default]
    NotYet,
    Staged(usize),
    Written,
}

#[derive(Default)]
pub struct Lz4 {
    base: Vec<u8>,
    /// How much of its interval the base has used up.
    age: usize,
    stored: Stored,
    forgone: usize,
    /// Where the newest base of the earlier extents lies in the segment's heap.
    earlier: u64,
}

thread_local! {
    /// A value compressed alone, its difference from the base, and that compressed.
    static ROOM: RefCell<[Vec<u8>; 3]> = RefCell::default();
}

impl Lz4 {
    fn append_in(&mut self, heap: &mut Vec<u8>, value: &[u8], room: &mut [Vec<u8>; 3]) -> Reference {
        let [alone, difference, packed] = room;
        let (alone, least) = (compress(value, alone), value.len() / LEAST_SAVING);
        if alone.len() <= 2 * least {
            return append(heap, alone);
        }
        self.age += 1;
        if self.base.is_empty() || self.age > BASE_INTERVAL {
            value.clone_into(&mut self.base);
            self.age = 0;
            self.restart();
            return append(heap, alone);
        }
        difference.clear();
        difference.extend(value.iter().zip(&self.base).map(|(byte, base)| byte ^ base));
        let packed = compress(difference, packed);
        if packed.len() + least >= alone.len() {
            self.age += MISS - 1;
            return append(heap, alone);
        }
        self.forgone += alone.len() - packed.len();
        if matches!(self.stored, Stored::NotYet) && self.forgone >= value.len() {
            self.stored = Stored::Staged(append(heap, &self.base).start as usize);
        }
        let base = match self.stored {
            Stored::NotYet => None,
            Stored::Staged(start) => u32::try_from(heap.len() - start).ok().filter(|&base| base != EARLIER),
            Stored::Written => Some(EARLIER),
        };
        match base {
            Some(base) => Reference { base, ..append(heap, packed) },
            None => append(heap, alone),
        }
    }
}

impl Encoder for Lz4 {
    fn append(&mut self, heap: &mut Vec<u8>, value: &[u8], written: u64) -> Reference {
        if matches!(self.stored, Stored::Written) && written - self.earlier > FURTHEST_BASE {
            self.restart();
        }
        ROOM.with_borrow_mut(|room| self.append_in(heap, value, room))
    }

    fn relocate(&self, staged: Reference, offset: u64) -> Reference {
        let start = staged.start + offset;
        let distance = || u32::try_from(start - self.earlier).expect("see FURTHEST_BASE");
        Reference { start, base: if staged.base == EARLIER { distance() } else { staged.base }, ..staged }
    }

    fn written(&mut self, offset: u64) {
        if let Stored::Staged(start) = self.stored {
            (self.stored, self.earlier) = (Stored::Written, offset + start as u64);
        }
    }

    fn restart(&mut self) {
        (self.stored, self.forgone) = (Stored::NotYet, 0);
    }
}

/// No bytes are zeros, as many as the value has are the value itself, and any others are an LZ4 block.
pub fn decode(bytes: &[u8], base: &[u8], value: &mut [u8]) -> Option<()> {
    if bytes.is_empty() {
        value.fill(0);
    } else if bytes.len() == value.len() {
        value.copy_from_slice(bytes);
    } else if lz4::block::decompress_to_buffer(bytes, Some(value.len() as i32), value).ok()? != value.len() {
        return None;
    }
    value.iter_mut().zip(base).for_each(|(byte, base)| *byte ^= base);
    Some(())
}

/// A value that LZ4 does not shorten is kept as it is, which its length shows.
fn compress<'a>(value: &'a [u8], packed: &'a mut Vec<u8>) -> &'a [u8] {
    // With no more room than the value takes, compression gives up where it would not pay.
    packed.resize(packed.len().max(value.len()), 0);
    match lz4::block::compress_to_buffer(value, None, false, &mut packed[..value.len()]) {
        Ok(size) if size < value.len() => &packed[..size],
        _ => value,
    }
}
