//! Keeps an extent's pictures, and encodes them together: JPEG on all cores, and video as one stream.

use super::{Encoder, Reference, jpeg, video};
use crate::Result;
use crate::layout::Codec;
use crate::os::threads;

/// A staged reference has the number of a picture as its start, and 1 as its length; or 0 for a value of zeros.
pub struct Pictures {
    codec: Codec,
    shape: [usize; 3],
    /// What stores them once they are encoded.
    encoded: Box<dyn Encoder>,
    pixels: Vec<u8>,
    count: usize,
    stored: Vec<Reference>,
}

impl Pictures {
    pub fn new(codec: Codec, shape: [usize; 3], encoded: Box<dyn Encoder>) -> Pictures {
        Pictures { codec, shape, encoded, pixels: Vec::new(), count: 0, stored: Vec::new() }
    }
}

impl Encoder for Pictures {
    fn append(&mut self, _heap: &mut Vec<u8>, value: &[u8], _written: u64) -> Reference {
        let staged = Reference { start: self.count as u64, length: u32::from(!value.is_empty()), base: 0 };
        self.pixels.extend_from_slice(value);
        self.count += staged.length as usize;
        staged
    }

    fn held(&self) -> usize {
        self.pixels.len()
    }

    fn finish(&mut self, heap: &mut Vec<u8>) -> Result<()> {
        let (pixels, count @ 1..) = (std::mem::take(&mut self.pixels), std::mem::take(&mut self.count)) else {
            return Ok(());
        };
        let (mut values, shape) = (vec![Vec::new(); count], self.shape);
        match self.codec {
            Codec::Jpeg(settings) => {
                let tasks = pixels.chunks_exact(pixels.len() / count).zip(&mut values);
                threads::try_each_long(tasks, |(picture, value)| {
                    jpeg::encode(settings, picture, shape).map(|it| *value = it)
                })?;
            }
            Codec::Video(settings) => values = video::library()?.encode(settings, &pixels, shape)?,
            Codec::Raw | Codec::Lz4 => unreachable!("those are not for pictures"),
        }
        assert_eq!(values.len(), count);
        self.stored = values.iter().map(|value| self.encoded.append(heap, value, 0)).collect();
        Ok(())
    }

    fn relocate(&self, staged: Reference, offset: u64) -> Reference {
        let stored =
            if staged.length == 0 { Reference { start: 0, ..staged } } else { self.stored[staged.start as usize] };
        Reference { start: stored.start + offset, ..stored }
    }
}
