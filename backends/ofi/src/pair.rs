//! The connection between a server and one client: a connected endpoint in a domain of its own, with messages and nothing else.
//!
//! A port's kind of endpoint would not do. On verbs it takes tens of MiB, and cannot be closed once it has lost a peer.
//!
//! The server listens until its client has connected. Its address holds a random token, without which a request is rejected.
//!
//! An adapter needs a posted receive for each packet that may come. On TCP a packet waits in the socket, so only one receive is
//! posted, as late as can be. That one can then name the vector that the data is wanted in.

use std::ffi::{CStr, c_int, c_void};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::sync::Once;
use std::time::{Duration, Instant};

use fabric_contract::copying::copy_out;
use fabric_contract::{
    Contexts, Mapping, PAIR_HEADER_BYTES, PAIR_PACKETS, PairEndpoint, PairLibrary, PairPacket,
    PairSide,
};
use ofi_sys::*;

use crate::info::Info;
use crate::resources::close;
use crate::status::{call, check, describe, make};
use crate::{quirks, rail};

const AGAIN: isize = -(FI_EAGAIN as isize);
const ERROR_AVAILABLE: isize = -(FI_EAVAIL as isize);
/// How long closing waits for sends.
const FLUSHING: Duration = Duration::from_millis(50);
/// A packet over TCP. Its size is no multiple of a page, so that the slots avoid the [slow places](fabric_contract::copying).
const LONGEST_TCP_PACKET_BYTES: usize = (1024 << 10) + 1088;

fn slot_bytes(side: PairSide) -> usize {
    if side.is_rdma { side.packet_bytes() } else { LONGEST_TCP_PACKET_BYTES }
}

/// The first [`PAIR_PACKETS`] slots are for sends, and the others for receives.
fn slot_count(side: PairSide) -> usize {
    PAIR_PACKETS + if side.is_rdma { PAIR_PACKETS } else { 1 }
}

type Token = [u8; 16];

/// An event of a connection, with room for all that a provider lets a peer send along.
#[repr(C)]
struct Event {
    entry: fi_eq_cm_entry,
    token: Token,
    _more: [u8; 1024],
}

#[derive(Default)]
struct Objects {
    fabric: *mut fid_fabric,
    events: *mut fid_eq,
    listener: *mut fid_pep,
    domain: *mut fid_domain,
    queue: *mut fid_cq,
    region: *mut fid_mr,
    endpoint: *mut fid_ep,
}

struct Connected {
    side: PairSide,
    token: Token,
    objects: Objects,
    /// A provider may point at the entry that its listener was made from.
    listening: Option<Info>,
    descriptor: c_int,
    slots: Option<Mapping>,
    contexts: Contexts<Slot>,
    idle_sends: Vec<u32>,
    idle_receives: Vec<u32>,
    /// The vector that the one receive lands in. It is never touched while that is posted.
    lent: Option<Vec<u8>>,
    is_connected: bool,
}

#[derive(Default)]
#[repr(C)]
struct Slot {
    _provider: fi_context2,
    number: u32,
}

// SAFETY: the objects are this value's alone, and any one thread may use them.
unsafe impl Send for Connected {}

/// libfabric between a server and its clients.
pub const PAIRS: PairLibrary = PairLibrary { has_rdma, start: start_providers, open };

/// Of the providers for RDMA networks, only this one has connected endpoints.
const RDMA_PROVIDER: &CStr = c"verbs";

fn has_rdma() -> bool {
    let best = crate::rdma_provider(&Default::default(), fabric_launch::Place::ALONE);
    best.is_some_and(|best| best.as_bytes() == RDMA_PROVIDER.to_bytes())
}

/// The library otherwise starts them when the first is asked for.
fn start_providers() {
    static STARTING: Once = Once::new();
    STARTING.call_once(|| {
        quirks::set_defaults_of_any_process();
        Info::connected();
    });
}

fn open(side: PairSide) -> Result<Box<dyn PairEndpoint>, String> {
    // Most packets touch only the start of their slots.
    let slots = Mapping::in_small_pages(slot_count(side) * slot_bytes(side));
    let mut this = Connected {
        side,
        token: Token::default(),
        objects: Objects::default(),
        listening: None,
        descriptor: -1,
        slots: Some(slots.map_err(|error| error.to_string())?),
        contexts: Contexts::default(),
        idle_sends: Vec::new(),
        idle_receives: (PAIR_PACKETS as u32..slot_count(side) as u32).collect(),
        lent: None,
        is_connected: false,
    };
    if side.is_server {
        this.listen()?;
    }
    Ok(Box::new(this))
}

