//! Requests and their responses.
//!
//! A request holds a *slot* at its asker until its server has let go of it, even if the program has given up on it.
//! The answer comes in one of three ways:
//!
//! - A short one is a message.
//! - If the request has a large buffer, a receive for it is posted before the request leaves, tagged with the slot.
//!   That receive is never cancelled, which some providers cannot do. The server always sends to it, if only an empty
//!   payload, and `Answered` then says why. With checksums that record always comes, and has the answer's sum.
//! - A long answer to a request with no buffer is offered like any large message, and lands in the port's own memory.
//!
//! A `Cancel` can overtake its request, and then finds nothing to cancel. So it is repeated, at growing intervals.

use std::time::{Duration, Instant};

use slab::Slab;

use super::out_of_turn;
use super::peer::ChannelIndex;
use super::wire::Refusal;
use crate::{Buffer, Failure, RequestId};
use fabric_contract::Fault;

const FIRST_REPEAT: Duration = Duration::from_millis(1);
const SLOWEST_REPEAT: Duration = Duration::from_secs(1);

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Cancelled => Self::Cancelled,
            Refusal::Unanswered | Refusal::Unseen => Self::Unanswered,
            Refusal::TooLarge => Self::TooLarge,
        }
    }
}

/// An id is a serial number above a 16-bit slot. Its low 32 bits travel.
#[inline]
pub(super) fn slot(id: u32) -> usize {
    (id & 0xffff) as usize
}

/// Where the answer to a request goes, and how far it has come.
pub(super) enum Answer {
    Anywhere,
    /// It is copied from its message.
    CopyInto(Buffer),
    /// The fabric has the buffer.
    Posted,
    /// `Answered` has come, and the payload has not.
    Told {
        refusal: Option<Refusal>,
        sum: u32,
    },
    /// The payload has come, and `Answered` has not.
    Landed(Buffer),
    /// The server is lost. The slot is never used again, so that a late payload finds no other receive with its tag.
    Abandoned,
}

/// An open request of this port.
pub(super) struct Asked {
    pub(super) id: RequestId,
    pub(super) peer: u32,
    pub(super) channel: ChannelIndex,
    pub(super) tag: u64,
    pub(super) answer: Answer,
    /// Its deadline or, once it is given up, when to cancel it again.
    timer: Option<Instant>,
    /// Once the program has been told of a failure, the time between cancels.
    repeat: Option<Duration>,
    /// The program has closed the port, and will never learn how the request has ended.
    pub(super) is_orphaned: bool,
    pub(super) claimant: Option<usize>,
}

/// Who learns how a request has ended.
pub(super) struct Asker {
    pub(super) id: RequestId,
    pub(super) peer: u32,
    pub(super) channel: ChannelIndex,
    pub(super) tag: u64,
    pub(super) claimant: Option<usize>,
}

impl Asked {
    pub(super) fn asker(&self) -> Asker {
        let Self { id, peer, channel, tag, claimant, .. } = *self;
        Asker { id, peer, channel, tag, claimant }
    }
    #[inline]
    pub(super) fn is_given_up(&self) -> bool {
        self.repeat.is_some()
    }
}

/// The asker's side.
#[derive(Default)]
pub(super) struct OpenRequests {
    open: Slab<Asked>,
    /// Those that only keep their slots.
    pub(super) abandoned: usize,
    serial: u64,
    /// No timer is earlier than this.
    pub(super) next_timer: Option<Instant>,
}

impl OpenRequests {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.open.len() - self.abandoned
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Asked> {
        self.open
            .iter()
            .map(|(_, asked)| asked)
            .filter(|asked| !matches!(asked.answer, Answer::Abandoned))
    }

    #[inline]
    pub(super) fn open(
        &mut self,
        peer: u32,
        channel: ChannelIndex,
        tag: u64,
        answer: Answer,
        deadline: Option<Instant>,
    ) -> RequestId {
        self.serial += 1;
        let id = RequestId(self.serial << 16 | self.open.vacant_key() as u64);
        self.open.insert(Asked {
            id,
            peer,
            channel,
            tag,
            answer,
            timer: deadline,
            repeat: None,
            is_orphaned: false,
            claimant: None,
        });
        if let Some(deadline) = deadline {
            self.set_timer(deadline);
        }
        id
    }

    /// Returns `false` if the program has been told of the request's end.
    pub(super) fn claim(&mut self, id: RequestId, claimant: usize) -> bool {
        let asked = self.open.get_mut(slot(id.0 as u32));
        let asked = asked.filter(|asked| asked.id == id && !asked.is_given_up());
        asked.map(|asked| asked.claimant = Some(claimant)).is_some()
    }

    /// Whether an open request has a deadline, or is being cancelled.
    pub(super) fn has_timer(&self) -> bool {
        self.iter().any(|asked| asked.timer.is_some())
    }

    fn set_timer(&mut self, at: Instant) {
        self.next_timer = Some(self.next_timer.map_or(at, |next| next.min(at)));
    }

    /// The request that `peer` means by `id`.
    #[inline]
    pub(super) fn find(&mut self, peer: u32, id: u32) -> Result<&mut Asked, Fault> {
        match self.open.get_mut(slot(id)) {
            Some(asked) if asked.peer == peer && asked.id.0 as u32 == id => Ok(asked),
            _ => Err(out_of_turn(peer)),
        }
    }

