//! Chooses the weights among some files, and reads them as one state.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Portions, StateInFiles, dcp, shards};
use crate::formats::{Format, TensorFile, explain_unknown};
use crate::interop::files::{FileEntry, Files};
use crate::tree::{Region, State, Target, Value};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::file_names;
use crate::util::parallel::Task;
use crate::util::watch::Watcher;

/// What libraries call the weights in a model directory, in the order in which they look for them.
pub(crate) const USUAL_NAMES: [&str; 10] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
];

pub(super) struct Weights {
    parts: Vec<ShardFile>,
    /// The state of all parts together, where they are shards.
    joined: Option<State>,
}

struct ShardFile {
    file: TensorFile,
    entry: FileEntry,
    /// The index that its first tensor has in the whole.
    first: usize,
}

/// The weights file or the index of shards, by names alone.
pub(crate) fn choose(files: &Files) -> Result<&FileEntry> {
    if let [only] = files.entries() {
        return Ok(only);
    }
    if let Some(usual) = USUAL_NAMES.iter().find_map(|name| files.get(name)) {
        return Ok(usual);
    }
    let those = |fits: fn(&str) -> bool| -> Vec<_> {
        files.entries().iter().filter(|entry| fits(&entry.path) && !file_names::is_companion(&entry.path)).collect()
    };
    let indexes = those(|path| shards::is_index(path) && !path.contains('/'));
    let found = if indexes.is_empty() { those(file_names::has_tensor_suffix) } else { indexes };
    let cause = match found[..] {
        [only] => return Ok(only),
        [] => "none of its files is named like a tensor file".into(),
        [one, other, ..] => format!("it has several tensor files, such as {} and {}", one.path, other.path),
    };
    let hint = match dcp::layout::directory_in(files) {
        Some(directory) => format!("give the path of one file, or of a DCP directory such as {directory}"),
        None => "give the path of one file".into(),
    };
    Err(Error::new(ErrorKind::Unsupported, format!("cannot read {} as state: {cause}", files.location())).hint(hint))
}

impl Weights {
    pub fn open(files: &Files) -> Result<Self> {
        let chosen = choose(files)?;
        if shards::is_index(&chosen.path)
            && let Some(index) = shards::read_index(files, chosen)?
        {
            return Self::join(files, &index);
        }
        // Part of a model must not pass for all of it.
        if files.single().is_none() && shards::is_shard(&chosen.path) {
            return Err(Error::damaged(format!("{} is a shard without its index", files.label_of(chosen))));
        }
        Ok(Self { parts: vec![ShardFile::open(files, chosen, 0)?], joined: None })
    }

    fn join(files: &Files, index: &[(String, String)]) -> Result<Self> {
        let (mut parts, mut state, mut entries) = (Vec::new(), State::default(), Vec::new());
        let homes: HashMap<&str, &str> = index.iter().map(|(name, shard)| (name.as_str(), shard.as_str())).collect();
        let mut seen = HashSet::new();
        for shard in homes.values().copied().collect::<BTreeSet<_>>() {
            let missing =
                || Error::damaged(format!("{} lacks the shard {shard:?}, which its index names", files.location()));
            let part = ShardFile::open(files, files.get(shard).ok_or_else(missing)?, state.tensors.len())?;
            for (name, value) in part.file.state().tree.children() {
                if homes.get(name.as_str()).is_none_or(|home| *home == shard) && seen.insert(name.clone()) {
                    let mut value = value.clone();
                    renumber(&mut value, part.first);
                    entries.push((Value::Str(name), value));
                }
            }
            state.tensors.extend_from_slice(&part.file.state().tensors);
            parts.push(part);
        }
        if let Some((name, shard)) = index.iter().find(|(name, _)| !seen.contains(name)) {
            return Err(Error::damaged(format!(
                "{shard} in {} lacks {name:?}, which its index names",
                files.location()
            )));
        }
        state.tree = Value::Dict(entries);
        Ok(Self { parts, joined: Some(state) })
    }

