//! Two protocol machines against each other, over plain queues and a clock that jumps.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_contract::limits::{OFFERS_TO_PEER, SHORT_OFFERS_TO_PEER};
use fabric_contract::{Capabilities, Fault, Identity, ProcessState};

use super::wire::{Head, Header};
use super::{ChannelIndex, Command, Injection, Injector, Program, Protocol, Target, Transfer};
use crate::waker::Notifier;
use crate::{Buffer, Config, Delivery, Event, Failure, Pool, Request, RequestId, Strategy};

const MAIN: ChannelIndex = 0;

struct Side {
    protocol: Protocol,
    /// The packets on their way here.
    packets: VecDeque<Vec<u8>>,
    /// The payloads on their way here, and the receives that wait for them by tag.
    payloads: VecDeque<Transfer>,
    receives: Vec<(u32, Buffer, Target)>,
}

struct Pair {
    sides: [Side; 2],
    now: Instant,
    /// Whether the latest packet arrives first.
    reorders: bool,
}

impl Pair {
    fn new(config: &Config) -> Self {
        Self::with_bursts(config, 0)
    }

    fn with_bursts(config: &Config, burst_bytes: usize) -> Self {
        let now = Instant::now();
        let sides = [0, 1].map(|rank| {
            let identity =
                Identity { rank, ranks: 2, ranks_on_node: 1, cores_on_node: 2, backend: "queues" };
            let fabric =
                Capabilities { burst_bytes, ..Capabilities::new(identity, Strategy::Announce) };
            let protocol =
                Protocol::new(&fabric, config, Notifier::new(Arc::new(|| ())), now).unwrap();
            Side {
                protocol,
                packets: VecDeque::new(),
                payloads: VecDeque::new(),
                receives: Vec::new(),
            }
        });
        Self { sides, now, reorders: false }
    }

    fn at(&mut self, rank: usize) -> &mut Protocol {
        &mut self.sides[rank].protocol
    }

    /// Puts a side's output on its way.
    fn transmit(&mut self, rank: usize) {
        self.at(rank).handle_nudge().unwrap();
        self.at(rank).retry_packets();
        while let Some(command) = self.at(rank).poll_command() {
            let Command::Receive { tag, buffer, target, .. } = command else {
                panic!("queues cannot be read from afar")
            };
            self.sides[rank].receives.push((tag, buffer, target));
        }
        while let Some(packet) = self.at(rank).poll_packet() {
            self.sides[1 - rank].packets.push_back(packet.page.bytes.clone());
            self.at(rank).handle_packet_sent(packet);
        }
        while let Some(transfer) = self.at(rank).poll_transfer() {
            self.sides[1 - rank].payloads.push_back(transfer);
        }
    }

    /// Hands a side one packet or payload. Returns whether there was any.
    fn receive(&mut self, rank: usize) -> bool {
        let side = &mut self.sides[rank];
        if let Some(packet) =
            if self.reorders { side.packets.pop_back() } else { side.packets.pop_front() }
        {
            let (header, mut records) = Header::open(&packet, false).unwrap();
            assert!(side.protocol.handle_header(header, records.is_empty()));
            while let Some((head, body)) = Head::read(&mut records) {
                side.protocol.handle_record(header.sender, head, body, None).unwrap();
            }
            return true;
        }
        let Some(transfer) = side.payloads.pop_front() else { return false };
        let posted = side.receives.iter().position(|receive| receive.0 == transfer.tag);
        let (tag, mut buffer, target) =
            side.receives.remove(posted.expect("a payload has left before its receive"));
        buffer.set_len(0);
        buffer.extend_from_slice(transfer.payload.pooled().unwrap());
        side.protocol.handle_landed(target, tag, buffer).unwrap();
        self.at(1 - rank).handle_transfer_sent(transfer).unwrap();
        true
    }

