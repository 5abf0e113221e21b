//! Converts rows that come after a store was built, by the store's own schema.
//!
//! An append and a request's own rows both go this way, so they give the same graph. A table is
//! first bound to its types. Its blocks are then converted as they are read. Ids are looked up only
//! at the end, since a key may name a row of any of the tables.

mod bind;
mod columns;
mod duplicates;
mod edges;
mod nodes;
mod tables;
mod target;
mod updates;

use std::fmt::Display;

pub use bind::{Binding, LABEL_COLUMNS};
use columns::ColumnReader;
use hopfeed_store::manifest::{EdgeTypeEntry, Manifest};
use hopfeed_store::schema::{EdgeSchema, NodeSchema, Schema};
use hopfeed_store::{Delta, NewEdges, Store, StoreReader};
pub use tables::{Owner, types_of_tables};
use target::Target;
pub use target::Vocabularies;

use crate::{Conversion, IdFacts, Misfit, Values};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Append,
    /// A row whose id is in the store replaces that node's columns.
    Update,
    /// The rows of a request, whose labels and splits are not known yet.
    Request,
}

/// What is wrong with the rows of a type's table.
#[derive(Debug)]
pub struct Refused {
    pub owner: Owner,
    /// `None` if it is about no one row.
    pub row: Option<usize>,
    pub problem: String,
}

pub enum Failure<Reading> {
    Refused(Refused),
    Reading(Reading),
}

impl<Reading> From<Refused> for Failure<Reading> {
    fn from(refused: Refused) -> Self {
        Self::Refused(refused)
    }
}

impl Owner {
    fn refuse(self, row: usize, problem: impl Display) -> Refused {
        Refused {
            owner: self,
            row: Some(row),
            problem: problem.to_string(),
        }
    }

    fn refuse_all(self, problem: impl Display) -> Refused {
        Refused {
            row: None,
            ..self.refuse(0, problem)
        }
    }
}

/// The ids in one column of a table.
#[derive(Default)]
struct Keys {
    /// As [`Conversion::Keys`] writes them.
    framed: Vec<u8>,
    /// A byte for each row.
    nulls: Vec<u8>,
}

/// What has been read for one type.
#[derive(Default)]
struct TypeRows<'a> {
    /// `None` without a table of its own.
    rows: Option<usize>,
    /// The nodes' own ids if they are given, or the edges' ends.
    ids: Vec<Keys>,
    /// With the edge type of each.
    foreign_keys: Vec<(usize, Keys)>,
    /// Empty until the type is bound.
    columns: Vec<ColumnReader<'a>>,
    /// For edges that come from a table of nodes.
    of_nodes: Option<NodeTable>,
}

#[derive(Clone, Copy)]
struct NodeTable {
    node_type: usize,
    /// The end of each row's edge that is the row's own node: 0 for the source, 1 for the target.
    own_end: Option<usize>,
}

pub struct Converter<'a> {
    store: &'a Store,
    schema: &'a Schema,
    vocabularies: &'a Vocabularies,
    mode: Mode,
    nodes: Vec<TypeRows<'a>>,
    edges: Vec<TypeRows<'a>>,
}

/// Whether converting needs the edges of earlier appends.
pub fn reads_edges((manifest, schema): (&Manifest, &Schema), mode: Mode) -> bool {
    let compares = |entry: &EdgeTypeEntry| {
        (schema.edges.get(&entry.name()))
            .is_some_and(|of| of.coalesce || of.adds_loops || entry.undirected && !of.multigraph)
    };
    mode == Mode::Update || manifest.edge_types.iter().any(compares)
}

impl<'a> Converter<'a> {
    pub fn new(
        (store, schema): (&'a Store, &'a Schema),
        vocabularies: &'a Vocabularies,
        mode: Mode,
    ) -> Self {
        let unread = |count: usize| Vec::from_iter((0..count).map(|_| TypeRows::default()));
        Self {
            store,
            schema,
            vocabularies,
            mode,
            nodes: unread(store.node_types.len()),
            edges: unread(store.edge_types.len()),
        }
    }

