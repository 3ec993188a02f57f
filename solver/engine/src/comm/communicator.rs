//! A rank's port, as the solver uses it: able to stop in step with the others.
//!
//! Ranks vote, a few times a second, on whether to stop. Every other collective waits for a vote that finds all ranks
//! ready for it, which keeps them in step.
//!
//! The solver numbers its ranks from 0 with no gap. Once a job has [outlived](crate::recovery) some, those are not the job's numbers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use fabric_transport::{
    Address, Collectives, Delivery, Event, Failure, Group, Max, Payload, Pending, SendError, Sum,
    Transport, Waker,
};

use crate::data::block::MAX_BLOCK_BYTES;
use crate::{Error, Settings, Stop};

/// In earnest, and in a simulation, where computing takes no time.
const VOTE_EVERY: [Duration; 2] = [Duration::from_millis(200), Duration::from_micros(500)];

/// A job stops this long before its time limit, or a twentieth of the limit if that is less.
const TIME_TO_STOP: Duration = Duration::from_secs(30);

/// Takes a delivery's tag and bytes.
pub(crate) type Receiver<'a> = &'a mut dyn FnMut(u64, Payload) -> Result<(), Error>;

type Reached<T> = Result<T, fabric_transport::Error>;

/// A transport, with the collectives that the solver needs of it. Those are generic, and so no part of a `dyn Transport`.
pub(crate) trait Port: Transport {
    fn start_max(&mut self, team: &Group, words: Vec<u64>) -> Reached<Pending<Vec<u64>>>;
    fn offsets(&mut self, team: &Group, value: u64) -> Reached<(u64, u64)>;
    fn sum_at_first(&mut self, team: &Group, words: &mut [u64]) -> Reached<()>;
    fn gather_at_first(&mut self, team: &Group, words: &[u64]) -> Reached<Vec<u64>>;
}

impl<T: Transport> Port for T {
    fn start_max(&mut self, team: &Group, words: Vec<u64>) -> Reached<Pending<Vec<u64>>> {
        team.over(self).start_all_reduce_each(words, Max)
    }

    fn offsets(&mut self, team: &Group, value: u64) -> Reached<(u64, u64)> {
        let mut team = team.over(self);
        Ok((team.exclusive_scan(value, Sum)?.unwrap_or(0), team.all_reduce(value, Sum)?))
    }

    fn sum_at_first(&mut self, team: &Group, words: &mut [u64]) -> Reached<()> {
        team.over(self).reduce_each(0, words, Sum)
    }

    fn gather_at_first(&mut self, team: &Group, words: &[u64]) -> Reached<Vec<u64>> {
        team.over(self).gather(0, words)
    }
}

pub(crate) struct Communicator<'a> {
    pub(crate) port: &'a mut dyn Port,
    /// The ranks that solve, and their numbers in the job, which rise.
    team: Group,
    job_ranks: Vec<u32>,
    /// The ranks that read this one's transit, and this one, in order.
    pub(crate) near_ranks: Vec<u32>,
    pub(crate) is_one_node: bool,
    pub(crate) rank: u32,
    pub(crate) ranks: u32,
    /// A simulation has one thread, so nothing may run beside it.
    pub(crate) is_simulated: bool,
    pub(crate) waker: Waker,
    /// When the time limit stops the job, unless it is extended.
    first_deadline: Option<Instant>,
    extension_seconds: Arc<AtomicI64>,
    interrupt: Arc<AtomicBool>,
    /// The vote that is open, or else when the next is due.
    vote: Option<Pending<Vec<u64>>>,
    next_vote: Instant,
}

