//! The messages of a connection. Each is a *frame*: a header of 16 bytes, and then its payload.
//!
//! The header has the payload's length (`u32`), an id (24 bits), the [`FrameKind`] (`u8`) and a tag (`u64`), all little-endian.
//!
//! A reader touches the memory for a payload only as its bytes come. So a length alone costs nothing but addresses.

use std::collections::VecDeque;
use std::io;

use fabric_transport::Payload;

use super::stream::{ByteStream, SHORT_READ_BYTES, append_what_fits};

const HEADER_BYTES: usize = 16;
/// A frame of up to this size is read along with its neighbours, and a longer one into memory of its own.
const BUFFER_BYTES: usize = SHORT_READ_BYTES;
const ID_BITS: u32 = 24;
pub(super) const ID_MASK: u32 = (1 << ID_BITS) - 1;
/// The requests of a client that can be open at once.
pub(super) const MAX_REQUESTS: usize = 128;

pub(super) type HeaderBytes = [u8; HEADER_BYTES];

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(super) enum FrameKind {
    // From a client.
    Request = 1,
    Delivery,
    /// The client wants no answer to this id any more. One still comes.
    Cancel,
    /// It is answered once the server's program has had every delivery before it.
    Flush,

    // From a server. Each but the last ends the request with its id.
    Answer,
    Cancelled,
    Unanswered,
    TooLarge,
    /// The payload says why the server closes the connection.
    Dismissal,
}

#[derive(Debug)]
pub(super) struct Frame {
    pub(super) kind: FrameKind,
    pub(super) id: u32,
    pub(super) tag: u64,
    pub(super) payload: Payload,
}

pub(super) fn header(kind: FrameKind, id: u32, tag: u64, len: usize) -> HeaderBytes {
    let front = len as u64 | u64::from(id | (kind as u32) << ID_BITS) << 32;
    (u128::from(front) | u128::from(tag) << 64).to_le_bytes()
}

pub(super) fn malformed(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// What a poll of a reader has brought.
pub(super) enum Reading {
    Nothing,
    Part,
    Whole(Frame),
}

/// A frame whose payload is still coming.
struct LongFrame {
    head: Frame,
    len: usize,
    /// Their capacity is that length, unless the stream has them.
    bytes: Vec<u8>,
}

pub(super) struct FrameReader {
    limit_bytes: usize,
    buffer: Vec<u8>,
    /// The bytes of the buffer from here on are in no frame yet.
    start: usize,
    long: Option<LongFrame>,
}

impl FrameReader {
    pub(super) fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, buffer: Vec::with_capacity(BUFFER_BYTES), start: 0, long: None }
    }

    /// Whether the next poll may find a frame with no read.
    pub(super) fn has_frame(&self) -> bool {
        let held = &self.buffer[self.start..];
        held.first_chunk::<HEADER_BYTES>().is_some_and(|header| {
            let len = u128::from_le_bytes(*header) as u32 as usize;
            HEADER_BYTES + len <= held.len() || HEADER_BYTES + len > BUFFER_BYTES
        })
    }

    /// Calls `read` once at most.
    #[inline]
    pub(super) fn poll(
        &mut self,
        read: impl FnOnce(&mut Vec<u8>) -> io::Result<usize>,
    ) -> io::Result<Reading> {
        if self.long.is_some() {
            return self.continue_long(read);
        }
        if !self.has_frame() {
            self.buffer.drain(..std::mem::take(&mut self.start));
            if read(&mut self.buffer)? == 0 {
                return Ok(Reading::Nothing);
            }
        }
        self.parse()
    }

    #[inline]
    fn parse(&mut self) -> io::Result<Reading> {
        let Some((header, rest)) = self.buffer[self.start..].split_first_chunk() else {
            return Ok(Reading::Part);
        };
        let header = u128::from_le_bytes(*header);
        let len = header as u32 as usize;
        let kind = FrameKind::from_repr((header >> (32 + ID_BITS)) as u8)
            .ok_or_else(|| malformed("a frame is of no known kind"))?;
        if len > self.limit_bytes && (kind != FrameKind::Dismissal || len > BUFFER_BYTES) {
            return Err(malformed(format!(
                "a message of {len} bytes is above `Listening::message_bytes` = {}",
                self.limit_bytes
            )));
        }
        let frame = |payload| Frame {
            kind,
            id: (header >> 32) as u32 & ID_MASK,
            tag: (header >> 64) as u64,
            payload,
        };
        if let Some(payload) = rest.get(..len) {
            self.start += HEADER_BYTES + len;
            return Ok(Reading::Whole(frame(payload.into())));
        }
        if HEADER_BYTES + len > BUFFER_BYTES {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(len)?;
            debug_assert_eq!(bytes.capacity(), len);
            bytes.extend_from_slice(rest);
            self.long = Some(LongFrame { head: frame(().into()), len, bytes });
            self.start = self.buffer.len();
        }
        Ok(Reading::Part)
    }

    #[inline(never)]
    fn continue_long(
        &mut self,
        read: impl FnOnce(&mut Vec<u8>) -> io::Result<usize>,
    ) -> io::Result<Reading> {
        let long = self.long.as_mut().expect("a long frame has begun");
        if read(&mut long.bytes)? == 0 {
            return Ok(Reading::Nothing);
        }
        let whole = self.long.take_if(|long| long.bytes.len() == long.len);
        Ok(whole.map_or(Reading::Part, |long| {
            Reading::Whole(Frame { payload: long.bytes.into(), ..long.head })
        }))
    }
}

