//! Starting and ending MPI, and making a rank's endpoints.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use fabric_launch::{NodeWatch, Place, Process, disagreement};
use fabric_transport::backend::{Capabilities, Lane, Pull};
use fabric_transport::{Config, Error, Strategy};
use mpi::collective::SystemOperation;
use mpi::ffi;

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use crate::remote::Kind;
use crate::resources::{Communicators, Lease};
use crate::status::call;
use crate::{Endpoint, provider};

/// The strategies of this back end, the default first.
pub const STRATEGIES: &[Strategy] =
    &[Strategy::Announce, Strategy::Wildcard, Strategy::Probe, Strategy::PerPeer];

/// Open MPI's shared memory takes 4,096 bytes with no rendezvous, its own header included.
const PACKET_BYTES: usize = 4040;
/// Above this, Open MPI's one copy between processes beats so many packets.
const EAGER_BYTES: usize = 16 << 10;
/// The highest eager limit that an MPI has by default, which is Open MPI's on TCP.
const BUFFERED_BYTES: usize = 64 << 10;

/// The library's name and version.
pub fn library() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    let first = version.split([',', '\n', '\0']).next().unwrap_or_default();
    first.split_whitespace().filter(|&word| word != "Version:").collect::<Vec<_>>().join(" ")
}

/// The name of this rank's segment in Open MPI's shared memory, which a launcher that is killed leaves.
fn own_segment(rank_on_node: u32) -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let mut names = maps.lines().filter_map(|line| Some(line.split_once(" /dev/shm/")?.1));
    let is_own = |name: &&str| {
        ["vader_segment.", "sm_segment."].iter().any(|kind| name.starts_with(kind))
            && name.ends_with(&format!(".{rank_on_node}"))
    };
    names.find(is_own).map(Into::into)
}

/// MPI, started. It stays on the thread that started it, which must also end it. If it is dropped
/// unfinished, the launcher ends the job when this process exits.
pub struct World {
    place: Place,
    provider: String,
    ports: u32,
    /// The communicators hold a clone until all their endpoints have closed in good order.
    open_endpoints: Arc<()>,
    thread: PhantomData<*const ()>,
}

impl World {
    /// Starts MPI. `launched` is what the launcher's variables say, and `provider` steers the library.
    pub fn start(
        launched: Option<Place>,
        provider: Option<&str>,
        ports: u32,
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
        let distrusts_serialized = provider::mishandles_serialized(&library(), &provider);
        // SAFETY: these are constants of the library.
        let [serialized, multiple] =
            unsafe { [ffi::RSMPI_THREAD_SERIALIZED, ffi::RSMPI_THREAD_MULTIPLE] };
        let needed = if ports > 1 { multiple } else { serialized };
        let wanted = if distrusts_serialized { multiple } else { needed };
        // SAFETY: MPI has not been started, and takes null for the arguments of `main`.
        unsafe { call!(MPI_Init_thread(null_mut(), null_mut(), wanted, &mut provided)) }
            .map_err(Error::Fabric)?;
        // A process that starts MPI alone gets a launcher's variables, which its children must not believe.
        fabric_launch::claim_rank();
        if provided < needed {
            let level = if ports > 1 { "MULTIPLE, which several ports need" } else { "SERIALIZED" };
            return Err(Error::Config(format!("{} lacks MPI_THREAD_{level}", library())));
        }
        let world = SimpleCommunicator::world();
        let node = world.split_shared(0);
        let [rank, ranks, rank_on_node, ranks_on_node] =
            [world.rank(), world.size(), node.rank(), node.size()].map(|number| number as u32);
        own_segment(rank_on_node).inspect(|name| fabric_launch::remove_shared_memory_at_exit(name));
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
        Ok(Self {
            place: Place { rank, ranks, rank_on_node, ranks_on_node },
            provider,
            ports,
            open_endpoints: Arc::new(()),
            thread: PhantomData,
        })
    }

