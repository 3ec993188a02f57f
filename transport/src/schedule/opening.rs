//! The first exchange of every collective, in which the members compare their calls. Short data travels with those.
//!
//! Recursive doubling needs a power of two. So the first members pair up until that many are left, and the second of each
//! pair stands for both. Those *players* then meet their neighbours at a distance of 1, 2, 4 and so on. After each round a
//! player speaks for a run of consecutive members, twice as long as before.

use super::Call;
use super::team::{Received, Team, Wires};
use crate::Error;
use crate::message::check_member;

/// Who has sent a message of the first exchange.
#[derive(Clone, Copy)]
pub(super) enum Sender<'a> {
    /// The member before this one, which takes no part in the rounds.
    Bystander,
    /// A player that speaks for the run before this one's. It has been sent these bytes in return.
    EarlierPlayer { sent: &'a [u8] },
    /// One that speaks for the run after.
    LaterPlayer,
    /// The player that has stood in for this member, and now speaks for all.
    StandIn,
}

/// What a member has of the data that travels with the calls.
pub(super) trait Cargo {
    fn pack(&self, message: &mut Vec<u8>);

    /// Takes in what a peer has packed. Returns whether that is well formed.
    fn unpack(&mut self, bytes: &[u8], sender: Sender<'_>) -> bool;
}

impl Cargo for () {
    fn pack(&self, _: &mut Vec<u8>) {}

    fn unpack(&mut self, bytes: &[u8], _: Sender<'_>) -> bool {
        bytes.is_empty()
    }
}

/// What a member does before and after the players' rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It leaves all to the next member.
    Bystander,
    Player {
        index: usize,
        stands_for_two: bool,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Pairing {
    players: usize,
    pairs: usize,
}

impl Pairing {
    #[inline]
    pub(super) fn new(members: usize) -> Self {
        let players = 1 << members.ilog2();
        Self { players, pairs: members - players }
    }

    pub(super) fn players(self) -> usize {
        self.players
    }

    #[inline]
    pub(super) fn role(self, member: usize) -> Role {
        if member >= 2 * self.pairs {
            Role::Player { index: member - self.pairs, stands_for_two: false }
        } else if member.is_multiple_of(2) {
            Role::Bystander
        } else {
            Role::Player { index: member / 2, stands_for_two: true }
        }
    }

    #[inline]
    pub(super) fn member(self, player: usize) -> usize {
        if player < self.pairs { 2 * player + 1 } else { player + self.pairs }
    }

    #[inline]
    pub(super) fn distances(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.players.ilog2()).map(|round| 1 << round)
    }
}

impl<W: Wires> Team<W> {
    /// Waits until all members have made this call.
    #[inline]
    pub(crate) async fn agree(&mut self) -> Result<(), Error> {
        self.agree_with(&mut ()).await
    }

    pub(super) async fn agree_on_root(&mut self, root: usize) -> Result<(), Error> {
        self.agree().await?;
        check_member(root, self.size)
    }

    /// The same, and `cargo` comes to have every member's.
    #[inline]
    pub(super) async fn agree_with(&mut self, cargo: &mut impl Cargo) -> Result<(), Error> {
        let pairing = Pairing::new(self.size);
        let Role::Player { index, stands_for_two } = pairing.role(self.me) else {
            self.send_with_call(self.me + 1, |message| cargo.pack(message)).await?;
            return self
                .receive_with_call(self.me + 1, |bytes, _| cargo.unpack(bytes, Sender::StandIn))
                .await;
        };
        if stands_for_two {
            self.receive_with_call(self.me - 1, |bytes, _| cargo.unpack(bytes, Sender::Bystander))
                .await?;
        }
        for distance in pairing.distances() {
            let partner = pairing.member(index ^ distance);
            let is_earlier = partner < self.me;
            self.send_with_call(partner, |message| cargo.pack(message)).await?;
            self.receive_with_call(partner, |bytes, sent| {
                cargo.unpack(
                    bytes,
                    if is_earlier { Sender::EarlierPlayer { sent } } else { Sender::LaterPlayer },
                )
            })
            .await?;
        }
        if stands_for_two {
            self.send_with_call(self.me - 1, |message| cargo.pack(message)).await?;
        }
        Ok(())
    }

    #[inline]
    pub(super) async fn send_with_call(
        &mut self,
        to: usize,
        pack: impl FnOnce(&mut Vec<u8>),
    ) -> Result<(), Error> {
        self.message.clear();
        pack(&mut self.message);
        self.message.extend_from_slice(bytemuck::bytes_of(&self.intent.call));
        let departure = self.wires.send(self.peer(to), &self.message).await?;
        self.note_departure(departure);
        Ok(())
    }

    /// `take` gets what has come with the peer's call, if the calls are the same, and what this member last packed. It
    /// returns whether the first is as it should be.
    #[inline]
    pub(super) async fn receive_with_call(
        &mut self,
        from: usize,
        mut take: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<(), Error> {
        let own = bytemuck::bytes_of(&self.intent.call);
        let sent = &self.message[..self.message.len().saturating_sub(own.len())];
        let mut take =
            |message: &[u8]| message.strip_suffix(own).is_some_and(|bytes| take(bytes, sent));
        let peer = self.peer(from);
        if self.wires.receive_in_place(peer, &mut take).await? {
            return Ok(());
        }
        let Received { payload, foreign_type } = self.wires.receive(peer).await?;
        if foreign_type.is_none() && take(&payload) {
            return Ok(());
        }
        let theirs = payload.last_chunk().unwrap_or(&[0; size_of::<Call>()]);
        Err(self.mismatch(from, bytemuck::pod_read_unaligned(theirs), foreign_type))
    }

    #[cold]
    fn mismatch(&self, from: usize, theirs: Call, foreign_type: Option<Box<str>>) -> Error {
        let own = self.intent.call;
        let mut cause = format!(
            "the collectives differ: {} called {own}, and {} called {theirs}{}",
            self.address(self.me),
            self.address(from),
            own.hidden_difference(&theirs)
        );
        if let Some(foreign_type) = foreign_type.filter(|_| own.is_same_kind(&theirs)) {
            cause += &format!(
                ", of another type: the first has {}, and the second {foreign_type}",
                self.intent.item_type
            );
        }
        Error::Aborted(cause)
    }
}
