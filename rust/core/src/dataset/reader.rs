//! The episodes of a snapshot, or a selection of them, ready to be read.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::Snapshot;
use super::catalog::{Catalog, Entry, Extent, WHOLE};
use super::index::Record;
use super::packing::Reference;
use super::segment::Segment;
use crate::episode::{End, Episode};
use crate::error::fail;
use crate::layout::{Field, HEAP_REF_BYTES, Layout, Place};
use crate::offsets::Offsets;
use crate::source::{Blob, Row, Span, Spot, View};
use crate::{Result, os, racy};

/// A track is an episode's position, and a step's id is its position among all steps.
pub struct Dataset {
    snapshot: Arc<Snapshot>,
    entries: Vec<Entry>,
    steps: Offsets,
    extents: Arc<[Box<[Extent]>]>,
    /// The first row of each segment, in the order of their addresses.
    segments: Vec<(Row, usize)>,
    /// For each episode, the next of the same env.
    successors: OnceLock<Vec<Option<u32>>>,
}

impl Dataset {
    /// Reads all index records, and no row.
    pub fn new(snapshot: Arc<Snapshot>) -> Result<Dataset> {
        let Catalog { entries, starts, extents } = Catalog::build(&snapshot)?;
        Ok(Dataset::of(snapshot, entries, starts, extents.into()))
    }

    fn of(snapshot: Arc<Snapshot>, entries: Vec<Entry>, starts: Vec<u64>, extents: Arc<[Box<[Extent]>]>) -> Dataset {
        let with_rows = snapshot.segments.iter().enumerate().filter(|(_, segment)| segment.commit.rows > 0);
        let mut segments: Vec<_> =
            with_rows.map(|(number, segment)| (Row(segment.parts[0].as_ptr()), number)).collect();
        segments.sort_unstable();
        Dataset { snapshot, entries, steps: Offsets::new(starts), extents, segments, successors: OnceLock::new() }
    }

    /// The episodes at these positions, sharing the same maps.
    pub fn select(&self, positions: &[u32]) -> Result<Dataset> {
        let (mut entries, mut starts) = (Vec::new(), vec![0]);
        for track in positions.iter().map(|&position| position as usize) {
            if track >= self.entries.len() {
                fail!(Invalid, "episodes: expected positions below {}, got {track}", self.entries.len());
            }
            starts.push(starts[entries.len()] + self.steps.length(track));
            entries.push(self.entries[track]);
        }
        Ok(Dataset::of(self.snapshot.clone(), entries, starts, self.extents.clone()))
    }

    /// About how many bytes its steps take on the disk.
    pub fn stored_size(&self) -> u64 {
        (u128::from(self.snapshot.size()) * u128::from(self.steps.total()) / u128::from(self.snapshot.steps().max(1)))
            as u64
    }

    pub fn episode_count(&self) -> usize {
        self.entries.len()
    }

    pub fn episodes(&self) -> impl Iterator<Item = Episode> {
        (0..self.entries.len()).map(|track| self.episode(track))
    }

    pub fn episode(&self, track: usize) -> Episode {
        let (entry, (segment, record), length) = (&self.entries[track], self.record(track), self.steps.length(track));
        let sum = |field, recorded| if entry.trimmed { self.total(track, 1..length + 1, field) } else { recorded };
        Episode {
            id: segment.id_base + record.id,
            first_step: self.steps.start(track),
            length,
            reward: sum(Some(self.layout().reward), record.reward),
            cost: sum(self.layout().cost, record.cost),
            unknown_start: entry.unknown_start,
            end: entry.end,
            has_final_obs: entry.has_final_obs,
            seed: (record.flags & Record::HAS_SEED != 0).then_some(record.seed),
            task: record.task.try_into().ok(),
            policy: record.policy,
            env: record.env,
        }
    }

    /// The address of a field in an episode's first row and the distance to the next, if all are evenly spaced.
    pub fn strided(&self, track: usize, field: &Field) -> Option<(*const u8, usize)> {
        let first = self.entries.get(track).filter(|entry| entry.extents == WHOLE)?.rows;
        let (start, stride) = match field.place {
            Place::Row { offset } => (first.plus(offset).0, self.layout().row_size),
            Place::Plane { .. } => (self.blob(first, field)?.start, field.stride()),
            _ => return None,
        };
        // Whoever asks is about to read it, and a fault would fetch one page at a time.
        os::will_need(start, stride * self.steps.length(track) as usize + field.size());
        Some((start, stride))
    }

    fn record(&self, track: usize) -> (&Segment, &Record) {
        let segment = &self.snapshot.segments[self.entries[track].segment as usize];
        (segment, &segment.records()[self.entries[track].record as usize])
    }

    #[inline]
    fn whole(&self, track: usize) -> Span {
        let Entry { unknown_start, has_final_obs, end, .. } = self.entries[track];
        let open_ended = !has_final_obs && end != End::Terminated;
        Span { track, origin: 0, first: 0, last: self.steps.length(track), ended: true, unknown_start, open_ended }
    }

    fn find_successors(&self) -> Vec<Option<u32>> {
        let (mut successors, mut latest) = (vec![None; self.entries.len()], HashMap::new());
        for track in 0..self.entries.len() {
            let (segment, record) = self.record(track);
            if let Some(before) = latest.insert((segment.name.series, record.env), track) {
                successors[before] = Some(track as u32);
            }
        }
        successors
    }

