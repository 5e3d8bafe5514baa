//! Follows the folders that models were saved into, so that their records gain what the script adds to them.
//!
//! Native code writes files without Python hearing of it, so the folders are looked at: before anything renames,
//! deletes or overwrites them, when the script waits or ends, and from time to time.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::Globs;
use super::members::{Stamps, candidates};
use crate::interop::files::{Files, Stamp};
use crate::interop::reader::weights::USUAL_NAMES;
use crate::util::error::Result;
use crate::util::file_names;

/// The pause between two looks at a folder grows with its age, from the first to the last of these.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// File times come from a clock that may lag by this much.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// The files of a folder that has more than its record.
pub(super) struct Completion {
    pub files: Files,
    /// The location of the record to replace.
    pub partial: String,
}

struct Folder {
    /// Where the folder's newest record says that its files are.
    location: String,
    /// Whether only a weights file was recorded. The directory counts as its folder once the script adds a config.
    awaits_config: bool,
    /// The files that the save itself wrote.
    saved: Stamps,
    /// The files that were there before the save, and are not the script's.
    foreign: Stamps,
    /// The files that the script wrote for this version before the save. Writing one again may be the start of the next version.
    earlier: Stamps,
    recorded: Stamps,
    last_seen: Stamps,
    has_next_begun: bool,
    saved_at: Instant,
    next_look: Instant,
}

/// Why a folder is looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    /// Time has passed, and the script may be in the middle of a file.
    Poll,
    /// The script is about to write the folder's next version.
    NextVersion,
    /// The script is done with the folder for now.
    Rest,
}

pub(super) struct Folders {
    exclude: Globs,
    /// A file that has changed since then is taken to be the script's.
    since: SystemTime,
    open: BTreeMap<PathBuf, Folder>,
}

impl Folders {
    pub fn new(exclude: Globs) -> Self {
        Self { exclude, since: SystemTime::now(), open: BTreeMap::new() }
    }

