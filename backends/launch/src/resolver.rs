//! Finding a peer's address on first contact, without blocking the port.
//!
//! A launcher may have to fetch an address from another node, which can take seconds. So a thread asks, and the port
//! keeps its message meanwhile. The port waits a moment for the answer, since a program that sends and then computes
//! would otherwise hold its first message up.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use crate::Job;
use crate::record::Field;

const PATIENCE: Duration = Duration::from_millis(2);

type Found = Result<Vec<u8>, String>;

/// What a resolver looks up.
#[derive(Clone, Copy)]
enum Wanted {
    /// The address of a port, in a job of so many ports a rank.
    Address { ports: u32 },
    /// The process of a rank.
    Process,
}

impl Wanted {
    fn look_up(self, job: &Job, peer: u32) -> Found {
        match self {
            Self::Address { ports } => job.address(peer, ports),
            Self::Process => job.field(peer, Field::Process),
        }
    }
}

struct LookupThread {
    questions: Sender<u32>,
    answers: Receiver<(u32, Found)>,
}

impl LookupThread {
    /// The thread ends when this is dropped.
    fn start(job: Job, wanted: Wanted) -> Result<Self, String> {
        let (questions, asked) = channel();
        let (answered, answers) = channel();
        let look_up = move || {
            asked.iter().try_for_each(|peer| answered.send((peer, wanted.look_up(&job, peer))))
        };
        let thread = std::thread::Builder::new().name("fabric-lookup".into()).spawn(look_up);
        thread.map_err(|error| format!("cannot start a thread to look up addresses: {error}"))?;
        Ok(Self { questions, answers })
    }
}

/// The lookups of one port.
pub struct Resolver {
    job: Job,
    wanted: Wanted,
    thread: Option<LookupThread>,
    /// The peers that have been asked for, and what has been found.
    open: HashMap<u32, Option<Found>>,
}

impl Resolver {
    /// A resolver for a job of `ports` ports a rank.
    pub fn new(job: Job, ports: u32) -> Self {
        Self { job, wanted: Wanted::Address { ports }, thread: None, open: HashMap::new() }
    }

    /// One that finds the process of a rank instead.
    pub(crate) fn of_processes(job: Job) -> Self {
        Self { wanted: Wanted::Process, ..Self::new(job, 1) }
    }

    /// The address of `peer`, or `None` while it is being looked up.
    #[cold]
    pub fn poll(&mut self, peer: u32) -> Result<Option<Vec<u8>>, String> {
        if !self.job.has_slow_lookups {
            return self.wanted.look_up(&self.job, peer).map(Some);
        }
        let thread = match &mut self.thread {
            Some(thread) => thread,
            none => none.insert(LookupThread::start(self.job.clone(), self.wanted)?),
        };
        // Behind other lookups there is no point in waiting.
        let mut patience = if self.open.is_empty() { PATIENCE } else { Duration::ZERO };
        self.open.entry(peer).or_insert_with(|| {
            _ = thread.questions.send(peer);
            None
        });
        while let Ok((peer, found)) = thread.answers.recv_timeout(std::mem::take(&mut patience)) {
            self.open.insert(peer, Some(found));
        }
        if self.open[&peer].is_none() {
            return Ok(None);
        }
        self.open.remove(&peer).flatten().transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Place;
    use crate::directory::{Directory, Joined};

    /// Answers each lookup when the test lets it.
    struct Slow(Receiver<()>);

    impl Directory for Slow {
        fn has_slow_lookups(&self) -> bool {
            true
        }

        fn publish(&mut self, _: &str) -> Result<(), String> {
            Ok(())
        }

        fn fence(&mut self) -> Result<(), String> {
            Ok(())
        }

        fn lookup(&mut self, rank: u32) -> Result<String, String> {
            self.0.recv_timeout(Duration::from_secs(20)).map_err(|error| error.to_string())?;
            Ok(crate::record::write("", "", &[], &[vec![rank as u8]]))
        }
    }

    #[test]
    fn a_slow_lookup_does_not_block_and_its_address_comes_later() {
        let (allow, allowed) = channel();
        let mut resolver = Resolver::new(Job::from(Joined::new(Place::ALONE, Slow(allowed))), 1);
        assert_eq!([resolver.poll(7), resolver.poll(9)], [Ok(None), Ok(None)]);
        for peer in [7, 9] {
            allow.send(()).unwrap();
            let address = std::iter::repeat_with(|| resolver.poll(peer).unwrap()).flatten().next();
            assert_eq!(address, Some(vec![peer as u8]));
        }
    }
}
