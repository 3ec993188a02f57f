//! A zlib encoder for blocks of nodes. Any zlib reads what it writes.
//!
//! A general encoder spends its time on indexing every byte. In a block, nearly every repeat lies at one of a few
//! distances: within the node, or at a neighbouring node. So this one tries those, and one more from a table in which only
//! the starts of matches are entered. It takes the longest, and writes one block of deflate (RFC 1951) with its own codes.

mod huffman;

use pentago_game::{BLOCK_SIDE, Node};
use wide::u8x32;

use huffman::{BitWriter, Code};

const NODE_BYTES: usize = size_of::<Node>();
/// To the turn before within a node, to its other half, and to the nodes before on the last two axes.
const DISTANCES: [usize; 4] = [4, NODE_BYTES / 2, NODE_BYTES, BLOCK_SIDE * NODE_BYTES];
const WINDOW_BYTES: usize = 32 << 10;
const SHORTEST_MATCH: usize = 3;
const LONGEST_MATCH: usize = 258;
const STEP_BYTES: usize = size_of::<u8x32>();
const STEPS: usize = LONGEST_MATCH.div_ceil(STEP_BYTES);
const TABLE_BITS: u32 = 13;

/// The symbols of deflate: 256 literals, the end of the block, and 29 for lengths; and apart from those, 30 for distances.
const END: usize = 256;
const SYMBOLS: usize = 286;
const DISTANCE_SYMBOLS: usize = 30;
/// The most that a token takes: two codes of 15 bits, and 18 extra bits.
const TOKEN_BYTES: usize = 6;
/// More than the header and the table of codes take, with the word that the writer needs to spare.
const HEAD_BYTES: usize = 256;

/// A symbol, and the extra bits that follow it.
#[derive(Clone, Copy, Default)]
struct Symbol {
    number: u16,
    extra: u16,
    extra_bits: u8,
}

impl Symbol {
    /// Lengths and distances are both written as a floating-point number with so many bits of mantissa in the symbol.
    #[inline(always)]
    fn of(value: usize, mantissa_bits: u32) -> Self {
        let extra_bits = (value | 1 << mantissa_bits).ilog2() - mantissa_bits;
        Self {
            number: ((extra_bits << mantissa_bits) as usize + (value >> extra_bits)) as u16,
            extra: (value & ((1 << extra_bits) - 1)) as u16,
            extra_bits: extra_bits as u8,
        }
    }

    #[inline(always)]
    fn of_length(len: usize) -> Self {
        let symbol = Self::of(len - SHORTEST_MATCH, 2);
        let symbol =
            if len == LONGEST_MATCH { Self { number: 28, ..Self::default() } } else { symbol };
        Self { number: symbol.number + END as u16 + 1, ..symbol }
    }

    /// Its bits, and their number.
    #[inline(always)]
    fn in_code(self, codes: &[Code]) -> (u64, u8) {
        let code = codes[usize::from(self.number)];
        (u64::from(code.bits) | u64::from(self.extra) << code.len, code.len + self.extra_bits)
    }
}

/// What a literal has for a distance. Its code has no bits, so that no loop branches on the kind of a token.
const NO_DISTANCE: Symbol = Symbol { number: DISTANCE_SYMBOLS as u16, extra: 0, extra_bits: 0 };

#[derive(Clone, Copy)]
struct Token {
    symbol: Symbol,
    distance: Symbol,
}

/// It keeps its memory from one block to the next.
#[derive(Default)]
pub(crate) struct Encoder {
    tokens: Vec<Token>,
    /// By the hash of eight bytes, the last token that started with them.
    table: Vec<u32>,
}

/// How many bytes at their starts are the same.
#[inline(always)]
fn common_step(own: &[u8; STEP_BYTES], earlier: &[u8; STEP_BYTES]) -> usize {
    u8x32::from(*own).simd_eq(u8x32::from(*earlier)).to_bitmask().trailing_ones() as usize
}

/// The length and the distance of the longest match. The longest that there can be must fit before the end, and a step more.
#[inline(always)]
fn longest_match(plain: &[u8], at: usize, distances: [usize; 5]) -> (usize, usize) {
    let window = &plain[..at + STEPS * STEP_BYTES];
    let bytes_at =
        |start: usize| window[start..].first_chunk().expect("every step fits the window");
    // All ones for each distance whose match has lasted so far. Masks spare the loop branches that would be mispredicted.
    let mut lasting = [usize::MAX; 5];
    let mut reached = 0;
    loop {
        let own = bytes_at(at + reached);
        let mut best = 0;
        for (lasting, distance) in lasting.iter_mut().zip(distances) {
            let more = common_step(own, bytes_at(at + reached - distance));
            let more = more.min(LONGEST_MATCH - reached);
            // Among equals the nearest wins, which takes the fewest bits.
            best = best.max((more << 16 | (WINDOW_BYTES + 1 - distance)) & *lasting);
            *lasting &= (more / STEP_BYTES).wrapping_neg();
        }
        reached += best >> 16;
        if best >> 16 < STEP_BYTES {
            return (reached, WINDOW_BYTES + 1 - (best & 0xffff));
        }
    }
}

