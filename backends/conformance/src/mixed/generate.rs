//! Making a program from a seed.

use fastrand::Rng;
use strum::VariantArray;

use super::collective::Algorithm;
use super::{Burst, Call, CollectiveCall, MAILBOXES, Manner, Program};

const STEPS: usize = 40;
/// A heavy step moves up to this much, which is three times what a receiver of ordered messages buffers.
const HEAVY_WORDS: usize = 1 << 20;
/// Any other stays near the largest payload that travels in packets.
const LIGHT_WORDS: usize = 1 << 13;
const HEAVY_ONE_IN: u32 = 16;

/// A call, and the member that makes it.
type Step = Vec<(usize, Call)>;

struct Generator {
    random: Rng,
    members: usize,
    program: Program,
    next_id: u64,
    /// Chains of steps that end what has been started. Each is in reverse order.
    open: Vec<Vec<Step>>,
    /// What each member must have had so far: events for its handler, items of each mailbox, and additions to its counter.
    handled: Vec<usize>,
    mailed: [Vec<u64>; MAILBOXES],
    added: Vec<u64>,
}

pub fn generate(seed: u64, members: usize) -> Program {
    let mut random = Rng::with_seed(seed);
    let mut groups = vec![Vec::from_iter(0..members); 4];
    for group in &mut groups[1..] {
        random.shuffle(group);
        group.truncate(random.usize(1..=members));
    }
    let mut generator = Generator {
        random,
        members,
        program: Program { groups, window_words: 1, calls: vec![Vec::new(); members] },
        next_id: 0,
        open: Vec::new(),
        handled: vec![0; members],
        mailed: std::array::from_fn(|_| vec![0; members]),
        added: vec![0; members],
    };
    (0..STEPS).for_each(|_| generator.add_step());
    generator.end_everything();
    generator.program
}

impl Generator {
    fn add_step(&mut self) {
        let from = self.member();
        let to = self.member();
        match self.random.u32(..20) {
            0..4 if !self.open.is_empty() => self.go_on_with_a_chain(),
            0..8 => self.ordered_messages(from, to),
            8..12 => self.collective(),
            12..15 => self.mail(from, to),
            15..17 => self.events(from, to),
            17..19 => self.remote_memory(from, to),
            _ => {
                let micros = self.spread(3000) as u64;
                self.emit(vec![(from, Call::Compute { micros })]);
            }
        }
    }

    fn end_everything(&mut self) {
        while !self.open.is_empty() {
            self.go_on_with_a_chain();
        }
        (0..MAILBOXES).for_each(|mailbox| self.quiesce(mailbox));
        self.emit(self.everyone(|_| Call::QuiesceLookup));
        self.emit(self.everyone(|member| Call::CheckCounter { total: self.added[member] }));
        self.end_phase();
    }

    fn emit(&mut self, step: Step) {
        step.into_iter().for_each(|(member, call)| self.program.calls[member].push(call));
    }

    /// Emits the first of these steps, and leaves the others for later.
    fn start_chain(&mut self, mut steps: Vec<Step>) {
        self.emit(steps.remove(0));
        steps.reverse();
        self.open.push(steps);
    }

    fn go_on_with_a_chain(&mut self) {
        let chain = self.random.usize(..self.open.len());
        let step = self.open[chain].pop().expect("an open chain has a step");
        self.open.retain(|chain| !chain.is_empty());
        self.emit(step);
    }

    fn everyone(&self, call: impl Fn(usize) -> Call) -> Step {
        (0..self.members).map(|member| (member, call(member))).collect()
    }

    fn member(&mut self) -> usize {
        self.random.usize(..self.members)
    }

    /// A number up to `most`, of which each order of magnitude is as likely.
    fn spread(&mut self, most: usize) -> usize {
        self.random.usize(..=most) >> self.random.u32(..=most.max(1).ilog2())
    }

    /// The words that a step moves.
    fn volume(&mut self) -> usize {
        if self.random.u32(..HEAVY_ONE_IN) == 0 {
            self.random.usize(..=HEAVY_WORDS)
        } else {
            self.spread(LIGHT_WORDS)
        }
    }

    fn burst(&mut self) -> Burst {
        let volume = self.volume();
        let words = self.spread(volume);
        self.next_id += 1;
        // A message costs its receiver something beyond its words.
        Burst { id: self.next_id, count: (volume / (words + 32)).max(1), words }
    }

    fn end(&mut self, member: usize, id: u64) -> (usize, Call) {
        let manner = [Manner::Wait, Manner::WithHandler, Manner::Test][self.random.usize(..3)];
        (member, Call::End { id, manner })
    }

