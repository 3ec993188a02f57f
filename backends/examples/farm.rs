//! A task farm that outlives its workers: `farm TASKS` prints the sum of the squares of 0 to TASKS − 1.
//!
//! Rank 0 hands out the tasks, of 10 ms each. It gives the task of a worker that is lost to another.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Call, Calls, Error, Options, Recovery, Server, Started, Transport, run,
};

const SQUARE: Call<u64, u128> = Call::new("square");

fn square(task: u64) -> u128 {
    std::thread::sleep(Duration::from_millis(10));
    u128::from(task).pow(2)
}

fn hand_out(port: &mut AnyPort, tasks: u64) -> Result<u128, Error> {
    let mut fresh = 0..tasks;
    let mut orphaned = Vec::new();
    let mut idle: Vec<_> = (1..port.info().ranks).collect();
    let mut busy = Vec::new();
    let mut sum = 0;
    loop {
        while !idle.is_empty()
            && let Some(task) = orphaned.pop().or_else(|| fresh.next())
        {
            let worker = idle.remove(0);
            busy.push((port.start_call(worker, SQUARE, &task)?, worker, task));
        }
        if busy.is_empty() {
            // If no worker is left, rank 0 does the rest.
            return Ok(sum + orphaned.into_iter().chain(fresh).map(square).sum::<u128>());
        }
        let calls: Vec<_> = busy.iter().map(|(call, ..)| call as &dyn Started).collect();
        let (call, worker, task) = busy.swap_remove(port.wait_any(&calls)?);
        match call.wait(port)?.map_err(Error::from) {
            Err(Error::PeerLost { .. }) => orphaned.push(task),
            answer => {
                sum += answer?;
                idle.push(worker);
            }
        }
    }
}

fn main() -> Result<(), Error> {
    let tasks = std::env::args().nth(1).and_then(|tasks| tasks.trim().parse().ok());
    let Some(tasks) = tasks else {
        eprintln!("usage: farm TASKS");
        std::process::exit(2);
    };
    let mut options = Options::default();
    options.config.outlives_ranks = true;
    run(&options, |port| {
        if port.info().address.rank == 0 {
            println!("sum {}", hand_out(port, tasks)?);
        }
        let mut server = Server::new(()).on(SQUARE, |(), task| square(task));
        loop {
            match server.finish(port) {
                Err(Error::PeerLost { peer, .. }) if peer.rank != 0 => {
                    port.shrink_with(server.handler())?
                }
                ended => return ended,
            };
        }
    })?;
    Ok(())
}
