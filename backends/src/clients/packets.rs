//! A stream in the packets of a fabric library.
//!
//! A packet starts with its own number, and with how many packets its sender has read to their end. Each is a little-endian `u32`.
//! A packet counts by its [`weight`]. No more than [`WINDOW`] are ever unread, so none arrives with no room for it. An end
//! that has read half a window and has nothing to say sends a header alone. At most two of those are on their way.
//!
//! Over TCP, credit that reaches a closed endpoint resets the connection, with whatever is still on its way. So a server that is closing
//! first sends a header alone that gives no credit. Its client then credits each packet at once, and the server waits for that.
//!
//! A long frame lands in its reader's own vector where the endpoint allows. Its first packet is of the usual size, since its
//! reader has no vector for it yet. The others are as long as they can be.
//!
//! The socket on which the two have met stays open. It tells when the other end has gone, which a library may never notice.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use fabric_contract::{PAIR_HEADER_BYTES, PAIR_PACKETS, PairEndpoint, PairPacket, PairSide};
use rustix::event::PollFlags;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::cork::Corking;
use super::frames::malformed;
use super::stream::{ByteStream, SHORT_READ_BYTES, Wants, append_what_fits};

const WINDOW: u32 = PAIR_PACKETS as u32 - 2;

/// A header alone does not count. A long packet counts several times, so that what is under way stays in the cache.
fn weight(data_bytes: usize) -> u32 {
    const BYTES_A_COUNT: usize = 129 << 10;
    data_bytes.div_ceil(BYTES_A_COUNT) as u32
}

fn broken(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, cause)
}

/// A packet that has found no room in the reader's vector.
struct UnreadPacket {
    rest: Vec<u8>,
    weight: u32,
}

/// The counts wrap around.
#[derive(Default)]
struct PacketFlow {
    /// The most data in one packet.
    data_bytes: usize,
    sent: u32,
    /// How many of those the peer has read.
    credited: u32,
    /// How many of the peer's have come, how many have been read here, and how many it has been told of.
    arrived: u32,
    read: u32,
    reported: u32,
    /// Whether the peer has asked for receipts, and whether this end has.
    owes_receipts: bool,
    seeks_receipts: bool,
    unread: VecDeque<UnreadPacket>,
    /// How much of the first has been read.
    read_bytes: usize,
    /// What has reached the reader's vector since the reader was last told.
    fresh_bytes: usize,
    /// That vector, once the endpoint has filled it.
    filled: Option<Vec<u8>>,
}

impl PacketFlow {
    fn has_credit(&self) -> bool {
        self.sent.wrapping_sub(self.credited) + weight(self.data_bytes) <= WINDOW
    }

    /// Whether a further packet would have to be copied aside.
    fn is_backed_up(&self) -> bool {
        self.filled.is_some() || !self.unread.is_empty()
    }

    /// Its data goes straight to `bytes`, as far as that fits and nothing comes before it.
    fn handle_packet(&mut self, packet: PairPacket<'_>, bytes: &mut Vec<u8>) -> io::Result<()> {
        let PairPacket { bytes: packet, landed_bytes, filled } = packet;
        let (header, data) =
            packet.split_first_chunk().ok_or_else(|| malformed("a packet is cut"))?;
        let header = u64::from_le_bytes(*header);
        let (number, credited) = (header as u32, (header >> 32) as u32);
        let is_in_order = number == self.arrived;
        let credits_what_was_sent =
            self.sent.wrapping_sub(credited) <= self.sent.wrapping_sub(self.credited);
        let data_bytes = landed_bytes + data.len();
        let weight = weight(data_bytes);
        let has_room = self.arrived.wrapping_sub(self.read) + weight <= WINDOW
            && data_bytes <= self.data_bytes;
        if !(is_in_order && credits_what_was_sent && has_room) {
            return Err(malformed("a packet is out of order, or beyond its sender's credit"));
        }
        self.owes_receipts |= data_bytes == 0 && credited == self.credited;
        self.credited = credited;
        self.arrived = self.arrived.wrapping_add(weight);
        let read_bytes = if self.unread.is_empty() { append_what_fits(bytes, data) } else { 0 };
        self.fresh_bytes += landed_bytes + read_bytes;
        self.filled = self.filled.take().or(filled);
        if read_bytes < data.len() {
            self.unread.push_back(UnreadPacket { rest: data[read_bytes..].into(), weight });
        } else {
            self.read = self.read.wrapping_add(weight);
        }
        Ok(())
    }

