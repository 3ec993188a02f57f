//! The *keeper*: a thread that tends ports while their programs compute.
//!
//! It looks at each port in intervals. If the program has not polled since the last look, the keeper visits: it absorbs
//! what has arrived, runs the services, and answers pings. So a rank that computes is never taken for lost, and its
//! messages move. Events stay for the program, so no handler ever runs here. [`Config::progress_thread`] only makes the
//! intervals short.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::Thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use crate::engine::{Engine, Tended};
use crate::link::{Visit, Visitor, unless_exiting};
use crate::protocol::tick_period;
use crate::{Config, Error};

/// The nap after something has moved. It doubles whenever nothing has.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
/// The naps of a progress thread. Each waking takes a core from a thread that computes.
const QUICK_BUSY_NAP: Duration = Duration::from_micros(320);
const QUICK_IDLE_NAP: Duration = Duration::from_millis(4);

/// When a port is next looked at.
#[derive(Clone, Copy)]
pub(super) struct Cadence {
    /// The longest naps while messages are on their way, and otherwise.
    busy_nap: Duration,
    idle_nap: Duration,
    pub(super) nap: Duration,
}

impl Cadence {
    pub(super) fn new(config: &Config) -> Self {
        let (busy_nap, idle_nap) = match config.progress_thread {
            true => (QUICK_BUSY_NAP, QUICK_IDLE_NAP),
            false => (QUICK_IDLE_NAP, tick_period(config)),
        };
        Self { busy_nap, idle_nap, nap: idle_nap }
    }

    pub(super) fn after(&mut self, tended: Tended) {
        self.nap = match tended {
            Tended::Moved => SHORTEST_NAP,
            Tended::Moving => self.busy_nap.min(2 * self.nap),
            Tended::Idle => self.idle_nap.min(2 * self.nap),
        };
    }
}

struct Ward {
    visitor: Visitor<Box<dyn Engine>>,
    cadence: Cadence,
    due: Instant,
}

impl Ward {
    /// Returns `false` once the port is gone.
    fn look(&mut self) -> bool {
        if self.visitor.take_polled() {
            self.cadence.nap = self.cadence.idle_nap;
        } else if self.visitor.seems_busy() && self.cadence.nap < self.cadence.idle_nap {
            self.cadence.after(Tended::Idle);
        } else {
            match unless_exiting(|| self.visitor.visit(|engine| tend(&mut **engine)))
                .unwrap_or(Visit::Gone)
            {
                Visit::Done(tended) => self.cadence.after(tended),
                Visit::Busy => self.cadence.after(Tended::Idle),
                Visit::Gone => return false,
            }
        }
        self.due = Instant::now() + self.cadence.nap;
        true
    }
}

/// A back end that panics has left its work half done. Nobody sees that on this thread, so the port fails.
fn tend(engine: &mut dyn Engine) -> Tended {
    catch_unwind(AssertUnwindSafe(|| engine.tend())).unwrap_or_else(|_| {
        engine.fail(Error::Fabric("the back end has panicked on the port's own thread".into()));
        Tended::Idle
    })
}

/// Starts a keeper for these ports. It ends when they have all been dropped, and looks at once if it is unparked.
pub(super) fn start(
    visitors: Vec<Visitor<Box<dyn Engine>>>,
    config: &Config,
) -> Result<Thread, Error> {
    let cadence = Cadence::new(config);
    let due = Instant::now() + cadence.nap;
    let mut wards: Vec<_> =
        visitors.into_iter().map(|visitor| Ward { visitor, cadence, due }).collect();
    Visitor::<()>::prepare_if_alone();
    let keep = move || {
        Visitor::<()>::prepare();
        while let Some(due) = wards.iter().map(|ward| ward.due).min() {
            std::thread::park_timeout(due.saturating_duration_since(Instant::now()));
            let now = Instant::now();
            let was_unparked = now < due;
            wards.retain_mut(|ward| (now < ward.due && !was_unparked) || ward.look());
        }
    };
    let started = std::thread::Builder::new()
        .name("fabric-keeper".into())
        .stack_size(stack_bytes())
        .spawn(keep);
    let started =
        started.map_err(|error| Error::Fabric(format!("cannot start a thread: {error}")))?;
    Ok(started.thread().clone())
}

/// The program's reductions may run on a keeper, so it gets as much stack as a main thread. Only what is used takes memory.
fn stack_bytes() -> usize {
    const LEAST: u64 = 8 << 20;
    const MOST: u64 = 256 << 20;
    getrlimit(Resource::Stack).current.unwrap_or(MOST).clamp(LEAST, MOST) as usize
}
