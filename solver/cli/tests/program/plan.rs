//! `pentago plan`, against what a solve then does.

use serde_json::Value;

use crate::support::*;

fn plan(run: &Run, arguments: &str) -> Value {
    serde_json::from_str(&run.then(0, &format!("plan {arguments} --json"))).unwrap()
}

#[test]
fn a_plan_has_the_nodes_the_traffic_and_the_files_of_the_solve() {
    let flags = format!("{ROOT} --ranks 3 --threads 1 --schedule lines --save 32");
    let run = solve(&flags);
    let total = &plan(&run, &flags)["total"];
    has(&run.text, &format!(": {} nodes", indicatif::HumanCount(total["nodes"].as_u64().unwrap())));
    let sent: bytesize::ByteSize =
        run.text.split_once("delivered, ").unwrap().1.lines().next().unwrap().parse().unwrap();
    assert!(
        (0.8..1.2).contains(&(total["sent_bytes"].as_f64().unwrap() / sent.0 as f64)),
        "{total} against {sent}"
    );
    let written: u64 =
        run.files().iter().map(|name| run.path(name).metadata().unwrap().len()).sum();
    assert!(
        (total["file_bytes"][0].as_u64()..total["file_bytes"][1].as_u64()).contains(&Some(written)),
        "{total} against {written}"
    );
    has(&run.then(0, &format!("plan {flags}")), "A solve accepts --memory");
}

#[test]
fn the_fewest_ranks_fit_and_one_fewer_does_not() {
    let run = solve("90094444");
    let fewest = plan(&run, "44444444 --threads 4 --memory 2G")["fewest_ranks"].as_u64().unwrap();
    let needed = |ranks| {
        plan(&run, &format!("44444444 --threads 4 --ranks {ranks}"))["needed_memory_bytes"]
            .as_u64()
            .unwrap()
    };
    assert!(needed(fewest) <= 2 << 30 && needed(fewest - 1) > 2 << 30);
    has(&run.then(0, "plan 44444444 --memory 1M"), "no number of ranks will do");
    has(&run.then(2, "plan 44444444 --ranks 0"), "not 0");
}

/// Three ranks have been measured to take 1.5 GiB each for this section, where one rank takes 2.3 GiB.
#[test]
fn a_plan_allows_for_ranks_that_are_spread_over_one_large_section() {
    let planned = plan(&solve("90094444"), "54444444 --threads 1 --ranks 3");
    assert!(planned["needed_memory_bytes"].as_u64().unwrap() > 1600 << 20, "{planned}");
}
