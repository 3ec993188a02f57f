//! Accesses and leases, from their start to their outcome.

use super::{Ask, Grant, HeldLease, Memory, OFFSET_BITS, RemoteAddress};
use crate::engine::driver::{Driver, Wait};
use crate::engine::operations::{Claim, Claimant, Claimed, Goal, OperationId, Outcome};
use crate::engine::site::Site;
use crate::link::Local;
use crate::protocol::{ChannelIndex, fault};
use crate::{Channel, Delivery, Error, Failure, Payload, Request, RequestId};
use fabric_contract::{Access, Fabric, Fault, MOST_ACCESSES, Operands, Support};

const SITE: Site<'_> = Site::served("an access to remote memory");

/// What an operation on remote memory does.
#[derive(Clone, Copy)]
pub(crate) enum Errand {
    Access(Access, RemoteAddress),
    Lease {
        publication: u32,
    },
    /// Nothing waits for a release, since its target may be busy.
    Release,
}

impl<B: Fabric> Driver<B> {
    #[inline]
    pub(super) fn await_remote(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<(), Fault> {
        if !is_done(self) {
            self.wait_until(&mut Wait::new(&SITE, None), |driver| is_done(driver))?;
        }
        Ok(())
    }

    fn errand_of(&self, key: OperationId) -> (u32, Errand) {
        let Goal::Remote { peer, errand } = self.services.operations.goal(key) else {
            unreachable!("the operation is on remote memory")
        };
        (peer, errand)
    }

    /// Makes the area ready, if the fabric can reach it.
    pub(super) fn attach(&mut self, place: RemoteAddress) -> Result<(), Fault> {
        while self.link.is_native(place.area) {
            match self.link.attach(place.area) {
                Ok(true) => break,
                // No arrival tells that a peer's address has been looked up.
                Ok(false) => self.step_briefly()?,
                Err(fault) => self.outlive(fault)?,
            }
            self.check_reachable(place)?;
        }
        Ok(())
    }

    /// Fails if the owner of the memory is lost. Every member owns a window.
    #[inline(always)]
    pub(super) fn check_reachable(&self, place: RemoteAddress) -> Result<(), Fault> {
        let losses = self.protocol.losses();
        let Some(first) = losses.after(0) else { return Ok(()) };
        match place.memory {
            _ if losses.has(place.peer) => Err(self.protocol.fault_of(place.peer)),
            Memory::Window(_) => Err(self.protocol.fault_of(first)),
            Memory::Lease(_) => Ok(()),
        }
    }

    /// How a flush of the windows has ended.
    pub(super) fn outcome_of_flush(&self) -> Outcome {
        self.protocol
            .losses()
            .after(0)
            .map_or(Outcome::Nothing, |lost| Outcome::Failed(self.protocol.loss_of(lost)))
    }

    pub(super) fn claim(&self, claimed: Claimed) -> Claim {
        Claim::new(&self.services.home, claimed)
    }

    /// Notes a new operation, as soon as there is room for one. Returns its key.
    pub(super) fn begin_operation(&mut self, peer: u32, errand: Errand) -> Result<usize, Fault> {
        if !matches!(errand, Errand::Release) {
            self.await_remote(|driver| driver.protocol.accesses() < MOST_ACCESSES)?;
            self.protocol.handle_access_started();
        }
        let key = self.services.operations.start(Goal::Remote { peer, errand });
        if matches!(errand, Errand::Release | Errand::Access(Access::Put, _)) {
            self.services.operations.hand_to(key, Claimant::Nobody);
        }
        Ok(key)
    }

    pub(super) fn support(&self, access: Access, place: RemoteAddress) -> Support {
        match place.memory {
            _ if !self.link.is_native(place.area) => Support::Emulated,
            Memory::Window(_) => self.remote.support.of_window(access),
            Memory::Lease(_) => self.remote.support.published,
        }
    }

    /// Starts an access to an attached area, natively or not. Returns the key of its operation.
    pub(super) fn start_access(
        &mut self,
        place: RemoteAddress,
        local: Local,
    ) -> Result<usize, Fault> {
        let access = local.access();
        let key = self.begin_operation(place.peer, Errand::Access(access, place))?;
        if let Memory::Lease(lease) = place.memory {
            self.remote.leases[lease].users += 1;
        }
        match self.support(access, place) {
            Support::Emulated => return self.ask(key, self.emulate(place, local)).map(|()| key),
            Support::Assisted => self.rouse(place.peer)?,
            Support::Direct => {}
        }
        self.protocol.handle_native_access_started(place.peer);
        self.link.start_access(place.area, place.offset, local, key).map(|()| key)
    }

    /// The request that stands for an access.
    fn emulate(
        &self,
        RemoteAddress { memory, offset, .. }: RemoteAddress,
        local: Local,
    ) -> Request {
        match (memory, local) {
            (Memory::Window(window), Local::Source(bytes)) => {
                Request::new(bytes).tag(u64::from(window + 1) << OFFSET_BITS | offset as u64)
            }
            (Memory::Window(window), Local::Buffer(Access::Get, buffer)) => {
                Ask::Get { window, offset, len: buffer.len() }.into_request().answer_into(buffer)
            }
            (Memory::Window(window), Local::Buffer(access, buffer)) => {
                let Operands { operand, expected, .. } = *bytemuck::from_bytes(&buffer);
                Ask::Atomic { access, window, offset, operand, expected }.into_request()
            }
            (Memory::Lease(lease), Local::Buffer(Access::Get, buffer)) => {
                let publication = self.remote.leases[lease].publication;
                let ask = Ask::GetPublished { publication, offset, len: buffer.len() };
                ask.into_request().answer_into(buffer)
            }
            (Memory::Lease(_), _) => unreachable!("a lease allows only gets"),
        }
    }

    fn remote_channel(&mut self) -> Result<ChannelIndex, Fault> {
        self.protocol.channel_index(Channel::REMOTE.0).map_err(fault)
    }

    /// The target sees no sign of the accesses that its library serves, and would go to sleep among them.
    fn rouse(&mut self, peer: u32) -> Result<(), Fault> {
        let tick = self.link.coarse_clock();
        if std::mem::replace(&mut self.remote.roused_at, tick) != tick {
            self.remote.roused.clear();
        }
        if !self.remote.roused.insert(peer) || self.protocol.losses().has(peer) {
            return Ok(());
        }
        let channel = self.remote_channel()?;
        // A peer that has no room for this has enough to wake it.
        if self.protocol.accept_delivery(channel, peer, 0).map_err(fault)? {
            self.protocol.deliver(channel, peer, &mut Delivery::new(()), &mut self.link)?;
        }
        self.transmit()
    }

    /// Sends an operation's request, now or when there is room.
    pub(super) fn ask(&mut self, key: usize, request: Request) -> Result<(), Fault> {
        self.remote.unsent.push_back((key, request));
        self.send_asks()?;
        self.transmit()
    }

    pub(super) fn send_asks(&mut self) -> Result<(), Fault> {
        let channel = self.remote_channel()?;
        while let Some((key, mut request)) = self.remote.unsent.pop_front() {
            let (peer, _) = self.errand_of(key);
            if !self.protocol.accept_request(channel, peer, request.payload.len()).map_err(fault)? {
                self.remote.unsent.push_front((key, request));
                break;
            }
            let id = self.protocol.request(channel, peer, &mut request, None, &mut self.link)?;
            self.remote.asked.insert(id, key);
        }
        Ok(())
    }

    /// The fabric has carried out an access.
    pub(in crate::engine) fn handle_accessed(
        &mut self,
        key: usize,
        local: Local,
    ) -> Result<(), Fault> {
        let (peer, _) = self.errand_of(key);
        self.protocol.handle_native_access_ended(peer);
        let outcome = match local {
            _ if self.protocol.losses().has(peer) => Outcome::Failed(self.protocol.loss_of(peer)),
            Local::Source(_) => Outcome::Nothing,
            Local::Buffer(Access::Get, buffer) => Outcome::Buffer(buffer),
            Local::Buffer(_, buffer) => {
                Outcome::Word(bytemuck::from_bytes::<Operands>(&buffer).found)
            }
        };
        self.end_operation(key, outcome)
    }

    pub(super) fn handle_answer(
        &mut self,
        id: RequestId,
        answer: Result<Payload, Failure>,
    ) -> Result<(), Fault> {
        // A port that closes forgets its releases.
        let Some(key) = self.remote.asked.remove(&id) else { return Ok(()) };
        let (peer, errand) = self.errand_of(key);
        if let Err(Failure::PeerLost(_)) = answer {
            return self.end_operation(key, Outcome::Failed(self.protocol.loss_of(peer)));
        }
        let outcome = answer.ok().and_then(|answer| match errand {
            Errand::Access(Access::Put, _) | Errand::Release => Some(Outcome::Nothing),
            Errand::Access(Access::Get, _) => answer.into_buffer().ok().map(Outcome::Buffer),
            Errand::Access(..) => answer.read().ok().map(Outcome::Word),
            Errand::Lease { publication } => Some(self.hold(peer, publication, &answer)),
        });
        let refusal =
            || Fault { peer: Some(peer), cause: "it refused an access to its memory".into() };
        self.end_operation(key, outcome.ok_or_else(refusal)?)
    }

    /// Takes up the lease that `answer` grants, if it does.
    fn hold(&mut self, peer: u32, publication: u32, answer: &[u8]) -> Outcome {
        let Some((grant, key)) = answer.split_at_checked(size_of::<Grant>()) else {
            return Outcome::Failed(Error::Usage(format!(
                "member {peer} has no buffer with this handle: it has dropped the `Published`, or never made it"
            )));
        };
        let grant: Grant = bytemuck::pod_read_unaligned(grant);
        let len = grant.len as usize;
        let area = self.link.add_area(peer, len, key);
        let lease =
            self.remote.leases.insert(HeldLease { peer, publication, area, grant, users: 1 });
        Outcome::Leased { claim: self.claim(Claimed::Lease(lease)), peer, area, len }
    }

    fn end_operation(&mut self, key: usize, outcome: Outcome) -> Result<(), Fault> {
        let (_, errand) = self.errand_of(key);
        if let Errand::Access(_, place @ RemoteAddress { memory: Memory::Lease(lease), .. }) =
            errand
        {
            if let Outcome::Buffer(bytes) = &outcome {
                self.check_published(place, bytes)?;
            }
            self.leave_lease(lease)?;
        }
        self.services.operations.end(key, outcome);
        if !matches!(errand, Errand::Release) {
            self.protocol.handle_access_ended()?;
        }
        while self.protocol.accesses() == 0
            && let Some(flush) = self.remote.flushes.pop()
        {
            self.services.operations.end(flush, self.outcome_of_flush());
        }
        Ok(())
    }

    /// Checks what a get has brought, if that is a whole published buffer.
    #[inline]
    pub(super) fn check_published(&self, place: RemoteAddress, bytes: &[u8]) -> Result<(), Fault> {
        let Memory::Lease(lease) = place.memory else { return Ok(()) };
        let Grant { len, sum } = self.remote.leases[lease].grant;
        if bytes.len() == len as usize {
            self.protocol.check_sum(place.peer, bytes, sum)
        } else {
            Ok(())
        }
    }

    /// One user of a lease is done with it.
    fn leave_lease(&mut self, lease: usize) -> Result<(), Fault> {
        self.remote.leases[lease].users -= 1;
        if self.remote.leases[lease].users > 0 {
            return Ok(());
        }
        let HeldLease { peer, publication, area, .. } = self.remote.leases.remove(lease);
        self.link.remove_area(area);
        let key = self.begin_operation(peer, Errand::Release)?;
        self.ask(key, Ask::Release { publication }.into_request())
    }

    /// Lets go of what the program has dropped, and takes on the tasks that have begun to await an operation.
    #[inline(never)]
    pub(in crate::engine) fn handle_drops(&mut self) -> Result<(), Fault> {
        self.services.home.admit_tasks(&mut self.services.operations, None);
        while let Some(claimed) = self.services.home.dropped.pop() {
            match claimed {
                _ if self.remote.is_ended => {}
                Claimed::Operation(key) => self.services.operations.hand_to(key, Claimant::Nobody),
                Claimed::Lease(lease) => self.leave_lease(lease)?,
                Claimed::Publication(id) => self.withdraw(id),
                Claimed::Mailbox { losses, .. }
                    if self.protocol.losses().after(losses).is_some() => {}
                Claimed::Mailbox { slot, .. } => {
                    self.services.mailboxes.handle_drop(&mut self.protocol, slot)?
                }
            }
        }
        Ok(())
    }
}
