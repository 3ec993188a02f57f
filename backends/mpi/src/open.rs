//! Starting and ending MPI, and making a rank's endpoints.

use std::cell::OnceCell;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use fabric_contract::{
    CHUNK_BYTES, Capabilities, Config, Error, LARGE_CHUNK_BYTES, LARGEST_EAGER_BYTES,
    LARGEST_PACKET_BYTES, Lane, Library, Pull, SliceLending, Strategy,
};
use fabric_launch::{JoinTimer, NodeWatch, Place, Process, Watchdog, WatchedLibrary, disagreement};
use mpi::collective::SystemOperation;
use mpi::ffi;

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use crate::guest::Guest;
use crate::kind::{Kind, Setting};
use crate::remote::Windows;
use crate::resources::{Communicators, Lease};
use crate::status::call;
use crate::window::Plan;
use crate::{Endpoint, provider, segments};

/// The strategies of this back end, the default first.
pub const STRATEGIES: &[Strategy] =
    &[Strategy::Announce, Strategy::Wildcard, Strategy::Probe, Strategy::PerPeer];

/// The library, in messages.
const NAME: &str = "MPI";

/// Unless it is steered, Open MPI's shared memory takes 4,096 bytes with no rendezvous, its own header included.
const PACKET_BYTES: usize = 4040;
/// Above this, Open MPI's one copy between processes beats so many packets.
const EAGER_BYTES: usize = 16 << 10;
/// The same for data that is not in a pool, and so has to be copied once more for a rendezvous.
const BURST_BYTES: usize = 24 << 10;
/// The same over sockets, where MPI's rendezvous follows our own announcement.
const SOCKET_BURST_BYTES: usize = 300 << 10;
/// The highest eager limit that an MPI has by default, which is Open MPI's on TCP.
const BUFFERED_BYTES: usize = 64 << 10;

/// The library's name and version.
pub fn library() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    let first = version.split([',', '\n', '\0']).next().unwrap_or_default();
    first.split_whitespace().filter(|&word| word != "Version:").collect::<Vec<_>>().join(" ")
}

/// The library that the program is linked to.
pub fn linked() -> Library {
    Library { name: library(), file: fabric_load::file_of(mpi::ffi::MPI_Init as *mut _) }
}

/// MPI, started. It stays on the thread that started it, which must also end it. If it is dropped
/// unfinished, the launcher ends the job when this process exits.
pub struct World {
    place: Place,
    provider: String,
    has_threads: bool,
    node: NodeWatch,
    /// What the ports were opened with, if they were.
    config: OnceCell<Config>,
    /// The communicators hold a clone until all their endpoints have closed in good order.
    open_endpoints: Arc<()>,
    thread: PhantomData<*const ()>,
}

