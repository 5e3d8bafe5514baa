//! Finds the checkpoint that a ref names.

use super::similar::did_you_mean;
use super::{Catalog, CheckpointEntry, RunState};
use crate::schema::record::Record;
use crate::util::error::{Error, Result};
use crate::util::file_names;
use crate::util::id::Id;

const MIN_PREFIX: usize = 8;
const FORMS: &str =
    "a ref is RUN, RUN@latest, RUN@best, RUN@STEP, RUN/NAME, MODEL:VERSION, or 8 or more digits of an id";

impl Catalog {
    /// A step, name or id may resolve to a dropped checkpoint, but only if no held one matches.
    pub fn resolve(&self, reference: &str) -> Result<&CheckpointEntry> {
        let Some(split) = reference.find(['/', '@', ':']) else { return self.resolve_word(reference) };
        let (run, rest) = (&reference[..split], &reference[split + 1..]);
        if run.is_empty() || rest.is_empty() {
            return Err(Error::invalid(format!("{reference:?} is not a ref")).hint(FORMS));
        }
        // A name may end in white space. After an `@`, white space can only have come from a file or a shell.
        let mark = &reference[split..=split];
        match (mark, if mark == "@" { rest.trim() } else { rest }) {
            ("/", name) => self.named(run, name),
            ("@", "latest") => self.latest(run),
            ("@", "best") => self.best_or_why_not(run),
            ("@", word) => match word.parse().ok().filter(|_| word.bytes().all(|byte| byte.is_ascii_digit())) {
                Some(step) => self.at_step(run, step),
                None => {
                    let guess = did_you_mean(word, ["latest", "best"], |word| format!("{run}@{word}"));
                    let guess = guess.or_else(|| self.similar_name(run, word));
                    Err(Error::not_found(format!("{word:?} in {reference:?} is not a step, latest or best"))
                        .hint(guess.unwrap_or(FORMS.into())))
                }
            },
            _ => self.resolve_registered(reference),
        }
    }

    pub fn run(&self, name: &str) -> Result<&RunState> {
        self.runs.get(name).filter(|run| !run.is_removed).ok_or_else(|| {
            let hint = self.similar_run(name).unwrap_or("`tensorkeep ls` lists the runs".into());
            Error::not_found(format!("there is no run {name:?}")).hint(hint)
        })
    }

    fn similar_run(&self, name: &str) -> Option<String> {
        did_you_mean(name, self.listed_runs().map(|(name, _)| name.as_str()), str::to_owned)
    }

    fn similar_name(&self, run: &str, name: &str) -> Option<String> {
        let names = self.held_in_order(run).filter_map(|saved| saved.record.details.name.as_deref());
        did_you_mean(name, names, |name| format!("{run}/{name}"))
    }

    fn at_step(&self, run: &str, step: u64) -> Result<&CheckpointEntry> {
        self.newest(run, &format!("at step {step}"), |one| one.details.step == Some(step)).map_err(|error| {
            let steps = self.held_in_order(run).filter_map(|saved| saved.record.details.step);
            match steps.min_by_key(|other| other.abs_diff(step)) {
                Some(nearest) => error.hint(format!("the nearest is {:?}", format!("{run}@{nearest}"))),
                None => error,
            }
        })
    }

    fn resolve_word(&self, word: &str) -> Result<&CheckpointEntry> {
        if word.is_empty() {
            return Err(Error::invalid("the ref is empty").hint(FORMS));
        }
        // Records refer to checkpoints by their full id, so that takes precedence over a run of the same name.
        if let Some(saved) = Id::parse(word).and_then(|id| self.checkpoints.get(&id)) {
            return Ok(saved);
        }
        let is_run = self.runs.get(word).is_some_and(|run| !run.is_removed);
        if let (Some(model), false) = (self.models.get(word), is_run) {
            return Err(Error::not_found(format!("{word:?} is a model, and a ref names one of its versions"))
                .hint(model.choices(word)));
        }
        let bound =
            |fill: &str| Id::parse(&(word.to_ascii_lowercase() + &fill.repeat(32usize.saturating_sub(word.len()))));
        let (Some(low), Some(high), false) = (bound("0"), bound("f"), is_run) else {
            return self.latest(word);
        };
        let mut found = self.checkpoints.range(low..=high).map(|(_, saved)| saved);
        match (found.next(), found.next()) {
            (None, _) => Err(Error::not_found(format!("there is no run or checkpoint {word:?}"))
                .hint(self.similar_run(word).unwrap_or(FORMS.into()))),
            _ if word.len() < MIN_PREFIX => {
                Err(Error::not_found(format!("there is no run {word:?}, and it is too short for an id")).hint(FORMS))
            }
            (Some(saved), None) => Ok(saved),
            (Some(first), Some(second)) => {
                let (first, second) = (first.record.id, second.record.id);
                Err(Error::conflict(format!("{word} matches two ids, {first} and {second}")).hint("give more digits"))
            }
        }
    }

    fn latest(&self, run: &str) -> Result<&CheckpointEntry> {
        let since = if self.run(run)?.held.is_empty() { "" } else { " since its restart" };
        let uncopied = || self.tracked(run).into_iter().map(|(_, saved)| saved).rfind(|saved| !saved.copied);
        self.held_in_order(run).next_back().or_else(uncopied).ok_or_else(|| none_in(run, since))
    }

    fn best_or_why_not(&self, run: &str) -> Result<&CheckpointEntry> {
        let Some(rule) = self.run(run)?.ranked_by() else {
            return Err(Error::not_found(format!("run {run:?} has no metric to choose its best by"))
                .hint(r#"train with a rule such as Keep(best=1, by="val_loss", mode="min"), or prune it with one"#));
        };
        let since = if self.abandoned(run, None).is_empty() { "" } else { " on its present line" };
        self.best(run).ok_or_else(|| none_in(run, &format!(" with a number for {:?}{since}", rule.by)))
    }

    /// A tracked `final.pt` also answers to `final`, as it would if it had been imported.
    fn named(&self, run: &str, name: &str) -> Result<&CheckpointEntry> {
        let wanted = format!("named {name:?}");
        let has_stem =
            |one: &Record| one.tracker.is_some() && one.details.name.as_deref().map(file_names::stem) == Some(name);
        self.newest(run, &wanted, |one| one.details.name.as_deref() == Some(name))
            .or_else(|_| self.newest(run, &wanted, has_stem))
            .map_err(|error| if let Some(hint) = self.similar_name(run, name) { error.hint(hint) } else { error })
    }

    fn newest(&self, run: &str, wanted: &str, fits: impl Fn(&Record) -> bool) -> Result<&CheckpointEntry> {
        let fits = |saved: &&CheckpointEntry| saved.record.run == run && !saved.unlisted && fits(&saved.record);
        // The records of a removed run still resolve, for the sake of lineage.
        let known = self.runs.get(run).map_or_else(|| self.run(run), Ok)?;
        let held = known.held.iter().rev().filter_map(|(_, id)| self.checkpoints.get(id)).find(fits);
        let dropped =
            || self.checkpoints.values().filter(fits).max_by_key(|saved| (saved.record.sequence, saved.entry));
        held.or_else(dropped).ok_or_else(|| none_in(run, &format!(" {wanted}")))
    }
}

fn none_in(run: &str, wanted: &str) -> Error {
    Error::not_found(format!("run {run:?} has no checkpoint{wanted}"))
        .hint("`tensorkeep ls RUN` lists a run's checkpoints")
}
