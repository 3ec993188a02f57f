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

use fabric_contract::{PAIR_PACKET_BYTES, PAIR_PACKETS, PairEndpoint};
use rustix::event::PollFlags;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::frames::malformed;
use super::stream::{ByteStream, Wants};

const WINDOW: u32 = PAIR_PACKETS as u32 - 2;
const HEADER_BYTES: usize = 8;
const DATA_BYTES: usize = PAIR_PACKET_BYTES - HEADER_BYTES;

/// The counts wrap around.
#[derive(Default)]
struct PacketFlow {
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

    fn handle_packet(&mut self, packet: &[u8]) -> io::Result<()> {
        let (header, data) =
            packet.split_first_chunk().ok_or_else(|| malformed("a packet is cut"))?;
        let header = u64::from_le_bytes(*header);
        let (number, credited) = (header as u32, (header >> 32) as u32);
        let is_in_order = number == self.read.wrapping_add(self.unread.len() as u32);
        let credits_what_was_sent =
            self.sent.wrapping_sub(credited) <= self.sent.wrapping_sub(self.credited);
        let has_room =
            data.is_empty() || (self.unread.len() < WINDOW as usize && data.len() <= DATA_BYTES);
        if !(is_in_order && credits_what_was_sent && has_room) {
            return Err(malformed("a packet is out of order, or beyond its sender's credit"));
        }
        self.credited = credited;
        self.unread.extend((!data.is_empty()).then(|| data.to_vec()));
        Ok(())
    }

    fn read(&mut self, room: &mut [u8]) -> usize {
        let Some(data) = self.unread.front() else { return 0 };
        let len = room.len().min(data.len() - self.read_bytes);
        room[..len].copy_from_slice(&data[self.read_bytes..][..len]);
        self.read_bytes += len;
        if self.read_bytes == data.len() {
            self.read_bytes = 0;
            self.read = self.read.wrapping_add(1);
            self.unread.pop_front();
        }
        len
    }
}

pub(super) struct PacketStream {
    /// It watches the endpoint and the socket.
    epoll: OwnedFd,
    endpoint: Box<dyn PairEndpoint>,
    socket: OwnedFd,
    flow: PacketFlow,
    /// Why the connection has ended. What has come before is still read.
    end: Option<io::Error>,
    /// What counts a server's endpoints.
    _hold: Option<Arc<()>>,
    is_server: bool,
    is_corked: bool,
    /// The data of a packet that has credit, and has not left.
    corked: Vec<u8>,
}

impl PacketStream {
    pub(super) fn new(
        endpoint: Box<dyn PairEndpoint>,
        socket: OwnedFd,
        is_server: bool,
    ) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for descriptor in [endpoint.descriptor(), socket.as_fd()] {
            epoll::add(&epoll, descriptor, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self {
            epoll,
            endpoint,
            socket,
            flow: PacketFlow::default(),
            end: None,
            _hold: None,
            is_server,
            is_corked: false,
            corked: Vec::new(),
        })
    }

    pub(super) fn holding(self, hold: Arc<()>) -> Self {
        Self { _hold: Some(hold), ..self }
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

    /// Returns whether no corked data is left.
    fn send_corked(&mut self) -> io::Result<bool> {
        let mut corked = std::mem::take(&mut self.corked);
        if !corked.is_empty() && self.send(&corked, &[])? {
            corked.clear();
        }
        self.corked = corked;
        Ok(self.corked.is_empty())
    }

    fn try_to_drive(&mut self) -> io::Result<()> {
        let mut handled = Ok(());
        let polled = self.endpoint.poll(&mut |packet| {
            if handled.is_ok() {
                handled = self.flow.handle_packet(packet);
            }
        });
        handled.and(polled.map_err(io::Error::other))?;
        if !self.is_corked {
            self.send_corked()?;
        }
        if self.flow.read.wrapping_sub(self.flow.reported) >= WINDOW / 2 {
            self.send(&[], &[])?;
        }
        Ok(())
    }

    /// Takes what has come, and returns credit that is due.
    pub(super) fn drive(&mut self) {
        if self.end.is_none() {
            self.end = self.try_to_drive().err();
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
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.drive();
        let mut filled = 0;
        while let len @ 1.. = self.flow.read(&mut room[filled..]) {
            filled += len;
        }
        if filled == 0 { self.check_open().map(|()| 0) } else { Ok(filled) }
    }

    fn write(&mut self, [first, second]: [&[u8]; 2]) -> io::Result<usize> {
        if !(self.flow.has_credit() && self.endpoint.has_room()) {
            self.drive();
        }
        self.check_open()?;
        let first = &first[..first.len().min(DATA_BYTES)];
        let second = &second[..second.len().min(DATA_BYTES - first.len())];
        let len = first.len() + second.len();
        let joins = self.is_corked && self.corked.len() + len <= DATA_BYTES;
        if !((joins || self.send_corked()?) && self.flow.has_credit()) {
            return Ok(0);
        }
        if !self.is_corked {
            return Ok(if self.send(first, second)? { len } else { 0 });
        }
        self.corked.extend_from_slice(first);
        self.corked.extend_from_slice(second);
        Ok(len)
    }

    /// A client may make no further call, so only a server corks.
    fn cork(&mut self) {
        self.is_corked = self.is_server;
    }

    fn uncork(&mut self) {
        self.is_corked = false;
        if self.end.is_none() {
            self.end = self.send_corked().err();
        }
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

    #[test]
    fn a_peer_can_neither_pass_its_window_nor_credit_what_was_not_sent() {
        let start = u32::MAX - 3;
        let mut flow =
            PacketFlow { read: start, sent: 2, credited: u32::MAX, ..PacketFlow::default() };
        for step in 0..WINDOW {
            flow.handle_packet(&packet(start.wrapping_add(step), 1, b"data")).unwrap();
        }
        let next = start.wrapping_add(WINDOW);
        flow.handle_packet(&packet(next, 1, b"")).unwrap();
        assert!(flow.handle_packet(&packet(next, 1, b"more")).is_err());
        assert_eq!(flow.read(&mut [0; 9]), 4);
        let oversize = [0; DATA_BYTES + 1];
        for bad in [
            packet(next, 3, b"x"),
            packet(next, 0, b"x"),
            packet(next + 1, 1, b"x"),
            packet(next, 1, &oversize),
            vec![0; 7],
        ] {
            assert!(flow.handle_packet(&bad).is_err());
        }
        flow.handle_packet(&packet(next, 2, b"x")).unwrap();
    }
}
