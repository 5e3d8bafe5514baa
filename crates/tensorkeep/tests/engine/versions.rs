//! Sound objects that only a later version understands. They are forged here as `docs/internals/format.md` lays them out.

use serde::Serialize;
use serde_bytes::ByteArray;
use serde_json::json;
use tensorkeep::{ErrorKind, Store};

use crate::support::*;

fn seal(magic: &[u8], reader: u16, writer: u16, body: &[u8]) -> Vec<u8> {
    let mut bytes = [magic, &reader.to_le_bytes(), &writer.to_le_bytes(), &[0], body].concat();
    bytes.extend(twox_hash::XxHash3_64::oneshot(&bytes).to_le_bytes());
    bytes
}

/// An envelope with the first `from` in its body, which must be uncompressed, replaced.
fn edited(envelope: &[u8], from: &[u8], to: &[u8]) -> Vec<u8> {
    let body = &envelope[13..envelope.len() - 8];
    let at = body.windows(from.len()).position(|window| window == from).unwrap();
    seal(&envelope[..8], 1, 1, &[&body[..at], to, &body[at + from.len()..]].concat())
}

fn append_entry(place: &Place, reader: u16, writer: u16, changes: serde_json::Value) {
    #[derive(Serialize)]
    struct Entry {
        number: usize,
        id: ByteArray<16>,
        changes: serde_json::Value,
    }
    let number = place.keys("log").len();
    let body = rmp_serde::to_vec_named(&Entry { number, id: ByteArray::new([7; 16]), changes }).unwrap();
    place.write(&entry_key(number), &seal(b"TKEEPLOG", reader, writer, &body));
}

/// A store whose first checkpoint, `future`, was changed by `forge`, and which has garbage to collect.
fn forged(forge: impl Fn(&Place)) -> Place {
    let place = store_of(&[("future", &[1])]);
    forge(&place);
    save(&place.open(), "plain", &[2]).unwrap();
    save(&place.open(), "dead", &[3]).unwrap();
    place.open().remove(&["dead"]).unwrap();
    place
}

fn edit_manifest(place: &Place, from: &[u8], to: &[u8]) {
    let key = place.only("manifests");
    let (old, new) = (place.read(&key), edited(&place.read(&key), from, to));
    place.write(&key, &new);
    let entry = edited(&place.read(&entry_key(0)), blake3::hash(&old).as_bytes(), blake3::hash(&new).as_bytes());
    place.write(&entry_key(0), &entry);
}

fn edit_index(place: &Place, from: &[u8], to: &[u8]) {
    let key = place.only("packs");
    let pack = place.read(&key);
    let (chunks, index) = pack[..pack.len() - 4].split_at(10 + SIZE);
    let index = edited(index, from, to);
    place.write(&key, &[chunks, &index, &(index.len() as u32).to_le_bytes()].concat());
}

#[track_caller]
fn assert_refused<T>(place: &Place, work: impl FnOnce(&Store) -> tensorkeep::Result<T>) {
    let before = place.contents();
    assert_eq!(kind_of(Store::open(place.root()).and_then(|store| work(&store))), ErrorKind::Unsupported);
    assert!(place.contents() == before, "the store was changed");
}

