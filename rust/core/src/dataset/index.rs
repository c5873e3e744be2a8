//! A segment's index file: a header with the commit, then records. It defines what exists.
//!
//! Everything here works on bytes and trusts none of them.

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use serde::{Deserialize, Serialize};

use super::name::Name;
use crate::episode::End;

/// The newest format that this library reads, and the one that it writes.
pub const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"ROLLSEG\n";
/// The two copies of the commit, each in a sector of its own.
pub const COMMIT_OFFSETS: [usize; 2] = [512, 1024];
const INHERITED_OFFSET: usize = 1536;
pub const COMMIT_BYTES: usize = size_of::<Commit>();
pub const RECORD_BYTES: usize = size_of::<Record>();
/// Ids stay below this, so that shifting each series past the others cannot overflow.
pub const MAX_ID: u64 = 1 << 48;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Preamble {
    magic: [u8; 8],
    version: u32,
    name: Name,
    uid: u64,
    crc: u32,
    zero: u32,
}

/// How much of each file of a segment counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Commit {
    pub records: u64,
    pub rows: u64,
    pub heap: u64,
    /// The steps that the records add, less those that they trim.
    pub steps: i64,
    /// One more than the highest episode id.
    pub next_id: u64,
    /// Bits: `COST_GIVEN`.
    pub flags: u64,
    pub records_crc: u32,
    crc: u32,
}

impl Commit {
    /// Some step came with a cost.
    pub const COST_GIVEN: u64 = 1;

    pub fn sealed(mut self) -> Commit {
        self.crc = crc32fast::hash(&bytes_of(&self)[..COMMIT_BYTES - 4]);
        self
    }

    pub fn parse(bytes: &[u8]) -> Option<Commit> {
        let commit: Commit = pod_read_unaligned(bytes.get(..COMMIT_BYTES)?);
        commit.is_sound().then_some(commit)
    }

    pub fn is_sound(&self) -> bool {
        *self == self.sealed() && self.next_id <= MAX_ID && self.records <= u32::MAX.into()
    }
}

/// An extent, which is a run of one episode's rows, or a trim, which shortens an episode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    pub id: u64,
    /// An extent's first timestep, or the steps that a trim keeps.
    pub timestep: u64,
    /// Its rows and heap bytes start where the record before ends.
    pub rows_end: u64,
    pub heap_end: u64,
    pub seed: u64,
    /// -1 if none.
    pub task: i64,
    /// The episode's sums, up to the end of this extent.
    pub reward: f64,
    pub cost: f64,
    pub env: u32,
    pub policy: u32,
    pub kind: u8,
    pub end: u8,
    pub flags: u16,
    /// Of its bytes in each data file, then of the record up to here.
    pub crc: u32,
}

impl Record {
    pub const EXTENT: u8 = 0;
    pub const TRIM: u8 = 1;
    pub const HAS_SEED: u16 = 1;
    pub const UNKNOWN_START: u16 = 2;
    pub const NO_FINAL_OBS: u16 = 4;

    pub fn end(&self) -> End {
        End::from_flags(self.end == End::Terminated as u8, self.end == End::Truncated as u8)
    }

    pub fn checksum<'a>(&self, data: impl IntoIterator<Item = &'a [u8]>) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        data.into_iter().for_each(|bytes| crc.update(bytes));
        crc.update(&bytes_of(self)[..RECORD_BYTES - 4]);
        crc.finalize()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct IndexHeader {
    pub uid: u64,
    pub name: Name,
    /// What counts of each earlier attempt at this share, whatever that attempt wrote later.
    pub inherited: Vec<Commit>,
    pub commit: Commit,
    /// One copy of the commit is unreadable.
    pub blemished: bool,
}

/// Where the records of an attempt's index start.
pub fn header_size(attempt: u32) -> usize {
    INHERITED_OFFSET + attempt as usize * COMMIT_BYTES
}

/// The checksum of a header, with its own place and the two commits taken as zeros.
fn header_crc(header: &[u8]) -> u32 {
    let mut bytes = header.to_vec();
    bytes[std::mem::offset_of!(Preamble, crc)..][..4].fill(0);
    COMMIT_OFFSETS.iter().for_each(|&offset| bytes[offset..][..COMMIT_BYTES].fill(0));
    crc32fast::hash(&bytes)
}

impl IndexHeader {
    /// The header of a segment that has committed nothing.
    pub fn blank(uid: u64, name: Name, inherited: &[Commit]) -> Vec<u8> {
        let mut preamble = Preamble { magic: MAGIC, version: VERSION, name, uid, crc: 0, zero: 0 };
        let mut bytes = bytes_of(&preamble).to_vec();
        for offset in COMMIT_OFFSETS {
            bytes.resize(offset, 0);
            bytes.extend_from_slice(bytes_of(&Commit::default().sealed()));
        }
        bytes.resize(INHERITED_OFFSET, 0);
        bytes.extend_from_slice(bytemuck::cast_slice(inherited));
        preamble.crc = header_crc(&bytes);
        bytes[..size_of::<Preamble>()].copy_from_slice(bytes_of(&preamble));
        bytes
    }

    pub fn parse(bytes: &[u8]) -> Result<IndexHeader, String> {
        let short = |size| format!("is truncated: expected a header of {size} bytes, got {}", bytes.len());
        let preamble: Preamble = pod_read_unaligned(bytes.get(..size_of::<Preamble>()).ok_or(short(INHERITED_OFFSET))?);
        let Preamble { magic, version, name, uid, crc, .. } = preamble;
        if magic != MAGIC {
            return Err("is damaged or is no rollstore index: it lacks the magic number".into());
        }
        if version != VERSION {
            return Err(format!("is damaged or too new: expected format version {VERSION}, got {version}"));
        }
        let header = bytes.get(..header_size(name.attempt)).ok_or_else(|| short(header_size(name.attempt)))?;
        let inherited: Option<Vec<Commit>> =
            header[INHERITED_OFFSET..].chunks(COMMIT_BYTES).map(Commit::parse).collect();
        let Some(inherited) = inherited.filter(|_| header_crc(header) == crc) else {
            return Err("is damaged: its header fails its checksum".into());
        };
        let copies = COMMIT_OFFSETS.map(|offset| Commit::parse(&header[offset..]));
        let commit = copies.iter().flatten().max_by_key(|commit| commit.records);
        let commit = *commit.ok_or("is damaged: both copies of its commit fail their checksums")?;
        Ok(IndexHeader { uid, name, inherited, commit, blemished: copies.contains(&None) })
    }
}
