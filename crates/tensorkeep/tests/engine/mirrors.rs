//! A training loop with a mirror. Each checkpoint holds its step as its only seed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::io::Errno;
use tensorkeep::{Attempt, Best, Details, ErrorKind, Keep, Mode, Options, Result, Status, Store};

use crate::support::*;

fn options(mirror: &Store, last: u64) -> Options {
    Options { keep: Some(Keep::last(last)), mirror: Some(mirror.clone().into()), ..Options::default() }
}

fn start(local: &Store, options: Options) -> Attempt {
    Attempt::start(local, "run", options).unwrap()
}

fn resume(attempt: &Attempt) -> Result<Option<u64>> {
    Ok(attempt.resume(|reader| read(&reader))?.map(|resumed| resumed.loaded[0]))
}

fn train(attempt: &Attempt, steps: impl IntoIterator<Item = u64>) {
    steps.into_iter().for_each(|step| save_step(attempt, step, &[step]).unwrap());
}

/// Resumes, trains and closes. Returns the step that it resumed from.
fn job(local: &Store, options: Options, steps: impl IntoIterator<Item = u64>) -> Option<u64> {
    let attempt = start(local, options);
    let resumed = resume(&attempt).unwrap();
    train(&attempt, steps);
    attempt.close(Status::Finished).unwrap();
    resumed
}

/// The steps that are held, oldest first.
fn steps(place: &Place) -> Vec<u64> {
    place.open().run("run").unwrap().outputs.iter().map(|checkpoint| checkpoint.step.unwrap()).collect()
}

/// A handle that fails while the flag is set.
fn fickle(place: &Place) -> (Store, Arc<AtomicBool>) {
    let down = Arc::new(AtomicBool::new(false));
    let is_down = down.clone();
    (place.hooked(move |_| if is_down.load(SeqCst) { Verdict::Fail(Errno::HOSTUNREACH) } else { Verdict::Pass }), down)
}

fn without_mirror(last: u64) -> Options {
    Options { keep: Some(Keep::last(last)), ..Options::default() }
}

#[test]
fn a_new_machine_goes_on_with_the_latest_the_best_and_the_config() {
    let (first, second, mirror) = (Place::new(), Place::new(), Place::new());
    let keep = Some(Keep { best: Some(Best { count: 1, by: "loss".into(), mode: Mode::Min }), ..Keep::last(1) });
    let config = serde_json::json!({"lr": 3}).as_object().cloned();
    let attempt = start(&first.open(), Options { keep: keep.clone(), config, ..options(&mirror.open(), 0) });
    for (step, loss) in [(1, 0.9), (2, 0.1), (3, 0.5), (4, 0.6)] {
        let details = Details { step: Some(step), metrics: [("loss".into(), loss)].into(), ..Details::default() };
        let (state, mut bytes) = state_of(&[step]);
        attempt.save(&state, &mut bytes, attempt.plan_save(details).unwrap().unwrap()).unwrap();
    }
    attempt.close(Status::Preempted).unwrap();
    assert_eq!((steps(&mirror), mirror.open().run("run").unwrap().status), (vec![2, 4], Status::Preempted));

    let (local, warnings) = Warnings::of(&second.open());
    assert_eq!(job(&local, Options { keep, ..options(&mirror.open(), 0) }, [5]), Some(4));
    assert_eq!((steps(&second), steps(&mirror), warnings.all()), (vec![2, 5], vec![2, 5], vec![]));
    assert_eq!(local.get("run").unwrap(), mirror.open().get("run").unwrap());
    assert_eq!(local.get("run").unwrap().config["lr"], 3);
    assert_eq!(load(&local, "run@best").unwrap(), [2]);
    assert_recovers(&mirror);
}

#[test]
fn during_an_outage_training_goes_on_and_afterwards_only_what_is_kept_is_sent() {
    let (here, mirror) = (Place::new(), Place::new());
    let ((local, warnings), (remote, down)) = (Warnings::of(&here.open()), fickle(&mirror));
    let attempt = start(&local, options(&remote, 2));
    train(&attempt, [1]);
    attempt.wait_for_mirror().unwrap();
    down.store(true, SeqCst);
    train(&attempt, 2..=9);
    assert!(matches!(kind_of(attempt.wait_for_mirror()), ErrorKind::Storage { .. }));
    assert!(matches!(kind_of(resume(&start(&local, options(&remote, 2)))), ErrorKind::Storage { .. }));
    assert_eq!((steps(&here), here.keys("packs").len(), warnings.all().len()), (vec![8, 9], 2, 1));

    down.store(false, SeqCst);
    attempt.close(Status::Finished).unwrap();
    warnings.assert_mention("caught up");
    assert_eq!(steps(&mirror), [8, 9]);
    assert_eq!(kind_of(mirror.open().get("run@5")), ErrorKind::NotFound);
}

