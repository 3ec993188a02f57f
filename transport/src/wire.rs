//! The bytes of a packet: a header, then records. All numbers are little-endian.
//!
//! The header is the sender (`u32`), the packet's length (`u16`), the packets that it gives credit for
//! (`u8`) and the version (`u8`). It names the sender because some fabrics do not, and the length because
//! some cut a message silently. A record is its kind (`u8`), flags (`u8`) and payload length (`u16`), then
//! those fields that are not zero, then the payload. An 8-byte delivery so makes a packet of 20 bytes,
//! which providers inject. With checksums, a CRC-32 of all that ends the packet.

use crate::Payload;

pub(crate) const VERSION: u8 = 1;
pub(crate) const HEADER_BYTES: usize = 8;
pub(crate) const CHECKSUM_BYTES: usize = 4;
/// The most that a record adds to its payload.
pub(crate) const RECORD_BYTES: usize = 4 + 8 + 4 * FIELDS.len();
/// The most bytes of records in a packet.
pub(crate) const ROOM: usize = crate::backend::PACKET_BYTES - HEADER_BYTES - CHECKSUM_BYTES;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(crate) enum Kind {
    /// `tag`; `id` is 1 to ask for an acknowledgement. Large: `bulk` and `offer`.
    #[default]
    Delivery,
    /// `tag`, `id`; `size` is one more than the capacity of the answer's buffer, if it has one.
    /// Large: `bulk` and `offer`.
    Request,
    /// `id`; `size` is 0, or the code of a failure.
    Response,
    /// `id`.
    Cancel,
    /// `offer` may be sent with the tag `id`.
    Grant,
    /// `offer` is not wanted, since its receiver is closing.
    Decline,
    /// `size` bytes of the delivery window are free again.
    Credit,
    /// `tag`.
    Acknowledge,
    /// `id` is 1 for `connect`, and comes back in the pong.
    Ping,
    Pong,
    /// The same, from a port that is counting its last records. These are not counted.
    QuietPing,
    QuietPong,
    /// A subtree's values in the payload; `id` tells the tree and `size` the collective.
    Up,
    /// The result in the payload; `id` tells the tree.
    Down,
    /// The sender's subtree has closed.
    Bye,
    /// The peer `id` is lost, for the cause in the payload.
    Abort,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) kind: Kind,
    /// Whether the sender's phase is odd. No rank is more than one phase ahead of another.
    pub(crate) odd: bool,
    pub(crate) tag: u64,
    pub(crate) id: u32,
    pub(crate) size: u32,
    /// The length of a payload that waits at the sender.
    pub(crate) bulk: u32,
    /// The sender's name for that payload.
    pub(crate) offer: u32,
    /// With checksums, the CRC-32 of a payload that travels apart from its record.
    pub(crate) sum: u32,
}

/// The length and the words of an inline payload.
pub(crate) type Short<'a> = (usize, &'a [u64; Payload::INLINE_BYTES / 8]);
pub(crate) const SHORT_BYTES: usize = 12 + Payload::INLINE_BYTES;

const ODD: u8 = 1;
const TAG: u8 = 2;
const FIELDS: [u8; 5] = [4, 8, 16, 32, 64];

