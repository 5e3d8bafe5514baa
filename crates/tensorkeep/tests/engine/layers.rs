//! Which folder of the engine may use which. `docs/architecture.md` has the picture.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Each folder, lowest first, with the folders that it may use besides `util`.
const LAYERS: [(&str, &str); 14] = [
    ("util", ""),
    ("tree", ""),
    ("codec", "tree"),
    ("formats", "tree"),
    ("storage", "codec"),
    ("schema", "tree codec storage"),
    ("catalog", "storage schema"),
    ("chunks", "tree codec storage schema catalog"),
    ("maintenance", "tree codec storage schema catalog chunks"),
    ("checkpoint", "tree codec storage schema catalog chunks maintenance"),
    ("interop", "tree formats storage schema catalog chunks checkpoint"),
    ("replication", "codec schema catalog chunks checkpoint"),
    ("store", "tree formats storage schema catalog chunks maintenance checkpoint interop replication"),
    ("training", "tree codec schema catalog chunks maintenance checkpoint interop replication store"),
];

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The first name of each path from the crate's root, in the code below `path`.
fn folders_used(path: &Path) -> BTreeSet<String> {
    if path.is_dir() {
        return entries(path).iter().flat_map(|inner| folders_used(inner)).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    let paths = code.flat_map(|line| line.split("crate::").skip(1));
    let names = paths.flat_map(|path| match path.strip_prefix('{') {
        Some(group) => group.split(',').collect(),
        None => vec![path],
    });
    names.map(|name| name.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()).collect()
}

#[test]
fn a_folder_uses_only_those_that_it_may() {
    for (position, (folder, allowed)) in LAYERS.into_iter().enumerate() {
        let is_lower = |other| LAYERS[..position].iter().any(|(lower, _)| *lower == other);
        assert!(allowed.split_whitespace().all(is_lower), "{folder} may use a folder that is not below it");
        for used in folders_used(&source().join(folder)) {
            let is_allowed = [folder, "util"].into_iter().chain(allowed.split_whitespace()).any(|other| other == used);
            assert!(is_allowed, "{folder} uses {used}");
        }
    }
}

#[test]
fn all_code_is_in_a_layer() {
    let found = BTreeSet::from_iter(entries(&source()).into_iter().map(|path| path.file_name().unwrap().to_owned()));
    let expected = LAYERS.iter().map(|(folder, _)| *folder).chain(["lib.rs", "deprecated.rs"]);
    assert_eq!(found, expected.map(Into::into).collect());
}
