//! One batch as it grows: hop by hop, and within a hop one edge type after another.

use super::allowance::{Allowance, Size};
use super::complete::{self, Induced};
use super::expand::Expansion;
use super::relabel::{NoSuchNode, Relabeller};
use super::sieve::{Frontier, Sieve};
use super::strategy::{self, Labor, Latest, Priority, Rejection, Strategy};
use super::{
    Completion, Fanout, Key, Layout, Method, Neighbourhoods, Recipe, SampleError, SampledEdges,
    Scope,
};
use crate::store::Span;

pub struct Growth<'a> {
    pub recipe: &'a Recipe,
    /// One for each edge type.
    pub sieves: &'a [Sieve<'a>],
    /// One for each node type.
    pub reached: Vec<Relabeller>,
    pub allowance: Allowance<'a>,
    pub num_edges: u64,
    /// Drawn edges that take memory, though the batch will have others in their place.
    pub replaced_edges: u64,
}

/// For each node type: 0, and the number of rows after the seeds and after each finished hop.
pub type Layers = Vec<Vec<usize>>;

impl<'a> Growth<'a> {
    pub fn grow(&mut self, key: Key) -> Result<(Layers, Vec<SampledEdges>), SampleError> {
        let recipe = self.recipe;
        let mut layers: Layers = (self.reached.iter())
            .map(|seeded| vec![0, seeded.nodes().len()])
            .collect();
        let mut edges = self.no_edges(recipe.layout);
        self.allowance.check_nodes(self.num_nodes())?;
        for hop in 0..recipe.hops {
            if hop == recipe.kept_hops() {
                self.fill_in(&mut edges);
            }
            for (edge_type, drawn) in edges.iter_mut().enumerate() {
                let sieve = &self.sieves[edge_type];
                let ends = &layers[sieve.edges.target];
                let first = match recipe.layout {
                    Layout::Blocks => 0,
                    _ => ends[hop],
                };
                let keyed_hop = match recipe.method {
                    Method::LaborAcrossHops => 0,
                    _ => hop as u64,
                };
                // Keyed by name, so that adding an edge type leaves the others' draws alone.
                let key = key.with(keyed_hop).with_list(sieve.edges.name.as_bytes());
                let frontier = self.reached[sieve.edges.target].frontier(first..ends[hop + 1]);
                let fanout = recipe.edge_types[edge_type].fanouts[hop];
                let is_kept = hop < recipe.kept_hops();
                let expansion = self.choose(sieve, frontier, fanout, key)?;
                self.admit(sieve, &expansion, is_kept)?;
                if is_kept {
                    self.add(sieve, &expansion, drawn)?;
                    drawn.per_hop.push(expansion.num_edges() as u32);
                } else {
                    drawn.neighbourhoods = self.neighbourhoods(sieve, &expansion, drawn)?;
                }
            }
            if hop < recipe.kept_hops() {
                for (ends, relabeller) in layers.iter_mut().zip(&self.reached) {
                    ends.push(relabeller.nodes().len());
                }
            }
        }
        if !recipe.aggregates && recipe.layout != Layout::Induced {
            self.fill_in(&mut edges);
        }
        match recipe.layout {
            Layout::Directional | Layout::Blocks => Ok((layers, edges)),
            Layout::Bidirectional => Ok((layers, self.with_images(&edges)?)),
            Layout::Induced => Ok((layers, self.induced()?)),
        }
    }

    fn fill_in(&self, edges: &mut [SampledEdges]) {
        for (node_type, relabeller) in self.reached.iter().enumerate() {
            let own =
                (edges.iter_mut().zip(self.sieves)).filter(|(_, of)| of.edges.source == node_type);
            relabeller.fill_in(own.map(|(edges, _)| &mut edges.sources[..]));
        }
    }

    /// Lists for what edges drawn for this layout have to keep.
    fn no_edges(&self, layout: Layout) -> Vec<SampledEdges> {
        let (is_final, is_mirrored) = (layout.is_as_drawn(), layout == Layout::Bidirectional);
        (self.recipe.edge_types.iter())
            .map(|wanted| SampledEdges {
                id_words: (is_final && wanted.keep_ids).then(Vec::new),
                positions: (is_mirrored || is_final && wanted.keep_positions).then(Vec::new),
                ..SampledEdges::default()
            })
            .collect()
    }