    pub(super) fn in_slot(&mut self, slot: usize) -> &mut Asked {
        &mut self.open[slot]
    }

    #[inline]
    pub(super) fn close(&mut self, slot: usize) -> Asked {
        self.open.remove(slot)
    }

    /// Keeps the slot of a request that has just been closed. Its id is no request's, since serial numbers start at 1.
    pub(super) fn abandon(&mut self, asked: Asker) {
        let key = self.open.insert(Asked {
            id: RequestId(0),
            peer: asked.peer,
            channel: asked.channel,
            tag: 0,
            answer: Answer::Abandoned,
            timer: None,
            repeat: None,
            is_orphaned: false,
            claimant: None,
        });
        debug_assert_eq!(key, slot(asked.id.0 as u32));
        self.abandoned += 1;
    }

    /// Marks the request as given up, and returns it, unless it has ended or was given up before.
    pub(super) fn give_up(&mut self, id: RequestId, now: Instant) -> Option<&Asked> {
        let key = slot(id.0 as u32);
        let asked =
            self.open.get_mut(key).filter(|asked| asked.id == id && !asked.is_given_up())?;
        asked.repeat = Some(FIRST_REPEAT);
        asked.timer = Some(now + FIRST_REPEAT);
        self.set_timer(now + FIRST_REPEAT);
        Some(&self.open[key])
    }

    /// The requests whose timers have run out. One that is given up is to be cancelled again, and any other is late.
    pub(super) fn expire(&mut self, now: Instant) -> Vec<RequestId> {
        let mut due = Vec::new();
        if self.next_timer.is_none_or(|next| now < next) {
            return due;
        }
        for (_, asked) in
            self.open.iter_mut().filter(|(_, asked)| asked.timer.is_some_and(|at| at <= now))
        {
            due.push(asked.id);
            asked.repeat = asked.repeat.map(|repeat| (4 * repeat).min(SLOWEST_REPEAT));
            asked.timer = asked.repeat.map(|repeat| now + repeat);
        }
        self.next_timer = self.iter().filter_map(|asked| asked.timer).min();
        due
    }
}

/// The tickets of clients' requests have this bit, and those of ranks do not.
pub const CLIENT_TICKET: u64 = 1 << 31;

/// A peer's request that the program has yet to answer.
pub(super) struct Served {
    /// A serial number above the 32-bit slot, so that a late answer finds no later request.
    ticket: u64,
    pub(super) peer: u32,
    pub(super) channel: ChannelIndex,
    pub(super) id: u32,
    pub(super) capacity: Option<u32>,
}

/// The responder's side. The askers' slots bound how many requests can be open here.
#[derive(Default)]
pub(super) struct ServedRequests {
    open: Slab<Served>,
    serial: u64,
}

impl ServedRequests {
    /// Returns the request's ticket.
    #[inline]
    pub(super) fn open(
        &mut self,
        peer: u32,
        channel: ChannelIndex,
        id: u32,
        capacity: Option<u32>,
    ) -> u64 {
        self.serial += 1;
        let ticket = self.serial << 32 | self.open.vacant_key() as u64;
        self.open.insert(Served { ticket, peer, channel, id, capacity });
        ticket
    }

    /// The request with this ticket, unless it has been answered or cancelled.
    #[inline]
    pub(super) fn close(&mut self, ticket: u64) -> Option<Served> {
        let key = ticket as u32 as usize;
        self.open.get(key).filter(|served| served.ticket == ticket)?;
        Some(self.open.remove(key))
    }

    pub(super) fn ticket_of(&self, peer: u32, id: u32) -> Option<u64> {
        self.open
            .iter()
            .find(|(_, served)| served.peer == peer && served.id == id)
            .map(|(_, served)| served.ticket)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Served> {
        self.open.iter().map(|(_, served)| served)
    }

    /// The tickets of the open requests on the channels that `is_wanted` picks.
    pub(super) fn tickets(&self, is_wanted: impl Fn(ChannelIndex) -> bool) -> Vec<u64> {
        let open = self.open.iter().filter(|(_, served)| is_wanted(served.channel));
        open.map(|(_, served)| served.ticket).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_request_is_given_up_once_and_its_cancel_repeats_ever_more_slowly() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut client = OpenRequests::default();
        let id = client.open(1, 0, 0, Answer::Anywhere, Some(at(10)));
        assert_eq!([client.expire(at(9)), client.expire(at(10))], [vec![], vec![id]]);
        assert!(client.give_up(id, at(10)).is_some() && client.give_up(id, at(10)).is_none());
        let repeats: Vec<_> = (11..100).filter(|&ms| !client.expire(at(ms)).is_empty()).collect();
        assert_eq!(repeats, [11, 15, 31, 95]);
    }

    #[test]
    fn a_slot_that_is_used_again_takes_no_late_answer() {
        let mut server = ServedRequests::default();
        let first = server.open(1, 0, 7, None);
        assert!(server.close(first).is_some());
        let second = server.open(1, 0, 8, None);
        assert!(server.close(first).is_none());
        assert_eq!(server.ticket_of(1, 8), Some(second));
    }
}
