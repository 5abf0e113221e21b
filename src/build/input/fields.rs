//! The columns of a table, and the ways to choose among them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::build::error::quoted;
use crate::build::spec::Selection;
use crate::build::{BuildError, Result};

/// A **field** is a column's position: the files' own columns, and then the constants.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fields {
    pub path: PathBuf,
    pub width: usize,
    /// Empty without a header.
    pub names: Vec<String>,
    pub constants: Vec<String>,
}

impl Fields {
    /// How a message refers to the field.
    pub fn label(&self, field: usize) -> String {
        let name = match field.checked_sub(self.width) {
            None => self.names.get(field),
            Some(constant) => self.constants.get(constant),
        };
        name.map_or(format!("column {field}"), |name| {
            format!("column {}", quoted(name))
        })
    }

    pub fn select(&self, selection: &Selection) -> Result<Vec<usize>> {
        let mut fields = Vec::new();
        for text in &selection.0 {
            // A name may hold a comma or two dots.
            if let Ok(field) = self.find(text) {
                fields.push(field);
                continue;
            }
            for part in text.split(',') {
                let (first, last) = part.split_once("..").unwrap_or((part, part));
                let range = self.find(first)?..=self.find(last)?;
                if range.is_empty() {
                    let problem = format!("the columns {} run backwards", quoted(part));
                    return Err(BuildError::file(&self.path, problem));
                }
                fields.extend(range);
            }
        }
        Ok(fields)
    }

    pub fn select_one(&self, selection: &Selection) -> Result<usize> {
        match self.select(selection)?[..] {
            [field] => Ok(field),
            _ => Err(BuildError::file(
                &self.path,
                format!("ids come from one column, not from {:?}", selection.0),
            )),
        }
    }

    fn find(&self, name: &str) -> Result<usize> {
        let (name, names) = (name.trim(), &self.names);
        let all = || (0..).zip(names).chain((self.width..).zip(&self.constants));
        // Case counts only where it has to, as in SQL.
        let is_exact = all().any(|(_, other)| other.trim() == name);
        let is_named = |other: &str| other == name || !is_exact && other.eq_ignore_ascii_case(name);
        let mut named = all().filter_map(|(field, other)| is_named(other.trim()).then_some(field));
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
        Err(BuildError::file(&self.path, problem))
    }
}
