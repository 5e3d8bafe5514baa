use proptest::option;
use proptest::prelude::*;

use super::*;
use crate::schema::keep::{Best, Keep, Mode};

#[derive(Debug, Clone, Default)]
struct Saved {
    details: Details,
    second: i64,
    has_nan: bool,
    pinned: bool,
    damaged: bool,
}

fn at(step: u64, second: i64) -> Saved {
    Saved { details: Details { step: Some(step), ..Details::default() }, second, ..Saved::default() }
}

fn kept(history: &[Saved], keep: &Keep) -> Vec<usize> {
    let candidates: Vec<_> = history
        .iter()
        .map(|saved| Candidate {
            details: &saved.details,
            created: Timestamp::from_second(saved.second).unwrap(),
            has_nan: saved.has_nan,
            pinned: saved.pinned,
            registered: false,
            damaged: saved.damaged,
            abandoned: false,
            branch: None,
        })
        .collect();
    reasons(&candidates, &keep.clone().into())
        .iter()
        .enumerate()
        .filter(|(_, reasons)| !reasons.is_empty())
        .map(|(i, _)| i)
        .collect()
}

/// What is left when retention acts after every save, as it does in a run.
fn kept_save_by_save(history: &[Saved], keep: &Keep) -> Vec<usize> {
    let mut held = Vec::new();
    for index in 0..history.len() {
        held.push(index);
        let records: Vec<_> = held.iter().map(|&index| history[index].clone()).collect();
        held = kept(&records, keep).into_iter().map(|position| held[position]).collect();
    }
    held
}

fn histories() -> impl Strategy<Value = Vec<Saved>> {
    let score = prop::sample::select(vec![f64::NAN, f64::INFINITY, -1.0, -0.0, 0.0, 0.5, 2.0]);
    let rarely = || prop::bool::weighted(0.15);
    let saved = (0u64..60, 0i64..500, option::of(score), option::weighted(0.2, "[ab]"), rarely(), rarely(), rarely());
    let saved = saved.prop_map(|(step, second, score, name, has_nan, pinned, damaged)| {
        let metrics = score.map(|score| ("loss".into(), score)).into_iter().collect();
        Saved { details: Details { name, metrics, ..at(step, 0).details }, second, has_nan, pinned, damaged }
    });
    prop::collection::vec(saved, 1..30)
}

fn keeps() -> impl Strategy<Value = Keep> {
    let best = (1u64..4, prop_oneof![Just(Mode::Min), Just(Mode::Max)]);
    (option::of(1u64..4), option::of(20u64..200), option::of(5u64..30), option::of(best)).prop_map(
        |(last, seconds, every_steps, best)| Keep {
            last,
            every: seconds.map(|seconds| format!("{seconds}s").parse().unwrap()),
            every_steps,
            best: best.map(|(count, mode)| Best { count, by: "loss".into(), mode }),
        },
    )
}

proptest! {
    #[test]
    fn the_protected_ones_always_stay(history in histories(), keep in keeps()) {
        let kept = kept(&history, &keep);
        let newest_stays = |test: &dyn Fn(&Saved) -> bool| history.iter().rposition(test).is_none_or(|i| kept.contains(&i));
        prop_assert!(newest_stays(&|_| true));
        prop_assert!(newest_stays(&|saved| !saved.damaged));
        prop_assert!(newest_stays(&|saved| !saved.has_nan));
        prop_assert!(newest_stays(&|saved| !saved.has_nan && !saved.damaged));
        prop_assert!(newest_stays(&|saved| saved.details.name.as_deref() == Some("a")));
        prop_assert!((0..history.len()).all(|i| !history[i].pinned || kept.contains(&i)));
    }

    #[test]
    fn rules_add_up(history in histories(), keep in keeps()) {
        let alone = [
            Keep { last: keep.last, ..Keep::default() },
            Keep { every: keep.every, ..Keep::default() },
            Keep { every_steps: keep.every_steps, ..Keep::default() },
            Keep { best: keep.best.clone(), ..Keep::default() },
        ];
        let union: std::collections::BTreeSet<_> = alone.iter().flat_map(|rule| kept(&history, rule)).collect();
        prop_assert_eq!(kept(&history, &keep), Vec::from_iter(union));
    }

    #[test]
    fn nothing_is_dropped_that_hindsight_would_keep(history in histories(), keep in keeps()) {
        prop_assert_eq!(kept_save_by_save(&history, &keep), kept(&history, &keep));
    }

    #[test]
    fn best_keeps_exactly_those_that_too_few_beat(history in histories(), count in 1u64..4) {
        let plain = |saved: &Saved| Saved { details: Details { name: None, ..saved.details.clone() }, ..Saved::default() };
        let history: Vec<_> = history.iter().map(plain).collect();
        let loss = |i: usize| history[i].details.metrics.get("loss").copied().unwrap_or(f64::NAN);
        let beaten_by = |i| (0..history.len()).filter(|&j| loss(j) < loss(i) || (loss(j) == loss(i) && j < i)).count() as u64;
        let stays = |&i: &usize| i == history.len() - 1 || (!loss(i).is_nan() && beaten_by(i) < count);
        let keep = Keep { best: Some(Best { count, by: "loss".into(), mode: Mode::Min }), ..Keep::default() };
        prop_assert_eq!(kept(&history, &keep), (0..history.len()).filter(stays).collect::<Vec<_>>());
    }
}

#[test]
fn a_month_of_saves_thins_to_one_for_each_period() {
    const PERIOD: i64 = 4 * 3600;
    let history: Vec<_> = (0..30 * 24 * 60 / 17).map(|i| at(i as u64, 1_800_000_000 + i * 17 * 60)).collect();
    let keep = Keep { every: Some("4h".parse().unwrap()), ..Keep::default() };
    let periods: Vec<_> = kept_save_by_save(&history, &keep).iter().map(|&i| history[i].second / PERIOD).collect();
    assert_eq!(periods, Vec::from_iter(history[0].second / PERIOD..=history.last().unwrap().second / PERIOD));
    assert!(periods.len() >= 180);
}

#[test]
fn every_steps_keeps_the_multiples_or_the_nearest_before() {
    let keep = Keep { every_steps: Some(10), ..Keep::default() };
    let steps = |stride: u64| {
        let history: Vec<_> = (1..=35 / stride).map(|i| at(i * stride, 0)).collect();
        kept_save_by_save(&history, &keep).iter().map(|&i| history[i].details.step.unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(steps(5), [10, 20, 30, 35]);
    assert_eq!(steps(3), [9, 18, 30, 33]);
}
