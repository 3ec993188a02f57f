//! Starting and ending MPI, and making a rank's endpoints.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use fabric_launch::{Directory, Job, Place, disagreement};
use fabric_transport::backend::Capabilities;
use fabric_transport::{Config, Error, Strategy};
use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use crate::status::call;
use crate::{Endpoint, provider};

/// The strategies of this back end, the default first.
pub const STRATEGIES: &[Strategy] =
    &[Strategy::Announce, Strategy::Wildcard, Strategy::Probe, Strategy::PerPeer];

/// The library's name and version.
pub fn library() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    let first = version.split([',', '\n', '\0']).next().unwrap_or_default();
    first.split_whitespace().filter(|&word| word != "Version:").collect::<Vec<_>>().join(" ")
}

/// MPI, started. It stays on the thread that started it, which must also end it. If it is dropped
/// unfinished, the launcher ends the job when this process exits.
pub struct World {
    place: Place,
    provider: String,
    ports: u32,
    /// Each endpoint holds a clone until it has closed in good order.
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
        let (mut started, mut provided) = (0, 0);
        // SAFETY: this may be asked at any time.
        unsafe { ffi::MPI_Initialized(&mut started) };
        if started != 0 {
            return Err(Error::Config(
                "MPI was started before, and a process can start it only once".into(),
            ));
        }
        let provider =
            provider::choose(provider, launched.is_none_or(|p| p.is_one_node()), &library())?;
        // SAFETY: MPI has not been started, and takes null for the arguments of `main`.
        let wanted = unsafe {
            let wanted =
                if ports > 1 { ffi::RSMPI_THREAD_MULTIPLE } else { ffi::RSMPI_THREAD_SERIALIZED };
            call!(MPI_Init_thread(null_mut(), null_mut(), wanted, &mut provided))
                .map_err(Error::Fabric)?;
            wanted
        };
        if provided < wanted {
            let level = if ports > 1 { "MULTIPLE, which several ports need" } else { "SERIALIZED" };
            return Err(Error::Config(format!("{} lacks MPI_THREAD_{level}", library())));
        }
        let world = SimpleCommunicator::world();
        let node = world.split_shared(0);
        let [rank, ranks, rank_on_node, ranks_on_node] =
            [world.rank(), world.size(), node.rank(), node.size()].map(|number| number as u32);
        // Under another MPI's launcher, every process silently becomes a job of its own.
        if launched.is_some_and(|place| place.rank != rank || place.ranks > ranks) {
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
        let (world, Place { rank, .. }) = (SimpleCommunicator::world(), self.place);
        if Arc::strong_count(&self.open_endpoints) > 1 || config.ports > self.ports {
            return Err(Error::Usage("MPI was started for fewer ports".into()));
        }
        let mut first = format!("{terms:<1000.1000}").into_bytes();
        first.truncate(1000);
        world.process_at_rank(0).broadcast_into(&mut first[..]);
        if let Some(cause) = disagreement((rank, terms), (0, &String::from_utf8_lossy(&first))) {
            return Err(Error::Config(cause));
        }
        let strategy = config.strategy("MPI", STRATEGIES)?;

        let mut communicators = Vec::new();
        for _ in 0..config.ports * Endpoint::CHANNELS {
            let mut copy = world.as_raw();
            // SAFETY: MPI is running, and every rank makes the same calls.
            let made = unsafe {
                call!(MPI_Comm_dup(world.as_raw(), &mut copy))
                    .and_then(|()| call!(MPI_Comm_set_errhandler(copy, ffi::RSMPI_ERRORS_RETURN)))
            };
            made.map_err(Error::Fabric)?;
            communicators.push(copy);
        }
        let endpoint = |port| {
            let own = Capabilities::new(
                self.place.numbers(),
                "mpi",
                [library(), self.provider.clone()],
                strategy,
            );
            let capabilities = Capabilities { port, wakes: false, ..own };
            Endpoint::new(
                capabilities,
                config.ports,
                communicators.clone(),
                self.open_endpoints.clone(),
            )
            .map_err(Error::from)
        };
        (0..config.ports).map(endpoint).collect()
    }

    /// The job, for another back end to exchange addresses through MPI. It must be met on this thread.
    pub fn job(&self) -> Job {
        Job::new(self.place, Gathered::default())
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

/// Every rank's card, padded to one length. Look-ups so call no MPI, and any thread can make them.
#[derive(Default)]
struct Gathered {
    cards: Vec<u8>,
    card_bytes: usize,
}

impl Directory for Gathered {
    fn publish(&mut self, card: &str) -> Result<(), String> {
        let (world, mut longest) = (SimpleCommunicator::world(), 0);
        world.all_reduce_into(
            &(card.len() as c_int),
            &mut longest,
            mpi::collective::SystemOperation::max(),
        );
        self.card_bytes = longest as usize;
        self.cards = vec![0; self.card_bytes * world.size() as usize];
        world.all_gather_into(
            format!("{card:<0$}", self.card_bytes).as_bytes(),
            &mut self.cards[..],
        );
        Ok(())
    }

    fn fence(&mut self) -> Result<(), String> {
        SimpleCommunicator::world().barrier();
        Ok(())
    }

    fn lookup(&mut self, rank: u32) -> Result<String, String> {
        let card = self.cards.chunks(self.card_bytes).nth(rank as usize).ok_or("no such rank")?;
        Ok(String::from_utf8_lossy(card).trim_end().to_owned())
    }
}
