//! Decides where each node type's ids come from, and in what form they are kept.

use std::path::PathBuf;

use hopfeed_schema::IdFacts;
use hopfeed_store::{IdKind, MAX_NODES};

use super::column::ColumnPlan;
use super::{EdgeInput, Mention};
use crate::input::InputTable;
use crate::spec::NodeSpec;
use crate::{BuildError, Result};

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
        /// Whether `NA` and the like are ids, and not missing values.
        keeps_nulls: bool,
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

const TEXT_IDS: &str = "pass --text-ids (`text_ids` in a spec)";

fn kind_of(facts: &IdFacts, keeps_nulls: bool) -> IdKind {
    let fits = |kind: &IdKind| {
        [facts.lowest, facts.highest]
            .iter()
            .all(|&id| kind.fixed_key(id).is_some())
    };
    match facts.has_text || facts.words > 0 || keeps_nulls && facts.first_null.is_some() {
        true => IdKind::Text,
        false => [IdKind::Int64, IdKind::Uint64]
            .into_iter()
            .find(fits)
            .unwrap_or(IdKind::Decimal),
    }
}

/// A column of an edge table that holds ids of the node type.
struct End<'a> {
    file: &'a InputTable,
    field: usize,
    /// Its place among the table's ids and keys.
    place: usize,
    drops_unknown: bool,
}

impl End<'_> {
    fn facts(&self) -> &IdFacts {
        &self.file.id_facts[self.place]
    }
}

/// Also gives the words that complete "the id is not ...".
pub(super) fn choose(
    tables: &[InputTable],
    (index, spec): (usize, &NodeSpec),
    own_table: Option<usize>,
    columns: &[ColumnPlan],
    inputs: &[EdgeInput],
) -> Result<(NodeIds, String)> {
    let mut ends = Vec::new();
    for input in inputs {
        let of_type = (input.pass.mentions.iter()).filter(|end| end.nodes == index);
        let place = |table: usize, field: usize| {
            let fields = tables[table].layout.id_fields();
            (fields.iter().rposition(|&other| other == field)).expect("it was inferred")
        };
        ends.extend(of_type.map(|&Mention { table, field, .. }| End {
            file: &tables[table],
            field,
            place: place(table, field),
            drops_unknown: input.drop_unknown,
        }));
    }
    if let Some(file) = own_table
        .filter(|_| spec.is_keyless())
        .map(|at| &tables[at])
    {
        let (count, path) = (node_count(file.rows())?, file.path());
        let known_as = format!("a row number below {count} of {path:?}, which has no key");
        return Ok((NodeIds::Counted { first: 0, count }, known_as));
    }
    if let Some(table) = own_table {
        let file = &tables[table];
        let facts = &file.id_facts[0];
        node_count(file.rows())?;
        if !spec.text_ids {
            check_listed_ids(file, &ends)?;
        }
        let known_as = format!("in the node table {:?}; add it there", file.path());
        return Ok((
            NodeIds::Listed {
                table,
                kind: kind_of(facts, true),
            },
            known_as,
        ));
    }

    let mut sizes = (ends.iter())
        .filter_map(|end| Some((end.file.matrix()?.shape[end.place], end.file.path())));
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
    for end in &ends {
        all.merge(end.facts(), 0);
        mentions += end.file.rows();
    }
    if !spec.text_ids {
        refuse_stray_text(&ends, all.has_number)?;
    }
    let (kind, bytes) = (kind_of(&all, spec.text_ids), all.bytes);
    let known_as = "an end of any edge; list the nodes in --nodes, or pass --num-nodes".into();
    Ok((
        NodeIds::Occurring {
            kind,
            mentions,
            bytes,
            keeps_nulls: spec.text_ids,
        },
        known_as,
    ))
}

/// Refuses rows that are probably no nodes, and ids that only their spelling keeps from matching.
fn check_listed_ids(file: &InputTable, ends: &[End]) -> Result<()> {
    let (facts, field) = (&file.id_facts[0], file.layout.ids[0]);
    if let Some(row) = facts.first_null {
        return Err(file.explain(row, field, |id| {
            format!("the id {id} looks like a missing value; remove the row, or {TEXT_IDS} if it is a node")
        }));
    }
    let is_integers = |facts: &IdFacts| facts.has_number && !facts.has_text;
    if let (Some(row), 1, true) = (facts.first_word, facts.words, is_integers(facts))
        && ends
            .iter()
            .all(|end| end.facts().words == 0 && !end.facts().has_text)
    {
        return Err(file.explain(row, field, |id| {
            format!(
                "only the id {id} is text; remove a total or a note, or {TEXT_IDS} if it is a node"
            )
        }));
    }
    let float = |id: &str| {
        format!(
            "the id {id} looks like a float, and ids match only as they are spelled; write integers, or {TEXT_IDS}"
        )
    };
    for end in ends.iter().filter(|_| !kind_of(facts, true).is_fixed()) {
        match (facts.first_float, end.facts().first_float) {
            (Some(row), _) if facts.words == 0 && !facts.has_number && end.facts().has_number => {
                return Err(file.explain(row, field, float));
            }
            (None, Some(row)) if facts.has_number => {
                return Err(end.file.explain(row, end.field, float));
            }
            _ => {}
        }
    }
    Ok(())
}

/// With no table to check them against, ids that are probably damage would become nodes.
fn refuse_stray_text(ends: &[End], has_number: bool) -> Result<()> {
    for end in ends {
        let (file, field, facts) = (end.file, end.field, end.facts());
        if let Some(row) = facts.first_float {
            return Err(file.explain(row, field, |id| {
                format!("the id {id} looks like a float; write integers, or {TEXT_IDS} to take ids as they are spelled")
            }));
        }
        if let Some(row) = facts.first_null.filter(|_| !end.drops_unknown) {
            return Err(file.explain(row, field, |id| {
                format!("the id {id} looks like a missing value; drop such edges with --drop-unknown, or {TEXT_IDS} if it is a node")
            }));
        }
        if let Some(row) = facts.first_word.filter(|_| has_number) {
            return Err(file.explain(row, field, |id| {
                format!("the id {id} is text and others are numbers; remove the row, or {TEXT_IDS} if it is an edge")
            }));
        }
    }
    Ok(())
}
