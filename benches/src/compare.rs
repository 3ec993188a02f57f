//! `fabric-bench compare`: every case as a job of its own, with the results saved after each.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use fabric_backends::{Backend, Error, Tuning};
use serde::{Deserialize, Serialize};

use crate::arguments::Compare;
use crate::bench::Outcome;
use crate::record::{self, Record};
use crate::{findings, page};

/// One job.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Case {
    pub(crate) records: Vec<Record>,
    pub(crate) failure: Option<String>,
}

/// `results.json`.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Results {
    version: u32,
    pub(crate) machine: String,
    pub(crate) date: String,
    pub(crate) recommendation: Option<Tuning>,
    /// By command line, so that a later run replaces only the cases that it repeats.
    pub(crate) cases: BTreeMap<String, Case>,
}

impl Results {
    pub(crate) fn records(&self) -> impl Iterator<Item = &Record> + Clone {
        self.cases.values().flat_map(|case| &case.records)
    }

    fn open(path: &Path) -> Result<Self, String> {
        if !path.exists() {
            return Ok(Self::default());
        }
        let text = fs::read_to_string(path).map_err(|error| error.to_string())?;
        let results: Self = serde_json::from_str(&text)
            .map_err(|error| format!("these are no results to merge with: {error}"))?;
        if results.version > Tuning::VERSION {
            Err("it needs a newer build".into())
        } else {
            Ok(results)
        }
    }

    fn save(&mut self, folder: &Path) -> std::io::Result<()> {
        self.recommendation = findings::recommendation(self);
        for (name, text) in [
            ("results.json", serde_json::to_string_pretty(self)?),
            ("report.html", page::render(self)),
        ] {
            let draft = folder.join(format!("{name}.draft"));
            fs::write(&draft, text).and_then(|()| fs::rename(draft, folder.join(name)))?;
        }
        Ok(())
    }
}

fn machine() -> String {
    let system = rustix::system::uname();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let table = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model =
        table.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let [name, release, kind] =
        [system.sysname(), system.release(), system.machine()].map(|text| text.to_string_lossy());
    format!("{}, {cores} cores, {name} {release}", model.unwrap_or(&kind))
}

/// The arguments of every case, the most telling first.
fn cases(Compare { quick, only, .. }: &Compare, launched: bool) -> Vec<String> {
    // A scenario, and the ranks to start here. A `+` marks what a quick run leaves out.
    let scenarios = [
        ("wildcard", 2),
        ("connect", 6),
        ("pingpong", 2),
        ("stream", 2),
        ("connect --raw", 6),
        ("rate", 2),
        ("pentago", 2),
        ("connect --ahead", 6),
        ("shuffle --threads 2", 2),
        ("exchange", 2),
        ("register", 2),
        ("wakeup", 1),
        ("pairs", 4),
        ("+connect --pattern neighbours", 6),
        ("+connect --pattern fan-out", 6),
        ("+shuffle --threads 1", 2),
        ("+shuffle --threads 1", 4),
        ("+rate --bytes 8", 17),
        ("+wildcard", 5),
    ];
    let mut fabrics = Vec::new();
    for backend in Backend::compiled().filter(|&backend| !launched || backend != Backend::Local) {
        let providers = if launched {
            vec![None, Some("tcp")]
        } else {
            crate::providers(backend).iter().copied().map(Some).collect()
        };
        for provider in providers {
            let flags = format!(
                "--backend {backend}{}",
                provider.map(|name| format!(" --provider {name}")).unwrap_or_default()
            );
            fabrics.push((backend, flags, crate::strategies(backend, provider)));
        }
    }
    let mut cases = Vec::new();
    for ((scenario, ranks), (backend, flags, strategies)) in
        itertools::iproduct!(scenarios, &fabrics)
    {
        let name = scenario.trim_start_matches('+');
        if *quick && scenario != name
            || !only.is_empty() && !only.iter().any(|wanted| name.starts_with(wanted))
            || *backend == Backend::Local && scenario.contains("--raw")
        {
            continue;
        }
        let ranks = if launched { String::new() } else { format!(" --ranks {ranks}") };
        let case = format!("{name} {flags}{ranks}");
        match scenario.ends_with("wildcard") {
            true => cases
                .extend(strategies.iter().map(|strategy| format!("{case} --receive {strategy}"))),
            false => cases.push(case),
        }
    }
    itertools::Itertools::unique(cases.into_iter()).collect()
}

