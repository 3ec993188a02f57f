//! The starter's line to each rank that it has started.
//!
//! The starter is the process that was run with a number of ranks, and that runs copies of itself. It serves PMI to
//! them, and so also learns who has joined the job and who has left it. Ranks on MPI get their addresses from `mpirun`,
//! which does not say what became of them. They call the starter on a socket of its own, only to report in and out.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::directory::Joined;
use crate::environment::STARTER_VARIABLE;
use crate::pmi::{Client, STARTER_SPACE, word};
use crate::{Job, Place};

/// How far a rank has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Started,
    Joined,
    /// It has said that it is done, for good or ill. Any error is its own to print.
    Left,
}

/// What the starter knows of its job.
pub(crate) struct Roll {
    pub(crate) stages: Vec<Stage>,
    /// The first rank that failed, or that hung up before it had left.
    pub(crate) first_casualty: Option<u32>,
    /// By rank, whether it has closed its ports in good order.
    pub(crate) has_closed: Vec<bool>,
    /// Whether some rank has failed by an error of its own.
    pub(crate) has_own_error: bool,
    /// The ranks that wait in a barrier.
    pub(crate) waiting: usize,
    pub(crate) barriers: u64,
    values: HashMap<String, String>,
}

/// The PMI server of one job.
pub(crate) struct Server {
    roll: Mutex<Roll>,
    barrier_ended: Condvar,
    /// Whether something ends the job if a rank fails. Otherwise a barrier must.
    is_supervised: bool,
}

impl Server {
    pub(crate) fn new(ranks: u32) -> Self {
        let roll = Roll {
            stages: vec![Stage::Started; ranks as usize],
            first_casualty: None,
            has_closed: vec![false; ranks as usize],
            has_own_error: false,
            waiting: 0,
            barriers: 0,
            values: HashMap::new(),
        };
        Self { roll: Mutex::new(roll), barrier_ended: Condvar::new(), is_supervised: true }
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn unsupervised(ranks: u32) -> Self {
        Self { is_supervised: false, ..Self::new(ranks) }
    }

    fn note_casualty(&self, roll: &mut Roll, rank: u32) {
        roll.first_casualty.get_or_insert(rank);
        self.barrier_ended.notify_all();
    }

    pub(crate) fn roll(&self) -> MutexGuard<'_, Roll> {
        crate::lock(&self.roll)
    }

    /// Returns the rank whose failure has ended the wait, if one has.
    fn barrier(&self, mut roll: MutexGuard<'_, Roll>) -> Option<u32> {
        let number = roll.barriers;
        roll.waiting += 1;
        if roll.waiting == roll.stages.len() {
            roll.waiting = 0;
            roll.barriers += 1;
            self.barrier_ended.notify_all();
        }
        let ended = self.barrier_ended.wait_while(roll, |roll| {
            roll.barriers == number && (self.is_supervised || roll.first_casualty.is_none())
        });
        let roll = ended.unwrap_or_else(PoisonError::into_inner);
        roll.first_casualty.filter(|_| roll.barriers == number)
    }

    fn answer(&self, rank: u32, line: &str) -> String {
        let field = |key| word(line, key).unwrap_or_default();
        let mut roll = self.roll();
        match field("cmd") {
            "init" => roll.stages[rank as usize] = Stage::Joined,
            "get_my_kvsname" => return format!("rc=0 kvsname={STARTER_SPACE}"),
            "put" => _ = roll.values.insert(field("key").into(), field("value").into()),
            "get" => {
                let value = roll.values.get(field("key"));
                return value.map_or("rc=-1".into(), |value| format!("rc=0 value={value}"));
            }
            "barrier_in" => {
                if let Some(rank) = self.barrier(roll) {
                    return format!("rc=-1 failed_rank={rank}");
                }
            }
            "finalize" => {
                roll.stages[rank as usize] = Stage::Left;
                roll.has_closed[rank as usize] = true;
            }
            "failed" => {
                roll.has_own_error |= field("own") == "1";
                roll.stages[rank as usize] = Stage::Left;
                self.note_casualty(&mut roll, rank);
            }
            _ => {}
        }
        "rc=0".into()
    }

    /// Answers one rank, as far as [`Client`] asks, until it hangs up.
    pub(crate) fn serve(&self, rank: u32, mut socket: BufReader<UnixStream>) {
        let mut line = String::new();
        while socket.read_line(&mut line).is_ok_and(|len| len > 0) {
            let reply = self.answer(rank, &line) + "\n";
            _ = socket.get_mut().write_all(reply.as_bytes());
            line.clear();
        }
        let mut roll = self.roll();
        if roll.stages[rank as usize] != Stage::Left {
            self.note_casualty(&mut roll, rank);
        }
    }

    /// Serves a rank that has called, and that first says which it is.
    pub(crate) fn serve_caller(&self, socket: UnixStream) {
        let mut socket = BufReader::new(socket);
        let mut line = String::new();
        let ranks = self.roll().stages.len();
        if socket.read_line(&mut line).is_ok()
            && let Ok(rank) = line.trim().parse::<u32>()
            && (rank as usize) < ranks
        {
            self.serve(rank, socket);
        }
    }
}

/// Reports in to the starter that ran `mpirun` for this rank, if there is one. The job serves only to leave.
pub fn report_to_starter(place: Place) -> Option<Job> {
    let mut socket = UnixStream::connect(std::env::var_os(STARTER_VARIABLE)?).ok()?;
    socket.write_all(format!("{}\n", place.rank).as_bytes()).ok()?;
    let client = Client::new(socket, place.rank).ok()?;
    Some(Job::until_exit(Joined::new(place, client)))
}
