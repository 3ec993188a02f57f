//! Moving an admitted connection from its socket to a fabric library.
//!
//! The server sends an [`LibraryOffer`]. Then both ends swap three *notes*: that they have the library, their addresses, and that a byte
//! has come over the fabric. A note is a length and then JSON, and may give a failure instead. So both ends give up at the same
//! step, and can go on with the socket.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use fabric_contract::{PairEndpoint, PairSide};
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

/// Whether the library has connected endpoints on an adapter of this machine.
fn has_rdma(backend: Backend) -> bool {
    let network = backend.rdma(&Default::default(), fabric_launch::Place::ALONE);
    network.is_some_and(|network| backend == Backend::Ucx || network == "verbs")
}

/// Does all that changes the process, such as its signal handlers. So that never happens behind a server's back.
fn load(backend: Backend) -> Result<(), Error> {
    backend.load()?;
    #[cfg(feature = "ofi")]
    if backend == Backend::Ofi {
        fabric_ofi::start_providers();
    }
    Ok(())
}

impl LibraryOffer {
    /// What a port on the back end `own` offers its clients.
    pub(super) fn of(carrier: Carrier, own: &str) -> Result<Option<Self>, Error> {
        let offer = |backend: Backend, is_required| Self {
            backend: backend.to_string(),
            is_rdma: has_rdma(backend),
            is_required,
        };
        match carrier {
            Carrier::NoLibrary => Ok(None),
            Carrier::Library(backend @ (Backend::Ofi | Backend::Ucx)) => {
                load(backend).map(|()| Some(offer(backend, true)))
            }
            Carrier::Library(other) => Err(Error::Usage(format!(
                "the {other} back end cannot carry clients: name ofi or ucx"
            ))),
            Carrier::Auto => {
                let mut libraries = [Backend::Ucx, Backend::Ofi];
                libraries.sort_by_key(|backend| backend.to_string() != own);
                let usable = libraries
                    .into_iter()
                    .find(|&backend| has_rdma(backend) && load(backend).is_ok());
                Ok(usable.map(|backend| offer(backend, false)))
            }
        }
    }

    fn load(&self) -> Result<Backend, String> {
        let backend = [Backend::Ofi, Backend::Ucx]
            .into_iter()
            .find(|backend| backend.to_string() == self.backend);
        let backend = backend.ok_or("it knows no such library")?;
        load(backend).map_err(|error| error.to_string())?;
        if self.is_rdma && !has_rdma(backend) {
            return Err(format!("it has no RDMA adapter that {backend} can use"));
        }
        Ok(backend)
    }
}

#[cfg_attr(not(any(feature = "ofi", feature = "ucx")), expect(unused_variables))]
fn open(backend: Backend, side: PairSide) -> Result<Box<dyn PairEndpoint>, String> {
    match backend {
        #[cfg(feature = "ofi")]
        Backend::Ofi => fabric_ofi::open_pair(side),
        #[cfg(feature = "ucx")]
        Backend::Ucx => fabric_ucx::open_pair(side),
        other => Err(format!("the {other} back end cannot carry clients")),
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
        deadline: Instant,
    ) -> io::Result<PacketStream> {
        let mut stream = PacketStream::new(endpoint, self.socket.as_fd().try_clone_to_owned()?)?;
        let (mut sent, mut received) = (0, 0);
        while sent + received < 2 {
            if !self.pause(deadline) {
                return Err(io::Error::other("nothing has come over the fabric"));
            }
            if sent == 0 {
                sent = stream.write([&[0], &[]])?;
            }
            if received == 0 {
                received = stream.read(&mut [0])?;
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
    let (backend, _) = talk.hear(loaded)?;

    let side = PairSide { is_server, is_rdma: offer.is_rdma, own_ip: socket.own_ip()? };
    let opened = open(backend, side).and_then(|endpoint| Ok((endpoint.address()?, endpoint)));
    talk.tell(&opened, |(address, _)| address)?;
    let ((_, mut endpoint), address) = talk.hear(opened)?;

    let deadline = Instant::now() + CONNECTING_TIME;
    // SAFETY: the server has the client's address only after its secret, and the client trusts its server. The manual says so.
    let connected = unsafe { endpoint.connect(&address, &mut || talk.pause(deadline)) };
    let mut probed =
        connected.and_then(|()| talk.probe(endpoint, deadline).map_err(|error| error.to_string()));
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
