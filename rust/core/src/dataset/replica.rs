//! Writing a share of a dataset from a machine that cannot see its folder.
//!
//! A [`Receiver`], beside the dataset, begins an attempt at the share. A [`Replica`], on the other machine, is a folder
//! in which an ordinary writer finds the same history. What that writer commits is read from it in *pieces*, for the
//! receiver to append. A piece is the number of its records as a `u64`, the commit that ends with them or else zeros,
//! the records, and then their bytes of each data file in turn.

use std::fs::{self, File, OpenOptions};
use std::path::{Path, PathBuf};

use bytemuck::{bytes_of, pod_collect_to_vec, pod_read_unaligned};

use super::claim::{Claim, check_not_fenced};
use super::committer::{Disk, Files};
use super::index::{COMMIT_BYTES, COMMIT_OFFSETS, Commit, IndexHeader, RECORD_BYTES, Record, header_size};
use super::name::{Name, part_size};
use super::{Description, roster, segment, snapshot};
use crate::error::{At, fail};
use crate::layout::Layout;
use crate::{Error, Result, os};

const PIECE_HEADER: usize = 8 + COMMIT_BYTES;

/// What a replica starts from: the description, and the index of each earlier attempt as far as it counts.
pub struct History {
    pub description: Vec<u8>,
    pub indexes: Vec<Vec<u8>>,
}

/// How much of a segment has been sent, or received.
#[derive(Clone, Copy, Default)]
struct Progress {
    records: u64,
    rows: u64,
    heap: u64,
}

impl Progress {
    fn after(self, record: &Record) -> Progress {
        Progress { records: self.records + 1, rows: record.rows_end, heap: record.heap_end }
    }

    fn size(self, layout: &Layout, part: usize) -> u64 {
        part_size(layout, part, self.rows, self.heap).unwrap_or(u64::MAX)
    }

    fn bytes(self, layout: &Layout, parts: usize) -> u64 {
        (0..parts).fold(self.records * RECORD_BYTES as u64, |sum, part| sum.saturating_add(self.size(layout, part)))
    }

    fn index_size(self, name: Name) -> u64 {
        header_size(name.attempt) as u64 + self.records * RECORD_BYTES as u64
    }
}

impl From<Commit> for Progress {
    fn from(Commit { records, rows, heap, .. }: Commit) -> Progress {
        Progress { records, rows, heap }
    }
}

/// Appends `size` bytes of a file, from `offset` on.
fn read(path: &Path, offset: u64, size: u64, bytes: &mut Vec<u8>) -> Result<()> {
    let start = bytes.len();
    os::read_at(&segment::open(path)?, offset, &mut os::extend_with_zeros(bytes, size as usize)?[start..]).at(path)
}

/// The steps of a share of series 0 that a reader would find now.
pub fn committed_steps(folder: &Path, share: u32) -> Result<i64> {
    let Some(newest) = roster::segments(folder)?.into_iter().rfind(|name| (name.series, name.share) == (0, share))
    else {
        return Ok(0);
    };
    Ok(snapshot::chain(folder, Description::read(folder)?.uid, newest)?.iter().map(|(_, commit)| commit.steps).sum())
}

/// A new attempt at a share of series 0. It keeps no file open, since a driver may have more segments than descriptors.
pub struct Receiver {
    folder: PathBuf,
    description: Description,
    name: Name,
    inherited: Vec<(Name, Commit)>,
    /// The data files, then the index.
    paths: Vec<PathBuf>,
    received: Progress,
    records_crc: crc32fast::Hasher,
}

impl Receiver {
    /// This fences off the earlier attempts.
    pub fn open(folder: &Path, share: u32) -> Result<Receiver> {
        let description = Description::read(folder)?;
        let (name, inherited) = Claim::Share { series: 0, share }.take(folder, description.uid)?;
        let mut paths = name.parts(folder, &description.layout);
        paths.push(name.index(folder));
        Files::open(&paths)?;
        roster::enrol(folder, name)?;
        let (received, records_crc) = Default::default();
        Ok(Receiver { folder: folder.to_owned(), description, name, inherited, paths, received, records_crc })
    }