impl<'a> Communicator<'a> {
    pub(crate) fn new(
        port: &'a mut dyn Port,
        team: Group,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let info = port.info();
        let now = port.now();
        let job_ranks: Vec<_> =
            (0..).map_while(|rank| Some(team.member_at(rank)? as u32)).collect();
        let in_team = |job_rank| Some(job_ranks.binary_search(job_rank).ok()? as u32);
        Ok(Self {
            rank: team.index() as u32,
            ranks: team.members() as u32,
            near_ranks: info.near_ranks.iter().filter_map(in_team).collect(),
            is_one_node: info.ranks_on_node == info.ranks,
            job_ranks,
            team,
            is_simulated: info.is_simulated,
            waker: port.waker(),
            extension_seconds: settings.extension_seconds.clone(),
            first_deadline: settings
                .time_limit
                .and_then(|limit| now.checked_add(limit - TIME_TO_STOP.min(limit / 20))),
            interrupt: settings.interrupt.clone(),
            vote: None,
            next_vote: now,
            port,
        })
    }

    pub(crate) fn address(&self, rank: u32) -> Address {
        self.job_ranks[rank as usize].into()
    }

    pub(crate) fn rank_of(&self, address: Address) -> u32 {
        self.job_ranks.partition_point(|&rank| rank < address.rank) as u32
    }

    pub(crate) fn sum_at_first(&mut self, words: &mut [u64]) -> Result<(), Error> {
        self.barrier()?;
        Ok(self.port.sum_at_first(&self.team, words)?)
    }

    pub(crate) fn gather_at_first(&mut self, words: &[u64]) -> Result<Vec<u64>, Error> {
        self.barrier()?;
        Ok(self.port.gather_at_first(&self.team, words)?)
    }

    pub(crate) fn now(&self) -> Instant {
        self.port.now()
    }