/// The entry for the interface on which the two have met, or else for an IPv4 address.
fn choose(side: PairSide, peer: Option<SocketAddr>) -> Result<Info, String> {
    let provider = if side.is_rdma { RDMA_PROVIDER } else { c"tcp" };
    let entries = Info::for_pairs(provider, peer).into_iter();
    let distance = |entry: &Info| match entry.ip_address() {
        Some(ip) => (ip != side.own_ip, ip.is_ipv6()),
        None => (true, true),
    };
    entries
        .min_by_key(distance)
        .ok_or_else(|| format!("libfabric's provider {provider:?} has no connected endpoint here"))
}

impl Connected {
    fn open_fabric(&mut self, info: &Info) -> Result<(), String> {
        let mut wanted = fi_eq_attr { wait_obj: FI_WAIT_FD, ..Default::default() };
        // SAFETY: an entry has all its attributes, and the fabric is made before it is used.
        unsafe {
            self.objects.fabric = make!(fi_fabric((*info.0).fabric_attr))?;
            self.objects.events = make!(fi_eq_open(self.objects.fabric, &mut wanted))?;
        }
        Ok(())
    }

    fn listen(&mut self) -> Result<(), String> {
        rustix::rand::getrandom(&mut self.token, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| error.to_string())?;
        let info = choose(self.side, None)?;
        self.open_fabric(&info)?;
        let info = self.listening.insert(info);
        let objects = &mut self.objects;
        // SAFETY: each object is made before it is used.
        unsafe {
            objects.listener = make!(fi_passive_ep(objects.fabric, info.0))?;
            call!(fi_pep_bind(objects.listener, objects.events.cast(), 0))?;
            call!(fi_listen(objects.listener))
        }
    }

    /// Makes the endpoint, with all its receives posted.
    fn open_endpoint(&mut self, info: &Info) -> Result<(), String> {
        let slots = self.slot(0);
        let objects = &mut self.objects;
        let mut wanted = fi_cq_attr {
            size: 4 * PAIR_PACKETS,
            format: FI_CQ_FORMAT_MSG,
            wait_obj: FI_WAIT_FD,
            ..Default::default()
        };
        // SAFETY: each object is made before it is used, and the slots outlive their region.
        unsafe {
            objects.domain = make!(fi_domain(objects.fabric, info.0))?;
            objects.queue = make!(fi_cq_open(objects.domain, &mut wanted))?;
            call!(fi_control(objects.queue.cast(), FI_GETWAIT, (&raw mut self.descriptor).cast()))?;
            if (*(*info.0).domain_attr).mr_mode & FI_MR_LOCAL != 0 {
                let len = slot_count(self.side) * slot_bytes(self.side);
                objects.region = make!(fi_mr_reg(
                    objects.domain,
                    slots.cast(),
                    len,
                    FI_SEND | FI_RECV,
                    0,
                    0,
                    0
                ))?;
            }
            objects.endpoint = make!(fi_endpoint(objects.domain, info.0))?;
            call!(fi_ep_bind(objects.endpoint, objects.events.cast(), 0))?;
            call!(fi_ep_bind(objects.endpoint, objects.queue.cast(), FI_SEND | FI_RECV))?;
            call!(fi_enable(objects.endpoint))?;
        }
        self.post_receives()
    }

    fn slot(&self, number: u32) -> *mut u8 {
        let slots = self.slots.as_ref().expect("the slots stay until the drop").bytes();
        slots.cast::<u8>().wrapping_add(number as usize * slot_bytes(self.side))
    }

    /// The descriptor of the slots, and the context of one that is about to be posted.
    fn prepare(&mut self, number: u32) -> (*mut c_void, *mut c_void) {
        let context = self.contexts.of(number);
        // SAFETY: the slot is not posted, so nothing refers to its context. The region is null or open.
        unsafe {
            (*context).number = number;
            (
                self.objects.region.as_ref().map_or(null_mut(), |region| region.mem_desc),
                context.cast(),
            )
        }
    }

    /// A lent vector comes between the header of a slot and its rest.
    fn post_receives(&mut self) -> Result<(), String> {
        let piece = |start: *mut u8, iov_len| iovec { iov_base: start.cast(), iov_len };
        while let Some(number) = self.idle_receives.pop() {
            let (descriptor, context) = self.prepare(number);
            let slot = self.slot(number);
            let slot_bytes = slot_bytes(self.side);
            let pieces: &[iovec] = match self.lent.as_mut().map(Vec::spare_capacity_mut) {
                None => &[piece(slot, slot_bytes)],
                Some(room) => &[
                    piece(slot, PAIR_HEADER_BYTES),
                    piece(room.as_mut_ptr().cast(), room.len()),
                    piece(slot.wrapping_add(PAIR_HEADER_BYTES), slot_bytes - PAIR_HEADER_BYTES),
                ],
            };
            let mut descriptors = [descriptor; 3];
            let message = fi_msg {
                msg_iov: pieces.as_ptr(),
                desc: descriptors.as_mut_ptr(),
                iov_count: pieces.len(),
                context,
                ..Default::default()
            };
            // SAFETY: the slot and the vector are left alone until the completion. A vector is lent only if nothing is registered.
            unsafe { call!(fi_recvmsg(self.objects.endpoint, &message, FI_COMPLETION)) }?;
        }
        Ok(())
    }

