//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, TypedValueParser};
use clap::{ArgAction, Args, Parser, Subcommand};
use fabric_backends::{Backend, Strategy, Tuning};
use fabric_cli::typed::{Size, duration, named, word};
use pentago_engine::{Codec, Deliveries, Input, Schedule, Settings};
use pentago_files::Level;
use pentago_game::{Isa, Kernel, Section};

use crate::exit::{Exit, Outcome};

/// Solves the board game pentago, on one machine or across a cluster.
///
/// Exit status: 0 done, 1 a failure, 2 a wrong call or input, 75 a clean stop that --resume continues.
#[derive(Parser)]
#[command(name = "pentago")]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Solve a section and every section that it depends on
    ///
    /// For each slice (number of stones) this writes counts-N.npy and sparse-N.npy, and for saved
    /// slices slice-N.pentago and its index. Under mpirun, mpiexec or srun the program joins that job.
    /// SIGINT, SIGTERM, SIGUSR1 and SIGALRM stop it, and keep the last checkpoint.
    #[command(
        args_override_self = true,
        after_help = "Examples:
  pentago solve 81182222 --dir out
  pentago solve 61166116 --save -1 --backend ucx --ranks 4
  srun --mpi=pmix pentago solve 44444444 --memory 3G --resume"
    )]
    Solve(Box<Solve>),
    /// Work out what a solve would take, slice by slice, without solving
    #[command(after_help = "Example:
  pentago plan 00000000 --ranks 16384 --threads 8 --memory 8G --save 18")]
    Plan(Plan),
    /// Draw a board, and give its value and that of every move, the best first
    ///
    /// A value is 1 for a win, 0 for a tie and -1 for a loss, with perfect play, for the player who is
    /// to place or to turn. That of a move is for the player who makes it. From 16 stones on, a board
    /// is solved on the spot unless --dir has it.
    #[command(after_help = "Examples:
  pentago query 2770840505247926250
  pentago query XO.XO. .XO..O OX..X. ..XO.O X..OX. O...X. --line
  pentago query game.txt --review
  pentago query 'place on c3, turn lower left clockwise, place on d4' --dir out")]
    Query(Query),
    /// Print how many positions each side wins in a solve's folder, slice by slice
    Counts {
        /// The folder of a solve, or of the published counts
        dir: PathBuf,
    },
    /// Check a solve's slice files, counts and samples against each other and against a forward search
    Verify {
        /// The folder of a solve
        dir: PathBuf,
        /// Also compare with all that this folder has in common: another solve, or the published counts
        #[arg(long, value_name = "FOLDER")]
        against: Option<PathBuf>,
    },
    /// Turn the traces of `solve --trace` into report.html, and trace.json for Perfetto
    Report {
        /// The folder of the solve
        dir: PathBuf,
    },
    /// Print a script that completes this program's arguments
    Completions {
        /// The shell to complete in
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct Query {
    /// A board's number, a 6 × 6 diagram of X, O and dots, a list of moves, a link of perfect-pentago.net, several boards, files with
    /// those or with earlier answers, or - for the standard input. An m after a number or a diagram means that the stone is placed and
    /// the turn is still to come
    #[arg(required = true, num_args = 1..)]
    pub(crate) board: Vec<String>,
    /// The folder of a solve, this program's or the original's
    #[arg(short, long)]
    pub(crate) dir: Option<PathBuf>,
    /// Also print a line of best play, to the end of the game
    #[arg(long)]
    pub(crate) line: bool,
    /// Judge every move of a game, and name the one that lost it
    #[arg(long, conflicts_with = "line")]
    pub(crate) review: bool,
    /// Threads that solve a board [default: all cores]
    #[arg(short, long, value_name = "N")]
    pub(crate) threads: Option<NonZeroUsize>,
    /// Print a line of JSON for each board
    #[arg(long)]
    pub(crate) json: bool,
}

/// What `solve` and `plan` have in common.
#[derive(Args)]
pub(crate) struct Work {
    /// Eight digits: the black and the white stones of each quadrant. 00000000 is the whole game
    #[arg(required = true, num_args = 1.., value_name = "SECTION")]
    section: Vec<String>,

    /// Save the slices with N stones or fewer; -1 saves none [default: the root's and the next]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true, help_heading = "Results")]
    #[arg(value_parser = clap::value_parser!(i32).range(-1..))]
    save: Option<i32>,
    /// Compression of saved slices: 0 to 9 is zlib, 20 to 29 is xz, which is smaller and far slower
    #[arg(long, default_value_t, help_heading = "Results")]
    level: Level,
    /// Random nodes of each section to record in sparse-N.npy
    #[arg(long, value_name = "N", default_value_t = 256, help_heading = "Results")]
    samples: usize,
    /// Make this slice the last one computed. Unless it is saved, it is kept as a checkpoint
    #[arg(long, value_name = "SLICE", help_heading = "Results")]
    stop_after: Option<usize>,

    /// Threads of each rank, all of which compute [default: the rank's share of the cores here]
    #[arg(short, long, value_name = "N", help_heading = "Machine")]
    pub(crate) threads: Option<usize>,
    /// Memory of each rank, such as 3G or 1.5GB, where G is 2^30 [default: its share of what is free here]
    #[arg(short, long, value_name = "SIZE", value_parser = memory_bytes, help_heading = "Machine")]
    pub(crate) memory: Option<u64>,

    /// Deal work to ranks by planes, which sends least, or by lines, as the original solver does
    #[arg(long, default_value_t, value_parser = named::<Schedule>(), help_heading = "Method")]
    schedule: Schedule,
    /// Deal work to the ranks in another order
    #[arg(
        long,
        value_name = "KEY",
        default_value_t = 0,
        allow_negative_numbers = true,
        help_heading = "Method"
    )]
    randomize: i128,
    /// How blocks are compressed in memory
    #[arg(long, default_value_t, value_parser = named::<Codec>(), help_heading = "Method")]
    codec: Codec,
    /// How a rank's output travels to another
    #[arg(long, default_value_t, value_parser = named::<Deliveries>(), help_heading = "Method")]
    deliveries: Deliveries,
    /// How a rank reads another's blocks: by a request that the owner answers, or by a get from its memory
    #[arg(long, default_value_t, value_parser = named::<Input>(), help_heading = "Method")]
    input: Input,
}