    pub fn history(&self) -> Result<History> {
        let index = |&(name, commit): &(Name, Commit)| {
            let mut bytes = Vec::new();
            read(&name.index(&self.folder), 0, Progress::from(commit).index_size(name), &mut bytes)?;
            // That attempt may be alive, and have committed more since.
            COMMIT_OFFSETS.iter().for_each(|&at| bytes[at..][..COMMIT_BYTES].copy_from_slice(bytes_of(&commit)));
            Ok(bytes)
        };
        let indexes = self.inherited.iter().map(index).collect::<Result<_>>()?;
        Ok(History { description: self.description.to_bytes(), indexes })
    }

    /// Checks the next piece and makes it durable. A piece that is refused changes nothing.
    pub fn append(&mut self, piece: &[u8]) -> Result<()> {
        self.append_on(&mut Files::open(&self.paths)?, piece)?;
        check_not_fenced(&self.folder, self.name)
    }

    /// As `append`, on a disk that has this segment's files.
    pub fn append_on(&mut self, disk: &mut dyn Disk, piece: &[u8]) -> Result<()> {
        let index = self.paths.len() - 1;
        let Some((files, commit, received, records_crc)) = self.check(piece) else {
            fail!(Format, "a piece for {} arrived damaged and was not stored", self.paths[index].display());
        };
        let offset = |file| match file {
            _ if file == index => self.received.index_size(self.name),
            part => self.received.size(&self.description.layout, part),
        };
        let data = files.into_iter().enumerate().map(|(file, bytes)| (file, offset(file), bytes));
        // Each is durable before the next is touched: the data, the records, and the two copies of the commit.
        for (file, offset, bytes) in data.chain(COMMIT_OFFSETS.map(|offset| (index, offset as u64, commit))) {
            if !bytes.is_empty() {
                disk.write(file, offset, bytes).and_then(|()| disk.sync(file)).at(&self.paths[file])?;
            }
        }
        (self.received, self.records_crc) = (received, records_crc);
        Ok(())
    }

    /// A sound piece's bytes for each file, its commit if it has one, and what has been received with it.
    #[allow(clippy::type_complexity)]
    fn check<'a>(&self, piece: &'a [u8]) -> Option<(Vec<&'a [u8]>, &'a [u8], Progress, crc32fast::Hasher)> {
        let ((header, rest), layout) = (piece.split_at_checked(PIECE_HEADER)?, &self.description.layout);
        let (index, mut rest) =
            rest.split_at_checked(pod_read_unaligned::<usize>(&header[..8]).checked_mul(RECORD_BYTES)?)?;
        let records: Vec<Record> = pod_collect_to_vec(index);
        let within = |progress: Progress, part| {
            progress.size(layout, part).checked_sub(self.received.size(layout, part)).map(|size| size as usize)
        };
        let (last, mut files) = (self.received.after(records.last()?), Vec::new());
        for part in 0..self.paths.len() - 1 {
            files.push(rest.split_off(..within(last, part)?)?);
        }
        let mut received = self.received;
        for record in &records {
            let own = |(part, bytes): (usize, &&'a [u8])| {
                bytes.get(within(received, part)?..within(received.after(record), part)?)
            };
            let data: Vec<_> = files.iter().enumerate().map(own).collect::<Option<_>>()?;
            received = (record.checksum(data) == record.crc).then(|| received.after(record))?;
        }
        let mut records_crc = self.records_crc.clone();
        records_crc.update(index);
        let commit = if header[8..] == [0; COMMIT_BYTES] { &[] } else { &header[8..] };
        let covers = |commit: Commit| {
            (commit.records, commit.rows, commit.heap, commit.records_crc)
                == (received.records, received.rows, received.heap, records_crc.clone().finalize())
        };
        files.push(index);
        let is_sound = rest.is_empty() && (commit.is_empty() || Commit::parse(commit).is_some_and(covers));
        is_sound.then_some((files, commit, received, records_crc))
    }
}

