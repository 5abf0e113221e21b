//! Reads the files of an append into the rows of its types.

use std::path::PathBuf;

use bytesize::ByteSize;
use hopfeed_schema::later::{Binding, Converter, Failure, Owner, Refused, types_of_tables};
use hopfeed_schema::{Header, quoted};
use hopfeed_store::schema::{IdOrigin, Schema, TableSchema};
use hopfeed_store::{Delta, Dtype, LocalReader, Store};

use crate::input::{
    ColumnRequest, Format, InputTable, Purpose, Request, Signature, common_format, infer_schemas,
};
use crate::plan::{add_outer_constants, check_order, list_parts};
use crate::spec::{Delimiter, EmptyRows, Files, Role, Syntax};
use crate::work::Work;
use crate::{BuildError, Result};

/// The rows are held as they are read, as they are stored, and in the segment.
const COPIES: u64 = 3;
/// An edge in a list, as a key, placed, and in the segment, in each of two directions.
const BYTES_FOR_EDGE: u64 = 256;
/// A new id in its table, and its number.
const BYTES_FOR_NODE: u64 = 96;

#[derive(Clone, Debug)]
pub struct GivenTable {
    /// Of its type.
    pub name: String,
    pub files: Vec<PathBuf>,
}

/// A file with one column's rows, in the order of its type's table.
#[derive(Clone, Debug)]
pub struct GivenColumn {
    /// `NAME` or `TYPE/NAME`. `nodes` and `edges` stand for a graph's only type of that kind.
    pub name: String,
    pub file: PathBuf,
}

pub(super) struct Tables<'a> {
    store: &'a Store,
    schema: &'a Schema,
    /// The types' own tables, and then those of single columns.
    read: Vec<InputTable>,
    types: Vec<Vec<Owner>>,
    columns: Vec<(Owner, usize)>,
}

fn find_column(store: &Store, schema: &Schema, given: &str) -> Result<(Owner, usize)> {
    let (owner, name) = given
        .rsplit_once('/')
        .map_or((None, given), |(owner, name)| (Some(owner), name));
    let owner = owner
        .map(|owner| Owner::named(store, schema, owner))
        .transpose()
        .map_err(BuildError::invalid)?;
    let nodes =
        (store.node_types.iter().enumerate()).map(|(at, of)| (Owner::Nodes(at), &of.columns));
    let edges =
        (store.edge_types.iter().enumerate()).map(|(at, of)| (Owner::Edges(at), &of.columns));
    let found = (nodes.chain(edges))
        .filter(|(own, _)| {
            owner.is_none_or(|owner| owner == *own) && own.table(store, schema).is_some()
        })
        .filter_map(|(own, columns)| Some((own, columns.iter().position(|of| of.name == name)?)));
    match Vec::from_iter(found)[..] {
        [only] => Ok(only),
        [] => Err(BuildError::invalid(format!(
            "the store has no column {given:?}; `hopfeed info` lists them"
        ))),
        _ => Err(BuildError::invalid(format!(
            "several types have the column {given:?}; write it as TYPE/NAME"
        ))),
    }
}

fn syntax_of(table: &TableSchema) -> Syntax {
    let quote = table.quote.as_deref().and_then(|mark| mark.parse().ok());
    Syntax::new(
        &table.delimiter.clone().map(Delimiter),
        quote,
        table.comments,
    )
}

impl<'a> Tables<'a> {
    pub fn read(
        work: &mut Work,
        (store, schema): (&'a Store, &'a Schema),
        tables: &[GivenTable],
        columns: &[GivenColumn],
    ) -> Result<Self> {
        let names = Vec::from_iter(tables.iter().map(|table| &*table.name));
        let mut this = Self {
            store,
            schema,
            read: Vec::new(),
            types: types_of_tables(store, schema, &names).map_err(BuildError::invalid)?,
            columns: Vec::new(),
        };
        let list = |files: &[PathBuf]| list_parts("".as_ref(), &Files::List(files.to_vec()));
        let (mut requests, mut parts) = (Vec::new(), Vec::new());
        for (table, types) in tables.iter().zip(&this.types) {
            let mut own = list(&table.files)?;
            let is_wanted = |name: &String| {
                types
                    .iter()
                    .any(|&owner| this.takes_from_folders(owner, name))
            };
            own.iter_mut()
                .for_each(|part| add_outer_constants(part, is_wanted));
            parts.push(own);
            requests.push(this.request(types[0], common_format(&parts[parts.len() - 1])?));
        }
        for column in columns {
            let found = find_column(store, schema, &column.name)?;
            if this.columns.contains(&found) {
                return Err(BuildError::invalid(format!(
                    "the column {:?} is given twice",
                    column.name
                )));
            }
            this.columns.push(found);
            let remedy = |error| {
                BuildError::invalid(format!(
                    "{error}; the column {:?} needs a file here, and no flag if the build took it from its table",
                    column.name
                ))
            };
            parts.push(list(std::slice::from_ref(&column.file)).map_err(remedy)?);
            requests.push(Request {
                syntax: syntax_of(this.table(found.0)),
                usual_names_are_header: true,
                raw_is_bfloat16: this.columns_of(found.0)[found.1].dtype == Dtype::Bfloat16,
                columns: vec![ColumnRequest {
                    selection: None,
                    purpose: Purpose::Feature,
                }],
                ..Request::default()
            });
        }
        let in_table = |error| match &this.types[..] {
            [only] if columns.is_empty() => this.in_table(only[0], error),
            _ => error,
        };
        this.read = infer_schemas(work, &requests, &parts).map_err(in_table)?;
        for (&(owner, _), side) in this.columns.iter().zip(&this.read[tables.len()..]) {
            let own = this.types.iter().position(|types| types.contains(&owner));
            own.map_or(Ok(()), |at| check_order(&this.read[at], side))?;
        }
        Ok(this)
    }

