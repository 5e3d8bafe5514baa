//! Objects that pass every checksum and are nonsense. The fuzzer in `fuzz/` drives this too.

use std::sync::Arc;

use tensorkeep::{ErrorKind, Filter, Result, Store};
use twox_hash::XxHash3_64;

use crate::content::Recipe;
use crate::memory::{Memory, Objects};

fn resealed(envelope: &[u8], edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let stored = &envelope[13..envelope.len() - 8];
    let mut body = if envelope[12] == 1 { zstd::decode_all(stored).unwrap() } else { stored.to_vec() };
    edit(&mut body);
    let mut bytes = [&envelope[..12], &[0], &body].concat();
    bytes.extend(XxHash3_64::oneshot(&bytes).to_le_bytes());
    bytes
}

fn replace(bytes: &mut [u8], old: &[u8], new: &[u8]) {
    if let Some(at) = bytes.windows(old.len()).position(|window| window == old) {
        bytes[at..][..new.len()].copy_from_slice(new);
    }
}

/// Each four bytes of `edits` are a place, a kind of change and a byte.
fn apply(edits: &[u8], bytes: &mut Vec<u8>) {
    for &[low, high, kind, byte] in edits.as_chunks().0 {
        let Some(at) = usize::from(u16::from_le_bytes([low, high])).checked_rem(bytes.len()) else { return };
        match kind % 8 {
            0 => bytes.insert(at, byte),
            1 => _ = bytes.remove(at),
            // In MessagePack, a huge number in place of a small one.
            2 => _ = bytes.splice(at..=at, [0xcf, byte, 255, 255, 255, 255, 255, 255, 255]),
            3 => bytes[at] = byte % 4,
            4 | 5 => bytes[at] = bytes[at].wrapping_add(byte % 5).wrapping_sub(2),
            _ => bytes[at] = byte,
        }
    }
}

fn forge_pack(pack: &[u8], in_chunks: bool, edits: &[u8]) -> Vec<u8> {
    #[derive(serde::Deserialize)]
    struct Index {
        chunks: Vec<Row>,
    }
    #[derive(serde::Deserialize)]
    struct Row {
        offset: usize,
        length: usize,
    }
    let (rest, length) = pack.split_last_chunk().unwrap();
    let (chunks, index) = rest.split_at(rest.len() - u32::from_le_bytes(*length) as usize);
    let mut forged = chunks.to_vec();
    let index = resealed(index, |body| {
        if !in_chunks {
            return apply(edits, body);
        }
        apply(edits, &mut forged);
        forged.resize(chunks.len(), 0);
        for Row { offset, length } in rmp_serde::from_slice::<Index>(body).unwrap().chunks {
            let [old, new] = [chunks, &forged].map(|all| XxHash3_64::oneshot(&all[offset..][..length]).to_be_bytes());
            replace(body, &old, &new);
        }
    });
    [&forged[..], &index, &(index.len() as u32).to_le_bytes()].concat()
}

fn forge(objects: &mut Objects, choice: u8, which: u8, edits: &[u8]) {
    let kind = ["packs/", "packs/", "manifests/", "log/", "summaries/c"][usize::from(choice % 5)];
    let mut keys: Vec<_> = objects.keys().filter(|key| key.starts_with(kind)).cloned().collect();
    keys.sort_by_key(|key| objects[key].len());
    let Some(key) = usize::from(which).checked_rem(keys.len()).map(|at| keys[at].clone()) else { return };
    let old = objects[&key].clone();
    let new = match kind {
        "packs/" => forge_pack(&old, choice.is_multiple_of(5), edits),
        _ => resealed(&old, |body| apply(edits, body)),
    };
    for (_, entry) in objects.iter_mut().filter(|(key, _)| kind == "manifests/" && key.starts_with("log/")) {
        let [old, new] = [&*old, &new].map(|bytes| blake3::hash(bytes));
        *entry = Arc::new(resealed(entry, |body| replace(body, old.as_bytes(), new.as_bytes())));
    }
    objects.insert(key, Arc::new(new));
}

/// Any error is fine but a panic, which the engine reports as an internal one if it happens on one of its threads.
fn tolerate<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert_ne!(*error.kind(), ErrorKind::Internal, "{error:?}")).ok()
}

fn use_fully(store: &Store) {
    for checkpoint in tolerate(store.checkpoints(&Filter::default())).unwrap_or_default() {
        let id = checkpoint.id.to_string();
        if let Some(reader) = tolerate(store.reader(&id)) {
            let small = reader.state().tensors.iter().enumerate().filter(|(_, tensor)| tensor.size() < 1 << 20);
            small.for_each(|(tensor, _)| _ = tolerate(reader.tensor(tensor)));
        }
        tolerate(store.standings(&checkpoint.run));
    }
    tolerate(store.runs());
    tolerate(store.usage());
    tolerate(store.push("a", &Memory::default().open()));
    tolerate(store.verify());
    tolerate(Recipe::of(&[1, 1]).save(store, "a"));
    tolerate(store.compact(false));
    tolerate(store.gc());
    tolerate(store.repair(None, false));
}

/// Forges one object as `input` says, and does all that can be done with the store. The second of `stores` has summaries.
pub fn exercise(stores: [&Memory; 2], input: &[u8]) {
    if let [choice, which, edits @ ..] = input {
        let memory = stores[usize::from(choice % 5 == 4)].copy();
        forge(&mut memory.shelf().objects, *choice, *which, edits);
        use_fully(&memory.open());
    }
}
