//! Kills, failures and lost replies at every storage operation.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use rustix::io::Errno;
use tensorkeep::{ErrorKind, Store};

use crate::support::*;

#[test]
fn a_kill_during_the_first_save_leaves_a_usable_place() {
    at_every_point(&Place::new(), |place, point| {
        let store = point.killing(place);
        let acknowledged = save(&store, "run", &[1, 2]).is_ok();
        assert!(held(&place.open()).len() >= acknowledged.into());
        assert_recovers(place);
    });
}

#[test]
fn what_a_killed_first_save_left_can_be_collected_before_there_is_a_log() {
    let place = Place::new();
    let store = place.hooked(|operation| match operation.is("create", "log/0") {
        true => Verdict::Fail(Errno::IO),
        false => Verdict::Pass,
    });
    assert!(save(&store, "run", &[1]).is_err());
    assert!(place.open().gc().unwrap().freed > SIZE as u64);
    assert!(place.keys("packs").is_empty() && place.keys("manifests").is_empty());
}

#[test]
fn a_kill_during_a_save_leaves_the_old_checkpoint_or_the_new() {
    at_every_point(&store_of(&[("run", &[1, 2])]), |place, point| {
        let acknowledged = save(&point.killing(place), "run", &[2, 3]).is_ok();
        assert_eq!(load(&place.open(), "run").unwrap(), if acknowledged { [2, 3] } else { [1, 2] });
        assert_recovers(place);
    });
}

#[test]
fn a_kill_during_retention_leaves_a_checkpoint_to_resume_from() {
    at_every_point(&store_of(&[("run", &[1, 2])]), |place, point| {
        let saved = attempt(&point.killing(place), "run", 1).and_then(|attempt| save_step(&attempt, 1, &[2, 3]));
        assert_eq!(load(&place.open(), "run").unwrap(), if saved.is_ok() { [2, 3] } else { [1, 2] });

        // The next attempt tidies up by itself.
        place.end_grace();
        save_step(&attempt(&place.open(), "run", 1).unwrap(), 1, &[2, 4]).unwrap();
        assert_eq!(assert_intact(place), [2, 4].into());
        assert_eq!(place.open().usage().unwrap().unused, 0);
        assert!(place.bytes_in("packs") < 3 * SIZE as u64);
    });
}

#[test]
fn a_kill_during_clean_up_loses_nothing() {
    at_every_point(&store_with_garbage(), |place, point| {
        let _ = point.killing(place).gc();
        assert_eq!(load(&place.open(), "kept").unwrap(), KEPT);
        assert_recovers(place);
    });
}

#[test]
fn one_failure_in_a_save_is_reported_as_it_was_and_the_handle_goes_on() {
    at_every_point(&store_of(&[("run", &[1, 2])]), |place, point| {
        let store = point.failing(place, Verdict::Fail(Errno::IO), false);
        if let Err(error) = save(&store, "run", &[2, 3]) {
            assert!(matches!(error.kind(), ErrorKind::Storage { errno: Some(5), .. }), "{error}");
            assert_eq!(load(&place.open(), "run").unwrap(), [1, 2]);
            assert!(place.keys("").iter().all(|key| !key.ends_with(".tmp")));
            save(&store, "run", &[2, 3]).unwrap();
        }
        assert_eq!(load(&place.open(), "run").unwrap(), [2, 3]);
        assert_recovers(place);
    });
}

#[test]
fn one_failure_in_clean_up_is_never_taken_for_garbage() {
    at_every_point(&store_with_garbage(), |place, point| {
        let _ = point.failing(place, Verdict::Fail(Errno::IO), false).gc();
        assert_eq!(load(&place.open(), "kept").unwrap(), KEPT);
        assert_recovers(place);
    });
}

#[test]
fn one_failure_in_a_load_is_never_taken_for_damage() {
    at_every_point(&store_with_garbage(), |place, point| {
        match load(&point.failing(place, Verdict::Fail(Errno::IO), false), "kept") {
            Ok(seeds) => assert_eq!(seeds, KEPT),
            Err(error) => assert!(matches!(error.kind(), ErrorKind::Storage { .. }), "{error}"),
        }
    });
}

#[test]
fn a_full_disk_fails_a_save_without_litter() {
    let place = store_of(&[("run", &[1])]);
    let before = place.contents();
    let store = place.hooked(|operation| match operation.is("append", "manifests") {
        true => Verdict::Fail(Errno::NOSPC),
        false => Verdict::Pass,
    });
    let ErrorKind::Storage { errno, .. } = kind_of(save(&store, "run", &[2])) else { panic!("not a storage error") };
    assert_eq!(errno, Some(Errno::NOSPC.raw_os_error()));
    assert!(place.contents() == before);
}

#[test]
fn clean_up_makes_room_on_a_full_disk() {
    let place = store_with_garbage();
    let reserve = place.path("summaries/reserve");
    let store = place.hooked(move |operation| match operation.kind {
        "upload" => Verdict::Fail(Errno::NOSPC),
        "create" if reserve.exists() => Verdict::Fail(Errno::NOSPC),
        _ => Verdict::Pass,
    });
    assert!(store.gc().unwrap().freed > 2 * SIZE as u64);
    assert_recovers(&place);
}

