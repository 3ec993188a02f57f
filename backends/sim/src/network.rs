//! Messages on their way, the mischief that they meet, and whose turn is next. Times are in nanoseconds.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::time::Duration;

use fabric_contract::{EAGER_BYTES, LARGEST_EAGER_BYTES, Lane, Post, Pull, RemoteSupport, Support};
use fastrand::Rng;

/// A simulated run. Start from [`Simulation::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Simulation {
    /// Decides everything: how much the network reorders, delays and refuses, how slow first contact is,
    /// which ports are slow, and who runs next. The same build replays the same run from it.
    pub seed: u64,
    /// Makes the network fast and fair instead. Default: no.
    pub calm: bool,
    /// The ranks on each node, which are consecutive. Collectives and mailboxes make use of that. Default: 1.
    pub ranks_on_node: u32,
    /// A rank that dies without a word, and when. Default: none.
    pub kill: Option<(u32, Duration)>,
    /// More ranks that die, each once the job has sent so many [messages](Statistics::messages). Default: none.
    pub kills_by_count: Vec<(u32, u64)>,
    /// A rank that is frozen, and when. It then goes on. Default: none.
    pub freeze: Option<(u32, Range<Duration>)>,
    /// A rank that is slow, and how long each of its polls takes at most. Default: none.
    pub slow: Option<(u32, Duration)>,
    /// The number, counting from 0 over the whole job, of a message that has one bit flipped. Default: none.
    pub flip: Option<u64>,
    /// Ports that are still running after this much virtual time fail as deadlocked. Default: 10 minutes.
    pub time_limit: Duration,
}

impl Simulation {
    /// A run in which no rank dies, and no message is damaged.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            calm: false,
            ranks_on_node: 1,
            kill: None,
            kills_by_count: Vec::new(),
            freeze: None,
            slow: None,
            flip: None,
            time_limit: Duration::from_secs(600),
        }
    }
}

/// What a simulated run came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The virtual time until the last port ended.
    pub elapsed: Duration,
    /// The packets and payloads that were sent, the protocol's own included.
    pub messages: u64,
    /// Those among them that went from one node to another, and their bytes.
    pub messages_between_nodes: u64,
    /// See [`messages_between_nodes`](Self::messages_between_nodes).
    pub bytes_between_nodes: u64,
    /// The bytes that landed straight in the slices of receives, with no copy from a port's memory.
    pub uncopied_bytes: u64,
    /// The bytes that left straight from the slices of sends.
    pub lent_bytes: u64,
    /// The most bytes that were on their way to one port unasked.
    pub most_unasked_bytes: usize,
    /// A hash of when each message left, between whom, and how long it was.
    pub digest: u64,
}

/// How a seed makes the network behave. Each seed takes its own mix, so that extremes meet.
pub(crate) struct Weather {
    latency: u64,
    /// One message in 16 takes up to this much longer.
    straggle: u64,
    first_contact: u64,
    /// In 256ths: posts that are refused, and packets whose send completes later.
    refusals: u8,
    lingering: u8,
    pub(crate) wakes: bool,
    pub(crate) most_unexpected: Option<usize>,
    pub(crate) eager_bytes: usize,
    pub(crate) pull: Pull,
    pub(crate) remote: RemoteSupport,
    pub(crate) registers_packets: bool,
}

pub(crate) enum Message {
    Data {
        from: u32,
        post: Post,
        bytes: Vec<u8>,
    },
    /// A send of the receiving port has ended.
    Sent(u32),
    /// An access of the receiving port takes effect now.
    Access {
        op: u32,
        peer: u32,
    },
}

/// Why a port gives up its turn.
#[derive(Clone, Copy)]
pub(crate) enum Pause {
    Poll,
    /// Until a ring, an arrival if those wake, or this timeout.
    Wait(Duration),
    Sleep(Duration),
}

#[derive(Default)]
struct Port {
    /// By time of arrival, and then of sending.
    mail: BTreeMap<(u64, u64), Message>,
    /// When the way to each peer opens.
    contacts: HashMap<u32, u64>,
    poll_cost: u64,
    /// When the port runs next.
    turn: Option<u64>,
    asleep: bool,
    rung: bool,
    /// Packets that were sent here and have met no buffer, and their bytes.
    unasked: (usize, usize),
}

pub(crate) struct Network {
    simulation: Simulation,
    pub(crate) weather: Weather,
    ports_a_rank: u32,
    ports: Vec<Port>,
    /// Each port's turn, among turns that were moved since.
    turns: BinaryHeap<Reverse<(u64, u32)>>,
    now: u64,
    random: Rng,
    mailed: u64,
    statistics: Statistics,
    digest: DefaultHasher,
}

/// Up to `most`, with every order of magnitude alike.
fn any_scale(random: &mut Rng, most: u64) -> u64 {
    most >> random.u32(..=most.ilog2())
}

