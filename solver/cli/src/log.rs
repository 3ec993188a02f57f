//! What a solve says as it goes, and its summary. Rank 0 prints it, and it is kept in the folder.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use fabric_backends::Info;
use fabric_cli::output;
use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use pentago_engine::{Effort, Forecast, Progress, Settings, Stop, Summary};

use crate::arguments::Solve;
use crate::display::{self, counted};

const BAR_STEPS: u64 = 10_000;
/// How often a job's log gets a line within a slice.
const LOG_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct Log<'a> {
    info: &'a Info,
    /// Among the ranks that are left.
    rank: u32,
    ranks: u32,
    settings: &'a Settings,
    arguments: &'a Solve,
    /// It draws only on a terminal.
    bar: ProgressBar,
    last_line: Instant,
    /// Whether the folder is this solve's yet. There is no file before.
    has_folder: bool,
    file: Option<File>,
    /// The slice that a resumed solve would go on from, and that which this one has gone on from.
    kept: Option<usize>,
    resumed: Option<usize>,
}

fn bar_of(rank: u32) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}% {msg}");
    let bar = if rank == 0 { ProgressBar::new(BAR_STEPS) } else { ProgressBar::hidden() };
    bar.with_style(style.expect("the template is valid"))
}

impl<'a> Log<'a> {
    pub(crate) fn new(info: &'a Info, settings: &'a Settings, arguments: &'a Solve) -> Self {
        Self {
            info,
            settings,
            arguments,
            rank: info.address.rank,
            ranks: info.ranks,
            bar: bar_of(info.address.rank),
            last_line: Instant::now(),
            has_folder: false,
            file: None,
            kept: None,
            resumed: None,
        }
    }

    /// A disk that is too full for the log fails the solve at its next result.
    pub(crate) fn keep(&mut self, text: &str) {
        self.file.iter_mut().for_each(|file| _ = writeln!(file, "{}", text.trim_end()));
    }

    fn say(&mut self, text: &str) {
        if self.rank == 0 {
            self.bar.suspend(|| output::message(text));
        }
        self.keep(text);
        self.last_line = Instant::now();
    }

    pub(crate) fn show(&mut self, progress: &Progress) {
        match *progress {
            Progress::Planned { ref slices, nodes, saved_nodes, memory_bytes, resumed, .. } => {
                self.has_folder = true;
                self.open();
                self.keep_command();
                self.kept = resumed;
                self.resumed = resumed;
                if slices.is_empty() {
                    return self.say("the solve in this folder is complete");
                }
                self.introduce([*slices.end(), *slices.start()], nodes, saved_nodes, memory_bytes);
            }
            Progress::Working { slice, fraction, .. } => {
                let left = Duration::try_from_secs_f64(
                    self.bar.elapsed().as_secs_f64() * (1.0 / fraction - 1.0),
                );
                let left = left
                    .ok()
                    .filter(|_| fraction > 0.001)
                    .map(|left| format!("about {} left", HumanDuration(left)));
                let left = left.unwrap_or_else(|| "starting".into());
                if self.bar.is_hidden() && self.last_line.elapsed() > LOG_EVERY {
                    self.say(&format!(
                        "slice {slice}: {:.0}% of the solve is done, {left}",
                        100.0 * fraction
                    ));
                }
                self.bar.set_prefix(format!("slice {slice}"));
                self.bar.set_message(left);
                self.bar.set_position((fraction * BAR_STEPS as f64) as u64);
            }
            Progress::Solved { slice, sections, nodes, elapsed, saved_bytes, .. } => {
                self.kept = saved_bytes.map(|_| slice).or(self.kept);
                let saved = saved_bytes
                    .map(|bytes| format!(", saved in {}", ByteSize(bytes)))
                    .unwrap_or_default();
                let sections = counted(sections as u64, "section");
                let nodes = counted(nodes, "node");
                self.say(&format!(
                    "slice {slice}: {sections}, {nodes}, {:.2} s{saved}",
                    elapsed.as_secs_f64()
                ));
            }
            Progress::Checkpointed { slice, bytes, elapsed, .. } => {
                self.kept = Some(slice);
                self.say(&format!(
                    "checkpoint of slice {slice}: {}, {:.2} s",
                    ByteSize(bytes),
                    elapsed.as_secs_f64()
                ));
            }
            Progress::Shrunk { rank, ranks, .. } => {
                self.bar.finish_and_clear();
                (self.rank, self.ranks, self.bar) = (rank, ranks, bar_of(rank));
                // A rank that takes the place of rank 0 also takes over its log.
                if self.has_folder {
                    self.open();
                }
                self.say(&format!(
                    "the job has lost {}, and goes on",
                    counted((self.info.ranks - ranks).into(), "rank")
                ));
            }
            _ => {}
        }
    }

    pub(crate) fn has_shrunk(&self) -> bool {
        self.ranks < self.info.ranks
    }

    fn open(&mut self) {
        let rank = self.rank;
        let name = if self.arguments.log_all {
            Some(format!("log-{rank}"))
        } else {
            (rank == 0).then(|| "log".into())
        };
        self.file = name.and_then(|name| {
            File::options().create(true).append(true).open(self.settings.folder.join(name)).ok()
        });
    }

