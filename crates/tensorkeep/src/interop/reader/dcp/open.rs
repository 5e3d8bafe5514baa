//! Makes one state of the metadata. Of the shards it checks only that their files are there and long enough.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::layout::{Layout, METADATA, no_metadata};
use super::nesting::Nesting;
use super::part::Part;
use super::{Dcp, Origin, Shard};
use crate::formats::dcp::{Item, Place, Stored, read_metadata};
use crate::formats::explain_unknown;
use crate::interop::files::{FileEntry, Files};
use crate::interop::reader::weights::renumber;
use crate::tree::{Region, State, Tensor, Value};
use crate::util::error::{Error, ErrorKind, Result};

/// The entry of the tree for resuming that marks state as DCP's, and names the containers that it saved as one value.
const WHOLE: &str = "dcp_whole";

const ELSEWHERE: &str = "copy it again with the files of all ranks, or use an earlier checkpoint";

struct Opening<'a> {
    files: &'a Files,
    by_path: HashMap<&'a str, Arc<FileEntry>>,
    dcp: Dcp,
    tree: Nesting,
    whole: Vec<(Value, Value)>,
    /// The part for the safetensors at an offset of a file.
    safetensors: HashMap<(String, u64), usize>,
}

pub(super) fn open(files: &Files, layout: Layout) -> Result<Dcp> {
    let mut opening = Opening {
        files,
        by_path: files.entries().iter().map(|entry| (entry.path.as_str(), Arc::new(entry.clone()))).collect(),
        dcp: Dcp { location: files.location().into(), ..Dcp::default() },
        tree: Nesting::default(),
        whole: Vec::new(),
        safetensors: HashMap::new(),
    };
    for (prefix, ending) in &layout.directories {
        let metadata = files.get(&format!("{prefix}{METADATA}")).ok_or_else(|| no_metadata(files, prefix))?;
        for mut item in read_metadata(&*metadata.bytes, &files.label_of(metadata))? {
            if let Some(Value::Str(first)) = item.path.first_mut() {
                first.push_str(ending);
            }
            opening.add_item(item, prefix)?;
        }
    }
    for (entry, name) in layout.beside {
        opening.add_file(entry, name)?;
    }
    let Opening { dcp, tree, whole, .. } = opening;
    let state = State { tree: tree.finish(), resume: Value::dict([(WHOLE, Value::Dict(whole))]), ..dcp.state };
    state.check()?;
    Ok(Dcp { state, ..dcp })
}

impl Opening<'_> {
    fn add_item(&mut self, Item { name, path, stored }: Item, prefix: &str) -> Result<()> {
        let value = match stored {
            Stored::Shards(tensor, shards) => self.add_shards(&name, tensor, shards, prefix)?,
            Stored::Whole(place) => {
                let part = Part::new(self.file_with(&place, prefix, &name)?, place.offset, place.length, false);
                self.add_whole(&name, part)?
            }
        };
        if matches!(value.plain(), Value::Dict(_) | Value::List(_)) {
            self.whole.push((Value::Str(name), Value::Bool(true)));
        }
        self.insert(&path, value)
    }

    fn add_file(&mut self, entry: &FileEntry, name: Option<String>) -> Result<()> {
        let value = self.add_whole("its state", Part::new(Arc::new(entry.clone()), 0, entry.size, false))?;
        let is_free = |(key, _): &(Value, Value)| matches!(key, Value::Str(key) if !self.tree.has(key));
        match (value, name) {
            (Value::Dict(entries), None) if entries.iter().all(is_free) => {
                entries.into_iter().try_for_each(|(key, value)| self.insert(&[key], value))
            }
            (value, name) => {
                let name = name.filter(|name| !self.tree.has(name)).unwrap_or_else(|| entry.path.clone());
                self.insert(&[Value::Str(name)], value)
            }
        }
    }

    fn insert(&mut self, path: &[Value], value: Value) -> Result<()> {
        self.tree.insert(path, value).ok_or_else(|| {
            let (location, path) = (self.files.location(), Value::Tuple(path.to_vec()));
            Error::new(
                ErrorKind::Unsupported,
                format!("in {location}, the path {path} clashes with that of another value"),
            )
            .hint("load it with torch.distributed.checkpoint, and save it again with the same nesting on all ranks")
        })
    }

    fn file_with(&self, place: &Place, prefix: &str, name: &str) -> Result<Arc<FileEntry>> {
        let path = format!("{prefix}{}", place.file);
        let file = self.by_path.get(path.as_str()).ok_or_else(|| {
            Error::damaged(format!("{} lacks {path:?}, which holds some of {name:?}", self.files.location()))
                .hint(ELSEWHERE)
        })?;
        let end = place.offset.saturating_add(place.length);
        if end > file.size {
            let (label, size) = (self.files.label_of(file), file.size);
            let message = format!("{label} is truncated: {name:?} ends at byte {end}, but it has {size} bytes");
            return Err(Error::damaged(message).hint(ELSEWHERE));
        }
        Ok(file.clone())
    }

    fn add_shards(&mut self, name: &str, tensor: Tensor, shards: Vec<(Region, Place)>, prefix: &str) -> Result<Value> {
        let (mut origin, mut used) = (Origin { name: name.into(), index: None, shards: Vec::new() }, HashSet::new());
        for (region, place) in shards {
            let file = self.file_with(&place, prefix, name)?;
            // For safetensors DCP records the size of the bare elements, and where the data of all tensors begins.
            let part = match place.length == region.size_in(&tensor) {
                true => self.safetensors_at(file, place.offset, name)?,
                false => self.add_part(Part::new(file, place.offset, place.length, false)),
            };
            if !used.insert(part) {
                let label = self.dcp.label(part, name);
                return Err(Error::damaged(format!("{label} has several shards, of which safetensors kept only one"))
                    .hint("save it with DCP's default serialization format"));
            }
            origin.shards.push(Shard { region, part });
        }
        self.dcp.origins.push(origin);
        self.dcp.state.tensors.push(tensor);
        Ok(Value::Tensor(self.dcp.origins.len() - 1))
    }

    fn safetensors_at(&mut self, file: Arc<FileEntry>, offset: u64, name: &str) -> Result<usize> {
        let (key, length) = ((file.path.clone(), offset), file.size - offset);
        if let Some(&part) = self.safetensors.get(&key) {
            return Ok(part);
        }
        let part = self.add_part(Part::new(file, offset, length, true));
        self.safetensors.insert(key, part);
        // Only its own header tells whether it is truncated.
        self.dcp.open_part(part, name).map(|_| part)
    }

    fn add_whole(&mut self, name: &str, part: Part) -> Result<Value> {
        let (bytes, part, first) = (part.bytes(), self.add_part(part), self.dcp.origins.len());
        let label = self.dcp.label(part, name);
        let file = self.dcp.parts[part].open(&label)?.ok_or_else(|| explain_unknown(&*bytes, &label))?;
        for (index, tensor) in file.state().tensors.iter().enumerate() {
            let shards = vec![Shard { region: Region::whole(tensor), part }];
            self.dcp.origins.push(Origin { name: name.into(), index: Some(index), shards });
            self.dcp.state.tensors.push(tensor.clone());
        }
        self.dcp.unread.extend(file.unread());
        let mut value = file.state().tree.clone();
        renumber(&mut value, first);
        Ok(value)
    }

    fn add_part(&mut self, part: Part) -> usize {
        self.dcp.parts.push(part);
        self.dcp.parts.len() - 1
    }
}
