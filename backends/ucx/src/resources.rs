//! The UCX objects of one port, opened and closed in order.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::time::{Duration, Instant};

use fabric_contract::{Contexts, Exposure, Strategy};
use ucx_sys::*;

use crate::callbacks::{self, Context, Inbox};
use crate::remote::Keys;
use crate::segments::Segments;
use crate::status::{call, request};

/// How long closing waits for peers, which may have gone already.
const FLUSHING: Duration = Duration::from_millis(500);

/// How long a port that has failed waits for its operations to end.
const CANCELLING: Duration = Duration::from_millis(50);

/// Nothing is freed unless [`close`](Self::close) is called, since UCX may hang or abort if it is made to clean up
/// operations that are still pending.
pub(crate) struct Resources {
    pub(crate) context: ucp_context_h,
    /// Null once the port is closed.
    pub(crate) worker: ucp_worker_h,
    pub(crate) descriptor: c_int,
    /// By peer. Null until first use.
    pub(crate) endpoints: Vec<ucp_ep_h>,
    regions: Vec<ucp_mem_h>,
    segments: Segments,
    pub(crate) keys: Keys,
    reports_failures: bool,
    pub(crate) outlives_peers: bool,
    /// Callbacks point at these. The `Rc` is never cloned: a `Box` that moves would claim to be the only pointer.
    pub(crate) inbox: Rc<RefCell<Inbox>>,
    pub(crate) contexts: Contexts<Context>,
}

/// What a port asks of UCX.
pub(crate) fn features(strategy: Strategy) -> u64 {
    let active = if strategy == Strategy::ActiveMessage { UCP_FEATURE_AM } else { 0 };
    UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP | UCP_FEATURE_RMA | UCP_FEATURE_AMO64 | active
}

