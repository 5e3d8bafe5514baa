//! Flattens a tree for the formats that hold only named tensors.

use std::collections::HashMap;

use super::{Warnings, refusal};
use crate::tree::Value;
use crate::util::error::Result;

/// Tags of tensors that consist of more than their plain value, which alone would mislead.
const COMPOSITE: [&str; 4] = ["torch_sparse", "torch_quantized", "torch_nested", "torch_wrapper"];

/// Tags whose tensor is a string of bytes to the user.
const BULK_BYTES: [&str; 3] = ["bytes", "bytearray", "pickle"];

pub(super) struct Named<'a> {
    pub name: String,
    pub tensor: usize,
    /// The stored form of a NumPy dtype that the engine lacks. The tensor's last dimension is then each element's bytes.
    pub descr: Option<&'a Value>,
}

struct Flattener<'a, 'w> {
    suffix: &'static str,
    warnings: &'w mut Warnings,
    named: Vec<Named<'a>>,
    paths: HashMap<String, String>,
}

/// Every tensor under each of its names, which are its paths joined with dots.
pub(super) fn flatten<'a>(tree: &'a Value, suffix: &'static str, warnings: &mut Warnings) -> Result<Vec<Named<'a>>> {
    let mut flattener = Flattener { suffix, warnings, named: Vec::new(), paths: HashMap::new() };
    flattener.visit(tree, &mut Vec::new())?;
    Ok(flattener.named)
}

impl<'a> Flattener<'a, '_> {
    fn visit(&mut self, mut value: &'a Value, steps: &mut Vec<String>) -> Result<()> {
        let (suffix, path, mut descr) = (self.suffix, steps.join("/"), None);
        while let Value::Tagged(tagged) = value {
            let tag = tagged.tag.as_str();
            if COMPOSITE.contains(&tag) {
                let kind = tag.trim_start_matches("torch_");
                return Err(refusal(format!("{path:?} is a {kind} tensor, which {suffix} cannot hold"))
                    .hint("export to .pt, or pick a key without it"));
            }
            if BULK_BYTES.contains(&tag) {
                break;
            }
            if let ("numpy", Some(dtype)) = (tag, tagged.attrs.get("dtype")) {
                descr = Some(dtype);
            }
            // A DeepSpeed engine's own state is no part of its module's weights.
            let mut attrs = tagged.attrs.iter().filter(|(name, _)| (tag, name.as_str()) != ("state", "deepspeed"));
            if attrs.any(|(_, attr)| !attr.tensors().is_empty()) {
                self.warnings.add(&format!("{suffix} has no names for the tensors in the attributes of"), &path);
            }
            value = &tagged.value;
        }
        match value {
            Value::Tensor(tensor) => {
                let name = if steps.is_empty() { "tensor".to_owned() } else { steps.join(".") };
                if let Some(other) = self.paths.insert(name.clone(), path.clone()) {
                    return Err(refusal(format!("{other:?} and {path:?} would both be named {name:?} in {suffix}"))
                        .hint("export to .pt, or pick a key that holds only one of them"));
                }
                self.named.push(Named { name, tensor: *tensor, descr });
            }
            Value::Dict(_) | Value::List(_) | Value::Tuple(_) if !value.tensors().is_empty() || steps.is_empty() => {
                for (step, child) in value.children() {
                    steps.push(step);
                    self.visit(child, steps)?;
                    steps.pop();
                }
            }
            _ => self.warnings.add(&format!("{suffix} holds only tensors, so these are left out"), &path),
        }
        Ok(())
    }
}