impl Encoder {
    /// Below this, the table of codes would outweigh what is saved.
    pub(crate) const LEAST_BYTES: usize = 16 << 10;

    fn find_tokens(&mut self, plain: &[u8]) {
        let literal = |byte: u8| Token {
            symbol: Symbol { number: byte.into(), ..Symbol::default() },
            distance: NO_DISTANCE,
        };
        self.tokens.clear();
        self.table.clear();
        self.table.resize(1 << TABLE_BITS, 0);
        self.tokens.push(literal(plain[0]));
        let mut at = 1;
        while at < plain.len() {
            let (len, distance) = if at + LONGEST_MATCH + STEP_BYTES <= plain.len() {
                let word = u64::from_le_bytes(
                    *plain[at..].first_chunk().expect("a step is longer than a word"),
                );
                let entry = &mut self.table
                    [(word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - TABLE_BITS)) as usize];
                let hashed = (at - std::mem::replace(entry, at as u32) as usize).min(WINDOW_BYTES);
                let [a, b, c, d] = DISTANCES.map(|distance| distance.min(at));
                longest_match(plain, at, [a, b, c, d, hashed])
            } else {
                let distance = NODE_BYTES.min(at);
                let pairs = plain[at..].iter().zip(&plain[at - distance..]).take(LONGEST_MATCH);
                (pairs.take_while(|(own, before)| own == before).count(), distance)
            };
            if len < SHORTEST_MATCH {
                self.tokens.push(literal(plain[at]));
                at += 1;
            } else {
                self.tokens.push(Token {
                    symbol: Symbol::of_length(len),
                    distance: Symbol::of(distance - 1, 1),
                });
                at += len;
            }
        }
        self.tokens.push(Token {
            symbol: Symbol { number: END as u16, ..Symbol::default() },
            distance: NO_DISTANCE,
        });
    }

    /// Replaces `stream` with that of `plain`, which is not empty.
    pub(crate) fn compress(&mut self, plain: &[u8], stream: &mut Vec<u8>) {
        self.find_tokens(plain);
        let mut counts = [0; SYMBOLS];
        let mut distance_counts = [0; DISTANCE_SYMBOLS + 1];
        for Token { symbol, distance } in &self.tokens {
            counts[usize::from(symbol.number)] += 1;
            distance_counts[usize::from(distance.number)] += 1;
        }
        let codes = huffman::codes(&counts);
        let mut distance_codes = huffman::codes(&distance_counts[..DISTANCE_SYMBOLS]);

        // A window of 32 KiB, and a fast encoder.
        let header = [0x78, 0x5e];
        stream.clear();
        stream.extend(header);
        stream.resize(HEAD_BYTES + TOKEN_BYTES * self.tokens.len(), 0);
        let mut bits = BitWriter::new(&mut stream[header.len()..]);
        write_head(&mut bits, &codes, &distance_codes);
        distance_codes.push(Code::default());
        for Token { symbol, distance } in &self.tokens {
            let (first, first_len) = symbol.in_code(&codes);
            let (second, second_len) = distance.in_code(&distance_codes);
            bits.write(first | second << first_len, first_len + second_len);
        }
        let len = header.len() + bits.finish();
        stream.truncate(len);
        stream.extend(simd_adler32::adler32(&plain).to_be_bytes());
    }
}

/// Starts the last block, with codes of its own. Their lengths are written plainly, in four bits each.
fn write_head(bits: &mut BitWriter<'_>, codes: &[Code], distance_codes: &[Code]) {
    bits.write(0b101, 3);
    bits.write((SYMBOLS - 257) as u64, 5);
    bits.write(DISTANCE_SYMBOLS as u64 - 1, 5);
    bits.write(19 - 4, 4);
    // The three symbols for runs come first, and are not used.
    for symbol in 0..19 {
        bits.write(if symbol < 3 { 0 } else { 4 }, 3);
    }
    for code in codes.iter().chain(distance_codes) {
        bits.write((code.len.reverse_bits() >> 4).into(), 4);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zlib_reads_back_noise_runs_and_repeats_at_every_distance() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut encoder = Encoder::default();
        let mut stream = Vec::new();
        for round in 0..300 {
            let len = 1 + random.usize(..200_000) / (1 << random.u32(..16));
            let mut plain = vec![random.u8(..)];
            while plain.len() < len {
                let distance =
                    (1 + random.usize(..40_000) / (1 << random.u32(..16))).min(plain.len());
                for _ in 0..random.usize(..600) * (round % 3) / 2 {
                    plain.push(plain[plain.len() - distance]);
                }
                // Every other round has bytes of very uneven frequency, whose best codes would be too long.
                plain.push(if round % 2 == 0 {
                    random.u8(..)
                } else {
                    random.u32(..).trailing_zeros() as u8
                });
            }
            encoder.compress(&plain, &mut stream);
            let mut back = vec![0; plain.len()];
            crate::compression::decompress(&stream, &mut back).unwrap();
            assert!(back == plain, "round {round}");
        }
        encoder.compress(&[7; 100_000], &mut stream);
        assert!(stream.len() < 500);
    }
}