impl Work {
    /// The settings, but for threads and memory.
    pub(crate) fn settings(&self) -> Outcome<Settings> {
        let typed = self.section.join(" ");
        let root = typed.parse::<Section>();
        let root = root.map_err(|cause| {
            Exit::wrong(format!("`{}` is no section: {cause}", typed.escape_debug()))
        })?;
        let mut settings = Settings::new(root, format!("pentago-{root}").into());
        settings.save = self.save.map_or(settings.save, |save| save.try_into().ok());
        settings.level = self.level;
        settings.samples = self.samples;
        settings.stop_after = self.stop_after;
        settings.schedule = self.schedule;
        settings.key = self.randomize as u64;
        settings.codec = self.codec;
        settings.deliveries = self.deliveries;
        settings.input = self.input;
        Ok(settings)
    }
}

#[derive(Args)]
pub(crate) struct Plan {
    #[command(flatten)]
    pub(crate) work: Work,
    /// The ranks of the job [default: the fewest that fit --memory, or else 1]
    #[arg(long, value_name = "N", help_heading = "Machine")]
    pub(crate) ranks: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Solve {
    /// The folder for results, which must hold none unless it is resumed [default: pentago-SECTION]
    #[arg(short, long, help_heading = "Results")]
    pub(crate) dir: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) work: Work,

    /// Ranks to start on this machine. Under a launcher, it must be the launcher's number
    #[arg(long, value_name = "N", help_heading = "Machine")]
    pub(crate) ranks: Option<u32>,
    /// The kernel's instruction set [default: the best that the processor has]
    #[arg(long, value_name = "ISA", help_heading = "Machine")]
    #[arg(value_parser = named::<Isa>().try_map(|isa| Kernel::new(isa).ok_or("this processor lacks it")))]
    pub(crate) kernel: Option<Kernel>,

