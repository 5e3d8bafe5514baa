//! A race that random schedules are too unlikely to meet, at every call.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::content::Recipe;
use crate::memory::Fate;
use crate::starts::Start;

/// Makes a base of version 2, which the first compaction means to turn into a difference.
fn overtake(Start { memory, oracle }: &Start) {
    let (store, kept) = (memory.open(), oracle.promises().kept.clone());
    for (id, _) in &kept[..2] {
        oracle.release(*id);
        store.remove(&[id.to_string()]).unwrap();
    }
    for recipe in [4, 2, 5].map(|version| Recipe::of(&[version])) {
        oracle.acknowledge(recipe.save(&store, "b").unwrap().id, recipe);
    }
    store.compact(false).unwrap();
}

#[test]
fn a_compaction_is_overtaken_by_one_with_other_bases() {
    let whole = Start::default().saving("a", &[&[0], &[1], &[2], &[3]]);
    let is_reached = |&point: &usize| {
        let (start, calls) = (Arc::new(whole.copy()), Arc::new(AtomicUsize::new(0)));
        let (rival, counted) = (start.clone(), calls.clone());
        let store = start.memory.gated(move |_, _| {
            if counted.fetch_add(1, SeqCst) == point {
                overtake(&rival);
            }
            Fate::Done
        });
        store.unwrap().compact(false).unwrap();
        start.oracle.check_fully(&start.memory);
        calls.load(SeqCst) > point
    };
    assert!((0..).take_while(is_reached).count() > 20);
}
