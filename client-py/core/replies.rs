//! Says where the tensors of replies go, and hands them to Python as numpy arrays.

use std::collections::BTreeMap;
use std::sync::Arc;

use hopfeed_client::{self as client, Batch, CachedRows, Finishing, TensorKey};
use hopfeed_proto::{self as proto, Counts};
use hopfeed_store::{Dtype, RankedSet};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyTuple, PyType};

use crate::memory::Exported;
use crate::process::OfProcess;

#[pyclass(frozen, module = "hopfeed._core")]
pub struct BufferPool(OfProcess<Arc<client::BufferPool>>);

#[pymethods]
impl BufferPool {
    #[new]
    fn new() -> Self {
        Self(OfProcess::new(Arc::default()))
    }

    fn keep_at_least(&self, py: Python, most_idle: usize) -> PyResult<()> {
        self.0.get(py).map(|pool| pool.keep_at_least(most_idle))
    }

    fn clear(&self) {
        self.0.try_get().inspect(|pool| pool.clear());
    }
}

#[pyclass(frozen, module = "hopfeed._core")]
pub struct NodeSet(Arc<RankedSet>, u32);

#[pymethods]
impl NodeSet {
    #[new]
    fn new(py: Python, num_nodes: u32, nodes: PyBuffer<i64>) -> PyResult<Self> {
        let nodes = nodes.to_vec(py)?.into_iter().map(|node| node as u32);
        Ok(Self(
            py.detach(|| RankedSet::new(num_nodes, nodes)).into(),
            num_nodes,
        ))
    }

    fn bits<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(
            py,
            &Vec::from_iter(self.0.bits().take(self.1.div_ceil(8) as usize)),
        )
    }
}

/// A tensor as it travels.
#[pyclass(frozen, module = "hopfeed._core")]
pub struct Field(proto::Field);

#[pymethods]
impl Field {
    #[getter]
    fn key(&self) -> (&str, &str) {
        (&self.0.owner, &self.0.name)
    }

    #[getter]
    fn dtype(&self) -> String {
        self.0.dtype.to_string()
    }

    #[getter]
    fn width(&self) -> i64 {
        self.0.shape.iter().skip(1).product()
    }

    #[getter]
    fn wide_dtype(&self) -> String {
        let quantized = self.0.quantized.as_ref();
        (quantized.map_or(self.0.dtype, |of| of.wide_dtype)).to_string()
    }

    #[getter]
    fn row_shape(&self) -> Vec<i64> {
        let shape = (self.0.quantized.as_ref()).map_or(&self.0.shape, |of| &of.wide_shape);
        shape.iter().skip(1).copied().collect()
    }

    #[getter]
    fn scales(&self) -> Option<(&str, String)> {
        (self.0.has_scales()).then(|| (&*self.0.owner, format!("scale/{}", self.0.name)))
    }

    #[getter]
    fn levels(&self) -> Option<(&str, String)> {
        (self.0.has_levels()).then(|| (&*self.0.owner, format!("levels/{}", self.0.name)))
    }
}

#[pyclass(frozen, module = "hopfeed._core")]
pub struct RowCache(Arc<client::RowCache>);

#[pymethods]
impl RowCache {
    #[new]
    fn new(
        field: &Field,
        levels: Vec<f32>,
        nodes: Option<&NodeSet>,
        count: u32,
        rows: Option<[PyRef<Exported>; 2]>,
    ) -> PyResult<Self> {
        let rows = rows.map(|[values, scales]| CachedRows {
            values: values.buffer.clone(),
            scales: scales.buffer.clone(),
        });
        let nodes = nodes.map(|nodes| nodes.0.clone());
        Ok(Self(Arc::new(client::RowCache {
            field: field.0.clone(),
            levels,
            nodes,
            count,
            rows,
        })))
    }
}

#[pyclass(frozen, module = "hopfeed._core")]
pub struct Route(pub Arc<client::Route>);

