//! Tells a person how each table was read, so that a wrong choice shows at a glance.

use hopfeed_schema::quoted;

use super::draft::{Draft, Source};
use crate::input::InputTable;
use crate::spec::Role;

const ROWS_SHOWN: usize = 3;

impl Draft {
    /// Some lines for each table in which there was something to choose.
    pub fn describe(&self, tables: &[InputTable]) -> Vec<String> {
        let mut lines = Vec::new();
        for (index, (table, request)) in tables.iter().zip(&self.requests).enumerate() {
            let (layout, fields) = (&table.layout, &table.layout.fields);
            if request.ids.is_empty() && fields.names.is_empty() && !table.is_text() {
                continue;
            }
            let form = table.text().map_or(String::new(), |text| {
                let header = if text.header.is_some() { "a" } else { "no" };
                format!(", split at {:?}, {header} header", text.dialect.delimiter)
            });
            lines.push(format!(
                "read {:?}: {} rows{form}",
                table.path(),
                table.rows()
            ));

            let ids = request
                .ids
                .iter()
                .zip(&layout.ids)
                .map(|((role, _), &field)| {
                    let role = match role {
                        Role::Id => "id",
                        Role::Source => "source",
                        Role::Target => "target",
                    };
                    format!("{role} from {}", fields.label(field))
                });
            let drafts = self
                .nodes
                .iter()
                .chain(&self.edges)
                .flat_map(|of| &of.columns);
            let values = drafts.filter_map(|draft| match draft.source {
                Source::Column { table, column, .. } if table == index => {
                    let taken = &layout.columns[column];
                    let more = (taken.len() > 1).then(|| format!(" and {} more", taken.len() - 1));
                    let (name, first) = (draft.name.escape_debug(), fields.label(*taken.first()?));
                    Some(format!("{name} from {first}{}", more.unwrap_or_default()))
                }
                _ => None,
            });
            let chosen = Vec::from_iter(ids.chain(values));
            lines.extend((!chosen.is_empty()).then(|| format!("  {}", chosen.join(", "))));

            if request.ids.is_empty() {
                continue;
            }
            let first_ids = layout.sample(&table.parts, &layout.ids, ROWS_SHOWN);
            if !first_ids.is_empty() {
                let row =
                    |ids: &Vec<String>| Vec::from_iter(ids.iter().map(|id| shown(id))).join(" -> ");
                let rows = Vec::from_iter(first_ids.iter().map(row)).join(", ");
                let what = if request.ids.len() == 2 {
                    "edges"
                } else {
                    "ids"
                };
                lines.push(format!("  first {what}: {rows}"));
            }
        }
        lines
    }
}

fn shown(id: &str) -> String {
    match (1..=40).contains(&id.len()) && id.chars().all(char::is_alphanumeric) {
        true => id.into(),
        false => quoted(id),
    }
}
