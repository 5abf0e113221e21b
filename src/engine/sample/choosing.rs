//! The ways to choose a batch's nodes other than by hops, and the sorting of its rows.

use rayon::prelude::*;

use super::builder::{Layers, SubgraphBuilder};
use super::relabel::{NoSuchNode, Relabeller};
use super::stepping::{Stepper, Visits};
use super::walks::DEAD_END;
use super::{Fanout, Key, Layout, PageRank, SampleError, SampledEdges, Scope, Walks};

/// Their lists are added to the batch, and so counted, before the next are ranked.
const TARGETS_RANKED_AT_ONCE: usize = 1024;

impl SubgraphBuilder<'_> {
    /// By node type, the rows so far.
    pub fn visited(&self) -> Vec<Visits> {
        let of_type = |rows: &Relabeller| Visits {
            nodes: rows.nodes().into(),
            groups: rows.all().groups.into(),
            keys: Vec::new(),
        };
        self.reached.iter().map(of_type).collect()
    }

    /// The seeds and every source that the hops draw, where each is expanded as often as it is drawn.
    pub fn revisit(&mut self, key: Key) -> Result<Vec<Visits>, SampleError> {
        let (mut all, mut frontier) = (self.visited(), self.visited());
        for hop in 0..self.config.hops {
            let mut next = vec![Visits::default(); all.len()];
            // Where no later hop draws, repeats would add nothing, and multiply from hop to hop.
            let later = || self.filters.iter().flat_map(|of| &of.config.fanouts[hop..]);
            if later().all(|&fanout| fanout == Fanout::All || fanout.count(1) == 0) {
                frontier = frontier.into_iter().map(sorted).collect();
            }
            for (edge_type, filter) in self.filters.iter().enumerate() {
                let (fanout, targets) =
                    (filter.config.fanouts[hop], &frontier[filter.edges.target]);
                let key = key.with(hop as u64).with_list(filter.edges.name.as_bytes());
                let drawn = all_or_some(self.stepper(), (edge_type, targets), fanout, key)?;
                self.count_visits(drawn.sources.len() as u64)?;
                let groups = targets.at(&drawn.targets).groups;
                for own in [
                    &mut next[filter.edges.source],
                    &mut all[filter.edges.source],
                ] {
                    own.nodes.extend(&drawn.sources);
                    own.groups.extend(&groups);
                }
            }
            frontier = next;
        }
        Ok(all)
    }

    /// A row for each walk from the seeds.
    pub fn walk(&mut self, walks: &Walks, key: Key) -> Result<Vec<u32>, SampleError> {
        let node_type = walks.node_type(self.graph, 0);
        self.count_visits(walks.num_visits(self.reached[node_type].nodes().len() as u64))?;
        let is_disjoint = !matches!(self.config.scope, Scope::Shared);
        walks.walk(
            self.stepper(),
            (self.reached[node_type].nodes(), is_disjoint),
            key,
        )
    }

    /// The nodes in those rows.
    pub fn visited_on(&self, walks: &Walks, rows: &[u32]) -> Vec<Visits> {
        let types =
            Vec::from_iter((0..=walks.steps).map(|steps| walks.node_type(self.graph, steps)));
        let mut groups = self.reached[types[0]].all().groups.iter().copied().cycle();
        let mut all = vec![Visits::default(); self.reached.len()];
        for row in rows.chunks_exact(types.len()) {
            let group = groups.next();
            for (&node, &node_type) in row.iter().zip(&types).filter(|of| *of.0 != DEAD_END) {
                all[node_type].nodes.push(node);
                all[node_type].groups.extend(group);
            }
        }
        all
    }

    /// They count as edges, since each takes a draw.
    fn count_visits(&mut self, visits: u64) -> Result<(), SampleError> {
        self.make_room(visits, 0, 0)?;
        self.num_edges += visits;
        Ok(())
    }

    /// Gives each of these nodes one row, by group and ascending, in place of the rows so far.
    pub fn sort_rows(&mut self, visited: Vec<Visits>) -> Result<Layers, SampleError> {
        let visited = Vec::from_iter(visited.into_iter().map(sorted));
        let count = visited.iter().map(|of| of.nodes.len() as u64).sum();
        self.limits.check_nodes(count)?;
        self.make_room(0, 0, count)?;
        let types = visited.iter().zip(&self.graph.node_types);
        self.reached = (types
            .map(|(of, nodes)| Relabeller::of_members(nodes.count, &of.nodes, &of.groups)))
        .collect();
        Ok(self.first_layers())
    }

    /// Also returns the edges from the ranked nodes to their targets, for each pair of types.
    pub fn rank(&mut self, ranking: &PageRank) -> Result<(Layers, Vec<SampledEdges>), SampleError> {
        let mut layers = self.first_layers();
        let mut edges = Vec::from_iter(ranking.pairs.iter().map(|_| SampledEdges::default()));
        for (hop, &top) in ranking.top.iter().enumerate() {
            let before = Vec::from_iter(edges.iter().map(|of| of.sources.len()));
            for (node_type, ends) in layers.iter().enumerate() {
                let first = if self.config.layout == Layout::Blocks {
                    0
                } else {
                    ends[hop]
                };
                for start in (first..ends[hop + 1]).step_by(TARGETS_RANKED_AT_ONCE) {
                    let rows = start..ends[hop + 1].min(start + TARGETS_RANKED_AT_ONCE);
                    self.add_ranked((ranking, top), (node_type, rows), &mut edges)?;
                }
            }
            (edges.iter_mut().zip(before))
                .for_each(|(of, before)| of.per_hop.push((of.sources.len() - before) as u32));
            self.end_hop(&mut layers);
        }
        for (node_type, rows) in self.reached.iter().enumerate() {
            let own =
                (edges.iter_mut().zip(&ranking.pairs)).filter(|(_, pair)| pair.0 == node_type);
            rows.fill_in(own.map(|(edges, _)| &mut edges.sources[..]));
        }
        Ok((layers, edges))
    }

    fn add_ranked(
        &mut self,
        (ranking, top): (&PageRank, Fanout),
        (node_type, rows): (usize, std::ops::Range<usize>),
        edges: &mut [SampledEdges],
    ) -> Result<(), SampleError> {
        let frontier = self.reached[node_type].frontier(rows.clone());
        let targets = Visits {
            nodes: frontier.nodes.into(),
            groups: frontier.groups.into(),
            keys: Vec::new(),
        };
        let ranked = ranking.rank(self.stepper(), (node_type, &targets), top)?;
        let count = ranked.iter().map(|of| of.len() as u64).sum();
        self.make_room(count, count, count)?;
        self.num_edges += count;
        // Each target's nodes get their rows in turn, so the rows do not depend on how many are ranked at once.
        for (place, (row, ranked)) in rows.zip(ranked).enumerate() {
            for own in ranked.chunk_by(|left, right| left.node_type == right.node_type) {
                let pair = ranking.pairs.binary_search(&(own[0].node_type, node_type));
                let (edges, sources) = (
                    &mut edges[pair.expect("the plan lists it")],
                    &mut self.reached[own[0].node_type],
                );
                let start = edges.sources.len();
                edges.sources.extend(own.iter().map(|of| of.node));
                edges.weights.extend(own.iter().map(|of| of.rank));
                edges.targets.resize(edges.sources.len(), row as u32);
                sources.reserve(own.len() as u64);
                (sources.relabel(&mut edges.sources[start..], |_| targets.groups[place]))
                    .unwrap_or_else(|NoSuchNode| unreachable!("the push has checked them"));
            }
        }
        self.limits.check_nodes(self.num_nodes())
    }
}

