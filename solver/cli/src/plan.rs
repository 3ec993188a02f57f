//! `pentago plan`.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use fabric_cli::output;
use indicatif::HumanCount;
use pentago_engine::{Forecast, Settings, SliceForecast, memory_flag};
use serde_json::json;

use crate::arguments::Plan;
use crate::display::{counted, table, time};
use crate::exit::Outcome;

const PROGRESS_EVERY: Duration = Duration::from_secs(2);
const DISK_BYTES_A_SECOND: f64 = 10e9;

/// The figures of a slice, or of the whole solve: sums, but for the greatest memory and checkpoint.
struct Row {
    slice: Option<usize>,
    sections: u64,
    nodes: u64,
    memory_bytes: u64,
    sent_bytes: u64,
    balance: f64,
    file_bytes: [u64; 2],
    checkpoint_bytes: u64,
    seconds: f64,
}

impl Row {
    fn of(slice: Option<usize>, slices: &[SliceForecast]) -> Self {
        let each = |figure: fn(&SliceForecast) -> u64| slices.iter().map(figure);
        Self {
            slice,
            sections: each(|slice| slice.sections as u64).sum(),
            nodes: each(|slice| slice.nodes).sum(),
            memory_bytes: each(|slice| slice.memory_bytes).max().unwrap_or(0),
            sent_bytes: each(|slice| slice.sent_bytes).sum(),
            balance: slices.iter().map(|slice| slice.seconds).sum::<f64>()
                / slices.iter().map(|slice| slice.seconds / slice.balance).sum::<f64>(),
            file_bytes: [0, 1].map(|i| slices.iter().map(|slice| slice.file_bytes[i]).sum()),
            checkpoint_bytes: each(|slice| slice.checkpoint_bytes).max().unwrap_or(0),
            seconds: slices.iter().map(|slice| slice.seconds).sum(),
        }
    }

    fn json(&self) -> serde_json::Value {
        let Self {
            slice,
            sections,
            nodes,
            memory_bytes,
            sent_bytes,
            balance,
            file_bytes,
            checkpoint_bytes,
            seconds,
        } = self;
        json!({
            "slice": slice, "sections": sections, "nodes": nodes, "memory_bytes": memory_bytes, "sent_bytes": sent_bytes,
            "balance": balance, "file_bytes": file_bytes, "checkpoint_bytes": checkpoint_bytes, "seconds": seconds,
        })
    }

    fn cells(&self) -> [String; 9] {
        let size = |bytes| ByteSize(bytes).to_string();
        [
            self.slice.map_or("all".into(), |slice| slice.to_string()),
            HumanCount(self.sections).to_string(),
            HumanCount(self.nodes).to_string(),
            size(self.memory_bytes),
            size(self.sent_bytes),
            format!("{:.2}", self.balance),
            itertools::Itertools::dedup(self.file_bytes.into_iter().map(size))
                .collect::<Vec<_>>()
                .join(" to "),
            size(self.checkpoint_bytes),
            time(self.seconds),
        ]
    }
}

/// Says how long the files take to write, if a fast disk might need more than a tenth of the time in the table.
fn disk_note(all: &Row) -> Option<String> {
    let bytes = all.file_bytes[1] as f64;
    (bytes / DISK_BYTES_A_SECOND > all.seconds.max(10.0) / 10.0).then(|| {
        format!(
            "The times leave out the disk. At {} a second, writing the files takes up to {}.",
            ByteSize(DISK_BYTES_A_SECOND as u64).display().si(),
            time(bytes / DISK_BYTES_A_SECOND)
        )
    })
}

fn assumptions(settings: &Settings) -> [String; 4] {
    [
        "Memory is what the fullest rank holds if blocks pack as they have in the solves measured so far. Balance is the busiest rank's work against an even share.".into(),
        format!(
            "Time assumes cores like a 3.7 GHz Zen 5 with AVX-512 (AVX2 takes 1.5 times as long), {} a saved node at --level {}, and {} a second sent by each rank.",
            time(settings.level.nanoseconds_a_node() as f64 / 1e9),
            settings.level,
            ByteSize(Forecast::BYTES_A_SECOND as u64).display().si(),
        ),
        "It leaves out start-up, checkpoints and the speed of the disk. Two checkpoints can be on disk at once.".into(),
        "Memory allows 48 MiB for the program and its fabric library. libfabric's verbs provider takes up to 100 MiB more, so leave that much of a node beyond each rank's --memory.".into(),
    ]
}

pub(crate) fn run(arguments: &Plan) -> Outcome {
    let mut settings = arguments.work.settings()?;
    let memory = arguments.work.memory;
    let ranks_here = arguments.ranks.unwrap_or(1).max(1);
    settings.threads =
        arguments.work.threads.unwrap_or_else(|| crate::cores::even_share(ranks_here));
    settings.memory_bytes = memory.unwrap_or(u64::MAX);
    let mut last_word = Instant::now();
    let trying = |ranks: u32| {
        if last_word.elapsed() > PROGRESS_EVERY {
            output::message(&format!(
                "looking for the fewest ranks that fit: trying {}",
                HumanCount(ranks.into())
            ));
            last_word = Instant::now();
        }
    };
    let fewest = memory.map(|_| Forecast::fewest_ranks(&settings, trying)).transpose()?;
    let ranks = arguments.ranks.or(fewest.flatten()).unwrap_or(1);
    let forecast = Forecast::new(&settings, ranks)?;
    let slices = forecast.slices.chunks(1).map(|one| Row::of(Some(one[0].slice), one));
    let all = Row::of(None, &forecast.slices);
    let root = settings.root.standard();
    if arguments.json {
        let plan = json!({
            "section": root.to_string(), "ranks": ranks, "threads": settings.threads,
            "slices": slices.map(|row| row.json()).collect::<Vec<_>>(), "total": all.json(),
            "needed_memory_bytes": forecast.needed_bytes, "fewest_ranks": fewest, "assumptions": assumptions(&settings),
        });
        output::result(&format!("{plan}\n"));
        return Ok(());
    }

    let head =
        ["slice", "sections", "nodes", "memory", "sent", "balance", "files", "checkpoint", "time"];
    let disk = disk_note(&all);
    let mut lines = vec![format!(
        "section {root} on {} of {}\n",
        counted(ranks.into(), "rank"),
        counted(settings.threads as u64, "thread")
    )];
    lines.push(table(head, slices.chain([all]).map(|row| row.cells()).collect()));
    lines.push(format!(
        "A solve accepts --memory {} or more, which allows for blocks that pack badly.",
        memory_flag(forecast.needed_bytes)
    ));
    lines.extend(fewest.map(|fewest| match (fewest, ByteSize(settings.memory_bytes)) {
        (Some(fewest), memory) => {
            format!("With {memory} a rank it needs {} at least.", counted(fewest.into(), "rank"))
        }
        (None, memory) => format!("With {memory} a rank no number of ranks will do."),
    }));
    let here_bytes = crate::memory::share_bytes(1, 1, settings.threads, 0);
    if memory.is_none() && forecast.needed_bytes > here_bytes {
        lines.push(format!(
            "That does not fit this machine, which has {} to spare. Give a rank's --memory to find the fewest ranks that fit.",
            ByteSize(here_bytes)
        ));
    }
    lines.extend(disk);
    lines.extend(assumptions(&settings));
    output::result(&(lines.join("\n") + "\n"));
    Ok(())
}
