//! Parses the `.metadata` of a `torch.distributed.checkpoint` (DCP) directory: a pickle that says where each value lies.

use std::collections::HashMap;

use super::bytes::{Bytes, start_of};
use super::contents::tensor_of;
use super::pickle::{Input, Node, Object, Pickle};
use super::{explain, limits};
use crate::tree::{Dtype, Region, Tensor, Value, check_tiling};
use crate::util::error::{Error, ErrorKind, Result};

/// One value of the saved state.
pub(crate) struct Item {
    /// DCP's flat name for it.
    pub name: String,
    /// The keys and indexes that led to it before the state was flattened.
    pub path: Vec<Value>,
    pub stored: Stored,
}

pub(crate) enum Stored {
    /// A dense tensor, and the shards that tile it. None of them is empty.
    Shards(Tensor, Vec<(Region, Place)>),
    /// Any other value, as `torch.save` wrote it.
    Whole(Place),
}

/// A range of a file beside the metadata.
pub(crate) struct Place {
    pub file: String,
    pub offset: u64,
    pub length: u64,
}

/// A value's name, and for a shard its start.
type Key<'a> = (&'a str, Option<Vec<u64>>);
type Places<'a> = HashMap<Key<'a>, Node<'a>>;

/// Whether the bytes begin as DCP's metadata does, with the name of its class.
pub(crate) fn is_metadata(bytes: &dyn Bytes) -> bool {
    const MODULE: &[u8] = b"torch.distributed.";
    start_of(bytes).is_ok_and(|start| start.windows(MODULE.len()).take(32).any(|text| text == MODULE))
}

/// The values, in the order of the saved state. `name` is for messages.
pub(crate) fn read_metadata(bytes: &dyn Bytes, name: &str) -> Result<Vec<Item>> {
    let items = Pickle::read(&mut Input::new(bytes)).and_then(|pickle| items(pickle.root()));
    items.map_err(|error| explain::failure(error, name))
}

fn items(root: Node) -> Result<Vec<Item>> {
    let table = |name| attribute(root, name).and_then(entries);
    let values = table("state_dict_metadata").ok_or_else(|| unknown("it is not the metadata of a DCP checkpoint"))?;
    let places: Option<Places> = table("storage_data").and_then(|table| table.map(keyed).collect());
    let places = places.ok_or_else(|| unknown("a storage writer other than FileSystemWriter wrote it"))?;
    let paths = table("planner_data").into_iter().flatten().enumerate();
    let paths: HashMap<_, _> = paths.filter_map(|(order, (name, path))| Some((name.name()?, (order, path)))).collect();

    // A pickle can name one list of shards again and again, and a sound one has a place for each shard.
    let (mut items, mut unused) = (Vec::new(), places.len());
    for (name, value) in values {
        let name = name.name().ok_or_else(|| unknown("the name of a value is too long, or is not text"))?;
        let stored = stored(name, value, &places, &mut unused).map_err(|error| error.context(format!("{name:?}")))?;
        let (order, path) = paths.get(name).map_or((usize::MAX, None), |&(order, path)| (order, path_of(name, path)));
        let path = path.unwrap_or_else(|| vec![Value::Str(name.into())]);
        items.push((order, Item { name: name.into(), path, stored }));
        limits::TENSORS.check(items.len() as u64)?;
    }
    // They are listed by the rank that wrote them.
    items.sort_by_key(|(order, _)| *order);
    Ok(items.into_iter().map(|(_, item)| item).collect())
}

fn keyed<'a>((index, place): (Node<'a>, Node<'a>)) -> Option<(Key<'a>, Node<'a>)> {
    let start = attribute(index, "offset").and_then(Node::naturals);
    Some(((attribute(index, "fqn")?.name()?, start), place))
}

/// A planner of the user's may have renamed the value, or keep other data there.
fn path_of(name: &str, path: Node) -> Option<Vec<Value>> {
    let step = |step: Node| step.name().map(|key| Value::Str(key.into())).or_else(|| step.int().map(Value::Int));
    let path: Vec<_> = path.fields()?.into_iter().map(step).collect::<Option<_>>()?;
    let is_named = matches!(path.first(), Some(Value::Str(_)));
    (is_named && path.iter().map(Value::path_step).collect::<Vec<_>>().join(".") == name).then_some(path)
}