impl Record {
    #[inline]
    pub(crate) fn new(kind: Kind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// Writes the record at the start of `bytes`, which must hold [`RECORD_BYTES`] and the payload.
    /// Returns the length used.
    #[inline(always)]
    pub(crate) fn write(&self, payload: &[u8], bytes: &mut [u8]) -> usize {
        let head: &mut [u8; RECORD_BYTES] = bytes.first_chunk_mut().expect("room for a record");
        let (mut flags, mut used) = (u8::from(self.odd), 4);
        if self.tag != 0 {
            head[4..12].copy_from_slice(&self.tag.to_le_bytes());
            (flags, used) = (flags | TAG, 12);
        }
        for (flag, field) in
            FIELDS.into_iter().zip([self.id, self.size, self.bulk, self.offer, self.sum])
        {
            if field != 0 {
                head[used..used + 4].copy_from_slice(&field.to_le_bytes());
                (flags, used) = (flags | flag, used + 4);
            }
        }
        let [low, high] = (payload.len() as u16).to_le_bytes();
        head[..4].copy_from_slice(&[self.kind as u8, flags, low, high]);
        let room = &mut bytes[used..][..payload.len()];
        // A call to `memcpy` costs more than these few words do.
        match (payload.first_chunk::<8>(), payload.last_chunk::<8>()) {
            (Some(first), Some(last)) if payload.len() <= 16 => {
                room[..8].copy_from_slice(first);
                room[payload.len() - 8..].copy_from_slice(last);
            }
            _ => room.copy_from_slice(payload),
        }
        used + payload.len()
    }

    /// Writes what [`write`](Self::write) would for a delivery that has only a tag and an inline payload.
    /// It may write garbage past the length that it returns.
    #[inline(always)]
    pub(crate) fn write_short(
        odd: bool,
        tag: u64,
        (len, words): Short<'_>,
        bytes: &mut [u8; SHORT_BYTES],
    ) -> usize {
        let (flags, start) = if tag == 0 { (u8::from(odd), 4) } else { (u8::from(odd) | TAG, 12) };
        bytes[..4].copy_from_slice(&[Kind::Delivery as u8, flags, len as u8, 0]);
        bytes[4..12].copy_from_slice(&tag.to_le_bytes());
        // Word by word, as they were stored: a wider load would stall.
        for (room, word) in
            bytes[start..].as_chunks_mut().0.iter_mut().zip(words).take(len.div_ceil(8))
        {
            *room = word.to_ne_bytes();
        }
        start + len
    }

    /// Reverses [`write_short`](Self::write_short), if that is what `bytes` start with.
    #[inline(always)]
    pub(crate) fn read_short<'a>(odd: bool, bytes: &mut &'a [u8]) -> Option<(u64, &'a [u8])> {
        let [kind, flags, len, high] = take(bytes)?;
        let is_short = [kind, flags & !TAG, high] == [Kind::Delivery as u8, odd.into(), 0]
            && usize::from(len) <= Payload::INLINE_BYTES;
        let tag = if is_short.then_some(flags)? & TAG != 0 {
            u64::from_le_bytes(take(bytes)?)
        } else {
            0
        };
        Some((tag, bytes.split_off(..len.into())?))
    }

    /// Takes a record and its payload off the front of `bytes`, unless they are malformed.
    #[inline(always)]
    pub(crate) fn read<'a>(bytes: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        let [kind, flags, low, high] = take(bytes)?;
        let tag = if flags & TAG != 0 { u64::from_le_bytes(take(bytes)?) } else { 0 };
        let mut fields = [0; FIELDS.len()];
        for (flag, field) in FIELDS.into_iter().zip(&mut fields) {
            if flags < flag {
                break;
            } else if flags & flag != 0 {
                *field = u32::from_le_bytes(take(bytes)?);
            }
        }
        let [id, size, bulk, offer, sum] = fields;
        let payload = bytes.split_off(..usize::from(u16::from_le_bytes([low, high])))?;
        let (kind, odd) = (Kind::from_repr(kind)?, flags & ODD != 0);
        Some((Self { kind, odd, tag, id, size, bulk, offer, sum }, payload))
    }
}

#[inline(always)]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

/// What a packet says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) sender: u32,
    pub(crate) credit: u8,
}

impl Header {
    /// Completes a packet whose records end at `end`, and returns its length.
    #[inline(always)]
    pub(crate) fn seal(self, packet: &mut [u8], end: usize, checksums: bool) -> usize {
        let len = end + if checksums { CHECKSUM_BYTES } else { 0 };
        let high = len as u32 | u32::from(self.credit) << 16 | u32::from(VERSION) << 24;
        let header = u64::from(self.sender) | u64::from(high) << 32;
        packet[..HEADER_BYTES].copy_from_slice(&header.to_le_bytes());
        if checksums {
            let sum = crc32fast::hash(&packet[..end]);
            packet[end..len].copy_from_slice(&sum.to_le_bytes());
        }
        len
    }

