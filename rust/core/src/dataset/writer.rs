//! Writes one segment: stages each env's open episode, and appends it as an extent when it ends.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::claim::{Claim, check_not_fenced};
use super::committer::{Committer, Disk, Files};
use super::ids::Ids;
use super::index::{self, Commit, Record};
use super::name::Name;
use super::packing::each_packed;
use super::{Dataset, Description, Snapshot, roster};
use crate::codec::{self, Encoder, FURTHEST_BASE};
use crate::episode::{End, Tag};
use crate::error::fail;
use crate::intake::{Run, Sink};
use crate::layout::{Field, HEADER_BYTES, HEAP_REF_BYTES, Header, Layout, Place};
use crate::os::{self, Owned};
use crate::{Error, Result, racy};

/// Open episodes go out as extents that continue once they take this much together, or `EXTENT` alone.
const BUDGET: usize = 32 << 20;
const EXTENT: usize = 4 << 20;
/// Pictures wait as they are until their extent is encoded, and starting a video encoder takes as long as many frames.
/// So with them both limits are this many times as high, and an extent has at most `PICTURE_ROWS`.
const PICTURE_ROOM: usize = 8;
const PICTURE_ROWS: usize = 128;
/// Whether there is memory for the stages and the queue is checked each time this much has been staged.
const MEMORY_CHECK_INTERVAL: usize = 1 << 20;

/// The unwritten rows of an env's open episode.
#[derive(Default)]
struct Stage {
    /// Bytes for each data file. Heap references count from the start of the staged heap.
    parts: Vec<Vec<u8>>,
    /// For each field in the heap, the offset of its reference in the row, and its encoder.
    encoders: Vec<(usize, Box<dyn Encoder>)>,
    size: usize,
    record: Record,
    /// Whether its episode takes more rows.
    is_open: bool,
}

pub struct Writer {
    folder: PathBuf,
    description: Description,
    /// The layout of what it is given.
    given: Arc<Layout>,
    name: Name,
    inherited: Vec<(Name, Commit)>,
    committer: Owned<Committer>,
    commit: Commit,
    ids: Ids,
    /// Why an episode could not begin, until its first step reports that.
    refusal: Option<Error>,
    first_env: u32,
    stages: Vec<Stage>,
    staged: usize,
    /// The bytes that were written since the last check of memory.
    unchecked: usize,
    /// The size of the heap when every stage was last emptied.
    emptied_at: u64,
    budget: usize,
    extent: usize,
    extent_row_bytes: usize,
    /// Room for rows that are being packed.
    packed: Vec<u8>,
}

impl Writer {
    /// Env `i` of `envs` is recorded as `first_env + i`.
    pub fn open(folder: &Path, claim: Claim, envs: usize, first_env: u32) -> Result<Writer> {
        Writer::open_on(folder, claim, envs, first_env, |files| Box::new(files))
    }

    /// As `open`, with `disk` put between the writer and its files.
    pub fn open_on(
        folder: &Path,
        claim: Claim,
        envs: usize,
        first_env: u32,
        disk: impl FnOnce(Files) -> Box<dyn Disk>,
    ) -> Result<Writer> {
        let description = Description::read(folder)?;
        let (name, inherited) = claim.take(folder, description.uid)?;
        let mut paths = name.parts(folder, &description.layout);
        let stage = |parts| Stage { parts: vec![Vec::new(); parts], ..Stage::default() };
        let stages = (0..envs).map(|_| stage(paths.len())).collect();
        paths.push(name.index(folder));
        let files = Files::open(&paths)?;
        // This syncs the folder, and with it the names of the data files.
        roster::enrol(folder, name)?;
        let committer = Owned::new(Committer::start(disk(files), paths, index::header_size(name.attempt))?);
        let next_id = inherited.iter().map(|(_, commit)| commit.next_id).max().unwrap_or(0);
        let earlier = episodes_of(folder, &description, &inherited)?;
        let ids = Ids::new(earlier.episodes().map(|episode| (episode.id, episode.length)).collect(), next_id);
        let mut writer = Writer {
            folder: folder.to_owned(),
            given: description.layout.clone(),
            description,
            name,
            ids,
            refusal: None,
            inherited,
            committer,
            commit: Commit::default(),
            first_env,
            stages,
            staged: 0,
            unchecked: MEMORY_CHECK_INTERVAL,
            emptied_at: 0,
            budget: BUDGET,
            extent: EXTENT,
            extent_row_bytes: usize::MAX,
            packed: Vec::new(),
        };
        writer.expect_encoded(&[])?;
        Ok(writer)
    }

