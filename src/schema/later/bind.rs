//! Finds in a table the columns that a type's rows are made of.

use std::collections::BTreeSet;

use hopfeed_store::CLUSTER_COLUMN;
use hopfeed_store::schema::{IdOrigin, Reading, TableSchema};
use hopfeed_store::{Dtype, reverse_of};

use super::columns::Source;
use super::target::Target;
use super::{Converter, Keys, Mode, NodeTable, Owner};
use crate::spec::{IdSearch, Role, Selection, Wanted, is_index};
use crate::{Header, quoted};

/// The first of these that a type has holds its labels.
pub const LABEL_COLUMNS: [&str; 5] = ["y", "label", "labels", "target", "class"];
/// A table without a key may have any other name for something else.
const ROW_NUMBER: &str = "n_id";

pub(super) struct IdField {
    pub field: usize,
    pub node_type: usize,
    /// An id that is not in the store becomes a node.
    pub makes_nodes: bool,
    pub takes_any_text: bool,
    /// It may be null, and so pandas may have made floats of it.
    pub may_be_unknown: bool,
    pub drops_unknown: bool,
}

/// How one table's fields give one type its rows.
pub struct Binding {
    pub(super) owner: Owner,
    pub(super) is_own_table: bool,
    /// Its own ids or its ends, and then its foreign keys.
    pub(super) ids: Vec<IdField>,
    /// By the place of the stored column.
    pub(super) columns: Vec<(usize, Source)>,
    labels: Vec<String>,
}

impl Binding {
    /// Each with whether it holds lists of any length.
    pub fn fields(&self) -> impl Iterator<Item = (usize, bool)> {
        let of_columns = self.columns.iter().flat_map(|(_, source)| source.fields());
        (self.ids.iter().map(|id| (id.field, false))).chain(of_columns)
    }

    pub(super) fn label(&self, field: usize) -> String {
        match self.labels.get(field) {
            Some(name) => format!("column {}", quoted(name)),
            None => format!("column {field}"),
        }
    }
}

/// Finds fields as the schema names them.
struct Finder<'a, Select> {
    header: Header<'a>,
    select: Select,
    /// Positions in a table without names say nothing of a table that has some.
    knows_fields: bool,
}

