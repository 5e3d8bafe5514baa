//! Capturing files, from paths and from open handles, while they and the store change.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use tempfile::tempdir;
use tensorkeep::{Details, ErrorKind, Files, Store, TrackOptions, Tracker, Used, Watcher};

use crate::support::*;

struct Quiet;

impl Watcher for Quiet {}

fn written(path: &Path, bytes: &[u8]) -> Files {
    fs::write(path, bytes).unwrap();
    Files::at(path, &Quiet).unwrap()
}

fn exported(store: &Store, reference: &str) -> Vec<u8> {
    let directory = tempdir().unwrap();
    fs::read(store.open_source(reference).unwrap().export(directory.path(), None).unwrap().path).unwrap()
}

#[test]
fn a_file_of_any_size_comes_back_and_has_its_blake3_for_a_digest() {
    let (place, directory) = (Place::new(), tempdir().unwrap());
    for size in [0, 1, 1 << 20, (1 << 20) + 1, (65 << 20) + 3] {
        let bytes = noise(size as u64, size);
        let files = written(&directory.path().join("model.onnx"), &bytes);
        let saved = place.open().save_files("run", &files, Details::default()).unwrap();
        assert_eq!(saved.digest.unwrap().to_string(), blake3::hash(&bytes).to_string());
        assert_eq!(saved.digest, files.digest(&Quiet).ok());
        assert!(exported(&place.open(), "run") == bytes, "{size}");
    }
}

#[test]
fn open_handles_outlast_renaming_and_deletion() {
    let (place, directory) = (Place::new(), tempdir().unwrap());
    let model = directory.path().join("model");
    fs::create_dir(&model).unwrap();
    let handles = ["b", "a"].map(|name| {
        fs::write(model.join(name), name).unwrap();
        (name.to_owned(), File::open(model.join(name)).unwrap())
    });
    let digest = Files::at(&model, &Quiet).unwrap().digest(&Quiet).unwrap();
    let files = Files::from_handles(&directory.path().join("final"), handles).unwrap();
    fs::remove_dir_all(&model).unwrap();

    let saved = place.open().save_files("run", &files, files.details(None)).unwrap();
    assert_eq!((saved.digest, saved.name.as_deref()), (Some(digest), Some("final")));
    assert_eq!(place.open().origin_of(&files).unwrap(), Some(saved));
    place.open().open_source("run").unwrap().export(&model, None).unwrap();
    assert_eq!(["a", "b"].map(|name| fs::read_to_string(model.join(name)).unwrap()), ["a", "b"]);
}

#[test]
fn a_file_that_changes_is_an_error_and_leaves_no_record() {
    let changes: [fn(&mut File); 3] = [
        |file| file.set_len(10).unwrap(),
        |file| file.set_len(SIZE as u64 + 1).unwrap(),
        |file| file.write_all(b"other").and_then(|()| file.set_modified(SystemTime::UNIX_EPOCH)).unwrap(),
    ];
    for change in changes {
        let (place, directory) = (Place::new(), tempdir().unwrap());
        let path = directory.path().join("model.onnx");
        let files = written(&path, &noise(1, SIZE));
        change(&mut File::options().write(true).open(&path).unwrap());
        assert_eq!(kind_of(place.open().save_files("run", &files, Details::default())), ErrorKind::Conflict);
        assert_eq!(kind_of(files.digest(&Quiet)), ErrorKind::Conflict);
        assert!(held(&place.open()).is_empty() && place.keys("packs").is_empty());
    }
}

#[test]
fn a_capture_keeps_its_digest_when_clean_up_makes_it_read_again() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("own"), noise(3, SIZE)).unwrap();
    fs::write(directory.path().join("shared"), noise(1, SIZE)).unwrap();
    let files = Files::at(directory.path(), &Quiet).unwrap();
    at_every_point(&store_of(&[("old", &[1])]), |place, point| {
        let racing = point.racing(place, |store| _ = store.remove(&["old"]).and_then(|_| store.gc()).unwrap());
        let saved = racing.save_files("new", &files, Details::default()).unwrap();
        let stored = place.open().open_source("new").unwrap().files().unwrap().digest(&Quiet).ok();
        assert_eq!((saved.digest, stored), (files.digest(&Quiet).ok(), saved.digest));
    });
}

#[test]
fn a_record_without_content_counts_for_nothing_even_after_a_summary() {
    let (place, directory) = (store_of(&[("run", &[1])]), tempdir().unwrap());
    let (store, path) = (place.open(), directory.path().join("model.onnx"));
    fs::write(&path, b"bytes").unwrap();
    let options = TrackOptions { without_content: true, blocking: true, ..TrackOptions::default() };
    let tracker = Tracker::start(&store, "run", options).unwrap();
    tracker.saved(Used { path, ..Used::default() }).unwrap();
    let recorded = tracker.outputs().unwrap().remove(0);
    (0..110).for_each(|count| _ = store.pin("run", count % 2 == 0).unwrap());

    let store = place.open();
    assert_eq!(store.get(&recorded.id.to_string()).unwrap(), recorded);
    assert_eq!((recorded.held, recorded.size, held(&store).len()), (false, 5, 2));
    assert_eq!(load(&store, "run").unwrap(), [1]);
    assert_eq!(kind_of(store.reader(&recorded.id.to_string())), ErrorKind::NotFound);
    assert_recovers(&place);
}

#[test]
fn a_diff_of_equal_chunks_reads_no_pack() {
    let place = store_of(&[("a", &[1, 2]), ("b", &[1, 2, 3])]);
    let (store, trace) = place.traced();
    let diff = store.open_source("a").unwrap().diff(&store.open_source("b").unwrap()).unwrap();
    let verdicts: Vec<_> = diff.tensors.iter().map(|tensor| tensor.verdict).collect();
    assert_eq!(verdicts, [tensorkeep::Verdict::Identical, tensorkeep::Verdict::Identical, tensorkeep::Verdict::Added]);
    assert!(trace.lock().unwrap().iter().all(|operation| !operation.contains("packs")));
}
