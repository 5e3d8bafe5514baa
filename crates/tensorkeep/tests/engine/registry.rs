//! Versions of models protect their checkpoints, against every rival and across lost entries.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tensorkeep::{Annotation, ErrorKind, ModelVersion, Reason, Store, VersionStatus};

use crate::support::*;

/// `chat:1` is run `a`, and `chat:2` is run `b`. The log has four entries.
fn registered() -> Place {
    let place = store_of(&[("a", &[1]), ("b", &[2])]);
    ["a", "b"].iter().for_each(|run| _ = place.open().register(run, "chat").unwrap());
    place
}

fn listed(store: &Store, archived: bool) -> Vec<String> {
    store.versions(None, archived).unwrap().iter().map(ModelVersion::label).collect()
}

fn note() -> Annotation {
    Annotation { note: Some("edited".into()), ..Annotation::default() }
}

/// A handle that has decided on its first entry when `rival` takes that entry's number.
fn overtaken(place: &Place, rival: impl Fn(&Store) + Send + Sync + 'static) -> Store {
    let (shared, done) = (place.clone(), AtomicBool::new(false));
    place.hooked(move |operation| {
        if operation.is("create", "log") && !done.swap(true, SeqCst) {
            rival(&shared.open());
        }
        Verdict::Pass
    })
}

#[test]
fn an_alias_names_one_version_of_its_own_model() {
    let place = registered();
    let store = place.open();
    store.register("a", "other").and_then(|_| store.alias("other:1", "prod")).unwrap();
    store.alias("chat:1", "prod").and_then(|_| store.alias("chat:2", "prod")).unwrap();
    assert_eq!([load(&store, "chat:prod").unwrap(), load(&store, "other:prod").unwrap()], [[2], [1]]);
    assert_eq!(kind_of(store.unalias("chat:2")), ErrorKind::Invalid);
    assert!(store.unalias("chat:prod").unwrap().aliases.is_empty());
    assert_eq!(kind_of(place.open().get("chat:prod")), ErrorKind::NotFound);
}

#[test]
fn senseless_names_and_repeats_write_nothing() {
    let place = registered();
    let store = place.open();
    store.alias("chat:1", "v1.2").and_then(|_| store.publish("chat:1")).and_then(|_| store.archive("chat:2")).unwrap();
    let before = place.contents();
    for alias in ["", "3", "03", " 3", "+3", "v3", "３", "a:b", "a/b", "a@b", "a\n"] {
        assert_eq!(kind_of(store.alias("chat:1", alias)), ErrorKind::Invalid, "{alias:?}");
    }
    for model in ["", "chat:1", "team/chat", "chat@1", "chat\r"] {
        assert_eq!(kind_of(store.register("a", model)), ErrorKind::Invalid, "{model:?}");
    }
    for reference in ["chat", "chat:0", "chat:3", "chat:+1", "chat:99999999999999999999", "Chat:1", "a:1"] {
        assert_eq!(kind_of(store.get(reference)), ErrorKind::NotFound, "{reference}");
    }
    store.alias("chat:1", "v1.2").and_then(|_| store.publish("chat:1")).and_then(|_| store.archive("chat:2")).unwrap();
    assert!(place.contents() == before);
}

#[test]
fn retention_spares_a_checkpoint_until_its_last_version_is_archived() {
    let place = Place::new();
    let store = place.open();
    let attempt = attempt(&store, "run", 1).unwrap();
    save_step(&attempt, 1, &[1]).unwrap();
    let [id, _] = ["chat", "other"].map(|model| store.register("run@1", model).unwrap().checkpoint.id);
    store.archive("chat:1").unwrap();
    save_step(&attempt, 2, &[2]).unwrap();
    assert_eq!(store.standings("run").unwrap()[&id].kept, [Reason::Registered]);
    assert_eq!(kind_of(store.remove(&["run@2", "run@1"])), ErrorKind::Conflict);
    assert_eq!(assert_intact(&place), [1, 2].into());

    store.archive("other:1").unwrap();
    save_step(&attempt, 3, &[3]).unwrap();
    assert!(!store.get("other:1").unwrap().held);
    assert_eq!(kind_of(store.register("run@1", "chat")), ErrorKind::NotFound);
}

#[test]
fn an_archived_version_keeps_only_its_number() {
    let place = registered();
    let store = place.open();
    store.alias("chat:2", "prod").and_then(|_| store.publish("chat:prod")).unwrap();
    assert_eq!(kind_of(store.annotate("b", &note())), ErrorKind::Conflict);
    let archived = store.archive("chat:prod").unwrap();
    assert!(archived.status == VersionStatus::Archived && archived.aliases.is_empty());
    assert_eq!(
        [kind_of(store.alias("chat:2", "prod")), kind_of(store.publish("chat:2"))],
        [ErrorKind::Conflict, ErrorKind::Conflict]
    );
    store.annotate("chat:2", &note()).unwrap();
    store.register("b", "chat").unwrap();
    assert_eq!(listed(&store, false), ["chat:3", "chat:1"]);
    assert_eq!(listed(&store, true), ["chat:3", "chat:2", "chat:1"]);
}

