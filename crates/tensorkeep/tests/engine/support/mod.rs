//! Small checkpoints that are known by their seeds, and checks of a whole store.

mod hooks;
mod place;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub use hooks::Verdict;
pub use place::Place;
use tensorkeep::{
    Attempt, Checkpoint, Details, Dtype, ErrorKind, Filter, Keep, Options, Reader, Result, State, Store, Value, Watcher,
};

/// The bytes in a seed's tensor.
pub const SIZE: usize = 2000;

/// Bytes that do not compress.
pub fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// A dict from each seed to its tensor, which is one chunk.
pub fn state_of(seeds: &[u64]) -> (State, Vec<Vec<u8>>) {
    let mut state = State::default();
    let entry = |&seed: &u64| (Value::Int(seed as i64), state.add_tensor(Dtype::UINT8, &[SIZE as u64]).unwrap());
    let entries = seeds.iter().map(entry).collect();
    state.tree = Value::Dict(entries);
    (state, seeds.iter().map(|&seed| noise(seed, SIZE)).collect())
}

pub fn save(store: &Store, run: &str, seeds: &[u64]) -> Result<Checkpoint> {
    let (state, mut bytes) = state_of(seeds);
    store.save(run, &state, &mut bytes, Details::default())
}

/// A store with one checkpoint in each of these runs.
pub fn store_of(runs: &[(&str, &[u64])]) -> Place {
    let place = Place::new();
    let store = place.open();
    runs.iter().for_each(|(run, seeds)| _ = save(&store, run, seeds).unwrap());
    place
}

/// `kept` needs half of one pack, so clean-up has one to repack, one to delete, and two manifests to delete.
pub fn store_with_garbage() -> Place {
    let place = store_of(&[("old", &[1, 2, 3, 4]), ("dead", &[8, 9]), ("kept", KEPT)]);
    place.open().remove(&["old", "dead"]).unwrap();
    place
}

pub const KEPT: &[u64] = &[1, 2, 5];

pub fn attempt(store: &Store, run: &str, last: u64) -> Result<Attempt> {
    let attempt = Attempt::start(store, run, Options { keep: Some(Keep::last(last)), ..Options::default() })?;
    attempt.resume(|reader| read(&reader))?;
    Ok(attempt)
}

pub fn save_step(attempt: &Attempt, step: u64, seeds: &[u64]) -> Result<()> {
    let (state, mut bytes) = state_of(seeds);
    let details = attempt.plan_save(Details { step: Some(step), ..Details::default() })?.unwrap();
    attempt.save(&state, &mut bytes, details).map(drop)
}

/// The seeds of a checkpoint. Panics if any tensor comes back with other bytes than its seed's.
pub fn read(reader: &Reader) -> Result<Vec<u64>> {
    let seeds: Vec<u64> = reader.state().tree.children().iter().map(|(seed, _)| seed.parse().unwrap()).collect();
    for (tensor, &seed) in seeds.iter().enumerate() {
        assert!(reader.tensor(tensor)? == noise(seed, SIZE), "wrong bytes for seed {seed}");
    }
    Ok(seeds)
}

pub fn load(store: &Store, reference: &str) -> Result<Vec<u64>> {
    read(&store.reader(reference)?)
}

pub fn held(store: &Store) -> Vec<Checkpoint> {
    store.checkpoints(&Filter::default()).unwrap()
}

#[track_caller]
pub fn kind_of<T>(result: Result<T>) -> ErrorKind {
    result.err().expect("it should have failed").kind().clone()
}

/// Every held checkpoint loads from the packs that the log names for it, without a search. Returns their seeds.
pub fn assert_intact(place: &Place) -> BTreeSet<u64> {
    let (store, trace) = place.traced();
    let with_content = held(&store).into_iter().filter(|checkpoint| checkpoint.held);
    let seeds = with_content.flat_map(|checkpoint| load(&store, &checkpoint.id.to_string()).unwrap()).collect();
    assert!(!trace.lock().unwrap().contains(&"list packs".into()), "the log has lost track of a chunk");
    seeds
}

/// The store is intact and takes a save, and one clean-up leaves one copy of each needed chunk and nothing else.
pub fn assert_recovers(place: &Place) {
    let store = place.open();
    save(&store, "afterwards", &[1, 777]).unwrap();
    let seeds = assert_intact(place);
    place.end_grace();
    store.gc().unwrap();
    assert_eq!(assert_intact(place), seeds);
    let report = store.verify().unwrap();
    assert!(report.ok && report.notes.is_empty(), "{report:?}");
    assert_eq!(store.usage().unwrap().unused, 0);
    let chunks = place.keys("packs").iter().map(|pack| place.read(pack).len() / SIZE).sum::<usize>();
    assert_eq!(chunks, seeds.len());
    assert!(place.keys("").iter().all(|key| !key.ends_with(".tmp")), "{:?}", place.keys(""));
}

/// One storage operation of a run of some work.
#[derive(Clone)]
pub struct Point {
    number: usize,
    reached: Arc<AtomicBool>,
}

impl Point {
    /// A handle that gets `verdict` for this operation, and for all later ones if it `stays`.
    pub fn failing(&self, place: &Place, verdict: Verdict, stays: bool) -> Store {
        let Self { number, reached } = self.clone();
        place.hooked(move |operation| {
            reached.fetch_or(operation.number == number, SeqCst);
            let strikes = operation.number == number || (stays && operation.number > number);
            if strikes { verdict } else { Verdict::Pass }
        })
    }

    /// A handle whose process dies here: nothing more reaches the storage, not even tidying up.
    pub fn killing(&self, place: &Place) -> Store {
        self.failing(place, Verdict::Fail(rustix::io::Errno::IO), true)
    }

    /// A handle that stalls here, beyond any grace period, while `rival` runs with a handle of its own.
    pub fn racing(&self, place: &Place, rival: impl Fn(&Store) + Send + Sync + 'static) -> Store {
        let (Self { number, reached }, shared) = (self.clone(), place.clone());
        place.hooked(move |operation| {
            if operation.number == number {
                reached.store(true, SeqCst);
                shared.end_grace();
                rival(&shared.open());
            }
            Verdict::Pass
        })
    }

    pub fn was_reached(&self) -> bool {
        self.reached.load(SeqCst)
    }
}

/// Runs `case` on a copy of `start` for each point, until there is one that its work does not reach.
pub fn at_every_point(start: &Place, mut case: impl FnMut(&Place, &Point)) {
    // Without a marker, opening takes two more operations.
    let first = if start.path("tensorkeep.json").exists() { 1 } else { 3 };
    for number in first.. {
        let point = Point { number, reached: Arc::default() };
        eprintln!("at operation {number}");
        case(&start.copy(), &point);
        if !point.was_reached() {
            return assert!(number > 10, "the work took only {number} operations");
        }
    }
}

#[derive(Default)]
pub struct Warnings(Mutex<Vec<String>>);

impl Warnings {
    pub fn of(store: &Store) -> (Store, Arc<Self>) {
        let warnings = Arc::new(Self::default());
        (store.watched(warnings.clone()), warnings)
    }

    pub fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn assert_mention(&self, text: &str) {
        let warnings = self.0.lock().unwrap();
        assert!(warnings.iter().any(|warning| warning.contains(text)), "no {text:?} in {warnings:?}");
    }
}

impl Watcher for Warnings {
    fn warning(&self, message: &str) {
        self.0.lock().unwrap().push(message.into());
    }
}

pub fn entry_key(number: usize) -> String {
    format!("log/{:09}/{number:012}", number / 1000)
}
