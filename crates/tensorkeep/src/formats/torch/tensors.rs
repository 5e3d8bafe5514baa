//! torch's own objects in a pickle: tensors of every layout, storages, dtypes, sizes and devices.

use std::cmp::Reverse;

use super::storage::{QSCHEMES, Reference, held_as};
use super::tree::{Builder, known, legacy_class};
use crate::formats::contents::{Encoding, View, is_row_major};
use crate::formats::nodes::{integers, placeholder, tagged, text};
use crate::formats::pickle::{Node, Object};
use crate::tree::{Dtype, Element, Value};
use crate::util::error::{Error, ErrorKind, Result};

/// The first four arguments of each function that rebuilds a tensor from a storage.
struct Strided<'a> {
    storage: Reference<'a>,
    first: u64,
    shape: Vec<u64>,
    strides: Vec<u64>,
}

impl<'a> Strided<'a> {
    fn new(args: &[Node<'a>]) -> Result<Self> {
        let parse = || {
            let [storage, first, shape, strides, ..] = *args else { return None };
            let (storage, first) = (Reference::of(storage)?, first.natural()?);
            Some(Self { storage, first, shape: shape.naturals()?, strides: strides.naturals()? })
        };
        parse().ok_or_else(|| Error::damaged("a tensor's storage, offset, shape or strides are malformed"))
    }

    /// The order of the dimensions in memory, if that is all that keeps it from being contiguous.
    fn dim_order(&self) -> Option<Vec<u64>> {
        let mut order: Vec<_> = (0..self.shape.len() as u64).collect();
        order.sort_by_key(|&dimension| Reverse(self.strides[dimension as usize]));
        let permuted = |numbers: &[u64]| order.iter().map(|&dimension| numbers[dimension as usize]).collect::<Vec<_>>();
        let is_contiguous = self.shape.contains(&0) || is_row_major(&self.shape, &self.strides);
        (!is_contiguous && is_row_major(&permuted(&self.shape), &permuted(&self.strides))).then_some(order)
    }
}

/// The value of a global that is named and not called.
pub(super) fn constant(global: &str) -> Value {
    match global.strip_prefix("torch.") {
        Some(name) if held_as(name).is_some() => tagged("torch_dtype", text(name), []),
        Some(name) if QSCHEMES.contains(&name) => tagged("torch_qscheme", text(name), []),
        _ => placeholder(global, Vec::new(), Value::None),
    }
}

impl Builder {
    pub fn torch(&mut self, name: &str, args: &[Node]) -> Result<Option<Value>> {
        let name = name.strip_prefix("torch._utils.").or(name.strip_prefix("torch._tensor.")).unwrap_or(name);
        Ok(Some(match (name, args) {
            ("_rebuild_tensor", [_, _, _, _]) => self.dense(args, None, None)?,
            ("_rebuild_tensor_v2", [_, _, _, _, grad, _hooks, bits @ ..]) => {
                flagged(self.dense(args, None, bits.first())?, "requires_grad", known!(grad.truth()))
            }
            ("_rebuild_tensor_v3", [_, _, _, _, grad, _hooks, dtype, bits @ ..]) => {
                let dtype = known!(dtype_of(*dtype));
                flagged(self.dense(args, Some(dtype), bits.first())?, "requires_grad", known!(grad.truth()))
            }
            (
                "_rebuild_parameter" | "_rebuild_parameter_with_state" | "torch.nn.parameter.Parameter",
                [data, grad, rest @ ..],
            ) => {
                if let [_hooks, attributes] = rest {
                    self.note_attributes(*attributes);
                }
                let grad = known!(grad.truth());
                let data = self.value(*data)?;
                let is_tensor = matches!(&data, Value::Tensor(_)) || tag_of(&data).starts_with("torch");
                if is_tensor { flagged(flagged(data, "parameter", true), "requires_grad", grad) } else { data }
            }
            ("_rebuild_from_type" | "_rebuild_from_type_v2", &[rebuild, class, args, state]) => {
                return self.subclass(rebuild, class, args, state);
            }
            (
                "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy",
                &[data, dtype, _, grad],
            ) => {
                let (dtype, grad) = (known!(dtype_of(dtype)), known!(grad.truth()));
                match *self.value(data)?.plain() {
                    Value::Tensor(index) if self.contents.state.tensors[index].dtype() == dtype => {
                        flagged(Value::Tensor(index), "requires_grad", grad)
                    }
                    _ => return Ok(None),
                }
            }
            ("_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor", &[layout, data]) => {
                return self.sparse(layout, data);
            }
            ("_rebuild_qtensor", [_, _, _, _, quantizer, _grad, _hooks]) => return self.quantized(args, *quantizer),
            ("_rebuild_meta_tensor_no_storage", &[dtype, shape, _strides, grad]) => {
                let dtype = constant(known!(dtype_of(dtype).and(dtype.global())));
                let attrs = [("dtype", dtype), ("shape", Value::Tuple(integers(&known!(shape.naturals()))))];
                flagged(tagged("torch_meta", Value::None, attrs), "requires_grad", known!(grad.truth()))
            }
            ("torch.Size", [items]) => {
                let items: Option<_> = known!(items.fields()).iter().map(|item| item.int().map(Value::Int)).collect();
                tagged("torch_size", Value::None, [("items", Value::Tuple(known!(items)))])
            }
            ("torch.device", [kind]) => tagged("torch_device", text(known!(kind.name())), []),
            ("torch.device", [kind, index]) => {
                tagged("torch_device", Value::Str(format!("{}:{}", known!(kind.name()), known!(index.natural()))), [])
            }
            _ => return Ok(None),
        }))
    }

