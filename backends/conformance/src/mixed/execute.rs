//! Making one member's calls, and checking every value.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Channel, Collectives, Delivery, Error, Event, Group, Lease, Lookup, Mailbox,
    Ordered, Outbox, Pending, Pool, Published, Request, Transport, Window,
};

use super::{Burst, Call, MAILBOXES, Manner, Outcome, Program, words};

/// Two bursts in a row have one tag, on different channels.
const CHANNELS: [Channel; 2] = [Channel::MAIN, Channel::named("mixed")];

/// Waits for an operation, and returns its result as words.
pub(super) type Ending = Box<dyn FnOnce(&mut AnyPort, Manner, &mut Server) -> Outcome<Vec<u64>>>;

pub(super) fn ending<T: 'static>(
    pending: Pending<T>,
    into_words: impl FnOnce(T) -> Vec<u64> + 'static,
) -> Ending {
    Box::new(move |port, manner, server| {
        while matches!(manner, Manner::Test) && !pending.is_ready(port)? {
            // The end of the operation ends this poll.
            port.poll(None)?.map_or(Ok(()), |event| server.handle(port, event))?;
        }
        match manner {
            Manner::WithHandler => {
                pending.wait_with(port, |port, event| server.handle(port, event))
            }
            Manner::Wait | Manner::Test => pending.wait(port),
        }
        .map(into_words)
    })
}

/// The handler of requests and deliveries. Their tag is the id of their burst, above their index.
#[derive(Default)]
pub(super) struct Server {
    /// The messages that have come, by burst.
    counts: HashMap<u64, usize>,
}

impl Server {
    fn handle(&mut self, port: &mut AnyPort, event: Event) -> Outcome {
        let (Event::Delivery { tag, payload, .. } | Event::Request { tag, payload, .. }) = &event
        else {
            return Ok(());
        };
        let id = tag >> 32;
        assert!(
            payload.cast::<u64>()? == words(id, *tag as u32 as usize, payload.len() / 8),
            "burst {id} is damaged"
        );
        *self.counts.entry(id).or_default() += 1;
        match event {
            Event::Request { payload, responder, .. } => port.respond(responder, payload),
            _ => Ok(()),
        }
    }
}

impl Burst {
    fn tag(self) -> u32 {
        self.id as u32 / 2
    }

    fn channel(self) -> Channel {
        CHANNELS[self.id as usize % 2]
    }

    /// Each message's words, with the tag that it has as a request or a delivery.
    fn messages(self) -> impl Iterator<Item = (u64, Vec<u64>)> {
        (0..self.count)
            .map(move |index| (self.id << 32 | index as u64, words(self.id, index, self.words)))
    }
}

struct Member {
    me: usize,
    members: usize,
    groups: Vec<Option<Group>>,
    window: Window<u64>,
    server: Server,
    /// What is under way, by id, each with the result that it must have.
    started: HashMap<u64, Vec<(Ending, Vec<u64>)>>,
    checks_values: bool,
}

/// Runs this port's part of the program. One that was broken on purpose may have wrong values before it has its error.
pub fn execute(port: &mut AnyPort, program: &Program, checks_values: bool) -> Outcome {
    let me = port.info().index();
    let members = port.info().members();
    let mut member = Member {
        me,
        members,
        groups: program
            .groups
            .iter()
            .map(|group| Group::new(port, group.iter().copied()).ok())
            .collect(),
        window: Window::new(port, program.window_words)?,
        server: Server::default(),
        started: HashMap::new(),
        checks_values,
    };
    let handled = [const { Cell::new(0) }; MAILBOXES];
    let mut mailboxes = Vec::new();
    for handled in &handled {
        mailboxes.push(Mailbox::new(port, move |outbox: &mut Outbox<u64>, hops| {
            handled.set(handled.get() + 1);
            if hops > 0 {
                outbox.send((me + 1) % members, hops - 1);
            }
        })?);
    }
    let unanswered = Cell::new(0);
    let take = |[to, key]: [u64; 2], value: u64| {
        assert_eq!(value, to << 32 | key);
        unanswered.set(unanswered.get() - 1);
    };
    let mut lookup = Lookup::new(port, |key: u64| (me as u64) << 32 | key, take)?;
    for call in &program.calls[me] {
        match *call {
            Call::Mail { mailbox, to, items, hops } => {
                (0..items).try_for_each(|_| mailboxes[mailbox].send(port, to, hops))?;
            }
            Call::PollMailbox(mailbox) => mailboxes[mailbox].poll(port)?,
            Call::Quiesce { mailbox, handled: expected } => {
                mailboxes[mailbox].quiesce(port)?;
                member.check(call, &[handled[mailbox].get()], &[expected]);
            }
            Call::Ask { to, keys } => {
                unanswered.set(unanswered.get() + keys);
                (0..keys).try_for_each(|key| lookup.ask(port, to, key, [to as u64, key]))?;
            }
            Call::QuiesceLookup => {
                lookup.quiesce(port)?;
                member.check(call, &[unanswered.get()], &[0]);
            }
            _ => member.make(port, call)?,
        }
    }
    member.window.free(port)
}

impl Member {
    fn check(&self, call: &Call, found: &[u64], expected: &[u64]) {
        assert!(
            !self.checks_values || found == expected,
            "member {} has a wrong result in {call:?}",
            self.me
        );
    }

    fn start(&mut self, id: u64, ending: Ending, expected: Vec<u64>) {
        self.started.entry(id).or_default().push((ending, expected));
    }

