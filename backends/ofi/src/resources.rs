//! The libfabric objects of one port, opened and closed in the order that providers need.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use fabric_contract::{Config, Contexts, Fault, MOST_ACCESSES, RemoteKey, forced};
use fabric_launch::Place;
use ofi_sys::*;

use crate::context::Context;
use crate::endpoint::contact::{ContactMemory, MOST_CONTACTS};
use crate::endpoint::pieces::LEAST_PIECE_BYTES;
use crate::info::{Info, READING, WRITING};
use crate::siblings::Membership;
use crate::status::{call, check, describe, make};

/// The shortest message that a multi-receive buffer can hold many of.
const SHORTEST_PACKET_BYTES: usize = 12;

/// The default is closed.
#[derive(Default)]
pub(crate) struct Resources {
    pub(crate) fabric: *mut fid_fabric,
    domain: *mut fid_domain,
    pub(crate) queue: *mut fid_cq,
    /// Null unless the provider needs one.
    events: *mut fid_eq,
    addresses: *mut fid_av,
    pub(crate) endpoint: *mut fid_ep,
    regions: Vec<*mut fid_mr>,
    windows: HashMap<u32, Region>,
    last_key: u64,
    /// These outlive the endpoint, which points at them.
    pub(crate) contexts: Contexts<Context>,
    pub(crate) contact: Option<ContactMemory>,
    /// What to sleep on, if the provider has anything.
    pub(crate) descriptor: Option<c_int>,
    pub(crate) inject_bytes: usize,
    pub(crate) largest_bytes: usize,
    /// Whether even what is only sent or received must be registered.
    pub(crate) needs_local_regions: bool,
    /// Whether peers read registered memory.
    pub(crate) is_readable: bool,
    has_windows: bool,
    /// Whether they name it by its address here, rather than by its offset in its region.
    has_virtual_addresses: bool,
    binds_regions: bool,
    /// Whether regions are bound though the provider does not ask for it, so that it may refuse.
    binding_is_forced: bool,
    /// Set if other endpoints of this process may write into this one.
    pub(crate) membership: Option<Membership>,
}

// SAFETY: the domain is this port's alone, and `FI_THREAD_DOMAIN` lets any one thread use it.
unsafe impl Send for Resources {}

/// Closes an object, unless it is null, and makes it null. Returns whether that went well.
///
/// # Safety
/// The object is open, and starts with its `fid`.
pub(crate) unsafe fn close<T>(object: &mut *mut T) -> bool {
    let object = std::mem::replace(object, null_mut());
    // SAFETY: the caller's duty.
    object.is_null() || unsafe { fi_close(object.cast()) } == 0
}

impl Resources {
    pub(crate) fn new(
        info: &Info,
        config: &Config,
        place: Place,
        multi_recv: bool,
    ) -> Result<Self, Fault> {
        fabric_launch::keeping_signal_handlers(|| Self::open(info, config, place, multi_recv))
    }

