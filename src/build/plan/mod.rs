//! Turns a spec and the inferred schema of its files into all that the stages need to know.

mod addition;
mod column;
mod copies;
mod describe;
mod draft;

mod foreign_keys;
mod frames;
mod keyed;
mod limits;
mod misreading;
mod new_edge_columns;
mod node_ids;
mod parts;
mod pass;
mod remembering;

pub use addition::Addition;
use column::Planner;
pub use column::{ColumnPlan, Origin, total_row_bytes};
pub use copies::Copies;
use draft::TypeDraft;
pub use draft::{Draft, Goal};
pub use foreign_keys::ForeignKey;
pub use frames::{FeaturePlan, FrameColumn, FramePlan};
pub use hopfeed_schema::Draw;
pub use hopfeed_schema::later::Owner;
use hopfeed_store::reverse_of;
pub use keyed::keyed_groups;
use limits::require;
pub use limits::{MAX_PARTITIONS, check_name};
pub use new_edge_columns::NewEdgeColumns;
pub use node_ids::{IdFiles, NodeIds, node_count};
pub use parts::{add_outer_constants, check_order, is_hidden, is_wild, list as list_parts};
pub use pass::{Mention, Pass};

use super::input::InputTable;
use super::spec::{EdgeSpec, SelfLoops, Spec};
use super::work::Budget;
use super::{BuildError, Result};

pub struct Plan {
    pub tables: Vec<InputTable>,
    pub nodes: Vec<NodePlan>,
    pub inputs: Vec<EdgeInput>,
    pub edges: Vec<EdgePlan>,
    /// Empty for an addition, whose copies depend on what the store has.
    pub copies: Vec<Copies>,
}

pub struct NodePlan {
    pub name: String,
    pub ids: NodeIds,
    /// Completes "the id is not ...".
    pub known_as: String,
    pub is_keyless: bool,
    pub columns: Vec<ColumnPlan>,
    pub frame: Option<FramePlan>,
}

/// A table of edges, which gives one edge type, and a second if it is also reversed.
pub struct EdgeInput {
    pub name: String,
    /// Mentions the sources and the targets, or only the targets of a foreign key.
    pub pass: Pass,
    pub foreign_key: Option<ForeignKey>,
    pub rows: u64,
    pub columns: Vec<ColumnPlan>,
    pub undirected: bool,
    /// A pair that is listed in both directions would be stored twice in each.
    pub refuses_both_directions: bool,
    pub coalesce: bool,
    /// PyG's `to_undirected` doubles a loop before it merges, which doubles a sum. OGB's
    /// loader keeps both copies.
    pub doubles_loops: bool,
    pub self_loops: Option<SelfLoops>,
    pub drop_unknown: bool,
    /// Ids have 64 bits, however few there are.
    pub has_wide_ids: bool,
}

pub struct EdgePlan {
    pub input: usize,
    pub is_reversed: bool,
    pub source: usize,
    pub relation: String,
    pub target: usize,
}

impl Plan {
    pub fn new(
        spec: &Spec,
        draft: &Draft,
        tables: Vec<InputTable>,
        budget: Budget,
        partitions: usize,
    ) -> Result<Self> {
        draft.check_tables(&tables)?;
        let mut inputs = foreign_keys::inputs(spec, &draft.nodes, &tables, budget);
        for (listed, drafted) in spec.edges.iter().zip(&draft.edges) {
            let (ends, _) = split_name(spec, listed.0)?;
            inputs.push(EdgeInput::new(listed, drafted, ends, &tables, budget)?);
        }
        let mut edges = Vec::<EdgePlan>::new();
        for (index, input) in inputs.iter().enumerate() {
            let (ends, relation) = split_name(spec, &input.name)?;
            let has_reverse = input.foreign_key.is_some() || spec.edges[&input.name].reverse;
            let mut directions = vec![(false, ends, relation.to_owned())];
            directions
                .extend(has_reverse.then(|| (true, [ends[1], ends[0]], reverse_of(relation))));
            for (is_reversed, [source, target], relation) in directions {
                check_name(&relation, "relation")?;
                let is_same = |other: &EdgePlan| {
                    (other.source, &other.relation, other.target) == (source, &relation, target)
                };
                require(!edges.iter().any(is_same), || {
                    format!(
                        "the relation {relation:?} is both listed and made by `reverse` or a foreign key; drop one"
                    )
                })?;
                edges.push(EdgePlan {
                    input: index,
                    is_reversed,
                    source,
                    relation,
                    target,
                });
            }
        }

        foreign_keys::check_numbered_targets(spec, &draft.nodes, &tables)?;
        let mut nodes = Vec::new();
        for (index, ((name, given), drafted)) in spec.nodes.iter().zip(&draft.nodes).enumerate() {
            let columns = plan_columns(drafted, Some(index), &tables, budget)?;
            let (ids, known_as) =
                node_ids::choose(&tables, (index, given), drafted.table, &columns, &inputs)?;
            let frame = (drafted.table.filter(|_| !drafted.features.is_empty())).map(|table| {
                let fitted = (&columns[..], spec.fit_until);
                FramePlan::new((table, &drafted.features), fitted, &tables, budget)
            });
            nodes.push(NodePlan {
                frame: frame.transpose()?,
                name: name.clone(),
                ids,
                known_as,
                is_keyless: given.is_keyless(),
                columns,
            });
        }
        let mut plan = Self {
            tables,
            nodes,
            inputs,
            edges,
            copies: Vec::new(),
        };
        plan.type_empty_times();
        plan.copies = plan.plan_copies(spec, partitions)?;
        plan.check_limits(partitions, spec.heterogeneous)?;
        for nodes in &plan.nodes {
            (plan.known_count(nodes)).map_or(Ok(()), |count| plan.check_node_rows(nodes, count))?;
        }
        Ok(plan)
    }

