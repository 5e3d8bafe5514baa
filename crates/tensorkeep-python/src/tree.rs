//! Trees, to and from Python: plain built-in values, with [`Tagged`] and [`Slot`] for the rest.

use std::collections::BTreeMap;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use tensorkeep::{Details, Dtype, Error, ErrorKind, Id, MAX_DEPTH, Metrics, State, Tensor, Value};

use crate::call::exception;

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
pub struct StateParts<'py>(Bound<'py, PyAny>, Bound<'py, PyAny>, Vec<(String, Vec<u64>)>);

impl StateParts<'_> {
    pub fn into_state(self) -> PyResult<State> {
        let tensor = |(dtype, shape): (String, _)| Tensor::new(Dtype::named(&dtype)?, shape);
        let tensors = self.2.into_iter().map(tensor).collect::<Result<_, _>>().map_err(exception)?;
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

fn from_python(node: &Bound<PyAny>, depth: usize) -> PyResult<Value> {
    if depth > MAX_DEPTH {
        return Err(exception(Error::new(ErrorKind::Unsupported, format!("values nest more than {MAX_DEPTH} deep"))));
    }
    let child = |child: Bound<PyAny>| from_python(&child, depth + 1);
    Ok(if node.is_none() {
        Value::None
    } else if let Ok(slot) = node.cast_exact::<Slot>() {
        Value::Tensor(slot.get().index)
    } else if let Ok(text) = node.cast_exact::<PyString>() {
        Value::Str(text.to_str()?.into())
    } else if let Ok(truth) = node.cast_exact::<PyBool>() {
        Value::Bool(truth.is_true())
    } else if node.is_exact_instance_of::<PyInt>() {
        Value::Int(node.extract()?)
    } else if let Ok(number) = node.cast_exact::<PyFloat>() {
        Value::Float(number.value())
    } else if let Ok(bytes) = node.cast_exact::<PyBytes>() {
        Value::Bytes(bytes.as_bytes().into())
    } else if let Ok(items) = node.cast_exact::<PyList>() {
        Value::List(items.iter().map(child).collect::<PyResult<_>>()?)
    } else if let Ok(items) = node.cast_exact::<PyTuple>() {
        Value::Tuple(items.iter().map(child).collect::<PyResult<_>>()?)
    } else if let Ok(entries) = node.cast_exact::<PyDict>() {
        Value::Dict(entries.iter().map(|(key, value)| Ok((child(key)?, child(value)?))).collect::<PyResult<_>>()?)
    } else {
        let Tagged { tag, value, attrs } = node.cast_exact::<Tagged>()?.get();
        let attrs = attrs.bind(node.py()).iter().map(|(name, value)| Ok((name.extract()?, child(value)?)));
        let attrs = attrs.collect::<PyResult<BTreeMap<_, _>>>()?;
        Value::Tagged(Box::new(tensorkeep::Tagged {
            tag: tag.clone(),
            value: child(value.bind(node.py()).clone())?,
            attrs,
        }))
    })
}

pub fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    let all = |items: &[Value]| items.iter().map(|item| to_python(py, item)).collect::<PyResult<Vec<_>>>();
    match value {
        Value::None => Ok(py.None().into_bound(py)),
        Value::Bool(truth) => truth.into_bound_py_any(py),
        Value::Int(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Str(text) => text.into_bound_py_any(py),
        Value::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Value::List(items) => all(items)?.into_bound_py_any(py),
        Value::Tuple(items) => Ok(PyTuple::new(py, all(items)?)?.into_any()),
        Value::Dict(entries) => {
            let dict = PyDict::new(py);
            entries.iter().try_for_each(|(key, value)| dict.set_item(to_python(py, key)?, to_python(py, value)?))?;
            Ok(dict.into_any())
        }
        Value::Tensor(index) => Slot { index: *index }.into_bound_py_any(py),
        Value::Tagged(tagged) => {
            let attrs = PyDict::new(py);
            tagged.attrs.iter().try_for_each(|(name, value)| attrs.set_item(name, to_python(py, value)?))?;
            let value = to_python(py, &tagged.value)?.unbind();
            Tagged { tag: tagged.tag.clone(), value, attrs: attrs.unbind() }.into_bound_py_any(py)
        }
    }
}
