//! `ls` and `show`.

use serde_json::json;
use tensorkeep::{Attempt, Details, Dtype, Options, State, Tagged, Value};

use crate::fixture::{ADDED_COLUMN, ADDED_FIELD, Fixture, at, snapshot};

fn tagged(tag: &str, value: Value) -> Value {
    Value::Tagged(Box::new(Tagged { tag: tag.into(), value, attrs: Default::default() }))
}

#[test]
fn ls_aligns_wide_names() {
    let fixture = Fixture::trained();
    fixture.save("日本語モデル", 1.0, at(7));
    fixture.save("cafe\u{301}", 1.0, Details::default());
    snapshot!(fixture.transcript(&["ls"]));
}

#[test]
fn ls_marks_checkpoints_and_says_why_they_are_kept() {
    let fixture = Fixture::trained();
    fixture.store.pin("gpt2@400", true).unwrap();
    fixture.save("gpt2", f32::NAN, Details { name: Some("final".into()), ..at(600) });
    let lines = ["ls gpt2", "ls gpt2 --dropped", "ls gpt2 --tag baseline --tag other"];
    snapshot!(fixture.transcript(&lines), ADDED_COLUMN);
}

#[test]
fn a_restarted_run_has_no_latest() {
    let fixture = Fixture::trained();
    Attempt::start(&fixture.store, "gpt2", Options { restart: true, ..Options::default() }).unwrap();
    snapshot!(fixture.transcript(&["ls", "ls gpt2"]), ADDED_COLUMN);
}

#[test]
fn ls_gives_the_engines_json() {
    let fixture = Fixture::trained();
    let mut runs = json!(fixture.store.runs().unwrap());
    runs[0]["metrics"] = json!(fixture.store.metrics("gpt2").unwrap());
    assert_eq!(fixture.json(&["ls"]), runs);

    let listed = fixture.json(&["ls", "gpt2", "--dropped"]);
    let with_standing = |reference, latest, best, kept: &[&str]| {
        let mut record = json!(fixture.store.get(reference).unwrap());
        (record["latest"], record["best"], record["kept"]) = (json!(latest), json!(best), json!(kept));
        record
    };
    assert_eq!(listed[0], with_standing("gpt2@500", true, false, &["newest", "last"]));
    assert_eq!(listed[2], with_standing("gpt2@300", false, false, &[]));
    assert_eq!(listed[3], with_standing("gpt2@200", false, true, &["best"]));
}

#[test]
fn show_gives_the_record_of_held_and_dropped_checkpoints() {
    let lines = ["show gpt2@best", "show gpt2@100", "show gpt2@best --json"];
    snapshot!(Fixture::trained().transcript(&lines), ADDED_FIELD);
}

#[test]
fn show_draws_ties_tags_and_abbreviated_values() {
    let mut state = State { resume: Value::Int(1), ..State::default() };
    let mut tensor = |dtype, shape: &[u64]| state.add_tensor(dtype, shape).unwrap();
    let embedding = tagged("parameter", tensor(Dtype::BFLOAT16, &[1000, 768]));
    let sparse = Value::dict([("indices", tensor(Dtype::INT64, &[2, 3])), ("values", tensor(Dtype::FLOAT32, &[3]))]);
    let group = [("lr", Value::Float(0.001)), ("params", Value::List((0..300).map(Value::Int).collect()))];
    state.tree = Value::dict([
        ("model", tagged("ordered_dict", Value::dict([("embed", embedding.clone()), ("head", embedding)]))),
        ("graph", tagged("torch_sparse_coo", sparse)),
        ("重み", tagged("numpy", tensor(Dtype::FLOAT64, &[]))),
        ("param_groups", Value::List(vec![Value::dict(group)])),
        ("small", Value::dict([("betas", Value::Tuple(vec![Value::Float(0.9), Value::None]))])),
        ("empty", Value::List(Vec::new())),
        ("text", Value::Str("é".repeat(500))),
        ("vocabulary", Value::Dict((0..5000).map(|i| (Value::Str(format!("w{i}")), Value::Int(i))).collect())),
    ]);
    let fixture = Fixture::empty();
    fixture.save_state("mixed", &state);
    snapshot!(fixture.transcript(&["show mixed"]), ADDED_FIELD);

    let shown = fixture.json(&["show", "mixed"]);
    let paths: Vec<_> = shown["tensors"].as_array().unwrap().iter().map(|tensor| &tensor["path"]).collect();
    assert_eq!(paths, ["model/embed", "model/head", "graph/indices", "graph/values", "重み"]);
}

#[test]
fn show_draws_a_bare_tensor_or_value() {
    let (fixture, mut state) = (Fixture::empty(), State::default());
    fixture.save_state("nothing", &state);
    state.tree = state.add_tensor(Dtype::UINT8, &[0, 3]).unwrap();
    fixture.save_state("tensor", &state);
    assert!(fixture.transcript(&["show nothing"]).ends_with("\n.  None\n"));
    assert!(fixture.transcript(&["show tensor"]).ends_with("\n.  uint8  [0, 3]  0 B\n"));
}
