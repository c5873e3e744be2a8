//! Opening a buffer's file of which only some pages reached the disk.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use serde::Deserialize;

use super::writer::GATE;
use super::{Home, Ring, file};
use crate::error::At;
use crate::layout::{Field, Layout, Medium, Place};
use crate::{Error, Result};

/// The least that reaches a disk at once. Each region of a ring starts at a multiple of it.
const PAGE: u64 = 4096;

/// Rows of a lane that follow on from each other, with the ordinals of their episodes.
#[derive(Clone, Default)]
struct Run {
    rows: Range<u64>,
    ordinals: Range<u64>,
}

#[derive(Deserialize)]
struct Description {
    about: serde_json::Value,
    capacity: u64,
    num_envs: usize,
    rows: Rows,
}

#[derive(Deserialize)]
struct Rows {
    fields: Vec<Field>,
    row_size: usize,
}

/// Leaves each lane of a file from another boot with the rows that can still be trusted, and marks the file clean.
pub fn recover(path: &Path) -> Result<()> {
    let Description { about, capacity, num_envs, rows } = serde_json::from_slice(&file::stored_description(path)?)
        .map_err(|_| Error::Format(format!("{} is damaged: its description cannot be read", path.display())))?;
    let compress = rows.fields.iter().any(|field| matches!(field.place, Place::Heap { .. }));
    let layout = Layout::checked(rows.fields, rows.row_size, Medium::Ring { compress })?;
    let ring = Ring::open(Home::Unsynced(path), 0, layout, &about.to_string(), capacity, num_envs)?;
    let locks = ring.backing.locks()?;
    locks.lock(GATE).at(path)?;
    if ring.backing.is_from_another_boot().at(path)? {
        for lane in 0..ring.lanes() {
            ring.keep_only(lane, ring.soundest_run(lane));
        }
        ring.backing.mark_clean().at(path)?;
    }
    Ok(())
}

impl Ring {
    /// The longest run of a lane's rows in which each has the timestep that the record of its episode gives it.
    fn soundest_run(&self, track: usize) -> Run {
        let lane = self.lane(track);
        let episodes = self.control(track).episodes.load(Relaxed);
        let recorded = episodes.saturating_sub(self.geometry.records)..episodes;
        // A record that was lost reads as the first row's, and the earliest of those is the true one.
        let origin = |ordinal| self.record(track, ordinal)[0].load(Relaxed);
        let ordinal_at: HashMap<u64, u64> = recorded.rev().map(|ordinal| (origin(ordinal), ordinal)).collect();

        let mut run = Run::default();
        let mut longest = Run::default();
        for at in lane.state.oldest..lane.state.head {
            let timestep = lane.header(at).timestep();
            let Some(&ordinal) = at.checked_sub(timestep).and_then(|origin| ordinal_at.get(&origin)) else { continue };
            let follows =
                at > lane.state.oldest && run.rows.end == at && ordinal + u64::from(timestep > 0) == run.ordinals.end;
            if !follows {
                // The first row after a gap may be the last of a lost page.
                run.rows.start = at + u64::from(at > lane.state.oldest);
                run.ordinals.start = ordinal;
            }
            run.rows.end = at + 1;
            run.ordinals.end = ordinal + 1;
            let is_longer = run.rows.end - run.rows.start > longest.rows.end - longest.rows.start;
            if is_longer && timestep > 0 && self.can_end_run(track, at) {
                longest = run.clone();
            }
        }
        longest
    }

    /// Whether a row's header vouches for all of it, as far as any can.
    fn can_end_run(&self, track: usize, at: u64) -> bool {
        let size = self.layout.row_size as u64;
        let start = (track as u64 * self.lane_capacity() + at % self.lane_capacity()) * size;
        size > PAGE / 2 || start % PAGE + size <= PAGE
    }

    fn keep_only(&self, track: usize, Run { mut rows, ordinals }: Run) {
        if rows.is_empty() {
            let head = self.lane(track).state.head;
            rows = head..head;
        }
        let control = self.control(track);
        control.floor.store(rows.start, Relaxed);
        control.lane.publish(rows.end);
        control.cut_at.store(rows.end, Relaxed);
        control.loaded_at.store(0, Relaxed);
        // New rows will get the positions of those that were dropped.
        let capacity = self.lane_capacity() as usize;
        for plane in 0..self.layout.planes.len() {
            let slots = (track * capacity..(track + 1) * capacity).map_while(|index| self.updates_of(plane, index));
            slots.for_each(|slot| slot.forget_from(rows.end));
        }
        for ordinal in ordinals.end..ordinals.start + self.geometry.records {
            self.record(track, ordinal)[0].store(0, Relaxed);
        }
        control.episodes.store(ordinals.end, Relaxed);
        if let Some(id) = self.newest_id(track) {
            self.backing.next_episode().fetch_max(id.saturating_add(1), Relaxed);
        }
    }
}
