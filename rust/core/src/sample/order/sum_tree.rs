//! A sum tree with eight children to a node, one cache line each, that works on a whole batch a level at a time.

use memmap2::MmapMut;

use super::descent::{ARITY, Node, descend};
use crate::error::fail;
use crate::{Result, os, racy};

/// The smallest weight is tracked for blocks of this many leaves.
const BLOCK: usize = 512;

/// The smallest positive weight among some, and how many have it.
#[derive(Clone, Copy, Default)]
struct Least {
    weight: f64,
    count: usize,
}

impl Least {
    #[inline]
    fn add(&mut self, weight: f64) {
        if weight > 0.0 && (self.count == 0 || weight < self.weight) {
            *self = Least { weight, count: 1 };
        } else if weight > 0.0 && weight == self.weight {
            self.count += 1;
        }
    }

    /// One weight changed. If the smallest is gone, it is found again among `all`, which are as they are now.
    #[inline]
    fn replace(&mut self, old: f64, new: f64, all: impl Iterator<Item = f64>) {
        self.add(new);
        if old > 0.0 && old == self.weight {
            self.count -= 1;
            if self.count == 0 {
                *self = Least::default();
                all.for_each(|weight| self.add(weight));
            }
        }
    }
}

pub struct SumTree {
    /// Untouched pages cost nothing, so neither do leaves that were never set.
    memory: MmapMut,
    /// The first node of each level, from the leaves to the single node at the top, and then the end.
    levels: Vec<usize>,
    blocks: Vec<Least>,
    /// Over the blocks' weights.
    least: Least,
    /// The nodes whose sums are out of date.
    stale: Vec<usize>,
}

#[inline]
fn sum(node: &Node) -> f64 {
    ((node[0] + node[4]) + (node[2] + node[6])) + ((node[1] + node[5]) + (node[3] + node[7]))
}

impl SumTree {
    pub fn new(leaves: usize) -> Result<SumTree> {
        let (mut levels, mut entries) = (vec![0], leaves.max(1).next_multiple_of(BLOCK));
        while entries > 1 {
            entries = entries.div_ceil(ARITY);
            levels.push(levels[levels.len() - 1] + entries);
        }
        let size = levels[levels.len() - 1] * size_of::<Node>();
        let Ok(memory) = MmapMut::map_anon(size) else {
            fail!(Memory, "there is no memory for {size} bytes of priorities")
        };
        os::prefer_huge_pages(memory.as_ptr(), size);
        let blocks = vec![Least::default(); leaves.div_ceil(BLOCK)];
        Ok(SumTree { memory, levels, blocks, least: Least::default(), stale: Vec::new() })
    }

    #[inline]
    pub fn weight(&self, leaf: usize) -> f64 {
        bytemuck::cast_slice(&self.memory)[..self.levels[1] * ARITY].get(leaf).copied().unwrap_or(0.0)
    }

    /// The smallest positive weight, or 0.
    pub fn least(&self) -> f64 {
        self.least.weight
    }

    /// Sets a leaf to a finite weight that is not negative. The sums follow at `settle`.
    #[inline]
    pub fn set(&mut self, leaf: usize, weight: f64) {
        let leaves: &mut [f64] = bytemuck::cast_slice_mut(&mut self.memory);
        let old = std::mem::replace(&mut leaves[leaf], weight);
        let block = &mut self.blocks[leaf / BLOCK];
        let before = block.weight;
        block.replace(old, weight, leaves[leaf / BLOCK * BLOCK..][..BLOCK].iter().copied());
        let after = block.weight;
        if after != before {
            self.least.replace(before, after, self.blocks.iter().map(|block| block.weight));
        }
        if self.stale.last() != Some(&(leaf / ARITY)) {
            self.stale.push(leaf / ARITY);
        }
    }

    /// Brings the sums up to date. Each is made afresh from its children, because adding differences drifts.
    pub fn settle(&mut self) {
        let nodes: &mut [Node] = bytemuck::cast_slice_mut(&mut self.memory);
        for level in self.levels.windows(3) {
            if self.stale.len() > level[1] - level[0] {
                self.stale.clear();
                self.stale.extend(0..level[1] - level[0]);
            }
            for node in &mut self.stale {
                nodes[level[1] + *node / ARITY][*node % ARITY] = sum(&nodes[level[0] + *node]);
                *node /= ARITY;
            }
        }
        self.stale.clear();
        self.stale.shrink_to(1 << 16);
    }

    pub fn total(&self) -> f64 {
        sum(&bytemuck::cast_slice(&self.memory)[self.levels[self.levels.len() - 2]])
    }

    /// Finds the leaf that each point below the total falls on. The points are used up.
    ///
    /// Very rarely, rounding carries a point past the last weight of a node. The leaf found then has no weight.
    pub fn find(&self, points: &mut [f64], leaves: &mut Vec<usize>) {
        let nodes: &[Node] = bytemuck::cast_slice(&self.memory);
        leaves.clear();
        leaves.resize(points.len(), 0);
        for level in self.levels.windows(2).rev() {
            let nodes = &nodes[level[0]..level[1]];
            racy::touch_items(nodes, leaves.iter().copied());
            descend(nodes, leaves, points);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn agrees_with_a_list() {
        let mut rng = rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(0);
        for leaves in [1, 7, 513, 5000] {
            let (mut tree, mut list) = (SumTree::new(leaves).unwrap(), vec![0.0; leaves]);
            for _ in 0..300 {
                for _ in 0..rng.random_range(1..60) {
                    let leaf = rng.random_range(0..leaves);
                    list[leaf] = f64::from(rng.random_range(0..40u8).saturating_sub(20));
                    tree.set(leaf, list[leaf]);
                }
                tree.settle();
                assert_eq!(tree.total(), list.iter().sum::<f64>());
                assert_eq!(
                    tree.least(),
                    list.iter().copied().filter(|&weight| weight > 0.0).reduce(f64::min).unwrap_or(0.0)
                );
                if tree.total() > 0.0 {
                    let point = rng.random_range(0.0..tree.total());
                    let mut found = Vec::new();
                    tree.find(&mut [point, tree.total() * 1.001], &mut found);
                    let (weight, before): (_, f64) = (tree.weight(found[0]), list[..found[0]].iter().sum());
                    assert!(weight == list[found[0]] && (before..before + weight).contains(&point));
                    assert_eq!(tree.weight(found[1]), list.get(found[1]).copied().unwrap_or(0.0));
                }
            }
        }
    }
}