impl Network {
    pub(crate) fn new(simulation: &Simulation, ranks: u32, ports_a_rank: u32) -> Self {
        let mut random = Rng::with_seed(simulation.seed);
        let count = ranks * ports_a_rank;
        let wild = !simulation.calm;
        let mut up_to = |most| if wild { any_scale(&mut random, most) } else { 1 };
        let weather = Weather {
            latency: 500 + up_to(100_000),
            straggle: up_to(10_000_000),
            first_contact: up_to(50_000_000),
            refusals: up_to(160) as u8 - 1,
            lingering: (up_to(256) - 1) as u8,
            wakes: up_to(2) == 1,
            most_unexpected: (up_to(2) == 2).then(|| count as usize * (4 + up_to(32) as usize)),
            pull: match if wild { simulation.seed % 4 } else { 0 } {
                0 => Pull::Read,
                1 => Pull::Rendezvous { buffered_bytes: 0 },
                2 => Pull::Rendezvous { buffered_bytes: 64 << 10 },
                _ => Pull::Never,
            },
            remote: match if wild { simulation.seed % 3 } else { 0 } {
                0 => RemoteSupport::all(Support::Direct),
                1 => RemoteSupport::all(Support::Emulated),
                _ => RemoteSupport {
                    atomics: Support::Emulated,
                    ..RemoteSupport::all(Support::Assisted)
                },
            },
            eager_bytes: match up_to(2) {
                1 if wild && simulation.seed % 5 == 4 => LARGEST_EAGER_BYTES,
                1 => EAGER_BYTES,
                _ => EAGER_BYTES / 4,
            },
            registers_packets: up_to(2) == 2,
        };
        let slowest = up_to(2_000_000);
        let slowness = |port: u32| match simulation.slow {
            Some((rank, time)) if rank == port / ports_a_rank => time.as_nanos() as u64,
            _ => 0,
        };
        let port = |port| Port {
            poll_cost: 200 + slowness(port) + if random.u8(..4) == 0 { slowest } else { 0 },
            turn: Some(0),
            ..Port::default()
        };
        Self {
            simulation: simulation.clone(),
            weather,
            ports_a_rank,
            ports: (0..count).map(port).collect(),
            turns: (0..count).map(|port| Reverse((0, port))).collect(),
            now: 0,
            random,
            mailed: 0,
            statistics: Statistics::default(),
            digest: DefaultHasher::new(),
        }
    }

    pub(crate) fn now(&self) -> Duration {
        Duration::from_nanos(self.now)
    }

    pub(crate) fn statistics(&self) -> Statistics {
        Statistics { elapsed: self.now(), digest: self.digest.finish(), ..self.statistics }
    }

    /// Fails if the port is dead, or the time is up.
    pub(crate) fn check(&self, me: u32) -> Result<(), String> {
        if self.is_killed(me) {
            return Err("the simulation has killed this rank".into());
        }
        self.deadlock().map_or(Ok(()), Err)
    }

    pub(crate) fn is_killed(&self, port: u32) -> bool {
        let own = port / self.ports_a_rank;
        let Simulation { kill, kills_by_count, .. } = &self.simulation;
        kill.is_some_and(|(rank, at)| rank == own && at <= self.now())
            || kills_by_count
                .iter()
                .any(|&(rank, count)| rank == own && count <= self.statistics.messages)
    }

    /// Says so if the time is up.
    pub(crate) fn deadlock(&self) -> Option<String> {
        let Simulation { seed, time_limit, .. } = self.simulation;
        (self.now() > time_limit).then(|| {
            format!("seed {seed} is deadlocked: it still runs after {time_limit:?} of virtual time")
        })
    }

    pub(crate) fn refuses(&mut self) -> bool {
        self.random.u8(..) < self.weather.refusals
    }

    /// Sends bytes, and returns whether a completion follows. That of a payload waits for its receive.
    pub(crate) fn send(
        &mut self,
        from: u32,
        post: Post,
        mut bytes: Vec<u8>,
    ) -> Result<bool, String> {
        let to = post.peer.unwrap_or(from);
        let is_packet = post.lane == Lane::Packet;
        self.carry(from, to, &mut bytes);
        let is_buffered = self.is_buffered(post, bytes.len());
        if is_packet {
            let (packets, unasked_bytes) = &mut self.ports[to as usize].unasked;
            *packets += 1;
            *unasked_bytes += bytes.len();
            self.statistics.most_unasked_bytes =
                self.statistics.most_unasked_bytes.max(*unasked_bytes);
            if self.weather.most_unexpected.is_some_and(|most| *packets > most) {
                return Err(format!("port {to} was sent more packets than its fabric holds"));
            }
        }
        let opening = self.now + self.random.u64(..=self.weather.first_contact);
        let start = self.now.max(*self.ports[from as usize].contacts.entry(to).or_insert(opening));
        // A byte takes a tenth of a nanosecond.
        self.mail(to, start + bytes.len() as u64 / 10, Message::Data { from, post, bytes });
        let lingers = is_buffered && self.random.u8(..) < self.weather.lingering;
        if lingers {
            self.mail(from, start, Message::Sent(post.op));
        }
        Ok(lingers || !is_buffered)
    }

