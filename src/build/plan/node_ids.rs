//! Decides where each node type's ids come from, and in what form they are kept.

use std::path::PathBuf;

use super::column::ColumnPlan;
use super::{Mention, Pass};
use crate::build::input::{IdFacts, Table};
use crate::build::spec::NodeSpec;
use crate::build::{BuildError, Result};
use crate::store::{IdKind, MAX_NODES};

#[derive(Clone, Debug)]
pub struct IdFiles {
    pub kind: IdKind,
    pub keys: PathBuf,
    /// Unused for a fixed kind.
    pub offsets: PathBuf,
}

pub enum NodeIds {
    /// Ids count up from `first`.
    Counted { first: i64, count: u32 },
    /// The rows of a table.
    Listed { table: usize, kind: IdKind },
    /// The ids at the ends of the edges, ascending.
    Occurring {
        kind: IdKind,
        mentions: u64,
        bytes: u64,
    },
    /// Those of the store that columns are added to.
    Stored { files: IdFiles, count: u32 },
}

pub fn node_count(count: u64) -> Result<u32> {
    u32::try_from(count).map_err(|_| {
        BuildError::invalid(format!(
            "{count} nodes are more than the {MAX_NODES} that one type can hold; make them several types"
        ))
    })
}

fn kind_of(facts: &IdFacts) -> IdKind {
    let fits = |kind: &IdKind| {
        [facts.lowest, facts.highest]
            .iter()
            .all(|&id| kind.fixed_key(id).is_some())
    };
    match facts.has_text {
        true => IdKind::Text,
        false => [IdKind::Int64, IdKind::Uint64]
            .into_iter()
            .find(fits)
            .unwrap_or(IdKind::Decimal),
    }
}

/// Also gives the words that complete "the id is not ...".
pub(super) fn choose<'a>(
    tables: &[Table],
    (index, spec): (usize, &NodeSpec),
    own_table: Option<usize>,
    columns: &[ColumnPlan],
    edge_passes: impl Iterator<Item = &'a Pass>,
) -> Result<(NodeIds, String)> {
    if let Some(table) = own_table {
        let file = &tables[table];
        let (facts, count) = (&file.id_facts[0], node_count(file.rows())?);
        if let (Some(row), 1, 2.., false) = (facts.first_word, facts.words, count, file.is_vetted) {
            let doubt = |id: &str| {
                format!("only the id {id} is text; if it is a total or a note, remove it")
            };
            tracing::warn!("{}", file.explain(row, file.layout.ids[0], doubt));
        }
        if let Some(row) = (facts.first_float).filter(|_| facts.words == 0 && !file.is_vetted) {
            let doubt = |id: &str| {
                format!("the id {id} looks like a float; ids match only as they are spelled")
            };
            tracing::warn!("{}", file.explain(row, file.layout.ids[0], doubt));
        }
        let known_as = format!("in the node table {:?}; add it there", file.path());
        return Ok((
            NodeIds::Listed {
                table,
                kind: kind_of(facts),
            },
            known_as,
        ));
    }

    // Each end of an edge table that is of this type, with its place in the table's ids.
    let ends: Vec<(&Mention, usize)> = edge_passes
        .flat_map(|pass| pass.mentions.iter().zip(0..))
        .filter(|(mention, _)| mention.nodes == index)
        .collect();
    let mut sizes = (ends.iter()).filter_map(|(mention, end)| {
        let file = &tables[mention.table];
        Some((file.matrix()?.shape[*end], file.path()))
    });
    if let Some((size, path)) = sizes.next() {
        if let Some(other) = sizes
            .map(|(other, _)| other)
            .chain(spec.count)
            .find(|&other| other != size)
        {
            let problem = format!(
                "gives one node type both {size} and {other} nodes; a matrix that is not square joins two types, in a spec"
            );
            return Err(BuildError::file(path, problem));
        }
        let known_as = format!("from 1 to {size}, as the sizes in {path:?} say");
        return Ok((
            NodeIds::Counted {
                first: 1,
                count: node_count(size)?,
            },
            known_as,
        ));
    }
    // A mask follows the numbers, whatever the ids are.
    let aligned = columns
        .iter()
        .filter(|column| !column.name.ends_with("_mask"));
    let files = aligned
        .filter_map(ColumnPlan::extract)
        .map(|extract| &tables[extract.table]);
    let counting = files
        .min_by_key(|file| file.is_text())
        .filter(|_| spec.count.is_none());
    // A header or a blank line that is misjudged would shift every row, and nothing would show it.
    if let Some(file) = counting.filter(|file| file.is_text()) {
        let problem = format!(
            "has {} rows; confirm the count of nodes with --num-nodes (`count` in a spec)",
            file.rows()
        );
        return Err(BuildError::file(file.path(), problem));
    }
    let of_column = counting.map(|file| (file.rows(), format!("rows in {:?}", file.path())));
    if let Some((count, counted_by)) = spec
        .count
        .map(|count| (count, "nodes".into()))
        .or(of_column)
    {
        let known_as = format!(
            "a row number from 0 to below {count}, the count of {counted_by}; other ids need a \
             table of them in --nodes (`file` in a spec)"
        );
        return Ok((
            NodeIds::Counted {
                first: 0,
                count: node_count(count)?,
            },
            known_as,
        ));
    }

    let (mut all, mut mentions) = (IdFacts::default(), 0);
    for (mention, end) in &ends {
        all.merge(&tables[mention.table].id_facts[*end], 0);
        mentions += tables[mention.table].rows();
    }
    if !spec.text_ids {
        refuse_stray_text(tables, &ends, all.has_number)?;
    }
    let (kind, bytes) = (kind_of(&all), all.bytes);
    let known_as = "an end of any edge; list the nodes in --nodes, or pass --num-nodes".into();
    Ok((
        NodeIds::Occurring {
            kind,
            mentions,
            bytes,
        },
        known_as,
    ))
}

/// With no table to check them against, ids that are probably damage would become nodes.
fn refuse_stray_text(tables: &[Table], ends: &[(&Mention, usize)], has_number: bool) -> Result<()> {
    let remedy = "pass --text-ids (`text_ids` in a spec)";
    for (mention, end) in ends {
        let (file, field) = (&tables[mention.table], mention.field);
        let facts = &file.id_facts[*end];
        if let Some(row) = facts.first_float {
            return Err(file.explain(row, field, |id| {
                format!("the id {id} looks like a float; write integers, or {remedy} to take ids as they are spelled")
            }));
        }
        if let Some(row) = facts.first_null {
            return Err(file.explain(row, field, |id| {
                format!("the id {id} looks like a missing value; remove the row, or {remedy} if it is a node")
            }));
        }
        if let Some(row) = facts.first_word.filter(|_| has_number) {
            return Err(file.explain(row, field, |id| {
                format!("the id {id} is text and others are numbers; remove the row, or {remedy} if it is an edge")
            }));
        }
    }
    Ok(())
}
