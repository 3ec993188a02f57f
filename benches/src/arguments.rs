//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, value_parser};
use fabric_backends::{Backend, Strategy};
use fabric_cli::typed::{Size, duration, named, word};
use strum::VariantNames;

use crate::everyday::Call;

/// Measures what wildcard receives, connections, threads and registration cost on each fabric.
///
/// A scenario joins the job of mpirun, mpiexec or srun, or starts its own ranks on this machine.
/// Exit status: 0 done, 1 a failure, 2 a wrong call.
#[derive(Parser)]
#[command(name = "fabric-bench")]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List this build's back ends, providers and strategies, and say what `auto` would choose
    Info {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Compare the back ends over many jobs, and write report.html, results.json and results.csv
    Compare(Compare),
    /// Compare two results.json, and exit 1 if a figure has become worse or a case is lost
    Diff(Diff),
    /// Measure the links between nodes, name the slow ones, and exit 1 if there is one
    Links(Links),
    /// See how often this machine's noise misleads the verdicts of compare
    Calibrate(Calibrate),
    /// Sends, calls and collectives from 8 B to 64 MB, against a plain MPI program on this machine
    Everyday(Everyday),
    /// One of our jobs in `everyday`
    #[command(hide = true)]
    EverydayJob(EverydayJob),
    /// Print the name of this machine, for `compare`
    #[command(hide = true)]
    Host,
    #[command(flatten)]
    Scenario(Scenario),
    /// Print a script that completes this program's arguments
    Completions {
        /// The shell to complete in
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub(crate) enum Scenario {
    /// The first screen of a comparison in one job: wildcard cost, round trip, bandwidth and message rate
    Summary(Job),
    /// Round trip of a request and its response, from 8 B to 4 MiB
    Pingpong(Job),
    /// Bandwidth of deliveries, one way and both ways, from 8 B to 4 MiB
    Stream(Job),
    /// When a message arrives if its sender then computes
    Overlap(Job),
    /// What a receive strategy costs over exactly pre-posted receives
    Wildcard(Job),
    /// What a wildcard receive costs as idle receives grow to 16,384
    Queues(Job),
    /// What set-up costs a rank, in time and memory, as its peers grow to 64
    Hub(Job),
    /// Start-up, and first contact against later contact
    Connect(Connect),
    /// Small messages a second, as peers grow
    Rate(Job),
    /// Whether disjoint pairs slow each other
    Pairs(Job),
    /// A hash shuffle of acknowledged 128 KB buffers, by threads
    Shuffle(Job),
    /// Sparse exchange with unknown neighbours, against MPI_Put
    Exchange(Job),
    /// A registered pool against fresh buffers
    Register(Job),
    /// Ways for a worker to reach the transport's thread, and what that thread costs
    Wakeup(Job),
    /// The solver's mix of messages at 70% of the raw library's bandwidth
    Pentago(Pentago),
    /// Increments of random bins through a mailbox, against MPI batched by hand
    Histogram(Job),
    /// Reads of random bins through a lookup, against MPI batched by hand
    Gather(Job),
    /// The time of a collective, against MPI's own
    Collective(Collective),
    /// Latency and bandwidth of puts, gets and atomic accesses to a peer's memory
    Rma(Job),
    /// A typed call, against the same as a plain request
    Typed(Job),
    /// Awaited calls, against the same calls by polling
    Futures(Job),
    /// Print how remote memory is reached
    #[command(hide = true)]
    Describe(Job),
}

#[derive(Args)]
pub(crate) struct Job {
    /// auto, local, shm, mpi, ofi or ucx
    #[arg(long, default_value_t)]
    pub(crate) backend: Backend,
    /// shm, tcp, or one of the fabric library's own names
    #[arg(long, value_parser = word)]
    pub(crate) provider: Option<String>,
    /// How unexpected messages are received. `fabric-bench info` says which provider has which strategy.
    /// `wildcard` also takes `all`, and then compares them
    #[arg(long, value_name = "STRATEGY", value_parser = receive)]
    receive: Option<Receive>,
    /// Ranks to start on this machine [default: what the scenario needs]
    #[arg(long, value_name = "N")]
    pub(crate) ranks: Option<u32>,
    /// Threads a rank: those that shuffle, or the busy workers of wakeup and pentago
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=256))]
    pub(crate) threads: u32,
    /// Measure this size of message only, such as 8 or 256KiB. K and KB are 1,000 bytes, and KiB is 1,024
    #[arg(long, value_name = "SIZE", value_parser = message_size)]
    pub(crate) bytes: Option<Size>,
    /// Measure many more sizes in pingpong and stream, among them those just past each switch of protocol
    #[arg(long, conflicts_with = "bytes")]
    pub(crate) sweep: bool,
    /// Give each port a progress thread. The raw library is then not measured
    #[arg(long)]
    pub(crate) progress_thread: bool,
    /// Take fewer and shorter repeats
    #[arg(long)]
    pub(crate) quick: bool,
    /// Print one JSON object a figure
    #[arg(long)]
    pub(crate) json: bool,
    /// Add this cost, such as 5us, to each match of wildcard or each first contact of connect, to see
    /// that the scenario finds it
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) plant: Option<Duration>,
    /// A metric, and the socket on which criterion asks for runs of it
    #[arg(long, hide = true, num_args = 2)]
    pub(crate) driven: Vec<String>,
    /// Have wildcard measure only its first point
    #[arg(long, hide = true)]
    pub(crate) plain: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Receive {
    By(Strategy),
    All,
}

