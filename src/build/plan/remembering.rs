//! Writes down how a build has read its tables, as the store's [`Schema`].

use hopfeed_schema::split_index;
use hopfeed_store::frame::Exact;
use hopfeed_store::manifest::{ColumnEntry, Manifest};
use hopfeed_store::schema::{
    ColumnSchema, EdgeSchema, FeatureSchema, IdOrigin, NodeSchema, Reading, Schema, TableSchema,
};

use super::Draft;
use super::draft::{ColumnDraft, Source, TypeDraft};
use super::foreign_keys::relation;
use super::limits::require;
use super::parts::SPLIT_COLUMN;
use crate::Result;
use crate::input::{Format, InputTable};
use crate::spec::{Classes, Files, Fraction, Selection, SelfLoops, Spec};

/// A draft with its tables, or with none if they were not read.
struct Read<'a> {
    spec: &'a Spec,
    draft: &'a Draft,
    tables: &'a [InputTable],
}

impl Draft {
    /// That of a build.
    pub fn schema(&self, spec: &Spec, tables: &[InputTable]) -> Schema {
        Read {
            spec,
            draft: self,
            tables,
        }
        .schema()
    }

    /// For a store that has no schema, from the spec that it was built with. No file is read.
    pub fn schema_of_spec(spec: &Spec, manifest: &Manifest) -> Result<Schema> {
        let mut schema = Self::without_files(spec)?.schema(spec, &[]);
        let mut given = Vec::from_iter(schema.nodes.keys().chain(schema.edges.keys()).cloned());
        let keys = schema
            .nodes
            .values()
            .flat_map(|nodes| nodes.foreign_keys.keys());
        given.extend(keys.cloned());
        let mut stored = Vec::from_iter(manifest.node_types.iter().map(|of| of.name.clone()));
        stored.extend(manifest.edge_types.iter().map(|edges| edges.name()));
        // A flag of the build may have said what its spec does not.
        for entry in &manifest.edge_types {
            let reverse = entry.reverse_name();
            let has_reverse = given.contains(&entry.name())
                && !given.contains(&reverse)
                && stored.contains(&reverse);
            if let Some(edges) = schema.edges.get_mut(&entry.name()) {
                edges.reverse = has_reverse;
                edges.coalesce |= entry.coalesced;
                edges.doubles_loops = entry.undirected && edges.coalesce;
                edges.adds_loops |= !entry.added_loops.is_empty();
            }
            given.extend(has_reverse.then_some(reverse));
        }
        given.sort();
        stored.sort();
        require(given == stored, || {
            format!(
                "the spec has the types {given:?}, and the store {stored:?}; give the spec that it was built with"
            )
        })?;
        Ok(schema)
    }

    /// For the columns that an addition has given `new`. They came from other tables than the
    /// types' own, so later rows have them under their own names.
    pub fn add_to_schema(&self, spec: &Spec, old: &Manifest, new: &mut Manifest) {
        let Some(schema) = &mut new.schema else {
            return;
        };
        let nodes = (new.node_types.iter().zip(&old.node_types))
            .map(|(new, old)| (new.name.clone(), &new.columns, &old.columns));
        let edges = (new.edge_types.iter().zip(&old.edge_types))
            .map(|(new, old)| (new.name(), &new.columns, &old.columns));
        let drafts = (spec.nodes.keys().zip(&self.nodes)).chain(spec.edges.keys().zip(&self.edges));
        let drafts = Vec::from_iter(drafts);
        for (owner, columns, earlier) in nodes.chain(edges) {
            let of_nodes = schema.nodes.get_mut(&owner).map(|of| &mut of.table);
            let Some(table) = of_nodes.or(schema.edges.get_mut(&owner).map(|of| &mut of.table))
            else {
                continue;
            };
            let drafted = drafts
                .iter()
                .filter(|(name, _)| **name == owner)
                .flat_map(|(_, of)| &of.columns);
            let is_kept = |column: &&ColumnEntry| {
                earlier.iter().any(|old| {
                    old.name == column.name
                        && (old.parts == column.parts || column.parts.is_empty())
                })
            };
            for column in columns.iter().filter(|column| !is_kept(column)) {
                table.columns.remove(&column.name);
            }
            for column in drafted.filter(|of| !matches!(of.source, Source::Drawn(_))) {
                table
                    .columns
                    .insert(column.name.clone(), column_schema(column, Vec::new(), true));
            }
        }
    }
}

