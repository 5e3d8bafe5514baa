//! NumPy's arrays, scalars and dtypes in a pickle.

use super::tree::{Builder, known};
use crate::formats::bytes::little_endian;
use crate::formats::contents::{Blob, Location};
use crate::formats::limits;
use crate::formats::nodes::{integers, tagged, text};
use crate::formats::numpy::descr::{Descr, strides_in_order};
use crate::formats::pickle::{Node, Object};
use crate::tree::{Dtype, Element, Value};
use crate::util::error::{Error, Result};

/// About how much memory a field of a record takes to describe.
const FIELD_COST: usize = 256;

impl Builder {
    pub fn numpy(&mut self, name: &str, args: &[Node], node: Node) -> Result<Option<Value>> {
        match (name.strip_prefix("numpy._core.").unwrap_or(name), args) {
            ("multiarray._reconstruct", [class, ..])
                if matches!(class.global(), Some("numpy.ndarray" | "numpy.memmap")) =>
            {
                let [_version, shape, dtype, is_fortran, data] = known!(state_of(node))[..] else { return Ok(None) };
                let shape = known!(shape.naturals());
                self.array(data, dtype, &shape, strides_in_order(&shape, known!(is_fortran.truth())))
            }
            ("numeric._frombuffer", &[data, dtype, shape, order, ref axes @ ..]) => {
                let shape = known!(shape.naturals());
                let strides = strides_in_order(&shape, order.name() == Some("F"));
                let Some(axes) = axes.first().filter(|axes| !axes.is_none()) else {
                    return self.array(data, dtype, &shape, strides);
                };
                let axes = known!(axes.naturals());
                let permuted = |numbers: &[u64]| axes.iter().map(|&axis| numbers.get(axis as usize).copied()).collect();
                let (shape, strides): (Option<Vec<_>>, _) = (permuted(&shape), permuted(&strides));
                self.array(data, dtype, &known!(shape), known!(strides))
            }
            ("multiarray.scalar", &[dtype, data]) => {
                let (descr, data) = (known!(self.descr(dtype)?), known!(data.bytes()));
                self.spend(data.len()).map(|()| scalar(descr, data.into_owned()))
            }
            ("numpy.dtype", _) => Ok(match known!(self.descr(node)?) {
                Descr::Number { dtype, big_endian: false } => Some(dtype_value(text(dtype.name()))),
                Descr::Opaque { stored, .. } => Some(dtype_value(stored)),
                _ => None,
            }),
            _ => Ok(None),
        }
    }

    fn array(&mut self, data: Node, dtype: Node, shape: &[u64], strides: Vec<u64>) -> Result<Option<Value>> {
        let descr = known!(self.descr(dtype)?.filter(|descr| descr.size().is_some()));
        let blob = match self.inline_blobs.get(&data.id) {
            Some(&blob) => blob,
            None => {
                let bytes = known!(data.bytes()).into_owned();
                self.spend(bytes.len())?;
                let (name, size) = ("a NumPy array".to_owned(), bytes.len() as u64);
                let blob = self.contents.add_blob(Blob {
                    name,
                    location: Location::Memory(bytes),
                    size,
                    header: 0,
                    crc: None,
                });
                *self.inline_blobs.entry(data.id).or_insert(blob)
            }
        };
        let size = self.contents.blobs[blob].size;
        if descr.array_size(shape) != Some(size) {
            return Err(Error::damaged(format!("the {size} bytes of a NumPy array do not fit its shape {shape:?}")));
        }
        self.tensor_places += 1;
        descr.add_array(&mut self.contents, blob, shape, strides).map(Some)
    }

    fn descr(&mut self, dtype: Node) -> Result<Option<Descr>> {
        let class = known!(dtype.args_of("numpy.dtype")).first().and_then(|class| class.global());
        if let Some(name) = class.and_then(|class| class.strip_prefix("ml_dtypes.")) {
            let big_endian = known!(state_of(dtype)).get(1).and_then(|order| order.name()) == Some(">");
            return Ok(Dtype::named(name).ok().map(|dtype| Descr::Number { dtype, big_endian }));
        }
        Ok(Descr::new(&known!(self.header_descr(dtype, 0)?)))
    }

    /// A pickled dtype as an `.npy` header would describe it.
    fn header_descr(&mut self, dtype: Node, depth: u64) -> Result<Option<Value>> {
        limits::NPY_NESTING.check(depth)?;
        let code = known!(dtype.args_of("numpy.dtype").and_then(|args| args.first()?.name()));
        self.spend(FIELD_COST + code.len())?;
        let [_version, order, subarray, names, fields, size, _alignment, _flags, ref extra @ ..] =
            known!(state_of(dtype))[..]
        else {
            return Ok(None);
        };
        let order = known!(order.name().filter(|order| order.len() == 1 && subarray.is_none()));
        match fields.object() {
            Object::Dict(fields) => self.record(names, fields, known!(size.natural()), depth),
            _ if ["M8", "m8"].contains(&code) => Ok(extra
                .first()
                .and_then(|&extra| time_unit(extra))
                .map(|unit| Value::Str(format!("{order}{code}{unit}")))),
            _ => Ok(Some(Value::Str(format!("{order}{code}")))),
        }
    }

