//! Input files of every format as tables, of which any range of rows can be read.

mod block;
mod columnar;
mod fields;
mod files;
mod header;
mod inference;
mod layout;
mod matrix_market;
mod npy;
mod part_facts;
mod records;
mod row_reader;
mod sample;
mod signature;
mod table;
mod text;

pub use files::{Part, in_archive};
pub use header::ambiguity;
pub use inference::{infer_schemas, most_held};
pub use layout::Format;
pub use matrix_market::{VALUE_COLUMN, matrix_in};
pub use row_reader::{Extract, RowReader};
pub use sample::{first_rows, has_rows};
pub use signature::{Signature, common_format, format_of, is_packed};
pub use table::{Cells, InputTable};
pub use text::read_small_table;

use super::spec::{EdgeLayout, EmptyRows, IdSearch, Role, Selection, Syntax, Wanted};

const BLANK_ID: &str = "the id is blank or null; fill it in, or if it is an edge's end, drop \
    such edges with --drop-unknown (`drop_unknown` in a spec)";

/// What a build wants of one table.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub syntax: Syntax,
    pub header: Option<bool>,
    pub header_flag: Option<&'static str>,
    /// For an append, whose `header` is that of the build's files, and which has no flag for it.
    pub usual_names_are_header: bool,
    pub layout: Option<EdgeLayout>,
    pub raw_is_bfloat16: bool,
    /// Rows with a blank id are dropped later, not refused.
    pub drops_blanks: bool,
    /// A text file without rows is otherwise taken for a mistake.
    pub may_be_empty: bool,
    /// The table is nothing but a list of ids.
    pub is_list: bool,
    /// Text above ids that are numbers may then be an id too.
    pub expects_text_ids: bool,
    /// In the order of their default columns, each with the column chosen for it.
    pub ids: Vec<(Role, Option<Selection>)>,
    /// The node type of each id, where it is known.
    pub types: Vec<String>,
    pub columns: Vec<ColumnRequest>,
    /// The table's foreign keys, which may be null.
    pub keys: Vec<Selection>,
    /// For a table of nodes without ids. Otherwise it follows from whether there are ids.
    pub empty_rows: Option<EmptyRows>,
}

#[derive(Clone, Debug)]
pub struct ColumnRequest {
    /// By default, all but the ids.
    pub selection: Option<Selection>,
    pub purpose: Purpose,
}

/// What a column is read as, and so what has to be inferred of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Values,
    /// Each value is a label, whatever it looks like.
    Labels,
    /// Its stype says how it is read, so nothing is inferred.
    Feature,
    /// A feature of lists of any length.
    Lists,
}

impl Request {
    fn id_search<'a>(&'a self, names: &'a [String], chosen: &[Option<usize>]) -> IdSearch<'a> {
        let is_one_type = matches!(&self.types[..], [source, target] if source == target);
        let wanted = self.ids.iter().enumerate().map(|(at, &(role, _))| Wanted {
            role,
            chosen: chosen.get(at).copied().flatten(),
            type_name: self
                .types
                .get(at)
                .filter(|_| !is_one_type)
                .map(|name| &**name),
        });
        IdSearch {
            wanted: wanted.collect(),
            names,
            width: names.len(),
            claimed: Default::default(),
        }
    }

    fn selections(&self) -> impl Iterator<Item = &Selection> {
        let of_ids = self.ids.iter().map(|(_, chosen)| chosen);
        of_ids.flatten().chain(self.claimed())
    }

    /// The columns that are asked for as something other than ids.
    fn claimed(&self) -> impl Iterator<Item = &Selection> {
        (self.columns.iter().flat_map(|column| &column.selection)).chain(&self.keys)
    }
}

fn ascending(fields: impl Iterator<Item = usize>) -> Vec<usize> {
    let distinct: std::collections::BTreeSet<usize> = fields.collect();
    distinct.into_iter().collect()
}
