//! Bad command lines, and places that are no store of ours.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use crate::fixture::{Fixture, files, snapshot, text};

const EVERY_COMMAND: [&[&str]; 10] = [
    &["ls"],
    &["ls", "gpt2"],
    &["show", "gpt2"],
    &["du"],
    &["annotate", "gpt2", "--tag", "a"],
    &["pin", "gpt2"],
    &["rewind", "gpt2"],
    &["rm", "gpt2"],
    &["gc"],
    &["verify", "--json"],
];

fn assert_every_command_refuses(fixture: &Fixture, message: &str) {
    let before = files(fixture.path());
    for args in EVERY_COMMAND {
        let output = fixture.run(args);
        assert_eq!((output.status.code(), text(&output.stdout)), (Some(1), ""), "{args:?}");
        assert!(text(&output.stderr).contains(message), "{args:?}: {}", text(&output.stderr));
    }
    assert_eq!(files(fixture.path()), before);
}

#[test]
fn a_missing_store_is_not_made() {
    let fixture = Fixture::empty();
    assert_every_command_refuses(&fixture, "there is no tensorkeep store");
    assert!(!fixture.path().join(".tensorkeep").exists());
}

#[test]
fn another_directory_is_left_alone() {
    let fixture = Fixture::empty();
    let packs = fixture.path().join(".tensorkeep/packs");
    fs::create_dir_all(&packs).unwrap();
    fs::write(packs.join("0".repeat(32)), "not ours").unwrap();
    assert_every_command_refuses(&fixture, "there is no tensorkeep store");
}

#[test]
fn a_newer_store_is_left_alone() {
    let fixture = Fixture::trained();
    let marker = fixture.path().join(".tensorkeep/tensorkeep.json");
    fs::remove_file(&marker).unwrap();
    fs::write(marker, r#"{"format": "tensorkeep", "version": 99}"#).unwrap();
    assert_every_command_refuses(&fixture, "upgrade tensorkeep");
}

#[test]
fn what_is_not_there_exits_with_1() {
    let lines =
        ["ls GPT2", "ls nothing --json", "show gpt2@7", "show gpt2@soon", "show gpt2/final", "--store other ls"];
    snapshot!(Fixture::trained().transcript(&lines));
}

#[test]
fn bad_usage_exits_with_2() {
    let fixture = Fixture::trained();
    snapshot!(fixture.transcript(&["verfy", "rm", "ls --dropped", "show @best", "ls --store="]));
    assert_eq!(fixture.run(&[]).status.code(), Some(2));
    let not_unicode = fixture.command(&["pin"]).arg(OsStr::from_bytes(b"caf\xe9")).output().unwrap();
    assert_eq!(not_unicode.status.code(), Some(2));
}

#[test]
fn the_flag_outranks_the_variable_before_or_after_the_command() {
    let (here, there) = (Fixture::empty(), Fixture::trained());
    let store = there.store.location().into_string().unwrap();
    for (args, variable) in [
        (&["ls", "gpt2"][..], store.as_str()),
        (&["--store", &store, "ls", "gpt2"], "missing"),
        (&["ls", "gpt2", "--store", &store], "missing"),
    ] {
        let output = here.command(args).env("TENSORKEEP_STORE", variable).output().unwrap();
        assert!(output.status.success(), "{args:?}");
    }
}
