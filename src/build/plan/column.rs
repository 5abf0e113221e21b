//! Plans each column: where its rows come from, and how duplicates are merged.

use std::collections::BTreeSet;

use hopfeed_schema::{Conversion, EdgeColumn, Kind, NamedColumn, Typed, Typing, ValueFacts};
use hopfeed_store::{Dtype, Number, row_bytes};

use super::draft::{ColumnDraft, Source};
use super::{Draw, Mention, Pass};
use crate::input::{Extract, InputTable, RowReader};
use crate::spec::{Reduction, Role};
use crate::work::Budget;
use crate::{BuildError, Result};

pub struct ColumnPlan {
    pub name: String,
    pub dtype: Dtype,
    pub row_shape: Vec<u64>,
    pub origin: Origin,
    /// How the spec says to merge duplicates.
    pub reduction: Option<Reduction>,
    pub class_names: Vec<String>,
    pub is_timestamp: bool,
    pub is_seconds: bool,
    pub is_time: bool,
}

pub enum Origin {
    /// A row for each node or edge, in order.
    Rows(Extract),
    /// Rows that name their nodes. Without values, those nodes are true.
    Keyed {
        pass: Pass,
        values: Option<Extract>,
        fill: Option<Number>,
    },
    Drawn(Draw),
}

pub(super) struct Planner<'a> {
    pub tables: &'a [InputTable],
    pub budget: Budget,
    /// The node type, unless the columns are of edges.
    pub nodes: Option<usize>,
    /// The type's own table.
    pub own: Option<&'a InputTable>,
}

pub fn total_row_bytes(columns: &[ColumnPlan]) -> usize {
    columns.iter().map(ColumnPlan::row_bytes).sum()
}

impl ColumnPlan {
    pub fn row_bytes(&self) -> usize {
        row_bytes(self.dtype, &self.row_shape)
    }

    pub fn of_edges(&self) -> EdgeColumn<'_> {
        EdgeColumn {
            name: &self.name,
            dtype: self.dtype,
            is_time: self.is_time,
            has_classes: !self.class_names.is_empty(),
            reduction: self.reduction,
        }
    }

    pub fn extract(&self) -> Option<&Extract> {
        match &self.origin {
            Origin::Rows(extract) => Some(extract),
            _ => None,
        }
    }

    /// The value that the spec gives to what is missing.
    pub fn fill(&self) -> Option<Number> {
        match &self.origin {
            Origin::Rows(Extract {
                conversion: Conversion::Typed(typed),
                ..
            }) => typed.fill,
            Origin::Keyed { fill, .. } => *fill,
            _ => None,
        }
    }

    fn mask(draft: &ColumnDraft, origin: Origin) -> Self {
        Self {
            name: draft.name.clone(),
            dtype: Dtype::Bool,
            row_shape: Vec::new(),
            origin,
            reduction: draft.spec.reduce,
            class_names: Vec::new(),
            is_timestamp: false,
            is_seconds: false,
            is_time: false,
        }
    }
}

