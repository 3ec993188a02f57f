//! The server's threads that open and close its clients' endpoints. Either takes a library many milliseconds.

use std::io;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};
use std::thread::{Builder, JoinHandle};

use fabric_shm::Pipe;
use rustix::process::{Resource, getrlimit};

use super::greeting::GREETING_TIME;
use super::socket::Socket;
use super::stream::ByteStream;
use super::upgrade::{self, LibraryOffer, Setback};

/// UCX ends a process that runs out of descriptors. So each endpoint is allowed many, and some are left to the program.
const FILES_AN_ENDPOINT: u64 = 32;
const FILES_OF_THE_PROGRAM: u64 = 256;

pub(super) struct Upgrades {
    offer: LibraryOffer,
    /// Each endpoint has a clone of this, from before it is opened until it is closed.
    endpoints: Arc<()>,
    /// A thread for each client that is moving to the library, and its socket.
    threads: Vec<(JoinHandle<()>, Weak<Socket>)>,
}

impl Upgrades {
    pub(super) fn new(offer: LibraryOffer) -> Self {
        Self { offer, endpoints: Arc::default(), threads: Vec::new() }
    }

    pub(super) fn is_required(&self) -> bool {
        self.offer.is_required
    }

    /// Whether the limit on open files allows another endpoint.
    pub(super) fn has_room(&self) -> bool {
        let needed =
            FILES_OF_THE_PROGRAM + FILES_AN_ENDPOINT * Arc::strong_count(&self.endpoints) as u64;
        getrlimit(Resource::Nofile).current.is_none_or(|limit| needed <= limit)
    }

    pub(super) fn start(
        &mut self,
        socket: Socket,
        admit: impl FnOnce(Box<dyn ByteStream>) + Send + 'static,
    ) -> io::Result<()> {
        let socket = Arc::new(socket);
        let watched = Arc::downgrade(&socket);
        let offer = self.offer.clone();
        let hold = self.endpoints.clone();
        let upgrade = move || match make_offer(socket, &offer, hold) {
            Ok(stream) => admit(stream),
            Err(error) => tracing::debug!(%error, "a client was not admitted"),
        };
        self.threads.retain(|(thread, _)| !thread.is_finished());
        self.threads.push((Builder::new().name("fabric-upgrade".into()).spawn(upgrade)?, watched));
        Ok(())
    }
}

/// No thread may be inside a library when the process exits.
impl Drop for Upgrades {
    fn drop(&mut self) {
        for socket in self.threads.iter().filter_map(|(_, socket)| socket.upgrade()) {
            _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
        }
        self.threads.drain(..).for_each(|(thread, _)| _ = thread.join());
    }
}

fn make_offer(
    socket: Arc<Socket>,
    offer: &LibraryOffer,
    hold: Arc<()>,
) -> io::Result<Box<dyn ByteStream>> {
    socket.set_patience(Some(GREETING_TIME))?;
    upgrade::send_note(&socket, offer)?;
    match upgrade::upgrade(&socket, offer, true) {
        Ok(stream) => stream.holding(hold).into_stream(),
        Err(Setback::Broken(error)) => Err(error),
        Err(Setback::Declined(cause)) if offer.is_required => Err(io::Error::other(cause)),
        Err(Setback::Declined(cause)) => {
            tracing::info!(%cause, "a client uses TCP rather than RDMA");
            Arc::into_inner(socket).ok_or(io::ErrorKind::BrokenPipe)?.into_stream(Pipe::offer)
        }
    }
}

type StreamSender = Sender<Box<dyn ByteStream>>;

/// A thread that drops streams. Dropping this waits until it has dropped all.
pub(super) struct Closer(Option<(StreamSender, JoinHandle<()>)>);

impl Closer {
    pub(super) fn start() -> io::Result<Self> {
        let (sender, streams) = channel();
        let thread = Builder::new()
            .name("fabric-closer".into())
            .spawn(|| streams.into_iter().for_each(drop))?;
        Ok(Self(Some((sender, thread))))
    }

    pub(super) fn close(&self, stream: Box<dyn ByteStream>) {
        if let Some((sender, _)) = &self.0 {
            _ = sender.send(stream);
        }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}
