//! The plan for adding columns to a store that exists.

use std::collections::HashSet;
use std::path::Path;

use hopfeed_store::Store;
use hopfeed_store::frame::{Stype, embedded_feature};
use hopfeed_store::manifest::{ColumnEntry, NodeTypeEntry};
use indexmap::IndexMap;

use super::copies::{Copies, TypeColumns, plan_copies};
use super::limits::{MAX_FILES, check_column_names, more_files, num_splits, require};
use super::new_edge_columns::find_reverse;
use super::{Draft, IdFiles, NewEdgeColumns, NodeIds, NodePlan, Owner, Plan, plan_columns};
use crate::input::InputTable;
use crate::spec::{FeatureSpec, NodeSpec, Spec};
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
        if let Some(name) = spec.ambiguous_column() {
            return Err(BuildError::invalid(format!(
                "{name:?} has only `quantize`, and its type has a `file`; to read new rows from \
                 it give `column`, and for the rows of the store use --quantize {name}=DTYPE"
            )));
        }
        let needs_build = |nodes: &NodeSpec| {
            let are_embeddings = |all: &IndexMap<_, FeatureSpec>| {
                !all.is_empty() && all.values().all(|of| of.stype == Stype::Embedding)
            };
            !nodes.foreign_keys.is_empty() || !nodes.stypes.as_ref().is_none_or(are_embeddings)
        };
        require(
            !spec.nodes.values().any(needs_build) && spec.fit_until.is_none(),
            || {
                "of `stypes` only embeddings can be added, and no `foreign_keys`; for the rest, build again".into()
            },
        )?;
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
        for ((name, given), drafted) in spec.nodes.iter().zip(&draft.nodes) {
            let index = find(name, nodes.iter().map(|nodes| nodes.name.clone()))?;
            // The first column of such a table is often a foreign key.
            require(
                !nodes[index].is_keyless || given.file.is_none() || given.id.is_some(),
                || {
                    format!(
                        "{name:?} has no key; write `id = false` for a table of all its rows in order, \
                     or name a column of row numbers as `id` (--id-column)"
                    )
                },
            )?;
            nodes[index].columns = plan_columns(drafted, Some(index), &tables, budget)?;
        }
        let mut plan = Plan {
            tables,
            nodes,
            inputs: Vec::new(),
            edges: Vec::new(),
            copies: Vec::new(),
        };
        let mut edge_columns = Vec::new();
        for name in spec.edges.keys() {
            let index = find(name, manifest.edge_types.iter().map(|edges| edges.name()))?;
            let set = NewEdgeColumns::new(&mut plan, (spec, draft), (store, index), budget)?;
            edge_columns.push(set);
        }
        plan.check_limits(manifest.num_partitions, manifest.heterogeneous)?;
        for nodes in &plan.nodes {
            plan.check_node_rows(nodes, plan.known_count(nodes).unwrap_or(0))?;
        }
        Ok(Self { plan, edge_columns })
    }

    /// Checks the new columns against those of the store, and returns the copies to make.
    pub fn check_columns(
        &self,
        spec: &Spec,
        store: &Store,
        may_replace: bool,
    ) -> Result<Vec<Copies>> {
        let (manifest, types) = (&store.manifest, self.types(store));
        let has_new = types.iter().any(|of| !of.new.is_empty());
        require(has_new || !spec.quantize.is_empty(), || {
            "there is no column to add".into()
        })?;
        let copies = plan_copies(spec, &types, manifest.num_partitions)?;
        let (mut names, old_files) = (Vec::new(), manifest.files().count());
        let splits = self.plan.nodes.iter().map(|of| num_splits(&of.columns));
        let mut files = old_files + splits.sum::<usize>();
        for of in &types {
            let time = match of.owner {
                Owner::Nodes(index) => &manifest.node_types[index].time,
                Owner::Edges(index) => &manifest.edge_types[index].time,
            };
            let new_names: HashSet<_> = of.new.iter().map(|new| &new.name).collect();
            let is_replaced = |old: &&ColumnEntry| new_names.contains(&old.name);
            files += of.new.len() * manifest.num_partitions;
            for old @ ColumnEntry { name, .. } in of.stored.iter().filter(is_replaced) {
                files -= old.num_files();
                require(time.as_ref() != Some(name), || {
                    format!("the edges are in order of {name:?}; to change it, build again")
                })?;
                require(old.frame.is_none(), || {
                    format!("{name:?} holds fitted features; to change them, build again")
                })?;
                require(may_replace, || {
                    format!("the store has {name:?} already; pass --overwrite to replace it")
                })?;
                warn_of_dropped_copies(of, old, &copies);
            }
            check_embeddings(of)?;
            let kept = (of.stored.iter().filter(|old| !is_replaced(old))).map(|old| &*old.name);
            names.push(kept.chain(of.new.iter().map(|new| &*new.name)).collect());
        }
        let files = files.saturating_add_signed(more_files(&copies));
        require(files <= MAX_FILES.max(old_files), || {
            format!(
                "the store would have {files} files, over the limit of {MAX_FILES}; join columns \
                 into one, or build it again with fewer --partitions"
            )
        })?;
        check_column_names(&names, store.is_plain())?;
        Ok(copies)
    }

    fn types<'a>(&'a self, store: &'a Store) -> Vec<TypeColumns<'a>> {
        let manifest = &store.manifest;
        let of_nodes = (manifest.node_types.iter().zip(&self.plan.nodes).enumerate()).map(
            |(index, (entry, nodes))| TypeColumns {
                owner: Owner::Nodes(index),
                name: entry.name.clone(),
                reverse: None,
                rows: self.plan.estimated_count(nodes),
                new: nodes.columns.iter().collect(),
                stored: &entry.columns,
            },
        );
        let of_edges = manifest
            .edge_types
            .iter()
            .enumerate()
            .map(|(index, entry)| {
                let sets = (self.edge_columns.iter()).filter(|set| set.types.contains(&index));
                let reverse = find_reverse(store, &store.edge_types[index]);
                TypeColumns {
                    owner: Owner::Edges(index),
                    name: entry.name(),
                    reverse: reverse.map(|at| manifest.edge_types[at].name()),
                    rows: entry.num_edges(),
                    new: sets.flat_map(|set| &set.columns).collect(),
                    stored: &entry.columns,
                }
            });
        of_nodes.chain(of_edges).collect()
    }
}

