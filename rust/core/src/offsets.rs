//! Finds which of many consecutive stretches holds a position, in constant time.

use crate::{os, racy};

/// The lengths of some stretches, laid end to end.
pub struct Offsets {
    /// Where each stretch starts, then the total.
    starts: Vec<u64>,
    /// The stretch that holds each multiple of `1 << shift`, then the last stretch.
    buckets: Vec<u32>,
    shift: u32,
}

impl Offsets {
    /// `starts` rises from 0 and ends with the total. It has fewer than 2^32 entries.
    pub fn new(starts: Vec<u64>) -> Offsets {
        let (count, total) = (starts.len() - 1, starts[starts.len() - 1]);
        let wanted = (count as u64).max((count as u64 * 4).min(1 << 12)).max(1);
        let shift = (total / wanted).max(1).ilog2();
        let mut buckets = os::table((total >> shift) as usize + 2);
        for (stretch, &end) in starts[1..].iter().enumerate() {
            buckets.resize(end.div_ceil(1 << shift) as usize, stretch as u32);
        }
        buckets.push(count.saturating_sub(1) as u32);
        Offsets { starts, buckets, shift }
    }

    #[inline]
    pub fn total(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    #[inline]
    pub fn start(&self, stretch: usize) -> u64 {
        self.starts[stretch]
    }

    #[inline]
    pub fn length(&self, stretch: usize) -> u64 {
        self.starts[stretch + 1] - self.starts[stretch]
    }

    /// The stretch that holds `position`, which is below the total, and how far into it that is.
    #[inline]
    pub fn find(&self, position: u64) -> (usize, u64) {
        let bucket = (position >> self.shift) as usize;
        let mut stretch = self.buckets[bucket] as usize;
        stretch += usize::from(self.starts[stretch + 1] <= position);
        if self.starts[stretch + 1] <= position {
            let last = self.buckets[bucket + 1] as usize;
            stretch += self.starts[stretch + 1..=last].partition_point(|&start| start <= position);
        }
        (stretch, position - self.starts[stretch])
    }

    /// As `find` for each position. Each table is read for all of them in turn, so that the cache misses overlap.
    #[inline]
    pub fn find_all(&self, positions: &[u64]) -> impl Iterator<Item = (usize, u64)> {
        let buckets = positions.iter().map(|position| (position >> self.shift) as usize);
        racy::touch_items(&self.buckets, buckets.clone());
        racy::touch_items(&self.starts, buckets.map(|bucket| self.buckets[bucket] as usize + 1));
        positions.iter().map(|&position| self.find(position))
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn agrees_with_counting() {
        let mut rng = rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(0);
        for _ in 0..200 {
            let mut length = || if rng.random_bool(0.05) { rng.random_range(1..3000) } else { rng.random_range(1..4) };
            let lengths: Vec<u64> = (0..length() * 9 % 100).map(|_| length()).collect();
            let ends = lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length) + length));
            let offsets = Offsets::new(std::iter::once(0).chain(ends).collect());
            let expected = lengths.iter().enumerate().flat_map(|(stretch, &n)| (0..n).map(move |at| (stretch, at)));
            assert!(expected.eq((0..offsets.total()).map(|position| offsets.find(position))));
        }
    }
}
