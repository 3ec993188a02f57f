//! The time that a batch system leaves the solve.
//!
//! Slurm is asked through `squeue`, for the job and for the step, since `srun --time` may be the shorter. Flux is asked
//! through `flux job timeleft`. A limit can be changed while the job runs, so the question is repeated.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::mpsc::{TryRecvError, channel};
use std::time::{Duration, Instant, SystemTime};

use fabric_backends::{AnyPort, Error, Transport};

/// A busy Slurm may not answer. The solve then starts with what the environment says.
const PATIENCE: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_secs(300);
/// Flux's answer for a job with no limit is the largest `u32`.
const NO_LIMIT: Duration = Duration::from_secs(u32::MAX as u64);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().into())
}

/// Whether some batch system has started this process.
pub(crate) fn is_in_a_job() -> bool {
    let ids = [
        "SLURM_JOB_ID",
        "FLUX_JOB_ID",
        "FLUX_URI",
        "PBS_JOBID",
        "LSB_JOBID",
        "COBALT_JOBID",
        "SGE_TASK_ID",
    ];
    ids.into_iter().any(|id| variable(id).is_some())
}

fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// A time as `squeue` prints it, which leaves out the hours when there are none.
fn slurm_time(text: &str) -> Option<Duration> {
    let read = fabric_cli::typed::duration;
    read(text).or_else(|_| read(&format!("0:{text}"))).ok()
}

/// The end of the Slurm job as it stood at its launch.
fn left_by_environment() -> Option<Duration> {
    let end = Duration::from_secs(variable("SLURM_JOB_END_TIME")?.parse().ok()?);
    Some(end.saturating_sub(SystemTime::UNIX_EPOCH.elapsed().ok()?))
}

fn left_in_slurm_job() -> Option<Duration> {
    let job = variable("SLURM_JOB_ID")?;
    slurm_time(&output_of("squeue", &["--noheader", "--format=%L", &format!("--job={job}")])?)
}

fn left_in_slurm_step() -> Option<Duration> {
    let step = format!("--steps={}.{}", variable("SLURM_JOB_ID")?, variable("SLURM_STEP_ID")?);
    let times = output_of("squeue", &["--noheader", "--format=%l %M", &step])?;
    let (limit, used) = times.split_once(' ')?;
    Some(slurm_time(limit)?.saturating_sub(slurm_time(used)?))
}

fn left_in_flux_job() -> Option<Duration> {
    variable("FLUX_JOB_ID").or(variable("FLUX_URI"))?;
    let seconds = output_of("flux", &["job", "timeleft"])?.parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok().filter(|&left| left < NO_LIMIT)
}

/// The least time that any batch system around this process says is left. `job` stands in for Slurm's answer.
fn ask(job: Option<Duration>) -> Option<Duration> {
    [left_in_slurm_job().or(job), left_in_slurm_step(), left_in_flux_job()]
        .into_iter()
        .flatten()
        .min()
}

/// The time that is left now. From then on, `extension_seconds` is how far the limit has moved. The port, whose phase
/// has ended, is polled meanwhile, so that this rank is not taken for lost.
pub(crate) fn follow_limit(
    port: &mut AnyPort,
    extension_seconds: Arc<AtomicI64>,
) -> Result<Option<Duration>, Error> {
    if !is_in_a_job() || port.info().is_simulated {
        return Ok(left_by_environment());
    }
    let (sender, first_answer) = channel();
    let follow = move || {
        let first = ask(left_by_environment());
        let asked = Instant::now();
        let Some(first) = sender.send(first).ok().and(first) else { return };
        loop {
            std::thread::sleep(ASK_EVERY);
            // An answer that leaves out the job's own limit would mislead.
            if let Some(left) =
                left_in_slurm_job().or_else(left_in_flux_job).and_then(|job| ask(Some(job)))
            {
                let moved = (asked.elapsed() + left).as_secs() as i64 - first.as_secs() as i64;
                extension_seconds.store(moved, Ordering::Relaxed);
            }
        }
    };
    _ = std::thread::Builder::new().spawn(follow);
    let start = Instant::now();
    loop {
        match first_answer.try_recv() {
            Ok(left) => return Ok(left),
            Err(TryRecvError::Empty) if start.elapsed() < PATIENCE => {
                port.poll(Some(Duration::from_millis(2)))?
            }
            Err(_) => return Ok(left_by_environment()),
        };
    }
}
