//! How two values are combined.

use std::ops::Add;

use super::call::Operation;

/// [`Sum`], [`Min`] or [`Max`] for numbers, or a closure `Fn(T, T) -> T` for any plain type. It must be associative.
pub trait Reduction<T> {
    #[doc(hidden)]
    const OPERATION: Operation = Operation::Closure;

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
    #[inline(always)]
    fn combine(&self, earlier: T, later: T) -> T {
        self(earlier, later)
    }
}

macro_rules! reduce_by {
    ($reduction:ident, $function:ident: $($number:ty),*) => {$(
        impl Reduction<$number> for $reduction {
            const OPERATION: Operation = Operation::$reduction;

            #[inline(always)]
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