#[test]
fn a_newer_marker_stops_everything_even_for_an_open_handle() {
    let place = store_with_garbage();
    let store = place.open();
    place.write("tensorkeep.json", br#"{"format": "tensorkeep", "version": 2, "more": true}"#);
    assert_refused(&place, |_| Ok(()));
    let before = place.contents();
    let kinds = [kind_of(load(&store, "kept")), kind_of(save(&store, "run", &[6])), kind_of(store.gc())];
    assert!(kinds.iter().all(|kind| *kind == ErrorKind::Unsupported) && place.contents() == before);
}

#[test]
fn an_entry_for_newer_readers_stops_everything() {
    let place = store_with_garbage();
    append_entry(&place, 2, 2, json!([]));
    assert_refused(&place, |store| load(store, "kept"));
    assert_refused(&place, |store| save(store, "run", &[6]));
    assert_refused(&place, Store::gc);
    assert_refused(&place, Store::verify);
}

#[test]
fn an_entry_for_newer_writers_leaves_the_store_readable() {
    let place = store_with_garbage();
    append_entry(&place, 1, 2, json!([]));
    assert_eq!(load(&place.open(), "kept").unwrap(), KEPT);
    assert_refused(&place, |store| save(store, "run", &[6]));
    assert_refused(&place, |store| store.pin("kept", true));
    assert_refused(&place, |store| attempt(store, "run", 1));
    assert_refused(&place, Store::gc);
}

#[test]
fn an_unknown_change_stops_removal_and_clean_up_but_not_loads_or_saves() {
    for kind in ["register", "alias", "input", "compact"] {
        let place = store_with_garbage();
        append_entry(&place, 1, 1, json!([{kind: {"model": "chat", "version": 3}}]));
        assert_refused(&place, Store::gc);
        assert_refused(&place, |store| store.remove(&["kept"]));
        assert_refused(&place, |store| store.register("kept", "chat"));
        save_step(&attempt(&place.open(), "kept", 1).unwrap(), 1, &[6]).unwrap();
        assert_eq!(assert_intact(&place), [1, 2, 5, 6].into());
    }
}

#[test]
fn no_summary_hides_an_unknown_change() {
    let place = store_with_garbage();
    append_entry(&place, 1, 1, json!([{"publish": {}}]));
    let store = place.open();
    (0..110).for_each(|count| _ = store.pin("kept", count % 2 == 0).unwrap());
    assert_refused(&place, Store::gc);
}

#[test]
fn an_unknown_codec_dtype_or_field_is_unsupported_and_stops_clean_up() {
    let forgeries: [fn(&Place); 4] = [
        |place| edit_index(place, b"codec\x00", b"codec\x04"),
        |place| edit_index(place, b"\x86\xa4hash", b"\x87\xa4more\xc0\xa4hash"),
        |place| edit_manifest(place, b"uint8", b"uint9"),
        |place| edit_manifest(place, b"\x84\xaachunk_size", b"\x85\xa4more\xc0\xaachunk_size"),
    ];
    for place in forgeries.map(forged) {
        assert_refused(&place, |store| load(store, "future"));
        assert_refused(&place, |store| store.reader("future")?.check(&[0]));
        assert_refused(&place, Store::gc);
        assert_refused(&place, Store::verify);
        save(&place.open(), "new", &[1]).unwrap();
        assert_eq!(load(&place.open(), "new").unwrap(), [1]);
        // Only damage makes a restore fall back.
        assert_eq!(kind_of(attempt(&place.open(), "future", 1)), ErrorKind::Unsupported);
    }
}

#[test]
fn shards_that_leave_a_gap_are_damage() {
    let shards = rmp_serde::to_vec(&json!([{"start": [1], "shape": [2]}])).unwrap();
    let to = [b"\x84\xa6shards", &shards[..], b"\xa5dtype"].concat();
    let place = forged(|place| edit_manifest(place, b"\x83\xa5dtype", &to));
    assert_eq!(kind_of(load(&place.open(), "future")), ErrorKind::Damaged);
}

#[test]
fn a_stored_path_that_leads_outside_is_not_exported() {
    let outside = tempfile::tempdir().unwrap();
    let absolute = outside.path().join("escaped");
    for path in ["../escaped", "a/../../escaped", absolute.to_str().unwrap()] {
        let files = rmp_serde::to_vec(&json!([{"path": path, "executable": false, "segments": [0]}])).unwrap();
        let to = [b"\x85\xa5files", &files[..], b"\xaachunk_size"].concat();
        let place = forged(|place| edit_manifest(place, b"\x84\xaachunk_size", &to));
        let exported = place.open().open_source("future").unwrap().export(&outside.path().join("dest/"), None);
        assert_eq!(kind_of(exported), ErrorKind::Damaged);
        assert_eq!(outside.path().read_dir().unwrap().count(), 0);
    }
}
