//! The stores that cases begin with.

use std::sync::LazyLock;

use crate::content::Recipe;
use crate::memory::Memory;
use crate::oracle::Oracle;

#[derive(Default)]
pub struct Start {
    pub memory: Memory,
    pub oracle: Oracle,
}

impl Start {
    pub fn copy(&self) -> Self {
        Self { memory: self.memory.copy(), oracle: self.oracle.copy() }
    }

    pub fn saving(self, run: &str, versions: &[&[u8]]) -> Self {
        for recipe in versions.iter().map(|versions| Recipe::of(versions)) {
            self.oracle.acknowledge(recipe.save(&self.memory.open(), run).unwrap().id, recipe);
        }
        self
    }

    /// Drops the one at this position among those that are kept.
    fn dropping(self, position: usize) -> Self {
        let (id, _) = self.oracle.promises().kept.remove(position);
        self.memory.open().remove(&[id.to_string()]).unwrap();
        self
    }

    fn compacted(self) -> Self {
        assert!(self.memory.open().compact(false).unwrap().chunks > 0);
        self
    }
}

fn history() -> Start {
    Start::default().saving("a", &[&[0, 0, 0], &[1, 1, 0], &[2, 1, 2], &[3, 3, 3]])
}

/// Garbage to repack and to delete, differences, a base that is kept only for them, and history to compact.
pub static RICH: LazyLock<Start> = LazyLock::new(|| {
    let start = history().compacted().dropping(3).dropping(1);
    start.saving("b", &[&[4, 4, 4], &[5, 4], &[6, 6], &[7]]).dropping(2)
});

pub static ALL: LazyLock<[Start; 5]> = LazyLock::new(|| {
    [Start::default(), history(), history().dropping(0).dropping(1), history().compacted(), RICH.copy()]
});

/// Where pushes come from. Some of it is stored as differences.
pub static SOURCE: LazyLock<Start> =
    LazyLock::new(|| Start::default().saving("pushed", &[&[0, 2, 4], &[1, 3], &[2, 2, 2]]).compacted());

/// [`RICH`] after a clean-up, with both kinds of summary or with none. Its last entry is one that nobody would miss.
pub fn aged(has_summaries: bool) -> Start {
    let start = RICH.copy().saving("c", &[&[8, 8], &[9, 9], &[10, 10], &[11, 11]]).compacted();
    let store = start.memory.open();
    store.gc().unwrap();
    if has_summaries {
        // Only so many packs call for a summary of their chunks.
        let filler = |version| Recipe(vec![vec![(99, version)]]).save(&store, "filler").unwrap().id.to_string();
        store.remove(&Vec::from_iter((0..=255).map(filler))).unwrap();
        store.gc().unwrap();
        assert!(start.memory.shelf().objects.keys().any(|key| key.starts_with("summaries/chunks")));
    }
    let start = start.saving("d", &[&[12, 0]]);
    store.annotate("d", &tensorkeep::Annotation { note: Some("last".into()), ..Default::default() }).unwrap();
    start
}

/// [`RICH`] with so many records that a new handle may read a narrow catalog.
pub static LARGE: LazyLock<Start> = LazyLock::new(|| {
    let start = RICH.copy();
    let (store, empty) = (start.memory.open(), Recipe(Vec::new()));
    let has_narrow = || start.memory.shelf().objects.keys().any(|key| key.starts_with("summaries/runs"));
    while !has_narrow() {
        store.remove(&[empty.save(&store, "filler").unwrap().id.to_string()]).unwrap();
    }
    store.gc().unwrap();
    start
});
