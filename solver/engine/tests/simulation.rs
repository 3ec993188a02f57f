//! Whole solves on the simulated back end. `SEEDS=100..200` picks the seeds, and a failure names its own.

use std::path::Path;
use std::time::Duration;

use fabric_backends::{AnyPort, Config, Simulated, Simulation, Strategy, Transport, simulate};
use fastrand::Rng;
use pentago_engine::{
    Codec, Deliveries, Error, Forecast, Input, Progress, Schedule, Settings, Summary, configure,
    solve,
};
use pentago_files::{Entry, Folder};

/// Four open quadrants, and sections of several blocks.
const ROOT: &str = "80087117";

fn seeds() -> impl Iterator<Item = u64> {
    let range = std::env::var("SEEDS").unwrap_or("0..96".into());
    let (first, end) = range.split_once("..").expect("SEEDS is a range, such as 100..200");
    first.parse().unwrap()..end.parse().unwrap()
}

fn settings(root: &str, folder: &Path) -> Settings {
    let mut settings = Settings::new(root.parse().unwrap(), folder.into());
    settings.save = None;
    settings.samples = 8;
    settings
}

/// The bytes of all counts and samples.
fn results(folder: &Path) -> Vec<Vec<u8>> {
    let folder = &Folder::join(folder);
    let files = |entry| {
        folder
            .list(entry)
            .unwrap()
            .into_iter()
            .map(move |slice| std::fs::read(folder.file(entry, slice)).unwrap())
    };
    files(Entry::Counts).chain(files(Entry::Samples)).collect()
}

fn plain_results(root: &str) -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    fabric_backends::run(&Default::default(), |port| {
        solve(port, &settings(root, folder.path()), &mut |_| {})
    })
    .unwrap();
    results(folder.path())
}

/// Solves in the least memory that is accepted, under settings and limits that `random` picks.
fn job(
    simulation: &Simulation,
    random: &mut Rng,
    mut settings: Settings,
    observe: &dyn Fn(Progress),
) -> Simulated<Summary, Error> {
    let ranks = random.u32(2..7);
    let mut config = Config::default();
    settings.schedule = if random.bool() { Schedule::Lines } else { Schedule::Planes };
    settings.deliveries = if random.bool() { Deliveries::Plain } else { Deliveries::Compressed };
    settings.codec = if random.u8(..8) == 0 { Codec::Snap } else { Codec::Vector };
    settings.key = random.u64(..);
    settings.gather_limit = 1 << random.u32(..6);
    settings.line_limit = 1 << random.u32(..6);
    settings.input = if random.bool() { Input::Get } else { Input::Request };
    settings.partial_limit_bytes = 1 << random.u32(..24);
    settings.memory_bytes = (1..=ranks)
        .filter(|&survivors| survivors == ranks || settings.outlives_ranks)
        .map(|survivors| Forecast::new(&settings, survivors).unwrap().needed_bytes)
        .max()
        .unwrap();
    configure(&mut config);
    config.delivery_buffers = random.usize(1..4);
    config.max_requests = 1 << random.u32(..6);
    config.unasked_bytes = 1 << random.u32(..20);
    config.checksums = random.bool();
    config.outlives_ranks = settings.outlives_ranks;
    config.receive = (random.bool() && !settings.outlives_ranks).then_some(Strategy::Wildcard);
    config.peer_timeout = Duration::from_secs(5);
    let rank = |port: &mut AnyPort| match solve(port, &settings, &mut |progress| observe(progress))
    {
        Err(stop @ Error::Stopped(_)) => port.close().map_err(Error::from).and(Err(stop)),
        solved => solved,
    };
    simulate(simulation, ranks, &config, rank).unwrap()
}

fn assert_ended_well(seed: u64, job: &Simulated<Summary, Error>) {
    let errors: Vec<_> = job.results.iter().filter_map(|result| result.as_ref().err()).collect();
    assert!(errors.is_empty(), "seed {seed}: {errors:?}");
}

