//! One batch as it grows: hop by hop, and within a hop one edge type after another.

use super::choose::{Choice, Chooser, Chosen, Draw, HopRequest, Keep};
use super::complete;
use super::filter::EdgeFilter;
use super::limits::{Limits, Size};
use super::relabel::{NoSuchNode, Relabeller};
use super::{
    Completion, Fanout, Key, Layout, Method, Neighborhoods, SampleError, SampledEdges,
    SamplerConfig,
};
use crate::source::{GraphSource, HopEdges};

pub struct SubgraphBuilder<'a> {
    pub source: &'a dyn GraphSource,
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

/// A hop's number, the layers before it, and the batch's key.
type Step<'l> = (usize, &'l Layers, Key);

impl<'a> SubgraphBuilder<'a> {
    pub fn grow(&mut self, key: Key) -> Result<(Layers, Vec<SampledEdges>), SampleError> {
        let config = self.config;
        let mut layers: Layers = (self.reached.iter())
            .map(|seeded| vec![0, seeded.nodes().len()])
            .collect();
        let mut edges: Vec<_> = (0..self.filters.len())
            .map(|edge_type| self.keep(edge_type, config.layout).lists())
            .collect();
        self.limits.check_nodes(self.num_nodes())?;
        for hop in 0..config.kept_hops() {
            self.expand((hop, &layers, key), &mut edges)?;
            for (ends, relabeller) in layers.iter_mut().zip(&self.reached) {
                ends.push(relabeller.nodes().len());
            }
        }
        if config.layout == Layout::Induced {
            return Ok((layers, self.induced()?));
        }
        self.fill_in(&mut edges);
        if config.aggregates {
            self.expand((config.kept_hops(), &layers, key), &mut edges)?;
        }
        if config.layout == Layout::Bidirectional {
            edges = self.with_images(&edges)?;
        }
        Ok((layers, edges))
    }

    /// Draws one hop. One that the batch does not keep gives neighbourhoods, and no rows or edges.
    fn expand(&mut self, step: Step, edges: &mut [SampledEdges]) -> Result<(), SampleError> {
        let is_kept = step.0 < self.config.kept_hops();
        if let Some(keys) = &self.seed_keys {
            (self.reached.iter_mut()).for_each(|rows| rows.extend_keys(keys));
        }
        let requests = (0..edges.len()).map(|edge_type| self.request(step, edge_type));
        let mut fetched = self.fetch(requests)?.into_iter();
        for (edge_type, drawn) in edges.iter_mut().enumerate() {
            let filter = &self.filters[edge_type];
            let expansion = self.chosen(fetched.next(), self.request(step, edge_type))?;
            self.admit(filter, &expansion, is_kept)?;
            if is_kept {
                self.add(filter, &expansion, drawn)?;
                drawn.per_hop.push(expansion.num_edges() as u32);
            } else {
                drawn.neighborhoods = self.neighborhoods(filter, &expansion, drawn)?;
            }
        }
        Ok(())
    }

    fn fill_in(&self, edges: &mut [SampledEdges]) {
        for (node_type, relabeller) in self.reached.iter().enumerate() {
            let own =
                (edges.iter_mut().zip(self.filters)).filter(|(_, of)| of.edges.source == node_type);
            relabeller.fill_in(own.map(|(edges, _)| &mut edges.sources[..]));
        }
    }

    /// What edges drawn for this layout have to keep.
    fn keep(&self, edge_type: usize, layout: Layout) -> Keep {
        let (wanted, is_final) = (&self.config.edge_types[edge_type], layout.is_as_drawn());
        Keep {
            ids: is_final && wanted.keep_ids,
            positions: layout == Layout::Bidirectional || is_final && wanted.keep_positions,
        }
    }

    fn request(&self, (hop, layers, key): Step, edge_type: usize) -> HopRequest<'a, '_> {
        let (config, filter) = (self.config, &self.filters[edge_type]);
        let (ends, fanout) = (&layers[filter.edges.target], filter.config.fanouts[hop]);
        let first = match (fanout, config.layout) {
            (Fanout::Distinct(0) | Fanout::WithReplacement(0), _) => ends[hop + 1],
            (_, Layout::Blocks) => 0,
            _ => ends[hop],
        };
        let keyed_hop = match config.method {
            Method::LaborAcrossHops => 0,
            _ => hop as u64,
        };
        HopRequest {
            filter,
            frontier: self.reached[filter.edges.target].frontier(first..ends[hop + 1]),
            choice: Choice::Drawn(Draw {
                method: config.method,
                last: config.time_bounds().is_some_and(|bounds| bounds.last),
                fanout,
                // Keyed by name, so that adding an edge type leaves the others' draws alone.
                key: key.with(keyed_hop).with_list(filter.edges.name.as_bytes()),
            }),
            keep: match hop < config.kept_hops() {
                true => self.keep(edge_type, config.layout),
                false => Keep::default(),
            },
        }
    }

    fn choosing<T>(&self, work: impl FnOnce(Chooser) -> T) -> T {
        work(Chooser {
            make_room: &|picks| self.make_room(picks, picks, 0),
            reserve_scratch: self.limits.reserve_scratch,
            cancelled: self.limits.cancelled,
        })
    }

