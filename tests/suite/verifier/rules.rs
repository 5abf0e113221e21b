//! What a request's rules make of one edge type's input.

use std::collections::{HashMap, HashSet};

use hopfeed_store::Key;

use super::picks::{self, Wanted};
use super::{Method, Request, Rule};
use crate::graphs::{born, is_kept, strength, when};
use crate::saved::Graph;

#[derive(Clone, Copy)]
pub struct InEdge {
    pub source: u32,
    pub id: u32,
    /// In the input.
    row: u32,
    /// 0 if it is masked or excluded.
    weight: f64,
    time: Option<f64>,
}

pub struct Rules<'a> {
    request: &'a Request,
    rule: Rule,
    edge_type: usize,
    /// By target, in the store's order.
    lists: HashMap<u32, Vec<InEdge>>,
    /// Whether the store lies by the time that the rule names.
    is_sorted: bool,
    has_mask: bool,
    pub excluded: HashSet<(u32, u32)>,
    excluded_targets: HashSet<u32>,
}

/// By ends and then by id: whether the type's own mask holds an edge out.
fn held_out_within(
    graph: &Graph,
    request: &Request,
    edge_type: usize,
) -> HashMap<(u32, u32), HashMap<u32, bool>> {
    let (edges, rule) = (graph.edge_types[edge_type].by_id(), request.rule(edge_type));
    let is_masked = |row: u32| rule.mask && !is_kept(edge_type, row);
    let reversed: HashSet<_> = (edges.iter())
        .filter(|edge| is_masked(edge.2) && rule.mask_reverses_of.contains(&edge_type))
        .map(|&(source, target, _)| (target, source))
        .collect();
    let mut flags = HashMap::<_, HashMap<_, _>>::new();
    for (id, (source, target, row)) in (0..).zip(edges) {
        let is_out = is_masked(row) || reversed.contains(&(source, target));
        flags
            .entry((source, target))
            .or_default()
            .insert(id, is_out);
    }
    flags
}

impl<'a> Rules<'a> {
    pub fn new(graph: &Graph, request: &'a Request, edge_type: usize) -> Self {
        let (edges, rule) = (&graph.edge_types[edge_type], request.rule(edge_type));
        let mut excluded = HashSet::new();
        let targets = request.links.iter().flat_map(|links| &links.targets);
        for (&source, &target) in request.seeds.iter().zip(targets) {
            excluded.extend(rule.exclude_links.then_some((source, target)));
            excluded.extend(rule.exclude_reversed_links.then_some((target, source)));
        }
        let own = held_out_within(graph, request, edge_type);
        let others = (rule.mask_reverses_of.iter()).filter(|&&other| other != edge_type);
        let reverses: Vec<_> = (others.filter(|&&other| request.rule(other).mask))
            .map(|&other| held_out_within(graph, request, other))
            .collect();

        let mut lists: HashMap<u32, Vec<InEdge>> = HashMap::new();
        for (id, (source, target, row)) in (0..).zip(edges.by_id()) {
            let mut opposite = reverses
                .iter()
                .filter_map(|flags| flags.get(&(target, source)));
            let is_out = own[&(source, target)][&id]
                || opposite.any(|flags| {
                    flags
                        .get(&id)
                        .copied()
                        .unwrap_or(flags.values().any(|&out| out))
                })
                || excluded.contains(&(source, target));
            lists.entry(target).or_default().push(InEdge {
                source,
                id,
                row,
                weight: match (is_out, rule.weight) {
                    (true, _) => 0.0,
                    (_, true) => strength(edge_type, row).into(),
                    _ => 1.0,
                },
                time: (rule.time.then(|| when(edge_type, row).into()))
                    .or(rule.source_time.then(|| born(edges.source_type, source))),
            });
        }
        let by_source_time =
            edges.time.is_none() && graph.node_types[edges.source_type].time.is_some();
        for list in lists.values_mut() {
            list.sort_by_key(|edge| (edge.source, edge.id));
            let order = |edge: &InEdge| match edges.time {
                Some(_) => when(edge_type, edge.row).into(),
                None if by_source_time => born(edges.source_type, edge.source),
                None => 0.0,
            };
            list.sort_by(|left, right| order(left).total_cmp(&order(right)));
        }
        Self {
            request,
            edge_type,
            lists,
            is_sorted: match rule.time {
                true => edges.time.is_some(),
                false => rule.source_time && by_source_time,
            },
            has_mask: rule.mask || !reverses.is_empty(),
            excluded_targets: excluded.iter().map(|pair| pair.1).collect(),
            excluded,
            rule,
        }
    }

    pub fn all(&self, target: u32) -> &[InEdge] {
        self.lists.get(&target).map_or(&[], Vec::as_slice)
    }

    fn is_timely(&self, edge: &InEdge, now: f64) -> bool {
        let (Some(bounds), Some(time)) = (&self.request.time, edge.time) else {
            return true;
        };
        (time < now || (time == now && !bounds.strict))
            && bounds.window.is_none_or(|window| time >= now - window)
    }

    pub fn eligible(&self, target: u32, now: f64) -> impl Iterator<Item = &InEdge> {
        (self.all(target).iter()).filter(move |edge| edge.weight > 0.0 && self.is_timely(edge, now))
    }

    /// The edges that a row draws, with their LABOR weights.
    pub fn draw(
        &self,
        key: Key,
        (row, target, now): (usize, u32, f64),
        fanout: i64,
    ) -> Vec<(InEdge, f32)> {
        let replace = self.request.replace;
        let wanted = Wanted { fanout, replace };
        let mut span = self.all(target).to_vec();
        span.retain(|edge| !self.is_sorted || self.is_timely(edge, now));
        let weights: Vec<f64> = (span.iter())
            .map(|edge| edge.weight * f64::from(self.is_timely(edge, now)))
            .collect();
        if self.request.method != Method::Neighbor {
            let sources: Vec<u32> = span.iter().map(|edge| edge.source).collect();
            let drawn = match self.rule.weight {
                true => picks::by_priority(key, &sources, &weights, wanted),
                false => picks::labor(key, &sources, &weights, wanted),
            };
            return (drawn.into_iter().map(|(rank, weight)| (span[rank], weight))).collect();
        }

        let key = key.with(row as u64);
        let has_time = self.rule.time || self.rule.source_time;
        let is_sifted = self.has_mask || self.excluded_targets.contains(&target);
        let are_alike = !(self.rule.weight || is_sifted) && (self.is_sorted || !has_time);
        let ranks = if has_time && self.request.time.as_ref().is_some_and(|time| time.last) {
            let times: Vec<f64> = span.iter().filter_map(|edge| edge.time).collect();
            picks::latest(key, &weights, &times, (self.rule.weight, wanted))
        } else if are_alike {
            picks::uniform(key, span.len(), wanted)
        } else {
            let stored = self
                .all(target)
                .iter()
                .map(|edge| strength(self.edge_type, edge.row));
            let ceiling = match self.rule.weight {
                true => stored.fold(0.0, f32::max).into(),
                false => 1.0,
            };
            picks::by_rejection(key, &weights, ceiling, wanted)
        };
        ranks.into_iter().map(|rank| (span[rank], 1.0)).collect()
    }
}