    fn read(&mut self, bytes: &mut Vec<u8>) {
        while let Some(UnreadPacket { rest, weight }) = self.unread.front() {
            let len = append_what_fits(bytes, &rest[self.read_bytes..]);
            self.read_bytes += len;
            self.fresh_bytes += len;
            if self.read_bytes < rest.len() {
                return;
            }
            self.read_bytes = 0;
            self.read = self.read.wrapping_add(*weight);
            self.unread.pop_front();
        }
    }
}

pub(super) struct PacketStream {
    /// It watches the socket, and during a sleep the endpoint too. Being watched makes each arrival slower.
    epoll: Arc<OwnedFd>,
    is_endpoint_watched: bool,
    side: PairSide,
    endpoint: Box<dyn PairEndpoint>,
    socket: OwnedFd,
    flow: PacketFlow,
    /// Whether the last poll has brought a packet.
    was_busy: bool,
    /// Why the connection has ended. What has come before is still read.
    end: Option<io::Error>,
    /// What counts a server's endpoints.
    _hold: Option<Arc<()>>,
}

impl PacketStream {
    pub(super) fn new(
        endpoint: Box<dyn PairEndpoint>,
        socket: OwnedFd,
        side: PairSide,
    ) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &socket, EventData::new_u64(0), EventFlags::IN)?;
        let data_bytes = endpoint.longest_packet_bytes() - PAIR_HEADER_BYTES;
        Ok(Self {
            epoll: Arc::new(epoll),
            is_endpoint_watched: false,
            side,
            endpoint,
            socket,
            flow: PacketFlow { data_bytes, ..PacketFlow::default() },
            was_busy: false,
            end: None,
            _hold: None,
        })
    }

    pub(super) fn holding(self, hold: Arc<()>) -> Self {
        Self { _hold: Some(hold), ..self }
    }

    pub(super) fn into_stream(self) -> io::Result<Box<dyn ByteStream>> {
        // An adapter sends a packet so quickly that holding one back would not pay.
        if self.side.is_rdma {
            return Ok(Box::new(self));
        }
        let descriptor = self.epoll.clone();
        Corking::wrap(self, descriptor)
    }

    fn send(&mut self, first: &[u8], second: &[u8]) -> io::Result<bool> {
        let header = (u64::from(self.flow.sent) | u64::from(self.flow.read) << 32).to_le_bytes();
        let has_left = self.endpoint.send(&[&header, first, second]).map_err(broken)?;
        if has_left {
            self.flow.reported = self.flow.read;
            self.flow.sent = self.flow.sent.wrapping_add(weight(first.len() + second.len()));
        }
        Ok(has_left)
    }

    fn poll(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        self.was_busy = false;
        let mut handled = Ok(());
        let polled = self.endpoint.poll(&mut |packet| {
            self.was_busy = true;
            if handled.is_ok() {
                handled = self.flow.handle_packet(packet, bytes);
            }
        });
        handled.and(polled.map_err(broken))?;
        if self.was_busy && std::mem::take(&mut self.is_endpoint_watched) {
            epoll::delete(&self.epoll, self.endpoint.descriptor())?;
        }
        Ok(())
    }

    fn watch_endpoint(&mut self) -> io::Result<()> {
        if !self.is_endpoint_watched {
            let descriptor = self.endpoint.descriptor();
            epoll::add(&self.epoll, descriptor, EventData::new_u64(0), EventFlags::IN)?;
            self.is_endpoint_watched = true;
        }
        Ok(())
    }

    /// Polls until a packet finds no room, and returns credit that is due.
    fn try_to_drive(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        // Short frames that are read together are answered together. A poll that finds nothing would delay a lone one.
        let polls = if self.was_busy { PAIR_PACKETS } else { 1 };
        for _ in 0..polls {
            if bytes.capacity() - bytes.len() > SHORT_READ_BYTES {
                self.endpoint.lend(bytes);
            }
            self.poll(bytes)?;
            if !self.was_busy || self.flow.is_backed_up() {
                break;
            }
        }
        // The answer to a long frame can carry its credit.
        if self.flow.filled.is_some() { Ok(()) } else { self.return_credit() }
    }

    fn return_credit(&mut self) -> io::Result<()> {
        let least = if self.flow.owes_receipts { 1 } else { WINDOW / 2 };
        if self.flow.read.wrapping_sub(self.flow.reported) >= least {
            self.send(&[], &[])?;
        }
        Ok(())
    }

    /// Takes some of what has come, and returns credit that is due.
    pub(super) fn drive(&mut self) {
        self.unless_ended(|this| this.try_to_drive(&mut Vec::new()));
    }

    fn unless_ended(&mut self, step: impl FnOnce(&mut Self) -> io::Result<()>) {
        if self.end.is_none() {
            self.end = step(self).err();
        }
    }

    fn check_open(&self) -> io::Result<()> {
        self.end.as_ref().map_or(Ok(()), |end| Err(io::Error::new(end.kind(), end.to_string())))
    }
}

