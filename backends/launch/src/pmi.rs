//! Version 1 of the Process Management Interface: lines of `key=value` words on a socket.
//!
//! Hydra, Flux and Slurm's `pmi2` serve it. So does the [`starter`](crate::starter) of ranks that are started here.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use crate::directory::{CANNOT_START, Directory, Ending, Joined, join_timeout, not_joined};
use crate::environment::Place;

/// The name of the starter's key space, by which a rank knows that it talks to one.
pub(crate) const STARTER_SPACE: &str = "fabric-starter";

/// Servers take values of up to 1,024 characters, with their end.
const PIECE_BYTES: usize = 900;

pub(crate) fn word<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

pub(crate) struct Client {
    socket: BufReader<UnixStream>,
    space: String,
    rank: u32,
    /// Whether a rank serves it, which a debugger may hold.
    pub(crate) is_to_rank: bool,
    /// A late reply would then be taken for that to the next command. The socket stays open, or Hydra would kill this rank
    /// before it has said why it fails.
    has_timed_out: bool,
}

#[allow(unsafe_code)]
pub(crate) fn join(fd: i32, mut place: Place) -> Result<Joined, String> {
    // SAFETY: the launcher left the descriptor open, and it is only duplicated. A stale number fails.
    let socket = unsafe { BorrowedFd::borrow_raw(fd.max(0)) }.try_clone_to_owned();
    let socket =
        socket.map_err(|error| format!("PMI_FD is {fd}, which cannot be used: {error}"))?;
    let mut client = Client::new(socket.into(), place.rank)?;
    if !client.is_to_starter() {
        let bounded = client.socket.get_ref().set_read_timeout(Some(join_timeout()?));
        bounded.map_err(|error| format!("PMI_FD is {fd}, which cannot be used: {error}"))?;
    }
    // Not every launcher's variables say which ranks share a node.
    if place.ranks_on_node == 1
        && std::env::var_os("FABRIC_RANKS_ON_NODE").is_none()
        && let Ok(mapping) = client.get("PMI_process_mapping")
    {
        place = place_in(&mapping, place).unwrap_or(place);
    }
    Ok(Joined::new(place, client))
}

/// Reads a mapping such as `(vector,(0,2,4))`: from node 0 on, 2 nodes get 4 ranks each. It repeats as needed.
fn place_in(mapping: &str, place: Place) -> Option<Place> {
    let numbers =
        mapping.strip_prefix("(vector,")?.split(['(', ')', ',']).filter(|n| !n.is_empty());
    let numbers: Vec<usize> = numbers.map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let block = |&[first, nodes, each]: &[usize; 3]| {
        (first..first + nodes).flat_map(move |node| std::iter::repeat_n(node, each))
    };
    let nodes = numbers.as_chunks().0.iter().flat_map(block).cycle();
    let own = nodes.clone().nth(place.rank as usize)?;
    let here = |ranks: u32| nodes.clone().take(ranks as usize).filter(|&node| node == own).count();
    Some(Place {
        rank_on_node: here(place.rank) as u32,
        ranks_on_node: here(place.ranks) as u32,
        ..place
    })
}

impl Client {
    pub(crate) fn new(socket: UnixStream, rank: u32) -> Result<Self, String> {
        let mut client = Self {
            socket: BufReader::new(socket),
            space: String::new(),
            rank,
            is_to_rank: false,
            has_timed_out: false,
        };
        client.call("cmd=init pmi_version=1 pmi_subversion=1")?;
        client.space =
            word(&client.call("cmd=get_my_kvsname")?, "kvsname").unwrap_or_default().into();
        Ok(client)
    }

    fn is_to_starter(&self) -> bool {
        self.space == STARTER_SPACE
    }

    fn call(&mut self, command: &str) -> Result<String, String> {
        if self.has_timed_out {
            return Err(not_joined("a rank", join_timeout()?));
        }
        let mut reply = String::new();
        let sent = self.socket.get_mut().write_all(format!("{command}\n").as_bytes());
        match sent.and_then(|()| self.socket.read_line(&mut reply)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.has_timed_out = true;
                Err(not_joined("a rank", join_timeout()?))
            }
            Err(error) => Err(format!("cannot talk to the launcher: {error}")),
            Ok(0) => Err("the launcher has hung up".into()),
            Ok(_) if word(&reply, "rc").is_none_or(|code| code == "0") => Ok(reply),
            Ok(_) => Err(match word(&reply, "failed_rank") {
                Some(rank) => format!("rank {rank} cannot start"),
                None => format!("the launcher answers `{}`", reply.trim()),
            }),
        }
    }

    fn get(&mut self, key: &str) -> Result<String, String> {
        let reply = self.call(&format!("cmd=get kvsname={} key={key}", self.space))?;
        Ok(word(&reply, "value").filter(|value| !value.is_empty()).ok_or("it is empty")?.into())
    }
}

impl Directory for Client {
    fn has_slow_lookups(&self) -> bool {
        self.is_to_rank
    }

    /// An address record is cut into pieces, and a full stop ends the last.
    fn publish(&mut self, record: &str) -> Result<(), String> {
        for (index, piece) in format!("{record}.").as_bytes().chunks(PIECE_BYTES).enumerate() {
            let space = &self.space;
            let rank = self.rank;
            let piece = String::from_utf8_lossy(piece);
            self.call(&format!("cmd=put kvsname={space} key=fabric-{rank}-{index} value={piece}"))?;
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<(), String> {
        self.call("cmd=barrier_in").map(drop)
    }

    fn lookup(&mut self, rank: u32) -> Result<String, String> {
        let mut record = String::new();
        while !record.ends_with('.') {
            let index = record.len().div_ceil(PIECE_BYTES);
            record += &self.get(&format!("fabric-{rank}-{index}"))?;
        }
        record.pop();
        Ok(record)
    }

    fn tell_failure(&mut self, _: &str) {
        self.leave(Ending::Failed);
    }

    /// Hydra needs the code, and no launcher need answer.
    fn abort(&mut self) {
        let command = format!("cmd=abort exitcode={}\n", CANNOT_START);
        _ = self.socket.get_mut().write_all(command.as_bytes());
    }

    /// Hydra ends the other ranks, a frozen one included, only if one exits with no `finalize`.
    fn leave(&mut self, ending: Ending) {
        match ending {
            Ending::Closed => _ = self.call("cmd=finalize"),
            Ending::Failed if self.is_to_starter() => _ = self.call("cmd=failed"),
            Ending::Erred if self.is_to_starter() => _ = self.call("cmd=failed own=1"),
            Ending::Failed | Ending::Erred => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_mapping_tells_which_ranks_share_a_node() {
        let on_node = |mapping, rank| {
            let place = place_in(mapping, Place { rank, ranks: 7, ..Place::ALONE })?;
            Some([place.rank_on_node, place.ranks_on_node])
        };
        assert_eq!(on_node("(vector,(0,1,1))", 4), Some([4, 7]));
        assert_eq!(on_node("(vector,(0,2,2),(2,1,3))", 5), Some([1, 3]));
        assert_eq!(on_node("(vector,(0,2,1))", 5), Some([2, 3]));
        assert_eq!(on_node("(vector,(0,0,0))", 5), None);
    }
}