    /// Takes these pictures as their encoded bytes, from its first step on. Returns the layout of what it is to be given.
    pub fn expect_encoded(&mut self, pictures: &[usize]) -> Result<Arc<Layout>> {
        let layout = self.description.layout.encoded(pictures)?;
        let encoder = |field: &Field| match field.place {
            Place::Heap { offset, codec } => Some((offset, codec::encoder_of(field, codec))),
            _ => None,
        };
        self.stages.iter_mut().for_each(|stage| stage.encoders = layout.fields.iter().filter_map(encoder).collect());
        (self.budget, self.extent, self.extent_row_bytes) =
            if layout.fields.iter().any(|field| field.picture_codec().is_some() && !field.variable) {
                (PICTURE_ROOM * BUDGET, PICTURE_ROOM * EXTENT, PICTURE_ROWS * layout.row_size)
            } else {
                (BUDGET, EXTENT, usize::MAX)
            };
        self.given = Arc::new(layout.given()?);
        Ok(self.given.clone())
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.description.layout
    }

    pub fn name(&self) -> Name {
        self.name
    }

    /// The episodes that earlier attempts at this share committed, under the ids that they were given.
    pub fn inherited(&self) -> Result<Dataset> {
        episodes_of(&self.folder, &self.description, &self.inherited)
    }

    pub fn note_cost(&mut self) {
        self.commit.flags |= Commit::COST_GIVEN;
    }

    /// Shortens an episode of this share that is no longer open from `length` steps to `keep`. 0 drops it.
    pub fn trim(&mut self, id: u64, length: u64, keep: u64) -> Result<()> {
        committer(&self.committer)?.check()?;
        if self.stages.iter().any(|stage| stage.is_open && stage.record.id == id) {
            fail!(Invalid, "cannot trim episode {id}: it is still open");
        }
        self.ids.trim(id, length, keep)?;
        if keep == length {
            return Ok(());
        }
        self.commit.steps -= (length - keep) as i64;
        let record = Record { id, timestep: keep, kind: Record::TRIM, task: -1, ..Record::default() };
        append(committer(&self.committer)?, &mut self.commit, record, &[])
    }

    /// Makes every row durable. Open episodes read as cut until more of them is committed.
    pub fn flush(&mut self) -> Result<()> {
        committer(&self.committer)?.check()?;
        self.emit_all()?;
        committer(&self.committer)?.flush()?;
        check_not_fenced(&self.folder, self.name)
    }

    /// Whether this is a forked child's copy, which must leave the files alone.
    pub fn is_forked(&self) -> bool {
        self.committer.get().is_none()
    }

