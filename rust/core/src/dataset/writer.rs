//! Writes one segment: stages each env's open episode, and appends it as an extent when it ends.

use std::io::ErrorKind;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::committer::{Committer, Disk, Files};
use super::index::{self, Commit, IndexHeader, MAX_ID, Record};
use super::name::Name;
use super::packing::{self, Packer, Room};
use super::{Dataset, Description, Snapshot, roster, snapshot};
use crate::episode::{End, Tag};
use crate::error::{At, fail};
use crate::intake::Sink;
use crate::layout::{Codec, HEAP_REF_BYTES, Header, Layout, Place};
use crate::{Result, os, racy};

/// Open episodes go out as extents that continue once they take this much together, or `EXTENT` alone.
const BUDGET: usize = 32 << 20;
const EXTENT: usize = 4 << 20;

/// Which segment a writer takes.
#[derive(Clone, Copy)]
pub enum Seat {
    /// The first of a new series of episode ids.
    NewSeries,
    /// The next attempt at a share. It inherits what the earlier ones have committed, and fences them off.
    Share { series: u32, share: u32 },
}

/// The unwritten rows of an env's open episode.
#[derive(Default)]
struct Stage {
    /// Bytes for each data file. Heap references count from the start of the staged heap.
    parts: Vec<Vec<u8>>,
    /// One for each field, if any is compressed.
    packers: Vec<Packer>,
    size: usize,
    record: Record,
}

pub struct Writer {
    folder: PathBuf,
    description: Description,
    name: Name,
    inherited: Vec<(Name, Commit)>,
    /// Never dropped in a forked child, where its thread does not exist.
    committer: ManuallyDrop<Committer>,
    generation: u64,
    commit: Commit,
    next_id: u64,
    first_env: u32,
    stages: Vec<Stage>,
    staged: usize,
    room: Room,
}

/// Takes a name by making its index appear, with the header whole.
fn claim(folder: &Path, uid: u64, seat: Seat) -> Result<(Name, Vec<(Name, Commit)>)> {
    loop {
        let names = roster::segments(folder)?;
        if names.len() >= roster::MAX_SEGMENTS {
            fail!(Invalid, "{} has had {} writers, the limit: compact it with rs.save", folder.display(), names.len());
        }
        let (series, share) = match seat {
            Seat::NewSeries => (names.last().map_or(0, |name| name.series.saturating_add(1)), 0),
            Seat::Share { series, share } => (series, share),
        };
        let newest = names.iter().rfind(|name| (name.series, name.share) == (series, share));
        let inherited = newest.map_or(Ok(Vec::new()), |&newest| snapshot::chain(folder, uid, newest))?;
        let name = Name { series, share, attempt: inherited.len() as u32 };
        let commits: Vec<Commit> = inherited.iter().map(|&(_, commit)| commit).collect();
        match os::publish(&name.index(folder), &IndexHeader::blank(uid, name, &commits), false) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            published => return published.at(&name.index(folder)).map(|()| (name, inherited)),
        }
    }
}

impl Writer {
    /// Env `i` of `envs` is recorded as `first_env + i`.
    pub fn open(folder: &Path, seat: Seat, envs: usize, first_env: u32) -> Result<Writer> {
        Writer::open_on(folder, seat, envs, first_env, |files| Box::new(files))
    }

