//! Damaged packs and manifests: never wrong values, and sharing heals and does not spread.

use tensorkeep::{Details, Dtype, ErrorKind, State, Store};

use crate::support::*;

#[test]
fn a_flipped_bit_in_any_file_gives_the_right_data_or_an_error() {
    // One chunk for each codec, and a log with commits, a drop and a move.
    let mut state = State::default();
    let mut bytes = vec![noise(1, 40), vec![7; 300], noise(2, 400).iter().map(|byte| byte & 3).collect()];
    for (dtype, length) in [(Dtype::UINT8, 40), (Dtype::UINT8, 300), (Dtype::FLOAT32, 100)] {
        state.add_tensor(dtype, &[length]).unwrap();
    }
    let start = store_of(&[("old", &[1, 2]), ("seeds", &[1])]);
    let saved = start.open().save("codecs", &state, &mut bytes, Details::default()).unwrap();
    start.open().remove(&["old"]).unwrap();
    start.open().gc().unwrap();
    let load_codecs = |store: &Store| {
        let reader = store.reader("codecs")?;
        assert_eq!((reader.state(), reader.checkpoint().unwrap().id), (&state, saved.id));
        (0..3).try_for_each(|tensor| reader.tensor(tensor).map(|found| assert_eq!(found, bytes[tensor])))
    };

    for (key, original) in start.contents().into_iter().filter(|(key, _)| !key.ends_with("reserve")) {
        let is_marker = key == "tensorkeep.json";
        let is_wanted = |&byte: &usize| is_marker || byte < 16 || byte + 16 >= original.len() || byte % 7 == 0;
        for byte in (0..original.len()).filter(is_wanted) {
            if is_marker && original[..byte].ends_with(b"\"version\":") {
                continue;
            }
            let place = start.copy();
            place.flip(&key, byte, byte % 8);
            let store = place.open();
            let outcomes = [load_codecs(&store), load(&store, "seeds").map(|seeds| assert_eq!(seeds, [1]))];
            for error in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
                // A checkpoint whose commit is damaged is unknown.
                let is_unknown = key.starts_with("log") && *error.kind() == ErrorKind::NotFound;
                assert!(error.is_damage() || is_unknown, "{key} at {byte}: {error}");
            }
            let report = store.verify().unwrap();
            assert!(outcomes.iter().all(Result::is_ok) || !report.ok, "{key} at {byte}");
            let may_pass = key == ".gitignore" || is_marker;
            assert!(may_pass || !report.ok || !report.notes.is_empty(), "{key} at {byte} went unnoticed");
            assert!(store.gc().err().is_none_or(|error| error.is_damage()), "{key} at {byte}");

            // Clean-up has not made it worse.
            place.write(&key, &original);
            load_codecs(&place.open()).unwrap();
            assert_eq!(load(&place.open(), "seeds").unwrap(), [1]);
        }
    }
}

#[test]
fn a_file_that_is_cut_short_swapped_or_missing_is_damage() {
    let other = store_of(&[("run", &[3, 4])]);
    for directory in ["packs", "manifests"] {
        let place = store_of(&[("run", &[1, 2])]);
        let (key, original) = (place.only(directory), place.read(&place.only(directory)));
        for bytes in [&[][..], &original[..3], &original[..original.len() - 1], &other.read(&other.only(directory))] {
            place.write(&key, bytes);
            assert_eq!(kind_of(load(&place.open(), "run")), ErrorKind::Damaged);
        }
        place.delete(&key);
        assert_eq!(kind_of(load(&place.open(), "run")), ErrorKind::Damaged);
        assert_eq!(place.open().verify().unwrap().damaged.len(), 1);
    }
}

/// Ways to lose the first chunk of a pack.
const HARMS: [fn(&Place, &str); 3] = [
    |place, pack| place.flip(pack, 100, 0),
    |place, pack| place.flip(pack, place.read(pack).len() - 20, 0),
    |place, pack| place.delete(pack),
];

