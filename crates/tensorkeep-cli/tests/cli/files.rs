//! `import`, `export`, `diff`, and `show` on files.

use std::fs;

use tensorkeep::{Details, Dtype, State, Value};

use crate::fixture::{ADDED_COLUMN, ADDED_FIELD, Fixture, at, snapshot};

const DIGEST: (&str, &str) = (r"\b[0-9a-f]{64}\b", "[digest]");

/// `old/` holds two checkpoints, a truncated third and a stray file.
fn with_old_checkpoints() -> Fixture {
    let fixture = Fixture::empty();
    for step in [100, 200, 300] {
        fixture.save("scratch", step as f32, at(step));
        assert!(fixture.run(&["export", "scratch", &format!("old/model-{step}.safetensors")]).status.success());
    }
    fs::remove_dir_all(fixture.path().join(".tensorkeep")).unwrap();
    let newest = fs::File::options().write(true).open(fixture.path().join("old/model-300.safetensors")).unwrap();
    newest.set_len(1000).unwrap();
    fs::write(fixture.path().join("old/notes.txt"), "the second try went better\n").unwrap();
    fixture
}

#[test]
fn import_reports_what_it_skips_and_adds_nothing_twice() {
    let lines = ["import old --run mlp", "import old --run mlp", "show mlp", "export mlp@100 out/a.safetensors"];
    snapshot!(with_old_checkpoints().transcript(&lines), ADDED_COLUMN, ADDED_FIELD, DIGEST);
}

#[test]
fn plain_files_need_no_store() {
    let fixture = with_old_checkpoints();
    let transcript = fixture.transcript(&[
        "show old",
        "show old/model-100.safetensors --json",
        "diff old/model-100.safetensors old/model-200.safetensors",
        "diff old/model-100.safetensors old/model-200.safetensors --json",
    ]);
    assert!(!fixture.path().join(".tensorkeep").exists());
    snapshot!(transcript);
}

#[test]
fn what_cannot_be_imported_or_exported_says_why() {
    let fixture = with_old_checkpoints();
    fixture.save("old", 1.0, at(1));
    snapshot!(fixture.transcript(&[
        "import old/model-300.safetensors --run mlp",
        "import missing.pt --run mlp",
        "import old --run mlp --step 5",
        "import s3://me:secret@bucket/model.pt --run mlp",
        "show old",
        "show old/notes.txt",
        "show missing.pt",
        "export old@1 model.onnx",
        "export old@1 a.safetensors --key bias",
    ]));
}

#[test]
fn diff_lists_every_kind_of_difference() {
    let fixture = Fixture::empty();
    let save = |run, epoch, tensors: [(&str, &[f32]); 5]| {
        let mut state = State::default();
        let mut entries = vec![("epoch", Value::Int(epoch)), ("best", Value::Float(f64::NAN))];
        entries.extend(
            tensors.map(|(name, numbers)| (name, state.add_tensor(Dtype::FLOAT32, &[numbers.len() as u64]).unwrap())),
        );
        state.tree = Value::dict(entries);
        let mut bytes =
            tensors.map(|(_, numbers)| numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>());
        fixture.store.save(run, &state, &mut bytes, Details::default()).unwrap();
    };
    save("a", 1, [("same", &[1.0]), ("moved", &[3.0, 4.0]), ("blown", &[1.0]), ("grown", &[1.0]), ("gone", &[1.0])]);
    save(
        "b",
        2,
        [("same", &[1.0]), ("moved", &[3.0, 4.5]), ("blown", &[f32::NAN]), ("grown", &[1.0, 1.0]), ("new\x1b", &[1.0])],
    );
    snapshot!(fixture.transcript(&["diff a b", "diff a a"]));
}