impl Resources {
    pub(crate) fn new(
        settings: &[(&CStr, String)],
        peers: u32,
        features: u64,
        reports_failures: bool,
    ) -> Result<Self, String> {
        fabric_launch::raise_limits();
        crate::files::watch_log();
        let active = features & UCP_FEATURE_AM != 0;
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS,
            features,
            estimated_num_eps: peers as usize,
            ..Default::default()
        };
        let wanted = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            // A port is made on one thread and used on another.
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut granted = ucp_worker_attr_t {
            field_mask: UCP_WORKER_ATTR_FIELD_THREAD_MODE,
            ..Default::default()
        };
        let mut this = Self {
            context: null_mut(),
            worker: null_mut(),
            descriptor: -1,
            endpoints: vec![null_mut(); peers as usize],
            regions: Vec::new(),
            segments: Segments::default(),
            keys: Keys::default(),
            reports_failures,
            outlives_peers: false,
            inbox: Rc::default(),
            contexts: Contexts::default(),
        };
        // SAFETY: each object is made before it is used, and the arguments outlive the calls.
        let mut open = || unsafe {
            let mut config = null_mut();
            call!(ucp_config_read(null(), null(), &mut config))?;
            let made = settings.iter().try_for_each(|(name, value)| {
                let value = CString::new(value.as_str()).map_err(|error| error.to_string())?;
                call!(ucp_config_modify(config, name.as_ptr(), value.as_ptr()))
            });
            let made = made.and_then(|()| {
                call!(ucp_init_version(API.0, API.1, &params, config, &mut this.context))
            });
            ucp_config_release(config);
            made?;
            call!(ucp_worker_create(this.context, &wanted, &mut this.worker))?;
            call!(ucp_worker_query(this.worker, &mut granted))?;
            if granted.thread_mode == UCS_THREAD_MODE_SINGLE {
                return Err("UCX grants only a worker that is tied to one thread".into());
            }
            call!(ucp_worker_get_efd(this.worker, &mut this.descriptor))?;
            let handlers = [callbacks::active_message::<0>, callbacks::active_message::<1>];
            for (id, handler) in (0..).zip(handlers).filter(|_| active) {
                this.set_handler(id, handler, this.inbox_pointer())?;
            }
            Ok(())
        };
        let opened: Result<(), String> = open();
        if opened.is_err() && !this.context.is_null() && !this.close(false) {
            // SAFETY: the context is open, and has no worker.
            unsafe { ucp_cleanup(this.context) };
        }
        opened.map(|()| this)
    }

    /// Has whole active messages with this id given to `handler`, in place of any before it.
    ///
    /// # Safety
    /// The worker is open. `argument` is what the handler expects, for as long as the worker is driven.
    pub(crate) unsafe fn set_handler(
        &self,
        id: u32,
        handler: ucp_am_recv_callback_t,
        argument: *mut c_void,
    ) -> Result<(), String> {
        let handler = ucp_am_handler_param_t {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(handler),
            arg: argument,
            _rest: [],
        };
        // SAFETY: the caller's duty.
        unsafe { call!(ucp_worker_set_am_recv_handler(self.worker, &handler)) }
    }

    fn inbox_pointer(&self) -> *mut c_void {
        (&raw const *self.inbox).cast_mut().cast()
    }

    /// This worker's address, as opaque bytes.
    pub(crate) fn address(&self) -> Result<Vec<u8>, String> {
        let mut address = null_mut();
        let mut len = 0;
        // SAFETY: the worker is open, and the address is copied before it is released.
        unsafe {
            call!(ucp_worker_get_address(self.worker, &mut address, &mut len))?;
            let bytes = std::slice::from_raw_parts(address.cast::<u8>(), len).to_vec();
            ucp_worker_release_address(self.worker, address);
            Ok(bytes)
        }
    }

    /// Makes the endpoint to `peer`.
    ///
    /// # Safety
    /// The address is a worker's [`address`](Self::address), since UCX reads it with no bound.
    pub(crate) unsafe fn connect(&mut self, peer: u32, address: &[u8]) -> Result<ucp_ep_h, String> {
        // With no handler, UCX aborts when it finds a peer dead. Only the mode would change its choice of lanes.
        let mut fields = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        if self.reports_failures {
            fields |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
        }
        let params = ucp_ep_params_t {
            field_mask: fields,
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t {
                cb: Some(callbacks::broken),
                arg: self.inbox_pointer(),
            },
            ..Default::default()
        };
        let mut endpoint = null_mut();
        // SAFETY: the caller's duty.
        unsafe { call!(ucp_ep_create(self.worker, &params, &mut endpoint)) }?;
        self.endpoints[peer as usize] = endpoint;
        Ok(endpoint)
    }

    /// Connects to `peer`, and returns the transports that UCX has picked, such as `posix/memory, cma/memory`.
    ///
    /// # Safety
    /// As for [`connect`](Self::connect).
    pub(crate) unsafe fn lanes(&mut self, peer: u32, address: &[u8]) -> Result<String, String> {
        // SAFETY: the caller's duty.
        let endpoint = unsafe { self.connect(peer, address) }?;
        let mut text = null_mut();
        let mut len = 0;
        // SAFETY: closing the stream leaves `len` bytes at `text`, which are ours to free.
        let report = unsafe {
            let stream = libc::open_memstream(&mut text, &mut len);
            if stream.is_null() {
                return Err("there is no memory for UCX's report".into());
            }
            ucp_ep_print_info(endpoint, stream.cast());
            libc::fclose(stream);
            let report =
                String::from_utf8_lossy(std::slice::from_raw_parts(text.cast(), len)).into_owned();
            libc::free(text.cast());
            report
        };
        // Before UCX 1.14 only this report tells. A line reads `# lane[0]:  2:posix/memory.0 md[2] …`.
        let lane = |line: &str| {
            let (_, name) =
                line.split_once("lane[")?.1.split_whitespace().nth(1)?.split_once(':')?;
            Some(name.rsplit_once('.').map_or(name, |(name, _)| name).to_owned())
        };
        let mut lanes: Vec<_> = report.lines().filter_map(lane).collect();
        lanes.dedup();
        Ok(lanes.join(", "))
    }

    /// # Safety
    /// The memory stays mapped until it is deregistered or the port is closed.
    pub(crate) unsafe fn register(
        &mut self,
        start: *mut u8,
        length: usize,
    ) -> Result<ucp_mem_h, String> {
        let field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
        let params = ucp_mem_map_params_t {
            field_mask,
            address: start.cast(),
            length,
            ..Default::default()
        };
        let mut region = null_mut();
        // SAFETY: the caller's duty.
        unsafe { call!(ucp_mem_map(self.context, &params, &mut region)) }?;
        self.regions.push(region);
        Ok(region)
    }

    /// Fails once the port is closed.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<(), String> {
        if self.worker.is_null() { Err("the port is closed".into()) } else { Ok(()) }
    }

    /// Has UCX allocate a window's part, which lasts until it is closed or the port is.
    pub(crate) fn open_window(&mut self, id: u32, len: usize) -> Result<Exposure, String> {
        self.check_open()?;
        // SAFETY: the context is open.
        unsafe { self.segments.open(self.context, id, len) }
    }

    /// # Safety
    /// No port uses the window any more.
    pub(crate) unsafe fn close_window(&mut self, id: u32) -> bool {
        // SAFETY: the caller's duty. Once the context is closed, there are no parts.
        unsafe { self.segments.close(self.context, id) }
    }

    /// # Safety
    /// No pending operation uses the region, and it is not used again.
    pub(crate) unsafe fn deregister(&mut self, region: ucp_mem_h) -> bool {
        let mut mapped = self.regions.extract_if(.., |mapped| *mapped == region);
        // SAFETY: the list holds mapped regions.
        mapped.all(|region| unsafe { ucp_mem_unmap(self.context, region) } == UCS_OK)
    }

    /// Progresses until the requests have ended, for `patience` at most. Returns whether they have.
    ///
    /// # Safety
    /// The requests have not been freed.
    unsafe fn await_all(&self, requests: &[*mut c_void], patience: Duration) -> bool {
        let start = Instant::now();
        // SAFETY: the caller's duty, and the worker is open.
        unsafe {
            while requests
                .iter()
                .any(|&request| ucp_request_check_status(request) == UCS_INPROGRESS)
            {
                if start.elapsed() > patience {
                    return false;
                }
                ucp_worker_progress(self.worker);
                std::thread::yield_now();
            }
        }
        true
    }

    /// Asks for the end of a tagged receive, and returns whether that has come in time.
    ///
    /// # Safety
    /// The request has not been freed.
    pub(crate) unsafe fn cancel(&self, request: *mut c_void, patience: Duration) -> bool {
        if self.worker.is_null() {
            return false;
        }
        // SAFETY: the caller's duty, and the worker is open.
        unsafe {
            ucp_request_cancel(self.worker, request);
            self.await_all(&[request], patience)
        }
    }

    /// # Safety
    /// A call has just returned this, and has no callback.
    unsafe fn await_briefly(&self, started: ucs_status_ptr_t) {
        if let Ok(Some(request)) = request("closing", started) {
            // SAFETY: the caller's duty. UCX lets go of a request that is freed early once it has ended.
            unsafe {
                self.await_all(&[request], CANCELLING);
                ucp_request_free(request);
            }
        }
    }

    /// Gives the sends of every connection a moment to arrive, and then ends it with no help from its peer. Each must report failures.
    pub(crate) fn hang_up(&mut self) {
        let param = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        for endpoint in
            std::mem::take(&mut self.endpoints).into_iter().filter(|endpoint| !endpoint.is_null())
        {
            // SAFETY: the endpoint is open, and is not used again.
            unsafe {
                self.await_briefly(ucp_ep_flush_nbx(endpoint, &ucp_request_param_t::default()));
                self.await_briefly(ucp_ep_close_nbx(endpoint, &param));
            }
        }
    }

    /// Closes everything, and returns whether this call has. After a failure, an operation that does not end leaves the
    /// worker as it is, and so also all that it points at.
    pub(crate) fn close(&mut self, orderly: bool) -> bool {
        if self.worker.is_null() {
            return false;
        }
        // SAFETY: each object is open, each request is freed once, and nothing is used afterwards.
        unsafe {
            let mut requests = Vec::new();
            for &context in self.contexts.all() {
                if (*context).request.is_null() {
                    continue;
                }
                if (*context).is_tag_receive {
                    ucp_request_cancel(self.worker, (*context).request);
                }
                requests.push((*context).request);
            }
            if orderly {
                self.keys.clear();
                // Closing flushes, which takes the peer's help. Otherwise the endpoints go with the worker.
                for endpoint in self.endpoints.drain(..).filter(|endpoint| !endpoint.is_null()) {
                    let closing = ucp_ep_close_nbx(endpoint, &ucp_request_param_t::default());
                    requests.extend(request("ucp_ep_close_nbx", closing).ok().flatten());
                }
                self.await_all(&requests, FLUSHING);
            } else if !self.await_all(&requests, CANCELLING) {
                std::mem::forget(std::mem::take(&mut self.inbox));
                std::mem::forget(std::mem::take(&mut self.contexts));
                self.worker = null_mut();
                return false;
            }
            requests.into_iter().for_each(|request| ucp_request_free(request));
            self.keys.clear();
            ucp_worker_destroy(std::mem::replace(&mut self.worker, null_mut()));
            self.regions.extend(self.segments.take_regions());
            self.regions.drain(..).for_each(|region| _ = ucp_mem_unmap(self.context, region));
            ucp_cleanup(self.context);
        }
        true
    }
}
