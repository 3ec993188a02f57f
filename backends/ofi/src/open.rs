//! Making a rank's endpoints.
//!
//! A rank opens its ports, and publishes a [`Card`] for each. What the ports can do is settled after that, since some of it
//! depends on other ranks' cards.

use fabric_contract::{
    Capabilities, Config, Error, Library, Pull, RemoteKey, RemoteSupport, SliceLending, Strategy,
};
use fabric_launch::{Bootstrap, Job, NodeWatch, Resolver, Watchdog, WatchedLibrary};

use crate::card::Card;
use crate::endpoint::contact::{self, MOST_CONTACTS};
use crate::info::Info;
use crate::provider::{Choice, SHM_ADVICE};
use crate::quirks::Quirks;
use crate::resources::Resources;
use crate::siblings::Membership;
use crate::{Endpoint, cma, provider, remote};

const WATCHED: WatchedLibrary = WatchedLibrary { name: "libfabric", waits_for_peers: false };

/// Loads libfabric, unless that has been tried.
pub fn load() -> Result<Library, Error> {
    // The PSM libraries that it links would take over Ctrl-C and the signals of a crash, as they are loaded.
    fabric_launch::set_default("IPATH_NO_BACKTRACE", "1");
    fabric_launch::set_default("HFI_NO_BACKTRACE", "1");
    let loaded = fabric_launch::loading_library(ofi_sys::load)
        .map_err(|cause| Error::Config(cause.into()))?;
    Ok(Library { name: format!("libfabric {}", loaded.version), file: loaded.file.clone() })
}

/// The provider's entries for this rank's ports, their strategy, and the capabilities of remote memory that they have.
fn choose(config: &Config, job: &Job) -> Result<(Choice, Strategy, u64), Error> {
    let place = job.place;
    let mut choice = provider::choose(config, place, 0)?;
    let strategy = match config.receive {
        // Every provider has these, and asking after the others takes time.
        None => Strategy::Announce,
        Some(plain @ (Strategy::Announce | Strategy::Wildcard | Strategy::PerPeer)) => plain,
        Some(_) => {
            let name = format!("libfabric's {} provider", choice.ports[0].provider());
            let strategy = config.strategy(&name, &provider::strategies_at(config, place)?)?;
            choice = provider::choose(config, place, provider::capabilities(Some(strategy)))?;
            strategy
        }
    };
    let needed = provider::capabilities(Some(strategy));
    let asked = provider::add_remote(&mut choice, config, place, needed);
    Ok((choice, strategy, asked))
}

/// Whether a payload is best read by its receiver. A read that the sender's software must serve would wait for a sender
/// that sees no sign of it, and naps.
fn pulls_by_reading(resources: &Resources, quirks: Quirks) -> bool {
    let is_emulated = quirks.emulated_read_option.and_then(|option| resources.flag(option));
    resources.is_readable && (quirks.reads_alone || is_emulated == Some(false))
}

/// The card of a rank's first port.
fn card_of(job: &Job, rank: u32, config: &Config) -> Result<Card, Error> {
    let packed = job.address(rank * config.ports, config.ports);
    packed.and_then(|packed| Card::unpack(&packed)).map_err(Error::Fabric)
}

/// Whether every rank of a job on shared memory may read every other. All come to the same answer.
fn all_have_cma(job: &Job, own_group: u64, config: &Config) -> Result<bool, Error> {
    for rank in 0..job.place.ranks {
        if own_group == cma::NO_GROUP || card_of(job, rank, config)?.cma_group != own_group {
            return Ok(false);
        }
    }
    Ok(true)
}

