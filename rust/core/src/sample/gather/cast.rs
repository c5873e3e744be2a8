//! Writes a column's values in the dtype that was asked for.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::dtype::{self, Dtype, Loss, Number};

/// Values that need a cast are gathered in pieces of about this size, which stay in the cache.
const CAST_BYTES: usize = 16 << 10;

/// From here on, float32 is too coarse for a time or a count: its values are an eighth or more apart.
const COARSE_FLOAT32: f64 = (1 << 20) as f64;

thread_local! {
    static STORED: RefCell<Vec<u8>> = RefCell::default();
}

/// A column's dtype, and where to note that it has changed a value by more than rounding, or by coarse rounding.
#[derive(Clone, Copy)]
pub struct Cast<'a> {
    pub dtype: Dtype,
    pub changed: Option<&'a AtomicBool>,
}

impl Cast<'_> {
    #[inline]
    pub fn apply(self, from: Dtype, source: &[u8], target: &mut [u8]) {
        match self.changed.filter(|changed| !changed.load(Relaxed)) {
            None => dtype::cast(from, source, self.dtype, target),
            Some(changed) if (from, self.dtype) == (Dtype::Float64, Dtype::Float32) => {
                dtype::cast(from, source, self.dtype, target);
                let is_blurred = |value: f64| value.abs() >= COARSE_FLOAT32 && f64::from(value as f32) != value;
                if source.chunks_exact(8).map(bytemuck::pod_read_unaligned).any(is_blurred) {
                    changed.store(true, Relaxed);
                }
            }
            Some(changed) => {
                changed.fetch_or(dtype::cast_checked(from, source, self.dtype, target).0 == Loss::Changed, Relaxed);
            }
        }
    }
}

/// Stores one number in each element. The usual dtypes get loops of their own.
#[inline(always)]
pub fn fill(dtype: Dtype, target: &mut [u8], numbers: impl Iterator<Item = Number>) {
    macro_rules! each {
        ($dtype:expr) => {
            target.chunks_exact_mut($dtype.size()).zip(numbers).for_each(|(slot, number)| $dtype.store(number, slot))
        };
    }
    match dtype {
        Dtype::Float32 => each!(Dtype::Float32),
        Dtype::Int64 => each!(Dtype::Int64),
        Dtype::Bool => each!(Dtype::Bool),
        _ => each!(dtype),
    }
}

/// Fills `target` with what `copy` gives for `items`: `size` bytes of the dtype `from` for each.
pub fn cast_in_pieces<T>(
    items: &[T],
    size: usize,
    from: Dtype,
    to: Cast,
    target: &mut [u8],
    copy: impl Fn(&[T], &mut [u8]),
) {
    if size == 0 {
        return;
    } else if from == to.dtype {
        return copy(items, target);
    }
    let step = CAST_BYTES.div_ceil(size);
    STORED.with_borrow_mut(|stored| {
        stored.resize(stored.len().max(step * size), 0);
        for (items, target) in items.chunks(step).zip(target.chunks_mut(step * size / from.size() * to.dtype.size())) {
            let stored = &mut stored[..items.len() * size];
            copy(items, stored);
            to.apply(from, stored, target);
        }
    });
}
