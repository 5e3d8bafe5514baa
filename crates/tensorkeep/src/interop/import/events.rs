//! Brings the scalars of TensorBoard event files into a run's history.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use super::{Imported, Skipped};
use crate::chunks::Context;
use crate::curves;
use crate::formats::events::{Scalar, read_scalars};
use crate::schema::history::Point;
use crate::schema::record;
use crate::storage::MARKER;
use crate::util::environment::{lossy_name, names_in};
use crate::util::error::{Error, Result, file_error};
use crate::util::watch::Watcher;

/// The event files at or under a path.
pub(super) struct Logs {
    root: PathBuf,
    pub files: Vec<PathBuf>,
    /// Whether there is a checkpoint to import too.
    pub has_weights: bool,
}

/// What one event file holds.
struct Log<'a> {
    path: &'a Path,
    points: BTreeMap<String, Vec<Point>>,
}

impl Logs {
    /// What cannot be listed is left for the import of checkpoints to report. Links to directories are not followed.
    pub fn find(path: &Path, watcher: &dyn Watcher) -> Result<Self> {
        let root = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let (mut unvisited, mut logs) = (vec![root.clone()], Self { root, files: Vec::new(), has_weights: false });
        while let Some(path) = unvisited.pop() {
            if watcher.interrupted() {
                return Err(Error::interrupted());
            }
            let name = lossy_name(&path);
            if !path.is_dir() {
                logs.has_weights |= !name.contains("tfevents") && !is_loggers(&name);
                logs.files.extend((name.contains("tfevents") && path.is_file()).then_some(path));
            } else if path == logs.root || !(path.is_symlink() || name.starts_with('.') || path.join(MARKER).exists()) {
                unvisited.extend(names_in(&path).unwrap_or_default());
            }
        }
        logs.files.sort();
        Ok(logs)
    }

    pub fn import(&self, context: &Context, run: &str, mut imported: Imported) -> Result<Imported> {
        let mut logs = Vec::new();
        for path in &self.files {
            context.check_interrupt()?;
            logs.push(Log::read(path, &mut imported.skipped, &*context.watcher)?);
        }
        logs.retain(|log| !log.points.is_empty());
        if logs.is_empty() && imported.checkpoints.is_empty() {
            let message = format!("the TensorBoard logs at {} hold no scalars", self.root.display());
            return Err(Error::invalid(message).hint("only scalars are imported"));
        }
        let shared = tags_of_several_curves(&logs);
        for Log { path, points } in logs {
            let directory = path.parent().and_then(|parent| parent.strip_prefix(&self.root).ok());
            let parts = directory.into_iter().flatten().map(|part| format!("{}/", part.to_string_lossy()));
            let prefix: String = parts.collect();
            let name = |tag: String| if shared.contains(&tag) { format!("{prefix}{tag}") } else { tag };
            let mut points: BTreeMap<_, _> = points.into_iter().map(|(tag, points)| (name(tag), points)).collect();
            points.retain(|name, _| {
                let refusal = record::check_text("metric name", name).err();
                imported.skipped.extend(refusal.iter().map(|it| Skipped::warn(path, it.message(), &*context.watcher)));
                refusal.is_none()
            });
            curves::import::ensure_run(context, run)?;
            let source = format!("{}/{}", path.parent().map(lossy_name).unwrap_or_default(), lossy_name(path));
            imported.points += curves::import::add(context, run, &source, points)?;
        }
        Ok(imported)
    }
}

/// Whether loggers leave such a file beside their events. Any other may be a model, whatever its suffix.
fn is_loggers(name: &str) -> bool {
    const SUFFIXES: [&str; 7] = [".yaml", ".yml", ".csv", ".tsv", ".log", ".pbtxt", ".trace.json"];
    name.starts_with('.') || SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

impl<'a> Log<'a> {
    fn read(path: &'a Path, skipped: &mut Vec<Skipped>, watcher: &dyn Watcher) -> Result<Self> {
        let (mut points, mut has_negative_steps) = (BTreeMap::<String, Vec<Point>>::new(), false);
        let take = |Scalar { tag, step, time, value }: Scalar| {
            let Ok(step) = step.try_into() else { return has_negative_steps = true };
            let point = Point { step, value, time: (time * 1000.0) as i64 };
            match points.get_mut(tag) {
                Some(points) => points.push(point),
                None => _ = points.insert(tag.into(), vec![point]),
            }
        };
        let read = File::open(path).and_then(|file| read_scalars(BufReader::new(file), take));
        let is_sound = read.map_err(|cause| file_error("read", path, &cause))?;
        let faults = [
            (!is_sound, "is damaged, and only its intact records are read"),
            (has_negative_steps, "has steps below 0"),
        ];
        for (_, fault) in faults.iter().filter(|(is_there, _)| *is_there) {
            skipped.push(Skipped::warn(path, &format!("{} {fault}", path.display()), watcher));
        }
        Ok(Self { path, points })
    }
}

/// The first and last time of some points, and their first step.
type Span = (i64, i64, u64);

/// The tags that mean one curve in each directory, as with `train/` and `validation/`.
///
/// Otherwise each directory begins later than the one before, in time and in steps, as a resumed training does.
fn tags_of_several_curves(logs: &[Log]) -> BTreeSet<String> {
    let mut spans: BTreeMap<&String, BTreeMap<Option<&Path>, Span>> = BTreeMap::new();
    for Log { path, points } in logs {
        for (tag, Point { step, time, .. }) in
            points.iter().flat_map(|(tag, all)| all.iter().map(move |one| (tag, *one)))
        {
            let span = spans.entry(tag).or_default().entry(path.parent()).or_insert((time, time, step));
            *span = (span.0.min(time), span.1.max(time), span.2.min(step));
        }
    }
    spans.retain(|_, directories| {
        let in_order = BTreeSet::from_iter(directories.values());
        in_order.len() < directories.len()
            || !in_order.iter().is_sorted_by(|one, next| one.1 <= next.0 && one.2 < next.2)
    });
    spans.into_keys().cloned().collect()
}