    /// The source is asked for all edge types at once. What it leaves is chosen one type at a time.
    fn fetch<'f>(
        &self,
        requests: impl Iterator<Item = HopRequest<'a, 'f>>,
    ) -> Result<Vec<Box<dyn HopEdges>>, SampleError> {
        self.choosing(|chooser| self.source.hop(&Vec::from_iter(requests), chooser))
    }

    fn chosen(
        &self,
        fetched: Option<Box<dyn HopEdges>>,
        request: HopRequest<'a, '_>,
    ) -> Result<Chosen<'a>, SampleError> {
        match fetched {
            Some(edges) => Ok(Chosen::Fetched(edges)),
            None => self.choosing(|chooser| chooser.here(request).map(Chosen::Here)),
        }
    }

    fn num_nodes(&self) -> u64 {
        (self.reached.iter().map(|of| of.nodes().len() as u64)).sum()
    }

    /// For this many more edges, of which some are listed, and this many more nodes.
    fn make_room(&self, edges: u64, listed_edges: u64, nodes: u64) -> Result<(), SampleError> {
        let edges = self.num_edges.saturating_add(edges);
        self.limits.check_edges(edges)?;
        let size = Size {
            edges: edges + self.replaced_edges,
            listed_edges,
            nodes: self.num_nodes().saturating_add(nodes),
        };
        self.limits.reserve_for(size, self.config.layout)
    }

    fn admit(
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
    fn add(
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

    /// The sources of the last hop. Those of the `earlier` hops count too, except between blocks.
    fn neighborhoods(
        &self,
        filter: &EdgeFilter,
        last: &Chosen,
        earlier: &SampledEdges,
    ) -> Result<Neighborhoods, SampleError> {
        let of_sources = &self.reached[filter.edges.source];
        let mut all = SampledEdges::default();
        if self.config.layout != Layout::Blocks {
            let node = |&row: &u32| of_sources.nodes()[row as usize];
            all.sources = earlier.sources.iter().map(node).collect();
            all.targets = earlier.targets.clone();
        }
        last.draw(&mut all, |sources, _| {
            SampleError::unless_cancelled(self.limits.cancelled)?;
            of_sources
                .check(sources)
                .map_err(|NoSuchNode| filter.damaged())
        })?;
        let mut starts = vec![0; self.reached[filter.edges.target].nodes().len() + 1];
        (all.targets.iter()).for_each(|&row| starts[row as usize + 1] += 1);
        (1..starts.len()).for_each(|row| starts[row] += starts[row - 1]);
        let sources = all.sources;
        Ok(Neighborhoods { starts, sources })
    }

    fn induced(&mut self) -> Result<Vec<SampledEdges>, SampleError> {
        self.replaced_edges = std::mem::take(&mut self.num_edges);
        self.edges_into_batch(None)
    }

    /// Every eligible edge from these rows, which are the batch's first, to any of its rows.
    pub fn edges_from(&mut self, seeds: &[Relabeller]) -> Result<Vec<SampledEdges>, SampleError> {
        self.edges_into_batch(Some(seeds))
    }

    /// From `origins`, or else from the batch itself.
    fn request_into_batch<'f>(
        &'f self,
        origins: Option<&'f [Relabeller]>,
        edge_type: usize,
    ) -> HopRequest<'a, 'f> {
        let filter = &self.filters[edge_type];
        let sources = &origins.unwrap_or(&self.reached)[filter.edges.source];
        let targets = &self.reached[filter.edges.target];
        let has_none =
            filter.config.completion == Completion::Nothing || sources.nodes().is_empty();
        HopRequest {
            filter,
            frontier: if has_none {
                targets.frontier(0..0)
            } else {
                targets.all()
            },
            choice: Choice::Among(sources),
            keep: match origins {
                Some(_) => Keep::default(),
                None => self.keep(edge_type, Layout::Directional),
            },
        }
    }

    fn edges_into_batch(
        &mut self,
        origins: Option<&[Relabeller]>,
    ) -> Result<Vec<SampledEdges>, SampleError> {
        let requests = (0..self.filters.len()).map(|of| self.request_into_batch(origins, of));
        let (mut fetched, mut edges) = (self.fetch(requests)?.into_iter(), Vec::new());
        for (edge_type, filter) in self.filters.iter().enumerate() {
            let request = self.request_into_batch(origins, edge_type);
            let (mut found, expansion) =
                (request.keep.lists(), self.chosen(fetched.next(), request)?);
            self.admit(filter, &expansion, false)?;
            self.add(filter, &expansion, &mut found)?;
            edges.push(found);
        }
        self.fill_in(&mut edges);
        Ok(edges)
    }

    fn with_images(&mut self, drawn: &[SampledEdges]) -> Result<Vec<SampledEdges>, SampleError> {
        let mut all = Vec::new();
        self.num_edges = 0;
        for ((filter, wanted), own) in (self.filters.iter().zip(&self.config.edge_types)).zip(drawn)
        {
            let sources = self.reached[filter.edges.source].nodes();
            let mut joints = match wanted.completion {
                Completion::Own if filter.edges.source == filter.edges.target => {
                    complete::own_images(own, filter, self.reached[filter.edges.source].all())
                }
                Completion::MirrorOf(other) => {
                    let ends = (sources, self.reached[filter.edges.target].all());
                    let originals = (self.filters[other].edges, &drawn[other]);
                    // Each has been paid for with its original.
                    let chooser = Chooser::unlimited(self.limits.cancelled);
                    complete::stored_images(originals, filter, ends, chooser)?
                }
                Completion::Own | Completion::Nothing => Vec::new(),
            };
            joints.extend(complete::drawn(own));
            let edges = complete::coalesced(joints, filter)?;
            self.num_edges += edges.sources.len() as u64;
            self.limits.check_edges(self.num_edges)?;
            all.push(edges);
        }
        Ok(all)
    }
}
