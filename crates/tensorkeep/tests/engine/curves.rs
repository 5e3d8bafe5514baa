//! Plots and summaries agree with the points, whatever the segments and levels that they are read from.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use proptest::prelude::*;
use tensorkeep::{Attempt, Details, Options, Plot, PlotOptions, State, Status, Store};

fn start(store: &Store) -> Attempt {
    let attempt = Attempt::start(store, "run", Options::default()).unwrap();
    attempt.resume(|_| Ok(())).unwrap();
    attempt
}

fn save(attempt: &Attempt, step: u64) {
    let details = attempt.plan_save(Details { step: Some(step), ..Details::default() }).unwrap().unwrap();
    attempt.save(&State::default(), &mut [&[0u8; 0]; 0], details).unwrap();
}

fn tick(attempt: &Attempt, step: u64, value: f64) {
    attempt.tick(step, [("loss".into(), value)].into()).unwrap();
}

fn plot(store: &Store, first: u64, last: u64, buckets: usize) -> Plot {
    let mut options = PlotOptions::default();
    (options.steps, options.buckets, options.abandoned) = (Some(first..=last), buckets, true);
    store.plots(&["run"], "loss", &options).unwrap().remove(0)
}

#[test]
fn every_bucket_sums_up_exactly_its_points() {
    let directory = tempfile::tempdir().unwrap();
    let (store, mut expected) = (Store::open(directory.path()).unwrap(), BTreeMap::new());
    let value = |step: u64, attempt: u64| match step % 7919 {
        0 => 1e300 * attempt as f64,
        1 => f64::NAN,
        2 => f64::NEG_INFINITY,
        _ => ((step * 31 + attempt) % 1009) as f64,
    };
    for (number, first, saved, last, stride) in [(1, 1, 20_003, 23_000, 1), (2, 20_004, 40_104, 200_000, 100)] {
        let attempt = start(&store);
        expected.split_off(&first);
        for step in (first..=last).step_by(stride) {
            tick(&attempt, step, value(step, number));
            expected.insert(step, value(step, number));
            if step == saved {
                save(&attempt, step);
            }
        }
        // A late value overlaps the segments of both attempts.
        attempt.log([("loss".into(), -5.0)].into(), Some(19_000)).unwrap();
        expected.insert(19_000, -5.0);
        attempt.close(Status::Failed).unwrap();
    }
    let summary = store.metrics("run").unwrap()["loss"];
    assert_eq!((summary.count, summary.min, summary.max), (expected.len() as u64, -5.0, 2e300));
    assert_eq!(Some((&summary.last_step, &summary.last)), expected.last_key_value());

    let ranges = (prop_oneof![0..25_000u64, Just(0)], prop_oneof![0..300u64, 0..300_000u64], 0..600usize);
    proptest!(ProptestConfig::with_cases(40), |((first, length, buckets) in ranges)| {
        let line = plot(&store, first, first + length, buckets).line;
        let count = expected.range(first..=first + length).count();
        prop_assert_eq!(line.iter().map(|bucket| bucket.count).sum::<u64>(), count as u64);
        prop_assert!(line.is_sorted_by(|one, next| one.last_step < next.first_step));
        prop_assert!(line.len() <= buckets.max(1) && (count > buckets || line.len() == count));
        for bucket in line {
            let all = expected.range(bucket.first_step..=bucket.last_step).map(|(_, value)| *value);
            let finite: Vec<f64> = all.clone().filter(|value| value.is_finite()).collect();
            prop_assert_eq!((bucket.count, bucket.count - bucket.not_finite), (all.count() as u64, finite.len() as u64));
            let bounds = [f64::min, f64::max].map(|pick| finite.iter().copied().reduce(pick));
            prop_assert_eq!(bounds, [bucket.min, bucket.max].map(|bound| Some(bound).filter(|bound| !bound.is_nan())));
            let mean = finite.iter().sum::<f64>() / finite.len() as f64;
            prop_assert!(finite.is_empty() || (bucket.mean - mean).abs() <= 1e-9 * mean.abs().max(1.0));
        }
    });
}

#[test]
fn a_replay_that_gives_other_values_is_marked_and_an_exact_one_is_not() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    for (saved, last, differs_from) in [(10, 15, 99), (0, 13, 99), (20, 26, 99), (0, 30, 23)] {
        let attempt = start(&store);
        for step in attempt.step().unwrap() + 1..=last {
            tick(&attempt, step, if step == 12 { f64::NAN } else { f64::from(step >= differs_from) });
            if step == saved {
                save(&attempt, step);
            }
        }
        attempt.close(Status::Failed).unwrap();
    }
    let plot = plot(&store, 0, 100, 100);
    let [found] = plot.differences[..] else { panic!("{:?}", plot.differences) };
    assert_eq!((found.resumed_at, found.first_step, found.last_step, found.count), (20, 23, 26, 4));
    assert_eq!((found.before, found.after, &plot.resumes[..]), (0.0, 1.0, &[10, 20][..]));
    assert_eq!(Vec::from_iter(plot.abandoned.iter().map(Vec::len)), [5, 6, 3]);
    assert_eq!(plot.started, Some(plot.line[0].time));
    assert_eq!(Vec::from_iter(plot.checkpoints.iter().map(|checkpoint| checkpoint.step)), [10, 20]);
}

#[test]
fn a_reader_beside_merges_sees_every_point_once() {
    let directory = tempfile::tempdir().unwrap();
    let (store, is_done) = (Store::open(directory.path()).unwrap(), AtomicBool::new(false));
    start(&store).close(Status::Finished).unwrap();
    let before = store.history_revision(&["run"]).unwrap();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut seen = 0;
            while !is_done.load(Relaxed) {
                let found = Store::open(directory.path()).unwrap().history(&["run"], None, false).unwrap();
                let steps = found.first().map_or(&[][..], |found| &found.steps);
                assert!(steps.iter().copied().eq(1..=steps.len() as u64) && steps.len() >= seen, "{steps:?}");
                seen = steps.len();
            }
        });
        for round in 0..10 {
            let attempt = start(&store);
            for step in 6 * round + 1..=6 * round + 6 {
                tick(&attempt, step, 1.0);
                attempt.flush_history().unwrap();
            }
            save(&attempt, 6 * round + 6);
            attempt.close(Status::Finished).unwrap();
        }
        is_done.store(true, Relaxed);
        reader.join().unwrap();
    });
    assert_ne!(store.history_revision(&["run"]).unwrap(), before);
}
