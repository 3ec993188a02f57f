//! The messages that the transport has no room for yet.

use std::collections::{BTreeMap, VecDeque};

use fabric_transport::{Delivery, Payload, Request, RequestId, SendError};

use crate::Error;
use crate::comm::communicator::Communicator;
use crate::compute::scheduler::Departure;
use crate::compute::throttle::{NOTICE_TAG, Notice};

/// An input of a line, which lies at `step` in it.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) line: usize,
    pub(crate) step: usize,
    pub(crate) block: u64,
    pub(crate) owner: u32,
}

pub(crate) enum PendingSend {
    Request(Wanted, Request),
    Partial(Departure),
    Notice(Notice),
}

/// What the transport has taken.
pub(crate) enum Sent {
    Request(Wanted, RequestId),
    Partial(u32, Departure),
}

/// Each kind has limits of its own, and so a queue of its own for each rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Notice,
    Request,
    Partial,
}

#[derive(Default)]
pub(crate) struct Outbox(BTreeMap<(u32, Kind), VecDeque<PendingSend>>);

/// The message, if it was refused.
fn refusal<T, M>(
    result: Result<T, SendError<M>>,
    taken: impl FnOnce(T),
) -> Result<Option<M>, Error> {
    match result {
        Ok(value) => {
            taken(value);
            Ok(None)
        }
        Err(SendError::Full(message)) => Ok(Some(message)),
        Err(SendError::Failed(error)) => Err(error.into()),
    }
}

impl PendingSend {
    /// Comes back if there is no room.
    fn send(
        self,
        comm: &mut Communicator<'_>,
        rank: u32,
        tell: &mut impl FnMut(Sent),
    ) -> Result<Option<Self>, Error> {
        let to = comm.address(rank);
        let port = &mut comm.port;
        Ok(match self {
            Self::Request(wanted, request) => {
                refusal(port.request(to, request), |id| tell(Sent::Request(wanted, id)))?
                    .map(|request| Self::Request(wanted, request))
            }
            Self::Partial(departure) => {
                let delivery =
                    Delivery::new(departure.packed.clone()).tag(departure.id.tag()).acknowledged();
                if refusal(port.deliver(to, delivery), drop)?.is_some() {
                    return Ok(Some(Self::Partial(departure)));
                }
                tell(Sent::Partial(rank, departure));
                None
            }
            Self::Notice(notice) => {
                let delivery = Delivery::new(Payload::of(&notice)).tag(NOTICE_TAG);
                refusal(port.deliver(to, delivery), drop)?.map(|_| self)
            }
        })
    }
}

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn push(&mut self, rank: u32, pending: PendingSend) {
        let kind = match pending {
            PendingSend::Request(..) => Kind::Request,
            PendingSend::Partial(_) => Kind::Partial,
            PendingSend::Notice(_) => Kind::Notice,
        };
        self.0.entry((rank, kind)).or_default().push_back(pending);
    }

    /// Sends each queue until the transport is full for it.
    pub(crate) fn send(
        &mut self,
        comm: &mut Communicator<'_>,
        mut tell: impl FnMut(Sent),
    ) -> Result<(), Error> {
        for (&(rank, _), queue) in &mut self.0 {
            while let Some(pending) = queue.pop_front() {
                if let Some(refused) = pending.send(comm, rank, &mut tell)? {
                    queue.push_front(refused);
                    break;
                }
            }
        }
        self.0.retain(|_, queue| !queue.is_empty());
        Ok(())
    }
}
