//! Accesses to a peer's memory, and the keys that they need.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use fabric_contract::{Access, Attachment, Operands, RemoteKey, Span};
use ucx_sys::*;

use crate::status::{call, request};

/// `ucp_dt_make_contig(8)`, which is a macro.
const WORD: u64 = 8 << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG;

/// What peers attach with, to reach a region from `start` on.
///
/// # Safety
/// The region is mapped in this context.
pub(crate) unsafe fn pack(
    context: ucp_context_h,
    region: ucp_mem_h,
    start: *mut u8,
) -> Result<Vec<u8>, String> {
    let mut packed = RemoteKey::of_address(start).pack();
    let mut key = null_mut();
    let mut len = 0;
    // SAFETY: the caller's duty, and the key is copied before it is released.
    unsafe {
        call!(ucp_rkey_pack(context, region, &mut key, &mut len))?;
        packed.extend_from_slice(std::slice::from_raw_parts(key.cast(), len));
        ucp_rkey_buffer_release(key);
    }
    Ok(packed)
}

/// An endpoint, and a key that its peer has packed.
type PackedKey = (ucp_ep_h, Box<[u8]>);

/// The keys that a port has unpacked. They must go before its endpoints do.
///
/// Unpacking a key maps its whole segment. So attachments within one region share a key.
#[derive(Default)]
pub(crate) struct Keys {
    unpacked: HashMap<PackedKey, ucp_rkey_h>,
    /// For each key, what it was unpacked from, and the number of its attachments.
    uses: HashMap<ucp_rkey_h, (PackedKey, usize)>,
}

impl Keys {
    /// # Safety
    /// The endpoint is open, and its peer has packed the key. The peer keeps the region until it is detached.
    pub(crate) unsafe fn attach(
        &mut self,
        endpoint: ucp_ep_h,
        packed: &[u8],
    ) -> Result<Attachment, String> {
        let (RemoteKey { address, .. }, packed) =
            RemoteKey::unpack(packed).map_err(|fault| fault.cause)?;
        let name = (endpoint, packed.into());
        let mut key = self.unpacked.get(&name).copied().unwrap_or(null_mut());
        if key.is_null() {
            // SAFETY: the caller's duty.
            unsafe { call!(ucp_ep_rkey_unpack(endpoint, packed.as_ptr().cast(), &mut key)) }?;
            self.unpacked.insert(name.clone(), key);
        }
        self.uses.entry(key).or_insert((name, 0)).1 += 1;
        let mut mapping = null_mut();
        // SAFETY: the key is unpacked, and the address lies in its region.
        let is_mapped = unsafe { ucp_rkey_ptr(key, address, &mut mapping) } == UCS_OK;
        Ok(Attachment {
            key: RemoteKey { address, key: key.expose_provenance() as u64 },
            mapping: NonNull::new(mapping.cast()).filter(|_| is_mapped),
        })
    }

    /// # Safety
    /// No pending access uses the attachment, and it is not used again.
    pub(crate) unsafe fn detach(&mut self, attachment: Attachment) {
        let key = handle(attachment.key);
        let Some((name, attachments)) = self.uses.get_mut(&key) else { return };
        *attachments -= 1;
        if *attachments == 0 {
            self.unpacked.remove(name);
            self.uses.remove(&key);
            // SAFETY: the key is unpacked, and this was its last attachment.
            unsafe { ucp_rkey_destroy(key) };
        }
    }

    /// # Safety
    /// No access is pending, and no attachment is used again.
    pub(crate) unsafe fn clear(&mut self) {
        // SAFETY: the caller's duty, and these are unpacked keys.
        std::mem::take(self).uses.into_keys().for_each(|key| unsafe { ucp_rkey_destroy(key) });
    }
}

fn handle(key: RemoteKey) -> ucp_rkey_h {
    std::ptr::with_exposed_provenance_mut(key.key as usize)
}

/// Posts an access. A put then still needs a [`flush`] to take effect. Returns the request, unless it has ended.
///
/// # Safety
/// As for [`Fabric::access`](fabric_contract::Fabric::access), with a key that was attached on this endpoint.
#[inline]
pub(crate) unsafe fn post(
    endpoint: ucp_ep_h,
    access: Access,
    span: Span<ucp_mem_h>,
    target: RemoteKey,
    mut param: ucp_request_param_t,
) -> Result<Option<*mut c_void>, String> {
    let RemoteKey { address, .. } = target;
    let key = handle(target);
    let operands = span.start.cast::<Operands>();
    // SAFETY: the caller's duty.
    let result = unsafe {
        let found = || &raw mut (*operands).found;
        let mut atomic = |operation, operand: *const u64| {
            param.op_attr_mask &= !UCP_OP_ATTR_FIELD_MEMH;
            param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
            param.datatype = WORD;
            param.reply_buffer = found().cast();
            ucp_atomic_op_nbx(endpoint, operation, operand.cast(), 1, address, key, &param)
        };
        match access {
            Access::FetchAdd => atomic(UCP_ATOMIC_OP_ADD, &raw const (*operands).operand),
            Access::CompareSwap => {
                // UCX takes the new value from where it leaves the old one.
                found().write((*operands).operand);
                atomic(UCP_ATOMIC_OP_CSWAP, &raw const (*operands).expected)
            }
            Access::Put => ucp_put_nbx(endpoint, span.start.cast(), span.len, address, key, &param),
            Access::Get => ucp_get_nbx(endpoint, span.start.cast(), span.len, address, key, &param),
        }
    };
    request("an access to its memory", result)
}

/// Starts to wait until the endpoint's accesses have taken effect, and their buffers are free.
///
/// # Safety
/// The endpoint is open.
#[inline]
pub(crate) unsafe fn flush(
    endpoint: ucp_ep_h,
    param: &ucp_request_param_t,
) -> Result<Option<*mut c_void>, String> {
    // SAFETY: the caller's duty.
    request("ucp_ep_flush_nbx", unsafe { ucp_ep_flush_nbx(endpoint, param) })
}
