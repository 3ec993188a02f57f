//! Ports in several processes of one node.
//!
//! All that they share is one file with no name, and an event descriptor for each port. The kernel frees both with the last
//! process that has them, so nothing is left behind, and `/dev/shm` has no part.
//!
//! | Module | Job |
//! |---|---|
//! | [`door`] | Handing those descriptors to the ranks |
//! | [`attach`] | Reading and writing another process's memory |
//! | [`windows`] | Windows, as ranges of the file |

mod attach;
mod door;
mod windows;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use fabric_contract::copying::Stores;
use fabric_contract::{
    Attachment, Capabilities, Config, Error, Exposure, Fault, Identity, ProcessState, RemoteKey,
    SliceLending, Support, forced,
};
use fabric_launch::{Bootstrap, Job, NodeWatch};
use memmap2::MmapOptions;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::endpoint::{Endpoint, capabilities};
use crate::mates::Mates;
use crate::mesh::{Bells, Mesh};
use crate::payloads::Payloads;
use crate::routed::Routed;
use crate::segment::{Layout, Segment};
use attach::CrossMemory;
use door::{Door, Meeting};
use windows::Windows;

/// What the ports of one process have in common.
struct Commons {
    file: OwnedFd,
    bells: Vec<OwnedFd>,
    segment: Arc<Segment>,
}

/// The next rank of the node. Each rank watches one, and word of a failure spreads from there.
struct Ward {
    peer: u32,
    /// It can be read once the process has ended.
    process: OwnedFd,
    has_ended: bool,
}

struct Processes {
    me: u32,
    commons: Arc<Commons>,
    cross_memory: CrossMemory,
    windows: Windows,
    node: NodeWatch,
    /// The rank of each port of the node.
    ranks: Arc<[u32]>,
    ward: Option<Ward>,
}

impl Mates for Processes {
    fn sleep(&mut self, timeout: Duration) {
        let bell = &self.commons.bells[self.me as usize];
        let process = self.ward.as_ref().map_or(bell, |ward| &ward.process);
        let mut fds = [bell, process].map(|fd| PollFd::new(fd, PollFlags::IN));
        _ = poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
        let [has_rung, has_ended] = fds.map(|fd| !fd.revents().is_empty());
        if has_rung {
            _ = rustix::io::read(bell, &mut [0; 8]);
        }
        if let Some(ward) = &mut self.ward {
            ward.has_ended = has_ended;
        }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let process = self.ward.as_ref().map(|ward| ward.process.as_fd());
        [self.commons.bells[self.me as usize].as_fd()].into_iter().chain(process).collect()
    }

    fn casualty(&self) -> Option<u32> {
        self.ward.as_ref().filter(|ward| ward.has_ended).map(|ward| ward.peer)
    }

    fn has_ended(&mut self, peer: u32) -> bool {
        self.node.state(self.ranks[peer as usize]) == ProcessState::Ended
    }

    unsafe fn read(
        &mut self,
        peer: u32,
        address: u64,
        to: *mut [u8],
        _: Stores,
    ) -> Result<bool, Fault> {
        // SAFETY: the caller's duty.
        unsafe { self.cross_memory.read(peer, address, to) }
    }

    unsafe fn write(&mut self, peer: u32, address: u64, from: *const [u8], _: Stores) -> bool {
        // SAFETY: the caller's duty.
        unsafe { self.cross_memory.write(peer, address, from) }
    }

    fn open_window(&mut self, id: u32, offered: *mut [u8]) -> Option<Exposure> {
        self.windows.open(&self.commons, id, offered.len())
    }

    fn close_window(&mut self, id: u32) {
        self.windows.close(&self.commons, id);
    }

    fn attach(&mut self, key: RemoteKey) -> Result<Attachment, Fault> {
        self.windows.attach(&self.commons, key)
    }

    fn detach(&mut self, attachment: Attachment) {
        self.windows.detach(attachment);
    }

    fn process_state(&mut self, rank: u32) -> ProcessState {
        self.node.state(rank)
    }

    fn abandon(&mut self, peer: u32) {
        self.ward.take_if(|ward| ward.peer == peer);
    }

    fn note_closing(&mut self) {
        self.ward = None;
    }
}

/// The file, and then the bell of each port.
fn make_descriptors(layout: Layout) -> Result<Vec<OwnedFd>, String> {
    let file =
        memfd_create("fabric-shm", MemfdFlags::CLOEXEC).map_err(|error| error.to_string())?;
    windows::grow(&file, layout.bytes() as u64)?;
    let bell = |_| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
    let bells: Result<Vec<_>, _> = (0..layout.ports).map(bell).collect();
    let bells =
        bells.map_err(|error| format!("{error}. {}", fabric_launch::open_files_advice()))?;
    Ok([file].into_iter().chain(bells).collect())
}

