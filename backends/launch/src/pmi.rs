//! Version 1 of the Process Management Interface: lines of `key=value` words on a socket.
//!
//! Hydra and Slurm's `pmi2` serve it. So does [`serve`], for ranks that are started here.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Barrier, Mutex, PoisonError};

use crate::{Directory, Job, Place};

/// Servers take values of up to 1,024 characters, with their end.
const PIECE_BYTES: usize = 900;

fn word<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

struct Client {
    socket: BufReader<UnixStream>,
    space: String,
    rank: u32,
}

#[allow(unsafe_code)]
pub(crate) fn join(fd: i32, place: Place) -> Result<Job, String> {
    // SAFETY: the launcher left the descriptor open, and it is only duplicated. A stale number fails.
    let socket = unsafe { BorrowedFd::borrow_raw(fd.max(0)) }.try_clone_to_owned();
    let socket =
        socket.map_err(|error| format!("PMI_FD is {fd}, which cannot be used: {error}"))?;
    let mut client =
        Client { socket: BufReader::new(socket.into()), space: String::new(), rank: place.rank };
    client.call("cmd=init pmi_version=1 pmi_subversion=1")?;
    client.space = word(&client.call("cmd=get_my_kvsname")?, "kvsname").unwrap_or_default().into();
    Ok(Job::new(place, client))
}

impl Client {
    fn call(&mut self, command: &str) -> Result<String, String> {
        let mut reply = String::new();
        let sent = self.socket.get_mut().write_all(format!("{command}\n").as_bytes());
        match sent.and_then(|()| self.socket.read_line(&mut reply)) {
            Err(error) => Err(format!("cannot talk to the launcher: {error}")),
            Ok(0) => Err("the launcher has hung up".into()),
            Ok(_) if word(&reply, "rc").is_none_or(|code| code == "0") => Ok(reply),
            Ok(_) => Err(format!("the launcher answers `{}`", reply.trim())),
        }
    }
}

impl Directory for Client {
    /// A card is cut into pieces, and a full stop ends the last.
    fn publish(&mut self, card: &str) -> Result<(), String> {
        for (index, piece) in format!("{card}.").as_bytes().chunks(PIECE_BYTES).enumerate() {
            let (space, rank, piece) = (&self.space, self.rank, String::from_utf8_lossy(piece));
            self.call(&format!("cmd=put kvsname={space} key=fabric-{rank}-{index} value={piece}"))?;
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<(), String> {
        self.call("cmd=barrier_in").map(drop)
    }

    fn lookup(&mut self, rank: u32) -> Result<String, String> {
        let mut card = String::new();
        while !card.ends_with('.') {
            let index = card.len().div_ceil(PIECE_BYTES);
            let reply =
                self.call(&format!("cmd=get kvsname={} key=fabric-{rank}-{index}", self.space))?;
            card += word(&reply, "value").filter(|piece| !piece.is_empty()).ok_or("it is empty")?;
        }
        card.pop();
        Ok(card)
    }

    fn leave(&mut self) {
        _ = self.call("cmd=finalize");
    }
}

/// What the ranks of a job that was started here share.
pub(crate) struct Space {
    values: Mutex<HashMap<String, String>>,
    barrier: Barrier,
}

impl Space {
    pub(crate) fn new(ranks: u32) -> Self {
        Self { values: Mutex::default(), barrier: Barrier::new(ranks as usize) }
    }
}

/// Answers one rank, as far as [`Client`] asks, until it hangs up.
pub(crate) fn serve(mut socket: &UnixStream, space: &Space) -> std::io::Result<()> {
    for line in BufReader::new(socket).lines() {
        let line = line?;
        let values = || space.values.lock().unwrap_or_else(PoisonError::into_inner);
        let [command, key, value] =
            ["cmd", "key", "value"].map(|k| word(&line, k).unwrap_or_default());
        let reply = match command {
            "put" => {
                values().insert(key.into(), value.into());
                "rc=0\n".into()
            }
            "get" => {
                values().get(key).map_or("rc=-1\n".into(), |value| format!("rc=0 value={value}\n"))
            }
            "barrier_in" => {
                space.barrier.wait();
                "rc=0\n".into()
            }
            _ => "rc=0 kvsname=job\n".to_owned(),
        };
        socket.write_all(reply.as_bytes())?;
    }
    Ok(())
}
