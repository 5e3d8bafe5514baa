//! Pickles a tree so that `torch.load(weights_only=True)` accepts it, converting what that would refuse.

use std::collections::{HashMap, HashSet};

use super::pickler::Pickler;
use super::{Input, Warnings, refusal};
use crate::formats::bytes::{little_endian, zeroed};
use crate::formats::limits;
use crate::formats::nodes::UNKNOWN;
use crate::formats::pickle::integer;
use crate::formats::pickle::opcodes::*;
use crate::tree::{Tagged, Target, Value};
use crate::util::error::{Error, Result};

/// Tags that only say how a `Checkpointer` puts their contents back.
const TRANSPARENT: [&str; 2] = ["state", "shared"];

pub(super) struct Encoder<'a> {
    pub input: Input<'a>,
    pub pickler: Pickler,
    /// The tensor in each storage, and the other way round. Tied tensors share one.
    pub storages: Vec<usize>,
    pub keys: HashMap<usize, usize>,
    warnings: &'a mut Warnings,
    steps: Vec<String>,
    /// Inside a key or a set, everything must be hashable.
    pub is_hashed: bool,
    /// Inside an OmegaConf config, each dict has its entries as attributes too.
    pub is_in_config: bool,
    /// Inside a tensor subclass, enums and dataclasses keep their classes.
    pub is_in_subclass: bool,
}

impl<'a> Encoder<'a> {
    /// The pickle, and the tensor in each of its storages.
    pub fn encode(input: Input<'a>, tree: &Value, warnings: &'a mut Warnings) -> Result<(Vec<u8>, Vec<usize>)> {
        let (pickler, storages, keys) = (Pickler::new(), Vec::new(), HashMap::new());
        let mut encoder = Self {
            input,
            pickler,
            storages,
            keys,
            warnings,
            steps: Vec::new(),
            is_hashed: false,
            is_in_config: false,
            is_in_subclass: false,
        };
        encoder.value(tree)?;
        encoder.pickler.op(STOP);
        Ok((encoder.pickler.bytes, encoder.storages))
    }

    pub fn value(&mut self, value: &Value) -> Result<()> {
        match value {
            Value::None => _ = self.pickler.op(NONE),
            Value::Bool(truth) => _ = self.pickler.bool(*truth),
            Value::Int(number) => _ = self.pickler.int(*number),
            Value::Float(number) => _ = self.pickler.float(*number),
            Value::Str(text) => self.pickler.text(text.as_bytes())?,
            Value::Bytes(data) => self.pickler.data(data)?,
            Value::List(items) if !self.is_hashed => {
                self.pickler.op(EMPTY_LIST);
                self.items(items, APPENDS)?;
            }
            Value::List(items) | Value::Tuple(items) => self.items(items, TUPLE)?,
            Value::Dict(_) if self.is_hashed => {
                self.warn("objects that are keys", "text");
                self.pickler.text(value.to_string().as_bytes())?;
            }
            Value::Dict(entries) if self.is_in_config => self.dict_with_attributes(entries)?,
            Value::Dict(entries) => {
                self.pickler.op(EMPTY_DICT);
                self.entries(entries)?;
            }
            Value::Tensor(tensor) => self.dense(*tensor, false),
            Value::Tagged(tagged) if tagged.tag.starts_with("torch") => self.torch(tagged)?,
            Value::Tagged(tagged) => self.tagged(tagged)?,
        }
        Ok(())
    }

    fn items(&mut self, items: &[Value], closing: u8) -> Result<()> {
        self.pickler.op(MARK);
        for (index, item) in items.iter().enumerate() {
            self.child(index.to_string(), item)?;
        }
        self.pickler.op(closing);
        Ok(())
    }

    fn entries(&mut self, entries: &[(Value, Value)]) -> Result<()> {
        self.pickler.op(MARK);
        let mut keys = HashSet::new();
        for (key, value) in entries {
            let start = self.pickler.bytes.len();
            self.hashed(|encoder| encoder.value(key))?;
            if !keys.insert(self.pickler.bytes[start..].to_vec()) {
                return Err(refusal(format!(
                    "two keys in {:?} would both be {} in .pt",
                    self.steps.join("/"),
                    key.plain()
                ))
                .hint("pick a key below it"));
            }
            self.child(key.path_step(), value)?;
        }
        self.pickler.op(SETITEMS);
        Ok(())
    }

    pub fn child(&mut self, step: String, value: &Value) -> Result<()> {
        self.steps.push(step);
        self.value(value).map(|()| _ = self.steps.pop())
    }

    pub fn hashed(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let before = std::mem::replace(&mut self.is_hashed, true);
        write(self).map(|()| self.is_hashed = before)
    }

    /// Calls `callable` with these arguments.
    pub fn call(&mut self, callable: &str, args: &[&Value]) -> Result<()> {
        self.pickler.begin_call(callable);
        args.iter().try_for_each(|arg| self.value(arg)).map(|()| _ = self.pickler.end_call())
    }