    fn table(&self, owner: Owner) -> &'a TableSchema {
        (owner.table(self.store, self.schema)).expect("it was found by its table")
    }

    /// Whether the build had this column from the names of folders.
    fn takes_from_folders(&self, owner: Owner, name: &String) -> bool {
        let (table, nodes) = (
            self.table(owner),
            self.schema.nodes.get(owner.name(self.store)),
        );
        let of_nodes = nodes.into_iter().flat_map(|of| {
            of.foreign_keys
                .values()
                .chain(of.features.values().flat_map(|of| &of.from))
        });
        let mut read = table
            .columns
            .values()
            .flat_map(|of| &of.from)
            .chain(table.ids.iter().flatten())
            .chain(of_nodes);
        !table.names.contains(name) && read.any(|field| field == name)
    }

    fn columns_of(&self, owner: Owner) -> &'a [std::sync::Arc<hopfeed_store::Column>] {
        match owner {
            Owner::Nodes(at) => &self.store.node_types[at].columns,
            Owner::Edges(at) => &self.store.edge_types[at].columns,
        }
    }

    /// It asks for no column, since those are found once the header is known. The ids help to tell
    /// a header or a comment from a row.
    fn request(&self, owner: Owner, format: Signature) -> Request {
        let (table, name) = (self.table(owner), owner.name(self.store));
        let is_numbered =
            (self.schema.nodes.get(name)).is_some_and(|of| of.ids == IdOrigin::Numbered);
        let roles = match owner {
            _ if is_numbered || matches!(format, Signature::Parquet | Signature::Arrow) => &[][..],
            Owner::Nodes(_) => &[Role::Id],
            Owner::Edges(_) => &[Role::Source, Role::Target],
        };
        let is_name = |field: &String| field.parse::<usize>().is_err();
        let needs_names =
            is_numbered || table.columns.values().any(|of| of.from.iter().any(is_name));
        let header = table
            .header
            .or((table.width == 0 && needs_names).then_some(true));
        let chosen = |end: usize| {
            let field = table
                .ids
                .get(end)?
                .as_ref()
                .filter(|_| format == Signature::Text)?;
            let place = table
                .names
                .iter()
                .position(|name| name == field)
                .filter(|_| header != Some(true));
            Some(
                place
                    .map_or(field.clone(), |place| place.to_string())
                    .as_str()
                    .into(),
            )
        };
        Request {
            syntax: syntax_of(table),
            header,
            ids: (roles.iter().enumerate())
                .map(|(end, &role)| (role, chosen(end)))
                .collect(),
            types: name.split('/').step_by(2).map(Into::into).collect(),
            // The converter knows the table, and so has the better message.
            drops_blanks: true,
            // A failed export leaves such a file, and its retry would be taken for a repeat.
            may_be_empty: header != Some(true),
            usual_names_are_header: true,
            expects_text_ids: self.schema.nodes.values().any(|nodes| nodes.text_ids),
            empty_rows: is_numbered.then_some(EmptyRows::Refused),
            ..Request::default()
        }
    }

    /// The memory that the ids and the edges of these rows will take.
    fn id_bytes(&self) -> u64 {
        let of_row = |&owner: &Owner| match self.schema.nodes.get(owner.name(self.store)) {
            Some(nodes) => BYTES_FOR_NODE + BYTES_FOR_EDGE * nodes.foreign_keys.len() as u64,
            None => BYTES_FOR_EDGE,
        };
        let tables = self.read.iter().zip(&self.types);
        tables
            .map(|(table, types)| table.rows() * types.iter().map(of_row).sum::<u64>())
            .sum()
    }

    pub fn convert(mut self, work: &Work, mut converter: Converter, memory: u64) -> Result<Delta> {
        let id_bytes = self.id_bytes();
        let check_memory = |converter: &Converter| match id_bytes
            + COPIES * converter.bytes() as u64
        {
            needed if needed <= memory => Ok(()),
            needed => Err(BuildError::invalid(format!(
                "the new rows take {} or more, and an append holds them in memory; append fewer at a \
                 time, or raise --memory",
                ByteSize(needed).display().si()
            ))),
        };
        check_memory(&converter)?;
        for index in 0..self.read.len() {
            // A header without rows is checked too, since it may be a row that has no header.
            let (table, is_own) = (&self.read[index], index < self.types.len());
            if table.rows() == 0
                && !(is_own && table.is_text() && !table.layout.fields.names.is_empty())
            {
                continue;
            }
            let bindings = self.bind(index, &mut converter)?;
            let fields = || bindings.iter().flat_map(Binding::fields);
            let (owner, table) = (self.owner_of(index), &mut self.read[index]);
            table.layout.ragged = fields().filter(|of| of.1).map(|of| of.0).collect();
            table.layout.ragged.sort_unstable();
            let row_bytes = self
                .columns_of(owner)
                .iter()
                .map(|of| of.values_per_row() * 8 + 32);
            let (table, block_rows) = (
                &self.read[index],
                work.budget.block_rows(row_bytes.sum::<usize>() + 32),
            );
            // A table of nodes that have only numbers is read for its count of rows.
            let read = fields()
                .map(|of| of.0)
                .chain(fields().next().is_none().then_some(0));
            let converted = table.for_each_block(read, 0..table.rows(), block_rows, |_, cells| {
                for binding in &bindings {
                    let added = converter.add(binding, cells.rows(), &|field| cells.of(field));
                    added.map_err(|misfit| cells.error(misfit))?;
                }
                check_memory(&converter)
            });
            converted.map_err(|error| self.in_table(owner, error))?;
        }
        converter
            .finish(&LocalReader)
            .map_err(|Failure::Refused(refused)| self.explain(refused))
    }

    fn owner_of(&self, table: usize) -> Owner {
        (self.types.get(table)).map_or_else(
            || self.columns[table - self.types.len()].0,
            |types| types[0],
        )
    }

    fn bind(&self, index: usize, converter: &mut Converter) -> Result<Vec<Binding>> {
        let table = &self.read[index];
        let (mut header, usual) = (
            table.layout.fields.header(),
            ["src", "dst"].map(String::from),
        );
        if matches!(table.layout.format, Format::Npy(_)) && header.width == usual.len() {
            header = Header {
                names: &usual,
                ..header
            };
        }
        let bound = match self.types.get(index) {
            Some(types) => converter.bind(types, header, &self.columns),
            None => (converter.bind_column(self.columns[index - self.types.len()], header))
                .map(|only| vec![only]),
        };
        bound.map_err(|problem| {
            self.in_table(
                self.owner_of(index),
                BuildError::file(table.path(), problem),
            )
        })
    }

    /// A remedy may name a flag that only a build has.
    fn in_table(&self, owner: Owner, mut error: BuildError) -> BuildError {
        if let BuildError::File { problem, .. } | BuildError::Row { problem, .. } = &mut error {
            let remedy = if problem.contains("--edges-layout") {
                ", or for an append save a table with src and dst"
            } else if ["--dtype", "--fill", "--classes", "--delimiter", "--quote"]
                .iter()
                .any(|flag| problem.contains(flag))
            {
                ", in a new build"
            } else {
                ""
            };
            *problem = format!(
                "in the table {}: {problem}{remedy}",
                quoted(owner.name(self.store))
            );
        }
        error
    }

    fn explain(
        &self,
        Refused {
            owner,
            row,
            problem,
        }: Refused,
    ) -> BuildError {
        let own = self.types.iter().position(|types| types.contains(&owner));
        let of_column =
            || Some(self.types.len() + self.columns.iter().position(|of| of.0 == owner)?);
        let Some(index) = own.or_else(of_column) else {
            return BuildError::invalid(format!(
                "in {}: {problem}",
                quoted(owner.name(self.store))
            ));
        };
        let table = &self.read[index];
        let error = match row.filter(|&row| (row as u64) < table.rows()) {
            Some(row) => table.error_at(row as u64, problem),
            None => BuildError::file(table.path(), problem),
        };
        self.in_table(self.owner_of(index), error)
    }
}
