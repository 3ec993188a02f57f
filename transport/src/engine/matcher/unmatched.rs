//! Messages and receives that have found no partner: how reports name them, and how closing ends them.

use fabric_contract::Fault;

use super::receiving::{Body, Fate};
use super::{Matcher, Selector, StreamId};
use crate::Error;
use crate::engine::operations::{Operations, Outcome};
use crate::protocol::Protocol;
use crate::protocol::wire::Class;

impl Matcher {
    /// Ends the posted receives of a stream, if its sender has closed and its last message has come.
    pub(super) fn fail_hopeless_receives(
        &mut self,
        protocol: &Protocol,
        operations: &mut Operations,
        id: StreamId,
    ) {
        let inflow = &mut self.streams.get(id).inflow;
        if !inflow.has_ended() || std::mem::take(&mut inflow.receives) == 0 {
            return;
        }
        let selectors: Vec<_> =
            self.posted.selectors().filter(|selector| selector.stream() == id).collect();
        for selector in selectors {
            let what = match id.class() {
                Class::Ordered => format!("its message with tag {}", selector.tag),
                Class::Collective => "it in a collective".into(),
            };
            let cause = format!(
                "{} has closed, while {} waits for {what}",
                protocol.address(id.peer()),
                protocol.address(self.me)
            );
            while let Some(receive) = self.posted.pop_front(selector) {
                receive.filling.inspect(|&filling| _ = self.fillings.remove(filling));
                operations.end(receive.operation, Outcome::Failed(Error::Aborted(cause.clone())));
            }
        }
    }

    /// Names an ordered message that no receive has matched, if there is one.
    pub(crate) fn describe_unmatched(&self, protocol: &Protocol) -> Option<String> {
        let Selector { peer, tag, .. } = first_ordered(self.unexpected.selectors())?;
        Some(format!(
            "it holds a message from {} with tag {tag} that no receive has matched",
            protocol.address(peer)
        ))
    }

    /// Names a started receive that no message has matched, if there is one.
    pub(crate) fn describe_posted(&self, protocol: &Protocol) -> Option<String> {
        let Selector { peer, tag, .. } = first_ordered(self.posted.selectors())?;
        Some(format!(
            "it has started a receive from {} with tag {tag} that no message has matched",
            protocol.address(peer)
        ))
    }

    pub(super) fn discard_unexpected(&mut self, protocol: &mut Protocol) -> Result<(), Fault> {
        for selector in self.unexpected.selectors().collect::<Vec<_>>() {
            while let Some(key) = self.unexpected.pop_front(selector) {
                self.discard(protocol, key)?;
            }
        }
        Ok(())
    }

    /// The sender of a collective's message fails by itself, since it waits for this port's part.
    #[cold]
    pub(super) fn discard(&mut self, protocol: &mut Protocol, key: usize) -> Result<(), Fault> {
        let Selector { peer, class, tag, .. } = self.messages[key].selector();
        if class == Class::Ordered && self.messages[key].offset == 0 {
            let from = protocol.address(peer);
            protocol.note_loss(|| {
                format!("an ordered message with tag {tag} from {from}, which it never received")
            });
        }
        self.drop_message(protocol, key)
    }

    pub(super) fn drop_message(
        &mut self,
        protocol: &mut Protocol,
        key: usize,
    ) -> Result<(), Fault> {
        self.claim(protocol, key, Fate::Discarded)?;
        if matches!(self.messages[key].body, Body::Here(_)) {
            self.messages.remove(key);
        }
        Ok(())
    }
}

/// The selector of ordered messages with the lowest peer and tag.
fn first_ordered(selectors: impl Iterator<Item = Selector>) -> Option<Selector> {
    selectors
        .filter(|selector| selector.class == Class::Ordered)
        .min_by_key(|selector| (selector.peer, selector.tag))
}