impl World {
    /// Starts MPI. `launched` is what the launcher's variables say, and `provider` steers the library.
    /// `has_threads` means that several ports or a progress thread will call it.
    pub fn start(
        launched: Option<Place>,
        provider: Option<&str>,
        has_threads: bool,
    ) -> Result<Self, Error> {
        let mut started = 0;
        let mut provided = 0;
        // SAFETY: this may be asked at any time.
        unsafe { ffi::MPI_Initialized(&mut started) };
        if started != 0 {
            return Err(Error::Config(
                "MPI was started before, and a process can start it only once".into(),
            ));
        }
        let provider =
            provider::choose(provider, launched.is_none_or(|p| p.is_one_node()), &library())?;
        let ranks_on_node = launched.map_or(1, |place| place.ranks_on_node);
        // A segment has long fragments for only one port.
        if provider == "shm" && !has_threads {
            segments::lengthen_fragments(&library(), ranks_on_node);
        }
        if provider != "tcp" {
            segments::make_room(&library(), ranks_on_node).map_err(Error::Config)?;
        }
        fabric_launch::raise_limits();
        let _timer = JoinTimer::start(NAME).map_err(Error::Config)?;
        let distrusts_serialized = provider::mishandles_serialized(&library(), &provider);
        // SAFETY: these are constants of the library.
        let [single, serialized, multiple] = unsafe {
            [ffi::RSMPI_THREAD_SINGLE, ffi::RSMPI_THREAD_SERIALIZED, ffi::RSMPI_THREAD_MULTIPLE]
        };
        let in_turns =
            if provider::locks_needlessly(&library(), &provider) { single } else { serialized };
        let needed = if has_threads { multiple } else { in_turns };
        let wanted = if distrusts_serialized { multiple } else { needed };
        // SAFETY: MPI has not been started, and takes null for the arguments of `main`.
        unsafe { call!(MPI_Init_thread(null_mut(), null_mut(), wanted, &mut provided)) }
            .map_err(Error::Fabric)?;
        // A process that starts MPI alone gets a launcher's variables, which its children must not believe.
        fabric_launch::claim_rank();
        if provided < needed {
            let level = if has_threads {
                "MULTIPLE, which several ports or a progress thread need"
            } else {
                "SERIALIZED"
            };
            return Err(Error::Config(format!("{} lacks MPI_THREAD_{level}", library())));
        }
        let world = SimpleCommunicator::world();
        let node = world.split_shared(0);
        let [rank, ranks, rank_on_node, ranks_on_node] =
            [world.rank(), world.size(), node.rank(), node.size()].map(|number| number as u32);
        segments::own_segment(rank_on_node).inspect(|path| fabric_launch::remove_at_exit(path));
        if distrusts_serialized && rank == 0 && ranks_on_node < ranks {
            tracing::warn!(
                "{} can damage messages on UCX below MPI_THREAD_MULTIPLE, so it was asked for that. If its UCX was \
                 built without threads, it now leaves UCX out: `--provider ucx` makes that an error",
                library()
            );
        }
        // Under another MPI's launcher, every process silently becomes a job of its own.
        if launched
            .is_some_and(|place| place.rank != rank || place.ranks.max(place.ranks_on_node) > ranks)
        {
            return Err(Error::Config(format!(
                "{} cannot join this launcher's job: use the launcher of that MPI",
                library()
            )));
        }
        // An MPICH that is steered to TCP takes each rank for a node, and the launcher knows better.
        let is_one_node =
            is_so_on_every_rank(&world, launched.is_some_and(|place| place.is_one_node()));
        Ok(Self {
            place: Place { rank, ranks, rank_on_node, ranks_on_node },
            provider,
            has_threads,
            node: watch_node(&world, if is_one_node { &world } else { &node }),
            config: OnceCell::new(),
            open_endpoints: Arc::new(()),
            thread: PhantomData,
        })
    }

    /// This rank's ports, once all ranks agree on `terms`.
    pub fn open(&self, config: &Config, terms: &str) -> Result<Vec<Endpoint>, Error> {
        let world = SimpleCommunicator::world();
        let Place { rank, .. } = self.place;
        if Arc::strong_count(&self.open_endpoints) > 1 || (config.ports > 1 && !self.has_threads) {
            return Err(Error::Usage("MPI was started for fewer ports".into()));
        }
        let _timer = JoinTimer::start(NAME).map_err(Error::Config)?;
        self.config.get_or_init(|| config.clone());
        let mut first = format!("{terms:<1000.1000}").into_bytes();
        first.truncate(1000);
        world.process_at_rank(0).broadcast_into(&mut first[..]);
        if let Some(cause) = disagreement((rank, terms), (0, &String::from_utf8_lossy(&first))) {
            return Err(Error::Config(cause));
        }
        endpoints(
            &world,
            self.place,
            config,
            &self.provider,
            Lease::Own { _hold: self.open_endpoints.clone() },
            &self.node,
        )
    }

    /// This process's rank.
    pub fn rank(&self) -> u32 {
        self.place.rank
    }

