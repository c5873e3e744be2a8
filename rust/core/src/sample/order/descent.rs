//! One step down a sum tree, for many points. With AVX2 it takes four at a time, and rounds just the same.

pub const ARITY: usize = 8;

/// The sums of a node's children.
pub type Node = [f64; ARITY];

/// Moves each point from its node to the child that it falls on, and takes the sums before that child off it.
pub fn descend(nodes: &[Node], indices: &mut [usize], points: &mut [f64]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let ((index_fours, indices), (point_fours, points)) = (indices.as_chunks_mut(), points.as_chunks_mut());
        // SAFETY: the processor has AVX2.
        unsafe { in_fours(nodes, index_fours, point_fours) };
        return singly(nodes, indices, points);
    }
    singly(nodes, indices, points);
}

/// Rounding can carry a point past the last node of a level.
#[inline(always)]
fn node(nodes: &[Node], index: usize) -> &Node {
    &nodes[index.min(nodes.len() - 1)]
}

fn singly(nodes: &[Node], indices: &mut [usize], points: &mut [f64]) {
    for (index, point) in indices.iter_mut().zip(points) {
        let node = node(nodes, *index);
        // Three halvings, each without a branch, as no predictor could guess them.
        let mut pass = |left: f64| {
            let rest = (*point - left).to_bits();
            let beyond = rest >> 63 == 0;
            *point = f64::from_bits(std::hint::select_unpredictable(beyond, rest, point.to_bits()));
            usize::from(beyond)
        };
        let mut child = 4 * pass((node[0] + node[1]) + (node[2] + node[3]));
        child += 2 * pass(node[child] + node[child + 1]);
        child += pass(node[child]);
        *index = *index * ARITY + child;
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn in_fours(nodes: &[Node], indices: &mut [[usize; 4]], points: &mut [[f64; 4]]) {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    for (indices, points) in indices.iter_mut().zip(points) {
        let own = |lane: usize| node(nodes, indices[lane]);
        // The first of two neighbouring children in each of the four nodes, and the sum of both.
        let pair = |child: usize| {
            let both = |lane: usize| cast([own(lane)[child], own(lane)[child + 1]]);
            let (even, odd) = (_mm256_set_m128d(both(2), both(0)), _mm256_set_m128d(both(3), both(1)));
            let first = _mm256_unpacklo_pd(even, odd);
            (first, _mm256_add_pd(first, _mm256_unpackhi_pd(even, odd)))
        };
        let (pairs, mut index, mut point) = ([pair(0), pair(2), pair(4), pair(6)], cast(*indices), cast(*points));
        let mut pass = |left: __m256d| {
            let beyond = _mm256_cmp_pd::<_CMP_GE_OQ>(point, left);
            point = _mm256_sub_pd(point, _mm256_and_pd(left, beyond));
            // A comparison that holds gives -1.
            index = _mm256_sub_epi64(_mm256_add_epi64(index, index), _mm256_castpd_si256(beyond));
            beyond
        };
        let half = pass(_mm256_add_pd(pairs[0].1, pairs[1].1));
        let quarter = pass(_mm256_blendv_pd(pairs[0].1, pairs[2].1, half));
        let first_of = |pair: usize| _mm256_blendv_pd(pairs[pair].0, pairs[pair + 2].0, half);
        pass(_mm256_blendv_pd(first_of(0), first_of(1), quarter));
        (*indices, *points) = (cast(index), cast(point));
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn every_processor_finds_the_same_children() {
        let mut rng = rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(0);
        // Whole numbers make ties, and tenths make rounding.
        for unit in [1.0, 0.1] {
            let mut number = |below: u8| f64::from(rng.random_range(0..below)) * unit;
            let nodes: Vec<Node> = (0..50).map(|_| std::array::from_fn(|_| number(4))).collect();
            let points: Vec<f64> = (0..4003).map(|_| number(20)).collect();
            let mut expected = ((0..points.len()).map(|index| index % 53).collect::<Vec<_>>(), points);
            let mut found = expected.clone();
            singly(&nodes, &mut expected.0, &mut expected.1);
            descend(&nodes, &mut found.0, &mut found.1);
            assert_eq!(found, expected);
        }
    }
}