fn column_schema(column: &ColumnDraft, from: Vec<String>, is_of_nodes: bool) -> ColumnSchema {
    let spec = &column.spec;
    let split = spec
        .split
        .as_deref()
        .and_then(|name| split_index(name).ok()?);
    let reading = match (&column.source, split, &spec.classes) {
        (Source::Drawn(draw), ..) if !is_of_nodes => Reading::Drawn {
            seed: draw.seed,
            share: [draw.share.start, draw.share.end].map(Exact),
        },
        (Source::Drawn(_) | Source::Members(_), ..) => Reading::Members,
        (_, Some(split), _) => Reading::Split(split),
        (.., Some(Classes::Named(_))) => Reading::ListedLabels,
        (.., Some(Classes::Wanted(true))) => Reading::Labels,
        _ if spec.in_seconds == Some(Fraction::Dropped) => Reading::WholeSeconds,
        _ => Reading::Values,
    };
    let reduce = spec
        .reduce
        .and_then(|how| clap::ValueEnum::to_possible_value(&how));
    ColumnSchema {
        from,
        reading,
        fill: spec.fill.map(Exact),
        reduce: reduce.map(|how| how.get_name().into()),
    }
}

impl Read<'_> {
    fn schema(&self) -> Schema {
        let (spec, mut schema) = (self.spec, Schema::default());
        let files =
            (spec.nodes.values().map(|of| &of.file)).chain(spec.edges.values().map(|of| &of.file));
        let files = Vec::from_iter(files.map(Option::as_ref));
        let group = |own: &Option<Files>| {
            files
                .iter()
                .position(|of| own.is_some() && *of == own.as_ref())
        };
        for ((name, nodes), drafted) in spec.nodes.iter().zip(&self.draft.nodes) {
            let key = |(at, (column, target)): (usize, (&String, &String))| {
                let read = drafted.table.and_then(|table| self.tables.get(table));
                let field = read.map(|table| spelled(table, table.layout.keys[at]));
                (
                    format!("{name}/{}/{target}", relation(column)),
                    field.unwrap_or(column.clone()),
                )
            };
            let feature = |of: &super::frames::FeatureDraft| {
                let from = (drafted.table.zip(of.column))
                    .map(|(table, column)| self.fields(table, column));
                let (from, separator) = (from.unwrap_or_default(), of.spec.separator.clone());
                (
                    of.name.clone(),
                    FeatureSchema {
                        from,
                        separator,
                        local_clock: of.spec.local_clock,
                    },
                )
            };
            let own = NodeSchema {
                table: TableSchema {
                    group: group(&nodes.file),
                    drop_unknown: nodes.drop_unknown,
                    ..self.table(drafted, true)
                },
                ids: match &nodes.file {
                    Some(_) if !nodes.is_keyless() => IdOrigin::Listed,
                    None if nodes.count.is_none() && !self.is_counted(name, drafted) => {
                        IdOrigin::Occurring
                    }
                    _ => IdOrigin::Numbered,
                },
                text_ids: nodes.text_ids,
                numbered_by: nodes.numbered_by.clone(),
                foreign_keys: nodes.foreign_keys.iter().enumerate().map(key).collect(),
                features: drafted.features.iter().map(feature).collect(),
            };
            schema.nodes.insert(name.clone(), own);
        }
        for ((name, edges), drafted) in spec.edges.iter().zip(&self.draft.edges) {
            let own = EdgeSchema {
                table: TableSchema {
                    group: group(&edges.file),
                    drop_unknown: edges.drop_unknown,
                    ..self.table(drafted, false)
                },
                reverse: edges.reverse,
                coalesce: edges.coalesce,
                multigraph: edges.multigraph,
                doubles_loops: edges.undirected && (edges.coalesce || edges.doubles_loops),
                adds_loops: edges.self_loops == Some(SelfLoops::Add),
                removes_loops: edges.self_loops == Some(SelfLoops::Remove),
            };
            schema.edges.insert(name.clone(), own);
        }
        schema
    }

    /// Whether a column or a matrix says how many nodes a type without a table has.
    fn is_counted(&self, name: &str, drafted: &TypeDraft) -> bool {
        let is_aligned = |column: &ColumnDraft| {
            matches!(column.source, Source::Column { ids: None, .. })
                && !column.name.ends_with("_mask")
        };
        let is_its_matrix = |(edges, drafted): (&String, &TypeDraft)| {
            let table = drafted.table.and_then(|table| self.tables.get(table));
            edges.split('/').step_by(2).any(|end| end == name)
                && table.is_some_and(|of| of.matrix().is_some())
        };
        drafted.columns.iter().any(is_aligned)
            || self
                .spec
                .edges
                .keys()
                .zip(&self.draft.edges)
                .any(is_its_matrix)
    }

    /// Those of one of a table's requested columns.
    fn fields(&self, table: usize, column: usize) -> Vec<String> {
        let mut fields: Vec<String> = match self.tables.get(table) {
            Some(read) => (read.layout.columns[column].iter())
                .map(|&field| spelled(read, field))
                .collect(),
            None => (self.draft.requests[table].columns[column].selection.clone())
                .map_or(Vec::new(), |of| of.0),
        };
        // Later rows do not come in a file for each split.
        (fields.iter_mut().filter(|name| *name == SPLIT_COLUMN))
            .for_each(|name| *name = "split".into());
        fields
    }

    fn table(&self, drafted: &TypeDraft, is_of_nodes: bool) -> TableSchema {
        let column = |column: &ColumnDraft| {
            let from = match column.source {
                Source::Column { table, column, .. } if drafted.table == Some(table) => {
                    self.fields(table, column)
                }
                _ => Vec::new(),
            };
            (
                column.name.clone(),
                column_schema(column, from, is_of_nodes),
            )
        };
        let mut schema = TableSchema {
            columns: drafted.columns.iter().map(column).collect(),
            ..TableSchema::default()
        };
        let Some(table) = drafted.table else {
            return schema;
        };
        let request = &self.draft.requests[table];
        schema.delimiter = request.syntax.delimiter.clone().map(|of| of.0);
        schema.quote = request.syntax.quote.map(String::from);
        (schema.comments, schema.header) = (request.syntax.comments, request.header);
        let first = |chosen: &Option<Selection>| chosen.as_ref()?.0.first().cloned();
        schema.ids = request
            .ids
            .iter()
            .map(|(_, chosen)| first(chosen))
            .collect();
        let is_array = |read: &&InputTable| matches!(read.layout.format, Format::Npy(_));
        if let Some(read) = self.tables.get(table).filter(|read| !is_array(read)) {
            let fields = &read.layout.fields;
            (schema.width, schema.names) = (fields.width, fields.names.clone());
            schema.ids = read
                .layout
                .ids
                .iter()
                .map(|&at| Some(spelled(read, at)))
                .collect();
            if read.text().is_none_or(|text| text.header.is_some()) {
                schema.header = Some(true);
            }
        }
        schema
    }
}

/// A field by its name, or by its position where no name is its alone.
fn spelled(table: &InputTable, field: usize) -> String {
    let (fields, select) = (&table.layout.fields, table.layout.fields.selector());
    let name = match field.checked_sub(fields.width) {
        Some(constant) => fields.constants.get(constant),
        None => fields.names.get(field),
    };
    let is_its_own =
        |name: &&String| select(&name.as_str().into()).is_ok_and(|found| found == [field]);
    name.filter(is_its_own)
        .cloned()
        .unwrap_or(field.to_string())
}
