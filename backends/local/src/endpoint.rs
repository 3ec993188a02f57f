//! One port's endpoint.

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::time::Duration;

use crossbeam::sync::{Parker, Unparker};
use crossbeam::utils::CachePadded;
use fabric_contract::{
    Access, Attachment, Capabilities, Completion, Exposure, Fabric, Fault, Lane, MAX_TAG, Post,
    Posted, ProcessState, RemoteKey, Ring, Span, Spares,
};

#[derive(Default)]
struct Mail {
    /// Each packet follows its length, as a `u16`.
    packets: Vec<u8>,
    /// Payloads to fetch, with their senders.
    payloads: Vec<(u32, Post, Span<()>)>,
    /// This endpoint's sends that have been fetched.
    fetched: Vec<u32>,
}

// SAFETY: a span is read-only and valid until its receiver reports it as fetched.
unsafe impl Send for Mail {}

pub(crate) struct Mailbox {
    mail: CachePadded<(AtomicBool, Mutex<Mail>)>,
    unparker: Unparker,
    /// Held during each access to the memory that this port has opened.
    memory: CachePadded<RwLock<()>>,
}

impl Mailbox {
    pub(crate) fn new(parker: &Parker) -> Self {
        Self {
            mail: CachePadded::default(),
            unparker: parker.unparker().clone(),
            memory: CachePadded::default(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Mail> {
        self.mail.1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, add: impl FnOnce(&mut Mail)) {
        add(&mut self.lock());
        if !self.mail.0.swap(true, Ordering::AcqRel) {
            self.unparker.unpark();
        }
    }
}

/// One port of a rank that is a thread.
pub struct Endpoint {
    me: u32,
    capabilities: Capabilities,
    mailboxes: Arc<[Mailbox]>,
    parker: Parker,
    /// Mail that was taken from the mailbox, and how many bytes of its packets have been received.
    taken: Mail,
    received_bytes: usize,
    spares: Spares<()>,
    /// Exact receives, by tag.
    exact: Vec<Option<(Post, Span<()>)>>,
    /// Receives of what is sent ahead, by sender and tag.
    ahead: HashMap<(Option<u32>, u32), (Post, Span<()>)>,
    unmatched: VecDeque<(u32, Post, Span<()>)>,
}

// SAFETY: the spans within belong to the port that owns this endpoint, or are as in `Mail`.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(crate) fn new(
        me: u32,
        capabilities: Capabilities,
        mailboxes: Arc<[Mailbox]>,
        parker: Parker,
    ) -> Self {
        Self {
            me,
            capabilities,
            mailboxes,
            parker,
            taken: Mail::default(),
            received_bytes: 0,
            spares: Spares::default(),
            exact: Vec::new(),
            ahead: HashMap::new(),
            unmatched: VecDeque::new(),
        }
    }
}

// SAFETY: receives are written only in `progress`, as they complete. A send is read by its receiver
// before it completes; since that may still happen after a disorderly close, that returns `false`.
unsafe impl Fabric for Endpoint {
    type Registration = ();

    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn ring(&self) -> Ring {
        let unparker = self.parker.unparker().clone();
        Arc::new(move || unparker.unpark())
    }

    unsafe fn register(&mut self, _: *mut u8, _: usize) -> Result<(), Fault> {
        Ok(())
    }

    unsafe fn send(&mut self, post: Post, span: Span<()>) -> Result<Posted, Fault> {
        let mailbox = &self.mailboxes[post.peer.unwrap_or(self.me) as usize];
        if post.lane != Lane::Packet {
            mailbox.post(|mail| mail.payloads.push((self.me, post, span)));
            return Ok(Posted::Pending);
        }
        // SAFETY: the caller keeps the span valid during the call.
        let packet = unsafe { std::slice::from_raw_parts(span.start, span.len) };
        mailbox.post(|mail| {
            mail.packets.extend((packet.len() as u16).to_ne_bytes());
            mail.packets.extend_from_slice(packet);
        });
        Ok(Posted::Done)
    }

    unsafe fn receive(&mut self, post: Post, span: Span<()>) -> Result<Posted, Fault> {
        if post.lane == Lane::Ahead {
            self.ahead.insert((post.peer, post.tag), (post, span));
        } else if !self.spares.keep(post, span) {
            let tag = (post.tag & MAX_TAG) as usize;
            self.exact.resize(self.exact.len().max(tag + 1), None);
            self.exact[tag] = Some((post, span));
        }
        Ok(Posted::Pending)
    }

