//! Files that are added to a dataset after its steps. `docs/format.md` gives their bytes.
//!
//! One has a slot for each row of the segments that it lists, and then a heap. With no segments it is just a heap.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};

use super::name::Name;
use super::{Dataset, segment};
use crate::error::{At, fail};
use crate::os::{self, Map};
use crate::view::View;
use crate::{Error, Result};

const MAGIC: [u8; 8] = *b"rsannot1";
const CRC_BYTES: usize = 4;
/// A text's slot has its offset in the heap and its length.
pub const TEXT_SLOT: usize = 16;
/// So many distinct texts are remembered, so that one that is repeated is stored once.
const REMEMBERED_TEXTS: usize = 1 << 12;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    slot_size: u64,
    segments: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Covered {
    name: Name,
    zero: u32,
    rows: u64,
}

/// Where the slots of each segment are in the file, and where the heap starts.
fn places(slot_size: u64, covered: &[Covered]) -> Option<(HashMap<Name, Range<usize>>, usize)> {
    let (mut places, mut end) = (HashMap::new(), size_of::<Header>() + size_of_val(covered));
    for segment in covered {
        let start = end;
        end = end.checked_add(segment.rows.checked_mul(slot_size)?.try_into().ok()?)?;
        places.insert(segment.name, start..end);
    }
    Some((places, end))
}

pub struct Annotation {
    path: PathBuf,
    map: Map,
    pub slot_size: usize,
    slots: HashMap<Name, Range<usize>>,
    heap: Range<usize>,
}

const HEAP_ONLY: Header = Header { magic: MAGIC, slot_size: 0, segments: 0 };

impl Annotation {
    pub fn open(path: &Path) -> Result<Annotation> {
        let file = File::open(path).at(path)?;
        let size = file.metadata().at(path)?.len() as usize;
        let damaged = || Error::Format(format!("{} is damaged, or was cut short", path.display()));
        let end = size.checked_sub(CRC_BYTES).filter(|&end| end >= size_of::<Header>()).ok_or_else(damaged)?;
        let map = Map::new(&file, size).at(path)?;
        let (header, rest) = map[..end].split_at(size_of::<Header>());
        let Header { magic, slot_size, segments } = pod_read_unaligned(header);
        let covered: Vec<Covered> =
            rest.chunks_exact(size_of::<Covered>()).take(segments as usize).map(pod_read_unaligned).collect();
        let is_whole = |&(_, heap): &(_, usize)| magic == MAGIC && covered.len() as u64 == segments && heap <= end;
        let (slots, heap) = places(slot_size, &covered).filter(is_whole).ok_or_else(damaged)?;
        Ok(Annotation { path: path.into(), map, slot_size: slot_size as usize, slots, heap: heap..end })
    }

    /// The slots of a segment's first rows.
    pub(super) fn slots_of(&self, segment: Name) -> Range<usize> {
        self.slots.get(&segment).cloned().unwrap_or_default()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.map
    }

    pub fn heap(&self) -> &[u8] {
        &self.map[self.heap.clone()]
    }

    pub(super) fn text(&self, slot: &[u8]) -> Option<&[u8]> {
        let [start, length]: [u64; 2] = pod_read_unaligned(slot);
        self.heap().get(start as usize..)?.get(..length as usize)
    }

    pub fn verify(&self) -> Result<()> {
        let (content, stored) = self.map.split_at(self.heap.end);
        if crc32fast::hash(content).to_le_bytes() != stored {
            fail!(Format, "{} is damaged: it fails its checksum", self.path.display());
        }
        Ok(())
    }

    /// What `publish` wrote. It is not mapped, since Windows would not let another process replace it meanwhile.
    pub fn read(path: &Path) -> Result<Vec<u8>> {
        let bytes = std::fs::read(path).at(path)?;
        let checked = bytes.split_last_chunk().filter(|&(content, crc)| crc32fast::hash(content).to_le_bytes() == *crc);
        match checked.and_then(|(content, _)| content.strip_prefix(bytes_of(&HEAP_ONLY))) {
            Some(heap) => Ok(heap.into()),
            None => fail!(Format, "{} is damaged, or was cut short: it fails its checksum", path.display()),
        }
    }

