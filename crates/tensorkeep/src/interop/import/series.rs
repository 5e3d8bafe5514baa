//! Recognises a directory in which a trainer left one checkpoint after another, and puts them in order.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::{Skipped, pointer, validate};
use crate::interop::files::Files;
use crate::interop::reader::shards::is_index;
use crate::interop::reader::weights::USUAL_NAMES;
use crate::interop::reader::{Reader, dcp};
use crate::schema::layout::MARKER;
use crate::util::environment::{lossy_name, names_in};
use crate::util::error::{Error, ErrorKind, Result, split_damage};
use crate::util::file_names;
use crate::util::watch::{Unwatched, Watcher};

pub(crate) struct Series {
    pub directory: PathBuf,
    /// Oldest first.
    pub members: Vec<Member>,
    pub strays: Vec<PathBuf>,
}

pub(crate) struct Member {
    /// If this is the series' directory, the member is the final model that a trainer saved beside its checkpoints.
    pub path: PathBuf,
    has_weights: bool,
    order: Order,
}

/// The sort key of a member, compared field by field.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Order {
    is_last_without_step: bool,
    step: Option<u64>,
    epoch: Option<u64>,
    date: Option<Vec<u64>>,
    is_no_companion: bool,
    modified: Option<SystemTime>,
}

impl Series {
    /// `None` for anything else, such as a file or the directory of one model.
    pub fn recognise(directory: &Path, watcher: &Arc<dyn Watcher>) -> Result<Option<Self>> {
        if !directory.is_dir() || directory.join(MARKER).exists() {
            return Ok(None);
        }
        let directory = std::path::absolute(directory).unwrap_or_else(|_| directory.into());
        let (pointers, paths): (Vec<_>, Vec<_>) =
            names_in(&directory)?.into_iter().partition(|path| pointer::is_pointer(path));
        let pointer = pointers.iter().max_by_key(|path| modified(path));
        let pointed = pointer.map(|path| pointer::read(path)).transpose()?;
        let is_model = paths.iter().any(|path| is_usual_weights(&lossy_name(path)))
            || (pointer.is_none() && is_one_step(&directory, &paths));
        let (members, strays): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| {
            let name = lossy_name(path);
            let is_pointed_to = pointed.as_ref() == Some(&name);
            let is_checkpoint = match path.is_dir() {
                true => is_pointed_to || is_checkpoint_directory(&name),
                false => !is_model && path.is_file() && (is_pointed_to || file_names::has_model_suffix(&name)),
            };
            is_checkpoint && !name.starts_with('.')
        });
        if members.is_empty() || (pointer.is_none() && !are_in_sequence(&members)) {
            return Ok(None);
        }

