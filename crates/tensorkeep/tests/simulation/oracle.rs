//! What the store has promised, and the check that it keeps its word.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use tensorkeep::{ErrorKind, Filter, Id, Store};

use crate::content::Recipe;
use crate::memory::{Fate, Memory};

#[derive(Clone, Default)]
pub struct Promises {
    /// Acknowledged, and not yet asked to be dropped, in the order of that.
    pub kept: Vec<(Id, Recipe)>,
    /// The last step that each training run had acknowledged.
    pub steps: BTreeMap<String, u64>,
    /// Those that somebody has begun to push in.
    pub pushed: BTreeSet<Id>,
}

#[derive(Default)]
pub struct Oracle(Mutex<Promises>);

impl Oracle {
    pub fn promises(&self) -> MutexGuard<'_, Promises> {
        self.0.lock().unwrap()
    }

    pub fn copy(&self) -> Self {
        Self(Mutex::new(self.promises().clone()))
    }

    pub fn acknowledge(&self, id: Id, recipe: Recipe) {
        self.promises().kept.push((id, recipe));
    }

    /// Comes before the call that may drop it.
    pub fn release(&self, id: Id) {
        self.promises().kept.retain(|(other, _)| *other != id);
    }

    pub fn is_kept(&self, id: Id) -> bool {
        self.promises().kept.iter().any(|(other, _)| *other == id)
    }

    /// All that was promised is there, and all that is there loads exactly, promised or not.
    pub fn check(&self, store: &Store) {
        let Promises { kept, steps, .. } = self.promises().clone();
        if kept.is_empty()
            && steps.is_empty()
            && store.check_exists().is_err_and(|error| *error.kind() == ErrorKind::NotFound)
        {
            return;
        }
        let read = |id: Id| store.reader(&id.to_string()).and_then(|reader| Recipe::read(&reader)).unwrap();
        let held = store.checkpoints(&Filter::default()).unwrap();
        let held: BTreeMap<Id, Recipe> = held.iter().map(|checkpoint| (checkpoint.id, read(checkpoint.id))).collect();
        kept.iter().for_each(|(id, recipe)| assert_eq!(held.get(id), Some(recipe), "{id} is lost"));
        steps.iter().for_each(|(run, &step)| assert!(store.get(run).unwrap().step >= Some(step), "{run} went back"));
    }

    /// Also that the log knows where each chunk is, that a save works, and that clean-up takes what is left over.
    pub fn check_fully(&self, memory: &Memory) {
        while memory.shelf().land_one() {}
        self.check_without_a_search(memory);
        let (store, recipe) = (memory.open(), Recipe::of(&[1, 9]));
        self.acknowledge(recipe.save(&store, "afterwards").unwrap().id, recipe);
        store.gc().unwrap();
        self.check_without_a_search(memory);
        let report = store.verify().unwrap();
        assert!(report.ok, "{report:?}");
        let manifests =
            memory.shelf().objects.keys().filter(|key| key.starts_with("manifests/") && !key.contains('.')).count();
        assert_eq!(manifests as u64, report.checked);
    }

    fn check_without_a_search(&self, memory: &Memory) {
        let has_searched = Arc::new(AtomicBool::new(false));
        let seen = has_searched.clone();
        let gate = move |kind: &str, key: &str| {
            seen.fetch_or((kind, key) == ("list", "packs"), Relaxed);
            Fate::Done
        };
        self.check(&memory.gated(gate).unwrap());
        // A log with no entry is told from a missing one by a look at the packs.
        let has_entries = memory.shelf().objects.keys().any(|key| key.starts_with("log/0"));
        assert!(!has_entries || !has_searched.load(Relaxed), "the log has lost track of a chunk");
    }
}
