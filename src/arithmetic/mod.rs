//! The element-wise operations of atomics and reductions, on arrays of bytes in the host's formats.
#![forbid(unsafe_code)]

mod element;

use std::cmp::Ordering;

use rustc_apfloat::ieee;
use zerocopy::{TryFromBytes, try_transmute};

use element::{Complex, Element, Soft};

#[cfg(any(target_arch = "x86_64", target_arch = "x86"))]
type LongDouble = Soft<ieee::X87DoubleExtended, 16>;
#[cfg(not(any(target_arch = "x86_64", target_arch = "x86")))]
type LongDouble = Soft<ieee::Quad, 16>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Integer,
    Real,
    Complex,
}

macro_rules! datatypes {
    ($($name:ident: $element:ty,)*) => {
        /// The type of an array's elements. The variants are numbered as in libfabric's `fi_datatype`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Datatype { $($name,)* }

        impl Datatype {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn size(self) -> usize {
                match self { $(Self::$name => <$element>::SIZE,)* }
            }

            fn family(self) -> Family {
                match self { $(Self::$name => <$element>::FAMILY,)* }
            }
        }

        impl Arithmetic {
            /// Updates each element of `target`. `compare` is read only by the comparing operations.
            pub fn apply(self, target: &mut [u8], operand: &[u8], compare: &[u8]) {
                match self.datatype { $(Datatype::$name => apply::<$element>(self.op, target, operand, compare),)* }
            }
        }
    };
}

datatypes! {
    Int8: i8, Uint8: u8, Int16: i16, Uint16: u16, Int32: i32, Uint32: u32, Int64: i64, Uint64: u64,
    Float: f32, Double: f64, FloatComplex: Complex<f32>, DoubleComplex: Complex<f64>,
    LongDouble: LongDouble, LongDoubleComplex: Complex<LongDouble>, Int128: i128, Uint128: u128,
    Float16: Soft<ieee::Half, 2>, BrainFloat16: Soft<ieee::BFloat, 2>,
    Float8E4M3: Soft<ieee::Float8E4M3FN, 1>, Float8E5M2: Soft<ieee::Float8E5M2, 1>,
}

/// An operation of an atomic or a reduction. The variants are numbered as in libfabric's `fi_op`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Op {
    Min,
    Max,
    Sum,
    Product,
    LogicalOr,
    LogicalAnd,
    BitOr,
    BitAnd,
    LogicalXor,
    BitXor,
    Read,
    Write,
    SwapIfEqual,
    SwapIfUnequal,
    SwapIfAtMost,
    SwapIfLess,
    SwapIfAtLeast,
    SwapIfGreater,
    SwapMasked,
    Difference,
}

impl Op {
    pub fn compares(self) -> bool {
        (Self::SwapIfEqual as u8..=Self::SwapMasked as u8).contains(&(self as u8))
    }

    pub fn reduces(self) -> bool {
        self as u8 <= Self::BitXor as u8
    }

    /// Returns how many arrays the operation takes beside the target.
    pub fn inputs(self) -> usize {
        usize::from(self != Self::Read) + usize::from(self.compares())
    }
}

/// An operation with a type on which it is defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    pub datatype: Datatype,
    pub op: Op,
}

impl Arithmetic {
    /// Takes libfabric's numbers. It returns `None` if either is unknown, for a bitwise operation on anything but an
    /// integer, and for one that would order complex numbers.
    pub fn new(datatype: u32, op: u32) -> Option<Self> {
        use Op::*;
        let datatype = *Datatype::ALL.get(datatype as usize)?;
        let op: Op = try_transmute!(u8::try_from(op).ok()?).ok()?;
        let is_defined = match op {
            BitOr | BitAnd | BitXor | SwapMasked => datatype.family() == Family::Integer,
            Min | Max | SwapIfAtMost | SwapIfLess | SwapIfAtLeast | SwapIfGreater => {
                datatype.family() != Family::Complex
            }
            _ => true,
        };
        is_defined.then_some(Self { datatype, op })
    }
}

