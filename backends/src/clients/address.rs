//! The address of a server, as in `fabric:NAME:SECRET` or `fabric:NAME@10.0.0.1:4242:SECRET`. The secret comes last, so any cut shows.
//!
//! The name is that of an abstract Unix socket, which anyone on the machine can list. The secret is sent only to a socket of the
//! client's own user, or to the network address.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net;
use std::str::FromStr;

use fabric_transport::Error;

const SCHEME: &str = "fabric:";

pub(super) struct ServerAddress {
    name: u64,
    pub(super) secret: u128,
    pub(super) network: Option<SocketAddr>,
}

impl ServerAddress {
    /// One with a random name and secret.
    pub(super) fn new(network: Option<SocketAddr>) -> io::Result<Self> {
        let mut random = [0u128; 2];
        rustix::rand::getrandom(
            bytemuck::bytes_of_mut(&mut random),
            rustix::rand::GetRandomFlags::empty(),
        )?;
        Ok(Self { name: random[0] as u64, secret: random[1], network })
    }

    pub(super) fn local(&self) -> io::Result<net::SocketAddr> {
        net::SocketAddr::from_abstract_name(format!("fabric-server/{:016x}", self.name))
    }
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{:016x}", self.name)?;
        self.network.map_or(Ok(()), |network| write!(f, "@{network}"))?;
        write!(f, ":{:032x}", self.secret)
    }
}

impl FromStr for ServerAddress {
    type Err = Error;

    /// The error leaves the text out, since it may hold most of a secret.
    fn from_str(text: &str) -> Result<Self, Error> {
        let text =
            text.trim_matches(|c: char| c.is_whitespace() || ['\u{feff}', '"', '\''].contains(&c));
        let parse = || {
            let (place, secret) = text.strip_prefix(SCHEME)?.rsplit_once(':')?;
            let (name, network) = place
                .split_once('@')
                .map_or((place, None), |(name, network)| (name, Some(network)));
            (name.len() == 16 && secret.len() == 32).then_some(())?;
            Some(Self {
                name: u64::from_str_radix(name, 16).ok()?,
                secret: u128::from_str_radix(secret, 16).ok()?,
                network: network.map(str::parse).transpose().ok()?,
            })
        };
        let fault = match text {
            "" => "empty",
            _ if text.starts_with(SCHEME) => "cut or damaged",
            _ => "not one that `listen` has returned, which starts with `fabric:`",
        };
        parse().ok_or_else(|| Error::Config(format!("the server's address is {fault}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_back_as_a_file_or_a_shell_holds_it_and_a_cut_one_is_refused() {
        for network in [None, Some("10.0.0.1:4242"), Some("[fd00::1]:7")] {
            let text = ServerAddress::new(network.map(|network| network.parse().unwrap()))
                .unwrap()
                .to_string();
            for held in [text.clone(), format!("\u{feff}{text}\r\n"), format!(" \"{text}\" ")] {
                assert_eq!(held.parse::<ServerAddress>().unwrap().to_string(), text);
            }
            assert!((0..text.len()).all(|len| text[..len].parse::<ServerAddress>().is_err()));
        }
    }
}