#[test]
fn a_slow_mirror_gets_whole_checkpoints_and_holds_nobody_up() {
    let (here, mirror) = (Place::new(), Place::new());
    let ((reached, has_reached), (go, may_go)) = (crossbeam_channel::unbounded(), crossbeam_channel::bounded::<()>(0));
    let slow = mirror.hooked(move |operation| {
        if operation.is("upload", "packs") {
            reached.send(()).unwrap();
            let _ = may_go.recv();
        }
        Verdict::Pass
    });
    let attempt = start(&here.open(), options(&slow, 1));
    train(&attempt, [1]);
    has_reached.recv().unwrap();
    train(&attempt, 2..=5);
    assert_eq!(steps(&here), [1, 5]);
    go.send(()).unwrap();
    has_reached.recv().unwrap();
    assert_eq!((steps(&here), steps(&mirror)), (vec![5], vec![1]));
    drop(go);
    attempt.close(Status::Finished).unwrap();
    assert_eq!((steps(&mirror), has_reached.len()), (vec![5], 0));
}

#[test]
fn a_kill_before_any_write_to_the_mirror_leaves_it_fit_to_resume_from() {
    let (here, mirror) = (Place::new(), Place::new());
    job(&here.open(), options(&mirror.open(), 1), [1]);
    let (watched, (keep, kept)) = (mirror.clone(), crossbeam_channel::unbounded());
    let remote = mirror.hooked(move |operation| {
        if ["create", "publish", "delete"].contains(&operation.kind) {
            keep.send(watched.copy()).unwrap();
        }
        Verdict::Pass
    });
    job(&here.open(), options(&remote, 1), [2]);
    assert!(kept.len() >= 8);
    for left in kept.try_iter() {
        let (survivor, fresh) = (here.copy(), Place::new());
        let reader = Options { read_only: true, ..options(&left.open(), 1) };
        assert!(matches!(job(&fresh.open(), reader, []), Some(1 | 2)));
        assert_eq!(job(&survivor.open(), options(&left.open(), 1), [3]), Some(2));
        assert_eq!((steps(&left), fresh.keys("")), (vec![3], vec![]));
        assert_recovers(&left);
    }
}

#[test]
fn of_two_histories_the_newer_attempts_goes_on_however_short_it_is() {
    for local_is_newer in [false, true] {
        let (here, elsewhere, mirror) = (Place::new(), Place::new(), Place::new());
        job(&here.open(), options(&mirror.open(), 9), [1]);
        let alone = |steps: &[u64]| job(&here.open(), without_mirror(9), steps.to_vec());
        let other = |steps: &[u64]| job(&elsewhere.open(), options(&mirror.open(), 9), steps.to_vec());
        _ = if local_is_newer { (other(&[2, 3, 4]), alone(&[20])) } else { (alone(&[2, 3, 4]), other(&[20])) };

        let (local, warnings) = Warnings::of(&here.open());
        assert_eq!(job(&local, Options { read_only: true, ..options(&mirror.open(), 9) }, []), Some(20));
        assert_eq!(job(&local, options(&mirror.open(), 9), []), Some(20));
        warnings.assert_mention("not from run@4");
        assert_eq!(steps(&mirror), [1, 2, 3, 4, 20]);
        assert_eq!(load(&local, "run").unwrap(), [20]);
        let (other, warnings) = Warnings::of(&elsewhere.open());
        assert_eq!((job(&other, options(&mirror.open(), 9), []), warnings.all()), (Some(20), vec![]));
    }
}

#[test]
fn a_rewind_in_either_store_decides_and_so_does_a_ref_that_only_the_mirror_has() {
    let (here, mirror) = (Place::new(), Place::new());
    let again = |place: &Place| job(&place.open(), options(&mirror.open(), 9), []);
    job(&here.open(), options(&mirror.open(), 9), 1..=4);
    here.open().rewind("run@2").unwrap();
    assert_eq!((again(&here), again(&Place::new())), (Some(2), Some(2)));
    job(&here.open(), without_mirror(9), [5, 6]);
    mirror.open().rewind("run@1").unwrap();
    assert_eq!((again(&here), again(&Place::new())), (Some(1), Some(1)));

    let fresh = Place::new();
    let attempt = start(&fresh.open(), options(&mirror.open(), 9));
    assert_eq!(attempt.restore("run@3", |reader| read(&reader)).unwrap().loaded, [3]);
    train(&attempt, [30]);
    attempt.close(Status::Finished).unwrap();
    assert_eq!(again(&here), Some(30));
}

