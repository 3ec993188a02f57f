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
/// A short message and a long one: the bytes, and the round trips of a repeat.
const SOCKET_MESSAGES: [(usize, u64); 2] = [(1, 16), (256 << 10, 2)];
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
    /// The same for 256 KiB, which the kernel must copy.
    pub(crate) copy_ns: Option<f64>,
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

/// Repeats a read or a write until it has moved `len` bytes. It gives up once the other end has closed, or the patience since `start` is spent.
fn transfer(
    len: usize,
    start: Instant,
    mut step: impl FnMut(usize) -> std::io::Result<usize>,
) -> Option<()> {
    let mut done = 0;
    while done < len && start.elapsed() < PATIENCE {
        match step(done) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            moved => done += moved.ok().filter(|&moved| moved > 0)?,
        }
    }
    (done == len).then_some(())
}

/// The time of each of [`SOCKET_MESSAGES`], there and back. The end that `asks` sends first.
fn time_socket(mut socket: &TcpStream, asks: bool) -> [Option<f64>; 2] {
    SOCKET_MESSAGES.map(|(len, round_trips)| {
        let mut bytes = vec![1; len];
        let start = Instant::now();
        let mut turn = |sends: bool| {
            transfer(len, start, |done| {
                if sends { socket.write(&bytes[done..]) } else { socket.read(&mut bytes[done..]) }
            })
        };
        median_ns(round_trips, || {
            (0..round_trips).try_for_each(|_| turn(asks).and_then(|()| turn(!asks)))
        })
    })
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
                echoing.map(|socket| time_socket(&socket, false));
                time_step()
            });
            let first = scope.spawn(|| {
                pin(0);
                let round_trip_ns = time_round_trip(line)?;
                let [socket_ns, copy_ns] =
                    asking.map_or([None; 2], |socket| time_socket(&socket, true));
                Some(Self { round_trip_ns, socket_ns, copy_ns, step_ns: time_step()? })
            });
            let own = first.join().ok()??;
            Some(Self { step_ns: own.step_ns.max(second.join().ok()??), ..own })
        })
    }
}
