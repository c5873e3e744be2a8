//! One writer's committed files, mapped.

use std::borrow::Cow;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::index::{self, Commit, IndexHeader, RECORD_BYTES, Record};
use super::name::{Name, part_size};
use super::{Description, roster};
use crate::error::{At, fail};
use crate::os::{self, Map};
use crate::{Error, Result};

pub struct Segment {
    pub name: Name,
    pub commit: Commit,
    /// Added to the ids in its records.
    pub id_base: u64,
    index: Map,
    /// The index's path and identity. While they agree, the other paths are still this segment's too.
    anchor: (PathBuf, os::Identity),
    /// The rows, each plane and the heap.
    pub parts: Vec<Part>,
}

/// The committed bytes of a data file.
pub struct Part {
    path: PathBuf,
    pub size: usize,
    /// Planes are read with system calls where there are too many to map.
    map: Option<Map>,
}

impl Part {
    /// The bytes, or none if they are not mapped.
    #[inline]
    pub fn mapped(&self) -> &[u8] {
        self.map.as_deref().unwrap_or_default()
    }
}

pub fn open(path: &Path) -> Result<File> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => fail!(Format, "{} is missing", path.display()),
        file => file.at(path),
    }
}

/// Opens a file that must have `size` bytes.
fn open_with(path: &Path, size: Option<u64>) -> Result<(File, usize)> {
    let file = open(path)?;
    let found = file.metadata().at(path)?.len();
    let Some(size) = size.filter(|&size| size <= found) else {
        let size = size.map_or("more than 2^64".into(), |size| size.to_string());
        fail!(Format, "{} is truncated: expected {size} bytes, got {found}", path.display());
    };
    Ok((file, size as usize))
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
    pub fn open(
        folder: &Path,
        description: &Description,
        (name, commit): (Name, Commit),
        id_base: u64,
        map_planes: bool,
    ) -> Result<Segment> {
        let (path, layout) = (name.index(folder), &description.layout);
        let index_size = index::header_size(name.attempt) as u64 + commit.records * RECORD_BYTES as u64;
        let (file, size) = open_with(&path, Some(index_size))?;
        let (index, identity) = (Map::new(&file, size).at(&path)?, os::identity(&file).at(&path)?);
        let part = |(part, path): (usize, PathBuf)| {
            let (file, size) = open_with(&path, part_size(layout, part, commit.rows, commit.heap))?;
            let wanted = map_planes || !(1..=layout.planes.len()).contains(&part);
            let map = wanted.then(|| Map::new(&file, size)).transpose().at(&path)?;
            // Read-ahead around a random row is nearly all waste. Readers that want more ask for it.
            map.iter().for_each(Map::expect_random_access);
            Ok(Part { path, size, map })
        };
        let parts = name.parts(folder, layout).into_iter().enumerate().map(part).collect::<Result<_>>()?;
        Ok(Segment { name, commit, id_base, index, anchor: (path, identity), parts })
    }

    /// Opens a data file again.
    pub fn reopen(&self, part: usize) -> Result<File> {
        let (Part { path, size, .. }, (index, identity)) = (&self.parts[part], &self.anchor);
        let opened = open_with(path, Some(*size as u64));
        if !os::names(index, *identity) {
            fail!(Format, "{} was replaced or removed after it was opened", os::folder_of(path).display());
        }
        opened.map(|(file, _)| file)
    }

    /// Some bytes of a data file, or `None` if it does not have them.
    #[inline]
    pub fn read(&self, part: usize, range: Range<usize>) -> Result<Option<Cow<'_, [u8]>>> {
        let Part { path, size, map } = &self.parts[part];
        if map.is_some() || range.start > range.end || range.end > *size {
            return Ok(self.parts[part].mapped().get(range).map(Cow::Borrowed));
        }
        let mut bytes = Vec::new();
        os::read_at(&self.reopen(part)?, range.start as u64, os::extend_with_zeros(&mut bytes, range.len())?)
            .at(path)?;
        Ok(Some(Cow::Owned(bytes)))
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
