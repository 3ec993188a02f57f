//! The thread that drives the transport: it serves blocks, fetches input and moves carries.
//!
//! Between polls it computes like any worker, a tile at a time, so it costs no core. It takes every
//! carry that arrives, and lets a line fetch only if all of its input fits the budget, so ranks cannot
//! deadlock on memory.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use fabric_transport::{Delivery, Event, Payload, Request, RequestId, SendError, Shared};
use pentago_files::{Activity, Span};
use pentago_game::{CELL_SIDE, Cell};

use crate::arena::Cursor;
use crate::block::{self, Builder, Packer};
use crate::flow::{Flow, Task};
use crate::post::Post;
use crate::share::Place;
use crate::trace::Recorder;
use crate::worker::Worker;
use crate::{Effort, Error, Settings};

/// What a line is charged beyond the input that it fetches. It bounds how many small or local lines
/// are queued ahead of those that become ready later.
const LINE_BYTES: usize = 512 << 10;
const REPORT_EVERY: Duration = Duration::from_millis(100);

enum Letter {
    /// For the input at `step` of a line.
    Request { about: Span, step: usize, request: Request },
    /// From a line.
    Carry(usize, Place, Shared),
}

/// What a trace says of a message.
fn about(line: usize, block: u64, peer: u32, bytes: usize) -> Span {
    Span { line: line as u32, block, peer, bytes: bytes as u32, ..Span::default() }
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
    /// The lines of this slice that have been staged.
    staged_lines: usize,
    /// For input, and for carries.
    cursors: [Cursor; 2],
    packer: Packer,
    builder: Builder,
    cell: Cell,
    pub(crate) traffic: Effort,
    pub(crate) recorder: Recorder,
}

impl Driver {
    pub(crate) fn new(settings: &Settings, budget_bytes: usize, recorder: Recorder) -> Self {
        Self {
            budget_bytes,
            fetching: HashMap::new(),
            asked: HashMap::new(),
            letters: BTreeMap::new(),
            waiting_carry_bytes: 0,
            staged_lines: 0,
            cursors: Default::default(),
            packer: Packer::new(settings.kernel),
            builder: Builder::new(),
            cell: Cell::default(),
            traffic: Effort::default(),
            recorder,
        }
    }

