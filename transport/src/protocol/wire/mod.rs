//! The bytes of a packet: a header, then records. All numbers are little-endian.
//!
//! The header is the sender (`u32`), the packet's length (`u16`), the packets that it gives credit for (`u8`) and the
//! version (`u8`). It names the sender because some fabrics do not, and the length because some cut a message silently.
//! With checksums, a CRC-32 ends the packet.
//!
//! A record is its kind (`u8`), flags (`u8`) and the length of its body (`u16`), then the fields that its kind and
//! flags call for, then the body. The body of a [message](Envelope) is its payload, so an 8-byte delivery makes a
//! packet of 20 bytes, which providers inject. The body of a [`Control`] record is in the `postcard` format.

mod control;

use serde::{Deserialize, Serialize};

use fabric_contract::WIRE_VERSION;
use fabric_contract::copying::{Stores, append};

pub(crate) use control::{
    Activity, CONTROL_BYTES, Control, OFFER_BYTES, Offer, Refusal, Route, Tally,
};

pub(crate) const HEADER_BYTES: usize = 8;
pub(crate) const CHECKSUM_BYTES: usize = 4;
/// The most that a record adds to its body.
pub(crate) const RECORD_BYTES: usize = 36;

/// What a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Delivery {
        is_acknowledged: bool,
    },
    /// `capacity` is that of the buffer that the answer must fit, if there is one.
    Request {
        id: u32,
        capacity: Option<u32>,
    },
    Response {
        id: u32,
    },
    /// It waits for a receive that names it. Its envelope has a context in place of a channel.
    Matched {
        class: Class,
        item_type: u32,
    },
}

/// Matched messages keep their order within each class.
///
/// It fills a word, so that the structures around it have no padding. Loading a word of which only a byte was stored stalls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u32)]
pub(crate) enum Class {
    Ordered,
    Collective,
}

/// All of a message but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub(crate) purpose: Purpose,
    pub(crate) channel: u32,
    /// Whether the sender's phase is odd. No port is more than one phase ahead of another.
    pub(crate) is_odd: bool,
    pub(crate) tag: u64,
}

/// Which part of a message a record has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fragment {
    /// The sender's name for the message.
    pub(crate) key: u32,
    pub(crate) offset: u32,
    /// The length of the whole payload.
    pub(crate) len: u32,
}

/// A record, less its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Head {
    Message(Envelope),
    Fragment(Envelope, Fragment),
    Control,
}

const DELIVERY: u8 = 0;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
const CONTROL: u8 = 3;
const ORDERED: u8 = 4;
const COLLECTIVE: u8 = 5;

const ODD: u8 = 1;
const HAS_TAG: u8 = 2;
const HAS_CHANNEL: u8 = 4;
const ACKNOWLEDGED: u8 = 8;
const HAS_CAPACITY: u8 = 16;
const IS_FRAGMENT: u8 = 32;

#[inline(always)]
pub(crate) fn total_len(pieces: &[&[u8]]) -> usize {
    pieces.iter().map(|piece| piece.len()).sum()
}

#[inline]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

#[inline]
fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_le_bytes)
}

/// A head that is being written.
struct HeadWriter<'a> {
    room: &'a mut [u8],
    len: usize,
}

impl HeadWriter<'_> {
    #[inline(always)]
    fn put<const N: usize>(&mut self, field: [u8; N]) {
        self.room[self.len..][..N].copy_from_slice(&field);
        self.len += N;
    }
}

impl Head {
    /// Appends the record to `bytes`.
    #[inline(always)]
    pub(crate) fn write(&self, body: &[u8], bytes: &mut Vec<u8>) {
        self.write_pieces(&[body], bytes);
    }

    /// The same for a body that lies in several pieces.
    #[inline(always)]
    pub(crate) fn write_pieces(&self, pieces: &[&[u8]], bytes: &mut Vec<u8>) {
        // Room for the longest head is made at once, so that no field has to check for its own.
        let start = bytes.len();
        bytes.extend_from_slice(&[0; RECORD_BYTES]);
        let room = bytes.last_chunk_mut::<RECORD_BYTES>().expect("the room has just been made");
        let len = self.write_head(total_len(pieces) as u16, room);
        bytes.truncate(start + len);
        for &piece in pieces {
            // A call to `memcpy` costs more than a few words do.
            if let Ok(word) = <&[u8; 8]>::try_from(piece) {
                bytes.extend_from_slice(word);
            } else if let Ok(words) = <&[u8; 24]>::try_from(piece) {
                bytes.extend_from_slice(words);
            } else if !piece.is_empty() {
                append(bytes, piece);
            }
        }
    }

