//! Which of a node's in-edges may be drawn in this batch, and with what weight.

use std::ops::Range;

use foldhash::HashMap;
use hopfeed_store::{Adjacency, Column, EdgeType, Span, prefetch, prefetch_all};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::time::{Period, Periods};
use super::{Clock, Direction, EdgeConfig, Link, Roots, SampleError, SamplerConfig, Scope};
use crate::GraphSource;
use crate::index::{HeldOut, LateEdges};

/// Tasks are large enough to dwarf a hand-over between threads, and small enough to balance.
const NODES_PER_TASK: usize = 4096;

/// Consecutive rows of one node type, whose in-edges are wanted.
#[derive(Clone, Copy, Default)]
pub struct Frontier<'a> {
    pub first_row: u32,
    pub nodes: &'a [u32],
    /// The seed in whose subgraph each row is. Empty where the seeds share one.
    pub groups: &'a [u32],
    /// What each node's draws are keyed by, unless that is its row.
    pub keys: &'a [u32],
}

impl Frontier<'_> {
    #[inline(always)]
    pub fn group(&self, index: usize) -> u32 {
        self.groups.get(index).copied().unwrap_or(0)
    }
}

/// What a batch's seeds change about which edges are eligible.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SeedRules {
    /// By link type.
    positives: Vec<Vec<Link>>,
    periods: Periods,
    /// For each root, the one positive that it excludes. Empty if each excludes all.
    positive_of_roots: Vec<u32>,
}

impl SeedRules {
    pub fn new(config: &SamplerConfig, roots: &Roots) -> Self {
        let clocks = config.edge_types.iter().flat_map(|wanted| &wanted.clock);
        let links = roots.links.as_ref();
        Self {
            positives: links.map_or(Vec::new(), |links| links.positives.clone()),
            periods: match (config.scope, config.as_of) {
                (Scope::Timed(bounds), _) => bounds.periods(clocks, &roots.times),
                (_, Some((bounds, time))) => bounds.periods(clocks, &[time]),
                (Scope::Shared | Scope::Disjoint, None) => Periods::new(),
            },
            positive_of_roots: match links.filter(|_| config.has_independent_seeds()) {
                Some(links) => (0..roots.count())
                    .map(|root| links.positive_of(root))
                    .collect(),
                None => Vec::new(),
            },
        }
    }
}

/// The rules of one edge type, for one batch.
pub struct EdgeFilter<'a> {
    pub source: &'a dyn GraphSource,
    pub edges: &'a EdgeType,
    pub config: &'a EdgeConfig,
    pub rules: &'a SeedRules,
    /// One for each seed, if the type has a clock.
    periods: &'a [Period],
    second: Option<SecondClock<'a>>,
    /// By positive and target: the ascending sources from which no edge may come.
    excluded: HashMap<(u32, u32), Vec<u32>>,
}

#[derive(Clone, Copy)]
struct SecondClock<'a> {
    clock: &'a Clock,
    /// Only their ends count, since the window is for the first clock.
    periods: &'a [Period],
    /// The nodes at which it can rule out an in-edge.
    targets: &'a LateEdges,
}

impl<'a> EdgeFilter<'a> {
    pub fn new(
        source: &'a dyn GraphSource,
        edges: &'a EdgeType,
        config: &'a EdgeConfig,
        rules: &'a SeedRules,
    ) -> Self {
        let clock = config.clock.as_ref();
        let periods = clock.map_or(&[][..], |clock| &rules.periods[&clock.dtype()]);
        let second = (clock.and_then(Clock::second_at)).map(|(clock, targets)| SecondClock {
            clock,
            periods: &rules.periods[&clock.dtype()],
            targets,
        });
        let mut excluded = HashMap::<_, Vec<u32>>::default();
        for exclusion in &config.excluded {
            let positives = rules.positives.get(exclusion.link_type);
            let earlier = rules.positives.iter().take(exclusion.link_type);
            let numbers = earlier.map(|of| of.len() as u32).sum::<u32>()..;
            for (&(source, target), number) in positives.into_iter().flatten().zip(numbers) {
                let own = number * u32::from(!rules.positive_of_roots.is_empty());
                match exclusion.direction {
                    Direction::Along => excluded.entry((own, target)).or_default().push(source),
                    Direction::Against => excluded.entry((own, source)).or_default().push(target),
                }
            }
        }
        excluded.values_mut().for_each(|list| list.sort_unstable());
        Self {
            source,
            edges,
            config,
            rules,
            periods,
            second,
            excluded,
        }
    }

