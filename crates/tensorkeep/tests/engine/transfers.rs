//! Push and pull.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustix::io::Errno;
use tensorkeep::{Annotation, Attempt, Details, Dtype, ErrorKind, Filter, Options, State, Status, Store, Value};

use crate::support::*;

fn ids(store: &Store) -> Vec<tensorkeep::Id> {
    held(store).iter().map(|checkpoint| checkpoint.id).collect()
}

#[test]
fn a_checkpoint_arrives_with_all_that_is_said_of_it_and_its_ancestors() {
    let (here, there) = (Place::new(), Place::new());
    let (from, to) = (here.open(), there.open());
    let base = save(&from, "base", &[1, 2]).unwrap();
    let config = serde_json::json!({"lr": 0.1}).as_object().cloned();
    let options =
        Options { config, labels: Some([("cat".into(), 0)].into()), tags: vec!["a".into()], ..Options::default() };
    Attempt::start(&from, "tuned", options).unwrap().close(Status::Failed).unwrap();
    let inheriting = Attempt::start(&from, "tuned", Options::default()).unwrap();
    inheriting.start_from("base@latest", |reader| read(&reader)).unwrap();
    save_step(&inheriting, 7, &[2, 3]).unwrap();
    inheriting.close(Status::Preempted).unwrap();
    let metrics = [("loss".into(), 0.5)].into();
    from.annotate("tuned", &Annotation { tags: Some(vec!["b".into()]), metrics, note: Some("good".into()) }).unwrap();
    let original = from.pin("tuned", true).unwrap();
    assert_eq!(original.config["lr"], 0.1);

    assert_eq!(from.push("tuned", &to).unwrap().checkpoint, original);
    let to = there.open();
    assert_eq!((to.get("tuned@7").unwrap(), load(&to, "tuned").unwrap()), (original, vec![2, 3]));
    let run = to.run("tuned").unwrap();
    assert_eq!(
        (run.status, run.inputs.len(), run.inputs[0].id, run.inputs[0].held),
        (Status::Preempted, 1, base.id, false)
    );

    // The ancestor's record can gain its content later.
    assert_eq!(to.pull("base", &from).unwrap().checkpoint, base);
    assert_recovers(&there);
}

#[test]
fn only_missing_chunks_travel_and_pushing_twice_adds_nothing() {
    let (from, there) = (store_of(&[("run", &[1, 2, 3, 4])]), store_of(&[("other", &[1, 2, 3])]));
    let sent = from.open().push("run", &there.open()).unwrap().sent as usize;
    assert!((SIZE..2 * SIZE).contains(&sent), "{sent}");
    let before = there.contents();
    assert_eq!(from.open().push("run", &there.open()).unwrap().sent, 0);
    assert_eq!(there.open().push("run", &there.open()).unwrap().sent, 0);
    assert_eq!(there.contents(), before);
}

#[test]
fn the_order_of_a_run_does_not_depend_on_the_order_of_pushes() {
    let (here, there) = (store_of(&[("run", &[1]), ("run", &[2]), ("run", &[3]), ("run", &[4])]), Place::new());
    let ((from, warnings), to) = (Warnings::of(&here.open()), there.open());
    let all = ids(&from);
    for position in [1, 3, 0, 2] {
        from.push(&all[position].to_string(), &to).unwrap();
    }
    assert_eq!((ids(&there.open()), load(&to, "run").unwrap()), (all.clone(), vec![4]));

    from.rewind(&all[3].to_string()).unwrap();
    from.push("run", &to).unwrap();
    assert_eq!(load(&to, "run").unwrap(), [1]);

    // Rewinds there use up the places that come next here.
    to.rewind(&all[2].to_string()).unwrap();
    to.rewind(&all[1].to_string()).unwrap();
    save(&from, "run", &[5]).unwrap();
    from.push("run", &to).unwrap();
    assert_eq!((load(&to, "run").unwrap(), warnings.all()), (vec![5], vec![]));
}

#[test]
fn a_restart_travels() {
    let (here, there) = (store_of(&[("run", &[1])]), Place::new());
    let (from, to) = (here.open(), there.open());
    let old = from.push("run", &to).unwrap().checkpoint;
    let anew = Attempt::start(&from, "run", Options { restart: true, ..Options::default() }).unwrap();
    save_step(&anew, 1, &[2]).unwrap();
    from.push("run", &to).unwrap();
    assert_eq!(to.standings("run").unwrap()[&old.id].kept, [tensorkeep::Reason::BeforeRestart]);
}

#[test]
fn a_push_into_another_history_loses_nothing_and_says_which_is_latest() {
    let (short, long) = (store_of(&[("run", &[1])]), store_of(&[("run", &[2]), ("run", &[3])]));
    for (from, to, count) in [(short.copy(), long.copy(), 3), (long, short, 2)] {
        let (source, warnings) = Warnings::of(&from.open());
        source.push("run", &to.open()).unwrap();
        warnings.assert_mention(&format!("its latest there is {}", to.open().get("run").unwrap().label()));
        assert_eq!((load(&to.open(), "run").unwrap(), held(&to.open()).len()), (vec![3], count));
    }
}