impl<Select: Fn(&Selection) -> Result<Vec<usize>, String>> Finder<'_, Select> {
    fn named(&self, name: &str) -> Option<usize> {
        let mut names = self.header.names.iter().chain(self.header.constants);
        let at = names.position(|other| other == name)?;
        let mut later = self.header.names.iter().skip(at + 1);
        later.all(|other| other != name).then_some(at)
    }

    /// The fields that it was built from, or else one of its own name.
    fn fields(&self, from: &[String], own_name: &str) -> Result<Found, String> {
        let remembered = (self.knows_fields && !from.is_empty())
            .then(|| (self.select)(&Selection(from.to_vec())));
        match (remembered, self.named(own_name)) {
            (Some(Ok(fields)), _) => Ok(Found::Remembered(fields)),
            (_, Some(field)) => Ok(Found::Own(field)),
            (Some(Err(problem)), None) => {
                Err(format!("{problem}; the store needs it for {own_name:?}"))
            }
            (None, None) if self.header.names.iter().any(|name| name == own_name) => {
                Err(format!("several columns are named {own_name:?}; keep one"))
            }
            (None, None) => Err(format!(
                "no column {own_name:?}, which the store needs for each row; give it, or drop it with `hopfeed remove`"
            )),
        }
    }

    fn one(&self, from: &[String], own_name: &str) -> Result<usize, String> {
        match self.fields(from, own_name)? {
            Found::Own(field) => Ok(field),
            Found::Remembered(fields) if fields.len() == 1 => Ok(fields[0]),
            Found::Remembered(_) => Err(format!("{own_name:?} comes from one column")),
        }
    }

    fn ids(
        &self,
        table: &TableSchema,
        roles: &[(Role, &str)],
        claimed: BTreeSet<usize>,
    ) -> Result<Vec<usize>, String> {
        let is_one_type = matches!(roles, [source, target] if source.1 == target.1);
        let mut wanted = Vec::new();
        for (end, &(role, type_name)) in roles.iter().enumerate() {
            let remembered = table
                .ids
                .get(end)
                .cloned()
                .flatten()
                .filter(|_| self.knows_fields);
            let chosen = remembered.map(|name| {
                let usual = (0..self.header.names.len())
                    .filter(|&at| role.is_usual(&self.header.names[at]));
                match (
                    (self.select)(&Selection(vec![name])),
                    &Vec::from_iter(usual)[..],
                ) {
                    (Ok(fields), _) => Ok(fields[0]),
                    (Err(_), &[field]) if role != Role::Id => Ok(field),
                    (Err(problem), _) => Err(format!("{problem}; the store takes its ids from it")),
                }
            });
            wanted.push(Wanted {
                role,
                chosen: chosen.transpose()?,
                type_name: Some(type_name).filter(|_| !is_one_type),
            });
        }
        if let Some(all) = wanted.iter().map(|of| of.chosen).collect() {
            return Ok(all);
        }
        let Header { names, width, .. } = self.header;
        let search = IdSearch {
            wanted,
            names,
            width,
            claimed,
        };
        // The build's positions say nothing of a table with names, unless they were the usual ones.
        let is_usual =
            |(at, id): (usize, &Option<String>)| id.as_ref().is_none_or(|id| *id == at.to_string());
        let is_sure = self.knows_fields
            || table.ids.iter().enumerate().all(is_usual)
            || search.has_usual_names();
        let found = search
            .find()
            .ok()
            .filter(|_| is_sure)
            .map(|found| found.columns);
        found.ok_or_else(|| {
            "it is unclear which columns hold the ids; name them id, or src and dst".into()
        })
    }
}

enum Found {
    Remembered(Vec<usize>),
    Own(usize),
}

impl<'a> Converter<'a> {
    /// `owners` are the types that one table gives rows, as [`super::types_of_tables`] lists them.
    /// `elsewhere` are the columns that have tables of their own.
    pub fn bind(
        &mut self,
        owners: &[Owner],
        header: Header,
        elsewhere: &[(Owner, usize)],
    ) -> Result<Vec<Binding>, String> {
        let bind = |&owner: &Owner| self.bind_type(owner, header, elsewhere);
        let bindings = owners.iter().map(bind).collect::<Result<Vec<_>, _>>()?;
        for other in &bindings[1..] {
            if let (Owner::Nodes(node_type), Owner::Edges(edges)) = (owners[0], other.owner) {
                let num_own = self.nodes[node_type].ids.len();
                let own = bindings[0].ids[..num_own].first();
                let is_own = |end: &IdField| {
                    own.is_some_and(|id| id.field == end.field) && end.node_type == node_type
                };
                let own_end = other.ids.iter().rposition(is_own);
                self.edges[edges].of_nodes = Some(NodeTable { node_type, own_end });
            }
        }
        Ok(bindings)
    }

    /// For a table that is nothing but one column's rows, in the order of its type's table.
    pub fn bind_column(
        &mut self,
        (owner, column): (Owner, usize),
        header: Header,
    ) -> Result<Binding, String> {
        self.start(owner);
        let target = self.rows_of(owner).columns[column].target;
        if target.entry.frame.is_some() {
            return Err(format!(
                "{:?} holds features, which come from their table",
                target.entry.name
            ));
        }
        let is_value = |&field: &usize| !header.names.get(field).is_some_and(|name| is_index(name));
        let fields = Vec::from_iter((0..header.width).filter(is_value));
        if let Some(id) = header.names.iter().find(|name| Role::Id.is_usual(name)) {
            return Err(format!(
                "has the column {}, and only a type's own table may have ids; join the two tables",
                quoted(id)
            ));
        }
        Ok(Binding {
            owner,
            is_own_table: false,
            ids: Vec::new(),
            columns: vec![(column, Source::Stored(fields))],
            labels: header.names.to_vec(),
        })
    }

