//! Transitions on their way in.

use crate::layout::Field;

/// One field of several steps, in its stored dtype.
#[derive(Clone, Copy, Default)]
pub struct Values<'a> {
    /// The values back to back. Empty stands for zeros, or for empty strings.
    pub data: &'a [u8],
    /// Where each value ends, for a variable field.
    pub ends: &'a [usize],
}

impl<'a> Values<'a> {
    #[inline]
    pub(crate) fn get(&self, field: &Field, step: usize) -> &'a [u8] {
        if self.data.is_empty() {
            &[]
        } else if field.variable {
            &self.data[if step == 0 { 0 } else { self.ends[step - 1] }..self.ends[step]]
        } else {
            &self.data[step * field.size()..][..field.size()]
        }
    }
}

/// Some transitions, field by field.
#[derive(Clone, Copy)]
pub struct Steps<'a> {
    pub count: usize,
    /// The fields of `obs`.
    pub before: &'a [Values<'a>],
    /// Every field of the layout, with `next_obs` as the observation.
    pub after: &'a [Values<'a>],
}
