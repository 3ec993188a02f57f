//! A zlib encoder for blocks of nodes. Any zlib reads what it writes.
//!
//! It takes the [longest repeat](mod@matches) at each point, and writes one block of deflate (RFC 1951) with its own codes.
//! No loop branches on the kind of a token, which would be mispredicted.

mod huffman;
mod matches;

use std::hint::select_unpredictable;
use std::sync::LazyLock;

use huffman::{BitWriter, Code};
use matches::{LONGEST_MATCH, Matcher};

const SHORTEST_MATCH: usize = 3;

/// The symbols of deflate: 256 literals, the end of the block, and 29 for lengths; and apart from those, 30 for distances.
const END: usize = 256;
const SYMBOLS: usize = 286;
const DISTANCE_SYMBOLS: usize = 30;
/// What a literal has for the symbol of a distance. Its code has no bits.
const NO_DISTANCE: u8 = DISTANCE_SYMBOLS as u8;
/// The values of [`Token::head`].
const HEADS: usize = END + LONGEST_MATCH + 1;
/// The most that a token takes: two codes of 15 bits, and 18 extra bits.
const TOKEN_BYTES: usize = 6;
/// More than the header and the table of codes take, with the word that the writer needs to spare.
const HEAD_BYTES: usize = 256;

/// A symbol, and the extra bits that follow it.
#[derive(Clone, Copy, Default)]
struct Symbol {
    number: usize,
    extra: u64,
    extra_bits: u8,
}

impl Symbol {
    /// Lengths and distances are both written as a floating-point number with so many bits of mantissa in the symbol.
    fn of(value: usize, mantissa_bits: u32) -> Self {
        let extra_bits = (value | 1 << mantissa_bits).ilog2() - mantissa_bits;
        Self {
            number: (extra_bits << mantissa_bits) as usize + (value >> extra_bits),
            extra: (value & ((1 << extra_bits) - 1)) as u64,
            extra_bits: extra_bits as u8,
        }
    }

    fn of_head(head: usize) -> Self {
        match head.saturating_sub(END) {
            ..SHORTEST_MATCH => Self { number: head.min(END), ..Self::default() },
            LONGEST_MATCH => Self { number: SYMBOLS - 1, ..Self::default() },
            len => {
                let symbol = Self::of(len - SHORTEST_MATCH, 2);
                Self { number: END + 1 + symbol.number, ..symbol }
            }
        }
    }
}

static HEAD_SYMBOLS: LazyLock<[Symbol; HEADS]> =
    LazyLock::new(|| std::array::from_fn(Symbol::of_head));

/// The symbol of each distance less 1 up to 255, and then that of each 128 more.
static DISTANCE_NUMBERS: LazyLock<[u8; 512]> = LazyLock::new(|| {
    std::array::from_fn(|i| Symbol::of(if i < 256 { i } else { (i - 256) * 128 }, 1).number as u8)
});

#[derive(Clone, Copy)]
struct Token {
    /// A literal, or [`END`] plus the length of a match.
    head: u16,
    /// The distance less 1, whose low bits follow its symbol.
    offset: u16,
    distance_symbol: u8,
}

/// It keeps its memory from one block to the next.
#[derive(Default)]
pub(crate) struct Encoder {
    tokens: Vec<Token>,
    memory: matches::Memory,
}

impl Encoder {
    /// Below this, the table of codes would outweigh what is saved.
    pub(crate) const LEAST_BYTES: usize = 16 << 10;

    fn find_tokens(&mut self, plain: &[u8]) {
        let alone = |head| Token { head, offset: 0, distance_symbol: NO_DISTANCE };
        let distance_numbers = &*DISTANCE_NUMBERS;
        let mut matcher = Matcher::new(plain, &mut self.memory);
        self.tokens.clear();
        self.tokens.push(alone(plain[0].into()));
        let mut at = 1;
        while let Some(&byte) = plain.get(at) {
            let found = matcher.longest(at);
            let is_match = found.len() >= SHORTEST_MATCH;
            let offset = found.distance() - 1;
            let number =
                distance_numbers[select_unpredictable(offset < 256, offset, 256 + offset / 128)];
            self.tokens.push(Token {
                head: select_unpredictable(is_match, (END + found.len()) as u16, byte.into()),
                offset: offset as u16,
                distance_symbol: select_unpredictable(is_match, number, NO_DISTANCE),
            });
            at += select_unpredictable(is_match, found.len(), 1);
        }
        self.tokens.push(alone(END as u16));
    }

    /// The best codes for the tokens: of literals and lengths, and of distances.
    fn codes(&self) -> [Vec<Code>; 2] {
        let mut head_counts = [0; HEADS];
        let mut distance_counts = [0; DISTANCE_SYMBOLS + 1];
        for token in &self.tokens {
            head_counts[usize::from(token.head)] += 1;
            distance_counts[usize::from(token.distance_symbol)] += 1;
        }
        let mut counts = [0; SYMBOLS];
        for (symbol, count) in HEAD_SYMBOLS.iter().zip(head_counts) {
            counts[symbol.number] += count;
        }
        [huffman::codes(&counts), huffman::codes(&distance_counts[..DISTANCE_SYMBOLS])]
    }

    fn write_tokens(&self, bits: &mut BitWriter<'_>, codes: &[Code], distance_codes: &[Code]) {
        let heads = HEAD_SYMBOLS.map(|symbol| {
            let code = codes[symbol.number];
            (u64::from(code.bits) | symbol.extra << code.len, code.len + symbol.extra_bits)
        });
        // Each code, the mask of its extra bits, and the length of both.
        let mut distances = [(Code::default(), 0, 0); DISTANCE_SYMBOLS + 1];
        for (number, (distance, &code)) in (0u8..).zip(distances.iter_mut().zip(distance_codes)) {
            let extra_bits = (number / 2).saturating_sub(1);
            *distance = (code, (1 << extra_bits) - 1, code.len + extra_bits);
        }
        for token in &self.tokens {
            let (head, head_len) = heads[usize::from(token.head)];
            let (code, mask, distance_len) = distances[usize::from(token.distance_symbol)];
            let distance = u64::from(code.bits) | u64::from(token.offset & mask) << code.len;
            bits.write(head | distance << head_len, head_len + distance_len);
        }
    }

    /// Replaces `stream` with that of `plain`, which is not empty.
    pub(crate) fn compress(&mut self, plain: &[u8], stream: &mut Vec<u8>) {
        self.find_tokens(plain);
        let [codes, distance_codes] = self.codes();

        // A window of 32 KiB, and a fast encoder.
        let header = [0x78, 0x5e];
        stream.clear();
        stream.extend(header);
        stream.resize(HEAD_BYTES + TOKEN_BYTES * self.tokens.len(), 0);
        let mut bits = BitWriter::new(&mut stream[header.len()..]);
        write_head(&mut bits, &codes, &distance_codes);
        self.write_tokens(&mut bits, &codes, &distance_codes);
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
