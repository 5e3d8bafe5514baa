//! Follows the folders that models were saved into, so that their records gain what the script adds to them.
//!
//! Native code writes files without Python hearing of it, so the folders are looked at: before anything renames,
//! deletes or overwrites them, when the script waits or ends, and from time to time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::Globs;
use super::folder::{Completion, Folder, Occasion};
use super::members::{self, Stamps};
use super::queue::{ExpectedMove, MoveState};
use crate::interop::files::Files;
use crate::util::environment::lossy_name;
use crate::util::error::Result;
use crate::util::file_names;

/// File times come from a clock that may lag by this much.
const CLOCK_TICK: Duration = Duration::from_millis(10);

pub(super) struct Folders {
    exclude: Globs,
    /// A file that has changed since then is taken to be the script's.
    since: SystemTime,
    open: BTreeMap<PathBuf, Folder>,
    newest: Option<PathBuf>,
    moves: Vec<ExpectedMove>,
}

impl Folders {
    pub fn new(exclude: Globs, since: SystemTime) -> Self {
        Self { exclude, since, open: BTreeMap::new(), newest: None, moves: Vec::new() }
    }

    /// Returns once a new file's time is sure to be later than the start of tracking.
    pub fn wait_for_clock(&self) {
        std::thread::sleep(CLOCK_TICK.saturating_sub(self.since.elapsed().unwrap_or_default()));
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.moves.is_empty()
    }

    pub fn all(&self) -> Vec<PathBuf> {
        self.open.keys().cloned().collect()
    }

    pub fn newest(&self) -> Vec<PathBuf> {
        Vec::from_iter(self.newest.clone())
    }

    pub fn under(&self, top: &Path) -> Vec<PathBuf> {
        let from_top = self.open.range(top.to_owned()..).map(|(path, _)| path);
        from_top.take_while(|path| path.starts_with(top)).cloned().collect()
    }

    /// The folders that are due for a look.
    pub fn due(&self) -> Vec<PathBuf> {
        self.open.iter().filter(|(_, folder)| folder.is_due()).map(|(path, _)| path.clone()).collect()
    }

    /// The folders that have `file` among their weights.
    pub fn with_weights(&self, file: &Path) -> Vec<PathBuf> {
        self.around(file, Folder::has_weights_at)
    }

    /// The folders that `file` may be a part of.
    pub fn with_member(&self, file: &Path) -> Vec<PathBuf> {
        self.around(file, |_, name| members::may_belong(name))
    }

    fn around(&self, file: &Path, fits: impl Fn(&Folder, &str) -> bool) -> Vec<PathBuf> {
        let is_wanted = |path: &&Path| {
            let name = file.strip_prefix(path).ok().and_then(Path::to_str);
            self.open.get(*path).zip(name).is_some_and(|(folder, name)| fits(folder, name))
        };
        file.ancestors().skip(1).filter(is_wanted).map(Into::into).collect()
    }

    /// The names in the record of the folder at `path`, if it is followed.
    pub fn names_in(&self, path: &Path) -> Option<Vec<String>> {
        self.open.get(path).and_then(Folder::recorded_names)
    }

    /// Begins to follow a folder that was just saved, or that of a weights file. Returns the files to record now.
    ///
    /// That is `None` if `exclude` leaves out all weights.
    pub fn follow(&mut self, path: &Path, files: Files) -> Result<Option<Files>> {
        let is_file = files.single().is_some();
        let Some(directory) = (if is_file { self.folder_of(path) } else { path.is_dir().then_some(path) }) else {
            return Ok(Some(files));
        };
        let Some(mut folder) = self.begin(directory, &files) else { return Ok(None) };
        // The index of shards comes after them.
        let stays_a_file = is_file && (!folder.has_config() || members::is_shard(&lossy_name(path)));
        let files = if stays_a_file { files } else { folder.record_all(directory)? };
        self.insert(directory, folder);
        Ok(Some(files))
    }

    /// The directory of a weights file, if saving that file begins a new version of a model's folder.
    fn folder_of<'a>(&self, file: &'a Path) -> Option<&'a Path> {
        let (directory, name) = (file.parent()?, lossy_name(file));
        let is_inside_another =
            directory.ancestors().skip(1).any(|above| self.open.get(above).is_some_and(Folder::is_whole));
        let is_another_format = self.open.get(directory).is_some_and(|folder| folder.is_in_another_format(&name));
        (members::ends_a_model(&name) && !is_inside_another && !is_another_format).then_some(directory)
    }

    fn begin(&self, directory: &Path, files: &Files) -> Option<Folder> {
        let stamps =
            files.entries().iter().filter_map(|entry| Some((entry.path.clone(), entry.on_disk.as_ref()?.stamp)));
        let is_excluded = |(name, _): &(String, _)| {
            Path::new(name).ancestors().any(|part| part != "" && self.exclude.matches(&directory.join(part)))
        };
        let (excluded, saved): (Stamps, Stamps) = stamps.partition(is_excluded);
        let has_weights = |files: &Stamps| files.keys().any(|name| file_names::is_weights(name));
        if saved.is_empty() || (has_weights(&excluded) && !has_weights(&saved)) {
            return None;
        }
        let found = members::candidates(directory, &self.exclude);
        Some(Folder::new(files.location().into(), saved, found, self.since, self.open.get(directory)))
    }

    fn insert(&mut self, directory: &Path, folder: Folder) {
        self.open.insert(directory.into(), folder);
        self.newest = Some(directory.into());
    }

    /// Notes that the record of the folder at `path` has another location, which the script chose.
    pub fn relocate(&mut self, path: &Path, location: &str) {
        self.open.entry(path.into()).and_modify(|folder| folder.location = location.into());
    }

    /// Announces a rename or deletion of something that is tracked.
    pub fn expect(&mut self, expected: ExpectedMove) {
        self.moves.push(expected);
    }

    /// Applies the announced renames and deletions that have happened.
    pub fn confirm(&mut self) {
        for expected in std::mem::take(&mut self.moves) {
            match expected.state() {
                MoveState::Waiting => self.moves.push(expected),
                MoveState::Done => self.rename(&expected.from, expected.to.as_deref()),
                MoveState::Failed => {}
            }
        }
    }

    fn rename(&mut self, from: &Path, to: Option<&Path>) {
        let moved = |path: &Path| Some(to?.join(path.strip_prefix(from).ok()?).components().collect::<PathBuf>());
        for old in self.under(from) {
            if let Some((mut folder, new)) = self.open.remove(&old).zip(moved(&old)) {
                if let Some(location) = moved(folder.location.as_ref()) {
                    folder.location = location.to_string_lossy().into();
                }
                self.insert(&new, folder);
            }
        }
        // Weights that were saved under a temporary name have now got their own.
        if let Some((to, directory)) = to.filter(|to| to.is_file()).and_then(|to| Some((to, self.folder_of(to)?)))
            && let Ok(files) = Files::named(directory, [lossy_name(to)].iter())
            && let Some(mut folder) = self.begin(directory, &files)
        {
            folder.location = to.to_string_lossy().into();
            self.insert(directory, folder);
        }
    }

    /// Returns the files of the folder at `path`, if its record lacks some.
    pub fn complete(&mut self, path: &Path, occasion: Occasion) -> Result<Option<Completion>> {
        let Some(folder) = self.open.get_mut(path) else { return Ok(None) };
        folder.complete(path, members::candidates(path, &self.exclude), occasion)
    }
}
