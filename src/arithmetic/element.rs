//! The number types.

use std::cmp::Ordering;

use rustc_apfloat::Float;

use super::Family;

/// A type of number that operations can be applied to.
pub(super) trait Element: Copy {
    const SIZE: usize;
    const FAMILY: Family;

    /// Reads a number from exactly [`Self::SIZE`] bytes, which is also what [`Self::write`] takes.
    fn read(bytes: &[u8]) -> Self;
    fn write(self, bytes: &mut [u8]);
    fn zero() -> Self;
    fn one() -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Compares two values, and returns `None` if they are unequal and have no order.
    fn order(self, other: Self) -> Option<Ordering>;
}

macro_rules! native {
    ($family:ident, $plus:path, $minus:path, $times:path: $($type:ty)*) => {$(
        impl Element for $type {
            const SIZE: usize = size_of::<Self>();
            const FAMILY: Family = Family::$family;

            #[inline(always)]
            fn read(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(std::array::from_fn(|index| bytes[index]))
            }
            #[inline(always)]
            fn write(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
            fn zero() -> Self {
                0 as Self
            }
            fn one() -> Self {
                1 as Self
            }
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
            fn order(self, other: Self) -> Option<Ordering> {
                self.partial_cmp(&other)
            }
        }
    )*};
}

native!(Integer, Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul: i8 u8 i16 u16 i32 u32 i64 u64 i128 u128);
native!(Real, std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul: f32 f64);

/// A floating-point type that Rust lacks, at the start of `BYTES` little-endian bytes.
#[derive(Clone, Copy)]
pub(super) struct Soft<F, const BYTES: usize>(F);

impl<F: Float, const BYTES: usize> Element for Soft<F, BYTES> {
    const SIZE: usize = BYTES;
    const FAMILY: Family = Family::Real;

    fn read(bytes: &[u8]) -> Self {
        Self(F::from_bits(
            bytes[..F::BITS / 8].iter().rev().fold(0, |bits, &byte| bits << 8 | u128::from(byte)),
        ))
    }

    fn write(self, bytes: &mut [u8]) {
        bytes[..F::BITS / 8].copy_from_slice(&self.0.to_bits().to_le_bytes()[..F::BITS / 8]);
    }

    fn zero() -> Self {
        Self(F::ZERO)
    }

    fn one() -> Self {
        Self(F::from_u128(1).value)
    }

    fn plus(self, other: Self) -> Self {
        Self((self.0 + other.0).value)
    }

    fn minus(self, other: Self) -> Self {
        Self((self.0 - other.0).value)
    }

    fn times(self, other: Self) -> Self {
        Self((self.0 * other.0).value)
    }

    fn order(self, other: Self) -> Option<Ordering> {
        self.0.partial_cmp(&other.0)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Complex<T> {
    re: T,
    im: T,
}

impl<T: Element> Element for Complex<T> {
    const SIZE: usize = 2 * T::SIZE;
    const FAMILY: Family = Family::Complex;

    fn read(bytes: &[u8]) -> Self {
        Self { re: T::read(&bytes[..T::SIZE]), im: T::read(&bytes[T::SIZE..]) }
    }

    fn write(self, bytes: &mut [u8]) {
        self.re.write(&mut bytes[..T::SIZE]);
        self.im.write(&mut bytes[T::SIZE..]);
    }

    fn zero() -> Self {
        Self { re: T::zero(), im: T::zero() }
    }

    fn one() -> Self {
        Self { re: T::one(), im: T::zero() }
    }

    fn plus(self, other: Self) -> Self {
        Self { re: self.re.plus(other.re), im: self.im.plus(other.im) }
    }

    fn minus(self, other: Self) -> Self {
        Self { re: self.re.minus(other.re), im: self.im.minus(other.im) }
    }

    fn times(self, other: Self) -> Self {
        Self {
            re: self.re.times(other.re).minus(self.im.times(other.im)),
            im: self.re.times(other.im).plus(self.im.times(other.re)),
        }
    }

    fn order(self, other: Self) -> Option<Ordering> {
        self.re
            .order(other.re)
            .filter(|order| order.is_eq() && self.im.order(other.im) == Some(Ordering::Equal))
    }
}
