//! The thread that drives the transport: it serves blocks, fetches input and moves carries.
//!
//! Between polls it computes like any worker, a tile at a time, so it costs no core. It takes every
//! carry that arrives, and lets a line fetch only if all of its input fits the budget, so ranks cannot
//! deadlock on memory.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use fabric_transport::{
    Delivery, Event, Payload, Request, RequestId, SendError, Shared, Transport,
};
use pentago_game::{CELL_SIDE, Cell};

use crate::arena::Cursor;
use crate::block::{self, Builder, Packer};
use crate::flow::{Flow, Task};
use crate::share::Place;
use crate::worker::Worker;
use crate::{Error, Settings};

/// What a line is charged beyond the input that it fetches. It bounds how many small or local lines
/// are queued ahead of those that become ready later.
const LINE_BYTES: usize = 512 << 10;
const REPORT_EVERY: Duration = Duration::from_millis(100);

/// What has left this rank.
#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) requests: u64,
    pub(crate) deliveries: u64,
    pub(crate) bytes: u64,
}

enum Letter {
    /// For the input at `step` of `line`.
    Request {
        line: usize,
        step: usize,
        request: Request,
    },
    Carry(Place, Shared),
}

pub(crate) struct Driver {
    /// The most bytes of input that lines may have fetched ahead, and of carries that may wait to leave.
    budget_bytes: usize,
    /// Lines that are fetching, with the number of blocks that they lack.
    fetching: HashMap<usize, (Task, usize)>,
    asked: HashMap<RequestId, (usize, usize)>,
    /// What the transport has no room for yet, by rank and by whether it is a carry.
    letters: BTreeMap<(u32, bool), VecDeque<Letter>>,
    waiting_carry_bytes: usize,
    /// For input, and for carries.
    cursors: [Cursor; 2],
    packer: Packer,
    builder: Builder,
    cell: Cell,
    pub(crate) traffic: Traffic,
}

impl Driver {
    pub(crate) fn new(settings: &Settings, budget_bytes: usize) -> Self {
        Self {
            budget_bytes,
            fetching: HashMap::new(),
            asked: HashMap::new(),
            letters: BTreeMap::new(),
            waiting_carry_bytes: 0,
            cursors: Default::default(),
            packer: Packer::new(settings.kernel),
            builder: Builder::new(),
            cell: Cell::default(),
            traffic: Traffic::default(),
        }
    }

    /// Works and serves until every rank is done with the slice.
    pub(crate) fn run(
        &mut self,
        port: &mut impl Transport,
        flow: &Flow<'_>,
        worker: &mut Worker,
        report: &mut dyn FnMut(f64),
    ) -> Result<(), Error> {
        port.begin()?;
        let (mut finished, mut next_report, mut idle) = (false, Instant::now(), false);
        loop {
            let mut event = if idle { port.poll(Some(REPORT_EVERY))? } else { None };
            let start = Instant::now();
            let mut has_room = false;
            while let Some(next) =
                event.take().map_or_else(|| port.poll(Some(Duration::ZERO)), |e| Ok(Some(e)))?
            {
                match next {
                    Event::Finished => return Ok(()),
                    Event::Room { .. } => has_room = true,
                    other => self.handle(port, flow, other)?,
                }
            }
            flow.check()?;
            // A worker queues its carries before its line is done, so this is read before they are.
            let is_done = flow.is_done();
            if self.collect_carries(flow) | self.stage(flow)? || has_room {
                self.send(port)?;
                self.stage(flow)?.then(|| self.send(port)).transpose()?;
            }
            if is_done && self.letters.is_empty() && !std::mem::replace(&mut finished, true) {
                port.finish()?;
            }
            let now = Instant::now();
            worker.times.messages += now - start;
            if now >= next_report {
                next_report = now + REPORT_EVERY;
                report(flow.fraction_done());
            }
            idle = !worker.step(flow, false)?;
        }
    }

    fn handle(
        &mut self,
        port: &mut impl Transport,
        flow: &Flow<'_>,
        event: Event,
    ) -> Result<(), Error> {
        match event {
            Event::Request { tag, responder, .. } => {
                let packed =
                    flow.read(Place::from_tag(tag)).ok_or_else(|| Error::stray("a request"))?;
                self.traffic.bytes += packed.len() as u64;
                Ok(port.respond(responder, packed.into())?)
            }
            Event::Response { from, id, result, .. } => {
                let payload = result
                    .map_err(|failure| Error::Broken(format!("{from} gave no block: {failure}")))?;
                self.receive_input(flow, id, payload).ok_or_else(|| Error::stray("an answer"))
            }
            Event::Delivery { tag, payload, .. } => {
                self.receive_carry(flow, Place::from_tag(tag), &payload)
            }
            _ => Ok(()),
        }
    }

