//! The twin of a batch's extras and of the edges from its seeds.

use serde_json::{Value, json};

use super::{Row, Twin};
use crate::graphs::{FEATURES, feature};
use crate::saved::Graph;
use crate::serving::Received;

#[derive(Clone, Debug)]
pub struct Extra {
    /// Without a `reduction`, the rows are those of its source type.
    pub edge_type: usize,
    pub hops: usize,
    /// Its id and width. Without one, the column `x`.
    pub table: Option<(String, u64)>,
    pub reduction: Option<&'static str>,
    pub without_loops: bool,
    pub keep: bool,
}

/// What the tests' tables hold. Their sums depend on the order.
pub fn table_value(node: u32, at: u64) -> f32 {
    ((u64::from(node) * 31 + at * 17) % 1_001) as f32 / 7.0 - 70.0
}

impl Extra {
    pub fn json(&self, graph: &Graph, name: usize) -> Value {
        let edges = &graph.edge_types[self.edge_type];
        let mut extra = json!({"name": name.to_string(), "hops": self.hops});
        match (&self.table, self.reduction) {
            (_, Some("COUNT")) => {}
            (Some((id, _)), _) => extra["table"] = json!(id),
            _ => extra["column"] = json!(format!("n{}/x", edges.source_type)),
        }
        if let Some(reduction) = self.reduction {
            extra["neighborhood"] = json!({
                "edge_type": graph.name_of(edges),
                "reduction": reduction,
                "without_loops": self.without_loops,
                "keep": self.keep && self.table.is_none() && reduction != "COUNT",
            });
        }
        extra
    }
}

impl Twin<'_> {
    fn first_rows(&self, node_type: usize, hops: usize) -> &[Row] {
        let reached = &self.nodes[node_type];
        &reached.rows[..reached.per_hop[..=hops].iter().sum::<u32>() as usize]
    }

    /// Returns how many edges were summed.
    pub(super) fn compare_extra(&self, name: usize, extra: &Extra, batch: &Received) -> usize {
        let edges = &self.graph.edge_types[extra.edge_type];
        let width = extra.table.as_ref().map_or(FEATURES, |table| table.1);
        let value = |node: u32, at: u64| match extra.table {
            Some(_) => table_value(node, at),
            None => feature(edges.source_type, node, at) as f32,
        };
        let owner = extra
            .reduction
            .map_or(edges.source_type, |_| edges.target_type);
        let (rows, name) = (
            self.first_rows(owner, extra.hops),
            format!("n{owner}/extra/{name}"),
        );
        let sources_of = |row: &Row| -> Vec<u32> {
            let is_loop = |source| edges.source_type == edges.target_type && source == row.node;
            let eligible = self.rules[extra.edge_type].eligible(row.node, self.times[row.group]);
            (eligible.map(|edge| edge.source))
                .filter(|&source| !(extra.without_loops && is_loop(source)))
                .collect()
        };
        let lists: Vec<Vec<u32>> = match extra.reduction {
            None => rows.iter().map(|row| vec![row.node]).collect(),
            Some(_) => rows.iter().map(sources_of).collect(),
        };
        if extra.reduction == Some("COUNT") {
            let counts = lists.iter().map(|list| list.len() as i64);
            assert!(counts.eq(batch.get::<i64>(&name)), "{extra:?}");
            return 0;
        }
        let reduced = |list: &[u32], at: u64| {
            let sum = list.iter().fold(0.0, |sum, &node| sum + value(node, at));
            match extra.reduction {
                Some("MEAN") => sum / list.len().max(1) as f32,
                _ => sum,
            }
        };
        let expected = (lists.iter()).flat_map(|list| (0..width).map(|at| reduced(list, at)));
        let received: Vec<f32> = match (&extra.table, extra.reduction) {
            (None, None) => (batch.get::<i32>(&name).iter().map(|&x| x as f32)).collect(),
            _ => batch.get(&name),
        };
        assert_eq!(batch.shape(&name), [rows.len() as u64, width]);
        assert!(expected.eq(received), "{extra:?} of {:?}", self.request);
        lists.iter().map(Vec::len).sum()
    }

    pub(super) fn compare_seed_edges(&self, batch: &Received) -> usize {
        let compare = |(index, edges)| {
            let name = format!("{}/sampled/seed_edges", self.graph.name_of(edges));
            let seeds = self.first_rows(edges.source_type, 0).len() as u32;
            let mut found = self.induced(index);
            found.retain(|edge| edge.source < seeds);
            let sources = found.iter().map(|edge| edge.source);
            let ends = sources.chain(found.iter().map(|edge| edge.target));
            assert!(ends.eq(batch.get::<u32>(&name)), "{:?}", self.request);
            found.len()
        };
        self.graph.edge_types.iter().enumerate().map(compare).sum()
    }
}
