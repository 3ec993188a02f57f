//! What every transport must do. Each case runs on every port, and ends its own phases.

use std::time::{Duration, Instant};

use fabric_backends::{
    AnyPort, Blocking, Channel, Collective, Delivery, Error, Event, Pool, Request, SendError,
    Transport,
};

use crate::patterns::*;
use crate::requests::*;
use crate::support::*;

pub(crate) const PASSED: &str = "every case has passed";

pub(crate) fn all(port: &mut AnyPort) -> Outcome {
    macro_rules! cases {
        ($($case:ident),*) => {$(
            if everyone(port).1 == 0 {
                println!("{}", stringify!($case));
            }
            $case(port)?;
        )*};
    }
    cases!(
        connecting_is_answered_by_every_peer,
        collectives_combine_every_port,
        deliveries_of_every_size_arrive_whole_and_are_acknowledged,
        a_near_rank_keeps_deliveries_where_they_lie_until_no_spare_is_left,
        requests_and_answers_of_every_size_arrive_whole,
        a_call_sends_a_slice_of_any_size_from_where_it_lies,
        a_request_that_cannot_be_answered_fails_with_the_reason,
        a_cancelled_or_late_request_fails_at_once_and_its_buffer_returns,
        a_slow_receiver_holds_senders_back_and_still_serves_requests,
        phases_back_to_back_keep_their_deliveries_apart,
        a_waker_ends_a_poll_from_another_thread,
        a_flood_of_tiny_deliveries_overruns_no_provider,
        receives_posted_amid_a_backlog_lose_none_of_it,
        handlers_send_until_a_channel_is_quiet,
        patterns_work_between_ports,
        ordered_messages_of_every_size_arrive_whole,
        a_long_slice_can_be_changed_as_soon_as_its_call_returns,
        remote_memory_works_between_ports,
        a_wrong_call_is_refused_and_harms_nothing,
        closing_with_work_in_flight_ends_and_says_what_was_lost
    );
    println!("{PASSED} on {}", port.info().provider);
    Ok(())
}

/// Runs the seeds in `SEEDS`, or else a few.
pub(crate) fn mixed_programs(port: &mut AnyPort) -> Outcome {
    for seed in crate::seeds::seeds("0..12") {
        if port.info().index() == 0 {
            println!("seed {seed}");
        }
        crate::mixed::execute(port, &crate::mixed::generate(seed, port.info().members()), true)?;
    }
    println!("{PASSED}");
    Ok(())
}

fn remote_memory_works_between_ports(port: &mut AnyPort) -> Outcome {
    crate::remote::CASES.iter().try_for_each(|case| case(port))?;
    finish(port, &mut unexpected)
}

fn connecting_is_answered_by_every_peer(port: &mut AnyPort) -> Outcome {
    for peers in [vec![], everyone(port).0] {
        port.connect(&peers)?;
        assert!(matches!(port.wait()?, Event::Connected));
    }
    finish(port, &mut unexpected)
}

fn collectives_combine_every_port(port: &mut AnyPort) -> Outcome {
    let (all, me) = everyone(port);
    let n = all.len() as u64;
    let me = me as u64;
    assert_eq!(*collect(port, Collective::Sum, &[me, 1])?, [n * (n - 1) / 2, n]);
    assert_eq!(*collect(port, Collective::Max, &[me, n - me])?, [n - 1, n]);
    assert_eq!(*collect(port, Collective::ExclusiveScan, &[1, me + 1])?, [me, me * (me + 1) / 2]);
    assert!(collect(port, Collective::Barrier, &[])?.is_empty());
    finish(port, &mut unexpected)
}

fn a_near_rank_keeps_deliveries_where_they_lie_until_no_spare_is_left(
    port: &mut AnyPort,
) -> Outcome {
    const SPARES: usize = 2;
    const SENT: usize = SPARES + 2;
    let (all, me) = everyone(port);
    let [to, from] = [1, all.len() - 1].map(|ahead| all[(me + ahead) % all.len()]);
    let is_near = cfg!(target_os = "linux") && port.info().near_ranks.contains(&from.rank);
    let pool = Pool::in_shared_memory(1 << 20, 1, SPARES)?;
    // Each round needs the spares of the one before.
    for shortest in [4096, port.info().eager_bytes + 1, (1 << 20) - SENT] {
        let mut kept = Vec::new();
        let mut keep = |_: &mut AnyPort, event| {
            if let Event::Delivery { tag, payload, .. } = event {
                kept.push((tag as usize, payload));
            }
            Ok(())
        };
        for len in shortest..shortest + SENT {
            let mut buffer = port.take_with(&pool, &mut keep)?;
            buffer.extend_from_slice(&payload(all[me], len));
            deliver(port, to, Delivery::new(buffer).tag(len as u64), &mut keep)?;
        }
        finish(port, &mut keep)?;
        kept.iter().for_each(|(len, payload)| check(from, *len, payload));
        let mapped = kept.iter().filter(|(_, payload)| payload.is_mapped()).count();
        assert_eq!((kept.len(), mapped), (SENT, if is_near { SPARES } else { 0 }));
        drop(kept);
        finish(port, &mut unexpected)?;
    }
    Ok(())
}

