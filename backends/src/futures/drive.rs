//! The future that polls a port for its tasks, and the thread that sleeps in its place.

use std::future::poll_fn;
use std::panic::Location;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use fabric_transport::{Config, Error};

use super::hub::Hub;
use super::{Client, SPIN};
use crate::AnyPort;

/// The longest that the port is polled before other tasks get a turn.
const SLICE: Duration = Duration::from_micros(4);
/// Events for the driving task itself need no trip through the runtime. After so many in a row, other tasks get a turn.
const ROUNDS_A_TURN: u32 = 32;

/// After so long, the tasks that wait for messages are checked for whether any can still come.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);
/// How long an idle port that is tied to its thread goes unpolled.
const NAP: Duration = Duration::from_micros(200);

/// A port on loan to its tasks.
struct Poller<'a> {
    /// Where the port goes back to. A stand-in is there meanwhile, in case this is forgotten.
    home: &'a mut AnyPort,
    hub: Arc<Hub>,
    idle_slices: u32,
    /// Each waker that is sent makes the thread poll until something happens, and then wake it.
    sleeper: Option<(mpsc::Sender<Waker>, JoinHandle<()>)>,
    is_asleep: Arc<AtomicBool>,
    /// The task that the thread will wake.
    sleeping_task: Waker,
}

impl<'a> Poller<'a> {
    fn new(home: &'a mut AnyPort, driven_at: &'static Location<'static>) -> Result<Self, Error> {
        if home.0.is_simulated() {
            return Err(Error::Usage(
                "a simulation has its own scheduler, so it cannot run futures".into(),
            ));
        }
        let mut stand_in = AnyPort::of_threads(1, &Config::default())?.remove(0);
        stand_in
            .0
            .give_cause("the future of `drive` was forgotten, and took the port with it".into());
        let is_tied_to_thread = home.0.is_tied_to_thread();
        let hub = Arc::new(Hub::new(std::mem::replace(home, stand_in), driven_at));
        let mut driver = Self {
            home,
            hub,
            idle_slices: 0,
            sleeper: None,
            is_asleep: Arc::default(),
            sleeping_task: Waker::noop().clone(),
        };
        driver.start_sleeper(is_tied_to_thread)?;
        Ok(driver)
    }

    /// The thread may not poll a port that is tied to another, so there it only lets a moment pass.
    fn start_sleeper(&mut self, is_tied_to_thread: bool) -> Result<(), Error> {
        let (orders, received) = mpsc::channel::<Waker>();
        let hub = self.hub.clone();
        let is_asleep = self.is_asleep.clone();
        let thread = std::thread::Builder::new().name("fabric-sleeper".into()).spawn(move || {
            for task in received {
                if is_tied_to_thread {
                    std::thread::sleep(NAP);
                } else {
                    // The driver meets the failure at its next pump.
                    _ = hub.lock_if_unwanted().map(|mut state| state.pump(Some(LONGEST_SLEEP)));
                }
                is_asleep.store(false, Ordering::Release);
                task.wake();
            }
        });
        let thread =
            thread.map_err(|error| Error::Fabric(format!("cannot start a thread: {error}")))?;
        self.sleeper = Some((orders, thread));
        Ok(())
    }

    /// Polls the port for a moment. Returns whether the caller should poll its own future again at once. If not, its
    /// task will be woken.
    fn turn(&mut self, task: &Waker) -> Result<bool, Error> {
        if self.is_asleep.load(Ordering::Acquire) {
            if !self.sleeping_task.will_wake(task) {
                // The future has moved to another task, so the thread must be given that one.
                drop(self.hub.lock());
                task.wake_by_ref();
            }
            return Ok(false);
        }
        let mut has_events = true;
        if let Some(mut state) = self.hub.lock_if_unwanted() {
            has_events = state.pump(Some(SLICE))?;
            if state.take_due(task) && !state.is_any_due() {
                self.idle_slices = 0;
                return Ok(true);
            }
        }
        self.idle_slices = if has_events { 0 } else { self.idle_slices + 1 };
        match &self.sleeper {
            Some((orders, _)) if SLICE * self.idle_slices >= SPIN => {
                self.idle_slices = 0;
                self.sleeping_task.clone_from(task);
                self.is_asleep.store(true, Ordering::Release);
                orders
                    .send(task.clone())
                    .map_err(|_| Error::Fabric("the port's thread has died".into()))?;
            }
            _ => task.wake_by_ref(),
        }
        Ok(false)
    }
}

impl Drop for Poller<'_> {
    fn drop(&mut self) {
        if let Some(port) = self.hub.lock().take_port() {
            *self.home = port;
        }
        if let Some((orders, thread)) = self.sleeper.take() {
            drop(orders);
            _ = thread.join();
        }
    }
}

impl AnyPort {
    /// Runs `body` with a [`Client`] of this port, and polls the port for as long as that takes.
    ///
    /// The future needs no particular runtime. It ends early if the port fails. When it ends or is dropped, calls that are
    /// still open are cancelled, and events that no task has taken go back to the port. A simulated port is refused.
    ///
    /// ```
    /// use fabric_backends::{Error, Event, Options, run};
    ///
    /// run(&Options::default(), |port| {
    ///     let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    ///     runtime.block_on(port.drive(async |client| {
    ///         let server = client.clone();
    ///         tokio::spawn(async move {
    ///             let mut incoming = server.incoming();
    ///             while let Some(Event::Request { responder, .. }) = incoming.receive().await? {
    ///                 server.respond(responder, "42")?;
    ///             }
    ///             Ok::<_, Error>(())
    ///         });
    ///         assert_eq!(*client.call(0, "question").await?, *b"42");
    ///         client.finish().await
    ///     }))
    /// })?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn drive<T, E: From<Error>>(
        &mut self,
        body: impl AsyncFnOnce(Client) -> Result<T, E>,
    ) -> impl Future<Output = Result<T, E>> {
        self.drive_at(Location::caller(), body)
    }

    async fn drive_at<T, E: From<Error>>(
        &mut self,
        driven_at: &'static Location<'static>,
        body: impl AsyncFnOnce(Client) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut driver = Poller::new(self, driven_at)?;
        let mut body = pin!(body(Client::new(driver.hub.clone())));
        poll_fn(|context: &mut Context<'_>| {
            for _ in 0..ROUNDS_A_TURN {
                if let Poll::Ready(result) = body.as_mut().poll(context) {
                    return Poll::Ready(result);
                }
                match driver.turn(context.waker()) {
                    Ok(true) => {}
                    Ok(false) => return Poll::Pending,
                    Err(error) => return Poll::Ready(Err(error.into())),
                }
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await
    }
}
