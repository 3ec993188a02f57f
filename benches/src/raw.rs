//! The baseline: the library under the port, used directly.

use std::ops::Range;
use std::time::{Duration, Instant};

use fabric_backends::raw::{Access, InFlight, Raw};
use fabric_backends::{Collectives, Error, Event, Parts, Transport};

use crate::bench::{Bench, LARGEST, Outcome, ensure};

/// The pattern, and then room to receive.
const MEMORY_BYTES: usize = 3 * LARGEST;
pub(crate) const DATA: u32 = 1;
const CREDIT: u32 = 2;
const CREDIT_SLOT: Range<usize> = MEMORY_BYTES - 1..MEMORY_BYTES;

/// The library's calls, with the pattern as every message.
pub(crate) struct Direct<'a> {
    library: &'a mut dyn Raw,
    /// Whether ranks share cores. Otherwise a wait spins, as in the vendors' benchmarks, even beside a worker.
    yields: bool,
}

impl Direct<'_> {
    /// Where the receive of this number lands. Receives take turns among as many slots as `window`.
    #[inline]
    pub(crate) fn slot(bytes: usize, number: u64, window: usize) -> Range<usize> {
        let stride = bytes.next_multiple_of(64);
        let start = LARGEST + (number as usize % window.min(2 * LARGEST / stride)) * stride;
        start..start + bytes
    }

    #[inline]
    pub(crate) fn send(&mut self, peer: u32, tag: u32, bytes: Range<usize>) -> Outcome {
        self.library.send(peer, tag, bytes).map_err(Error::Fabric)
    }

    #[inline]
    pub(crate) fn receive(&mut self, peer: Option<u32>, tag: u32, bytes: Range<usize>) -> Outcome {
        self.library.receive(peer, tag, bytes).map_err(Error::Fabric)
    }

    /// Sends in the library's quickest way, where the caller has nothing else to do.
    #[inline]
    pub(crate) fn send_alone(&mut self, peer: u32, bytes: Range<usize>) -> Outcome {
        match self.library.send_blocking(peer, DATA, bytes.clone()) {
            Some(sent) => sent.map_err(Error::Fabric),
            None => self.send(peer, DATA, bytes),
        }
    }

    /// Receives, and waits for that and for all else that is pending.
    #[inline]
    pub(crate) fn receive_alone(&mut self, peer: u32, bytes: Range<usize>) -> Outcome {
        match self.library.receive_blocking(peer, DATA, bytes.clone()) {
            Some(received) => received.map_err(Error::Fabric),
            None => self.receive(Some(peer), DATA, bytes).and_then(|()| self.drain()),
        }
    }

    #[inline]
    pub(crate) fn access(&mut self, access: Access, bytes: Range<usize>) -> Outcome {
        self.library.access(access, bytes).map_err(Error::Fabric)
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> Outcome {
        self.library.flush().map_err(Error::Fabric)
    }

    /// The bytes in this range. Nothing may be pending.
    pub(crate) fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut self.library.bytes()[range]
    }

    /// Drives the library, once at least, until `done`.
    #[inline]
    pub(crate) fn until(&mut self, done: impl Fn(InFlight) -> bool) -> Outcome<InFlight> {
        let mut polls = 0u32;
        loop {
            let pending = self.library.progress().map_err(Error::Fabric)?;
            if done(pending) {
                return Ok(pending);
            }
            polls = polls.saturating_add(1);
            if self.yields && polls > 300 {
                std::thread::yield_now();
            }
        }
    }

    pub(crate) fn drain(&mut self) -> Outcome {
        self.until(|pending| pending == InFlight::default()).map(drop)
    }

    /// Checks that the first slot holds the pattern, and clears it. Nothing may be pending.
    pub(crate) fn check(&mut self, bytes: usize) -> Outcome {
        let (sent, received) = self.library.bytes().split_at_mut(LARGEST);
        ensure(sent[..bytes] == received[..bytes])?;
        received[..bytes].fill(0);
        Ok(())
    }
}