fn deliveries_of_every_size_arrive_whole_and_are_acknowledged(port: &mut AnyPort) -> Outcome {
    let me = port.info().address;
    let all = everyone(port).0;
    let sizes = sizes(port);
    let mut arrived = Vec::new();
    let mut acknowledged = Vec::new();
    let mut handle = |port: &mut AnyPort, event| match event {
        Event::Delivery { from, tag, payload, .. } => {
            check(from, tag as usize, &payload);
            arrived.push((from, tag));
            Ok(())
        }
        Event::Acknowledged { by, tag, .. } => {
            acknowledged.push((by, tag));
            Ok(())
        }
        event => unexpected(port, event),
    };
    let mut expected = Vec::new();
    for (&to, &len) in all.iter().flat_map(|to| sizes.iter().map(move |len| (to, len))) {
        deliver(
            port,
            to,
            Delivery::new(payload(me, len)).tag(len as u64).acknowledged(),
            &mut handle,
        )?;
        expected.push((to, len as u64));
    }
    finish(port, &mut handle)?;
    [&mut arrived, &mut acknowledged, &mut expected].into_iter().for_each(|list| list.sort());
    assert_eq!((&arrived, &acknowledged), (&expected, &expected));
    Ok(())
}

/// Checks a request, and answers with as many bytes as its tag says.
fn a_slow_receiver_holds_senders_back_and_still_serves_requests(port: &mut AnyPort) -> Outcome {
    const LARGE: (usize, usize) = (64, 1 << 20);
    const SMALL: (usize, usize) = (5000, 200);
    /// The receiver polls this only at the end.
    const UNREAD: Channel = Channel::named("unread");
    let me = port.info().address;
    let (all, index) = everyone(port);
    if index > 0 {
        let [large, small] = [LARGE.1, SMALL.1].map(|len| {
            let data = payload(me, len).into_shared().unwrap();
            move || Delivery::new(data.clone()).tag(len as u64)
        });
        let sent = (0..LARGE.0).take_while(|_| port.deliver(all[0], large()).is_ok()).count();
        assert!(sent < LARGE.0, "no large delivery was held back");
        let request =
            Request::new(()).tag(92_000).answer_into(Pool::new(92_000, 1)?.take_full().unwrap());
        check(all[0], 92_000, &ask(port, all[0], request)?.unwrap());
        let deliver_all = |port: &mut AnyPort, count, delivery: &dyn Fn() -> Delivery| {
            (0..count)
                .try_for_each(|_| deliver(port, all[0], delivery(), &mut unexpected).map(drop))
        };
        deliver_all(port, LARGE.0 - sent, &large)?;
        // The receiver has measured its memory by now. A library may take much of its own for a first flood of packets.
        let mut unread = port.on(UNREAD)?;
        assert!(
            (0..SMALL.0).any(|_| unread.deliver(all[0], small()).is_err()),
            "no small delivery was held back"
        );
        drop(unread);
        deliver_all(port, SMALL.0, &small)?;
        finish(port, &mut unexpected)?;
        return finish(&mut *port.on(UNREAD)?, &mut unexpected);
    }

    // Keep every delivery buffer, and answer one request of each sender meanwhile.
    let before = resident_bytes();
    let senders = all.len() - 1;
    let mut kept = Vec::new();
    let mut asked = Vec::new();
    let mut arrived = 0;
    while kept.len() < DELIVERY_BUFFERS || asked.len() < senders {
        match port.wait()? {
            Event::Delivery { payload, .. } => kept.push(payload),
            request => asked.push(request),
        }
    }
    asked.into_iter().try_for_each(|request| echo(port, request))?;
    while let Some(event) = port.poll(Some(A_WHILE))? {
        unexpected(port, event)?;
    }
    std::thread::sleep(A_WHILE);
    // The senders have offered 20 MiB each. Threads and memory checkers would add their own.
    if !port.info().ranks_share_process
        && port.info().ports == 1
        && std::env::var_os("FABRIC_WRAPPER").is_none()
    {
        let grown =
            resident_bytes().zip(before).map_or(0, |(now, before)| now.saturating_sub(before));
        assert!(grown < DELIVERY_BUFFERS * LARGEST, "the receiver grew by {grown} bytes");
    }
    drop(kept);
    finish(port, &mut |port, event| {
        let Event::Delivery { from, tag, payload, .. } = event else {
            return unexpected(port, event);
        };
        check(from, tag as usize, &payload);
        arrived += 1;
        Ok(())
    })?;
    assert_eq!(DELIVERY_BUFFERS + arrived, senders * (LARGE.0 + SMALL.0));
    finish(&mut *port.on(UNREAD)?, &mut |_, _| Ok(()))
}

