//! How a client opens its connection.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use bytemuck::Zeroable;
use fabric_shm::Pipe;
use fabric_transport::Error;

use super::address::ServerAddress;
use super::greeting::{GREETING_TIME, Hello, ServerTerms, Welcome};
use super::socket::Socket;
use super::stream::ByteStream;
use super::upgrade::{self, LibraryOffer, Setback};

pub(super) struct Dialled {
    pub(super) stream: Box<dyn ByteStream>,
    pub(super) terms: ServerTerms,
    /// The stream, in words.
    pub(super) carrier: String,
}

/// Which of a server's sockets a client tries.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    Nearest,
    Network,
}

fn connect(address: &ServerAddress, reach: Reach) -> io::Result<Socket> {
    let local = match reach {
        Reach::Nearest => UnixStream::connect_addr(&address.local()?),
        Reach::Network => Err(io::Error::other("it has no `Listening::network`")),
    };
    match (local, address.network) {
        (Ok(socket), _) if fabric_launch::is_same_user(&socket) => Ok(Socket::Local(socket)),
        (_, Some(network)) => Socket::network(TcpStream::connect_timeout(&network, GREETING_TIME)?),
        (Ok(_), None) => {
            Err(io::Error::other("it runs as another user, and does not listen on the network"))
        }
        (Err(error), None) => Err(error),
    }
}

fn greet(mut socket: &Socket, secret: u128) -> io::Result<Welcome> {
    socket.set_patience(Some(GREETING_TIME))?;
    socket.write_all(bytemuck::bytes_of(&Hello::new(secret)))?;
    let mut welcome = Welcome::zeroed();
    socket.read_exact(bytemuck::bytes_of_mut(&mut welcome))?;
    Ok(welcome)
}

fn open_stream(socket: Socket, terms: ServerTerms) -> io::Result<Dialled> {
    if terms.has_offer {
        let offer: LibraryOffer = upgrade::receive_note(&socket)?;
        match upgrade::upgrade(&socket, &offer, false) {
            Ok(stream) => {
                let stream = stream.into_stream()?;
                return Ok(Dialled { stream, terms, carrier: offer.to_string() });
            }
            Err(Setback::Broken(error)) => return Err(error),
            Err(Setback::Declined(cause)) if offer.is_required => {
                return Err(io::Error::other(format!(
                    "it takes clients only on {offer}, and {cause}"
                )));
            }
            Err(Setback::Declined(cause)) => {
                tracing::info!(%cause, "the connection uses TCP rather than RDMA")
            }
        }
    }
    let carrier = if matches!(socket, Socket::Local(_)) { "shared memory" } else { "TCP" };
    Ok(Dialled { stream: socket.into_stream(Pipe::accept)?, terms, carrier: carrier.into() })
}

pub(super) fn dial(address: &ServerAddress, reach: Reach) -> Result<Dialled, Error> {
    let unreached = |error: io::Error| {
        let place =
            address.network.map_or("on this machine".into(), |network| format!("at {network}"));
        let cause = match error.kind() {
            io::ErrorKind::ConnectionRefused => "it does not listen there, or has ended".into(),
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                format!("it has not answered for {GREETING_TIME:?}")
            }
            io::ErrorKind::UnexpectedEof => "it has hung up".into(),
            _ => error.to_string(),
        };
        Error::Fabric(format!("cannot connect to the server {place}: {cause}"))
    };
    let socket = connect(address, reach).map_err(unreached)?;
    let terms = greet(&socket, address.secret).map_err(unreached)?.terms()?;
    open_stream(socket, terms).map_err(unreached)
}