/// Writes what there is room for of a frame, of which `sent_bytes` have left. Returns whether all of it has.
#[inline]
pub(super) fn write_frame(
    stream: &mut dyn ByteStream,
    header: &HeaderBytes,
    payload: &[u8],
    sent_bytes: &mut usize,
) -> io::Result<bool> {
    while *sent_bytes < HEADER_BYTES + payload.len() {
        let of_header = (*sent_bytes).min(HEADER_BYTES);
        match stream.write([&header[of_header..], &payload[*sent_bytes - of_header..]])? {
            0 => return Ok(false),
            len => *sent_bytes += len,
        }
    }
    Ok(true)
}

/// The frames that wait for room in a stream.
#[derive(Default)]
pub(super) struct FrameQueue {
    frames: VecDeque<(HeaderBytes, Payload)>,
    /// How much of the first has left.
    sent_bytes: usize,
    /// What is still to leave of them all.
    pub(super) unsent_bytes: usize,
}

impl FrameQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        stream: &mut dyn ByteStream,
        kind: FrameKind,
        id: u32,
        payload: Payload,
    ) -> io::Result<()> {
        let header = header(kind, id, 0, payload.len());
        let mut sent_bytes = 0;
        if !(self.is_empty() && write_frame(stream, &header, &payload, &mut sent_bytes)?) {
            // A frozen client must not keep a buffer of the program's pool from the others.
            self.keep(header, payload.detach(), sent_bytes);
        }
        Ok(())
    }

    /// Queues a frame. Only the first can have left in part.
    pub(super) fn keep(&mut self, header: HeaderBytes, payload: Payload, sent_bytes: usize) {
        debug_assert!(sent_bytes == 0 || self.is_empty());
        self.sent_bytes += sent_bytes;
        self.unsent_bytes += HEADER_BYTES + payload.len() - sent_bytes;
        self.frames.push_back((header, payload));
    }

    /// Returns how many bytes have left.
    pub(super) fn flush(&mut self, stream: &mut dyn ByteStream) -> io::Result<usize> {
        let unsent_bytes = self.unsent_bytes;
        while let Some((header, payload)) = self.frames.front() {
            let before = self.sent_bytes;
            let has_left = write_frame(stream, header, payload, &mut self.sent_bytes)?;
            self.unsent_bytes -= self.sent_bytes - before;
            if !has_left {
                break;
            }
            self.sent_bytes = 0;
            self.frames.pop_front();
        }
        Ok(unsent_bytes - self.unsent_bytes)
    }
}

/// Reads any bytes as a stream that brings `piece_bytes` at a time, and checks that its frames write back as they were read. It is
/// the body of a fuzz target, and returns the number of frames.
pub fn reread(bytes: &[u8], piece_bytes: usize) -> usize {
    let mut reader = FrameReader::new(4 * BUFFER_BYTES);
    let mut unread = bytes;
    let mut unchecked = bytes;
    let mut count = 0;
    loop {
        let read = |bytes: &mut Vec<u8>| {
            let piece = &unread[..unread.len().min(piece_bytes)];
            let len = append_what_fits(bytes, piece);
            unread = &unread[len..];
            Ok(len)
        };
        match reader.poll(read) {
            Ok(Reading::Part) => {}
            Ok(Reading::Whole(Frame { kind, id, tag, payload })) => {
                let written = [&header(kind, id, tag, payload.len())[..], &payload].concat();
                unchecked = unchecked.strip_prefix(&written[..]).expect("a frame is what was sent");
                count += 1;
            }
            Ok(Reading::Nothing) | Err(_) => return count,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_frames(random: &mut fastrand::Rng, count: usize) -> Vec<u8> {
        let frame = |_| {
            let len =
                [0, 9, BUFFER_BYTES - 20, 3 * BUFFER_BYTES][random.usize(..4)] + random.usize(..8);
            let kind = FrameKind::from_repr(random.u8(1..=FrameKind::Dismissal as u8)).unwrap();
            [
                header(kind, random.u32(..=ID_MASK), random.u64(..), len).into(),
                vec![random.u8(..); len],
            ]
            .concat()
        };
        (0..count).flat_map(frame).collect()
    }

    #[test]
    fn frames_are_whole_however_the_stream_cuts_them() {
        let mut random = fastrand::Rng::with_seed(1);
        for piece_bytes in [1, 15, 17, 1000, BUFFER_BYTES, usize::MAX] {
            assert_eq!(reread(&any_frames(&mut random, 30), piece_bytes), 30);
        }
    }

    #[test]
    fn damaged_frames_are_read_as_they_are_or_refused() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut refusals = 0;
        for _ in 0..3000 {
            let mut bytes = any_frames(&mut random, 2);
            bytes[random.usize(..HEADER_BYTES)] ^= 1 << random.u8(..8);
            refusals += usize::from(reread(&bytes, random.usize(1..20_000)) < 2);
        }
        assert!((1..3000).contains(&refusals));
    }
}
