//! How a back end from another crate comes to be opened.

use std::path::PathBuf;

use crate::{Capabilities, Config, Error, Fabric, Fault, Identity, ProcessState, Strategy};

/// A back end that `fabric-backends` does not know. A program adds it with `Backend::plug_in`.
///
/// Its ranks are processes. They are started, and find each other, as those of the built-in fabrics do.
pub trait Plugin: 'static {
    /// What `FABRIC_BACKEND` and `--backend` call it: lower-case letters, digits and hyphens.
    const NAME: &'static str;

    /// One port's endpoint. [`OverPackets`](crate::OverPackets) is the quickest to make.
    type Endpoint: Fabric + 'static;

    /// Loads the library that it needs, if any. The error says why the back end cannot be used on this machine.
    fn load() -> Result<Option<Library>, Error> {
        Ok(None)
    }

    /// The strategies that it has with the provider of `config`, the default first. Unless this is overridden, a back
    /// end has [`Strategy::Announce`], and refuses to be given a provider.
    fn strategies(config: &Config) -> Result<Vec<Strategy>, Error> {
        match &config.provider {
            None => Ok(vec![Strategy::Announce]),
            Some(name) => {
                Err(Error::Config(format!("the {} back end has no provider `{name}`", Self::NAME)))
            }
        }
    }

    /// Makes an endpoint for each of this rank's [`Config::ports`]. Every rank calls [`Joining::exchange`] once in here.
    fn open(job: &mut dyn Joining, config: &Config) -> Result<Vec<Self::Endpoint>, Error>;
}

/// A fabric library that has been loaded.
#[derive(Clone, Debug)]
pub struct Library {
    /// Its name and version.
    pub name: String,
    /// Where it came from.
    pub file: PathBuf,
}

/// A job whose ranks do not have each other's addresses yet.
pub trait Joining {
    /// This rank.
    fn identity(&self) -> Identity;

    /// Publishes the address of each of this rank's ports, and waits until all ranks have. Returns a seat for each port.
    fn exchange(&mut self, addresses: &[Vec<u8>]) -> Result<Vec<Seat>, Error>;
}

/// A port's place in its job.
#[non_exhaustive]
pub struct Seat {
    /// Who the port is, and its strategy. The rest promises the least, and a back end changes what it does better.
    pub capabilities: Capabilities,
    /// The other ports.
    pub peers: Box<dyn AddressBook>,
}

impl Seat {
    #[doc(hidden)]
    pub fn new(capabilities: Capabilities, peers: Box<dyn AddressBook>) -> Self {
        Self { capabilities, peers }
    }
}

/// What the launcher and the kernel know of a job's ports.
pub trait AddressBook: Send {
    /// The address that a port has published, or `None` while that is being looked up. Ask once it is needed, and keep it.
    fn address(&mut self, peer: u32) -> Result<Option<Vec<u8>>, Fault>;

    /// The answer for [`Fabric::process_state`], which lets a job see at once that a rank of this node has died.
    fn process_state(&mut self, rank: u32) -> ProcessState;
}