    /// Takes a packed row. `value` gives each field by its index, and may give nothing for zeros.
    #[inline(always)]
    pub(super) fn store_row<'a>(&mut self, env: usize, row: &[u8], value: impl Fn(usize) -> &'a [u8]) -> Result<()> {
        let header: Header = bytemuck::pod_read_unaligned(&row[..HEADER_BYTES]);
        self.push(env, header, row, value);
        if header.timestep() == 0 {
            return Ok(());
        }
        self.stepped(env, header.ends_episode().then(|| End::from_flags(header.terminated(), header.truncated())))
    }

    #[inline(always)]
    fn push<'a>(&mut self, env: usize, header: Header, row: &[u8], value: impl Fn(usize) -> &'a [u8]) {
        let (layout, stage) = (&*self.description.layout, &mut self.stages[env]);
        if !stage.is_open {
            return;
        }
        let (rows, outside) = stage.parts.split_first_mut().expect("there is a file of rows");
        let (start, mut size) = (rows.len(), layout.row_size);
        rows.extend_from_slice(row);
        racy::prefetch_after(rows.as_ptr_range().end, row.len());
        let row = &mut rows[start..];
        let fields = if outside.is_empty() { &[] } else { layout.fields.as_slice() };
        let mut encoders = stage.encoders.iter_mut();
        for (index, field) in fields.iter().enumerate() {
            match field.place {
                Place::Plane { plane } => {
                    let end = outside[plane].len() + field.stride();
                    outside[plane].extend_from_slice(value(index));
                    outside[plane].resize(end, 0);
                    size += field.stride();
                }
                Place::Heap { offset, .. } => {
                    let heap = &mut outside[layout.planes.len()];
                    let (_, encoder) = encoders.next().expect("each has an encoder");
                    let before = heap.len() + encoder.held();
                    let reference = encoder.append(heap, value(index), self.commit.heap);
                    row[offset..offset + HEAP_REF_BYTES].copy_from_slice(bytemuck::bytes_of(&reference));
                    size += heap.len() + encoder.held() - before;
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

    /// The last row has completed a step, and perhaps its episode.
    #[inline]
    fn stepped(&mut self, env: usize, end: Option<End>) -> Result<()> {
        let stage = &self.stages[env];
        if !stage.is_open {
            return self.refuse();
        }
        if end.is_some() || stage.size >= self.extent || stage.parts[0].len() >= self.extent_row_bytes {
            self.stages[env].record.end = end.unwrap_or(End::Cut) as u8;
            self.emit(env)?;
        }
        if self.commit.heap - self.emptied_at > FURTHEST_BASE / 2 {
            self.emit_all()?;
        }
        if self.staged > self.budget {
            let least = self.staged / self.stages.len() / 2;
            (0..self.stages.len())
                .try_for_each(|env| if self.stages[env].size >= least { self.emit(env) } else { Ok(()) })?;
        }
        // Last, so that a call whose encoder has failed can be made again.
        self.stages[env].is_open = end.is_none();
        Ok(())
    }

    /// Refuses a step that has no open episode. The rest of its call is not stored either, so no episode may go on.
    #[cold]
    fn refuse(&mut self) -> Result<()> {
        self.stages.iter_mut().for_each(|stage| stage.is_open = false);
        let refusal = self.refusal.take();
        self.emit_all()?;
        match refusal {
            Some(error) => Err(error),
            None => fail!(Invalid, "expected a new episode, since a refused step has cut the open ones"),
        }
    }

    fn emit_all(&mut self) -> Result<()> {
        (0..self.stages.len()).try_for_each(|env| self.emit(env))?;
        self.emptied_at = self.commit.heap;
        Ok(())
    }

    fn emit(&mut self, env: usize) -> Result<()> {
        let (layout, share) = (&*self.description.layout, BUDGET / self.stages.len());
        let stage = &mut self.stages[env];
        let rows = (stage.parts[0].len() / layout.row_size) as u64;
        if rows == 0 {
            return Ok(());
        }
        // After an encoder's error the stage is whole, so it can be emitted later.
        stage.encoders.iter_mut().try_for_each(|(_, encoder)| encoder.encode())?;
        let heap_start = self.commit.heap;
        for (offset, encoder) in &mut stage.encoders {
            encoder.finish(&mut stage.parts[1 + layout.planes.len()]);
            for row in stage.parts[0].chunks_exact_mut(layout.row_size) {
                let bytes = &mut row[*offset..][..HEAP_REF_BYTES];
                let reference = encoder.relocate(bytemuck::pod_read_unaligned(bytes), heap_start);
                bytes.copy_from_slice(bytemuck::bytes_of(&reference));
            }
        }
        self.commit.rows += rows;
        self.commit.heap += stage.parts.get(1 + layout.planes.len()).map_or(0, Vec::len) as u64;
        self.commit.steps += rows as i64 - i64::from(stage.record.timestep == 0);
        let appended = append(committer(&self.committer)?, &mut self.commit, stage.record, &stage.parts);
        stage.record.timestep += rows;
        self.ids.grew(stage.record.id, stage.record.timestep - 1);
        stage.encoders.iter_mut().for_each(|(_, encoder)| encoder.written(heap_start));
        self.unchecked += stage.size;
        self.staged -= std::mem::take(&mut stage.size);
        for part in &mut stage.parts {
            part.clear();
            part.shrink_to(2 * share);
        }
        appended
    }
}

fn episodes_of(folder: &Path, description: &Description, commits: &[(Name, Commit)]) -> Result<Dataset> {
    Dataset::new(Arc::new(Snapshot::of(folder, description.clone(), commits.to_vec())?))
}

#[inline]
fn committer(committer: &Owned<Committer>) -> Result<&Committer> {
    let Some(committer) = committer.get() else {
        fail!(Busy, "a DatasetWriter belongs to the process that made it: open another with append=True");
    };
    Ok(committer)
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
        committer(&self.committer)?.check()?;
        if self.unchecked >= MEMORY_CHECK_INTERVAL {
            let row: usize =
                self.layout().fields.iter().filter(|field| !field.variable).map(|field| field.size()).sum();
            os::check_memory(2 * self.budget + 8 * row, "a writer")?;
            self.unchecked = 0;
        }
        Ok(())
    }

    fn begin(&mut self, env: usize, tag: &Tag) {
        let id = match self.ids.take(tag.id) {
            Ok(id) => id,
            Err(error) => {
                self.refusal = Some(error);
                return;
            }
        };
        self.stages[env].is_open = true;
        self.stages[env].encoders.iter_mut().for_each(|(_, encoder)| encoder.restart());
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

    #[inline]
    fn store(&mut self, run: Run) -> Result<()> {
        let (layout, mut packed) = (self.given.clone(), std::mem::take(&mut self.packed));
        let outcome = each_packed(run, &layout, &mut packed, |index, row| {
            self.store_row(run.lanes[index], row, |field| run.value(&layout, field, index))
        });
        self.packed = packed;
        outcome
    }

    fn cut(&mut self, env: usize) -> Result<()> {
        committer(&self.committer)?.check()?;
        self.stages[env].is_open = false;
        self.emit(env)
    }

    #[inline]
    fn may_wait(&self, _envs: &[usize], bytes: usize) -> bool {
        self.committer.get().is_some_and(|committer| committer.may_wait(self.staged + bytes))
    }
}

impl Drop for Writer {
    /// Keeps what it can. Only `flush` reports an error.
    fn drop(&mut self) {
        if !self.is_forked() {
            let _ = self.emit_all();
        }
    }
}
