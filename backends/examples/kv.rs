//! A key-value service. Every rank serves the keys that fall to it, and is a client of all.
//!
//! `FABRIC_RANKS=3 cargo run --example kv`. With the argument `lose`, the last server then fails.

use std::collections::HashMap;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Error, Event, Failure, Options, Request, Responder, Transport, run,
};

const KEYS: u64 = 500;

/// A request's tag is its key. One with a payload sets the key, and one with none waits for its value.
#[derive(Default)]
struct Server {
    values: HashMap<u64, Vec<u8>>,
    waiting: HashMap<u64, Vec<Responder>>,
}

impl Server {
    fn serve(&mut self, port: &mut AnyPort, event: Event) -> Result<(), Error> {
        let Event::Request { tag: key, payload, responder, .. } = event else { return Ok(()) };
        self.waiting.entry(key).or_default().push(responder);
        if !payload.is_empty() {
            self.values.insert(key, payload.to_vec());
        }
        let Some(value) = self.values.get(&key) else { return Ok(()) };
        let mut waiting = self.waiting.remove(&key).into_iter().flatten();
        waiting.try_for_each(|responder| port.respond(responder, value[..].into()))
    }
}

fn rank(port: &mut AnyPort) -> Result<(), Error> {
    let me = u64::from(port.info().address.rank);
    let ranks = u64::from(port.info().ranks);
    let mut server = Server::default();
    let mut serve = |port: &mut AnyPort, event| server.serve(port, event);
    let owner = |key| (key % ranks) as u32;
    let value = |key| format!("the value of key {key}");

    for key in me * KEYS..(me + 1) * KEYS {
        port.call_with(owner(key), Request::new(value(key).as_str()).tag(key), &mut serve)??;
    }
    // The next rank may not have set its keys yet. Their servers then answer when it has.
    for key in (me + 1) % ranks * KEYS..((me + 1) % ranks + 1) * KEYS {
        let answer = port.call_with(owner(key), Request::new(()).tag(key), &mut serve)??;
        assert_eq!(*answer, *value(key).as_bytes());
    }
    let unset = Request::new(()).tag(u64::MAX).deadline(Duration::from_millis(20));
    assert_eq!(port.call_with(owner(u64::MAX), unset, &mut serve)?.err(), Some(Failure::Deadline));
    port.finish_with(&mut serve)?;
    println!("rank {me}: {KEYS} values were right, and a key with none timed out");

    if std::env::args().any(|argument| argument == "lose") {
        port.begin()?;
        if me + 1 == ranks {
            return Err(Error::Usage("the server has crashed".into()));
        }
        let asked = port.call_with(owner(ranks - 1), Request::new(()).tag(u64::MAX), &mut serve);
        if let Err(Error::PeerLost { peer, .. }) = &asked {
            println!("rank {me}: the server at {peer} is lost");
        }
        asked??;
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    let mut options = Options::default();
    options.config.peer_timeout = Duration::from_secs(2);
    run(&options, rank).map(drop)
}
