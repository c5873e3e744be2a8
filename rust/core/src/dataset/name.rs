//! The names of a segment's files.

use std::fmt;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::layout::{Layout, Place};

/// One writer's files: an *attempt* at a *share* of a *series* of episode ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Name {
    pub series: u32,
    pub share: u32,
    pub attempt: u32,
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:04}-{:04}-{:02}", self.series, self.share, self.attempt)
    }
}

impl Name {
    /// The segment that a file belongs to, if any. A file manager's copy of one ("….index 2") belongs to it too.
    pub fn of_file(file_name: &str) -> Option<Name> {
        let (stem, _) = file_name.split_once('.')?;
        let mut numbers = stem.split('-').map(|number| number.parse().ok());
        let name = Name { series: numbers.next()??, share: numbers.next()??, attempt: numbers.next()?? };
        (name.to_string() == stem).then_some(name)
    }

    pub fn index(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{self}.index"))
    }

    /// The data files: the rows, each plane, and the heap if the layout has one.
    pub fn parts(&self, folder: &Path, layout: &Layout) -> Vec<PathBuf> {
        let planes = (0..layout.planes.len()).map(|plane| format!("plane{plane}"));
        let heap = layout.fields.iter().any(|field| matches!(field.place, Place::Heap { .. })).then(|| "heap".into());
        let endings = std::iter::once("rows".into()).chain(planes).chain(heap);
        endings.map(|ending: String| folder.join(format!("{self}.{ending}"))).collect()
    }
}

/// Where a data file ends after `rows` rows and `heap` bytes of heap. `part` counts as in [`Name::parts`].
pub fn part_size(layout: &Layout, part: usize, rows: u64, heap: u64) -> Option<u64> {
    match part.checked_sub(1).map(|plane| layout.planes.get(plane)) {
        None => rows.checked_mul(layout.row_size as u64),
        Some(Some(&field)) => rows.checked_mul(layout.fields[field].stride() as u64),
        Some(None) => Some(heap),
    }
}

/// Whether a file of this name in a dataset's folder is part of the dataset, or a draft that a killed writer left.
pub fn is_own_file(file_name: &str) -> bool {
    let is_ending = |ending: &str| {
        ["index", "rows", "heap"].contains(&ending)
            || ending.strip_prefix("plane").is_some_and(|plane| plane.parse::<u32>().is_ok())
    };
    let is_draft = |rest: &str| rest.len() == 6 && rest.bytes().all(|byte| byte.is_ascii_alphanumeric());
    ["dataset.json", "roster", "annotations", "annotations.lock"].contains(&file_name)
        || is_numbered(file_name, "annotation-")
        || is_numbered(file_name, REPLACEMENT)
        || file_name.strip_prefix(".tmp").is_some_and(is_draft)
        || (Name::of_file(file_name).is_some() && file_name.split_once('.').is_some_and(|(_, end)| is_ending(end)))
}

/// How the name begins of a folder that a [link](super::replace) leads to.
pub(super) const REPLACEMENT: &str = "replacement-";

pub(super) fn is_numbered(file_name: &str, prefix: &str) -> bool {
    file_name.strip_prefix(prefix).is_some_and(|rest| rest.len() == 16 && rest.bytes().all(|it| it.is_ascii_hexdigit()))
}
