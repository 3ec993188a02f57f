//! Clients: processes outside the job, which call one of its ports and may leave or die at any time.
//!
//! A client is not trusted as a rank is, so it never reaches the protocol of ranks or the endpoint that their windows are on. It has
//! a connection of its own, with a protocol of a few frames.
//!
//! | Module | Job |
//! |---|---|
//! | [`address`] | The text that a client connects with, and the secret in it |
//! | [`greeting`] | How a connection starts |
//! | [`socket`] | Where the two meet |
//! | [`stream`] | What carries their bytes: shared memory, TCP or a fabric library |
//! | [`upgrade`] | How they move from the socket to a library |
//! | [`upgrades`] | The server's threads that do so, and that close those streams |
//! | [`packets`] | A stream in a library's packets |
//! | [`cork`] | How short frames share a write on TCP |
//! | [`frames`] | Messages in those bytes |
//! | [`gate`] | The server's thread, which admits clients and watches the idle ones |
//! | [`guests`] | The server's connections, as its port polls them |
//! | [`dialling`] | How a client connects |
//! | [`connection`] | The client's calls |

mod address;
mod connection;
mod cork;
mod dialling;
mod frames;
mod gate;
mod greeting;
mod guests;
mod packets;
mod socket;
mod stream;
mod upgrade;
mod upgrades;

use std::net::SocketAddr;

pub use connection::{Connection, StartedRequest};
use fabric_transport::{Error, Transport};
#[doc(hidden)]
pub use frames::reread as reread_frames;

use crate::{AnyPort, Backend};

const MOST_CLIENTS: usize = 1 << 20;

/// What carries the messages of a port's clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Carrier {
    /// Shared memory for this user's processes on this machine. For any other client it is RDMA, if libfabric or UCX joins the two
    /// machines and both programs have that feature. Otherwise it is a TCP socket.
    #[default]
    Auto,
    /// The same, but never RDMA. So no library parses what a client sends.
    NoLibrary,
    /// [`Backend::Ofi`] or [`Backend::Ucx`], for every client. The library uses RDMA if this machine has an adapter for it, and
    /// otherwise its TCP.
    Library(Backend),
}

/// Whom a port listens to, and their limits. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listening {
    /// An address of this machine, at which clients on any machine and of any user can connect too. Port 0 stands for a free one.
    /// Default: none, so that only this user's processes on this machine can.
    pub network: Option<SocketAddr>,
    /// The clients that can be connected at once. Default: 1,024.
    pub max_clients: usize,
    /// The largest request, delivery or answer. Default: 4 MiB.
    pub message_bytes: usize,
    /// Default: the fastest for each client.
    pub carrier: Carrier,
}

impl Default for Listening {
    fn default() -> Self {
        Self { network: None, max_clients: 1024, message_bytes: 4 << 20, carrier: Carrier::Auto }
    }
}

impl Listening {
    fn check(&self) -> Result<(), Error> {
        let limits = [
            ("max_clients", self.max_clients, MOST_CLIENTS),
            ("message_bytes", self.message_bytes, 1 << 30),
        ];
        if let Some((name, value, most)) =
            limits.into_iter().find(|&(_, value, most)| !(1..=most).contains(&value))
        {
            return Err(Error::Usage(format!(
                "`Listening::{name}` is {value}, but must be from 1 to {most}"
            )));
        }
        match self.network.filter(|network| network.ip().is_unspecified()) {
            Some(network) => Err(Error::Usage(format!(
                "no client could connect to {}: give `Listening::network` the address of one interface",
                network.ip()
            ))),
            None => Ok(()),
        }
    }
}

impl AnyPort {
    /// Starts to take clients, and returns the address that they [connect](Connection::open) with. That holds a secret.
    ///
    /// Their requests and deliveries become events of the current channel, in any phase.
    ///
    /// ```
    /// use fabric_backends::{Blocking, Connection, Error, Event, Listening, Options, Transport, run};
    ///
    /// run(&Options::default(), |port| {
    ///     let address = port.listen(&Listening::default())?;
    ///     let client = std::thread::spawn(move || Connection::open(&address)?.call("hello"));
    ///     if let Event::Request { payload, responder, .. } = port.wait()? {
    ///         port.respond(responder, payload)?;
    ///     }
    ///     assert_eq!(*client.join().unwrap()?, *b"hello");
    ///     Ok::<_, Error>(())
    /// })?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn listen(&mut self, listening: &Listening) -> Result<String, Error> {
        listening.check()?;
        if self.info().is_simulated {
            return Err(Error::Usage(
                "a simulated port cannot listen, since its clock is not the clients'".into(),
            ));
        }
        let server = self.info().address;
        let has_no_use_for_rdma = listening.carrier == Carrier::Auto && listening.network.is_none();
        let offer = if has_no_use_for_rdma {
            None
        } else {
            upgrade::LibraryOffer::of(listening.carrier, self.info().backend)?
        };
        let mut address = String::new();
        self.0.serve_clients(|ring| {
            let opened = gate::Gate::open(listening, server, offer, ring);
            let gate = opened
                .map_err(|error| Error::Fabric(format!("cannot listen for clients: {error}")))?;
            address = gate.address.to_string();
            Ok(Box::new(guests::Guests::new(gate, listening.message_bytes)))
        })?;
        Ok(address)
    }

    /// Closes the connections of all clients, once those that read have had their answers, and takes no more. Closing the port does that too.
    pub fn stop_listening(&mut self) {
        self.0.dismiss_clients();
    }
}