    /// Returns once a new file's time is sure to be later than the start of tracking.
    pub fn wait_for_clock(&self) {
        std::thread::sleep(CLOCK_TICK.saturating_sub(self.since.elapsed().unwrap_or_default()));
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn paths_under(&self, top: &Path) -> Vec<PathBuf> {
        self.open
            .range(top.to_owned()..)
            .map(|(path, _)| path)
            .take_while(|path| path.starts_with(top))
            .cloned()
            .collect()
    }

    /// The folders that are due for a look.
    pub fn due(&self) -> Vec<PathBuf> {
        self.open
            .iter()
            .filter(|(_, folder)| folder.next_look <= Instant::now())
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// The folders whose present version ends if `file` is written.
    pub fn ended_by(&self, file: &Path) -> Vec<PathBuf> {
        let is_ended = |path: &&Path| {
            let name = file.strip_prefix(path).ok().and_then(Path::to_str);
            self.open.get(*path).zip(name).is_some_and(|(folder, name)| {
                folder.earlier.contains_key(name) || (folder.saved.contains_key(name) && file_names::is_weights(name))
            })
        };
        file.ancestors().skip(1).filter(is_ended).map(Into::into).collect()
    }

    /// Begins to follow a folder that was just saved, or that of a weights file. Returns the files to record now.
    ///
    /// That is `None` if `exclude` leaves out all weights.
    pub fn follow(&mut self, path: &Path, files: Files) -> Result<Option<Files>> {
        let is_file = files.single().is_some();
        let is_inside_another =
            || path.ancestors().skip(2).any(|above| self.open.get(above).is_some_and(|it| !it.awaits_config));
        let directory = match path.parent() {
            Some(parent) if is_file && files.has_usual_weights() && !is_inside_another() => parent,
            _ if path.is_dir() => path,
            _ => return Ok(Some(files)),
        };
        let all: Stamps = files
            .entries()
            .iter()
            .filter_map(|entry| Some((entry.path.clone(), entry.on_disk.as_ref()?.stamp)))
            .collect();
        let is_excluded = |name: &str| {
            Path::new(name).ancestors().any(|part| part != "" && self.exclude.matches(&directory.join(part)))
        };
        let saved: Stamps =
            all.iter().filter(|(name, _)| !is_excluded(name)).map(|(name, stamp)| (name.clone(), *stamp)).collect();
        let has_weights = |files: &Stamps| files.keys().any(|name| file_names::is_weights(name));
        if saved.is_empty() || has_weights(&all) != has_weights(&saved) {
            return Ok(None);
        }
        let others = candidates(directory, &self.exclude).into_iter().filter(|(name, _)| !saved.contains_key(name));
        let (mut earlier, mut foreign): (Stamps, Stamps) =
            others.partition(|(_, stamp)| stamp.has_changed_since(self.since));
        // Weights of an earlier save in another layout would be loaded in place of the new ones.
        if let Some(before) =
            self.open.get(directory).filter(|_| saved.keys().any(|name| USUAL_NAMES.contains(&name.as_str())))
        {
            let is_stale = |(name, _): &(String, Stamp)| before.saved.contains_key(name) && is_same_model(name, &saved);
            let (stale, rest): (Stamps, Stamps) = earlier.into_iter().partition(is_stale);
            foreign.extend(stale);
            earlier = rest;
        }
        let awaits_config = is_file && !earlier.keys().any(|name| is_config(name));
        let recorded: Stamps = saved
            .iter()
            .chain(earlier.iter().filter(|_| !awaits_config))
            .map(|(name, stamp)| (name.clone(), *stamp))
            .collect();
        // What is left from the version before says nothing about when the script writes it.
        if let Some(before) = self.open.get(directory) {
            earlier.retain(|name, stamp| !before.recorded.get(name).is_some_and(|old| old.is_same_content(stamp)));
        }
        let files = if awaits_config { files } else { Files::named(directory, recorded.keys())? };
        let (now, location, last_seen) = (Instant::now(), files.location().into(), recorded.clone());
        let folder = Folder {
            location,
            awaits_config,
            saved,
            foreign,
            earlier,
            recorded,
            last_seen,
            has_next_begun: false,
            saved_at: now,
            next_look: now + FIRST_PAUSE,
        };
        self.open.insert(directory.into(), folder);
        Ok(Some(files))
    }

    /// Notes that the record of the folder at `path` has another location, which the script chose.
    pub fn relocate(&mut self, path: &Path, location: &str) {
        self.open.entry(path.into()).and_modify(|folder| folder.location = location.into());
    }

    pub fn rename(&mut self, from: &Path, to: Option<&Path>) {
        for old in self.paths_under(from) {
            let moved = |path: &Path| Some(to?.join(path.strip_prefix(from).ok()?).components().collect::<PathBuf>());
            if let Some((mut folder, new)) = self.open.remove(&old).zip(moved(&old)) {
                folder.location =
                    moved(folder.location.as_ref()).map_or(folder.location, |new| new.to_string_lossy().into());
                self.open.insert(new, folder);
            }
        }
    }

    /// Returns the files of the folder at `path`, if its record lacks some and they all belong to one version.
    pub fn complete(&mut self, path: &Path, occasion: Occasion) -> Result<Option<Completion>> {
        let Some(folder) = self.open.get_mut(path) else { return Ok(None) };
        folder.next_look = Instant::now() + (folder.saved_at.elapsed() / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        let mut now = candidates(path, &self.exclude);
        now.retain(|name, stamp| !folder.foreign.get(name).is_some_and(|old| old.is_same_content(stamp)));
        now.extend(
            folder
                .saved
                .keys()
                .filter_map(|name| Some((name.clone(), Stamp::of(&fs::metadata(path.join(name)).ok()?)))),
        );
        let is_intact = |(name, old): (&String, &Stamp)| now.get(name).is_some_and(|new| new.is_same_content(old));
        let has_own_weights = folder.saved.iter().filter(|(name, _)| file_names::is_weights(name)).all(is_intact);
        // A file that the script has deleted stays in the record, which is worth no new one.
        let has_more =
            now.iter().any(|(name, new)| !folder.recorded.get(name).is_some_and(|old| old.is_same_content(new)));
        let may_be_mixed = folder.has_next_begun || !folder.earlier.iter().all(is_intact);
        let is_ready = match occasion {
            Occasion::Poll => !may_be_mixed && now == folder.last_seen,
            Occasion::NextVersion => !may_be_mixed,
            Occasion::Rest => true,
        };
        folder.has_next_begun |= occasion == Occasion::NextVersion;
        if now != folder.last_seen {
            (folder.next_look, folder.last_seen) = (Instant::now() + FIRST_PAUSE, now.clone());
        }
        let lacks_config = folder.awaits_config && !now.keys().any(|name| is_config(name));
        if !has_own_weights || !has_more || !is_ready || lacks_config {
            return Ok(None);
        }
        let mut files = Files::named(path, now.keys())?;
        if !std::mem::take(&mut folder.awaits_config) {
            files.set_location(folder.location.clone());
        }
        folder.recorded = now;
        let partial = std::mem::replace(&mut folder.location, files.location().into());
        Ok(Some(Completion { files, partial }))
    }
}

fn is_config(name: &str) -> bool {
    name.ends_with("config.json") && !name.contains('/')
}

/// Whether `name` is a weights file or an index with the same stem as one of `saved`, such as `model`.
fn is_same_model(name: &str, saved: &Stamps) -> bool {
    let stem = |name: &str| name.split(['.', '-']).next().map(|stem| stem.trim_start_matches("pytorch_").to_owned());
    let is_weights = |name: &str| file_names::is_weights(name) || USUAL_NAMES.contains(&name);
    let variant = |name: &str| name.trim_end_matches(".index.json").matches('.').count();
    is_weights(name)
        && saved.keys().any(|own| is_weights(own) && stem(own) == stem(name) && variant(own) == variant(name))
}