        let mut series = Self { directory, members: Vec::new(), strays };
        for path in members {
            series.members.push(Member::at(path));
            if watcher.interrupted() {
                return Err(Error::interrupted());
            }
        }
        if is_model {
            let order = Order { is_last_without_step: true, ..Order::default() };
            series.members.push(Member { path: series.directory.clone(), has_weights: true, order });
            series.strays.clear();
        }
        series.sort();
        if let Some((pointer, name)) = pointer.zip(pointed) {
            series.follow(pointer, &name, &**watcher);
        }
        Ok(Some(series))
    }

    fn sort(&mut self) {
        self.members.sort_by_key(|member| member.order.clone());
        // Some trainers count their steps anew in each epoch.
        if !self.members.iter().filter_map(|member| member.order.step.and(member.order.epoch)).is_sorted() {
            self.members.sort_by_cached_key(|Member { path, order, .. }| {
                let is_last = order.epoch.is_none() && file_names::says_last(&lossy_name(path));
                (is_last || order.is_last_without_step, order.epoch, order.step.is_none())
            });
        }
    }

    fn follow(&mut self, pointer: &Path, name: &str, watcher: &dyn Watcher) {
        let find =
            |form: fn(&str) -> &str| self.members.iter().rposition(|member| form(&lossy_name(&member.path)) == name);
        match find(|whole| whole).or_else(|| find(file_names::stem)) {
            Some(position) => self.members[position..].rotate_left(1),
            None => {
                let fault =
                    if name.is_empty() { "is empty".into() } else { format!("names {name:?}, which is not there") };
                watcher.warning(&format!(
                    "{} {fault}; the checkpoints are ordered by step and time instead",
                    pointer.display()
                ));
            }
        }
    }

    /// A member's files, and their state if they have one. Any damage in them is an error.
    pub fn open(&self, member: &Member, watcher: &Arc<dyn Watcher>) -> Result<(Files, Option<Reader>)> {
        let unfinished = |cause| Error::damaged(format!("{} is unfinished: {cause}", member.path.display()));
        let found = match member.path == self.directory {
            true => Files::under(&self.directory, &**watcher, |name| {
                self.members.iter().all(|other| other.path != self.directory.join(name))
            }),
            false => Files::at(&member.path, &**watcher),
        };
        let files =
            found.map_err(
                |error| if *error.kind() == ErrorKind::NotFound { unfinished("it has no files") } else { error },
            )?;
        let reader = validate(&files, watcher, Err)?;
        let is_like = |other: &Member| {
            other.path.is_dir() == member.path.is_dir()
                && (other.path.is_dir() || other.path.extension() == member.path.extension())
        };
        if !member.has_weights && self.members.iter().any(|other| other.has_weights && is_like(other)) {
            return Err(unfinished("unlike the others, it holds no weights"));
        }
        Ok((files, reader))
    }

    /// Returns the newest intact member, and the damaged ones that were skipped, newest first.
    pub fn newest_intact(&self, watcher: &Arc<dyn Watcher>) -> Result<(Files, Vec<Skipped>)> {
        let mut skipped = Vec::new();
        for member in self.members.iter().rev() {
            match split_damage(self.open(member, watcher))? {
                Ok((files, _)) => return Ok((files, skipped)),
                Err(damage) => skipped.push(Skipped::warn(&member.path, damage.message(), &**watcher)),
            }
        }
        Err(self.none_intact())
    }

    pub fn none_intact(&self) -> Error {
        Error::damaged(format!("{} holds no intact checkpoint", self.directory.display()))
            .hint("the warnings say what is wrong with each")
    }
}

impl Member {
    /// Errors are ignored here, since they occur again when the member is opened.
    fn at(path: PathBuf) -> Self {
        let (name, quiet): (_, Arc<dyn Watcher>) = (lossy_name(&path), Arc::new(Unwatched));
        let files = Files::at(&path, &*quiet).ok();
        let has_weights = files.as_ref().is_some_and(|files| match files.single() {
            Some(file) => !matches!(files.parse(file), Ok(None)),
            None if dcp::layout::holds_state(files) => true,
            None => files
                .entries()
                .iter()
                .any(|file| file_names::has_model_suffix(&file.path) && !file_names::is_companion(&file.path)),
        });
        let step = file_names::step_in(&name).or_else(|| Reader::of_files(&files?, &quiet).ok()?.step_entry());
        let order = Order {
            is_last_without_step: step.is_none() && file_names::says_last(&name),
            step,
            epoch: file_names::epoch_in(&name),
            date: file_names::date_in(&name),
            is_no_companion: !file_names::is_companion(&name),
            modified: modified(&path),
        };
        Self { path, has_weights, order }
    }
}

/// Trainers write `tmp-checkpoint-500` or the like first, and rename it once it is whole.
fn is_checkpoint_directory(name: &str) -> bool {
    let is_numbered = file_names::labelled_step_in(name).or(file_names::epoch_in(name)).is_some();
    (is_numbered || file_names::is_dated_checkpoint(name)) && !name.contains("tmp")
}

fn is_usual_weights(name: &str) -> bool {
    USUAL_NAMES.contains(&name) || is_index(name) || dcp::layout::is_part(name)
}

/// Whether it is named for a step, and its files are not named for several steps or epochs.
fn is_one_step(directory: &Path, paths: &[PathBuf]) -> bool {
    let names = paths.iter().map(|path| lossy_name(path));
    let steps = names.filter_map(|name| file_names::step_in(&name).or(file_names::epoch_in(&name)));
    file_names::labelled_step_in(&lossy_name(directory)).is_some() && steps.clone().min() == steps.max()
}

/// Whether the names suggest an order. If not, they are the parts of one model, like `encoder.pt` and `decoder.pt`.
fn are_in_sequence(paths: &[PathBuf]) -> bool {
    let is_numbered = |name: &str| {
        file_names::step_in(name).or(file_names::epoch_in(name)).is_some() || file_names::date_in(name).is_some()
    };
    let mut names = paths.iter().map(|path| lossy_name(path));
    names.any(|name| is_numbered(&name) || (paths.len() > 1 && file_names::says_last(&name)))
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|seen| seen.modified()).ok()
}
