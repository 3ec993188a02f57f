//! Moving an admitted connection from its socket to a fabric library.
//!
//! The server sends a [`LibraryOffer`]. Then both ends swap three *notes*: that they have the library, their addresses, and that a byte
//! has come over the fabric. A note is a length and then JSON, and may give a failure instead. So both ends give up at the same
//! step, and can go on with the socket.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use fabric_contract::{PairEndpoint, PairLibrary, PairSide};
use fabric_transport::Error;
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Carrier;
use super::frames::malformed;
use super::packets::PacketStream;
use super::socket::Socket;
use super::stream::ByteStream;
use crate::Backend;
use crate::choice::FABRICS;

/// A fabric that has carried nothing after this long does not join the two.
const CONNECTING_TIME: Duration = Duration::from_secs(10);
const BETWEEN_POLLS: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000 };
const MOST_NOTE_BYTES: usize = 1 << 18;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct LibraryOffer {
    backend: String,
    is_rdma: bool,
    /// If not, the socket will do too.
    pub(super) is_required: bool,
}

impl std::fmt::Display for LibraryOffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} over {}",
            self.backend.escape_debug(),
            if self.is_rdma { "RDMA" } else { "TCP" }
        )
    }
}

/// Does all that changes the process, so that this never happens behind a server's back.
fn load(backend: Backend) -> Result<PairLibrary, Error> {
    let library = backend.pairs().ok_or_else(|| {
        Error::Usage(format!("the {backend} back end carries no clients in this build: name ofi or ucx, and build with `--features` of that name"))
    })?;
    backend.load()?;
    (library.start)();
    Ok(library)
}

impl LibraryOffer {
    /// What a port on the back end `own` offers its clients.
    pub(super) fn of(carrier: Carrier, own: &str) -> Result<Option<Self>, Error> {
        Ok(match carrier {
            Carrier::NoLibrary => None,
            Carrier::Library(backend) => Some(Self {
                is_rdma: (load(backend)?.has_rdma)(),
                backend: backend.to_string(),
                is_required: true,
            }),
            Carrier::Auto => {
                let has_rdma =
                    |backend: &Backend| backend.pairs().is_some_and(|library| (library.has_rdma)());
                let candidates = own.parse().into_iter().chain(FABRICS);
                let usable = candidates.filter(has_rdma).find(|&backend| load(backend).is_ok());
                usable.map(|backend| Self {
                    backend: backend.to_string(),
                    is_rdma: true,
                    is_required: false,
                })
            }
        })
    }

    fn load(&self) -> Result<PairLibrary, String> {
        let backend: Backend = self.backend.parse().map_err(|_| "it knows no such library")?;
        let library = load(backend).map_err(|error| error.to_string())?;
        if self.is_rdma && !(library.has_rdma)() {
            return Err(format!("it has no RDMA adapter that {backend} can use"));
        }
        Ok(library)
    }
}

pub(super) fn send_note(mut socket: &Socket, note: &impl Serialize) -> io::Result<()> {
    let text = serde_json::to_vec(note)?;
    socket.write_all(&[&(text.len() as u32).to_le_bytes()[..], &text].concat())
}

pub(super) fn receive_note<T: DeserializeOwned>(mut socket: &Socket) -> io::Result<T> {
    let mut len = [0; 4];
    socket.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > MOST_NOTE_BYTES {
        return Err(malformed("a note is too long"));
    }
    let mut text = vec![0; len];
    socket.read_exact(&mut text)?;
    Ok(serde_json::from_slice(&text)?)
}

/// Why a connection has not moved to the fabric.
pub(super) enum Setback {
    /// Both ends know this cause, and their socket is unharmed.
    Declined(String),
    Broken(io::Error),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

type Note = Result<Vec<u8>, String>;

struct Talk<'a> {
    socket: &'a Socket,
    is_server: bool,
    /// The other end's next note, if that has come early.
    early: Option<io::Result<Note>>,
}

