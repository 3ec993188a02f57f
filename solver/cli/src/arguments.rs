//! The command line.

use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use fabric_backends::{Backend, Strategy, Tuning};
use pentago_engine::{Codec, Deliveries, Schedule};
use pentago_files::Level;
use pentago_game::{Isa, Kernel};

/// Solves the board game pentago, on one machine or across a cluster.
///
/// Exit status: 0 done, 1 a failure, 2 a wrong call or input.
#[derive(Parser)]
#[command(version)]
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
    #[command(after_help = "Examples:
  pentago solve 81182222 --dir out
  pentago solve 61166116 --save -1 --backend ucx --ranks 4
  srun --mpi=pmix pentago solve 44444444 --memory 3G")]
    Solve(Solve),
}

#[derive(Args)]
pub(crate) struct Solve {
    /// Eight digits: the black and the white stones of each quadrant. 00000000 is the whole game
    #[arg(required = true, num_args = 1.., value_name = "SECTION")]
    pub(crate) section: Vec<String>,

    /// The folder for results, which must not hold any yet [default: pentago-SECTION]
    #[arg(short, long, help_heading = "Results")]
    pub(crate) dir: Option<PathBuf>,
    /// Save the slices with N stones or fewer; -1 saves none [default: the root's and the next]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true, help_heading = "Results")]
    #[arg(value_parser = clap::value_parser!(i32).range(-1..))]
    pub(crate) save: Option<i32>,
    /// Compression of saved slices: 0 to 9 is zlib, 20 to 29 is xz, which is smaller and far slower
    #[arg(long, default_value_t, help_heading = "Results")]
    pub(crate) level: Level,
    /// Random nodes of each section to record in sparse-N.npy
    #[arg(long, value_name = "N", default_value_t = 256, help_heading = "Results")]
    pub(crate) samples: usize,
    /// Go on below the slice in this file, which is not written again
    #[arg(long, value_name = "FILE", help_heading = "Results")]
    pub(crate) restart: Option<PathBuf>,
    /// Make this slice the last one computed
    #[arg(long, value_name = "SLICE", help_heading = "Results")]
    pub(crate) stop_after: Option<usize>,

    /// Ranks to start on this machine. Under a launcher, it must be the launcher's number
    #[arg(long, value_name = "N", help_heading = "Machine")]
    pub(crate) ranks: Option<u32>,
    /// Threads of each rank, all of which compute [default: the rank's share of the cores]
    #[arg(short, long, value_name = "N", help_heading = "Machine")]
    pub(crate) threads: Option<usize>,
    /// Memory of each rank, such as 3G or 1.5GB, where G is 2^30 [default: its share of what is free]
    #[arg(short, long, value_name = "SIZE", value_parser = memory_bytes, help_heading = "Machine")]
    pub(crate) memory: Option<u64>,
    /// The kernel's instruction set [default: the best that the processor has]
    #[arg(long, value_name = "ISA", ignore_case = true, help_heading = "Machine")]
    #[arg(value_parser = named::<Isa>().try_map(|isa| Kernel::new(isa).ok_or("this processor lacks it")))]
    pub(crate) kernel: Option<Kernel>,

    /// auto, local (threads of one process), mpi, ofi (libfabric) or ucx. A fabric needs its cargo feature
    #[arg(long, default_value_t, help_heading = "Fabric")]
    pub(crate) backend: Backend,
    /// shm, tcp, or one of the fabric library's own names [default: shm on one node, else the best]
    #[arg(long, value_parser = word, help_heading = "Fabric")]
    pub(crate) provider: Option<String>,
    /// How unexpected messages are received [default: announce]
    #[arg(long, value_name = "STRATEGY", ignore_case = true, value_parser = named::<Strategy>(), help_heading = "Fabric")]
    pub(crate) receive: Option<Strategy>,
    /// Take the back end, provider and strategy from the results.json of `fabric-bench compare`
    #[arg(long, value_name = "FILE", value_parser = |path: &str| Tuning::read(path.as_ref()), help_heading = "Fabric")]
    pub(crate) tuning: Option<Tuning>,

    /// Deal work to ranks by planes, which sends least, or by lines, as the original solver does
    #[arg(long, default_value_t, ignore_case = true, value_parser = named::<Schedule>(), help_heading = "Method")]
    pub(crate) schedule: Schedule,
    /// Deal work to the ranks in another order
    #[arg(long, value_name = "KEY", default_value_t = 0, help_heading = "Method")]
    pub(crate) randomize: u64,
    /// How blocks are compressed in memory
    #[arg(long, default_value_t, ignore_case = true, value_parser = named::<Codec>(), help_heading = "Method")]
    pub(crate) codec: Codec,
    /// How a rank's output travels to another
    #[arg(long, default_value_t, ignore_case = true, value_parser = named::<Deliveries>(), help_heading = "Method")]
    pub(crate) deliveries: Deliveries,
}

/// Parses the name of a variant, and lists them all in the help.
fn named<T>() -> impl TypedValueParser<Value = T>
where
    T: strum::VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}

fn word(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text.trim().to_lowercase())
}

/// As in the original solver and in Slurm, every unit is a power of two, with or without `B` or `iB`.
fn memory_bytes(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["k", "m", "g", "t"].iter().position(|&known| known == unit);
    match (number.trim_end().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 => {
            Ok((number * 1024f64.powi(power as i32 + 1)) as u64)
        }
        _ => {
            Err("a size is a number and one of the units K, M, G and T, such as 3G or 1.5GB".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for typed in ["1.5G", "1.5g", "1.5 GB", "1.5GiB", " 1536M ", "1536mb", "1.5\u{a0}Gb"] {
            assert_eq!(memory_bytes(typed), Ok(3 << 29), "{typed}");
        }
        for ambiguous in ["3", "1,5G", "-1G", "G", "3 bananas", "nanG", ""] {
            assert!(memory_bytes(ambiguous).is_err(), "{ambiguous}");
        }
    }
}
