//! The side that is called.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustc_hash::FxHashMap;

use super::content::{Status, status_of};
use super::{Call, CallError, Calls, Content, NoError, Signature, unreadable};
use crate::{Address, Blocking, Error, Event, Payload, Responder, Transport, ignore};

/// Gets the state, the argument and the right to answer. It puts the answer in the argument's place, or takes that right.
type Procedure<'a, S> = Box<dyn FnMut(&mut S, &mut Payload, &mut Responder) + Send + 'a>;

struct Registered<'a, S> {
    name: &'static str,
    signature: Signature,
    describe_types: fn() -> String,
    procedure: Procedure<'a, S>,
}

/// The handlers of typed calls, and the state that they share.
///
/// A handler runs only inside the server's own methods. One that panics fails its call alone. [`Call`] has an example.
pub struct Server<'a, S> {
    /// What every handler gets.
    pub state: S,
    calls: FxHashMap<u64, Registered<'a, S>>,
    /// The first two calls whose names cannot be told apart.
    clash: Option<[&'static str; 2]>,
}

#[cold]
fn refuse(status: Status, text: String, into: &mut Payload) {
    text.pack(status, into).expect("a string can be serialized");
}

#[inline(always)]
fn pack_result<R: Content, E: Content>(result: Result<R, E>, into: &mut Payload) {
    let packed = match result {
        Ok(answer) => answer.pack(Status::Answer, into),
        Err(error) => error.pack(Status::Failed, into),
    };
    if let Err(cause) = packed {
        refuse(Status::Malformed, cause, into);
    }
}

/// If there is none, the payload becomes the answer that says so.
#[inline(always)]
fn unpack_argument<A: Content>(payload: &mut Payload) -> Option<A> {
    let argument =
        if status_of(payload) == Some(Status::Argument) { A::unpack(payload) } else { None };
    if argument.is_none() {
        refuse(Status::Malformed, unreadable::<A>("argument"), payload);
    }
    argument
}

#[cold]
fn clash([first, second]: [&str; 2]) -> Error {
    Error::Usage(if first == second {
        format!("a server has two handlers for the call `{first}`")
    } else {
        format!("the names of the calls `{first}` and `{second}` have the same hash: rename one")
    })
}

#[cold]
fn message_of(panic: &(dyn Any + Send)) -> String {
    let message = panic.downcast_ref::<String>().map(String::as_str);
    message.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message").into()
}

impl<'a, S> Server<'a, S> {
    /// A server with no calls yet.
    pub fn new(state: S) -> Self {
        Self { state, calls: FxHashMap::default(), clash: None }
    }

    /// Adds a call whose handler cannot fail.
    pub fn on<A: Content, R: Content>(
        self,
        call: Call<A, R>,
        mut handler: impl FnMut(&mut S, A) -> R + Send + 'a,
    ) -> Self {
        self.try_on(call, move |state, argument| Ok::<_, NoError>(handler(state, argument)))
    }

    /// Adds a call whose handler may return the call's error.
    pub fn try_on<A: Content, R: Content, E: Content>(
        self,
        call: Call<A, R, E>,
        mut handler: impl FnMut(&mut S, A) -> Result<R, E> + Send + 'a,
    ) -> Self {
        self.add(
            call,
            Box::new(move |state, payload, _| {
                if let Some(argument) = unpack_argument(payload) {
                    pack_result(handler(state, argument), payload);
                }
            }),
        )
    }

    /// Adds a call that is answered later. Its handler keeps the [`Reply`] in the state, or hands it to a task.
    pub fn on_deferred<A: Content, R: Content, E: Content>(
        self,
        call: Call<A, R, E>,
        mut handler: impl FnMut(&mut S, A, Reply<R, E>) + Send + 'a,
    ) -> Self {
        self.add(
            call,
            Box::new(move |state, payload, responder| {
                if let Some(argument) = unpack_argument(payload) {
                    handler(
                        state,
                        argument,
                        Reply { responder: responder.take(), types: PhantomData },
                    );
                }
            }),
        )
    }

    fn add<A, R, E>(mut self, call: Call<A, R, E>, procedure: Procedure<'a, S>) -> Self {
        let signature = call.signature();
        let describe_types = Call::<A, R, E>::describe_types;
        let registered = Registered { name: call.name, signature, describe_types, procedure };
        if let Some(earlier) = self.calls.insert(signature.name(), registered) {
            self.clash.get_or_insert([earlier.name, call.name]);
        }
        self
    }