    pub fn damaged(&self) -> SampleError {
        let edge_type = self.edges.name.clone();
        SampleError::Damaged { edge_type }
    }

    pub fn has_weights(&self) -> bool {
        self.config.weights.is_some()
    }

    pub fn clock(&self) -> Option<&Clock> {
        self.config.clock.as_ref()
    }

    /// The ranks in `span` of the edges from `source` to `target`. It needs [`EdgeFilter::can_search`].
    pub fn ranks_between(&self, source: u32, target: u32, span: Span) -> impl Iterator<Item = u64> {
        let by_source = self
            .config
            .by_source
            .as_ref()
            .expect("the plan provides it");
        (by_source.between(self.edges, source, target))
            .filter_map(move |position| position.checked_sub(span.first))
            .take_while(move |&rank| rank < span.degree)
    }

    pub fn can_search(&self) -> bool {
        self.config.by_source.is_some()
    }

    /// Whether all edges of every span are alike.
    pub fn passes_all(&self) -> bool {
        self.config.weights.is_none()
            && self.config.held_out.is_none()
            && self.excluded.is_empty()
            && self.second.is_none()
            && self.clock().is_none_or(|clock| clock.is_sorted)
    }

    /// The ascending sources from which no edge may come to this node of the frontier.
    #[inline(always)]
    pub fn excluded_at(&self, frontier: Frontier, index: usize) -> &[u32] {
        if self.excluded.is_empty() {
            return &[];
        }
        let positive = (self.rules.positive_of_roots).get(frontier.group(index) as usize);
        let key = (positive.copied().unwrap_or(0), frontier.nodes[index]);
        self.excluded.get(&key).map_or(&[], Vec::as_slice)
    }

    /// The in-edges of each node, without those that a search by time rules out.
    pub fn spans(&self, frontier: Frontier) -> Vec<Span> {
        let mut spans = vec![Span::default(); frontier.nodes.len()];
        let tasks = spans.par_chunks_mut(NODES_PER_TASK).enumerate();
        tasks.for_each(|(task, spans)| {
            let indices = task * NODES_PER_TASK..task * NODES_PER_TASK + spans.len();
            (self.edges.adjacency).find_spans(&frontier.nodes[indices.clone()], spans);
            if let Some(clock) = self.clock().filter(|clock| clock.is_sorted) {
                let period = |index: usize| &self.periods[frontier.group(index) as usize];
                let periods: Vec<_> = indices.map(period).collect();
                clock.narrow(self.edges, spans, &periods);
            }
        });
        spans
    }

    /// `span` is what [`EdgeFilter::spans`] gave for this node of the frontier.
    #[inline(always)]
    pub fn in_edges(&self, frontier: Frontier, index: usize, span: Span) -> InEdges<'_> {
        let target = frontier.nodes[index];
        let weights = self.config.weights.as_ref();
        if let (Some(weights), Some(&later)) = (weights, frontier.nodes.get(index + 16)) {
            weights.prefetch_ceiling(later);
        }
        let (adjacency, records) = (
            &self.edges.adjacency,
            self.edges.adjacency.record_words(span),
        );
        InEdges {
            span,
            records: records.unwrap_or_default(),
            scattered: records.is_none().then_some(adjacency),
            stride: self.edges.adjacency.records().row_bytes() / 4,
            weights: weights.map(|own| {
                (
                    &*own.column,
                    own.column
                        .rows
                        .run(span.first, span.degree)
                        .unwrap_or_default(),
                )
            }),
            ceiling: weights.map_or(1.0, |own| own.ceiling(target)),
            held_out: self.config.held_out.as_deref(),
            excluded: self.excluded_at(frontier, index),
            unsorted: (self.clock().filter(|clock| !clock.is_sorted))
                .map(|clock| (clock, &self.periods[frontier.group(index) as usize])),
            second: (self.second.filter(|of| of.targets.has(target)))
                .map(|of| (of.clock, &of.periods[frontier.group(index) as usize])),
        }
    }
}

