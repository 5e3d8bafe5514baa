//! Brings files into a store: one checkpoint, or a whole directory of them.

mod events;
mod pointer;
mod series;
mod validation;

use std::path::{Path, PathBuf};

use serde::Serialize;
pub(crate) use series::Series;
pub(crate) use validation::validate;

use super::download;
use super::files::{Files, save_files};
use super::source::{External, SourceName};
use crate::catalog::{Checkpoint, CheckpointEntry};
use crate::checkpoint::load::CheckpointReader;
use crate::chunks::Context;
use crate::schema::record::{self, Details};
use crate::util::error::{Error, Result, split_damage};
use crate::util::watch::Watcher;

/// What an import did.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Imported {
    /// The checkpoints, oldest first, including those that the run already had.
    pub checkpoints: Vec<Checkpoint>,
    /// How many of them are new.
    pub new: u64,
    /// How many new points it took from TensorBoard event files.
    #[serde(skip_serializing_if = "record::is_default")]
    pub points: u64,
    /// What was left out.
    pub skipped: Vec<Skipped>,
}

/// A stray or damaged file or directory.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Where it is.
    pub path: String,
    /// What is wrong with it.
    pub reason: String,
}

pub(crate) fn import(
    context: &Context,
    source: &SourceName,
    run: &str,
    name: Option<&str>,
    step: Option<u64>,
) -> Result<Imported> {
    record::check_run_name(run)?;
    let given = Details { name: name.map(Into::into), step, ..Details::default() };
    given.check()?;
    let source = source.outside()?;
    let External::Path(path) = &source else { return import_checkpoints(context, source, run, given, &[]) };
    let logs = events::Logs::find(path, &*context.watcher)?;
    if logs.files.is_empty() || logs.has_weights {
        let imported = import_checkpoints(context, source, run, given, &logs.files)?;
        return logs.import(context, run, imported);
    }
    if given != Details::default() {
        let message = format!("{} holds only TensorBoard logs, which cannot be given a name or step", path.display());
        return Err(Error::invalid(message).hint("leave those out"));
    }
    logs.import(context, run, Imported::default())
}

fn import_checkpoints(
    context: &Context,
    source: External,
    run: &str,
    given: Details,
    logs: &[PathBuf],
) -> Result<Imported> {
    let (watcher, step) = (&context.watcher, given.step);
    let files = match source {
        External::Url(url) => download::fetch(&url, watcher)?,
        External::Bucket(url) => download::bucket::fetch(&url, watcher)?,
        External::Hub(model) => model.fetch(watcher)?,
        External::Path(path) => match Series::recognise(&path, watcher)? {
            Some(mut series) => {
                series.strays.retain(|stray| !logs.iter().any(|log| log.starts_with(stray)));
                return import_series(context, &series, run, &given);
            }
            None => Files::at(&path, &**watcher)?,
        },
    };
    let mut imported = Imported::default();
    let reader = validate(&files, watcher, |damage| {
        watcher.warning(&format!("{}; it is imported as it is", damage.message()));
        Ok(())
    })?;
    add(context, run, &files, files.details(reader.as_ref()), &given, &mut imported)?;
    if let (Some(reader), Some(checkpoint), None) = (reader, imported.checkpoints.last(), step) {
        reader.warn_if_counted_from_zero(checkpoint.step, &**watcher);
    }
    Ok(imported)
}

fn import_series(context: &Context, series: &Series, run: &str, given: &Details) -> Result<Imported> {
    if series.members.len() > 1 && *given != Details::default() {
        let (directory, count) = (series.directory.display(), series.members.len());
        return Err(Error::invalid(format!(
            "{directory} holds {count} checkpoints, which cannot share a name or step"
        ))
        .hint("leave those out, or import one of them"));
    }
    let watcher = &context.watcher;
    let (mut imported, before) = (Imported::default(), latest_of(context, run));
    for stray in &series.strays {
        let reason = format!("{} is not a checkpoint", stray.display());
        imported.skipped.push(Skipped::warn(stray, &reason, &**watcher));
    }
    let (mut last_is_new, mut last_reader) = (false, None);
    for member in &series.members {
        match split_damage(series.open(member, watcher))? {
            Ok((files, reader)) => {
                let so_far = imported.new;
                add(context, run, &files, files.details(reader.as_ref()), given, &mut imported)?;
                (last_is_new, last_reader) = (imported.new > so_far, reader);
            }
            Err(damage) => imported.skipped.push(Skipped::warn(&member.path, damage.message(), &**watcher)),
        }
    }
    let last = imported.checkpoints.last().ok_or_else(|| series.none_intact())?;
    if let Some(reader) = last_reader.filter(|_| last_is_new && given.step.is_none()) {
        reader.warn_if_counted_from_zero(last.step, &**watcher);
    }
    // An older checkpoint that the last import lacked must not become the latest, nor set back a run that has gone on
    // since.
    let is_imported = |one: &Checkpoint| imported.checkpoints.iter().any(|other| other.id == one.id);
    let latest = before.as_ref().filter(|before| !last_is_new && !is_imported(before)).unwrap_or(last).id;
    if imported.new > 0 && latest_of(context, run).is_some_and(|now| now.id != latest) {
        context.transact(|catalog| Ok((vec![catalog.rewinding(catalog.resolve(&latest.to_string())?)?], ())))?;
    }
    Ok(imported)
}

fn add(
    context: &Context,
    run: &str,
    files: &Files,
    found: Details,
    given: &Details,
    imported: &mut Imported,
) -> Result<()> {
    let details = Details { name: given.name.clone().or(found.name), step: given.step.or(found.step), ..found };
    let checkpoint = match already_in(context, run, files, &details)? {
        Some(known) => known,
        None => {
            imported.new += 1;
            save_files(context, run, files, details, None)?
        }
    };
    imported.checkpoints.push(checkpoint);
    Ok(())
}

/// Hashes the files only if all else agrees, so that a first import need not.
fn already_in(context: &Context, run: &str, files: &Files, details: &Details) -> Result<Option<Checkpoint>> {
    let is_alike = |CheckpointEntry { record, damaged, .. }: &&CheckpointEntry| {
        (record.size, record.details.step, &record.details.name) == (files.size(), details.step, &details.name)
            && !damaged
    };
    let alike: Vec<Checkpoint> = context.read_or_empty(|catalog| {
        Ok(catalog.held_in_order(run).rev().filter(is_alike).map(|saved| catalog.view(saved)).collect())
    })?;
    if alike.is_empty() {
        return Ok(None);
    }
    let digest = files.digest(&*context.watcher)?;
    for known in alike.into_iter().filter(|checkpoint| checkpoint.digest == Some(digest)) {
        // People delete the originals after an import, so the copy that stands for them must be valid.
        if CheckpointReader::is_safely_held(context, known.id)? {
            return Ok(Some(known));
        }
    }
    Ok(None)
}

fn latest_of(context: &Context, run: &str) -> Option<Checkpoint> {
    context.read(|catalog| Ok(catalog.view(catalog.resolve(run)?))).ok()
}

impl Skipped {
    fn warn(path: &Path, reason: &str, watcher: &dyn Watcher) -> Self {
        watcher.warning(&format!("skipped: {reason}"));
        Self { path: path.to_string_lossy().into_owned(), reason: reason.into() }
    }
}
