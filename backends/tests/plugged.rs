//! A back end from another crate that goes wrong.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fabric_backends::{Backend, Error, Options, Transport, run};
use fabric_contract::{Config, Fault, Joining, OverPackets, PacketFabric, Plugin};

/// A port that is alone has no thread of its own, so the job has two.
const PORTS: usize = 2;
static INBOXES: [Mutex<VecDeque<Vec<u8>>>; PORTS] = [const { Mutex::new(VecDeque::new()) }; PORTS];
static PANICS: AtomicUsize = AtomicUsize::new(0);

/// A fabric among the ports of one rank, which panics when a port's own thread polls it.
struct Fragile {
    inbox: usize,
    inboxes_of_peers: HashMap<u32, usize>,
}

impl Plugin for Fragile {
    const NAME: &'static str = "fragile";
    type Endpoint = OverPackets<Self>;

    fn open(job: &mut dyn Joining, _: &Config) -> Result<Vec<Self::Endpoint>, Error> {
        let seats = job.exchange(&[vec![0], vec![1]])?;
        let open = |(inbox, seat)| {
            OverPackets::new(Self { inbox, inboxes_of_peers: HashMap::new() }, seat)
        };
        seats.into_iter().enumerate().map(open).collect()
    }
}

impl PacketFabric for Fragile {
    const LONGEST_BYTES: usize = 64 << 10;

    fn connect(&mut self, peer: u32, address: &[u8]) -> Result<(), Fault> {
        self.inboxes_of_peers.insert(peer, address[0].into());
        Ok(())
    }

    fn send(&mut self, peer: u32, packet: &[u8]) -> Result<bool, Fault> {
        INBOXES[self.inboxes_of_peers[&peer]].lock().unwrap().push_back(packet.into());
        Ok(true)
    }

    fn receive(&mut self, room: &mut [u8]) -> Result<Option<usize>, Fault> {
        if thread::current().name() == Some("fabric-keeper") {
            PANICS.fetch_add(1, Ordering::Relaxed);
            panic!("the fabric is broken");
        }
        let packet = INBOXES[self.inbox].lock().unwrap().pop_front();
        Ok(packet.map(|packet| {
            room[..packet.len()].copy_from_slice(&packet);
            packet.len()
        }))
    }
}

#[test]
fn a_panic_on_the_ports_own_thread_fails_the_port() {
    let mut options = Options::default();
    options.backend = Backend::plug_in::<Fragile>().unwrap();
    options.ranks = Some(1);
    options.config.ports = PORTS as u32;
    options.config.progress_thread = true;
    let outcome = run(&options, |port| {
        let started = Instant::now();
        while PANICS.load(Ordering::Relaxed) == 0 {
            assert!(started.elapsed() < Duration::from_secs(30), "no port's own thread has polled");
            thread::sleep(Duration::from_millis(1));
        }
        port.poll(Some(Duration::ZERO)).map(drop)
    });
    let error = outcome.expect_err("the port has failed").to_string();
    assert!(error.contains("the back end has panicked on the port's own thread"), "{error}");
}