    /// Runs the handler of an event that is a call, and gives `respond` the answer. Returns whether it was one.
    #[inline(always)]
    fn serve(
        &mut self,
        event: &mut Event,
        respond: impl FnOnce(&mut Responder, &mut Payload) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        if let Some(names) = self.clash {
            return Err(clash(names));
        }
        let Event::Request { tag, payload, responder, .. } = event else { return Ok(false) };
        let Some(signature) = Signature::of_tag(*tag) else { return Ok(false) };
        match self.calls.get_mut(&signature.name()) {
            Some(known) if known.signature == signature => {
                let run = || (known.procedure)(&mut self.state, payload, responder);
                if let Err(panic) = catch_unwind(AssertUnwindSafe(run)) {
                    refuse(Status::Panicked, message_of(&*panic), payload);
                }
            }
            Some(known) => refuse(Status::OtherTypes, (known.describe_types)(), payload),
            None => refuse(Status::Unknown, String::new(), payload),
        }
        let is_deferred = responder.notifier.is_none();
        match if is_deferred { Ok(()) } else { respond(responder, payload) } {
            // The caller has been told that the answer is too large.
            Err(Error::Usage(_)) if responder.notifier.is_none() => Ok(true),
            answered => answered.map(|()| true),
        }
    }

    /// The same for a server that has no port at hand. Returns an event that is no call.
    #[doc(hidden)]
    pub fn dispatch(
        &mut self,
        mut event: Event,
        respond: impl FnOnce(Responder, Payload) -> Result<(), Error>,
    ) -> Result<Option<Event>, Error> {
        let was_call =
            self.serve(&mut event, |responder, answer| respond(responder.take(), answer.take()))?;
        Ok((!was_call).then_some(event))
    }

    /// Answers an event that is a call, and returns any other.
    #[inline]
    pub fn try_handle(
        &mut self,
        port: &mut impl Transport,
        mut event: Event,
    ) -> Result<Option<Event>, Error> {
        let port = port.as_port_mut();
        let was_call =
            self.serve(&mut event, |responder, answer| port.respond_in_place(responder, answer))?;
        Ok((!was_call).then_some(event))
    }

    /// Answers an event that is a call, and treats any other as [`ignore`] does.
    #[inline(always)]
    pub fn handle(&mut self, port: &mut impl Transport, mut event: Event) -> Result<(), Error> {
        let own = port.as_port_mut();
        let was_call =
            self.serve(&mut event, |responder, answer| own.respond_in_place(responder, answer))?;
        if was_call { Ok(()) } else { ignore(port, event) }
    }

    /// This server as the handler of a call that waits, such as [`Pending::wait_with`](crate::Pending::wait_with).
    #[inline]
    pub fn handler<P: Transport>(&mut self) -> impl FnMut(&mut P, Event) -> Result<(), Error> {
        |port, event| self.handle(port, event)
    }

    /// Makes a call, and serves those that come until it is answered.
    #[track_caller]
    #[inline]
    pub fn call<A: Content, R: Content, E: Content>(
        &mut self,
        port: &mut impl Transport,
        server: impl Into<Address>,
        call: Call<A, R, E>,
        argument: A::Passed<'_>,
    ) -> Result<R, CallError<E>> {
        port.call_to_with(server, call, argument, self.handler())
    }

    /// Serves until a [`Waker`](crate::Waker) of the port's wakes it.
    #[track_caller]
    pub fn run(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        while let Some(event) = port.poll(None)? {
            self.handle(port, event)?;
        }
        Ok(())
    }

    /// Finishes the phase, and serves until every port has.
    #[track_caller]
    pub fn finish(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        port.finish_with(self.handler())
    }
}

impl<S> fmt::Debug for Server<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.calls.values().map(|known| known.name)).finish()
    }
}

/// The right to answer one call, on the port that received it. It can travel between threads. If it is dropped, the caller
/// gets [`Failure::Unanswered`](crate::Failure::Unanswered).
#[derive(Debug)]
pub struct Reply<R, E = NoError> {
    responder: Responder,
    types: PhantomData<fn(R, E)>,
}

impl<R: Content, E: Content> Reply<R, E> {
    /// Answers the call.
    pub fn send(self, port: &mut impl Transport, result: Result<R, E>) -> Result<(), Error> {
        let (responder, answer) = self.into_response(result);
        port.respond(responder, answer)
    }

    #[doc(hidden)]
    pub fn into_response(self, result: Result<R, E>) -> (Responder, Payload) {
        let mut answer = ().into();
        pack_result(result, &mut answer);
        (self.responder, answer)
    }
}