    /// Writes a file that is just a heap. It appears whole or not at all, in the place of any other.
    pub fn publish(path: &Path, heap: &[u8]) -> Result<()> {
        let mut bytes = [bytes_of(&HEAP_ONLY), heap].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        os::publish(path, &bytes, true).at(path)
    }
}

/// Writes one field's values for steps of a dataset. The slots of all other rows are zeros.
pub struct AnnotationWriter {
    path: PathBuf,
    file: File,
    slot_size: usize,
    slots: HashMap<Name, Range<usize>>,
    heap: Range<usize>,
    texts: HashMap<String, [u64; 2]>,
}

impl AnnotationWriter {
    pub fn create(path: &Path, dataset: &Dataset, slot_size: usize) -> Result<AnnotationWriter> {
        let of = |segment: &segment::Segment| Covered { name: segment.name, zero: 0, rows: segment.commit.rows };
        let covered: Vec<Covered> = dataset.snapshot().segments.iter().map(of).collect();
        let Some((slots, heap)) = places(slot_size as u64, &covered) else {
            fail!(Invalid, "expected values of a size that a file can hold, got {slot_size} bytes a step")
        };
        let header = Header { magic: MAGIC, slot_size: slot_size as u64, segments: covered.len() as u64 };
        let file = File::options().read(true).write(true).create_new(true).open(path).at(path)?;
        os::write_at(&file, 0, &[bytes_of(&header), bytemuck::cast_slice(&covered)].concat()).at(path)?;
        Ok(AnnotationWriter { path: path.into(), file, slot_size, slots, heap: heap..heap, texts: HashMap::new() })
    }

    /// Takes the values of `count` steps from the one at position `first`.
    pub fn write(&mut self, dataset: &Dataset, first: u64, count: u64, mut values: &[u8]) -> Result<()> {
        if values.len() as u64 != count * self.slot_size as u64 || first + count > dataset.steps() {
            fail!(Invalid, "expected {count} values of {} bytes, for steps that exist", self.slot_size);
        }
        let (mut step, mut runs) = (first, Vec::new());
        while step < first + count {
            let spot = dataset.step(step);
            let end = dataset.extent(spot.track).end.min(spot.at + 1 + first + count - step);
            dataset.runs(spot.track, spot.at + 1..end, |run| {
                runs.extend(run.rows().next().map(|row| (dataset.place_of(row), run.rows().len())));
            });
            step += end - spot.at - 1;
        }
        for ((segment, row), rows) in runs {
            let own;
            (own, values) = values.split_at(rows * self.slot_size);
            let Some(slots) = self.slots.get(&segment) else {
                fail!(Invalid, "expected the dataset that it began with")
            };
            os::write_at(&self.file, (slots.start + row * self.slot_size) as u64, own).at(&self.path)?;
        }
        Ok(())
    }

    pub fn write_texts(&mut self, dataset: &Dataset, first: u64, texts: Vec<String>) -> Result<()> {
        let (count, mut slots) = (texts.len() as u64, Vec::new());
        for text in texts {
            if !self.texts.contains_key(&text) {
                if self.texts.len() == REMEMBERED_TEXTS {
                    self.texts.clear();
                }
                os::write_at(&self.file, self.heap.end as u64, text.as_bytes()).at(&self.path)?;
                self.texts.insert(text.clone(), [self.heap.len() as u64, text.len() as u64]);
                self.heap.end += text.len();
            }
            slots.push(self.texts[&text]);
        }
        self.write(dataset, first, count, bytemuck::cast_slice(&slots))
    }

    /// Adds the checksum, and makes the file durable.
    pub fn finish(&mut self) -> Result<()> {
        let (mut crc, mut piece, end) = (crc32fast::Hasher::new(), vec![0; 1 << 20], self.heap.end);
        let mut finish = || {
            self.file.set_len(end as u64)?;
            for start in (0..end).step_by(piece.len()) {
                let piece = &mut piece[..(end - start).min(1 << 20)];
                os::read_at(&self.file, start as u64, piece)?;
                crc.update(piece);
            }
            os::write_at(&self.file, end as u64, &crc.clone().finalize().to_le_bytes())?;
            os::sync_data(&self.file)
        };
        finish().at(&self.path)
    }
}
