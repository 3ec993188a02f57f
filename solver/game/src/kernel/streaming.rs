//! Writing nodes straight to memory.
//!
//! An ordinary store first reads its cache line. For a table that outgrows the cache, that read is wasted, and so is the line.

use super::{Simd, Work};
use crate::Node;

/// Fills a slice from its start with non-temporal stores. It must be dropped, which orders those with all later accesses.
pub(crate) struct StreamingWriter<'a, S: Simd> {
    s: S,
    rest: std::slice::IterMut<'a, Node>,
}

impl<'a, S: Simd> StreamingWriter<'a, S> {
    #[inline(always)]
    pub(crate) fn new(s: S, nodes: &'a mut [Node]) -> Self {
        Self { s, rest: nodes.iter_mut() }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, v: S::V) {
        let node = self.rest.next().expect("the slice has room");
        // SAFETY: this writer keeps the node borrowed, and never touches it again, until its drop has fenced.
        unsafe { self.s.stream(node, v) }
    }
}

impl<S: Simd> Drop for StreamingWriter<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has the instruction.
        unsafe {
            std::arch::x86_64::_mm_sfence()
        };
    }
}

pub(super) struct StreamingCopy<'a> {
    pub(super) to: &'a mut [Node],
    pub(super) from: &'a [[u8; size_of::<Node>()]],
}

impl Work for StreamingCopy<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut writer = StreamingWriter::new(s, self.to);
        for &bytes in self.from {
            writer.push(s.load(&bytemuck::cast(bytes)));
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Kernel, Node};

    #[test]
    fn every_kernel_copies_any_length_past_the_cache_and_leaves_the_rest() {
        let bytes: Vec<u8> = (1..=200).collect();
        for (kernel, len) in itertools::iproduct!(Kernel::available(), 0..bytes.len()) {
            let mut room = [Node::default(); 4];
            let (to, rest) = bytemuck::cast_slice_mut(&mut room).split_at_mut(len);
            kernel.copy_past_cache(to, &bytes[1..][..len]);
            assert!(*to == bytes[1..][..len] && rest.iter().all(|&byte| byte == 0));
        }
    }
}
