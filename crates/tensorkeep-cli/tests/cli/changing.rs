//! `pin`, `rewind` and `annotate`.

use serde_json::json;

use crate::fixture::{ADDED_FIELD, Fixture, files, snapshot};

#[test]
fn a_pin_stops_rm_until_it_is_taken_off() {
    let lines = ["pin gpt2@400", "rm gpt2@400", "pin gpt2@400 --off", "rm gpt2@400", "pin gpt2@400"];
    snapshot!(Fixture::trained().transcript(&lines));
}

#[test]
fn rewind_changes_the_latest() {
    let fixture = Fixture::trained();
    snapshot!(fixture.transcript(&["rewind gpt2@best", "ls", "rewind gpt2@100"]));
    assert_eq!(fixture.store.get("gpt2@latest").unwrap().step, Some(200));
}

#[test]
fn annotate_adds_to_what_is_there() {
    let lines = [
        "annotate gpt2 --tag a --tag b --tag a --metric accuracy=0.93 --note two\nlines",
        "annotate gpt2 --untag a --untag absent",
        "show gpt2",
    ];
    snapshot!(Fixture::trained().transcript(&lines), ADDED_FIELD);
}

#[test]
fn each_change_gives_the_new_record_as_json() {
    let fixture = Fixture::trained();
    for (args, field, value) in [
        (&["pin", "gpt2"][..], "pinned", json!(true)),
        (&["annotate", "gpt2", "--note", "-5% lr"], "note", json!("-5% lr")),
        (&["annotate", "gpt2", "--note", ""], "note", json!(null)),
        (&["rewind", "gpt2@400"], "step", json!(400)),
    ] {
        let printed = fixture.json(args);
        assert_eq!(printed[field], value);
        assert_eq!(printed, json!(fixture.store.get("gpt2").unwrap()));
    }
}

#[test]
fn metrics_are_read_as_people_type_them() {
    let fixture = Fixture::trained();
    for (typed, name, value) in [
        (" val loss = .5\r", "val loss", json!(0.5)),
        ("\u{feff}lr=1E-4", "lr", json!(0.0001)),
        ("recall@k=5=+1", "recall@k=5", json!(1.0)),
        ("reward=\u{2212}2", "reward", json!(-2.0)),
        ("loss=nan", "loss", json!("NaN")),
        ("loss=-inf", "loss", json!("-Infinity")),
    ] {
        assert_eq!(fixture.json(&["annotate", "gpt2", "--metric", typed])["metrics"][name], value, "{typed:?}");
    }
}

#[test]
fn a_senseless_annotation_changes_nothing() {
    let fixture = Fixture::trained();
    let before = files(fixture.path());
    snapshot!(fixture.transcript(&[
        "annotate gpt2",
        "annotate gpt2 --tag a --untag a",
        "annotate gpt2 --tag=",
        "annotate gpt2 --metric loss",
        "annotate gpt2 --metric loss=0,5",
        "annotate gpt2 --tag fine --metric =1",
    ]));
    assert_eq!(files(fixture.path()), before);
}
