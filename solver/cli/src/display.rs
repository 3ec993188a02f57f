//! What a solve prints: progress on standard error, and its summary on standard output.

use std::io::Write;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use fabric_backends::Info;
use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use pentago_engine::{Progress, Settings, Summary};
use pentago_game::Node;

const BAR_STEPS: u64 = 10_000;
/// How often a job's log gets a line within a slice.
const LOG_EVERY: Duration = Duration::from_secs(30);
/// The least and the most, in percent, that slices have been seen to keep of their size when saved.
const SAVED_PERCENT: [u64; 2] = [3, 20];

/// Prints to standard error in one write, so that ranks' lines do not mix. A closed pipe stops no solve.
pub(crate) fn line(text: &str) {
    _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

pub(crate) struct Log<'a> {
    info: &'a Info,
    settings: &'a Settings,
    /// It draws only on a terminal.
    bar: ProgressBar,
    last_line: Instant,
}

impl<'a> Log<'a> {
    pub(crate) fn new(info: &'a Info, settings: &'a Settings) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}% {msg}");
        let bar = ProgressBar::new(BAR_STEPS).with_style(style.expect("the template is valid"));
        Self { info, settings, bar, last_line: Instant::now() }
    }

    fn say(&mut self, text: &str) {
        self.bar.suspend(|| line(text));
        self.last_line = Instant::now();
    }

    pub(crate) fn show(&mut self, progress: &Progress) {
        match *progress {
            Progress::Planned { ref slices, nodes, saved_nodes, memory_bytes, .. } => {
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
                let saved = saved_bytes
                    .map(|bytes| format!(", saved in {}", ByteSize(bytes)))
                    .unwrap_or_default();
                let (sections, nodes) =
                    (counted(sections as u64, "section"), counted(nodes, "node"));
                self.say(&format!(
                    "slice {slice}: {sections}, {nodes}, {:.2} s{saved}",
                    elapsed.as_secs_f64()
                ));
            }
            _ => {}
        }
    }

    fn introduce(
        &mut self,
        [first, last]: [usize; 2],
        nodes: u64,
        saved_nodes: u64,
        memory_bytes: u64,
    ) {
        let (Info { backend, library, provider, strategy, ranks, .. }, settings) =
            (self.info, self.settings);
        let (typed, root) = (settings.root, settings.root.standard());
        if typed != root {
            line(&format!("section {typed} is solved in its standard form, {root}"));
        }
        let (ranks, threads) =
            (counted((*ranks).into(), "rank"), counted(settings.threads as u64, "thread"));
        line(&format!(
            "{ranks} of {threads} on {backend} ({library}), over {provider}, receiving by {strategy}"
        ));
        line(&format!(
            "solving slices {first} to {last} of {root}: {}, on the {} kernel, in up to {} a rank",
            counted(nodes, "node"),
            settings.kernel.isa(),
            ByteSize(memory_bytes),
        ));
        if let Some(save) = settings.save.filter(|_| saved_nodes > 0) {
            let [least, most] = SAVED_PERCENT
                .map(|percent| ByteSize(saved_nodes * size_of::<Node>() as u64 * percent / 100));
            line(&format!(
                "saving slices {} to {last}: about {least} to {most} (--save -1 saves none)",
                save.min(first)
            ));
        }
        self.bar.reset_elapsed();
    }

    pub(crate) fn finish(self, summary: &Summary) {
        self.bar.finish_and_clear();
        let mut rows = Vec::new();
        if let Some((root, wins)) = summary.root {
            let (positions, [black, white]) =
                (counted(root.positions(), "position"), [wins.black, wins.white].map(HumanCount));
            let ties = HumanCount(root.positions() - wins.black - wins.white);
            rows.push(("section", format!("{root}, with {positions}")));
            rows.push((
                "result",
                format!("black wins {black}, white wins {white}, {ties} are tied"),
            ));
        }
        let (seconds, times) = (summary.elapsed.as_secs_f64(), summary.times);
        let rate = summary.nodes as f64 / seconds / 1e6;
        rows.push((
            "speed",
            format!(
                "{} in {seconds:.3} s, {rate:.1} million a second",
                counted(summary.nodes, "node")
            ),
        ));
        let shares = [times.input, times.compute, times.files, times.messages]
            .map(|time| 100.0 * time.as_secs_f64() / seconds / summary.threads as f64);
        let ([input, compute, files, messages], waiting) =
            (shares, (100.0 - shares.iter().sum::<f64>()).max(0.0));
        rows.push((
            "time",
            format!("{input:.0}% input, {compute:.0}% computing, {files:.0}% files, {messages:.0}% messages, {waiting:.0}% waiting"),
        ));
        if self.info.ranks > 1 {
            let (requests, deliveries) =
                (HumanCount(summary.requests), HumanCount(summary.deliveries));
            rows.push((
                "traffic",
                format!(
                    "{requests} blocks requested, {deliveries} delivered, {}",
                    ByteSize(summary.sent_bytes)
                ),
            ));
        }
        rows.extend(summary.peak_memory_bytes.map(|bytes| {
            ("memory", format!("{} at the peak, in the largest process", ByteSize(bytes)))
        }));
        rows.push(("files", self.settings.folder.display().to_string()));
        let text: String =
            rows.into_iter().map(|(name, value)| format!("{name:<8} {value}\n")).collect();
        _ = std::io::stdout().write_all(text.as_bytes());
    }
}
