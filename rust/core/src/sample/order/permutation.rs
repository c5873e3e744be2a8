//! One shuffled pass over some numbers, in constant memory.

use std::ops::Range;
use std::sync::Arc;

/// Scrambles two numbers into one: SplitMix64's output function on a Weyl sequence.
#[inline]
pub fn mix(key: u64, value: u64) -> u64 {
    let mut bits = key.wrapping_add(value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// A keyed permutation of `0..count`: a Feistel network on the next power of two, repeated until it lands inside.
#[derive(Clone, Copy)]
struct Permutation {
    count: u64,
    low_bits: u32,
    high_bits: u32,
    keys: [u64; 6],
}

impl Permutation {
    fn new(count: u64, key: u64) -> Permutation {
        // On very few bits a Feistel network reaches the permutations unevenly.
        let bits = count.max(1).next_power_of_two().ilog2().max(8);
        let keys = std::array::from_fn(|round| mix(key, round as u64));
        Permutation { count, low_bits: bits / 2, high_bits: bits - bits / 2, keys }
    }

    #[inline]
    fn get(&self, mut value: u64) -> u64 {
        let scramble = |half: u64, key: u64, bits: u32| {
            let product = u128::from(half ^ key) * 0x9e37_79b9_7f4a_7c15;
            ((product >> 64) as u64 ^ product as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> (64 - bits)
        };
        loop {
            let (mut high, mut low) = (value >> self.low_bits, value & ((1 << self.low_bits) - 1));
            for keys in self.keys.chunks_exact(2) {
                high ^= scramble(low, keys[0], self.high_bits);
                low ^= scramble(high, keys[1], self.low_bits);
            }
            value = (high << self.low_bits) | low;
            if value < self.count {
                return value;
            }
        }
    }
}

/// Part `index` of `0..total`, cut into `parts` that differ in size by one at most.
pub fn part(total: u64, index: u64, parts: u64) -> Range<u64> {
    let edge = |index| (u128::from(total) * u128::from(index) / u128::from(parts)) as u64;
    edge(index)..edge(index + 1)
}

/// The numbers are cut into blocks, and the blocks shuffled by `key`. A rank takes one stretch of that sequence,
/// and goes through it a group at a time, shuffling each by `salt`. So ranks that share only the key never overlap.
#[derive(Clone)]
pub struct Shuffle {
    block_bits: u32,
    blocks: Permutation,
    stretch: Range<u64>,
    pub group: u64,
    key: u64,
    salt: u64,
    current: Group,
}

#[derive(Clone)]
struct Group {
    positions: Range<u64>,
    shuffle: Permutation,
    /// The first number of each block that it touches.
    firsts: Arc<[u64]>,
}

impl Shuffle {
    /// `block` is a power of two.
    pub fn new(total: u64, block: u64, group: u64, key: u64, salt: u64, stretch: Range<u64>) -> Shuffle {
        let blocks = Permutation::new(total / block, key);
        let current = Group { positions: 0..0, shuffle: blocks, firsts: Arc::default() };
        Shuffle { block_bits: block.ilog2(), blocks, stretch, group, key, salt, current }
    }

    pub fn count(&self) -> u64 {
        self.stretch.end - self.stretch.start
    }

    /// The number at `position`, which is below the count.
    #[inline]
    pub fn get(&mut self, position: u64) -> u64 {
        // Blocks of one are shuffled well enough already.
        if self.block_bits == 0 && self.salt == 0 && self.group >= self.count() {
            return self.in_sequence(self.stretch.start + position);
        }
        if !self.current.positions.contains(&position) {
            self.enter(position / self.group);
        }
        let Group { positions, shuffle, firsts } = &self.current;
        let start = self.stretch.start + positions.start;
        let at = start + shuffle.get(position - positions.start);
        match firsts.get(((at >> self.block_bits) - (start >> self.block_bits)) as usize) {
            Some(first) => first + self.within_block(at),
            None => self.in_sequence(at),
        }
    }

    fn enter(&mut self, group: u64) {
        let positions = self.positions(group);
        let shuffle = Permutation::new(positions.end - positions.start, mix(mix(self.key, self.salt), group));
        let runs = if self.block_bits == 0 { Vec::new() } else { self.blocks_of(group) };
        let firsts = runs.iter().map(|run| run.start - self.within_block(run.start)).collect();
        self.current = Group { positions, shuffle, firsts };
    }

    /// The runs of consecutive numbers that make up a group.
    pub fn blocks_of(&self, group: u64) -> Vec<Range<u64>> {
        let positions = self.positions(group);
        let (mut at, end) = (self.stretch.start + positions.start, self.stretch.start + positions.end);
        let mut runs = Vec::new();
        while at < end {
            let (first, count) = (self.in_sequence(at), ((1 << self.block_bits) - self.within_block(at)).min(end - at));
            runs.push(first..first + count);
            at += count;
        }
        runs
    }

    #[inline]
    fn within_block(&self, at: u64) -> u64 {
        at & ((1 << self.block_bits) - 1)
    }

    fn positions(&self, group: u64) -> Range<u64> {
        let edge = |group: u64| group.saturating_mul(self.group).min(self.count());
        edge(group)..edge(group + 1)
    }

    /// A last block that is not full stays last.
    #[inline]
    fn in_sequence(&self, at: u64) -> u64 {
        let block = at >> self.block_bits;
        if block < self.blocks.count { (self.blocks.get(block) << self.block_bits) + self.within_block(at) } else { at }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_with_different_salts_cover_everything_once() {
        for (total, block, group, ranks) in [(0, 1, 9, 1), (1, 1, 9, 2), (1000, 1, u64::MAX, 3), (5003, 16, 128, 2)] {
            let mut seen = Vec::new();
            for rank in 0..ranks {
                let mut shuffle = Shuffle::new(total, block, group, 7, rank, part(total, rank, ranks));
                let numbers: Vec<u64> = (0..shuffle.count()).map(|position| shuffle.get(position)).collect();
                let mut first_group = numbers[..numbers.len().min(group as usize)].to_vec();
                let mut announced: Vec<u64> = shuffle.blocks_of(0).into_iter().flatten().collect();
                first_group.sort_unstable();
                announced.sort_unstable();
                assert_eq!(first_group, announced);
                seen.extend(numbers);
            }
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..total));
        }
    }

    #[test]
    fn every_order_of_four_is_about_as_likely() {
        let mut counts = std::collections::HashMap::new();
        for key in 0..24_000 {
            let permutation = Permutation::new(4, key);
            *counts.entry([0, 1, 2, 3].map(|value| permutation.get(value))).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (850..1150).contains(count)), "{counts:?}");
    }
}