fn phases_back_to_back_keep_their_deliveries_apart(port: &mut AnyPort) -> Outcome {
    let me = port.info().address;
    let (all, index) = everyone(port);
    let large = payload(me, 20_002).into_shared().unwrap();
    for phase in 0..24 {
        let mut arrived = 0;
        let mut handle = |_: &mut AnyPort, event| {
            assert!(
                matches!(event, Event::Delivery { tag, .. } if tag == phase),
                "in {phase}: {event:?}"
            );
            arrived += 1;
            Ok(())
        };
        let each = phase % 3 * 300;
        for (&to, turn) in all.iter().flat_map(|to| (0..each).map(move |turn| (to, turn))) {
            let small = Delivery::new(turn.to_le_bytes()).batched();
            let delivery = if turn % 150 == 0 { Delivery::new(large.clone()) } else { small };
            deliver(port, to, delivery.tag(phase), &mut handle)?;
        }
        port.finish()?;
        until(port, |event| matches!(event, Event::Finished), &mut handle)?;
        assert_eq!(arrived, each * all.len() as u64);
        // One port lags, and polls while the others already send in the next phase.
        if phase as usize % all.len() == index {
            assert!(
                port.poll(Some(Duration::from_millis(2)))?
                    .is_none_or(|e| matches!(e, Event::Room { .. }))
            );
        }
        port.begin()?;
    }
    finish(port, &mut unexpected)
}

fn a_waker_ends_a_poll_from_another_thread(port: &mut AnyPort) -> Outcome {
    let waker = port.waker();
    waker.wake();
    assert!(port.poll(None)?.is_none());
    let thread = std::thread::spawn(move || {
        std::thread::sleep(A_WHILE);
        waker.wake();
    });
    assert!(port.poll(None)?.is_none());
    thread.join().unwrap();
    finish(port, &mut unexpected)
}

fn a_flood_of_tiny_deliveries_overruns_no_provider(port: &mut AnyPort) -> Outcome {
    const EACH: usize = 4000;
    let (all, me) = everyone(port);
    let mut arrived = 0;
    for _ in 0..if me > 0 { EACH } else { 0 } {
        deliver(port, all[0], Delivery::new(()), &mut unexpected)?;
    }
    finish(port, &mut |_, _| {
        arrived += 1;
        if arrived % 500 == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    })?;
    assert_eq!(arrived, if me > 0 { 0 } else { EACH * (all.len() - 1) });
    Ok(())
}

/// Some deliveries are met with a request whose answer needs a receive, while more of them wait unread.
fn receives_posted_amid_a_backlog_lose_none_of_it(port: &mut AnyPort) -> Outcome {
    const BURST: u64 = 24;
    let (all, me) = everyone(port);
    let to = all[(me + 1) % all.len()];
    let pool = Pool::new(20_000, BURST as usize)?;
    for gap in [1, 4, 6, 8].repeat(4) {
        for tag in 1..=BURST {
            port.deliver(to, Delivery::new(()).tag(tag))?;
        }
        let mut tags = Vec::new();
        let mut asked = 0;
        let mut answered = 0;
        while asked.min(answered) < BURST / gap {
            match port.poll(Some(Duration::from_secs(30)))?.expect("a message is lost") {
                Event::Delivery { from, tag, .. } => {
                    tags.push(tag);
                    if (tags.len() as u64).is_multiple_of(gap) {
                        port.request(
                            from,
                            Request::new(()).answer_into(pool.take_full().unwrap()),
                        )?;
                    }
                }
                Event::Request { responder, .. } => {
                    asked += 1;
                    port.respond(responder, ().into())?;
                }
                Event::Response { result: Ok(_), .. } => answered += 1,
                event => unexpected(port, event)?,
            }
        }
        tags.sort_unstable();
        assert!(tags.into_iter().eq(1..=BURST));
        finish(port, &mut unexpected)?;
    }
    Ok(())
}