    /// Every rank's bytes, for another back end to exchange addresses through MPI.
    pub fn all_gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        // A wrong timeout was refused at the start.
        let _timer = JoinTimer::start(NAME);
        all_gather(&SimpleCommunicator::world(), own)
    }

    /// Ends MPI, after every port has closed.
    pub fn finish(mut self) -> Result<(), Error> {
        if Arc::strong_count(&self.open_endpoints) > 1 {
            return Err(Error::Fabric(
                "MPI cannot end, since a port still has sends in flight".into(),
            ));
        }
        let config = self.config.take().unwrap_or_default();
        // A launcher may rightly take long to end a large job.
        let watched = WatchedLibrary { name: NAME, waits_for_peers: true };
        let watchdog =
            Watchdog::start(watched, self.place, &config, self.node).map_err(Error::Fabric)?;
        watchdog.note_closing();
        if self.provider == "tcp" && !library().starts_with("Open MPI") {
            // MPICH 4.0 on UCX's TCP hangs if one rank is still in an earlier call while another
            // closes its endpoints.
            watchdog.watch(|| SimpleCommunicator::world().barrier());
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        // SAFETY: this is the thread that started MPI, and no request of its ports is active.
        watchdog.watch(|| unsafe { call!(MPI_Finalize()) }).map_err(Error::Fabric)
    }
}

/// Every rank's bytes, in order.
pub fn all_gather(communicator: &impl Communicator, own: &[u8]) -> Vec<Vec<u8>> {
    let mut lengths = vec![0u64; communicator.size() as usize];
    communicator.all_gather_into(&(own.len() as u64), &mut lengths[..]);
    let longest = lengths.iter().copied().fold(1, u64::max) as usize;
    let mut padded = own.to_vec();
    let mut all = vec![0u8; longest * lengths.len()];
    padded.resize(longest, 0);
    communicator.all_gather_into(&padded[..], &mut all[..]);
    all.chunks(longest).zip(lengths).map(|(bytes, len)| bytes[..len as usize].to_vec()).collect()
}

/// This rank's ports, on copies of a communicator of a program that runs MPI by itself.
pub fn open(
    communicator: &impl Communicator,
    place: Place,
    config: &Config,
) -> Result<Vec<Endpoint>, Error> {
    let is_multiple = mpi::environment::threading_support() == mpi::Threading::Multiple;
    if config.ports > 1 && !is_multiple {
        return Err(Error::Config(
            "several ports need MPI to be started with MPI_THREAD_MULTIPLE".into(),
        ));
    } else if config.progress_thread && !is_multiple {
        return Err(Error::Config(
            "`Config::progress_thread` needs MPI to be started with MPI_THREAD_MULTIPLE".into(),
        ));
    } else if let Some(provider) = &config.provider {
        return Err(Error::Config(format!(
            "MPI is already running, so it cannot be steered to `{provider}`"
        )));
    }
    fabric_launch::raise_limits();
    let _timer = JoinTimer::start(NAME).map_err(Error::Config)?;
    // SAFETY: MPI has just been called on this thread.
    let guest = unsafe { Guest::new(!is_multiple) }.map_err(Error::Fabric)?;
    let node = watch_node(communicator, &communicator.split_shared(0));
    endpoints(communicator, place, config, "the library's choice", Lease::Guest(guest), &node)
}

fn is_so_on_every_rank(communicator: &impl Communicator, is_so_here: bool) -> bool {
    let mut least = 0u8;
    communicator.all_reduce_into(&u8::from(is_so_here), &mut least, SystemOperation::min());
    least == 1
}

/// Tells the ranks of each node of each other's processes.
fn watch_node(communicator: &impl Communicator, node: &SimpleCommunicator) -> NodeWatch {
    let ranks = all_gather(node, &communicator.rank().to_ne_bytes());
    let processes = all_gather(node, bytemuck::bytes_of(&Process::own()));
    let read = |(rank, process): (Vec<u8>, Vec<u8>)| {
        (bytemuck::pod_read_unaligned(&rank), bytemuck::pod_read_unaligned(&process))
    };
    NodeWatch::of_ranks(ranks.into_iter().zip(processes).map(read))
}

