//! A job of one node whose launcher names it, but offers no directory, as plain `srun` does.
//!
//! Rank 0 then serves PMI itself, as the [`starter`](crate::starter) would. It listens on an abstract socket that has the job's
//! name, until every rank has called. Both ends check that the other is the same user.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Place;
use crate::directory::{Joined, join_timeout, not_joined};
use crate::pmi::Client;
use crate::starter::Server;

const BETWEEN_CALLS: Duration = Duration::from_millis(1);

/// Whether the other end of the socket is a process of this user's.
pub fn is_same_user(socket: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(socket)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

fn serve(address: &SocketAddr, ranks: u32) -> io::Result<()> {
    let listener = UnixListener::bind_addr(address)?;
    let server = Arc::new(Server::unsupervised(ranks));
    let accept = move || {
        let calls = listener.incoming().map_while(Result::ok).filter(is_same_user);
        for socket in calls.take(ranks as usize) {
            let server = server.clone();
            _ = std::thread::Builder::new().spawn(move || server.serve_caller(socket));
        }
    };
    std::thread::Builder::new().spawn(accept).map(drop)
}

pub(crate) fn join(name: &str, place: Place) -> Result<Joined, String> {
    let failed = |error| format!("cannot meet the other ranks of this node: {error}");
    let mut hasher = DefaultHasher::new();
    (name, rustix::process::geteuid().as_raw()).hash(&mut hasher);
    let address = SocketAddr::from_abstract_name(format!("fabric-job/{:x}", hasher.finish()));
    let address = address.map_err(failed)?;
    if place.rank == 0 {
        serve(&address, place.ranks).map_err(failed)?;
    }
    let timeout = join_timeout()?;
    let start = Instant::now();
    let mut socket = loop {
        match UnixStream::connect_addr(&address) {
            Ok(socket) if is_same_user(&socket) => break socket,
            _ if start.elapsed() > timeout => return Err(not_joined("rank 0", timeout)),
            _ => std::thread::sleep(BETWEEN_CALLS),
        }
    };
    socket.set_read_timeout(Some(timeout)).map_err(failed)?;
    socket.write_all(format!("{}\n", place.rank).as_bytes()).map_err(failed)?;
    let mut client = Client::new(socket, place.rank)?;
    client.is_to_rank = true;
    Ok(Joined::new(place, client))
}
