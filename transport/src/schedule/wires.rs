//! How a collective reaches its peers.

use crate::{Error, Payload};

/// The parts of a message that is being sent, end to end. With a fixed number they need no loop.
pub(crate) type Pieces<'a> = [&'a [u8]; 3];

/// A message of a collective.
pub(crate) struct Received {
    pub(crate) payload: Payload,
    /// The type of its items, in words, if that is not the receiver's.
    pub(crate) foreign_type: Option<Box<str>>,
}

/// What has become of a message that was to be written directly into a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Directly {
    Left,
    /// The fabric has its packet, which may need more polling.
    Leaving,
    /// Nothing was sent.
    Declined,
}

/// A message that has not left yet.
#[derive(Clone, Copy)]
pub(crate) enum Leaving<D> {
    InPacket { peer: u32 },
    Until(D),
}

/// Messages to each peer keep their order.
///
/// The calls that are not `async` are short cuts for wires that wait in place. One that declines has done nothing.
pub(crate) trait Wires {
    /// It ends when its message has left.
    type Departure;

    /// Sends a copy, and does not wait for the peer.
    async fn send(
        &mut self,
        peer: u32,
        pieces: &Pieces<'_>,
    ) -> Result<Option<Self::Departure>, Error>;

    /// Waits until the message needs no more polling here.
    async fn await_departure(&mut self, leaving: Leaving<Self::Departure>) -> Result<(), Error>;

    async fn receive(&mut self, peer: u32) -> Result<Received, Error>;

    /// Sends the pieces as one message, with no copy but that into its packet.
    fn send_directly(&mut self, _peer: u32, _pieces: &Pieces<'_>) -> Directly {
        Directly::Declined
    }

    /// Lends `take` the next message where it has arrived, if its type is right. Returns whether `take` has accepted it.
    fn receive_in_place(&mut self, _peer: u32, _take: impl FnMut(&[u8]) -> bool) -> bool {
        false
    }

    /// Says whose long messages are about to be [fetched](Self::fetch), or that none are any more.
    fn expect(&mut self, _peer: Option<u32>) {}

    /// Has the fabric put the next message at the start of `room`. Returns its length if it has.
    fn fetch(&mut self, _peer: u32, _room: &mut [u8]) -> Result<Option<usize>, Error> {
        Ok(None)
    }

    /// Sends bytes to one peer while it fills a slice from another, if either is so long that its sender should lend it to the
    /// fabric. Returns whether it has.
    fn exchange_by_loan(
        &mut self,
        _outgoing: (u32, &[u8]),
        _incoming: (u32, &mut [u8]),
    ) -> Result<bool, Error> {
        Ok(false)
    }
}