    fn open(info: &Info, config: &Config, place: Place, multi_recv: bool) -> Result<Self, Fault> {
        let quirks = info.quirks();
        // SAFETY: `info` is an entry with all its attributes. Each object is made before it is used,
        // and `Drop` closes those that were made.
        unsafe {
            let mode = (*(*info.0).domain_attr).mr_mode;
            let binding_is_forced = forced("endpoint-mr") && mode & FI_MR_ENDPOINT == 0;
            let binds_regions = mode & FI_MR_ENDPOINT != 0 || binding_is_forced;
            let mut this = Self::default();
            this.inject_bytes = (*(*info.0).tx_attr).inject_size;
            this.largest_bytes = (*(*info.0).ep_attr).max_msg_size;
            if forced("pieces") && quirks.shared_memory_ports.is_none() {
                this.largest_bytes = LEAST_PIECE_BYTES;
            }
            // cxi needs no local registration, but without one it maps every buffer anew.
            this.needs_local_regions =
                mode & FI_MR_LOCAL != 0 || binds_regions || forced("local-mr");
            this.is_readable =
                quirks.reads_well && (*info.0).caps & READING == READING && !forced("grant");
            this.has_windows = (*info.0).caps & WRITING == WRITING;
            this.has_virtual_addresses = mode & FI_MR_VIRT_ADDR != 0;
            this.binds_regions = binds_regions;
            this.binding_is_forced = binding_is_forced;
            this.fabric = make!(fi_fabric((*info.0).fabric_attr))?;
            this.domain = make!(fi_domain(this.fabric, info.0))?;

            // An overrun is fatal, so there is an entry for all that can complete at once.
            let crowd =
                if multi_recv { 32 * quirks.packet_bytes() / SHORTEST_PACKET_BYTES } else { 0 };
            let completions = config.max_sends()
                + MOST_ACCESSES
                + MOST_CONTACTS as usize
                + config.max_receives(place.ranks)
                + crowd;
            this.open_queue(completions.max(quirks.least_completions), !quirks.never_wakes)?;
            this.open_addresses((place.ranks * config.ports) as usize)?;
            this.endpoint = make!(fi_endpoint(this.domain, info.0))?;
            call!(fi_ep_bind(this.endpoint, this.addresses.cast(), 0))?;
            call!(fi_ep_bind(this.endpoint, this.queue.cast(), FI_SEND | FI_RECV))?;
            if quirks.needs_event_queue {
                this.bind_event_queue();
            }
            if multi_recv && !quirks.sets_multi_recv_late {
                this.set_multi_recv(quirks.packet_bytes())?;
            }
            call!(fi_enable(this.endpoint)).map_err(|cause| {
                let advice = match quirks.sizing_variables {
                    [] => String::new(),
                    names => format!(
                        "If the adapter's queues are too short, lower one of {}. ",
                        names.join(", ")
                    ),
                };
                format!(
                    "{cause}, for {}. {advice}FI_LOG_LEVEL=warn shows libfabric's reason",
                    info.name()
                )
            })?;
            if multi_recv && quirks.sets_multi_recv_late {
                this.set_multi_recv(quirks.packet_bytes())?;
            }
            Ok(this)
        }
    }

    /// Opens the completion queue, with a descriptor to sleep on if that is wanted and the provider has one.
    fn open_queue(&mut self, size: usize, wants_descriptor: bool) -> Result<(), String> {
        let mut wanted = fi_cq_attr {
            size,
            format: FI_CQ_FORMAT_TAGGED,
            wait_obj: FI_WAIT_FD,
            ..Default::default()
        };
        // SAFETY: the domain is open, and the queue is used only once it is made.
        unsafe {
            let waking = wants_descriptor.then(|| make!(fi_cq_open(self.domain, &mut wanted)));
            let Some(Ok(queue)) = waking else {
                wanted.wait_obj = FI_WAIT_NONE;
                self.queue = make!(fi_cq_open(self.domain, &mut wanted))?;
                return Ok(());
            };
            self.queue = queue;
            let mut descriptor: c_int = -1;
            if fi_control(self.queue.cast(), FI_GETWAIT, (&raw mut descriptor).cast()) == 0 {
                self.descriptor = Some(descriptor).filter(|&fd| fd >= 0);
            }
        }
        Ok(())
    }

    /// Opens the address vector. The manual lets a provider pick its type, but opx before 1.21 refuses to.
    fn open_addresses(&mut self, count: usize) -> Result<(), String> {
        let open = |type_| {
            let mut wanted = fi_av_attr { type_, count, ..Default::default() };
            // SAFETY: the domain is open.
            unsafe { make!(fi_av_open(self.domain, &mut wanted)) }
        };
        self.addresses =
            open(FI_AV_UNSPEC).or_else(|_| open(FI_AV_MAP)).or_else(|_| open(FI_AV_TABLE))?;
        Ok(())
    }

    /// A provider that refuses an event queue has no events for it.
    fn bind_event_queue(&mut self) {
        let mut wanted = fi_eq_attr { wait_obj: FI_WAIT_NONE, ..Default::default() };
        // SAFETY: the fabric and the endpoint are open, and the queue is bound only once it is made.
        unsafe {
            let Ok(events) = make!(fi_eq_open(self.fabric, &mut wanted)) else { return };
            self.events = events;
            if fi_ep_bind(self.endpoint, events.cast(), 0) != 0 {
                close(&mut self.events);
            }
        }
    }

