//! Taking the machine's drift out of a comparison between two runs.
//!
//! Each job has a [control](crate::control). Jobs are put into *bands* by the speed of their cores and the distance between them, and are compared only
//! within a band. Some drift is left within a band, and it is not known which [`Cause`] of that a figure follows. So a verdict must
//! hold with each of them divided out.
//!
//! The bands may give no verdict, as when two runs share none. A short round trip over TCP is then judged in another way. It is a bare
//! socket's, which the control has, and the library's own time. Only the socket's data crosses between the cores, so the library's time
//! follows their speed and not their distance.
//!
//! Older results, and jobs under a launcher, have no controls. A figure is then allowed as much change as the same figure shows on
//! threads, which use no library.

use itertools::Itertools;

use crate::control::Controlled;
use crate::measure::quantile;
use crate::record::Record;
use crate::results::Results;
use crate::statistics::{self, Verdict};

/// The round trips of a band differ by this factor at most. So do a job's own two, or it is left out.
const ROUND_TRIP_WIDTH: f64 = 1.6;
/// The same for steps, and for a job's round trips over the socket.
const STEP_WIDTH: f64 = 1.3;
const LEAST_JOBS_IN_BAND: usize = 3;
/// Between identical runs, the worst of a hundred figures moves by up to about this much, beyond all that the controls show.
const MARGIN: f64 = 0.15;
/// Up to this size, a message costs a socket no more than one byte does.
const SHORT_BYTES: usize = 64;

/// A job whose machine was steady. The figures are logarithms, but for the socket's.
struct SteadyJob {
    is_new: bool,
    cost: f64,
    round_trip: f64,
    step: f64,
    socket_ns: Option<f64>,
    copy: Option<f64>,
}

/// What a figure's drift may follow.
#[derive(Clone, Copy)]
enum Cause {
    /// Nothing that the controls show. They are brief, and have noise of their own.
    Unseen,
    CoreSpeed,
    CopySpeed,
}

impl Cause {
    fn of_figure(record: &Record, jobs: &[SteadyJob]) -> &'static [Self] {
        let has_copies = jobs.iter().all(|job| job.copy.is_some());
        if !record.is_timed() {
            &[Self::Unseen]
        } else if record.bytes > SHORT_BYTES && has_copies {
            &[Self::Unseen, Self::CoreSpeed, Self::CopySpeed]
        } else {
            &[Self::Unseen, Self::CoreSpeed]
        }
    }

    /// The logarithm of the time that the figure would be proportional to.
    fn slowness(self, job: &SteadyJob) -> f64 {
        match self {
            Self::Unseen => 0.0,
            Self::CoreSpeed => job.step,
            Self::CopySpeed => job.copy.unwrap_or(0.0),
        }
    }
}

fn controls_of<'a>(results: &'a Results, record: &Record) -> &'a [Controlled] {
    results.case_of(record).map_or(&[], |case| &case.controls)
}

fn steady_jobs(record: &Record, controls: &[Controlled], is_new: bool) -> Vec<SteadyJob> {
    let steady = |before: f64, after: f64, factor: f64| {
        ((before / after).ln().abs() <= factor.ln()).then(|| before.ln().midpoint(after.ln()))
    };
    let job = |&Controlled { round, before, after }: &Controlled| {
        let sockets = before.socket_ns.zip(after.socket_ns);
        Some(SteadyJob {
            is_new,
            cost: record.cost_of(record.jobs.iter().find(|sample| sample.round == round)?.value),
            round_trip: steady(before.round_trip_ns, after.round_trip_ns, ROUND_TRIP_WIDTH)?,
            step: steady(before.step_ns, after.step_ns, STEP_WIDTH)?,
            socket_ns: sockets.and_then(|(a, b)| steady(a, b, STEP_WIDTH)).map(f64::exp),
            copy: before.copy_ns.zip(after.copy_ns).map(|(a, b)| a.ln().midpoint(b.ln())),
        })
    };
    let mut jobs = controls.iter().filter_map(job).collect_vec();
    // A job whose copies alone have outlasted the control's patience was not steady.
    if jobs.iter().any(|job| job.copy.is_some()) {
        jobs.retain(|job| job.copy.is_some());
    }
    jobs
}

/// Sorts the jobs by a logarithm, and cuts them into runs within which that spans this factor at most.
fn split(
    mut jobs: &mut [SteadyJob],
    key: fn(&SteadyJob) -> f64,
    factor: f64,
) -> Vec<&mut [SteadyJob]> {
    jobs.sort_by(|a, b| key(a).total_cmp(&key(b)));
    let mut runs = Vec::new();
    while let Some(least) = jobs.first().map(key) {
        let (run, rest) =
            jobs.split_at_mut(jobs.partition_point(|job| key(job) <= least + factor.ln()));
        runs.push(run);
        jobs = rest;
    }
    runs
}

/// The old costs and the new ones, each less the centre of its band.
fn aligned(bands: &[&mut [SteadyJob]], cause: Cause) -> [Vec<f64>; 2] {
    let mut sides = [Vec::new(), Vec::new()];
    for band in bands {
        let mut costs = [false, true].map(|is_new| {
            let side = band.iter().filter(|job| job.is_new == is_new);
            side.map(|job| job.cost - cause.slowness(job)).collect_vec()
        });
        if costs.iter().all(|costs| costs.len() >= LEAST_JOBS_IN_BAND) {
            let [old, new] = costs.each_mut().map(|costs| quantile(costs, 0.5));
            for (side, costs) in sides.iter_mut().zip(costs) {
                side.extend(costs.iter().map(|cost| cost - old.midpoint(new)));
            }
        }
    }
    sides
}