impl AsFd for PacketStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl ByteStream for PacketStream {
    fn read(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        self.flow.read(bytes);
        if self.flow.is_backed_up() {
            self.unless_ended(Self::return_credit);
        } else {
            self.unless_ended(|this| this.try_to_drive(bytes));
        }
        if let Some(filled) = self.flow.filled.take() {
            *bytes = filled;
        }
        match std::mem::take(&mut self.flow.fresh_bytes) {
            0 => self.check_open().map(|()| 0),
            len => Ok(len),
        }
    }

    fn write(&mut self, [first, second]: [&[u8]; 2]) -> io::Result<usize> {
        if !(self.flow.has_credit() && self.endpoint.has_room()) {
            self.drive();
        }
        self.check_open()?;
        let starts_frame = !first.is_empty();
        let usual_bytes = self.side.packet_bytes() - PAIR_HEADER_BYTES;
        let data_bytes = if starts_frame { usual_bytes } else { self.flow.data_bytes };
        let first = &first[..first.len().min(data_bytes)];
        let second = &second[..second.len().min(data_bytes - first.len())];
        let len = first.len() + second.len();
        let is_sent = self.flow.has_credit() && self.send(first, second)?;
        Ok(if is_sent { len } else { 0 })
    }

    fn seek_receipt(&mut self) -> u32 {
        // An adapter ends a send only once its packet has arrived.
        if self.side.is_rdma {
            return 0;
        }
        self.drive();
        let unconfirmed = self.flow.sent.wrapping_sub(self.flow.credited);
        if unconfirmed > 0 && !self.flow.seeks_receipts {
            self.unless_ended(|this| {
                let gives_no_credit = this.flow.reported == this.flow.read;
                this.flow.seeks_receipts = this.send(&[], &[])? && gives_no_credit;
                Ok(())
            });
        }
        if self.end.is_some() { 0 } else { unconfirmed }
    }

