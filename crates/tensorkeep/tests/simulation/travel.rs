//! Pins, versions, aliases and annotations on their way between stores: under faults, beside rivals, and from stale sources.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tensorkeep::{
    Annotation, Attempt, Best, Details, ErrorKind, Keep, Mode, ModelVersion, Options, Result, Status, Store,
    VersionStatus,
};

use crate::content::Recipe;
use crate::memory::{Fate, Memory};
use crate::random::Random;
use crate::{each_seed, share};

fn scoring(name: &str, value: f64) -> Annotation {
    Annotation { metrics: [(name.into(), value)].into(), ..Annotation::default() }
}

/// Resumes and saves these steps. The last `last` stay, and the one with the lowest loss.
fn train(store: &Store, mirror: Option<Store>, last: u64, steps: &[u8]) -> Result<()> {
    let keep = Keep { best: Some(Best { count: 1, by: "loss".into(), mode: Mode::Min }), ..Keep::last(last) };
    let options = Options { keep: Some(keep), mirror: mirror.map(Into::into), ..Options::default() };
    let attempt = Attempt::start(store, "run", options)?;
    attempt.resume(|reader| Recipe::read(&reader))?;
    for &step in steps {
        let (state, mut bytes) = Recipe::of(&[step]).state();
        let details = attempt.plan_save(Details { step: Some(step.into()), ..Details::default() })?.unwrap();
        attempt.save(&state, &mut bytes, details)?;
    }
    attempt.close(Status::Finished)
}

fn assert_loads(store: &Store, reference: &str, step: u8) {
    assert_eq!(Recipe::read(&store.reader(reference).unwrap()).unwrap(), Recipe::of(&[step]));
}

/// A source whose step 1 is `chat:prod` and has a score, and a destination that has step 2, and step 1 if `has_bytes`.
fn source_and_destination(has_bytes: bool) -> (Store, Memory) {
    let (source, destination) = (Memory::default().open(), Memory::default());
    train(&source, None, 2, &[1, 2]).unwrap();
    for reference in if has_bytes { &["run@1", "run@2"][..] } else { &["run@2"] } {
        source.push(reference, &destination.open()).unwrap();
    }
    source.annotate("run@1", &scoring("score", 0.5)).unwrap();
    source.register("run@1", "chat").and_then(|_| source.alias("chat:1", "prod")).unwrap();
    (source, destination)
}

/// Calls `case` with each number until it has not made that many calls. `fate` is given each call's distance from it.
fn at_every_call(
    start: &Memory,
    fate: impl Fn(&Memory, isize) -> Fate + Clone + Send + Sync + 'static,
    stride: usize,
    mut case: impl FnMut(&Memory, Result<Store>),
) -> u64 {
    let is_reached = |&point: &usize| {
        let (memory, calls) = (start.copy(), Arc::new(AtomicUsize::new(0)));
        let (seen, counted, fate) = (memory.clone(), calls.clone(), fate.clone());
        case(&memory, memory.gated(move |_, _| fate(&seen, counted.fetch_add(1, SeqCst) as isize - point as isize)));
        calls.load(SeqCst) > point
    };
    (0..).step_by(stride).take_while(is_reached).count() as u64
}

#[test]
fn a_version_arrives_with_its_checkpoint_or_not_at_all() {
    let count = each_seed(8, |seed| {
        let (has_bytes, crashes) = (seed % 2 == 1, seed / 2 == 3);
        let fault = [Fate::Failed, Fate::Unanswered, Fate::Late, Fate::Failed][seed as usize / 2];
        let (source, start) = source_and_destination(has_bytes);
        let fate =
            move |_: &Memory, distance| if distance == 0 || (crashes && distance > 0) { fault } else { Fate::Done };
        at_every_call(&start, fate, 1, |memory, faulty| {
            let pushed = faulty.and_then(|faulty| source.push("chat:prod", &faulty));
            while memory.shelf().land_one() {}
            let store = memory.open();
            match store.get("chat:prod") {
                Ok(arrived) => assert_eq!(arrived, source.get("chat:prod").unwrap()),
                Err(_) => {
                    assert!(pushed.is_err() && store.versions(None, true).unwrap().is_empty());
                    assert_eq!(store.get("run@1").ok().map(|old| old.metrics.len()), has_bytes.then_some(0));
                }
            }
            source.push("chat:prod", &store).unwrap();
            train(&store, None, 1, &[3]).unwrap();
            assert_loads(&store, "chat:prod", 1);
        })
    });
    assert!(count > 100);
}

#[test]
fn retention_or_a_registration_overtakes_a_push() {
    let count = each_seed(4, |seed| {
        let (source, start) = source_and_destination(seed % 2 == 1);
        let registers = seed >= 2;
        let rival = move |memory: &Memory, distance| {
            if distance == 0 {
                let store = memory.open();
                if registers {
                    store.register("run@2", "chat").unwrap();
                }
                train(&store, None, 1, &[3]).unwrap();
            }
            Fate::Done
        };
        at_every_call(&start, rival, 1, |memory, racing| {
            source.push("run@1", &racing.unwrap()).unwrap();
            let store = memory.open();
            train(&store, None, 1, &[4]).and_then(|()| store.gc()).unwrap();
            assert_loads(&store, "run@1", 1);
            let arrived = store.get("run@1").unwrap();
            assert_eq!(arrived.pinned, arrived.versions.is_empty());
            assert_eq!(store.get("chat:prod").ok().map(|prod| prod.id), (!arrived.pinned).then_some(arrived.id));
        })
    });
    assert!(count > 50);
}

