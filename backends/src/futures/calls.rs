//! Typed calls, for tasks.

use fabric_transport::{Address, Call, CallError, Cause, Content, Error, Reply, Server, ignore};

use super::Client;

impl Client {
    /// Makes a typed call, and waits for its answer. Dropping the future cancels the call.
    pub async fn call_to<A: Content, R: Content, E: Content>(
        &self,
        server: impl Into<Address>,
        call: Call<A, R, E>,
        argument: A::Passed<'_>,
    ) -> Result<R, CallError<E>> {
        let server = server.into();
        let request = call.request(server, argument)?;
        match self.call(server, request).await {
            Ok(answer) => call.answer(server, &mut Ok(answer)),
            Err(Error::Request(failure)) => call.answer(server, &mut Err(failure)),
            Err(error) => Err(call.failure(server, Cause::Port(error))),
        }
    }

    /// Serves calls until the phase has ended. It takes all that is [`incoming`](Self::incoming), and treats other events as
    /// [`ignore`] does.
    pub async fn serve<S>(&self, server: &mut Server<'_, S>) -> Result<(), Error> {
        let mut incoming = self.incoming();
        while let Some(event) = incoming.receive().await? {
            let other =
                server.dispatch(event, |responder, answer| self.respond(responder, answer))?;
            other.map_or(Ok(()), |other| ignore(&mut (), other))?;
        }
        Ok(())
    }

    /// Answers a deferred call, from any task.
    pub fn reply<R: Content, E: Content>(
        &self,
        reply: Reply<R, E>,
        result: Result<R, E>,
    ) -> Result<(), Error> {
        let (responder, answer) = reply.into_response(result);
        self.respond(responder, answer)
    }
}
