//! Every method that a peer can call, and the work that answers it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use hopfeed_engine::derive::{self, EdgeFacts, EdgeQuery};
use hopfeed_engine::gather::scan_for_ids;
use hopfeed_engine::index::{Indexes, ListedQuery, Owner, SuspectQuery, UPLOADED_PREFIX};
use hopfeed_engine::pipeline::{Account, Pipeline, PipelineError};
use hopfeed_engine::sample::Limits;
use hopfeed_engine::source::{GraphSource, LocalFiles, PeerError};
use hopfeed_engine::{Graph, RequestError};
use hopfeed_store::quantization::{Codec, Levels, Quantization};
use hopfeed_store::{Column, EdgeType, Rows, RowsName, VALUES_SUFFIX, collect_rows};

use crate::hops::PicksRequest;
use crate::ranking::RankingRequest;
use crate::rows::RowsRequest;
use crate::rpc::{RpcMethod, decode, encode};
use crate::source::{ScanRequest, UploadRequest, own_nodes};
use crate::stored_links::{LinksRequest, count_links};

type Handled<T> = Result<T, PipelineError>;
type Planned = Result<Work, RequestError>;
type Plan = dyn FnOnce(&Graph, &Indexes) -> Planned + Send;
type Worker = dyn Fn(&Graph, Limits) -> Handled<Vec<u8>> + Send + Sync;

struct Handler {
    /// Whether planning may wait.
    needs_indexes: bool,
    plan: Box<Plan>,
}

struct Work {
    /// The memory that it is known to need. It may reserve more.
    least_bytes: u64,
    /// It runs again after its memory was not free.
    run: Arc<Worker>,
}

fn handler(
    needs_indexes: bool,
    plan: impl FnOnce(&Graph, &Indexes) -> Planned + Send + 'static,
) -> Handler {
    let plan = Box::new(plan);
    Handler {
        needs_indexes,
        plan,
    }
}

fn work(
    least_bytes: u64,
    run: impl Fn(&Graph, Limits) -> Handled<Vec<u8>> + Send + Sync + 'static,
) -> Planned {
    let run = Arc::new(run);
    Ok(Work { least_bytes, run })
}

pub async fn handle(
    pipeline: &Arc<Pipeline>,
    graph: Arc<Graph>,
    (method, body): (RpcMethod, &[u8]),
    account: &Account,
) -> Result<Bytes, RequestError> {
    let Handler {
        needs_indexes,
        plan,
    } = match method {
        RpcMethod::Rows => rows(decode(body)?),
        RpcMethod::Run => run_of_rows(decode(body)?),
        RpcMethod::QuantizedRows => quantized_rows(decode(body)?),
        RpcMethod::Ranges => ranges(decode(body)?),
        RpcMethod::Picks => picks(decode(body)?),
        RpcMethod::Ends => ends(decode(body)?),
        RpcMethod::Spans => spans(decode(body)?),
        RpcMethod::Scan => scan(decode(body)?),
        RpcMethod::LinkCounts => link_counts(decode(body)?),
        RpcMethod::Links => links(decode(body)?),
        RpcMethod::ListedEdges => listed_edges(decode(body)?),
        RpcMethod::Suspects => suspects(decode(body)?),
        RpcMethod::Ranking => ranking(decode(body)?),
        RpcMethod::Upload => upload(decode(body)?),
        RpcMethod::Edges => edges(decode(body)?),
        RpcMethod::NextStep => next_step(),
        RpcMethod::Facts => facts(decode(body)?),
    };
    let of_plan = graph.clone();
    let Work { least_bytes, run } = match needs_indexes {
        false => plan(&graph, pipeline.state().indexes)?,
        true => (pipeline.with_state(move |of| plan(&of_plan, of.indexes))).await??,
    };
    Ok((pipeline.run_for_peer(account, least_bytes, move |limits| run(&graph, limits))).await?)
}

fn rows(request: RowsRequest) -> Handler {
    handler(is_uploaded(&request.name), |graph, indexes| {
        let column = column_of(&request.name, graph, indexes)?;
        let bytes = bytes_of(rows_of(&request.name, graph, &column)?, &request)?;
        work(bytes, move |graph, _| {
            Ok(collect_rows(
                rows_of(&request.name, graph, &column)?,
                &request.indices,
            ))
        })
    })
}

fn run_of_rows((name, rows): (RowsName, Range<u64>)) -> Handler {
    handler(is_uploaded(&name), move |graph, indexes| {
        let column = holding_rows(column_of(&name, graph, indexes)?, &rows)?;
        let bytes = (rows.end - rows.start) * column.rows.row_bytes() as u64;
        work(bytes, move |_, _| {
            Ok(Vec::from_iter(column.rows.runs(rows.clone())).concat())
        })
    })
}

