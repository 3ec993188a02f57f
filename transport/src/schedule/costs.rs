//! What each algorithm costs, against the best known. All members run on one thread, over wires that count.
//!
//! A call's *steps* are its longest chain of messages, of which each was sent after the one before had come. Its messages and
//! its bytes are the most that one member sends, or that one receives.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use fabric_contract::CHUNK_BYTES;

use super::{Intent, Kind, Leaving, Parts, Pieces, Received, Roster, Sum, Team, Wires};
use crate::{Error, Payload};

const MEMBERS: [usize; 9] = [3, 4, 7, 8, 9, 64, 100, 1000, 1024];
/// Long data, which is still one chunk, so that its steps are those of the algorithm and not of a pipeline.
const LONG_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default)]
struct Cost {
    steps: usize,
    messages: usize,
    bytes: usize,
}

/// The messages on their way, by sender and receiver, each with its step.
type Posts = HashMap<(u32, u32), VecDeque<(usize, Payload)>>;

struct CountingWires<'a> {
    me: u32,
    queues: &'a RefCell<Posts>,
    sent: Cost,
    received: Cost,
}

impl Wires for CountingWires<'_> {
    type Departure = ();

    async fn send(&mut self, peer: u32, pieces: &Pieces<'_>) -> Result<Option<()>, Error> {
        let bytes = pieces.concat();
        self.sent.messages += 1;
        self.sent.bytes += bytes.len();
        let message = (self.received.steps + 1, bytes.into());
        self.queues.borrow_mut().entry((self.me, peer)).or_default().push_back(message);
        Ok(None)
    }

    async fn await_departure(&mut self, _: Leaving<()>) -> Result<(), Error> {
        Ok(())
    }

    async fn receive(&mut self, peer: u32) -> Result<Received, Error> {
        let next = || self.queues.borrow_mut().get_mut(&(peer, self.me))?.pop_front();
        let (step, payload) = poll_fn(|_| next().map_or(Poll::Pending, Poll::Ready)).await;
        self.received.steps = self.received.steps.max(step);
        self.received.messages += 1;
        self.received.bytes += payload.len();
        Ok(Received { payload, foreign_type: None })
    }
}