/// Only a text shares its name with an embedding, which is its own.
fn check_embeddings(of: &TypeColumns) -> Result<()> {
    let frames = of.stored.iter().flat_map(|column| &column.frame);
    let others = frames.filter(|frame| frame.stype != Stype::TextEmbedded);
    let taken: HashSet<_> = (others.flat_map(|of| &of.features).map(|of| &*of.name)).collect();
    (of.new.iter().filter_map(|new| embedded_feature(&new.name))).try_for_each(|name| {
        require(!taken.contains(name), || {
            format!(
                "{:?} has the feature {name:?} already; rename the embedding",
                of.name
            )
        })
    })
}

fn warn_of_dropped_copies(of: &TypeColumns, replaced: &ColumnEntry, planned: &[Copies]) {
    let is_own = |copies: &&Copies| copies.owner == of.owner && copies.column == replaced.name;
    let again = (planned.iter().find(is_own)).map_or(&[][..], |copies| &copies.to_write);
    for dtype in replaced.quantized.iter().map(|copy| copy.dtype) {
        if !again.contains(&dtype) {
            let name = format!("{}/{}", of.name, replaced.name);
            tracing::warn!(
                "replacing {name:?} drops its copy in {dtype}; to make one of the new rows, add \
                 --quantize {name}={dtype}"
            );
        }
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
        is_keyless: entry.is_keyless,
        columns: Vec::new(),
        frame: None,
    }
}
