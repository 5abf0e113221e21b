//! Refuses a table whose facts show that it may not be what it was read as.

use hopfeed_schema::IdFacts;

use super::Draft;
use crate::input::{Format, InputTable, Request, ambiguity};
use crate::spec::{Role, may_be_triples};
use crate::{BuildError, Result};

pub const SAMPLE_ROWS: usize = 1000;

impl Draft {
    pub(super) fn check_tables(&self, tables: &[InputTable]) -> Result<()> {
        for (table, request) in tables.iter().zip(&self.requests) {
            let (layout, fields) = (&table.layout, &table.layout.fields);
            let unused = unused_setting(&layout.format, request).map(String::from);
            if let Some(problem) = unused.or_else(|| other_graph(table, request)) {
                return Err(BuildError::file(&fields.path, problem));
            }
            let has_words = table.id_facts.iter().all(|facts| facts.words > 0);
            if let Some(line) = layout.presumed_header
                && !layout.ids.is_empty()
                && (request.expects_text_ids || has_words)
            {
                return Err(ambiguity(&fields.path, line, &fields.names, request));
            }
        }
        Ok(())
    }
}

fn unused_setting(format: &Format, request: &Request) -> Option<&'static str> {
    if request.layout.is_some() && !matches!(format, Format::Npy(_)) {
        return Some("--edges-layout is for a .npy file");
    }
    (request.header.is_some() && matches!(format, Format::Parquet | Format::Arrow))
        .then_some("only text may or may not have a header; leave that setting out")
}

/// Whether the file says that it lists each edge of an undirected graph.
pub fn is_symmetric(table: &InputTable) -> bool {
    table.matrix().is_some_and(|matrix| matrix.is_symmetric)
        || has_banner(table, '%', &["sym"])
        || has_banner(table, '#', &["undirected", "graph"])
}

/// KONECT and SNAP state the kind of graph in the first words of the first comment.
fn has_banner(table: &InputTable, mark: char, words: &[&str]) -> bool {
    let banner = table.text().and_then(|text| text.banner.strip_prefix(mark));
    let banner = banner.unwrap_or_default().trim_start().to_lowercase();
    let found = banner.split([' ', '\t', ':']).take(words.len());
    found.eq(words.iter().copied())
}

/// What shows that the rows are not the edges of the graph that the file holds.
fn other_graph(table: &InputTable, request: &Request) -> Option<String> {
    let (layout, fields, rows) = (&table.layout, &table.layout.fields, table.rows());
    let [source, target] = layout.ids[..] else {
        return None;
    };
    if has_banner(table, '%', &["bip"]) && request.types.first() == request.types.last() {
        let problem = "\"% bip\" says that the two columns number two kinds of node; give each a \
                       node type in a spec";
        return Some(problem.into());
    }
    if let Some(third) = layout.runner_up.filter(|_| !table.is_vetted) {
        let sample = layout.sample(&table.parts, &[source, target, third], SAMPLE_ROWS);
        if may_be_triples(&sample, !fields.names.is_empty()) {
            return Some(format!(
                "{} may hold relations, and {} the targets; choose with {}",
                fields.label(target),
                fields.label(third),
                Role::Target.setting()
            ));
        }
    }
    let is_as_given =
        request.columns.is_empty() && request.ids.iter().all(|(_, chosen)| chosen.is_none());
    let has_bits = |facts: &IdFacts| facts.highest <= 1 && facts.words == 0;
    let is_square = rows == fields.width as u64 && table.id_facts.iter().all(has_bits);
    if is_as_given && fields.names.is_empty() && fields.width >= 5 && (rows == 2 || is_square) {
        let problem = "has long rows, like an edge_index or an adjacency matrix; write a row for \
                       each edge, or if it has, pass --source-column 0";
        return Some(problem.into());
    }
    let entries = table.matrix()?.entries;
    (entries != rows).then(|| {
        format!(
            "states {entries} entries and has {rows}; it was cut short or edited, so save it again"
        )
    })
}