    /// A storage that stands by itself becomes a tensor of one dimension.
    pub fn persistent(&mut self, node: Node) -> Result<Value> {
        if let Some(class) = legacy_class(node) {
            return self.value(class);
        }
        let storage = Reference::of(node).ok_or_else(|| Error::damaged("a reference to a storage is malformed"))?;
        let whole = Strided { storage, first: 0, shape: vec![storage.part.1], strides: vec![1] };
        self.add_view(&whole, storage.dtype, Encoding::default())
    }

    fn dense(&mut self, args: &[Node], dtype: Option<Dtype>, bits: Option<&Node>) -> Result<Value> {
        let strided = Strided::new(args)?;
        let dtype = dtype.unwrap_or(strided.storage.dtype);
        let encoding = bits.map_or(Some(Encoding::default()), |&bits| lazy_signs(bits, dtype)).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "a tensor has flags that change its values in an unknown way")
                .hint("clone the tensor before saving it")
        })?;
        let tensor = self.add_view(&strided, dtype, encoding)?;
        let mut attrs = Vec::from_iter(strided.dim_order().map(|order| ("dim_order", Value::List(integers(&order)))));
        attrs.extend((strided.storage.device != "cpu").then(|| ("device", text(strided.storage.device))));
        Ok(if attrs.is_empty() { tensor } else { tagged("torch", tensor, attrs) })
    }

    fn add_view(&mut self, strided: &Strided, dtype: Dtype, signs: Encoding) -> Result<Value> {
        let Strided { storage, first, shape, strides } = strided;
        let missing = || Error::damaged(format!("the data of storage {:?} is missing", storage.key));
        let blob = *self.storages.blobs.get(storage.key).ok_or_else(missing)?;
        let (claimed, size) = (storage.size(), self.contents.blobs[blob].size);
        if claimed != size {
            return Err(Error::damaged(format!(
                "storage {:?} should have {claimed} bytes and has {size}",
                storage.key
            )));
        }
        let start = storage.part.0.saturating_mul(storage.dtype.size() as u64);
        let offset = first.saturating_mul(dtype.size() as u64).saturating_add(start);
        let encoding = Encoding { big_endian: self.storages.big_endian, ..signs };
        self.tensor_places += 1;
        self.contents.add_tensor(dtype, shape, View { blob, offset, strides: Some(strides.clone()), encoding })
    }

    /// A tensor with Python attributes, which are dropped, or one of a subclass, which becomes a placeholder.
    fn subclass(&mut self, rebuild: Node, class: Node, args: Node, state: Node) -> Result<Option<Value>> {
        // These never nest in a real file, and a chain of them would escape the limit on nesting.
        let rebuild = known!(rebuild.global().filter(|name| !name.contains("_rebuild_from_type")));
        let (class, args) = (known!(class.global()), known!(args.fields()));
        self.spend(class.len())?;
        Ok(Some(match self.torch(rebuild, &args)? {
            Some(tensor) if ["torch.Tensor", "torch.nn.parameter.Buffer"].contains(&class) => {
                self.note_attributes(state);
                tensor
            }
            Some(tensor) => placeholder(class, vec![self.value(state)?], tensor),
            None if rebuild.ends_with("._rebuild_wrapper_subclass") => {
                placeholder(class, Vec::new(), self.value(state)?)
            }
            None => return Ok(None),
        }))
    }

    /// Libraries mark tensors with private attributes, and torch its buffers with `persistent`. Nobody misses those.
    fn note_attributes(&mut self, attributes: Node) {
        let Object::Dict(entries) = attributes.object() else { return };
        let mut names = entries.iter().step_by(2).take(64).filter_map(|&key| attributes.to(key).name());
        if names.any(|name| !name.starts_with('_') && name != "persistent") {
            self.contents.unread.insert("the Python attributes of tensors");
        }
    }

    fn sparse(&mut self, layout: Node, data: Node) -> Result<Option<Value>> {
        let layout = known!(layout.args_of("torch.serialization._get_layout"));
        let layout = known!(layout.first().and_then(|name| name.name()?.strip_prefix("torch.sparse_")));
        let (indices, values, shape, coalesced) = match (layout, &known!(data.fields())[..]) {
            ("coo", &[indices, values, shape, ref coalesced @ ..]) => {
                (vec![indices.id], values, shape, Some(coalesced.first().and_then(|it| it.truth()).unwrap_or(false)))
            }
            ("csr" | "csc" | "bsr" | "bsc", &[compressed, plain, values, shape]) => {
                (vec![compressed.id, plain.id], values, shape, None)
            }
            _ => return Ok(None),
        };
        let mut attrs = vec![("layout", text(layout)), ("shape", Value::Tuple(integers(&known!(shape.naturals()))))];
        attrs.push(("indices", Value::List(self.values(data, &indices)?)));
        attrs.extend(coalesced.map(|coalesced| ("coalesced", Value::Bool(coalesced))));
        Ok(Some(tagged("torch_sparse", self.value(values)?, attrs)))
    }

    fn quantized(&mut self, args: &[Node], quantizer: Node) -> Result<Option<Value>> {
        let mut strided = Strided::new(args)?;
        let torch_dtype = strided.storage.torch_dtype;
        let mut attrs = vec![
            ("dtype", constant(&format!("torch.{torch_dtype}"))),
            ("shape", Value::Tuple(integers(&strided.shape))),
        ];
        let parameters = match known!(quantizer.fields())[..] {
            [_scheme, scale, zero_point] if scale.float().is_some() => vec![scale, zero_point],
            [_scheme, scales, zero_points, axis] if scales.call().is_some() => vec![scales, zero_points, axis],
            _ => return Ok(None),
        };
        for (name, parameter) in ["scale", "zero_point", "axis"].into_iter().zip(parameters) {
            attrs.push((name, self.value(parameter)?));
        }
        // Packed integers are held as their bytes in a row, which only a whole storage can be.
        if torch_dtype.contains('x') {
            known!((strided.first == 0 && is_row_major(&strided.shape, &strided.strides)).then_some(()));
            let count = known!(strided.shape.iter().copied().try_fold(1, u64::checked_mul));
            (strided.shape, strided.strides) =
                (vec![count.div_ceil(if torch_dtype == "quint4x2" { 2 } else { 4 })], vec![1]);
        }
        Ok(Some(tagged("torch_quantized", self.add_view(&strided, strided.storage.dtype, Encoding::default())?, attrs)))
    }
}

