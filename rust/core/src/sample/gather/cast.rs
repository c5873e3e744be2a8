//! Writes a column's values in the dtype that was asked for.

use std::cell::RefCell;

use crate::dtype::{self, Dtype, Number};

/// Values that need a cast are gathered in pieces of about this size, which stay in the cache.
const CAST_BYTES: usize = 16 << 10;

thread_local! {
    static STORED: RefCell<Vec<u8>> = RefCell::default();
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
    to: Dtype,
    target: &mut [u8],
    copy: impl Fn(&[T], &mut [u8]),
) {
    if size == 0 {
        return;
    } else if from == to {
        return copy(items, target);
    }
    let step = CAST_BYTES.div_ceil(size);
    STORED.with_borrow_mut(|stored| {
        stored.resize(stored.len().max(step * size), 0);
        for (items, target) in items.chunks(step).zip(target.chunks_mut(step * size / from.size() * to.size())) {
            let stored = &mut stored[..items.len() * size];
            copy(items, stored);
            dtype::cast(from, stored, to, target);
        }
    });
}