/// This rank's ports among those of `ranks`, which are on its node and all call this. Their ports are numbered from 0.
fn meet(
    door: Door,
    job: &Job,
    ranks: &[u32],
    config: &Config,
    first: &Capabilities,
) -> Result<Vec<Endpoint>, String> {
    let position = ranks.iter().position(|&rank| rank == job.place.rank);
    let position = position.ok_or("the launcher does not list this rank on its own node")?;
    let layout = Layout::new(ranks.len() as u32 * config.ports, config.outlives_ranks);
    fabric_launch::raise_limits();
    let Meeting { descriptors: mut bells, processes, others } = if position == 0 {
        door.hand_out(job, ranks, make_descriptors(layout)?)?
    } else {
        drop(door);
        door::call(job, ranks, 1 + layout.ports as usize)?
    };
    let file = bells.remove(0);
    let map = MmapOptions::new().len(layout.bytes()).map_raw(&file);
    let segment = Arc::new(Segment::new(map.map_err(|error| error.to_string())?, layout));
    others.await_all()?;
    let commons = Arc::new(Commons { file, bells, segment: segment.clone() });
    let ringer = commons.clone();
    let bells: Bells = Arc::new(move |port| {
        _ = rustix::io::write(&ringer.bells[port as usize], &1u64.to_ne_bytes())
    });

    let node = NodeWatch::of_ranks(ranks.iter().copied().zip(processes.iter().copied()));
    let ranks_of_ports: Arc<[u32]> =
        (0..layout.ports).map(|port| ranks[(port / config.ports) as usize]).collect();
    let next = (position + 1) % ranks.len();
    let endpoint = |port| {
        let me = position as u32 * config.ports + port;
        let ward = processes[next].descriptor().filter(|_| next != position);
        let mates = Processes {
            me,
            commons: commons.clone(),
            cross_memory: CrossMemory::new(segment.clone(), me),
            windows: Windows::default(),
            node: node.clone(),
            ranks: ranks_of_ports.clone(),
            ward: ward.map(|process| Ward {
                peer: next as u32 * config.ports,
                process,
                has_ended: false,
            }),
        };
        Endpoint {
            capabilities: Capabilities { port, ..first.clone() },
            // SAFETY: each rank has its own position, and has just been given the segment.
            mesh: unsafe { Mesh::new(segment.clone(), me, bells.clone()) },
            payloads: Payloads::default(),
            mates: Box::new(mates),
            memory_locks: None,
        }
    };
    Ok((0..config.ports).map(endpoint).collect())
}

fn cannot_share(cause: String) -> Error {
    Error::Config(format!("the ranks of this node cannot share memory: {cause}"))
}

fn open_door(bootstrap: &mut Bootstrap<'_>) -> Result<Door, Error> {
    let door = Door::open().map_err(cannot_share)?;
    bootstrap.door = door.name().into();
    Ok(door)
}

/// This rank's ports in a job of one node, once all ranks agree on `terms`.
pub fn open(
    bootstrap: &mut Bootstrap<'_>,
    config: &Config,
    terms: &str,
) -> Result<Vec<Endpoint>, Error> {
    let place = bootstrap.job.place;
    let identity = Identity { ranks_on_node: place.ranks, ..place.identity("shm") };
    let mut first = Capabilities { library: "processes".into(), ..capabilities(identity, config)? };
    if attach::is_allowed() {
        first.lending = lending(&first);
    } else {
        first.remote.published = Support::Assisted;
    }
    let door = open_door(bootstrap)?;
    bootstrap.exchange(terms, &[])?;
    let ranks: Vec<_> = (0..place.ranks).collect();
    meet(door, &bootstrap.job, &ranks, config, &first).map_err(cannot_share)
}

/// The kernel makes the one copy of a lent slice, with `rep movsb`. Where that is slow, the two copies of a stream are quicker.
fn lending(capabilities: &Capabilities) -> SliceLending {
    if capabilities.stream_bytes.is_some() && Stores::can_differ() {
        SliceLending { both_ways_bytes: usize::MAX, ..SliceLending::WITHIN_NODE }
    } else {
        SliceLending::WITHIN_NODE
    }
}

/// The start of a job that routes, from before its ranks exchange their addresses.
pub struct Routing(Door);

impl Routing {
    /// Has the exchange also tell which ranks share a node, and how they can meet.
    pub fn begin(bootstrap: &mut Bootstrap<'_>) -> Result<Self, Error> {
        bootstrap.maps_nodes = true;
        open_door(bootstrap).map(Self)
    }

    /// Puts the rings of this node beside each of this rank's ports on a fabric.
    pub fn end<B>(self, job: &Job, far: Vec<B>, config: &Config) -> Result<Vec<Routed<B>>, Error> {
        let mut nodes: Arc<[u32]> = job.nodes().map_err(Error::Config)?.into();
        if forced("route") {
            nodes = (0..job.place.ranks).map(|rank| rank / 2).collect();
        }
        let is_here = |&rank: &u32| nodes[rank as usize] == nodes[job.place.rank as usize];
        let ranks: Vec<_> = (0..job.place.ranks).filter(is_here).collect();
        let ports_of = |rank| rank * config.ports..(rank + 1) * config.ports;
        let peers: Arc<[u32]> = ranks.iter().copied().flat_map(ports_of).collect();
        let mut near = Vec::new();
        if peers.len() > 1 {
            let identity =
                Identity { ranks_on_node: ranks.len() as u32, ..job.place.identity("shm") };
            let first = capabilities(identity, &Config::default())?;
            near = meet(self.0, job, &ranks, config, &first).map_err(cannot_share)?;
        }
        let mut near = near.into_iter();
        let join = |far| Routed::new(far, near.next(), peers.clone(), nodes.clone());
        Ok(far.into_iter().map(join).collect())
    }
}
