//! Plans new columns for stored edges: which types get them, what a row stands for, and which
//! tables have ends to check. Rewriting a table, as Spark does, reorders its rows.

use std::collections::BTreeSet;

use hopfeed_store::manifest::EdgeTypeEntry;
use hopfeed_store::{EdgeType, IdKind, Store, reverse_of};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::draft::{Draft, TypeDraft};
use super::limits::require;
use super::misreading::SAMPLE_ROWS;
use super::{ColumnPlan, EdgeInput, Mention, Pass, Plan, check_all_rows, plan_columns};
use crate::Result;
use crate::input::InputTable;
use crate::spec::{IdSearch, Reduction, Role, Spec, Wanted};
use crate::work::Budget;

pub struct NewEdgeColumns {
    pub columns: Vec<ColumnPlan>,
    /// The edge type, and its reverse relation if that has the same edges under the same ids.
    pub types: Vec<usize>,
    pub rows: u64,
    /// Otherwise there is a row for each edge id.
    pub by_input_row: bool,
    /// The inputs of the plan that list the ends of these rows.
    pub ends: Vec<usize>,
}

impl NewEdgeColumns {
    /// Adds the tables of ends to the plan, whose ids are then numbered as in a build.
    pub(super) fn new(
        plan: &mut Plan,
        (spec, draft): (&Spec, &Draft),
        (store, edge_type): (&Store, usize),
        budget: Budget,
    ) -> Result<Self> {
        let (edges, entry) = (
            &store.edge_types[edge_type],
            &store.manifest.edge_types[edge_type],
        );
        let drafted = &draft.edges[spec.edges.get_index_of(&edges.name).expect("it is listed")];
        let mut columns = plan_columns(drafted, None, &plan.tables, budget)?;
        name_masks(&mut columns, store);
        let has_text_ids = [edges.source, edges.target].iter().any(|&nodes| {
            let ids = store.manifest.node_types[nodes].original_ids.as_ref();
            ids.is_some_and(|ids| ids.kind == IdKind::Text)
        });
        let of_columns = columns.iter().filter_map(ColumnPlan::extract);
        let read: BTreeSet<usize> = of_columns.map(|of| of.table).chain(drafted.table).collect();
        let rows = read.last().map_or(0, |&table| plan.tables[table].rows());

        let mut ends = Vec::new();
        for &table in read.iter().filter(|_| !columns.is_empty()) {
            let (file, is_own) = (&plan.tables[table], drafted.table == Some(table));
            let Some(fields) = end_fields((file, table), &columns, is_own, entry, has_text_ids)
            else {
                continue;
            };
            super::check_rows(file, &edges.name, rows, "rows of the new columns")?;
            let mentions =
                (fields.into_iter().zip([edges.source, edges.target])).map(|(field, nodes)| {
                    Mention {
                        table,
                        field,
                        nodes,
                    }
                });
            let pass = Pass::new(budget, &plan.tables, mentions.collect(), &[], 0);
            ends.push(plan.inputs.len());
            plan.inputs
                .push(EdgeInput::of_ends(&edges.name, pass, rows));
        }
        check_all_rows(
            &plan.tables,
            &columns,
            rows,
            "rows of the other new columns",
        )?;
        let mut types = vec![edge_type];
        types.extend(reverse_relation(store, (spec, draft), edges, &columns)?);
        Ok(Self {
            by_input_row: !columns.is_empty()
                && goes_by_input_row(entry, drafted, rows, !ends.is_empty())?,
            columns,
            types,
            rows,
            ends,
        })
    }
}

/// As in a build, a plain graph's edge masks make way for its node masks.
fn name_masks(new: &mut [ColumnPlan], store: &Store) {
    let ([nodes], [edges]) = (&store.node_types[..], &store.edge_types[..]) else {
        return;
    };
    let is_mask = |name: &str| name.ends_with("_mask") && !name.starts_with("edge_");
    let is_taken = |name: &str| {
        nodes.columns.iter().any(|column| column.name == name)
            || (edges.columns.iter()).any(|column| column.name.strip_prefix("edge_") == Some(name))
    };
    if new
        .iter()
        .any(|column| is_mask(&column.name) && is_taken(&column.name))
    {
        let masks = new.iter_mut().filter(|column| is_mask(&column.name));
        masks.for_each(|column| column.name.insert_str(0, "edge_"));
    }
}

/// The ends are those asked for, or are found as in a build. By position they count only in the
/// type's own table, which may have none: so not if they hold fractions, nor if the table starts
/// with values and has more than two other columns.
fn end_fields(
    (file, table): (&InputTable, usize),
    new: &[ColumnPlan],
    is_own: bool,
    entry: &EdgeTypeEntry,
    has_text_ids: bool,
) -> Option<[usize; 2]> {
    if let [source, target] = file.layout.ids[..] {
        return Some([source, target]);
    }
    let extracts = new.iter().filter_map(ColumnPlan::extract);
    let values = extracts
        .filter(|of| is_own && of.table == table)
        .flat_map(|of| of.fields.iter().copied());
    let ends = [(Role::Source, &entry.source), (Role::Target, &entry.target)];
    let wanted = ends.map(|(role, nodes)| Wanted {
        role,
        chosen: None,
        type_name: (entry.source != entry.target).then_some(&**nodes),
    });
    let search = IdSearch {
        wanted: wanted.into(),
        names: &file.layout.fields.names,
        width: file.layout.fields.width,
        claimed: values.collect(),
    };
    let is_free = |field: usize| is_own && field < search.width && !search.claimed.contains(&field);
    let has_two_free = (0..search.width).filter(|&field| is_free(field)).count() == 2;
    let fields: [usize; 2] = match search.find() {
        Ok(found) if search.has_usual_names() => return found.columns.try_into().ok(),
        // The check itself then says whether these are the ends.
        Ok(found) if is_free(0) || has_two_free => found.columns.try_into().ok()?,
        _ => (is_free(0) && is_free(1)).then_some([0, 1])?,
    };
    let is_fraction = |cell: &String| cell.parse().is_ok_and(|number: f64| number.fract() != 0.0);
    let sample = file.layout.sample(&file.parts, &fields, SAMPLE_ROWS);
    (has_text_ids || !sample.iter().flatten().any(is_fraction)).then_some(fields)
}

