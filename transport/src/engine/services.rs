//! The services that every wait runs, but for remote memory, which needs the link.

use std::sync::Arc;

use super::collectives::StartedCollectives;
use super::mailboxes::{Mailboxes, Routes};
use super::matcher::{Matcher, Selector};
use super::operations::{Answered, Goal, Home, Operations, Outcome};
use crate::Error;
use crate::protocol::{AnyInjector, ClaimedAnswer, Protocol};
use crate::waker::Notifier;
use fabric_contract::{Capabilities, Fault};

pub(crate) struct Services {
    pub(crate) home: Arc<Home>,
    pub(crate) operations: Operations,
    pub(crate) matcher: Matcher,
    pub(crate) collectives: StartedCollectives,
    pub(crate) mailboxes: Mailboxes,

    is_closed: bool,
}

/// All of an engine that is the same on every back end.
pub(crate) struct Core<'a> {
    pub(crate) protocol: &'a mut Protocol,
    pub(crate) services: &'a mut Services,
}

impl Services {
    pub(super) fn new(
        protocol: &Protocol,
        fabric: &Capabilities,
        notifier: Arc<Notifier>,
    ) -> Result<Self, Error> {
        let me = protocol.number_of(protocol.own_address());
        let members = fabric.ranks * protocol.config().ports;
        Ok(Self {
            home: Home::new(notifier.clone()),
            operations: Operations::new(notifier),
            matcher: Matcher::new(me, members, fabric.receives_anywhere)?,
            collectives: StartedCollectives::default(),
            mailboxes: Mailboxes::new(
                Routes::new(me as usize, members as usize, protocol.mailbox_width)
                    .within(fabric, protocol.config().mailbox_bytes),
            ),

            is_closed: false,
        })
    }

    /// Whether a service may have work that the protocol does not announce.
    #[inline]
    pub(super) fn is_restless(&self) -> bool {
        self.matcher.is_restless()
            || self.collectives.can_go_on(&self.operations)
            || self.mailboxes.is_restless()
    }

    /// Returns whether any service has done something.
    #[inline]
    pub(super) fn serve(
        &mut self,
        protocol: &mut Protocol,
        fabric: &mut dyn AnyInjector,
    ) -> Result<bool, Fault> {
        let mut has_worked = self.matcher.serve(protocol, &mut self.operations)?;
        while let Some(ClaimedAnswer { claimant, result }) = protocol.poll_claimed_answer() {
            let Goal::Call { peer, name } = self.operations.goal(claimant) else {
                unreachable!("only a call claims an answer")
            };
            let answered = Answered { name, from: protocol.address(peer), result };
            self.operations.end(claimant, Outcome::Value(Box::new(answered)));
            has_worked = true;
        }
        if self.collectives.can_go_on(&self.operations) {
            has_worked |= self.collectives.serve(
                protocol,
                &mut self.matcher,
                &mut self.operations,
                fabric,
            )?;
        }
        if !self.is_closed {
            has_worked |= self.mailboxes.serve(protocol, &self.matcher, &mut self.operations)?;
        }
        Ok(has_worked)
    }

    /// `awaited` is the message that a blocking receive waits for.
    pub(super) fn tick(
        &mut self,
        protocol: &mut Protocol,
        awaited: Option<Selector>,
    ) -> Result<(), Fault> {
        self.matcher.tick(protocol, awaited);
        self.mailboxes.flush_relays(protocol, &self.matcher)
    }

    pub(super) fn has_waker(&self) -> bool {
        Arc::strong_count(&self.home.waker_token) > 1
    }

    /// What the services hold that may explain a wait.
    pub(super) fn notes(&self, protocol: &Protocol) -> Vec<String> {
        self.matcher
            .describe_unmatched(protocol)
            .into_iter()
            .chain(self.mailboxes.describe_full(protocol))
            .collect()
    }

    /// Whether the protocol has had all that the program has sent, and every started collective has ended.
    pub(super) fn is_drained(&mut self) -> bool {
        self.has_sent_all() && self.collectives.is_empty()
    }

    /// Whether no message waits for the protocol to have room.
    pub(crate) fn has_sent_all(&mut self) -> bool {
        self.matcher.is_drained() && self.mailboxes.is_drained()
    }

    pub(super) fn close(&mut self, protocol: &mut Protocol) -> Result<(), Fault> {
        self.is_closed = true;
        self.mailboxes.close(protocol);
        self.matcher.close(protocol)
    }
}
