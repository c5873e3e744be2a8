//! Element types, and casts between them that say what they lost.

use bytemuck::{Pod, bytes_of, pod_read_unaligned as read};
use half::f16;
use serde::{Deserialize, Serialize};

use crate::simd::widest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Float16,
    Float32,
    Float64,
}

/// What a cast did to the values, from harmless to wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    None,
    /// A value became the nearest that a float can hold.
    Rounded,
    /// A value is out of range, or lost its fraction.
    Changed,
}

/// One element of any dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    #[inline]
    pub fn float(self) -> f64 {
        match self {
            Number::Int(value) => value as f64,
            Number::Float(value) => value,
        }
    }

    #[inline]
    fn int(self) -> i128 {
        match self {
            Number::Int(value) => value,
            Number::Float(value) => value as i128,
        }
    }

    /// What was lost if this number was stored and came back as `stored`.
    #[inline]
    pub fn loss(self, stored: Number) -> Loss {
        match (self, stored) {
            (Number::Int(a), Number::Int(b)) if a == b => Loss::None,
            (Number::Float(a), Number::Float(b)) if a == b || a.is_nan() => Loss::None,
            (Number::Int(int), Number::Float(float)) | (Number::Float(float), Number::Int(int))
                if int as f64 == float && float as i128 == int =>
            {
                Loss::None
            }
            (_, Number::Float(stored)) if stored.is_finite() => Loss::Rounded,
            _ => Loss::Changed,
        }
    }
}

impl Dtype {
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Dtype::Bool | Dtype::Int8 | Dtype::Uint8 => 1,
            Dtype::Int16 | Dtype::Uint16 | Dtype::Float16 => 2,
            Dtype::Int32 | Dtype::Uint32 | Dtype::Float32 => 4,
            Dtype::Int64 | Dtype::Uint64 | Dtype::Float64 => 8,
        }
    }

    pub fn from_name(name: &str) -> Option<Dtype> {
        Dtype::deserialize(serde::de::value::StrDeserializer::<serde::de::value::Error>::new(name)).ok()
    }

    /// NumPy's name for it.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Reads the one element that `bytes` holds.
    #[inline(always)]
    pub fn load(self, bytes: &[u8]) -> Number {
        match self {
            Dtype::Bool => Number::Int((bytes[0] != 0).into()),
            Dtype::Int8 => Number::Int(read::<i8>(bytes).into()),
            Dtype::Int16 => Number::Int(read::<i16>(bytes).into()),
            Dtype::Int32 => Number::Int(read::<i32>(bytes).into()),
            Dtype::Int64 => Number::Int(read::<i64>(bytes).into()),
            Dtype::Uint8 => Number::Int(bytes[0].into()),
            Dtype::Uint16 => Number::Int(read::<u16>(bytes).into()),
            Dtype::Uint32 => Number::Int(read::<u32>(bytes).into()),
            Dtype::Uint64 => Number::Int(read::<u64>(bytes).into()),
            Dtype::Float16 => Number::Float(f16::from_bits(read(bytes)).into()),
            Dtype::Float32 => Number::Float(read::<f32>(bytes).into()),
            Dtype::Float64 => Number::Float(read(bytes)),
        }
    }

    /// Writes one element, which fills `bytes`.
    #[inline(always)]
    pub fn store(self, value: Number, bytes: &mut [u8]) {
        match self {
            Dtype::Bool => bytes[0] = (value != Number::Int(0) && value != Number::Float(0.0)).into(),
            Dtype::Int8 | Dtype::Uint8 => bytes[0] = value.int() as u8,
            Dtype::Int16 | Dtype::Uint16 => bytes.copy_from_slice(bytes_of(&(value.int() as u16))),
            Dtype::Int32 | Dtype::Uint32 => bytes.copy_from_slice(bytes_of(&(value.int() as u32))),
            Dtype::Int64 | Dtype::Uint64 => bytes.copy_from_slice(bytes_of(&(value.int() as u64))),
            Dtype::Float16 => bytes.copy_from_slice(&to_f16(value.float()).to_le_bytes()),
            Dtype::Float32 => bytes.copy_from_slice(bytes_of(&(value.float() as f32))),
            Dtype::Float64 => bytes.copy_from_slice(bytes_of(&value.float())),
        }
    }

    /// The sum of the elements in `bytes`.
    #[inline]
    pub fn sum(self, bytes: &[u8]) -> f64 {
        match self {
            Dtype::Float64 => elements::<f64>(bytes).sum(),
            _ => bytes.chunks_exact(self.size()).map(|element| self.load(element).float()).sum(),
        }
    }
}