#[test]
fn every_seed_gives_the_results_of_one_rank() {
    let expected = plain_results(ROOT);
    for seed in seeds() {
        let folder = tempfile::tempdir().unwrap();
        assert_ended_well(
            seed,
            &job(
                &Simulation::new(seed),
                &mut Rng::with_seed(seed),
                settings(ROOT, folder.path()),
                &drop,
            ),
        );
        assert!(results(folder.path()) == expected, "seed {seed}");
    }
}

#[test]
fn a_solve_that_is_killed_or_stopped_resumes_on_other_ranks() {
    let expected = plain_results(ROOT);
    let mut resumed = 0;
    for seed in seeds().step_by(2) {
        let mut simulation = Simulation::new(seed);
        let mut random = Rng::with_seed(!seed);
        let folder = tempfile::tempdir().unwrap();
        let settings = |folder: &tempfile::TempDir| {
            let mut settings = settings(ROOT, folder.path());
            settings.resume = true;
            settings.checkpoint_every = Duration::ZERO;
            settings
        };
        let [unbroken, again] = [(); 2].map(|()| tempfile::tempdir().unwrap()).map(|scratch| {
            job(&simulation, &mut Rng::with_seed(seed), settings(&scratch), &drop).statistics
        });
        assert_eq!(unbroken, again, "seed {seed} does not replay");

        let mut broken = settings(&folder);
        let at = unbroken.elapsed.mul_f64(random.f64());
        match random.bool() {
            true => simulation.kill = Some((random.u32(..2), at)),
            false => broken.time_limit = Some(at),
        }
        let first = job(&simulation, &mut Rng::with_seed(seed), broken, &drop);
        for error in first.results.iter().filter_map(|result| result.as_ref().err()) {
            let is_due = if simulation.kill.is_some() {
                ["killed", "is lost"].iter().any(|word| error.to_string().contains(word))
            } else {
                matches!(error, Error::Stopped(_))
            };
            assert!(is_due, "seed {seed}: {error}");
        }

        let kept = Folder::join(folder.path()).list(Entry::Checkpoint).unwrap().first().copied();
        let is_new = |progress| {
            assert!(
                !matches!(progress, Progress::Solved { slice, .. } if slice >= kept.unwrap_or(36)),
                "seed {seed}"
            )
        };
        assert_ended_well(
            seed,
            &job(&Simulation::new(seed), &mut random, settings(&folder), &is_new),
        );
        assert!(results(folder.path()) == expected, "seed {seed}");
        assert_eq!(
            Folder::join(folder.path()).list(Entry::Checkpoint).unwrap(),
            [0; 0],
            "seed {seed}"
        );
        resumed += usize::from(kept.is_some());
    }
    assert!(resumed > 0);
}

