//! One writer's committed files, mapped.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use memmap2::{Advice, Mmap, MmapOptions};

use super::index::{self, Commit, IndexHeader, RECORD_BYTES, Record};
use super::name::{Name, part_size};
use super::{Description, roster};
use crate::error::{At, fail};
use crate::{Error, Result};

pub struct Segment {
    pub name: Name,
    pub commit: Commit,
    /// Added to the ids in its records.
    pub id_base: u64,
    index: Mmap,
    /// The committed bytes of the rows, each plane and the heap.
    pub parts: Vec<Mmap>,
}

fn open(path: &Path) -> Result<File> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => fail!(Format, "{} is missing", path.display()),
        file => file.at(path),
    }
}

/// Maps the first `size` bytes of a file, which must have them: touching a page beyond its end is a bus error.
fn map(path: &Path, size: Option<u64>) -> Result<Mmap> {
    let file = open(path)?;
    let found = file.metadata().at(path)?.len();
    let Some(size) = size.filter(|&size| size <= found) else {
        let size = size.map_or("more than 2^64".into(), |size| size.to_string());
        fail!(Format, "{} is truncated: expected {size} bytes, got {found}", path.display());
    };
    // SAFETY: committed bytes never change, but for the commit in an index's header, which is not read through here.
    unsafe { MmapOptions::new().len(size as usize).map(&file) }.at(path)
}

pub fn read_header(folder: &Path, uid: u64, name: Name) -> Result<IndexHeader> {
    let path = name.index(folder);
    let size = index::header_size(name.attempt.min(roster::MAX_SEGMENTS as u32));
    let read = || {
        let mut bytes = Vec::with_capacity(size);
        open(&path)?.take(size as u64).read_to_end(&mut bytes).at(&path)?;
        IndexHeader::parse(&bytes).map_err(|reason| Error::Format(format!("{} {reason}", path.display())))
    };
    // A read that races with a live writer's commit can see it torn; the next read will not.
    let header = read().ok().filter(|header| !header.blemished).map_or_else(read, Ok)?;
    if (header.uid, header.name) != (uid, name) {
        fail!(Format, "{} belongs to another dataset, or was renamed: use rs.save to merge datasets", path.display());
    }
    Ok(header)
}

impl Segment {
    /// Maps what `commit` covers. It has at least one record.
    pub fn open(folder: &Path, description: &Description, name: Name, commit: Commit, id_base: u64) -> Result<Segment> {
        let index_size = index::header_size(name.attempt) as u64 + commit.records * RECORD_BYTES as u64;
        let index = map(&name.index(folder), Some(index_size))?;
        let mut parts = Vec::new();
        for (part, path) in name.parts(folder, &description.layout).iter().enumerate() {
            let map = map(path, part_size(&description.layout, part, commit.rows, commit.heap))?;
            // Read-ahead around a random row is nearly all waste. Readers that want more ask for it.
            map.advise(Advice::Random).at(path)?;
            parts.push(map);
        }
        Ok(Segment { name, commit, id_base, index, parts })
    }

    pub fn records(&self) -> &[Record] {
        bytemuck::cast_slice(&self.index[index::header_size(self.name.attempt)..])
    }

    pub fn records_are_intact(&self) -> bool {
        crc32fast::hash(bytemuck::cast_slice(self.records())) == self.commit.records_crc
    }

    /// Where record `number`'s rows and heap bytes start.
    pub fn start_of(&self, number: usize) -> (u64, u64) {
        number
            .checked_sub(1)
            .map_or((0, 0), |before| (self.records()[before].rows_end, self.records()[before].heap_end))
    }
}
