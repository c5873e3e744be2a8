//! Compresses one env's values of one field, each on its own or as its difference from a *base*.
//!
//! Most of a game's frame is the same as a frame from a few seconds ago. Taking that out leaves long runs of zeros,
//! which LZ4 stores in fewer bytes and decodes sooner. A base lies in the heap as it is, so a value still takes one
//! decoding to read.

/// A newer value becomes the base after this many.
const BASE_INTERVAL: usize = 128;
/// A value that the base does not help counts as this many, so that a new scene soon gets a base of its own.
const MISS: usize = 16;
/// Reading a base takes time, so a difference has to save this part of the value's size.
const LEAST_SAVING: usize = 32;

/// Where a value lies in a heap. These are the bytes of a row's reference.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Reference {
    pub start: u64,
    pub length: u32,
    /// How many bytes before `start` its base starts, or 0 if it has none.
    pub base: u32,
}

/// Appends bytes to a heap.
pub fn append(heap: &mut Vec<u8>, bytes: &[u8]) -> Reference {
    heap.extend_from_slice(bytes);
    Reference { start: (heap.len() - bytes.len()) as u64, length: bytes.len() as u32, base: 0 }
}

#[derive(Clone, Default)]
pub struct Packer {
    base: Vec<u8>,
    /// How much of its interval the base has used up.
    age: usize,
    /// Where the base is in the heap. It goes there only once it would have saved as much as it takes.
    stored: Option<usize>,
    forgone: usize,
}

/// Room to work in, which all packers of a writer share.
#[derive(Default)]
pub struct Room {
    alone: Vec<u8>,
    difference: Vec<u8>,
    packed: Vec<u8>,
}

impl Packer {
    /// The heap has been emptied. No value refers to a base in another extent.
    pub fn restart(&mut self) {
        (self.stored, self.forgone) = (None, 0);
    }

    pub fn append(&mut self, heap: &mut Vec<u8>, value: &[u8], room: &mut Room) -> Reference {
        let (alone, least) = (compress(value, &mut room.alone), value.len() / LEAST_SAVING);
        if alone.len() <= 2 * least {
            return append(heap, alone);
        }
        self.age += 1;
        if self.base.is_empty() || self.age > BASE_INTERVAL {
            value.clone_into(&mut self.base);
            (self.age, self.stored, self.forgone) = (0, None, 0);
            return append(heap, alone);
        }
        room.difference.clear();
        room.difference.extend(value.iter().zip(&self.base).map(|(byte, base)| byte ^ base));
        let packed = compress(&room.difference, &mut room.packed);
        if packed.len() + least >= alone.len() {
            self.age += MISS - 1;
            return append(heap, alone);
        }
        self.forgone += alone.len() - packed.len();
        if self.stored.is_none() && self.forgone >= value.len() {
            self.stored = Some(append(heap, &self.base).start as usize);
        }
        match self.stored.and_then(|start| u32::try_from(heap.len() - start).ok()) {
            Some(base) => Reference { base, ..append(heap, packed) },
            None => append(heap, alone),
        }
    }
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
