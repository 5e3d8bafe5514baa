//! What holds for the output of every command.

use std::io;

use tensorkeep::{Annotation, Details, State, Value};

use crate::fixture::{ADDED_COLUMN, ADDED_FIELD, Fixture, snapshot, text};

#[test]
fn help_and_version() {
    let fixture = Fixture::empty();
    snapshot!(fixture.transcript(&["--help", "annotate --help"]));
    assert_eq!(text(&fixture.run(&["--version"]).stdout), format!("tensorkeep {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn stored_and_typed_text_cannot_steer_the_terminal() {
    const CONTROLS: &str = "\u{1b}[2J\r\u{7f}\u{9b}\u{202e}";
    let (fixture, name) = (Fixture::empty(), "a\u{202e}b");
    let state = State { tree: Value::dict([(CONTROLS, Value::Str(CONTROLS.repeat(9)))]), ..State::default() };
    let details = Details { name: Some(name.into()), metrics: [(name.into(), 1.0)].into(), ..Details::default() };
    fixture.store.save(name, &state, &mut Vec::<Vec<u8>>::new(), details).unwrap();
    let annotation = Annotation { tags: Some(vec![name.into()]), note: Some(CONTROLS.into()), ..Annotation::default() };
    fixture.store.annotate(name, &annotation).unwrap();

    let transcript = fixture.transcript(&[
        "ls",
        "ls a\u{202e}b",
        "show a\u{202e}b",
        "show a\u{202e}b --json",
        "pin a\u{202e}b",
        "ls --store \u{1b}[2J\nerror:",
        "\u{1b}[2J\n\u{202e}",
    ]);
    assert!(!transcript.contains(|c: char| CONTROLS.contains(c) && !c.is_ascii_graphic()));
    snapshot!(transcript, ADDED_COLUMN, ADDED_FIELD);
    assert_eq!(fixture.json(&["show", name])["note"], CONTROLS);
}

#[test]
fn a_closed_pipe_is_quiet_and_keeps_the_status() {
    let fixture = Fixture::trained();
    let into_closed_pipe = |args: &[&str]| {
        let (_, writer) = io::pipe().unwrap();
        fixture.command(args).stdout(writer).output().unwrap()
    };
    for args in [&["ls", "gpt2"][..], &["ls", "--json"], &["--help"]] {
        let output = into_closed_pipe(args);
        assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), ""), "{args:?}");
    }
    fixture.damage("packs");
    assert_eq!(into_closed_pipe(&["verify"]).status.code(), Some(3));
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_written_is_a_failure() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let output = Fixture::trained().command(&["ls"]).stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stderr).starts_with("error: cannot write to stdout"));
}

#[test]
fn colour_is_off_in_a_pipe_and_with_no_color() {
    let fixture = Fixture::trained();
    let has_colour = |variables: &[&str]| {
        let output = fixture.command(&["ls", "gpt2"]).envs(variables.iter().map(|name| (name, "1"))).output().unwrap();
        output.stdout.contains(&0x1b)
    };
    assert!(!has_colour(&[]));
    assert!(has_colour(&["CLICOLOR_FORCE"]));
    assert!(!has_colour(&["CLICOLOR_FORCE", "NO_COLOR"]));
}

#[test]
fn times_are_local() {
    let output = Fixture::trained().command(&["show", "gpt2"]).env("TZ", "JST-9").output().unwrap();
    assert!(text(&output.stdout).contains(" +09:00\n"));
}

#[test]
fn run_returns_to_its_host() {
    assert_eq!(tensorkeep_cli::run(["tensorkeep", "no-such-command"].map(Into::into)), 2);
    let panicking = std::iter::from_fn(|| panic!("a bug"));
    assert_eq!(tensorkeep_cli::run(panicking), 1);
}

#[test]
fn bash_completes_commands_and_their_options() {
    let script = Fixture::empty().run(&["completions", "bash"]).stdout;
    let complete = |before: &str, typed: &str| {
        let line = format!("COMP_WORDS=(tensorkeep {before} {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))");
        let ask = format!("{}\n{line}\n_tensorkeep tensorkeep {typed} ''\necho ${{COMPREPLY[*]}}", text(&script));
        text(&std::process::Command::new("bash").args(["-c", &ask]).output().unwrap().stdout).to_owned()
    };
    assert_eq!([complete("", "rew"), complete("gc", "--d")], ["rewind\n", "--dry-run\n"]);
}

#[test]
fn a_mistyped_ref_gets_a_guess() {
    let lines = ["show gtp2", "show gpt2@lastest", "show gpt2@210", "ls gpt-2"];
    snapshot!(Fixture::trained().transcript(&lines));
}