/// Each delivery causes two more, to a depth of six, while others wait on the main channel.
fn handlers_send_until_a_channel_is_quiet(port: &mut AnyPort) -> Outcome {
    let (all, me) = everyone(port);
    let next = all[(me + 1) % all.len()];
    let message = |depth: u64| Delivery::new(payload(next, 1usize << (3 * depth))).tag(depth);
    port.deliver_with(next, message(5), unexpected)?;

    let mut side = port.on(Channel::named("side"))?;
    let mut arrived = 0;
    let mut unsent = vec![5];
    side.deliver_with(next, message(5), unexpected)?;
    side.quiesce_with(|port, event| {
        if let Event::Delivery { tag, payload, .. } = event {
            check(all[me], 1 << (3 * tag), &payload);
            arrived += 1;
            unsent.extend(tag.checked_sub(1).into_iter().flat_map(|depth| [depth; 2]));
        }
        while unsent.last().is_some_and(|&depth| port.deliver(next, message(depth)).is_ok()) {
            unsent.pop();
        }
        Ok::<_, Error>(())
    })?;
    drop(side);
    assert_eq!(arrived, 2 * 63);
    assert!(matches!(port.wait()?, Event::Delivery { tag: 5, .. }));
    finish(port, &mut unexpected)
}

/// Rank 1 computes for longer than `peer_timeout`, and its deliveries must arrive meanwhile.
pub(crate) fn a_rank_that_computes_is_not_lost_and_its_messages_move(
    port: &mut AnyPort,
) -> Outcome {
    const COMPUTING: Duration = Duration::from_secs(3);
    let start = Instant::now();
    match port.info().address.rank {
        0 => {
            (0..3).try_for_each(|_| port.wait().map(drop))?;
            assert!(
                start.elapsed() < COMPUTING - Duration::from_millis(500),
                "the deliveries waited for a poll"
            );
        }
        1 => {
            for len in [8000, 1 << 20, 8] {
                port.deliver_with(0, Delivery::new(vec![0u8; len]).batched(), unexpected)?;
            }
            port.sleep(COMPUTING);
        }
        _ => {}
    }
    finish(port, &mut unexpected)
}

fn a_wrong_call_is_refused_and_harms_nothing(port: &mut AnyPort) -> Outcome {
    let me = port.info().address;
    let refusal = |sent: Result<(), SendError<Delivery>>| match sent {
        Err(SendError::Failed(Error::Usage(cause))) => cause,
        other => panic!("not refused: {other:?}"),
    };
    assert!(refusal(port.deliver(99.into(), Delivery::new(()))).contains("no rank 99"));
    assert!(
        refusal(port.deliver(me, Delivery::new(payload(me, LARGEST + 1))))
            .contains(&format!("_bytes` = {LARGEST}"))
    );
    assert!(matches!(port.collect(Collective::Sum, &[0; 9]), Err(Error::Usage(_))));
    port.finish()?;
    assert!(refusal(port.deliver(me, Delivery::new(()))).contains("the phase"));
    assert!(matches!(port.wait()?, Event::Finished));
    assert!(refusal(port.deliver(me, Delivery::new(()))).contains("call `begin`"));
    port.begin()
}

fn closing_with_work_in_flight_ends_and_says_what_was_lost(port: &mut AnyPort) -> Outcome {
    let me = port.info().address;
    let (all, index) = everyone(port);
    let pool = Pool::new(300_000, all.len())?;
    for &to in &all {
        port.request(to, Request::new(payload(me, 70_000)).answer_into(pool.take_full().unwrap()))?;
    }
    for len in [8, 300_000, 300_000] {
        port.deliver(all[1], Delivery::new(payload(me, len)).acknowledged())?;
    }
    // One port takes the deliveries, keeps all else, and goes on while the others are closing.
    let mut kept = Vec::new();
    let mut due_deliveries = if index == 1 { 3 * all.len() } else { 0 };
    while due_deliveries > 0 {
        match port.wait()? {
            Event::Delivery { .. } => due_deliveries -= 1,
            event => kept.push(event),
        }
    }
    // Port 0 has polled for none of the requests. The port that polls may have been told so.
    let closed = port.close();
    let is_lost = matches!(&closed, Err(Error::Lost(what)) if what.contains("lost its request to"));
    assert!(is_lost || (index == 1 && closed.is_ok()), "{closed:?}");
    drop(kept);
    assert_eq!(pool.available(), all.len());
    assert_eq!(port.poll(None).unwrap_err().to_string(), "the port is closed");
    Ok(())
}
