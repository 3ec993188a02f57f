//! The questions that the page answers, each by a plot and two sentences.

use itertools::Itertools;

use crate::bench::BLOCK_BYTES;
use crate::ranking::{
    BANDWIDTH, BLOCK, CROWDED_WILDCARD, FIRST_CONTACT, RATE, ROUND_TRIP, Ranking, SET_UP, SOLVE,
    Topic, WILDCARD,
};
use crate::record::Record;
use crate::statistics::Verdict;

/// What a plot shows of its topic.
#[derive(Clone, Copy)]
pub(super) enum Plot {
    /// For each fabric, these metrics with their labels.
    Metrics(&'static [(&'static str, &'static str)]),
    /// Each strategy of each fabric.
    Strategies,
    /// The topic against the size of a message, with the raw library dashed. With one size it is as `Metrics`.
    Sizes(&'static [(&'static str, &'static str)]),
    /// The topic against the number in its case, which counts this. Another metric, with its label, may be dashed.
    Growth(&'static str, Option<(&'static str, &'static str)>),
}

pub(super) struct Question {
    pub(super) title: &'static str,
    pub(super) topic: Topic,
    pub(super) plot: Plot,
    /// What the figure is, as the subject of the first sentence. `#` stands for the number in its case.
    subject: &'static str,
    /// The second sentence.
    pub(super) meaning: &'static str,
}

const fn ask(
    title: &'static str,
    topic: Topic,
    plot: Plot,
    subject: &'static str,
    meaning: &'static str,
) -> Question {
    Question { title, topic, plot, subject, meaning }
}

const EXACT: Option<(&str, &str)> = Some(("raw_exact", "The exact receive"));

const fn growth(case: &'static str) -> Topic {
    Topic::new("wildcard", "raw_wildcard", 8, case)
}

pub(super) const QUESTIONS: &[Question] = &[
    ask(
        "What does an unexpected message cost while queues are empty?",
        WILDCARD,
        Plot::Metrics(&[
            ("raw_exact", "exact receive"),
            ("raw_wildcard", "wildcard receive"),
            ("strategy", "this transport"),
        ]),
        "What a wildcard adds to an exact receive of 8 B",
        "The step from the first mark to the second is the library's wildcard, and the step to the third is this transport's protocol.",
    ),
    ask(
        "How does a wildcard slow down behind idle receives?",
        CROWDED_WILDCARD,
        Plot::Growth("idle receives", EXACT),
        "A wildcard receive behind # idle ones",
        "A line that rises means that the library searches a list, so programs on it should keep few receives posted.",
    ),
    ask(
        "How does it slow down behind queued messages?",
        growth("queued="),
        Plot::Growth("queued messages", EXACT),
        "A wildcard receive behind # queued messages",
        "A line that rises means that a rank which falls behind with some messages becomes slower at all others.",
    ),
    ask(
        "How does it change with a backlog?",
        growth("backlog="),
        Plot::Growth("messages in the backlog", EXACT),
        "A wildcard receive from a backlog of # messages",
        "This is what a rank pays for each message when it comes back from computing.",
    ),
    ask(
        "How does it change with more peers?",
        growth("peers="),
        Plot::Growth("peers", EXACT),
        "A wildcard receive with # peers",
        "With more ranks than cores this also measures the scheduler, so repeat it under a launcher.",
    ),
    ask(
        "What does first contact cost?",
        FIRST_CONTACT,
        Plot::Metrics(&[
            ("set_up", "set-up"),
            ("first_message", "first message"),
            ("later_contact", "later message"),
        ]),
        "What a new peer adds to a round trip",
        "Multiply it by the peers of a rank: if that is long, call connect before the part that is timed.",
    ),
    ask(
        "How much memory do peers take?",
        SET_UP.with_metric("set_up_memory"),
        Plot::Growth("peers", Some(("raw_set_up_memory", "The raw library"))),
        "The memory that # peers add to a rank",
        "A line that does not bend tells what a larger job takes.",
    ),
    ask(
        "How long is a round trip?",
        ROUND_TRIP,
        Plot::Sizes(&[("round_trip", "this transport"), ("raw_round_trip", "raw library")]),
        "A round trip of 8 B",
        "This bounds a program that waits for each answer before it asks again.",
    ),
    ask(
        "How fast do blocks move?",
        BANDWIDTH,
        Plot::Sizes(&[("bandwidth", "this transport"), ("raw_bandwidth", "raw library")]),
        "The bandwidth for 256 KiB",
        "This bounds a program that moves bulk data, such as the solver.",
    ),
    ask(
        "How many small messages go in a second?",
        RATE,
        Plot::Metrics(&[
            ("round_robin", "this transport"),
            ("round_robin_batched", "batched"),
            ("raw_round_robin", "raw library"),
        ]),
        "The rate of 8 B messages",
        "A program that needs more should batch its deliveries, or use a mailbox.",
    ),
    ask(
        "Which strategy takes a block soonest?",
        BLOCK,
        Plot::Strategies,
        "An unexpected block of 256 KiB",
        "The recommendation goes by this figure, and among equals by the same for 8 B.",
    ),
    ask(
        "Does a real solve agree?",
        SOLVE,
        Plot::Metrics(&[("time", "solve")]),
        "A solve of 34 million nodes",
        "A solve mostly computes, so it shows only a large difference between fabrics.",
    ),
    ask(
        "How long does the solver wait for a block?",
        Topic::new("pentago", "request_latency", 0, "workers=0"),
        Plot::Metrics(&[("request_latency", "request")]),
        "A block's latency at 70% load",
        "The solver fetches ahead, so it is held up only if this reaches milliseconds.",
    ),
    ask(
        "What does first contact cost a crowded node?",
        Topic::new("connect", "first_contact", 0, "all-to-all"),
        Plot::Metrics(&[("first_contact", "first round"), ("later_contact", "later round")]),
        "The first all-to-all among new peers",
        "If the ranks share cores, go by the processor time in the full table.",
    ),
    ask(
        "How fast is remote memory?",
        Topic::new("rma", "get_latency", 8, ""),
        Plot::Metrics(&[
            ("get_latency", "get"),
            ("put_latency", "put"),
            ("fetch_add_latency", "fetch and add"),
        ]),
        "A get of 8 B",
        "Where a get takes much less than a round trip, a window beats a request.",
    ),
    ask(
        "How fast is a mailbox?",
        Topic::new("histogram", "rate", 0, ""),
        Plot::Metrics(&[("rate", "mailbox"), ("raw_by_hand", "MPI by hand")]),
        "A rank's rate of small updates",
        "It should be near what MPI reaches when it is batched by hand.",
    ),
    ask(
        "How fast is a lookup?",
        Topic::new("gather", "rate", 0, ""),
        Plot::Metrics(&[("rate", "lookup"), ("raw_by_hand", "MPI by hand")]),
        "A rank's rate of small reads",
        "Each read travels twice, so expect half of a mailbox's rate.",
    ),
    ask(
        "How long is a collective?",
        Topic::new("collective", "time", 8, ""),
        Plot::Metrics(&[("time", "this transport"), ("raw_time", "MPI's own")]),
        "An all-reduce of 8 B",
        "It grows with the logarithm of the number of ranks.",
    ),
    ask(
        "Does a message move while its sender computes?",
        Topic::new("overlap", "arrival", 256_000, ""),
        Plot::Metrics(&[("arrival", "this transport"), ("raw_arrival", "raw library")]),
        "The arrival of 256 KB",
        "If that is as long as the computation, turn the progress thread on.",
    ),
    ask(
        "What does awaiting cost?",
        Topic::new("futures", "awaited", 8, ""),
        Plot::Metrics(&[("call_with", "polling"), ("awaited", "awaited")]),
        "An awaited call of 8 B",
        "The step between the marks is what the runtime and the lock add.",
    ),
    ask(
        "Should each thread have a port?",
        Topic::new("shuffle", "port_a_thread", 0, ""),
        Plot::Metrics(&[("port_a_thread", "a port each"), ("shared_port", "one port")]),
        "A shuffle with a port for each thread",
        "If one port is as fast, it is the better choice, since it has fewer connections.",
    ),
    ask(
        "How should a sparse exchange be made?",
        Topic::new("exchange", "phase", 0, ""),
        Plot::Metrics(&[
            ("phase", "deliveries"),
            ("notified_put", "notified puts"),
            ("put_new_window", "a new MPI window"),
        ]),
        "A step by deliveries",
        "Neither of the first two makes a window for each step, which is what costs most.",
    ),
    ask(
        "What does registration cost?",
        Topic::new("register", "pooled", BLOCK_BYTES, ""),
        Plot::Metrics(&[("pooled", "from a pool"), ("fresh", "fresh memory")]),
        "A delivery of 256 KiB from a pool",
        "The step to fresh memory is what keeping a pool saves on each message.",
    ),
    ask(
        "How should a worker wake the port?",
        Topic::new("wakeup", "waker", 0, ""),
        Plot::Metrics(&[("waker", "waker"), ("send_to_self", "message"), ("polling", "spinning")]),
        "Waking by a waker",
        "Spinning is quicker, but takes a core from the workers.",
    ),
    ask(
        "Do pairs slow each other?",
        Topic::new("pairs", "message", BLOCK_BYTES, "pairs="),
        Plot::Growth("pairs", None),
        "A block's time with # pairs at work",
        "A line that rises means that pairs share a link, the memory, or cores.",
    ),
];

impl Question {
    /// The first sentence, if there are figures.
    pub(super) fn answer(&self, figures: &[&Record]) -> Option<String> {
        let records = match self.plot {
            Plot::Strategies => self.topic.by_choice(figures),
            Plot::Growth(..) => {
                // Only fabrics that have reached the same number can be compared.
                self.topic
                    .furthest(figures)
                    .into_iter()
                    .max_set_by(|a, b| a.number().total_cmp(&b.number()))
            }
            Plot::Metrics(_) | Plot::Sizes(_) => self.topic.by_fabric(figures),
        };
        let name = |record: &Record| match self.plot {
            Plot::Strategies => format!("{} by {}", record.fabric(), record.strategy),
            Plot::Metrics(_) | Plot::Sizes(_) | Plot::Growth(..) => record.fabric(),
        };
        let Ranking { best, others } = Ranking::of(records)?;
        let subject = self.subject.replace('#', &best.number().to_string());
        let sentence = format!("{subject} is {} on {}", best.shown(), name(best));
        let Some((worst, _)) = others.last() else { return Some(sentence + ".") };
        let count = |wanted| others.iter().filter(|(_, verdict)| *verdict == wanted).count();
        if count(Verdict::Equal) == others.len() {
            return Some(format!(
                "{subject} is much the same everywhere, {} at most.",
                worst.shown()
            ));
        }
        let range =
            format!("{sentence} at best, and {} on {} at worst", worst.shown(), name(worst));
        let standing = match count(Verdict::Better) {
            0 => "but the best is not known to beat any other".into(),
            beaten if beaten == others.len() => "and the best beats every other".into(),
            beaten => {
                format!("and the best is known to beat {beaten} of the other {}", others.len())
            }
        };
        Some(format!("{range}, {standing}."))
    }
}
