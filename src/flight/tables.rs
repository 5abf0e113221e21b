//! The actions that open, renew and close tables.

use std::time::Duration;

use super::catalog::{self, Catalog};
use super::error::{Quoted, RequestError};
use super::ticket::{parse, require};
use super::{proto, to_json};
use crate::pipeline::{Holdings, TableName, TableSpec};
use crate::store::{Dtype, MAX_ROW_BYTES, TableShape};

const MAX_KEY_BYTES: usize = 256;

pub(super) fn open(
    catalog: &Catalog,
    Holdings { indexes, tables }: Holdings,
    body: &[u8],
) -> Result<Vec<u8>, RequestError> {
    let request: proto::OpenTableRequest = parse(body)?;
    let (graph, store) = catalog.pinned(&request.graph, &request.digests)?;
    require(
        store.group.is_none(),
        "shards keep no writable tables, which `History` and `infer` need; use a server that \
         holds the whole store",
    )?;
    let name = TableName {
        graph: graph.into(),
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
        let node_type = catalog::node_type(store, &request.node_type)?;
        let spec = TableSpec {
            shape: shape(&request, store.node_types[node_type].count)?,
            name,
            store: store.clone(),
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

pub(super) fn renew(holdings: Holdings, body: &[u8]) -> Result<Vec<u8>, RequestError> {
    let request: proto::TableHold = parse(body)?;
    holdings.tables.get(&request.table)?;
    Ok(b"{}".into())
}

pub(super) fn close(holdings: Holdings, body: &[u8]) -> Result<Vec<u8>, RequestError> {
    let request: proto::TableHold = parse(body)?;
    (holdings.tables).close(&request.table, &key("holder", &request.holder)?);
    Ok(b"{}".into())
}

fn key(field: &str, text: &str) -> Result<String, RequestError> {
    let problem = format!("`{field}` needs 1 to {MAX_KEY_BYTES} bytes");
    require((1..=MAX_KEY_BYTES).contains(&text.len()), &problem).map(|()| text.into())
}

pub(super) fn seconds(field: &str, seconds: f64) -> Result<Duration, RequestError> {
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
