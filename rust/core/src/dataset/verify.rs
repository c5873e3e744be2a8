//! Checks every committed byte against its checksum.

use super::name::part_size;
use super::segment::{Segment, read_header};
use super::{Description, Snapshot, roster};
use crate::error::fail;
use crate::{Result, os};

/// How far ahead of the check the disk is kept busy.
const AHEAD: usize = 16 << 20;
/// A report names no more episodes than this.
const NAMED: usize = 20;

impl Snapshot {
    /// Calls `progress` with the bytes checked so far, now and then. It can stop the check by returning false.
    /// With `ids`, which are sorted, only those episodes are checked, in the files as they were opened.
    pub fn verify(&self, ids: Option<&[u64]>, mut progress: impl FnMut(u64) -> bool) -> Result<()> {
        let (folder, mut checked, mut damaged) = (&self.folder, 0, Vec::new());
        if ids.is_none() && Description::read(folder)?.uid != self.description.uid {
            fail!(Format, "{} was replaced by another dataset after it was opened", folder.display());
        }
        for segment in &self.segments {
            let (mut requested, mut reported) = (vec![0; segment.parts.len()], checked);
            let before = damaged.len();
            let id = |number: usize| segment.id_base.wrapping_add(segment.records()[number].id);
            let wanted = |&number: &usize| ids.is_none_or(|ids| ids.binary_search(&id(number)).is_ok());
            for number in (0..segment.records().len()).filter(wanted) {
                match self.check(segment, number, &mut requested, if ids.is_some() { AHEAD / 64 } else { AHEAD })? {
                    Some(bytes) => checked += bytes,
                    None => damaged.push((id(number), segment.name)),
                }
                if checked - reported >= AHEAD as u64 {
                    reported = checked;
                    if !progress(checked) {
                        return Ok(());
                    }
                }
            }
            if damaged.len() == before && !segment.records_are_intact() {
                fail!(Format, "{} is damaged: its records fail their checksum", segment.name.index(folder).display());
            }
        }
        if !damaged.is_empty() {
            damaged.sort_unstable();
            damaged.dedup();
            let named: Vec<_> =
                damaged.iter().take(NAMED).map(|(id, name)| format!("episode {id} (segment {name})")).collect();
            let more =
                if damaged.len() > NAMED { format!(" and {} more", damaged.len() - NAMED) } else { String::new() };
            fail!(Format, "{} is damaged: the checksum fails for {}{more}", folder.display(), named.join(", "));
        }
        progress(checked);
        if ids.is_some() {
            return Ok(());
        }
        for name in roster::segments(folder)? {
            if read_header(folder, self.description.uid, name)?.blemished {
                fail!(Format, "one copy of the commit in {} is damaged; no episode is", name.index(folder).display());
            }
        }
        roster::verify(folder, self.segments.iter().map(|segment| segment.name))
    }

    /// The number of data bytes that a record covers, if they and the record are as they were written.
    fn check(&self, segment: &Segment, number: usize, requested: &mut [usize], ahead: usize) -> Result<Option<u64>> {
        let (layout, record) = (&self.description.layout, &segment.records()[number]);
        let (rows, heap) = segment.start_of(number);
        let mut data = Vec::with_capacity(segment.parts.len());
        for (part, requested) in requested.iter_mut().enumerate() {
            let edges =
                part_size(layout, part, rows, heap).zip(part_size(layout, part, record.rows_end, record.heap_end));
            let Some((start, end)) = edges.map(|(start, end)| (start as usize, end as usize)) else { return Ok(None) };
            let Some(bytes) = segment.read(part, start..end)? else { return Ok(None) };
            data.push(bytes);
            let map = segment.parts[part].mapped();
            *requested = start.max(*requested);
            if *requested < map.len().min(end + ahead / 2) {
                let wanted = &map[*requested..map.len().min(end + ahead)];
                os::will_need(wanted.as_ptr(), wanted.len());
                *requested += wanted.len();
            }
        }
        let size = data.iter().map(|bytes| bytes.len() as u64).sum();
        Ok((record.checksum(data.iter().map(|bytes| &**bytes)) == record.crc).then_some(size))
    }
}
