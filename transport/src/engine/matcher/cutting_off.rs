//! Sends and receives in a job that has outlived a rank.
//!
//! A selector is *cut off* if its peer is lost, if it is that of a collective with a lost member, or while the port is revoked.
//! Its operations then fail, and its messages are discarded as they come.
//!
//! A revocation ends an *era*, whose messages may still be on their way when the survivors go on. So each stream starts a new
//! era with a *marker*, and a message before that is discarded too.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_contract::{Error, Fault};
use rustc_hash::FxHashMap;

use super::receiving::{Body, Fate, PostedReceive};
use super::{Matcher, Selector, StreamId};
use crate::engine::operations::{Goal, OperationId, Operations, Outcome};
use crate::protocol::Protocol;
use crate::protocol::wire::Class;

/// The members of some collectives, unless they are the whole job, and the first of them that was lost.
struct Context {
    members: Option<Arc<[u32]>>,
    lost: Option<u32>,
}

impl Context {
    fn note_loss(&mut self, peer: u32) {
        if self.members.as_ref().is_none_or(|members| members.contains(&peer)) {
            self.lost.get_or_insert(peer);
        }
    }
}

#[derive(Default)]
pub(super) struct Cuts {
    contexts: FxHashMap<u32, Context>,
    /// The revocations that have been lifted.
    pub(super) era: u32,
    /// While the port is revoked, the loss that it names for that.
    revoked_for: Option<u32>,
}

impl Cuts {
    /// The lost peer that keeps this selector's operations from their ends, if there is one.
    #[inline(always)]
    pub(super) fn cause(&self, protocol: &Protocol, selector: Selector) -> Option<u32> {
        if protocol.losses().ranks().is_empty() {
            None
        } else {
            self.find_cause(protocol, selector)
        }
    }

    #[cold]
    fn find_cause(&self, protocol: &Protocol, selector: Selector) -> Option<u32> {
        self.lasting_cause(protocol, selector).or(self.revoked_for)
    }

    fn lasting_cause(
        &self,
        protocol: &Protocol,
        Selector { peer, class, context, .. }: Selector,
    ) -> Option<u32> {
        let of_context = self.contexts.get(&context).filter(|_| class == Class::Collective);
        of_context.and_then(|context| context.lost).or(protocol.losses().has(peer).then_some(peer))
    }

    #[inline(always)]
    pub(super) fn check(&self, protocol: &Protocol, selector: Selector) -> Result<(), Fault> {
        self.cause(protocol, selector).map_or(Ok(()), |lost| Err(protocol.fault_of(lost)))
    }

    /// Whether no receive will ever take a message of this era.
    #[inline(always)]
    pub(super) fn rejects(&self, protocol: &Protocol, selector: Selector, era: u32) -> bool {
        !protocol.losses().ranks().is_empty()
            && (era < self.era + u32::from(self.revoked_for.is_some())
                || self.lasting_cause(protocol, selector).is_some())
    }
}

impl Matcher {
    /// Notes the members of a collective's context, before its first message.
    #[inline(never)]
    pub(in crate::engine) fn enter_context(
        &mut self,
        protocol: &Protocol,
        context: u32,
        members: Option<&Arc<[u32]>>,
    ) {
        self.cuts.contexts.entry(context).or_insert_with(|| {
            let lost = match members {
                Some(members) => {
                    members.iter().copied().find(|&member| protocol.losses().has(member))
                }
                None => protocol.losses().after(0),
            };
            Context { members: members.cloned(), lost }
        });
    }

    /// Forgets all of a peer that is lost, and fails what depends on it.
    pub(in crate::engine) fn write_off(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        peer: u32,
    ) -> Result<(), Fault> {
        self.cuts.contexts.values_mut().for_each(|context| context.note_loss(peer));
        self.fail_operations(protocol, operations);
        // Several may have been lost at once, and nothing can be pulled from any of them.
        let is_lost = |peer| protocol.losses().has(peer);
        for selector in self
            .unexpected
            .selectors()
            .filter(|selector| is_lost(selector.peer))
            .collect::<Vec<_>>()
        {
            while self.unexpected.pop_front(selector).is_some() {}
        }
        self.messages.retain(|_, message| !is_lost(message.selector().peer));
        self.pulling.retain(|(id, _), _| !is_lost(id.peer()));
        for id in [Class::Ordered, Class::Collective].map(|class| StreamId::new(peer, class)) {
            let Some(stream) = self.streams.find(id).map(std::mem::take) else { continue };
            self.held_cost -= stream.inflow.held_cost;
            self.forget_unsent(stream.outflow);
        }
        self.discard_rejected(protocol)
    }

