//! Repair, for each thing that a lost entry may have been.

use tensorkeep::{Checkpoint, ErrorKind};

use crate::support::*;

const HARMS: [fn(&Place, &str); 2] = [|place, key| place.flip(key, 20, 0), |place, key| place.delete(key)];

fn runs(checkpoints: &[Checkpoint]) -> Vec<&str> {
    checkpoints.iter().map(|checkpoint| checkpoint.run.as_str()).collect()
}

/// Repairs, and checks that a dry run foretells it, that no file changes, and that a second repair has nothing to do.
fn repair(place: &Place, mirror: Option<&Place>) -> tensorkeep::Repaired {
    let (before, mirror) = (place.contents(), mirror.map(Place::open));
    let foretold = place.open().repair(mirror.as_ref(), true).unwrap();
    assert!(place.contents() == before);
    let repaired = place.open().repair(mirror.as_ref(), false).unwrap();
    assert_eq!((foretold.ok, &foretold.healed, &foretold.pinned), (repaired.ok, &repaired.healed, &repaired.pinned));
    assert_eq!(runs(&foretold.recovered), runs(&repaired.recovered));
    assert!(before.iter().all(|(key, bytes)| key == "tensorkeep.json" || place.read(key) == *bytes));
    let after = place.contents();
    place.open().repair(mirror.as_ref(), false).unwrap();
    assert!(place.contents() == after);
    assert_eq!(place.open().verify().unwrap().ok, repaired.ok);
    repaired
}

#[test]
fn a_lost_commit_comes_back_and_with_a_mirror_so_does_its_record() {
    for (harm, with_mirror) in HARMS.iter().flat_map(|harm| [(harm, false), (harm, true)]) {
        let place = store_of(&[("a", &[1]), ("b", &[1, 2]), ("c", &[3])]);
        let mirror = place.copy();
        harm(&place, &entry_key(1));
        let repaired = repair(&place, Some(&mirror).filter(|_| with_mirror));
        let run = if with_mirror { "b" } else { "recovered" };
        assert!(repaired.ok && repaired.lost[0].contains(&entry_key(1)));
        assert_eq!(runs(&repaired.recovered), [run]);

        place.open().remove(&["a", "c"]).unwrap();
        assert!(place.open().gc().unwrap().freed > SIZE as u64);
        assert_eq!(load(&place.open(), run).unwrap(), [1, 2]);
        assert_eq!(assert_intact(&place), [1, 2].into());
    }
}

#[test]
fn a_commit_that_vanished_from_the_end_comes_back() {
    let place = store_of(&[("a", &[1]), ("b", &[2])]);
    place.delete(&entry_key(1));
    assert_eq!(runs(&repair(&place, None).recovered), ["recovered"]);
    place.open().gc().unwrap();
    assert_eq!(assert_intact(&place), [1, 2].into());
}

#[test]
fn after_a_lost_retirement_nothing_relies_on_what_is_yet_to_be_deleted() {
    let place = store_with_garbage();
    let before = place.contents();
    place.open().gc().unwrap();
    let late: Vec<_> = before.iter().filter(|(key, _)| !place.path(key).exists()).collect();
    late.iter().for_each(|(key, bytes)| place.write(key, bytes));
    place.flip(&entry_key(4), 20, 0);

    assert!(repair(&place, None).ok);
    save(&place.open(), "new", &[1, 3, 8]).unwrap();
    place.open().gc().unwrap();
    late.iter().filter(|(key, _)| place.path(key).exists()).for_each(|(key, _)| place.delete(key));
    assert_eq!(assert_intact(&place), [1, 2, 3, 5, 8].into());
}

#[test]
fn retention_does_not_take_what_a_lost_entry_protected() {
    let place = Place::new();
    save_step(&attempt(&place.open(), "run", 1).unwrap(), 1, &[1]).unwrap();
    place.open().register("run", "chat").unwrap();
    let registration = place.keys("log").pop().unwrap();
    place.open().alias("chat:1", "prod").unwrap();
    place.delete(&registration);

    let repaired = repair(&place, None);
    assert!(runs(&repaired.pinned) == ["run"] && repaired.lost[1].contains("chat:1"), "{repaired:?}");
    let attempt = attempt(&place.open(), "run", 1).unwrap();
    (2..=3).for_each(|step| save_step(&attempt, step, &[step]).unwrap());
    assert_eq!(assert_intact(&place), [1, 3].into());
    assert_eq!(place.open().register("run", "chat").unwrap().version, 2);
    assert_eq!(kind_of(place.open().get("chat:prod")), ErrorKind::Damaged);
}

#[test]
fn what_is_still_known_of_a_lost_entry_is_kept() {
    let place = store_of(&[("a", &[1]), ("b", &[2]), ("c", &[3])]);
    let witness = place.open();
    let before = held(&witness);
    place.delete(&entry_key(1));
    let repaired = witness.repair(None, false).unwrap();
    assert!(repaired.fixed.len() == 1 && repaired.lost.is_empty() && repaired.recovered.is_empty());
    assert_eq!(held(&place.open()), before);
}

#[test]
fn all_agree_afterwards_whatever_they_saw_of_the_lost_entry() {
    let place = store_of(&[("a", &[1]), ("b", &[2]), ("c", &[3])]);
    let (witness, backup) = (place.open(), place.read(&entry_key(1)));
    held(&witness);
    place.delete(&entry_key(1));
    repair(&place, None);
    let after = held(&place.open());
    place.write(&entry_key(1), &backup);
    assert_eq!([held(&witness), held(&place.open())], [after.clone(), after]);
}

#[test]
fn chunks_and_manifests_heal_from_a_mirror_and_stay_until_there_is_one() {
    for (harm, directory) in HARMS.iter().flat_map(|harm| [(harm, "packs"), (harm, "manifests")]) {
        let place = store_of(&[("run", &[1, 2])]);
        let mirror = place.copy();
        harm(&place, &place.only(directory));
        let repaired = repair(&place, Some(&store_of(&[("other", &[7])])));
        assert!(!repaired.ok && runs(&repaired.damaged) == ["run"] && repaired.lost.len() == 1);
        let evidence = (place.keys("packs"), place.keys("manifests"));
        place.open().gc().unwrap();
        assert_eq!((place.keys("packs"), place.keys("manifests")), evidence);

        assert_eq!(runs(&repair(&place, Some(&mirror)).healed), ["run"]);
        assert!(!place.open().get("run").unwrap().damaged);
        assert_recovers(&place);
    }
}

#[test]
fn what_cannot_be_read_of_a_lost_commit_outlives_clean_up() {
    for directory in ["packs", "manifests"] {
        let place = store_of(&[("run", &[1, 2])]);
        let (key, pack) = (place.only(directory), place.only("packs"));
        place.flip(&key, place.read(&key).len() - 20, 0);
        let damaged = place.read(&key);
        place.flip(&entry_key(0), 20, 0);
        assert_eq!(runs(&repair(&place, None).damaged), ["recovered"]);
        place.open().gc().unwrap();
        assert!(place.path(&pack).exists() && place.read(&place.only(directory)) == damaged);
    }
}

#[test]
fn the_marker_is_written_again() {
    for harm in HARMS {
        let place = store_of(&[("run", &[1])]);
        let marker = place.read("tensorkeep.json");
        harm(&place, "tensorkeep.json");
        assert_eq!(repair(&place, None).fixed.len(), 1);
        assert_eq!(place.read("tensorkeep.json"), marker);
    }
}
