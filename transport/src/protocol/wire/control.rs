//! The protocol's own records, which no program sees, and the values that they carry.

use serde::{Deserialize, Serialize};

use super::Envelope;
use crate::buffer::Location;
use fabric_contract::RemoteKey;

/// The most that the body of a control record has.
pub(crate) const CONTROL_BYTES: usize = 3900;
/// The same for [`Control::ReadyToSend`].
pub(crate) const OFFER_BYTES: usize = 72;

/// What a wave sums.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) sent: u64,
    pub(crate) received: u64,
    pub(crate) quiescing: u64,
    /// The ports that are closing, and have nothing left to do on any channel.
    pub(crate) closing: u64,
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sent: self.sent + other.sent,
            received: self.received + other.received,
            quiescing: self.quiescing + other.quiescing,
            closing: self.closing + other.closing,
        }
    }
}

/// How a large payload gets from its sender to its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Route {
    /// It waits for [`Control::ClearToSend`].
    Push,
    /// It has been sent with this tag, and waits in the library for its receive.
    Ahead { tag: u32 },
    /// The receiver reads it, and then sends [`Control::Taken`].
    Read(RemoteKey),
    /// The receiver maps it and sends [`Control::Taken`], or else treats it as `Push`.
    Mapped(Location),
}

impl Route {
    /// Whether the receiver reaches into the sender's memory, at a time of its own choice.
    pub(crate) fn is_exposed(self) -> bool {
        matches!(self, Self::Read(_) | Self::Mapped(_))
    }
}

/// The announcement of a large message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) envelope: Envelope,
    /// The sender's name for the payload.
    pub(crate) key: u32,
    pub(crate) len: u32,
    /// With checksums, the payload's CRC-32.
    pub(crate) sum: u32,
    pub(crate) route: Route,
}

/// Why a request has no answer, as far as its server can say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Refusal {
    Cancelled,
    Unanswered,
    /// The program never saw the request.
    Unseen,
    TooLarge,
}

/// What a port's program is doing, for the report of a peer that waits for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Activity {
    #[default]
    Working,
    Finishing,
    Collecting,
    Receiving,
    WaitingInOpenPhase,
    WaitingBetweenPhases,
}

/// The protocol's own records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Control<'a> {
    ReadyToSend(Offer),
    /// A receive with this tag is posted for the payload.
    ClearToSend {
        key: u32,
        tag: u32,
        is_pooled: bool,
    },
    /// The payload has been read, or is not wanted.
    Taken {
        key: u32,
    },
    /// The payloads that were sent ahead with these tags, a bit each, have landed. They were charged so much.
    Landed {
        tags: u32,
        charge: u32,
    },

    /// Messages of this cost have been consumed.
    Credit {
        channel: u32,
        cost: u32,
    },
    Borrow {
        channel: u32,
    },
    Lend {
        channel: u32,
        may_send_ahead: bool,
    },
    Recall {
        channel: u32,
    },
    Repay {
        channel: u32,
    },

    Acknowledge {
        channel: u32,
        tag: u64,
        was_seen: bool,
    },
    /// The end of a request whose answer is not in a message: it was refused, or went to its posted receive.
    Answered {
        id: u32,
        refusal: Option<Refusal>,
        sum: u32,
    },
    /// If its asker has closed, the request is cancelled only once the program has seen it.
    Cancel {
        id: u32,
        is_orphaned: bool,
    },

    /// A subtree's part of a wave. The epoch is the number of ranks that the job has agreed to be lost.
    Up {
        epoch: u32,
        channel: u32,
        sum: Tally,
    },
    /// The result of a wave.
    Down {
        epoch: u32,
        channel: u32,
        sum: Tally,
    },
    /// It is passed to the matcher.
    Notice {
        bytes: &'a [u8],
    },
    /// A greeting is for `connect`. A quiet port is counting its last records, and these are not among them.
    Ping {
        is_greeting: bool,
        is_quiet: bool,
    },
    Pong {
        is_greeting: bool,
        is_quiet: bool,
        activity: Activity,
    },
    /// Asks whether a debugger holds this port, which the receiver may see on its node.
    Inquiry {
        suspect: u32,
    },
    /// Says that one does.
    Vouch {
        suspect: u32,
    },
    /// Every port of the sender's subtree is stuck.
    Stuck {
        view: u32,
        survey: &'a [u8],
    },
    /// Starts the next survey for a deadlock.
    Recount {
        view: u32,
    },
    /// The job has failed. If no port is lost, it is deadlocked.
    Abort {
        lost: Option<u32>,
        cause: &'a str,
    },

    /// The job goes on without this rank, which may be the receiver's.
    Lost {
        rank: u32,
        cause: &'a str,
    },
    /// Ordered messages and collectives fail until the agreement with this number.
    Revoke {
        agreement: u64,
    },
    /// It is passed to the agreement.
    Vote {
        bytes: &'a [u8],
    },

    /// The sender has begun to close. `calls` is what it had started on each channel.
    Closing {
        epoch: u32,
        calls: &'a [u8],
    },
    /// Every port on the sender's side of the tree has begun to close.
    AllClosing {
        epoch: u32,
    },
    /// The sender's subtree has closed.
    Bye,
}

