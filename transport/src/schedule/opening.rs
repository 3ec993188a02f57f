//! The first exchange of every collective, in which the members compare their calls. Short data travels with those.
//!
//! Recursive doubling needs a power of two. So the first members pair up until that many are left, and the second of each
//! pair stands for both. Those *players* then meet their neighbours at a distance of 1, 2, 4 and so on. After each round a
//! player speaks for a run of consecutive members, twice as long as before.

use super::Wires;
use super::team::Team;
use super::{CollectiveCall, Received};
use crate::Error;
use crate::message::check_member;

/// The other side of a message of the first exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Partner {
    /// A member that has left the rounds to this one.
    Bystander,
    /// A player that speaks for the run before this one's.
    EarlierPlayer,
    /// One that speaks for the run after.
    LaterPlayer,
    /// The player that stands in for this member, and in the end speaks for all.
    StandIn,
}

/// What a member has of the data that travels with the calls.
pub(super) trait Cargo {
    /// What is sent, end to end.
    fn pieces(&self, receiver: Partner) -> [&[u8]; 2];

    /// Takes in what a peer has sent. Returns whether that is well formed.
    fn unpack(&mut self, bytes: &[u8], sender: Partner) -> bool;
}

impl Cargo for () {
    #[inline]
    fn pieces(&self, _: Partner) -> [&[u8]; 2] {
        [&[], &[]]
    }

    #[inline]
    fn unpack(&mut self, bytes: &[u8], _: Partner) -> bool {
        bytes.is_empty()
    }
}

/// One turn of a member in the first exchange. It sends before it receives.
#[derive(Clone, Copy, Debug)]
pub(super) struct Meeting {
    pub(super) member: usize,
    pub(super) partner: Partner,
    pub(super) sends: bool,
    pub(super) receives: bool,
}

impl Meeting {
    #[inline(always)]
    fn of_players(me: usize, member: usize) -> Self {
        let partner = if member < me { Partner::EarlierPlayer } else { Partner::LaterPlayer };
        Self { member, partner, sends: true, receives: true }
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

    /// The turn of this member with this number, if it has so many.
    #[inline(always)]
    fn turn(self, me: usize, number: u32) -> Option<Meeting> {
        if self.pairs == 0 {
            return (1 << number < self.players).then(|| Meeting::of_players(me, me ^ 1 << number));
        }
        let Role::Player { index, stands_for_two } = self.role(me) else {
            let turn =
                Meeting { member: me + 1, partner: Partner::StandIn, sends: true, receives: true };
            return (number == 0).then_some(turn);
        };
        let rounds = self.players.ilog2();
        let round = number.wrapping_sub(stands_for_two.into());
        if round < rounds {
            return Some(Meeting::of_players(me, self.member(index ^ 1 << round)));
        }
        let [receives, sends] = [number == 0, round == rounds];
        (stands_for_two && (receives || sends)).then(|| Meeting {
            member: me - 1,
            partner: Partner::Bystander,
            sends,
            receives,
        })
    }
}

impl<W: Wires> Team<W> {
    /// Waits until all members have made this call.
    pub(crate) async fn agree(&mut self) -> Result<(), Error> {
        self.agree_with(&mut ()).await
    }

    pub(super) async fn agree_on_root(&mut self, root: usize) -> Result<(), Error> {
        self.agree().await?;
        check_member(root, self.size)
    }

    /// The same, and `cargo` comes to have every member's.
    pub(super) async fn agree_with(&mut self, cargo: &mut impl Cargo) -> Result<(), Error> {
        let pairing = Pairing::new(self.size);
        let call = self.intent.call;
        for number in 0.. {
            let turn = match self.locality() {
                None => pairing.turn(self.me, number),
                Some(locality) => locality.meetings.get(number as usize).copied(),
            };
            let Some(Meeting { member, partner, sends, receives }) = turn else {
                break;
            };
            let [first, second] = cargo.pieces(partner);
            let message = [first, second, bytemuck::bytes_of(&call)];
            if sends && !self.post_directly(member, &message) {
                self.post(member, &message).await?;
            }
            let mut take = |bytes: &[u8]| cargo.unpack(bytes, partner);
            if receives && !self.receive_in_place_with_call(member, &mut take) {
                self.receive_with_call(member, take).await?;
            }
        }
        Ok(())
    }

    /// The short cut for [`receive_with_call`](Self::receive_with_call). Returns whether it has worked.
    #[inline(always)]
    pub(super) fn receive_in_place_with_call(
        &mut self,
        from: usize,
        take: &mut impl FnMut(&[u8]) -> bool,
    ) -> bool {
        let peer = self.peer(from);
        let call = &self.intent.call;
        self.wires
            .receive_in_place(peer, |message| call.strip_from(message).is_some_and(&mut *take))
    }

    /// `take` gets what has come with the peer's call, if the calls are the same. It returns whether that is as it should be.
    pub(super) async fn receive_with_call(
        &mut self,
        from: usize,
        take: impl FnOnce(&[u8]) -> bool,
    ) -> Result<(), Error> {
        let Received { payload, foreign_type } = self.wires.receive(self.peer(from)).await?;
        if foreign_type.is_none() && self.intent.call.strip_from(&payload).is_some_and(take) {
            return Ok(());
        }
        let theirs = payload.last_chunk().unwrap_or(&[0; size_of::<CollectiveCall>()]);
        Err(self.mismatch(from, bytemuck::pod_read_unaligned(theirs), foreign_type))
    }

    #[cold]
    fn mismatch(
        &self,
        from: usize,
        theirs: CollectiveCall,
        foreign_type: Option<Box<str>>,
    ) -> Error {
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