    /// What can be refused before any file is read.
    pub fn check_spec(spec: &Spec) -> Result<()> {
        require(!spec.nodes.is_empty(), || {
            "the spec has no [nodes.NAME]".into()
        })?;
        (spec.nodes.keys()).try_for_each(|name| check_name(name, "node type"))?;
        foreign_keys::check(spec)?;
        frames::check_fit_until(spec)?;
        (spec.edges.keys()).try_for_each(|name| split_name(spec, name).map(drop))
    }

    /// The column of the sources that orders an edge type, unless it has a time of its own.
    pub fn source_time(&self, edges: &EdgePlan) -> Option<usize> {
        let has_own = time_column(&self.inputs[edges.input].columns).is_some();
        time_column(&self.nodes[edges.source].columns).filter(|_| !has_own)
    }

    pub fn known_count(&self, nodes: &NodePlan) -> Option<u64> {
        match nodes.ids {
            NodeIds::Counted { count, .. } | NodeIds::Stored { count, .. } => Some(count.into()),
            NodeIds::Listed { table, .. } => Some(self.tables[table].rows()),
            NodeIds::Occurring { .. } => None,
        }
    }

    pub fn estimated_count(&self, nodes: &NodePlan) -> u64 {
        match nodes.ids {
            // Ids that occur have a mean degree of ten, at a guess.
            NodeIds::Occurring { mentions, .. } => mentions / 20,
            _ => self.known_count(nodes).unwrap_or(0),
        }
    }

    pub fn check_node_rows(&self, nodes: &NodePlan, count: u64) -> Result<()> {
        check_all_rows(&self.tables, &nodes.columns, count, "nodes")
    }

    /// A table without rows does not show what its times are, so they are like the others.
    fn type_empty_times(&mut self) {
        let of_nodes = self.nodes.iter_mut().flat_map(|nodes| &mut nodes.columns);
        let of_edges = self.inputs.iter_mut().flat_map(|input| &mut input.columns);
        let (empty, others): (Vec<_>, Vec<_>) = (of_nodes.chain(of_edges))
            .filter(|column| column.is_time)
            .partition(|time| {
                time.extract()
                    .is_some_and(|of| self.tables[of.table].rows() == 0)
            });
        if let Some(other) = others.first() {
            for time in empty {
                (time.dtype, time.is_timestamp, time.is_seconds) =
                    (other.dtype, other.is_timestamp, other.is_seconds);
            }
        }
    }

    /// Every pass that mentions nodes, with a name for its scratch files. The edges come first.
    pub fn passes(&self) -> impl Iterator<Item = (String, &Pass)> {
        let of_edges = (self.inputs.iter().enumerate())
            .map(|(index, input)| (edge_pass_name(index), &input.pass));
        let of_columns = self.nodes.iter().enumerate().flat_map(|(index, nodes)| {
            keyed_groups(&nodes.columns)
                .map(move |(places, pass)| (column_pass_name(index, places[0]), pass))
        });
        of_edges.chain(of_columns)
    }
}

impl NodePlan {
    /// What a node takes in its type's columns, without the values of its lists.
    pub fn fixed_row_bytes(&self) -> usize {
        let of_frame = self.frame.iter().flat_map(FramePlan::columns);
        total_row_bytes(&self.columns) + of_frame.map(|of| of.row_bytes()).sum::<usize>()
    }
}

pub fn edge_pass_name(input: usize) -> String {
    format!("input{input}")
}

pub fn column_pass_name(nodes: usize, column: usize) -> String {
    format!("keyed{nodes}.{column}")
}

