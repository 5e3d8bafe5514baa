//! A rival's whole operation at every point of another, and real threads.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use tensorkeep::{ErrorKind, Store};

use crate::support::*;

fn collect(store: &Store) {
    store.gc().unwrap();
}

fn remove_and_collect(run: &'static str) -> impl Fn(&Store) {
    move |store| {
        store.remove(&[run]).unwrap();
        collect(store);
    }
}

#[test]
fn a_save_survives_the_retirement_of_what_it_shares_and_what_it_wrote() {
    let mut rewrites = 0;
    at_every_point(&store_of(&[("old", &[1, 2])]), |place, point| {
        save(&point.racing(place, remove_and_collect("old")), "new", &[1, 3]).unwrap();
        assert_eq!(load(&place.open(), "new").unwrap(), [1, 3]);
        rewrites += usize::from(place.open().get("new").unwrap().added > 2 * SIZE as u64);
        assert_recovers(place);
    });
    assert!(rewrites > 10);
}

#[test]
fn a_save_survives_having_its_own_files_taken_for_orphans() {
    at_every_point(&store_of(&[("old", &[1])]), |place, point| {
        save(&point.racing(place, collect), "new", &[2, 3]).unwrap();
        assert_eq!(load(&place.open(), "new").unwrap(), [2, 3]);
        assert_recovers(place);
    });
}

#[test]
fn a_save_survives_the_repacking_of_what_it_shares() {
    at_every_point(&store_with_garbage(), |place, point| {
        save(&point.racing(place, collect), "new", &[1, 3, 8, 6]).unwrap();
        assert_eq!(load(&place.open(), "new").unwrap(), [1, 3, 8, 6]);
        assert_recovers(place);
    });
}

#[test]
fn two_first_saves_make_one_store() {
    at_every_point(&Place::new(), |place, point| {
        save(&point.racing(place, |store| _ = save(store, "run", &[1, 2]).unwrap()), "run", &[2, 3]).unwrap();
        assert_eq!(held(&place.open()).len(), 1 + usize::from(point.was_reached()));
        assert_recovers(place);
    });
}

#[test]
fn clean_up_spares_what_a_save_comes_to_share() {
    at_every_point(&store_with_garbage(), |place, point| {
        collect(&point.racing(place, |store| _ = save(store, "new", &[3, 8, 6]).unwrap()));
        assert_eq!(held(&place.open()).len(), 1 + usize::from(point.was_reached()));
        assert_recovers(place);
    });
}

#[test]
fn clean_up_spares_orphans_that_are_committed_meanwhile() {
    // The save's files are there from the start, and its entry arrives at the point.
    let start = store_of(&[("old", &[1]), ("new", &[2, 3])]);
    let entry = start.read(&entry_key(1));
    start.delete(&entry_key(1));
    at_every_point(&start, |place, point| {
        let (shared, late) = (place.clone(), entry.clone());
        let commit = move |_: &Store| {
            if !shared.path(&entry_key(1)).exists() {
                shared.write(&entry_key(1), &late);
            }
        };
        collect(&point.racing(place, commit));
        let is_committed = place.read(&entry_key(1)) == entry;
        assert_eq!(load(&place.open(), "new").ok(), is_committed.then(|| vec![2, 3]));
        assert_recovers(place);
    });
}

#[test]
fn two_clean_ups_do_not_take_each_others_copies() {
    at_every_point(&store_with_garbage(), |place, point| {
        collect(&point.racing(place, collect));
        assert_eq!(load(&place.open(), "kept").unwrap(), KEPT);
        assert_recovers(place);
    });
}

#[test]
fn clean_up_does_not_rely_on_a_copy_that_another_retires() {
    // Two saves at once have each stored seeds 1 and 2.
    let start = store_of(&[("other", &[9])]);
    let (raced, shared) = (AtomicBool::new(false), start.clone());
    let store = start.hooked(move |operation| {
        if operation.is("upload", "manifests") && !raced.swap(true, SeqCst) {
            save(&shared.open(), "first", &[1, 2, 3]).unwrap();
        }
        Verdict::Pass
    });
    save(&store, "second", &[1, 2]).unwrap();
    assert!(start.bytes_in("packs") > 6 * SIZE as u64);

    at_every_point(&start, |place, point| {
        collect(&point.racing(place, remove_and_collect("first")));
        assert_eq!(load(&place.open(), "second").unwrap(), [1, 2]);
        assert_recovers(place);
    });
}

