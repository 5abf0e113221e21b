//! Plans a sample request: its seeds, its config and the tensors to send.

use std::collections::HashSet;
use std::sync::Arc;

use hopfeed_proto as proto;

use super::resolver::Resolver;
use super::rules::Rules;
use super::{at_most, choice, config, extras, norms, seeds, sending};
use crate::Graph;
use crate::error::RequestError;
use crate::pipeline::{Batch, Output, RowsOf, Sent, ServerState};
use crate::sample::{DRAW_VERSION, Method, NodeChoice, Scope, SeedList};
use crate::source::PeerError;

/// The batch may lie past the end of its epoch.
pub struct EpochPlan {
    pub batch: Batch,
    pub outputs: Vec<Output>,
    /// The full names of the stored columns that steer the draws, or are sent for the seeds.
    pub used_columns: Vec<String>,
    /// Those whose edges carry messages.
    pub splits: proto::Splits,
}

impl EpochPlan {
    pub fn prepared(&self, graph: &Graph) -> Result<proto::Prepared, PeerError> {
        let (mut warnings, mut seen) = (Vec::new(), HashSet::new());
        for output in &self.outputs {
            if let Output::Column(sent) = output
                && sent.row_codec.is_some()
                && !matches!(sent.rows, RowsOf::First(_))
                && seen.insert(Arc::as_ptr(&sent.column))
            {
                warnings.extend(sent.warning(graph)?);
            }
        }
        let with_owners = (self.used_columns.iter())
            .flat_map(|name| [name.rsplit_once('/').map_or("", |parts| parts.0), name]);
        Ok(proto::Prepared {
            warnings,
            num_seeds: self.batch.seeds.epoch.list_length,
            splits: self.splits.into(),
            digests: with_owners
                .filter_map(|name| Some((name.into(), graph.digests.get(name)?.clone())))
                .collect(),
        })
    }
}

pub fn plan_epoch(
    graph: &Graph,
    state: ServerState,
    request: &proto::SampleRequest,
) -> Result<EpochPlan, RequestError> {
    if request.draw_version > DRAW_VERSION {
        return Err(RequestError::Newer(request.draw_version));
    }
    let request = &*super::with_numbers(graph, request)?;
    let mut resolver = Resolver::new(graph, state);
    let rules = Rules::new(graph, request)?;
    let (seeds, seed_outputs) = seeds::plan(&mut resolver, request, &rules)?;
    let sent = sending::plan(&mut resolver, request)?;
    let (mut config, splits) = config::plan(&mut resolver, request, &rules, &seeds)?;

    let coverage = norms::plan(&resolver, request)?;

    let node_types = 0..graph.node_types.len();
    let mut outputs: Vec<Output> = node_types.clone().map(Output::NodeIds).collect();
    if !matches!(config.scope, Scope::Shared) {
        outputs.extend(node_types.clone().map(Output::Groups));
    }
    match (&seeds.list, config.sorts_nodes) {
        (_, false) => {}
        (&SeedList::Nodes(node_type, _), true) => outputs.push(Output::SeedRows(node_type)),
        _ => outputs.extend(node_types.clone().map(Output::SeedRows)),
    }
    if let Some(coverage) = &coverage {
        outputs.extend(node_types.map(|of| Output::NodeNorms(of, coverage.clone())));
    }
    let has_weights = config.method != Method::Neighbor && config.layout.is_as_drawn();
    for (index, wanted) in config.edge_types.iter_mut().enumerate() {
        wanted.keep_ids = request.edge_ids.unwrap_or(true);
        wanted.keep_positions = coverage.is_some()
            || (sent.iter()).any(|sent| matches!(sent.rows, RowsOf::Edges(of) if of == index));
        outputs.push(Output::EdgeIndex(index));
        outputs.extend(wanted.keep_ids.then_some(Output::EdgeIds(index)));
        outputs.extend(has_weights.then_some(Output::LaborWeights(index)));
        outputs.extend(request.seed_edges.then_some(Output::SeedEdges(index)));
        outputs.extend(
            coverage
                .clone()
                .map(|counts| Output::EdgeNorms(index, counts)),
        );
    }
    match &config.choice {
        NodeChoice::PageRank(ranking) => {
            for (index, &pair) in ranking.pairs.iter().enumerate() {
                let name = choice::ranked_name(graph, pair);
                outputs.extend([
                    Output::RankedEdges(index, name.clone()),
                    Output::Ranks(index, name),
                ]);
            }
        }
        NodeChoice::Walks(walks) => {
            let places = seeds.epoch.places(0).unwrap_or_default();
            let remedy = "lower batch_size, the walks' length or their count, or raise the server's --max-batch-edges";
            let visits = walks.num_visits((places.end - places.start).max(1));
            at_most(
                "nodes on a batch's walks",
                visits,
                state.settings.max_batch_edges,
                remedy,
            )?;
            let (node_type, width) = (walks.node_type(graph, 0), walks.steps as u32 + 1);
            let sent = [false, true]
                .into_iter()
                .take(1 + usize::from(walks.negatives > 0));
            let sent = sent.map(|are_negative| Output::Walks {
                node_type,
                width,
                are_negative,
            });
            outputs.extend(sent.filter(|_| !config.sorts_nodes));
        }
        NodeChoice::Hops | NodeChoice::Revisits => {}
    }
    outputs.extend(seed_outputs);
    outputs.extend(sent.into_iter().flat_map(Sent::outputs));
    outputs.extend(extras::plan(&mut resolver, request, &config)?);
    let index = request.batch_index;
    Ok(EpochPlan {
        batch: Batch {
            seeds,
            index,
            config,
        },
        outputs,
        used_columns: resolver.used,
        splits,
    })
}