    fn prepare_to_sleep(&mut self, wants: Wants) -> Option<PollFlags> {
        self.drive();
        self.unless_ended(Self::watch_endpoint);
        let has_bytes = wants.bytes && (self.flow.fresh_bytes > 0 || !self.flow.unread.is_empty());
        let has_room = wants.room && self.flow.has_credit() && self.endpoint.has_room();
        if has_bytes || has_room || self.end.is_some() || !self.endpoint.prepare_to_sleep() {
            return None;
        }
        // Nothing more is ever sent on the socket.
        if matches!(
            recv(&self.socket, &mut [0], RecvFlags::DONTWAIT),
            Err(Errno::AGAIN | Errno::INTR)
        ) {
            return Some(PollFlags::IN);
        }
        self.end = Some(io::ErrorKind::UnexpectedEof.into());
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(number: u32, credited: u32, data: &[u8]) -> Vec<u8> {
        [&number.to_le_bytes()[..], &credited.to_le_bytes(), data].concat()
    }

    fn take(flow: &mut PacketFlow, packet: &[u8]) -> io::Result<()> {
        flow.handle_packet(packet.into(), &mut Vec::new())
    }

    #[test]
    fn data_keeps_its_order_whether_or_not_it_finds_room_on_arrival() {
        let mut flow = PacketFlow { data_bytes: 100, ..PacketFlow::default() };
        let mut bytes = Vec::with_capacity(5);
        flow.handle_packet(packet(0, 0, b"one ")[..].into(), &mut bytes).unwrap();
        flow.handle_packet(packet(1, 0, b"two ")[..].into(), &mut bytes).unwrap();
        bytes.reserve(20);
        flow.handle_packet(packet(2, 0, b"three")[..].into(), &mut bytes).unwrap();
        assert_eq!((&bytes[..], flow.read), (&b"one t"[..], 1));
        flow.read(&mut bytes);
        assert_eq!((&bytes[..], flow.read), (&b"one two three"[..], 3));
    }

    #[test]
    fn what_has_landed_in_a_lent_vector_is_credited_by_its_weight_once_its_rest_is_read() {
        let mut flow = PacketFlow { data_bytes: 400_000, ..PacketFlow::default() };
        let first = PairPacket { bytes: &packet(0, 0, b""), landed_bytes: 300_000, filled: None };
        flow.handle_packet(first, &mut Vec::new()).unwrap();
        assert_eq!((flow.read, flow.fresh_bytes), (3, 300_000));
        let filled = Some(vec![7]);
        let last = PairPacket { bytes: &packet(3, 0, b"next"), landed_bytes: 200_000, filled };
        flow.handle_packet(last, &mut Vec::new()).unwrap();
        take(&mut flow, &packet(5, 0, b"")).unwrap();
        assert_eq!((flow.read, flow.filled.take()), (3, Some(vec![7])));
        let mut bytes = Vec::with_capacity(10);
        flow.read(&mut bytes);
        assert_eq!((&bytes[..], flow.read), (&b"next"[..], 5));
    }

    #[test]
    fn a_peer_can_neither_pass_its_window_nor_credit_what_was_not_sent() {
        let start = u32::MAX - 3;
        let mut flow = PacketFlow {
            data_bytes: 100,
            arrived: start,
            read: start,
            sent: 2,
            credited: u32::MAX,
            ..PacketFlow::default()
        };
        for step in 0..WINDOW {
            take(&mut flow, &packet(start.wrapping_add(step), 1, b"data")).unwrap();
        }
        let next = start.wrapping_add(WINDOW);
        take(&mut flow, &packet(next, 1, b"")).unwrap();
        assert!(take(&mut flow, &packet(next, 1, b"more")).is_err());
        flow.read(&mut Vec::with_capacity(4));
        let oversize = [0; 101];
        for bad in [
            packet(next, 3, b"x"),
            packet(next, 0, b"x"),
            packet(next + 1, 1, b"x"),
            packet(next, 1, &oversize),
            vec![0; 7],
        ] {
            assert!(take(&mut flow, &bad).is_err());
        }
        take(&mut flow, &packet(next, 2, b"x")).unwrap();
    }
}
