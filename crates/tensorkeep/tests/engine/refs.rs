//! Which checkpoint a ref names.

use tensorkeep::{Attempt, Best, Details, ErrorKind, Id, Keep, Mode, Options, Store};

use crate::support::*;

fn save_as(store: &Store, step: u64, name: Option<&str>) -> Id {
    let (state, mut bytes) = state_of(&[step]);
    let details = Details { step: Some(step), name: name.map(Into::into), ..Details::default() };
    store.save("run", &state, &mut bytes, details).unwrap().id
}

#[test]
fn the_order_of_saving_decides_and_not_the_step() {
    let place = Place::new();
    let store = place.open();
    let ids = [(700, Some("final")), (100, Some("final")), (100, None)].map(|(step, name)| save_as(&store, step, name));
    let id = |reference: &str| place.open().get(reference).unwrap().id;
    assert_eq!(["run", "run@latest", "run@100", "run/final", "run@700"].map(id), [2, 2, 2, 1, 0].map(|n| ids[n]));
    assert_eq!([id(&ids[0].short()), id(&ids[1].to_string())], ids[..2]);

    store.rewind("run@700").unwrap();
    assert_eq!(["run", "run/final"].map(id), [ids[0]; 2]);
}

#[test]
fn a_run_comes_before_an_id_that_begins_like_its_name() {
    let place = Place::new();
    let prefix = save_as(&place.open(), 1, None).short();
    let namesake = save(&place.open(), &prefix, &[2]).unwrap();
    assert_eq!(place.open().get(&prefix).unwrap().id, namesake.id);
}

#[test]
fn what_names_nothing_is_refused() {
    let place = Place::new();
    let (store, id) = (place.open(), save_as(&place.open(), 1, None));
    for reference in ["other", "run@2", "run@+1", "run@best", "run/final", "chat:3", &id.short()[..7]] {
        assert_eq!(kind_of(store.get(reference)), ErrorKind::NotFound, "{reference}");
    }
    for text in ["", "run@", "/final"] {
        assert_eq!(kind_of(store.get(text)), ErrorKind::Invalid, "{text}");
        assert_eq!(kind_of(save(&store, text, &[1])), ErrorKind::Invalid, "{text}");
    }
}

#[test]
fn best_follows_the_metric_of_the_run() {
    let place = Place::new();
    let keep = Keep { best: Some(Best { count: 1, by: "loss".into(), mode: Mode::Min }), ..Keep::default() };
    let attempt = Attempt::start(&place.open(), "run", Options { keep: Some(keep), ..Options::default() }).unwrap();
    for (step, loss) in (1..).zip([0.5, -0.25, f64::NAN, -0.25]) {
        attempt.tick(step, [("loss".into(), loss)].into()).unwrap();
        save_step(&attempt, step, &[step]).unwrap();
    }
    assert_eq!(load(&place.open(), "run@best").unwrap(), [2]);
    assert_eq!(assert_intact(&place), [2, 4].into());
}

#[test]
fn a_record_outlives_its_content_and_a_pin_protects_it() {
    let place = Place::new();
    let store = place.open();
    let ids = [1, 2].map(|step| save_as(&store, step, None));
    store.pin("run@1", true).unwrap();
    assert_eq!(kind_of(store.remove(&["run@2", "run@1"])), ErrorKind::Conflict);
    assert_eq!(held(&store).len(), 2);

    store.remove(&["run@2"]).unwrap();
    store.gc().unwrap();
    let record = place.open().get("run@2").unwrap();
    assert_eq!((record.id, record.held), (ids[1], false));
    assert_eq!(kind_of(store.reader("run@2")), ErrorKind::NotFound);
    assert_eq!(load(&store, "run").unwrap(), [1]);
}