/// One node's span. A **rank** counts from its start.
pub struct InEdges<'a> {
    pub span: Span,
    /// No weight is above this.
    pub ceiling: f64,
    /// Empty where appended edges lie among them, and they are looked up in `scattered`.
    records: &'a [u32],
    scattered: Option<&'a Adjacency>,
    stride: usize,
    /// With the span's rows, if those lie together.
    weights: Option<(&'a Column, &'a [u8])>,
    held_out: Option<&'a HeldOut>,
    excluded: &'a [u32],
    unsorted: Option<(&'a Clock, &'a Period)>,
    second: Option<(&'a Clock, &'a Period)>,
}

impl InEdges<'_> {
    #[inline(always)]
    pub fn are_alike(&self) -> bool {
        self.weights.is_none() && self.held_out.is_none() && !self.depends_on_source()
    }

    #[inline(always)]
    fn depends_on_source(&self) -> bool {
        !self.excluded.is_empty() || self.unsorted.is_some() || self.second.is_some()
    }

    pub fn have_weights(&self) -> bool {
        self.weights.is_some()
    }

    #[inline(always)]
    pub fn source(&self, rank: u64) -> u32 {
        match self.scattered {
            None => self.records[rank as usize * self.stride],
            Some(adjacency) => adjacency.edge(self.span.first + rank).source,
        }
    }

    #[inline(always)]
    pub fn sources(&self, ranks: Range<u64>) -> impl Iterator<Item = u32> {
        let words = ranks.start as usize * self.stride..ranks.end as usize * self.stride;
        let together = self
            .records
            .get(words)
            .unwrap_or_default()
            .chunks_exact(self.stride);
        let span = Span {
            first: self.span.first + ranks.start,
            degree: ranks.end - ranks.start,
        };
        let scattered =
            (self.scattered.into_iter()).flat_map(move |adjacency| adjacency.edges(span));
        (together.map(|record| record[0])).chain(scattered.map(|edge| edge.source))
    }

    /// Their words if they lie together, and the words in each. The first is the source.
    pub fn records(&self) -> Option<(&[u32], usize)> {
        self.scattered
            .is_none()
            .then_some((self.records, self.stride))
    }

    /// 0 for an edge that may not be drawn.
    #[inline(always)]
    pub fn weight(&self, rank: u64) -> f64 {
        let position = self.span.first + rank;
        if self.held_out.is_some_and(|own| own.contains(position))
            || (self.depends_on_source() && !self.admits(position, self.source(rank)))
        {
            return 0.0;
        }
        match self.weights {
            None => 1.0,
            Some((column, [])) => column.number(position).float(),
            Some((&Column { dtype, .. }, values)) => {
                dtype.read(&values[rank as usize * dtype.size()..]).float()
            }
        }
    }

    fn admits(&self, position: u64, source: u32) -> bool {
        self.excluded.binary_search(&source).is_err()
            && (self.unsorted)
                .is_none_or(|(clock, period)| period.contains(&clock.key(position, source).into()))
            && (self.second)
                .is_none_or(|(clock, period)| period.end > clock.key(position, source).into())
    }

    /// The ranks that may be drawn, ascending.
    #[inline(always)]
    pub fn eligible(&self) -> impl DoubleEndedIterator<Item = u64> {
        (0..self.span.degree).filter(|&rank| self.weight(rank) > 0.0)
    }

    /// Starts loading what [`InEdges::weight`] will read first.
    #[inline(always)]
    pub fn prefetch_weight(&self, rank: u64) {
        if let Some((&Column { dtype, .. }, values)) = self.weights {
            prefetch(values.as_ptr().wrapping_add(rank as usize * dtype.size()));
        }
        if let Some(held_out) = self.held_out {
            held_out.prefetch(self.span.first + rank);
        }
        if self.depends_on_source() {
            self.prefetch_source(rank);
        }
    }

    /// For a strategy that reads all edges. The processor follows a longer list by itself.
    #[inline(always)]
    pub fn prefetch_start(&self) {
        const RANKS_PER_LINE: usize = 8;
        let start = (0..self.span.degree.min(64)).step_by(RANKS_PER_LINE);
        start.for_each(|rank| self.prefetch_source(rank));
    }

    /// For a scan that does little with each edge, and so would outrun the processor's own prefetching.
    #[inline(always)]
    pub fn prefetch_to_scan(&self) {
        const MOST_WORDS: usize = 1024;
        prefetch_all(bytemuck::cast_slice(
            &self.records[..self.records.len().min(MOST_WORDS)],
        ));
    }

    #[inline(always)]
    fn prefetch_source(&self, rank: u64) {
        prefetch((self.records.as_ptr()).wrapping_add(rank as usize * self.stride));
    }
}