impl Bench<'_> {
    /// Opens the baseline's endpoint, and tells every rank its address.
    #[allow(unsafe_code)]
    pub(crate) fn open_raw(&mut self, synchronous: bool) -> Outcome {
        // The thread may be calling the library.
        if self.job.progress_thread {
            return Ok(());
        }
        // SAFETY: the bench is dropped on the port's thread, before the port closes.
        let raw = unsafe {
            fabric_backends::raw::open(self.port, self.config, MEMORY_BYTES, synchronous)
        }?;
        let Some(mut raw) = raw else { return Ok(()) };
        raw.bytes()[..LARGEST].copy_from_slice(&self.data);
        let own = raw.address();
        if !own.is_empty() {
            let mut addresses = Parts::default();
            self.port.all_gather_into(&own, &mut addresses)?;
            raw.set_addresses(addresses.by_member().map(<[u8]>::to_vec).collect());
        }
        self.raw = Some(raw);
        Ok(())
    }

    /// Makes a window of rank 1 the target of rank 0's raw accesses. If the library has none, there is no baseline.
    #[allow(unsafe_code)]
    pub(crate) fn open_raw_window(&mut self) -> Outcome {
        self.open_raw(false)?;
        let Some(raw) = &mut self.raw else { return Ok(()) };
        let Some(own) = raw.open_window(LARGEST).map_err(Error::Fabric)? else {
            self.raw = None;
            return Ok(());
        };
        let key = self.port.all_gather(if self.rank == 1 { &own } else { &[] })?;
        if self.rank == 0 {
            // SAFETY: it is rank 1's key, and that rank keeps its endpoint until the last run has ended.
            unsafe { raw.attach(1, &key) }.map_err(Error::Fabric)?;
        }
        Ok(())
    }

    pub(crate) fn runs_mpi(&self) -> bool {
        fabric_backends::raw::Profile::named(self.port.info().backend).runs_mpi
    }

    /// Opens the baseline if the back end is MPI, and returns whether there is one.
    #[cfg(feature = "mpi")]
    pub(crate) fn open_raw_on_mpi(&mut self) -> Outcome<bool> {
        if self.runs_mpi() && self.raw.is_none() {
            self.open_raw(false)?;
        }
        Ok(self.raw.is_some())
    }

    #[cfg(feature = "mpi")]
    #[allow(unsafe_code)]
    pub(crate) fn raw_collectives(&self) -> fabric_backends::raw::RawCollectives {
        assert!(self.runs_mpi() && self.raw.is_some());
        // SAFETY: the port keeps MPI running, and has no progress thread. The result does not outlive a run.
        unsafe { fabric_backends::raw::RawCollectives::new() }
    }

    #[inline]
    pub(crate) fn direct(&mut self) -> Direct<'_> {
        let library =
            self.raw.as_deref_mut().expect("raw variants run only where there is a library");
        Direct { library, yields: self.config.ports > self.cores_a_rank }
    }

    /// Ends a raw run. A peer may still need this rank's library to move, so both are driven.
    pub(crate) fn leave_raw(&mut self) -> Outcome {
        self.direct().drain()?;
        self.port.finish()?;
        while !matches!(self.port.poll(Some(Duration::from_micros(20)))?, Some(Event::Finished)) {
            self.direct().drain()?;
        }
        self.port.begin()
    }

    /// Rank 0 sends `rounds` messages to each of ranks 1 to `peers` in turn, into pre-posted receives.
    /// A receiver reposts half its window at a time and says so, and the other half keeps the pipe full.
    pub(crate) fn raw_stream(
        &mut self,
        bytes: usize,
        peers: u32,
        rounds: u64,
    ) -> Outcome<(Duration, u64)> {
        let half = half_window(bytes, peers);
        let batches = rounds.div_ceil(half as u64);
        let rank = self.rank;
        let start = Instant::now();
        let mut raw = self.direct();
        for batch in 0..batches + 2 {
            let posts = if batch < batches { half as u64 } else { 0 };
            if rank == 0 {
                (1..=peers).try_for_each(|peer| raw.receive(Some(peer), CREDIT, CREDIT_SLOT))?;
                raw.until(|pending| {
                    pending.receives == 0 && pending.sends <= half * peers as usize
                })?;
                (0..posts).try_for_each(|_| {
                    (1..=peers).try_for_each(|peer| raw.send(peer, DATA, 0..bytes))
                })?;
            } else if rank <= peers {
                raw.until(|pending| pending.receives <= if batch <= batches { half } else { 0 })?;
                (0..posts).try_for_each(|i| {
                    raw.receive(Some(0), DATA, Direct::slot(bytes, batch * posts + i, 2 * half))
                })?;
                raw.send(0, CREDIT, 0..1)?;
            }
        }
        let time = start.elapsed();
        self.leave_raw()?;
        if (1..=peers).contains(&rank) {
            self.direct().check(bytes)?;
        }
        Ok((time, batches * half as u64 * u64::from(peers)))
    }

    /// Ranks 0 and 1 each send `rounds` messages to the other. Each posts its receives one batch ahead, so the arrival of
    /// a batch says that the peer is ready for the next.
    pub(crate) fn raw_both_ways(&mut self, bytes: usize, rounds: u64) -> Outcome<(Duration, u64)> {
        let half = half_window(bytes, 1);
        let batches = rounds.div_ceil(half as u64);
        let rank = self.rank;
        let start = Instant::now();
        let mut raw = self.direct();
        for batch in (0..=batches).filter(|_| rank < 2) {
            for i in (0..half as u64).filter(|_| batch < batches) {
                raw.receive(
                    Some(1 - rank),
                    DATA,
                    Direct::slot(bytes, batch * half as u64 + i, 2 * half),
                )?;
            }
            if batch > 0 {
                (0..half).try_for_each(|_| raw.send(1 - rank, DATA, 0..bytes))?;
                let ahead = if batch < batches { half } else { 0 };
                raw.until(|pending| pending.receives <= ahead && pending.sends <= ahead)?;
            }
        }
        let time = start.elapsed();
        self.leave_raw()?;
        if rank < 2 {
            self.direct().check(bytes)?;
        }
        Ok((time, batches * half as u64))
    }
}

/// Half of the messages that a raw stream keeps in flight to each peer.
fn half_window(bytes: usize, peers: u32) -> usize {
    ((512 << 10) / bytes).min(256 / peers as usize).clamp(1, 128)
}
