//! What carries the bytes of a connection.

use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::os::fd::AsFd;

use fabric_shm::Pipe;
use rustix::event::PollFlags;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

/// What a sleeper waits for.
#[derive(Clone, Copy)]
pub(super) struct Wants {
    pub(super) bytes: bool,
    pub(super) room: bool,
}

/// Bytes each way, in order. No call waits, and an error means that the connection has ended.
pub(super) trait Stream: AsFd + Send {
    /// Fills the start of `room`, which is not empty. Returns 0 if nothing has come.
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize>;

    /// Sends the start of the pieces. Returns 0 if there is no room.
    fn write(&mut self, pieces: [&[u8]; 2]) -> io::Result<usize>;

    /// What to poll the descriptor for, unless what is wanted is there already.
    fn prepare_to_sleep(&mut self, wants: Wants) -> Option<PollFlags>;

    /// Whether all that was written can still be read once this end has gone.
    fn outlasts_its_writer(&self) -> bool {
        false
    }
}

impl Stream for Pipe {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        Pipe::read(self, room)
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

fn unless_blocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        result => result,
    }
}

impl Stream for TcpStream {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        match Read::read(self, room) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            result => unless_blocked(result),
        }
    }

    fn write(&mut self, pieces: [&[u8]; 2]) -> io::Result<usize> {
        let sent = sendmsg(
            &*self,
            &pieces.map(IoSlice::new),
            &mut SendAncillaryBuffer::default(),
            SendFlags::NOSIGNAL,
        );
        unless_blocked(sent.map_err(Into::into))
    }

    fn prepare_to_sleep(&mut self, wants: Wants) -> Option<PollFlags> {
        let flag = |is_wanted, flag| if is_wanted { flag } else { PollFlags::empty() };
        Some(flag(wants.bytes, PollFlags::IN) | flag(wants.room, PollFlags::OUT))
    }
}
