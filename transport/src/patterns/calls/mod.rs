//! Typed calls: requests whose arguments and answers are Rust values, and a server that finds each one's handler.
//!
//! A call is a plain request on the port's current channel, so phases, credit and deadlines apply to it. Its tag holds a
//! mark, a hash of its name and a hash of its types. A server thus tells a call that it does not know from one that it knows
//! with other types, and says which in its answer. No message is sent to set a call up.

mod content;
mod error;
mod numbers;
mod server;

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

pub use content::{Bulk, Content};
use content::{Status, status_of};
pub use error::{CallError, Cause, NoError};
pub use server::{Reply, Server};

use crate::engine::operations::{Answered, OperationId, Outcome};
use crate::message::channel::hash;
use crate::port::{Attempt, Port, await_response, site_to};
use crate::{Address, Blocking, Error, Event, Failure, Payload, Pending, Request, Transport};

/// The tag of a call, from its highest bits down: the mark, and two hashes of 24 bits.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Signature(u64);

impl Signature {
    const MARK: u64 = 0xca11;
    const HASH_BITS: u32 = 24;

    #[inline]
    fn new(name_hash: u32, types_hash: u64) -> Self {
        let name = Self::MARK << Self::HASH_BITS | u64::from(name_hash >> (32 - Self::HASH_BITS));
        Self(name << Self::HASH_BITS | types_hash >> (64 - Self::HASH_BITS))
    }

    #[inline]
    fn of_tag(tag: u64) -> Option<Self> {
        (tag >> (2 * Self::HASH_BITS) == Self::MARK).then_some(Self(tag))
    }

    #[inline]
    fn name(self) -> u64 {
        self.0 >> Self::HASH_BITS
    }
}

/// A function that one port serves and others call, with an argument `A`, an answer `R` and an error `E`.
///
/// Both sides use the same declaration. Its types are compared by their names and sizes.
///
/// ```
/// use fabric_transport::{Call, Calls, Error, Server, Transport};
///
/// const ADD: Call<u64, u64> = Call::new("add");
///
/// /// Every rank adds to a sum at rank 0, and learns what that has come to.
/// fn add(port: &mut impl Transport, own: u64) -> Result<u64, Error> {
///     let mut server = Server::new(0).on(ADD, |sum, term| {
///         *sum += term;
///         *sum
///     });
///     let so_far = server.call(port, 0, ADD, &own)?;
///     server.finish(port)?;
///     Ok(so_far)
/// }
/// ```
pub struct Call<A, R, E = NoError> {
    name: &'static str,
    name_hash: u32,
    deadline: Option<Duration>,
    types: PhantomData<fn(A) -> Result<R, E>>,
}

impl<A, R, E> Clone for Call<A, R, E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R, E> Copy for Call<A, R, E> {}

impl<A, R, E> fmt::Debug for Call<A, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call({:?})", self.name)
    }
}

impl<A, R, E> Call<A, R, E> {
    /// The call with this name, which no other call of its server may have.
    pub const fn new(name: &'static str) -> Self {
        Self { name, name_hash: hash(name.as_bytes()), deadline: None, types: PhantomData }
    }

    /// The same call, which gives up after this long with [`Failure::Deadline`].
    pub const fn deadline(self, after: Duration) -> Self {
        Self { deadline: Some(after), ..self }
    }

