//! How two values are combined.

use std::ops::Add;

use bytemuck::{Pod, Zeroable};

use super::call::Operator;

/// [`Sum`], [`Min`] or [`Max`] for numbers, or a closure `Fn(T, T) -> T` for any plain type. It must be associative.
pub trait Reduction<T> {
    #[doc(hidden)]
    const OPERATOR: Operator = Operator::Closure;

    /// Combines the value of some members with that of the members after them.
    fn combine(&self, earlier: T, later: T) -> T;
}

/// The sum. That of integers wraps.
#[derive(Clone, Copy, Debug)]
pub struct Sum;

/// The least. A NaN is the result only if all values are.
#[derive(Clone, Copy, Debug)]
pub struct Min;

/// The greatest. A NaN is the result only if all values are.
#[derive(Clone, Copy, Debug)]
pub struct Max;

impl<T, F: Fn(T, T) -> T> Reduction<T> for F {
    #[inline]
    fn combine(&self, earlier: T, later: T) -> T {
        self(earlier, later)
    }
}

macro_rules! reduce_by {
    ($reduction:ident, $function:ident: $($number:ty),*) => {$(
        impl Reduction<$number> for $reduction {
            const OPERATOR: Operator = Operator::$reduction;

            #[inline]
            fn combine(&self, earlier: $number, later: $number) -> $number {
                earlier.$function(later)
            }
        }
    )*};
}

reduce_by!(Sum, wrapping_add: u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
reduce_by!(Sum, add: f32, f64);
reduce_by!(Min, min: u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);
reduce_by!(Max, max: u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);

/// A value and where it was found. [`Min`] and [`Max`] of these give the extreme value with its place, and of equal values
/// the one with the lowest place.
///
/// ```
/// use fabric_transport::{Collectives, Error, Located, Max, Transport};
///
/// /// The member with the largest residual.
/// fn worst(port: &mut impl Transport, residual: f64) -> Result<usize, Error> {
///     let own = Located::new(residual, port.info().index());
///     Ok(port.all_reduce(own, Max)?.place())
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Located<T> {
    value: T,
    place: u64,
}

impl<T: Pod> Located<T> {
    /// `place` is any number of the program's, such as a member or an index.
    pub fn new(value: T, place: usize) -> Self {
        Self { value, place: place as u64 }
    }

    /// The value.
    pub fn value(self) -> T {
        self.value
    }

    /// Its place.
    pub fn place(self) -> usize {
        self.place as usize
    }
}

macro_rules! reduce_located_by {
    ($reduction:ident) => {
        impl<T: Pod + PartialEq> Reduction<Located<T>> for $reduction
        where
            Self: Reduction<T>,
        {
            const OPERATOR: Operator = Operator::$reduction;

            fn combine(&self, earlier: Located<T>, later: Located<T>) -> Located<T> {
                let extreme = Reduction::<T>::combine(self, earlier.value(), later.value());
                // A NaN equals nothing, and is the extreme only of two NaNs.
                let rank = |one: Located<T>| (one.value() != extreme, one.place());
                if rank(later) < rank(earlier) { later } else { earlier }
            }
        }
    };
}

reduce_located_by!(Min);
reduce_located_by!(Max);
