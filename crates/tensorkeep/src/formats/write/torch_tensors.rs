//! Pickles torch's own objects: tensors of every layout, dtypes, sizes and devices.

use super::torch_values::{Encoder, attr, malformed};
use crate::formats::contents::row_major_strides;
use crate::formats::numpy::descr::shape_of;
use crate::formats::pickle::opcodes::*;
use crate::formats::torch::storage::{CLASSES, QSCHEMES, held_as};
use crate::tree::{Tagged, Value};
use crate::util::error::Result;

/// Dtypes of `ml_dtypes` that torch lacks. Each takes one byte.
const FOREIGN: [&str; 6] =
    ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"];

impl Encoder<'_> {
    pub fn torch(&mut self, tagged: &Tagged) -> Result<()> {
        let is_set = |flag| tagged.attrs.get(flag) == Some(&Value::Bool(true));
        let shape = || shape_of(attr(tagged, "shape")?).ok_or_else(|| malformed(tagged));
        match (tagged.tag.as_str(), &tagged.value) {
            ("torch", data) if is_set("parameter") && !is_nested(data) => {
                self.pickler.begin_call("torch._utils._rebuild_parameter");
                self.value(data)?;
                self.pickler.bool(is_set("requires_grad")).empty_ordered_dict().end_call();
            }
            ("torch", Value::Tensor(tensor)) => self.dense(*tensor, is_set("requires_grad")),
            ("torch", data) => self.value(data)?,
            ("torch_wrapper", _) => self.wrapper_subclass(tagged)?,
            ("torch_subclass", data) => self.converted("tensor subclasses", "plain tensors", data)?,
            ("torch_sparse", _) => self.sparse(tagged, &shape()?)?,
            ("torch_quantized", _) => self.quantized(tagged, &shape()?)?,
            ("torch_meta", _) => {
                self.pickler.begin_call("torch._utils._rebuild_meta_tensor_no_storage");
                self.value(attr(tagged, "dtype")?)?;
                self.pickler.naturals(&shape()?).naturals(&row_major_strides(&shape()?)).bool(false).end_call();
            }
            ("torch_nested", _) => self.converted("nested tensors", "lists of tensors", attr(tagged, "items")?)?,
            ("torch_size", _) => self.call("torch.Size", &[attr(tagged, "items")?])?,
            ("torch_device", device) => self.call("torch.device", &[device])?,
            // The name becomes an instruction, so it must not be able to name anything else.
            ("torch_dtype", Value::Str(name)) if held_as(name).is_some() => {
                _ = self.pickler.global(&format!("torch.{name}"))
            }
            ("torch_qscheme", Value::Str(name)) if QSCHEMES.contains(&name.as_str()) => {
                self.pickler.global(&format!("torch.{name}"));
            }
            (tag, plain) => self.converted(&format!("values of type {tag}"), "plain values", plain)?,
        }
        Ok(())
    }

    pub fn dense(&mut self, index: usize, requires_grad: bool) {
        let tensor = &self.input.state.tensors[index];
        let mut dtype = tensor.dtype().name();
        if FOREIGN.contains(&dtype) {
            self.warn(&format!("the dtype {dtype}"), "uint8 tensors of their bits");
            dtype = "uint8";
        }
        let class = class_of(dtype);
        self.pickler.begin_call(&format!("torch._utils._rebuild_tensor_v{}", if class.is_some() { 2 } else { 3 }));
        self.view(index, class, tensor.shape());
        self.pickler.bool(requires_grad).empty_ordered_dict();
        if class.is_none() {
            self.pickler.global(&format!("torch.{dtype}"));
        }
        self.pickler.end_call();
    }

    /// The storage of a tensor, then its offset, shape and strides.
    fn view(&mut self, index: usize, class: Option<&str>, shape: &[u64]) {
        let key = *self.keys.entry(index).or_insert_with(|| {
            self.storages.push(index);
            self.storages.len() - 1
        });
        let tensor = &self.input.state.tensors[index];
        let (class, count) = match class {
            Some(class) => (format!("torch.{class}"), tensor.size() / tensor.dtype().size() as u64),
            None => ("torch.storage.UntypedStorage".to_owned(), tensor.size()),
        };
        self.pickler.op(MARK).name("storage").global(&class).name(&key.to_string()).name("cpu").int(count as i64);
        self.pickler.op(TUPLE).op(BINPERSID).int(0).naturals(shape).naturals(&row_major_strides(shape));
    }

    fn sparse(&mut self, tagged: &Tagged, shape: &[u64]) -> Result<()> {
        let (Value::Str(layout), Value::List(indices)) = (attr(tagged, "layout")?, attr(tagged, "indices")?.plain())
        else {
            return Err(malformed(tagged));
        };
        self.pickler.begin_call("torch._utils._rebuild_sparse_tensor");
        self.call("torch.serialization._get_layout", &[&Value::Str(format!("torch.sparse_{layout}"))])?;
        self.pickler.op(MARK);
        indices.iter().chain([&tagged.value]).try_for_each(|part| self.value(part))?;
        self.pickler.begin_call("torch.Size").naturals(shape).end_call();
        tagged.attrs.get("coalesced").map(|coalesced| self.value(coalesced)).transpose()?;
        self.pickler.op(TUPLE).end_call();
        Ok(())
    }

    fn quantized(&mut self, tagged: &Tagged, shape: &[u64]) -> Result<()> {
        let (&Value::Tensor(integers), Value::Str(dtype)) = (tagged.value.plain(), attr(tagged, "dtype")?.plain())
        else {
            return Err(malformed(tagged));
        };
        self.pickler.begin_call("torch._utils._rebuild_qtensor");
        self.view(integers, Some(class_of(dtype).ok_or_else(|| malformed(tagged))?), shape);
        let axis = tagged.attrs.get("axis");
        self.pickler.op(MARK).global(if axis.is_some() {
            "torch.per_channel_affine"
        } else {
            "torch.per_tensor_affine"
        });
        [attr(tagged, "scale")?, attr(tagged, "zero_point")?]
            .into_iter()
            .chain(axis)
            .try_for_each(|part| self.value(part))?;
        self.pickler.op(TUPLE).bool(false).empty_ordered_dict().end_call();
        Ok(())
    }
}

fn class_of(torch_dtype: &str) -> Option<&'static str> {
    CLASSES.iter().find(|(_, dtype)| *dtype == torch_dtype).map(|(class, _)| *class)
}

fn is_nested(value: &Value) -> bool {
    matches!(value, Value::Tagged(tagged) if tagged.tag == "torch_nested" || is_nested(&tagged.value))
}
