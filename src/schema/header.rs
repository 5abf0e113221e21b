//! The names of a table's columns, and the ways to choose among them.

use foldhash::HashMap;

use crate::quoted;
use crate::spec::Selection;

/// A **field** is a column's position: the files' own columns, and then the constants.
#[derive(Clone, Copy)]
pub struct Header<'a> {
    pub width: usize,
    /// Empty where the table has none.
    pub names: &'a [String],
    pub constants: &'a [String],
}

/// The fields with each name in lower case, and how each of them spells it.
type ByName<'a> = HashMap<String, Vec<(usize, &'a str)>>;

impl Header<'_> {
    /// Gives a selection's fields. It indexes the names, so keep it for all selections.
    pub fn selector(self) -> impl Fn(&Selection) -> Result<Vec<usize>, String> {
        let (mut by_name, own) = (ByName::default(), (0..).zip(self.names));
        for (field, name) in own.chain((self.width..).zip(self.constants)) {
            let alike = by_name.entry(name.trim().to_ascii_lowercase()).or_default();
            alike.push((field, name.trim()));
        }
        move |selection| self.select(&by_name, selection)
    }

    fn select(&self, by_name: &ByName, selection: &Selection) -> Result<Vec<usize>, String> {
        let mut fields = Vec::new();
        for text in &selection.0 {
            // A name may hold a comma or two dots.
            if let Ok(field) = self.find(by_name, text) {
                fields.push(field);
                continue;
            }
            for part in text.split(',') {
                let (first, last) = part.split_once("..").unwrap_or((part, part));
                let range = self.find(by_name, first)?..=self.find(by_name, last)?;
                if range.is_empty() {
                    let problem = format!("the columns {} run backwards", quoted(part));
                    return Err(problem);
                }
                fields.extend(range);
            }
        }
        Ok(fields)
    }

    fn find(&self, by_name: &ByName, name: &str) -> Result<usize, String> {
        let (name, names) = (name.trim(), self.names);
        let alike = || {
            by_name
                .get(&name.to_ascii_lowercase())
                .into_iter()
                .flatten()
        };
        // Case counts only where it has to, as in SQL.
        let is_exact = alike().any(|&(_, other)| other == name);
        let mut named =
            alike().filter_map(|&(field, other)| (other == name || !is_exact).then_some(field));
        // Where names are numbers, a number is always a name.
        let has_positions = || names.iter().all(|name| name.parse::<usize>().is_err());
        let own = named.next();
        let twin = named.next().filter(|&twin| twin < self.width);
        let problem = match (own, twin, name.parse()) {
            (Some(field), None, _) => return Ok(field),
            (None, _, Ok(position)) if position < self.width && has_positions() => {
                return Ok(position);
            }
            (Some(_), Some(_), _) => {
                format!(
                    "several columns are named {}; give a position",
                    quoted(name)
                )
            }
            _ if names.is_empty() => format!(
                "no column {}; without a header, give a position from 0 to below {}",
                quoted(name),
                self.width
            ),
            _ => {
                let first: Vec<String> = names.iter().take(20).map(|name| quoted(name)).collect();
                format!(
                    "no column {}; the header starts [{}]",
                    quoted(name),
                    first.join(", ")
                )
            }
        };
        let hint = name
            .contains(['.', '/'])
            .then_some("; if it is a file, start its path with ./");
        Err(problem + hint.unwrap_or(""))
    }
}
