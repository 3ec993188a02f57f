//! Back ends from other crates.
//!
//! The process keeps a list of them, so that a name finds one wherever it finds a built-in back end. The protocol is compiled
//! for each one's endpoint, in the crate that plugs it in.

use std::any::TypeId;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fabric_contract::{
    AddressBook, Capabilities, Fault, Identity, Joining, Library, Plugin, ProcessState, Seat,
};
use fabric_launch::{Bootstrap, NodeWatch, Resolver};
use fabric_transport::{Config, Error, Strategy};

use crate::{AnyPort, Backend};

type Open = fn(&mut Bootstrap<'_>, &Config, &str) -> Result<Vec<AnyPort>, Error>;

/// A [`Plugin`] with its type erased.
struct Entry {
    plugin: TypeId,
    name: &'static str,
    load: fn() -> Result<Option<Library>, Error>,
    strategies: fn(&Config) -> Result<Vec<Strategy>, Error>,
    open: Open,
}

/// A back end from another crate.
#[derive(Clone, Copy)]
pub struct Plugged(&'static Entry);

fn list() -> MutexGuard<'static, Vec<Plugged>> {
    static PLUGGED: Mutex<Vec<Plugged>> = Mutex::new(Vec::new());
    PLUGGED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Backend {
    /// Adds a back end from another crate to this process, and returns it. From then on its name finds it, as in
    /// `FABRIC_BACKEND`. `auto` never picks it.
    ///
    /// Every rank calls this before [`run`](crate::run) or [`join`](crate::join). It fails if the name is taken.
    pub fn plug_in<P: Plugin>() -> Result<Self, Error> {
        let name = P::NAME;
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        if name.is_empty() || !name.chars().all(is_allowed) {
            return Err(Error::Config(format!(
                "`{name}` cannot name a back end: use lower-case letters, digits and hyphens"
            )));
        }
        let is_built_in = name.parse().is_ok_and(|known| !matches!(known, Self::Plugged(_)));
        let mut list = list();
        match list.iter().find(|known| known.name() == name) {
            Some(&known) if known.0.plugin == TypeId::of::<P>() => return Ok(Self::Plugged(known)),
            None if !is_built_in => {}
            _ => return Err(Error::Config(format!("another back end has the name `{name}`"))),
        }
        let entry = Entry {
            plugin: TypeId::of::<P>(),
            name,
            load: P::load,
            strategies: P::strategies,
            open: open::<P>,
        };
        let plugged = Plugged(Box::leak(Box::new(entry)));
        list.push(plugged);
        Ok(Self::Plugged(plugged))
    }
}

impl Plugged {
    pub(crate) fn all() -> Vec<Self> {
        list().clone()
    }

    pub(crate) fn name(self) -> &'static str {
        self.0.name
    }

    pub(crate) fn load(self) -> Result<Option<Library>, Error> {
        (self.0.load)()
    }

    pub(crate) fn strategies(self, config: &Config) -> Result<Vec<Strategy>, Error> {
        (self.0.strategies)(config)
    }

    /// This rank's ports, once all ranks agree on `terms`.
    pub(crate) fn open(
        self,
        bootstrap: &mut Bootstrap<'_>,
        config: &Config,
        terms: &str,
    ) -> Result<Vec<AnyPort>, Error> {
        (self.0.open)(bootstrap, config, terms)
    }
}

impl PartialEq for Plugged {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Plugged {}

impl fmt::Debug for Plugged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

fn open<P: Plugin>(
    bootstrap: &mut Bootstrap<'_>,
    config: &Config,
    terms: &str,
) -> Result<Vec<AnyPort>, Error> {
    let name = format!("the {} back end", P::NAME);
    let strategies = P::strategies(config)?;
    if strategies.is_empty() {
        return Err(misuse(P::NAME, "lists no strategy"));
    }
    let identity = bootstrap.job.place.identity(P::NAME);
    let first_port = Capabilities {
        library: P::load()?.map_or("no library".into(), |library| library.name),
        provider: config.provider.clone().unwrap_or("default".into()),
        ..Capabilities::new(identity, config.strategy(&name, &strategies)?)
    };
    let mut job = PluginJob {
        bootstrap,
        terms,
        identity,
        first_port,
        ports: config.ports,
        has_exchanged: false,
    };
    let endpoints = P::open(&mut job, config)?;
    if !job.has_exchanged {
        return Err(misuse(P::NAME, "has not called `exchange`"));
    }
    if endpoints.len() != config.ports as usize {
        return Err(misuse(
            P::NAME,
            &format!("has made {} endpoints for {} ports", endpoints.len(), config.ports),
        ));
    }
    AnyPort::over(endpoints, config)
}

fn misuse(name: &str, mistake: &str) -> Error {
    Error::Fabric(format!("the {name} back end {mistake}"))
}

/// The job, as a plugin sees it while it opens.
struct PluginJob<'a, 'b> {
    bootstrap: &'a mut Bootstrap<'b>,
    terms: &'a str,
    identity: Identity,
    first_port: Capabilities,
    ports: u32,
    has_exchanged: bool,
}

impl Joining for PluginJob<'_, '_> {
    fn identity(&self) -> Identity {
        self.identity
    }

    fn exchange(&mut self, addresses: &[Vec<u8>]) -> Result<Vec<Seat>, Error> {
        let name = self.identity.backend;
        if std::mem::replace(&mut self.has_exchanged, true) {
            return Err(misuse(name, "has called `exchange` twice"));
        }
        if addresses.len() != self.ports as usize {
            return Err(misuse(
                name,
                &format!("has given {} addresses for {} ports", addresses.len(), self.ports),
            ));
        }
        self.bootstrap.exchange(self.terms, addresses)?;
        let job = &self.bootstrap.job;
        let node = NodeWatch::of_job(job.clone());
        let seat = |port| {
            let peers = JobAddresses {
                resolver: Resolver::new(job.clone(), self.ports),
                node: node.clone(),
            };
            Seat::new(Capabilities { port, ..self.first_port.clone() }, Box::new(peers))
        };
        Ok((0..self.ports).map(seat).collect())
    }
}

struct JobAddresses {
    resolver: Resolver,
    node: NodeWatch,
}

impl AddressBook for JobAddresses {
    fn address(&mut self, peer: u32) -> Result<Option<Vec<u8>>, Fault> {
        self.resolver.poll(peer).map_err(|cause| Fault { peer: Some(peer), cause })
    }

    fn process_state(&mut self, rank: u32) -> ProcessState {
        self.node.state(rank)
    }
}