    pub(in crate::engine) fn revoke(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
    ) -> Result<(), Fault> {
        if self.cuts.revoked_for.is_some() {
            return Ok(());
        }
        let losses = protocol.losses();
        self.cuts.revoked_for =
            losses.unsettled().or(losses.after(losses.ranks().len().saturating_sub(1)));
        self.fail_operations(protocol, operations);
        self.discard_rejected(protocol)
    }

    /// The agreement may be the first that the port hears of the revocation.
    pub(in crate::engine) fn lift_revocation(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
    ) -> Result<(), Fault> {
        self.revoke(protocol, operations)?;
        self.cuts.revoked_for = None;
        self.cuts.era += 1;
        Ok(())
    }

    /// A marker has come in its turn. Its sender may have ended the agreement before this port.
    #[cold]
    pub(super) fn handle_marker(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        id: StreamId,
        era: u32,
    ) -> Result<(), Fault> {
        if era > self.cuts.era {
            self.revoke(protocol, operations)?;
        }
        self.streams.get(id).inflow.begin_era(era);
        Ok(())
    }

    /// Fails every send and receive that is cut off.
    fn fail_operations(&mut self, protocol: &Protocol, operations: &mut Operations) {
        let cuts = &self.cuts;
        let is_cut_off = |selector| cuts.cause(protocol, selector).is_some();
        // A started receive can be both posted and matched, with some of its chunks.
        let mut receives = BTreeMap::<OperationId, PostedReceive>::new();
        for selector in
            self.posted.selectors().filter(|&selector| is_cut_off(selector)).collect::<Vec<_>>()
        {
            while let Some(receive) = self.posted.pop_front(selector) {
                self.streams.get(selector.stream()).inflow.receives -= 1;
                receives.insert(receive.operation, receive);
            }
        }
        self.messages.retain(|_, message| match message.fate {
            Fate::Matched(receive) if is_cut_off(message.selector()) => {
                receives.insert(receive.operation, receive);
                message.fate = Fate::Discarded;
                !matches!(message.body, Body::Here(_))
            }
            _ => true,
        });
        receives
            .values()
            .filter_map(|receive| receive.filling)
            .for_each(|key| _ = self.fillings.remove(key));

        let mut failed: Vec<_> = receives.into_keys().collect();
        let is_doomed = |operation| is_cut_off(selector_of(operations, operation));
        failed.extend(
            self.offered
                .extract_if(|_, operation| is_doomed(*operation))
                .map(|(_, operation)| operation),
        );
        for stream in &mut self.streams.states {
            stream.outflow.take_departures(is_doomed, &mut failed);
        }
        for operation in failed {
            let lost =
                cuts.cause(protocol, selector_of(operations, operation)).expect("it is cut off");
            let mut error = protocol.loss_of(lost);
            if let (Error::PeerLost { cause, .. }, Some(_)) = (&mut error, cuts.revoked_for) {
                *cause += ". A survivor has called `revoke`";
            }
            operations.end(operation, Outcome::Failed(error));
        }
    }

    fn discard_rejected(&mut self, protocol: &mut Protocol) -> Result<(), Fault> {
        for selector in self.unexpected.selectors().collect::<Vec<_>>() {
            let era = self.streams.get(selector.stream()).inflow.era;
            while self.cuts.rejects(protocol, selector, era)
                && let Some(key) = self.unexpected.pop_front(selector)
            {
                self.drop_message(protocol, key)?;
            }
        }
        Ok(())
    }
}

fn selector_of(operations: &Operations, operation: OperationId) -> Selector {
    let (Goal::Send(selector) | Goal::Receive(selector)) = operations.goal(operation) else {
        unreachable!("the matcher only sends and receives")
    };
    selector
}