    /// As `open`, with `disk` put between the writer and its files.
    pub fn open_on(
        folder: &Path,
        seat: Seat,
        envs: usize,
        first_env: u32,
        disk: impl FnOnce(Files) -> Box<dyn Disk>,
    ) -> Result<Writer> {
        let description = Description::read(folder)?;
        let (name, inherited) = claim(folder, description.uid, seat)?;
        let mut paths = name.parts(folder, &description.layout);
        let fields = &description.layout.fields;
        let compressed = fields.iter().any(|field| matches!(field.place, Place::Heap { codec: Codec::Lz4, .. }));
        let packers = vec![Packer::default(); if compressed { fields.len() } else { 0 }];
        let stage = |parts| Stage { parts: vec![Vec::new(); parts], packers: packers.clone(), ..Stage::default() };
        let stages = (0..envs).map(|_| stage(paths.len())).collect();
        paths.push(name.index(folder));
        let files = Files::open(&paths)?;
        // This syncs the folder, and with it the names of the data files.
        roster::enrol(folder, name)?;
        let committer = ManuallyDrop::new(Committer::start(disk(files), paths, index::header_size(name.attempt))?);
        Ok(Writer {
            folder: folder.to_owned(),
            description,
            name,
            next_id: inherited.iter().map(|(_, commit)| commit.next_id).max().unwrap_or(0),
            inherited,
            committer,
            generation: os::generation(),
            commit: Commit::default(),
            first_env,
            stages,
            staged: 0,
            room: Room::default(),
        })
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.description.layout
    }

    pub fn name(&self) -> Name {
        self.name
    }

    /// The episodes that earlier attempts at this share committed, under the ids that they were given.
    pub fn inherited(&self) -> Result<Dataset> {
        Dataset::new(Arc::new(Snapshot::of(&self.folder, self.description.clone(), self.inherited.clone())?))
    }

    pub fn note_cost(&mut self) {
        self.commit.flags |= Commit::COST_GIVEN;
    }

    /// Shortens an episode of this share that is no longer open from `length` steps to `keep`. 0 drops it.
    pub fn trim(&mut self, id: u64, length: u64, keep: u64) -> Result<()> {
        self.admit(&[])?;
        if keep > length || id >= self.next_id {
            fail!(Invalid, "cannot trim episode {id} from {length} steps to {keep}");
        }
        if keep == length {
            return Ok(());
        }
        self.commit.steps -= (length - keep) as i64;
        let record = Record { id, timestep: keep, kind: Record::TRIM, task: -1, ..Record::default() };
        append(&self.committer, &mut self.commit, record, &[])
    }

    /// Makes every row durable. Open episodes read as cut until more of them is committed.
    pub fn flush(&mut self) -> Result<()> {
        self.admit(&[])?;
        (0..self.stages.len()).try_for_each(|env| self.emit(env))?;
        self.committer.flush()?;
        if (Name { attempt: self.name.attempt + 1, ..self.name }).index(&self.folder).exists() {
            fail!(
                Busy,
                "another run has taken over writing {}; this one's later steps are ignored",
                self.folder.display()
            );
        }
        Ok(())
    }

    /// Whether this is a forked child's copy, which must leave the files alone.
    pub fn is_forked(&self) -> bool {
        self.generation != os::generation()
    }

    fn emit(&mut self, env: usize) -> Result<()> {
        let (layout, share) = (&*self.description.layout, BUDGET / self.stages.len());
        let stage = &mut self.stages[env];
        let rows = (stage.parts[0].len() / layout.row_size) as u64;
        if rows == 0 {
            return Ok(());
        }
        for field in &layout.fields {
            let Place::Heap { offset, .. } = field.place else { continue };
            for row in stage.parts[0].chunks_exact_mut(layout.row_size) {
                let start = bytemuck::pod_read_unaligned::<u64>(&row[offset..offset + 8]) + self.commit.heap;
                row[offset..offset + 8].copy_from_slice(&start.to_le_bytes());
            }
        }
        self.commit.rows += rows;
        self.commit.heap += stage.parts.get(1 + layout.planes.len()).map_or(0, Vec::len) as u64;
        self.commit.steps += rows as i64 - i64::from(stage.record.timestep == 0);
        let appended = append(&self.committer, &mut self.commit, stage.record, &stage.parts);
        stage.record.timestep += rows;
        stage.packers.iter_mut().for_each(Packer::restart);
        self.staged -= std::mem::take(&mut stage.size);
        for part in &mut stage.parts {
            part.clear();
            part.shrink_to(2 * share);
        }
        appended
    }
}

