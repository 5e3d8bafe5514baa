//! File systems that are full, or on which a create replaces what another writer has just made.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tensorkeep::storage::{Creation, Stat, Storage, Sweep, Upload};
use tensorkeep::{Error, Filter, Result, Store};

use crate::content::Recipe;
use crate::memory::{Fate, Memory};
use crate::starts::{RICH, Start};

struct FileSystem {
    memory: Memory,
    inner: Arc<dyn Storage>,
    most_files: usize,
    is_atomic: bool,
}

impl FileSystem {
    /// It has no room for one more file than there is now.
    fn full(memory: &Memory, gate: impl Fn(&str, &str) -> Fate + Send + Sync + 'static) -> Result<Store> {
        let (inner, most_files) = (memory.storage(gate), memory.shelf().objects.len());
        Store::with_storage(Arc::new(Self { memory: memory.clone(), inner, most_files, is_atomic: true }))
    }

    fn not_atomic(memory: &Memory, gate: impl Fn(&str, &str) -> Fate + Send + Sync + 'static) -> Store {
        let inner = memory.storage(gate);
        let files = Self { memory: memory.clone(), inner, most_files: usize::MAX, is_atomic: false };
        Store::with_storage(Arc::new(files)).unwrap()
    }

    fn check_room(&self, key: &str) -> Result<()> {
        if self.memory.shelf().objects.len() < self.most_files {
            return Ok(());
        }
        Err(Error::storage("write", key.as_ref(), &io::Error::from_raw_os_error(libc::ENOSPC)))
    }
}

impl Storage for FileSystem {
    fn create(&self, key: &str, bytes: &[u8]) -> Result<Creation> {
        self.check_room(key)?;
        let creation = self.inner.create(key, bytes)?;
        if self.is_atomic {
            return Ok(creation);
        }
        self.memory.shelf().objects.insert(key.into(), bytes.to_vec().into());
        Ok(Creation::Created)
    }

    fn creates_atomically(&self) -> bool {
        self.is_atomic
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        self.check_room(key)?;
        self.inner.upload(key)
    }

    fn location(&self) -> String {
        self.inner.location()
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.inner.list(prefix)
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        self.inner.stat(key)
    }

    fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.inner.read(key)
    }

    fn read_at(&self, key: &str, offset: u64, buffer: &mut [u8]) -> Result<bool> {
        self.inner.read_at(key, offset, buffer)
    }

    fn sync(&self, prefix: &str) -> Result<()> {
        self.inner.sync(prefix)
    }

    fn publish(&self, keys: &[String]) -> Result<Vec<String>> {
        self.inner.publish(keys)
    }

    fn release(&self, key: &str) {
        self.inner.release(key);
    }

    fn sweep(&self, prefix: &str) -> Result<Sweep> {
        self.inner.sweep(prefix)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.inner.delete(key)
    }
}

/// Removes the oldest checkpoint and cleans up. Another program takes all free room before each of the two.
fn free_one(start: &Start, gate: impl Fn(&str, &str) -> Fate + Clone + Send + Sync + 'static) -> Result<()> {
    let (id, _) = start.oracle.promises().kept.remove(0);
    FileSystem::full(&start.memory, gate.clone())?.remove(&[id.to_string()])?;
    FileSystem::full(&start.memory, gate)?.gc().map(drop)
}

#[test]
fn a_full_disk_can_be_emptied_whatever_is_left_of_the_reserve() {
    for has_reserve in [true, false] {
        let start = RICH.copy().saving("same", &[&[1u8, 1][..]; 12]);
        start.memory.shelf().objects.retain(|key, _| has_reserve || !key.ends_with("reserve"));
        while !start.oracle.promises().kept.is_empty() {
            free_one(&start, |_, _| Fate::Done).unwrap();
            start.oracle.check(&start.memory.open());
        }
        assert!(!start.memory.shelf().objects.keys().any(|key| key.starts_with("packs/")));
        assert!(start.memory.shelf().objects.contains_key(".gitignore"));
    }
}

#[test]
fn a_crash_while_making_room_loses_nothing_and_leaves_a_way_out() {
    let is_reached = |&point: &usize| {
        let (start, calls) = (RICH.copy(), Arc::new(AtomicUsize::new(0)));
        start.memory.shelf().objects.remove("summaries/reserve");
        let counted = calls.clone();
        let _ =
            free_one(&start, move |_, _| if counted.fetch_add(1, SeqCst) < point { Fate::Done } else { Fate::Failed });
        free_one(&start, |_, _| Fate::Done).unwrap();
        start.oracle.check_fully(&start.memory);
        calls.load(SeqCst) > point
    };
    assert!((0..).step_by(crate::share(3, 1)).take_while(is_reached).count() > 20);
}

#[test]
fn an_overwritten_entry_is_noticed_and_its_checkpoint_recovered() {
    let mut losses = 0;
    for point in 1.. {
        let (start, calls) = (Start::default().saving("a", &[&[0]]), Arc::new(AtomicUsize::new(0)));
        let (memory, counted) = (start.memory.clone(), calls.clone());
        let overtaken = FileSystem::not_atomic(&start.memory, move |_, _| {
            if counted.fetch_add(1, SeqCst) == point {
                Recipe::of(&[1]).save(&FileSystem::not_atomic(&memory, |_, _| Fate::Done), "rival").unwrap();
            }
            Fate::Done
        });
        Recipe::of(&[2]).save(&overtaken, "ours").unwrap();
        if calls.load(SeqCst) <= point {
            break;
        }
        let store = start.memory.open();
        let is_lost = store.get("rival").is_err();
        assert_eq!(store.verify().unwrap().ok, !is_lost);
        if is_lost {
            losses += 1;
            assert!(store.gc().unwrap_err().is_damage());
            assert_eq!(store.repair(None, false).unwrap().lost.len(), 1);
        }
        store.gc().unwrap();
        let read = |id: String| Recipe::read(&store.reader(&id).unwrap()).unwrap();
        let held = store.checkpoints(&Filter::default()).unwrap();
        let held = Vec::from_iter(held.iter().map(|checkpoint| read(checkpoint.id.to_string())));
        assert!((0..3).all(|version| held.contains(&Recipe::of(&[version]))), "at call {point}");
        start.oracle.check_fully(&start.memory);
    }
    assert!(losses > 0);
}
