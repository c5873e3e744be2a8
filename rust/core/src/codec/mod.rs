//! How values are stored in a segment's heap. Each codec has its encoder and its decoder in one file.

pub mod jpeg;
mod lz4;
mod pictures;
pub mod video;

use crate::Result;
use crate::layout::{Codec, Field};

/// Where a value lies in a heap. These are the bytes of a row's reference.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Reference {
    pub start: u64,
    pub length: u32,
    /// How many bytes before `start` its base starts, or 0 if it has none. For video, the frame in its group.
    pub base: u32,
}

/// An encoder refers to no base that lay more than this far back when the value was staged, and a writer stages
/// nothing for longer than half of it. So the distance fits a reference.
pub const FURTHEST_BASE: u64 = 2 << 30;

/// Encodes one env's values of one field, into the heap of an extent that is being staged.
pub trait Encoder: Send {
    /// `written` is the size of the segment's heap so far. The reference counts from the start of `heap`.
    fn append(&mut self, heap: &mut Vec<u8>, value: &[u8], written: u64) -> Reference;

    /// The bytes of values that it has taken, and has not put into the heap yet.
    fn held(&self) -> usize {
        0
    }

    /// Encodes those. After an error it still has them, and can be asked again.
    fn encode(&mut self) -> Result<()> {
        Ok(())
    }

    /// Puts what `encode` has made into the heap, which is about to be written.
    fn finish(&mut self, _heap: &mut Vec<u8>) {}

    /// The reference to store, now that the staged heap is known to lie at `offset` in the segment's.
    fn relocate(&self, staged: Reference, offset: u64) -> Reference {
        Reference { start: staged.start + offset, ..staged }
    }

    /// The staged heap has been written at `offset`, and is empty again.
    fn written(&mut self, _offset: u64) {}

    /// The next value is an episode's first. No value refers to bytes of another episode.
    fn restart(&mut self) {}
}

/// For the values of a field as its layout has them: pictures come encoded if it is variable.
pub fn encoder_of(field: &Field, codec: Codec) -> Box<dyn Encoder> {
    match field.picture_codec().and(field.picture_shape()).filter(|_| !field.variable) {
        Some(shape) => Box::new(pictures::Pictures::new(codec, shape, encoder(codec))),
        None => encoder(codec),
    }
}

pub fn encoder(codec: Codec) -> Box<dyn Encoder> {
    match codec {
        Codec::Raw | Codec::Jpeg(_) => Box::new(Raw),
        Codec::Video(_) => Box::<video::Groups>::default(),
        Codec::Lz4 => Box::<lz4::Lz4>::default(),
    }
}

/// Fills a value of fixed size that is not a picture. `None` if its bytes are damaged.
pub fn decode(codec: Codec, bytes: &[u8], base: &[u8], value: &mut [u8]) -> Option<()> {
    match codec {
        Codec::Raw => (bytes.len() == value.len()).then(|| value.copy_from_slice(bytes)),
        Codec::Lz4 => lz4::decode(bytes, base, value),
        Codec::Jpeg(_) | Codec::Video(_) => None,
    }
}

struct Raw;

impl Encoder for Raw {
    fn append(&mut self, heap: &mut Vec<u8>, value: &[u8], _written: u64) -> Reference {
        append(heap, value)
    }
}

fn append(heap: &mut Vec<u8>, bytes: &[u8]) -> Reference {
    heap.extend_from_slice(bytes);
    Reference { start: (heap.len() - bytes.len()) as u64, length: bytes.len() as u32, base: 0 }
}
