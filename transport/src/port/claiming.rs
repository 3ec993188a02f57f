//! Requests that are waited for as operations, and not through their events.

use super::Port;
use crate::engine::operations::{Goal, OperationId};
use crate::engine::{Site, Subject};
use crate::{Address, Error, Event, Failure, Payload, Request, RequestId};

/// What has come of a request that was tried at once.
pub(crate) enum Attempt<T> {
    Ended(T),
    /// This ends with its [answer](crate::engine::operations::Answered).
    UnderWay(OperationId),
}

impl Port {
    /// Starts a request, which is the call with this name.
    pub(crate) fn start_call(
        &mut self,
        to: Address,
        request: Request,
        name: &'static str,
    ) -> Result<OperationId, Error> {
        let peer = self.number(to)?;
        let channel = self.channel_index;
        self.engine().start_call(channel, peer, request, name)
    }

    /// Sends a request from where it lies, unless there is no room for it.
    #[inline]
    pub(crate) fn try_request(
        &mut self,
        to: Address,
        request: &mut Request,
    ) -> Result<Option<RequestId>, Error> {
        let peer = self.number(to)?;
        let channel = self.channel_index;
        self.engine().request(channel, peer, request)
    }

    /// Waits for the next event, which is mostly the response to `asked`, and then has `read` read that. Any other event stays
    /// for the program.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn attempt_call<T>(
        &mut self,
        to: Address,
        asked: RequestId,
        name: &'static str,
        read: impl FnOnce(&mut Result<Payload, Failure>) -> T,
    ) -> Result<Attempt<T>, Error> {
        let peer = self.number(to)?;
        let mut polled = self.next_event(&Site::here(name).about(Subject::Peer(peer)), None, 0);
        if let Ok(Some(Event::Response { id, result, .. })) = &mut polled
            && *id == asked
        {
            return Ok(Attempt::Ended(read(result)));
        }
        if let Some(event) = polled? {
            self.put_back(event);
        }
        let channel = self.channel_index;
        self.engine().call(|core| {
            let operation = core.services.operations.start(Goal::Call { peer, name });
            core.protocol.claim(channel, asked, operation);
            Ok(Attempt::UnderWay(operation))
        })
    }
}