/// How a figure has changed.
pub(super) struct Judgement {
    pub(super) verdict: Verdict,
    /// The logarithm of the factor by which it has become worse, beyond any drift. There is none if no jobs were alike.
    pub(super) worsening: Option<f64>,
}

impl Judgement {
    /// `costs` gives the old costs and the new ones with a cause divided out.
    fn of(causes: &[Cause], costs: impl Fn(Cause) -> [Vec<f64>; 2], risk: f64) -> Self {
        let estimate = |[old, new]: [Vec<f64>; 2]| {
            (!old.is_empty() && !new.is_empty()).then(|| statistics::shift(&new, &old, risk))
        };
        let estimates = causes.iter().map(|&cause| estimate(costs(cause)));
        let Some(estimates) = estimates.collect::<Option<Vec<_>>>() else {
            return Self { verdict: Verdict::Unknown, worsening: None };
        };
        let verdicts = estimates.iter().map(|estimate| estimate.verdict(MARGIN.ln_1p()));
        let values = estimates.iter().map(|estimate| estimate.value);
        Self {
            verdict: verdicts.into_iter().all_equal_value().unwrap_or(Verdict::Unknown),
            worsening: values.min_by(|a, b| a.abs().total_cmp(&b.abs())),
        }
    }
}

fn by_bands(jobs: &mut [SteadyJob], causes: &[Cause], risk: f64) -> Judgement {
    let by_speed = split(jobs, |job| job.step, STEP_WIDTH);
    let bands = by_speed
        .into_iter()
        .flat_map(|jobs| split(jobs, |job| job.round_trip, ROUND_TRIP_WIDTH))
        .collect_vec();
    Judgement::of(causes, |cause| aligned(&bands, cause), risk)
}

fn is_short_round_trip_over_tcp(record: &Record) -> bool {
    record.scenario == "pingpong" && record.provider == "tcp" && record.bytes <= SHORT_BYTES
}

/// The old costs and the new ones of such a round trip, each less what the old library would have taken in its job.
fn beyond_socket(jobs: &[SteadyJob], cause: Cause) -> [Vec<f64>; 2] {
    let side = |is_new: bool| {
        let jobs = jobs.iter().filter(move |job| job.is_new == is_new);
        jobs.filter_map(|job| Some((job, job.socket_ns? / 1e3)))
    };
    let slowness = |job: &SteadyJob| cause.slowness(job).exp();
    let own_times =
        side(false).map(|(job, socket_us)| (job.cost.exp() - socket_us) / slowness(job));
    let own_us = quantile(&mut own_times.collect_vec(), 0.5).max(0.0);
    [false, true].map(|is_new| {
        let excess = |(job, socket_us): (&SteadyJob, f64)| {
            job.cost - (socket_us + own_us * slowness(job)).ln()
        };
        side(is_new).map(excess).collect()
    })
}

/// The cost of the figure on threads that stands for this one.
fn cost_on_threads(record: &Record, figures: &[&Record]) -> Option<f64> {
    let metric = match record.metric.as_str() {
        "raw_exact" | "raw_wildcard" => "strategy",
        metric => metric.trim_start_matches("raw_"),
    };
    let is_twin = |twin: &&&Record| {
        twin.is_of_threads()
            && (&twin.scenario, twin.metric.as_str(), &twin.case, twin.bytes)
                == (&record.scenario, metric, &record.case, record.bytes)
    };
    Some(figures.iter().find(is_twin)?.cost())
}

/// One of the two runs, with its figures.
pub(super) struct Side<'a> {
    pub(super) results: &'a Results,
    pub(super) figures: &'a [&'a Record],
}

pub(super) fn judge(
    [before, after]: &[Side<'_>; 2],
    [old, new]: [&Record; 2],
    risk: f64,
) -> Judgement {
    let controls = [controls_of(before.results, old), controls_of(after.results, new)];
    if controls.iter().all(|controls| !controls.is_empty()) {
        let mut jobs = steady_jobs(old, controls[0], false);
        jobs.extend(steady_jobs(new, controls[1], true));
        let causes = Cause::of_figure(new, &jobs);
        let banded = by_bands(&mut jobs, causes, risk);
        if banded.verdict != Verdict::Unknown || !is_short_round_trip_over_tcp(new) {
            return banded;
        }
        let by_socket =
            Judgement::of(&[Cause::CoreSpeed], |cause| beyond_socket(&jobs, cause), risk);
        return Judgement { worsening: by_socket.worsening.or(banded.worsening), ..by_socket };
    }
    let on_threads = cost_on_threads(old, before.figures).zip(cost_on_threads(new, after.figures));
    let drift = on_threads.map_or(0.0, |(old, new)| new - old);
    let allowed = (new.cost() - old.cost()).clamp(drift.min(0.0), drift.max(0.0));
    let costs = |record: &Record, less: f64| {
        record.samples().iter().map(|sample| record.cost_of(sample.value) - less).collect_vec()
    };
    let estimate = statistics::shift(&costs(new, allowed), &costs(old, 0.0), risk);
    Judgement {
        verdict: estimate.verdict(MARGIN.ln_1p()),
        worsening: Some(new.cost() - old.cost() - allowed),
    }
}
