//! What a port publishes for its peers: a few numbers, and then the provider's address.

use fabric_contract::RemoteKey;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Card {
    /// The largest transfer that its adapter takes.
    pub(crate) largest_bytes: usize,
    /// Its share of what its adapter can hold unexpected, or else 0.
    pub(crate) most_unexpected: usize,
    /// See [`cma::group`](crate::cma::group).
    pub(crate) cma_group: u64,
    /// A word that peers may read, to make contact.
    pub(crate) contact: RemoteKey,
    pub(crate) address: Vec<u8>,
}

const WORDS: usize = 5;

impl Card {
    pub(crate) fn pack(&self) -> Vec<u8> {
        let RemoteKey { address, key } = self.contact;
        let words: [u64; WORDS] =
            [self.largest_bytes as u64, self.most_unexpected as u64, self.cma_group, address, key];
        [words.map(u64::to_le_bytes).as_flattened(), &self.address].concat()
    }

    pub(crate) fn unpack(packed: &[u8]) -> Result<Self, String> {
        let (words, rest) =
            packed.split_at_checked(WORDS * size_of::<u64>()).ok_or("its address is cut")?;
        let word = |index: usize| u64::from_le_bytes(words.as_chunks().0[index]);
        Ok(Self {
            largest_bytes: word(0) as usize,
            most_unexpected: word(1) as usize,
            cma_group: word(2),
            contact: RemoteKey { address: word(3), key: word(4) },
            address: rest.into(),
        })
    }
}
