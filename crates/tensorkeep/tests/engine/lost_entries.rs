//! A damaged or missing log entry costs at most what it recorded.

use tensorkeep::ErrorKind;

use crate::support::*;

const HARMS: [fn(&Place, &str); 4] = [
    |place, key| place.flip(key, 20, 0),
    |place, key| place.write(key, b""),
    |place, key| place.write(key, &place.read(&entry_key(0))),
    |place, key| place.delete(key),
];

#[test]
fn reads_and_saves_go_on_with_a_warning_and_deletion_stops() {
    for harm in HARMS {
        let place = store_of(&[("a", &[1]), ("b", &[2]), ("c", &[2, 3])]);
        harm(&place, &entry_key(1));
        let before = place.contents();
        let (store, warnings) = Warnings::of(&place.open());
        assert_eq!([load(&store, "a").unwrap(), load(&store, "c").unwrap()], [&[1][..], &[2, 3]]);
        warnings.assert_mention(&entry_key(1));
        assert!(!store.verify().unwrap().ok);
        assert_eq!(kind_of(store.gc()), ErrorKind::Damaged);

        let attempt = attempt(&store, "d", 1).unwrap();
        (4..6).for_each(|step| save_step(&attempt, step, &[step]).unwrap());
        warnings.assert_mention("could not delete old checkpoints");
        assert_eq!(assert_intact(&place), (1..6).collect());
        assert!(before.iter().all(|(key, bytes)| place.read(key) == *bytes));
        assert_eq!(place.path(&entry_key(1)).exists(), before.contains_key(&entry_key(1)));
    }
}

#[test]
fn what_is_saved_meanwhile_stays_the_latest_when_the_entries_come_back() {
    let place = store_of(&[("run", &[1]), ("run", &[2]), ("run", &[3]), ("run", &[4]), ("other", &[5])]);
    let hidden = [1, 2, 3].map(entry_key).map(|key| (place.read(&key), key));
    hidden.iter().for_each(|(_, key)| place.delete(key));
    save(&place.open(), "run", &[6]).unwrap();
    hidden.iter().for_each(|(bytes, key)| place.write(key, bytes));
    assert_eq!(load(&place.open(), "run").unwrap(), [6]);
}

#[test]
fn what_is_recovered_joins_no_run_of_the_user() {
    let place = store_of(&[("recovered", &[1]), ("lost", &[2]), ("other", &[3])]);
    place.delete(&entry_key(1));
    let store = place.open();
    store.repair(None, false).unwrap();
    assert_eq!(["recovered", "recovered-2"].map(|run| load(&store, run).unwrap()), [[1], [2]]);
}

#[test]
fn a_lost_pin_does_not_let_its_checkpoint_be_removed() {
    let place = store_of(&[("run", &[1])]);
    place.open().pin("run", true).unwrap();
    place.flip(&entry_key(1), 20, 0);
    assert_eq!(kind_of(place.open().remove(&["run"])), ErrorKind::Damaged);
}

#[test]
fn chunks_are_found_without_the_entry_that_moved_them() {
    for harm in HARMS {
        let place = store_with_garbage();
        place.open().gc().unwrap();
        save(&place.open(), "later", &[6]).unwrap();
        harm(&place, &entry_key(4));
        assert_eq!(load(&place.open(), "kept").unwrap(), KEPT);
        assert!(place.open().verify().unwrap().damaged.is_empty());
    }
}

#[test]
fn a_save_shares_nothing_that_a_lost_entry_may_have_retired() {
    let place = store_of(&[("old", &[1])]);
    let pack = place.only("packs");
    let bytes = place.read(&pack);
    place.open().remove(&["old"]).and_then(|_| place.open().gc()).unwrap();
    // Retired, and about to be deleted.
    place.write(&pack, &bytes);
    place.flip(&entry_key(2), 20, 0);

    save(&place.open(), "new", &[1]).unwrap();
    place.delete(&pack);
    assert_eq!(load(&place.open(), "new").unwrap(), [1]);
    assert!(save(&place.open(), "newer", &[1]).unwrap().added < SIZE as u64);
}

#[test]
fn a_save_survives_a_retirement_that_it_cannot_read() {
    at_every_point(&store_of(&[("old", &[1])]), |place, point| {
        let shared = place.clone();
        let store = point.racing(place, move |store| {
            store.remove(&["old"]).and_then(|_| store.gc()).unwrap();
            shared.flip(shared.keys("log").last().unwrap(), 20, 0);
        });
        save(&store, "new", &[1, 2]).unwrap();
        assert_eq!(load(&place.open(), "new").unwrap(), [1, 2]);
    });
}

#[test]
fn an_open_handle_notices_that_the_entry_was_put_back() {
    for harm in HARMS {
        let place = store_of(&[("a", &[1]), ("b", &[2]), ("c", &[3])]);
        let backup = place.read(&entry_key(1));
        harm(&place, &entry_key(1));
        let store = place.open();
        assert_eq!(kind_of(store.gc()), ErrorKind::Damaged);

        place.write(&entry_key(1), &backup);
        store.gc().unwrap();
        assert_eq!(load(&store, "b").unwrap(), [2]);
    }
}

#[test]
fn losing_the_last_entry_without_a_trace_loses_no_chunk_that_it_moved() {
    let place = store_with_garbage();
    place.open().gc().unwrap();
    place.delete(&entry_key(4));
    for _ in 0..2 {
        place.open().gc().unwrap();
        assert_eq!(load(&place.open(), "kept").unwrap(), KEPT);
    }
}

#[test]
fn a_run_whose_only_checkpoint_is_lost_does_not_silently_start_over() {
    let place = Place::new();
    save_step(&attempt(&place.open(), "run", 1).unwrap(), 1, &[1]).unwrap();
    place.flip(&entry_key(1), 20, 0);
    assert_eq!(kind_of(attempt(&place.open(), "run", 1)), ErrorKind::Damaged);
}
