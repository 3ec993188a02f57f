//! The connection between a server and one client: a worker of its own, which has active messages and nothing else.
//!
//! A packet is handed on from within UCX's callback, so that its reader copies it straight out of UCX's buffer.

use std::cell::Cell;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::rc::Rc;

use fabric_contract::{PAIR_PACKETS, PairEndpoint, PairLibrary, PairPacket, PairSide};
use fabric_launch::Place;
use ucx_sys::*;

use crate::callbacks::{self, Context};
use crate::provider;
use crate::resources::Resources;
use crate::status::{check, request};

/// The id of the active messages that are packets.
const PACKET: u32 = 0;

type Take<'a> = &'a mut dyn FnMut(PairPacket<'_>);

/// What the handler of packets is given.
#[derive(Default)]
struct Arrivals {
    /// During a poll it points at that poll's [`Take`], and otherwise it is null.
    take: Cell<*mut c_void>,
    has_refused: Cell<bool>,
}

unsafe extern "C" fn packet_arrived(
    arrivals: *mut c_void,
    _header: *const c_void,
    _header_bytes: usize,
    data: *mut c_void,
    len: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the handler was set with the arrivals, which outlive the worker's last progress. A poll does not use its `Take`
    // while it has lent it, and that never calls UCX. UCX's pointers are valid during the call.
    unsafe {
        let arrivals = &*arrivals.cast::<Arrivals>();
        let has_data = len > 0 && (*param).recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV == 0;
        match arrivals.take.get().cast::<Take<'_>>().as_mut().filter(|_| has_data) {
            Some(take) => take(std::slice::from_raw_parts(data.cast::<u8>(), len).into()),
            None => arrivals.has_refused.set(true),
        }
    }
    UCS_OK
}

struct Worker {
    side: PairSide,
    resources: Resources,
    /// The handler points at it. The `Rc` is never cloned: a `Box` that moves would claim to be the only pointer.
    arrivals: Rc<Arrivals>,
    /// The bytes of each send, by its number.
    packets: [Vec<u8>; PAIR_PACKETS],
    /// The numbers of those that are not pending.
    idle: Vec<u32>,
    progressed: bool,
}

// SAFETY: the worker is serialized, so any one thread may use it, and callbacks run only in its calls.
unsafe impl Send for Worker {}

/// UCX between a server and its clients.
pub const PAIRS: PairLibrary =
    PairLibrary { has_rdma: || provider::rdma_provider().is_some(), start: || {}, open };

fn open(side: PairSide) -> Result<Box<dyn PairEndpoint>, String> {
    let place = Place { ranks: if side.own_ip.is_loopback() { 1 } else { 2 }, ..Place::ALONE };
    let mut settings = provider::settings(Some("tcp"), place);
    if side.is_rdma {
        settings = vec![(c"TLS", "rc".into())];
    }
    let worker = Worker {
        side,
        resources: Resources::new(&settings, 1, UCP_FEATURE_AM | UCP_FEATURE_WAKEUP, true)?,
        arrivals: Rc::default(),
        packets: Default::default(),
        idle: (0..PAIR_PACKETS as u32).collect(),
        progressed: false,
    };
    let arrivals = Rc::as_ptr(&worker.arrivals).cast_mut().cast();
    // SAFETY: the worker is open, and is never driven once its owner has been dropped.
    unsafe { worker.resources.set_handler(PACKET, packet_arrived, arrivals) }?;
    Ok(Box::new(worker))
}

impl PairEndpoint for Worker {
    fn address(&self) -> Result<Vec<u8>, String> {
        self.resources.address()
    }

    unsafe fn connect(
        &mut self,
        address: &[u8],
        _: &mut dyn FnMut() -> bool,
    ) -> Result<(), String> {
        // SAFETY: the caller's duty.
        unsafe { self.resources.connect(0, address) }.map(drop)
    }

    fn longest_packet_bytes(&self) -> usize {
        self.side.packet_bytes()
    }

    fn has_room(&self) -> bool {
        !self.idle.is_empty()
    }

    fn send(&mut self, pieces: &[&[u8]]) -> Result<bool, String> {
        let endpoint = self.resources.endpoints[0];
        let Some(&op) = self.idle.last().filter(|_| !endpoint.is_null()) else { return Ok(false) };
        let packet = &mut self.packets[op as usize];
        packet.clear();
        pieces.iter().for_each(|piece| packet.extend_from_slice(piece));
        let context = self.resources.contexts.of(op);
        let param = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK
                | UCP_OP_ATTR_FIELD_USER_DATA
                | UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_AM_SEND_FLAG_EAGER,
            cb: Callback { send: Some(callbacks::sent) },
            user_data: context.cast(),
            ..Default::default()
        };
        // SAFETY: the number is idle, so nothing refers to its context. Its packet is left alone until it is idle again.
        unsafe {
            context.write(Context {
                inbox: &raw const *self.resources.inbox,
                op,
                ..Context::default()
            });
            let result = ucp_am_send_nbx(
                endpoint,
                PACKET,
                null(),
                0,
                packet.as_ptr().cast(),
                packet.len(),
                &param,
            );
            if let Some(request) = request("a send", result)? {
                (*context).request = request;
                self.idle.pop();
            }
        }
        Ok(true)
    }

    fn poll(&mut self, mut take: Take<'_>) -> Result<(), String> {
        self.arrivals.take.set((&raw mut take).cast());
        // SAFETY: the worker is open, and the inbox is not borrowed.
        self.progressed = unsafe { ucp_worker_progress(self.resources.worker) } > 0;
        self.arrivals.take.set(null_mut());
        let inbox = &mut *self.resources.inbox.borrow_mut();
        while let Some((completion, status)) = inbox.ended.pop() {
            // SAFETY: the send has ended, so nothing else refers to its context, and freeing its request runs no callback.
            unsafe {
                let context = self.resources.contexts.of(completion.op);
                ucp_request_free(std::mem::replace(&mut (*context).request, null_mut()));
            }
            self.idle.push(completion.op);
            check("a send", status)?;
        }
        if self.arrivals.has_refused.get() || !inbox.parked[1].is_empty() {
            return Err("the peer has sent something other than a packet".into());
        }
        inbox.broken.first().map_or(Ok(()), |&(_, status)| check("the connection", status))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the worker owns it, and is open.
        unsafe { BorrowedFd::borrow_raw(self.resources.descriptor) }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        // SAFETY: the worker is open.
        !self.progressed && unsafe { ucp_worker_arm(self.resources.worker) } == UCS_OK
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.resources.hang_up();
        if !self.resources.close(false) {
            std::mem::forget(std::mem::take(&mut self.packets));
        }
    }
}
