//! `du`, `rm`, `gc`, `verify` and `repair`.

use serde_json::json;

use crate::fixture::{ADDED_COLUMN, ADDED_FIELD, ANY_SIZE, Fixture, at, snapshot};

#[test]
fn gc_frees_what_rm_dropped() {
    let fixture = Fixture::trained();
    fixture.save("fork", 500.0, at(0));
    snapshot!(fixture.transcript(&["rm gpt2@200 gpt2@400", "du", "gc", "gc", "du"]), ANY_SIZE);
}

#[test]
fn rm_drops_all_or_none() {
    let fixture = Fixture::trained();
    assert_eq!(fixture.run(&["rm", "gpt2@400", "gpt2@999"]).status.code(), Some(1));
    assert!(fixture.store.get("gpt2@400").unwrap().held);
}

#[test]
fn upkeep_gives_the_engines_json() {
    let fixture = Fixture::trained();
    assert_eq!(fixture.json(&["rm", "gpt2@400"]), json!([fixture.store.get("gpt2@400").unwrap()]));
    let usage = fixture.store.usage_by_chunk().unwrap();
    assert_eq!(fixture.json(&["du"]), json!(usage));
    assert_eq!(fixture.json(&["gc"]), json!({"freed": usage.unused, "left": 0}));
    assert_eq!(
        fixture.json(&["verify"]),
        json!({"ok": true, "checked": 2, "damaged": [], "tensors": {}, "problems": [], "notes": []})
    );
}

#[test]
fn verify_finds_damage_and_ls_marks_it() {
    let fixture = Fixture::empty();
    fixture.save("gpt2", 1.0, at(1));
    let before = fixture.transcript(&["verify"]);
    fixture.damage("manifests");
    fixture.save("gpt2", 2.0, at(2));
    let after = fixture.transcript(&["verify", "ls gpt2", "show gpt2@1"]);
    snapshot!(format!("{before}\n{after}"), ADDED_COLUMN, ADDED_FIELD);
}

#[test]
fn verify_exits_with_3_after_its_json() {
    let fixture = Fixture::trained();
    fixture.damage("packs");
    assert_eq!(fixture.run(&["verify", "--json"]).status.code(), Some(3));
    let report = fixture.json(&["verify"]);
    assert_eq!((&report["ok"], &report["damaged"][0]["step"]), (&json!(false), &json!(500)));
}

#[test]
fn repair_says_what_it_does_and_what_is_lost() {
    let fixture = Fixture::empty();
    (1..=3).for_each(|step| _ = fixture.save("gpt2", step as f32, at(step)));
    let store = std::path::PathBuf::from(fixture.store.location());
    std::fs::write(store.join("log/000000000/000000000001"), "").unwrap();
    std::fs::write(store.join("tensorkeep.json"), "").unwrap();
    assert_eq!(fixture.json(&["repair", "--dry-run"])["recovered"][0]["run"], "recovered");
    snapshot!(fixture.transcript(&["repair --from nowhere", "repair --dry-run", "repair", "repair", "verify"]));

    fixture.damage("packs");
    assert_eq!(fixture.run(&["repair"]).status.code(), Some(3));
}

#[test]
fn a_dry_run_tells_what_would_go_and_changes_nothing() {
    let fixture = Fixture::trained();
    fixture.run(&["rm", "gpt2@400"]);
    let usage = fixture.store.usage_by_chunk().unwrap();
    snapshot!(
        fixture.transcript(&["rm gpt2 --dry-run", "rm gpt2@400 --dry-run", "gc --dry-run", "compact --dry-run"]),
        ANY_SIZE
    );
    let foretold = fixture.json(&["gc", "--dry-run"]);
    assert_eq!(fixture.store.usage_by_chunk().unwrap(), usage);
    assert_eq!(fixture.json(&["gc"]), foretold);
}