fn goes_by_input_row(
    entry: &EdgeTypeEntry,
    drafted: &TypeDraft,
    rows: u64,
    has_ends: bool,
) -> Result<bool> {
    let (name, edges) = (entry.name(), entry.num_edges());
    let (listed, loops) = (entry.slots.as_ref()).map_or((edges, 0), |of| (of.rows, of.loops));
    let fits_input = rows == listed || rows == listed + loops;
    require(fits_input || rows == edges, || {
        let or_input =
            (listed != edges).then(|| format!(", or for each of the input's {listed} rows"));
        format!(
            "the new columns have {rows} rows for {edges} edges of {name:?}; give a row for each \
             edge{}",
            or_input.unwrap_or_default()
        )
    })?;
    let reductions = || drafted.columns.iter().map(|column| column.spec.reduce);
    let is_reduced = reductions().any(|reduction| reduction.is_some());
    if is_reduced || entry.coalesced && rows != edges {
        let takes_first = reductions().all(|reduction| reduction == Some(Reduction::First));
        require(takes_first && fits_input, || {
            format!(
                "only a build merges edges; give a row for each of the {edges} edges of {name:?}, \
                 or the input's {listed} rows and --reduce NAME=first, or build again"
            )
        })?;
        return Ok(true);
    }
    let has_gaps = (entry.slots.as_ref()).is_some_and(|slots| slots.used.is_some());
    let is_ambiguous = fits_input && rows == edges && has_gaps && !entry.coalesced;
    require(!is_ambiguous || has_ends, || {
        format!(
            "the {rows} rows could be those of the input of {name:?} or those of its edge_index, \
             which differ; give the input's table with its ends, as --edges"
        )
    })?;
    Ok(rows != edges || is_ambiguous)
}

/// The type whose name says that it is the reverse relation of this one, or the other way round.
pub(super) fn find_reverse(store: &Store, edges: &EdgeType) -> Option<usize> {
    let relation = |edges: &EdgeType| edges.name.split('/').nth(1).unwrap_or_default().to_owned();
    store.edge_types.iter().position(|other| {
        let [own, theirs] = [edges, other].map(relation);
        (other.source, other.target) == (edges.target, edges.source)
            && (theirs == reverse_of(&own) || own == reverse_of(&theirs))
    })
}

/// A reverse relation must agree with its type, so it gets the columns too.
fn reverse_relation(
    store: &Store,
    (spec, draft): (&Spec, &Draft),
    edges: &EdgeType,
    new: &[ColumnPlan],
) -> Result<Option<usize>> {
    let is_asked_for = spec.edges[&edges.name].reverse;
    let Some(index) = find_reverse(store, edges) else {
        require(!is_asked_for, || {
            format!(
                "{:?} has no reverse relation; leave out `reverse`",
                edges.name
            )
        })?;
        return Ok(None);
    };
    let other = &store.edge_types[index];
    let is_new = |name: &String| new.iter().any(|column| column.name == *name);
    if let Some(at) = spec.edges.get_index_of(&other.name) {
        let given = &draft.edges[at].columns;
        let mut stale = (other.columns.iter()).map(|column| &column.name);
        let stale = stale.find(|name| is_new(name) && given.iter().all(|new| new.name != **name));
        require(stale.is_none() && !is_asked_for, || {
            format!(
                "{:?} and {:?} must agree; list only one of them, or give both the same columns \
                 without `reverse`",
                edges.name, other.name
            )
        })?;
        return Ok(None);
    }
    if hash_of_edges(edges, false) == hash_of_edges(other, true) {
        return Ok(Some(index));
    }
    let is_stale = other.columns.iter().any(|column| is_new(&column.name));
    require(!is_asked_for && !is_stale, || {
        format!(
            "{:?} does not list the edges of {:?} in the same order, so it cannot take the same \
             rows; give each its own in one spec",
            other.name, edges.name
        )
    })?;
    Ok(None)
}

fn hash_of_edges(edges: &EdgeType, is_reversed: bool) -> u128 {
    let of_target = |target: u32| {
        edges.adjacency.in_edges(target).map(move |edge| {
            let [from, to] = if is_reversed {
                [target, edge.source]
            } else {
                [edge.source, target]
            };
            u128::from(xxh3_64(bytemuck::bytes_of(&[
                from.into(),
                to.into(),
                edge.id,
            ])))
        })
    };
    let targets = (0..edges.adjacency.num_targets()).into_par_iter();
    targets.flat_map_iter(of_target).sum()
}
