//! The round trip of a client's call, and its calls a second with 64 under way, on every carrier of this build.
//!
//! The server and the client are two threads, which share only what two processes would.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fabric_backends::{
    Backend, Carrier, Connection, Error, Event, Listening, Options, Transport, run,
};

const UNDER_WAY: usize = 64;
const TRIALS: usize = 5;
const TRIAL_TIME: Duration = Duration::from_millis(200);

/// The median time of a call, with so many under way.
fn seconds_a_call(
    connection: &mut Connection,
    message: &[u8],
    under_way: usize,
) -> Result<f64, Error> {
    let mut trials = Vec::new();
    let mut started = VecDeque::new();
    for _ in 0..TRIALS {
        let start = Instant::now();
        let mut calls = 0u32;
        while !calls.is_multiple_of(64) || start.elapsed() < TRIAL_TIME {
            started.push_back(connection.start(message)?);
            calls += 1;
            if started.len() == under_way {
                let answer = connection.wait(started.pop_front().expect("one is under way"))?;
                assert_eq!(answer.len(), message.len());
            }
        }
        trials.push(start.elapsed().as_secs_f64() / f64::from(calls));
    }
    started.drain(..).try_for_each(|call| connection.wait(call).map(drop))?;
    trials.sort_by(f64::total_cmp);
    Ok(trials[TRIALS / 2])
}

fn measure(mut connection: Connection) -> Result<(), Error> {
    for bytes in [8, 4000, 1_000_000] {
        let message = vec![1; bytes];
        let round_trip_us = 1e6 * seconds_a_call(&mut connection, &message, 1)?;
        let rate = 1.0 / seconds_a_call(&mut connection, &message, UNDER_WAY)?;
        println!("{:<14}{bytes:>9}{round_trip_us:>17.2}{rate:>16.0}", connection.carrier());
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    println!("carrier           bytes  round trip (µs)  calls a second");
    let libraries =
        [Backend::Ofi, Backend::Ucx].into_iter().filter(|library| library.load().is_ok());
    for carrier in
        [Carrier::Auto, Carrier::NoLibrary].into_iter().chain(libraries.map(Carrier::Library))
    {
        let mut listening = Listening::default();
        listening.carrier = carrier;
        listening.network = (carrier == Carrier::NoLibrary).then(|| ([127, 0, 0, 1], 0).into());
        run(&Options::default(), |port| {
            let address = port.listen(&listening)?;
            let open = match listening.network {
                Some(_) => Connection::open_over_network,
                None => Connection::open,
            };
            let waker = port.waker();
            let client = std::thread::spawn(move || {
                let measured = open(&address).and_then(measure);
                waker.wake();
                measured
            });
            while let Some(event) = port.poll(None)? {
                if let Event::Request { payload, responder, .. } = event {
                    port.respond(responder, payload)?;
                }
            }
            client.join().expect("the client does not panic")
        })?;
    }
    Ok(())
}