    #[inline]
    fn signature(self) -> Signature {
        let sizes =
            size_of::<A>() as u64 ^ (size_of::<R>() as u64) << 20 ^ (size_of::<E>() as u64) << 40;
        let names = xxhash_rust::xxh3::xxh3_64(type_name::<(A, R, E)>().as_bytes());
        Signature::new(self.name_hash, (names ^ sizes).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn describe_types() -> String {
        fn describe<T>() -> String {
            format!("`{}` (size {})", type_name::<T>(), size_of::<T>())
        }
        let error = if type_name::<E>() == type_name::<NoError>() {
            "no error".into()
        } else {
            format!("error {}", describe::<E>())
        };
        format!("argument {}, answer {} and {error}", describe::<A>(), describe::<R>())
    }

    /// For a caller that makes the request itself.
    #[doc(hidden)]
    #[inline]
    pub fn failure(self, server: Address, cause: Cause<E>) -> CallError<E> {
        CallError { call: self.name, server, cause }
    }
}

impl<A: Content, R: Content, E: Content> Call<A, R, E> {
    /// The request, with no argument yet.
    #[inline(always)]
    fn blank_request(self) -> Request {
        let request = Request::new(()).tag(self.signature().0);
        match self.deadline {
            Some(after) => request.deadline(after),
            None => request,
        }
    }

    #[inline(always)]
    fn fill(
        self,
        request: &mut Request,
        server: Address,
        argument: A::Passed<'_>,
    ) -> Result<(), CallError<E>> {
        A::pack_passed(argument, Status::Argument, &mut request.payload)
            .map_err(|text| self.failure(server, Cause::Malformed(text)))
    }

    #[doc(hidden)]
    pub fn request(
        self,
        server: Address,
        argument: A::Passed<'_>,
    ) -> Result<Request, CallError<E>> {
        let mut request = self.blank_request();
        self.fill(&mut request, server, argument).map(|()| request)
    }

    #[doc(hidden)]
    #[inline(always)]
    pub fn answer(
        self,
        server: Address,
        result: &mut Result<Payload, Failure>,
    ) -> Result<R, CallError<E>> {
        let cause = match result {
            Ok(payload) if status_of(payload) == Some(Status::Answer) => match R::unpack(payload) {
                Some(answer) => return Ok(answer),
                None => Cause::Malformed(unreadable::<R>("answer")),
            },
            Ok(payload) => Self::cause_in(payload),
            Err(failure) => Cause::Request(*failure),
        };
        Err(self.failure(server, cause))
    }

    #[cold]
    fn cause_in(payload: &mut Payload) -> Cause<E> {
        let cause = match status_of(payload) {
            Some(Status::Failed) => {
                return E::unpack(payload)
                    .map_or_else(|| Cause::Malformed(unreadable::<E>("error")), Cause::Handler);
            }
            Some(Status::Unknown) => Some(Cause::Unknown),
            Some(Status::Panicked) => String::unpack(payload).map(Cause::Panicked),
            Some(Status::Malformed) => String::unpack(payload).map(Cause::Malformed),
            Some(Status::OtherTypes) => String::unpack(payload).map(|theirs| {
                Cause::OtherTypes(format!(
                    "the server knows it with {theirs}, and the caller with {}",
                    Self::describe_types()
                ))
            }),
            _ => None,
        };
        cause.unwrap_or_else(|| Cause::Malformed("it was not answered by a `Server`".into()))
    }

    fn pending(port: &Port, operation: OperationId) -> Pending<Result<R, CallError<E>>> {
        Pending::new(port, operation, None, |outcome, _| {
            let Outcome::Value(value) = outcome else { unreachable!("a call ends with a value") };
            let Answered { name, from, mut result } =
                *value.downcast().expect("a call ends with its answer");
            Ok(Self::new(name).answer(from, &mut result))
        })
    }
}

fn unreadable<T>(what: &str) -> String {
    format!("its {what} cannot be read as `{}`", type_name::<T>())
}

/// Typed calls, for every [`Transport`]. A port that is also called makes its calls through [`Server::call`].
pub trait Calls: Transport + Sized {
    /// Makes a call, and waits for its answer. The program's events are kept for its next poll.
    #[track_caller]
    #[inline]
    fn call_to<A: Content, R: Content, E: Content>(
        &mut self,
        server: impl Into<Address>,
        call: Call<A, R, E>,
        argument: A::Passed<'_>,
    ) -> Result<R, CallError<E>> {
        let server = server.into();
        let of_port = |error| call.failure(server, Cause::Port(error));
        let port = self.as_port_mut();
        let mut request = call.blank_request();
        call.fill(&mut request, server, argument)?;
        let attempt = match port.try_request(server, &mut request).map_err(of_port)? {
            Some(asked) => {
                port.attempt_call(server, asked, call.name, |result| call.answer(server, result))
            }
            None => port.start_call(server, request, call.name).map(Attempt::UnderWay),
        };
        match attempt.map_err(of_port)? {
            Attempt::Ended(result) => result,
            Attempt::UnderWay(operation) => {
                Call::<A, R, E>::pending(port, operation).wait(port).map_err(of_port)?
            }
        }
    }

    /// As [`call_to`](Self::call_to), and gives the handler every event that comes meanwhile.
    #[track_caller]
    #[inline]
    fn call_to_with<A: Content, R: Content, E: Content>(
        &mut self,
        server: impl Into<Address>,
        call: Call<A, R, E>,
        argument: A::Passed<'_>,
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), Error>,
    ) -> Result<R, CallError<E>> {
        let server = server.into();
        let of_port = |error| call.failure(server, Cause::Port(error));
        let mut request = call.blank_request();
        call.fill(&mut request, server, argument)?;
        let asked = match self.as_port_mut().try_request(server, &mut request).map_err(of_port)? {
            Some(asked) => asked,
            None => self.request_with(server, request, &mut handle).map_err(of_port)?,
        };
        let site = site_to(self, call.name, server);
        await_response(self, &site, asked, handle, |result| call.answer(server, result))
            .map_err(of_port)?
    }

    /// Starts a call. This never waits: calls beyond [`Config::max_requests`](crate::Config::max_requests) queue.
    fn start_call<A: Content, R: Content, E: Content>(
        &mut self,
        server: impl Into<Address>,
        call: Call<A, R, E>,
        argument: A::Passed<'_>,
    ) -> Result<Pending<Result<R, CallError<E>>>, Error> {
        let server = server.into();
        let mut request = call.blank_request();
        A::pack_passed(argument, Status::Argument, &mut request.payload).map_err(|text| {
            Error::Usage(format!("the call `{}` cannot be made: {text}", call.name))
        })?;
        let port = self.as_port_mut();
        let operation = port.start_call(server, request, call.name)?;
        Ok(Call::<A, R, E>::pending(port, operation))
    }
}

impl<T: Transport> Calls for T {}
