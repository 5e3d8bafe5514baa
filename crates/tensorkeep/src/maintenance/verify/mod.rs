//! Reads and checks everything in a store.

mod packs;

use std::collections::{BTreeMap, BTreeSet, HashSet};

pub(crate) use packs::{CheckedPacks, check_packs};
use serde::Serialize;
use serde::de::IgnoredAny;

use crate::catalog::{Checkpoint, Content};
use crate::chunks::Context;
use crate::curves::check;
use crate::schema::layout::{self, Presence};
use crate::schema::log::{self, Change};
use crate::schema::manifest::Manifest;
use crate::schema::summary;
use crate::util::error::{Error, Result, split_damage};
use crate::util::id::Id;

/// What a check of a whole store found.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether every held checkpoint can be read, and the log and the history are whole.
    pub ok: bool,
    /// How many checkpoints were checked.
    pub checked: u64,
    /// The checkpoints that cannot be read, newest first.
    pub damaged: Vec<Checkpoint>,
    /// The paths of the unreadable tensors or files in each damaged checkpoint whose manifest can be read.
    pub tensors: BTreeMap<Id, Vec<String>>,
    /// What is wrong, one line for each fault.
    pub problems: Vec<String>,
    /// Damage that costs nothing: to bytes that no checkpoint needs, or that have a valid copy.
    pub notes: Vec<String>,
}

pub(crate) fn verify(context: &Context) -> Result<Report> {
    let mut held = context.read(|catalog| {
        let held = catalog.held().map(|(saved, content)| (saved.entry, saved.record.id, content.clone()));
        Ok(held.collect::<Vec<_>>())
    })?;
    held.sort_by_key(|(entry, ..)| std::cmp::Reverse(*entry));
    let mut report = Report::default();
    check_records(context, &mut report)?;
    let packs = check_packs(context)?;

    let (mut verdicts, mut harmful) = (Vec::new(), HashSet::new());
    for (_, id, content) in held {
        context.check_interrupt()?;
        verdicts.push(match split_damage(unreadable_paths(&packs, context, &content))? {
            Ok(paths) => (id, (!paths.is_empty()).then(|| (unreadable(&paths), paths))),
            Err(damage) => (id, Some((damage, Vec::new()))),
        });
    }
    let marks = context.read(|catalog| {
        let mut marks = Vec::new();
        // A checkpoint that was dropped meanwhile is skipped, since clean-up may have deleted its files.
        for (saved, fault) in verdicts.iter().filter_map(|(id, fault)| Some((catalog.checkpoints.get(id)?, fault))) {
            let Ok(content) = saved.held_content() else { continue };
            report.checked += 1;
            if saved.damaged != fault.is_some() {
                marks.push(Change::Mark { checkpoint: saved.record.id, damaged: fault.is_some() });
            }
            if let Some((fault, paths)) = fault {
                if !paths.is_empty() {
                    report.tensors.insert(saved.record.id, paths.clone());
                }
                report.problems.push(format!("{}: {}", saved.record.label(), fault.message()));
                report.damaged.push(Checkpoint { damaged: true, ..catalog.view(saved) });
                harmful.extend(content.packs.iter().copied());
            }
        }
        for (pack, fault) in packs.faults.iter().filter(|(pack, _)| catalog.packs.contains_key(pack)) {
            let list = if harmful.contains(pack) { &mut report.problems } else { &mut report.notes };
            list.push(fault.message().to_owned());
        }
        Ok(marks)
    })?;
    // A failure to record the marks is ignored, so that a read-only store can be verified.
    let _ = context.transact(|_| Ok((marks.clone(), ())));
    let (faults, unread) = check::faults(context)?;
    report.problems.extend(faults.into_iter().map(|fault| fault.message).chain(unread));
    report.ok = report.problems.is_empty();
    Ok(report)
}

/// Checks the marker, every log entry, and the summaries.
fn check_records(context: &Context, report: &mut Report) -> Result<()> {
    let storage = &*context.storage;
    if layout::look(storage)? == Presence::UnmarkedStore {
        report.problems.push(layout::damaged_marker(storage));
    }
    let audit = context.audit_log()?;
    report.problems.extend(audit.lost.iter().map(|cause| cause.message().to_owned()));
    if audit.lost.is_empty() {
        // The log itself does not show that its end is missing.
        report.problems.extend(context.peek(|catalog| Some(catalog.lost.as_ref()?.1.message().to_owned())));
    }
    report.problems.extend(log::Overwritten::find(storage)?.iter().map(|entry| entry.damage().message().to_owned()));
    report.notes.extend(audit.written_off.iter().map(|cause| format!("{}; it has been repaired", cause.message())));
    if audit.was_purged {
        report.notes.push(
            "old log entries are gone, and only a summary still has their contents: do not delete summaries/".into(),
        );
    }
    for kind in [summary::CATALOG, summary::RUNS, summary::CHUNKS] {
        for key in kind.keys(storage)? {
            if let Err(damage) = split_damage(kind.read::<IgnoredAny>(storage, &key))? {
                report.notes.push(format!("{}; that file may be deleted", damage.message()));
            }
        }
    }
    Ok(())
}

/// The paths of what cannot be read in a checkpoint.
fn unreadable_paths(packs: &CheckedPacks, context: &Context, content: &Content) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for manifest in &content.manifests {
        let manifest = Manifest::read(&*context.storage, manifest)?;
        let broken = manifest.chunks().filter(|(_, hash)| !packs.is_readable(hash));
        let broken: BTreeSet<usize> = broken.map(|(tensor, _)| tensor).collect();
        if !broken.is_empty() {
            paths.extend(paths_of(manifest, &broken));
        }
    }
    Ok(paths)
}

/// The paths of these tensors, or of the files that they are part of.
pub(crate) fn paths_of(manifest: Manifest, tensors: &BTreeSet<usize>) -> Vec<String> {
    let Ok(contents) = manifest.into_contents() else { return vec!["a tensor".into()] };
    let files = contents.listing.files.iter().filter(|file| file.segments.iter().any(|part| tensors.contains(part)));
    let files: Vec<String> = files.map(|file| file.path.clone()).collect();
    if !files.is_empty() {
        return files;
    }
    let paths = contents.state.tensor_paths().into_iter().enumerate();
    paths.filter(|(tensor, _)| tensors.contains(tensor)).map(|(_, path)| path).collect()
}

pub(crate) fn unreadable(paths: &[String]) -> Error {
    const SHOWN: usize = 5;
    let others = match paths.len().saturating_sub(SHOWN) {
        0 => String::new(),
        others => format!(" and {others} more"),
    };
    Error::damaged(format!("{}{others} cannot be read", paths[..paths.len().min(SHOWN)].join(", ")))
}