impl Planner<'_> {
    pub fn plan(&self, draft: &ColumnDraft) -> Result<ColumnPlan> {
        let (table, column, ids) = match &draft.source {
            Source::Drawn(draw) => {
                return Ok(ColumnPlan::mask(draft, Origin::Drawn(draw.clone())));
            }
            Source::Members(table) => {
                return Ok(ColumnPlan::mask(draft, self.members(*table)?));
            }
            &Source::Column { table, column, ids } => (table, column, ids),
        };
        let file = &self.tables[table];
        let (fields, facts) = (
            file.layout.columns[column].clone(),
            &file.value_facts[column],
        );
        let named = NamedColumn {
            name: &draft.name,
            spec: &draft.spec,
            is_time: draft.is_time,
        };
        let typing = Typing::choose(&named, fields.len(), facts).map_err(|problem| {
            BuildError::file(file.path(), format!("{:?} {problem}", draft.name))
        })?;
        let extract = Extract {
            table,
            fields,
            conversion: typing.conversion,
        };
        self.try_doubtful_rows(&extract, facts)?;
        let origin = match ids {
            None => {
                self.check_side_table(draft, file)?;
                Origin::Rows(extract)
            }
            Some(ids) => {
                super::check_rows(file, &draft.name, self.tables[ids].rows(), "ids")?;
                super::parts::check_order(file, &self.tables[ids])?;
                let of_mask = draft.spec.split.is_some().then_some(Number::Integer(0));
                Origin::Keyed {
                    pass: self.pass(ids, &[table], row_bytes(typing.dtype, &typing.row_shape)),
                    values: Some(extract),
                    fill: draft.spec.fill_value().or(of_mask),
                }
            }
        };
        Ok(ColumnPlan {
            name: draft.name.clone(),
            dtype: typing.dtype,
            row_shape: typing.row_shape,
            origin,
            reduction: draft.spec.reduce,
            class_names: typing.class_names,
            is_timestamp: typing.is_timestamp,
            is_seconds: typing.is_seconds,
            is_time: draft.is_time,
        })
    }

    fn pass(&self, table: usize, others: &[usize], row_bytes: usize) -> Pass {
        let mention = Mention {
            table,
            field: self.tables[table].layout.ids[0],
            nodes: self.nodes.expect("only node columns have ids"),
        };
        Pass::new(self.budget, self.tables, vec![mention], others, row_bytes)
    }

    fn members(&self, table: usize) -> Result<Origin> {
        let file = &self.tables[table];
        let (dtype, bits) = (file.id_facts[0].dtype, file.id_facts[0].leading_bits);
        // A list of one or two ids may be 0 and 1, but bytes are saved as a mask and edges have no ids.
        let is_short_mask = bits > 0
            && bits == file.rows()
            && (dtype == Some(Dtype::Uint8) || self.nodes.is_none());
        if dtype == Some(Dtype::Bool) || bits >= 3 || is_short_mask {
            let typed = Typed {
                dtype: Dtype::Bool,
                shapes: vec![Vec::new()],
                fill: None,
                reads_timestamps: false,
                is_time: false,
                in_seconds: None,
            };
            let (fields, conversion) = (file.layout.ids.clone(), Conversion::Typed(typed));
            return Ok(Origin::Rows(Extract {
                table,
                fields,
                conversion,
            }));
        }
        if self.nodes.is_none() {
            return Err(BuildError::file(
                file.path(),
                "a split of edges is a boolean for each; save a mask",
            ));
        }
        Ok(Origin::Keyed {
            pass: self.pass(table, &[], 1),
            values: None,
            fill: Some(Number::Integer(0)),
        })
    }

    /// A bad cell is better found now than after the edges are sorted.
    fn try_doubtful_rows(&self, extract: &Extract, facts: &ValueFacts) -> Result<()> {
        let rows =
            [Kind::Blank, Kind::Null, Kind::Word, Kind::Other].map(|kind| facts.first_row(kind));
        let table = &self.tables[extract.table];
        let is_due = table.is_text() && !table.is_vetted;
        let rows: BTreeSet<u64> = rows.into_iter().flatten().filter(|_| is_due).collect();
        (rows.into_iter()).try_for_each(|row| {
            RowReader::new(self.tables, vec![extract.clone()], row, 1024).read(1)
        })
    }

    /// A file of its own must be in the order of the type's rows, which nothing can prove.
    fn check_side_table(&self, draft: &ColumnDraft, file: &InputTable) -> Result<()> {
        if draft.spec.file.is_none() {
            return Ok(());
        }
        // Rows that name their nodes are seldom in the order of the nodes.
        let id_name = self
            .own
            .and_then(|own| own.layout.fields.names.get(*own.layout.ids.first()?));
        let is_id = |name: &&String| Role::Id.is_usual(name) || Some(*name) == id_name;
        match file
            .layout
            .fields
            .names
            .iter()
            .find(is_id)
            .filter(|_| self.nodes.is_some())
        {
            Some(name) => Err(BuildError::file(
                file.path(),
                format!(
                    "has the column {name:?}, so give {:?} the key id = {name:?} in a spec",
                    draft.name
                ),
            )),
            None => Ok(()),
        }
    }
}
