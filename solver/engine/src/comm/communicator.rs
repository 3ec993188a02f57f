//! A rank's port, as the solver uses it: able to stop in step with the others.
//!
//! Ranks vote, a few times a second, on whether to stop. Every other collective waits for a vote that finds all ranks
//! ready for it, which keeps them in step.
//!
//! The solver numbers its ranks from 0 with no gap. Once a job has [outlived](crate::recovery) some, those are not the job's numbers.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use fabric_transport::{
    Address, Collective, Collectives, Delivery, Event, Failure, Group, Payload, Pool, SendError,
    Sum, Transport, Values, Waker,
};

use crate::data::block::MAX_BLOCK_BYTES;
use crate::{Error, Settings, Stop};

/// In earnest, and in a simulation, where computing takes no time.
const VOTE_EVERY: [Duration; 2] = [Duration::from_millis(200), Duration::from_micros(500)];
const LONGEST_NAP: Duration = Duration::from_millis(50);
const SEND_BUFFERS: usize = 8;
/// A job stops this long before its time limit, or a twentieth of the limit if that is less.
const TIME_TO_STOP: Duration = Duration::from_secs(30);

/// Takes a delivery's tag and bytes.
pub(crate) type Receiver<'a> = &'a mut dyn FnMut(u64, Payload) -> Result<(), Error>;

/// A transport, with the collectives that the solver needs of it. They run over trees.
pub(crate) trait Port: Transport {
    fn sum_at_first(
        &mut self,
        team: &Group,
        words: &mut [u64],
    ) -> Result<(), fabric_transport::Error>;
    fn gather_at_first(
        &mut self,
        team: &Group,
        words: &[u64],
    ) -> Result<Vec<u64>, fabric_transport::Error>;
}

impl<T: Transport> Port for T {
    fn sum_at_first(
        &mut self,
        team: &Group,
        words: &mut [u64],
    ) -> Result<(), fabric_transport::Error> {
        team.over(self).reduce_each(0, words, Sum)
    }

    fn gather_at_first(
        &mut self,
        team: &Group,
        words: &[u64],
    ) -> Result<Vec<u64>, fabric_transport::Error> {
        team.over(self).gather(0, words)
    }
}

pub(crate) struct Communicator<'a> {
    pub(crate) port: &'a mut dyn Port,
    /// The ranks that solve, and their numbers in the job, which rise.
    team: Group,
    job_ranks: Vec<u32>,
    /// Requests that came during a collective.
    held: VecDeque<Event>,
    pub(crate) rank: u32,
    pub(crate) ranks: u32,
    /// A simulation has one thread, so nothing may run beside it.
    pub(crate) is_simulated: bool,
    pub(crate) waker: Waker,
    /// When the time limit stops the job, unless it is extended.
    first_deadline: Option<Instant>,
    extension_seconds: Arc<AtomicI64>,
    interrupt: Arc<AtomicBool>,
    /// When to vote next, unless a vote is open.
    next_vote: Option<Instant>,
    send_buffers: Pool,
}