    /// Works and serves until every rank is done with the slice.
    pub(crate) fn run(
        &mut self,
        post: &mut Post<'_>,
        flow: &Flow<'_>,
        worker: &mut Worker,
        report: &mut dyn FnMut(f64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        post.begin()?;
        self.staged_lines = 0;
        let (mut finished, mut next_report, mut idle) = (false, Instant::now(), false);
        loop {
            let mut event = if idle { post.poll(REPORT_EVERY)? } else { None };
            let start = Instant::now();
            let mut has_room = false;
            while let Some(next) =
                event.take().map_or_else(|| post.poll(Duration::ZERO), |e| Ok(Some(e)))?
            {
                match next {
                    Event::Finished => {
                        worker.end_idleness();
                        return Ok(());
                    }
                    Event::Room { .. } => has_room = true,
                    other => self.handle(post, flow, other)?,
                }
            }
            flow.check()?;
            // A worker queues its carries before its line is done, so this is read before they are.
            let is_done = flow.is_done();
            let mut has_letters = self.collect_carries(flow) | self.stage(flow)? || has_room;
            while has_letters {
                self.send(post)?;
                has_letters = self.stage(flow)?;
            }
            if is_done && self.letters.is_empty() && !std::mem::replace(&mut finished, true) {
                post.port.finish()?;
            }
            let now = Instant::now();
            worker.times.messages += now - start;
            if now >= next_report {
                next_report = now + REPORT_EVERY;
                report(flow.fraction_done())?;
            }
            self.note_hold_up(flow);
            idle = !worker.step(flow, false)?;
        }
    }

    fn note_hold_up(&self, flow: &Flow<'_>) {
        let hold_up = match (self.fetching.is_empty(), self.waiting_carry_bytes) {
            (false, _) => Activity::AwaitInput,
            (true, 1..) => Activity::AwaitRoom,
            (true, 0) => Activity::AwaitCarries,
        };
        if flow.settings.trace {
            flow.hold_up.store(hold_up as u8, Ordering::Relaxed);
        }
    }

    fn handle(&mut self, post: &mut Post<'_>, flow: &Flow<'_>, event: Event) -> Result<(), Error> {
        let start_ns = self.recorder.now();
        let (activity, line, block, from, bytes) = match event {
            Event::Request { from, tag, payload, responder, .. } => {
                let packed =
                    flow.read(Place::from_tag(tag)).ok_or_else(|| Error::stray("a request"))?;
                let bytes = packed.len();
                self.traffic.sent_bytes += bytes as u64;
                post.port.respond(responder, packed.into())?;
                (Activity::Serve, payload.read::<u64>()? as usize, tag, from, bytes)
            }
            Event::Response { from, id, tag, result, .. } => {
                let payload = result
                    .map_err(|failure| Error::Broken(format!("{from} gave no block: {failure}")))?;
                let bytes = payload.len();
                let line = self
                    .receive_input(flow, id, payload)
                    .ok_or_else(|| Error::stray("an answer"))?;
                (Activity::Response, line, tag, from, bytes)
            }
            Event::Delivery { from, tag, payload, .. } => (
                Activity::Arrival,
                self.receive_carry(flow, Place::from_tag(tag), &payload)?,
                tag,
                from,
                payload.len(),
            ),
            _ => return Ok(()),
        };
        self.recorder.record(activity, start_ns, about(line, block, from.rank, bytes));
        Ok(())
    }

    /// Returns the line that the input is for.
    fn receive_input(&mut self, flow: &Flow<'_>, id: RequestId, payload: Payload) -> Option<usize> {
        let (line, step) = self.asked.remove(&id)?;
        let (task, missing) = self.fetching.get_mut(&line)?;
        task.inputs.as_mut()?[step] = Some(payload.into_shared().ok()?);
        *missing -= 1;
        if *missing == 0 {
            flow.queue(self.fetching.remove(&line)?.0);
        }
        Some(line)
    }

    /// Moves a carry out of the transport's buffer, compressed, since it may have long to wait.
    /// Returns the line that it is for.
    fn receive_carry(
        &mut self,
        flow: &Flow<'_>,
        place: Place,
        payload: &[u8],
    ) -> Result<usize, Error> {
        let (line, mut packed) =
            (flow.share.line(place).ok_or_else(|| Error::stray("a carry"))?, payload);
        if block::is_plain(packed) {
            let block = flow.share.layout(place).blocks.extent(place.block);
            self.builder.start(block, Some(flow.settings.codec));
            for (index, extent) in block.grid(CELL_SIDE).extents().enumerate() {
                let cell = self.cell.shape(extent.len);
                self.packer.unpack(packed, index, &[], cell)?;
                self.packer.pack(&mut self.builder, index, cell);
            }
            packed = self.builder.finish();
        }
        flow.carry(place, self.cursors[1].copy(flow.arena, packed)?).map(|()| line)
    }

    /// Returns whether the workers had any.
    fn collect_carries(&mut self, flow: &Flow<'_>) -> bool {
        let before = self.waiting_carry_bytes;
        while let Some((line, place, packed)) = flow.outgoing.pop() {
            self.waiting_carry_bytes += packed.len();
            self.letters
                .entry((flow.share.rank(place), true))
                .or_default()
                .push_back(Letter::Carry(line, place, packed));
        }
        self.waiting_carry_bytes > before
    }

    /// Starts fetching for as many lines as the budget allows. Returns whether it made any request.
    fn stage(&mut self, flow: &Flow<'_>) -> Result<bool, Error> {
        let mut asked = false;
        while flow.staged_bytes.load(Ordering::Relaxed) + self.waiting_carry_bytes
            < self.budget_bytes
            && self.fetching.len() < flow.settings.gather_limit
            && self.staged_lines.saturating_sub(flow.lines_done()) < flow.settings.line_limit
            && let Some(line) = flow.next_to_stage()
        {
            let (mut inputs, mut staged_bytes, mut missing) = (Vec::new(), LINE_BYTES, 0);
            let Some((above, places)) = flow.inputs(line) else { continue };
            self.staged_lines += 1;
            for (step, place) in places.enumerate() {
                let owner = above.rank(place);
                inputs.push(if owner == flow.rank { flow.read(place) } else { None });
                if owner != flow.rank {
                    let room = block::max_bytes(above.layout(place).blocks.extent(place.block));
                    // The payload only joins the two ends in a trace.
                    let request = Request::new(Payload::of(&(line as u64)))
                        .tag(place.tag())
                        .answer_into(self.cursors[0].allocate(flow.arena, room)?);
                    self.letters.entry((owner, false)).or_default().push_back(Letter::Request {
                        about: about(line, place.tag(), owner, size_of::<u64>()),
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
    fn send(&mut self, post: &mut Post<'_>) -> Result<(), Error> {
        let port = &mut *post.port;
        for (&(rank, _), letters) in &mut self.letters {
            while let Some(letter) = letters.pop_front() {
                let start_ns = self.recorder.now();
                let refused = match letter {
                    Letter::Request { about, step, request } => match port
                        .request(rank.into(), request)
                    {
                        Ok(id) => {
                            self.recorder.record(Activity::Request, start_ns, about);
                            self.asked.insert(id, (about.line as usize, step));
                            self.traffic.requests += 1;
                            continue;
                        }
                        Err(SendError::Full(request)) => Letter::Request { about, step, request },
                        Err(SendError::Failed(error)) => return Err(error.into()),
                    },
                    Letter::Carry(line, place, packed) => match port
                        .deliver(rank.into(), Delivery::new(packed.clone()).tag(place.tag()))
                    {
                        Ok(()) => {
                            self.recorder.record(
                                Activity::Deliver,
                                start_ns,
                                about(line, place.tag(), rank, packed.len()),
                            );
                            self.waiting_carry_bytes -= packed.len();
                            self.traffic.deliveries += 1;
                            self.traffic.sent_bytes += packed.len() as u64;
                            continue;
                        }
                        Err(SendError::Full(_)) => Letter::Carry(line, place, packed),
                        Err(SendError::Failed(error)) => return Err(error.into()),
                    },
                };
                letters.push_front(refused);
                break;
            }
        }
        self.letters.retain(|_, letters| !letters.is_empty());
        Ok(())
    }
}