impl<'a> Control<'a> {
    /// Writes the body of the record into `room`, which must be large enough.
    pub(crate) fn encode<'b>(&self, room: &'b mut [u8]) -> &'b [u8] {
        postcard::to_slice(self, room).expect("every control record fits a packet")
    }

    pub(crate) fn decode(body: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(body).ok()
    }

    /// Whether closing counts this record. Those that do the counting, or go on during it, are left out.
    pub(crate) fn is_counted(&self) -> bool {
        match *self {
            Self::Up { .. } | Self::Down { .. } | Self::Bye | Self::Abort { .. } => false,
            Self::Lost { .. } | Self::Revoke { .. } | Self::Vote { .. } => false,
            Self::Ping { is_quiet, .. } | Self::Pong { is_quiet, .. } => !is_quiet,
            _ => true,
        }
    }

    /// That of a record which belongs to one tree.
    pub(crate) fn epoch(&self) -> Option<u32> {
        match *self {
            Self::Up { epoch, .. }
            | Self::Down { epoch, .. }
            | Self::Closing { epoch, .. }
            | Self::AllClosing { epoch } => Some(epoch),
            _ => None,
        }
    }

    /// Whether this record can lead to the end of a call. The others only watch.
    pub(crate) fn is_progress(&self) -> bool {
        match *self {
            Self::Ping { is_greeting, .. } | Self::Pong { is_greeting, .. } => is_greeting,
            Self::Inquiry { .. }
            | Self::Vouch { .. }
            | Self::Stuck { .. }
            | Self::Recount { .. } => false,
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffer::FileId;
    use crate::protocol::wire::Purpose;

    #[test]
    fn the_longest_offer_fits_its_room() {
        let request = Purpose::Request { id: u32::MAX, capacity: Some(u32::MAX) };
        let file = FileId { process: u32::MAX, descriptor: u32::MAX, token: u64::MAX };
        let mapped = Route::Mapped(Location { file, offset: u64::MAX });
        for (purpose, route) in [
            (request, Route::Read(RemoteKey { address: u64::MAX, key: u64::MAX })),
            (Purpose::Delivery { is_acknowledged: true }, mapped),
        ] {
            let envelope = Envelope { purpose, channel: u32::MAX, is_odd: true, tag: u64::MAX };
            let offer = Offer { envelope, key: u32::MAX, len: u32::MAX, sum: u32::MAX, route };
            let offer = Control::ReadyToSend(offer);
            assert_eq!(Control::decode(offer.encode(&mut [0; OFFER_BYTES])), Some(offer));
        }
    }
}
