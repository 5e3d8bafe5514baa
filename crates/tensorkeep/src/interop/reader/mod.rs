//! The one way to read state, from a checkpoint or from files in a tensor format.

pub(crate) mod dcp;
pub(crate) mod shards;
pub(crate) mod weights;

use std::collections::BTreeSet;
use std::sync::Arc;

use dcp::Dcp;
use weights::Weights;

use super::files::{FileEntry, Files};
use crate::catalog::Checkpoint;
use crate::checkpoint::load::CheckpointReader;
use crate::checkpoint::upload::Decoded;
use crate::chunks::Context;
use crate::formats::Format;
use crate::tree::{Portion, State, Target, Value};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::id::Digest;
use crate::util::watch::Watcher;

/// The entries that training scripts keep their step in.
const STEP_ENTRIES: [&str; 3] = ["step", "global_step", "iteration"];

/// Opened state. Its tree is at hand, and its tensors are read on request.
#[derive(Clone)]
pub struct Reader {
    checkpoint: Option<Arc<Checkpoint>>,
    label: String,
    tensors: Tensors,
    /// It takes the place of the state of `tensors`.
    part: Option<Arc<State>>,
}

#[derive(Clone)]
enum Tensors {
    Stored(CheckpointReader),
    InFiles(Arc<dyn StateInFiles>, Arc<dyn Watcher>),
}

/// Portions, each with the memory to fill, or without any if it is only to be checked.
type Portions<'a> = Vec<(Portion, Option<&'a mut [u8]>)>;

/// What a [`Reader`] needs of files. Those that `are_stored` have checksums of their own, which only reading tests.
trait StateInFiles: Send + Sync {
    fn format(&self) -> Option<Format>;
    fn state(&self) -> &State;
    fn unread(&self) -> BTreeSet<&'static str>;
    fn read(&self, targets: Vec<Target>, watcher: &dyn Watcher) -> Result<()>;
    fn check(&self, tensors: &[usize], are_stored: bool, watcher: &dyn Watcher) -> Result<()>;
    fn read_portions(&self, portions: Portions, are_stored: bool, watcher: &dyn Watcher) -> Result<()>;
}

impl Reader {
    pub(crate) fn open(context: &Context, reference: &str) -> Result<Self> {
        Self::of_checkpoint(CheckpointReader::open(context, reference)?, &context.watcher)
    }

    pub(crate) fn of_checkpoint(stored: CheckpointReader, watcher: &Arc<dyn Watcher>) -> Result<Self> {
        let (checkpoint, label) = (Some(Arc::new(stored.checkpoint().clone())), stored.checkpoint().label());
        Ok(match Files::in_checkpoint(&stored) {
            Some(files) => {
                Self { checkpoint, ..Self::of_files(&files, watcher).map_err(|error| point_to_export(error, &files))? }
            }
            None => Self { checkpoint, label, tensors: Tensors::Stored(stored), part: None },
        })
    }

    /// The state in a tensor file, in shards with their index, in a DCP directory, or in a directory's obvious weights.
    pub fn of_files(files: &Files, watcher: &Arc<dyn Watcher>) -> Result<Self> {
        let state: Arc<dyn StateInFiles> = match Dcp::open(files)? {
            Some(dcp) => Arc::new(dcp),
            None => Arc::new(Weights::open(files)?),
        };
        let tensors = Tensors::InFiles(state, watcher.clone());
        Ok(Self { checkpoint: None, label: files.location().into(), tensors, part: None })
    }

    /// The same state, reporting to `watcher`.
    #[must_use]
    pub fn watched(&self, watcher: Arc<dyn Watcher>) -> Self {
        let tensors = match &self.tensors {
            Tensors::Stored(stored) => Tensors::Stored(stored.watched(watcher)),
            Tensors::InFiles(weights, _) => Tensors::InFiles(weights.clone(), watcher),
        };
        Self { tensors, ..self.clone() }
    }

    /// The same tensors, under another tree.
    pub(crate) fn with_tree(&self, tree: Value) -> Self {
        let part = State { tree, resume: Value::None, tensors: self.state().tensors.clone() };
        Self { part: Some(Arc::new(part)), ..self.clone() }
    }