    fn take_back(&mut self, op: u32, _: Duration, _: &mut Vec<Completion>) -> bool {
        self.ahead.retain(|_, (post, _)| post.op != op);
        self.exact.iter_mut().for_each(|receive| _ = receive.take_if(|(post, _)| post.op == op));
        true
    }

    fn expose(&mut self, span: Span<()>) -> RemoteKey {
        RemoteKey::of_address(span.start)
    }

    unsafe fn access(
        &mut self,
        access: Access,
        post: Post,
        span: Span<()>,
        target: RemoteKey,
    ) -> Result<Posted, Fault> {
        let own = std::ptr::slice_from_raw_parts_mut(span.start, span.len);
        // SAFETY: the caller's duty.
        unsafe { self.access_mapped(access, post.peer.unwrap_or(self.me), own, target.pointer()) };
        Ok(Posted::Done)
    }

    unsafe fn access_mapped(&self, access: Access, peer: u32, own: *mut [u8], target: *mut u8) {
        let memory = &self.mailboxes[peer as usize].memory;
        // A guard is held even if it comes back as poisoned.
        let _reading = (access == Access::Get).then(|| memory.read());
        let _writing = (access != Access::Get).then(|| memory.write());
        // SAFETY: the caller's duty, and the lock keeps other threads from the target.
        unsafe { access.apply(own.cast(), own.len(), target) }
    }

    unsafe fn open_window(
        &mut self,
        _: u32,
        offered: *mut [u8],
    ) -> Result<Option<Exposure>, Fault> {
        Ok(Some(Exposure::by_address(offered)))
    }

    unsafe fn attach(&mut self, _: u32, key: &[u8]) -> Result<Option<Attachment>, Fault> {
        let (key, _) = RemoteKey::unpack(key)?;
        Ok(Some(Attachment { key, mapping: NonNull::new(key.pointer()) }))
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        let mailbox = &self.mailboxes[self.me as usize];
        let read = self.received_bytes == self.taken.packets.len();
        if read
            && mailbox.mail.0.load(Ordering::Relaxed)
            && mailbox.mail.0.swap(false, Ordering::AcqRel)
        {
            self.taken.packets.clear();
            self.received_bytes = 0;
            std::mem::swap(&mut self.taken, &mut mailbox.lock());
            completions.extend(self.taken.fetched.drain(..).map(Completion::sent));
            self.unmatched.extend(self.taken.payloads.drain(..));
        }
        while let Some((&len, rest)) = self.taken.packets[self.received_bytes..].split_first_chunk()
            && let Some(receive) = self.spares.0[0].pop_front()
        {
            let packet = &rest[..u16::from_ne_bytes(len).into()];
            self.received_bytes += len.len() + packet.len();
            // SAFETY: a spare is a pending receive.
            completions.push(unsafe { Completion::land(&[packet], 0, receive) });
        }
        for _ in 0..self.unmatched.len() {
            let Some((sender, post, span)) = self.unmatched.pop_front() else { break };
            let receive = match post.lane {
                Lane::Exact => self.exact.get_mut(post.tag as usize).and_then(Option::take),
                Lane::Ahead => self.ahead.remove(&(Some(sender), post.tag)),
                _ => self.spares.0[1].pop_front(),
            };
            let Some(receive) = receive else {
                self.unmatched.push_back((sender, post, span));
                continue;
            };
            // SAFETY: the send and the receive are both pending.
            completions.push(unsafe {
                Completion::land(
                    &[std::slice::from_raw_parts(span.start, span.len)],
                    post.tag,
                    receive,
                )
            });
            self.mailboxes[sender as usize].post(|mail| mail.fetched.push(post.op));
        }
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<(), Fault> {
        self.parker.park_timeout(timeout);
        Ok(())
    }

    /// A thread cannot be killed or frozen alone, and one that ends drops its port.
    fn process_state(&mut self, _: u32) -> ProcessState {
        ProcessState::Running
    }

    fn close(&mut self, orderly: bool) -> bool {
        orderly
    }
}
