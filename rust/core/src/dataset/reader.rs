//! The episodes of a snapshot, or a selection of them, ready to be read.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::Snapshot;
use super::annotation::{Annotation, TEXT_SLOT};
use super::catalog::{Catalog, Entry, Extent, WHOLE};
use super::index::Record;
use super::name::Name;
use super::segment::Segment;
use crate::codec::{self, Reference};
use crate::episode::{End, Episode};
use crate::error::fail;
use crate::layout::{Codec, Field, HEAP_REF_BYTES, Layout, Place};
use crate::offsets::Offsets;
use crate::os::{Map, Region};
use crate::row::{Address, Row, Run};
use crate::view::{Span, Spot, View};
use crate::{Error, Result, os, racy};

/// Where an annotation has its slots for each segment.
type Slots = Vec<Range<usize>>;

/// A track is an episode's position, and a step's id is its position among all steps.
pub struct Dataset {
    snapshot: Arc<Snapshot>,
    /// The snapshot's, and the fields of the annotations.
    layout: Arc<Layout>,
    annotations: Vec<(Arc<Annotation>, Slots)>,
    entries: Vec<Entry>,
    steps: Offsets,
    extents: Arc<[Box<[Extent]>]>,
    /// The first row of each segment, in the order of their addresses.
    segments: Vec<(Address, usize)>,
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
            with_rows.map(|(number, segment)| (Address(segment.parts[0].mapped().as_ptr()), number)).collect();
        segments.sort_unstable();
        let (layout, steps, successors) = (snapshot.description.layout.clone(), Offsets::new(starts), OnceLock::new());
        Dataset { snapshot, layout, annotations: Vec::new(), entries, steps, extents, segments, successors }
    }

    /// The same episodes, with these fields after the stored ones.
    pub fn annotated(mut self, fields: Vec<(Field, Arc<Annotation>)>) -> Result<Dataset> {
        for (field, annotation) in fields {
            let layout = self.layout.annotated(field, self.annotations.len())?;
            let field = &layout.fields[layout.fields.len() - 1];
            if annotation.slot_size != if field.variable { TEXT_SLOT } else { field.size() } {
                return Err(damaged(field));
            }
            let slots = self.snapshot.segments.iter().map(|segment| annotation.slots_of(segment.name)).collect();
            self.annotations.push((annotation, slots));
            self.layout = Arc::new(layout);
        }
        Ok(self)
    }

    pub(super) fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// The segment that a row is in, and its number there.
    pub(super) fn place_of(&self, row: Row) -> (Name, usize) {
        let (segment, distance) = self.locate(row.address());
        (segment.name, distance / self.layout.row_size)
    }

    /// The segment that an episode's first row is in, and its number there. Unlike its id, no other episode gets that.
    pub fn origin(&self, track: usize) -> (Name, usize) {
        let (segment, distance) = self.locate(self.entries[track].rows);
        (segment.name, distance / self.layout.row_size)
    }

    /// The slots of `count` rows from `row` on in an annotation, if it has them.
    #[inline]
    fn annotated_slots(&self, row: Row, count: usize, number: usize) -> Option<&[u8]> {
        let ((annotation, slots), row) = (&self.annotations[number], row.address());
        let (first, segment) = self.segments[self.segments.partition_point(|&(first, _)| first <= row) - 1];
        let start = (row.0.addr() - first.0.addr()) / self.layout.row_size * annotation.slot_size;
        annotation.bytes()[slots[segment].clone()].get(start..start + count * annotation.slot_size)
    }

    /// The episodes at these positions, sharing the same maps. It has no annotations.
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

    /// The same episodes, with these pictures as their encoded bytes.
    pub fn encoded(&self, pictures: &[usize]) -> Result<Dataset> {
        let copy = self.select(&(0..self.entries.len() as u32).collect::<Vec<_>>())?;
        Ok(Dataset { layout: Arc::new(self.layout.encoded(pictures)?), annotations: self.annotations.clone(), ..copy })
    }

    /// The bytes of each stored field in the whole dataset. The heap is divided as it is in a million of the rows.
    pub fn field_sizes(&self) -> Vec<u64> {
        let (layout, segments) = (&self.snapshot.description.layout, &self.snapshot.segments);
        let committed =
            |of: fn(&Record) -> u64| segments.iter().filter_map(|it| it.records().last()).map(of).sum::<u64>();
        let (rows, heap) = (committed(|record| record.rows_end), committed(|record| record.heap_end));
        let in_heap = |field: &Field| {
            let (mut size, mut last) = (0, None);
            for track in (0..self.entries.len()).step_by(1 + (rows >> 20) as usize) {
                self.rows(track, 0..self.extent(track).end.min(1 << 20), |row| {
                    let stored = self.reference(row, field).map(|(it, _)| (it.start, it.length));
                    size += stored
                        .filter(|_| std::mem::replace(&mut last, stored) != stored)
                        .map_or(0, |it| u128::from(it.1));
                });
            }
            size
        };
        let is_in_heap = |field: &Field| matches!(field.place, Place::Heap { .. });
        let shares: Vec<u128> = layout.fields.iter().map(|it| if is_in_heap(it) { in_heap(it) } else { 0 }).collect();
        let size = |(field, share): (&Field, &u128)| match is_in_heap(field) {
            true => (u128::from(heap) * share / shares.iter().sum::<u128>().max(1)) as u64,
            false => rows * field.size() as u64,
        };
        layout.fields.iter().zip(&shares).map(size).collect()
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

    pub fn steps(&self) -> u64 {
        self.steps.total()
    }

    /// The step at a position among all steps.
    #[inline]
    pub fn step(&self, index: u64) -> Spot {
        let (track, at) = self.steps.find(index);
        Spot { track, at }
    }

    /// Adds the step at each position.
    #[inline]
    pub fn find_steps(&self, indices: &[u64], spots: &mut Vec<Spot>) {
        spots.extend(self.steps.find_all(indices).map(|(track, at)| Spot { track, at }));
        racy::touch_items(&self.entries, spots.iter().map(|spot| spot.track));
    }

    /// A copy-on-write map that starts with a field's value in an episode's first row, and the distance to the next.
    ///
    /// `None` unless the values are evenly spaced, and large enough for a map to be better than a copy.
    pub fn map_field(&self, track: usize, field: &Field) -> Option<(Map, usize)> {
        const LEAST_BYTES: usize = 1 << 20;
        let (segment, distance) = self.locate(self.entries.get(track).filter(|entry| entry.extents == WHOLE)?.rows);
        let (part, start, stride) = match field.place {
            Place::Row { offset } => (0, distance + offset, self.layout().row_size),
            Place::Plane { plane } => (1 + plane, self.plane_range(distance, 1, field).start, field.stride()),
            _ => return None,
        };
        let length = self.steps.length(track) as usize;
        if length * field.size() < LEAST_BYTES || !os::may_map_more(1) {
            return None;
        }
        let map = Map::private(&segment.reopen(part).ok()?, start as u64, length * stride + field.size()).ok()?;
        Some((map, stride))
    }

    /// The segment that a row is in, and how many bytes into its rows.
    #[inline]
    fn locate(&self, row: Address) -> (&Segment, usize) {
        let (first, number) = self.segments[self.segments.partition_point(|&(first, _)| first <= row) - 1];
        (&self.snapshot.segments[number], row.0.addr() - first.0.addr())
    }

    /// The bytes of a field's plane for `count` rows, of which the first is `distance` into its segment's.
    #[inline]
    fn plane_range(&self, distance: usize, count: usize, field: &Field) -> Range<usize> {
        let start = distance / self.layout().row_size * field.stride();
        start..start + count.saturating_sub(1) * field.stride() + field.size()
    }

    /// A row's reference, and the heap that it points into.
    #[inline]
    fn reference(&self, row: Row, field: &Field) -> Option<(Reference, &[u8])> {
        let (Place::Heap { offset, .. }, (segment, distance)) = (field.place, self.locate(row.address())) else {
            return None;
        };
        let bytes = segment.parts[0].mapped().get(distance + offset..)?.get(..HEAP_REF_BYTES)?;
        Some((bytemuck::pod_read_unaligned(bytes), segment.parts.last()?.mapped()))
    }

    /// A row's bytes in the heap, and those of their base. `None` if the reference is damaged.
    #[inline]
    fn in_heap(&self, row: Row, field: &Field) -> Option<(&[u8], &[u8])> {
        let (Reference { start, length, base }, heap) = self.reference(row, field)?;
        let (before, after) = heap.split_at_checked(start as usize)?;
        if field.picture_codec().is_some() {
            return Some((after.get(..length as usize)?, &[]));
        }
        let base = match base as usize {
            0 => &[],
            back => before.get(before.len().checked_sub(back)?..)?.get(..field.size())?,
        };
        Some((after.get(..length as usize).filter(|bytes| bytes.len() <= field.size())?, base))
    }

    fn record(&self, track: usize) -> (&Segment, &Record) {
        let segment = &self.snapshot.segments[self.entries[track].segment as usize];
        (segment, &segment.records()[self.entries[track].record as usize])
    }

    #[inline]
    fn whole(&self, track: usize) -> Span {
        let Entry { unknown_start, has_final_obs, end, .. } = self.entries[track];
        let open_ended = !has_final_obs && end != End::Terminated;
        let (last, no_final_obs) = (self.steps.length(track), !has_final_obs);
        Span { track, origin: 0, first: 0, last, ended: true, unknown_start, open_ended, no_final_obs }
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
    fn scattered_runs(&self, extents: &[Extent], mut rows: Range<u64>, mut visit: impl FnMut(Address, usize)) {
        let mut number = extents.partition_point(|extent| extent.timestep <= rows.start) - 1;
        while !rows.is_empty() {
            let end = extents.get(number + 1).map_or(rows.end, |next| next.timestep.min(rows.end));
            let skip = (rows.start - extents[number].timestep) as usize * self.layout().row_size;
            visit(extents[number].rows.plus(skip), (end - rows.start) as usize);
            (rows.start, number) = (end, number + 1);
        }
    }

    #[inline(never)]
    fn scattered_stretch(&self, extents: &[Extent], rows: Range<u64>) -> Option<Address> {
        let (mut found, count) = (None, rows.end - rows.start);
        self.scattered_runs(extents, rows, |row, run| found = (run as u64 == count).then_some(row));
        found
    }
}

#[cold]
fn damaged(field: &Field) -> Error {
    Error::Format(format!("{}: a stored value is damaged; verify() names the episode", field.name))
}

// SAFETY: the catalog keeps each episode's rows within the maps that `snapshot` holds.
unsafe impl View for Dataset {
    #[inline]
    fn layout(&self) -> &Layout {
        &self.layout
    }

    #[inline]
    fn span(&self, spot: Spot, _reach: u64) -> Option<Span> {
        Some(self.whole(spot.track))
    }

    #[inline]
    fn outline(&self, spot: Spot) -> Option<Span> {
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
    fn runs<'view>(&'view self, track: usize, rows: Range<u64>, mut visit: impl FnMut(Run<'view>)) {
        assert!(rows.start <= rows.end && rows.end <= self.extent(track).end);
        let row_size = self.layout().row_size;
        // SAFETY: the rows are the episode's.
        let mut visit = |first, count| visit(unsafe { Run::at(first, count, row_size) });
        match &self.entries[track] {
            Entry { extents: WHOLE, rows: first, .. } => {
                visit(first.plus(rows.start as usize * row_size), (rows.end - rows.start) as usize);
            }
            entry => self.scattered_runs(&self.extents[entry.extents as usize], rows, visit),
        }
    }

    #[inline]
    fn stretches<'view>(&'view self, count: u64) -> impl Fn(Spot) -> Option<Row<'view>> {
        let (entries, row_size) = (&self.entries[..], self.layout().row_size);
        move |Spot { track, at }| {
            let length = self.steps.length(track);
            let first = match &entries[track] {
                _ if at > length || count > length + 1 - at => return None,
                Entry { extents: WHOLE, rows: first, .. } => first.plus(at as usize * row_size),
                entry => self.scattered_stretch(&self.extents[entry.extents as usize], at..at + count)?,
            };
            // SAFETY: the row is the episode's.
            Some(unsafe { Row::at(first) })
        }
    }

    #[inline]
    fn read_blob(&self, row: Row, field: &Field, value: &mut [u8]) -> Result<()> {
        let read = match field.place {
            Place::Plane { plane } => {
                let (segment, distance) = self.locate(row.address());
                segment
                    .read(1 + plane, self.plane_range(distance, 1, field))?
                    .map(|bytes| value.copy_from_slice(&bytes))
            }
            Place::Heap { codec, .. } => {
                self.in_heap(row, field).and_then(|(bytes, base)| codec::decode(codec, bytes, base, value))
            }
            Place::Annotation { number } => {
                self.annotated_slots(row, 1, number).map(|slot| value.copy_from_slice(slot))
            }
            _ => None,
        };
        read.ok_or_else(|| damaged(field))
    }

    fn encoded_picture(&self, row: Row, field: &Field) -> Result<(&[u8], u32)> {
        let found = self.in_heap(row, field).zip(self.reference(row, field));
        found.map(|((bytes, _), (reference, _))| (bytes, reference.base)).ok_or_else(|| damaged(field))
    }

    fn whereabouts(&self, row: Row) -> String {
        let (segment, distance) = self.locate(row.address());
        let number = segment.records().partition_point(|it| it.rows_end <= (distance / self.layout().row_size) as u64);
        let id = segment.records().get(number).map_or(0, |record| segment.id_base.wrapping_add(record.id));
        let file = segment.name.index(&self.snapshot.folder).with_extension("heap");
        format!("step {} of episode {id}, in {}", row.header().timestep(), file.display())
    }

    fn read_variable(&self, row: Row, field: &Field, heap: &mut Vec<u8>) -> Result<()> {
        if let Some(Codec::Video(_)) = field.picture_codec() {
            if let (group @ [_, ..], frame) = self.encoded_picture(row, field)? {
                codec::video::on_its_way(group, frame, row.header().timestep() == 0, heap);
            }
            return Ok(());
        }
        let bytes = match field.place {
            Place::Annotation { number } => {
                self.annotated_slots(row, 1, number).and_then(|at| self.annotations[number].0.text(at))
            }
            _ => self.in_heap(row, field).map(|(bytes, _)| bytes),
        };
        let (bytes, start) = (bytes.ok_or_else(|| damaged(field))?, heap.len());
        os::extend_with_zeros(heap, bytes.len())?[start..].copy_from_slice(bytes);
        Ok(())
    }

    fn regions<'view>(&'view self, row: Row, count: usize, field: &Field, mut visit: impl FnMut(Region<'view>)) {
        if let Place::Plane { plane } = field.place {
            let (segment, distance) = self.locate(row.address());
            let bytes = segment.parts[1 + plane].mapped().get(self.plane_range(distance, count, field));
            visit(Region::of(bytes.unwrap_or_default()));
        } else if let Place::Annotation { number } = field.place {
            visit(Region::of(self.annotated_slots(row, count, number).unwrap_or_default()));
        } else if let Some((bytes, base)) = self.in_heap(row, field) {
            [bytes, base].map(Region::of).into_iter().for_each(visit);
        }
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
        if step_id >= self.steps() {
            fail!(Invalid, "step_id: expected one of the dataset's {} steps, got {}", self.steps(), step_id as i64);
        }
        Ok(self.step(step_id))
    }

    fn episode_id(&self, spot: Spot) -> u64 {
        let (segment, record) = self.record(spot.track);
        segment.id_base + record.id
    }

    fn describe(&self, span: &Span) -> Episode {
        self.episode(span.track)
    }

    fn slots(&self) -> u64 {
        self.steps()
    }

    #[inline]
    fn slot(&self, spot: Spot) -> u64 {
        self.step_id(spot)
    }
}