    fn rows_of(&mut self, owner: Owner) -> &mut TypeRows<'a> {
        match owner {
            Owner::Nodes(index) => &mut self.nodes[index],
            Owner::Edges(index) => &mut self.edges[index],
        }
    }

    fn node_schema(&self, index: usize) -> Option<&'a NodeSchema> {
        self.schema.nodes.get(&self.store.node_types[index].name)
    }

    fn edge_schema(&self, index: usize) -> Option<&'a EdgeSchema> {
        self.schema.edges.get(&self.store.edge_types[index].name)
    }

    /// Gives the type a reader for each of its columns, unless it has them.
    fn start(&mut self, owner: Owner) {
        if self.rows_of(owner).columns.is_empty() {
            let targets = Target::all((self.store, self.schema), owner);
            let readers = targets.map(|target| ColumnReader::new(target, self.vocabularies));
            self.rows_of(owner).columns = readers.collect();
        }
    }

    /// Converts the next block of a table. `values` is asked for the binding's fields.
    pub fn add<'v>(
        &mut self,
        binding: &Binding,
        rows: usize,
        values: &dyn Fn(usize) -> &'v Values,
    ) -> Result<(), Misfit> {
        let store = self.store;
        let own = self.rows_of(binding.owner);
        let keys = (own.ids.iter_mut()).chain(own.foreign_keys.iter_mut().map(|(_, keys)| keys));
        for (keys, id) in keys.zip(&binding.ids) {
            let (ids, nodes) = (values(id.field), &store.node_types[id.node_type]);
            let labelled = |misfit: Misfit| Misfit {
                problem: format!("in {}, {}", binding.label(id.field), misfit.problem),
                ..misfit
            };
            keys.add(ids, rows, (nodes.original_ids.kind(), id))
                .map_err(labelled)?;
        }
        for (index, source) in &binding.columns {
            own.columns[*index].add(source, rows, (values, binding))?;
        }
        if let Some(count) = own.rows.as_mut().filter(|_| binding.is_own_table) {
            *count += rows;
        }
        Ok(())
    }

    /// The memory that the rows take so far.
    pub fn bytes(&self) -> usize {
        let of_type = |rows: &TypeRows| {
            let keys = rows
                .ids
                .iter()
                .chain(rows.foreign_keys.iter().map(|of| &of.1));
            keys.map(|keys| keys.framed.len()).sum::<usize>()
                + rows.columns.iter().map(ColumnReader::bytes).sum::<usize>()
        };
        self.nodes.iter().chain(&self.edges).map(of_type).sum()
    }

    pub fn finish<Reader: StoreReader + ?Sized>(
        mut self,
        reader: &Reader,
    ) -> Result<Delta, Failure<Reader::Error>> {
        if self.mode == Mode::Update && self.nodes.iter().all(|of| of.ids.is_empty()) {
            let of_nodes = (self.nodes.iter().position(|of| of.rows.is_some())).map(Owner::Nodes);
            if let Some(owner) =
                of_nodes.or((self.edges.iter().position(|of| of.rows.is_some())).map(Owner::Edges))
            {
                let problem = "an update replaces the rows of nodes, and no table names any; give their ids, or their numbers in `n_id`, or append without it";
                return Err(owner.refuse_all(problem).into());
            }
        }
        let numbering = (0..self.nodes.len()).map(|index| self.number(index));
        let mut numbered = numbering.collect::<Result<Vec<_>, _>>()?;
        let listed = self.list_edges(&mut numbered, reader)?;
        let mut delta = Delta {
            nodes: Vec::new(),
            edges: vec![NewEdges::default(); self.edges.len()],
        };
        for (index, numbers) in numbered.into_iter().enumerate() {
            delta.nodes.push(self.new_nodes(index, numbers, reader)?);
        }
        for edges in listed {
            self.add_edges(edges, &mut delta, reader)?;
        }
        Ok(delta)
    }
}

impl Keys {
    fn add(
        &mut self,
        ids: &Values,
        rows: usize,
        (kind, field): (hopfeed_store::IdKind, &bind::IdField),
    ) -> Result<(), Misfit> {
        let (mut facts, start) = (IdFacts::default(), self.framed.len());
        match field.may_be_unknown {
            true => facts.observe_keys(ids, rows)?,
            false => facts.observe(ids, rows)?,
        };
        Conversion::Keys(kind).apply(&[ids], rows, &|_| String::new(), &mut self.framed)?;
        let is_null = |row| match field.takes_any_text {
            true => ids.spell(row).is_empty(),
            false => ids.is_null_id(row),
        };
        self.nulls
            .extend((0..rows).map(|row| u8::from(is_null(row))));
        let keys = crate::converted_keys(&self.framed[start..]).enumerate();
        let mut odd = keys.filter(|&(row, (_, key))| key.is_empty() && !is_null(row));
        let float = facts
            .first_float
            .filter(|_| (field.makes_nodes || field.drops_unknown) && !field.takes_any_text);
        let (row, problem) = match (odd.next(), float) {
            (Some((row, _)), _) if field.makes_nodes || !field.drops_unknown => (
                row,
                "is not of the store's kind of ids, which are integers of 64 bits",
            ),
            (_, Some(row)) if !kind.is_fixed() => {
                (row as usize, "looks like a float; write integers")
            }
            _ => return Ok(()),
        };
        let problem = format!("the id {} {problem}", crate::quoted(&ids.spell(row)));
        Err(Misfit { row, problem })
    }

    /// Each key, and whether it is a missing value.
    fn iter(&self) -> impl Iterator<Item = (&[u8], bool)> {
        let keys = crate::converted_keys(&self.framed).map(|(_, key)| key);
        keys.zip(self.nulls.iter().map(|&null| null != 0))
    }
}