    fn ordered_messages(&mut self, from: usize, to: usize) {
        let burst = self.burst();
        let send = (from, Call::Send { to, burst });
        let receive = (to, Call::Receive { from, burst });
        let start_send = (from, Call::StartSend { to, burst });
        let start_receive = (to, Call::StartReceive { from, burst });
        let sender_ends = self.end(from, burst.id);
        let receiver_ends = self.end(to, burst.id);
        match self.random.u32(..5) {
            0 if from != to => self.emit(vec![send, receive]),
            0 | 1 => self.start_chain(vec![vec![start_send], vec![receive], vec![sender_ends]]),
            2 => self.start_chain(vec![vec![start_receive], vec![send], vec![receiver_ends]]),
            3 => self.start_chain(vec![
                vec![start_send],
                vec![start_receive],
                vec![sender_ends],
                vec![receiver_ends],
            ]),
            _ => self.emit(self.everyone(|_| Call::Shift { distance: to, burst })),
        }
    }

    fn collective_call(&mut self, algorithm: Algorithm, group: usize) -> CollectiveCall {
        let size = self.program.groups[group].len();
        self.next_id += 1;
        let root = self.random.usize(..size);
        CollectiveCall { id: self.next_id, algorithm, group, size, root, words: self.volume() / 2 }
    }

    fn collective(&mut self) {
        let algorithm = Algorithm::VARIANTS[self.random.usize(..Algorithm::VARIANTS.len())];
        // Half are over the whole job.
        let group = self.random.usize(..6).saturating_sub(2);
        let call = self.collective_call(algorithm, group);
        let members = self.program.groups[group].clone();
        if self.random.bool() {
            return self
                .emit(members.iter().map(|&member| (member, Call::Collective(call))).collect());
        }
        let mut steps =
            vec![members.iter().map(|&member| (member, Call::StartCollective(call))).collect()];
        steps.extend(members.iter().map(|&member| vec![self.end(member, call.id)]));
        self.start_chain(steps);
    }

    fn mail(&mut self, from: usize, to: usize) {
        let mailbox = self.random.usize(..MAILBOXES);
        let items = self.volume() as u64;
        match self.random.u32(..8) {
            0 => self.quiesce(mailbox),
            1 => self.emit(vec![(from, Call::PollMailbox(mailbox))]),
            2 => self.emit(self.everyone(|_| Call::QuiesceLookup)),
            3 => self.emit(vec![(from, Call::Ask { to, keys: items / 4 })]),
            _ => {
                let hops = self.random.usize(..3);
                (0..=hops).for_each(|hop| self.mailed[mailbox][(to + hop) % self.members] += items);
                self.emit(vec![(from, Call::Mail { mailbox, to, items, hops: hops as u64 })]);
            }
        }
    }

    fn quiesce(&mut self, mailbox: usize) {
        self.emit(
            self.everyone(|member| Call::Quiesce {
                mailbox,
                handled: self.mailed[mailbox][member],
            }),
        );
    }

    fn end_phase(&mut self) {
        self.emit(self.everyone(|member| Call::EndPhase { handled: self.handled[member] }));
    }

    /// Requests and deliveries need their receiver's handler, which it runs in one of three ways.
    fn events(&mut self, from: usize, to: usize) {
        let mut burst = self.burst();
        let is_request = self.random.bool();
        if is_request {
            burst.count = burst.count.min(100);
        }
        self.handled[to] += burst.count;
        self.emit(vec![(
            from,
            if is_request { Call::Request { to, burst } } else { Call::Deliver { to, burst } },
        )]);
        match self.random.u32(..3) {
            0 => self.emit(vec![(to, Call::Serve(burst))]),
            1 => self.end_phase(),
            _ => {
                let barrier = self.collective_call(Algorithm::Barrier, 0);
                self.emit(self.everyone(|_| Call::StartCollective(barrier)));
                self.emit(
                    self.everyone(|_| Call::End { id: barrier.id, manner: Manner::WithHandler }),
                );
            }
        }
    }

    fn remote_memory(&mut self, from: usize, to: usize) {
        let burst = self.burst();
        match self.random.u32(..4) {
            0 => self.emit(self.everyone(|_| Call::Publish { owner: to, burst })),
            1 => {
                let times = self.spread(200) as u64;
                self.added[to] += times;
                self.emit(vec![(from, Call::FetchAdd { to, times })]);
            }
            _ => {
                let offset = self.program.window_words;
                self.program.window_words += burst.count * burst.words;
                let barrier = self.collective_call(Algorithm::Barrier, 0);
                let reader = self.member();
                self.start_chain(vec![
                    vec![(from, Call::StartPut { to, offset, burst })],
                    self.everyone(|_| Call::Collective(barrier)),
                    vec![(reader, Call::Get { from: to, offset, burst })],
                ]);
            }
        }
    }
}