    /// # Safety
    /// The receive in this slot has just ended, with a packet of `len` bytes.
    unsafe fn end_receive(&mut self, number: u32, len: usize) -> PairPacket<'_> {
        self.idle_receives.push(number);
        let mut landed_bytes = 0;
        if let Some(lent) = &mut self.lent {
            landed_bytes = len.saturating_sub(PAIR_HEADER_BYTES).min(lent.capacity() - lent.len());
            // SAFETY: the receive has written so much of the spare capacity.
            unsafe { lent.set_len(lent.len() + landed_bytes) };
        }
        let filled = self.lent.take_if(|lent| lent.len() == lent.capacity());
        let rest_bytes = (len - landed_bytes).min(slot_bytes(self.side));
        // SAFETY: this lies within the slot, which is not posted again while it is borrowed.
        let bytes = unsafe { std::slice::from_raw_parts(self.slot(number), rest_bytes) };
        PairPacket { bytes, landed_bytes, filled }
    }

    /// Waits for an event of this kind. A request that is not wanted is rejected.
    fn await_event(
        &mut self,
        wanted: u32,
        pause: &mut dyn FnMut() -> bool,
    ) -> Result<Info, String> {
        let Objects { events, listener, .. } = self.objects;
        while pause() {
            let mut kind = 0;
            let mut event =
                Event { entry: Default::default(), token: Token::default(), _more: [0; 1024] };
            // SAFETY: the queue is open, and the event is room for so much.
            match unsafe {
                fi_eq_read(events, &mut kind, (&raw mut event).cast(), size_of::<Event>(), 0)
            } {
                AGAIN => {}
                ERROR_AVAILABLE => {
                    let mut error = fi_eq_err_entry::default();
                    // SAFETY: a zeroed entry asks the provider to keep its own details.
                    unsafe { fi_eq_readerr(events, &mut error, 0) };
                    return Err(format!("connecting failed: {}", describe(error.err.abs())));
                }
                code if code >= 0 && kind == FI_CONNREQ => {
                    let info = Info(event.entry.info);
                    if wanted == FI_CONNREQ && event.token == self.token {
                        return Ok(info);
                    }
                    // SAFETY: a request has an entry with its handle, and comes only while there is a listener.
                    unsafe { fi_reject(listener, (*info.0).handle, null(), 0) };
                }
                code if code >= 0 && kind == wanted => return Ok(Info(null_mut())),
                code => check("fi_eq_read", code)?,
            }
        }
        Err("the peer has not connected".into())
    }
}

impl PairEndpoint for Connected {
    /// The server's is its token, and then its socket address as text.
    fn address(&self) -> Result<Vec<u8>, String> {
        if self.objects.listener.is_null() {
            return Ok(Vec::new());
        }
        let mut name = [0u64; 16];
        let mut len = size_of_val(&name);
        // SAFETY: the listener is open, and the name is room for any socket address.
        let ip = unsafe {
            call!(fi_getname(self.objects.listener.cast(), name.as_mut_ptr().cast(), &mut len))?;
            rail::ip_address(name.as_ptr().cast()).ok_or("the listener has no IP address")?
        };
        let [_, _, high, low, ..] = name[0].to_ne_bytes();
        let place = SocketAddr::new(ip, u16::from_be_bytes([high, low]));
        Ok([&self.token[..], place.to_string().as_bytes()].concat())
    }

    unsafe fn connect(
        &mut self,
        address: &[u8],
        pause: &mut dyn FnMut() -> bool,
    ) -> Result<(), String> {
        if self.side.is_server {
            let info = self.await_event(FI_CONNREQ, pause)?;
            self.open_endpoint(&info)?;
            // SAFETY: the endpoint was made for the request.
            unsafe { call!(fi_accept(self.objects.endpoint, null(), 0)) }?;
        } else {
            let parse = |(token, place): (&Token, _)| {
                Some((*token, str::from_utf8(place).ok()?.parse().ok()?))
            };
            let (token, place) = address
                .split_first_chunk()
                .and_then(parse)
                .ok_or("the server's address is damaged")?;
            let info = choose(self.side, Some(place))?;
            self.open_fabric(&info)?;
            self.open_endpoint(&info)?;
            // SAFETY: the entry has the server's address, and the token is read during the call.
            unsafe {
                call!(fi_connect(
                    self.objects.endpoint,
                    (*info.0).dest_addr,
                    token.as_ptr().cast(),
                    token.len()
                ))
            }?;
        }
        self.await_event(FI_CONNECTED, pause)?;
        // SAFETY: it is null or open, and no event is read from now on.
        unsafe { close(&mut self.objects.listener) };
        self.is_connected = true;
        self.idle_sends.extend(0..PAIR_PACKETS as u32);
        Ok(())
    }

