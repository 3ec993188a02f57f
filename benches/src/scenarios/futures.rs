//! Calls of 8 bytes that rank 0 awaits on a runtime with one thread, against the same calls by polling.

use std::time::{Duration, Instant};

use fabric_backends::{Blocking, Client, Error, Event, Payload, Request, ignore};
use tokio::runtime::Runtime;

use super::pingpong::echo;
use crate::bench::{Bench, Outcome, ensure};
use crate::measure::{Run, Unit};

const TASKS: u64 = 128;

async fn calls(client: &Client, count: u64) -> Outcome {
    for number in 0..count {
        ensure(client.call(1, Payload::of(&number)).await?.read::<u64>()? == number)?;
    }
    Ok(())
}

/// Each of so many tasks makes `rounds` calls. With none, the future that drives the port makes them.
fn awaited(
    bench: &mut Bench<'_>,
    runtime: &Runtime,
    tasks: u64,
    rounds: u64,
) -> Outcome<(Duration, u64)> {
    let mut time = Duration::ZERO;
    if bench.rank == 0 {
        time = runtime.block_on(bench.port.drive(async |client| {
            let start = Instant::now();
            let spawn = |client: Client| tokio::spawn(async move { calls(&client, rounds).await });
            let spawned: Vec<_> = (0..tasks).map(|_| spawn(client.clone())).collect();
            calls(&client, if tasks == 0 { rounds } else { 0 }).await?;
            for task in spawned {
                task.await.expect("a task does not panic")?;
            }
            Ok::<_, Error>(start.elapsed())
        }))?;
    }
    bench.finish(&mut echo).map(|()| (time, rounds * tasks.max(1)))
}

fn one_at_a_time(bench: &mut Bench<'_>, rounds: u64) -> Outcome<(Duration, u64)> {
    let start = Instant::now();
    for number in 0..if bench.rank == 0 { rounds } else { 0 } {
        ensure(
            bench.port.call_with(1, Request::new(Payload::of(&number)), ignore)??.read::<u64>()?
                == number,
        )?;
    }
    let time = start.elapsed();
    bench.finish(&mut echo).map(|()| (time, rounds))
}

/// Keeps as many requests open as there are tasks.
fn many_at_a_time(bench: &mut Bench<'_>, rounds: u64) -> Outcome<(Duration, u64)> {
    let start = Instant::now();
    let total = if bench.rank == 0 { rounds * TASKS } else { 0 };
    let mut asked = 0;
    let mut answered = 0;
    while answered < total {
        if asked < total && asked - answered < TASKS {
            bench.port.request_with(1, Request::new(Payload::of(&asked)).tag(asked), ignore)?;
            asked += 1;
        } else if let Event::Response { tag, result, .. } = bench.port.wait()? {
            ensure(result?.read::<u64>()? == tag)?;
            answered += 1;
        }
    }
    let time = start.elapsed();
    bench.finish(&mut echo).map(|()| (time, total))
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    let runtime =
        runtime.map_err(|error| Error::Fabric(format!("cannot start a runtime: {error}")))?;
    let single: [(&str, Run<'_>); 3] = [
        ("call_with", &one_at_a_time),
        ("awaited", &|bench, rounds| awaited(bench, &runtime, 0, rounds)),
        ("awaited_in_task", &|bench, rounds| awaited(bench, &runtime, 1, rounds)),
    ];
    bench.measure(8, "", Unit::Microseconds, &single)?;
    let many: [(&str, Run<'_>); 2] = [
        ("polled_rate", &many_at_a_time),
        ("awaited_rate", &|bench, rounds| awaited(bench, &runtime, TASKS, rounds)),
    ];
    bench.measure(8, &format!("tasks={TASKS}"), Unit::MillionsASecond, &many).map(drop)
}
