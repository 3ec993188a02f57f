//! Filter 1 of slice files: bit 2i of a node is black's bit i, and bit 2i + 1 is white's.

use bytemuck::cast;
use pentago_game::Node;

/// The masks of an outer shuffle, from the widest exchange to the narrowest.
const EXCHANGES: [(u64, u32); 5] = [
    (0x0000_0000_ffff_0000, 16),
    (0x0000_ff00_0000_ff00, 8),
    (0x00f0_00f0_00f0_00f0, 4),
    (0x0c0c_0c0c_0c0c_0c0c, 2),
    (0x2222_2222_2222_2222, 1),
];

fn exchange(word: u64, (mask, distance): (u64, u32)) -> u64 {
    let differ = (word ^ word >> distance) & mask;
    word ^ differ ^ differ << distance
}

pub(crate) fn interleave(node: Node) -> Node {
    let [black, white]: [[u32; 8]; 2] = cast(node);
    let words: [u64; 8] = std::array::from_fn(|i| u64::from(black[i]) | u64::from(white[i]) << 32);
    cast(words.map(|word| EXCHANGES.into_iter().fold(word, exchange)))
}

pub(crate) fn uninterleave(node: Node) -> Node {
    let words =
        cast::<_, [u64; 8]>(node).map(|word| EXCHANGES.into_iter().rev().fold(word, exchange));
    cast([words.map(|word| word as u32), words.map(|word| (word >> 32) as u32)])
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
            assert_eq!(interleave(node), cast(expected));
            assert_eq!(uninterleave(cast(expected)), node);
        }
    }
}