    /// An error that belongs to no operation, if the event queue holds one.
    pub(crate) fn event_error(&mut self) -> Option<String> {
        let mut error = fi_eq_err_entry::default();
        // SAFETY: the queue is open, and a zeroed entry asks the provider to keep its own details.
        if self.events.is_null() || unsafe { fi_eq_readerr(self.events, &mut error, 0) } <= 0 {
            return None;
        }
        Some(format!(
            "the endpoint has failed: {} (provider's code {})",
            describe(error.err.abs()),
            error.prov_errno
        ))
    }

    /// A multi-receive buffer comes back when it has no room for the largest packet.
    fn set_multi_recv(&self, packet_bytes: usize) -> Result<(), String> {
        // SAFETY: the endpoint is open, and the option is a `size_t`.
        unsafe {
            call!(fi_setopt(
                self.endpoint.cast(),
                FI_OPT_ENDPOINT,
                FI_OPT_MIN_MULTI_RECV,
                (&raw const packet_bytes).cast(),
                size_of::<usize>()
            ))
        }
    }

    /// The value of an option that is a `bool`, if the provider has it.
    pub(crate) fn flag(&self, option: c_int) -> Option<bool> {
        let mut value = 0u8;
        let mut len = size_of_val(&value);
        let level = FI_OPT_ENDPOINT;
        // SAFETY: the endpoint is open, and `len` is the room.
        let code = unsafe {
            fi_getopt(self.endpoint.cast(), level, option, (&raw mut value).cast(), &mut len)
        };
        (code == 0).then_some(value != 0)
    }

    /// This endpoint's address, as opaque bytes.
    pub(crate) fn address(&self) -> Result<Vec<u8>, Fault> {
        let mut address = vec![0u8; 64];
        loop {
            let mut len = address.len();
            // SAFETY: the endpoint is enabled, and `len` is the room.
            let code =
                unsafe { fi_getname(self.endpoint.cast(), address.as_mut_ptr().cast(), &mut len) };
            let too_small = code == -FI_ETOOSMALL && len > address.len();
            address.resize(len, 0);
            if !too_small {
                return Ok(check("fi_getname", code as isize).map(|()| address)?);
            }
        }
    }

    /// Makes a peer's address usable.
    pub(crate) fn insert(&mut self, address: &[u8]) -> Result<fi_addr_t, String> {
        // The manual wants a text address by a pointer to its pointer, but shm, which has the only
        // such addresses, takes the characters. Providers may read their longest address.
        let mut padded = address.to_vec();
        let mut inserted = FI_ADDR_UNSPEC;
        padded.resize(address.len().max(256) + 1, 0);
        // SAFETY: the address is a peer's `fi_getname`, and there is room for one result.
        let count = unsafe {
            fi_av_insert(self.addresses, padded.as_ptr().cast(), 1, &mut inserted, 0, null_mut())
        };
        check("fi_av_insert", count as isize)?;
        if count == 1 { Ok(inserted) } else { Err("fi_av_insert refused its address".into()) }
    }

    /// Registers a region, if the provider needs that, and returns it with its descriptor.
    ///
    /// # Safety
    /// The memory stays mapped until it is deregistered or the endpoint is closed.
    pub(crate) unsafe fn register(&mut self, start: *mut u8, len: usize) -> Result<Region, String> {
        if !self.needs_local_regions && !self.is_readable {
            return Ok(Region::default());
        }
        let mut access = FI_SEND | FI_RECV;
        if self.is_readable {
            access |= FI_READ | FI_REMOTE_READ;
        }
        if self.has_windows {
            access |= FI_READ | FI_WRITE;
        }
        // SAFETY: the caller's duty.
        unsafe { self.register_for(access, start, len) }
    }

