//! How a connection starts: the client sends a [`Hello`], and the server a [`Welcome`].
//!
//! Until the secret has been checked, a caller gets no memory, no place among the clients, and no word about the server.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use fabric_transport::{Address, Error};

/// How long either end waits for the other's next word, until the connection is open.
pub(super) const GREETING_TIME: Duration = Duration::from_secs(30);

/// Its last byte is the version of this protocol, of the frames and of typed calls.
const MAGIC: [u8; 8] = *b"fabric\0\x03";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    magic: [u8; 8],
    secret: [u8; 16],
}

impl Hello {
    pub(super) fn new(secret: u128) -> Self {
        Self { magic: MAGIC, secret: secret.to_le_bytes() }
    }

    /// The comparison of two numbers takes no longer for a secret that is nearly right.
    pub(super) fn check(&self, secret: u128) -> Result<(), Rejection> {
        if self.magic != MAGIC {
            return Err(Rejection::OtherVersion);
        }
        if u128::from_le_bytes(self.secret) ^ secret == 0 {
            Ok(())
        } else {
            Err(Rejection::WrongSecret)
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Rejection {
    OtherVersion,
    WrongSecret,
    Full { max_clients: usize },
    OutOfFiles,
}

/// What a client learns of its server.
#[derive(Clone, Copy)]
pub(super) struct ServerTerms {
    pub(super) server: Address,
    pub(super) message_bytes: usize,
    /// Whether the offer of a library follows.
    pub(super) has_offer: bool,
}

/// Five little-endian words: a status, and what that status tells.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Welcome([u32; 5]);

const ADMITTED: u32 = 0x0100_fab0;
const OTHER_VERSION: u32 = ADMITTED + 1;
const WRONG_SECRET: u32 = ADMITTED + 2;
const FULL: u32 = ADMITTED + 3;
const OUT_OF_FILES: u32 = ADMITTED + 4;

impl Welcome {
    pub(super) fn new(verdict: Result<ServerTerms, Rejection>) -> Self {
        let words = match verdict {
            Ok(ServerTerms { server, message_bytes, has_offer }) => {
                [ADMITTED, server.rank, server.port, message_bytes as u32, has_offer.into()]
            }
            Err(Rejection::OtherVersion) => [OTHER_VERSION, 0, 0, 0, 0],
            Err(Rejection::OutOfFiles) => [OUT_OF_FILES, 0, 0, 0, 0],
            Err(Rejection::WrongSecret) => [WRONG_SECRET, 0, 0, 0, 0],
            Err(Rejection::Full { max_clients }) => [FULL, max_clients as u32, 0, 0, 0],
        };
        Self(words.map(u32::to_le))
    }

    pub(super) fn terms(self) -> Result<ServerTerms, Error> {
        let refusal = match self.0.map(u32::from_le) {
            [ADMITTED, rank, port, message_bytes, has_offer] => {
                return Ok(ServerTerms {
                    server: Address { rank, port },
                    message_bytes: message_bytes as usize,
                    has_offer: has_offer != 0,
                });
            }
            [WRONG_SECRET, ..] => {
                "its address has another secret. Has it been started again?".into()
            }
            [FULL, max_clients, ..] => format!(
                "it has all the clients that `Listening::max_clients` = {max_clients} allows"
            ),
            [OUT_OF_FILES, ..] => {
                "its limit on open files, `ulimit -Hn`, allows no more clients on a library".into()
            }
            _ => "it speaks another version of the protocol".into(),
        };
        Err(Error::Config(format!("the server has refused the connection: {refusal}")))
    }
}
