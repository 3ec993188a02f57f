//! Awaited calls, between ranks that are threads.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Waker};
use std::time::Duration;

use fabric_backends::{
    AnyPort, Backend, Blocking, Client, Error, Event, Failure, Options, Pool, Request, Transport,
    ignore, run,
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
