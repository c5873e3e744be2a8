//! Frames of video. The heap has *groups* of packets that decode by themselves, and a row names a group and a frame in it.
//!
//! Groups are made and read by a [`Library`], which keeps FFmpeg out of this crate. On its way from one store to another, a
//! frame is its number in the group as a `u32`, and then the group unless that is the one of the frame before.

use std::sync::OnceLock;

use super::{Encoder, Reference, append};
use crate::Result;
use crate::error::fail;
use crate::layout::Video;

pub trait Library: Send + Sync {
    /// Calls `take` with each of these frames, which ascend. [`crate::Error::Format`] means that they do not decode.
    fn decode(
        &self,
        group: &[u8],
        frames: &[u32],
        shape: [usize; 3],
        take: &mut (dyn FnMut(u32, &[u8]) + Send),
    ) -> Result<()>;
    /// A frame on its way for each picture.
    fn encode(&self, video: Video, pictures: &[u8], shape: [usize; 3]) -> Result<Vec<Vec<u8>>>;
}

pub static LIBRARY: OnceLock<&'static dyn Library> = OnceLock::new();

pub fn library() -> Result<&'static dyn Library> {
    let Some(&library) = LIBRARY.get() else { fail!(Invalid, "there is no library for video") };
    Ok(library)
}

/// A stored frame on its way. An episode's first brings its group wherever it lies in that.
pub fn on_its_way(group: &[u8], frame: u32, is_first: bool, bytes: &mut Vec<u8>) {
    bytes.extend_from_slice(&frame.to_le_bytes());
    if frame == 0 || is_first {
        bytes.extend_from_slice(group);
    }
}

/// In a staged reference, this marks a start that counts from that of the segment's heap.
const WRITTEN: u64 = 1 << 63;

/// Stores frames that are on their way, with each group once in each episode.
#[derive(Default)]
pub struct Groups {
    group: Vec<u8>,
    stored: Option<Reference>,
}

impl Encoder for Groups {
    fn append(&mut self, heap: &mut Vec<u8>, value: &[u8], _written: u64) -> Reference {
        let Some((frame, group)) = value.split_first_chunk() else { return append(heap, &[]) };
        if !group.is_empty() {
            group.clone_into(&mut self.group);
            self.stored = None;
        }
        Reference { base: u32::from_le_bytes(*frame), ..*self.stored.get_or_insert_with(|| append(heap, &self.group)) }
    }

    fn relocate(&self, staged: Reference, offset: u64) -> Reference {
        Reference {
            start: if staged.start >= WRITTEN { staged.start - WRITTEN } else { staged.start + offset },
            ..staged
        }
    }

    fn written(&mut self, offset: u64) {
        if let Some(stored) = self.stored.as_mut().filter(|stored| stored.start < WRITTEN) {
            stored.start += WRITTEN + offset;
        }
    }

    fn restart(&mut self) {
        self.stored = None;
    }
}