fn append(committer: &Committer, commit: &mut Commit, mut record: Record, data: &[Vec<u8>]) -> Result<()> {
    (record.rows_end, record.heap_end) = (commit.rows, commit.heap);
    record.crc = record.checksum(data.iter().map(Vec::as_slice));
    commit.records += 1;
    commit.next_id = commit.next_id.max(record.id + 1);
    committer.append(data, &record, *commit)
}

impl Sink for Writer {
    #[inline]
    fn admit(&mut self, _envs: &[usize]) -> Result<()> {
        if self.is_forked() {
            fail!(Busy, "a DatasetWriter belongs to the process that made it: open another with append=True");
        }
        self.committer.check()
    }

    fn begin(&mut self, env: usize, tag: &Tag) {
        let id = tag.id.unwrap_or(self.next_id);
        assert!(id < MAX_ID, "episode ids are checked where they come in");
        self.next_id = self.next_id.max(id + 1);
        self.stages[env].record = Record {
            id,
            seed: tag.seed.unwrap_or(0),
            task: tag.task.map_or(-1, |task| task as i64),
            env: tag.env.unwrap_or(self.first_env + env as u32),
            policy: tag.policy,
            flags: (u16::from(tag.seed.is_some()) * Record::HAS_SEED)
                | (u16::from(tag.unknown_start) * Record::UNKNOWN_START),
            ..Record::default()
        };
    }

    #[inline(always)]
    fn push<'a>(&mut self, env: usize, row: &[u8], value: impl Fn(usize) -> &'a [u8]) {
        let (layout, stage) = (&*self.description.layout, &mut self.stages[env]);
        let (rows, outside) = stage.parts.split_first_mut().expect("there is a file of rows");
        let (start, mut size) = (rows.len(), layout.row_size);
        rows.extend_from_slice(row);
        racy::prefetch_after(rows.as_ptr_range().end, row.len());
        let (header, row) = (Header(bytemuck::pod_read_unaligned(&row[..8])), &mut rows[start..]);
        let fields = if outside.is_empty() { &[] } else { layout.fields.as_slice() };
        for (index, field) in fields.iter().enumerate() {
            match field.place {
                Place::Plane { plane } => {
                    let end = outside[plane].len() + field.stride();
                    outside[plane].extend_from_slice(value(index));
                    outside[plane].resize(end, 0);
                    size += field.stride();
                }
                Place::Heap { offset, codec } => {
                    let heap = &mut outside[layout.planes.len()];
                    let before = heap.len();
                    let reference = match codec {
                        Codec::Raw => packing::append(heap, value(index)),
                        Codec::Lz4 => stage.packers[index].append(heap, value(index), &mut self.room),
                    };
                    row[offset..offset + HEAP_REF_BYTES].copy_from_slice(bytemuck::bytes_of(&reference));
                    size += heap.len() - before;
                }
                _ => {}
            }
        }
        let sum = |index: usize| layout.fields[index].dtype.sum(value(index));
        stage.record.reward += sum(layout.reward);
        stage.record.cost += layout.cost.map_or(0.0, sum);
        stage.record.flags |= u16::from(header.no_obs()) * Record::NO_FINAL_OBS;
        stage.size += size;
        self.staged += size;
    }

    #[inline]
    fn stepped(&mut self, env: usize, end: Option<End>) -> Result<()> {
        if end.is_some() || self.stages[env].size >= EXTENT {
            self.stages[env].record.end = end.unwrap_or(End::Cut) as u8;
            self.emit(env)?;
        }
        if self.staged > BUDGET {
            let least = self.staged / self.stages.len() / 2;
            (0..self.stages.len())
                .try_for_each(|env| if self.stages[env].size >= least { self.emit(env) } else { Ok(()) })?;
        }
        Ok(())
    }

    fn cut(&mut self, env: usize) -> Result<()> {
        self.admit(&[])?;
        self.emit(env)
    }
}

impl Drop for Writer {
    /// Keeps what it can. Only `flush` reports an error.
    fn drop(&mut self) {
        if !self.is_forked() {
            let _ = (0..self.stages.len()).try_for_each(|env| self.emit(env));
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.committer) };
        }
    }
}