fn cost(
    size: usize,
    call: impl AsyncFn(&mut Team<CountingWires<'_>>) -> Result<(), Error>,
) -> Cost {
    let queues = RefCell::default();
    let member = async |me: usize| {
        let wires = CountingWires {
            me: me as u32,
            queues: &queues,
            sent: Cost::default(),
            received: Cost::default(),
        };
        let roster = Roster {
            peers: None,
            locality: None,
            me,
            size,
            ports_a_rank: 1,
            chunk_bytes: CHUNK_BYTES,
            burst_bytes: 16 << 10,
        };
        let mut team = Team::new(wires, roster, Intent::of::<u8>(Kind::Barrier));
        call(&mut team).await.unwrap();
        [team.wires.sent, team.wires.received]
    };
    let mut running: Vec<_> = (0..size).map(|me| Box::pin(member(me))).collect();
    let mut costs = Vec::new();
    for _ in 0..10 * size {
        running.retain_mut(|member| {
            let polled = member.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            polled.map(|both| costs.extend(both)).is_pending()
        });
    }
    assert!(running.is_empty(), "{size} members are deadlocked");
    let most = |of: fn(&Cost) -> usize| costs.iter().map(of).max().unwrap();
    Cost {
        steps: most(|cost| cost.steps),
        messages: most(|cost| cost.messages),
        bytes: most(|cost| cost.bytes),
    }
}

/// The steps of recursive doubling. Unless the members are a power of two, that is one more than any algorithm needs.
fn rounds(size: usize) -> usize {
    size.ilog2() as usize + if size.is_power_of_two() { 0 } else { 2 }
}

/// Checks a call for each number of members. The calls and the lengths may add a little to each message and for each member.
#[track_caller]
fn check(
    bound: impl Fn(usize) -> Cost,
    call: impl AsyncFn(&mut Team<CountingWires<'_>>) -> Result<(), Error>,
) {
    for size in MEMBERS {
        let cost = cost(size, &call);
        let bound = bound(size);
        let overhead_bytes = 48 * cost.messages + 8 * size * rounds(size);
        let is_within = cost.steps <= bound.steps
            && cost.messages <= bound.messages
            && cost.bytes <= bound.bytes + overhead_bytes;
        assert!(is_within, "{size} members take {cost:?}, and should take {bound:?}");
    }
}

/// So many passes over a tree, with a message a level.
fn passes(count: usize, size: usize, bytes: usize) -> Cost {
    Cost { steps: count * rounds(size), messages: count * rounds(size), bytes }
}

/// If the members are no power of two, some take on all of a neighbour's items.
fn folded(size: usize) -> usize {
    if size.is_power_of_two() { 0 } else { LONG_BYTES }
}

#[test]
fn a_call_with_short_data_is_one_pass_of_recursive_doubling() {
    let bound = |size| passes(1, size, 8 * rounds(size));
    check(bound, async |team| team.agree().await);
    check(bound, async |team| team.broadcast(1, &mut [0; 8]).await);
    check(bound, async |team| team.all_reduce(&mut [1.0], &Sum).await);
    check(bound, async |team| team.reduce(2, &mut [1.0], &Sum).await.map(drop));
    check(
        |size| passes(1, size, 16 * size),
        async |team| team.all_gather(&[1.0], &mut Parts::default()).await,
    );
}

#[test]
fn a_long_broadcast_sends_its_data_twice_at_most() {
    check(
        |size| passes(2, size, 2 * LONG_BYTES),
        async |team| team.broadcast(1, &mut vec![0; LONG_BYTES]).await,
    );
}

#[test]
fn long_reductions_move_what_rabenseifners_do() {
    let items = || vec![1.0; LONG_BYTES / 8];
    let bound = |size| passes(3, size, 2 * LONG_BYTES + folded(size));
    check(bound, async |team| team.all_reduce(&mut items(), &Sum).await);
    check(bound, async |team| team.reduce(0, &mut items(), &Sum).await.map(drop));
}

#[test]
fn a_long_reduce_scatter_moves_its_data_once_and_a_share_again() {
    let bound = |size| passes(3, size, LONG_BYTES + folded(size) + 2 * LONG_BYTES / size);
    check(bound, async |team| {
        let lens = vec![LONG_BYTES / 8 / team.size; team.size];
        team.reduce_scatter(vec![1.0; lens.iter().sum()], &lens, &Sum).await.map(drop)
    });
}

#[test]
fn parts_are_gathered_and_scattered_with_a_message_a_level() {
    let part = |size: usize| vec![0u8; LONG_BYTES / size];
    // Parts travel with their counts until a run of them proves long, and then travel again.
    const WASTED_BYTES: usize = 16 << 10;
    let bound = |size| passes(2, size, LONG_BYTES + WASTED_BYTES);
    check(bound, async |team| team.gather(1, &part(team.size), &mut Parts::default()).await);
    check(
        |size| Cost { messages: 3 * rounds(size), ..bound(size) },
        async |team| team.all_gather(&part(team.size), &mut Parts::default()).await,
    );
    check(
        |size| passes(3, size, LONG_BYTES),
        async |team| {
            let parts = vec![part(team.size); if team.me == 1 { team.size } else { 0 }];
            team.scatter(1, &parts).await.map(drop)
        },
    );
}

#[test]
fn a_scan_is_one_more_pass() {
    check(|size| passes(2, size, 8 * rounds(size)), async |team| team.scan(&mut [1.0], &Sum).await);
}

#[test]
fn an_all_to_all_of_tiny_parts_is_one_step_among_few_members_and_brucks_among_more() {
    let bound = |size| match size {
        ..=8 => Cost { steps: 1, messages: size - 1, bytes: 8 * size },
        _ => passes(2, size, 8 * size / 2 * rounds(size)),
    };
    check(bound, async |team| {
        team.all_to_all(&vec![[1.0]; team.size], &mut Parts::default()).await
    });
}

#[test]
fn an_all_to_all_of_longer_parts_sends_each_once() {
    for size in [3, 8, 9, 100] {
        let cost = cost(size, async |team| {
            team.all_to_all(&vec![[0u8; 1000]; size], &mut Parts::default()).await
        });
        assert!(cost.steps <= 2 * rounds(size) + 1, "{size}: {cost:?}");
        assert!(cost.bytes <= 1050 * size, "{size}: {cost:?}");
    }
}
