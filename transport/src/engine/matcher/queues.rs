//! A queue for each selector, with no allocation for one that is new.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::Selector;

struct Node<T> {
    value: T,
    next: Option<usize>,
}

/// The nodes at the two ends of a queue that is not empty.
struct Ends {
    first: usize,
    last: usize,
}

pub(super) struct Queues<T> {
    nodes: Slab<Node<T>>,
    ends: FxHashMap<Selector, Ends>,
}

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), ends: FxHashMap::default() }
    }
}

impl<T: Copy> Queues<T> {
    #[inline]
    pub(super) fn push_back(&mut self, selector: Selector, value: T) {
        let node = self.nodes.insert(Node { value, next: None });
        match self.ends.entry(selector) {
            Entry::Vacant(entry) => _ = entry.insert(Ends { first: node, last: node }),
            Entry::Occupied(mut entry) => {
                let last = std::mem::replace(&mut entry.get_mut().last, node);
                self.nodes[last].next = Some(node);
            }
        }
    }

    #[inline]
    pub(super) fn front(&self, selector: Selector) -> Option<T> {
        Some(self.nodes[self.ends.get(&selector)?.first].value)
    }

    #[inline(always)]
    pub(super) fn has_any(&self, selector: Selector) -> bool {
        !self.ends.is_empty() && self.is_queued(selector)
    }

    /// If this were inlined, its hash would be computed before a loop that seldom needs it.
    #[inline(never)]
    fn is_queued(&self, selector: Selector) -> bool {
        self.ends.contains_key(&selector)
    }

    #[inline]
    pub(super) fn pop_front(&mut self, selector: Selector) -> Option<T> {
        if self.ends.is_empty() {
            return None;
        }
        let Entry::Occupied(mut entry) = self.ends.entry(selector) else { return None };
        let Node { value, next } = self.nodes.remove(entry.get().first);
        match next {
            Some(next) => entry.get_mut().first = next,
            None => _ = entry.remove(),
        }
        Some(value)
    }

    /// The selectors whose queues are not empty.
    pub(super) fn selectors(&self) -> impl Iterator<Item = Selector> {
        self.ends.keys().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::wire::Class;

    #[test]
    fn each_selector_keeps_its_own_order() {
        let with_tag = |tag| Selector { peer: 1, class: Class::Ordered, context: 0, tag };
        let mut queues = Queues::default();
        (0..30).for_each(|value| queues.push_back(with_tag(value % 3), value));
        assert_eq!(queues.front(with_tag(2)), Some(2));
        for tag in [1, 2, 0] {
            assert!(
                std::iter::from_fn(|| queues.pop_front(with_tag(tag))).eq((tag..30).step_by(3))
            );
        }
        assert_eq!(queues.selectors().count(), 0);
    }
}