    /// When the time limit stops the job.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let seconds = self.extension_seconds.load(Ordering::Relaxed);
        let shift = Duration::from_secs(seconds.unsigned_abs());
        let first = self.first_deadline?;
        if seconds < 0 {
            first.checked_sub(shift).or(Some(self.now()))
        } else {
            first.checked_add(shift)
        }
    }

    /// The next event. It returns `None` after `timeout` at the latest, and fails if the ranks vote to stop.
    pub(crate) fn poll(&mut self, timeout: Duration) -> Result<Option<Event>, Error> {
        match &self.vote {
            Some(vote) if vote.is_ready(self.port)? => _ = self.count_vote(true)?,
            None if self.next_vote <= self.now() => self.vote = Some(self.start_vote(true)?),
            _ => {}
        }
        match self.port.poll(Some(timeout.min(self.vote_every() / 4)))? {
            Some(Event::PeerLost { peer: lost, .. } | Event::Unfinished { lost, .. }) => {
                Err(fabric_transport::Error::from(Failure::PeerLost(lost)).into())
            }
            event => Ok(event),
        }
    }

    /// Takes part in the votes, during slow work between phases.
    pub(crate) fn tend(&mut self) -> Result<(), Error> {
        self.poll(Duration::ZERO).map(drop)
    }

    fn vote_every(&self) -> Duration {
        VOTE_EVERY[usize::from(self.is_simulated)]
    }

    fn start_vote(&mut self, is_busy: bool) -> Result<Pending<Vec<u64>>, Error> {
        let is_late = self.deadline().is_some_and(|deadline| deadline <= self.now());
        let votes = [self.interrupt.load(Ordering::Relaxed), is_late, is_busy].map(u64::from);
        Ok(self.port.start_max(&self.team, votes.into())?)
    }

    /// Waits for the open vote, or else for a new one. Returns whether any rank is busy.
    fn count_vote(&mut self, is_busy: bool) -> Result<bool, Error> {
        let vote = self.vote.take().map_or_else(|| self.start_vote(is_busy), Ok)?;
        let votes = vote.wait(self.port)?;
        self.next_vote = self.now() + self.vote_every();
        let stop = match votes[..] {
            [0, 0, busy] => return Ok(busy > 0),
            [0, ..] => Stop::TimeLimit,
            _ => Stop::Interrupt,
        };
        // No rank may close, and so leave work undone, while another still takes that work for done.
        self.start_vote(is_busy)?.wait(self.port)?;
        Err(Error::Stopped(stop))
    }

    /// Closes the port. A solve that stops gives up the work that is on its way, and does that again when it resumes.
    pub(crate) fn close_after_stop(&mut self) -> Result<(), Error> {
        match self.port.close() {
            Ok(()) | Err(fabric_transport::Error::Lost(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Votes until all ranks are here. No vote is then open, so they can make another collective.
    pub(crate) fn barrier(&mut self) -> Result<(), Error> {
        while self.count_vote(false)? {}
        Ok(())
    }

    /// The greatest of all ranks' words, position by position.
    pub(crate) fn max(&mut self, words: &[u64]) -> Result<Vec<u64>, Error> {
        self.barrier()?;
        Ok(self.port.start_max(&self.team, words.into())?.wait(self.port)?)
    }

    /// The sum of `value` over the ranks before this one, and over all.
    pub(crate) fn offsets(&mut self, value: u64) -> Result<(u64, u64), Error> {
        self.barrier()?;
        Ok(self.port.offsets(&self.team, value)?)
    }

    /// Passes `own` on if every rank's is good. Otherwise all ranks refuse, and the first to fail has the cause.
    pub(crate) fn agree<T>(&mut self, own: Result<T, impl ToString>) -> Result<T, Error> {
        let precedence = u64::MAX - u64::from(self.rank);
        let first = self.max(&[if own.is_err() { precedence } else { 0 }])?[0];
        match own {
            Ok(own) if first == 0 => Ok(own),
            own => Err(Error::Refused(
                own.err().filter(|_| first == precedence).map(|cause| cause.to_string()),
            )),
        }
    }

    pub(crate) fn begin(&mut self) -> Result<(), Error> {
        Ok(self.port.begin()?)
    }

    /// Hands what has arrived to `receive`. Returns whether the phase has ended.
    pub(crate) fn receive(
        &mut self,
        mut timeout: Duration,
        receive: Receiver<'_>,
    ) -> Result<bool, Error> {
        while let Some(event) = self.poll(std::mem::take(&mut timeout))? {
            match event {
                Event::Delivery { tag, payload, .. } => receive(tag, payload)?,
                Event::Finished => return Ok(true),
                _ => {}
            }
        }
        Ok(false)
    }

    /// Delivers a copy of up to a block's bytes, and receives while it waits for room.
    pub(crate) fn send(
        &mut self,
        rank: u32,
        tag: u64,
        bytes: &[u8],
        receive: Receiver<'_>,
    ) -> Result<(), Error> {
        let mut delivery = Delivery::new(bytes).tag(tag);
        loop {
            match self.port.deliver(self.address(rank), delivery) {
                Err(SendError::Full(back)) => delivery = back,
                sent => return Ok(sent.map_err(fabric_transport::Error::from)?),
            }
            self.receive(Duration::MAX, receive)?;
        }
    }

    /// Finishes the phase, and receives until it has ended.
    pub(crate) fn finish(&mut self, receive: Receiver<'_>) -> Result<(), Error> {
        self.port.finish()?;
        while !self.receive(Duration::MAX, receive)? {}
        Ok(())
    }

    /// Sends each record to its rank, in a phase of its own, and returns those that came here.
    pub(crate) fn exchange<R: Pod>(
        &mut self,
        records: impl IntoIterator<Item = (u32, R)>,
    ) -> Result<Vec<R>, Error> {
        let mut by_rank = BTreeMap::<u32, Vec<R>>::new();
        records
            .into_iter()
            .for_each(|(rank, record)| by_rank.entry(rank).or_default().push(record));
        let mut received = by_rank.remove(&self.rank).unwrap_or_default();
        let mut receive = |_, payload: Payload| {
            received.extend_from_slice(payload.cast()?);
            Ok(())
        };
        self.begin()?;
        for (&rank, records) in &by_rank {
            for buffer in records.chunks(MAX_BLOCK_BYTES / size_of::<R>()) {
                self.send(rank, 0, bytemuck::cast_slice(buffer), &mut receive)?;
            }
        }
        self.finish(&mut receive).map(|()| received)
    }
}