impl Job {
    pub(crate) fn strategy(&self) -> Option<Strategy> {
        if let Some(Receive::By(strategy)) = self.receive { Some(strategy) } else { None }
    }

    pub(crate) fn wants_all_strategies(&self) -> bool {
        self.receive == Some(Receive::All)
    }
}

fn receive(text: &str) -> Result<Receive, String> {
    match text.trim().to_lowercase().replace('_', "-").as_str() {
        "all" => Ok(Receive::All),
        name => name
            .parse()
            .map(Receive::By)
            .map_err(|_| format!("possible values: {}, all", Strategy::VARIANTS.join(", "))),
    }
}

#[derive(Args)]
pub(crate) struct Connect {
    #[command(flatten)]
    pub(crate) job: Job,
    /// Who talks to whom: one pair while the other ranks sleep, the ranks before and after in a ring, every rank to every other, or a root that changes
    /// sending 32 KB to every other rank. A job has only one first contact, so each needs its own
    #[arg(long, default_value = "all-to-all", value_parser = named::<Pattern>())]
    pub(crate) pattern: Pattern,
    /// Connect ahead of time
    #[arg(long)]
    pub(crate) ahead: bool,
    /// Use the library directly
    #[arg(long, conflicts_with = "ahead")]
    pub(crate) raw: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Pattern {
    Pair,
    #[strum(to_string = "neighbours", serialize = "neighbors")]
    Neighbours,
    #[strum(to_string = "all-to-all", serialize = "alltoall")]
    AllToAll,
    #[strum(to_string = "fan-out", serialize = "fanout")]
    FanOut,
}

#[derive(Args)]
pub(crate) struct Pentago {
    #[command(flatten)]
    pub(crate) job: Job,
    /// How a block is read: by a request that its owner answers, or by a get from the owner's memory
    #[arg(long, default_value = "request", value_parser = named::<Input>())]
    pub(crate) input: Input,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Input {
    Request,
    Get,
}

#[derive(Args)]
pub(crate) struct Collective {
    #[command(flatten)]
    pub(crate) job: Job,
    /// The collective. --bytes is the size of a rank's whole buffer
    #[arg(long, default_value = "allreduce", value_parser = named::<Operation>())]
    pub(crate) op: Operation,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Operation {
    Barrier,
    #[strum(to_string = "allreduce", serialize = "all-reduce")]
    AllReduce,
    #[strum(to_string = "broadcast", serialize = "bcast")]
    Broadcast,
    #[strum(to_string = "allgather", serialize = "all-gather")]
    AllGather,
    #[strum(to_string = "alltoall", serialize = "all-to-all")]
    AllToAll,
}

impl Operation {
    /// Whether a rank's buffer has a part for each rank.
    pub(crate) fn divides(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll)
    }
}

#[derive(Args)]
pub(crate) struct FabricChoice {
    /// auto, local, shm, mpi, ofi or ucx
    #[arg(long, default_value_t)]
    pub(crate) backend: Backend,
    /// shm, tcp, or one of the fabric library's own names. MPI's program uses TCP if this does, and else shared memory
    #[arg(long, value_parser = word)]
    pub(crate) provider: Option<String>,
    /// Ranks to start on this machine
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(2..=4096))]
    pub(crate) ranks: u32,
}

impl FabricChoice {
    /// The same on a command line.
    pub(crate) fn flags(&self) -> impl Iterator<Item = String> {
        let provider = self.provider.as_ref().map(|name| format!("--provider={name}"));
        [format!("--backend={}", self.backend), format!("--ranks={}", self.ranks)]
            .into_iter()
            .chain(provider)
    }
}

