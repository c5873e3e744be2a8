//! A batch: all its columns in one block of memory, which it owns.

use std::sync::{Arc, Mutex};

use rand::RngExt;

use super::order::Rng;
use crate::Result;
use crate::error::fail;

const ALIGNMENT: usize = 64;
const SPARE_BLOCKS: usize = 4;

/// Blocks of batches that were dropped. Using one again saves the page faults and the zeroing of new memory.
pub type Spares = Arc<Mutex<Vec<Vec<u8>>>>;

pub struct Block {
    start: *mut u8,
    size: usize,
    owner: Option<(Vec<u8>, Spares)>,
}

// SAFETY: the block is the only way to its bytes.
unsafe impl Send for Block {}
// SAFETY: as above, and a shared block gives only an address.
unsafe impl Sync for Block {}

impl Block {
    /// Memory that stays the caller's, such as a pinned staging buffer.
    ///
    /// # Safety
    /// It outlives the block and any batch in it, nothing else uses it meanwhile, and it is aligned to 8 bytes.
    pub unsafe fn lent(start: *mut u8, size: usize) -> Block {
        Block { start, size, owner: None }
    }

    fn take(pool: &Spares, size: usize) -> Result<Block> {
        // The pool is never waited for: after a fork its lock may be held by a thread that no longer exists.
        let spare = pool.try_lock().ok().and_then(|mut spares| spares.pop());
        let wanted = size.saturating_add(ALIGNMENT);
        let mut bytes = match spare.filter(|bytes| (wanted..=wanted.saturating_mul(2)).contains(&bytes.len())) {
            Some(bytes) => bytes,
            None => match bytemuck::try_zeroed_vec(wanted) {
                Ok(bytes) => bytes,
                Err(()) => fail!(Memory, "there is no memory for a batch of {size} bytes"),
            },
        };
        let start = bytes.as_mut_ptr().wrapping_add(bytes.as_ptr().align_offset(ALIGNMENT));
        Ok(Block { start, size, owner: Some((bytes, pool.clone())) })
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn is_lent(&self) -> bool {
        self.owner.is_none()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some((bytes, pool)) = self.owner.take()
            && let Ok(mut spares) = pool.try_lock()
            && spares.len() < SPARE_BLOCKS
        {
            spares.push(bytes);
        }
    }
}

/// The size of a column's value, and whether there is one for each cell or one for each window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Width {
    pub bytes: usize,
    pub per_cell: bool,
    /// Each byte of a cell that is padding.
    pub padding: u8,
}

pub struct Batch {
    pub block: Block,
    /// The bytes in use.
    pub size: usize,
    /// Where each column starts in the block, and its bytes for one window.
    columns: Vec<(usize, usize)>,
    pub windows: usize,
    room: usize,
    /// The cells in each window.
    pub length: usize,
    /// The length of each window, when they are whole episodes.
    pub(super) lengths: Vec<usize>,
    /// The variable values.
    pub heap: Vec<u8>,
}