    /// The header and the records of a packet, if it is whole, undamaged and of this version.
    #[inline(always)]
    pub(crate) fn open(packet: &[u8], checksums: bool) -> Option<(Self, &[u8])> {
        let mut rest = packet;
        if checksums {
            let (covered, &sum) = packet.split_last_chunk()?;
            rest = (crc32fast::hash(covered) == u32::from_le_bytes(sum)).then_some(covered)?;
        }
        let header = u64::from_le_bytes(take(&mut rest)?);
        let whole = usize::from((header >> 32) as u16) == packet.len();
        let this = Self { sender: header as u32, credit: (header >> 48) as u8 };
        (whole && (header >> 56) as u8 == VERSION).then_some((this, rest))
    }
}

/// Reads any bytes as a packet, and checks that its records write back as they were read. It is the
/// body of a fuzz target, and returns the number of records.
pub fn reread(packet: &[u8], checksums: bool) -> usize {
    let (mut rest, mut count) = (Header::open(packet, checksums).map_or(&[][..], |p| p.1), 0);
    while let Some((record, payload)) = Record::read(&mut rest) {
        let mut bytes = vec![0; RECORD_BYTES + payload.len()];
        let used = record.write(payload, &mut bytes);
        assert_eq!(Record::read(&mut &bytes[..used]), Some((record, payload)));
        count += 1;
    }
    count
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_record_reads_back_and_a_cut_one_is_refused(
            kind in 0..=Kind::Abort as u8,
            odd: bool,
            tag in prop_oneof![Just(0), any::<u64>()],
            fields in proptest::array::uniform5(prop_oneof![Just(0), any::<u32>()]),
            payload in vec(any::<u8>(), 0..100),
        ) {
            let [id, size, bulk, offer, sum] = fields;
            let record = Record { kind: Kind::from_repr(kind).unwrap(), odd, tag, id, size, bulk, offer, sum };
            let mut bytes = vec![0; RECORD_BYTES + payload.len()];
            let used = record.write(&payload, &mut bytes);
            let mut rest = &bytes[..used];
            prop_assert_eq!(Record::read(&mut rest), Some((record, &payload[..])));
            prop_assert!(rest.is_empty());
            let inline = Payload::from(&payload[..]);
            if let Some(short) = inline.words() {
                let (mut quick, plain) = ([0; SHORT_BYTES], Record { odd, tag, ..Record::default() });
                let len = Record::write_short(odd, tag, short, &mut quick);
                prop_assert_eq!(Record::read(&mut &quick[..len]), Some((plain, &payload[..])));
                prop_assert_eq!(Record::read_short(odd, &mut &quick[..len]), Some((tag, &payload[..])));
                prop_assert_eq!(Record::read_short(!odd, &mut &quick[..len]), None);
            }
            for cut in 0..used {
                prop_assert_eq!(Record::read(&mut &bytes[..cut]), None);
            }
        }
    }

    #[test]
    fn a_packet_that_is_cut_or_has_any_bit_flipped_is_refused() {
        let (header, mut packet) = (Header { sender: 7, credit: 3 }, [0; 24]);
        assert_eq!(header.seal(&mut packet, 20, false), 20);
        assert_eq!(Header::open(&packet[..20], false), Some((header, &[0; 12][..])));
        assert_eq!(Header::open(&packet[..19], false), None);
        assert_eq!((header.seal(&mut packet, 20, true), reread(&packet, true)), (24, 3));
        for bit in 0..8 * packet.len() {
            let mut damaged = packet;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Header::open(&damaged, true), None);
        }
    }
}
