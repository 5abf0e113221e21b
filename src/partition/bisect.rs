//! Halves blocks, each by a small multilevel run on its own subgraph.

use std::collections::BinaryHeap;
use std::io;

use rayon::prelude::*;

use super::Context;
use super::blocks::{Blocks, Goal, SLACK_DIVISOR, Weights};
use super::coarsen::Hierarchy;
use super::contract::{Groups, contract};
use super::graph::{CoarseGraph, Graph};
use super::ratings::NO_LABEL;
use super::refine::improve;

const COARSEST_NODES: u32 = 64;

/// Halves every block as often as leaves at most `wanted`, or all the way if that is every part.
/// Returns whether there are more blocks now.
pub fn extend(
    graph: &dyn Graph,
    blocks: &mut Blocks,
    wanted: u32,
    context: Context,
) -> io::Result<bool> {
    let (count, parts) = (blocks.count(), blocks.widths.len() as u32);
    let depth = if wanted == parts {
        u32::BITS
    } else {
        (wanted / count).max(1).ilog2()
    };
    if depth == 0 || count == parts {
        return Ok(false);
    }
    let groups = Groups::by_label(&blocks.labels, parts);
    let (places, labels, goal) = (groups.places(), &blocks.labels, blocks.goal);
    let wide = (0..parts)
        .into_par_iter()
        .filter(|&label| blocks.widths[label as usize] > 1);
    let split_block = |label: u32| {
        let (width, context) = (blocks.widths[label as usize], context.with(label.into()));
        let own = subgraph(graph, (labels, &places), (label, groups.of(label)), context)?;
        Ok((label, split(&own, (width, depth), goal, context)?))
    };
    for (label, inner) in wide.map(split_block).collect::<io::Result<Vec<_>>>()? {
        (groups.of(label).iter().zip(inner))
            .for_each(|(&node, inner)| blocks.labels[node as usize] = label + inner);
        let width = blocks.widths[label as usize];
        set_widths(
            &mut blocks.widths[label as usize..][..width as usize],
            depth,
        );
    }
    Ok(true)
}

fn halves(width: u32) -> [u32; 2] {
    [width / 2, width - width / 2]
}

fn set_widths(widths: &mut [u32], depth: u32) {
    widths[0] = widths.len() as u32;
    if depth > 0 && widths.len() > 1 {
        let (first, second) = widths.split_at_mut(halves(widths.len() as u32)[0] as usize);
        set_widths(first, depth - 1);
        set_widths(second, depth - 1);
    }
}

/// That of the `members`, which are the nodes with this label. `places` are theirs among those.
fn subgraph(
    graph: &dyn Graph,
    (labels, places): (&[u32], &[u32]),
    (label, members): (u32, &[u32]),
    context: Context,
) -> io::Result<CoarseGraph> {
    let place = |node: u32| match labels[node as usize] == label {
        true => places[node as usize],
        false => NO_LABEL,
    };
    let alone = |place: u32| &members[place as usize..][..1];
    contract(graph, (members.len() as u32, alone), place, context)
}

/// For each node, the first part of its block among these `width`.
fn split(
    graph: &CoarseGraph,
    (width, depth): (u32, u32),
    goal: Goal,
    context: Context,
) -> io::Result<Vec<u32>> {
    let widths = halves(width);
    let mut sides = bisect(graph, widths, goal, context)?;
    let groups = Groups::by_label(&sides, 2);
    let places = groups.places();
    let of_side = |side: u32| {
        let (width, members, context) = (
            widths[side as usize],
            groups.of(side),
            context.with(side.into()),
        );
        match depth > 1 && width > 1 {
            true => split(
                &subgraph(graph, (&sides, &places), (side, members), context)?,
                (width, depth - 1),
                goal,
                context,
            ),
            false => Ok(vec![0; members.len()]),
        }
    };
    let (first, second) = rayon::join(|| of_side(0), || of_side(1));
    let inner = [first?, second?];
    for (side, place) in sides.iter_mut().zip(places) {
        *side = *side * widths[0] + inner[*side as usize][place as usize];
    }
    Ok(sides)
}

/// The side of each node, 0 or 1.
fn bisect(
    graph: &CoarseGraph,
    widths: [u32; 2],
    goal: Goal,
    context: Context,
) -> io::Result<Vec<u32>> {
    let total: u32 = graph.weights.iter().sum();
    if total == 0 {
        return Ok(Vec::new());
    }
    let bounds = Weights::of_halves(total.into(), widths, goal);
    let run = |context: Context| {
        let mut hierarchy = Hierarchy::new(
            graph,
            COARSEST_NODES,
            |_| total / SLACK_DIVISOR / 2,
            context,
        )?;
        let coarsest = hierarchy.coarsest();
        let attempt = |number: u64| {
            let (mut sides, mut weights) = grow(coarsest, &bounds, context.with(number));
            let found = improve(coarsest, (&mut sides, &mut weights), false, context)?;
            Ok::<_, io::Error>((found, sides, weights))
        };
        let tries = if context.is_thorough { 6 } else { 2 };
        let tries = (0..tries).map(attempt).collect::<io::Result<Vec<_>>>()?;
        let (mut found, mut sides, mut weights) = tries
            .into_iter()
            .min_by_key(|of| of.0)
            .expect("there is a try");
        while hierarchy.uncoarsen(&mut sides) {
            found = improve(
                hierarchy.coarsest(),
                (&mut sides, &mut weights),
                false,
                context,
            )?;
        }
        Ok((found, sides))
    };
    let runs = (0..if context.is_thorough { 2u64 } else { 1 }).into_par_iter();
    let runs = runs
        .map(|number| run(context.with(number)))
        .collect::<io::Result<Vec<_>>>()?;
    Ok(runs
        .into_iter()
        .min_by_key(|of| of.0)
        .expect("there is a run")
        .1)
}

/// Side 0 starts at a random node, and takes the node that lowers the cut most until it is full.
fn grow(graph: &dyn Graph, bounds: &Weights, context: Context) -> (Vec<u32>, Weights) {
    let (count, mut buffer, mut weights) = (graph.num_nodes(), Vec::new(), bounds.clone());
    weights.now[1] = (0..count).map(|node| u64::from(graph.weight(node))).sum();
    let outside = |node| {
        -graph
            .links(node, &mut buffer)
            .iter()
            .map(|link| i64::from(link[1]))
            .sum::<i64>()
    };
    let (mut gains, mut sides) = (
        Vec::from_iter((0..count).map(outside)),
        vec![1; count as usize],
    );
    let first = context.key.below(count.into()) as u32;
    let (mut unreached, mut frontier) = ((first..count).chain(0..first), BinaryHeap::new());
    while 2 * weights.now[0] < weights.least[0] + weights.most[0] {
        let Some(node) = frontier
            .pop()
            .map(|(_, node)| node)
            .or_else(|| unreached.next())
        else {
            break;
        };
        if sides[node as usize] == 1
            && weights.now[0] + u64::from(graph.weight(node)) <= weights.most[0]
        {
            sides[node as usize] = 0;
            weights.shift(graph.weight(node), 1, 0);
            for &[other, weight] in graph.links(node, &mut buffer) {
                gains[other as usize] += 2 * i64::from(weight);
                frontier
                    .extend((sides[other as usize] == 1).then_some((gains[other as usize], other)));
            }
        }
    }
    (sides, weights)
}
