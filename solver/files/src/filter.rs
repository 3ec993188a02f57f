//! Filter 1 of slice files: bit 2i of a node is black's bit i, and bit 2i + 1 is white's.

use bytemuck::cast;
use pentago_game::{Kernel, Node};

/// Replaces `filtered` with the filtered values.
pub(crate) fn interleave(values: &[Node], filtered: &mut Vec<Node>) {
    filtered.resize(values.len(), Node::default());
    // A few nodes at a time stay in the first-level cache between the two steps.
    let kernel = Kernel::best();
    for (values, filtered) in values.chunks(128).zip(filtered.chunks_mut(128)) {
        for (&node, filtered) in values.iter().zip(&mut *filtered) {
            let [black, white]: [[u32; 8]; 2] = cast(node);
            *filtered = cast::<[[u32; 2]; 8], _>(std::array::from_fn(|i| [black[i], white[i]]));
        }
        kernel.shuffle_halves(filtered);
    }
}

pub(crate) fn uninterleave(nodes: &mut [Node]) {
    Kernel::best().unshuffle_halves(nodes);
    for node in nodes {
        let pairs: [[u32; 2]; 8] = cast(*node);
        *node = cast([pairs.map(|pair| pair[0]), pairs.map(|pair| pair[1])]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bit_goes_to_its_place_and_back() {
        for (side, bit) in (0..512).map(|i| (i / 256, i % 256)) {
            let mut node = Node::default();
            let mut expected = [0u64; 8];
            node.0[side][bit / 64] = 1 << (bit % 64);
            expected[(2 * bit + side) / 64] = 1 << ((2 * bit + side) % 64);
            let mut filtered = Vec::new();
            interleave(&[node], &mut filtered);
            assert_eq!(filtered, [cast(expected)]);
            uninterleave(&mut filtered);
            assert_eq!(filtered, [node]);
        }
    }
}