impl Talk<'_> {
    /// Waits a moment for the other end's note. Returns whether this end should go on with its step.
    fn pause(&mut self, deadline: Instant) -> bool {
        let mut socket = [PollFd::new(self.socket, PollFlags::IN)];
        let watched = if self.early.is_none() { &mut socket[..] } else { &mut [] };
        if rustix::event::poll(watched, Some(&BETWEEN_POLLS)) == Ok(1) {
            self.early = Some(receive_note(self.socket));
        }
        matches!(self.early, None | Some(Ok(Ok(_)))) && Instant::now() < deadline
    }

    /// Tells how this end's step has gone.
    fn tell<T>(&self, own: &Result<T, String>, told: impl FnOnce(&T) -> &[u8]) -> io::Result<()> {
        send_note(self.socket, &own.as_ref().map(told))
    }

    /// Learns how the other end's has.
    fn hear<T>(&mut self, own: Result<T, String>) -> Result<(T, Vec<u8>), Setback> {
        let theirs = self.early.take().unwrap_or_else(|| receive_note(self.socket))?;
        let at = |is_server, cause: String| {
            let end = if is_server { "server" } else { "client" };
            format!("at the {end}, {}", cause.replace(char::is_control, " "))
        };
        match (own, theirs) {
            (Ok(own), Ok(theirs)) => Ok((own, theirs)),
            (Err(own), Err(theirs)) => Err(Setback::Declined(format!(
                "{}, and {}",
                at(self.is_server, own),
                at(!self.is_server, theirs)
            ))),
            (Err(own), _) => Err(Setback::Declined(at(self.is_server, own))),
            (_, Err(theirs)) => Err(Setback::Declined(at(!self.is_server, theirs))),
        }
    }

    /// Sends a byte over the fabric, and waits for the peer's.
    fn probe(
        &mut self,
        endpoint: Box<dyn PairEndpoint>,
        side: PairSide,
        deadline: Instant,
    ) -> io::Result<PacketStream> {
        let mut stream =
            PacketStream::new(endpoint, self.socket.as_fd().try_clone_to_owned()?, side)?;
        let (mut sent, mut received) = (0, 0);
        while sent + received < 2 {
            if !self.pause(deadline) {
                return Err(io::Error::other("nothing has come over the fabric"));
            }
            if sent == 0 {
                sent = stream.write([&[0], &[]])?;
            }
            if received == 0 {
                received = stream.read(&mut Vec::with_capacity(1))?;
            }
        }
        Ok(stream)
    }
}

/// The steps after the offer, which are the same at both ends.
pub(super) fn upgrade(
    socket: &Socket,
    offer: &LibraryOffer,
    is_server: bool,
) -> Result<PacketStream, Setback> {
    let mut talk = Talk { socket, is_server, early: None };
    let loaded = offer.load();
    talk.tell(&loaded, |_| &[])?;
    let (library, _) = talk.hear(loaded)?;

    let side = PairSide { is_server, is_rdma: offer.is_rdma, own_ip: socket.own_ip()? };
    let opened = (library.open)(side).and_then(|endpoint| Ok((endpoint.address()?, endpoint)));
    talk.tell(&opened, |(address, _)| address)?;
    let ((_, mut endpoint), address) = talk.hear(opened)?;

    let deadline = Instant::now() + CONNECTING_TIME;
    // SAFETY: the server has the client's address only after its secret, and the client trusts its server. The manual says so.
    let connected = unsafe { endpoint.connect(&address, &mut || talk.pause(deadline)) };
    let mut probed = connected
        .and_then(|()| talk.probe(endpoint, side, deadline).map_err(|error| error.to_string()));
    talk.tell(&probed, |_| &[])?;
    // The peer's probe may still need this end's library.
    while let Ok(stream) = &mut probed
        && talk.early.is_none()
        && talk.pause(deadline)
    {
        stream.drive();
    }
    Ok(talk.hear(probed)?.0)
}
