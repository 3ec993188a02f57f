//! Typed calls.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Bulk, Call, CallError, Calls, Cause, Collectives, Config, Delivery, Error,
    Event, Failure, Reply, Request, Server, Transport, ignore, simulate,
};

use crate::{Outcome, calm, echo, passes};

const SQUARE: Call<u64, u64> = Call::new("square");
const DIVIDE: Call<(i32, i32), i32, String> = Call::new("divide");
const REVERSE: Call<Bulk<String>, Bulk<usize>> = Call::new("reverse");
const PANIC: Call<(), ()> = Call::new("panic");
const LATER: Call<u8, u8> = Call::new("later");

type Waiting = Vec<(u8, Reply<u8>)>;

fn server() -> Server<'static, Waiting> {
    Server::new(Waiting::new())
        .on(SQUARE, |_, number| number * number)
        .try_on(DIVIDE, |_, (a, b)| {
            a.checked_div(b).ok_or_else(|| format!("{a} is divided by zero"))
        })
        .on(REVERSE, |_, Bulk { value, data }| {
            let reversed: Vec<u32> = data.cast().unwrap().iter().rev().copied().collect();
            Bulk { value: value.len(), data: reversed.into() }
        })
        .on(PANIC, |_, ()| std::panic::resume_unwind(Box::new("on purpose")))
        .on_deferred(LATER, |waiting, number, reply| waiting.push((number, reply)))
}

fn cause<R, E>(result: Result<R, CallError<E>>) -> Cause<E> {
    result.err().expect("the call fails").cause
}

#[test]
fn every_rank_calls_and_serves_with_values_and_bulk_data_of_any_size() {
    passes(3, &Config::default(), |port, rank| {
        let mut server = server();
        for (to, len) in [0, 3, 1000, 9000, 1 << 14, 100_000].into_iter().enumerate() {
            let to = (rank + to as u32) % 3;
            assert_eq!(server.call(port, to, SQUARE, &(len as u64))?, (len * len) as u64);
            let items: Vec<u32> = (0..len as u32).collect();
            let label = "x".repeat(len / 7);
            let Bulk { value, data } =
                server.call(port, to, REVERSE, Bulk::copying(label, &items))?;
            assert_eq!(value, len / 7);
            assert!(data.cast::<u32>()?.iter().eq(items.iter().rev()));
        }
        server.finish(port)
    });
}

#[test]
fn a_call_that_is_unknown_or_has_other_types_or_fails_does_so_alone_and_by_name() {
    passes(2, &Config::default(), |port, rank| {
        if rank == 0 {
            let failed = port.call_to(1, DIVIDE, &(7, 0)).unwrap_err();
            assert_eq!(failed.cause, Cause::Handler("7 is divided by zero".into()));
            assert_eq!(
                Error::from(failed).to_string(),
                "the call `divide` to rank 1 has failed: 7 is divided by zero"
            );
            assert_eq!(cause(port.call_to(1, Call::<u64, u64>::new("cube"), &2)), Cause::Unknown);
            assert_eq!(cause(port.call_to(1, PANIC, &())), Cause::Panicked("on purpose".into()));
            let text =
                port.call_to(1, Call::<i64, u64>::new("square"), &2).unwrap_err().to_string();
            assert!(
                text.contains("knows it with argument `u64`")
                    && text.contains("caller with argument `i64`"),
                "{text}"
            );
            let hasty = LATER.deadline(Duration::from_millis(5));
            assert_eq!(cause(port.call_to(1, hasty, &1)), Cause::Request(Failure::Deadline));
            assert!(matches!(cause(port.call_to(9, SQUARE, &2)), Cause::Port(Error::Usage(_))));
            assert_eq!(port.call_to(1, DIVIDE, &(7, 2))?, 3);
        }
        server().finish(port)
    });
}

#[test]
fn an_answer_above_the_limit_fails_its_call_and_not_its_server() {
    const FILL: Call<usize, Vec<u8>> = Call::new("fill");
    let mut config = Config::default();
    config.message_bytes = 1 << 20;
    passes(2, &config, |port, rank| {
        if rank == 0 {
            assert_eq!(cause(port.call_to(1, FILL, &(1 << 20))), Cause::Request(Failure::TooLarge));
            assert_eq!(port.call_to(1, FILL, &100)?, [1; 100]);
        }
        Server::new(()).on(FILL, |(), len| vec![1; len]).finish(port)
    });
}

#[test]
fn calls_that_are_started_beyond_the_limit_queue_and_hold_the_phase_open() {
    let mut config = Config::default();
    config.max_requests = 4;
    passes(3, &config, |port, rank| {
        let started: Result<Vec<_>, _> =
            (0..50).map(|number| port.start_call((rank + 1) % 3, SQUARE, &number)).collect();
        // No call is served yet, so one that waited for room would deadlock here.
        port.barrier()?;
        server().finish(port)?;
        let squares: Result<Vec<_>, _> = port.wait_all(started?)?.into_iter().collect();
        assert!(squares?.into_iter().eq((0..50).map(|number| number * number)));
        Ok(())
    });
}

#[test]
fn a_queued_call_keeps_its_deadline_and_is_no_deadlock() {
    let mut config = Config::default();
    config.max_requests = 1;
    passes(2, &config, |port, rank| {
        if rank == 0 {
            let first = port.start_call(1, SQUARE, &3)?;
            let queued = port.call_to(1, SQUARE.deadline(Duration::from_secs(20)), &4);
            assert_eq!(cause(queued), Cause::Request(Failure::Deadline));
            port.barrier()?;
            assert_eq!(first.wait(port)??, 9);
        } else {
            port.barrier()?;
        }
        server().finish(port)
    });
}

#[test]
fn a_call_keeps_the_programs_events_and_a_deferred_one_is_answered_later() {
    passes(2, &Config::default(), |port, rank| {
        let mut server = server();
        if rank == 1 {
            let event = port.wait()?;
            server.handle(port, event)?;
            port.deliver_with(0, Delivery::new("first"), ignore)?;
            port.sleep(Duration::from_millis(1));
            let (number, reply) = server.state.remove(0);
            reply.send(port, Ok(number + 1))?;
            let untyped = port.wait()?;
            let untyped = server.try_handle(port, untyped)?.expect("it is no call");
            echo(port, untyped)?;
        } else {
            assert_eq!(port.call_to(1, LATER, &4)?, 5);
            assert!(
                matches!(port.wait()?, Event::Delivery { payload, .. } if *payload == *b"first")
            );
            assert_eq!(*port.call_with(1, Request::new("plain"), ignore)??, *b"plain");
        }
        server.finish(port)
    });
}

fn first_error(body: impl Fn(&mut AnyPort, u32) -> Outcome) -> String {
    let job = simulate(&calm(), 2, &Config::default(), |port| body(port, port.info().address.rank))
        .unwrap();
    job.results.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect()
}

#[test]
fn mistakes_are_named() {
    let text = first_error(|port, rank| Ok(port.call_to(1 - rank, SQUARE, &2).map(drop)?));
    assert!(
        text.contains("deadlock") && text.contains("`square`") && text.contains("typed.rs"),
        "{text}"
    );

    let text = first_error(|port, rank| {
        let mut twice = server().on(SQUARE, |_, number| number);
        twice.call(port, 1 - rank, SQUARE, &2)?;
        twice.finish(port)
    });
    assert!(text.contains("two handlers for the call `square`"), "{text}");

    let text = first_error(|port, rank| {
        port.call_to_with(1 - rank, SQUARE, &2, echo)?;
        port.finish_with(echo)
    });
    assert!(text.contains("it was not answered by a `Server`"), "{text}");
}