/// Loses the reply to the first log entry, just after `rival` has run.
fn losing_a_reply(place: &Place, written: bool, rival: fn(&Store)) -> Store {
    let (lost, shared) = (AtomicBool::new(false), place.clone());
    place.hooked(move |operation| {
        if !operation.is("create", "log") || lost.swap(true, SeqCst) {
            return Verdict::Pass;
        }
        rival(&shared.open());
        Verdict::LoseReply { written }
    })
}

#[test]
fn a_lost_reply_commits_exactly_once() {
    let rivals: [fn(&Store); 2] = [|_| (), |store| _ = save(store, "rival", &[3]).unwrap()];
    for (written, rivals_saves) in [(true, 0), (false, 0), (true, 1), (false, 1)] {
        let place = store_of(&[("run", &[1])]);
        save(&losing_a_reply(&place, written, rivals[rivals_saves]), "run", &[2]).unwrap();
        assert_eq!(load(&place.open(), "run").unwrap(), [2]);
        assert_eq!([place.keys("log").len(), held(&place.open()).len()], [2 + rivals_saves; 2]);
    }
}

#[test]
fn a_lost_reply_does_not_let_clean_up_delete_what_a_rival_committed() {
    for written in [true, false] {
        let place = store_with_garbage();
        losing_a_reply(&place, written, |store| _ = save(store, "rival", &[3, 8]).unwrap()).gc().unwrap();
        assert_eq!(load(&place.open(), "rival").unwrap(), [3, 8]);
        assert_recovers(&place);
    }
}

#[test]
fn an_entry_that_never_arrives_is_an_error_and_nothing_is_deleted() {
    let place = store_with_garbage();
    let before = place.keys("");
    let store = place.hooked(|operation| match operation.is("create", "log") {
        true => Verdict::LoseReply { written: false },
        false => Verdict::Pass,
    });
    assert!(matches!(kind_of(store.gc()), ErrorKind::Storage { .. }));
    assert!(before.iter().all(|key| place.path(key).exists()));
}

#[test]
fn a_lost_reply_for_the_marker_does_not_fail_the_first_save() {
    let place = Place::new();
    let store = place.hooked(|operation| match operation.is("create", "tensorkeep.json") {
        true => Verdict::LoseReply { written: true },
        false => Verdict::Pass,
    });
    save(&store, "run", &[1]).unwrap();
    assert!(place.path(".gitignore").exists());
}

#[test]
fn objects_are_durable_and_visible_before_the_entry_that_names_them() {
    let place = store_with_garbage();
    let works: [fn(&Store); 2] = [|store| _ = save(store, "run", &[6]).unwrap(), |store| _ = store.gc().unwrap()];
    for work in works {
        let (store, trace) = place.traced();
        work(&store);
        let steps = ["finish", "publish", "create log", "delete"];
        let step_of = |operation: &String| steps.iter().position(|step| operation.starts_with(step));
        let order: Vec<_> = trace.lock().unwrap().iter().filter_map(step_of).collect();
        assert!(order.is_sorted() && (0..3).all(|step| order.contains(&step)), "{order:?}");
    }
}

/// Makes the first `count` deletions fail.
fn with_busy_files(place: &Place, count: usize) -> Store {
    let deletions = Arc::new(AtomicUsize::new(0));
    place.hooked(move |operation| match operation.kind == "delete" && deletions.fetch_add(1, SeqCst) < count {
        true => Verdict::Fail(Errno::BUSY),
        false => Verdict::Pass,
    })
}

#[test]
fn a_rivals_retirement_is_made_durable_before_it_is_acted_on() {
    let place = store_of(&[("run", &[1])]);
    place.open().remove(&["run"]).unwrap();
    // For all that the next clean-up knows, this one died before it synced its entry.
    with_busy_files(&place, usize::MAX).gc().unwrap();
    let (store, trace) = place.traced();
    store.gc().unwrap();
    let trace = trace.lock().unwrap();
    let first_deletion = trace.iter().position(|operation| operation.starts_with("delete")).unwrap();
    assert!(trace[..first_deletion].contains(&"sync log/000000000".into()));
}

#[test]
fn a_file_that_cannot_be_deleted_is_left_for_the_next_clean_up() {
    let place = store_with_garbage();
    let (store, warnings) = Warnings::of(&with_busy_files(&place, 4));
    assert_eq!(store.gc().unwrap().left, 4);
    warnings.assert_mention("will try again");

    // The retired packs are still there, and must not be shared.
    save(&store, "new", &[3, 8]).unwrap();
    assert_eq!(store.gc().unwrap().left, 0);
    assert_eq!(store.usage().unwrap().unused, 0);
    assert_recovers(&place);
}

#[test]
fn training_goes_on_past_a_busy_file_and_deletes_it_later() {
    let place = Place::new();
    let (store, warnings) = Warnings::of(&with_busy_files(&place, 2));
    let attempt = attempt(&store, "run", 1).unwrap();
    (1..=3).for_each(|step| save_step(&attempt, step, &[step]).unwrap());
    warnings.assert_mention("will try again");
    assert_eq!([place.keys("packs").len(), place.keys("manifests").len()], [1, 1]);
}
