//! Writing nodes straight to memory.
//!
//! An ordinary store first reads its cache line. For a table that outgrows the cache, that read is wasted, and so is the line.

use super::Simd;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kernel;
    use crate::kernel::Work;

    struct Copying<'a>(&'a mut [Node], &'a [Node]);

    impl Work for Copying<'_> {
        type Output = ();

        fn run<S: Simd>(self, s: S) {
            let mut writer = StreamingWriter::new(s, self.0);
            self.1.iter().for_each(|node| writer.push(s.load(node)));
        }
    }

    #[test]
    fn every_kernel_streams_nodes_in_order_and_leaves_the_rest() {
        let nodes: [Node; 2] =
            bytemuck::cast(std::array::from_fn::<u64, 16, _>(|word| word as u64));
        for kernel in Kernel::available() {
            let mut room = [Node::default(); 3];
            kernel.run(Copying(&mut room, &nodes));
            assert!(room == [nodes[0], nodes[1], Node::default()]);
        }
    }
}
