//! The plan for adding columns to a store that exists.

use std::path::Path;

use super::limits::{check_column_names, require};
use super::{
    ColumnPlan, Draft, IdFiles, NodeIds, NodePlan, Plan, check_all_rows, edge_order, plan_columns,
};
use crate::build::input::Table;
use crate::build::spec::{Reduction, Spec};
use crate::build::work::Budget;
use crate::build::{BuildError, Result};
use crate::store::manifest::{ColumnEntry, NodeTypeEntry};
use crate::store::{Store, reverse_of};

pub struct Addition {
    /// Has every node type of the store, and no edges.
    pub plan: Plan,
    /// New columns, each set with the edge types that get it.
    pub edge_columns: Vec<(Vec<ColumnPlan>, Vec<usize>)>,
}

impl Addition {
    /// What can be refused before any file is read.
    pub fn check_spec(spec: &Spec) -> Result<()> {
        let changes_nodes =
            (spec.nodes.values()).any(|nodes| nodes.count.is_some() || nodes.time.is_some());
        let changes_edges = spec.edges.values().any(|edges| {
            let rewrites = edges.undirected
                || edges.coalesce
                || edges.self_loops.is_some()
                || edges.drop_unknown;
            rewrites
                || edges.count.is_some()
                || edges.time.is_some()
                || !edges.split.shares.is_empty()
        });
        require(!changes_nodes && !changes_edges, || {
            "only columns and splits can be added, and no random split of edges; for the rest, build again".into()
        })
    }

    pub fn new(
        spec: &Spec,
        draft: &Draft,
        tables: Vec<Table>,
        budget: Budget,
        (folder, store): (&Path, &Store),
    ) -> Result<Self> {
        let manifest = &store.manifest;
        let mut nodes: Vec<NodePlan> = (manifest.node_types.iter())
            .map(|entry| stored_nodes(folder, entry))
            .collect();
        for (name, drafted) in spec.nodes.keys().zip(&draft.nodes) {
            let index = find(name, nodes.iter().map(|nodes| nodes.name.clone()))?;
            nodes[index].columns = plan_columns(drafted, Some(index), &tables, budget)?;
        }
        let mut edge_columns = Vec::new();
        for ((name, given), drafted) in spec.edges.iter().zip(&draft.edges) {
            let names = || manifest.edge_types.iter().map(|edges| edges.name());
            let mut types = vec![find(name, names())?];
            let entry = &manifest.edge_types[types[0]];
            let reverse = [&*entry.target, &reverse_of(&entry.relation), &entry.source].join("/");
            match find(&reverse, names()) {
                found if given.reverse => types.push(found?),
                Ok(_) if !spec.edges.contains_key(&reverse) => {
                    tracing::warn!(
                        "{reverse} does not get these columns; `reverse = true` in a spec gives it them"
                    );
                }
                _ => {}
            }
            let columns = plan_columns(drafted, None, &tables, budget)?;
            for entry in types.iter().map(|&index| &manifest.edge_types[index]) {
                let owners =
                    "edge ids (the input's rows, then one for each node if loops were added)";
                check_all_rows(&tables, &columns, entry.num_ids, owners)?;
                for column in &drafted.columns {
                    let takes_first = column.spec.reduce == Some(Reduction::First);
                    require(
                        takes_first || !entry.coalesced && column.spec.reduce.is_none(),
                        || {
                            format!(
                                "only a build merges edges; to give {:?} the first row of each merged edge, \
                             pass --reduce NAME=first, and otherwise build again",
                                column.name
                            )
                        },
                    )?;
                }
            }
            if let Some(table) = drafted.table {
                edge_order::check(&tables, table, store, &store.edge_types[types[0]])?;
            }
            edge_columns.push((columns, types));
        }
        let plan = Plan {
            tables,
            nodes,
            inputs: Vec::new(),
            edges: Vec::new(),
        };
        plan.check_limits(manifest.num_partitions)?;
        for nodes in &plan.nodes {
            plan.check_node_rows(nodes, plan.known_count(nodes).unwrap_or(0))?;
        }
        Ok(Self { plan, edge_columns })
    }

    pub fn check_names(&self, store: &Store, may_replace: bool) -> Result<()> {
        let manifest = &store.manifest;
        let of_nodes = (manifest.node_types.iter().zip(&self.plan.nodes))
            .map(|(entry, nodes)| (&entry.columns, &entry.time, nodes.columns.iter().collect()));
        let of_edges = manifest
            .edge_types
            .iter()
            .enumerate()
            .map(|(index, entry)| {
                let sets = self
                    .edge_columns
                    .iter()
                    .filter(|(_, types)| types.contains(&index));
                (
                    &entry.columns,
                    &entry.time,
                    sets.flat_map(|(columns, _)| columns).collect(),
                )
            });
        let types: Vec<(&Vec<ColumnEntry>, &Option<String>, Vec<&ColumnPlan>)> =
            of_nodes.chain(of_edges).collect();
        require(types.iter().any(|(.., new)| !new.is_empty()), || {
            "there is no column to add".into()
        })?;
        let mut names = Vec::new();
        for (old, time, new) in types {
            let is_replaced = |old: &&ColumnEntry| new.iter().any(|new| new.name == old.name);
            for ColumnEntry { name, .. } in old.iter().filter(is_replaced) {
                require(time.as_ref() != Some(name), || {
                    format!("the edges are in order of {name:?}; to change it, build again")
                })?;
                require(may_replace, || {
                    format!("the store has {name:?} already; pass --overwrite to replace it")
                })?;
            }
            let kept = old
                .iter()
                .filter(|old| !is_replaced(old))
                .map(|old| &*old.name);
            names.push(kept.chain(new.iter().map(|new| &*new.name)).collect());
        }
        check_column_names(&names, store.is_plain())
    }
}

fn find(name: &str, known: impl Iterator<Item = String>) -> Result<usize> {
    let known: Vec<String> = known.collect();
    known.iter().position(|other| other == name).ok_or_else(|| {
        BuildError::invalid(format!(
            "the store has no type {name:?}; choose from {known:?} with --type"
        ))
    })
}

fn stored_nodes(store: &Path, entry: &NodeTypeEntry) -> NodePlan {
    let count = entry.bounds.last().map_or(0, |&count| count as u32);
    NodePlan {
        name: entry.name.clone(),
        ids: match &entry.original_ids {
            None => NodeIds::Counted {
                first: entry.first_id,
                count,
            },
            Some(ids) => NodeIds::Stored {
                files: IdFiles {
                    kind: ids.kind,
                    keys: store.join(&ids.keys.path),
                    offsets: store.join(&ids.offsets.as_ref().unwrap_or(&ids.keys).path),
                },
                count,
            },
        },
        known_as: format!("among the store's nodes {:?}; remove the row", entry.name),
        columns: Vec::new(),
    }
}