    /// Whether a send ends without waiting for its receive.
    fn is_buffered(&self, post: Post, len: usize) -> bool {
        match self.weather.pull {
            Pull::Rendezvous { buffered_bytes } if post.lane == Lane::Ahead => {
                len <= buffered_bytes
            }
            _ => post.lane == Lane::Packet,
        }
    }

    /// Counts a message, and damages it if it is the one.
    pub(crate) fn carry(&mut self, from: u32, to: u32, bytes: &mut [u8]) {
        if self.simulation.flip == Some(self.statistics.messages) && !bytes.is_empty() {
            let bit = self.random.usize(..8 * bytes.len());
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
        self.statistics.messages += 1;
        let ports_on_node = self.ports_a_rank * self.simulation.ranks_on_node;
        if from / ports_on_node != to / ports_on_node {
            self.statistics.messages_between_nodes += 1;
            self.statistics.bytes_between_nodes += bytes.len() as u64;
        }
        (self.now, from, to, bytes.len()).hash(&mut self.digest);
    }

    /// Starts an access of `len` bytes by `me`.
    pub(crate) fn access(&mut self, me: u32, post: Post, len: usize) {
        let peer = post.peer.unwrap_or(me);
        self.mail(me, self.now + len as u64 / 10, Message::Access { op: post.op, peer });
    }

    fn mail(&mut self, to: u32, start: u64, message: Message) {
        let Weather { latency, straggle, .. } = self.weather;
        let late = if self.random.u8(..16) == 0 { self.random.u64(..=straggle) } else { 0 };
        let arrival = start + self.random.u64(latency..=2 * latency) + late;
        self.mailed += 1;
        self.ports[to as usize].mail.insert((arrival, self.mailed), message);
        if self.weather.wakes {
            self.rouse(to, arrival);
        }
    }

    /// The next message that has reached `me`.
    pub(crate) fn arrival(&mut self, me: u32) -> Option<Message> {
        let first = self.ports[me as usize].mail.first_entry()?;
        (first.key().0 <= self.now).then(|| first.remove())
    }

    /// Counts bytes that have been written into memory of this kind.
    pub(crate) fn count_landing(&mut self, is_registered: bool, len: usize) {
        self.statistics.uncopied_bytes += if is_registered { 0 } else { len as u64 };
    }

    pub(crate) fn count_loan(&mut self, len: usize) {
        self.statistics.lent_bytes += len as u64;
    }

    /// A message has met its buffer at `me`.
    pub(crate) fn landed(&mut self, me: u32, from: u32, post: Post, len: usize) {
        let (packets, bytes) = &mut self.ports[me as usize].unasked;
        match post.lane {
            Lane::Packet => (*packets, *bytes) = (*packets - 1, *bytes - len),
            _ if self.is_buffered(post, len) => {}
            _ => self.mail(from, self.now, Message::Sent(post.op)),
        }
    }

    fn schedule(&mut self, port: u32, mut turn: u64) {
        if let Some((rank, frozen)) = &self.simulation.freeze
            && *rank == port / self.ports_a_rank
            && frozen.contains(&Duration::from_nanos(turn))
        {
            turn = frozen.end.as_nanos() as u64;
        }
        self.ports[port as usize].turn = Some(turn);
        self.turns.push(Reverse((turn, port)));
    }

    fn rouse(&mut self, port: u32, at: u64) {
        let Port { asleep, turn, .. } = self.ports[port as usize];
        if asleep && turn.is_some_and(|turn| at < turn) {
            self.schedule(port, at);
        }
    }

    pub(crate) fn ring(&mut self, port: u32) {
        self.ports[port as usize].rung = true;
        self.rouse(port, self.now);
    }

    /// Gives `me` its next turn.
    pub(crate) fn pause(&mut self, me: u32, pause: Pause) {
        // A dead port reads no mail, so mail must not keep it awake.
        let wakes = self.weather.wakes && self.check(me).is_ok();
        let port = &mut self.ports[me as usize];
        let after = |time: Duration| self.now.saturating_add(time.as_nanos().min(1 << 62) as u64);
        port.asleep = matches!(pause, Pause::Wait(_)) && !std::mem::take(&mut port.rung);
        let turn = match pause {
            Pause::Wait(timeout) if port.asleep => {
                let mail = port.mail.keys().next().filter(|_| wakes).map_or(u64::MAX, |key| key.0);
                mail.clamp(self.now, after(timeout))
            }
            Pause::Sleep(duration) => after(duration),
            _ => self.now + self.random.u64(1..=port.poll_cost),
        };
        self.schedule(me, turn);
    }

    pub(crate) fn skip(&mut self) {
        self.now += 1_000_000;
    }

    /// Moves the clock on to the next turn, and returns its port.
    pub(crate) fn next_turn(&mut self) -> Option<u32> {
        loop {
            let Reverse((at, port)) = self.turns.pop()?;
            if self.ports[port as usize].turn.take_if(|turn| *turn == at).is_some() {
                self.now = self.now.max(at);
                return Some(port);
            }
        }
    }
}