/// Runs one job. Its output goes to files, so that a straggler that keeps them open holds nothing up.
fn run_case(mut command: Command, limit: Duration, budget: Duration) -> std::io::Result<Case> {
    let timeout = limit.min(budget);
    let out = tempfile::NamedTempFile::new()?;
    let errors = tempfile::NamedTempFile::new()?;
    let mut child =
        command.stdin(Stdio::null()).stdout(out.reopen()?).stderr(errors.reopen()?).spawn()?;
    let start = Instant::now();
    let mut hung = false;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        } else if start.elapsed() > timeout + Duration::from_secs(5) {
            child.kill()?;
        } else if start.elapsed() > timeout && !std::mem::replace(&mut hung, true) {
            // A launcher that is asked first can end its ranks.
            rustix::process::kill_process(
                rustix::process::Pid::from_child(&child),
                rustix::process::Signal::TERM,
            )?;
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    let [out, errors] = [fs::read(&out)?, fs::read(&errors)?]
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let records: Vec<_> = out
        .lines()
        .filter_map(|line| serde_json::from_str(&line[line.find('{')?..]).ok())
        .collect();
    let said = errors
        .lines()
        .find(|line| line.contains("error"))
        .or(errors.lines().find(|line| line.contains(char::is_alphabetic)));
    let failure = match (hung, status.success() && !records.is_empty()) {
        (true, _) if budget < limit => Some("it was cut short: the budget was spent".into()),
        (true, _) => Some(format!("it hung, and was ended after {timeout:.0?}")),
        (false, false) => {
            Some(format!("it failed ({status}): {}", said.unwrap_or("it gave no figures")))
        }
        (false, true) => None,
    };
    Ok(Case { records, failure })
}

pub(crate) fn run(arguments: &Compare) -> Outcome {
    let Compare { out, quick, launcher, budget, timeout, .. } = arguments;
    let path = out.join("results.json");
    let refused =
        |cause: &dyn std::fmt::Display| Error::Config(format!("{}: {cause}", path.display()));
    let mut words = shlex::split(launcher.as_deref().unwrap_or_default())
        .ok_or_else(|| Error::Config("--launcher has an open quote".into()))?;
    let cases = cases(arguments, !words.is_empty());
    let start = Instant::now();
    if cases.is_empty() {
        return Err(Error::Config(
            "a launcher needs a fabric: build with `--features mpi`, `ofi` or `ucx`".into(),
        ));
    }
    words.push(std::env::current_exe().map_err(|error| refused(&error))?.to_string_lossy().into());
    let mut results = Results::open(&path).map_err(|cause| refused(&cause))?;
    results.version = Tuning::VERSION;
    results.machine = machine();
    results.date = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    fs::create_dir_all(out).and_then(|()| results.save(out)).map_err(|error| refused(&error))?;

    let mut passed = 0;
    for (number, name) in (1..).zip(&cases) {
        let Some(left) = budget.checked_sub(start.elapsed()) else {
            let skipped = Case {
                records: Vec::new(),
                failure: Some("it was not run: the budget was spent".into()),
            };
            results.cases.entry(name.clone()).or_insert(skipped);
            continue;
        };
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .args(name.split(' '))
            .arg("--json")
            .args(quick.then_some("--quick"));
        let case = run_case(command, *timeout, left)
            .map_err(|error| Error::Config(format!("cannot run `{}`: {error}", words[0])))?;
        let outcome = case.failure.as_deref().unwrap_or("done");
        fabric_cli::output::message(&format!("[{number}/{}] {name}: {outcome}", cases.len()));
        passed += usize::from(case.failure.is_none());
        // A failure does not replace figures from an earlier run.
        if case.failure.is_none() || results.cases.get(name).is_none_or(|old| old.failure.is_some())
        {
            results.cases.insert(name.clone(), case);
        }
        results.save(out).map_err(|error| Error::Fabric(format!("{}: {error}", out.display())))?;
    }
    results.save(out).map_err(|error| Error::Fabric(format!("{}: {error}", out.display())))?;
    for (title, sentences) in findings::all(&results) {
        record::print(&format!("{title}\n  {}", sentences.join("\n  ")));
    }
    record::print(&format!(
        "{passed} of {} cases ran. The report is {}",
        cases.len(),
        out.join("report.html").display()
    ));
    if passed > 0 { Ok(()) } else { Err(Error::Fabric("no case ran".into())) }
}
