//! Raises many numbers to one power, in loops that the compiler vectorizes. The C library's `pow` takes one at a time.
//!
//! Nothing here is fused or reordered, so every processor gives the same bits.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use crate::simd::widest;

const FRACTION_BITS: u32 = 52;
const BIAS: u64 = 1023;
/// Adding this to a small number rounds it to an integer, which is then the low bits of the sum.
const ROUNDER: f64 = (3u64 << (FRACTION_BITS - 1)) as f64;

/// Raises each value to an exponent that is not negative, with a relative error below 1e-12. A 1 stays exactly 1.
pub fn raise(values: &mut [f64], exponent: f64) {
    widest(
        #[inline(always)]
        || raise_all(values, exponent),
    );
}

#[inline(always)]
fn raise_all(values: &mut [f64], exponent: f64) {
    // Beyond these, a value or its power may be subnormal or infinite.
    let most = exp2((1000.0 / exponent.max(1.0)).floor());
    let least = 1.0 / most;
    let is_ordinary = |value: f64| (least <= value) & (value <= most);
    if values.iter().fold(true, |all, &value| all & is_ordinary(value)) {
        values.iter_mut().for_each(|value| *value = exponent * log2(*value));
        values.iter_mut().for_each(|value| *value = exp2(*value));
    } else {
        for value in values {
            *value = if is_ordinary(*value) { exp2(exponent * log2(*value)) } else { value.powf(exponent) };
        }
    }
}

/// The polynomial with these coefficients, from the constant up. Its even and odd halves do not wait for each other.
#[inline(always)]
fn polynomial<const N: usize>(x: f64, coefficients: [f64; N]) -> f64 {
    let (mut even, mut odd) = (coefficients[N - 2], coefficients[N - 1]);
    for pair in (0..N / 2 - 1).rev() {
        (even, odd) = (even * (x * x) + coefficients[2 * pair], odd * (x * x) + coefficients[2 * pair + 1]);
    }
    even + odd * x
}

/// The value is 2^e m with m within √2 of 1, and ln m = 2 (s + s³/3 + s⁵/5 + ...) for s = (m - 1) / (m + 1).
#[inline(always)]
fn log2(value: f64) -> f64 {
    let shifted = value.to_bits() + (1f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let e = f64::from_bits(ROUNDER.to_bits() + (shifted >> FRACTION_BITS)) - (ROUNDER + BIAS as f64);
    let m = f64::from_bits((shifted & ((1 << FRACTION_BITS) - 1)) + FRAC_1_SQRT_2.to_bits());
    let s = (m - 1.0) / (m + 1.0);
    e + s * polynomial::<10>(s * s, std::array::from_fn(|n| 2.0 * LOG2_E / (2 * n + 1) as f64))
}

/// The nearest integer goes into the exponent's bits, and the rest through Taylor's series.
#[inline(always)]
fn exp2(value: f64) -> f64 {
    const TAYLOR: [f64; 12] = {
        let (mut terms, mut n) = ([1.0; 12], 1);
        while n < terms.len() {
            terms[n] = terms[n - 1] * LN_2 / n as f64;
            n += 1;
        }
        terms
    };
    let rounded = value + ROUNDER;
    polynomial(value - (rounded - ROUNDER), TAYLOR) * f64::from_bits((rounded.to_bits() + BIAS) << FRACTION_BITS)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn agrees_with_the_c_library_whatever_the_neighbours_and_the_processor() {
        let mut rng = rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(0);
        for exponent in [0.0, 1e-9, 0.4, 0.6, 1.0, 2.5, 40.0, 900.0, 1e4] {
            for span in [0.6, 20.0, 1023.0] {
                let mut values: Vec<f64> = (0..3000).map(|_| rng.random_range::<f64, _>(-span..span).exp2()).collect();
                let mut alone = values.clone();
                values.extend([0.0, 1.0, 5e-324, f64::MAX, f64::INFINITY]);
                let mut among_extremes = values.clone();
                raise(&mut alone, exponent);
                raise_all(&mut among_extremes, exponent);
                assert_eq!((&alone[..], among_extremes[3001]), (&among_extremes[..3000], 1.0));
                for (value, found) in values.into_iter().zip(among_extremes) {
                    let expected = value.powf(exponent);
                    assert!(found == expected || (found / expected - 1.0).abs() < 1e-12, "{value}^{exponent}: {found}");
                }
            }
        }
    }
}
