//! Small comparisons on this machine: `wildcard --receive all`, and `calibrate`.

use std::time::Duration;

use fabric_backends::{Backend, Error};
use itertools::Itertools;

use crate::arguments::{Calibrate, Job, MOST_JOBS};
use crate::bench::{BLOCK_BYTES, Outcome};
use crate::ranking::{self, BLOCK, Ranking, SMALL};
use crate::record::{self, Record};
use crate::results::Results;
use crate::rounds::Rounds;
use crate::statistics::{LEAST_JOBS, MARGIN, Verdict};

/// Runs rounds of all cases until `is_settled`, until they have had `most_jobs`, or until the budget is spent.
fn settle(
    rounds: &mut Rounds,
    cases: &[String],
    most_jobs: usize,
    is_settled: impl Fn(&Results) -> bool,
) -> Outcome<Results> {
    let mut results = Results::default();
    rounds.measured.clear();
    let cases: Vec<_> = cases.iter().map(String::as_str).collect();
    for jobs in 1..=most_jobs {
        rounds.run(&mut results, &cases)?;
        if results.cases.values().any(|case| case.error().is_some()) {
            return Err(Error::Fabric("a job has failed".into()));
        } else if rounds.is_spent() || (jobs >= LEAST_JOBS && is_settled(&results)) {
            break;
        }
    }
    Ok(results)
}

fn rankings(results: &Results) -> impl Iterator<Item = Ranking<'_>> {
    [SMALL, BLOCK].into_iter().filter_map(|topic| Ranking::of(topic.by_choice(&results.figures())))
}

pub(crate) fn compare_strategies(job: &Job) -> Outcome {
    if fabric_backends::is_launched() || job.bytes.is_some() {
        return Err(Error::Config(
            "`--receive all` starts its own jobs, at 8 B and 256 KiB. On a cluster, use `compare --only wildcard --launcher`".into(),
        ));
    }
    let provider = job.provider.iter().map(|name| format!(" --provider {name}")).join("");
    let ranks = job.ranks.unwrap_or(2);
    let mut config = fabric_backends::Config::default();
    config.provider = job.provider.clone();
    let case = |strategy| {
        format!(
            "wildcard --plain --backend {}{provider} --ranks {ranks} --receive {strategy}",
            job.backend
        )
    };
    let cases: Vec<_> = job.backend.strategies(&config)?.iter().map(case).collect();
    let most_jobs = if job.quick { LEAST_JOBS } else { 3 * LEAST_JOBS };
    let results = settle(&mut Rounds::here(Duration::MAX), &cases, most_jobs, |results| {
        rankings(results).all(|ranking| ranking.open().is_empty())
    })?;
    if job.json {
        results
            .figures()
            .iter()
            .for_each(|record| record::print(&serde_json::json!(record).to_string()));
        return Ok(());
    }
    for Ranking { best, others } in rankings(&results) {
        record::print(&format!(
            "An unexpected message of {} B on {}, over {} jobs",
            best.bytes,
            best.fabric(),
            best.jobs.len()
        ));
        record::print("  strategy        time        95% interval     the first is");
        let row = |record: &Record, verdict: &str| {
            record::print(
                format!(
                    "  {:<16}{:<12}{:<17}{verdict}",
                    record.strategy,
                    record.shown(),
                    record.shown_interval()
                )
                .trim_end(),
            );
        };
        row(best, "");
        others.iter().for_each(|(record, verdict)| row(record, &verdict.to_string()));
    }
    let figures = results.figures();
    let winners = ranking::winners(BLOCK.by_choice(&figures), &figures);
    let usual = winners.iter().position(|record| ranking::is_usual(record));
    let tied = winners.iter().map(|record| &record.strategy).join(", ");
    let advice = match (usual, winners.first()) {
        (None, Some(first)) => format!("use --receive {}", first.strategy),
        _ => "keep the default, announce".into(),
    };
    record::print(&format!(
        "Verdict: {advice}. Not beaten by {:.0}% or more: {tied}.",
        100.0 * MARGIN
    ));
    Ok(())
}

/// The verdict on the first of two cases against the second, as `compare` would reach it, unless the budget is spent first.
fn verdict(rounds: &mut Rounds, cases: &[String; 2]) -> Outcome<Option<Verdict>> {
    let verdict = |results: &Results| {
        let [first, second] = cases.each_ref().map(|case| &results.cases[case].records[0]);
        first.against(second)
    };
    let results =
        settle(rounds, cases, MOST_JOBS as usize, |results| verdict(results) != Verdict::Unknown)?;
    Ok((!rounds.is_spent()).then(|| verdict(&results)))
}

pub(crate) fn calibrate(&Calibrate { backend, tries, budget }: &Calibrate) -> Outcome {
    let backend = if backend == Backend::Auto { Backend::Local } else { backend };
    let rounds = &mut Rounds::here(budget);
    let case = format!("wildcard --plain --backend {backend} --ranks 2 --bytes {BLOCK_BYTES}");
    let mut against_itself = Vec::new();
    let mut against_planted = Vec::new();
    for number in 1..=tries {
        // The flag changes nothing but the name of the case.
        let Some(own) = verdict(rounds, &[case.clone(), format!("{case} --threads 1")])? else {
            break;
        };
        fabric_cli::output::message(&format!("against itself, try {number}: {own}"));
        against_itself.push(own);
        if number.is_multiple_of(2) {
            continue;
        }
        let alone = settle(rounds, std::slice::from_ref(&case), 5, |_| false)?;
        let Some(time) = alone.cases[&case].records.first() else { break };
        let cost_ns = (0.2 * 1e3 * time.value).round();
        let Some(planted) =
            verdict(rounds, &[case.clone(), format!("{case} --plant {cost_ns}ns")])?
        else {
            break;
        };
        fabric_cli::output::message(&format!("against {cost_ns} ns more a message: {planted}"));
        against_planted.push(planted);
    }
    let false_alarms = against_itself
        .iter()
        .filter(|verdict| matches!(verdict, Verdict::Better | Verdict::Worse))
        .count();
    let found = against_planted.iter().filter(|&&verdict| verdict == Verdict::Better).count();
    record::print(&format!(
        "Against itself, {backend} was called better or worse in {false_alarms} of {} tries. A planted cost of 20% was found in {found} of {}.",
        against_itself.len(),
        against_planted.len()
    ));
    if rounds.is_spent() {
        record::print("The budget was spent. For more tries, give a larger --budget.");
    }
    Ok(())
}