    fn choose(
        &self,
        sieve: &Sieve<'a>,
        mut frontier: Frontier,
        fanout: Fanout,
        key: Key,
    ) -> Result<Expansion<'a>, SampleError> {
        if let Fanout::Distinct(0) | Fanout::WithReplacement(0) = fanout {
            frontier.nodes = &[];
        }
        let (mut spans, row) = (sieve.spans(frontier), frontier.first_row);
        let wants_last = matches!(self.recipe.scope, Scope::Timed(bounds) if bounds.last);
        let latest_by = sieve.clock().filter(|_| wants_last);
        let (is_labor, by_source) = (
            self.recipe.method != Method::Neighbour,
            sieve.edges.ordered_by.is_none(),
        );
        if is_labor && sieve.has_weights() {
            self.listed(
                Priority::new(key, fanout, by_source),
                sieve,
                (frontier, spans),
                fanout,
            )
        } else if is_labor {
            self.listed(
                Labor::new(key, fanout, by_source),
                sieve,
                (frontier, spans),
                fanout,
            )
        } else if sieve.passes_all() {
            if latest_by.is_some() {
                (spans.iter_mut()).for_each(|span| *span = span.last(fanout.count(span.degree)));
            }
            Ok(Expansion::uniform(sieve.edges, row, spans, fanout, key))
        } else if let Some(clock) = latest_by {
            let latest = Latest::new(key, row, fanout, clock);
            self.listed(latest, sieve, (frontier, spans), fanout)
        } else {
            let rejection = Rejection::new(key, row, fanout);
            self.listed(rejection, sieve, (frontier, spans), fanout)
        }
    }

    fn listed(
        &self,
        strategy: impl Strategy,
        sieve: &Sieve<'a>,
        (frontier, spans): (Frontier, Vec<Span>),
        fanout: Fanout,
    ) -> Result<Expansion<'a>, SampleError> {
        let make_room = |picks: u64| self.make_room(picks, picks, 0);
        // Any other count is at most a degree.
        if let Fanout::WithReplacement(draws) = fanout
            && spans.iter().any(|span| span.degree > 0)
        {
            make_room(draws)?;
        }
        let cancelled = self.allowance.cancelled;
        let picks = strategy::pick_all(strategy, sieve, (frontier, &spans), make_room, cancelled)?;
        Ok(Expansion::listed(
            sieve.edges,
            frontier.first_row,
            spans,
            picks,
        ))
    }

    fn num_nodes(&self) -> u64 {
        (self.reached.iter().map(|of| of.nodes().len() as u64)).sum()
    }

    /// For this many more edges, of which some are listed, and this many more nodes.
    fn make_room(&self, edges: u64, listed_edges: u64, nodes: u64) -> Result<(), SampleError> {
        let edges = self.num_edges.saturating_add(edges);
        self.allowance.check_edges(edges)?;
        let size = Size {
            edges: edges + self.replaced_edges,
            listed_edges,
            nodes: self.num_nodes().saturating_add(nodes),
        };
        self.allowance.claim_for(size, self.recipe.layout)
    }

    fn admit(
        &mut self,
        sieve: &Sieve,
        chosen: &Expansion,
        adds_nodes: bool,
    ) -> Result<(), SampleError> {
        let edges = chosen.num_edges();
        let nodes = self.reached[sieve.edges.source].most_new(if adds_nodes { edges } else { 0 });
        self.make_room(edges, chosen.num_listed(), nodes)?;
        self.num_edges += edges;
        Ok(())
    }

    /// Reads the chosen edges, and gives their sources rows.
    fn add(
        &mut self,
        sieve: &Sieve,
        expansion: &Expansion,
        drawn: &mut SampledEdges,
    ) -> Result<(), SampleError> {
        let (count, rows) = (expansion.num_edges(), expansion.rows());
        // A copy, since the targets' type may be the one that grows.
        let groups = (self.reached[sieve.edges.target]
            .frontier(rows.clone())
            .groups)
            .to_vec();
        let (relabeller, cancelled) = (
            &mut self.reached[sieve.edges.source],
            self.allowance.cancelled,
        );
        relabeller.reserve(count);
        expansion.draw(drawn, |sources, targets| {
            SampleError::unless_cancelled(cancelled)?;
            let group_of = |edge: usize| groups[targets[edge] as usize - rows.start];
            (relabeller.relabel(sources, group_of)).map_err(|NoSuchNode| sieve.damaged())
        })?;
        self.allowance.check_nodes(self.num_nodes())
    }

    /// The sources of the last hop. Those of the `earlier` hops count too, except between blocks.
    fn neighbourhoods(
        &self,
        sieve: &Sieve,
        last: &Expansion,
        earlier: &SampledEdges,
    ) -> Result<Neighbourhoods, SampleError> {
        let of_sources = &self.reached[sieve.edges.source];
        let mut all = SampledEdges::default();
        if self.recipe.layout != Layout::Blocks {
            let node = |&row: &u32| of_sources.nodes()[row as usize];
            all.sources = earlier.sources.iter().map(node).collect();
            all.targets = earlier.targets.clone();
        }
        last.draw(&mut all, |sources, _| {
            SampleError::unless_cancelled(self.allowance.cancelled)?;
            of_sources
                .check(sources)
                .map_err(|NoSuchNode| sieve.damaged())
        })?;
        let mut starts = vec![0; self.reached[sieve.edges.target].nodes().len() + 1];
        (all.targets.iter()).for_each(|&row| starts[row as usize + 1] += 1);
        (1..starts.len()).for_each(|row| starts[row] += starts[row - 1]);
        let sources = all.sources;
        Ok(Neighbourhoods { starts, sources })
    }

    fn induced(&mut self) -> Result<Vec<SampledEdges>, SampleError> {
        self.replaced_edges = std::mem::take(&mut self.num_edges);
        self.edges_into_batch(None, self.no_edges(Layout::Directional))
    }

    /// Every eligible edge from these rows, which are the batch's first, to any of its rows.
    pub fn edges_from(&mut self, seeds: &[Relabeller]) -> Result<Vec<SampledEdges>, SampleError> {
        let lists = self.sieves.iter().map(|_| SampledEdges::default());
        self.edges_into_batch(Some(seeds), lists.collect())
    }

    /// From `origins`, or else from the batch itself.
    fn edges_into_batch(
        &mut self,
        origins: Option<&[Relabeller]>,
        mut edges: Vec<SampledEdges>,
    ) -> Result<Vec<SampledEdges>, SampleError> {
        for ((sieve, wanted), found) in
            (self.sieves.iter().zip(&self.recipe.edge_types)).zip(&mut edges)
        {
            let sources = &origins.unwrap_or(&self.reached)[sieve.edges.source];
            if wanted.completion != Completion::Nothing && !sources.nodes().is_empty() {
                let frontier = self.reached[sieve.edges.target].all();
                let induced = Induced {
                    sieve,
                    frontier,
                    sources,
                };
                let spans = (frontier, sieve.spans(frontier));
                let expansion = self.listed(induced, sieve, spans, Fanout::All)?;
                self.admit(sieve, &expansion, false)?;
                self.add(sieve, &expansion, found)?;
            }
        }
        self.fill_in(&mut edges);
        Ok(edges)
    }

    fn with_images(&mut self, drawn: &[SampledEdges]) -> Result<Vec<SampledEdges>, SampleError> {
        let mut all = Vec::new();
        self.num_edges = 0;
        for ((sieve, wanted), own) in (self.sieves.iter().zip(&self.recipe.edge_types)).zip(drawn) {
            let sources = self.reached[sieve.edges.source].nodes();
            let mut joints = match wanted.completion {
                Completion::Own if sieve.edges.source == sieve.edges.target => {
                    complete::own_images(own, sieve, sources)
                }
                Completion::MirrorOf(other) => {
                    let ends = (sources, self.reached[sieve.edges.target].all());
                    complete::stored_images((self.sieves[other].edges, &drawn[other]), sieve, ends)
                }
                Completion::Own | Completion::Nothing => Vec::new(),
            };
            joints.extend(complete::drawn(own));
            let edges = complete::coalesced(joints, sieve.edges, wanted);
            self.num_edges += edges.sources.len() as u64;
            self.allowance.check_edges(self.num_edges)?;
            all.push(edges);
        }
        Ok(all)
    }
}
