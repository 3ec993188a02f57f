//! What each column and each metric means, for the end of a scenario's table.

const COLUMNS: &str = "value is the median of the repeats. p99 is what 99% of operations, or else of repeats, beat. spread is \
    the range of the middle half of the repeats, over their median. cpu is rank 0's processor time a message.";

/// A metric, or the start of the names of several, and what it is.
const MEANINGS: &[(&str, &str)] = &[
    ("round_trip", "a request and its response"),
    ("bandwidth", "deliveries in one direction"),
    ("both_ways", "deliveries in one direction, while as many go in the other"),
    ("arrival", "from the send until the receiver has the message"),
    ("strategy", "an unexpected message through this transport"),
    ("raw_exact", "the library's receive that names its sender"),
    ("raw_wildcard", "the library's receive from any sender"),
    ("raw_post_", "only posting such a receive"),
    ("wildcard_adds", "raw_wildcard less raw_exact, or 0"),
    ("memory_a_peer", "the resident memory that a new peer adds"),
    ("memory", "the resident memory that the scenario has added"),
    ("start_up", "from the start of the process until its port is open"),
    ("set_up_time", "what first contact adds to a round trip, summed over so many peers"),
    ("set_up_memory", "the resident memory that those peers add"),
    ("set_up", "`connect` to a new peer"),
    ("connect_ahead", "`connect` to all new peers"),
    ("first_message", "the first round trip after `connect`"),
    ("first_contact", "the first round among new peers, with all set-up"),
    ("later_contact", "the same round later"),
    ("cost_a_peer", "first_contact less later_contact, for each peer"),
    ("round_robin", "deliveries to each peer in turn"),
    ("peer_by_peer", "256 deliveries to one peer, and then to the next"),
    ("message", "one pair's time a message, while so many pairs stream"),
    ("port_a_thread", "all threads' traffic, if each has a port"),
    ("shared_port", "the same, if they hand their buffers to one port"),
    ("raw_issend", "the same, if all call MPI on one communicator"),
    ("phase", "a step by deliveries and the end of a phase"),
    ("notified_put", "a step by puts, notices and the end of a phase"),
    ("put_new_window", "a step by MPI_Put and fences, in a window made for it"),
    ("put_kept_window", "the same in a window that is kept"),
    ("pooled", "a delivery from a pool that is kept"),
    ("fresh", "a delivery from memory that is mapped and registered for it"),
    ("map_and_register", "only mapping and registering that"),
    ("waker", "until a sleeping port sees a worker's `Waker`"),
    ("send_to_self", "the same for a message from the worker's own port"),
    ("polling", "the same for a port that spins"),
    ("work_", "the workers' speed: alone, and beside a port that sleeps or spins"),
    ("request_latency", "from when a block was due to be read until it has come"),
    ("send_returns", "the time inside a call that sends"),
    ("within_", "the share of blocks that came in that time"),
    ("rate", "items a second and rank"),
    ("raw_by_hand", "the same by MPI_Alltoallv, in batches"),
    ("time", "one call"),
    ("buffer_bandwidth", "a rank's buffer over the time of one call"),
    ("extra_memory", "what a call takes beside its buffers"),
    ("put_latency", "a put, until it has taken effect"),
    ("get_latency", "a get"),
    ("fetch_add_latency", "an atomic addition that returns the old value"),
    ("put_bandwidth", "up to 32 puts at a time"),
    ("get_bandwidth", "up to 32 gets at a time"),
    ("window_get", "a get from a window"),
    ("published_get", "a get from a published buffer"),
    ("call_to", "a typed call"),
    ("server_call", "a typed call, whose caller serves meanwhile"),
    ("call_with", "a call that waits by polling"),
    ("awaited_in_task", "a call that a spawned task awaits"),
    ("awaited_rate", "calls by so many tasks"),
    ("awaited", "a call that is awaited where the port is driven"),
    ("polled_rate", "calls by polling, with as many open"),
];

fn meaning(metric: &str) -> String {
    if let Some((_, meaning)) = MEANINGS.iter().find(|(name, _)| metric.starts_with(name)) {
        let sharing = if metric.ends_with("_batched") { ", sharing packets" } else { "" };
        return format!("{meaning}{sharing}");
    }
    let ours = metric.strip_prefix("raw_").expect("every metric has its meaning");
    format!("{}, straight on the fabric library", meaning(ours))
}

pub(crate) fn legend(metrics: &[String]) -> String {
    let lines: String =
        metrics.iter().map(|metric| format!("\n  {metric:<24}{}", meaning(metric))).collect();
    format!("\n{COLUMNS}{lines}")
}