/// As in torch-sparse, a node with no more edges than the fan-out gives them all, even with replacement.
fn all_or_some(
    stepper: Stepper,
    (edge_type, targets): (usize, &Visits),
    fanout: Fanout,
    key: Key,
) -> Result<SampledEdges, SampleError> {
    let Fanout::WithReplacement(count) = fanout else {
        return stepper.draw(edge_type, targets.frontier(), (fanout, key));
    };
    let one_more = Fanout::Distinct(count.saturating_add(1));
    let probe = stepper.draw(edge_type, targets.frontier(), (one_more, key.with(0)))?;
    let (mut drawn, mut have_more, mut sources) =
        (SampledEdges::default(), Vec::new(), &probe.sources[..]);
    for run in probe.targets.chunk_by(u32::eq) {
        let own = sources
            .split_off(..run.len())
            .expect("each edge has a source");
        if run.len() as u64 > count {
            have_more.push(run[0]);
        } else {
            drawn.sources.extend(own);
            drawn.targets.extend(run);
        }
    }
    let rest = stepper.draw(
        edge_type,
        targets.at(&have_more).frontier(),
        (fanout, key.with(1)),
    )?;
    drawn.sources.extend(rest.sources);
    drawn
        .targets
        .extend(rest.targets.iter().map(|&at| have_more[at as usize]));
    Ok(drawn)
}

/// By group and node, each once.
fn sorted(
    Visits {
        mut nodes,
        mut groups,
        ..
    }: Visits,
) -> Visits {
    if groups.is_empty() {
        nodes.par_sort_unstable();
        nodes.dedup();
    } else {
        let pairs = groups
            .iter()
            .zip(&nodes)
            .map(|(&group, &node)| u64::from(group) << 32 | u64::from(node));
        let mut pairs = Vec::from_iter(pairs);
        pairs.par_sort_unstable();
        pairs.dedup();
        (groups, nodes) = pairs
            .into_iter()
            .map(|pair| ((pair >> 32) as u32, pair as u32))
            .unzip();
    }
    let keys = Vec::new();
    Visits {
        nodes,
        groups,
        keys,
    }
}