#[test]
fn a_push_takes_a_run_from_nobody() {
    let (here, there) = (Place::new(), Place::new());
    let (from, to) = (here.open(), there.open());
    let with = |lr: i32| Options { config: serde_json::json!({"lr": lr}).as_object().cloned(), ..Options::default() };
    let earlier = Attempt::start(&from, "run", with(1)).unwrap();
    let running = Attempt::start(&to, "run", with(2)).unwrap();
    save_step(&running, 2, &[2]).unwrap();
    save_step(&earlier, 1, &[1]).unwrap();
    let later = Attempt::start(&from, "run", with(3)).unwrap();
    later.resume(|reader| read(&reader)).unwrap();
    save_step(&later, 3, &[3]).unwrap();
    later.close(Status::Failed).unwrap();
    from.push("run@3", &to).unwrap();
    from.push("run@1", &to).unwrap();
    assert_eq!(to.run("run").unwrap().status, Status::Running);
    save_step(&running, 4, &[4]).unwrap();
    assert_eq!([1, 2, 3, 4].map(|step| to.get(&format!("run@{step}")).unwrap().config["lr"].clone()), [1, 2, 3, 2]);
}

#[test]
fn a_checkpoint_that_was_removed_there_comes_back_whenever_clean_up_runs() {
    let (from, start) = (store_of(&[("run", &[1, 2])]), Place::new());
    from.open().push("run", &start.open()).unwrap();
    start.open().remove(&["run"]).unwrap();
    at_every_point(&start, |place, point| {
        let source = from.clone();
        point.racing(place, move |rival| _ = source.open().push("run", rival).unwrap()).gc().unwrap();
        from.open().push("run", &place.open()).map(|again| assert_eq!(again.sent == 0, point.was_reached())).unwrap();
        assert_recovers(place);
        assert_eq!(load(&place.open(), "run").unwrap(), [1, 2]);
    });
}

#[test]
fn a_push_survives_a_kill_a_lost_reply_or_a_clean_up_at_any_point() {
    let from = store_of(&[("run", &[1, 3, 8, 20])]);
    at_every_point(&store_with_garbage(), |place, point| {
        let (killed, unanswered) = (place.copy(), place.copy());
        if from.open().push("run", &point.killing(&killed)).is_err() {
            assert_intact(&killed);
            from.open().push("run", &killed.open()).unwrap();
        }
        from.open().push("run", &point.failing(&unanswered, Verdict::LoseReply { written: true }, false)).unwrap();
        from.open().push("run", &point.racing(place, |rival| _ = rival.gc().unwrap())).unwrap();
        for place in [&killed, &unanswered, place] {
            assert_eq!(load(&place.open(), "run").unwrap(), [1, 3, 8, 20]);
            assert_eq!(held(&place.open()).len(), 2);
            assert_recovers(place);
        }
    });
}

#[test]
fn a_clean_up_at_the_source_does_not_disturb_a_pull() {
    at_every_point(&store_with_garbage(), |place, point| {
        let to = Place::new();
        to.open().pull("kept", &point.racing(place, |rival| _ = rival.gc().unwrap())).unwrap();
        assert_eq!(load(&to.open(), "kept").unwrap(), KEPT);
    });
}

#[test]
fn damage_never_travels_and_a_push_mends_it() {
    for (directory, byte) in [("packs", 100), ("manifests", 20)] {
        let (sound, harmed, third) = (store_of(&[("run", &[1, 2])]), Place::new(), Place::new());
        sound.open().push("run", &harmed.open()).unwrap();
        harmed.flip(&harmed.only(directory), byte, 0);
        assert_eq!(kind_of(harmed.open().push("run", &third.open())), ErrorKind::Damaged);
        assert!(third.open().checkpoints(&Filter { dropped: true, ..Filter::default() }).unwrap().is_empty());

        assert!(!harmed.open().verify().unwrap().ok);
        assert!(!sound.open().push("run", &harmed.open()).unwrap().checkpoint.damaged);
        assert_eq!(load(&harmed.open(), "run").unwrap(), [1, 2]);
        harmed.open().push("run", &third.open()).unwrap();
    }
}

#[test]
fn an_interrupted_transfer_continues_even_after_other_runs_have_cleaned_up() {
    const PACK: usize = 32 << 20;
    let (here, there, bytes) = (Place::new(), Place::new(), noise(0, 3 * PACK));
    let mut state = State::default();
    state.tree = Value::dict([("w", state.add_tensor(Dtype::UINT8, &[bytes.len() as u64]).unwrap())]);
    here.open().save("run", &state, &mut [&bytes], Details::default()).unwrap();

    // A kill just after the first entry: nothing more reaches the storage.
    let entries = AtomicUsize::new(0);
    let dying =
        there.hooked(move |operation| match entries.fetch_add(operation.is("create", "log/0").into(), SeqCst) {
            0 => Verdict::Pass,
            _ => Verdict::Fail(Errno::IO),
        });
    here.open().push("run", &dying).unwrap_err();
    there.end_grace();
    save_step(&attempt(&there.open(), "other", 1).unwrap(), 1, &[1]).unwrap();

    let abandoned = there.copy();
    assert!(abandoned.open().gc().unwrap().freed > PACK as u64);
    let sent = here.open().push("run", &there.open()).unwrap().sent as usize;
    assert!(sent < 2 * PACK + (1 << 20), "{sent}");
    assert!(there.open().reader("run").unwrap().tensor(0).unwrap() == bytes);
}
