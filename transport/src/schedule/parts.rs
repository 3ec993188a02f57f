//! What a gather or an all-to-all returns.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::Error;

/// Items from several members, in their order. It dereferences to all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts<T> {
    pub(crate) items: Vec<T>,
    /// Where each member's items start, and then where the last one's end.
    pub(super) bounds: Vec<usize>,
}

impl<T> Default for Parts<T> {
    fn default() -> Self {
        Self { items: Vec::new(), bounds: Vec::new() }
    }
}

impl<T: Pod> Parts<T> {
    /// The items of each member, in order.
    pub fn by_member(&self) -> impl ExactSizeIterator<Item = &[T]> {
        self.bounds.windows(2).map(|bounds| &self.items[bounds[0]..bounds[1]])
    }

    /// All the items.
    pub fn into_vec(self) -> Vec<T> {
        self.items
    }

    /// Makes room for so many items of each member.
    pub(super) fn lay_out(&mut self, counts: &[u64]) -> Result<(), Error> {
        self.bounds.clear();
        self.bounds.extend(bounds(counts.iter().copied(), 1));
        let total = self.bounds[counts.len()];
        if total > self.items.capacity() {
            self.items = zeroed(total)?;
        }
        crate::buffer::resize_zeroed(&mut self.items, total);
        Ok(())
    }

    pub(super) fn of_mut(&mut self, member: usize) -> &mut [T] {
        &mut self.items[self.bounds[member]..self.bounds[member + 1]]
    }
}

impl<T> Deref for Parts<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

impl<T> DerefMut for Parts<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items
    }
}

/// Where parts of these lengths start when they lie end to end, and then where the last ends.
pub(super) fn bounds(
    counts: impl Iterator<Item = u64>,
    item_bytes: usize,
) -> impl Iterator<Item = usize> {
    let mut end = 0;
    let ends = counts.map(move |count| {
        end += count as usize * item_bytes;
        end
    });
    [0].into_iter().chain(ends)
}

/// Fresh pages are zero already, so this touches none.
pub(super) fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>, Error> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        Error::Fabric(format!("there is no memory for the {len} items of a collective"))
    })
}
