//! `push` and `pull`.

use serde_json::json;

use crate::fixture::{ANY_SIZE, Fixture, snapshot};

#[test]
fn push_and_pull_say_what_they_added_or_why_not() {
    let fixture = Fixture::trained();
    let lines = [
        "push gpt2@best there",
        "push gpt2@best there",
        "--store third pull gpt2@best there",
        "push gpt2@100 there",
        "pull gpt2 nowhere",
    ];
    snapshot!(fixture.transcript(&lines), ANY_SIZE);
    let checkpoint = fixture.store.get("gpt2@best").unwrap();
    assert_eq!(fixture.json(&["pull", "gpt2", "third"]), json!({"checkpoint": checkpoint, "sent": 0}));
}