#[test]
fn a_mirror_that_fails_once_hears_what_to_keep_before_it_thins_out() {
    let (local, start) = (Memory::default(), Memory::default());
    train(&local.open(), Some(start.open()), 4, &[1, 2, 3, 4]).unwrap();
    let store = local.open();
    store.pin("run@1", true).and_then(|_| store.annotate("run@2", &scoring("loss", 0.1))).unwrap();
    store.register("run@3", "chat").and_then(|_| store.alias("chat:1", "prod")).unwrap();
    let fate = |_: &Memory, distance| if distance == 0 { Fate::Failed } else { Fate::Done };
    let count = at_every_call(&start, fate, share(11, 1), |mirror, faulty| {
        let store = local.copy().open();
        if faulty.and_then(|faulty| train(&store, Some(faulty), 1, &[5])).is_err() {
            train(&store, Some(mirror.open()), 1, &[]).unwrap();
        }
        train(&Memory::default().open(), Some(mirror.open()), 1, &[6]).unwrap();
        for (reference, step) in [("run@1", 1), ("run@best", 2), ("chat:prod", 3), ("run", 6)] {
            assert_loads(&mirror.open(), reference, step);
        }
        assert!(!mirror.open().get("run@4").unwrap().held);
    });
    assert!(count > 5);
}

/// Pushes, and checks that nothing at the destination went back.
fn push_and_check(from: &Store, to: &Store, reference: &str) {
    let Ok(sent) = from.get(reference) else { return };
    let registry = |store: &Store| store.versions(None, true).unwrap();
    let prod = |store: &Store| store.get("chat:prod").ok().map(|prod| prod.id);
    let (before, versions, former_prod) = (to.get(&sent.id.to_string()).unwrap(), registry(to), prod(to));
    let after = match from.push(reference, to) {
        Ok(pushed) => pushed.checkpoint,
        Err(error) => {
            assert!(*error.kind() == ErrorKind::Conflict && reference.starts_with("chat:"), "{error:?}");
            return assert_eq!(registry(to), versions);
        }
    };
    // An archived version does not travel, though its checkpoint does.
    let is_archived_here = |own: &ModelVersion| own.label() == reference && own.status == VersionStatus::Archived;
    assert!(registry(from).iter().any(is_archived_here) || to.get(reference).unwrap().id == sent.id);
    assert!(reference == "chat:prod" || former_prod.is_none() || prod(to) == former_prod);
    let is_kept = |old: &ModelVersion, new: &ModelVersion| {
        (old.version, old.checkpoint.id, old.status) == (new.version, new.checkpoint.id, new.status)
    };
    assert!(versions.iter().all(|old| registry(to).iter().any(|new| is_kept(old, new))));
    assert!(after.pinned || !(before.pinned || sent.pinned));
    for label in &sent.versions {
        let is_archived = |old: &ModelVersion| old.label() == *label && old.status == VersionStatus::Archived;
        assert!(after.versions.contains(label) || after.pinned || versions.iter().any(is_archived));
    }
    // The scores only grow with time, so the newest is the greatest.
    for name in ["a", "b"] {
        let newest = [&before, &sent].into_iter().filter_map(|one| one.metrics.get(name)).copied().reduce(f64::max);
        assert_eq!(after.metrics.get(name).copied(), newest);
    }
    assert_eq!(after.note, before.note.max(sent.note));
}

#[test]
fn stale_stores_do_no_harm_in_any_order() {
    each_seed(share(100, 5_000), |seed| {
        let (mut random, first) = (Random(seed), Memory::default());
        train(&first.open(), None, 3, &[1, 2, 3]).unwrap();
        let stores = [first.copy().open(), first.copy().open(), first.open()];
        for moment in 0..60 {
            let (store, other) = (random.pick(&stores), random.pick(&stores));
            let checkpoint = format!("run@{}", 1 + random.below(3));
            let version = format!("chat:{}", 1 + random.below(3));
            let note = Annotation { note: Some(format!("{moment:02}")), ..Annotation::default() };
            // What a store refuses, such as an alias for a version that it lacks, is simply left out.
            match random.below(12) {
                0 => _ = store.register(&checkpoint, "chat"),
                1 => _ = store.alias(&version, "prod"),
                2 => _ = store.archive(&version),
                3 => _ = store.pin(&checkpoint, random.one_in(2)),
                4 | 5 => _ = store.annotate(&checkpoint, &scoring(["a", "b"][random.below(2)], moment.into())),
                6 => _ = store.annotate(&checkpoint, &note),
                7 => push_and_check(store, other, &version),
                8 => push_and_check(store, other, "chat:prod"),
                _ => push_and_check(store, other, &checkpoint),
            }
        }
        1
    });
}