/// What MPI's messages may yet take of `/dev/shm`. It fails on every rank if any node lacks that room.
fn check_shared_memory(communicator: &impl Communicator) -> Result<u64, Error> {
    let free_bytes = fabric_launch::free_shared_memory();
    let promised_bytes = segments::promised_bytes();
    let unmet_bytes =
        if free_bytes.is_some_and(|free| free < promised_bytes) { promised_bytes } else { 0 };
    let mut most_unmet = 0u64;
    communicator.all_reduce_into(&unmet_bytes, &mut most_unmet, SystemOperation::max());
    if most_unmet > 0 {
        return Err(Error::Config(fabric_launch::shared_memory_shortage(most_unmet)));
    }
    Ok(promised_bytes)
}

fn endpoints(
    communicator: &impl Communicator,
    place: Place,
    config: &Config,
    provider: &str,
    lease: Lease,
    node: &NodeWatch,
) -> Result<Vec<Endpoint>, Error> {
    let promised_bytes = check_shared_memory(communicator)?;
    let is_guest = matches!(lease, Lease::Guest(_));
    let is_tied_to_thread = matches!(&lease, Lease::Guest(guest) if guest.is_tied_to_thread());
    let kind = Kind::possible(&Setting {
        library: &library(),
        provider,
        ports: config.ports,
        is_one_node: place.is_one_node(),
        is_whole_world: communicator.size() == SimpleCommunicator::world().size(),
        is_tied_to_thread,
    });
    let is_native = is_so_on_every_rank(communicator, kind != Kind::Emulated);
    let kind = if is_native { kind } else { Kind::Emulated };
    let is_tcp = is_so_on_every_rank(communicator, provider == "tcp");
    let is_within_node = place.is_one_node() && !is_tcp;
    let has_long_fragments = provider == "shm" && segments::has_long_fragments();
    let has_long_packets = is_so_on_every_rank(communicator, is_tcp || has_long_fragments);
    let own = Capabilities::new(place.identity("mpi"), config.strategy("MPI", STRATEGIES)?);
    let own = Capabilities {
        library: library(),
        provider: provider.into(),
        is_over_tcp: provider == "tcp",
        wakes: false,
        packet_bytes: if has_long_packets { LARGEST_PACKET_BYTES } else { PACKET_BYTES },
        instant_bytes: provider::instant_bytes(&library(), provider),
        eager_bytes: if has_long_packets { LARGEST_EAGER_BYTES } else { EAGER_BYTES },
        burst_bytes: if is_tcp { SOCKET_BURST_BYTES } else { BURST_BYTES },
        // A chunk that goes straight to its place is asked for only then, which between nodes takes a round trip.
        chunk_bytes: if is_within_node { CHUNK_BYTES } else { LARGE_CHUNK_BYTES },
        lending: if is_within_node {
            SliceLending::WITHIN_NODE
        } else {
            SliceLending::BETWEEN_NODES
        },
        receives_anywhere: true,
        pull: Pull::Rendezvous { buffered_bytes: BUFFERED_BYTES },
        // The program may be calling MPI itself, so no thread does so unasked.
        has_heartbeats: is_so_on_every_rank(communicator, config.progress_thread),
        is_tied_to_thread,
        remote: kind.support(),
        // Every rank maps every part, so none asks MPI.
        has_cpu_atomics: kind == Kind::Shared,
        ..own
    };
    let communicators =
        Arc::new(Communicators::new(communicator, config.ports, lease).map_err(Error::Fabric)?);
    let plan =
        Plan { kind, communicator: communicators.get(0, Lane::Exact), is_guest, promised_bytes };
    let watched = WatchedLibrary { name: NAME, waits_for_peers: !own.has_heartbeats };
    let endpoint = |port| {
        Endpoint::new(
            Capabilities { port, ..own.clone() },
            config.ports,
            communicators.clone(),
            Windows::new(plan),
            node.clone(),
            Watchdog::start(watched, place, config, node.clone())?,
        )
    };
    Ok((0..config.ports).map(endpoint).collect::<Result<_, _>>()?)
}
