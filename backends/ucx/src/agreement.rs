//! Pooling the ranks' [`Facts`], before their ports open.
//!
//! The lanes are known only after the addresses have been exchanged, so the facts travel through UCX itself. They go up
//! the protocol's tree between the ranks' first ports, and their union comes down it. Nothing here grows with the job
//! but the depth of that tree.

use std::ffi::c_void;
use std::time::{Duration, Instant};

use fabric_contract::{ProcessState, parent};
use fabric_launch::{Job, NodeWatch, join_timeout, not_joined};
use ucx_sys::*;

use crate::lanes::Facts;
use crate::resources::Resources;
use crate::status::{check, request};

/// No tag of the protocol has this bit. The sender's rank lies below it.
const TAG: u64 = 1 << 63;
const NAP: Duration = Duration::from_micros(100);
/// How often a rank that waits asks the kernel about its peer.
const CHECKING: Duration = Duration::from_millis(200);

/// A rank's first worker, and what it needs to reach the others.
pub(crate) struct Agreement<'a> {
    pub(crate) resources: &'a mut Resources,
    pub(crate) job: &'a Job,
    pub(crate) node: &'a NodeWatch,
    pub(crate) ports: u32,
}

impl Agreement<'_> {
    /// All ranks call this together, and get the union of their facts.
    pub(crate) fn pool(mut self, own: Facts) -> Result<Facts, String> {
        let place = self.job.place;
        let candidates = (0..u32::BITS).filter_map(|bit| place.rank.checked_add(1 << bit));
        let children =
            candidates.filter(|&rank| rank < place.ranks && parent(rank) == Some(place.rank));
        let mut facts = own;
        for child in children.clone() {
            facts = facts | self.receive(child)?;
        }
        if let Some(parent) = parent(place.rank) {
            self.send(parent, facts)?;
            facts = self.receive(parent)?;
        }
        children.rev().try_for_each(|child| self.send(child, facts))?;
        Ok(facts)
    }

    fn send(&mut self, rank: u32, facts: Facts) -> Result<(), String> {
        let peer = rank * self.ports;
        let mut endpoint = self.resources.endpoints[peer as usize];
        if endpoint.is_null() {
            // SAFETY: the job's records hold the addresses of its workers.
            endpoint =
                unsafe { self.resources.connect(peer, &self.job.address(peer, self.ports)?) }?;
        }
        let tag = TAG | u64::from(self.job.place.rank);
        // SAFETY: the endpoint is open, and `transfer` keeps the byte.
        let post = |byte: *mut c_void, param: &_| unsafe {
            ucp_tag_send_nbx(endpoint, byte, 1, tag, param)
        };
        self.transfer(rank, facts, post).map(drop)
    }

    fn receive(&self, rank: u32) -> Result<Facts, String> {
        let worker = self.resources.worker;
        let tag = TAG | u64::from(rank);
        // SAFETY: the worker is open, and `transfer` keeps the byte.
        let post =
            |byte, param: &_| unsafe { ucp_tag_recv_nbx(worker, byte, 1, tag, u64::MAX, param) };
        self.transfer(rank, Facts(0), post)
    }

    /// Posts an operation on a byte that holds `facts`, waits for its end, and returns the byte.
    fn transfer(
        &self,
        rank: u32,
        facts: Facts,
        post: impl FnOnce(*mut c_void, &ucp_request_param_t) -> ucs_status_ptr_t,
    ) -> Result<Facts, String> {
        // The byte is leaked unless the operation ends.
        let byte = Box::into_raw(Box::new(facts.0));
        let lost = |cause| format!("rank {rank} is lost: {cause}");
        let posted = post(byte.cast(), &ucp_request_param_t::default());
        // SAFETY: the request is freed once, and the byte only after that.
        unsafe {
            if let Some(request) = request("the first message", posted).map_err(lost)? {
                let status = self.await_end(rank, request)?;
                ucp_request_free(request);
                check("the first message", status).map_err(lost)?;
            }
            Ok(Facts(*Box::from_raw(byte)))
        }
    }

    /// # Safety
    /// The request is this worker's, and has not been freed.
    unsafe fn await_end(&self, rank: u32, request: *mut c_void) -> Result<ucs_status_t, String> {
        let timeout = join_timeout()?;
        let start = Instant::now();
        let mut next_check = CHECKING;
        let mut had_ended = false;
        loop {
            // SAFETY: the caller's duty, and the worker is open.
            let (progressed, status) = unsafe {
                (ucp_worker_progress(self.resources.worker), ucp_request_check_status(request))
            };
            if status != UCS_INPROGRESS {
                return Ok(status);
            } else if start.elapsed() > timeout {
                return Err(not_joined(&format!("rank {rank}"), timeout));
            } else if start.elapsed() > next_check {
                // A rank that has ended may have sent its message first, so that gets until the next check.
                if had_ended {
                    return Err(format!("rank {rank} is lost: its process has ended"));
                }
                had_ended = self.node.state(rank) == ProcessState::Ended;
                next_check = start.elapsed() + CHECKING;
            } else if progressed == 0 {
                std::thread::sleep(NAP);
            }
        }
    }
}