pub fn time_column(columns: &[ColumnPlan]) -> Option<usize> {
    columns.iter().position(|column| column.is_time)
}

fn split_name<'a>(spec: &Spec, name: &'a str) -> Result<([usize; 2], &'a str)> {
    let [source, relation, target] = name.split('/').collect::<Vec<_>>()[..] else {
        return Err(BuildError::invalid(format!(
            "name the edges {name:?} as \"SOURCE/RELATION/TARGET\""
        )));
    };
    let find = |end: &str| {
        spec.nodes.get_index_of(end).ok_or_else(|| {
            BuildError::invalid(format!(
                "the edges {name:?} end at {end:?}, which is no node type; add [nodes.{end:?}]"
            ))
        })
    };
    Ok(([find(source)?, find(target)?], relation))
}

fn plan_columns(
    drafted: &TypeDraft,
    nodes: Option<usize>,
    tables: &[InputTable],
    budget: Budget,
) -> Result<Vec<ColumnPlan>> {
    let own = drafted.table.map(|table| &tables[table]);
    let planner = Planner {
        tables,
        budget,
        nodes,
        own,
    };
    let columns = drafted.columns.iter().map(|column| planner.plan(column));
    let mut columns = columns.collect::<Result<Vec<_>>>()?;
    let aligned = columns.iter().filter_map(ColumnPlan::extract);
    let mut aligned = aligned.map(|extract| &tables[extract.table]);
    if let Some(first) = own.or_else(|| aligned.next()) {
        aligned.try_for_each(|table| parts::check_order(table, first))?;
    }
    keyed::size_passes(&mut columns, tables, budget);
    Ok(columns)
}

impl EdgeInput {
    /// A table that is read only for its ends.
    fn of_ends(name: &str, pass: Pass, rows: u64) -> Self {
        Self {
            name: name.into(),
            pass,
            foreign_key: None,
            rows,
            columns: Vec::new(),
            undirected: false,
            refuses_both_directions: false,
            coalesce: false,
            doubles_loops: false,
            self_loops: None,
            drop_unknown: false,
            has_wide_ids: false,
        }
    }

    fn new(
        (name, spec): (&String, &EdgeSpec),
        drafted: &TypeDraft,
        ends: [usize; 2],
        tables: &[InputTable],
        budget: Budget,
    ) -> Result<Self> {
        let table = drafted.table.expect("the draft requires a file");
        let (file, columns) = (&tables[table], plan_columns(drafted, None, tables, budget)?);
        if let Some(count) = spec.count.filter(|&count| count != file.rows()) {
            let problem = format!(
                "{} rows for {count} edges; if it was cut short, copy it again",
                file.rows()
            );
            return Err(BuildError::file(file.path(), problem));
        }
        check_all_rows(tables, &columns, file.rows(), "edges")?;
        let undirected = spec.undirected || misreading::is_symmetric(file);
        require(
            ends[0] == ends[1] || !undirected && spec.self_loops.is_none(),
            || {
                format!(
                    "the edges {name:?} join two types, so they cannot be undirected or have loops; `reverse` adds the other direction"
                )
            },
        )?;
        let mention = |end: usize| Mention {
            table,
            field: file.layout.ids[end],
            nodes: ends[end],
        };
        let others: Vec<usize> = (columns
            .iter()
            .filter_map(ColumnPlan::extract)
            .map(|extract| extract.table))
        .collect();
        let value_bytes = total_row_bytes(&columns);
        Ok(Self {
            name: name.clone(),
            pass: Pass::new(
                budget,
                tables,
                vec![mention(0), mention(1)],
                &others,
                value_bytes,
            ),
            foreign_key: None,
            rows: file.rows(),
            columns,
            undirected,
            refuses_both_directions: undirected && !spec.coalesce && !spec.multigraph,
            coalesce: spec.coalesce,
            doubles_loops: spec.undirected && (spec.coalesce || spec.doubles_loops),
            self_loops: spec.self_loops,
            drop_unknown: spec.drop_unknown,
            has_wide_ids: false,
        })
    }
}

fn check_all_rows(
    tables: &[InputTable],
    columns: &[ColumnPlan],
    expected: u64,
    owners: &str,
) -> Result<()> {
    columns
        .iter()
        .try_for_each(|column| match column.extract() {
            Some(extract) => check_rows(&tables[extract.table], &column.name, expected, owners),
            None => Ok(()),
        })
}

fn check_rows(table: &InputTable, name: &str, expected: u64, owners: &str) -> Result<()> {
    match table.rows() {
        rows if rows == expected => Ok(()),
        rows => Err(BuildError::file(
            table.path(),
            format!("{rows} rows for {expected} {owners}; {name:?} needs one each"),
        )),
    }
}
