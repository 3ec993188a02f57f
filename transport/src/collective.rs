//! The small collectives that every port has.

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

    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.as_chunks().0.iter().take(Self::MAX).map(|&b| u64::from_le_bytes(b)).collect())
    }

    pub(crate) fn to_bytes(&self) -> ArrayVec<u8, { 8 * Self::MAX }> {
        self.iter().flat_map(|value| value.to_le_bytes()).collect()
    }

    pub(crate) fn zeroed(mut self) -> Self {
        self.0.fill(0);
        self
    }

    pub(crate) fn combined(mut self, collective: Collective, other: &Self) -> Self {
        for (value, &other) in self.0.iter_mut().zip(other.iter()) {
            *value = match collective {
                Collective::Max => other.max(*value),
                _ => other.wrapping_add(*value),
            };
        }
        self
    }
}

impl Deref for Values {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.0
    }
}