/// The list has the levels for int4.
fn quantized_rows(
    (request, quantization, table): (RowsRequest, Quantization, Vec<f32>),
) -> Handler {
    handler(is_uploaded(&request.name), move |graph, indexes| {
        let column = column_of(&request.name, graph, indexes)?.ok_or(PeerError::Malformed)?;
        let width = column.values_per_row();
        let codec = Codec::new(quantization, width);
        let codec = codec.unwrap_or_else(|| Codec::int4(Levels::from_table(table).into()));
        PeerError::unless(codec.width == width && quantization.shortens(column.dtype, width))?;
        work(bytes_of(&column.rows, &request)?, move |graph, _| {
            let mut answer = vec![0; request.indices.len() * codec.record_bytes()];
            LocalFiles.quantized_rows(graph, &column, &request.indices, &codec, &mut answer)?;
            Ok(answer)
        })
    })
}

fn ranges(name: RowsName) -> Handler {
    handler(true, move |graph, indexes| {
        let column = column_of(&name, graph, indexes)?.filter(|of| of.values_per_row() > 0);
        let ranges = indexes.own_ranges(&*column.ok_or(PeerError::Malformed)?)?;
        work(0, move |_, _| Ok(encode(&*ranges)))
    })
}

fn picks(request: PicksRequest) -> Handler {
    handler(request.needs_indexes(), |graph, indexes| {
        let plan = request.plan(graph, indexes)?;
        work(0, move |graph, limits| Ok(plan.answer(graph, limits)?))
    })
}

fn ends(request: RowsRequest) -> Handler {
    handler(false, |graph, _| {
        let held = graph
            .edge_type(&request.name.owner)?
            .adjacency
            .held_positions();
        PeerError::unless(request.indices.iter().all(|at| held.contains(at)))?;
        work(8 * request.indices.len() as u64, move |graph, _| {
            let edges = graph.edge_type(&request.name.owner)?;
            Ok(encode(&LocalFiles.ends(edges, &request.indices)?))
        })
    })
}

fn spans(request: RowsRequest) -> Handler {
    handler(false, |graph, _| {
        let held = graph
            .edge_type(&request.name.owner)?
            .adjacency
            .held_targets();
        let held = u64::from(held.start)..held.end.into();
        PeerError::unless(request.indices.iter().all(|at| held.contains(at)))?;
        work(16 * request.indices.len() as u64, move |graph, _| {
            let adjacency = &graph.edge_type(&request.name.owner)?.adjacency;
            let spans = request
                .indices
                .iter()
                .map(|&target| adjacency.span(target as u32));
            Ok(encode(&Vec::from_iter(spans)))
        })
    })
}

fn scan(ScanRequest { edge_type, ids }: ScanRequest) -> Handler {
    handler(false, |_, _| {
        work(0, move |graph, limits| {
            let edges = graph.edge_type(&edge_type)?;
            // This shard may hold the whole topology, and the caller hears from every owner.
            let targets = own_nodes(&graph.node_types[edges.target]);
            Ok(encode(&scan_for_ids(
                edges,
                &ids,
                targets,
                limits.cancelled,
            )))
        })
    })
}

fn link_counts(request: ListedQuery) -> Handler {
    let name = split_name(&request);
    handler(is_uploaded(&name), move |graph, indexes| {
        let split = column_of(&name, graph, indexes)?;
        work(0, move |graph, limits| {
            let edges = graph.edge_type(&request.edge_type)?;
            let targets = own_nodes(&graph.node_types[edges.target]);
            let of = (edges, split.as_deref());
            Ok(encode(&count_links(
                &request,
                of,
                targets,
                limits.cancelled,
            )))
        })
    })
}

fn links(request: LinksRequest) -> Handler {
    handler(true, |graph, indexes| {
        let answer = request.plan(graph, indexes)?;
        work(0, move |_, _| Ok(answer()))
    })
}

fn split_name(request: &ListedQuery) -> RowsName {
    RowsName {
        owner: request.edge_type.clone(),
        column: request.split.clone(),
        copy: None,
    }
}

fn listed_edges((targets, request): (Range<u32>, ListedQuery)) -> Handler {
    let name = split_name(&request);
    handler(is_uploaded(&name), move |graph, indexes| {
        let split = column_of(&name, graph, indexes)?;
        work(0, move |graph, _| {
            let edges = holding_edges(graph, &request.edge_type, &targets)?;
            Ok(encode(
                &request.page((edges, split.as_deref()), targets.clone()),
            ))
        })
    })
}