    fn part_with(&self, tensor: usize) -> Result<usize> {
        if tensor >= self.state().tensors.len() {
            return Err(Error::invalid(format!("there is no tensor {tensor}")));
        }
        Ok(self.parts.partition_point(|part| part.first <= tensor) - 1)
    }
}

impl StateInFiles for Weights {
    fn format(&self) -> Option<Format> {
        self.parts.first().map(|part| part.file.format())
    }

    fn state(&self) -> &State {
        self.joined.as_ref().unwrap_or_else(|| self.parts[0].file.state())
    }

    fn unread(&self) -> BTreeSet<&'static str> {
        self.parts.iter().flat_map(|part| part.file.unread()).collect()
    }

    fn read(&self, targets: Vec<Target>, watcher: &dyn Watcher) -> Result<()> {
        let mut shares: Vec<Vec<Target>> = self.parts.iter().map(|_| Vec::new()).collect();
        for target in targets {
            let part = self.part_with(target.tensor)?;
            shares[part].push(Target { tensor: target.tensor - self.parts[part].first, ..target });
        }
        let mut wanted = self.parts.iter().zip(shares).filter(|(_, share)| !share.is_empty());
        wanted.try_for_each(|(part, share)| part.file.read(share, watcher))
    }

    /// Checks the files that hold `tensors`.
    fn check(&self, tensors: &[usize], are_stored: bool, watcher: &dyn Watcher) -> Result<()> {
        for part in tensors.iter().map(|&tensor| self.part_with(tensor)).collect::<Result<BTreeSet<_>>>()? {
            let ShardFile { file, entry, .. } = &self.parts[part];
            if are_stored {
                entry.stream(&Task::new(watcher, "checking", entry.size), |_| Ok(()))?;
            }
            file.check(watcher)?;
        }
        Ok(())
    }

    fn read_portions(&self, portions: Portions, are_stored: bool, watcher: &dyn Watcher) -> Result<()> {
        let (tensors, mut targets, mut checked) = (&self.state().tensors, Vec::new(), Vec::new());
        for (portion, memory) in portions {
            portion.check(tensors, memory.as_deref())?;
            let Some(mut rest) = memory else {
                checked.push(portion.tensor);
                continue;
            };
            let (tensor, whole) = (portion.tensor, &tensors[portion.tensor]);
            for wanted in portion.extent.boxes(whole) {
                wanted.runs_from(&Region::whole(whole).in_bytes(whole), |run| {
                    let bytes = rest.split_off_mut(..run.length as usize);
                    targets.extend(bytes.map(|bytes| Target { tensor, offset: run.source, bytes }));
                });
            }
        }
        checked.dedup();
        self.check(&checked, are_stored, watcher).and_then(|()| self.read(targets, watcher))
    }
}

impl ShardFile {
    fn open(files: &Files, entry: &FileEntry, first: usize) -> Result<Self> {
        let file = files.parse(entry)?.ok_or_else(|| explain_unknown(&*entry.bytes, &files.label_of(entry)))?;
        Ok(Self { file, entry: entry.clone(), first })
    }
}

pub(super) fn renumber(value: &mut Value, by: usize) {
    match value {
        Value::Tensor(index) => *index += by,
        Value::List(items) | Value::Tuple(items) => items.iter_mut().for_each(|item| renumber(item, by)),
        Value::Dict(entries) => {
            entries.iter_mut().flat_map(|(key, item)| [key, item]).for_each(|part| renumber(part, by))
        }
        Value::Tagged(tagged) => {
            // Each shard counts its shared values from the start.
            if let ("shared", Some(id)) = (tagged.tag.as_str(), tagged.attrs.get_mut("id")) {
                *id = Value::Str(format!("{by}/{id}"));
            }
            [&mut tagged.value].into_iter().chain(tagged.attrs.values_mut()).for_each(|part| renumber(part, by));
        }
        _ => {}
    }
}
