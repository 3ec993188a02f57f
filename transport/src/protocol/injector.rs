//! The protocol's way to send a packet that needs no page: it writes into memory that its driver lends.

use fabric_contract::copying::Stores;

/// What has become of such a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Injection {
    /// Nothing was sent, though the packet may have been written.
    Declined,
    Sent,
    /// It comes back to [`handle_packet_sent`](super::Protocol::handle_packet_sent), like any other.
    InFlight,
}

/// A fabric that may have a packet of `len` bytes written into its own memory, and send it at once.
pub(crate) trait Injector {
    fn inject(&mut self, peer: u32, len: usize, write: impl FnMut(&mut [u8], Stores)) -> Injection;
}

/// For a caller that has no fabric at hand.
impl Injector for () {
    #[inline]
    fn inject(&mut self, _: u32, _: usize, _: impl FnMut(&mut [u8], Stores)) -> Injection {
        Injection::Declined
    }
}

/// For a caller that may have to keep its packet back.
impl<I: Injector> Injector for Option<&mut I> {
    #[inline(always)]
    fn inject(&mut self, peer: u32, len: usize, write: impl FnMut(&mut [u8], Stores)) -> Injection {
        match self {
            Some(fabric) => fabric.inject(peer, len, write),
            None => Injection::Declined,
        }
    }
}

/// An [`Injector`] for code that is the same on every back end.
pub(crate) trait AnyInjector {
    fn inject_dynamically(
        &mut self,
        peer: u32,
        len: usize,
        write: &mut dyn FnMut(&mut [u8], Stores),
    ) -> Injection;
}

impl<I: Injector> AnyInjector for I {
    fn inject_dynamically(
        &mut self,
        peer: u32,
        len: usize,
        write: &mut dyn FnMut(&mut [u8], Stores),
    ) -> Injection {
        self.inject(peer, len, write)
    }
}

impl Injector for &mut dyn AnyInjector {
    #[inline]
    fn inject(
        &mut self,
        peer: u32,
        len: usize,
        mut write: impl FnMut(&mut [u8], Stores),
    ) -> Injection {
        (**self).inject_dynamically(peer, len, &mut write)
    }
}
