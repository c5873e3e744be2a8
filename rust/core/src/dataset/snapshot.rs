//! A dataset's files as they were committed at one moment. Opening one reads no record and no row.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::index::Commit;
use super::name::Name;
use super::replace::LastReader;
use super::segment::{Segment, read_header};
use super::{Description, roster};
use crate::error::fail;
use crate::{Result, os};

pub struct Snapshot {
    pub folder: PathBuf,
    pub description: Description,
    pub(super) segments: Vec<Segment>,
    _last: LastReader,
}

/// Enough to open the same snapshot again, however the dataset has grown.
#[derive(Serialize, Deserialize)]
pub struct Pin {
    uid: u64,
    commits: Vec<(Name, Commit)>,
}

/// What counts of each attempt at a share, according to its newest.
pub(super) fn chain(folder: &Path, uid: u64, newest: Name) -> Result<Vec<(Name, Commit)>> {
    let header = read_header(folder, uid, newest)?;
    let commits = header.inherited.into_iter().chain([header.commit]);
    Ok((0..).zip(commits).map(|(attempt, commit)| (Name { attempt, ..newest }, commit)).collect())
}

/// What counts of every segment now, in the order of their names.
fn commits(folder: &Path, uid: u64) -> Result<Vec<(Name, Commit)>> {
    let names = roster::segments(folder)?;
    let newest: BTreeMap<_, _> = names.into_iter().map(|name| ((name.series, name.share), name)).collect();
    Ok(newest.into_values().map(|name| chain(folder, uid, name)).collect::<Result<Vec<_>>>()?.concat())
}

/// As [`Snapshot::cost_given`], without mapping anything.
pub fn cost_given(folder: &Path) -> Result<bool> {
    Ok(commits(folder, Description::read(folder)?.uid)?
        .iter()
        .any(|(_, commit)| commit.flags & Commit::COST_GIVEN != 0))
}

impl Snapshot {
    pub fn open(folder: &Path) -> Result<Snapshot> {
        let description = Description::read(folder)?;
        let commits = commits(folder, description.uid)?;
        Snapshot::of(folder, description, commits)
    }

    pub fn reopen(folder: &Path, pin: Pin) -> Result<Snapshot> {
        let description = Description::read(folder)?;
        if description.uid != pin.uid {
            fail!(Format, "{} was replaced by another dataset after it was opened", folder.display());
        }
        Snapshot::of(folder, description, pin.commits)
    }

    /// `commits` are in the order of their names.
    pub(super) fn of(folder: &Path, description: Description, commits: Vec<(Name, Commit)>) -> Result<Snapshot> {
        let (mut segments, mut id_base) = (Vec::new(), 0u64);
        let map_planes = os::may_map_more(commits.len() * (3 + description.layout.planes.len()));
        for series in commits.chunk_by(|a, b| a.0.series == b.0.series) {
            for &(name, commit) in series.iter().filter(|(_, commit)| commit.records > 0 && commit.is_sound()) {
                segments.push(Segment::open(folder, &description, (name, commit), id_base, map_planes)?);
            }
            id_base = id_base.saturating_add(series.iter().map(|(_, commit)| commit.next_id).max().unwrap_or(0));
        }
        let snapshot =
            Snapshot { folder: folder.to_owned(), description, segments, _last: LastReader(folder.to_owned()) };
        let rows: u64 = snapshot.segments.iter().map(|segment| segment.commit.rows).sum();
        if snapshot.steps() > rows {
            fail!(
                Format,
                "{} is damaged: it claims {} steps in {rows} rows",
                folder.display(),
                snapshot.steps() as i64
            );
        }
        Ok(snapshot)
    }

    pub fn pin(&self) -> Pin {
        let commits = self.segments.iter().map(|segment| (segment.name, segment.commit)).collect();
        Pin { uid: self.description.uid, commits }
    }

    pub fn steps(&self) -> u64 {
        self.segments.iter().fold(0, |steps, segment| steps.wrapping_add_signed(segment.commit.steps))
    }

    /// The bytes of rows, planes and heap.
    pub fn size(&self) -> u64 {
        self.segments.iter().flat_map(|segment| &segment.parts).map(|part| part.size as u64).sum()
    }

    pub fn cost_given(&self) -> bool {
        self.segments.iter().any(|segment| segment.commit.flags & Commit::COST_GIVEN != 0)
    }
}