    /// The same into room of just the right length, for pieces of so many bytes.
    #[inline(always)]
    pub(crate) fn write_into(
        &self,
        pieces: &[&[u8]],
        body_bytes: usize,
        room: &mut [u8],
        stores: Stores,
    ) {
        let len = self.write_head(body_bytes as u16, room);
        let mut rest = &mut room[len..];
        for piece in pieces {
            let (place, later) = rest.split_at_mut(piece.len());
            // As in `write_pieces`.
            match piece.len() {
                0 => {}
                8 => place[..8].copy_from_slice(&piece[..8]),
                24 => place[..24].copy_from_slice(&piece[..24]),
                _ => stores.copy(place, piece),
            }
            rest = later;
        }
    }

    /// The bytes of the record before its body.
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.write_head(0, &mut [0; RECORD_BYTES])
    }

    /// Returns how much of `room` it has taken.
    #[inline(always)]
    fn write_head(&self, body_bytes: u16, room: &mut [u8]) -> usize {
        let mut writer = HeadWriter { room, len: 0 };
        let [low, high] = body_bytes.to_le_bytes();
        let (Self::Message(envelope) | Self::Fragment(envelope, _)) = *self else {
            writer.put([CONTROL, 0, low, high]);
            return writer.len;
        };
        let Envelope { purpose, channel, is_odd, tag } = envelope;
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        let flags = flag(is_odd, ODD)
            | flag(tag != 0, HAS_TAG)
            | flag(channel != 0, HAS_CHANNEL)
            | flag(matches!(self, Self::Fragment(..)), IS_FRAGMENT);
        match purpose {
            Purpose::Delivery { is_acknowledged } => {
                writer.put([DELIVERY, flags | flag(is_acknowledged, ACKNOWLEDGED), low, high]);
            }
            Purpose::Request { id, capacity } => {
                writer.put([REQUEST, flags | flag(capacity.is_some(), HAS_CAPACITY), low, high]);
                writer.put(id.to_le_bytes());
                if let Some(capacity) = capacity {
                    writer.put(capacity.to_le_bytes());
                }
            }
            Purpose::Response { id } => {
                writer.put([RESPONSE, flags, low, high]);
                writer.put(id.to_le_bytes());
            }
            Purpose::Matched { class, item_type } => {
                let kind = if class == Class::Ordered { ORDERED } else { COLLECTIVE };
                writer.put([kind, flags, low, high]);
                writer.put(item_type.to_le_bytes());
            }
        }
        if tag != 0 {
            writer.put(tag.to_le_bytes());
        }
        if channel != 0 {
            writer.put(channel.to_le_bytes());
        }
        if let Self::Fragment(_, Fragment { key, offset, len }) = *self {
            writer.put(key.to_le_bytes());
            writer.put(offset.to_le_bytes());
            writer.put(len.to_le_bytes());
        }
        writer.len
    }

    /// Takes a record off the front of `bytes`, and returns it with its body, unless it is malformed.
    pub(crate) fn read<'a>(bytes: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        let [kind, flags, low, high] = take(bytes)?;
        let head = match kind {
            CONTROL => Self::Control,
            _ if flags & IS_FRAGMENT == 0 => Self::Message(Envelope::read(kind, flags, bytes)?),
            _ => Self::Fragment(Envelope::read(kind, flags, bytes)?, Fragment::read(bytes)?),
        };
        Some((head, bytes.split_off(..usize::from(u16::from_le_bytes([low, high])))?))
    }

    /// As `read`, for a record that is a whole message. An envelope stays in registers, where a `Head` does not.
    #[inline(always)]
    pub(crate) fn read_message<'a>(bytes: &mut &'a [u8]) -> Option<(Envelope, &'a [u8])> {
        let [kind, flags, low, high] = take(bytes).filter(|start| start[1] & IS_FRAGMENT == 0)?;
        Some((
            Envelope::read(kind, flags, bytes)?,
            bytes.split_off(..usize::from(u16::from_le_bytes([low, high])))?,
        ))
    }
}

impl Envelope {
    #[inline(always)]
    fn read(kind: u8, flags: u8, bytes: &mut &[u8]) -> Option<Self> {
        let purpose = match kind {
            DELIVERY => Purpose::Delivery { is_acknowledged: flags & ACKNOWLEDGED != 0 },
            REQUEST => Purpose::Request {
                id: take_u32(bytes)?,
                capacity: if flags & HAS_CAPACITY != 0 { Some(take_u32(bytes)?) } else { None },
            },
            RESPONSE => Purpose::Response { id: take_u32(bytes)? },
            ORDERED => Purpose::Matched { class: Class::Ordered, item_type: take_u32(bytes)? },
            COLLECTIVE => {
                Purpose::Matched { class: Class::Collective, item_type: take_u32(bytes)? }
            }
            _ => return None,
        };
        let tag = if flags & HAS_TAG != 0 { u64::from_le_bytes(take(bytes)?) } else { 0 };
        let channel = if flags & HAS_CHANNEL != 0 { take_u32(bytes)? } else { 0 };
        Some(Self { purpose, channel, is_odd: flags & ODD != 0, tag })
    }
}