#[derive(Args)]
pub(crate) struct Everyday {
    #[command(flatten)]
    pub(crate) fabric: FabricChoice,
    /// Measure this size only, such as 8 or 256KiB. In all_gather and all_to_all it is that of one part
    #[arg(long, value_name = "SIZE", value_parser = message_size)]
    pub(crate) bytes: Option<Size>,
    /// Measure these calls only, such as broadcast,all_reduce
    #[arg(long, value_name = "CALLS", value_delimiter = ',', value_parser = call)]
    pub(crate) calls: Vec<Call>,
    /// Compare with the MPI of this compiler, whose launcher has `mpirun` in its name instead. It can be given several
    /// times [default: mpicc.openmpi and mpicc.mpich, or else mpicc]
    #[arg(long, value_name = "PROGRAM")]
    pub(crate) mpicc: Vec<PathBuf>,
    /// The jobs of each program [default: 7, and 3 with --quick]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=200))]
    pub(crate) rounds: Option<u32>,
    /// Measure 7 sizes rather than 18, in fewer rounds
    #[arg(long)]
    pub(crate) quick: bool,
    /// Print one JSON object a figure
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct EverydayJob {
    #[command(flatten)]
    pub(crate) fabric: FabricChoice,
    #[arg(value_parser = call)]
    pub(crate) call: Call,
    pub(crate) sizes: Vec<usize>,
}

fn call(text: &str) -> Result<Call, String> {
    let name = text.trim().to_lowercase().replace('-', "_");
    name.parse().map_err(|_| format!("possible values: {}", Call::VARIANTS.join(", ")))
}

#[derive(Args)]
pub(crate) struct Links {
    /// auto, local, shm, mpi, ofi or ucx
    #[arg(long, default_value_t)]
    pub(crate) backend: Backend,
    /// shm, tcp, or one of the fabric library's own names
    #[arg(long, value_parser = word)]
    pub(crate) provider: Option<String>,
    /// Ranks to start on this machine. In a job of one node, each rank counts as a node
    #[arg(long, value_name = "N")]
    pub(crate) ranks: Option<u32>,
    /// The most rounds of disjoint pairs. A job with more nodes than this is sampled
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    pub(crate) rounds: u32,
    /// The message that measures bandwidth
    #[arg(long, value_name = "SIZE", default_value = "4MB", value_parser = message_size)]
    pub(crate) bytes: Size,
    /// A link is slow if it takes so many times as long as is typical
    #[arg(long, value_name = "X", default_value_t = 2.0, value_parser = factor)]
    pub(crate) factor: f64,
    /// Print one JSON object, with every link
    #[arg(long)]
    pub(crate) json: bool,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|&factor| factor > 1.0)
        .ok_or("it is a number above 1, such as 1.5")
}

#[derive(Args)]
pub(crate) struct Diff {
    /// The results before a change, or their folder
    pub(crate) old: PathBuf,
    /// The results after it, or their folder
    pub(crate) new: PathBuf,
    /// Do not fail for a case that the new results have not run, as after --only or --quick
    #[arg(long)]
    pub(crate) allow_unrun: bool,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Compare {
    /// The folder for the report and the results. Results that are there already are merged in
    #[arg(long, value_name = "DIR")]
    pub(crate) out: PathBuf,
    /// Measure only the report's first screen, in under three minutes
    #[arg(long)]
    pub(crate) quick: bool,
    /// Run these scenarios only, such as pingpong,stream
    #[arg(long, value_name = "SCENARIOS", value_delimiter = ',', value_parser = scenario)]
    pub(crate) only: Vec<String>,
    /// Start each case through this command, such as 'srun -N64', rather than on this machine
    #[arg(long, value_name = "COMMAND")]
    pub(crate) launcher: Option<String>,
    /// Stop after this long. The most telling cases come first [default: 20m, and 170s with --quick]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) budget: Option<Duration>,
    /// The most jobs of one case. A verdict needs 8
    #[arg(long, value_name = "N", default_value_t = MOST_JOBS, value_parser = value_parser!(u32).range(1..=200))]
    pub(crate) jobs: u32,
    /// Give up on a case after this long
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = duration)]
    pub(crate) timeout: Duration,
}

/// The usual limit on the jobs of one case.
pub(crate) const MOST_JOBS: u32 = 40;

#[derive(Args)]
pub(crate) struct Calibrate {
    /// local, shm, mpi, ofi or ucx
    #[arg(long, default_value = "local")]
    pub(crate) backend: Backend,
    /// How often to compare it with itself. It is compared half as often with itself under a planted cost of 20%
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub(crate) tries: u32,
    /// Stop after this long, and count the tries that have ended
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    pub(crate) budget: Duration,
}

fn scenario(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_lowercase())
        .filter(|name| Scenario::has_subcommand(name) || name == "everyday")
        .ok_or("`fabric-bench --help` lists the scenarios")
}

fn message_size(text: &str) -> Result<Size, &'static str> {
    Size::read(text)
        .filter(|size| (1..=1 << 30).contains(&size.decimal_bytes()))
        .ok_or("a size is from 1 B to 1 GiB, written as 8, 92KB or 256KiB")
}