    #[inline]
    fn scattered_runs(&self, extents: &[Extent], mut rows: Range<u64>, mut visit: impl FnMut(Row, usize)) {
        let mut number = extents.partition_point(|extent| extent.timestep <= rows.start) - 1;
        while !rows.is_empty() {
            let end = extents.get(number + 1).map_or(rows.end, |next| next.timestep.min(rows.end));
            let skip = (rows.start - extents[number].timestep) as usize * self.layout().row_size;
            visit(extents[number].rows.plus(skip), (end - rows.start) as usize);
            (rows.start, number) = (end, number + 1);
        }
    }

    #[inline(never)]
    fn scattered_stretch(&self, extents: &[Extent], rows: Range<u64>) -> Option<Row> {
        let (mut found, count) = (None, rows.end - rows.start);
        self.scattered_runs(extents, rows, |row, run| found = (run as u64 == count).then_some(row));
        found
    }
}

// SAFETY: the catalog keeps each episode's rows within the maps that `snapshot` holds, and `blob` checks its bounds.
unsafe impl View for Dataset {
    #[inline]
    fn layout(&self) -> &Layout {
        &self.snapshot.description.layout
    }

    #[inline]
    fn candidates(&self) -> u64 {
        self.steps.total()
    }

    #[inline]
    fn candidate(&self, index: u64) -> Spot {
        let (track, at) = self.steps.find(index);
        Spot { track, at }
    }

    #[inline]
    fn find_candidates(&self, indices: &[u64], spots: &mut Vec<Spot>) {
        spots.extend(self.steps.find_all(indices).map(|(track, at)| Spot { track, at }));
        racy::touch_items(&self.entries, spots.iter().map(|spot| spot.track));
    }

    #[inline]
    fn span(&self, spot: Spot, _reach: u64) -> Option<Span> {
        Some(self.whole(spot.track))
    }

    fn spans(&self, visit: impl FnMut(Span)) {
        (0..self.entries.len()).map(|track| self.whole(track)).for_each(visit);
    }

    fn successor(&self, span: &Span, _reach: u64) -> Option<Span> {
        self.successors.get_or_init(|| self.find_successors())[span.track].map(|track| self.whole(track as usize))
    }

    #[inline]
    fn extent(&self, track: usize) -> Range<u64> {
        0..self.steps.length(track) + 1
    }

    #[inline]
    fn runs(&self, track: usize, rows: Range<u64>, mut visit: impl FnMut(Row, usize)) {
        assert!(rows.start <= rows.end && rows.end <= self.extent(track).end);
        match &self.entries[track] {
            Entry { extents: WHOLE, rows: first, .. } => {
                visit(first.plus(rows.start as usize * self.layout().row_size), (rows.end - rows.start) as usize);
            }
            entry => self.scattered_runs(&self.extents[entry.extents as usize], rows, visit),
        }
    }

    #[inline]
    fn stretches(&self, count: u64) -> impl Fn(Spot) -> Option<Row> {
        let (entries, row_size) = (&self.entries[..], self.layout().row_size);
        move |Spot { track, at }| {
            let length = self.steps.length(track);
            match &entries[track] {
                _ if at > length || count > length + 1 - at => None,
                Entry { extents: WHOLE, rows: first, .. } => Some(first.plus(at as usize * row_size)),
                entry => self.scattered_stretch(&self.extents[entry.extents as usize], at..at + count),
            }
        }
    }

    fn blob(&self, row: Row, field: &Field) -> Option<Blob<'_>> {
        let (first, number) =
            self.segments[self.segments.partition_point(|&(first, _)| first <= row).checked_sub(1)?];
        let parts = &self.snapshot.segments[number].parts;
        let (distance, row_size) = (row.0.addr() - first.0.addr(), self.layout().row_size);
        let (bytes, base) = match field.place {
            Place::Plane { plane } => {
                (parts[1 + plane].get(distance / row_size * field.stride()..)?.get(..field.size())?, &[][..])
            }
            Place::Heap { offset, .. } => {
                let Reference { start, length, base } =
                    bytemuck::pod_read_unaligned(parts[0].get(distance + offset..)?.get(..HEAP_REF_BYTES)?);
                let (before, after) = parts.last()?.split_at_checked(start as usize)?;
                let base = match base as usize {
                    0 => &[],
                    back => before.get(before.len().checked_sub(back)?..)?.get(..field.size())?,
                };
                (after.get(..length as usize).filter(|bytes| bytes.len() <= field.size())?, base)
            }
            _ => return None,
        };
        Some(Blob { start: bytes.as_ptr(), size: bytes.len(), base })
    }

    #[inline]
    fn intact(&self, _spot: Spot) -> bool {
        true
    }

    fn all_intact(&self) -> bool {
        true
    }

    #[inline]
    fn step_id(&self, spot: Spot) -> u64 {
        self.steps.start(spot.track) + spot.at
    }

    #[inline]
    fn spot(&self, step_id: u64) -> Result<Spot> {
        if step_id >= self.candidates() {
            fail!(
                Invalid,
                "step_id: expected one of the dataset's {} steps, got {}",
                self.candidates(),
                step_id as i64
            );
        }
        Ok(self.candidate(step_id))
    }

    fn episode_id(&self, spot: Spot) -> u64 {
        let (segment, record) = self.record(spot.track);
        segment.id_base + record.id
    }

    fn slots(&self) -> u64 {
        self.candidates()
    }

    #[inline]
    fn slot(&self, spot: Spot) -> u64 {
        self.step_id(spot)
    }

    #[inline]
    fn spot_in(&self, slot: u64) -> Spot {
        self.candidate(slot)
    }
}