    fn bind_type(
        &mut self,
        owner: Owner,
        header: Header<'_>,
        elsewhere: &[(Owner, usize)],
    ) -> Result<Binding, String> {
        let table = (owner.table(self.store, self.schema)).expect("it was found by its table");
        let (mut header, has_names) = (Header { ..header }, !header.names.is_empty());
        if !has_names && table.width == header.width {
            // Its header may have been a comment.
            header.names = &table.names;
        }
        let has_positions = table.names.is_empty() && table.width > 0;
        if !has_names
            && has_positions
            && table.width != header.width
            && !table.columns.values().all(|of| of.from.is_empty())
        {
            return Err(format!(
                "has {} columns and no header, and the store was built from {}",
                header.width, table.width
            ));
        }
        let finder = Finder {
            header,
            select: header.selector(),
            knows_fields: if header.names.is_empty() {
                table.names.is_empty()
            } else {
                !has_positions
            },
        };
        self.start(owner);
        let targets = Vec::from_iter(self.rows_of(owner).columns.iter().map(|of| of.target));
        let mut columns = Vec::new();
        for (index, target) in targets.into_iter().enumerate() {
            if !elsewhere.contains(&(owner, index)) {
                columns.extend(
                    self.source(owner, target, &finder)?
                        .map(|source| (index, source)),
                );
            }
        }
        let claimed = columns.iter().flat_map(|(_, source)| source.fields());
        let claimed = claimed.map(|(field, _)| field).collect();
        let ids = match owner {
            Owner::Nodes(index) => self.node_ids((index, table), &finder, claimed)?,
            Owner::Edges(index) => self.ends((index, table), &finder, claimed)?,
        };
        self.rows_of(owner).rows = Some(0);
        Ok(Binding {
            owner,
            is_own_table: true,
            ids,
            columns,
            labels: [header.names, header.constants].concat(),
        })
    }

    /// Whether rows may leave a node column out.
    pub(super) fn is_optional(&self, target: Target) -> bool {
        let (entry, reading) = (target.entry, &target.schema.reading);
        let is_mask = entry.dtype == Dtype::Bool && entry.name.ends_with("_mask");
        let is_label = || {
            LABEL_COLUMNS
                .iter()
                .any(|label| entry.name.eq_ignore_ascii_case(label))
        };
        // A node that comes after `hopfeed cluster` is in no part.
        let is_part = entry.dtype == Dtype::Int32 && entry.name == CLUSTER_COLUMN;
        *reading == Reading::Members
            || (is_mask || is_part) && target.schema.from.is_empty()
            || self.mode == Mode::Request && !target.is_time && (is_mask || is_label())
    }

    /// `None` for a column that the table does not give.
    fn source(
        &self,
        owner: Owner,
        target: Target,
        finder: &Finder<impl Fn(&Selection) -> Result<Vec<usize>, String>>,
    ) -> Result<Option<Source>, String> {
        if let (Some(frame), Owner::Nodes(index)) = (&target.entry.frame, owner) {
            let features = &self.node_schema(index).expect("it has a table").features;
            let field = |name: &String| match features.get(name) {
                Some(of) if of.from.is_empty() => Ok(None),
                of => (finder.one(of.map_or(&[], |of| &of.from), name)).map(Some),
            };
            let fields = frame.features.iter().map(|feature| field(&feature.name));
            return Ok(Some(Source::Features(
                frame.stype,
                fields.collect::<Result<_, _>>()?,
            )));
        }
        let is_optional = match owner {
            Owner::Nodes(_) => self.is_optional(target),
            Owner::Edges(_) => matches!(target.schema.reading, Reading::Drawn { .. }),
        };
        match finder.fields(&target.schema.from, &target.entry.name) {
            Ok(Found::Remembered(fields)) => Ok(Some(Source::Remembered(fields))),
            Ok(Found::Own(field)) => Ok(Some(Source::Stored(vec![field]))),
            Err(_) if is_optional => Ok(None),
            Err(problem) => Err(problem),
        }
    }

