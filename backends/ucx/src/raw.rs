//! UCX with none of the protocol, as the baseline of benchmarks.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;

use fabric_contract::{
    Access, Config, Error, InFlight, Raw, RawMemory, RemoteKey, Span, Strategy, raw_bits,
};
use fabric_launch::Place;
use ucx_sys::*;

use crate::resources::{self, Resources};
use crate::status::{check, request};
use crate::{provider, remote};

const SMALL_BYTES: usize = 128;
/// The polls that a small send waits for.
const PATIENCE: usize = 64;

/// Operations whose callback has run, and the last status that was not good.
type Ended = Cell<(InFlight, ucs_status_t)>;

/// Tagged messages on a worker with the settings that a port would use.
pub struct RawEndpoint {
    resources: Resources,
    memory: RawMemory,
    region: ucp_mem_h,
    rank: u32,
    addresses: Vec<Vec<u8>>,
    ended: &'static Ended,
    /// Over TCP, UCX may lack the atomic accesses that a window is measured with.
    has_windows: bool,
    window_bytes: usize,
    target: Option<(ucp_ep_h, RemoteKey)>,
}

unsafe extern "C" fn end<const RECEIVE: bool>(
    request: *mut c_void,
    status: ucs_status_t,
    ended: *mut c_void,
) {
    // SAFETY: the operation was posted with the counter, and its request is freed only here.
    let ended = unsafe {
        ucp_request_free(request);
        &*ended.cast::<Ended>()
    };
    let (InFlight { sends, receives }, worst) = ended.get();
    ended.set((
        InFlight {
            sends: sends + usize::from(!RECEIVE),
            receives: receives + usize::from(RECEIVE),
        },
        worst.min(status),
    ));
}

unsafe extern "C" fn received(
    request: *mut c_void,
    status: ucs_status_t,
    _: *const ucp_tag_recv_info_t,
    ended: *mut c_void,
) {
    // SAFETY: the arguments are passed on as they came.
    unsafe { end::<true>(request, status, ended) }
}

impl RawEndpoint {
    /// Opens a worker beside the rank's ports.
    pub fn new(mut memory: RawMemory, config: &Config, place: Place) -> Result<Self, Error> {
        crate::load()?;
        let settings = provider::settings(config.provider.as_deref(), place);
        let mut resources =
            Resources::new(&settings, place.ranks, resources::features(Strategy::Announce), false)
                .map_err(Error::Fabric)?;
        let start = memory.start(&(0..0));
        let len = memory.bytes().len();
        // SAFETY: `memory` is leaked if an operation is pending when it is dropped, and the worker is not used after that.
        let region = unsafe { resources.register(start, len) }.map_err(Error::Fabric)?;
        Ok(Self {
            resources,
            memory,
            region,
            rank: place.rank,
            addresses: Vec::new(),
            ended: Box::leak(Box::default()),
            has_windows: config.provider.as_deref() != Some("tcp"),
            window_bytes: 0,
            target: None,
        })
    }

    #[inline]
    fn endpoint(&mut self, peer: u32) -> Result<ucp_ep_h, String> {
        let known = self.resources.endpoints[peer as usize];
        if !known.is_null() {
            return Ok(known);
        }
        let address = &self.addresses[peer as usize];
        if address.is_empty() {
            return Err(format!("rank {peer} has no address"));
        }
        // SAFETY: the benchmarks set what the ranks' `address` has returned.
        unsafe { self.resources.connect(peer, address) }
    }

    #[inline]
    fn param(&self, cb: Callback) -> ucp_request_param_t {
        let op_attr_mask =
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMH;
        let user_data = std::ptr::from_ref(self.ended).cast_mut().cast();
        ucp_request_param_t { op_attr_mask, cb, user_data, memh: self.region, ..Default::default() }
    }
}

impl Raw for RawEndpoint {
    fn address(&self) -> Vec<u8> {
        self.resources.address().unwrap_or_default()
    }

    fn set_addresses(&mut self, addresses: Vec<Vec<u8>>) {
        self.addresses = addresses;
    }

    fn send(&mut self, peer: u32, tag: u32, bytes: Range<usize>) -> Result<(), String> {
        let to = self.endpoint(peer)?;
        let start = self.memory.start(&bytes).cast();
        let param = self.param(Callback { send: Some(end::<false>) });
        // SAFETY: the memory is out of reach while the send is counted as pending.
        unsafe {
            let result =
                ucp_tag_send_nbx(to, start, bytes.len(), raw_bits(Some(self.rank), tag).0, &param);
            self.memory.pending().sends += usize::from(request("a send", result)?.is_some());
        }
        // As in `ucx_perftest`, small sends do not pile up behind a full ring, where each costs more.
        for _ in 0..if bytes.len() <= SMALL_BYTES { PATIENCE } else { 0 } {
            // SAFETY: the count is only read.
            if unsafe { self.memory.pending().sends } == 0 {
                break;
            }
            self.progress()?;
        }
        Ok(())
    }

    fn receive(&mut self, peer: Option<u32>, tag: u32, bytes: Range<usize>) -> Result<(), String> {
        let (bits, ignore) = raw_bits(peer, tag);
        let start = self.memory.start(&bytes).cast();
        let param = self.param(Callback { recv: Some(received) });
        // SAFETY: as for a send.
        unsafe {
            let result =
                ucp_tag_recv_nbx(self.resources.worker, start, bytes.len(), bits, !ignore, &param);
            self.memory.pending().receives += usize::from(request("a receive", result)?.is_some());
        }
        Ok(())
    }

    fn open_window(&mut self, len: usize) -> Result<Option<Vec<u8>>, String> {
        if !self.has_windows {
            return Ok(None);
        }
        let key = self.resources.open_window(0, len)?.key;
        self.window_bytes = len;
        Ok(Some(key))
    }

    unsafe fn attach(&mut self, peer: u32, key: &[u8]) -> Result<(), String> {
        let endpoint = self.endpoint(peer)?;
        // SAFETY: the caller's duty.
        self.target = Some((endpoint, unsafe { self.resources.keys.attach(endpoint, key) }?.key));
        Ok(())
    }

    fn access(&mut self, access: Access, bytes: Range<usize>) -> Result<(), String> {
        let (endpoint, target) = self.target.ok_or("no window is attached")?;
        let start = self.memory.start_of_access(access, &bytes, self.window_bytes);
        let span = Span { start, len: bytes.len(), registration: self.region };
        let param = self.param(Callback { send: Some(end::<false>) });
        // SAFETY: as for a send, and the target is in bounds.
        unsafe {
            let request = remote::post(endpoint, access, span, target, param)?;
            self.memory.pending().sends += usize::from(request.is_some());
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), String> {
        let (endpoint, _) = self.target.ok_or("no window is attached")?;
        let param = self.param(Callback { send: Some(end::<false>) });
        // SAFETY: the endpoint is open, and the callback counts the end of the flush.
        unsafe {
            self.memory.pending().sends += usize::from(remote::flush(endpoint, &param)?.is_some());
            while self.memory.pending().sends > 0 {
                self.progress()?;
            }
        }
        Ok(())
    }

    fn progress(&mut self) -> Result<InFlight, String> {
        // SAFETY: the worker is open, and the callbacks have counted what has ended.
        unsafe {
            ucp_worker_progress(self.resources.worker);
            let (ended, status) = self.ended.take();
            let pending = self.memory.pending();
            pending.sends -= ended.sends;
            pending.receives -= ended.receives;
            check("a transfer", status).map(|()| *pending)
        }
    }

    fn bytes(&mut self) -> &mut [u8] {
        self.memory.bytes()
    }
}
