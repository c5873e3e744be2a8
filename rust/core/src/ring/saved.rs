//! A ring's contents in a file of their own, with a checksum. `docs/format.md` gives its bytes.
//!
//! It holds the parts of the ring's memory that are in use. Writers may go on while they are copied: a lane is then
//! saved as it would be if its writer had been killed, without the oldest rows that it overwrote meanwhile.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use super::geometry::{CONTROL_WORDS, RECORD_WORDS};
use super::mutable::Slot;
use super::{Ring, file};
use crate::error::{At, fail};
use crate::{Error, Result, os, racy};

const MAGIC: u64 = u64::from_le_bytes(*b"ROLLSAVE");
const VERSION: u64 = 1;
const CHUNK_BYTES: usize = 1 << 20;
const MAX_ARGUMENTS_BYTES: u64 = 64 << 20;
/// In place of an offset, this marks a piece of the values that a buffer keeps outside its ring.
const OUTSIDE: usize = 1;
const MAX_OUTSIDE_BYTES: usize = 16 << 20;

struct Output<'a, F> {
    ring: &'a Ring,
    file: &'a File,
    pending: Vec<u8>,
    written: u64,
    crc: crc32fast::Hasher,
    go_on: F,
}

impl<F: FnMut() -> bool> Output<'_, F> {
    fn words(&mut self, words: &[u64]) {
        self.pending.extend_from_slice(bytemuck::cast_slice(words));
    }

    /// Some bytes of the ring, as they are now.
    fn part(&mut self, offset: usize, size: usize) -> io::Result<()> {
        self.words(&[offset as u64, size as u64]);
        for start in (offset..offset + size).step_by(CHUNK_BYTES) {
            let (size, before) = (CHUNK_BYTES.min(offset + size - start), self.pending.len());
            self.pending.resize(before + size, 0);
            racy::load(self.ring.backing.words(start, size / 8), &mut self.pending[before..]);
            if self.pending.len() >= CHUNK_BYTES {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.crc.update(&self.pending);
        os::write_at(self.file, self.written, &self.pending)?;
        os::start_writeback(self.file, self.written, self.pending.len());
        self.written += self.pending.len() as u64;
        self.pending.clear();
        if (self.go_on)() { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
    }

    /// The items at some positions of a circle of `count`, which starts at `start`.
    fn circle(&mut self, start: usize, size: usize, count: u64, positions: Range<u64>) -> io::Result<()> {
        let (first, length) = (positions.start % count, positions.end - positions.start);
        for (slot, items) in [(first, length.min(count - first)), (0, length.saturating_sub(count - first))] {
            if items > 0 {
                self.part(start + slot as usize * size, items as usize * size)?;
            }
        }
        Ok(())
    }

    fn lane(&mut self, track: usize) -> io::Result<()> {
        let Ring { layout, geometry, backing, .. } = self.ring;
        let (lane, control, capacity) = (self.ring.lane(track), self.ring.control(track), geometry.capacity);
        let (oldest, head, cut_at) =
            (lane.state.oldest, lane.state.head, if lane.state.cut { lane.state.head } else { 0 });
        let (ordinals, floor) = (lane.ordinals(oldest), control.floor.load(Relaxed).min(head.saturating_sub(1)));
        let table = geometry.table + track * geometry.records as usize * RECORD_WORDS * 8;
        // A record that a newer episode has replaced meanwhile is left out, as its rows are.
        for ordinal in ordinals.clone() {
            let record: [u64; RECORD_WORDS] =
                std::array::from_fn(|at| self.ring.record(track, ordinal)[at].load(Relaxed));
            if record[0] < head {
                self.words(&[(table + (ordinal % geometry.records) as usize * RECORD_WORDS * 8) as u64, 40]);
                self.words(&record);
            }
            if self.pending.len() >= CHUNK_BYTES {
                self.flush()?;
            }
        }
        let mut ends = Vec::new();
        for heap in &geometry.heaps {
            let words: Vec<u64> =
                backing.words(heap.table_of(track), 1 + heap.blocks).iter().map(|word| word.load(Relaxed)).collect();
            self.words(&[heap.table_of(track) as u64, 8 * words.len() as u64]);
            self.words(&words);
            let used = (0..heap.blocks).filter(|&block| words[1 + block] > oldest);
            ends.extend(used.map(|block| (words[1 + block], heap.block_of(track, block), heap.block_size)));
        }
        ends.sort_unstable();
        let mut regions = vec![(geometry.rows, layout.row_size)];
        for (plane, field) in layout.planes.iter().map(|&field| &layout.fields[field]).enumerate() {
            regions.push((geometry.planes[plane], field.stride()));
            regions.extend(geometry.updates[plane].map(|start| (start, Slot::bytes(field))));
        }
        // From the oldest on, which is the way that the writer goes.
        let (mut lost, mut blocks) = (control.lane.intact_from(), ends.into_iter().peekable());
        let step = CHUNK_BYTES.div_ceil(layout.bytes_per_row()).min(4096);
        for first in (oldest..head).step_by(step) {
            let end = head.min(first + step as u64);
            for &(start, size) in &regions {
                self.circle(start + track * capacity as usize * size, size, capacity, first..end)?;
            }
            lost = Some(control.lane.intact_from())
                .filter(|&intact| intact > first)
                .map_or(lost, |it| it.min(end).max(lost));
            while let Some((last, start, size)) = blocks.next_if(|&(last, ..)| last <= end || end == head) {
                self.part(start, size)?;
                lost = if control.lane.intact_from() >= last { lost.max(last) } else { lost };
            }
        }
        let announced = if lost > oldest.min(head.saturating_sub(capacity)) { lost.min(head) + capacity } else { head };
        let offset = (geometry.control + track * CONTROL_WORDS * 8) as u64;
        self.words(&[offset, 48, announced.max(head), head, floor, ordinals.end, cut_at, head]);
        Ok(())
    }
}

impl Ring {
    /// Replaces any earlier save at `path`, all at once. `arguments` come back from [`Saved::open`].
    ///
    /// `outside` gives pieces that are saved with the ring, until one is empty.
    pub fn save(
        &self,
        path: &Path,
        arguments: &str,
        mut outside: impl FnMut() -> io::Result<Vec<u8>>,
        go_on: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut magic = [0; 8];
        let is_save = File::open(path).and_then(|file| os::read_at(&file, 0, &mut magic)).is_ok();
        if path.exists() && !(is_save && magic == MAGIC.to_le_bytes()) {
            let reason = "it exists and is not a saved buffer, so it is left alone";
            return Err(Error::Io { path: path.into(), source: io::Error::new(ErrorKind::AlreadyExists, reason) });
        }
        let _updates = self.layout.fields.iter().any(|field| field.mutable).then(|| self.lock_updates()).transpose()?;
        let write = |file: &File| {
            let mut output =
                Output { ring: self, file, pending: Vec::new(), written: 0, crc: Default::default(), go_on };
            let checks = [crc32fast::hash(arguments.as_bytes()), self.description_crc].map(u64::from);
            output.words(&[MAGIC, VERSION, arguments.len() as u64, checks[0], checks[1]]);
            output.pending.extend_from_slice(arguments.as_bytes());
            (0..self.lanes()).try_for_each(|lane| output.lane(lane))?;
            while let Some(piece) = Some(outside()?).filter(|piece| !piece.is_empty()) {
                output.words(&[OUTSIDE as u64, piece.len() as u64]);
                output.pending.extend_from_slice(&piece);
                output.flush()?;
            }
            let header = self.backing.saved_words();
            output.words(&[file::SAVED_OFFSET as u64, 8 * header.len() as u64]);
            output.words(&header);
            output.words(&[0, 0]);
            output.flush()?;
            os::write_at(file, output.written, &output.crc.finalize().to_le_bytes())
        };
        os::replace_with(path, write).at(path)
    }
}

/// A file that [`Ring::save`] wrote, read up to the end of its arguments.
pub struct Saved<'a> {
    path: &'a Path,
    reader: BufReader<File>,
    crc: crc32fast::Hasher,
    description_crc: u64,
    pub arguments: String,
}

impl<'a> Saved<'a> {
    pub fn open(path: &'a Path) -> Result<Saved<'a>> {
        let (reader, crc) = (BufReader::with_capacity(1 << 16, File::open(path).at(path)?), Default::default());
        let mut saved = Saved { path, reader, crc, description_crc: 0, arguments: String::new() };
        if !saved.words().is_ok_and(|[magic]| magic == MAGIC) {
            fail!(Format, "{} is not a file that buffer.save wrote", path.display());
        }
        let [version, length, crc, description_crc] = saved.words()?;
        if version != VERSION {
            fail!(Format, "{} has format version {version}, not the {VERSION} read here", path.display());
        }
        let mut arguments = vec![0; length.min(MAX_ARGUMENTS_BYTES) as usize];
        saved.read(&mut arguments)?;
        let is_whole = u64::from(crc32fast::hash(&arguments)) == crc;
        saved.arguments = String::from_utf8(arguments).ok().filter(|_| is_whole).ok_or_else(|| saved.damaged())?;
        Ok(Saved { description_crc, ..saved })
    }

    fn damaged(&self) -> Error {
        Error::Format(format!("{} is damaged, or was cut short", self.path.display()))
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self.reader.read_exact(bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(self.damaged()),
            read => read.at(self.path).map(|()| self.crc.update(bytes)),
        }
    }

    fn words<const N: usize>(&mut self) -> Result<[u64; N]> {
        let mut words = [0; N];
        self.read(bytemuck::cast_slice_mut(&mut words)).map(|()| words)
    }

    /// Fills a ring that is new. After an error, that ring is of no use.
    pub fn load_into(
        mut self,
        ring: &Ring,
        mut outside: impl FnMut(&[u8]) -> io::Result<()>,
        mut go_on: impl FnMut() -> bool,
    ) -> Result<()> {
        let (Ring { geometry, backing, .. }, mut chunk) = (ring, vec![0; CHUNK_BYTES]);
        if self.description_crc != u64::from(ring.description_crc) {
            return Err(self.damaged());
        }
        backing.mark_dirty().at(&backing.path)?;
        let (header, mut since) = ((file::SAVED_OFFSET, 8 * backing.saved_words().len()), 0);
        while let [offset @ (1..), size] = self.words()?.map(|word| word as usize) {
            if offset == OUTSIDE && size <= MAX_OUTSIDE_BYTES {
                let mut piece = vec![0; size];
                self.read(&mut piece)?;
                outside(&piece).at(self.path)?;
                continue;
            }
            let is_inside = offset >= geometry.control && offset.saturating_add(size) <= geometry.size;
            if !(is_inside || (offset, size) == header) || (offset | size) % 8 != 0 {
                return Err(self.damaged());
            }
            for start in (offset..offset + size).step_by(CHUNK_BYTES) {
                let chunk = &mut chunk[..CHUNK_BYTES.min(offset + size - start)];
                self.read(chunk)?;
                racy::write(backing.words(start, chunk.len() / 8), chunk);
                if start >= geometry.rows && chunk.len() >= 1 << 16 && start < geometry.dense_size {
                    backing.make_huge(start);
                }
                since += chunk.len();
                if since >= CHUNK_BYTES && std::mem::take(&mut since) > 0 && !go_on() {
                    return Err(Error::Io { path: self.path.into(), source: ErrorKind::Interrupted.into() });
                }
            }
        }
        let (expected, mut stored) = (self.crc.clone().finalize(), [0; 4]);
        self.read(&mut stored)?;
        if stored != expected.to_le_bytes() {
            return Err(self.damaged());
        }
        backing.mark_clean().at(&backing.path)
    }
}