    /// Registers the only kind of region that peers may write.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub(crate) unsafe fn register_window(
        &mut self,
        id: u32,
        memory: *mut [u8],
    ) -> Result<Region, String> {
        let access = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        // SAFETY: the caller's duty.
        let region = unsafe { self.register_for(access, memory.cast(), memory.len()) }?;
        self.windows.insert(id, region);
        Ok(region)
    }

    pub(crate) fn deregister_window(&mut self, id: u32) -> bool {
        self.windows.remove(&id).is_none_or(|region| self.deregister(region))
    }

    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn register_for(
        &mut self,
        access: u64,
        start: *mut u8,
        len: usize,
    ) -> Result<Region, String> {
        // Where keys are ours to choose they must differ, and cxi has only 32 bits for them.
        self.last_key += 1;
        let key = self.last_key;
        // SAFETY: the caller's duty, and the region is used only once it is made.
        unsafe {
            let region = make!(fi_mr_reg(self.domain, start.cast(), len, access, 0, key, 0))?;
            self.regions.push(region);
            if self.binds_regions {
                let bound = call!(fi_mr_bind(region, self.endpoint.cast(), 0));
                let enabled = bound.and_then(|()| call!(fi_mr_enable(region)));
                if enabled.is_err() && !self.binding_is_forced {
                    // The caller is free to unmap memory that it could not register.
                    self.deregister(Region { region, ..Region::default() });
                    enabled?;
                }
            }
            let origin = if self.has_virtual_addresses { 0 } else { start.addr() };
            Ok(Region { region, descriptor: (*region).mem_desc, key: (*region).key, origin })
        }
    }

    pub(crate) fn deregister(&mut self, Region { region, .. }: Region) -> bool {
        // SAFETY: the list holds open regions.
        self.regions
            .extract_if(.., |open| *open == region)
            .all(|mut open| unsafe { close(&mut open) })
    }

    /// Whether the provider answers a peek at an empty queue as the manual says.
    pub(crate) fn can_peek(&mut self) -> bool {
        let context = self.contexts.of(0).cast();
        let message =
            fi_msg_tagged { addr: FI_ADDR_UNSPEC, context, msg_iov: null(), ..Default::default() };
        let start = Instant::now();
        // SAFETY: the context outlives the endpoint, and the entries are room for one each.
        unsafe {
            let mut error = fi_cq_err_entry::default();
            let mut entry = fi_cq_tagged_entry::default();
            if fi_trecvmsg(self.endpoint, &message, FI_PEEK | FI_CLAIM) != 0 {
                return false;
            }
            while fi_cq_read(self.queue, (&raw mut entry).cast(), 1) == -(FI_EAGAIN as isize) {
                if start.elapsed() > Duration::from_millis(50) {
                    return false;
                }
            }
            fi_cq_readerr(self.queue, &mut error, 0) == 1 && error.err == FI_ENOMSG
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.endpoint.is_null()
    }

    fn close_regions(&mut self) -> bool {
        // SAFETY: the list holds open regions.
        let is_closed = |mut region| unsafe { close(&mut region) };
        self.regions.drain(..).map(is_closed).filter(|&closed| !closed).count() == 0
    }

    /// Closes everything. Returns whether the provider has let go of all memory.
    pub(crate) fn close(&mut self) -> bool {
        if let Some(membership) = self.membership.take() {
            // shm touches a buffer only while it is polled.
            let has_let_go = self.close_regions();
            membership.park(std::mem::take(self));
            return has_let_go;
        }
        self.descriptor = None;
        // Bound regions go before their endpoint. Others go after, since efa cannot close one that has receives posted.
        let mut has_let_go = !self.binds_regions || self.close_regions();
        // SAFETY: each is open or null, and is closed after all that depends on it.
        unsafe {
            if !close(&mut self.endpoint) {
                self.abandon();
                return false;
            }
            has_let_go &= self.close_regions();
            close(&mut self.queue);
            close(&mut self.events);
            close(&mut self.addresses);
            close(&mut self.domain);
            close(&mut self.fabric);
        }
        if !has_let_go {
            std::mem::forget(self.contact.take());
        }
        has_let_go
    }

    /// Leaves everything open, and so also the contexts that the provider points at.
    pub(crate) fn abandon(&mut self) {
        std::mem::forget(std::mem::take(self));
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.close();
    }
}

/// A registered region and its descriptor. Both are null where none is needed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Region {
    region: *mut fid_mr,
    pub(crate) descriptor: *mut c_void,
    key: u64,
    /// The address that peers count from.
    origin: usize,
}

impl Region {
    pub(crate) fn remote_key(&self, start: *mut u8) -> RemoteKey {
        RemoteKey { address: (start.addr() - self.origin) as u64, key: self.key }
    }
}
