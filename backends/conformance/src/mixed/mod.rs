//! Random programs that mix every pattern, and are correct by construction.
//!
//! A program is generated as one sequence of *steps* for the whole job, and each member makes its own calls of each step in
//! that order. A call that waits needs only calls of its own step or of earlier ones. So the earliest step that is not over can
//! always go on, and the program would end on any MPI, even one that buffers nothing. What a step starts, a later one ends.

mod collective;
mod execute;
mod generate;

use fabric_backends::Error;

pub use collective::CollectiveCall;
pub use execute::execute;
pub use generate::generate;

type Outcome<T = ()> = Result<T, Error>;

/// The mailboxes of a program, beside its lookup.
const MAILBOXES: usize = 2;

pub struct Program {
    /// The members of each group. The first is the whole job.
    groups: Vec<Vec<usize>>,
    /// The words of each member's part of the window. The first is a counter.
    window_words: usize,
    /// By member.
    pub calls: Vec<Vec<Call>>,
}

/// So many messages of one length. `id` is unique in the program, and decides their tag, channel and contents.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    id: u64,
    count: usize,
    words: usize,
}

/// How a member waits for what it has started.
#[derive(Clone, Copy, Debug)]
pub enum Manner {
    Wait,
    WithHandler,
    Test,
}

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Compute {
        micros: u64,
    },
    Send {
        to: usize,
        burst: Burst,
    },
    StartSend {
        to: usize,
        burst: Burst,
    },
    Receive {
        from: usize,
        burst: Burst,
    },
    StartReceive {
        from: usize,
        burst: Burst,
    },
    /// Sends to the member so many places on, and receives from the one as many before.
    Shift {
        distance: usize,
        burst: Burst,
    },
    Collective(CollectiveCall),
    StartCollective(CollectiveCall),
    /// Ends all that this member has started with this id.
    End {
        id: u64,
        manner: Manner,
    },
    Deliver {
        to: usize,
        burst: Burst,
    },
    Request {
        to: usize,
        burst: Burst,
    },
    /// Handles events until all of the burst has come.
    Serve(Burst),
    /// `handled` is the deliveries and requests that this member must have had by then.
    EndPhase {
        handled: usize,
    },
    /// Each item is passed on to the next member so many times.
    Mail {
        mailbox: usize,
        to: usize,
        items: u64,
        hops: u64,
    },
    PollMailbox(usize),
    /// `handled` is the items that this member must have had by then.
    Quiesce {
        mailbox: usize,
        handled: u64,
    },
    Ask {
        to: usize,
        keys: u64,
    },
    QuiesceLookup,
    StartPut {
        to: usize,
        offset: usize,
        burst: Burst,
    },
    Get {
        from: usize,
        offset: usize,
        burst: Burst,
    },
    FetchAdd {
        to: usize,
        times: u64,
    },
    CheckCounter {
        total: u64,
    },
    /// The owner publishes a buffer, and every member reads it.
    Publish {
        owner: usize,
        burst: Burst,
    },
}

/// The contents of a message, or of a member's part in a collective.
fn words(id: u64, index: usize, len: usize) -> Vec<u64> {
    let first = id << 44 | (index as u64) << 24;
    (first..first + len as u64).collect()
}
