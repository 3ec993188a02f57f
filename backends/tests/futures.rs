//! Awaited calls, between ranks that are threads.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Waker};
use std::time::Duration;

use fabric_backends::{
    AnyPort, Backend, Blocking, Client, Collectives, Error, Event, Failure, Group, Lookup, Mailbox,
    Options, Ordered, Pool, Request, Sum, Transport, Window, ignore, run,
};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

type Outcome = Result<(), Error>;

const A_WHILE: Duration = Duration::from_millis(50);
/// This only detects a hang.
const DEADLINE: Duration = Duration::from_secs(60);

fn block_on<T>(threads: usize, future: impl Future<Output = T>) -> T {
    let mut builder = match threads {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.worker_threads(threads).enable_time().build().unwrap();
    runtime.block_on(async { timeout(DEADLINE, future).await.expect("the ranks hang") })
}

fn on_two_ports(rank: impl Fn(&mut AnyPort) -> Outcome + Sync) -> Outcome {
    let mut options = Options::default();
    options.backend = Backend::Local;
    options.ranks = Some(2);
    options.config.unasked_bytes = 1 << 20;
    run(&options, rank).map(drop)
}

/// Runs two ranks on a runtime of one thread, and again on one of three.
fn passes(rank: impl AsyncFn(Client, u32) -> Outcome + Sync) {
    for threads in [1, 3] {
        on_two_ports(|port| {
            let me = port.info().address.rank;
            block_on(threads, port.drive(async |client| rank(client, me).await))
        })
        .unwrap();
    }
}

/// Each request is answered by a task of its own.
async fn echo(client: Client) -> Outcome {
    let mut incoming = client.incoming();
    while let Some(Event::Request { payload, responder, .. }) = incoming.receive().await? {
        let client = client.clone();
        tokio::spawn(async move { client.respond(responder, payload) });
    }
    Ok(())
}

#[test]
fn far_more_tasks_than_slots_each_get_their_own_answer_phase_after_phase() {
    passes(async |client, me| {
        for phase in 0..3 {
            client.begin()?;
            let server = tokio::spawn(echo(client.clone()));
            let mut tasks = JoinSet::new();
            for task in 0..2000u64 {
                let client = client.clone();
                let question = vec![task + phase; if task % 500 == 0 { 20_000 } else { 1 }];
                tasks.spawn(async move {
                    let answer = client.call(1 - me, question.clone()).await.unwrap();
                    assert_eq!(answer.cast::<u64>().unwrap(), question);
                });
            }
            tasks.join_all().await;
            client.finish().await?;
            server.await.unwrap()?;
        }
        Ok(())
    });
}

#[test]
fn a_sender_is_held_back_by_a_receiver_that_takes_nothing_and_whose_own_calls_still_end() {
    const DELIVERIES: usize = 20_000;
    let sent = Arc::new(AtomicUsize::new(0));
    passes(async |client, me| {
        if me == 0 {
            sent.store(0, Ordering::Relaxed);
            tokio::spawn(echo(client.clone()));
            for _ in 0..DELIVERIES {
                client.deliver(1, &[0u8; 1000]).await?;
                sent.fetch_add(1, Ordering::Relaxed);
            }
            return client.finish().await;
        }
        for _ in 0..3 {
            sleep(A_WHILE).await;
            assert_eq!(*client.call(0, "still there").await?, *b"still there");
        }
        assert!(sent.load(Ordering::Relaxed) < DELIVERIES / 4);
        let mut incoming = client.incoming();
        for _ in 0..DELIVERIES {
            assert!(matches!(incoming.receive().await?, Some(Event::Delivery { .. })));
        }
        client.finish().await?;
        assert!(incoming.receive().await?.is_none());
        Ok(())
    });
}

#[test]
fn a_dropped_call_is_cancelled_and_its_buffer_and_its_place_in_line_come_back() {
    passes(async |client, me| {
        if me == 1 {
            let mut kept = Vec::new();
            let mut incoming = client.incoming();
            let server = client.clone();
            tokio::spawn(async move {
                while let Ok(Some(Event::Request { tag, responder, .. })) = incoming.receive().await
                {
                    match tag {
                        0 => kept.push(responder),
                        1 => server.respond(responder, "answered").unwrap(),
                        _ => drop(responder),
                    }
                }
            });
            return client.finish().await;
        }
        let pool = Pool::new(100_000, 300)?;
        let mut tasks = JoinSet::new();
        while let Some(buffer) = pool.take_full() {
            let client = client.clone();
            tasks.spawn(async move {
                assert!(
                    timeout(A_WHILE, client.call(1, Request::new(()).answer_into(buffer)))
                        .await
                        .is_err()
                );
            });
        }
        tasks.join_all().await;
        assert_eq!(*client.call(1, Request::new(()).tag(1)).await?, *b"answered");
        let unanswered = client.call(1, Request::new(()).tag(2)).await;
        assert_eq!(unanswered.err(), Some(Error::Request(Failure::Unanswered)));
        client.finish().await?;
        assert_eq!(pool.available(), 300);
        Ok(())
    });
}

#[test]
fn an_idle_port_is_not_polled_by_its_runtime_and_wakes_for_a_request() {
    on_two_ports(|port| {
        if port.info().address.rank == 0 {
            std::thread::sleep(10 * A_WHILE);
            port.call_with(1, Request::new(()), ignore)??;
            return Ok(());
        }
        let mut polls = 0;
        let mut driven =
            pin!(port.drive(async |client| match client.incoming().receive().await? {
                Some(Event::Request { responder, .. }) => client.respond(responder, ()),
                other => panic!("unexpected: {other:?}"),
            }));
        block_on(
            1,
            std::future::poll_fn(|context| {
                polls += 1;
                driven.as_mut().poll(context)
            }),
        )?;
        assert!(polls < 200, "{polls}");
        Ok(())
    })
    .unwrap();
}

#[test]
fn the_port_comes_back_with_the_events_that_no_task_took() {
    on_two_ports(|port| {
        let me = port.info().address.rank;
        let client = block_on(
            1,
            port.drive(async |client| {
                client.deliver(me, "kept").await?;
                sleep(A_WHILE).await;
                Ok::<_, Error>(client)
            }),
        )?;
        assert!(matches!(block_on(1, client.call(me, ())), Err(Error::Usage(_))));
        assert!(matches!(port.wait()?, Event::Delivery { payload, .. } if *payload == *b"kept"));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_lost_peer_ends_the_future_and_a_forgotten_future_leaves_a_port_that_says_so() {
    let lost = on_two_ports(|port| {
        if port.info().address.rank == 1 {
            return Err(Error::Usage("rank 1 gave up".into()));
        }
        let ended = block_on(1, port.drive(async |client| client.call(1, ()).await));
        assert!(matches!(ended, Err(Error::PeerLost { .. })), "{ended:?}");
        let mut alone = Options::default();
        alone.backend = Backend::Local;
        let error = run(&alone, |port| {
            let mut forgotten =
                Box::pin(port.drive(async |_| std::future::pending::<Outcome>().await));
            assert!(forgotten.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            std::mem::forget(forgotten);
            port.poll(None)
        });
        assert!(error.unwrap_err().to_string().contains("was forgotten"));
        Ok(())
    });
    assert!(lost.unwrap_err().to_string().contains("rank 1 gave up"));
}

/// Drives the port with a task that only sleeps.
fn drive_idly(port: &mut AnyPort) -> Outcome {
    block_on(
        1,
        port.drive(async |_| {
            sleep(4 * A_WHILE).await;
            Ok(())
        }),
    )
}

#[test]
fn the_answer_to_a_request_from_before_comes_back_with_the_port() {
    on_two_ports(|port| {
        if port.info().index() == 1 {
            let Event::Request { responder, .. } = port.wait()? else { panic!("no request") };
            return port.respond(responder, "answer".into());
        }
        let asked = port.request_with(1, Request::new(()), ignore)?;
        drive_idly(port)?;
        let event = port.poll(Some(DEADLINE))?;
        assert!(matches!(event, Some(Event::Response { id, result: Ok(_), .. }) if id == asked));
        Ok(())
    })
    .unwrap();
}

#[test]
fn the_end_of_a_phase_that_was_finished_before_comes_back_with_the_port() {
    on_two_ports(|port| {
        port.finish()?;
        drive_idly(port)?;
        assert!(matches!(port.poll(Some(DEADLINE))?, Some(Event::Finished)));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_task_that_waits_for_messages_fails_when_every_other_rank_has_returned() {
    let ended = on_two_ports(|port| {
        if port.info().index() == 1 {
            return Ok(());
        }
        block_on(1, port.drive(async |client| client.incoming().receive().await.map(drop)))
    });
    assert!(ended.unwrap_err().to_string().contains("has returned without `finish`"));
}

#[test]
fn collectives_are_awaited_by_many_tasks_over_the_job_and_a_group() {
    passes(async |client, me| {
        let backwards = client.start(|port| Group::new(port, [1, 0]))?;
        let mut tasks = JoinSet::new();
        for len in [0, 1, 1000, 300_000] {
            let sums = client.start(|port| port.start_all_reduce_each(vec![me + 1; len], Sum))?;
            let all = client.start(|port| backwards.over(port).start_all_gather(vec![me; len]))?;
            tasks.spawn(async move { assert!(sums.await.unwrap() == vec![3; len]) });
            tasks.spawn(async move {
                assert!(all.await.unwrap().by_member().eq([vec![1; len], vec![0; len]]));
            });
        }
        tasks.join_all().await;
        Ok(())
    });
}

#[test]
fn ordered_messages_are_awaited_by_a_task_for_each_tag() {
    passes(async |client, me| {
        let peer = 1 - me as usize;
        let exchange = |client: Client, tag: u32| async move {
            for len in [1, 0, 500_000, 1000] {
                let send = client.start(|port| port.start_send(peer, tag, vec![tag + me; len]))?;
                let receive =
                    client.start(|port| port.start_receive::<u32>(peer, tag, Vec::new()))?;
                assert!(receive.await? == vec![tag + 1 - me; len]);
                send.await?;
            }
            Ok(())
        };
        let tasks: JoinSet<_> = (0..4).map(|tag| exchange(client.clone(), tag)).collect();
        tasks.join_all().await.into_iter().collect()
    });
}

#[test]
fn a_task_fills_and_quiesces_a_mailbox_while_another_makes_calls() {
    const ITEMS: u64 = 600_000;
    passes(async |client, me| {
        let peer = 1 - me as usize;
        let server = tokio::spawn(echo(client.clone()));
        let caller = client.clone();
        let call = tokio::spawn(async move { caller.call(1 - me, "meanwhile").await });

        let mut sum = 0;
        let mut mailbox = client.start(|port| {
            Mailbox::new(port, |outbox, item: u64| {
                sum += item;
                if item == ITEMS {
                    outbox.send(peer, 1);
                }
            })
        })?;
        for item in 1..=ITEMS {
            client.send(&mut mailbox, peer, item).await?;
        }
        client.quiesce(&mut mailbox).await?;
        assert_eq!(sum, ITEMS * (ITEMS + 1) / 2 + 1);

        assert_eq!(*call.await.unwrap()?, *b"meanwhile");
        client.finish().await?;
        server.await.unwrap()
    });
}

#[test]
fn a_task_asks_a_lookup_and_gets_every_value() {
    const KEYS: usize = 100_000;
    passes(async |client, me| {
        let mut values = vec![0; KEYS];
        let find = |key: usize| [2 * key + me as usize; 16];
        let take = |index: usize, value: [usize; 16]| values[index] = value[15];
        let mut table = client.start(|port| Lookup::new(port, find, take))?;
        for key in 0..KEYS {
            client.send(&mut table, key % 2, (key, key)).await?;
        }
        client.quiesce(&mut table).await?;
        assert!(values.into_iter().eq((0..KEYS).map(|key| 2 * key + key % 2)));
        Ok(())
    });
}

#[test]
fn accesses_to_remote_memory_are_awaited() {
    const LEN: usize = 50_000;
    on_two_ports(|port| {
        let me = port.info().index();
        let window = Window::<u64>::new(port, 1 + LEN)?;
        let buffer = Pool::new(8 * LEN, 1)?.take_full().unwrap();
        let accesses = port.drive(async |client| {
            let items = vec![me as u64 + 1; LEN];
            client.start(|port| window.start_put(port, 1 - me, 1, &items))?;
            client.start(|port| window.start_flush(port))?.await?;
            let got = client.start(|port| window.start_get(port, 1 - me, 1, buffer))?.await?;
            assert!(got[..] == *bytemuck::cast_slice::<_, u8>(&items));

            let found = client.start(|port| window.start_fetch_add(port, 0, 0, 1))?.await?;
            assert_eq!(client.start(|port| port.start_all_reduce(found, Sum))?.await?, 1);
            let swap = client.start(|port| window.start_compare_swap(port, 0, 0, 2, 9))?;
            let found = swap.await?;
            assert_eq!(client.start(|port| port.start_all_reduce(found, Sum))?.await?, 2 + 9);
            Ok::<_, Error>(())
        });
        block_on(1, accesses)?;
        window.free(port)
    })
    .unwrap();
}

#[test]
fn dropping_the_future_of_an_operation_does_not_cancel_it() {
    passes(async |client, me| {
        if me == 0 {
            let sum = client.start(|port| port.start_all_reduce(1, Sum))?;
            assert!(timeout(A_WHILE, sum).await.is_err());
            client.start(|port| port.start_send(1, 0, ()))?.await?;
        } else {
            client.start(|port| port.start_receive::<u8>(0, 0, Vec::new()))?.await?;
            assert_eq!(client.start(|port| port.start_all_reduce(2, Sum))?.await?, 3);
        }
        client.start(|port| port.start_barrier())?.await
    });
}

#[test]
fn an_operation_from_before_is_awaited_and_one_that_outlives_the_future_is_waited_for() {
    on_two_ports(|port| {
        let before = port.start_all_reduce(1, Sum)?;
        let after = port.drive(async |client| {
            let ranks = before.await?;
            client.start(|port| port.start_all_reduce(ranks, Sum))
        });
        assert_eq!(block_on(1, after)?.wait(port)?, 4);
        Ok(())
    })
    .unwrap();
}

#[test]
fn awaiting_an_operation_of_a_port_that_is_not_driven_is_refused() {
    on_two_ports(|port| {
        let me = port.info().index();
        let message = port.start_receive::<u8>(me, 0, Vec::new())?;
        assert!(matches!(block_on(1, message.into_future()), Err(Error::Usage(_))));
        port.send(me, 0, &[0u8])
    })
    .unwrap();
}

#[test]
fn a_job_is_no_deadlock_while_another_thread_holds_a_client() {
    /// Longer than it takes to find a deadlock.
    const THINKING: Duration = Duration::from_millis(2500);
    on_two_ports(|port| {
        if port.info().index() == 1 {
            port.wait()?;
            return port.send(0, 0, &[7u8]);
        }
        let driven = port.drive(async |client| {
            let reply = client.start(|port| port.start_receive::<u8>(1, 0, Vec::new()))?;
            std::thread::spawn(move || {
                std::thread::sleep(THINKING);
                block_on(1, client.deliver(1, ()))
            });
            reply.await
        });
        assert_eq!(block_on(1, driven)?, [7]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_client_that_is_called_while_it_lends_its_port_is_refused() {
    passes(async |client, _| {
        let refusal = client.start(|_| client.begin()).unwrap_err();
        assert!(refusal.to_string().contains("within its own `start`"), "{refusal}");
        client.finish().await
    });
}

#[test]
fn a_started_reduction_has_as_much_stack_on_the_keeper_as_on_a_main_thread() {
    on_two_ports(|port| {
        let has_run = Arc::new(AtomicUsize::new(0));
        let runs = has_run.clone();
        let deep = move |a: u8, b: u8| {
            let is_on_keeper = std::thread::current().name() == Some("fabric-keeper");
            runs.fetch_add(1, Ordering::Relaxed);
            a + b + if is_on_keeper { use_stack() } else { 0 }
        };
        port.sleep(A_WHILE * port.info().address.rank);
        let sum = port.start_all_reduce(1, deep)?;
        while has_run.load(Ordering::Relaxed) == 0 {
            port.sleep(A_WHILE);
        }
        assert_eq!(sum.wait(port)?, 2);
        Ok(())
    })
    .unwrap();
}

#[inline(never)]
fn use_stack() -> u8 {
    std::hint::black_box(&mut [0; 3 << 20])[0]
}

#[test]
#[cfg(feature = "serde")]
fn typed_calls_are_awaited_and_served_and_a_deferred_one_is_answered_by_a_task() {
    use fabric_backends::{Backend, Call, Calls, Cause, Client, Options, Server, run};

    const DOUBLE: Call<u32, u32, String> = Call::new("double");
    async fn rank(client: Client) -> Result<(), Error> {
        let replier = client.clone();
        let mut server = Server::new(()).on_deferred(DOUBLE, move |(), number, reply| {
            let replier = replier.clone();
            let doubled = number.checked_mul(2).ok_or("too large".to_owned());
            tokio::spawn(async move { replier.reply(reply, doubled) });
        });
        let serving = client.clone();
        let serving = tokio::spawn(async move { serving.serve(&mut server).await });
        let other = 1 - client.info().address.rank;
        let caller = client.clone();
        let calling = tokio::spawn(async move { caller.call_to(other, DOUBLE, &21).await });
        assert_eq!(calling.await.unwrap()?, 42);
        let failed = client.call_to(other, DOUBLE, &u32::MAX).await.unwrap_err();
        assert_eq!(failed.cause, Cause::Handler("too large".into()));
        assert_eq!(client.start(|port| port.start_call(other, DOUBLE, &4))?.await??, 8);
        client.finish().await?;
        serving.await.unwrap()
    }

    let mut options = Options::default();
    options.backend = Backend::Local;
    options.ranks = Some(2);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    run(&options, |port| runtime.block_on(port.drive(rank))).unwrap();
}