    fn keep_command(&mut self) {
        let command: Vec<_> =
            std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        self.keep(&format!(
            "{}: {}",
            humantime::format_rfc3339_seconds(std::time::SystemTime::now()),
            command.join(" ")
        ));
    }

    fn introduce(
        &mut self,
        [first, last]: [usize; 2],
        nodes: u64,
        saved_nodes: u64,
        memory_bytes: u64,
    ) {
        let Info { backend, library, provider, strategy, .. } = self.info;
        let settings = self.settings;
        let typed = settings.root;
        let root = settings.root.standard();
        if typed != root {
            self.say(&format!("section {typed} is solved in its standard form, {root}"));
        }
        let ranks = counted(self.ranks.into(), "rank");
        let threads = counted(settings.threads as u64, "thread");
        self.say(&format!("{ranks} of {threads} on {backend} ({library}), over {provider}, receiving by {strategy}"));
        if let Some(slice) = self.resumed {
            self.say(&format!("resuming from slice {slice}"));
        }
        self.say(&format!(
            "solving slices {first} to {last} of {root}: {}, on the {} kernel, in up to {} a rank",
            counted(nodes, "node"),
            settings.kernel.isa(),
            ByteSize(memory_bytes),
        ));
        if let Some(save) = settings.save.filter(|_| saved_nodes == 0) {
            self.say(&format!(
                "no slice is saved: the last to be computed is {last}, and --save is {save}"
            ));
        } else if let Some(save) = settings.save {
            let [least, most] = Forecast::saved_bytes(saved_nodes).map(ByteSize);
            self.say(&format!(
                "saving slices {} to {last}: about {least} to {most} (--save -1 saves none)",
                save.min(first)
            ));
        }
        if let Some(limit) = settings.time_limit {
            self.say(&format!("the time limit is in {}", display::time(limit.as_secs_f64())));
        } else if crate::batch::is_in_a_job() {
            self.say("no time limit is known: if the job has one, give it as --time-limit");
        }
        self.bar.reset_elapsed();
    }

    pub(crate) fn stopped(mut self, stop: Stop) {
        self.bar.finish_and_clear();
        let kept = self
            .kept
            .map_or("no slice is kept yet".into(), |slice| format!("slice {slice} is kept"));
        let more = if stop == Stop::TimeLimit && self.kept == self.resumed {
            " and more time or ranks, since this run kept nothing new"
        } else {
            ""
        };
        self.say(&format!(
            "{stop}, and {kept}. To go on, run the same command with --resume{more}"
        ));
    }

    pub(crate) fn finish(mut self, summary: &Summary) {
        self.bar.finish_and_clear();
        let mut rows = Vec::new();
        let seconds = summary.elapsed.as_secs_f64();
        let mut row = |name: &str, value: String| rows.push(format!("{name:<8} {value}\n"));
        if let Some((root, wins)) = summary.root {
            let [black, white, ties] =
                [wins.black, wins.white, root.positions() - wins.black - wins.white]
                    .map(HumanCount);
            row("section", format!("{root}, with {}", counted(root.positions(), "position")));
            row("result", format!("black wins {black}, white wins {white}, {ties} are tied"));
        }
        if summary.nodes > 0 {
            let all = summary.efforts.iter().copied().sum::<Effort>();
            let rate = summary.nodes as f64 / seconds / 1e6;
            row(
                "speed",
                format!(
                    "{} in {seconds:.3} s, {rate:.1} million a second",
                    counted(summary.nodes, "node")
                ),
            );
            row("time", shares(&all, seconds));
            if self.ranks > 1 {
                let [requests, deliveries] = [all.requests, all.deliveries].map(HumanCount);
                row(
                    "traffic",
                    format!(
                        "{requests} blocks requested, {deliveries} delivered, {}",
                        ByteSize(all.sent_bytes)
                    ),
                );
            }
            if all.peak_memory_bytes > 0 {
                let is_shared = self.info.ranks_share_process && self.ranks > 1;
                let holder =
                    if is_shared { "for all ranks together" } else { "in the largest process" };
                row("memory", format!("{} at the peak, {holder}", ByteSize(all.peak_memory_bytes)));
            }
            for (rank, effort) in
                (self.rank..).zip(&summary.efforts).filter(|_| self.arguments.per_rank_times)
            {
                row(
                    &format!("rank {rank}"),
                    format!("{}; sent {}", shares(effort, seconds), ByteSize(effort.sent_bytes)),
                );
            }
        }
        row("files", self.settings.folder.display().to_string());
        if self.rank == 0 {
            output::result(&rows.concat());
        }
        self.keep(&rows.concat());
    }
}

fn shares(effort: &Effort, seconds: f64) -> String {
    let shares = [effort.input, effort.compute, effort.files, effort.messages]
        .map(|time| 100.0 * time.as_secs_f64() / seconds / effort.threads as f64);
    let [input, compute, files, messages] = shares;
    let waiting = (100.0 - shares.iter().sum::<f64>()).max(0.0);
    format!(
        "{input:.0}% input, {compute:.0}% computing, {files:.0}% files, {messages:.0}% messages, {waiting:.0}% waiting"
    )
}