fn dtype_of(node: Node) -> Option<Dtype> {
    Dtype::named(node.global()?.strip_prefix("torch.")?).ok()
}

/// torch saves a conjugate or negative view as its base and a flag.
fn lazy_signs(bits: Node, dtype: Dtype) -> Option<Encoding> {
    let mut encoding = Encoding::default();
    let Object::Dict(entries) = bits.object() else { return bits.is_none().then_some(encoding) };
    // Narrower floats have no sign, or take a negative zero for NaN.
    let has_sign_bit = matches!(dtype.element, Element::Float { width: 2.., .. });
    // torch sets a flag that is named, whatever its value.
    for &[flag, _] in Some(entries).filter(|entries| entries.len() <= 4)?.as_chunks().0 {
        match bits.to(flag).name()? {
            "neg" if has_sign_bit => encoding.negated = true,
            "conj" if dtype.name().contains("complex") => encoding.conjugated = true,
            _ => return None,
        }
    }
    Some(encoding)
}

fn tag_of(value: &Value) -> &str {
    if let Value::Tagged(tagged) = value { &tagged.tag } else { "" }
}

fn flagged(tensor: Value, flag: &str, is_set: bool) -> Value {
    match tensor {
        _ if !is_set => tensor,
        Value::Tagged(mut tagged) if tagged.tag == "torch" => {
            tagged.attrs.insert(flag.into(), Value::Bool(true));
            Value::Tagged(tagged)
        }
        _ => tagged("torch", tensor, [(flag, Value::Bool(true))]),
    }
}
