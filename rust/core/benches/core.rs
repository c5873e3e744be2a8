//! The gather, the ring and the tree without Python, to judge a change by: `cargo bench -p rollstore-core`.

use std::hint::black_box;
use std::sync::Arc;

use criterion::{Criterion, criterion_group, criterion_main};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use rollstore_core::block::{Block, Values};
use rollstore_core::dtype::Dtype;
use rollstore_core::intake::{Autoreset, Intake};
use rollstore_core::layout::{Field, Layout, Medium, Role};
use rollstore_core::racy;
use rollstore_core::ring::{Home, Ring, Writer};
use rollstore_core::sample::order::sum_tree::SumTree;
use rollstore_core::sample::{Anchor, Column, Input, OrderKind, Reads, Sampler, Shape, Spec, Stream, Value};
use rollstore_core::source::Source;

const ROWS: usize = 1_000_000;

/// A ring of steps with an observation of 17 floats and an action of 6, and what adds a step for each of its envs.
fn ring(envs: usize) -> (Arc<Ring>, impl FnMut()) {
    let fields = vec![
        Field::new("obs", Role::Obs, Dtype::Float32, &[17]),
        Field::new("action", Role::Step, Dtype::Float32, &[6]),
        Field::new("reward", Role::Step, Dtype::Float64, &[]),
        Field::new("terminated", Role::Step, Dtype::Bool, &[]),
        Field::new("truncated", Role::Step, Dtype::Bool, &[]),
    ];
    let layout = Layout::arrange(fields, Medium::Ring { compress: false }).unwrap();
    let ring = Arc::new(Ring::open(Home::Memory, 0, layout, "{}", ROWS as u64, envs).unwrap());
    let mut intake = Intake::new(Writer::new(ring.clone()), ring.layout().clone(), envs);
    let (all, zeros, ones, mut step): (Vec<usize>, _, _, u64) =
        ((0..envs).collect(), vec![0; envs * 68], vec![1; envs], 0);
    let add = move || {
        step += 1;
        let column = |data| Values { data, ends: &[] };
        let (zero, truncated) = (column(&zeros), column(if step % 1000 == 0 { &ones } else { &zeros }));
        let columns = [zero, zero, zero, zero, truncated];
        intake.add(&Block::of_transitions(&all, &[zero], &columns), Autoreset::Disabled).unwrap();
    };
    (ring, add)
}

fn adding(criterion: &mut Criterion) {
    for envs in [1, 64] {
        let (_ring, mut add) = ring(envs);
        criterion.bench_function(&format!("ring/add {envs}"), |bencher| bencher.iter(&mut add));
    }
}

fn gathering(criterion: &mut Criterion) {
    let (ring, mut add) = ring(1);
    (0..ROWS).for_each(|_| add());
    let field = |field, reads, dtype| Column::new(Value::Field { field, reads }, dtype);
    let cases = [
        ("uniform 256", 256, Shape::Step, 1),
        ("3-step 256", 256, Shape::Step, 3),
        ("16 slices of 64", 16, Shape::Inside(64), 1),
    ];
    for (name, batch_size, shape, n_step) in cases {
        let reward = if n_step == 1 {
            Value::Field { field: 2, reads: Reads::one(Anchor::Step, 1) }
        } else {
            Value::Sum { field: 2 }
        };
        let columns = vec![
            field(0, Reads::one(Anchor::Step, 0), Dtype::Float32),
            field(1, Reads::one(Anchor::Step, 1), Dtype::Float32),
            Column::new(reward, Dtype::Float32),
            field(0, Reads::one(Anchor::Last, 0), Dtype::Float32),
            field(3, Reads::one(Anchor::Last, 0), Dtype::Bool),
            field(4, Reads::one(Anchor::Last, 0), Dtype::Bool),
        ];
        let input = Input { source: Source::Ring(ring.clone()), fraction: 1.0, columns, required: Vec::new() };
        let spec = Spec { n_step, gamma: 0.99, ..Spec::new(batch_size, OrderKind::Uniform, shape) };
        let mut sampler = Sampler::new(spec, vec![input], Stream::new(0)).unwrap();
        criterion.bench_function(&format!("gather/{name}"), |bencher| bencher.iter(|| sampler.sample(None).unwrap()));
    }
}

/// The processor's own loads against relaxed atomic words, which every other processor uses.
fn copying(criterion: &mut Criterion) {
    // Zen's `rep movsb` crawls in the rare case of a target up to 31 bytes past its source's place in a page, which is
    // just where an allocator may put it.
    let mut memory = vec![0u64; 3000];
    let (source, rest) = memory.split_at_mut(1200);
    for size in [68, 7056] {
        let target = &mut bytemuck::cast_slice_mut(rest)[..size];
        for (name, copy) in [("native", racy::read as unsafe fn(_, &mut _)), ("words", racy::read_words)] {
            // SAFETY: the source has more than `size` bytes after its first four.
            let mut run = || unsafe { copy(black_box(source.as_ptr().cast::<u8>().add(4)), black_box(&mut *target)) };
            criterion.bench_function(&format!("copy/{size} bytes, {name}"), |bencher| bencher.iter(&mut run));
        }
    }
}

fn summing(criterion: &mut Criterion) {
    let (mut tree, mut rng) = (SumTree::new(ROWS).unwrap(), Xoshiro256PlusPlus::seed_from_u64(0));
    (0..ROWS).for_each(|leaf| tree.set(leaf, rng.random()));
    tree.settle();
    let (mut points, mut leaves) = ([0.0; 256], Vec::new());
    criterion.bench_function("tree/draw and update 256", |bencher| {
        bencher.iter(|| {
            let total = tree.total();
            points.fill_with(|| rng.random::<f64>() * total);
            tree.find(&mut points, &mut leaves);
            leaves.iter().for_each(|&leaf| tree.set(leaf, rng.random()));
            tree.settle();
        });
    });
}

criterion_group!(benches, adding, gathering, copying, summing);
criterion_main!(benches);
