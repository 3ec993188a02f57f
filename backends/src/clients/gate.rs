//! The server's thread, which admits clients and watches the idle ones.
//!
//! It accepts on the server's sockets, and checks each caller's [greeting](super::greeting) without ever waiting for one. It hands the
//! port the stream of each client that it admits. The port later asks it to *watch* a connection that has fallen idle, and is rung
//! once that stirs. So a port polls only its busy clients, and sleeps as it would with none.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use crossbeam::queue::SegQueue;
use fabric_contract::Ring;
use fabric_shm::Pipe;
use fabric_transport::Address;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFlags, Timespec};

use super::Listening;
use super::address::ServerAddress;
use super::greeting::{GREETING_TIME, Hello, Rejection, ServerTerms, Welcome};
use super::socket::Socket;
use super::stream::ByteStream;
use super::upgrade::LibraryOffer;
use super::upgrades::{Closer, Upgrades};

/// Beyond so many callers that have not sent their greeting, the oldest is dropped.
const MOST_CALLERS: usize = 256;
/// The pause after the process has run out of descriptors.
const OUT_OF_FILES: Duration = Duration::from_millis(20);

/// What an event is for. Below these are the keys of connections, and above them the numbers of callers.
const STOP: u64 = 1 << 32;
const LOCAL: u64 = STOP + 1;
const NETWORK: u64 = STOP + 2;
const FIRST_CALLER: u64 = STOP + 3;

/// A place among the clients, which is free again once this is dropped.
pub(super) type Place = Arc<()>;

/// What the thread tells the port.
pub(super) enum Stir {
    Admitted(Box<dyn ByteStream>, Place),
    /// The watched connection with this key is ready.
    Ready(usize),
}

struct GateState {
    epoll: OwnedFd,
    stirs: SegQueue<Stir>,
    ring: Ring,
}

/// The port's hold on the thread, which ends when this is dropped.
pub(super) struct Gate {
    pub(super) address: Arc<ServerAddress>,
    shared: Arc<GateState>,
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
    closer: Option<Closer>,
}

impl Gate {
    pub(super) fn open(
        listening: &Listening,
        server: Address,
        offer: Option<LibraryOffer>,
        ring: Ring,
    ) -> io::Result<Self> {
        fabric_launch::raise_limits();
        let network = listening.network.map(TcpListener::bind).transpose()?;
        let address = Arc::new(ServerAddress::new(
            network.as_ref().map(TcpListener::local_addr).transpose()?,
        )?);
        let local = UnixListener::bind_addr(&address.local()?)?;
        let (stop, stopped) = UnixStream::pair()?;
        let shared = Arc::new(GateState {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            stirs: SegQueue::new(),
            ring,
        });
        shared.add(stopped.as_fd(), STOP)?;
        local.set_nonblocking(true)?;
        shared.add(local.as_fd(), LOCAL)?;
        if let Some(network) = &network {
            network.set_nonblocking(true)?;
            shared.add(network.as_fd(), NETWORK)?;
        }
        let closer = offer.as_ref().map(|_| Closer::start()).transpose()?;
        let keeper = Gatekeeper {
            shared: shared.clone(),
            upgrades: offer.map(Upgrades::new),
            _stopped: stopped,
            local,
            network,
            secret: address.secret,
            terms: ServerTerms { server, message_bytes: listening.message_bytes, has_offer: false },
            max_clients: listening.max_clients,
            places: Place::default(),
            callers: BTreeMap::new(),
            next_caller: FIRST_CALLER,
        };
        let thread =
            std::thread::Builder::new().name("fabric-gate".into()).spawn(|| keeper.run())?;
        Ok(Self { address, shared, stop, thread: Some(thread), closer })
    }

    #[inline]
    pub(super) fn poll(&self) -> Option<Stir> {
        self.shared.stirs.pop()
    }

    /// Closes a connection, without making the port wait for a library.
    pub(super) fn retire(&self, stream: Box<dyn ByteStream>) {
        if let Some(closer) = &self.closer {
            closer.close(stream);
        }
    }