#[test]
fn a_restart_reaches_the_mirror_and_spares_what_came_before() {
    for is_down in [false, true] {
        let (old, new, mirror) = (Place::new(), Place::new(), Place::new());
        job(&old.open(), options(&mirror.open(), 3), 1..=3);
        let (remote, down) = fickle(&mirror);
        down.store(is_down, SeqCst);
        let anew = start(&new.open(), Options { restart: true, ..options(&remote, 1) });
        train(&anew, [10]);
        if !is_down {
            anew.close(Status::Finished).unwrap();
        }
        drop(anew);
        assert_eq!(job(&new.open(), options(&mirror.open(), 1), [11]), Some(10));
        assert_eq!(job(&old.open(), options(&mirror.open(), 1), [12]), Some(11));
        assert_eq!((steps(&mirror), steps(&old)), (vec![1, 2, 3, 12], vec![1, 2, 3, 12]));
    }
}

#[test]
fn a_loop_that_did_not_restore_cannot_write_over_the_mirrors_run() {
    let (first, mirror) = (Place::new(), Place::new());
    job(&first.open(), options(&mirror.open(), 1), [7]);
    let (second, third) = (Place::new(), Place::new());
    let attempt = start(&second.open(), options(&mirror.open(), 1));
    assert_eq!(kind_of(save_step(&attempt, 1, &[1])), ErrorKind::Conflict);
    assert_eq!(resume(&attempt).unwrap(), Some(7));
    train(&attempt, [8]);
    attempt.close(Status::Finished).unwrap();

    let (remote, down) = fickle(&mirror);
    down.store(true, SeqCst);
    let blind = start(&third.open(), options(&remote, 1));
    train(&blind, 1..=4);
    down.store(false, SeqCst);
    assert_eq!((kind_of(blind.wait_for_mirror()), steps(&mirror)), (ErrorKind::Conflict, vec![8]));
}

#[test]
fn a_newer_attempt_on_another_machine_takes_the_run_over() {
    let (old, new, mirror) = (Place::new(), Place::new(), Place::new());
    let older = start(&old.open(), options(&mirror.open(), 9));
    train(&older, [1]);
    older.wait_for_mirror().unwrap();
    let (local, warnings) = Warnings::of(&new.open());
    let newer = start(&local, options(&mirror.open(), 9));
    assert_eq!(resume(&newer).unwrap(), Some(1));
    train(&older, [2, 3]);
    older.wait_for_mirror().unwrap();
    train(&newer, [20]);
    newer.wait_for_mirror().unwrap();
    warnings.assert_mention("not from run@3");

    train(&older, [4]);
    assert_eq!(kind_of(older.wait_for_mirror()), ErrorKind::RunTakenOver);
    assert_eq!(kind_of(save_step(&older, 5, &[5])), ErrorKind::RunTakenOver);
    older.close(Status::Failed).unwrap();
    assert_eq!(steps(&mirror), [1, 2, 3, 20]);
    assert_eq!(job(&old.open(), options(&mirror.open(), 9), []), Some(20));
}

#[test]
fn a_restore_falls_back_across_both_stores() {
    let (here, mirror) = (Place::new(), Place::new());
    let harm = |place: &Place, step: u64| {
        let bytes = noise(step, 64);
        for key in place.keys("packs") {
            place.read(&key).windows(64).position(|found| found == bytes).inspect(|&at| place.flip(&key, at, 0));
        }
    };
    job(&here.open(), options(&mirror.open(), 3), 1..=3);
    harm(&here, 3);
    assert_eq!(job(&here.open(), options(&mirror.open(), 3), []), Some(3));
    assert_eq!(load(&here.open(), "run").unwrap(), [3]);

    harm(&mirror, 3);
    let fresh = Place::new();
    let resumed = start(&fresh.open(), options(&mirror.open(), 3)).resume(|reader| read(&reader)).unwrap().unwrap();
    assert_eq!((resumed.loaded, resumed.skipped.len(), resumed.skipped[0].step), (vec![2], 1, Some(3)));
    // Whoever has a sound copy mends the mirror's.
    job(&here.open(), options(&mirror.open(), 3), []);
    assert_eq!(load(&mirror.open(), "run").unwrap(), [3]);

    let ruined = Place::new();
    job(&Place::new().open(), options(&ruined.open(), 1), [1]);
    harm(&ruined, 1);
    let fresh = Place::new();
    assert_eq!(kind_of(resume(&start(&fresh.open(), options(&ruined.open(), 1)))), ErrorKind::Damaged);
}

#[test]
fn what_is_pinned_or_registered_outlives_the_local_store() {
    let (first, second, mirror) = (Place::new(), Place::new(), Place::new());
    job(&first.open(), options(&mirror.open(), 3), 1..=3);
    first.open().pin("run@1", true).unwrap();
    first.open().register("run@2", "model").unwrap();
    job(&first.open(), options(&mirror.open(), 1), [4]);
    job(&second.open(), options(&mirror.open(), 1), [5]);
    assert_eq!(steps(&mirror), [1, 2, 5]);
}