    /// Only fields that lie in the order of their names can be described, with nameless ones for the gaps.
    fn record(&mut self, names: Node, fields: &[u32], size: u64, depth: u64) -> Result<Option<Value>> {
        let gap = |bytes: u64| (bytes > 0).then(|| Value::Tuple(vec![text(""), Value::Str(format!("|V{bytes}"))]));
        let (mut described, mut end) = (Vec::new(), 0);
        let listed = known!(names.items().filter(|listed| 2 * listed.len() == fields.len()));
        for (&name, &[key, field]) in listed.iter().zip(fields.as_chunks().0) {
            let name = known!(names.to(name).name().filter(|&name| names.to(key).name() == Some(name)));
            self.spend(name.len())?;
            let [dtype, offset] = known!(names.to(field).fields())[..] else { return Ok(None) };
            let (dtype, shape) = match state_of(dtype).and_then(|state| state.get(2)?.fields()).as_deref() {
                Some(&[base, shape]) => (base, Some(Value::Tuple(integers(&known!(shape.naturals()))))),
                _ => (dtype, None),
            };
            let field = Value::Tuple(
                [text(name), known!(self.header_descr(dtype, depth + 1)?)].into_iter().chain(shape).collect(),
            );
            let offset = known!(offset.natural());
            described.extend(gap(known!(offset.checked_sub(end))));
            end = offset + known!(Descr::new(&Value::List(vec![field.clone()])).and_then(|descr| descr.size()));
            described.push(field);
        }
        described.extend(gap(known!(size.checked_sub(end))));
        Ok(Some(Value::List(described)))
    }
}

fn state_of(node: Node<'_>) -> Option<Vec<Node<'_>>> {
    node.to(node.call()?.state?).fields()
}

fn time_unit(metadata: Node) -> Option<String> {
    let [unit, count, ..] = metadata.fields()?.get(1)?.fields()?[..] else { return None };
    let unit = String::from_utf8(unit.bytes().filter(|unit| unit.len() < 8)?.into_owned()).ok()?;
    Some(match count.natural()? {
        _ if unit == "generic" => String::new(),
        1 => format!("[{unit}]"),
        count => format!("[{count}{unit}]"),
    })
}

fn dtype_value(stored: Value) -> Value {
    tagged("numpy_dtype", Value::None, [("dtype", stored)])
}

fn scalar(descr: Descr, mut bytes: Vec<u8>) -> Option<Value> {
    descr.size().filter(|&size| size == bytes.len() as u64)?;
    let (dtype, shown) = match descr {
        Descr::Number { dtype, big_endian } => {
            let (Element::Integer { width } | Element::Float { width, .. }) = dtype.element;
            if big_endian {
                bytes.chunks_exact_mut(width.into()).for_each(<[u8]>::reverse);
            }
            (text(dtype.name()), nearest_plain(dtype, &bytes))
        }
        Descr::Opaque { stored, .. } => (stored, Value::None),
        Descr::Objects => return None,
    };
    Some(tagged("numpy_scalar", shown, [("dtype", dtype), ("bytes", Value::Bytes(bytes))]))
}

fn nearest_plain(dtype: Dtype, bytes: &[u8]) -> Value {
    let (bits, unused) = (little_endian(bytes), 64usize.saturating_sub(8 * bytes.len()));
    match dtype.name() {
        "bool" => Value::Bool(bits != 0),
        "int8" | "int16" | "int32" | "int64" => Value::Int((bits << unused) as i64 >> unused),
        "float16" => Value::Float(half_value(bits as u16)),
        "float32" => Value::Float(f32::from_bits(bits as u32).into()),
        "float64" => Value::Float(f64::from_bits(bits)),
        _ => Value::None,
    }
}

fn half_value(bits: u16) -> f64 {
    let (exponent, fraction) = (i32::from(bits >> 10 & 0x1f), f64::from(bits & 0x3ff));
    let magnitude = match exponent {
        0 => fraction * 2f64.powi(-24),
        0x1f if fraction == 0.0 => f64::INFINITY,
        0x1f => f64::NAN,
        _ => (1024.0 + fraction) * 2f64.powi(exponent - 25),
    };
    if bits & 0x8000 == 0 { magnitude } else { -magnitude }
}
