//! A back end over Unix datagram sockets, for the ranks of one node.
//!
//! Each port binds a socket in a folder that only its user can enter, and publishes the path as its address. The kernel
//! keeps each datagram whole, and loses none. That is all that [`PacketFabric`] asks for, and [`OverPackets`] makes large
//! messages and remote memory from it. A rank that is killed leaves its folder behind.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use fabric_contract::{Config, Error, Fault, Joining, OverPackets, PacketFabric, Plugin};
use tempfile::TempDir;

/// The back end `unix`.
pub struct UnixSockets;

impl Plugin for UnixSockets {
    const NAME: &'static str = "unix";
    type Endpoint = OverPackets<Sockets>;

    fn open(job: &mut dyn Joining, config: &Config) -> Result<Vec<Self::Endpoint>, Error> {
        let identity = job.identity();
        if identity.ranks_on_node < identity.ranks {
            return Err(Error::Config("Unix sockets do not reach from one node to another".into()));
        }
        let ports: io::Result<Vec<_>> = (0..config.ports).map(|_| Sockets::bind()).collect();
        let ports = ports.map_err(fault("binding a socket"))?;
        let addresses: Vec<_> =
            ports.iter().map(|port| path_in(&port.folder).into_os_string().into_vec()).collect();
        let seats = job.exchange(&addresses)?;
        ports.into_iter().zip(seats).map(|(port, seat)| OverPackets::new(port, seat)).collect()
    }
}

/// The sockets of one port.
pub struct Sockets {
    inbound: UnixDatagram,
    /// A datagram takes room at its sender until it is read. So each peer has a socket, and a slow one holds up no other.
    outbound: HashMap<u32, UnixDatagram>,
    folder: TempDir,
}

fn path_in(folder: &TempDir) -> PathBuf {
    folder.path().join("socket")
}

fn fault(action: &str) -> impl Fn(io::Error) -> Fault {
    move |error| format!("{action} has failed: {error}").into()
}

/// What a call has given, or `None` if it would have had to wait.
fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

impl Sockets {
    fn bind() -> io::Result<Self> {
        let folder =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
        let inbound = UnixDatagram::bind(path_in(&folder))?;
        inbound.set_nonblocking(true)?;
        Ok(Self { inbound, outbound: HashMap::new(), folder })
    }
}

impl PacketFabric for Sockets {
    const LONGEST_BYTES: usize = 64 << 10;

    fn connect(&mut self, peer: u32, address: &[u8]) -> Result<(), Fault> {
        let connect = || {
            let socket = UnixDatagram::unbound()?;
            socket.set_nonblocking(true)?;
            socket.connect(OsStr::from_bytes(address))?;
            Ok(socket)
        };
        self.outbound.insert(peer, connect().map_err(fault("connecting"))?);
        Ok(())
    }

    fn send(&mut self, peer: u32, packet: &[u8]) -> Result<bool, Fault> {
        let sent = unless_blocked(self.outbound[&peer].send(packet)).map_err(fault("a send"))?;
        Ok(sent.is_some())
    }

    fn receive(&mut self, room: &mut [u8]) -> Result<Option<usize>, Fault> {
        unless_blocked(self.inbound.recv(room)).map_err(fault("a receive"))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.inbound.as_fd())
    }
}
