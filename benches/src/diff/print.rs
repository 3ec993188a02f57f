//! A diff for a terminal, and for scripts.

use itertools::Itertools;
use serde_json::{Value, json};

use super::{Change, Diff, Library, Lost};
use crate::results::{Results, Setting};
use crate::statistics::{LEAST_JOBS, MARGIN, Verdict};

fn row([verdict, old, new, ratio, net, figure]: [&str; 6]) -> String {
    format!("{verdict:<10}{old:>12}{new:>12}{ratio:>9}{net:>6}  {figure}")
}

fn change_row(change: &Change<'_>) -> String {
    let Change { old, new, verdict, .. } = change;
    let [ratio, net] = [change.ratio(), change.net_ratio()]
        .map(|ratio| ratio.map_or("-".into(), |ratio| format!("{ratio:.2}")));
    let figure =
        format!("{}, {}, {} ranks: {}", new.fabric(), new.strategy, new.ranks, new.title());
    row([&verdict.to_string(), &old.shown(), &new.shown(), &ratio, &net, &figure])
}

/// The count of each verdict, and why figures are not known.
fn totals(diff: &Diff<'_>) -> Vec<String> {
    let percent = 100.0 * MARGIN;
    let mut lines = vec![format!(
        "Of {} figures, {} are worse, {} better, {} equal within {percent:.0}%, and {} not known.",
        diff.changes.len(),
        diff.count(Verdict::Worse),
        diff.count(Verdict::Better),
        diff.count(Verdict::Equal),
        diff.count(Verdict::Unknown)
    )];
    let unknown = || diff.changes.iter().filter(|change| change.verdict == Verdict::Unknown);
    let suspects = unknown().filter(|change| change.worsening >= Some(MARGIN.ln_1p())).count();
    if suspects > 0 {
        lines.push(format!("Of those not known, {suspects} seem worse by {percent:.0}% or more."));
    }
    let unlike =
        unknown().filter(|change| change.is_repeated() && change.worsening.is_none()).count();
    if unlike > 0 {
        lines.push(format!(
            "For {unlike}, the machine was in another state throughout, so they cannot be compared."
        ));
    }
    let unrepeated = unknown().filter(|change| !change.is_repeated()).count();
    if unrepeated > 0 {
        lines.push(format!(
            "{unrepeated} have fewer than {LEAST_JOBS} jobs on one side, which is too few to tell."
        ));
    }
    lines
}

fn busy_cases(results: &Results) -> usize {
    results.standing().filter(|(_, case)| case.load.is_mostly_busy()).count()
}

fn changed_settings((old, new): (&Setting, &Setting)) -> Vec<String> {
    let names = old.variables.keys().chain(new.variables.keys()).unique();
    let variables =
        names.map(|name| (name.as_str(), [old, new].map(|side| side.variables.get(name).cloned())));
    let others = [
        ("The launcher", [old, new].map(|side| side.launcher.clone())),
        ("The list of hosts", [old, new].map(|side| Some(side.hosts.join(",")))),
    ];
    let changed = others.into_iter().chain(variables).filter(|(_, [old, new])| old != new);
    let line = |(name, values): (&str, [Option<String>; 2])| {
        let [old, new] =
            values.map(|value| value.map_or("none".into(), |value| format!("`{value}`")));
        format!("{name} has changed from {old} to {new}.")
    };
    changed.map(line).collect()
}

/// The table is long, so what matters most comes after it.
pub(super) fn text(diff: &Diff<'_>) -> String {
    let mut lines = vec![row(["verdict", "old", "new", "new/old", "net", "figure"])];
    lines.extend(diff.changes.iter().map(change_row));
    lines.push(String::new());
    lines.extend(totals(diff));
    for (side, results) in [("old", diff.old), ("new", diff.new)] {
        let busy = busy_cases(results);
        if busy > 0 {
            lines.push(format!(
                "The machine was busy with other programs during {busy} {side} cases."
            ));
        }
    }
    let [old, new] = [diff.old, diff.new].map(|results| &results.run.machine);
    if old != new {
        lines.push(format!("The machines differ: {old}, and {new}."));
    }
    for Library { fabric, old, new } in diff.libraries() {
        lines.push(format!("The library of {fabric} has changed from {old} to {new}."));
    }
    lines.extend(diff.old.setting().zip(diff.new.setting()).into_iter().flat_map(changed_settings));
    lines.extend(diff.lost.iter().map(|Lost { case, cause, .. }| format!("Lost: {case}: {cause}")));
    lines.join("\n")
}

pub(super) fn json(diff: &Diff<'_>) -> Value {
    let figure = |change: &Change<'_>| {
        let Change { old, new, verdict, .. } = change;
        json!({
            "scenario": new.scenario, "metric": new.metric, "case": new.case, "bytes": new.bytes,
            "backend": new.backend, "provider": new.provider, "strategy": new.strategy,
            "ranks": new.ranks, "threads": new.threads, "one_node": new.one_node, "unit": new.unit,
            "old": old.value, "new": new.value, "ratio": change.ratio(), "net_ratio": change.net_ratio(), "verdict": verdict.to_string(),
        })
    };
    let side = |results: &Results| json!({ "date": results.run.date, "machine": results.run.machine, "busy_cases": busy_cases(results), "setting": results.setting() });
    json!({
        "old": side(diff.old),
        "new": side(diff.new),
        "figures": diff.changes.iter().map(figure).collect::<Vec<_>>(),
        "libraries": diff.libraries(),
        "lost": diff.lost,
    })
}