    fn tagged(&mut self, tagged: &Tagged) -> Result<()> {
        match (tagged.tag.as_str(), &tagged.value) {
            (tag, value) if TRANSPARENT.contains(&tag) => self.value(value)?,
            ("object", contents) => self.converted("namespaces and other objects", "their contents", contents)?,
            ("enum", value) => self.converted("enums", "their values", value)?,
            ("enum_member", _) => self.enum_member(tagged)?,
            ("record" | "omegaconf", _) => self.record(tagged)?,
            // Lightning takes a name in the place of its hyperparameters' class for "a dict with attributes".
            ("omegaconf_class", name) => self.value(name)?,
            ("named_tuple", items) => self.converted("named tuples", "tuples", items)?,
            ("code", nothing) => self.converted("functions and classes", "None", nothing)?,
            ("ordered_dict", Value::Dict(entries)) => {
                self.pickler.empty_ordered_dict();
                self.entries(entries)?;
                if let Some(attributes) = tagged.attrs.get("attributes") {
                    self.value(attributes)?;
                    self.pickler.op(BUILD);
                }
            }
            ("counter", counts) => self.call("collections.Counter", &[counts])?,
            ("complex", _) => self.call("complex", &[attr(tagged, "real")?, attr(tagged, "imag")?])?,
            ("frozenset", _) if self.is_hashed => {
                self.converted("frozensets that are keys", "tuples", attr(tagged, "items")?)?
            }
            (tag @ ("set" | "frozenset"), _) => {
                if tag == "frozenset" {
                    self.warn("frozensets", "sets");
                }
                self.pickler.begin_call("set");
                self.hashed(|encoder| encoder.value(attr(tagged, "items")?))?;
                self.pickler.end_call();
            }
            ("int", digits @ Value::Str(spelled)) => match integer::to_bytes(spelled).filter(|bytes| bytes.len() < 256)
            {
                Some(bytes) => _ = self.pickler.long(&bytes),
                None => self.converted("integers of over 2,000 bits", "hexadecimal text", digits)?,
            },
            ("str", Value::Bytes(utf8)) => self.pickler.text(utf8)?,
            ("bytes", data) => self.bytes_of(data).and_then(|data| self.value(&data))?,
            ("bytearray", data) => self.bytes_of(data).and_then(|data| self.call("bytearray", &[&data]))?,
            ("pickle", data) => {
                self.note("torch.load needs weights_only=False, which runs stored code, for the pickled objects");
                self.bytes_of(data).and_then(|data| self.call("_pickle.loads", &[&data]))?
            }
            ("numpy", array) if tagged.attrs.contains_key("dtype") => {
                self.converted("NumPy arrays of text, dates or records", "uint8 tensors of their bytes", array)?;
            }
            ("numpy" | "jax" | "jax_key", array) => self.converted("NumPy and JAX arrays", "tensors", array)?,
            ("numpy_objects", _) => self.converted("arrays of objects", "flat lists", attr(tagged, "items")?)?,
            ("numpy_scalar", Value::None) => self.unshown_scalar(tagged)?,
            ("numpy_scalar", number) => self.converted("NumPy scalars", "Python numbers", number)?,
            ("timedelta", _) => {
                let fields = [attr(tagged, "days")?, attr(tagged, "seconds")?, attr(tagged, "microseconds")?];
                self.converted(
                    "timedeltas",
                    "(days, seconds, microseconds)",
                    &Value::Tuple(fields.map(Value::clone).into()),
                )?;
            }
            ("datetime" | "time", text) if tagged.attrs.len() > 1 => {
                self.converted("times with a zone", "text without it", text)?
            }
            (UNKNOWN, Value::None) => {
                self.converted("objects of unknown classes", "their arguments", attr(tagged, "args")?)?
            }
            (UNKNOWN, contents) => self.converted("objects of unknown classes", "their contents", contents)?,
            (tag, plain) => self.converted(&format!("values of type {tag}"), "plain values", plain)?,
        }
        Ok(())
    }

    /// A NumPy scalar that the tree has no plain value for.
    fn unshown_scalar(&mut self, scalar: &Tagged) -> Result<()> {
        match (attr(scalar, "dtype")?, attr(scalar, "bytes")?) {
            (Value::Str(dtype), Value::Bytes(bytes)) if dtype.starts_with("uint") && bytes.len() <= 8 => {
                self.warn("NumPy scalars", "Python numbers");
                self.pickler.long(&u128::from(little_endian(bytes)).to_le_bytes()[..9]);
                Ok(())
            }
            (_, bytes) => self.converted("NumPy scalars of unusual dtypes", "their bytes", bytes),
        }
    }

    /// Long strings of bytes are stored as tensors, but a pickle must hold them itself.
    fn bytes_of(&self, data: &Value) -> Result<Value> {
        let &Value::Tensor(tensor) = data else { return Ok(data.clone()) };
        let size = self.input.state.tensors[tensor].size();
        limits::PICKLE_SIZE.check(size)?;
        let mut bytes = zeroed(size)?;
        (self.input.read)(vec![Target { tensor, offset: 0, bytes: &mut bytes }]).map(|()| Value::Bytes(bytes))
    }

    pub fn converted(&mut self, what: &str, into: &str, value: &Value) -> Result<()> {
        self.warn(what, into);
        self.value(value)
    }

    pub fn warn(&mut self, what: &str, into: &str) {
        self.note(&format!("torch.load refuses {what}, so these are written as {into}"));
    }

    pub fn note(&mut self, warning: &str) {
        self.warnings.add(warning, &self.steps.join("/"));
    }
}

pub(super) fn attr<'t>(tagged: &'t Tagged, name: &str) -> Result<&'t Value> {
    tagged.attrs.get(name).ok_or_else(|| malformed(tagged))
}

pub(super) fn malformed(tagged: &Tagged) -> Error {
    Error::invalid(format!("a value of type {} is malformed", tagged.tag))
}
