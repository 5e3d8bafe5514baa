//! Summaries make opening cheap, and nothing else depends on them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use tensorkeep::{Annotation, Attempt, Checkpoint, Filter, Keep, Options, Run, Status};

use crate::support::*;

/// A store with every kind of change, and with enough entries and packs for both kinds of summary.
fn long_history() -> Place {
    static FILES: LazyLock<BTreeMap<String, Vec<u8>>> = LazyLock::new(|| {
        let place = store_with_garbage();
        let store = place.open();
        let config = serde_json::json!({"rate": 0.1, "layers": [1, null]}).as_object().cloned();
        let keep = Keep { every: Some("4h".parse().unwrap()), ..Keep::last(2) };
        let options = Options { keep: Some(keep), config, tags: vec!["tag".into()], ..Options::default() };
        let attempt = Attempt::start(&store, "trained", options).unwrap();
        (10..14).for_each(|step| save_step(&attempt, step, &[step]).unwrap());
        attempt.close(Status::Preempted).unwrap();
        store.pin("kept", true).unwrap();
        store.rewind("trained@12").unwrap();
        store.annotate("kept", &Annotation { note: Some("note".into()), ..Annotation::default() }).unwrap();
        (100..370).for_each(|seed| _ = save(&store, "many", &[seed]).unwrap());
        place.contents()
    });
    let place = Place::new();
    FILES.iter().for_each(|(key, bytes)| place.write(key, bytes));
    place
}

fn listing(place: &Place) -> (Vec<Checkpoint>, Vec<Run>) {
    let store = place.open();
    (store.checkpoints(&Filter { dropped: true, ..Filter::default() }).unwrap(), store.runs().unwrap())
}

fn summaries(place: &Place) -> [String; 2] {
    ["summaries/catalog", "summaries/chunks"].map(|prefix| place.only(prefix))
}

/// Sharing works, and so does clean-up.
fn assert_works(place: &Place) {
    let store = place.open();
    assert!(save(&store, "again", &[100, 369]).unwrap().added < SIZE as u64);
    store.gc().unwrap();
    assert_eq!(load(&store, "kept").unwrap(), KEPT);
    assert!(store.verify().unwrap().ok);
}

#[test]
fn opening_reads_neither_every_entry_nor_every_pack() {
    let place = long_history();
    let (store, trace) = place.traced();
    let count = |prefix: &str| trace.lock().unwrap().iter().filter(|operation| operation.starts_with(prefix)).count();
    assert_eq!(load(&store, "many").unwrap(), [369]);
    assert!(count("read log") <= 105 && count("read_at packs") == 2 && count("read summaries/chunks") == 0);
    assert!(save(&store, "again", &[100]).unwrap().added < SIZE as u64);
    assert!(count("read_at packs") < 30, "{}", count("read_at packs"));

    trace.lock().unwrap().clear();
    store.get("many").unwrap();
    assert!(count("") <= 5, "{trace:?}");
}

#[test]
fn deleted_summaries_change_nothing_and_are_written_again() {
    let place = long_history();
    let before = listing(&place);
    summaries(&place).iter().for_each(|key| place.delete(key));
    assert!(listing(&place) == before);
    assert_works(&place);
    assert_eq!(place.keys("summaries/c").len(), 2);
}

#[test]
fn damaged_summaries_change_nothing() {
    let place = long_history();
    let before = listing(&place);
    summaries(&place).iter().for_each(|key| place.flip(key, 500, 0));
    assert!(listing(&place) == before);
    let report = place.open().verify().unwrap();
    assert!(report.ok && report.notes.len() == 2, "{report:?}");
    assert_works(&place);
}

#[test]
fn stale_summaries_bring_back_nothing_that_was_retired() {
    let place = long_history();
    let stale = summaries(&place).map(|key| (place.read(&key), key));
    let store = place.open();
    let early = held(&store).into_iter().filter(|checkpoint| checkpoint.run == "many").nth(200).unwrap().id.to_string();
    let seeds = load(&store, &early).unwrap();
    store.remove(&[&early]).and_then(|_| store.gc()).unwrap();
    let before = listing(&place);
    summaries(&place).iter().for_each(|key| place.delete(key));
    stale.iter().for_each(|(bytes, key)| place.write(key, bytes));

    assert!(listing(&place) == before);
    assert!(save(&place.open(), "again", &seeds).unwrap().added > SIZE as u64);
    assert_works(&place);
}

#[test]
fn a_summary_shows_that_the_end_of_the_log_is_missing() {
    let place = long_history();
    let hidden: Vec<_> = place.keys("log").into_iter().skip(190).map(|key| (place.read(&key), key)).collect();
    hidden.iter().for_each(|(_, key)| place.delete(key));
    let store = place.open();
    assert!(store.verify().unwrap().problems[0].contains(&entry_key(190)));
    assert_eq!(kind_of(store.gc()), tensorkeep::ErrorKind::Damaged);
    assert!(store.repair(None, false).unwrap().ok);
    store.gc().unwrap();
    assert!(assert_intact(&place).contains(&369));
}

#[test]
fn summaries_from_another_store_are_not_believed() {
    let other = long_history();
    // One log ends before the summary does, and one has other entries under the same numbers.
    for entries in [0, 300] {
        let place = store_of(&[("kept", KEPT), ("many", &[100, 369])]);
        let store = place.open();
        (0..entries).for_each(|count| _ = store.pin("kept", count % 2 == 0).unwrap());
        let before = listing(&place);
        place.keys("summaries").iter().for_each(|key| place.delete(key));
        summaries(&other).iter().for_each(|key| place.write(key, &other.read(key)));
        assert!(listing(&place) == before);
        assert_works(&place);
    }
}