    fn receive_input(&mut self, flow: &Flow<'_>, id: RequestId, payload: Payload) -> Option<()> {
        let (line, step) = self.asked.remove(&id)?;
        let (task, missing) = self.fetching.get_mut(&line)?;
        task.inputs.as_mut()?[step] = Some(payload.into_shared().ok()?);
        *missing -= 1;
        if *missing == 0 {
            flow.queue(self.fetching.remove(&line)?.0);
        }
        Some(())
    }

    /// Moves a carry out of the transport's buffer, compressed, since it may have long to wait.
    fn receive_carry(
        &mut self,
        flow: &Flow<'_>,
        place: Place,
        payload: &[u8],
    ) -> Result<(), Error> {
        let mut packed = payload;
        if block::is_plain(packed) && flow.share.holds(place) {
            let block = flow.share.layout(place).blocks.extent(place.block);
            self.builder.start(block, Some(flow.settings.codec));
            for (index, extent) in block.grid(CELL_SIDE).extents().enumerate() {
                let cell = self.cell.shape(extent.len);
                self.packer.unpack(packed, index, &[], cell)?;
                self.packer.pack(&mut self.builder, index, cell);
            }
            packed = self.builder.finish();
        }
        flow.carry(place, self.cursors[1].copy(flow.arena, packed)?)
    }

    /// Returns whether the workers had any.
    fn collect_carries(&mut self, flow: &Flow<'_>) -> bool {
        let before = self.waiting_carry_bytes;
        while let Some((place, packed)) = flow.outgoing.pop() {
            self.waiting_carry_bytes += packed.len();
            self.letters
                .entry((flow.share.rank(place), true))
                .or_default()
                .push_back(Letter::Carry(place, packed));
        }
        self.waiting_carry_bytes > before
    }

    /// Starts fetching for as many lines as the budget allows. Returns whether it made any request.
    fn stage(&mut self, flow: &Flow<'_>) -> Result<bool, Error> {
        let mut asked = false;
        while flow.staged_bytes.load(Ordering::Relaxed) + self.waiting_carry_bytes
            < self.budget_bytes
            && let Some(line) = flow.next_to_stage()
        {
            let (mut inputs, mut staged_bytes, mut missing) = (Vec::new(), LINE_BYTES, 0);
            let Some((above, places)) = flow.inputs(line) else { continue };
            for (step, place) in places.enumerate() {
                let owner = above.rank(place);
                inputs.push(if owner == flow.rank { flow.read(place) } else { None });
                if owner != flow.rank {
                    let room = block::max_bytes(above.layout(place).blocks.extent(place.block));
                    let request = Request::new(())
                        .tag(place.tag())
                        .answer_into(self.cursors[0].allocate(flow.arena, room)?);
                    self.letters.entry((owner, false)).or_default().push_back(Letter::Request {
                        line,
                        step,
                        request,
                    });
                    (staged_bytes, missing, asked) = (staged_bytes + room, missing + 1, true);
                }
            }
            flow.staged_bytes.fetch_add(staged_bytes, Ordering::Relaxed);
            let task = Task { line, inputs: Some(inputs), staged_bytes };
            if missing == 0 {
                flow.queue(task);
            } else {
                self.fetching.insert(line, (task, missing));
            }
        }
        Ok(asked)
    }

    /// Sends each queue of letters until the transport is full for it.
    fn send(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        for (&(rank, _), letters) in &mut self.letters {
            while let Some(letter) = letters.pop_front() {
                let refused = match letter {
                    Letter::Request { line, step, request } => match port
                        .request(rank.into(), request)
                    {
                        Ok(id) => {
                            self.asked.insert(id, (line, step));
                            self.traffic.requests += 1;
                            continue;
                        }
                        Err(SendError::Full(request)) => Letter::Request { line, step, request },
                        Err(SendError::Failed(error)) => return Err(error.into()),
                    },
                    Letter::Carry(place, packed) => {
                        match port
                            .deliver(rank.into(), Delivery::new(packed.clone()).tag(place.tag()))
                        {
                            Ok(()) => {
                                self.waiting_carry_bytes -= packed.len();
                                self.traffic.deliveries += 1;
                                self.traffic.bytes += packed.len() as u64;
                                continue;
                            }
                            Err(SendError::Full(_)) => Letter::Carry(place, packed),
                            Err(SendError::Failed(error)) => return Err(error.into()),
                        }
                    }
                };
                letters.push_front(refused);
                break;
            }
        }
        self.letters.retain(|_, letters| !letters.is_empty());
        Ok(())
    }
}
