//! The cases for requests and their responses.

use std::time::Instant;

use fabric_backends::{
    Address, AnyPort, Blocking, Error, Event, Failure, Payload, Pool, Request, Transport,
};

use crate::support::*;

pub(crate) fn echo(port: &mut AnyPort, event: Event) -> Outcome {
    let Event::Request { from, tag, payload: asked, responder, .. } = event else {
        return unexpected(port, event);
    };
    check(from, asked.len(), &asked);
    port.respond(responder, payload(port.info().address, tag as usize))
}

/// Asks, serving others meanwhile, and waits for the answer.
pub(crate) fn ask(
    port: &mut AnyPort,
    to: Address,
    request: Request,
) -> Result<Result<Payload, Failure>, Error> {
    port.call_with(to, request, echo)
}

pub(crate) fn requests_and_answers_of_every_size_arrive_whole(port: &mut AnyPort) -> Outcome {
    let me = port.info().address;
    let (all, index) = everyone(port);
    let largest = Pool::new(LARGEST, 1)?;
    port.register(&largest)?;
    for (turn, len) in sizes(port).into_iter().enumerate() {
        for pool in [Pool::new(len, 1)?, largest.clone()] {
            let to = all[(index + turn) % all.len()];
            let buffer = pool.take_full().unwrap();
            let start = buffer.as_ptr();
            let request = Request::new(payload(me, len)).tag(len as u64).answer_into(buffer);
            let answer = ask(port, to, request)?.unwrap();
            check(to, len, &answer);
            assert_eq!(answer.as_ptr(), start, "the answer is in the asker's buffer");
        }
    }
    let eager = port.info().eager_bytes;
    check(me, eager, &ask(port, me, Request::new(()).tag(eager as u64))?.unwrap());
    finish(port, &mut echo)
}

pub(crate) fn a_request_that_cannot_be_answered_fails_with_the_reason(
    port: &mut AnyPort,
) -> Outcome {
    let (all, me) = everyone(port);
    let to = all[(me + 1) % all.len()];
    let pool = Pool::new(10_000, 2)?;
    let both_ways = |tag| {
        [
            Request::new(()).tag(tag),
            Request::new(()).tag(tag).answer_into(pool.take_full().unwrap()),
        ]
    };
    let [unbounded, bounded] = both_ways(10_001);
    check(to, 10_001, &ask(port, to, unbounded)?.unwrap());
    assert_eq!(ask(port, to, bounded)?.unwrap_err(), Failure::TooLarge);
    finish(port, &mut echo)?;

    let mut failures = Vec::new();
    both_ways(0).into_iter().try_for_each(|request| port.request(to, request).map(drop))?;
    finish(port, &mut |_, event| {
        match event {
            Event::Response { result, .. } => failures.push(result.unwrap_err()),
            // On another thread, so that the drop has to wake the port.
            request => drop(std::thread::spawn(move || drop(request))),
        }
        Ok(())
    })?;
    assert_eq!((failures, pool.available()), (vec![Failure::Unanswered; 2], 2));
    Ok(())
}

pub(crate) fn a_cancelled_or_late_request_fails_at_once_and_its_buffer_returns(
    port: &mut AnyPort,
) -> Outcome {
    let (all, me) = everyone(port);
    let to = all[(me + 1) % all.len()];
    let pool = Pool::new(100_000, 2)?;
    let request = || Request::new(()).answer_into(pool.take_full().unwrap());
    let start = Instant::now();
    let late = port.request(to, request().deadline(A_WHILE))?;
    let cancelled = port.request(to, request())?;
    port.cancel(cancelled)?;
    port.cancel(cancelled)?;
    let mut kept = Vec::new();
    let mut failures = Vec::new();
    finish(port, &mut |_, event| {
        match event {
            Event::Request { responder, .. } => kept.push(responder),
            Event::Response { id, result, .. } => failures.push((id, result.unwrap_err())),
            event => panic!("unexpected: {event:?}"),
        }
        Ok(())
    })?;
    failures.sort_by_key(|&(id, _)| id == late);
    assert_eq!(failures, [(cancelled, Failure::Cancelled), (late, Failure::Deadline)]);
    assert!(start.elapsed() >= A_WHILE);
    assert_eq!((kept.len(), pool.available()), (2, 2));
    // An answer that comes too late goes nowhere.
    kept.into_iter().try_for_each(|responder| port.respond(responder, payload(to, 50_000)))?;
    finish(port, &mut unexpected)?;

    // More large requests than the peer has buffers for, and it keeps those that it gets.
    let mut kept = Vec::new();
    let mut late = 0;
    for _ in 0..8 {
        port.request(to, Request::new(payload(to, 10_000)).deadline(A_WHILE))?;
    }
    finish(port, &mut |_, event| {
        late +=
            usize::from(matches!(event, Event::Response { result: Err(Failure::Deadline), .. }));
        kept.push(event);
        Ok(())
    })?;
    assert_eq!(late, 8);
    Ok(())
}

pub(crate) fn a_call_sends_a_slice_of_any_size_from_where_it_lies(port: &mut AnyPort) -> Outcome {
    let (all, me) = everyone(port);
    for len in [0, 700, 12_001, 150_001, 2_200_001] {
        let request = payload(all[me], len).to_vec();
        for server in [all[0], all[(me + 1) % all.len()]] {
            // The server checks the request, and answers with as many bytes as its tag says.
            assert!(port.call_with(server, &request[..], echo)??.is_empty());
        }
    }
    finish(port, &mut echo)
}
