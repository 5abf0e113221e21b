//! Guesses the primary and foreign keys of tables, from the names of their columns.

use super::Table;
use super::profile::ColumnProfile;

const ENDINGS: [&str; 2] = ["id", "key"];

/// Without case and punctuation.
fn plain(name: &str) -> String {
    (name.to_lowercase()).replace(|letter: char| !letter.is_alphanumeric(), "")
}

/// What a column of a table's ids may be called: for `categories`, also `category_id`.
fn key_names(table: &str) -> Vec<String> {
    let name = plain(table);
    let singular = |(plural, ending)| Some(format!("{}{ending}", name.strip_suffix(plural)?));
    let singulars = [("s", ""), ("es", ""), ("ies", "y")]
        .into_iter()
        .filter_map(singular);
    let stems = singulars.chain([name.clone()]);
    stems
        .flat_map(|stem| ENDINGS.map(|ending| format!("{stem}{ending}")))
        .collect()
}

/// Its last word says so, which `paid` and `monkey` do not.
pub fn looks_like_key(column: &ColumnProfile) -> bool {
    let (name, lower) = (&column.name, column.name.to_lowercase());
    let last_word = lower
        .rsplit(|letter: char| !letter.is_alphanumeric())
        .next();
    let is_camel = ["Id", "ID", "Key"]
        .iter()
        .any(|ending| name.ends_with(ending));
    column.may_be_ids
        && (is_camel && *name != name.to_uppercase() || ENDINGS.map(Some).contains(&last_word))
}

/// The column of each table's primary key.
pub fn find_ids(tables: &[Table]) -> Vec<Option<usize>> {
    let of_tables = Vec::from_iter(tables.iter().map(|table| key_names(&table.name)));
    let find = |(table, own): (&Table, &Vec<String>)| {
        let is_named = |column: &ColumnProfile| {
            column.is_nearly_unique
                && (plain(&column.name) == "id" || own.contains(&plain(&column.name)))
        };
        let is_first_key = |&at: &usize| {
            let (column, mut others) = (&table.columns[at], of_tables.iter().flatten());
            column.is_unique
                && looks_like_key(column)
                && !others.any(|name| plain(&column.name).ends_with(name))
        };
        (table.columns.iter().position(is_named))
            .or_else(|| (0..table.columns.len().min(1)).find(is_first_key))
    };
    tables.iter().zip(&of_tables).map(find).collect()
}

/// The table whose ids a column holds, as `buyer_customer_id` holds those of `customers`.
pub fn find_target<'a>(
    (tables, ids): (&'a [Table], &[Option<usize>]),
    column: &ColumnProfile,
) -> Option<&'a Table> {
    let name = plain(&column.name);
    let matched = |(table, id): (&'a Table, &Option<usize>)| {
        let own = Some(plain(&table.columns[(*id)?].name)).filter(|own| !ENDINGS.contains(&&**own));
        let by_table = key_names(&table.name).into_iter().map(|key| (key, true));
        let keys = by_table.chain(own.map(|key| (key, false)));
        let is_match = |key: &str| name.ends_with(key) || key.strip_suffix("id") == Some(&name);
        let found = keys.filter(|(key, _)| is_match(key));
        Some((
            found
                .map(|(key, is_by_table)| (key.len(), is_by_table))
                .max()?,
            table,
        ))
    };
    let found = tables.iter().zip(ids).filter(|_| column.may_be_ids);
    (found.filter_map(matched).max_by_key(|(rank, _)| *rank)).map(|(_, table)| table)
}