#[pymethods]
impl Route {
    #[new]
    #[pyo3(signature = (pool = None, dequantize = false, staged = Vec::new(), caches = Vec::new(), quantized = Vec::new()))]
    fn new(
        py: Python,
        pool: Option<&BufferPool>,
        dequantize: bool,
        staged: Vec<TensorKey>,
        caches: Vec<PyRef<RowCache>>,
        quantized: Vec<TensorKey>,
    ) -> PyResult<Self> {
        let keyed = |cache: &PyRef<RowCache>| {
            (
                (cache.0.field.owner.clone(), cache.0.field.name.clone()),
                cache.0.clone(),
            )
        };
        Ok(Self(Arc::new(client::Route {
            pool: pool
                .map(|pool| pool.0.get(py).cloned())
                .transpose()?
                .unwrap_or_default(),
            finishing: if dequantize {
                Finishing::Everything
            } else {
                Finishing::Ids
            },
            staged: staged.into_iter().collect(),
            quantized: quantized.into_iter().collect(),
            caches: caches.iter().map(keyed).collect(),
        })))
    }
}

#[pyclass(frozen, module = "hopfeed._core")]
pub struct Reply {
    #[pyo3(get)]
    arrays: Py<PyDict>,
    #[pyo3(get)]
    lent: Vec<TensorKey>,
    #[pyo3(get)]
    num_nodes: u64,
    #[pyo3(get)]
    num_edges: u64,
    #[pyo3(get)]
    seconds: f64,
    fields: Vec<proto::Field>,
    /// Without its tensors.
    batch: Batch,
}

impl Reply {
    pub fn new(py: Python, mut batch: Batch, seconds: f64) -> PyResult<Self> {
        static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let (ndarray, arrays) = (NDARRAY.import(py, "numpy", "ndarray")?, PyDict::new(py));
        let (num_nodes, num_edges) = (batch.num_nodes(), batch.num_edges());
        let (mut fields, mut lent) = (Vec::new(), Vec::new());
        for client::Tensor {
            field,
            dtype,
            shape,
            values,
        } in std::mem::take(&mut batch.tensors)
        {
            if values.is_lent {
                lent.push((field.owner.clone(), field.name.clone()));
            }
            // numpy has no bfloat16, so its bits are delivered.
            let dtype = if dtype == Dtype::Bfloat16 {
                Dtype::Uint16
            } else {
                dtype
            };
            let array = ndarray.call1((
                PyTuple::new(py, shape)?,
                dtype.to_string(),
                Exported::new(values),
            ))?;
            arrays.set_item((&field.owner, &field.name), array)?;
            fields.push(field);
        }
        Ok(Self {
            arrays: arrays.unbind(),
            lent,
            num_nodes,
            num_edges,
            seconds,
            fields,
            batch,
        })
    }
}

fn hops(counts: &BTreeMap<String, Counts>, owner: &str) -> Option<Vec<u32>> {
    counts.get(owner).map(|counts| counts.hops.clone())
}

#[pymethods]
impl Reply {
    fn fields(&self) -> Vec<Field> {
        self.fields.iter().cloned().map(Field).collect()
    }

    fn counts_by_hop(&self, owner: &str) -> Vec<u32> {
        let header = &self.batch.header;
        (hops(&header.num_sampled_nodes, owner).or_else(|| hops(&header.num_sampled_edges, owner)))
            .unwrap_or_default()
    }

    #[getter]
    fn server_seconds(&self) -> (f64, f64, f64) {
        let footer = &self.batch.footer;
        (
            footer.queue_seconds,
            footer.sample_seconds,
            footer.gather_seconds,
        )
    }

    #[getter]
    fn bytes(&self) -> u64 {
        self.batch.bytes
    }

    #[getter]
    fn is_relayed(&self) -> bool {
        self.batch.is_relayed
    }

    #[getter]
    fn cached_bytes(&self) -> (u64, u64) {
        (self.batch.hit_bytes, self.batch.missed_bytes)
    }
}
