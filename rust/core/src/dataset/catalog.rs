//! Puts the records of all segments together into episodes, in the order of their ids.

use super::Snapshot;
use super::index::Record;
use super::segment::Segment;
use crate::episode::End;
use crate::error::fail;
use crate::row::Address;
use crate::{Error, Result, os};

/// One episode: all that sampling needs without reading the index again.
#[derive(Clone, Copy)]
pub struct Entry {
    /// Its first row.
    pub rows: Address,
    /// The last of its extents' records.
    pub segment: u32,
    pub record: u32,
    /// Its extents in [`Catalog::extents`], or `WHOLE` if it has just one.
    pub extents: u32,
    pub end: End,
    pub unknown_start: bool,
    pub has_final_obs: bool,
    /// The record's sums are of more steps than were kept.
    pub trimmed: bool,
}

pub const WHOLE: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Extent {
    pub timestep: u64,
    pub rows: Address,
}

pub struct Catalog {
    pub entries: Vec<Entry>,
    /// The steps before each episode, then the total.
    pub starts: Vec<u64>,
    pub extents: Vec<Box<[Extent]>>,
}

impl Catalog {
    /// Every row that the result refers to lies within its segment's committed rows.
    pub fn build(snapshot: &Snapshot) -> Result<Catalog> {
        let count: usize = snapshot.segments.iter().map(|segment| segment.records().len()).sum();
        os::check_memory(count * 80, "the list of episodes")?;
        let mut records = os::table(count);
        for (number, segment) in (0u32..).zip(&snapshot.segments) {
            if !segment.records_are_intact() {
                snapshot.verify(None, |_| true)?;
            }
            let ids = segment.records().iter().map(|record| segment.id_base.wrapping_add(record.id));
            records.extend(ids.zip(0u32..).map(|(id, record)| (id, number, record)));
        }
        if records.len() >= WHOLE as usize {
            fail!(Format, "{} has {} extents, more than the limit of 2^32", snapshot.folder.display(), records.len());
        }
        // Each segment is nearly in order already, and this sort merges such runs.
        records.sort_by_key(|&(id, ..)| id);
        let (entries, starts) = (os::table(records.len()), os::table(records.len() + 1));
        let (mut catalog, mut extents, mut steps) = (Catalog { entries, starts, extents: Vec::new() }, Vec::new(), 0);
        for episode in records.chunk_by(|a, b| a.0 == b.0) {
            let found = replay(snapshot, episode, &mut extents).map_err(|reason| {
                Error::Format(format!("{} is damaged: episode {} {reason}", snapshot.folder.display(), episode[0].0))
            })?;
            if let Some((mut entry, length)) = found {
                if extents.len() > 1 {
                    entry.extents = catalog.extents.len() as u32;
                    catalog.extents.push(extents.as_slice().into());
                }
                catalog.entries.push(entry);
                catalog.starts.push(steps);
                steps += length;
            }
        }
        catalog.starts.push(steps);
        if steps != snapshot.steps() {
            let (folder, claimed) = (snapshot.folder.display(), snapshot.steps());
            fail!(Format, "{folder} is damaged: its commits count {claimed} steps and its records {steps}");
        }
        Ok(catalog)
    }
}

/// Applies one episode's records in order. Gives its entry and length, unless it was dropped, and fills `extents`.
fn replay(
    snapshot: &Snapshot,
    records: &[(u64, u32, u32)],
    extents: &mut Vec<Extent>,
) -> std::result::Result<Option<(Entry, u64)>, &'static str> {
    let mut found: Option<(Entry, u64)> = None;
    extents.clear();
    for &(_, segment_number, number) in records {
        let segment: &Segment = &snapshot.segments[segment_number as usize];
        let record = &segment.records()[number as usize];
        let (first_row, _) = segment.start_of(number as usize);
        if record.rows_end < first_row || record.rows_end > segment.commit.rows {
            return Err("has rows outside its segment");
        }
        if record.id >= segment.commit.next_id {
            return Err("has an id beyond its segment's last");
        }
        let rows = record.rows_end - first_row;
        match (record.kind, &mut found) {
            (Record::TRIM, Some(_)) if record.timestep == 0 => {
                found = None;
                extents.clear();
            }
            (Record::TRIM, Some((entry, length))) if record.timestep < *length => {
                *length = record.timestep;
                *entry = Entry { end: End::Cut, has_final_obs: true, trimmed: true, ..*entry };
                extents.retain(|extent| extent.timestep <= record.timestep);
            }
            (Record::TRIM, _) => return Err("is trimmed to more steps than it has"),
            (Record::EXTENT, _) => {
                let follows = match found {
                    None => record.timestep == 0 && rows >= 2,
                    Some((entry, length)) => {
                        record.timestep == length + 1 && rows >= 1 && entry.end == End::Cut && !entry.trimmed
                    }
                };
                if !follows {
                    return Err("has an extent that does not follow on from the last");
                }
                let offset = first_row as usize * snapshot.description.layout.row_size;
                extents.push(Extent {
                    timestep: record.timestep,
                    rows: Address(segment.parts[0].mapped().as_ptr()).plus(offset),
                });
                let entry = Entry {
                    rows: extents[0].rows,
                    segment: segment_number,
                    record: number,
                    extents: WHOLE,
                    end: record.end(),
                    unknown_start: record.flags & Record::UNKNOWN_START != 0,
                    has_final_obs: record.flags & Record::NO_FINAL_OBS == 0,
                    trimmed: false,
                };
                found = Some((entry, record.timestep + rows - 1));
            }
            _ => return Err("has a record of an unknown kind"),
        }
    }
    Ok(found)
}