    /// Runs both sides until nothing is on its way. Neither program polls.
    fn settle(&mut self) {
        loop {
            (0..2).for_each(|rank| self.transmit(rank));
            if !(self.receive(0) | self.receive(1)) {
                return;
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.sides.iter_mut().for_each(|side| side.protocol.handle_time(self.now).unwrap());
        self.settle();
    }

    /// Polls a side until it has no event left.
    fn events(&mut self, rank: usize) -> Vec<Event> {
        let poll = || {
            self.settle();
            self.at(rank).poll_event(MAIN).unwrap()
        };
        std::iter::from_fn(poll).collect()
    }

    /// Returns whether there was room.
    fn deliver(&mut self, payload: &[u8]) -> bool {
        let has_room = self.at(0).accept_delivery(MAIN, 1, payload.len()).unwrap();
        if has_room {
            self.at(0).deliver(MAIN, 1, &mut Delivery::new(payload), &mut ()).unwrap();
        }
        has_room
    }

    fn request(&mut self, deadline: Option<Instant>) -> RequestId {
        assert!(self.at(0).accept_request(MAIN, 1, 0).unwrap());
        self.at(0).request(MAIN, 1, &mut Request::new(()), deadline, &mut ()).unwrap()
    }

    /// A tick of rank 0, whose peer is on another node.
    fn tick(&mut self) -> Result<(), Fault> {
        self.now = self.at(0).next_tick();
        let now = self.now;
        self.at(0)
            .handle_tick(now, &Program::default(), &mut |_| ProcessState::Elsewhere, None)
            .map(drop)
    }
}

#[test]
fn payloads_of_every_size_arrive_whole_in_whichever_order_their_packets_do() {
    for reorders in [false, true] {
        let mut pair = Pair { reorders, ..Pair::new(&Config::default()) };
        let sent = [0, 8, 3000, 20_000, 40_000, 1 << 20]
            .map(|len| Vec::from_iter((0..len).map(|i| (i % 251) as u8)));
        sent.iter().for_each(|payload| assert!(pair.deliver(payload)));
        let payload_of = |event| match event {
            Event::Delivery { payload, .. } => payload.to_vec(),
            other => panic!("unexpected: {other:?}"),
        };
        let mut arrived: Vec<_> = pair.events(1).into_iter().map(payload_of).collect();
        arrived.sort_by_key(Vec::len);
        assert!(arrived == sent);
    }
}

#[test]
fn a_deep_pipeline_shares_its_announcements_and_has_room_again_once_it_is_shallow() {
    let mut pair = Pair::new(&Config::default());
    let payload = vec![7; 40_000];
    let mut accepted = 0;
    let mut packets = 0;
    while pair.deliver(&payload) {
        accepted += 1;
        while let Some(packet) = pair.at(0).poll_packet() {
            packets += 1;
            pair.sides[1].packets.push_back(packet.page.bytes.clone());
            pair.at(0).handle_packet_sent(packet);
        }
    }
    assert_eq!([accepted, packets], [SHORT_OFFERS_TO_PEER, OFFERS_TO_PEER]);

    while !pair.at(0).has_event(MAIN) {
        assert!(pair.at(0).offers.iter().count() >= OFFERS_TO_PEER);
        pair.settle();
        accepted -= usize::from(pair.at(1).poll_event(MAIN).unwrap().is_some());
    }
    assert!(pair.at(0).offers.iter().count() < OFFERS_TO_PEER);
    assert!(matches!(pair.events(0)[..], [Event::Room { .. }]));
    assert_eq!(pair.events(1).len(), accepted);
}

#[test]
fn an_answer_within_a_burst_needs_no_rendezvous_but_its_request_waits_for_room() {
    let mut pair = Pair::with_bursts(&Config::default(), 100_000);
    for (len, is_offered) in [(100_000, false), (100_001, true)] {
        let sent = Vec::from_iter((0..len).map(|i| (i % 251) as u8));
        assert!(pair.at(0).accept_request(MAIN, 1, len).unwrap());
        pair.at(0).request(MAIN, 1, &mut Request::new(&sent[..]), None, &mut ()).unwrap();
        assert!(!pair.at(0).offers.is_empty());
        let Some(Event::Request { responder, mut payload, .. }) = pair.events(1).pop() else {
            panic!("no request has come")
        };
        pair.at(1).respond(responder.ticket, &mut payload, &mut ()).unwrap().unwrap();
        assert_eq!(!pair.at(1).offers.is_empty(), is_offered);
        assert!(
            matches!(&pair.events(0)[..], [Event::Response { result: Ok(answer), .. }] if **answer == sent)
        );
    }
}

#[test]
fn a_sender_is_refused_within_the_budget_and_has_room_once_the_receiver_polls() {
    let config = Config::default();
    let mut pair = Pair::new(&config);
    let mut sent = 0;
    while pair.deliver(&[0; 1000]) {
        pair.settle();
        sent += 1;
    }
    assert!(sent * 1000 < config.unasked_bytes && pair.events(0).is_empty());
    assert_eq!(pair.events(1).len(), sent);
    assert!(matches!(pair.events(0)[..], [Event::Room { .. }]));
    assert!(pair.deliver(&[0; 1000]));
}

#[test]
fn a_phase_ends_only_once_its_delivery_has_been_taken() {
    let mut pair = Pair::new(&Config::default());
    pair.deliver(&[1]);
    (0..2).for_each(|rank| assert!(pair.at(rank).end_phase(MAIN, false).is_ok()));
    pair.pass(Duration::from_secs(1));
    assert!(pair.events(0).is_empty());
    assert!(matches!(pair.events(1)[0], Event::Delivery { .. }));
    (0..2).for_each(|_| pair.pass(Duration::from_secs(1)));
    assert!(matches!(pair.events(0)[..], [Event::Finished]));
}

#[test]
fn an_answer_that_comes_after_its_deadline_goes_nowhere() {
    let mut pair = Pair::new(&Config::default());
    let asked = pair.request(Some(pair.now + Duration::from_secs(1)));
    let Some(Event::Request { responder, .. }) = pair.events(1).pop() else {
        panic!("no request has come")
    };
    pair.pass(Duration::from_secs(1));
    pair.at(1).respond(responder.ticket, &mut [7].into(), &mut ()).unwrap().unwrap();
    assert!(
        matches!(pair.events(0)[..], [Event::Response { id, result: Err(Failure::Deadline), .. }] if id == asked)
    );
    assert_eq!(pair.at(0).client.len(), 0);
}

#[test]
fn a_request_is_not_injected_ahead_of_the_receive_for_its_answer() {
    struct Count(usize);
    impl Injector for Count {
        fn inject(
            &mut self,
            _: u32,
            _: usize,
            _: impl FnMut(&mut [u8], fabric_contract::copying::Stores),
        ) -> Injection {
            self.0 += 1;
            Injection::Sent
        }
    }
    for (answer_bytes, injected) in [(8, 1), (1 << 20, 0)] {
        let mut pair = Pair::new(&Config::default());
        pair.settle();
        let answer = Pool::new(answer_bytes, 1).unwrap().take_empty().unwrap();
        let mut fabric = Count(0);
        assert!(pair.at(0).accept_request(MAIN, 1, 0).unwrap());
        let mut request = Request::new(()).answer_into(answer);
        pair.at(0).request(MAIN, 1, &mut request, None, &mut fabric).unwrap();
        assert_eq!(fabric.0, injected);
    }
}

#[test]
fn a_peer_that_answers_pings_is_never_lost_and_one_that_is_cut_off_is_after_the_timeout() {
    let config = Config::default();
    let mut pair = Pair::new(&config);
    let start = pair.now;
    while pair.now - start < 10 * config.peer_timeout {
        pair.tick().unwrap();
        pair.settle();
    }
    let cut_at = pair.now;
    let fault = std::iter::repeat_with(|| pair.tick()).take(10_000).find_map(Result::err).unwrap();
    assert_eq!(fault.peer, Some(1));
    assert!((pair.now - cut_at).abs_diff(config.peer_timeout) < config.peer_timeout / 10);
}