fn apply<T: Element>(op: Op, target: &mut [u8], operand: &[u8], compare: &[u8]) {
    use Ordering::{Equal, Greater, Less};
    let truth = |value: bool| if value { T::one() } else { T::zero() };
    let is_true = |value: T| value.order(T::zero()) != Some(Equal);
    match op {
        Op::Min => {
            compute(target, operand, |old: T, new| if new.order(old) == Some(Less) { new } else { old })
        }
        Op::Max => {
            compute(target, operand, |old: T, new| if new.order(old) == Some(Greater) { new } else { old })
        }
        Op::Sum => compute(target, operand, T::plus),
        Op::Product => compute(target, operand, T::times),
        Op::Difference => compute(target, operand, T::minus),
        Op::LogicalOr => compute(target, operand, |old, new| truth(is_true(old) || is_true(new))),
        Op::LogicalAnd => compute(target, operand, |old, new| truth(is_true(old) && is_true(new))),
        Op::LogicalXor => compute(target, operand, |old, new| truth(is_true(old) != is_true(new))),
        Op::BitOr => compute(target, operand, |old: u8, new| old | new),
        Op::BitAnd => compute(target, operand, |old: u8, new| old & new),
        Op::BitXor => compute(target, operand, |old: u8, new| old ^ new),
        Op::Read => {}
        Op::Write => compute(target, operand, |_: u8, new| new),
        Op::SwapIfEqual => swap_if::<T>(target, operand, compare, &[Some(Equal)]),
        Op::SwapIfUnequal => swap_if::<T>(target, operand, compare, &[Some(Less), Some(Greater), None]),
        Op::SwapIfAtMost => swap_if::<T>(target, operand, compare, &[Some(Less), Some(Equal)]),
        Op::SwapIfLess => swap_if::<T>(target, operand, compare, &[Some(Less)]),
        Op::SwapIfAtLeast => swap_if::<T>(target, operand, compare, &[Some(Greater), Some(Equal)]),
        Op::SwapIfGreater => swap_if::<T>(target, operand, compare, &[Some(Greater)]),
        Op::SwapMasked => target
            .iter_mut()
            .zip(operand)
            .zip(compare)
            .for_each(|((old, new), mask)| *old = new & mask | *old & !mask),
    }
}

#[inline(always)]
fn compute<T: Element>(target: &mut [u8], operand: &[u8], result: impl Fn(T, T) -> T) {
    for (old, new) in target.chunks_exact_mut(T::SIZE).zip(operand.chunks_exact(T::SIZE)) {
        result(T::read(old), T::read(new)).write(old);
    }
}

/// Replaces each element of `target` whose element of `compare` stands to it in one of `orders`.
fn swap_if<T: Element>(target: &mut [u8], operand: &[u8], compare: &[u8], orders: &[Option<Ordering>]) {
    let inputs = operand.chunks_exact(T::SIZE).zip(compare.chunks_exact(T::SIZE));
    for (old, (new, compared)) in target.chunks_exact_mut(T::SIZE).zip(inputs) {
        if orders.contains(&T::read(compared).order(T::read(old))) {
            old.copy_from_slice(new);
        }
    }
}

/// The types that C has are checked against it in `tests/provider`.
#[cfg(test)]
mod tests {
    use super::*;

    fn result(datatype: Datatype, op: Op, old: u16, new: u16) -> u16 {
        let mut target = old.to_le_bytes();
        let size = datatype.size();
        Arithmetic { datatype, op }.apply(&mut target[..size], &new.to_le_bytes()[..size], &[]);
        u16::from_le_bytes(target)
    }

    #[test]
    fn small_floats_have_their_standard_encodings() {
        // These are 1.5, 2, 3 and 3.5 in each type.
        let encodings = [
            (Datatype::Float16, [0x3e00, 0x4000, 0x4200, 0x4300]),
            (Datatype::BrainFloat16, [0x3fc0, 0x4000, 0x4040, 0x4060]),
            (Datatype::Float8E4M3, [0x3c, 0x40, 0x44, 0x46]),
            (Datatype::Float8E5M2, [0x3e, 0x40, 0x42, 0x43]),
        ];
        for (datatype, [one_and_a_half, two, three, three_and_a_half]) in encodings {
            assert_eq!(result(datatype, Op::Sum, one_and_a_half, two), three_and_a_half);
            assert_eq!(result(datatype, Op::Product, one_and_a_half, two), three);
            assert_eq!(result(datatype, Op::Difference, three_and_a_half, two), one_and_a_half);
            assert_eq!(result(datatype, Op::Max, two, three), three);
        }
    }

    #[test]
    fn a_difference_wraps_like_a_sum() {
        assert_eq!(result(Datatype::Int16, Op::Difference, 0x8000, 1), 0x7fff);
    }
}