    /// Its record. Files outside a store have none.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_deref()
    }

    /// A name for messages.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// The format of the files that it is read from, if it is.
    pub fn format(&self) -> Option<Format> {
        match &self.tensors {
            Tensors::Stored(_) => None,
            Tensors::InFiles(weights, _) => weights.format(),
        }
    }

    /// Its tree, and its tensors' dtypes and shapes.
    pub fn state(&self) -> &State {
        match (&self.part, &self.tensors) {
            (Some(part), _) => part,
            (None, Tensors::Stored(stored)) => stored.state(),
            (None, Tensors::InFiles(weights, _)) => weights.state(),
        }
    }

    /// The bytes of one tensor.
    pub fn tensor(&self, tensor: usize) -> Result<Vec<u8>> {
        // The read refuses a tensor that is not there.
        let size = self.state().tensors.get(tensor).map_or(0, |tensor| tensor.size() as usize);
        let mut bytes = Vec::new();
        let no_memory = |_| Error::new(ErrorKind::OutOfMemory, format!("no memory for a tensor of {size} bytes"));
        bytes.try_reserve_exact(size).map_err(no_memory)?;
        bytes.resize(size, 0);
        self.read(vec![Target { tensor, offset: 0, bytes: &mut bytes }])?;
        Ok(bytes)
    }

    /// Fills the `targets`. After an error some are filled and some are not.
    pub fn read(&self, targets: Vec<Target>) -> Result<()> {
        match &self.tensors {
            Tensors::Stored(stored) => stored.read(targets),
            Tensors::InFiles(weights, watcher) => weights.read(targets, &**watcher),
        }
    }

    /// Fails if reading these tensors would, and needs no memory for them.
    pub fn check(&self, tensors: &[usize]) -> Result<()> {
        match &self.tensors {
            Tensors::Stored(stored) => stored.check(tensors),
            Tensors::InFiles(weights, watcher) => weights.check(tensors, self.checkpoint.is_some(), &**watcher),
        }
    }

    /// Fills memory with each portion that comes with some, and only checks the others. Reads no chunk outside them.
    pub fn read_portions(&self, portions: Vec<(Portion, Option<&mut [u8]>)>) -> Result<()> {
        match &self.tensors {
            Tensors::Stored(stored) => stored.read_portions(portions),
            Tensors::InFiles(weights, watcher) => {
                weights.read_portions(portions, self.checkpoint.is_some(), &**watcher)
            }
        }
    }

    /// Decodes the `portions` into `memory`, a chunk at a time in the order of the packs, and has `upload` take them on.
    ///
    /// `upload` runs on this thread while others read and decode. The bytes that it is given last until it returns.
    /// Returns the positions of the portions that it has left out: those of files, and those in many small pieces.
    #[doc(hidden)]
    pub fn read_through(
        &self,
        portions: Vec<Portion>,
        memory: &mut [u8],
        upload: &mut dyn FnMut(&[Decoded]) -> Result<()>,
    ) -> Result<Vec<usize>> {
        match &self.tensors {
            Tensors::Stored(stored) => stored.read_through(portions, memory, upload),
            Tensors::InFiles(..) => Ok(Vec::from_iter(0..portions.len())),
        }
    }

    /// Where these are equal, so are two tensors' bytes.
    pub(crate) fn chunks(&self, tensor: usize) -> Option<&[Digest]> {
        match &self.tensors {
            Tensors::Stored(stored) if stored.contents().shards[tensor].is_empty() => {
                Some(&stored.contents().chunks[tensor])
            }
            _ => None,
        }
    }

    /// What its files hold that its state does not, in words.
    pub(crate) fn unread(&self) -> BTreeSet<&'static str> {
        match &self.tensors {
            Tensors::Stored(_) => BTreeSet::new(),
            Tensors::InFiles(weights, _) => weights.unread(),
        }
    }

    /// Some savers count iterations from 0, and a run that takes their number for its step does the last one twice.
    pub(crate) fn warn_if_counted_from_zero(&self, step: Option<u64>, watcher: &dyn Watcher) {
        let Some(step) = step.filter(|step| Some(*step) == number(&self.state().tree, "iteration")) else { return };
        // A scheduler has counted the finished steps. Without one, the sign is a save just short of a round number.
        let entries = self.state().tree.children();
        let counted: Vec<_> = entries.iter().filter_map(|(_, entry)| number(entry, "last_epoch")).collect();
        if counted.contains(&(step + 1)) || (step % 100 == 99 && !counted.contains(&step)) {
            watcher.warning(&format!(
                "{} seems to count iterations from 0, so a run that goes on from its step {step} repeats one\n\
                 hint: import that file by itself with the step {}, and resume from there",
                self.label,
                step + 1
            ));
        }
    }

    pub(crate) fn step_entry(&self) -> Option<u64> {
        STEP_ENTRIES.iter().find_map(|name| number(&self.state().tree, name))
    }
}

fn number(tree: &Value, key: &str) -> Option<u64> {
    match tree.get(key)?.plain() {
        Value::Int(number) => u64::try_from(*number).ok(),
        _ => None,
    }
}

/// Stored bytes in no tensor format are not damaged, however much they may look like a failed download.
fn point_to_export(error: Error, files: &Files) -> Error {
    let is_other_format = |entry: &FileEntry| !shards::is_index(&entry.path) && matches!(files.parse(entry), Ok(None));
    if *error.kind() == ErrorKind::Unsupported
        || (error.is_damage() && !dcp::layout::holds_state(files) && weights::choose(files).is_ok_and(is_other_format))
    {
        return Error::new(ErrorKind::Unsupported, error.message())
            .hint("`export` gives back its files, byte for byte");
    }
    error
}
