//! One port's part in a scenario, and the loops that scenarios share.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use fabric_backends::raw::Raw;
use fabric_backends::{
    Address, AnyPort, Blocking, Collective, Config, Delivery, Error, Event, Payload, Pool,
    SendError, Shared, Transport,
};

use itertools::Itertools;

use crate::arguments::Job;
use crate::metrics;
use crate::record::{self, Record};

pub(crate) const LARGEST: usize = 4 << 20;
/// About the largest block that the solver delivers.
pub(crate) const BLOCK_BYTES: usize = 256 << 10;

pub(crate) type Outcome<T = ()> = Result<T, Error>;

pub(crate) struct Bench<'a> {
    pub(crate) port: &'a mut AnyPort,
    pub(crate) job: &'a Job,
    pub(crate) config: &'a Config,
    pub(crate) raw: Option<Box<dyn Raw>>,
    pub(crate) rank: u32,
    pub(crate) ranks: u32,
    pub(crate) cores_a_rank: u32,
    /// What all records of this job have in common.
    pub(crate) template: Record,
    /// The times of single operations in the run in hand, in seconds.
    pub(crate) samples: Vec<f64>,
    /// The data that every message carries.
    pub(crate) data: Shared,
    /// What has been printed in the table.
    pub(crate) printed: RefCell<Vec<Record>>,
}

pub(crate) fn pattern() -> Outcome<Shared> {
    let mut buffer = Pool::new(LARGEST, 1)?.take_full().expect("a new pool has a buffer");
    buffer
        .iter_mut()
        .zip(1u32..)
        .for_each(|(byte, i)| *byte = (i.wrapping_mul(0x9e37_79b1) >> 24) as u8 | 1);
    Ok(buffer.freeze())
}

pub(crate) fn ensure(holds: bool) -> Outcome {
    if holds {
        Ok(())
    } else {
        Err(Error::Fabric("the data that arrived is not what was sent".into()))
    }
}

/// Checks a payload's length and both its ends, and with `whole` every byte.
#[inline(always)]
pub(crate) fn check(payload: &[u8], sent: &[u8], whole: bool) -> Outcome {
    ensure(
        payload.len() == sent.len()
            && (payload.first(), payload.last()) == (sent.first(), sent.last())
            && (!whole || payload == sent),
    )
}

pub(crate) fn spin(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// A number that looks random, and that every rank can work out.
pub(crate) fn hash(a: u64, b: u64) -> u64 {
    (a.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ b).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32
}

/// Pages of files are left out, since how many a fault maps depends on what the system has cached.
pub(crate) fn resident_kib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = |name: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<f64>().ok()
    };
    ["RssAnon:", "RssShmem:"].into_iter().filter_map(kib).sum()
}

impl Bench<'_> {
    pub(crate) fn is_first(&self) -> bool {
        self.port.info().address == 0.into()
    }

    /// The size that was asked for, or else all of `usual`.
    pub(crate) fn sizes(&self, usual: &[usize]) -> Vec<usize> {
        self.job.bytes.map_or_else(|| usual.into(), |size| vec![size.decimal_bytes() as usize])
    }

    #[inline(always)]
    pub(crate) fn payload(&self, bytes: usize) -> Payload {
        if bytes <= Payload::INLINE_BYTES {
            self.data[..bytes].into()
        } else {
            self.data.slice(0..bytes).into()
        }
    }

    #[inline(always)]
    pub(crate) fn check(&self, payload: &[u8], bytes: usize, whole: bool) -> Outcome {
        check(payload, &self.data[..bytes], whole)
    }

    /// Delivers, and hands what comes to `handle` while the window is full.
    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        to: Address,
        mut delivery: Delivery,
        handle: &mut impl FnMut(&mut Self, Event) -> Outcome,
    ) -> Outcome {
        loop {
            match self.port.deliver(to, delivery) {
                Err(SendError::Full(back)) => delivery = back,
                sent => return Ok(sent?),
            }
            let event = self.port.wait()?;
            handle(self, event)?;
        }
    }

    /// Ends the phase, handing what comes to `handle`, and begins the next.
    #[inline(always)]
    pub(crate) fn finish(
        &mut self,
        handle: &mut impl FnMut(&mut Self, Event) -> Outcome,
    ) -> Outcome {
        self.port.finish()?;
        loop {
            match self.port.poll(None) {
                Ok(Some(Event::Finished)) => return self.port.begin(),
                Ok(Some(event)) => handle(self, event)?,
                Ok(None) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Waits for all ports. Nothing that they send afterwards is seen before this returns.
    pub(crate) fn barrier(&mut self) -> Outcome {
        self.finish(&mut ignore)
    }

    /// The greatest `value` of any port.
    pub(crate) fn max(&mut self, value: u64) -> Outcome<u64> {
        let greatest =
            self.port.collect_with(Collective::Max, &[value], fabric_backends::ignore)?[0];
        self.barrier().map(|()| greatest)
    }

    pub(crate) fn record(
        &self,
        bytes: usize,
        case: &str,
        metric: &str,
        unit: &str,
        value: f64,
    ) -> Record {
        Record {
            bytes,
            case: case.into(),
            metric: metric.into(),
            unit: unit.into(),
            value,
            ..self.template.clone()
        }
    }

    pub(crate) fn emit(&self, record: &Record) {
        if !self.is_first() || !self.job.driven.is_empty() {
            return;
        } else if self.job.json {
            return record::print(&serde_json::json!(record).to_string());
        }
        record::print(&record.to_string());
        self.printed.borrow_mut().push(record.clone());
    }

    /// Explains the table, and warns if its figures are unsteady.
    pub(crate) fn end_table(&self) {
        const UNSTEADY: f64 = 0.5;
        let printed = self.printed.borrow();
        if printed.is_empty() {
            return;
        }
        let metrics: Vec<_> = printed.iter().map(|record| record.metric.clone()).unique().collect();
        record::by_size(&printed).inspect(|table| record::print(table));
        record::print(&metrics::legend(&metrics));
        let unsteady = printed.iter().filter(|record| record.spread > Some(UNSTEADY)).count();
        if unsteady > 0 {
            fabric_cli::output::message(&format!(
                "warning: {unsteady} of these figures have a spread above 50%. The machine may be busy: repeat the job, \
                 or use `fabric-bench compare`"
            ));
        }
    }

    /// Reports a figure that has no repeats.
    pub(crate) fn note(&self, bytes: usize, case: &str, metric: &str, unit: &str, value: f64) {
        self.emit(&self.record(bytes, case, metric, unit, value));
    }
}

pub(crate) fn ignore(_: &mut Bench<'_>, _: Event) -> Outcome {
    Ok(())
}
