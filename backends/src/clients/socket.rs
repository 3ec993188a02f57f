//! The socket on which a client and its server meet.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use fabric_shm::Pipe;
use rustix::net::{SendFlags, sockopt};

use super::stream::{ByteStream, Tcp};

/// A machine that has answered nothing for about this long is taken for gone.
const SILENCE: Duration = Duration::from_secs(30);
const PROBES: u32 = 5;

pub(super) enum Socket {
    /// Its peer is a process of this user's.
    Local(UnixStream),
    Network(TcpStream),
}

impl Socket {
    pub(super) fn network(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, SILENCE / (PROBES + 1))?;
        sockopt::set_tcp_keepintvl(&socket, SILENCE / (PROBES + 1))?;
        sockopt::set_tcp_keepcnt(&socket, PROBES)?;
        Ok(Self::Network(socket))
    }

    /// How long a call waits for the peer. With `None` it does not wait.
    pub(super) fn set_patience(&self, patience: Option<Duration>) -> io::Result<()> {
        rustix::io::ioctl_fionbio(self, patience.is_none())?;
        sockopt::set_socket_timeout(self, sockopt::Timeout::Recv, patience)?;
        Ok(sockopt::set_socket_timeout(self, sockopt::Timeout::Send, patience)?)
    }

    pub(super) fn own_ip(&self) -> io::Result<IpAddr> {
        match self {
            Self::Local(_) => Ok(Ipv4Addr::LOCALHOST.into()),
            Self::Network(socket) => Ok(socket.local_addr()?.ip()),
        }
    }

    /// The stream that needs no library. `pipe` makes this end of one in shared memory.
    pub(super) fn into_stream(
        self,
        pipe: fn(UnixStream) -> io::Result<Pipe>,
    ) -> io::Result<Box<dyn ByteStream>> {
        match self {
            Self::Local(socket) => Ok(Box::new(pipe(socket)?)),
            Self::Network(socket) => Tcp::stream(socket),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Local(socket) => socket.as_fd(),
            Self::Network(socket) => socket.as_fd(),
        }
    }
}

impl Read for &Socket {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(self, room)?)
    }
}

impl Write for &Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(self, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
