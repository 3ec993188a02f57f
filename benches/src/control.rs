//! The state of the machine around a job, measured with no fabric library.
//!
//! A host moves a guest's cores nearer or further apart, and shares them with other work. That can change a figure severalfold
//! from one minute to the next. `diff` tells such drift from change by the jobs' controls.

use std::hint::{black_box, spin_loop};
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::measure::quantile;
use crate::scenarios::pin;

const REPEATS: usize = 9;
const ROUND_TRIPS: u64 = 400;
const SOCKET_ROUND_TRIPS: u64 = 16;
const STEPS: u64 = 40_000;
/// On a busy machine a round trip takes a whole time slice.
const PATIENCE: Duration = Duration::from_millis(50);
const ENDED: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Control {
    /// Of a cache line between the cores of ranks 0 and 1.
    pub(crate) round_trip_ns: f64,
    /// Of some arithmetic, on the slower of those cores.
    pub(crate) step_ns: f64,
    /// Of a byte's round trip between them, over a TCP socket on loopback. Older results have none.
    pub(crate) socket_ns: Option<f64>,
}

/// The controls before and after the job of one round.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Controlled {
    pub(crate) round: u64,
    pub(crate) before: Control,
    pub(crate) after: Control,
}

/// The median time of one of `count` things that `run` does, unless that gives up.
fn median_ns(count: u64, mut run: impl FnMut() -> Option<()>) -> Option<f64> {
    let time = |_| {
        let start = Instant::now();
        run().map(|()| start.elapsed().as_nanos() as f64 / count as f64)
    };
    Some(quantile(&mut (0..REPEATS).map(time).collect::<Option<Vec<_>>>()?, 0.5))
}

/// Independent chains, which fill a core, and so slow down if it is shared.
fn time_step() -> Option<f64> {
    median_ns(STEPS, || {
        let mut chains = [1u64; 6];
        for step in 0..STEPS {
            let step = black_box(step);
            for (turn, chain) in (1..).zip(&mut chains) {
                *chain = chain.rotate_left(turn) ^ step;
            }
        }
        black_box(chains);
        Some(())
    })
}

/// Makes the line odd, and waits until the other thread has made it even.
fn time_round_trip(line: &AtomicU64) -> Option<f64> {
    let start = Instant::now();
    let mut sent = 1;
    let time = median_ns(ROUND_TRIPS, || {
        (0..ROUND_TRIPS).try_for_each(|_| {
            line.store(sent, Ordering::Relaxed);
            let mut polls = 0u32;
            while line.load(Ordering::Relaxed) == sent {
                polls += 1;
                if polls.is_multiple_of(1024) && start.elapsed() > PATIENCE {
                    return None;
                }
            }
            sent += 2;
            Some(())
        })
    });
    line.store(ENDED, Ordering::Relaxed);
    time
}

fn echo(line: &AtomicU64) {
    loop {
        match line.load(Ordering::Relaxed) {
            ENDED => return,
            odd if odd % 2 == 1 => {
                _ = line.compare_exchange(odd, odd + 1, Ordering::Relaxed, Ordering::Relaxed)
            }
            _ => spin_loop(),
        }
    }
}

/// The two ends of a connection, neither of which ever waits.
fn connect_sockets() -> std::io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let sockets = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for socket in &sockets {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
    }
    Ok(sockets)
}

/// Polls for a byte, until the other end has closed or the patience since `start` is spent.
fn await_byte(mut socket: &TcpStream, start: Instant) -> Option<()> {
    while start.elapsed() < PATIENCE {
        match socket.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            read => return matches!(read, Ok(1)).then_some(()),
        }
    }
    None
}

fn time_socket(mut socket: TcpStream) -> Option<f64> {
    let start = Instant::now();
    median_ns(SOCKET_ROUND_TRIPS, || {
        (0..SOCKET_ROUND_TRIPS).try_for_each(|_| {
            socket.write_all(&[0]).ok()?;
            await_byte(&socket, start)
        })
    })
}

fn echo_socket(mut socket: TcpStream) {
    let start = Instant::now();
    while await_byte(&socket, start).is_some() && socket.write_all(&[0]).is_ok() {}
}

impl Control {
    /// It takes a few milliseconds. There is none unless two cores are free.
    pub(crate) fn measure() -> Option<Self> {
        std::thread::available_parallelism().ok().filter(|cores| cores.get() > 1)?;
        let line = &crossbeam::utils::CachePadded::new(AtomicU64::new(0));
        let (asking, echoing) = connect_sockets().ok().map(Into::into).unzip();
        std::thread::scope(|scope| {
            let second = scope.spawn(|| {
                pin(1);
                echo(line);
                echoing.into_iter().for_each(echo_socket);
                time_step()
            });
            let first = scope.spawn(|| {
                pin(0);
                let round_trip_ns = time_round_trip(line)?;
                let socket_ns = asking.and_then(time_socket);
                Some(Self { round_trip_ns, socket_ns, step_ns: time_step()? })
            });
            let own = first.join().ok()??;
            Some(Self { step_ns: own.step_ns.max(second.join().ok()??), ..own })
        })
    }
}
