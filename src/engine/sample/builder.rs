//! One batch as it grows: its nodes are chosen first, and then its edges are completed.

use super::choose::{Chooser, Chosen, HopRequest, Keep};
use super::filter::EdgeFilter;
use super::limits::{Limits, Size};
use super::relabel::{NoSuchNode, Relabeller};
use super::stepping::Stepper;
use super::{Key, Layout, SampleError, SampledEdges, SamplerConfig};
use crate::Graph;
use crate::source::HopEdges;

pub struct SubgraphBuilder<'a> {
    pub graph: &'a Graph,
    pub config: &'a SamplerConfig,
    /// One for each edge type.
    pub filters: &'a [EdgeFilter<'a>],
    /// One for each node type.
    pub reached: Vec<Relabeller>,
    /// One for each root where the seeds are independent.
    pub seed_keys: Option<Vec<Key>>,
    pub limits: Limits<'a>,
    pub num_edges: u64,
    /// Drawn edges that take memory, though the batch will have others in their place.
    pub replaced_edges: u64,
}

/// For each node type: 0, and the number of rows after the seeds and after each finished hop.
pub type Layers = Vec<Vec<usize>>;

impl<'a> SubgraphBuilder<'a> {
    /// Those of a batch that has only seeds.
    pub fn first_layers(&self) -> Layers {
        (self.reached.iter().map(|rows| vec![0, rows.nodes().len()])).collect()
    }

    pub fn end_hop(&self, layers: &mut Layers) {
        (layers.iter_mut().zip(&self.reached))
            .for_each(|(ends, rows)| ends.push(rows.nodes().len()));
    }

    /// By edge type.
    pub fn no_edges(&self) -> Vec<SampledEdges> {
        let of_type = |edge_type| self.keep(edge_type, self.config.layout).lists();
        (0..self.filters.len()).map(of_type).collect()
    }

    pub fn stepper(&self) -> Stepper<'a> {
        Stepper {
            graph: self.graph,
            filters: self.filters,
            limits: self.limits,
        }
    }

    pub fn fill_in(&self, edges: &mut [SampledEdges]) {
        for (node_type, relabeller) in self.reached.iter().enumerate() {
            let own =
                (edges.iter_mut().zip(self.filters)).filter(|(_, of)| of.edges.source == node_type);
            relabeller.fill_in(own.map(|(edges, _)| &mut edges.sources[..]));
        }
    }

    /// What edges drawn for this layout have to keep.
    pub fn keep(&self, edge_type: usize, layout: Layout) -> Keep {
        let (wanted, is_final) = (&self.config.edge_types[edge_type], layout.is_as_drawn());
        Keep {
            ids: is_final && wanted.keep_ids,
            positions: layout == Layout::Bidirectional || is_final && wanted.keep_positions,
        }
    }

    pub fn choosing<T>(&self, work: impl FnOnce(Chooser) -> T) -> T {
        work(Chooser {
            make_room: &|picks| self.make_room(picks, picks, 0),
            reserve_scratch: self.limits.reserve_scratch,
            cancelled: self.limits.cancelled,
        })
    }

    /// The source is asked for all edge types at once. What it leaves is chosen one type at a time.
    pub fn fetch<'f>(
        &self,
        requests: impl Iterator<Item = HopRequest<'a, 'f>>,
    ) -> Result<Vec<Box<dyn HopEdges>>, SampleError> {
        self.choosing(|chooser| self.graph.source.hop(&Vec::from_iter(requests), chooser))
    }

    pub fn chosen(
        &self,
        fetched: Option<Box<dyn HopEdges>>,
        request: HopRequest<'a, '_>,
    ) -> Result<Chosen<'a>, SampleError> {
        match fetched {
            Some(edges) => Ok(Chosen::Fetched(edges)),
            None => self.choosing(|chooser| chooser.here(request).map(Chosen::Here)),
        }
    }

    pub fn num_nodes(&self) -> u64 {
        (self.reached.iter().map(|of| of.nodes().len() as u64)).sum()
    }

    /// For this many more edges, of which some are listed, and this many more nodes.
    pub fn make_room(&self, edges: u64, listed_edges: u64, nodes: u64) -> Result<(), SampleError> {
        let edges = self.num_edges.saturating_add(edges);
        self.limits.check_edges(edges)?;
        let size = Size {
            edges: edges + self.replaced_edges,
            listed_edges,
            nodes: self.num_nodes().saturating_add(nodes),
        };
        self.limits.reserve_for(size, self.config.layout)
    }

    pub fn admit(
        &mut self,
        filter: &EdgeFilter,
        chosen: &Chosen,
        adds_nodes: bool,
    ) -> Result<(), SampleError> {
        let edges = chosen.num_edges();
        let nodes = self.reached[filter.edges.source].most_new(if adds_nodes { edges } else { 0 });
        self.make_room(edges, chosen.num_listed(), nodes)?;
        self.num_edges += edges;
        Ok(())
    }

    /// Reads the chosen edges, and gives their sources rows.
    pub fn add(
        &mut self,
        filter: &EdgeFilter,
        expansion: &Chosen,
        drawn: &mut SampledEdges,
    ) -> Result<(), SampleError> {
        let (count, rows) = (expansion.num_edges(), expansion.rows());
        // A copy, since the targets' type may be the one that grows.
        let groups = (self.reached[filter.edges.target]
            .frontier(rows.clone())
            .groups)
            .to_vec();
        let (relabeller, cancelled) = (
            &mut self.reached[filter.edges.source],
            self.limits.cancelled,
        );
        relabeller.reserve(count);
        expansion.draw(drawn, |sources, targets| {
            SampleError::unless_cancelled(cancelled)?;
            let group_of = |edge: usize| groups[targets[edge] as usize - rows.start];
            (relabeller.relabel(sources, group_of)).map_err(|NoSuchNode| filter.damaged())
        })?;
        self.limits.check_nodes(self.num_nodes())
    }
}