#[test]
fn a_save_does_not_share_a_bad_chunk_and_heals_those_that_do() {
    for harm in HARMS {
        let place = store_of(&[("old", &[1, 2])]);
        harm(&place, &place.only("packs"));
        assert!(!place.open().verify().unwrap().ok && place.open().get("old").unwrap().damaged);

        save(&place.open(), "new", &[1, 2, 3]).unwrap();
        assert_eq!(load(&place.open(), "new").unwrap(), [1, 2, 3]);
        assert_eq!(load(&place.open(), "old").unwrap(), [1, 2]);
        assert!(place.open().verify().unwrap().ok && !place.open().get("old").unwrap().damaged);
    }
}

#[test]
fn a_handle_stops_trusting_a_chunk_once_a_load_finds_it_bad() {
    let place = store_of(&[("old", &[1])]);
    let (store, warnings) = Warnings::of(&place.open());
    load(&store, "old").unwrap();
    // Rot leaves the time stamp as it was.
    let (pack, file) = (place.only("packs"), std::fs::File::open(place.path(&place.only("packs"))).unwrap());
    let modified = file.metadata().unwrap().modified().unwrap();
    place.flip(&pack, 100, 0);
    file.set_modified(modified).unwrap();

    assert_eq!(kind_of(load(&store, "old")), ErrorKind::Damaged);
    save(&store, "new", &[1]).unwrap();
    warnings.assert_mention("stores it again");
    assert_eq!(load(&place.open(), "new").unwrap(), [1]);
}

#[test]
fn clean_up_keeps_the_good_copy_even_when_the_healing_checkpoint_goes() {
    let removals: [fn(&Store); 3] = [
        |store| _ = store.gc().unwrap(),
        |store| _ = store.remove(&["new"]).and_then(|_| store.gc()).unwrap(),
        |store| save_step(&attempt(store, "new", 1).unwrap(), 1, &[9]).unwrap(),
    ];
    for (harm, remove) in HARMS.iter().flat_map(|harm| removals.map(|remove| (harm, remove))) {
        let place = store_of(&[("old", &[1, 2])]);
        harm(&place, &place.only("packs"));
        save(&place.open(), "new", &[1, 2, 3]).unwrap();
        remove(&place.open());
        assert_eq!(load(&place.open(), "old").unwrap(), [1, 2]);
        place.open().gc().unwrap();
        assert_eq!(load(&place.open(), "old").unwrap(), [1, 2]);
    }
}

#[test]
fn clean_up_rescues_the_only_good_copy_from_an_orphan() {
    let place = store_of(&[("run", &[1, 2])]);
    let (pack, orphan) = (place.only("packs"), format!("packs/{:032}", 1));
    place.write(&orphan, &place.read(&pack));
    place.flip(&pack, 100, 0);
    for _ in 0..2 {
        place.open().gc().unwrap();
        assert_eq!(load(&place.open(), "run").unwrap(), [1, 2]);
    }
    assert_recovers(&place);
}

#[test]
fn clean_up_leaves_a_pack_alone_whose_needed_chunk_is_bad() {
    let place = store_of(&[("old", &[1, 2, 3]), ("kept", &[1, 2])]);
    let pack = place.only("packs");
    place.flip(&pack, 100, 0);
    place.open().remove(&["old"]).unwrap();
    place.open().gc().unwrap();
    assert_eq!(place.keys("packs"), [pack]);
    assert_eq!(place.open().reader("kept").unwrap().tensor(1).unwrap(), noise(2, SIZE));
}

#[test]
fn a_run_resumes_from_its_newest_intact_checkpoint_and_keeps_it() {
    let place = store_of(&[("run", &[1])]);
    let intact = place.only("packs");
    save(&place.open(), "run", &[2]).unwrap();
    place.keys("packs").iter().filter(|pack| **pack != intact).for_each(|pack| place.flip(pack, 100, 0));

    let attempt = attempt(&place.open(), "run", 2).unwrap();
    let resumed = attempt.resume(|reader| read(&reader)).unwrap().unwrap();
    assert_eq!((resumed.loaded, resumed.skipped.len()), (vec![1], 1));
    save_step(&attempt, 1, &[3]).unwrap();
    assert_eq!(load(&place.open(), &resumed.checkpoint.id.to_string()).unwrap(), [1]);
}
