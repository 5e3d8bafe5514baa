//! In a large store a new handle reads only a narrow catalog. Nothing that it says or does may show that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tensorkeep::{Annotation, Attempt, Checkpoint, Details, Filter, Options, Result, Store};

use crate::content::Recipe;
use crate::memory::{Fate, Memory};
use crate::random::Random;
use crate::{each_seed, share, starts};

/// Does `work` with a new handle. Also returns whether that read the whole catalog.
fn anew<T>(memory: &Memory, work: impl FnOnce(&Store) -> T) -> (T, bool) {
    let was_whole = Arc::new(AtomicBool::new(false));
    let seen = was_whole.clone();
    let gate = move |kind: &str, key: &str| {
        seen.fetch_or(kind == "read" && key.starts_with("summaries/catalog"), Relaxed);
        Fate::Done
    };
    (work(&memory.gated(gate).unwrap()), was_whole.load(Relaxed))
}

fn change(store: &Store, run: &str, random: &mut Random) -> Result<()> {
    let held = store.checkpoints(&Filter { run: Some(run.into()), ..Filter::default() })?;
    let Some(newest) = held.first() else { return Ok(()) };
    let id = if random.one_in(2) { newest } else { random.pick(&held) }.id.to_string();
    match random.below(24) {
        0 => store.rewind(&id).map(drop),
        1 => store.register(&id, "model").map(drop),
        2 => Attempt::start(store, run, Options { restart: true, ..Options::default() }).map(drop),
        3..6 => store.gc().map(drop),
        6..9 => store.compact(false).map(drop),
        9..12 => store.annotate(&id, &Annotation { note: Some("note".into()), ..Annotation::default() }).map(drop),
        _ => store.remove(&[id]).map(drop),
    }
}

fn resume_and_save(store: &Store, run: &str, recipe: &Recipe) -> (Option<Checkpoint>, Checkpoint) {
    let attempt = Attempt::start(store, run, Options::default()).unwrap();
    let resumed = attempt.resume(|reader| Recipe::read(&reader)).unwrap().map(|resumed| resumed.checkpoint);
    let ((state, mut bytes), details) = (recipe.state(), attempt.plan_save(Details::default()).unwrap().unwrap());
    attempt.save(&state, &mut bytes, details).unwrap();
    (resumed, store.get(run).unwrap())
}

#[test]
fn it_agrees_with_the_whole() {
    let narrow_looks = each_seed(share(2, 50), |seed| {
        let (memory, mut random, mut narrow_looks) = (starts::LARGE.memory.copy(), Random(seed), 0);
        let whole = memory.open();
        whole.runs().unwrap();
        for _ in 0..60 {
            let (run, recipe) = (["a", "b"][random.below(2)], Recipe::random(&mut random));
            match random.below(6) {
                0 | 1 => _ = change(&whole, run, &mut random),
                2 => {
                    let expected = whole.resumable(run).unwrap().into_iter().next();
                    let ((resumed, saved), _) = anew(&memory, |store| resume_and_save(store, run, &recipe));
                    assert_eq!(saved.parents.first(), expected.as_ref().map(|resumed| &resumed.id));
                    assert_eq!((resumed, saved), (expected, whole.get(run).unwrap()));
                }
                _ => assert_eq!(anew(&memory, |store| recipe.save(store, run).unwrap()).0, whole.get(run).unwrap()),
            }
            let (found, was_whole) = anew(&memory, |store| {
                let opened = store.open_source(run).ok()?;
                Recipe::read(&opened.reader().unwrap()).unwrap();
                opened.checkpoint().cloned()
            });
            assert_eq!(found, whole.get(run).ok());
            narrow_looks += u64::from(!was_whole);
        }
        crate::oracle::Oracle::default().check_fully(&memory);
        narrow_looks
    });
    assert!(narrow_looks > 10);
    println!("{narrow_looks} looks at a narrow catalog");
}
