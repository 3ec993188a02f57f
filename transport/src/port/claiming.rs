//! Requests that are waited for as operations, and not through their events.

use super::{Port, Transport};
use crate::engine::operations::{Goal, OperationId};
use crate::engine::{Site, Subject};
use crate::{Address, Error, Event, Failure, Payload, Request, SendError};

/// What has come of a request that was tried at once.
pub(crate) enum Attempt {
    Ended(Result<Payload, Failure>),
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

    /// Sends a request and waits for the next event, which is mostly its response. Any other stays for the program.
    #[inline]
    #[track_caller]
    pub(crate) fn attempt_call(
        &mut self,
        to: Address,
        request: Request,
        name: &'static str,
    ) -> Result<Attempt, Error> {
        let asked = match self.request(to, request) {
            Ok(asked) => asked,
            Err(SendError::Full(request)) => {
                return self.start_call(to, request, name).map(Attempt::UnderWay);
            }
            Err(SendError::Failed(error)) => return Err(error),
        };
        let peer = self.number(to)?;
        let site = Site::here(name).about(Subject::Peer(peer));
        match self.next_event(&site, None, 0)? {
            Some(Event::Response { id, result, .. }) if id == asked => {
                return Ok(Attempt::Ended(result));
            }
            Some(event) => self.put_back(event),
            None => {}
        }
        let channel = self.channel_index;
        self.engine().call(|core| {
            let operation = core.services.operations.start(Goal::Call { peer, name });
            core.protocol.claim(channel, asked, operation);
            Ok(Attempt::UnderWay(operation))
        })
    }
}
