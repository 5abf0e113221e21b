//! Chooses a batch's nodes hop by hop, and within a hop one edge type after another.

use super::builder::{Layers, SubgraphBuilder};
use super::choose::{Choice, Chosen, Draw, HopRequest, Keep};
use super::filter::EdgeFilter;
use super::relabel::NoSuchNode;
use super::{Fanout, Key, Layout, Method, Neighborhoods, SampleError, SampledEdges};

/// A hop's number, the layers before it, and the batch's key.
type Step<'l> = (usize, &'l Layers, Key);

impl<'a> SubgraphBuilder<'a> {
    /// Also returns the drawn edges.
    pub fn hop(&mut self, key: Key) -> Result<(Layers, Vec<SampledEdges>), SampleError> {
        let (config, mut layers, mut edges) = (self.config, self.first_layers(), self.no_edges());
        for hop in 0..config.kept_hops() {
            self.expand((hop, &layers, key), &mut edges)?;
            self.end_hop(&mut layers);
        }
        if config.layout != Layout::Induced {
            self.fill_in(&mut edges);
        }
        if config.aggregates {
            self.expand((config.kept_hops(), &layers, key), &mut edges)?;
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
}
