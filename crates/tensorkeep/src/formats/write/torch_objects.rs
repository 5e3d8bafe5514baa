//! Pickles values that have a class of their own: records, configs, enums and tensor subclasses.

use super::refusal;
use super::torch_values::{Encoder, attr, malformed};
use crate::formats::pickle::opcodes::*;
use crate::tree::{Tagged, Value};
use crate::util::error::Result;

/// An attribute of one of these names would hide the dict's method.
const DICT_METHODS: [&str; 12] = [
    "clear",
    "copy",
    "fromkeys",
    "get",
    "items",
    "keys",
    "move_to_end",
    "pop",
    "popitem",
    "setdefault",
    "update",
    "values",
];

impl Encoder<'_> {
    /// A dataclass, a namespace or an OmegaConf config.
    pub fn record(&mut self, tagged: &Tagged) -> Result<()> {
        if self.is_in_subclass && tagged.tag == "record" {
            self.class(tagged)?;
            self.pickler.op(MARK).op(TUPLE).op(NEWOBJ);
            self.value(&tagged.value)?;
            self.pickler.op(BUILD);
            return Ok(());
        }
        self.warn("dataclasses, namespaces and configs", "dicts whose entries are attributes too");
        let before = std::mem::replace(&mut self.is_in_config, tagged.tag == "omegaconf");
        let written = match &tagged.value {
            Value::Dict(entries) if !self.is_hashed => self.dict_with_attributes(entries),
            other => self.value(other),
        };
        self.is_in_config = before;
        written
    }

    /// An `OrderedDict` is the one class that `torch.load` accepts and that can have attributes.
    pub fn dict_with_attributes(&mut self, entries: &[(Value, Value)]) -> Result<()> {
        self.pickler.empty_ordered_dict().op(MARK);
        let mut attributes = Vec::new();
        for (key, value) in entries {
            self.hashed(|encoder| encoder.value(key))?;
            self.child(key.path_step(), value)?;
            if matches!(key, Value::Str(name) if !name.starts_with("__") && !DICT_METHODS.contains(&name.as_str())) {
                attributes.push((key, self.pickler.remember()));
            }
        }
        self.pickler.op(SETITEMS).op(EMPTY_DICT).op(MARK);
        for (key, memo) in attributes {
            self.value(key)?;
            self.pickler.recall(memo);
        }
        self.pickler.op(SETITEMS).op(BUILD);
        Ok(())
    }

    pub fn enum_member(&mut self, tagged: &Tagged) -> Result<()> {
        if !self.is_in_subclass {
            return self.converted("enums", "their values", &tagged.value);
        }
        self.class(tagged)?;
        self.value(&Value::Tuple(vec![tagged.value.clone()]))?;
        self.pickler.op(REDUCE);
        Ok(())
    }

    /// A tensor subclass that consists of other tensors, as `torch.save` writes it. Its parts alone would mislead.
    pub fn wrapper_subclass(&mut self, tagged: &Tagged) -> Result<()> {
        self.note("torch.load takes these tensor subclasses only if their library is imported and has allowed them");
        self.pickler.begin_call("torch._tensor._rebuild_from_type_v2").global("torch._utils._rebuild_wrapper_subclass");
        self.class(tagged)?;
        self.pickler.op(MARK);
        self.class(tagged)?;
        for name in ["dtype", "shape", "strides"] {
            self.value(attr(tagged, name)?)?;
        }
        self.pickler.int(0).begin_call("torch.serialization._get_layout").name("torch.strided").end_call();
        self.pickler.begin_call("torch.device").name("cpu").end_call().bool(false).op(TUPLE);
        let before = std::mem::replace(&mut self.is_in_subclass, true);
        self.value(&tagged.value)?;
        self.is_in_subclass = before;
        self.pickler.end_call();
        Ok(())
    }

    fn class(&mut self, tagged: &Tagged) -> Result<()> {
        let Value::Str(class) = attr(tagged, "class")? else { return Err(malformed(tagged)) };
        // The name becomes an instruction, so it must be no more than a name.
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        match class.split_once(':') {
            Some((module, name)) if module.split('.').all(is_name) && is_name(name) => {
                self.pickler.global(&format!("{module}.{name}"));
                Ok(())
            }
            _ => {
                Err(refusal(format!("a .pt file cannot name the class {class:?}, which is not at the top of a module"))
                    .hint("pick a key without it"))
            }
        }
    }
}
