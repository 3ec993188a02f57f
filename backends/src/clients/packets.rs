//! A stream in the packets of a fabric library.
//!
//! A packet starts with its own number, and with how many packets its sender has read to their end. Each is a little-endian `u32`.
//! Only packets with data are counted. No more than [`WINDOW`] of them are ever unread, so none arrives with no room for it. An end
//! that has read half a window and has nothing to say sends a header alone. At most two of those are on their way.
//!
//! The socket on which the two have met stays open. It tells when the other end has gone, which a library may never notice.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use fabric_contract::{PAIR_PACKETS, PairEndpoint, PairSide};
use rustix::event::PollFlags;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::cork::Corking;
use super::frames::malformed;
use super::stream::{ByteStream, Wants, append_what_fits};

const WINDOW: u32 = PAIR_PACKETS as u32 - 2;
const HEADER_BYTES: usize = 8;

/// The counts wrap around.
#[derive(Default)]
struct PacketFlow {
    /// The most data in one packet.
    data_bytes: usize,
    sent: u32,
    /// How many of those the peer has read.
    credited: u32,
    /// How many of the peer's have been read here, and how many it has been told of.
    read: u32,
    reported: u32,
    /// The data of the others.
    unread: VecDeque<Vec<u8>>,
    /// How much of the first has been read.
    read_bytes: usize,
}

impl PacketFlow {
    fn has_credit(&self) -> bool {
        self.sent.wrapping_sub(self.credited) < WINDOW
    }

    /// Its data goes straight to `bytes`, as far as that fits and nothing comes before it.
    fn handle_packet(&mut self, packet: &[u8], bytes: &mut Vec<u8>) -> io::Result<()> {
        let (header, data) =
            packet.split_first_chunk().ok_or_else(|| malformed("a packet is cut"))?;
        let header = u64::from_le_bytes(*header);
        let (number, credited) = (header as u32, (header >> 32) as u32);
        let is_in_order = number == self.read.wrapping_add(self.unread.len() as u32);
        let credits_what_was_sent =
            self.sent.wrapping_sub(credited) <= self.sent.wrapping_sub(self.credited);
        let has_room = data.is_empty()
            || (self.unread.len() < WINDOW as usize && data.len() <= self.data_bytes);
        if !(is_in_order && credits_what_was_sent && has_room) {
            return Err(malformed("a packet is out of order, or beyond its sender's credit"));
        }
        self.credited = credited;
        let read_bytes = if self.unread.is_empty() { append_what_fits(bytes, data) } else { 0 };
        if read_bytes < data.len() {
            self.unread.push_back(data[read_bytes..].into());
        } else if !data.is_empty() {
            self.read = self.read.wrapping_add(1);
        }
        Ok(())
    }

    fn read(&mut self, bytes: &mut Vec<u8>) {
        while let Some(data) = self.unread.front() {
            self.read_bytes += append_what_fits(bytes, &data[self.read_bytes..]);
            if self.read_bytes < data.len() {
                return;
            }
            self.read_bytes = 0;
            self.read = self.read.wrapping_add(1);
            self.unread.pop_front();
        }
    }
}

pub(super) struct PacketStream {
    /// It watches the endpoint and the socket.
    epoll: Arc<OwnedFd>,
    is_rdma: bool,
    endpoint: Box<dyn PairEndpoint>,
    socket: OwnedFd,
    flow: PacketFlow,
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
        for descriptor in [endpoint.descriptor(), socket.as_fd()] {
            epoll::add(&epoll, descriptor, EventData::new_u64(0), EventFlags::IN)?;
        }
        let data_bytes = side.packet_bytes() - HEADER_BYTES;
        Ok(Self {
            epoll: Arc::new(epoll),
            is_rdma: side.is_rdma,
            endpoint,
            socket,
            flow: PacketFlow { data_bytes, ..PacketFlow::default() },
            end: None,
            _hold: None,
        })
    }

    pub(super) fn holding(self, hold: Arc<()>) -> Self {
        Self { _hold: Some(hold), ..self }
    }

    pub(super) fn into_stream(self) -> io::Result<Box<dyn ByteStream>> {
        // An adapter sends a packet so quickly that holding one back would not pay.
        if self.is_rdma {
            return Ok(Box::new(self));
        }
        let descriptor = self.epoll.clone();
        Corking::wrap(self, descriptor)
    }

    fn send(&mut self, first: &[u8], second: &[u8]) -> io::Result<bool> {
        let header = (u64::from(self.flow.sent) | u64::from(self.flow.read) << 32).to_le_bytes();
        let has_left = self.endpoint.send(&[&header, first, second]).map_err(io::Error::other)?;
        if has_left {
            self.flow.reported = self.flow.read;
            self.flow.sent = self.flow.sent.wrapping_add(u32::from(first.len() + second.len() > 0));
        }
        Ok(has_left)
    }

    fn try_to_drive(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let mut handled = Ok(());
        let polled = self.endpoint.poll(&mut |packet| {
            if handled.is_ok() {
                handled = self.flow.handle_packet(packet, bytes);
            }
        });
        handled.and(polled.map_err(io::Error::other))?;
        if self.flow.read.wrapping_sub(self.flow.reported) >= WINDOW / 2 {
            self.send(&[], &[])?;
        }
        Ok(())
    }

    /// Takes what has come, and returns credit that is due.
    pub(super) fn drive(&mut self) {
        self.drive_into(&mut Vec::new());
    }

    fn drive_into(&mut self, bytes: &mut Vec<u8>) {
        if self.end.is_none() {
            self.end = self.try_to_drive(bytes).err();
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
        let before = bytes.len();
        self.flow.read(bytes);
        self.drive_into(bytes);
        match bytes.len() - before {
            0 => self.check_open().map(|()| 0),
            len => Ok(len),
        }
    }

    fn write(&mut self, [first, second]: [&[u8]; 2]) -> io::Result<usize> {
        if !(self.flow.has_credit() && self.endpoint.has_room()) {
            self.drive();
        }
        self.check_open()?;
        let data_bytes = self.flow.data_bytes;
        let first = &first[..first.len().min(data_bytes)];
        let second = &second[..second.len().min(data_bytes - first.len())];
        let len = first.len() + second.len();
        let is_sent = self.flow.has_credit() && self.send(first, second)?;
        Ok(if is_sent { len } else { 0 })
    }

    fn prepare_to_sleep(&mut self, wants: Wants) -> Option<PollFlags> {
        self.drive();
        let has_bytes = wants.bytes && !self.flow.unread.is_empty();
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
        flow.handle_packet(packet, &mut Vec::new())
    }

    #[test]
    fn data_keeps_its_order_whether_or_not_it_finds_room_on_arrival() {
        let mut flow = PacketFlow { data_bytes: 100, ..PacketFlow::default() };
        let mut bytes = Vec::with_capacity(5);
        flow.handle_packet(&packet(0, 0, b"one "), &mut bytes).unwrap();
        flow.handle_packet(&packet(1, 0, b"two "), &mut bytes).unwrap();
        bytes.reserve(20);
        flow.handle_packet(&packet(2, 0, b"three"), &mut bytes).unwrap();
        assert_eq!((&bytes[..], flow.read), (&b"one t"[..], 1));
        flow.read(&mut bytes);
        assert_eq!((&bytes[..], flow.read), (&b"one two three"[..], 3));
    }

    #[test]
    fn a_peer_can_neither_pass_its_window_nor_credit_what_was_not_sent() {
        let start = u32::MAX - 3;
        let mut flow = PacketFlow {
            data_bytes: 100,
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