impl Fragment {
    fn read(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self { key: take_u32(bytes)?, offset: take_u32(bytes)?, len: take_u32(bytes)? })
    }
}

/// What a packet says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) sender: u32,
    pub(crate) credit: u8,
}

impl Header {
    /// The header of a packet of `len` bytes.
    #[inline(always)]
    pub(crate) fn encode(self, len: usize) -> [u8; HEADER_BYTES] {
        let high = len as u32 | u32::from(self.credit) << 16 | u32::from(WIRE_VERSION) << 24;
        (u64::from(self.sender) | u64::from(high) << 32).to_le_bytes()
    }

    /// Completes a packet, which starts with room for the header.
    #[inline(always)]
    pub(crate) fn seal(self, packet: &mut Vec<u8>, checksums: bool) {
        let len = packet.len() + if checksums { CHECKSUM_BYTES } else { 0 };
        packet[..HEADER_BYTES].copy_from_slice(&self.encode(len));
        if checksums {
            let sum = crc32fast::hash(packet);
            packet.extend_from_slice(&sum.to_le_bytes());
        }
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
        (whole && (header >> 56) as u8 == WIRE_VERSION).then_some((this, rest))
    }
}

/// Reads any bytes as a packet, and checks that its records write back as they were read. It is the
/// body of a fuzz target, and returns the number of records.
pub fn reread(packet: &[u8], checksums: bool) -> usize {
    let mut rest = Header::open(packet, checksums).map_or(&[][..], |(_, records)| records);
    let mut count = 0;
    while let Some((head, body)) = Head::read(&mut rest) {
        let mut bytes = Vec::new();
        head.write(body, &mut bytes);
        assert_eq!(Head::read(&mut &bytes[..]), Some((head, body)));
        if let Some(control) = Control::decode(body).filter(|_| head == Head::Control) {
            assert_eq!(Control::decode(control.encode(&mut bytes)), Some(control));
        }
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

    fn purposes() -> impl Strategy<Value = Purpose> {
        prop_oneof![
            any::<bool>().prop_map(|is_acknowledged| Purpose::Delivery { is_acknowledged }),
            any::<(u32, Option<u32>)>()
                .prop_map(|(id, capacity)| Purpose::Request { id, capacity }),
            any::<u32>().prop_map(|id| Purpose::Response { id }),
            (prop_oneof![Just(Class::Ordered), Just(Class::Collective)], any::<u32>())
                .prop_map(|(class, item_type)| Purpose::Matched { class, item_type }),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_record_reads_back_and_a_cut_one_is_refused(
            purpose in purposes(),
            is_odd: bool,
            tag in prop_oneof![Just(0), any::<u64>()],
            channel in prop_oneof![Just(0), any::<u32>()],
            fragment: Option<(u32, u32, u32)>,
            body in vec(any::<u8>(), 0..20),
        ) {
            let envelope = Envelope { purpose, channel, is_odd, tag };
            let head = match fragment {
                Some((key, offset, len)) => Head::Fragment(envelope, Fragment { key, offset, len }),
                None => Head::Message(envelope),
            };
            let mut bytes = Vec::new();
            head.write(&body, &mut bytes);
            prop_assert!(bytes.len() <= RECORD_BYTES + body.len());
            let mut rest = &bytes[..];
            prop_assert_eq!(Head::read(&mut rest), Some((head, &body[..])));
            prop_assert!(rest.is_empty());
            for cut in 0..bytes.len() {
                prop_assert_eq!(Head::read(&mut &bytes[..cut]), None);
            }
        }
    }

    #[test]
    fn a_packet_that_is_cut_or_has_any_bit_flipped_is_refused() {
        let header = Header { sender: 7, credit: 3 };
        let mut packet = vec![0; 20];
        header.seal(&mut packet, false);
        assert_eq!(Header::open(&packet, false), Some((header, &[0; 12][..])));
        assert_eq!(Header::open(&packet[..19], false), None);
        header.seal(&mut packet, true);
        assert_eq!(reread(&packet, true), 3);
        for bit in 0..8 * packet.len() {
            let mut damaged = packet.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Header::open(&damaged, true), None);
        }
    }
}