impl<'a> Communicator<'a> {
    pub(crate) fn new(
        port: &'a mut dyn Port,
        team: Group,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let info = port.info();
        let now = port.now();
        Ok(Self {
            rank: team.index() as u32,
            ranks: team.members() as u32,
            job_ranks: (0..).map_while(|rank| Some(team.member_at(rank)? as u32)).collect(),
            team,
            is_simulated: info.is_simulated,
            waker: port.waker(),
            extension_seconds: settings.extension_seconds.clone(),
            first_deadline: settings
                .time_limit
                .and_then(|limit| now.checked_add(limit - TIME_TO_STOP.min(limit / 20))),
            interrupt: settings.interrupt.clone(),
            next_vote: Some(now),
            send_buffers: Pool::new(MAX_BLOCK_BYTES, SEND_BUFFERS)?,
            held: VecDeque::new(),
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
        self.in_step()?;
        Ok(self.port.sum_at_first(&self.team, words)?)
    }

    pub(crate) fn gather_at_first(&mut self, words: &[u64]) -> Result<Vec<u64>, Error> {
        self.in_step()?;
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

    fn next_event(&mut self, timeout: Duration) -> Result<Option<Event>, Error> {
        let event = self
            .held
            .pop_front()
            .map_or_else(|| self.port.poll(Some(timeout)), |event| Ok(Some(event)))?;
        match event {
            Some(
                Event::PeerLost { peer: lost, .. }
                | Event::Unfinished { lost, .. }
                | Event::Uncollected { lost, .. },
            ) => Err(fabric_transport::Error::from(Failure::PeerLost(lost)).into()),
            event => Ok(event),
        }
    }

    /// The next event. It returns `None` after `timeout` at the latest, and fails if the ranks vote to stop.
    pub(crate) fn poll(&mut self, mut timeout: Duration) -> Result<Option<Event>, Error> {
        loop {
            if self.next_vote.is_some_and(|due| due <= self.now()) {
                self.vote(true)?;
            }
            match self
                .next_event(self.next_vote.map_or(timeout, |_| timeout.min(self.vote_every())))?
            {
                Some(Event::Collected(votes)) => self.count(&votes)?,
                other => return Ok(other),
            }
            timeout = Duration::ZERO;
        }
    }

    /// Takes part in the votes, during slow work between phases.
    pub(crate) fn tend(&mut self) -> Result<(), Error> {
        self.poll(Duration::ZERO).map(drop)
    }

    fn vote_every(&self) -> Duration {
        VOTE_EVERY[usize::from(self.is_simulated)]
    }

    fn vote(&mut self, is_busy: bool) -> Result<(), Error> {
        let is_late = self.deadline().is_some_and(|deadline| deadline <= self.now());
        let votes = [self.interrupt.load(Ordering::Relaxed), is_late, is_busy].map(u64::from);
        self.next_vote = None;
        Ok(self.port.collect(Collective::Max, &votes)?)
    }

    fn count(&mut self, votes: &[u64]) -> Result<(), Error> {
        self.next_vote = Some(self.now() + self.vote_every());
        let stop = match votes {
            [0, 0, _] => return Ok(()),
            [0, ..] => Stop::TimeLimit,
            _ => Stop::Interrupt,
        };
        // No rank may close, and so leave work undone, while another still takes that work for done.
        self.port.collect(Collective::Barrier, &[])?;
        self.result()?;
        Err(Error::Stopped(stop))
    }

    /// Closes the port. A solve that stops gives up the work that is on its way, and does that again when it resumes.
    pub(crate) fn close_after_stop(&mut self) -> Result<(), Error> {
        match self.port.close() {
            Ok(()) | Err(fabric_transport::Error::Lost(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Waits for the open collective. Requests are held until then, so that their askers see no failure.
    fn result(&mut self) -> Result<Values, Error> {
        let mut held = Vec::new();
        loop {
            match self.next_event(Duration::MAX)? {
                Some(Event::Collected(values)) => {
                    self.held.extend(held);
                    return Ok(values);
                }
                Some(request @ Event::Request { .. }) => held.push(request),
                _ => {}
            }
        }
    }

    /// Votes until all ranks are here. No vote is then open, so they can make a collective call on the port.
    pub(crate) fn in_step(&mut self) -> Result<&mut dyn Port, Error> {
        loop {
            if self.next_vote.is_some() {
                self.vote(false)?;
            }
            let votes = self.result()?;
            self.count(&votes)?;
            if votes[2] == 0 {
                return Ok(self.port);
            }
        }
    }

    /// A collective, between phases.
    pub(crate) fn collect(
        &mut self,
        collective: Collective,
        values: &[u64],
    ) -> Result<Values, Error> {
        self.in_step()?.collect(collective, values)?;
        self.result()
    }

    /// The sum of `value` over the ranks before this one, and over all.
    pub(crate) fn offsets(&mut self, value: u64) -> Result<(u64, u64), Error> {
        Ok((
            self.collect(Collective::ExclusiveScan, &[value])?[0],
            self.collect(Collective::Sum, &[value])?[0],
        ))
    }

    /// Passes `own` on if every rank's is good. Otherwise all ranks refuse, and the first to fail has the cause.
    pub(crate) fn agree<T>(&mut self, own: Result<T, impl ToString>) -> Result<T, Error> {
        let precedence = u64::MAX - u64::from(self.rank);
        let first = self.collect(Collective::Max, &[if own.is_err() { precedence } else { 0 }])?[0];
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
        // No event tells that a send buffer is free again, so the waits start short.
        let mut nap = Duration::from_micros(20);
        let mut ready = None;
        loop {
            let fill = |mut buffer: fabric_transport::Buffer| {
                buffer.set_len(0);
                buffer.extend_from_slice(bytes);
                Delivery::new(buffer).tag(tag)
            };
            if let Some(delivery) = ready.take().or_else(|| self.send_buffers.take_full().map(fill))
            {
                match self.port.deliver(self.address(rank), delivery) {
                    Err(SendError::Full(back)) => ready = Some(back),
                    sent => return Ok(sent.map_err(fabric_transport::Error::from)?),
                }
            }
            self.receive(nap, receive)?;
            nap = LONGEST_NAP.min(nap + nap / 8);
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
