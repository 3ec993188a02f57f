//! Peers' memory that this port may reach. Every access is checked against its bounds here.

use slab::Slab;

use super::{Link, PayloadOperation};
use crate::{Buffer, Shared};
use fabric_contract::{Access, Attachment, Fabric, Fault, Operands, RemoteKey};

/// A peer's part of a window, or a buffer that it has published.
struct Area {
    peer: u32,
    len: usize,
    /// It is empty if the fabric cannot reach the area.
    key: Box<[u8]>,
    attachment: Option<Attachment>,
}

/// Names an area. Its owner must keep the memory open until the area is removed.
pub(crate) type AreaId = usize;

#[derive(Default)]
pub(super) struct Attached(Slab<Area>);

/// The port's own memory in an access.
pub(crate) enum Local {
    /// It is put.
    Source(Shared),
    /// It is filled by a get, or holds the operands of an atomic access.
    Buffer(Access, Buffer),
}

impl Local {
    pub(crate) fn access(&self) -> Access {
        match self {
            Self::Source(_) => Access::Put,
            Self::Buffer(access, _) => *access,
        }
    }

    pub(super) fn view(&self) -> &Shared {
        match self {
            Self::Source(bytes) => bytes,
            Self::Buffer(_, buffer) => buffer.view(),
        }
    }
}

/// Whether an atomic access has its operands, and is aligned at both ends. Any put or get is well formed.
pub(super) fn is_well_formed(access: Access, offset: usize, span: &[u8]) -> bool {
    matches!(access, Access::Put | Access::Get)
        || offset.is_multiple_of(size_of::<u64>())
            && bytemuck::try_from_bytes::<Operands>(span).is_ok()
}

impl<B: Fabric> Link<B> {
    pub(crate) fn add_area(&mut self, peer: u32, len: usize, key: &[u8]) -> AreaId {
        self.lent.attached.0.insert(Area { peer, len, key: key.into(), attachment: None })
    }

    /// No access to the area may be under way.
    pub(crate) fn remove_area(&mut self, area: AreaId) {
        let Area { peer, attachment, .. } = self.lent.attached.0.remove(area);
        // An access that was set aside may still use it.
        if let Some(attachment) = attachment.filter(|_| !self.is_lost(peer)) {
            // SAFETY: the attachment is this back end's, and is forgotten here.
            unsafe { self.backend.detach(attachment) };
        }
    }

    /// Whether the fabric can reach the area.
    pub(crate) fn is_native(&self, area: AreaId) -> bool {
        !self.lent.attached.0[area].key.is_empty()
    }

    /// Prepares a native area on first use. Returns whether it is ready.
    pub(crate) fn attach(&mut self, area: AreaId) -> Result<bool, Fault> {
        let Area { peer, key, attachment, .. } = &mut self.lent.attached.0[area];
        if attachment.is_none() {
            // SAFETY: the key came from the peer, which keeps the memory open while the area is here.
            *attachment = unsafe { self.backend.attach(*peer, key) }?;
        }
        Ok(attachment.is_some())
    }

    /// Puts at once, and says so, if the area is attached and mapped.
    #[inline]
    pub(crate) fn put_mapped(&mut self, area: AreaId, offset: usize, bytes: &[u8]) -> bool {
        // SAFETY: a put only reads its span.
        unsafe {
            self.access_mapped(Access::Put, area, offset, std::ptr::from_ref(bytes).cast_mut())
        }
    }

    /// The same for a get.
    #[inline]
    pub(crate) fn get_mapped(&mut self, area: AreaId, offset: usize, bytes: &mut [u8]) -> bool {
        // SAFETY: the bytes are borrowed.
        unsafe { self.access_mapped(Access::Get, area, offset, bytes) }
    }

    /// The same for an atomic access, which returns the word that it has found.
    #[inline]
    pub(crate) fn atomic_mapped(
        &mut self,
        access: Access,
        area: AreaId,
        offset: usize,
        mut operands: Operands,
    ) -> Option<u64> {
        let span = bytemuck::bytes_of_mut(&mut operands);
        assert!(is_well_formed(access, offset, span));
        // SAFETY: the operands are borrowed, and both ends are aligned.
        unsafe { self.access_mapped(access, area, offset, span) }.then_some(operands.found)
    }

    /// # Safety
    /// `own` is valid for the access, and an atomic one is aligned.
    #[inline]
    unsafe fn access_mapped(
        &self,
        access: Access,
        area: AreaId,
        offset: usize,
        own: *mut [u8],
    ) -> bool {
        let area = &self.lent.attached.0[area];
        let Some(Attachment { mapping: Some(start), .. }) = area.attachment else { return false };
        assert!(offset <= area.len && access.target_bytes(own.len()) <= area.len - offset);
        // SAFETY: the target lies in the mapping, which lasts while the area is here.
        unsafe { self.backend.access_mapped(access, area.peer, own, start.as_ptr().add(offset)) };
        true
    }

    /// Starts an access to an attached area. [`Ended::Accessed`](super::Ended::Accessed) follows, with `ticket`.
    pub(crate) fn start_access(
        &mut self,
        area: AreaId,
        offset: usize,
        local: Local,
        ticket: usize,
    ) -> Result<(), Fault> {
        let area = &self.lent.attached.0[area];
        let len = local.access().target_bytes(local.view().len());
        assert!(offset <= area.len && len <= area.len - offset);
        assert!(is_well_formed(local.access(), offset, local.view()));
        let start = area.attachment.expect("an area is attached before it is accessed").key;
        let target = RemoteKey { address: start.address + offset as u64, ..start };
        self.start(PayloadOperation::Access { peer: area.peer, target, local, ticket })
    }
}
