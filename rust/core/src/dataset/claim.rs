//! Beginning a segment: taking its name, and learning what it inherits.

use std::io::ErrorKind;
use std::path::Path;

use super::index::{Commit, IndexHeader};
use super::name::Name;
use super::{roster, snapshot};
use crate::error::{At, fail};
use crate::{Result, os};

/// Which segment a writer takes.
#[derive(Clone, Copy)]
pub enum Claim {
    /// The first of a new series of episode ids.
    NewSeries,
    /// The next attempt at a share. It inherits what the earlier ones have committed, and fences them off.
    Share { series: u32, share: u32 },
}

impl Claim {
    /// Takes a name by making its index appear, with the header whole. Also gives what counts of earlier attempts.
    pub(super) fn take(self, folder: &Path, uid: u64) -> Result<(Name, Vec<(Name, Commit)>)> {
        // The roster spares an appender the listing of every file. A name that it lacks shows as taken.
        let mut names = if let Claim::NewSeries = self { roster::enrolled(folder)? } else { Default::default() };
        loop {
            if names.is_empty() {
                names = roster::segments(folder)?;
            }
            if names.len() >= roster::MAX_SEGMENTS {
                let (folder, count) = (folder.display(), names.len());
                fail!(Invalid, "{folder} has had {count} writers, the limit: compact it with rs.save");
            }
            let (series, share) = match self {
                Claim::NewSeries => (names.last().map_or(0, |name| name.series.saturating_add(1)), 0),
                Claim::Share { series, share } => (series, share),
            };
            let newest = names.iter().rfind(|name| (name.series, name.share) == (series, share));
            let inherited = newest.map_or(Ok(Vec::new()), |&newest| snapshot::chain(folder, uid, newest))?;
            let name = Name { series, share, attempt: inherited.len() as u32 };
            let commits: Vec<Commit> = inherited.iter().map(|&(_, commit)| commit).collect();
            match os::publish(&name.index(folder), &IndexHeader::blank(uid, name, &commits), false) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => names.clear(),
                published => return published.at(&name.index(folder)).map(|()| (name, inherited)),
            }
        }
    }
}

/// Fails if a later attempt at this segment's share has begun, or another dataset has taken this one's place.
pub(super) fn check_not_fenced(folder: &Path, name: Name) -> Result<()> {
    // The segment's own files outlast a replacement if Windows has them mapped. A folder that was moved is fine.
    if !folder.join(roster::FILE).exists() && folder.exists() {
        return Err(os::deleted()).at(&folder.join(roster::FILE));
    }
    if (Name { attempt: name.attempt + 1, ..name }).index(folder).exists() {
        fail!(Fenced, "another run has taken over writing {}; this one's later steps are ignored", folder.display());
    }
    Ok(())
}