    fn id_field(&self, field: usize, node_type: usize, table: &TableSchema) -> IdField {
        let nodes = self.node_schema(node_type);
        IdField {
            field,
            node_type,
            makes_nodes: nodes.is_some_and(|of| of.ids == IdOrigin::Occurring),
            takes_any_text: nodes.is_some_and(|of| of.text_ids),
            may_be_unknown: table.drop_unknown,
            drops_unknown: table.drop_unknown,
        }
    }

    fn node_ids(
        &mut self,
        (index, table): (usize, &TableSchema),
        finder: &Finder<impl Fn(&Selection) -> Result<Vec<usize>, String>>,
        mut claimed: BTreeSet<usize>,
    ) -> Result<Vec<IdField>, String> {
        let (store, schema) = (self.store, self.node_schema(index).expect("it has a table"));
        let (mut ids, mut foreign_keys) = (Vec::new(), Vec::new());
        for (name, column) in &schema.foreign_keys {
            let edge_type = store
                .edge_types
                .iter()
                .position(|edges| edges.name == *name);
            let edge_type = edge_type.ok_or_else(|| format!("the store has no edges {name:?}"))?;
            let relation = &store.manifest.edge_types[edge_type].relation;
            let field = finder.one(
                std::slice::from_ref(column),
                relation.strip_prefix("f2p_").unwrap_or(relation),
            )?;
            ids.push(IdField {
                may_be_unknown: true,
                ..self.id_field(field, store.edge_types[edge_type].target, table)
            });
            foreign_keys.push((edge_type, Keys::default()));
            claimed.insert(field);
        }
        let usual = || {
            finder
                .header
                .names
                .iter()
                .position(|name| Role::Id.is_usual(name))
        };
        let own = match schema.ids {
            IdOrigin::Numbered if store.manifest.node_types[index].is_keyless => finder
                .named(ROW_NUMBER)
                .or_else(|| finder.named(schema.numbered_by.as_ref()?)),
            IdOrigin::Numbered => finder.named(ROW_NUMBER).or_else(usual),
            _ => Some(finder.ids(table, &[(Role::Id, &store.node_types[index].name)], claimed)?[0]),
        };
        let own = own.map(|field| IdField {
            makes_nodes: true,
            may_be_unknown: false,
            ..self.id_field(field, index, table)
        });
        self.nodes[index]
            .ids
            .extend(own.as_ref().map(|_| Keys::default()));
        self.nodes[index].foreign_keys = foreign_keys;
        Ok(own.into_iter().chain(ids).collect())
    }

    fn ends(
        &mut self,
        (index, table): (usize, &TableSchema),
        finder: &Finder<impl Fn(&Selection) -> Result<Vec<usize>, String>>,
        claimed: BTreeSet<usize>,
    ) -> Result<Vec<IdField>, String> {
        let edges = &self.store.edge_types[index];
        let types = [edges.source, edges.target];
        let [source, target] = types.map(|end| &*self.store.node_types[end].name);
        let fields = finder.ids(
            table,
            &[(Role::Source, source), (Role::Target, target)],
            claimed,
        )?;
        self.edges[index].ids = vec![Keys::default(), Keys::default()];
        let ends = fields.into_iter().zip(types);
        Ok(ends
            .map(|(field, end)| self.id_field(field, end, table))
            .collect())
    }

    /// The `rev_` relation of an edge type.
    pub(super) fn reverse_type(&self, index: usize) -> Option<usize> {
        let types = &self.store.manifest.edge_types;
        let (own, relation) = (&types[index], reverse_of(&types[index].relation));
        types.iter().position(|other| {
            (&other.source, &other.relation, &other.target) == (&own.target, &relation, &own.source)
        })
    }
}