#[test]
fn the_survivors_of_killed_ranks_finish_the_solve_by_themselves() {
    let expected = plain_results(ROOT);
    let resumed = std::cell::Cell::new(0);
    for seed in seeds().step_by(2) {
        let mut simulation = Simulation::new(seed);
        let mut random = Rng::with_seed(!seed);
        let [scratch, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let run = |simulation: &Simulation, folder: &Path| {
            let mut settings = settings(ROOT, folder);
            settings.outlives_ranks = true;
            settings.checkpoint_every = Duration::ZERO;
            settings.save = (seed % 8 == 0).then_some(33);
            let count = |progress| {
                resumed.set(
                    resumed.get()
                        + usize::from(matches!(
                            progress,
                            Progress::Planned { resumed: Some(_), .. }
                        )),
                )
            };
            job(simulation, &mut Rng::with_seed(seed), settings, &count)
        };
        let unbroken = run(&simulation, scratch.path());
        let mut victims: Vec<_> = (0..unbroken.results.len() as u32).collect();
        random.shuffle(&mut victims);
        victims.truncate(random.usize(1..victims.len().min(3)));
        simulation.kills_by_count = victims
            .iter()
            .map(|&rank| (rank, random.u64(..unbroken.statistics.messages)))
            .collect();
        for (rank, result) in (0..).zip(run(&simulation, folder.path()).results) {
            assert!(
                result.is_ok() || victims.contains(&rank),
                "seed {seed}, rank {rank}: {result:?}"
            );
        }
        assert!(results(folder.path()) == expected, "seed {seed}");
    }
    assert!(resumed.get() > 0);
}

#[test]
fn a_thousand_ranks_give_the_results_of_one() {
    const ROOT: &str = "62267117";
    let folder = tempfile::tempdir().unwrap();
    let mut config = Config::default();
    configure(&mut config);
    let job = simulate(&Simulation::new(1), 1024, &config, |port| {
        solve(port, &settings(ROOT, folder.path()), &mut |_| {})
    })
    .unwrap();
    assert_ended_well(1, &job);
    assert!(results(folder.path()) == plain_results(ROOT));
    let efforts = &job.results[0].as_ref().unwrap().efforts;
    assert!(efforts.iter().filter(|effort| effort.sent_bytes > 0).count() > 512);
}

/// A rank that has stopped closes, and then refuses requests and drops deliveries. No other may still be at work.
#[test]
fn a_stop_at_any_moment_is_a_stop_on_every_rank() {
    let mut config = Config::default();
    configure(&mut config);
    // One request at a time makes the phases long, so that most stops fall within one.
    config.max_requests = 1;
    let mut stops = 0;
    for seed in seeds().step_by(7) {
        let folder = tempfile::tempdir().unwrap();
        let mut settings = settings("62267117", folder.path());
        settings.schedule = Schedule::Lines;
        settings.time_limit =
            Some(Duration::from_micros(Rng::with_seed(seed).u64(..200_000) >> (seed % 6)));
        let job = simulate(&Simulation::new(seed), 8, &config, |port| {
            match solve(port, &settings, &mut drop) {
                Err(Error::Stopped(_)) => Ok(true),
                solved => solved.map(|_| false),
            }
        });
        let results = job.unwrap().results;
        let is_stopped = results[0].as_ref().is_ok_and(|&stopped| stopped);
        assert!(
            results
                .iter()
                .all(|result| result.as_ref().is_ok_and(|&stopped| stopped == is_stopped)),
            "seed {seed}: {results:?}"
        );
        stops += usize::from(is_stopped);
    }
    assert!(stops > 0);
}

/// `SLOW_RANK=61166116,256` picks another section and number of ranks.
#[test]
fn a_slow_rank_holds_back_the_ranks_that_would_fill_its_memory() {
    let choice = std::env::var("SLOW_RANK").unwrap_or("61166116,8".into());
    let (root, ranks) =
        choice.split_once(',').expect("SLOW_RANK is a section, a comma and a number");
    let ranks = ranks.parse().unwrap();
    let mut config = Config::default();
    configure(&mut config);
    let mut simulation = Simulation::new(1);
    simulation.calm = true;
    simulation.slow = Some((1, Duration::from_micros(200)));
    let [unlimited, limited] = [usize::MAX, 0].map(|partial_limit_bytes| {
        let folder = tempfile::tempdir().unwrap();
        let mut settings = settings(root, folder.path());
        settings.schedule = Schedule::Lines;
        settings.stop_after = Some(34);
        settings.partial_limit_bytes = partial_limit_bytes;
        settings.memory_bytes = Forecast::new(&settings, ranks).unwrap().needed_bytes;
        let job = simulate(&simulation, ranks, &config, |port| solve(port, &settings, &mut drop))
            .unwrap();
        assert_ended_well(1, &job);
        job.results[0].as_ref().unwrap().efforts[1].peak_partial_bytes
    });
    println!(
        "at the slow rank, {unlimited} bytes have waited by default, and {limited} with its senders held back"
    );
    assert!(limited <= unlimited);
    // Among many ranks, too little comes to one for holding back to matter. It has still kept to its planned memory.
    assert!(ranks > 8 || 3 * limited < 2 * unlimited);
}