fn suspects((targets, request): (Range<u32>, SuspectQuery)) -> Handler {
    handler(true, |graph, indexes| {
        let held_out = indexes.held_out(
            (graph, graph.edge_type(&request.edge_type)?),
            &request.masking,
        )?;
        let held_out = held_out.ok_or(PeerError::Malformed)?;
        work(0, move |graph, _| {
            let edges = holding_edges(graph, &request.edge_type, &targets)?;
            Ok(encode(&request.page((edges, &held_out), targets.clone())))
        })
    })
}

fn ranking(request: RankingRequest) -> Handler {
    handler(true, |graph, indexes| {
        let plan = request.plan(graph, indexes)?;
        work(0, move |_, _| match &plan {
            Some(plan) => Ok(plan.answer()),
            None => Ok(encode(&None::<()>)),
        })
    })
}

fn upload(request: UploadRequest) -> Handler {
    handler(true, move |graph, indexes| {
        let (owner, values) = (Owner::named(graph, &request.owner)?, &request.values);
        PeerError::unless(values.len() as u64 == owner.num_ids() * request.dtype.size() as u64)?;
        indexes.upload(owner, request.dtype, values)?;
        work(0, |_, _| Ok(Vec::new()))
    })
}

fn edges((targets, edge_type, query): (Range<u32>, String, EdgeQuery)) -> Handler {
    handler(false, |_, _| {
        work(0, move |graph, _| {
            let edges = holding_edges(graph, &edge_type, &targets)?;
            Ok(encode(&query.page(edges, targets.clone())))
        })
    })
}

fn next_step() -> Handler {
    handler(true, |graph, indexes| {
        let degrees = derive::next_step(graph, indexes)?;
        work(0, move |_, _| Ok(encode(&degrees)))
    })
}

fn facts(name: RowsName) -> Handler {
    handler(is_uploaded(&name), move |graph, indexes| {
        let column = column_of(&name, graph, indexes)?;
        work(0, move |graph, limits| {
            let of = (graph.edge_type(&name.owner)?, column.as_deref());
            Ok(encode(&EdgeFacts::of_own_nodes(
                graph,
                of,
                limits.cancelled,
            )))
        })
    })
}

fn is_uploaded(name: &RowsName) -> bool {
    (name.column.as_ref()).is_some_and(|column| column.starts_with(UPLOADED_PREFIX))
}

fn column_of(name: &RowsName, graph: &Graph, indexes: &Indexes) -> Handled<Option<Arc<Column>>> {
    let owner = Owner::named(graph, &name.owner)?;
    let Some(column) = &name.column else {
        return Ok(None);
    };
    if let Some(ragged) = column.strip_suffix(VALUES_SUFFIX) {
        let values = indexes.column(owner, ragged)?.values.clone();
        return Ok(Some(values.ok_or(PeerError::Malformed)?));
    }
    let column = indexes.column(owner, column)?;
    let form = (name.copy).map_or(Some(&column), |copy| column.stored_as(copy));
    Ok(Some(form.ok_or(PeerError::Malformed)?.clone()))
}

fn rows_of<'a>(
    name: &RowsName,
    graph: &'a Graph,
    column: &'a Option<Arc<Column>>,
) -> Handled<&'a Rows> {
    Ok(match column {
        Some(column) => &column.rows,
        None => graph.edge_type(&name.owner)?.adjacency.records(),
    })
}

/// Provided that they are all here.
fn bytes_of(rows: &Rows, request: &RowsRequest) -> Result<u64, PeerError> {
    let held = rows.held();
    PeerError::unless(rows.row_bytes() > 0 && request.indices.iter().all(|at| held.contains(at)))?;
    Ok((request.indices.len() * rows.row_bytes()) as u64)
}

fn holding_rows(column: Option<Arc<Column>>, rows: &Range<u64>) -> Result<Arc<Column>, PeerError> {
    (column.filter(|column| covers(column.rows.held(), rows))).ok_or(PeerError::Malformed)
}

fn holding_edges<'a>(
    graph: &'a Graph,
    edge_type: &str,
    targets: &Range<u32>,
) -> Result<&'a EdgeType, PeerError> {
    let edges = graph.edge_type(edge_type)?;
    PeerError::unless(covers(edges.adjacency.held_targets(), targets)).map(|()| edges)
}

pub fn covers<T: Ord>(held: Range<T>, request: &Range<T>) -> bool {
    [&held.start, &request.start, &request.end, &held.end].is_sorted()
}
