//! A graph's nodes in blocks, each of which will become a run of parts, and their bounds on weight.

use std::ops::Range;

use super::graph::Graph;

/// A part may be this share of the mean size above it or below it.
pub const SLACK_DIVISOR: u32 = 25;

/// The least and the most nodes in a part.
#[derive(Clone, Copy)]
pub struct Goal {
    mean: f64,
    least: u64,
    most: u64,
}

impl Goal {
    pub fn new(nodes: u32, parts: u32) -> Self {
        let [nodes, parts, divisor] = [nodes, parts, SLACK_DIVISOR].map(u64::from);
        Self {
            mean: nodes as f64 / parts as f64,
            least: (nodes * (divisor - 1))
                .div_ceil(parts * divisor)
                .min(nodes / parts),
            most: (nodes * (divisor + 1) / (parts * divisor)).max(nodes.div_ceil(parts)),
        }
    }
}

/// A block's label is the place of its first part among all.
pub struct Blocks {
    pub labels: Vec<u32>,
    /// By label: the count of parts, which is 0 where no block starts.
    pub widths: Vec<u32>,
    pub goal: Goal,
}

/// By label. Both bounds are 0 where no block starts.
#[derive(Clone)]
pub struct Weights {
    pub now: Vec<u64>,
    pub least: Vec<u64>,
    pub most: Vec<u64>,
}

impl Blocks {
    pub fn one(graph: &dyn Graph, goal: Goal, parts: Range<u32>) -> Self {
        let mut widths = vec![0; parts.len()];
        widths[0] = parts.len() as u32;
        Self {
            labels: vec![0; graph.num_nodes() as usize],
            widths,
            goal,
        }
    }

    pub fn count(&self) -> u32 {
        self.widths.iter().filter(|&&width| width > 0).count() as u32
    }

    /// A block of several parts gets half of their slack, and leaves the rest to its own halves.
    pub fn weights(&self, graph: &dyn Graph) -> Weights {
        let mut now = vec![0; self.widths.len()];
        for (node, &label) in (0..).zip(&self.labels) {
            now[label as usize] += u64::from(graph.weight(node));
        }
        let Goal { mean, least, most } = self.goal;
        let bounds = |of_part: u64, round: fn(f64) -> f64| {
            let bound = move |&width: &u32| match width {
                1 => of_part,
                _ => round(mean.midpoint(of_part as f64) * f64::from(width)) as u64,
            };
            self.widths.iter().map(bound).collect()
        };
        Weights {
            now,
            least: bounds(least, f64::floor),
            most: bounds(most, f64::ceil),
        }
    }
}

impl Weights {
    /// For the two halves of a block, which share out what it has beyond their bounds.
    pub fn of_halves(total: u64, widths: [u32; 2], goal: Goal) -> Self {
        let share = |width: u32| total as f64 * f64::from(width) / f64::from(widths[0] + widths[1]);
        let slack = |width: u32| {
            (goal.most - goal.least) as f64 * f64::from(width) / if width == 1 { 2.0 } else { 4.0 }
        };
        let bound = |width: u32, sign: f64| {
            let (even, own) = (goal.mean * f64::from(width), share(width));
            match sign > 0.0 {
                true => (even + slack(width)).floor().max(own.ceil()) as u64,
                false => (even - slack(width)).ceil().min(own.floor()) as u64,
            }
        };
        Self {
            now: vec![0; 2],
            least: widths.map(|width| bound(width, -1.0)).into(),
            most: widths.map(|width| bound(width, 1.0)).into(),
        }
    }

    pub fn shift(&mut self, weight: u32, from: u32, to: u32) {
        self.now[from as usize] -= u64::from(weight);
        self.now[to as usize] += u64::from(weight);
    }

    /// How much weight lies outside the bounds.
    pub fn excess(&self) -> u64 {
        let of_block = |label: usize| {
            let now = self.now[label];
            now.saturating_sub(self.most[label]) + self.least[label].saturating_sub(now)
        };
        (0..self.now.len()).map(of_block).sum()
    }
}
