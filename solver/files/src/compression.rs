//! The streams inside a slice file: zlib or xz.

use std::io::{self, Read, Write};
use std::str::FromStr;

use flate2::{Compress, Compression, FlushCompress};
use lzma_rust2::{CheckType, XzOptions, XzReader, XzWriter};
use pentago_game::Node;

use crate::deflate::Encoder;
use crate::{Blob, filter};

/// How hard slice files are compressed: 0 to 9 make zlib streams, and 20 to 29 are xz's levels. From 1 to 3, blocks go
/// through this crate's own encoder, which is both faster and tighter than zlib is at those levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Level(u32);

impl Level {
    const FIRST_XZ: u32 = 20;

    /// About how long one core takes to save a node at this level, in nanoseconds.
    pub fn nanoseconds_a_node(self) -> u64 {
        match self.0 {
            0..=3 => 100,
            4 => 400,
            5..=9 => 800,
            20..=23 => 2000,
            _ => 20_000,
        }
    }
}

impl Default for Level {
    fn default() -> Self {
        Self(3)
    }
}

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(level @ (0..=9 | 20..=29)) => Ok(Self(level)),
            _ => Err("a level is 0 to 9 for zlib, or 20 to 29 for xz".into()),
        }
    }
}

impl std::fmt::Display for Level {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Compresses blocks and indexes, and keeps its memory from one to the next.
pub struct Compressor {
    level: Level,
    zlib: Option<Compress>,
    encoder: Encoder,
    filtered: Vec<Node>,
    stream: Vec<u8>,
}

impl Compressor {
    /// A compressor at `level`.
    pub fn new(level: Level) -> Self {
        Self {
            level,
            zlib: None,
            encoder: Encoder::default(),
            filtered: Vec::new(),
            stream: Vec::new(),
        }
    }

    /// The stream of a block's values, given in row-major order.
    pub fn block(&mut self, values: &[Node]) -> &[u8] {
        let mut filtered = std::mem::take(&mut self.filtered);
        filter::interleave(values, &mut filtered);
        let plain = bytemuck::cast_slice(&filtered);
        if (1..=3).contains(&self.level.0) && plain.len() >= Encoder::LEAST_BYTES {
            self.encoder.compress(plain, &mut self.stream);
        } else {
            self.compress(plain);
        }
        self.filtered = filtered;
        &self.stream
    }

    /// The stream of a section's index.
    pub fn index(&mut self, blobs: &[Blob]) -> &[u8] {
        self.compress(bytemuck::cast_slice(blobs));
        &self.stream
    }

    fn compress(&mut self, plain: &[u8]) {
        self.stream.clear();
        let compressed = match self.level.0.checked_sub(Level::FIRST_XZ) {
            Some(preset) => {
                let mut options = XzOptions::with_preset(preset);
                options.set_check_sum_type(CheckType::Crc64);
                // A larger dictionary finds nothing more, and takes longer to clear than to fill.
                let needed = plain.len().next_power_of_two().clamp(4096, 1 << 26) as u32;
                options.lzma_options.dict_size = options.lzma_options.dict_size.min(needed);
                XzWriter::new(&mut self.stream, options)
                    .and_then(|mut writer| writer.write_all(plain).and_then(|()| writer.finish()))
                    .is_ok()
            }
            None => {
                let level = Compression::new(self.level.0);
                let zlib = self.zlib.get_or_insert_with(|| Compress::new(level, true));
                zlib.reset();
                // The fastest level can spend nine bits on a byte.
                self.stream.reserve(plain.len() + plain.len() / 4 + 128);
                let status = zlib.compress_vec(plain, &mut self.stream, FlushCompress::Finish);
                matches!(status, Ok(flate2::Status::StreamEnd))
            }
        };
        assert!(compressed, "compressing into memory cannot fail");
    }
}

/// xz's highest preset has a dictionary of 64 MiB. A stream that asks for more is refused.
const XZ_MEMORY_KIB: u32 = 80 << 10;

/// Fills `plain` from `stream`, which must hold exactly that much, and whose checksum must agree.
pub(crate) fn decompress(stream: &[u8], plain: &mut [u8]) -> io::Result<()> {
    let mut reader: Box<dyn Read> = if stream.starts_with(b"\xfd7zXZ\0") {
        Box::new(XzReader::new_mem_limit(stream, false, XZ_MEMORY_KIB))
    } else {
        Box::new(flate2::bufread::ZlibDecoder::new(stream))
    };
    reader.read_exact(plain)?;
    if reader.read(&mut [0])? == 0 { Ok(()) } else { Err(io::Error::other("it is too long")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_xz_stream_that_asks_for_a_huge_dictionary_is_refused() {
        let stream = Compressor::new(Level(26)).block(&[Node::default()]).to_vec();
        // The block's header has its dictionary at byte 4, and ends with its checksum.
        let with_dictionary = |code: u8| {
            let mut stream = stream.clone();
            stream[16] = code;
            let sum = crc32fast::hash(&stream[12..20]);
            stream[20..24].copy_from_slice(&sum.to_le_bytes());
            decompress(&stream, &mut [0; 64])
        };
        assert!(with_dictionary(28).is_ok() && with_dictionary(38).is_err());
    }
}