#[test]
fn a_damaged_checkpoint_is_not_registered() {
    let place = store_of(&[("a", &[1])]);
    place.flip(&place.only("packs"), 100, 0);
    place.open().verify().unwrap();
    assert_eq!(kind_of(place.open().register("a", "chat")), ErrorKind::Damaged);
}

#[test]
fn rival_registrations_get_distinct_versions() {
    let place = registered();
    let version = overtaken(&place, |store| _ = store.register("a", "chat").unwrap()).register("b", "chat").unwrap();
    assert_eq!((version.version, load(&place.open(), "chat:3").unwrap()), (4, vec![1]));
}

#[test]
fn a_registration_whose_reply_is_lost_counts_once() {
    let place = registered();
    let store = place.hooked(|operation| match operation.is("create", "log") {
        true => Verdict::LoseReply { written: true },
        false => Verdict::Pass,
    });
    assert_eq!(store.register("a", "chat").unwrap().version, 3);
    assert_eq!(listed(&place.open(), true).len(), 3);
}

#[test]
fn of_registration_and_removal_the_first_wins() {
    let place = store_of(&[("a", &[1]), ("b", &[2])]);
    let late = overtaken(&place, |store| _ = store.remove(&["a"]).unwrap());
    assert_eq!(kind_of(late.register("a", "chat")), ErrorKind::NotFound);
    let late = overtaken(&place, |store| _ = store.register("b", "chat").unwrap());
    assert_eq!(kind_of(late.remove(&["b"])), ErrorKind::Conflict);
    assert_eq!(load(&place.open(), "chat:1").unwrap(), [2]);
}

#[test]
fn a_registration_at_any_point_of_a_save_is_honoured_or_refused() {
    let start = Place::new();
    save_step(&attempt(&start.open(), "run", 1).unwrap(), 1, &[1]).unwrap();
    let outcomes = Arc::new(Mutex::new(Vec::new()));
    at_every_point(&start, |place, point| {
        let seen = outcomes.clone();
        let store =
            point.racing(place, move |store| seen.lock().unwrap().push(store.register("run@1", "chat").is_ok()));
        save_step(&attempt(&store, "run", 1).unwrap(), 2, &[2]).unwrap();
        let is_registered = point.was_reached() && outcomes.lock().unwrap().last() == Some(&true);
        assert_eq!(load(&place.open(), "chat:1").ok(), is_registered.then(|| vec![1]));
        assert_recovers(place);
    });
    assert!([true, false].iter().all(|outcome| outcomes.lock().unwrap().contains(outcome)));
}

#[test]
fn a_change_that_is_overtaken_is_decided_again() {
    let place = registered();
    let late = overtaken(&place, |store| _ = store.publish("chat:1").unwrap());
    assert_eq!(kind_of(late.annotate("a", &note())), ErrorKind::Conflict);
    let late = overtaken(&place, |store| _ = store.archive("chat:2").unwrap());
    assert_eq!(kind_of(late.alias("chat:2", "prod")), ErrorKind::Conflict);

    let tag = |store: &Store, tag: &str| store.annotate_and_retag("b", &Annotation::default(), &[tag.into()], &[]);
    let late = overtaken(&place, move |store| _ = tag(store, "first").unwrap());
    assert_eq!(tag(&late, "second").unwrap().tags, ["first", "second"]);
}

#[test]
fn a_lost_registration_frees_neither_its_number_nor_its_checkpoint() {
    let place = registered();
    place.open().alias("chat:1", "prod").and_then(|_| place.open().alias("chat:2", "prod")).unwrap();
    place.flip(&entry_key(3), 20, 0);
    let store = place.open();
    assert_eq!(load(&store, "chat:1").unwrap(), [1]);
    let refusals = [
        kind_of(store.get("chat:prod")),
        kind_of(store.register("a", "chat")),
        kind_of(store.remove(&["b"])),
        kind_of(store.annotate("a", &note())),
    ];
    assert!(refusals.iter().all(|kind| *kind == ErrorKind::Damaged), "{refusals:?}");
}

#[test]
fn a_summary_carries_the_registry() {
    let place = registered();
    let store = place.open();
    store.alias("chat:1", "prod").and_then(|_| store.publish("chat:1")).and_then(|_| store.archive("chat:2")).unwrap();
    (0..100).for_each(|count| _ = store.pin("b", count % 2 == 0).unwrap());

    let (fresh, trace) = place.traced();
    assert_eq!(fresh.versions(None, true).unwrap(), store.versions(None, true).unwrap());
    assert!(!trace.lock().unwrap().contains(&format!("read {}", entry_key(2))), "the summary was passed over");
    assert_eq!(kind_of(fresh.remove(&["chat:prod"])), ErrorKind::Conflict);
    assert_eq!(fresh.register("b", "chat").unwrap().version, 3);
}
