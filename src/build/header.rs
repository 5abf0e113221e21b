//! Decides whether a table's first row is a header, and which columns hold the ids.
//!
//! A wrong guess would lose an edge or invent a node, so where the cells do not settle it, the
//! build stops and names the flag that does.

use super::BuildError;
use super::table::Table;

/// A column of ids: the flag that chooses it, and what headers usually call it.
pub struct Role {
    flag: &'static str,
    usual_names: &'static [&'static str],
}

pub const ID: Role = Role {
    flag: "--id-column",
    usual_names: &["id", "node", "nodeid"],
};
pub const SOURCE: Role = Role {
    flag: "--source-column",
    usual_names: &["src", "source", "from", "srcid", "sourceid", "fromnodeid"],
};
pub const TARGET: Role = Role {
    flag: "--target-column",
    usual_names: &["dst", "target", "to", "dstid", "targetid", "tonodeid"],
};

impl Role {
    fn is_usual(&self, cell: &str) -> bool {
        let name = cell.replace(['_', ' ', '-'], "").to_lowercase();
        self.usual_names.contains(&name.as_str())
    }
}

/// What the command line says about one table.
pub struct Hints<'a> {
    pub header: Option<bool>,
    pub header_flag: &'static str,
    /// In the order of their default columns, each with the column chosen for it.
    pub roles: &'a [(Role, Option<&'a str>)],
    /// Every other selection of this table's columns.
    pub selections: Vec<&'a str>,
}

/// Takes the header if there is one, and returns the column of each role.
pub fn settle(table: &mut Table, hints: &Hints) -> Result<Vec<usize>, BuildError> {
    if table.width() < hints.roles.len() {
        let problem = match table.width() {
            0 => "the file has no rows",
            _ => "an edge needs two cells, with a comma, tab, semicolon or space between them",
        };
        return Err(BuildError::file(&table.path, problem));
    }
    if hints.header.map_or_else(|| has_header(table, hints), Ok)? {
        table.take_header();
    }
    let columns = (hints.roles.iter().enumerate())
        .map(|(position, (role, chosen))| match chosen {
            Some(name) => table.column(name),
            None => default_column(table, role, position),
        })
        .collect::<Result<Vec<_>, _>>()?;
    if let [source, target] = columns[..]
        && source == target
    {
        let problem = "one column is both ends; give --source-column and --target-column";
        return Err(BuildError::file(&table.path, problem));
    }
    if let Some(names) = &table.names
        && let Some(row) = (0..table.num_rows()).find(|&row| table.row(row).eq(names))
        && !names.iter().all(|name| is_number(name))
    {
        let problem = "the header is repeated, as when files are joined; remove this line";
        return Err(table.error(row, problem.into()));
    }
    Ok(columns)
}

pub fn is_number(cell: &str) -> bool {
    cell.contains(|letter: char| letter.is_ascii_digit()) && cell.parse::<f64>().is_ok()
}

fn has_header(table: &Table, hints: &Hints) -> Result<bool, BuildError> {
    let chosen = hints.roles.iter().filter_map(|(_, chosen)| *chosen);
    let is_position = |letter: char| letter.is_ascii_digit() || ",. ".contains(letter);
    if (chosen.chain(hints.selections.iter().copied())).any(|text| !text.chars().all(is_position)) {
        return Ok(true);
    }
    let id_columns = (hints.roles.iter().enumerate())
        .map(|(position, (_, chosen))| chosen.map_or(Ok(position), |name| table.column(name)))
        .collect::<Result<Vec<_>, _>>()?;
    let ids: Vec<&str> = (id_columns.iter().map(|&column| table.cell(0, column))).collect();
    let tops_numbers = |column: usize| {
        table.num_rows() > 1 && (1..table.num_rows()).all(|row| is_number(table.cell(row, column)))
    };
    // pandas leaves the name of its index blank, and may name the other columns with numbers.
    if table.cell(0, 0).is_empty() && tops_numbers(0) {
        return Ok(true);
    }
    if ids.iter().any(|id| is_number(id)) {
        return Ok(false);
    }
    // Only the ids tell: in another column, text above numbers may be a missing value.
    let names_numbers = |column: usize| {
        let top = table.cell(0, column);
        !top.is_empty() && top.parse::<f64>().is_err() && tops_numbers(column)
    };
    let is_usual = |(role, _): &(Role, _)| table.row(0).any(|cell| role.is_usual(cell));
    if hints.roles.iter().all(is_usual) || id_columns.into_iter().any(names_numbers) {
        return Ok(true);
    }
    let flag = hints.header_flag;
    let problem = format!("{ids:?} could be a header or ids; pass {flag} yes or {flag} no");
    Err(table.error(0, problem))
}

/// The ids come first, unless the header suggests that they do not.
fn default_column(table: &Table, role: &Role, position: usize) -> Result<usize, BuildError> {
    let Some(names) = &table.names else {
        return Ok(position);
    };
    let flag = role.flag;
    let problem = match names.iter().find(|name| role.is_usual(name)) {
        _ if role.is_usual(&names[position]) => return Ok(position),
        Some(name) => format!(
            "ids default to column {position}, {:?}, but {name:?} looks meant; choose with {flag}",
            names[position]
        ),
        None if names[position].is_empty() => format!(
            "column {position} starts blank, like an index saved by pandas; choose with {flag}"
        ),
        None => return Ok(position),
    };
    Err(BuildError::file(&table.path, problem))
}