    fn make(&mut self, port: &mut AnyPort, call: &Call) -> Outcome {
        match *call {
            Call::Compute { micros } => port.sleep(Duration::from_micros(micros)),
            Call::Send { burst, .. }
            | Call::StartSend { burst, .. }
            | Call::Receive { burst, .. }
            | Call::StartReceive { burst, .. }
            | Call::Shift { burst, .. } => {
                let mut port = port.on(burst.channel())?;
                for (_, message) in burst.messages() {
                    self.pass_message(&mut port, call, burst, message)?;
                }
            }
            Call::Collective(collective) | Call::StartCollective(collective) => {
                let group =
                    self.groups[collective.group].clone().expect("only its members use a group");
                let expected = collective.expected(group.index());
                if let Call::Collective(_) = call {
                    self.check(
                        call,
                        &collective.run(&mut group.over(port), group.index())?,
                        &expected,
                    );
                } else {
                    self.start(
                        collective.id,
                        collective.start(&mut group.over(port), group.index())?,
                        expected,
                    );
                }
            }
            Call::End { id, manner } => {
                for (ending, expected) in self.started.remove(&id).unwrap_or_default() {
                    let found = ending(port, manner, &mut self.server)?;
                    self.check(call, &found, &expected);
                }
            }
            Call::Deliver { .. }
            | Call::Request { .. }
            | Call::Serve(_)
            | Call::EndPhase { .. } => {
                self.exchange_events(port, call)?;
            }
            _ => self.access_memory(port, call)?,
        }
        Ok(())
    }

    fn pass_message(
        &mut self,
        port: &mut AnyPort,
        call: &Call,
        burst: Burst,
        message: Vec<u64>,
    ) -> Outcome {
        let tag = burst.tag();
        let mut room = vec![0; message.len()];
        let count = match *call {
            Call::Send { to, .. } => return port.send(to, tag, &message),
            Call::StartSend { to, .. } => {
                self.start(
                    burst.id,
                    ending(port.start_send(to, tag, message)?, |()| Vec::new()),
                    Vec::new(),
                );
                return Ok(());
            }
            Call::StartReceive { from, .. } => {
                self.start(
                    burst.id,
                    ending(port.start_receive(from, tag, room)?, |words| words),
                    message,
                );
                return Ok(());
            }
            Call::Receive { from, .. } => port.receive(from, tag, &mut room)?,
            Call::Shift { distance, .. } => {
                let to = (self.me + distance) % self.members;
                let from = (self.me + self.members - distance) % self.members;
                port.send_receive(tag, (to, &message), (from, &mut room))?
            }
            _ => unreachable!("{call:?} has no ordered message"),
        };
        self.check(call, &room[..count], &message);
        Ok(())
    }

    fn exchange_events(&mut self, port: &mut AnyPort, call: &Call) -> Outcome {
        match *call {
            Call::Deliver { to, burst } => {
                for (tag, message) in burst.messages() {
                    let to = port.info().address_of(to);
                    port.deliver_with(to, Delivery::new(message).tag(tag), |port, event| {
                        self.server.handle(port, event)
                    })?;
                }
            }
            Call::Request { to, burst } => {
                for (tag, message) in burst.messages() {
                    let to = port.info().address_of(to);
                    let request = Request::new(&message[..]).tag(tag);
                    let answer = port
                        .call_with(to, request, |port, event| self.server.handle(port, event))??;
                    self.check(call, answer.cast()?, &message);
                }
            }
            Call::Serve(burst) => {
                while self.server.counts.get(&burst.id) != Some(&burst.count) {
                    let event = port.wait()?;
                    self.server.handle(port, event)?;
                }
            }
            Call::EndPhase { handled } => {
                port.finish_with(|port, event| self.server.handle(port, event))?;
                self.check(
                    call,
                    &[self.server.counts.values().sum::<usize>() as u64],
                    &[handled as u64],
                );
                port.begin()?;
            }
            _ => unreachable!("{call:?} has no events"),
        }
        Ok(())
    }

    fn access_memory(&mut self, port: &mut AnyPort, call: &Call) -> Outcome {
        match *call {
            Call::StartPut { to, offset, burst } => {
                for (index, (_, message)) in burst.messages().enumerate() {
                    self.window.start_put(port, to, offset + index * burst.words, &message)?;
                }
            }
            Call::Get { from, offset, burst } => {
                let expected: Vec<_> = burst.messages().flat_map(|(_, message)| message).collect();
                let mut found = vec![0; expected.len()];
                self.window.get(port, from, offset, &mut found)?;
                self.check(call, &found, &expected);
            }
            Call::FetchAdd { to, times } => {
                (0..times).try_for_each(|_| self.window.fetch_add(port, to, 0, 1).map(drop))?;
            }
            Call::CheckCounter { total } => {
                let counter = self.window.with_own_part(port, |part| part[0])?;
                self.check(call, &[counter], &[total]);
            }
            Call::Publish { owner, burst } => {
                let expected = words(burst.id, 0, burst.words);
                let mut buffer =
                    Pool::new(8 * burst.words, 1)?.take_empty().expect("a new pool has a buffer");
                buffer
                    .extend_from_slice(&expected[..if self.me == owner { burst.words } else { 0 }]);
                let published = Published::new(port, buffer.freeze())?;
                let mut handle = [published.handle()];
                port.broadcast(owner, &mut handle)?;
                let mut found = vec![0; burst.words];
                Lease::new(port, handle[0])?.get(port, 0, &mut found)?;
                self.check(call, &found, &expected);
                port.barrier()?;
            }
            _ => return Err(Error::Usage(format!("{call:?} is no access"))),
        }
        Ok(())
    }
}
