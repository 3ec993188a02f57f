//! The services that every wait runs, but for remote memory, which needs the link.

use std::sync::Arc;

use super::collectives::{StartedCollectives, Topic};
use super::mailboxes::{Mailboxes, Routes};
use super::matcher::{Matcher, Selector};
use super::operations::{Answered, Goal, Home, OperationId, Operations, Outcome, Verdict};
use crate::Error;
use crate::protocol::{Agreed, AnyInjector, ClaimedAnswer, News, Protocol};
use crate::waker::Notifier;
use fabric_contract::{Capabilities, Fault};

pub(crate) struct Services {
    pub(crate) home: Arc<Home>,
    pub(crate) operations: Operations,
    pub(crate) matcher: Matcher,
    pub(crate) collectives: StartedCollectives,
    pub(crate) mailboxes: Mailboxes,
    /// The program's part in the agreement that is under way.
    pub(crate) agreement: Option<OperationId>,
    ranks: u32,
    is_closed: bool,
}

/// All of an engine that is the same on every back end.
pub(crate) struct Core<'a> {
    pub(crate) protocol: &'a mut Protocol,
    pub(crate) services: &'a mut Services,
}

impl Core<'_> {
    /// The topic of a blocking collective. `members` are those of its context, unless they are the whole job.
    #[inline(always)]
    pub(crate) fn topic_of_blocking(
        &mut self,
        context: u32,
        members: Option<&Arc<[u32]>>,
    ) -> Topic {
        if !self.protocol.config().outlives_ranks {
            return Topic::BLOCKING;
        }
        // What a failed collective leaves behind must not meet the next one of another group.
        self.services.matcher.enter_context(self.protocol, context, members);
        Topic { context, tag: u32::MAX }
    }

    /// The same for the next started one.
    pub(crate) fn next_topic(&mut self, context: u32, members: Option<&Arc<[u32]>>) -> Topic {
        if self.protocol.config().outlives_ranks {
            self.services.matcher.enter_context(self.protocol, context, members);
        }
        Topic { context, tag: self.services.collectives.next_number(context) }
    }
}

impl Services {
    pub(super) fn new(
        protocol: &Protocol,
        fabric: &Capabilities,
        notifier: Arc<Notifier>,
    ) -> Result<Self, Error> {
        let me = protocol.number_of(protocol.own_address());
        let members = fabric.ranks * protocol.config().ports;
        // A lost peer may leave the fabric with the program's memory for ever.
        let lends_memory = fabric.receives_anywhere && !protocol.config().outlives_ranks;
        Ok(Self {
            home: Home::new(notifier.clone()),
            operations: Operations::new(notifier),
            matcher: Matcher::new(me, members, lends_memory, fabric.lending)?,
            collectives: StartedCollectives::default(),
            mailboxes: Mailboxes::new(
                Routes::new(me as usize, members as usize, protocol.mailbox_width)
                    .within(fabric, protocol.config().mailbox_bytes),
            ),

            agreement: None,
            ranks: fabric.ranks,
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
        let mut has_worked = false;
        while let Some(news) = protocol.poll_news() {
            self.handle_news(protocol, news)?;
            has_worked = true;
        }
        has_worked |= self.matcher.serve(protocol, &mut self.operations)?;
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

    #[cold]
    fn handle_news(&mut self, protocol: &mut Protocol, news: News) -> Result<(), Fault> {
        match news {
            News::Lost(peer) => {
                self.mailboxes.abandon(&mut self.operations);
                self.matcher.write_off(protocol, &mut self.operations, peer)
            }
            News::Revoked => self.matcher.revoke(protocol, &mut self.operations),
            News::Agreed(agreed) => self.handle_agreement(protocol, agreed),
        }
    }

    fn handle_agreement(&mut self, protocol: &mut Protocol, agreed: Agreed) -> Result<(), Fault> {
        if agreed.lifts_revocation {
            self.matcher.lift_revocation(protocol, &mut self.operations)?;
            self.collectives.restart(protocol, &mut self.operations);
        }
        if let Some(generation) = agreed.mailbox_generation {
            self.mailboxes.resume(protocol, generation);
        }
        if let Some(operation) = self.agreement.take() {
            let verdict = Verdict {
                is_unanimous: agreed.is_unanimous,
                lost_ranks: protocol.losses().settled().into(),
                me: protocol.own_address(),
                ranks: self.ranks,
                ports: protocol.config().ports,
            };
            self.operations.end(operation, Outcome::Value(Box::new(verdict)));
        }
        Ok(())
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
