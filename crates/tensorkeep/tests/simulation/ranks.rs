//! A loop on several ranks, started again and again, while ranks die, fail to capture, find damage or get signals.

use std::num::NonZeroU64;
use std::sync::Arc;

use tensorkeep::{
    Attempt, Best, Contents, Details, Error, ErrorKind, Every, Filter, Keep, Metrics, Mode, Options, Pending, Region,
    Result, Sharding, StartOptions, Status, Watcher, WritePlan,
};

use crate::content::{ELEMENTS, Recipe, bytes_of};
use crate::memory::{Fate, Memory};
use crate::network::{Channel, Group, Network, Node};
use crate::random::Random;
use crate::{each_seed, share};

const STEPS: u64 = 6;

/// What befalls one rank of a launch.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Trouble {
    DiesAfter(usize),
    CannotCaptureFrom(u64),
    FindsDamageOnce,
    GetsSignalAt(u64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Event {
    Resumed(u64),
    Saving(u64),
    Stopped(u64),
    Closed,
}

#[derive(Debug)]
struct Launch {
    size: usize,
    every: Every,
    in_background: bool,
    trouble: Option<(usize, Trouble)>,
}

struct Rank<'a> {
    launch: &'a Launch,
    number: usize,
    node: Arc<Node>,
    events: Vec<Event>,
    saves: Vec<Pending>,
}

struct Silent;

impl Watcher for Silent {}

/// One tensor, of which each rank holds one piece that tells the step.
fn recipe_at(step: u64, size: usize) -> Recipe {
    Recipe(vec![(0..size as u8).map(|rank| (rank, step as u8)).collect()])
}

impl Launch {
    fn random(random: &mut Random, size: usize) -> Self {
        let step = 1 + random.below(STEPS as usize) as u64;
        let troubles = [
            Trouble::DiesAfter(random.below(30)),
            Trouble::DiesAfter(random.below(200)),
            Trouble::CannotCaptureFrom(step),
            Trouble::FindsDamageOnce,
            Trouble::GetsSignalAt(step),
        ];
        let schedules = [Every::Steps(NonZeroU64::new(2).unwrap()), Every::Period("1ms".parse().unwrap())];
        let trouble = (!random.one_in(5)).then(|| (random.below(size), *random.pick(&troubles)));
        Self { size, every: *random.pick(&schedules), in_background: random.one_in(2), trouble }
    }

    fn trouble_of(&self, rank: usize) -> Option<Trouble> {
        self.trouble.filter(|(victim, _)| *victim == rank).map(|(_, trouble)| trouble)
    }

    /// Returns what each rank did, and the steps that any was told are durable.
    fn run(&self, memory: &Memory) -> (Vec<Vec<Event>>, Vec<u64>) {
        let network = Arc::new(Network::default());
        let run_rank = |number| {
            let dies_after = match self.trouble_of(number) {
                Some(Trouble::DiesAfter(calls)) => Some(calls),
                _ => None,
            };
            let node = Node::new(&network, number, self.size, dies_after);
            let mut rank = Rank { launch: self, number, node, events: Vec::new(), saves: Vec::new() };
            let outcome = rank.start_and_train(memory);
            rank.node.disconnect();
            let is_harmless = matches!(self.trouble, None | Some((_, Trouble::GetsSignalAt(_))));
            assert!(outcome.is_ok() || !is_harmless, "{outcome:?} in {self:?}");
            let durable = rank.saves.iter().filter_map(|save| save.result(None, &Silent).ok()??.step);
            (rank.events, durable.collect::<Vec<_>>())
        };
        let (events, durable): (Vec<_>, Vec<_>) = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.size).map(|number| scope.spawn(move || run_rank(number))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).unzip()
        });
        assert!(!network.has_hung(), "{self:?} hung after {events:?}");
        (events, durable.concat())
    }
}