    /// This rank's ports, once all ranks agree on `terms`.
    pub fn open(&self, config: &Config, terms: &str) -> Result<Vec<Endpoint>, Error> {
        let world = SimpleCommunicator::world();
        let Place { rank, .. } = self.place;
        if Arc::strong_count(&self.open_endpoints) > 1 || config.ports > self.ports {
            return Err(Error::Usage("MPI was started for fewer ports".into()));
        }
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
        )
    }

    /// Every rank's bytes, for another back end to exchange addresses through MPI.
    pub fn all_gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        all_gather(&SimpleCommunicator::world(), own)
    }

    /// Ends MPI, after every port has closed.
    pub fn finish(self) -> Result<(), Error> {
        if Arc::strong_count(&self.open_endpoints) > 1 {
            return Err(Error::Fabric(
                "MPI cannot end, since a port still has sends in flight".into(),
            ));
        }
        if self.provider == "tcp" && !library().starts_with("Open MPI") {
            // MPICH 4.0 on UCX's TCP hangs if one rank is still in an earlier call while another
            // closes its endpoints.
            SimpleCommunicator::world().barrier();
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        // SAFETY: this is the thread that started MPI, and no request is active.
        unsafe { call!(MPI_Finalize()) }.map_err(Error::Fabric)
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
    let thread = (!is_multiple).then(|| std::thread::current().id());
    endpoints(communicator, place, config, "the library's choice", Lease::Guest { thread })
}

fn is_so_on_every_rank(communicator: &impl Communicator, is_so_here: bool) -> bool {
    let mut least = 0u8;
    communicator.all_reduce_into(&u8::from(is_so_here), &mut least, SystemOperation::min());
    least == 1
}

/// Tells the ranks of each node of each other's processes.
fn watch_node(communicator: &impl Communicator) -> NodeWatch {
    let node = communicator.split_shared(0);
    let ranks = all_gather(&node, &communicator.rank().to_ne_bytes());
    let processes = all_gather(&node, bytemuck::bytes_of(&Process::own()));
    let read = |(rank, process): (Vec<u8>, Vec<u8>)| {
        (bytemuck::pod_read_unaligned(&rank), bytemuck::pod_read_unaligned(&process))
    };
    NodeWatch::of_ranks(ranks.into_iter().zip(processes).map(read))
}

fn endpoints(
    communicator: &impl Communicator,
    place: Place,
    config: &Config,
    provider: &str,
    lease: Lease,
) -> Result<Vec<Endpoint>, Error> {
    let own = Capabilities::new(
        place.numbers(),
        "mpi",
        [library(), provider.into()],
        config.strategy("MPI", STRATEGIES)?,
    );
    let own = Capabilities {
        wakes: false,
        packet_bytes: PACKET_BYTES,
        eager_bytes: EAGER_BYTES,
        pull: Pull::Rendezvous { buffered_bytes: BUFFERED_BYTES },
        // The program may be calling MPI itself, so no thread does so unasked.
        has_heartbeats: is_so_on_every_rank(communicator, config.progress_thread),
        is_tied_to_thread: matches!(lease, Lease::Guest { thread: Some(_) }),
        ..own
    };
    let communicators =
        Arc::new(Communicators::new(communicator, config.ports, lease).map_err(Error::Fabric)?);
    let copy = communicators.get(0, Lane::Exact);
    // SAFETY: the communicators have just been made, on this thread.
    let windows = unsafe { Kind::choose(copy, config.ports, provider, place.is_one_node()) }
        .map_err(Error::Fabric)?;
    let node = watch_node(communicator);
    let endpoint = |port| {
        let capabilities = Capabilities { port, remote: windows.support(), ..own.clone() };
        Endpoint::new(capabilities, config.ports, communicators.clone(), windows, node.clone())
    };
    Ok((0..config.ports).map(endpoint).collect::<Result<_, _>>()?)
}
