//! Frozen buffers that peers get, with no collective call.

use bytemuck::Pod;

use super::{reach, reach_home};
use crate::engine::operations::{Claim, Claimed, Outcome};
use crate::engine::remote::{Memory, RemoteAddress};
use crate::link::AreaId;
use crate::{Buffer, Error, Handle, Pending, Shared, Transport};

/// A frozen buffer that any port with its [`Handle`] can take a [`Lease`] on, and then read.
///
/// Dropping this makes the handle stale. The buffer goes back to its pool once the last lease is released too.
///
/// ```
/// use fabric_transport::{Collectives, Error, Lease, Published, Shared, Transport};
///
/// /// Every member reads the start of member 0's table.
/// fn peek(port: &mut impl Transport, table: Shared) -> Result<[u8; 8], Error> {
///     let published = Published::new(port, table)?;
///     let handles = port.all_gather(&[published.handle()])?;
///     let lease = Lease::new(port, handles[0])?;
///     port.barrier()?; // No handle goes stale before it is used.
///     let mut start = [0; 8];
///     lease.get(port, 0, &mut start)?;
///     Ok(start)
/// }
/// ```
#[derive(Debug)]
pub struct Published {
    _claim: Claim,
    handle: Handle,
}

impl Published {
    /// Opens `bytes` to gets. No message is sent.
    pub fn new(port: &mut (impl Transport + ?Sized), bytes: Shared) -> Result<Self, Error> {
        let me = port.info().index() as u32;
        let (_claim, handle) = reach(port, |reach| reach.publish(me, bytes))?;
        Ok(Self { _claim, handle })
    }

    /// What a reader needs.
    pub fn handle(&self) -> Handle {
        self.handle
    }
}

/// The right to read a buffer that a peer has [`Published`]. The owner keeps the buffer until this is dropped.
///
/// Taking a lease is a round trip to the owner's port. A get then needs no more of the owner than a
/// [`Window`](crate::Window)'s does. With [`Config::checksums`](crate::Config::checksums), a get of the whole buffer is checked.
#[derive(Debug)]
pub struct Lease {
    claim: Claim,
    peer: u32,
    area: AreaId,
    len: usize,
}

impl Lease {
    /// Takes a lease. A handle that is stale, or was never given out, is an [`Error::Usage`].
    #[track_caller]
    pub fn new(port: &mut (impl Transport + ?Sized), handle: Handle) -> Result<Self, Error> {
        Self::start(port, handle)?.wait(port)
    }

    /// As [`new`](Self::new), without waiting for the owner.
    pub fn start(
        port: &mut (impl Transport + ?Sized),
        handle: Handle,
    ) -> Result<Pending<Self>, Error> {
        if handle.owner as usize >= port.info().members() {
            return Err(Error::Usage("the handle was not given out in this job".into()));
        }
        reach(port, |reach| reach.start_lease(handle))
            .map(|claim| Pending::of_claim(claim, None, Self::from_outcome))
    }

    fn from_outcome(outcome: Outcome, _: Option<Self>) -> Result<Self, Error> {
        let Outcome::Leased { claim, peer, area, len } = outcome else {
            unreachable!("a lease is granted or refused")
        };
        Ok(Self { claim, peer, area, len })
    }

    /// The length of the buffer, in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether that is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn place(&self, offset: usize, len: usize) -> Result<RemoteAddress, Error> {
        let Some(Claimed::Lease(key)) = self.claim.claimed else {
            unreachable!("a lease is claimed")
        };
        if offset > self.len || len > self.len - offset {
            return Err(Error::Usage(format!(
                "{len} bytes at {offset} lie outside a published buffer of {}",
                self.len
            )));
        }
        Ok(RemoteAddress { memory: Memory::Lease(key), peer: self.peer, area: self.area, offset })
    }

    /// Fills `items` from the buffer, from the byte `offset_bytes` on.
    pub fn get<T: Pod>(
        &self,
        port: &mut (impl Transport + ?Sized),
        offset_bytes: usize,
        items: &mut [T],
    ) -> Result<(), Error> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(items);
        let place = self.place(offset_bytes, bytes.len())?;
        reach_home(port, &self.claim.home, |reach| reach.get(place, bytes))
    }

    /// Starts to fill `buffer`, as long as it is, with no further copy. The lease may be dropped meanwhile.
    pub fn start_get(
        &self,
        port: &mut (impl Transport + ?Sized),
        offset_bytes: usize,
        buffer: Buffer,
    ) -> Result<Pending<Buffer>, Error> {
        super::start_get(port, &self.claim.home, self.place(offset_bytes, buffer.len())?, buffer)
    }
}