impl Batch {
    /// An empty batch with room for `room` windows, in `lent` if that is large enough.
    pub(super) fn new(
        widths: &[Width],
        room: usize,
        length: usize,
        pool: &Spares,
        lent: Option<Block>,
    ) -> Result<Batch> {
        let mut size = 0usize;
        let place = |width: &Width| {
            let window = width.bytes.saturating_mul(if width.per_cell { length } else { 1 });
            let start = size;
            size =
                size.saturating_add(window.saturating_mul(room)).saturating_add(ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
            (start, window)
        };
        let columns = widths.iter().map(place).collect();
        let block = lent.filter(|block| block.size >= size).map_or_else(|| Block::take(pool, size), Ok)?;
        Ok(Batch { block, size, columns, windows: 0, room, length, lengths: Vec::new(), heap: Vec::new() })
    }

    pub fn offset(&self, column: usize) -> usize {
        self.columns[column].0
    }

    /// Every column, at its offset.
    pub fn all(&self) -> &[u8] {
        // SAFETY: the block has at least `size` initialised bytes.
        unsafe { std::slice::from_raw_parts(self.block.start, self.size) }
    }

    /// A column's room for all its windows.
    #[inline]
    fn room(&mut self, column: usize) -> &mut [u8] {
        let (start, window) = self.columns[column];
        // SAFETY: the block has these bytes, initialised, and they are this batch's alone.
        unsafe { std::slice::from_raw_parts_mut(self.block.start.add(start), window * self.room) }
    }

    /// A column's values for the windows that are in the batch.
    pub fn column(&self, column: usize) -> &[u8] {
        let (start, window) = self.columns[column];
        &self.all()[start..][..window * self.windows]
    }

    /// A column's room for the next `count` windows.
    #[inline]
    pub(super) fn vacancy(&mut self, column: usize, count: usize) -> &mut [u8] {
        assert!(self.windows + count <= self.room);
        let ((_, window), filled) = (self.columns[column], self.windows);
        &mut self.room(column)[filled * window..][..count * window]
    }

    /// Every column's room for the next `count` windows, and the heap.
    pub(super) fn vacancies(&mut self, count: usize) -> (Vec<&mut [u8]>, &mut Vec<u8>) {
        assert!(self.windows + count <= self.room);
        // SAFETY: as in `room`, and columns do not overlap.
        let vacancy = |&(start, window): &(usize, usize)| unsafe {
            std::slice::from_raw_parts_mut(self.block.start.add(start + self.windows * window), count * window)
        };
        (self.columns.iter().map(vacancy).collect(), &mut self.heap)
    }

    /// Has `fill` add the next windows through several smaller batches, of these sizes, which it fills completely.
    pub(super) fn in_parts(
        &mut self,
        sizes: impl Iterator<Item = usize>,
        fill: impl FnOnce(&mut [Batch]) -> Result<()>,
    ) -> Result<()> {
        let mut end = self.windows;
        let part = |room: usize| {
            let columns = self.columns.iter().map(|&(start, window)| (start + end * window, window)).collect();
            end += room;
            assert!(end <= self.room);
            // SAFETY: the parts do not overlap, each reaches only its room, and all are dropped before this returns.
            let block = unsafe { Block::lent(self.block.start, self.size) };
            Batch { block, columns, windows: 0, room, lengths: Vec::new(), heap: Vec::new(), ..*self }
        };
        let mut parts: Vec<Batch> = sizes.map(part).collect();
        fill(&mut parts)?;
        assert!(parts.iter().all(|part| part.windows == part.room));
        self.windows = end;
        Ok(())
    }

    /// Removes a window by moving the last into its place.
    pub(super) fn swap_remove(&mut self, index: usize) {
        self.windows -= 1;
        if !self.lengths.is_empty() {
            self.lengths.swap_remove(index);
        }
        for column in 0..self.columns.len() {
            let ((_, window), last) = (self.columns[column], self.windows);
            self.room(column).copy_within(last * window..(last + 1) * window, index * window);
        }
    }

    /// Puts the windows of a finished batch in a random order.
    pub(super) fn shuffle(&mut self, rng: &mut Rng) {
        for last in (1..self.windows).rev() {
            let other = rng.random_range(0..=last as u64) as usize;
            if other == last {
                continue;
            }
            for column in 0..self.columns.len() {
                let (_, window) = self.columns[column];
                let (before, rest) = self.room(column).split_at_mut(last * window);
                before[other * window..][..window].swap_with_slice(&mut rest[..window]);
            }
        }
    }

    /// Gives the windows another length, cutting them or padding them.
    pub(super) fn resize(&mut self, widths: &[Width], length: usize) -> Result<()> {
        let pool = self.block.owner.as_ref().map(|(_, pool)| pool.clone()).unwrap_or_default();
        let mut resized = Batch::new(widths, self.room, length, &pool, None)?;
        for (column, width) in widths.iter().enumerate() {
            let (from, to) = (self.columns[column].1, resized.columns[column].1);
            let target = resized.vacancy(column, self.windows);
            target.fill(width.padding);
            for (old, new) in self.column(column).chunks(from.max(1)).zip(target.chunks_mut(to.max(1))) {
                new[..from.min(to)].copy_from_slice(&old[..from.min(to)]);
            }
        }
        let (lengths, heap) = (std::mem::take(&mut self.lengths), std::mem::take(&mut self.heap));
        *self = Batch { windows: self.windows, lengths, heap, ..resized };
        Ok(())
    }
}
