//! What the simulated processes do.

use std::sync::{Arc, Mutex};

use tensorkeep::{
    Attempt, Details, Error, ErrorKind, Id, Keep, Options, RankWriter, Region, Result, Sharding, Store, Watcher,
    WritePlan,
};

use crate::content::{ELEMENTS, Recipe, bytes_of};
use crate::memory::Memory;
use crate::oracle::Oracle;
use crate::random::Random;
use crate::starts::SOURCE;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    Save,
    /// Resumes, and saves two steps with `Keep(last=1)`, which drops and cleans up.
    Train,
    SaveFromRanks,
    Drop,
    CleanUp,
    Compact,
    PushIn,
    Repair,
    PushOut,
    Load,
    Verify,
}

use Work::*;

pub const WRITING: [Work; 8] = [Save, Train, SaveFromRanks, Drop, CleanUp, Compact, PushIn, Repair];

/// No store here is damaged, so a warning that one is would be a false alarm.
#[derive(Default)]
struct Alarms(Mutex<Vec<String>>);

impl Watcher for Alarms {
    fn warning(&self, message: &str) {
        let is_alarm = ["checksum", "missing", "damaged"].iter().any(|word| message.contains(word));
        self.0.lock().unwrap().extend(is_alarm.then(|| message.to_owned()));
    }
}

pub struct Process<'a> {
    /// No other process trains this run.
    run: String,
    open: Box<dyn Fn() -> Result<Store> + Send + 'a>,
    store: Option<Store>,
    oracle: &'a Oracle,
    pub random: Random,
}

impl<'a> Process<'a> {
    pub fn new(number: usize, seed: u64, oracle: &'a Oracle, open: impl Fn() -> Result<Store> + Send + 'a) -> Self {
        Self { run: format!("training-{number}"), open: Box::new(open), store: None, oracle, random: Random(seed) }
    }

    pub fn restart(&mut self) {
        self.store = None;
    }

    /// Returns whether it succeeded. Panics at a failure that no fault and no rival accounts for.
    pub fn perform(&mut self, work: Work) -> bool {
        let alarms = Arc::new(Alarms::default());
        let store = self.store.clone().map_or_else(&self.open, Ok).inspect(|store| self.store = Some(store.clone()));
        let outcome = store.and_then(|store| self.attempt(work, &store.watched(alarms.clone())));
        assert_eq!(*alarms.0.lock().unwrap(), [""; 0], "during {work:?}");
        let is_excused = |error: &Error| match error.kind() {
            ErrorKind::Storage { .. } => true,
            ErrorKind::Conflict => error.message().contains("clean-up"),
            ErrorKind::NotFound => error.message().contains("no tensorkeep store"),
            _ => false,
        };
        outcome.inspect_err(|error| assert!(is_excused(error), "{work:?} failed: {error:?}")).is_ok()
    }

    fn attempt(&mut self, work: Work, store: &Store) -> Result<()> {
        let oracle = self.oracle;
        match work {
            Save => {
                let recipe = Recipe::random(&mut self.random);
                recipe.save(store, ["a", "b"][self.random.below(2)]).map(|saved| oracle.acknowledge(saved.id, recipe))
            }
            Train => self.train(store),
            SaveFromRanks => self.save_from_ranks(store),
            Drop => self.with_kept(|id, _| {
                oracle.release(id);
                store.remove(&[id.to_string()]).map(drop)
            }),
            CleanUp => store.gc().map(drop),
            Compact => store.compact(false).map(drop),
            PushIn => {
                let (id, recipe) = self.random.pick(&SOURCE.oracle.promises().kept).clone();
                // Of two pushes of one checkpoint, either may be the one that a drop undoes.
                if !oracle.promises().pushed.insert(id) {
                    return Ok(());
                }
                SOURCE.memory.open().push(&id.to_string(), store).map(|_| oracle.acknowledge(id, recipe))
            }
            Repair => store.repair(None, false).map(|repaired| assert!(repaired.ok, "{repaired:?}")),
            PushOut => self.with_kept(|id, recipe| {
                let elsewhere = Memory::default().open();
                store.push(&id.to_string(), &elsewhere)?;
                Recipe::read(&elsewhere.reader(&id.to_string())?).map(|read| assert_eq!(read, recipe))
            }),
            Load => self.with_kept(|id, recipe| {
                Recipe::read(&store.reader(&id.to_string())?).map(|read| assert_eq!(read, recipe))
            }),
            Verify => store.verify().map(|report| {
                // A fault while it reads the curves is reported as a problem, and not as an error.
                let is_fault = |problem: &String| problem.starts_with("some history is not checked");
                let has_only_faults = !report.problems.is_empty() && report.problems.iter().all(is_fault);
                assert!(report.ok || (has_only_faults && report.damaged.is_empty()), "{report:?}");
            }),
        }
    }

    /// Its checkpoint may be gone only if somebody has asked for that meanwhile.
    fn with_kept(&mut self, work: impl FnOnce(Id, Recipe) -> Result<()>) -> Result<()> {
        let kept = self.oracle.promises().kept.clone();
        let Some((id, recipe)) = (!kept.is_empty()).then(|| self.random.pick(&kept).clone()) else { return Ok(()) };
        let is_dropped = |error: &Error| *error.kind() == ErrorKind::NotFound && !self.oracle.is_kept(id);
        work(id, recipe).or_else(|error| if is_dropped(&error) { Ok(()) } else { Err(error) })
    }

    fn train(&mut self, store: &Store) -> Result<()> {
        let attempt = Attempt::start(store, &self.run, Options { keep: Some(Keep::last(1)), ..Options::default() })?;
        attempt.resume(|reader| Recipe::read(&reader))?;
        let first = attempt.step()? + 1;
        assert!(Some(&first) > self.oracle.promises().steps.get(&self.run), "an acknowledged step is lost");
        for step in [first, first + 1] {
            let (state, mut bytes) = Recipe::random(&mut self.random).state();
            let details = attempt.plan_save(Details { step: Some(step), ..Details::default() })?.unwrap();
            attempt.save(&state, &mut bytes, details)?;
            self.oracle.promises().steps.insert(self.run.clone(), step);
        }
        Ok(())
    }

    /// Each rank has a handle of its own, and one shard of one tensor.
    fn save_from_ranks(&mut self, store: &Store) -> Result<()> {
        let pieces: Vec<_> = (0..2).map(|slot| (slot, self.random.below(5) as u8)).collect();
        let (recipe, mut ranks) = (Recipe(vec![pieces.clone()]), Vec::new());
        for (rank, store) in [store.clone(), (self.open)()?].iter().enumerate() {
            let shard = Region { start: vec![rank as u64 * ELEMENTS], shape: vec![ELEMENTS] };
            let share = WritePlan::split(recipe.state().0, &[Sharding::Shards(vec![shard])], rank, 2)?;
            ranks.push((RankWriter::new(store, share)?, vec![bytes_of(pieces[rank])]));
        }
        loop {
            let parts: Result<Vec<_>> = ranks.iter_mut().map(|(writer, bytes)| writer.write(bytes)).collect();
            if let Some(saved) = store.commit_parts("ranks", &parts?, Details::default())? {
                self.oracle.acknowledge(saved.id, recipe);
                return Ok(());
            }
        }
    }
}
