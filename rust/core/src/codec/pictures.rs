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
    /// The extent's first pictures as they were encoded, and the `count` that follow them as they came.
    values: Vec<Vec<u8>>,
    pixels: Vec<u8>,
    count: usize,
    stored: Vec<Reference>,
}

impl Pictures {
    pub fn new(codec: Codec, shape: [usize; 3], encoded: Box<dyn Encoder>) -> Pictures {
        Pictures { codec, shape, encoded, values: Vec::new(), pixels: Vec::new(), count: 0, stored: Vec::new() }
    }
}

impl Encoder for Pictures {
    fn append(&mut self, _heap: &mut Vec<u8>, value: &[u8], _written: u64) -> Reference {
        let number = self.values.len() + self.count;
        let staged = Reference { start: number as u64, length: u32::from(!value.is_empty()), base: 0 };
        self.pixels.extend_from_slice(value);
        self.count += staged.length as usize;
        staged
    }

    fn held(&self) -> usize {
        self.pixels.len()
    }

    fn encode(&mut self) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        let (mut values, shape) = (vec![Vec::new(); self.count], self.shape);
        match self.codec {
            Codec::Jpeg(settings) => {
                let tasks = self.pixels.chunks_exact(self.pixels.len() / self.count).zip(&mut values);
                threads::try_each_long(tasks, |(picture, value)| {
                    jpeg::encode(settings, picture, shape).map(|it| *value = it)
                })?;
            }
            Codec::Video(settings) => values = video::library()?.encode(settings, &self.pixels, shape)?,
            Codec::Raw | Codec::Lz4 => unreachable!("those are not for pictures"),
        }
        assert_eq!(values.len(), self.count);
        self.values.append(&mut values);
        (self.pixels, self.count) = (Vec::new(), 0);
        Ok(())
    }

    fn finish(&mut self, heap: &mut Vec<u8>) {
        self.stored = self.values.drain(..).map(|value| self.encoded.append(heap, &value, 0)).collect();
    }

    fn relocate(&self, staged: Reference, offset: u64) -> Reference {
        let stored =
            if staged.length == 0 { Reference { start: 0, ..staged } } else { self.stored[staged.start as usize] };
        Reference { start: stored.start + offset, ..stored }
    }
}
