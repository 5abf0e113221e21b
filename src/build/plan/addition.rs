//! The plan for adding columns to a store that exists.

use std::collections::HashSet;
use std::path::Path;

use hopfeed_store::Store;
use hopfeed_store::manifest::{ColumnEntry, NodeTypeEntry};

use super::limits::{MAX_FILES, check_column_names, num_splits, require};
use super::{ColumnPlan, Draft, IdFiles, NewEdgeColumns, NodeIds, NodePlan, Plan, plan_columns};
use crate::input::InputTable;
use crate::spec::Spec;
use crate::work::Budget;
use crate::{BuildError, Result};

pub struct Addition {
    /// Has every node type of the store, and no edge type. Its inputs are ends to check.
    pub plan: Plan,
    pub edge_columns: Vec<NewEdgeColumns>,
}

impl Addition {
    /// What can be refused before any file is read.
    pub fn check_spec(spec: &Spec) -> Result<()> {
        let changes_nodes =
            (spec.nodes.values()).any(|nodes| nodes.count.is_some() || nodes.time.is_some());
        let changes_edges = spec.edges.values().any(|edges| {
            let rewrites = edges.undirected
                || edges.multigraph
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
        tables: Vec<InputTable>,
        budget: Budget,
        (folder, store): (&Path, &Store),
    ) -> Result<Self> {
        draft.check_tables(&tables)?;
        let manifest = &store.manifest;
        let mut nodes: Vec<NodePlan> = (manifest.node_types.iter())
            .map(|entry| stored_nodes(folder, entry))
            .collect();
        for (name, drafted) in spec.nodes.keys().zip(&draft.nodes) {
            let index = find(name, nodes.iter().map(|nodes| nodes.name.clone()))?;
            nodes[index].columns = plan_columns(drafted, Some(index), &tables, budget)?;
        }
        let mut plan = Plan {
            tables,
            nodes,
            inputs: Vec::new(),
            edges: Vec::new(),
        };
        let mut edge_columns = Vec::new();
        for name in spec.edges.keys() {
            let index = find(name, manifest.edge_types.iter().map(|edges| edges.name()))?;
            let set = NewEdgeColumns::new(&mut plan, (spec, draft), (store, index), budget)?;
            edge_columns.push(set);
        }
        plan.check_limits(manifest.num_partitions)?;
        for nodes in &plan.nodes {
            plan.check_node_rows(nodes, plan.known_count(nodes).unwrap_or(0))?;
        }
        Ok(Self { plan, edge_columns })
    }

    pub fn check_columns(&self, store: &Store, may_replace: bool) -> Result<()> {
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
                    .filter(|set| set.types.contains(&index));
                (
                    &entry.columns,
                    &entry.time,
                    sets.flat_map(|set| &set.columns).collect(),
                )
            });
        let types: Vec<(&Vec<ColumnEntry>, &Option<String>, Vec<&ColumnPlan>)> =
            of_nodes.chain(of_edges).collect();
        require(types.iter().any(|(.., new)| !new.is_empty()), || {
            "there is no column to add".into()
        })?;
        let (mut names, old_files) = (Vec::new(), manifest.files().count());
        let splits = self.plan.nodes.iter().map(|of| num_splits(&of.columns));
        let mut files = old_files + splits.sum::<usize>();
        for (old, time, new) in types {
            let new_names: HashSet<_> = new.iter().map(|new| &new.name).collect();
            let is_replaced = |old: &&ColumnEntry| new_names.contains(&old.name);
            files += new.len() * manifest.num_partitions;
            for ColumnEntry {
                name, parts, split, ..
            } in old.iter().filter(is_replaced)
            {
                files -= parts.len() + split.iter().count();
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
        require(files <= MAX_FILES.max(old_files), || {
            format!(
                "the store would have {files} files, over the limit of {MAX_FILES}; join columns \
                 into one, or build it again with fewer --partitions"
            )
        })?;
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
