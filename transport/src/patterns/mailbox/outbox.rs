//! Items on their way out: an open batch for each lane, and the full batches that wait.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::encoding::{Encoding, Plain};
use super::grid::Grid;
use crate::backend::EAGER_BYTES;
use crate::buffer::Staging;
use crate::patterns::check_member;
use crate::{Buffer, Error, Payload};

/// What all open batches may come to, unless each would then be less than a packet.
const OPEN_BYTES: usize = 1 << 20;
const LARGEST_BATCH_BYTES: usize = 128 << 10;
/// This much fits a packet of any fabric.
pub(super) const PACKET_BYTES: usize = 3900;

/// What a mailbox's handler sends through.
pub struct Outbox<T, E = Plain> {
    pub(super) batches: Batches,
    items: PhantomData<fn(T, E)>,
}

impl<T, E: Encoding<T>> Outbox<T, E> {
    pub(super) fn new(batches: Batches) -> Self {
        Self { batches, items: PhantomData }
    }

    /// Sends an item to a member. This never waits: items queue, up to
    /// [`Config::mailbox_bytes`](crate::Config::mailbox_bytes). A fault is reported by the call that runs the handler.
    #[inline(always)]
    pub fn send(&mut self, to: usize, item: T) {
        if !self.append(to, &item)
            && let Err(error) = self.send_slowly(to, item)
        {
            self.batches.fault.get_or_insert(error);
        }
    }

    /// Adds the item to its open batch, if there is one with room and the item needs no relay.
    #[inline(always)]
    pub(super) fn append(&mut self, to: usize, item: &T) -> bool {
        match self.batches.direct.get_mut(to) {
            Some(Some(batch)) => batch.append_with(|room| E::write(item, room)),
            _ => false,
        }
    }

    /// Sends a run of items to one member. The place in its batch stays in a register meanwhile.
    #[inline(always)]
    pub(super) fn send_all(&mut self, to: usize, mut items: impl Iterator<Item = T>) {
        let mut next = items.next();
        while next.is_some() {
            if let Some(Some(batch)) = self.batches.direct.get_mut(to) {
                batch.append_with(|room| {
                    let mut len = 0;
                    while let Some(written) =
                        next.as_ref().and_then(|item| E::write(item, &mut room[len..]))
                    {
                        len += written;
                        next = items.next();
                    }
                    Some(len)
                });
            }
            if let Some(item) = next {
                self.send(to, item);
                next = items.next();
            }
        }
    }

    /// Opens a batch if need be. An item for a relay follows the number of its member.
    #[inline(never)]
    pub(super) fn send_slowly(&mut self, to: usize, item: T) -> Result<(), Error> {
        let grid = self.batches.grid;
        check_member(to, grid.members)?;
        let lane = grid.lane_to(to);
        let address = (to as u32).to_le_bytes();
        let prefix = if grid.leads_to_relay(lane) { &address[..] } else { &[] };
        let write = |room: &mut [u8]| {
            let (front, rest) = room.split_at_mut_checked(prefix.len())?;
            front.copy_from_slice(prefix);
            Some(prefix.len() + E::write(&item, rest)?)
        };
        if self.batches.open(lane).as_mut().is_some_and(|batch| batch.append_with(write)) {
            return Ok(());
        }
        let len = prefix.len() + E::len(&item).map_err(Error::Usage)?;
        if self.batches.start_batch(lane, len)?.append_with(write) {
            return Ok(());
        }
        Err(Error::Usage("an item has changed its length while it was serialized".into()))
    }
}

/// The full batches of one lane.
#[derive(Default)]
pub(super) struct Lane {
    /// Each with the memory that it holds.
    pub(super) full: VecDeque<(Payload, usize)>,
    /// The batches that a relay has not answered yet.
    pub(super) unanswered: usize,
    is_listed_as_open: bool,
}

