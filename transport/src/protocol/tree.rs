//! Collectives, as a pass up and a pass down a binomial tree.
//!
//! A port combines its own values with its children's, and reports them to its parent. The root's result then goes
//! down the same way. Each subtree is a run of consecutive ports, which is what a scan needs.

use crate::{Collective, Values};

/// What a port must do next for a collective.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Up {
        parent: u32,
        code: u32,
        values: Values,
    },
    Down {
        child: u32,
        values: Values,
    },
    Done(Values),
    /// This child called another collective, or gave another number of values.
    Mismatch(u32),
}

/// The port above `port` in the tree.
pub fn parent(port: u32) -> Option<u32> {
    port.checked_sub(1).map(|before| before & port)
}

/// One port's part in a series of collectives. A child reports for the next one only after it has the
/// result of the last, so they need no numbers.
pub(crate) struct Tree {
    me: u32,
    size: u32,
    own: Option<(Collective, Values)>,
    /// Each child, the code of its collective, and its subtree's values.
    reports: Vec<(u32, u32, Values)>,
    /// The collectives that this port has started.
    pub(crate) started: u64,
}

impl Tree {
    pub(crate) fn new(me: u32, size: u32) -> Self {
        Self { me, size, own: None, reports: Vec::new(), started: 0 }
    }

    pub(crate) fn parent(&self) -> Option<u32> {
        parent(self.me)
    }

    pub(crate) fn children(&self) -> impl Iterator<Item = u32> + use<> {
        let me = self.me;
        let size = self.size;
        (0..me.trailing_zeros()).map(move |bit| me + (1 << bit)).take_while(move |&c| c < size)
    }

    pub(crate) fn neighbours(&self) -> impl Iterator<Item = u32> + use<> {
        self.parent().into_iter().chain(self.children())
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.own.is_some()
    }

    /// A child that has not reported for the collective in hand.
    pub(crate) fn missing_child(&self) -> Option<u32> {
        self.children().find(|&child| self.reports.iter().all(|report| report.0 != child))
    }

    /// A child that has reported for a collective which this port has not started.
    pub(crate) fn early_child(&self) -> Option<u32> {
        self.reports.first().filter(|_| !self.is_busy()).map(|report| report.0)
    }

    pub(crate) fn start(&mut self, collective: Collective, values: Values, steps: &mut Vec<Step>) {
        debug_assert!(!self.is_busy());
        self.started += 1;
        self.own = Some((collective, values));
        self.climb(steps);
    }

    pub(crate) fn handle_up(
        &mut self,
        child: u32,
        code: u32,
        values: Values,
        steps: &mut Vec<Step>,
    ) {
        self.reports.push((child, code, values));
        self.climb(steps);
    }

    fn climb(&mut self, steps: &mut Vec<Step>) {
        let Some((collective, own)) = &self.own else { return };
        if self.reports.len() < self.children().count() {
            return;
        }
        let code = *collective as u32;
        let mut values = own.clone();
        for (child, its_code, its_values) in &self.reports {
            if (*its_code, its_values.len()) != (code, values.len()) {
                return steps.push(Step::Mismatch(*child));
            }
            values = values.combined(*collective, its_values);
        }
        match self.parent() {
            Some(parent) => steps.push(Step::Up { parent, code, values }),
            None => {
                if *collective == Collective::ExclusiveScan {
                    values = values.zeroed();
                }
                self.handle_down(values, steps);
            }
        }
    }

    pub(crate) fn handle_down(&mut self, result: Values, steps: &mut Vec<Step>) {
        let Some((collective, mut before)) = self.own.take() else { return };
        self.reports.sort_unstable_by_key(|report| report.0);
        let mut values = result.clone();
        for (child, _, subtree) in self.reports.drain(..) {
            if collective == Collective::ExclusiveScan {
                values = values.combined(collective, &std::mem::replace(&mut before, subtree));
            }
            steps.push(Step::Down { child, values: values.clone() });
        }
        steps.push(Step::Done(result));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each port's result when port i gives `i + 1`, with the newest message handled first.
    fn run(size: u32, collective: Collective) -> Vec<u64> {
        let mut trees: Vec<_> = (0..size).map(|me| Tree::new(me, size)).collect();
        let mut results = vec![u64::MAX; size as usize];
        let mut pending = vec![];
        let mut steps = vec![];
        for me in 0..size {
            let values = Values::new(&[u64::from(me) + 1]).unwrap();
            trees[me as usize].start(collective, values, &mut steps);
            pending.extend(steps.drain(..).map(|step| (me, step)));
        }
        while let Some((from, step)) = pending.pop() {
            let at = match step {
                Step::Up { parent, code, values } => {
                    trees[parent as usize].handle_up(from, code, values, &mut steps);
                    parent
                }
                Step::Down { child, values } => {
                    trees[child as usize].handle_down(values, &mut steps);
                    child
                }
                Step::Done(values) => {
                    results[from as usize] = values[0];
                    from
                }
                Step::Mismatch(_) => panic!("all ports made the same call"),
            };
            pending.extend(steps.drain(..).map(|step| (at, step)));
        }
        results
    }

    #[test]
    fn every_size_of_tree_gives_every_port_its_result() {
        for size in (1..40).chain([16_384]) {
            let n = u64::from(size);
            let each = size as usize;
            assert_eq!(run(size, Collective::Sum), vec![n * (n + 1) / 2; each]);
            assert_eq!(run(size, Collective::Max), vec![n; each]);
            let before: Vec<_> = (0..n).map(|i| i * (i + 1) / 2).collect();
            assert_eq!(run(size, Collective::ExclusiveScan), before);
        }
    }
}
