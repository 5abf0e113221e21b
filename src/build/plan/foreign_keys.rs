//! Turns a table's foreign keys into edges from its rows, under the names that RelBench gives them.

use super::draft::TypeDraft;
use super::limits::require;
use super::{EdgeInput, Mention, Pass};
use crate::Result;
use crate::input::InputTable;
use crate::spec::Spec;
use crate::work::Budget;

/// An edge's source is its row, so the pass of such an input mentions only the targets.
#[derive(Clone, Copy, Debug)]
pub struct ForeignKey {
    pub drops_dangling: bool,
}

/// What can be refused before any file is read.
pub(super) fn check(spec: &Spec) -> Result<()> {
    for (name, nodes) in &spec.nodes {
        require(
            !nodes.drop_unknown || !nodes.foreign_keys.is_empty(),
            || {
                format!(
                    "{name:?} has `drop_unknown`, which is about its `foreign_keys`, and has none"
                )
            },
        )?;
        for (column, target) in &nodes.foreign_keys {
            require(spec.nodes.contains_key(target), || {
                format!(
                    "the foreign key {column:?} of {name:?} names {target:?}, which is no node \
                     type; add [nodes.{target:?}]"
                )
            })?;
            super::check_name(&relation(column), "relation")?;
        }
    }
    Ok(())
}

/// A key would be taken for a row number, where it was probably meant for the column of its name.
pub(super) fn check_numbered_targets(
    spec: &Spec,
    drafts: &[TypeDraft],
    tables: &[InputTable],
) -> Result<()> {
    for (column, target) in spec.nodes.values().flat_map(|nodes| &nodes.foreign_keys) {
        let (index, _, nodes) = spec.nodes.get_full(target).expect("it was checked");
        let has_column = |table: usize| tables[table].layout.fields.names.contains(column);
        let is_numbered = nodes.is_keyless() && !nodes.foreign_keys.contains_key(column);
        require(
            !(is_numbered && drafts[index].table.is_some_and(has_column)),
            || {
                format!(
                    "the foreign key {column:?} would hold row numbers of {target:?}, which has `id = \
                 false` but also a column of that name; make that its `id`"
                )
            },
        )?;
    }
    Ok(())
}

pub(super) fn relation(column: &str) -> String {
    format!("f2p_{column}")
}

/// An input for each key, by table and then in the spec's order.
pub(super) fn inputs(
    spec: &Spec,
    drafts: &[TypeDraft],
    tables: &[InputTable],
    budget: Budget,
) -> Vec<EdgeInput> {
    let mut inputs = Vec::new();
    for ((source, nodes), drafted) in spec.nodes.iter().zip(drafts) {
        let Some(table) = drafted.table else { continue };
        for ((column, target), &field) in nodes.foreign_keys.iter().zip(&tables[table].layout.keys)
        {
            let mention = Mention {
                table,
                field,
                nodes: spec.nodes.get_index_of(target).expect("it was checked"),
            };
            let (name, pass) = (
                format!("{source}/{}/{target}", relation(column)),
                Pass::new(budget, tables, vec![mention], &[], 1),
            );
            inputs.push(EdgeInput {
                foreign_key: Some(ForeignKey {
                    drops_dangling: nodes.drop_unknown,
                }),
                // A null key is always dropped.
                drop_unknown: true,
                ..EdgeInput::of_ends(&name, pass, tables[table].rows())
            });
        }
    }
    inputs
}
