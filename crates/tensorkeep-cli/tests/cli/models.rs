//! `model`, and how other commands treat what is registered.

use serde_json::json;
use tensorkeep::Details;

use crate::fixture::{ADDED_COLUMN, ADDED_FIELD, Fixture, at, files, snapshot};

#[test]
fn a_version_from_registration_to_removal() {
    let lines = [
        "model ls",
        "model register gpt2@best chat",
        "model register gpt2 chat",
        "model alias chat:1 prod",
        "model alias chat:2 staging",
        "model publish chat:prod",
        "model ls",
        "ls gpt2",
        "show chat:prod",
        "rm gpt2@200",
        "annotate chat:1 --note late",
        "model alias chat:staging --off",
        "model archive chat:1",
        "rm gpt2@200",
        "model ls chat --archived",
    ];
    snapshot!(Fixture::trained().transcript(&lines), ADDED_COLUMN, ADDED_FIELD);
}

#[test]
fn mistakes_name_the_way_out_and_change_nothing() {
    let fixture = Fixture::trained();
    fixture.store.register("gpt2", "chat").and_then(|_| fixture.store.alias("chat:1", "prod")).unwrap();
    let before = files(fixture.path());
    snapshot!(fixture.transcript(&[
        "model register gpt2@100 chat",
        "model register gpt2 team/chat",
        "model alias chat:1 v2",
        "model alias chat:1",
        "model alias chat:1 --off",
        "model publish gpt2@500",
        "model ls Chat",
        "show chat",
        "show chat:latest",
        "show gpt2:500",
    ]));
    assert_eq!(files(fixture.path()), before);
}

#[test]
fn each_action_gives_the_version_as_json() {
    let fixture = Fixture::trained();
    for (args, field, value) in [
        (&["model", "register", "gpt2", "chat"][..], "version", json!(1)),
        (&["model", "alias", "chat:1", "prod"], "aliases", json!(["prod"])),
        (&["model", "publish", "chat:prod"], "status", json!("published")),
        (&["model", "archive", "chat:prod"], "aliases", json!([])),
    ] {
        let printed = fixture.json(args);
        assert_eq!(printed[field], value);
        assert_eq!(printed["checkpoint"], json!(fixture.store.get("gpt2").unwrap()));
        assert_eq!(fixture.json(&["model", "ls", "--archived"]), json!([printed]));
    }
}

#[test]
fn ls_queries_across_runs() {
    let fixture = Fixture::trained();
    fixture.save("forest", 1.0, Details { framework: Some("sklearn".into()), ..at(1) });
    fixture.run(&["annotate", "forest", "--tag", "baseline"]);
    let lines = ["ls --tag baseline", "ls --framework sklearn --tag baseline", "ls gpt2 --framework sklearn"];
    snapshot!(fixture.transcript(&lines), ADDED_COLUMN);
    assert_eq!(fixture.json(&["ls", "--tag", "baseline", "--dropped"]).as_array().unwrap().len(), 6);
}