    /// [`Stir::Ready`] follows once, when the descriptor has these flags.
    pub(super) fn watch(
        &self,
        descriptor: BorrowedFd<'_>,
        flags: PollFlags,
        key: usize,
    ) -> io::Result<()> {
        let flags = EventFlags::from_bits_retain(flags.bits().into()) | EventFlags::ONESHOT;
        let data = EventData::new_u64(key as u64);
        match epoll::modify(&self.shared.epoll, descriptor, data, flags) {
            Err(rustix::io::Errno::NOENT) => {
                Ok(epoll::add(&self.shared.epoll, descriptor, data, flags)?)
            }
            result => Ok(result?),
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        _ = self.stop.shutdown(std::net::Shutdown::Both);
        // The sockets are closed by then, so the port can listen at the same address again.
        self.thread.take().map(JoinHandle::join);
    }
}

impl GateState {
    fn tell(&self, stir: Stir) {
        self.stirs.push(stir);
        (self.ring)();
    }
    fn add(&self, descriptor: BorrowedFd<'_>, what: u64) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, descriptor, EventData::new_u64(what), EventFlags::IN)?)
    }
}

/// One that has connected, and has not shown the secret yet.
struct Applicant {
    socket: Socket,
    since: Instant,
    hello: Hello,
    hello_bytes: usize,
}

struct Gatekeeper {
    shared: Arc<GateState>,
    upgrades: Option<Upgrades>,
    _stopped: UnixStream,
    local: UnixListener,
    network: Option<TcpListener>,
    secret: u128,
    terms: ServerTerms,
    max_clients: usize,
    /// Each client has a clone.
    places: Place,
    /// By number, and so oldest first.
    callers: BTreeMap<u64, Applicant>,
    next_caller: u64,
}

impl Gatekeeper {
    fn run(mut self) {
        let mut events = Vec::with_capacity(64);
        loop {
            let timeout = (!self.callers.is_empty()).then_some(Timespec { tv_sec: 1, tv_nsec: 0 });
            _ = epoll::wait(
                &self.shared.epoll,
                rustix::buffer::spare_capacity(&mut events),
                timeout.as_ref(),
            );
            for event in events.drain(..) {
                let handled = match event.data.u64() {
                    STOP => return,
                    what @ (LOCAL | NETWORK) => self.accept(what),
                    caller @ FIRST_CALLER.. => self.hear(caller),
                    key => {
                        self.shared.tell(Stir::Ready(key as usize));
                        Ok(())
                    }
                };
                if let Err(error) = handled {
                    tracing::debug!(%error, "a client was not admitted");
                }
            }
            self.callers.retain(|_, caller| caller.since.elapsed() < GREETING_TIME);
        }
    }

    fn accept(&mut self, listener: u64) -> io::Result<()> {
        let accepted = match self.network.as_ref().filter(|_| listener == NETWORK) {
            Some(network) => network.accept().and_then(|(socket, _)| Socket::network(socket)),
            None => self.local.accept().map(|(socket, _)| Socket::Local(socket)),
        };
        let socket = accepted.inspect_err(|error| {
            if error.kind() != io::ErrorKind::WouldBlock {
                std::thread::sleep(OUT_OF_FILES);
            }
        })?;
        if matches!(&socket, Socket::Local(socket) if !fabric_launch::is_same_user(socket)) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        socket.set_patience(None)?;
        self.shared.add(socket.as_fd(), self.next_caller)?;
        if self.callers.len() == MOST_CALLERS {
            self.callers.pop_first();
        }
        let caller =
            Applicant { socket, since: Instant::now(), hello: Hello::zeroed(), hello_bytes: 0 };
        self.callers.insert(self.next_caller, caller);
        self.next_caller += 1;
        Ok(())
    }

    fn hear(&mut self, number: u64) -> io::Result<()> {
        let Some(mut caller) = self.callers.remove(&number) else { return Ok(()) };
        let room = &mut bytemuck::bytes_of_mut(&mut caller.hello)[caller.hello_bytes..];
        match (&caller.socket).read(room)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => caller.hello_bytes += len,
        }
        if caller.hello_bytes < size_of::<Hello>() {
            self.callers.insert(number, caller);
            return Ok(());
        }
        epoll::delete(&self.shared.epoll, caller.socket.as_fd())?;
        self.admit(caller)
    }

    fn admit(&mut self, Applicant { socket, hello, .. }: Applicant) -> io::Result<()> {
        let upgrades = self.upgrades.as_mut().filter(|upgrades| {
            upgrades.is_required() || matches!(socket, Socket::Network(_)) && upgrades.has_room()
        });
        let mut verdict = hello
            .check(self.secret)
            .map(|()| ServerTerms { has_offer: upgrades.is_some(), ..self.terms });
        if Arc::strong_count(&self.places) > self.max_clients {
            verdict = verdict.and(Err(Rejection::Full { max_clients: self.max_clients }));
        } else if upgrades.as_ref().is_some_and(|upgrades| !upgrades.has_room()) {
            verdict = verdict.and(Err(Rejection::OutOfFiles));
        }
        (&socket).write_all(bytemuck::bytes_of(&Welcome::new(verdict)))?;
        verdict.map_err(|refusal| io::Error::other(format!("{refusal:?}")))?;
        let place = self.places.clone();
        let Some(upgrades) = upgrades else {
            self.shared.tell(Stir::Admitted(socket.into_stream(Pipe::offer)?, place));
            return Ok(());
        };
        let shared = self.shared.clone();
        upgrades.start(socket, move |stream| shared.tell(Stir::Admitted(stream, place)))
    }
}
