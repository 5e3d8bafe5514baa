//! Trees, to and from Python: plain built-in values, with [`Tagged`] and [`Slot`] for the rest.

use std::collections::BTreeMap;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use tensorkeep::{Details, Dtype, Error, ErrorKind, Id, MAX_DEPTH, Metrics, PER_RANK, State, Tensor, Value, headroom};

use crate::call::exception;

/// About how many bytes of memory each takes, in Rust or in Python.
const PER_VALUE: usize = 64;
const PER_TAGGED: usize = 1024;
pub const PER_TENSOR: usize = 256;

/// Stands for the tensor at this index.
#[pyclass(frozen, get_all, module = "tensorkeep._engine")]
pub struct Slot {
    index: usize,
}

#[pymethods]
impl Slot {
    #[new]
    fn new(index: usize) -> Self {
        Self { index }
    }
}

/// A value of a type that the engine does not know.
#[pyclass(frozen, get_all, module = "tensorkeep._engine")]
pub struct Tagged {
    tag: String,
    value: Py<PyAny>,
    attrs: Py<PyDict>,
}

#[pymethods]
impl Tagged {
    #[new]
    #[pyo3(signature = (tag, value, attrs = None))]
    fn new(py: Python, tag: String, value: Py<PyAny>, attrs: Option<Py<PyDict>>) -> Self {
        Self { tag, value, attrs: attrs.unwrap_or_else(|| PyDict::new(py).unbind()) }
    }
}

/// A tree, the tree for resuming, and the dtype and shape of each tensor.
#[derive(FromPyObject)]
pub struct StateParts<'py>(Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>);

impl StateParts<'_> {
    pub fn into_state(self) -> PyResult<State> {
        let tensor = |(dtype, shape): (String, _)| Tensor::new(Dtype::named(&dtype)?, shape);
        count(self.2.len()? * PER_TENSOR)?;
        let tensors: Vec<(String, Vec<u64>)> = self.2.extract()?;
        let tensors = tensors.into_iter().map(tensor).collect::<Result<_, _>>().map_err(exception)?;
        Ok(State { tree: from_python(&self.0, 0)?, resume: from_python(&self.1, 0)?, tensors })
    }
}

/// Step, name, metrics, parents and framework.
#[derive(FromPyObject, IntoPyObject)]
pub struct DetailParts(Option<u64>, Option<String>, Metrics, Vec<String>, Option<String>);

impl From<DetailParts> for Details {
    fn from(DetailParts(step, name, metrics, parents, framework): DetailParts) -> Self {
        Self { step, name, metrics, parents: parents.iter().filter_map(|id| Id::parse(id)).collect(), framework }
    }
}

impl From<Details> for DetailParts {
    fn from(Details { step, name, metrics, parents, framework }: Details) -> Self {
        Self(step, name, metrics, parents.iter().map(Id::to_string).collect(), framework)
    }
}

/// Fails unless there is memory for `bytes` more. Where there is none, Rust would abort and PyO3 would panic.
pub fn count(bytes: usize) -> PyResult<()> {
    headroom::count(bytes).map_err(exception)
}

fn collect<T>(items: impl ExactSizeIterator<Item = PyResult<T>>) -> PyResult<Vec<T>> {
    let mut all = Vec::new();
    headroom::reserve(&mut all, items.len()).map_err(exception)?;
    for item in items {
        all.push(item?);
    }
    Ok(all)
}

fn from_python(node: &Bound<PyAny>, depth: usize) -> PyResult<Value> {
    if depth > MAX_DEPTH {
        let error = Error::new(ErrorKind::Unsupported, format!("values nest more than {MAX_DEPTH} deep"));
        return Err(exception(
            error.hint("flatten them; an object, an OrderedDict or a shared container counts twice"),
        ));
    }
    let child = |child: Bound<PyAny>| from_python(&child, depth + 1);
    Ok(if node.is_none() {
        Value::None
    } else if let Ok(slot) = node.cast_exact::<Slot>() {
        Value::Tensor(slot.get().index)
    } else if let Ok(text) = node.cast_exact::<PyString>() {
        let text = text.to_str()?;
        count(PER_VALUE + text.len())?;
        Value::Str(text.into())
    } else if let Ok(truth) = node.cast_exact::<PyBool>() {
        Value::Bool(truth.is_true())
    } else if node.is_exact_instance_of::<PyInt>() {
        Value::Int(node.extract()?)
    } else if let Ok(number) = node.cast_exact::<PyFloat>() {
        Value::Float(number.value())
    } else if let Ok(bytes) = node.cast_exact::<PyBytes>() {
        count(PER_VALUE + bytes.as_bytes().len())?;
        Value::Bytes(bytes.as_bytes().into())
    } else if let Ok(items) = node.cast_exact::<PyList>() {
        Value::List(collect(items.iter().map(child))?)
    } else if let Ok(items) = node.cast_exact::<PyTuple>() {
        Value::Tuple(collect(items.iter().map(child))?)
    } else if let Ok(entries) = node.cast_exact::<PyDict>() {
        Value::Dict(collect(entries.iter().map(|(key, value)| Ok((child(key)?, child(value)?))))?)
    } else {
        let Tagged { tag, value, attrs } = node.cast_exact::<Tagged>()?.get();
        count(PER_TAGGED)?;
        let attrs = attrs.bind(node.py()).iter().map(|(name, value)| Ok((name.extract()?, child(value)?)));
        let attrs = attrs.collect::<PyResult<BTreeMap<_, _>>>()?;
        Value::Tagged(Box::new(tensorkeep::Tagged {
            tag: tag.clone(),
            value: child(value.bind(node.py()).clone())?,
            attrs,
        }))
    })
}

/// With a `rank`, the value is as that rank had it.
pub fn to_python<'py>(py: Python<'py>, value: &Value, rank: Option<usize>) -> PyResult<Bound<'py, PyAny>> {
    let child = |child: &Value| to_python(py, child, rank);
    let all = |items: &[Value]| {
        let all = collect(items.iter().map(child))?;
        count(size_of_val(&all[..])).map(|()| all)
    };
    count(match value {
        Value::Str(text) => PER_VALUE + text.len(),
        Value::Bytes(bytes) => PER_VALUE + bytes.len(),
        Value::Tagged(_) => PER_TAGGED,
        _ => PER_VALUE,
    })?;
    match value {
        Value::None => Ok(py.None().into_bound(py)),
        Value::Bool(truth) => truth.into_bound_py_any(py),
        Value::Int(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Str(text) => Ok(PyString::from_bytes(py, text.as_bytes())?.into_any()),
        Value::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Value::List(items) => all(items)?.into_bound_py_any(py),
        Value::Tuple(items) => Ok(PyTuple::new(py, all(items)?)?.into_any()),
        Value::Dict(entries) => {
            let dict = PyDict::new(py);
            entries.iter().try_for_each(|(key, value)| dict.set_item(child(key)?, child(value)?))?;
            Ok(dict.into_any())
        }
        Value::Tensor(index) => Slot { index: *index }.into_bound_py_any(py),
        Value::Tagged(tagged) => {
            if let Some(rank) = rank.filter(|_| tagged.tag == PER_RANK) {
                return to_python(py, &value.of_rank(rank), None);
            }
            let attrs = PyDict::new(py);
            tagged.attrs.iter().try_for_each(|(name, value)| attrs.set_item(name, child(value)?))?;
            let value = child(&tagged.value)?.unbind();
            Tagged { tag: tagged.tag.clone(), value, attrs: attrs.unbind() }.into_bound_py_any(py)
        }
    }
}