/// Rounds once. The way leads through `f32`, where an inexact value is made odd so that it cannot pass for a tie.
fn to_f16(value: f64) -> f16 {
    let near = value as f32;
    if !value.is_finite() || f64::from(near) == value {
        return f16::from_f32(near);
    }
    let towards_zero = near.to_bits() - u32::from(f64::from(near).abs() > value.abs());
    f16::from_f32(f32::from_bits(towards_zero | 1))
}

fn elements<T: Pod>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).map(read)
}

#[inline(always)]
fn map<A: Pod, B: Pod>(source: &[u8], target: &mut [u8], convert: impl Fn(A) -> B) {
    widest(
        #[inline(always)]
        || {
            for (value, slot) in elements(source).zip(target.chunks_exact_mut(size_of::<B>())) {
                slot.copy_from_slice(bytes_of(&convert(value)));
            }
        },
    );
}

/// Casts every element, whatever is lost.
pub fn cast(from: Dtype, source: &[u8], to: Dtype, target: &mut [u8]) {
    match (from, to) {
        _ if from == to => target.copy_from_slice(source),
        (Dtype::Float64, Dtype::Float32) => map(source, target, |value: f64| value as f32),
        (Dtype::Float32, Dtype::Float64) => map(source, target, |value: f32| f64::from(value)),
        (Dtype::Uint8, Dtype::Float32) => map(source, target, |value: u8| f32::from(value)),
        (Dtype::Uint8, Dtype::Float64) => map(source, target, |value: u8| f64::from(value)),
        (Dtype::Bool, Dtype::Float32) => map(source, target, |value: u8| f32::from(value != 0)),
        (Dtype::Int32, Dtype::Int64) => map(source, target, |value: i32| i64::from(value)),
        (Dtype::Int32, Dtype::Float64) => map(source, target, |value: i32| f64::from(value)),
        _ => {
            for (element, slot) in source.chunks_exact(from.size()).zip(target.chunks_exact_mut(to.size())) {
                to.store(from.load(element), slot);
            }
        }
    }
}

/// Casts every element, and returns the worst loss with the first value that suffered it.
pub fn cast_checked(from: Dtype, source: &[u8], to: Dtype, target: &mut [u8]) -> (Loss, Number) {
    cast(from, source, to, target);
    match (from, to) {
        (Dtype::Float32 | Dtype::Int32, Dtype::Float64) | (Dtype::Int32, Dtype::Int64) => (Loss::None, Number::Int(0)),
        (Dtype::Float64, Dtype::Float32) => worst_loss(Dtype::Float64, source, Dtype::Float32, target),
        _ => worst_loss(from, source, to, target),
    }
}

#[inline(always)]
fn worst_loss(from: Dtype, source: &[u8], to: Dtype, target: &[u8]) -> (Loss, Number) {
    let mut worst = (Loss::None, Number::Int(0));
    for (before, after) in source.chunks_exact(from.size()).zip(target.chunks_exact(to.size())) {
        let value = from.load(before);
        let loss = value.loss(to.load(after));
        if loss > worst.0 {
            worst = (loss, value);
        }
    }
    worst
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loss<T: Pod>(from: Dtype, value: T, to: Dtype) -> Loss {
        cast_checked(from, bytes_of(&value), to, &mut vec![0; to.size()]).0
    }

    #[test]
    fn casts_say_what_they_lost() {
        assert_eq!(loss(Dtype::Float64, 0.5f64, Dtype::Float32), Loss::None);
        assert_eq!(loss(Dtype::Float64, f64::NAN, Dtype::Float16), Loss::None);
        assert_eq!(loss(Dtype::Float64, 0.1f64, Dtype::Float32), Loss::Rounded);
        assert_eq!(loss(Dtype::Float64, 1e300f64, Dtype::Float32), Loss::Changed);
        assert_eq!(loss(Dtype::Float64, 3.0f64, Dtype::Uint8), Loss::None);
        assert_eq!(loss(Dtype::Float64, 3.5f64, Dtype::Int64), Loss::Changed);
        assert_eq!(loss(Dtype::Float64, f64::NAN, Dtype::Int64), Loss::Changed);
        assert_eq!(loss(Dtype::Int64, 256i64, Dtype::Uint8), Loss::Changed);
        assert_eq!(loss(Dtype::Int64, -1i64, Dtype::Uint64), Loss::Changed);
        assert_eq!(loss(Dtype::Int64, 2i64, Dtype::Bool), Loss::Changed);
        assert_eq!(loss(Dtype::Int64, (1i64 << 53) + 1, Dtype::Float64), Loss::Rounded);
    }
}