/// This rank's ports, once all ranks agree on `terms`, and whether they use RDMA.
pub fn open(
    bootstrap: &mut Bootstrap<'_>,
    config: &Config,
    terms: &str,
) -> Result<(Vec<Endpoint>, bool), Error> {
    let library = load()?;
    let job = bootstrap.job.clone();
    let place = job.place;
    let expected_shm = config.provider.is_none() && provider::prefers_shm(config, place);
    let named_shm = config.provider.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("shm"));
    let cma_group =
        if expected_shm || named_shm { cma::group(place.ranks > 1) } else { cma::NO_GROUP };
    let (choice, strategy, asked) = choose(config, &job)?;
    let provider = choice.ports[0].provider();
    let quirks = choice.ports[0].quirks();
    let is_shm = quirks.shared_memory_ports.is_some();
    let why_loss_is_fatal = is_shm.then_some("a rank that dies in libfabric's shm may hold a lock that the others need: use the provider tcp, or the back end shm");
    if is_shm {
        // SAFETY: this has no preconditions.
        let user = unsafe { libc::getuid() };
        fabric_launch::remove_shared_memory_at_exit(&format!("{}:{user}:*", std::process::id()));
    }

    let ports_on_adapter =
        ((place.ranks_on_node * config.ports) as usize).div_ceil(choice.adapters).max(1);
    let makes_contact =
        quirks.connects_lazily && quirks.reads_alone && place.ranks * config.ports <= MOST_CONTACTS;
    let mut ports = Vec::new();
    let mut cards = Vec::new();
    for info in &choice.ports {
        let mut resources = Resources::new(info, config, place, strategy == Strategy::MultiRecv)?;
        if config.outlives_ranks {
            // The error of an injected send names no peer.
            resources.inject_bytes = 0;
        }
        resources.membership = is_shm.then(Membership::enter);
        let mut card = Card {
            largest_bytes: resources.largest_bytes,
            most_unexpected: quirks.most_unexpected.unwrap_or(0) / ports_on_adapter,
            cma_group,
            contact: RemoteKey::default(),
            address: resources.address()?,
        };
        if makes_contact && resources.is_readable {
            card.contact = contact::expose_word(&mut resources).map_err(Error::Fabric)?;
        }
        cards.push(card.pack());
        ports.push(resources);
    }

    let mut reads = ports.iter().all(|resources| pulls_by_reading(resources, quirks));
    let mut remote = remote::support(&ports[0], quirks, asked);
    let mut terms = format!(
        "{terms} libfabric={provider} reads={reads} puts={:?} atomics={:?}",
        remote.put, remote.atomics
    );
    if let Some(variable) = quirks.uuid_variable {
        terms += &format!(" {variable}={}", std::env::var(variable).unwrap_or_default());
    }
    // The room can also run out after a rank has been offered shm, and before it asks for remote memory.
    let may_lack_room = |error: &Error| {
        ["libfabric=shm", "reads=", "puts=", "atomics="]
            .iter()
            .any(|term| error.to_string().contains(term))
    };
    match bootstrap.exchange(&terms, &cards) {
        Err(error) if expected_shm && may_lack_room(&error) => {
            return Err(Error::Config(format!("{error}. {SHM_ADVICE}")));
        }
        met => met?,
    }
    if expected_shm && !is_shm && place.rank == 0 {
        tracing::warn!("the ranks of this node talk over {provider}. {SHM_ADVICE}");
    }

    let mut most_unexpected = quirks.most_unexpected;
    if quirks.shares_unexpected {
        // Both ends of a flow must reckon with the same limit, and launchers fill the first node first.
        most_unexpected = Some(card_of(&job, 0, config)?.most_unexpected);
    }
    if is_shm {
        let first_address = card_of(&job, 0, config)?.address;
        let memberships = ports.iter().filter_map(|resources| resources.membership.as_ref());
        memberships.for_each(|membership| membership.name_job(&first_address));
        if !all_have_cma(&job, cma_group, config)? {
            // shm would have the target copy, and the protocol's own requests at least wake it.
            reads = false;
            remote = RemoteSupport::default();
        }
    }

    let node = NodeWatch::of_job(job.clone());
    let endpoint = |((port, info), resources): ((u32, &Info), Resources)| {
        let capabilities = Capabilities {
            port,
            // A message that only a peek would find makes no completion.
            wakes: resources.descriptor.is_some() && strategy != Strategy::Probe,
            most_unexpected,
            packet_bytes: quirks.packet_bytes(),
            eager_bytes: quirks.eager_bytes(),
            burst_bytes: quirks.burst_bytes(),
            chunk_bytes: quirks.chunk_bytes(),
            receives_anywhere: quirks.copies_in_software && !resources.needs_local_regions,
            // A read needs registered memory at its target.
            lending: if quirks.is_tcp { SliceLending::BETWEEN_NODES } else { SliceLending::NEVER },
            registers_packets: resources.needs_local_regions,
            pull: if reads { Pull::Read } else { Pull::Never },
            remote,
            library: library.name.clone(),
            provider: info.name(),
            why_loss_is_fatal,
            is_over_tcp: quirks.is_tcp || info.is("sockets"),
            ..Capabilities::new(place.identity("ofi"), strategy)
        };
        let watchdog = Watchdog::start(WATCHED, place, config, node.clone())?;
        let resolver = Resolver::new(job.clone(), config.ports);
        Endpoint::new(quirks, resources, capabilities, resolver, config, watchdog, node.clone())
    };
    let endpoints = (0..).zip(&choice.ports).zip(ports).map(endpoint);
    Ok((endpoints.collect::<Result<_, _>>()?, choice.is_rdma))
}
