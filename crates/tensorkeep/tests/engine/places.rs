//! Stores that move, change under a handle, or share their directory.

use std::sync::Mutex;

use tensorkeep::{ErrorKind, Filter, Store};

use crate::support::*;

#[test]
fn a_copy_is_a_store_of_its_own() {
    let original = store_with_garbage();
    let copy = original.copy();
    let location = original.root().as_os_str().as_encoded_bytes();
    assert!(copy.contents().values().all(|bytes| bytes.windows(location.len()).all(|window| window != location)));
    drop(original);
    assert_recovers(&copy);
    assert_eq!(load(&copy.open(), "kept").unwrap(), KEPT);
}

#[test]
fn a_handle_follows_a_store_that_is_replaced_under_it() {
    let backup = store_of(&[("run", &[1])]);
    let sibling = backup.copy();
    save(&sibling.open(), "run", &[3]).unwrap();
    let stranger = store_of(&[("other", &[4]), ("other", &[5]), ("run", &[6])]);
    for (replacement, latest) in [(&backup, 1), (&sibling, 3), (&stranger, 6)] {
        let place = backup.copy();
        let store = place.open();
        save(&store, "run", &[2]).and_then(|_| load(&store, "run")).unwrap();
        place.replace_with(replacement);

        assert_eq!(load(&store, "run").unwrap(), [latest]);
        save(&store, "run", &[1, 2]).and_then(|_| store.gc()).unwrap();
        assert_eq!(held(&store).len(), held(&replacement.open()).len() + 1);
        assert_recovers(&place);
    }
}

#[test]
fn a_handle_makes_a_deleted_store_again() {
    let place = Place::new();
    let store = place.open();
    save(&store, "run", &[1]).unwrap();
    std::fs::remove_dir_all(place.root()).unwrap();
    assert_eq!(kind_of(store.get("run")), ErrorKind::NotFound);
    save(&store, "run", &[1]).unwrap();
    assert_eq!(assert_intact(&place), [1].into());
}

#[test]
fn a_save_starts_over_in_a_store_that_was_replaced_while_it_wrote() {
    for place in [store_of(&[("old", &[1])]), Place::new()] {
        let (shared, replacement) = (place.clone(), Mutex::new(Some(store_of(&[("other", &[4])]))));
        let store = place.hooked(move |operation| {
            if let Some(replacement) = replacement.lock().unwrap().take_if(|_| operation.is("upload", "manifests")) {
                shared.replace_with(&replacement);
            }
            Verdict::Pass
        });
        save(&store, "run", &[1, 2]).unwrap();
        assert_eq!(assert_intact(&place), [1, 2, 4].into());
    }
}

#[test]
fn stray_files_are_ignored_and_never_deleted() {
    let place = store_with_garbage();
    let names = ["notes.txt", "model.pt.tmp", ".nfs0001", "ABCDEF0123456789ABCDEF0123456789", "7", "deep/er"];
    let directories = ["", "packs/", "manifests/", "log/", "log/000000000/", "summaries/"];
    let strays: Vec<_> = directories.iter().flat_map(|place| names.map(|name| format!("{place}{name}"))).collect();
    strays.iter().for_each(|key| place.write(key, b"mine"));
    place.end_grace();

    let store = place.open();
    save_step(&attempt(&store, "kept", 1).unwrap(), 1, &[1]).unwrap();
    store.gc().unwrap();
    assert!(store.verify().unwrap().ok);
    assert!(strays.iter().all(|key| place.read(key) == b"mine"));
}

#[test]
fn a_store_is_made_beside_other_files_unless_its_names_are_taken() {
    let place = Place::new();
    place.write(".gitignore", b"mine");
    save(&place.open(), "run", &[1]).unwrap();
    assert_eq!([place.read(".gitignore"), place.read("packs/.gitignore")], [&b"mine"[..], b"*\n"]);

    for key in ["log/train.txt", "packs", "tensorkeep.json"] {
        let place = Place::new();
        place.write(key, b"mine");
        assert_eq!(kind_of(save(&place.open(), "run", &[1])), ErrorKind::Conflict);
        assert_eq!(place.keys(""), [key]);
    }
}

#[test]
fn reading_what_is_not_a_store_says_so_and_changes_nothing() {
    let place = Place::new();
    place.write("notes.txt", b"mine");
    let store = place.open();
    let listed = store.checkpoints(&Filter::default());
    let kinds = [kind_of(listed), kind_of(store.get("run")), kind_of(store.gc()), kind_of(store.verify())];
    assert!(kinds.iter().all(|kind| *kind == ErrorKind::NotFound), "{kinds:?}");
    assert!(matches!(kind_of(Store::open(place.path("notes.txt"))), ErrorKind::Storage { .. }));
    assert_eq!(place.keys(""), ["notes.txt"]);
}

#[test]
fn a_missing_marker_costs_nothing_and_is_written_again() {
    let place = store_of(&[("run", &[1])]);
    place.delete("tensorkeep.json");
    let (store, warnings) = Warnings::of(&place.open());
    assert_eq!(load(&store, "run").unwrap(), [1]);
    warnings.assert_mention("tensorkeep.json");
    save(&store, "run", &[2]).unwrap();
    assert!(store.verify().unwrap().ok);
}
