//! Mean, spread and range of each element of some columns, in one streaming pass.

use super::column::Column;
use super::read::read;
use crate::Result;
use crate::dtype::{self, Dtype};
use crate::source::Source;

const CHUNK_BYTES: usize = 4 << 20;
/// So many values at a time are widened to `f64`, and then looked at twice while they are in the cache.
const SLAB_VALUES: usize = 1 << 15;

/// Each vector has an entry for each element of the field.
#[derive(Clone)]
pub struct Moments {
    pub count: u64,
    pub mean: Vec<f64>,
    /// The sum of squared distances from the mean.
    pub squares: Vec<f64>,
    pub min: Vec<f64>,
    pub max: Vec<f64>,
}

impl Moments {
    fn new(elements: usize) -> Moments {
        let all = |value| vec![value; elements];
        Moments { count: 0, mean: all(0.0), squares: all(0.0), min: all(f64::INFINITY), max: all(f64::NEG_INFINITY) }
    }

    /// Merges in the exact moments of some steps (Chan's formula), which stays accurate for values far from 0.
    fn add(&mut self, values: &[f64]) {
        let elements = self.mean.len();
        let (steps, count) = (values.chunks_exact(elements), (values.len() / elements) as f64);
        let mut mean = vec![0.0; elements];
        for step in steps.clone() {
            for (((&value, sum), min), max) in step.iter().zip(&mut mean).zip(&mut self.min).zip(&mut self.max) {
                *sum += value;
                *min = if value < *min || value.is_nan() { value } else { *min };
                *max = if value > *max || value.is_nan() { value } else { *max };
            }
        }
        mean.iter_mut().for_each(|sum| *sum /= count);
        for step in steps {
            for ((value, mean), squares) in step.iter().zip(&mean).zip(&mut self.squares) {
                *squares += (value - mean) * (value - mean);
            }
        }
        let share = count / (self.count as f64 + count);
        for ((new, old), squares) in mean.iter().zip(&mut self.mean).zip(&mut self.squares) {
            *squares += (new - *old) * (new - *old) * self.count as f64 * share;
            *old += (new - *old) * share;
        }
        self.count += count as u64;
    }
}

/// The moments of each column over a dataset's first `steps` steps. No column is variable. The pass ends early if
/// `go_on` returns false.
pub fn statistics(
    source: &Source,
    columns: &[Column],
    steps: u64,
    mut go_on: impl FnMut() -> bool,
) -> Result<Vec<Moments>> {
    columns.iter().try_for_each(|column| column.check(source.layout()))?;
    let sizes: Vec<usize> = columns.iter().map(|column| column.size(source.layout())).collect();
    let mut all: Vec<_> =
        columns.iter().zip(&sizes).map(|(column, size)| Moments::new(size / column.dtype.size())).collect();
    let (chunk, mut wide) = (CHUNK_BYTES.div_ceil(sizes.iter().sum::<usize>().max(1)), Vec::new());
    for start in (0..steps).step_by(chunk).take_while(|_| go_on()) {
        let batch = read(source, columns, chunk.min((steps - start) as usize), |index| start + index as u64)?;
        for (index, moments) in all.iter_mut().enumerate().filter(|(_, moments)| !moments.mean.is_empty()) {
            let dtype = columns[index].dtype;
            for slab in batch.column(index).chunks((SLAB_VALUES / moments.mean.len()).max(8) * sizes[index]) {
                wide.resize(slab.len() / dtype.size(), 0.0);
                dtype::cast(dtype, slab, Dtype::Float64, bytemuck::cast_slice_mut(&mut wide));
                moments.add(&wide);
            }
        }
    }
    Ok(all)
}
