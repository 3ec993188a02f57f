//! Clients of a listening port, on every carrier of this build.

mod intruders;
mod store;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Backend, Blocking, Carrier, Connection, Delivery, Error, Event, Failure, Listening,
    Options, Request, Transport, run,
};

/// What the test server does with a request, by its tag. With no tag it echoes.
const NEVER: u64 = 1;
const DROP: u64 = 2;
const TOO_LARGE: u64 = 3;
/// It answers with the bytes of all deliveries so far, or with the number of clients that have left.
const DELIVERED: u64 = 4;
const LEFT: u64 = 5;
/// It answers at once with the largest message.
const LARGEST: u64 = 6;
/// It answers every request with the tag `NEVER` with the largest message.
const RELEASE: u64 = 7;
/// It answers them with this request's payload.
const RELEASE_WITH: u64 = 8;

const MESSAGE_BYTES: usize = 1 << 20;

fn answer(port: &mut AnyPort) -> Result<(), Error> {
    let mut held = Vec::new();
    let mut delivered = Vec::new();
    let mut left = 0u8;
    while let Some(event) = port.poll(None)? {
        match event {
            Event::Request { from, tag, payload, responder, .. } => {
                assert!(from.is_client());
                match tag {
                    NEVER => held.push(responder),
                    DROP => drop(responder),
                    TOO_LARGE => port.respond(responder, vec![0u8; MESSAGE_BYTES + 1].into())?,
                    DELIVERED => port.respond(responder, std::mem::take(&mut delivered).into())?,
                    LEFT => port.respond(responder, vec![left].into())?,
                    LARGEST => port.respond(responder, vec![0u8; MESSAGE_BYTES].into())?,
                    RELEASE => held.drain(..).chain([responder]).try_for_each(|responder| {
                        port.respond(responder, vec![0u8; MESSAGE_BYTES].into())
                    })?,
                    RELEASE_WITH => held
                        .drain(..)
                        .chain([responder])
                        .try_for_each(|responder| port.respond(responder, payload[..].into()))?,
                    _ => port.respond(responder, payload)?,
                }
            }
            Event::Delivery { payload, .. } => delivered.extend_from_slice(&payload),
            Event::ClientLeft { .. } => left = left.wrapping_add(1),
            other => panic!("{other:?}"),
        }
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Way {
    SharedMemory,
    Tcp,
    Library(Backend),
}

impl Way {
    fn all() -> impl Iterator<Item = Self> {
        let libraries =
            Backend::compiled().filter(|backend| [Backend::Ofi, Backend::Ucx].contains(backend));
        [Self::SharedMemory, Self::Tcp].into_iter().chain(libraries.map(Self::Library))
    }

    fn listening(self) -> Listening {
        let mut listening = Listening::default();
        listening.message_bytes = MESSAGE_BYTES;
        listening.network = matches!(self, Self::Tcp).then(|| "127.0.0.1:0".parse().unwrap());
        listening.carrier = match self {
            Self::SharedMemory => Carrier::Auto,
            Self::Tcp => Carrier::NoLibrary,
            Self::Library(backend) => Carrier::Library(backend),
        };
        listening
    }
}

/// Runs `client` with the address of a port that runs `server` until it is woken.
fn with_server(
    listening: &Listening,
    server: fn(&mut AnyPort) -> Result<(), Error>,
    client: impl FnOnce(&str),
) {
    let (tell, told) = mpsc::channel();
    let listening = listening.clone();
    let is_remote = listening.network.is_some();
    let serving = std::thread::spawn(move || {
        let mut options = Options::default();
        options.ranks = Some(1);
        run(&options, |port| {
            tell.send((port.listen(&listening)?, port.waker())).unwrap();
            server(port)
        })
    });
    let Ok((mut address, waker)) = told.recv() else { panic!("{:?}", serving.join()) };
    if is_remote {
        // No socket of this machine has that name.
        address.replace_range(7..23, &"0".repeat(16));
    }
    client(&address);
    waker.wake();
    serving.join().unwrap().unwrap();
}

#[test]
fn a_client_on_the_servers_machine_can_ask_for_the_network_if_the_server_is_on_it() {
    let mut options = Options::default();
    options.ranks = Some(1);
    let carrier_of = |way: Way| {
        let carriers = run(&options, |port| {
            let connection = Connection::open_over_network(&port.listen(&way.listening())?)?;
            Ok::<_, Error>(connection.carrier().to_owned())
        });
        carriers.map_or_else(|error| error.to_string(), |carriers| carriers.concat())
    };
    assert_eq!(carrier_of(Way::Tcp), "TCP");
    assert!(carrier_of(Way::SharedMemory).contains("it has no `Listening::network`"));
}

fn on_every_way(client: impl Fn(&str)) {
    for way in Way::all() {
        eprintln!("{way:?}");
        with_server(&way.listening(), answer, &client);
    }
}

fn tagged(tag: u64) -> Request {
    Request::new(()).tag(tag)
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "{what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn await_departures(connection: &mut Connection, count: u8) {
    eventually("a client has not left", || *connection.call(tagged(LEFT)).unwrap() == [count]);
}

#[test]
fn each_way_has_the_carrier_that_it_asks_for() {
    for way in Way::all() {
        let expected = match way {
            Way::SharedMemory => "shared memory".into(),
            Way::Tcp => "TCP".into(),
            Way::Library(backend) => format!("{backend} over "),
        };
        with_server(&way.listening(), answer, |address| {
            let connection = Connection::open(address).unwrap();
            println!("carried by {}", connection.carrier());
            assert!(connection.carrier().starts_with(&expected));
        });
    }
}

#[test]
fn calls_of_every_size_come_back_whole_also_after_both_ends_have_slept() {
    on_every_way(|address| {
        let mut connection = Connection::open(address).unwrap();
        for len in
            [0, 1, 7976, 7977, 32_744, 32_745, 32_753, 65_376, 65_377, 200_000, MESSAGE_BYTES]
        {
            assert!(*connection.call(pattern(len)).unwrap() == pattern(len), "{len} bytes");
            std::thread::sleep(Duration::from_millis(15));
        }
    });
}

#[test]
fn many_started_requests_each_get_their_own_answer() {
    on_every_way(|address| {
        let mut connection = Connection::open(address).unwrap();
        let message = |index: usize| pattern(index * index % 50_000);
        let started: Vec<_> =
            (0..400).map(|index| connection.start(message(index)).unwrap()).collect();
        for (index, started) in started.into_iter().enumerate().rev() {
            assert!(*connection.wait(started).unwrap() == message(index));
        }
    });
}

#[test]
fn a_request_behind_another_leaves_though_its_client_makes_no_further_call() {
    on_every_way(|address| {
        let mut idle = Connection::open(address).unwrap();
        let mut holder = Connection::open(address).unwrap();
        let held = holder.start(tagged(NEVER).deadline(Duration::from_secs(60))).unwrap();
        holder.flush().unwrap();
        let _first = idle.start(()).unwrap();
        let _second = idle.start(tagged(RELEASE)).unwrap();
        assert_eq!(holder.wait(held).unwrap().len(), MESSAGE_BYTES);
    });
}

#[test]
fn deliveries_arrive_in_order_though_their_client_leaves_at_once() {
    on_every_way(|address| {
        let mut sender = Connection::open(address).unwrap();
        let bytes = pattern(600_000);
        bytes.chunks(999).for_each(|chunk| sender.deliver(chunk).unwrap());
        drop(sender);
        let mut asker = Connection::open(address).unwrap();
        await_departures(&mut asker, 1);
        assert!(*asker.call(tagged(DELIVERED)).unwrap() == bytes);
        asker.deliver(Delivery::new("seen").acknowledged()).unwrap();
        assert_eq!(*Connection::open(address).unwrap().call(tagged(DELIVERED)).unwrap(), *b"seen");
    });
}

#[test]
fn a_request_with_no_answer_fails_alone_and_says_why() {
    on_every_way(|address| {
        let mut connection = Connection::open(address).unwrap();
        let mut failure = |request: Request| match connection.call(request) {
            Err(Error::Request(failure)) => failure,
            other => panic!("{other:?}"),
        };
        assert_eq!(failure(tagged(DROP)), Failure::Unanswered);
        assert_eq!(failure(tagged(TOO_LARGE)), Failure::TooLarge);
        for _ in 0..200 {
            assert_eq!(
                failure(tagged(NEVER).deadline(Duration::from_micros(200))),
                Failure::Deadline
            );
        }
        let refusal = connection.call(pattern(MESSAGE_BYTES + 1)).unwrap_err().to_string();
        assert!(refusal.contains("`Listening::message_bytes` = 1048576"), "{refusal}");
        assert_eq!(connection.call(tagged(RELEASE)).unwrap().len(), MESSAGE_BYTES);
    });
}

#[test]
fn a_client_that_reads_no_answer_delays_no_other() {
    on_every_way(|address| {
        let mut frozen = Connection::open(address).unwrap();
        let started: Vec<_> = (0..10).map(|_| frozen.start(tagged(LARGEST)).unwrap()).collect();
        let mut other = Connection::open(address).unwrap();
        for _ in 0..50 {
            assert_eq!(*other.call("still here").unwrap(), *b"still here");
            std::thread::sleep(Duration::from_millis(1));
        }
        started
            .into_iter()
            .for_each(|started| assert_eq!(frozen.wait(started).unwrap().len(), MESSAGE_BYTES));
    });
}

#[test]
fn a_client_that_reads_gets_all_of_a_burst_of_answers_beyond_its_share() {
    on_every_way(|address| {
        let mut connection = Connection::open(address).unwrap();
        let tags = [NEVER; 40].into_iter().chain([RELEASE]);
        let started: Vec<_> = tags.map(|tag| connection.start(tagged(tag)).unwrap()).collect();
        for started in started {
            assert_eq!(connection.wait(started).unwrap().len(), MESSAGE_BYTES);
        }
    });
}

#[test]
fn a_burst_of_answers_reaches_its_client_while_the_server_computes() {
    static IS_READ: AtomicBool = AtomicBool::new(false);
    const CALLS: usize = 100;
    let answer_and_compute = |port: &mut AnyPort| {
        for event in (0..CALLS).map(|_| port.wait()).collect::<Result<Vec<_>, _>>()? {
            let Event::Request { responder, .. } = event else { panic!("{event:?}") };
            port.respond(responder, vec![0u8; MESSAGE_BYTES].into())?;
        }
        eventually("the answers were not read", || IS_READ.swap(false, Ordering::Relaxed));
        Ok(())
    };
    for way in Way::all() {
        with_server(&way.listening(), answer_and_compute, |address| {
            let mut connection = Connection::open(address).unwrap();
            for started in [(); CALLS].map(|()| connection.start(()).unwrap()) {
                assert_eq!(connection.wait(started).unwrap().len(), MESSAGE_BYTES, "{way:?}");
            }
            IS_READ.store(true, Ordering::Relaxed);
        });
    }
}

#[test]
fn a_deadline_that_passes_in_the_middle_of_a_request_harms_no_other() {
    let answer_late = |port: &mut AnyPort| {
        std::thread::sleep(Duration::from_millis(500));
        answer(port)
    };
    for way in Way::all() {
        with_server(&way.listening(), answer_late, |address| {
            let mut connection = Connection::open(address).unwrap();
            for _ in 0..12 {
                let request = Request::new(pattern(MESSAGE_BYTES)).tag(NEVER);
                let ended = connection.call(request.deadline(Duration::from_millis(10)));
                assert!(
                    matches!(ended, Err(Error::Request(Failure::Deadline))),
                    "{way:?}: {ended:?}"
                );
            }
            assert!(*connection.call(pattern(100_000)).unwrap() == pattern(100_000), "{way:?}");
        });
    }
}

#[test]
fn a_client_is_dismissed_once_it_leaves_more_than_its_share_unread() {
    on_every_way(|address| {
        let mut frozen = Connection::open(address).unwrap();
        let started: Vec<_> = (0..60).map(|_| frozen.start(tagged(NEVER)).unwrap()).collect();
        frozen.flush().unwrap();
        let mut other = Connection::open(address).unwrap();
        other.call(tagged(RELEASE)).unwrap();
        await_departures(&mut other, 1);
        let last = started.into_iter().next_back().unwrap();
        assert!(matches!(frozen.wait(last), Err(Error::PeerLost { .. })));
    });
}

#[test]
fn a_client_cannot_stay_beyond_its_share_by_reading_slowly() {
    on_every_way(|address| {
        let mut slow = Connection::open(address).unwrap();
        let started: Vec<_> = (0..127).map(|_| slow.start(tagged(NEVER)).unwrap()).collect();
        slow.flush().unwrap();
        let mut other = Connection::open(address).unwrap();
        other.call(Request::new(pattern(250_000)).tag(RELEASE_WITH)).unwrap();
        let is_dismissed = started.into_iter().any(|started| {
            std::thread::sleep(Duration::from_millis(400));
            slow.wait(started).is_err() || *other.call(tagged(LEFT)).unwrap() == [1]
        });
        assert!(is_dismissed);
    });
}

#[test]
fn a_client_beyond_the_limit_is_refused_by_its_name_until_another_leaves() {
    for way in Way::all() {
        let mut listening = way.listening();
        listening.max_clients = 2;
        with_server(&listening, answer, |address| {
            let [mut stays, leaves] = [(); 2].map(|()| Connection::open(address).unwrap());
            let refusal = Connection::open(address).unwrap_err().to_string();
            assert!(refusal.contains("`Listening::max_clients` = 2"), "{refusal}");
            drop(leaves);
            await_departures(&mut stays, 1);
            Connection::open(address).unwrap().call("in").unwrap();
        });
    }
}

#[test]
fn a_client_of_a_server_that_has_ended_gets_an_error() {
    for way in Way::all() {
        let mut survivor = None;
        with_server(&way.listening(), answer, |address| {
            let mut connection = Connection::open(address).unwrap();
            let started = connection.start(tagged(NEVER)).unwrap();
            survivor = Some((connection, started, address.to_owned()));
        });
        let (mut connection, started, address) = survivor.unwrap();
        assert!(matches!(
            connection.wait(started),
            Err(Error::PeerLost { .. } | Error::Request(Failure::Unanswered))
        ));
        assert!(matches!(connection.call(()), Err(Error::PeerLost { .. })), "{way:?}");
        let refusal = Connection::open(&address).unwrap_err().to_string();
        assert!(refusal.contains("does not listen there, or has ended"), "{refusal}");
    }
}

#[test]
#[cfg(feature = "serde")]
fn typed_calls_are_served_and_an_unknown_one_fails_by_name() {
    use fabric_backends::{Call, Server};

    const ADD: Call<u32, u32> = Call::new("add");
    const OTHER: Call<u32, u32> = Call::new("other");
    let serve = |port: &mut AnyPort| Server::new(40).on(ADD, |base, term| *base + term).run(port);
    with_server(&Listening::default(), serve, |address| {
        let mut connection = Connection::open(address).unwrap();
        let refusal = connection.call_to(OTHER, &2).unwrap_err().to_string();
        assert!(refusal.contains("other"), "{refusal}");
        connection.deliver("not a call").unwrap();
        assert!(matches!(connection.call("not a call"), Err(Error::Request(Failure::Unanswered))));
        assert_eq!(connection.call_to(ADD, &2).unwrap(), 42);
    });
}

#[test]
fn limits_that_make_no_sense_are_refused_by_name() {
    let causes = ["max_clients", "message_bytes", "one interface", "ofi or ucx"];
    let changes: [fn(&mut Listening); 4] = [
        |listening| listening.max_clients = 0,
        |listening| listening.message_bytes = usize::MAX,
        |listening| listening.network = "0.0.0.0:0".parse().ok(),
        |listening| listening.carrier = Carrier::Library(Backend::Mpi),
    ];
    let mut options = Options::default();
    options.ranks = Some(1);
    run(&options, |port| {
        for (change, cause) in changes.iter().zip(causes) {
            let mut listening = Listening::default();
            change(&mut listening);
            let refusal = port.listen(&listening).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
        port.listen(&Listening::default())?;
        assert!(port.listen(&Listening::default()).is_err());
        port.stop_listening();
        port.listen(&Listening::default())
    })
    .unwrap();
}

#[test]
fn the_last_answer_arrives_though_its_server_ends_at_once() {
    let answer_once = |port: &mut AnyPort| match port.wait()? {
        Event::Request { payload, responder, .. } => port.respond(responder, payload),
        other => panic!("{other:?}"),
    };
    for (way, len) in Way::all().flat_map(|way| [(way, 8), (way, MESSAGE_BYTES)]) {
        with_server(&way.listening(), answer_once, |address| {
            let mut connection = Connection::open(address).unwrap();
            let started = connection.start(pattern(len)).unwrap();
            std::thread::sleep(Duration::from_millis(50));
            assert!(*connection.wait(started).unwrap() == pattern(len), "{way:?}");
        });
    }
}

#[test]
fn the_last_answers_arrive_though_their_client_is_slow_to_read_them() {
    const CALLS: usize = 12;
    const ANSWER_BYTES: usize = 60_000;
    let answer_together = |port: &mut AnyPort| {
        let events = (0..CALLS).map(|_| port.wait()).collect::<Result<Vec<_>, _>>()?;
        events.into_iter().try_for_each(|event| match event {
            Event::Request { responder, .. } => {
                port.respond(responder, pattern(ANSWER_BYTES).into())
            }
            other => panic!("{other:?}"),
        })
    };
    for way in Way::all() {
        with_server(&way.listening(), answer_together, |address| {
            let mut connection = Connection::open(address).unwrap();
            let started = [(); CALLS].map(|()| connection.start(&[0u8][..]).unwrap());
            for started in started {
                std::thread::sleep(Duration::from_millis(30));
                let answer =
                    connection.wait(started).unwrap_or_else(|error| panic!("{way:?}: {error}"));
                assert!(*answer == pattern(ANSWER_BYTES), "{way:?}");
            }
        });
    }
}

#[test]
fn a_responder_from_an_earlier_listening_answers_no_later_client() {
    run(&Options::default(), |port| {
        let mut ask = || {
            port.stop_listening();
            let mut connection = Connection::open(&port.listen(&Listening::default())?)?;
            let started = connection.start(())?;
            let Event::Request { from, responder, .. } = port.wait()? else { panic!() };
            Ok::<_, Error>((from, responder, connection, started))
        };
        let (earlier, stale, ..) = ask()?;
        let (later, fresh, mut connection, started) = ask()?;
        port.respond(stale, "stale".into())?;
        port.respond(fresh, "fresh".into())?;
        assert_eq!(*connection.wait(started)?, *b"fresh");
        assert_ne!(earlier, later);
        Ok::<_, Error>(())
    })
    .unwrap();
}