impl Rank<'_> {
    fn start_and_train(&mut self, memory: &Memory) -> Result<()> {
        let node = self.node.clone();
        let store = memory.gated(move |_, _| if node.is_alive() { Fate::Done } else { Fate::Failed })?;
        let best = Best { count: 1, by: "loss".into(), mode: Mode::Min };
        let keep = Some(Keep { best: Some(best), ..Keep::last(2) });
        let mut more = StartOptions::default();
        (more.group, more.on_signal) = (Some(Group::of(&self.node)), true);
        let options = Options { every: Some(self.launch.every), keep, ..Options::default() };
        let attempt = Attempt::start_with(&store, "run", options, more)?;
        let trained = self.train(&attempt);
        if trained.is_err() {
            // As a process that exits does, which the other ranks' training would otherwise wait for.
            self.node.disconnect();
        }
        let closed = attempt.close(if trained.is_ok() { Status::Finished } else { Status::Failed });
        trained.and(closed).map(|()| self.events.push(Event::Closed))
    }

    fn train(&mut self, attempt: &Attempt) -> Result<()> {
        let trouble = self.launch.trouble_of(self.number);
        let mut finds_damage = trouble == Some(Trouble::FindsDamageOnce);
        let resumed = attempt.resume(|reader| {
            attempt.check_other_ranks()?;
            if std::mem::take(&mut finds_damage) {
                return Err(Error::new(ErrorKind::Damaged, "a checksum is wrong"));
            }
            let recipe = Recipe::read(&reader)?;
            attempt.check_other_ranks().map(|()| recipe)
        })?;
        let first = attempt.step()?;
        assert!(resumed.is_none_or(|resumed| resumed.loaded == recipe_at(first, self.launch.size)));
        self.events.push(Event::Resumed(first));
        for count in 1..=STEPS {
            let step = first + count;
            Channel(self.node.clone(), "training").maximum(0)?;
            if trouble == Some(Trouble::GetsSignalAt(count)) {
                attempt.request_stop(15);
            }
            let metrics = if count == 3 { Metrics::from([("loss".into(), 1.0 / step as f64)]) } else { Metrics::new() };
            let is_due = attempt.tick(step, metrics)?;
            if attempt.must_stop(is_due)? {
                self.events.push(Event::Stopped(step));
                break;
            }
            if is_due {
                self.save(attempt, matches!(trouble, Some(Trouble::CannotCaptureFrom(from)) if count >= from))?;
            }
        }
        attempt.wait()?;
        if attempt.needs_last_save()? {
            self.save(attempt, false)?;
        }
        attempt.wait()
    }

    fn save(&mut self, attempt: &Attempt, cannot_capture: bool) -> Result<()> {
        let (step, size) = (attempt.step()?, self.launch.size);
        self.events.push(Event::Saving(step));
        attempt.save_on_all_ranks(|| {
            let details = attempt.plan_save(Details::default())?.unwrap();
            if cannot_capture {
                return Err(Error::new(ErrorKind::Unsupported, "a value cannot be stored"));
            }
            let shard = Region { start: vec![self.number as u64 * ELEMENTS], shape: vec![ELEMENTS] };
            let state = recipe_at(step, size).state().0;
            let share = Contents::Share(WritePlan::split(state, &[Sharding::Shards(vec![shard])], self.number, size)?);
            let mut bytes = vec![bytes_of((self.number as u8, step as u8))];
            self.saves.push(match self.launch.in_background {
                true => attempt.save_in_background_from(share, bytes, details)?,
                false => attempt.save_from(share, &mut bytes, details)?,
            });
            Ok(())
        })
    }
}

fn run_launches(seed: u64) -> u64 {
    let (mut random, memory) = (Random(seed), Memory::default());
    let (size, mut newest_durable, mut saves) = (2 + random.below(3), 0, 0);
    for _ in 0..3 {
        let launch = Launch::random(&mut random, size);
        let (events, durable) = launch.run(&memory);
        let longest = events.iter().max_by_key(|events| events.len()).unwrap();
        let story = format!("{launch:?} gave {events:?}");
        assert!(events.iter().all(|own| longest.starts_with(own)), "the ranks disagree: {story}");
        match (longest.first(), launch.trouble) {
            // What a rank has called damaged is passed over for good.
            (first, Some((_, Trouble::FindsDamageOnce))) => {
                assert!(first != Some(&Event::Resumed(newest_durable)) || newest_durable == 0, "{story}");
                newest_durable = 0;
            }
            (Some(Event::Resumed(step)), _) => assert!(*step >= newest_durable, "a step is lost: {story}"),
            _ => {}
        }
        if let (Some(Event::Resumed(first)), Some((_, Trouble::GetsSignalAt(at)))) = (longest.first(), launch.trouble) {
            let stopped = [at, at + 1].into_iter().find(|count| longest.contains(&Event::Stopped(first + count)));
            assert!(stopped.is_some() || at == STEPS, "the signal was missed: {story}");
            assert_eq!(durable.iter().max(), Some(&(first + stopped.unwrap_or(STEPS))), "{story}");
        }
        newest_durable = durable.iter().copied().max().unwrap_or(newest_durable);
        saves += durable.len() as u64 / size as u64;
        let store = memory.open();
        for checkpoint in store.checkpoints(&Filter::default()).unwrap_or_default() {
            let read = Recipe::read(&store.reader(&checkpoint.id.to_string()).unwrap()).unwrap();
            assert_eq!(read, recipe_at(checkpoint.step.unwrap(), size), "{story}");
        }
    }
    saves
}

#[test]
fn ranks_agree_and_never_hang() {
    let count = share(30, 600);
    println!("{} launches of ranks, {} saves", 3 * count, each_seed(count, run_launches));
}