    /// Go on from the folder's last checkpoint or saved slice, on any ranks, or start if it has none
    #[arg(long, help_heading = "Stopping and going on")]
    pub(crate) resume: bool,
    /// Write a checkpoint at the first end of a slice after this long; 0 is after every slice
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration, help_heading = "Stopping and going on")]
    pub(crate) checkpoint_every: Duration,
    /// Write a checkpoint and exit 75 before this long has passed [default: the end of the Slurm or Flux job]
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = "Stopping and going on")]
    pub(crate) time_limit: Option<Duration>,
    /// Go on below the slice in this file, which is not written again
    #[arg(long, value_name = "FILE", help_heading = "Stopping and going on")]
    pub(crate) restart: Option<PathBuf>,

    /// auto, local (threads of one process), shm (processes of one node), mpi, ofi (libfabric), ucx, or sim (a simulation). A fabric needs its cargo feature
    #[arg(long, default_value_t, help_heading = "Fabric")]
    pub(crate) backend: Backend,
    /// shm, tcp, or one of the fabric library's own names [default: shm on one node, else the best]
    #[arg(long, value_parser = word, help_heading = "Fabric")]
    pub(crate) provider: Option<String>,
    /// How unexpected messages are received [default: announce]
    #[arg(long, value_name = "STRATEGY", value_parser = named::<Strategy>(), help_heading = "Fabric")]
    pub(crate) receive: Option<Strategy>,
    /// Take the back end, provider and strategy from the results.json of `fabric-bench compare`
    #[arg(long, value_name = "FILE", value_parser = |path: &str| Tuning::read(path.as_ref()), help_heading = "Fabric")]
    pub(crate) tuning: Option<Tuning>,
    /// End the job when a rank has been frozen or cut off for this long, or `never`. FABRIC_PEER_TIMEOUT overrules it
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration_or_never, help_heading = "Fabric")]
    pub(crate) peer_timeout: Duration,
    /// When a rank is lost, go on with the others from the last checkpoint, if their memory allows
    #[arg(long, help_heading = "Fabric")]
    pub(crate) outlive_ranks: bool,
    /// Check every message with a CRC-32 [default: on if the job has several nodes]
    #[arg(long, value_name = "on|off", action = ArgAction::Set, hide_possible_values = true)]
    #[arg(value_parser = BoolishValueParser::new(), help_heading = "Fabric")]
    pub(crate) checksums: Option<bool>,

    /// Record what every thread does, for `pentago report`
    #[arg(long, help_heading = "Watching")]
    pub(crate) trace: bool,
    /// Add each rank's times to the summary
    #[arg(long, help_heading = "Watching")]
    pub(crate) per_rank_times: bool,
    /// Have each rank R write log-R, rather than rank 0 alone write log
    #[arg(long, help_heading = "Watching")]
    pub(crate) log_all: bool,

    /// The most lines of a rank that may be waiting for input from others [default: as memory allows]
    #[arg(long, value_name = "N", help_heading = "Method")]
    pub(crate) gather_limit: Option<usize>,
    /// The most lines of a rank that may be holding such input [default: as memory allows]
    #[arg(long, value_name = "N", help_heading = "Method")]
    pub(crate) line_limit: Option<usize>,
    /// As in the original solver, this can only be 8
    #[arg(short = 'b', long = "block-size", value_name = "8", help_heading = "Method")]
    #[arg(value_parser = |size: &str| (size.trim() == "8").then_some(()).ok_or("the block size can only be 8"))]
    _block_size: Option<()>,
    #[arg(long = "meaningless", hide = true, value_name = "N", value_parser = test_hook)]
    _meaningless: Option<()>,
    #[arg(long = "test", hide = true, value_name = "NAME", value_parser = test_hook)]
    _test: Option<()>,
}

fn duration_or_never(text: &str) -> Result<Duration, String> {
    if text.trim().eq_ignore_ascii_case("never") { Ok(Duration::MAX) } else { duration(text) }
}

/// As in the original solver and in Slurm, every unit is a power of two.
fn memory_bytes(text: &str) -> Result<u64, &'static str> {
    let size = Size::read(text).filter(|size| size.has_prefix());
    size.map(Size::binary_bytes)
        .ok_or("a size is a number and one of the units K, M, G and T, such as 3G or 1.5GB")
}

fn test_hook(_: &str) -> Result<(), &'static str> {
    Err("this flag is a hook of the original solver's own tests, and has no meaning here")
}
