//! `lineage`.

use std::fs;

use serde_json::json;
use tensorkeep::{Details, Id};

use crate::fixture::{Fixture, at, snapshot, text};

fn derive(fixture: &Fixture, run: &str, step: u64, parents: &[Id]) -> Id {
    fixture.save(run, step as f32, Details { parents: parents.into(), ..at(step) }).id
}

/// `base@2`, which is dropped, leads to `merged@1` by way of both `left` and `right`.
fn diamond() -> Fixture {
    let fixture = Fixture::empty();
    let first = derive(&fixture, "base", 1, &[Id::parse(&"ab".repeat(16)).unwrap()]);
    let base = derive(&fixture, "base", 2, &[first]);
    let sides = ["left", "right"].map(|run| derive(&fixture, run, 1, &[base]));
    derive(&fixture, "merged", 1, &sides);
    fixture.store.remove(&["base@2"]).and_then(|_| fixture.store.register("merged", "chat")).unwrap();
    fixture
}

#[test]
fn shared_and_dropped_relatives_come_once() {
    snapshot!(diamond().transcript(&[
        "lineage chat:1",
        "lineage base@2",
        "lineage left --dot",
        "--json lineage left --dot"
    ]));
}

#[test]
fn json_has_each_record_once_nearest_first() {
    let fixture = diamond();
    let records = |refs: &[&str]| json!(refs.iter().map(|one| fixture.store.get(one).unwrap()).collect::<Vec<_>>());
    let expected = json!({
        "checkpoints": records(&["base@2"]),
        "ancestors": records(&["base@1"]),
        "descendants": records(&["left", "right", "merged"]),
        "loaded_by": ["left", "right"],
    });
    assert_eq!(fixture.json(&["lineage", "base@2"]), expected);
}

#[test]
fn a_stretch_shows_its_ends_and_what_stands_out() {
    let fixture = Fixture::empty();
    let base = derive(&fixture, "base", 1, &[]);
    // As a run does that is resumed after every third save.
    let mut parents = vec![base];
    for step in 1..=20 {
        let saved = derive(&fixture, "tuned", step, &parents);
        if step % 3 == 0 {
            parents = vec![saved, base];
        }
    }
    derive(&fixture, "distilled", 1, &[fixture.store.get("tuned@7").unwrap().id]);
    fixture.store.register("tuned@12", "chat").unwrap();
    snapshot!(fixture.transcript(&["lineage base", "lineage tuned"]));
}

#[test]
fn files_are_known_by_content_under_any_name() {
    let fixture = Fixture::empty();
    let path = |name: &str| fixture.path().join(name);
    for directory in ["model", "moved"] {
        fs::create_dir(path(directory)).unwrap();
        fs::write(path(directory).join("config.json"), "{}").unwrap();
        fs::write(path(directory).join("vocabulary.txt"), "a b").unwrap();
    }
    for (name, bytes) in [("trees.txt", "trees"), ("renamed.txt", "trees"), ("edited.txt", "trees!")] {
        fs::write(path(name), bytes).unwrap();
    }
    for (source, run) in [("./model", "hub"), ("trees.txt", "origin"), ("renamed.txt", "copy")] {
        assert!(fixture.run(&["import", source, "--run", run]).status.success());
    }
    derive(&fixture, "tuned", 1, &[fixture.store.get("origin").unwrap().id]);
    fixture.store.remove(&["origin"]).unwrap();
    snapshot!(fixture.transcript(&["lineage renamed.txt", "lineage moved", "lineage edited.txt"]));
}

#[test]
fn names_cannot_break_out_of_a_dot_label() {
    let fixture = Fixture::empty();
    let id = derive(&fixture, "a\"]; b\\N &lt;\u{202e}\\", 1, &[]).to_string();
    snapshot!(fixture.transcript(&[&format!("lineage {id} --dot")]));
}

#[test]
fn dot_has_every_edge_from_parent_to_child() {
    let fixture = diamond();
    let output = fixture.run(&["lineage", "merged", "--dot"]);
    for (parent, child) in [("base@2", "left"), ("base@2", "right"), ("left", "merged"), ("right", "merged")] {
        let [parent, child] = [parent, child].map(|reference| fixture.store.get(reference).unwrap().id);
        assert!(text(&output.stdout).contains(&format!("\"{parent}\" -> \"{child}\";")));
    }
}
