//! The program's vector, while a started receive fills it.

use std::any::Any;
use std::ops::Range;

use bytemuck::Pod;

trait AnyItems: Any + Send {
    fn resize(&mut self, len: usize) -> bool;
    fn bytes(&mut self) -> &mut [u8];
}

struct TypedItems<T>(Vec<T>);

// SAFETY: plain data is only bytes, which belong to no thread.
unsafe impl<T: Pod> Send for TypedItems<T> {}

impl<T: Pod> AnyItems for TypedItems<T> {
    fn resize(&mut self, len: usize) -> bool {
        if !len.is_multiple_of(size_of::<T>()) {
            return false;
        }
        let count = len / size_of::<T>();
        if count > self.0.capacity() {
            self.0 = bytemuck::zeroed_vec(count);
        }
        super::resize_zeroed(&mut self.0, count);
        true
    }

    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// A vector of any plain type. Moving it does not move its items.
pub(crate) struct Vector(Box<dyn AnyItems>);

impl Vector {
    pub(crate) fn new<T: Pod>(items: Vec<T>) -> Self {
        Self(Box::new(TypedItems(items)))
    }

    /// Gives it `len` bytes, to be overwritten. Returns `false` if those are no whole number of items.
    pub(crate) fn resize(&mut self, len: usize) -> bool {
        self.0.resize(len)
    }

    pub(crate) fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut self.0.bytes()[range]
    }

    pub(crate) fn into_items<T: Pod>(self) -> Vec<T> {
        let items: Box<dyn Any> = self.0;
        items.downcast::<TypedItems<T>>().expect("a vector keeps its type").0
    }
}
