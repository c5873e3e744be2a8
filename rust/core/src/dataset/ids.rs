//! The episode ids that a share has used. An id that starts twice, or a trim from a wrong length, would leave records
//! that no reader can replay, so a writer asks here first.

use std::collections::BTreeMap;
use std::ops::Range;

use super::index::MAX_ID;
use crate::Result;
use crate::error::fail;

pub struct Ids {
    /// The stored steps of each episode that was inherited or came with its id, unless it was dropped.
    lengths: BTreeMap<u64, u64>,
    /// The ids that the writer chose. They are consecutive, so a writer that is given none takes no memory here.
    chosen: Range<u64>,
    /// Once an id was given, the next free one may be another share's.
    are_given: bool,
}

impl Ids {
    /// `inherited` has the id and the length of each episode of the earlier attempts. All ids are below `next`.
    pub fn new(inherited: BTreeMap<u64, u64>, next: u64) -> Ids {
        Ids { lengths: inherited, chosen: next..next, are_given: false }
    }

    /// The id of a new episode.
    pub fn take(&mut self, given: Option<u64>) -> Result<u64> {
        let Some(id) = given else {
            if self.are_given {
                fail!(Invalid, "id: expected one for each episode of this share, got a step that starts one without");
            }
            self.chosen.end += 1;
            return Ok(self.chosen.end - 1);
        };
        if id >= MAX_ID || self.chosen.contains(&id) || self.lengths.contains_key(&id) {
            fail!(Invalid, "id: expected an unused episode id, got {id}; the step is not stored");
        }
        self.are_given = true;
        self.lengths.insert(id, 0);
        Ok(id)
    }

    /// Notes that an episode has `length` steps by now.
    pub fn grew(&mut self, id: u64, length: u64) {
        if let Some(stored) = self.lengths.get_mut(&id) {
            *stored = length;
        }
    }

    /// Notes that an episode of `length` steps keeps `keep`. With 0 its id is free again.
    pub fn trim(&mut self, id: u64, length: u64, keep: u64) -> Result<()> {
        let is_so_long = match self.lengths.get(&id) {
            Some(&stored) => stored == length,
            None => self.chosen.contains(&id),
        };
        if !is_so_long || keep > length {
            fail!(Invalid, "cannot trim episode {id} from {length} steps to {keep}: it does not have them");
        }
        if keep == 0 {
            self.lengths.remove(&id);
        } else {
            self.grew(id, keep);
        }
        Ok(())
    }
}