    fn longest_packet_bytes(&self) -> usize {
        slot_bytes(self.side)
    }

    fn has_room(&self) -> bool {
        !self.idle_sends.is_empty()
    }

    fn send(&mut self, pieces: &[&[u8]]) -> Result<bool, String> {
        let Some(&number) = self.idle_sends.last() else { return Ok(false) };
        let start = self.slot(number);
        // SAFETY: the slot is idle, and lies in the mapping.
        let slot = unsafe { std::slice::from_raw_parts_mut(start, slot_bytes(self.side)) };
        let mut len = 0;
        for piece in pieces {
            copy_out(&mut slot[len..][..piece.len()], piece);
            len += piece.len();
        }
        let (descriptor, context) = self.prepare(number);
        // SAFETY: a slot is idle only once the endpoint is connected. It is left alone until its completion.
        match unsafe { fi_send(self.objects.endpoint, start.cast(), len, descriptor, 0, context) } {
            AGAIN => return Ok(false),
            code => check("a send", code)?,
        }
        self.idle_sends.pop();
        Ok(true)
    }

    fn lend(&mut self, bytes: &mut Vec<u8>) {
        let can_land_anywhere = !self.side.is_rdma && self.objects.region.is_null();
        if can_land_anywhere && !self.idle_receives.is_empty() && self.lent.is_none() {
            self.lent = Some(std::mem::take(bytes));
        }
    }

    fn poll(&mut self, take: &mut dyn FnMut(PairPacket<'_>)) -> Result<(), String> {
        let queue = self.objects.queue;
        assert!(self.is_connected, "only a connected endpoint is polled");
        self.post_receives()?;
        let mut entries = [fi_cq_msg_entry::default(); 2 * PAIR_PACKETS];
        // SAFETY: the queue is open, and the entries are room for that many.
        let count = match unsafe { fi_cq_read(queue, entries.as_mut_ptr().cast(), entries.len()) } {
            AGAIN => return Ok(()),
            ERROR_AVAILABLE => {
                let mut error = fi_cq_err_entry::default();
                // SAFETY: a zeroed entry asks the provider to keep its own details.
                unsafe { fi_cq_readerr(queue, &mut error, 0) };
                return Err(format!("a transfer failed: {}", describe(error.err.abs())));
            }
            count => check("fi_cq_read", count).map(|()| count as usize)?,
        };
        for entry in &entries[..count] {
            // SAFETY: every operation was posted with the context of its slot. An entry that a peer has caused by itself has none.
            let slot = unsafe { entry.op_context.cast::<Slot>().as_ref() };
            let number = slot.ok_or("the peer has sent something other than a packet")?.number;
            if (number as usize) < PAIR_PACKETS {
                self.idle_sends.push(number);
            } else {
                // SAFETY: the entry says so.
                take(unsafe { self.end_receive(number, entry.len) });
            }
        }
        // The credit that the caller may now give needs them on an adapter.
        if self.side.is_rdma { self.post_receives() } else { Ok(()) }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the queue owns it, and is open. Before that it is -1, for which this panics.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        let mut queue = self.objects.queue.cast::<fid>();
        // Until a poll has followed a receive, the provider may hold a packet that no descriptor shows.
        let can_sleep = !queue.is_null() && self.idle_receives.is_empty();
        // SAFETY: the queue is open, and so is its fabric.
        can_sleep && unsafe { fi_trywait(self.objects.fabric, &mut queue, 1) } == 0
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.is_connected
            && self.idle_sends.len() < PAIR_PACKETS
            && start.elapsed() < FLUSHING
            && self.poll(&mut |_| {}).is_ok()
        {}
        let objects = &mut self.objects;
        // SAFETY: each is open or null, and is closed after all that depends on it.
        unsafe {
            if !close(&mut objects.endpoint) {
                let contexts = std::mem::take(&mut self.contexts);
                std::mem::forget((self.slots.take(), self.lent.take(), contexts));
                return;
            }
            close(&mut objects.listener);
            close(&mut objects.region);
            close(&mut objects.queue);
            close(&mut objects.domain);
            close(&mut objects.events);
            close(&mut objects.fabric);
        }
    }
}
