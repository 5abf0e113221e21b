//! The actions that open, renew and close tables, and the checks of a write.

use std::time::{Duration, Instant};

use arrow_buffer::Buffer;
use hopfeed_proto::{self as proto, to_json};
use hopfeed_store::{Dtype, MAX_ROW_BYTES, TableShape};

use crate::catalog::{self, Catalog};
use crate::error::{Quoted, RequestError};
use crate::pipeline::{ServerState, TableKey, TableSpec, Tables, Write};
use crate::plan::{node_numbers, require};

const MAX_KEY_BYTES: usize = 256;

pub fn open(
    catalog: &Catalog,
    ServerState {
        indexes, tables, ..
    }: ServerState,
    request: &proto::OpenTableRequest,
) -> Result<Vec<u8>, RequestError> {
    let (graph_name, graph) = catalog.pinned(&request.graph, request.version, &request.digests)?;
    let graph = &graph;
    require(
        graph.shard.is_none(),
        "shards keep no writable tables, which a `History` needs; use a server that holds the \
         whole store",
    )?;
    let name = TableKey {
        graph: graph_name.into(),
        job: key("job", &request.job)?,
        name: key("name", &request.name)?,
    };
    let mut answer = proto::OpenTable {
        server: tables.server.clone(),
        ..Default::default()
    };
    let table = if request.only_find {
        tables.find(&name)
    } else {
        let node_type = catalog::node_type(graph, &request.node_type)?;
        let spec = TableSpec {
            shape: shape(request, graph.node_types[node_type].count)?,
            name,
            graph: graph.clone(),
            node_type,
        };
        let lease = Some(seconds("lease_seconds", request.lease_seconds)?);
        let lease = lease.filter(|length| !length.is_zero());
        let opened = tables.open(spec, key("holder", &request.holder)?, lease, indexes)?;
        (answer.lease_seconds, answer.is_new) = (opened.lease.as_secs_f64(), opened.is_new);
        Some(opened.table)
    };
    if let Some(table) = table {
        (answer.table, answer.is_on_disk) = (table.id.clone(), table.is_scratch);
    }
    Ok(to_json(&answer))
}

pub fn renew(state: ServerState, request: &proto::TableHold) -> Result<Vec<u8>, RequestError> {
    state.tables.get(&request.table)?;
    Ok(b"{}".into())
}

pub fn close(state: ServerState, request: &proto::TableHold) -> Result<Vec<u8>, RequestError> {
    (state.tables).close(&request.table, &key("holder", &request.holder)?);
    Ok(b"{}".into())
}

/// A write that is checked as its parts come, and applied only once it is whole.
pub struct PlannedWrite {
    write: Write,
    num_rows: u64,
}

impl PlannedWrite {
    pub fn new(
        tables: &Tables,
        request: proto::WriteRequest,
        arrived: Instant,
    ) -> Result<Self, RequestError> {
        require(request.sequence > 0, "a write's `sequence` starts at 1")?;
        let write = Write {
            age: seconds("age_seconds", request.age_seconds)?,
            table: tables.get(&request.table)?,
            holder: request.holder,
            sequence: request.sequence,
            arrived,
            parts: Vec::new(),
        };
        Ok(Self {
            write,
            num_rows: request.num_rows,
        })
    }

    pub fn shape(&self) -> TableShape {
        self.write.table.spec.shape
    }

    pub fn add(&mut self, ids: &[i64], rows: Buffer) -> Result<(), RequestError> {
        let shape = self.shape();
        let nodes = node_numbers("nodes", ids, shape.num_rows)?;
        let is_whole = rows.len() == nodes.len() * shape.row_bytes();
        require(
            is_whole,
            "a write has one of the table's rows for each node",
        )?;
        self.write.parts.push((nodes, rows));
        Ok(())
    }

    pub(crate) fn whole(self) -> Result<Write, RequestError> {
        let parts = self.write.parts.iter();
        let (received, stated) = (
            parts.map(|part| part.0.len() as u64).sum::<u64>(),
            self.num_rows,
        );
        let problem =
            format!("the write has {received} rows, and its `num_rows` is {stated}; send it whole");
        require(received == stated, &problem).map(|()| self.write)
    }
}

fn key(field: &str, text: &str) -> Result<String, RequestError> {
    let problem = format!("`{field}` needs 1 to {MAX_KEY_BYTES} bytes");
    require((1..=MAX_KEY_BYTES).contains(&text.len()), &problem).map(|()| text.into())
}

fn seconds(field: &str, seconds: f64) -> Result<Duration, RequestError> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| RequestError::invalid(format!("`{field}` is finite, and not negative")))
}

fn shape(request: &proto::OpenTableRequest, num_rows: u32) -> Result<TableShape, RequestError> {
    let dtype = match request.dtype.as_str() {
        "" | "float32" => Dtype::Float32,
        "float16" => Dtype::Float16,
        "bfloat16" => Dtype::Bfloat16,
        other => {
            return Err(RequestError::invalid(format!(
                "a table's dtype is float32, float16 or bfloat16, not {}",
                Quoted::from(other)
            )));
        }
    };
    // Its sums travel as float32.
    let most = MAX_ROW_BYTES / Dtype::Float32.size();
    require(
        (1..=most).contains(&(request.width as usize)),
        &format!("a table's `width` is from 1 to {most}"),
    )?;
    Ok(TableShape {
        num_rows,
        width: request.width,
        dtype,
    })
}