fn stored(name: &str, value: Node, places: &Places, unused: &mut usize) -> Result<Stored> {
    let mut place_of = |start: Option<Vec<u64>>| {
        let lost = || Error::damaged("it does not say where all of its data is");
        *unused = unused.checked_sub(1).ok_or_else(lost)?;
        place(*places.get(&(name, start)).ok_or_else(lost)?)
    };
    let class = value.call().and_then(|call| value.to(call.callable).global()).unwrap_or_default();
    if class.ends_with(".BytesStorageMetadata") {
        return place_of(None).map(Stored::Whole);
    }
    let region = |&id| {
        let numbers = |name| attribute(value.to(id), name)?.naturals();
        Some(Region { start: numbers("offsets")?, shape: numbers("sizes")? })
    };
    let describe = || {
        let regions: Option<Vec<_>> = attribute(value, "chunks")?.items()?.iter().map(region).collect();
        Some((dense_dtype(attribute(value, "properties")?)?, attribute(value, "size")?.naturals()?, regions?))
    };
    let (dtype, shape, mut regions) = describe().ok_or_else(|| unknown(&format!("it is described by a {class:?}")))?;
    let Some(dtype) = dtype else {
        return match &regions[..] {
            [only] if only.shape == shape => place_of(Some(only.start.clone())).map(Stored::Whole),
            _ => Err(unknown("it is sharded, and is sparse, quantized or of an unknown dtype")),
        };
    };
    limits::DIMENSIONS.check(shape.len() as u64)?;
    let tensor = tensor_of(dtype, &shape)?;
    // A rank that holds nothing of a tensor lists a shard all the same.
    regions.retain(|region| region.elements() > 0);
    if tensor.size() > 0 || !regions.is_empty() {
        check_tiling(&tensor, &regions).map_err(Error::damaged)?;
    }
    let shards = regions.into_iter().map(|region| place_of(Some(region.start.clone())).map(|place| (region, place)));
    Ok(Stored::Shards(tensor, shards.collect::<Result<_>>()?))
}

/// The inner `None` is for a tensor that is not a plain array of numbers.
fn dense_dtype(properties: Node) -> Option<Option<Dtype>> {
    let (dtype, layout) = match properties.to(properties.call()?.state?).fields().as_deref() {
        Some(&[dtype, layout, ..]) => (dtype, layout),
        _ => (attribute(properties, "dtype")?, attribute(properties, "layout")?),
    };
    let is_strided = layout.args_of("torch.serialization._get_layout")?.first()?.name()? == "torch.strided";
    Some(Dtype::named(dtype.global()?.strip_prefix("torch.")?).ok().filter(|_| is_strided))
}

fn place(info: Node) -> Result<Place> {
    if let Some(&first) = attribute(info, "transform_descriptors").and_then(Node::items).and_then(<[_]>::first) {
        let transform = info.to(first).name().unwrap_or_default();
        return Err(unknown(&format!("it was written through the stream transform {transform:?}")));
    }
    let read = || {
        let number = |name| attribute(info, name)?.natural();
        let file = attribute(info, "relative_path")?.name()?.into();
        Some(Place { file, offset: number("offset")?, length: number("length")? })
    };
    read().ok_or_else(|| unknown("a storage writer other than FileSystemWriter wrote it"))
}

fn entries(dict: Node<'_>) -> Option<impl Iterator<Item = (Node<'_>, Node<'_>)>> {
    let Object::Dict(entries) = dict.object() else { return None };
    Some(entries.as_chunks().0.iter().map(move |&[key, value]| (dict.to(key), dict.to(value))))
}

/// These objects have a handful each.
fn attribute<'a>(object: Node<'a>, name: &str) -> Option<Node<'a>> {
    let mut attributes = entries(object.to(object.call()?.state?))?.take(32);
    attributes.find(|(key, _)| key.name() == Some(name)).map(|(_, value)| value)
}

fn unknown(cause: &str) -> Error {
    Error::new(ErrorKind::Unsupported, cause)
        .hint("load it with torch.distributed.checkpoint, and save it again with the default planner and writer")
}