/// The part of an outbox that knows nothing of its items.
pub(super) struct Batches {
    pub(super) grid: Grid,
    /// The open batches by lane, in one of the two. The first is looked at without asking the grid.
    direct: Vec<Option<Buffer>>,
    routed: Vec<Option<Buffer>>,
    open_lanes: Vec<usize>,
    pub(super) lanes: Vec<Lane>,
    /// The lanes to other members that have full batches.
    pub(super) backed_up: Vec<usize>,
    /// The full batches for this member itself, which never reach the fabric.
    pub(super) own: VecDeque<Buffer>,
    batch_bytes: usize,
    /// The memory of all batches that wait here, and its limit.
    pub(super) queued_bytes: usize,
    limit_bytes: usize,
    memory: Arc<Mutex<Staging>>,
    pub(super) fault: Option<Error>,
    /// The program has had an error, which explains any items that are left.
    pub(super) has_failed: bool,
}

impl Batches {
    pub(super) fn new(grid: Grid, limit_bytes: usize, memory: Arc<Mutex<Staging>>) -> Self {
        let no_batches =
            |is_used: bool| (0..if is_used { grid.lanes() } else { 0 }).map(|_| None).collect();
        let share = 1 << (OPEN_BYTES / grid.lanes()).max(PACKET_BYTES).ilog2();
        let whole_packets = (share / PACKET_BYTES).max(1) * PACKET_BYTES;
        let batch_bytes =
            if share <= EAGER_BYTES { whole_packets } else { share.min(LARGEST_BATCH_BYTES) };
        Self {
            grid,
            direct: no_batches(grid.is_direct()),
            routed: no_batches(!grid.is_direct()),
            open_lanes: Vec::new(),
            lanes: (0..grid.lanes()).map(|_| Lane::default()).collect(),
            backed_up: Vec::new(),
            own: VecDeque::new(),
            // Closing all batches at once must stay well within the limit.
            batch_bytes: batch_bytes.min(limit_bytes / 2 / grid.lanes()),
            queued_bytes: 0,
            limit_bytes,
            memory,
            fault: None,
            has_failed: false,
        }
    }

    fn open(&mut self, lane: usize) -> &mut Option<Buffer> {
        if self.grid.is_direct() { &mut self.direct[lane] } else { &mut self.routed[lane] }
    }

    pub(super) fn memory(&self) -> MutexGuard<'_, Staging> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Closes the lane's batch, and opens one with room for `len` bytes at least.
    fn start_batch(&mut self, lane: usize, len: usize) -> Result<&mut Buffer, Error> {
        self.close(lane);
        if self.queued_bytes.saturating_add(len) > self.limit_bytes {
            return Err(Error::Usage(format!(
                "the items that wait in a mailbox have passed `Config::mailbox_bytes` = {}",
                self.limit_bytes
            )));
        }
        let capacity = len.max(self.batch_bytes);
        let mut batch = self.memory().take(capacity)?.split_to(capacity);
        batch.set_len(0);
        if !std::mem::replace(&mut self.lanes[lane].is_listed_as_open, true) {
            self.open_lanes.push(lane);
        }
        Ok(self.open(lane).insert(batch))
    }

    fn close(&mut self, lane: usize) {
        let Some(batch) = self.open(lane).take() else { return };
        let memory_bytes = batch.capacity();
        self.queued_bytes += memory_bytes;
        if self.grid.is_own(lane) {
            return self.own.push_back(batch);
        }
        if self.lanes[lane].full.is_empty() {
            self.backed_up.push(lane);
        }
        self.lanes[lane].full.push_back((batch.into(), memory_bytes));
    }

    pub(super) fn has_open(&self) -> bool {
        !self.open_lanes.is_empty()
    }

    /// Closes every batch, however little it has.
    pub(super) fn close_all(&mut self) {
        while let Some(lane) = self.open_lanes.pop() {
            self.lanes[lane].is_listed_as_open = false;
            self.close(lane);
        }
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        if (self.has_open() || self.queued_bytes > 0)
            && !self.has_failed
            && !std::thread::panicking()
        {
            crate::port::warn(
                "a mailbox was dropped with items that it had not sent: call `quiesce` first",
            );
        }
    }
}