/// Only the indexes of earlier attempts are here: their data files are holes. So are the bytes that have been sent.
pub struct Replica {
    folder: PathBuf,
    description: Description,
    name: Name,
    sent: Progress,
    /// The commit that the pieces under way lead up to.
    goal: Commit,
}

impl Replica {
    /// Fills an empty folder.
    pub fn create(folder: &Path, share: u32, history: &History) -> Result<Replica> {
        let damaged = |reason| Error::Format(format!("what the driver sent {reason}"));
        let description = Description::parse(&history.description).map_err(damaged)?;
        for bytes in &history.indexes {
            let IndexHeader { name, commit, .. } = IndexHeader::parse(bytes).map_err(damaged)?;
            fs::write(name.index(folder), bytes).at(folder)?;
            for (part, path) in name.parts(folder, &description.layout).iter().enumerate() {
                let size = Progress::from(commit).size(&description.layout, part);
                File::create(path).and_then(|file| file.set_len(size)).at(path)?;
            }
        }
        description.write(folder, false)?;
        let name = Name { series: 0, share, attempt: history.indexes.len() as u32 };
        Ok(Replica { folder: folder.to_owned(), description, name, sent: Progress::default(), goal: Commit::default() })
    }

    fn commit(&self) -> Result<Commit> {
        if !self.name.index(&self.folder).exists() {
            return Ok(Commit::default());
        }
        Ok(segment::read_header(&self.folder, self.description.uid, self.name)?.commit)
    }

    /// The bytes that are committed here and not yet sent.
    pub fn backlog(&self) -> Result<u64> {
        let (layout, parts) = (&self.description.layout, self.name.parts(&self.folder, &self.description.layout).len());
        Ok(Progress::from(self.commit()?).bytes(layout, parts) - self.sent.bytes(layout, parts))
    }

    /// The next piece, if anything is committed and not yet sent.
    ///
    /// It is larger than `most` bytes only if it is a single record, which holds about 4 MiB at most, or one step.
    pub fn next_piece(&mut self, most: u64) -> Result<Option<Vec<u8>>> {
        if self.sent.records == self.goal.records {
            self.goal = self.commit()?;
        }
        let (layout, sent) = (&self.description.layout, self.sent);
        let (paths, mut piece) = (self.name.parts(&self.folder, layout), vec![0; PIECE_HEADER]);
        let count @ 1.. = (self.goal.records - sent.records).min((most / RECORD_BYTES as u64).max(1)) else {
            return Ok(None);
        };
        read(&self.name.index(&self.folder), sent.index_size(self.name), count * RECORD_BYTES as u64, &mut piece)?;
        let limit = sent.bytes(layout, paths.len()) + most.saturating_sub(PIECE_HEADER as u64);
        let mut end = sent;
        for record in pod_collect_to_vec::<u8, Record>(&piece[PIECE_HEADER..]) {
            if end.records > sent.records && end.after(&record).bytes(layout, paths.len()) > limit {
                break;
            }
            end = end.after(&record);
        }
        piece.truncate(PIECE_HEADER + (end.records - sent.records) as usize * RECORD_BYTES);
        piece[..8].copy_from_slice(bytes_of(&(end.records - sent.records)));
        if end.records == self.goal.records {
            piece[8..PIECE_HEADER].copy_from_slice(bytes_of(&self.goal));
        }
        for (part, path) in paths.iter().enumerate() {
            read(path, sent.size(layout, part), end.size(layout, part) - sent.size(layout, part), &mut piece)?;
            os::discard(&OpenOptions::new().write(true).open(path).at(path)?, end.size(layout, part));
        }
        self.sent = end;
        Ok(Some(piece))
    }
}
