//! The arguments and the result of `collect`.

use std::ops::Deref;

use arrayvec::ArrayVec;

/// How the values of all ports are combined, position by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// Nothing is combined: the result is empty, and comes once every port has called.
    Barrier,
    /// The wrapping sum.
    Sum,
    /// The greatest.
    Max,
    /// The wrapping sum over the ports before this one, by rank and then port.
    ExclusiveScan,
}

/// The result of a collective.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Values(ArrayVec<u64, { Self::MAX }>);

impl Values {
    /// The most values in one collective.
    pub const MAX: usize = 8;

    pub(crate) fn new(values: &[u64]) -> Option<Self> {
        values.try_into().ok().map(Self)
    }

    pub(crate) fn as_mut_slice(&mut self) -> &mut [u64] {
        &mut self.0
    }
}

impl Deref for Values {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.0
    }
}
