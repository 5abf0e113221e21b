//! Turns Python's requests into the protocol's types, once. A field that these lack is an error.

use std::sync::Arc;

use bytes::Bytes;
use hopfeed_proto::request::Kind;
use hopfeed_proto::{self as proto, Encoded};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use serde_json::{Map, Value, json};

use crate::calls::exception;
use crate::memory::borrow;

/// The arrays of int64 that were found, each with its field's name.
type Arrays = Vec<(String, Bytes)>;

/// An array is set aside, and an empty list is left in its place.
fn to_value(object: &Bound<PyAny>, name: &str, arrays: &mut Arrays) -> PyResult<Value> {
    Ok(if let Ok(text) = object.cast::<PyString>() {
        text.to_str()?.into()
    } else if let Ok(flag) = object.cast::<PyBool>() {
        flag.is_true().into()
    } else if object.is_instance_of::<PyInt>() {
        (object.extract::<i64>().map(Value::from))
            .or_else(|_| object.extract::<u64>().map(Value::from))?
    } else if let Ok(number) = object.cast::<PyFloat>() {
        number.value().into()
    } else if let Ok(fields) = object.cast::<PyDict>() {
        let mut map = Map::new();
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_none()) {
            let name: String = name.extract()?;
            let value = to_value(&value, &name, arrays)?;
            map.insert(name, value);
        }
        map.into()
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        object
            .try_iter()?
            .map(|item| to_value(&item?, "", arrays))
            .collect::<PyResult<_>>()?
    } else {
        let numbers = PyBuffer::<i64>::get(object)?.to_vec(object.py())?;
        arrays.push((name.into(), bytemuck::cast_slice(&numbers).to_vec().into()));
        json!([])
    })
}

/// `around` puts the fields where they belong in the message.
fn parse_within<T: Encoded>(fields: &Bound<PyAny>, around: fn(Value) -> Value) -> PyResult<T> {
    let malformed = |cause: &dyn std::fmt::Display| {
        exception(
            fields.py(),
            "ArgumentError",
            &format!("the request is malformed: {cause}"),
            "",
        )
    };
    let mut arrays = Arrays::new();
    let value = to_value(fields, "", &mut arrays).map_err(|cause| malformed(&cause))?;
    let mut message: T =
        serde_json::from_value(around(value)).map_err(|cause| malformed(&cause))?;
    for (name, bytes) in arrays {
        let field = message.arrays().into_iter().find(|(own, _)| *own == name);
        let (_, field) = field.ok_or_else(|| malformed(&format!("{name} cannot be an array")))?;
        field.fill(bytes).map_err(|cause| malformed(&cause))?;
    }
    Ok(message)
}

pub fn parse<T: Encoded>(fields: &Bound<PyAny>) -> PyResult<T> {
    parse_within(fields, |value| value)
}

#[pyclass(frozen, module = "hopfeed._core")]
pub struct Request(pub Arc<proto::Request>);

#[pymethods]
impl Request {
    #[new]
    fn new(fields: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self(Arc::new(parse(fields)?)))
    }

    fn of_batch(&self, index: u64, seeds: &Bound<PyAny>) -> PyResult<Self> {
        let given: proto::Request =
            parse_within(seeds, |seeds| json!({"sample": {"seeds": seeds}}))?;
        let mut request = (*self.0).clone();
        let (Some(Kind::Sample(sample)), Some(Kind::Sample(given))) =
            (&mut request.kind, given.kind)
        else {
            return Err(exception(
                seeds.py(),
                "ArgumentError",
                "only a `sample` has batches",
                "",
            ));
        };
        (sample.batch_index, sample.seeds) = (index, given.seeds);
        Ok(Self(Arc::new(request)))
    }

    /// Each table is a name and an Arrow stream.
    fn with_new_rows(&self, tables: Vec<(String, Bound<PyAny>)>) -> PyResult<Self> {
        let rows = |(table, arrow)| {
            Ok(proto::NewRows {
                table,
                arrow: borrow(&arrow)?,
            })
        };
        Ok(Self(Arc::new(proto::Request {
            new_rows: tables.into_iter().map(rows).collect::<PyResult<_>>()?,
            ..(*self.0).clone()
        })))
    }

    /// All of it, with its arrays as JSON's own lists.
    fn to_json(&self) -> Vec<u8> {
        proto::to_json(&*self.0)
    }
}

#[pyclass(frozen, module = "hopfeed._core")]
pub struct Upload(pub Arc<hopfeed_client::Upload>);

#[pymethods]
impl Upload {
    #[new]
    fn new(name: String, fields: &Bound<PyAny>, values: &Bound<PyAny>) -> PyResult<Self> {
        let request = proto::SupplyRequest {
            values: borrow(values)?,
            ..parse(fields)?
        };
        Ok(Self(Arc::new(hopfeed_client::Upload { name, request })))
    }
}