#[test]
fn a_load_follows_chunks_that_are_repacked() {
    at_every_point(&store_with_garbage(), |place, point| {
        assert_eq!(load(&point.racing(place, collect), "kept").unwrap(), KEPT);
    });
}

#[test]
fn a_load_follows_chunks_that_are_repacked_again_and_again() {
    // Each checkpoint needs a little less of the one pack than the one before, so each removal moves the rest.
    let place = Place::new();
    (1..=20).rev().for_each(|count| _ = save(&place.open(), "run", &Vec::from_iter(1..=count)).unwrap());
    let (to_remove, shared) = (Mutex::new(held(&place.open()).split_off(1)), place.clone());
    let store = place.hooked(move |operation| {
        if operation.is("stat", "packs")
            && let Some(oldest) = to_remove.lock().unwrap().pop()
        {
            shared.open().remove(&[oldest.id.to_string()]).and_then(|_| shared.open().gc()).unwrap();
        }
        Verdict::Pass
    });
    assert_eq!(load(&store, "run").unwrap(), [1]);
    assert_eq!(held(&store).len(), 1);
}

#[test]
fn a_checkpoint_that_is_removed_during_its_load_is_gone_and_not_damaged() {
    at_every_point(&store_with_garbage(), |place, point| {
        match load(&point.racing(place, remove_and_collect("kept")), "kept") {
            Ok(seeds) => assert_eq!(seeds, KEPT),
            Err(error) => assert_eq!(*error.kind(), ErrorKind::NotFound, "{error}"),
        }
    });
}

#[test]
fn damage_is_reported_even_while_other_runs_keep_cleaning_up() {
    let place = store_of(&[("run", &[1])]);
    place.flip(&place.only("packs"), 100, 0);
    let (searches, shared) = (AtomicU64::new(0), place.clone());
    let store = place.hooked(move |operation| {
        if operation.is("list", "packs") {
            assert!(searches.fetch_add(1, SeqCst) < 20, "the load searches for ever");
            save(&shared.open(), "busy", &[2]).unwrap();
            remove_and_collect("busy")(&shared.open());
        }
        Verdict::Pass
    });
    assert_eq!(kind_of(load(&store, "run")), ErrorKind::Damaged);
}

#[test]
fn verify_does_not_take_clean_up_for_damage() {
    let start = store_with_garbage();
    save(&start.open(), "going", &[3, 7]).unwrap();
    at_every_point(&start, |place, point| {
        let report = point.racing(place, remove_and_collect("going")).verify().unwrap();
        assert!(report.ok && report.notes.is_empty(), "{report:?}");
        assert!(!place.open().get("kept").unwrap().damaged);
    });
}

#[test]
fn threads_save_load_and_collect_at_once() {
    let place = store_of(&[("base", &[0])]);
    let (shared, done) = (place.open(), AtomicBool::new(false));
    let train = |number: u64| {
        let store = if number < 2 { shared.clone() } else { place.open() };
        let run = format!("run{number}");
        let attempt = attempt(&store, &run, 1).unwrap();
        for step in 1..=25 {
            let seeds = [0, step / 4, 100 + step % 3, 1000 * (number + 1) + step];
            save_step(&attempt, step, &seeds).unwrap();
            assert_eq!(load(&store, &run).unwrap(), seeds);
        }
    };
    thread::scope(|scope| {
        for store in [shared.clone(), place.open()] {
            let done = &done;
            scope.spawn(move || {
                while !done.load(SeqCst) {
                    assert!(store.gc().err().is_none_or(|error| *error.kind() == ErrorKind::Conflict));
                    let report = store.verify().unwrap();
                    assert!(report.ok, "{report:?}");
                }
            });
        }
        let outcomes = [0, 1, 2, 3].map(|number| scope.spawn(move || train(number))).map(|thread| thread.join());
        done.store(true, SeqCst);
        assert!(outcomes.iter().all(Result::is_ok));
    });
    assert_eq!(held(&shared).len(), 5);
    assert_recovers(&place);
}
