//! What carries the bytes of a connection.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use fabric_contract::copying::append;
use fabric_shm::Pipe;
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, sendmsg};

use super::cork::Corking;

/// A read into more room than this is one that its caller repeats until that room is full.
pub(super) const SHORT_READ_BYTES: usize = 32 << 10;

/// What a sleeper waits for.
#[derive(Clone, Copy)]
pub(super) struct Wants {
    pub(super) bytes: bool,
    pub(super) room: bool,
}

/// Bytes each way, in order. No call waits, and an error means that the connection has ended.
pub(super) trait ByteStream: AsFd + Send {
    /// Appends to `bytes` within their capacity, of which some is spare. Returns how much, which is 0 if nothing has come.
    ///
    /// A stream may keep a vector with room for more than [`SHORT_READ_BYTES`], and leave an empty one. The read that fills it puts it back.
    fn read(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize>;

    /// Sends the start of the pieces. Returns 0 if there is no room.
    fn write(&mut self, pieces: [&[u8]; 2]) -> io::Result<usize>;

    /// Lets the next writes wait a little for those that follow, if the stream [gains by that](super::cork).
    fn cork(&mut self) {}

    /// Ends that, and sends what waits.
    fn uncork(&mut self) {}

    /// What has been written and still waits. Each uncorking sends as much of it as there is room for.
    fn held_bytes(&self) -> usize {
        0
    }

    /// For an end that is about to close, where that may lose what it has sent. Asks the peer to confirm that, and returns a count of
    /// what is not confirmed yet.
    fn seek_receipt(&mut self) -> u32 {
        0
    }

    /// What to poll the descriptor for, unless what is wanted is there already.
    fn prepare_to_sleep(&mut self, wants: Wants) -> Option<PollFlags>;

    /// Whether all that was written can still be read once this end has gone.
    fn outlasts_its_writer(&self) -> bool {
        false
    }
}

/// Appends the start of `data` within the capacity of `bytes`, and returns its length.
pub(super) fn append_what_fits(bytes: &mut Vec<u8>, data: &[u8]) -> usize {
    let len = data.len().min(bytes.capacity() - bytes.len());
    append(bytes, &data[..len]);
    len
}

impl ByteStream for Pipe {
    fn read(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        Pipe::read(self, bytes)
    }

    fn write(&mut self, pieces: [&[u8]; 2]) -> io::Result<usize> {
        Pipe::write(self, pieces)
    }

    fn prepare_to_sleep(&mut self, wants: Wants) -> Option<PollFlags> {
        Pipe::prepare_to_sleep(self, wants.bytes, wants.room).then_some(PollFlags::IN)
    }

    fn outlasts_its_writer(&self) -> bool {
        true
    }
}

fn unless_blocked(result: Result<usize, Errno>) -> io::Result<usize> {
    match result {
        Err(Errno::AGAIN) => Ok(0),
        result => Ok(result?),
    }
}

pub(super) struct Tcp {
    socket: Arc<OwnedFd>,
}

impl Tcp {
    pub(super) fn stream(socket: TcpStream) -> io::Result<Box<dyn ByteStream>> {
        socket.set_nonblocking(true)?;
        let socket = Arc::new(OwnedFd::from(socket));
        Corking::wrap(Self { socket: socket.clone() }, socket)
    }
}

impl AsFd for Tcp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl ByteStream for Tcp {
    fn read(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        match recv(&self.socket, spare_capacity(bytes), RecvFlags::empty()).map(|(len, _)| len) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            result => unless_blocked(result),
        }
    }

    fn write(&mut self, pieces: [&[u8]; 2]) -> io::Result<usize> {
        let sent = sendmsg(
            &self.socket,
            &pieces.map(IoSlice::new),
            &mut SendAncillaryBuffer::default(),
            SendFlags::NOSIGNAL,
        );
        unless_blocked(sent)
    }

    fn prepare_to_sleep(&mut self, wants: Wants) -> Option<PollFlags> {
        let flag = |is_wanted, flag| if is_wanted { flag } else { PollFlags::empty() };
        Some(flag(wants.bytes, PollFlags::IN) | flag(wants.room, PollFlags::OUT))
    }
}
